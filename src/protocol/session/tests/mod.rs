//! Properties of the session core, with two tenants taking turns on one modelled server.

mod model;

use std::sync::Arc;

use bytes::{Buf, BytesMut};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use self::model::Backend;
use super::*;
use crate::protocol::wire::to_server;

#[derive(Clone, Debug)]
enum Step {
    Query(&'static str),
    Unnamed(&'static str),
    Prepare(u8, &'static str),
    Use(u8),
    Close(u8),
    Sync,
    Flush,
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let sql = || prop::sample::select(&["select as ?", "select as ?", "begin", "commit", "select error"][..]);
    let step = prop_oneof![
        sql().prop_map(Step::Query),
        Just(Step::Query("begin;select as ?;commit;select as ?")),
        sql().prop_map(Step::Unnamed),
        (0..3_u8, sql()).prop_map(|(name, sql)| Step::Prepare(name, sql)),
        (0..3_u8).prop_map(Step::Use),
        (0..3_u8).prop_map(Step::Close),
        Just(Step::Sync),
        Just(Step::Flush),
    ];
    prop::collection::vec(step, 0..16)
}

/// The steps as tenant `id` sends them, ending outside any transaction.
fn encode(steps: &[Step], id: &str) -> BytesMut {
    let mut out = BytesMut::new();
    for step in steps.iter().chain(&[Step::Sync, Step::Query("commit")]) {
        match *step {
            Step::Query(sql) => to_server::query(&mut out, sql.replace('?', id)),
            Step::Unnamed(sql) => {
                to_server::parse_text(&mut out, b"", &sql.replace('?', id));
                to_server::run(&mut out, b"", b"", &[]);
            }
            Step::Prepare(name, sql) => {
                to_server::parse_text(&mut out, &[b'a' + name], &sql.replace('?', id))
            }
            Step::Use(name) => to_server::run(&mut out, b"", &[b'a' + name], &[]),
            Step::Close(name) => to_server::about(&mut out, b'C', b'S', &[b'a' + name]),
            Step::Sync => out.extend_from_slice(to_server::SYNC),
            Step::Flush => out.extend_from_slice(to_server::FLUSH),
        }
    }
    out
}

struct NoLimits;

impl Host for NoLimits {
    fn limits(&self) -> String {
        String::new()
    }
}

/// The shell, with every read cut to the next of `cuts`.
struct World {
    server: ServerState,
    backend: Backend,
    cuts: Box<dyn Iterator<Item = usize>>,
    out: Outbox,
}

impl World {
    fn new(cuts: Vec<usize>, fails_in: Option<usize>) -> Self {
        let (server, mut backend, out) = <(ServerState, Backend, Outbox)>::default();
        backend.fails_in = fails_in;
        Self { server, backend, cuts: Box::new(cuts.into_iter().cycle()), out }
    }

    fn read(&mut self, from: &mut BytesMut, into: &mut BytesMut) -> bool {
        let count = self.cuts.next().unwrap().min(from.len());
        into.extend_from_slice(&from.split_to(count));
        count > 0
    }

    fn replace_server(&mut self) {
        let ran = std::mem::take(&mut self.backend.ran);
        (self.server, self.backend, self.out.to_server) = Default::default();
        self.backend.ran = ran;
    }

    /// Plays all that one client sends, unless its connection is closed first.
    fn play(&mut self, session: &mut Session, id: &str, mut unread: BytesMut) -> Result<(), End> {
        let context = Arc::new(Context { tenant: id.into(), id: id.into(), ..Context::default() });
        let mut input = BytesMut::new();
        loop {
            let (used, plan) = session.plan(&input, &mut self.out.to_client)?;
            input.advance(used);
            if matches!(plan, Plan::Server(_)) {
                let outcome = self.transact(session, &context, &mut unread, &mut input);
                if outcome.is_err() || self.server.is_condemned() {
                    self.replace_server();
                }
                outcome?;
            } else if !self.read(&mut unread, &mut input) {
                return Ok(());
            }
        }
    }

    fn transact(
        &mut self,
        session: &mut Session,
        context: &Arc<Context>,
        unread: &mut BytesMut,
        input: &mut BytesMut,
    ) -> Result<(), End> {
        let (mut in_transit, mut replies, mut taken) = (BytesMut::new(), BytesMut::new(), 0);
        Link { session, server: &mut self.server, out: &mut self.out, host: &NoLimits }.attach(
            context,
            Tenure::Fresh,
            false,
            |_| {},
        );
        loop {
            let mut link = Link { session, server: &mut self.server, out: &mut self.out, host: &NoLimits };
            replies.advance(link.server_data(&replies)?);
            taken += link.client_data(&input[taken..])?;
            if !self.server.may_retry() {
                input.advance(std::mem::take(&mut taken));
            }
            if *self.server.progress() != Progress::Open {
                return Ok(());
            }
            self.backend.receive(&self.out.to_server.split(), &mut in_transit);
            assert!(self.read(&mut in_transit, &mut replies) | self.read(unread, input), "both sides wait");
        }
    }
}

/// Gives all that the clients received, and all that ran.
fn play(turns: &[Vec<Step>], cuts: Vec<usize>, fails_in: Option<usize>) -> (BytesMut, Vec<(String, String)>) {
    let budget = |count| Budget { count, bytes: 1 << 20 };
    let rules = Rules {
        tenant_setting: "app.tenant_id".into(),
        max_query_size: 1 << 20,
        client_statements: budget(10),
        server_statements: budget(2),
        prepare_unnamed: false,
        keep_text: false,
        hold_begin: false,
    };
    let session = || Session::new(rules.clone(), Binding::Fixed, [].into(), Reported::default());
    let (mut world, mut sessions) = (World::new(cuts, fails_in), [session(), session()]);
    for (turn, steps) in turns.iter().enumerate() {
        let id = ["1", "2"][turn % 2];
        if world.play(&mut sessions[turn % 2], id, encode(steps, id)).is_err() {
            assert!(fails_in.is_some(), "a client was closed for no reason");
            sessions[turn % 2] = session();
        }
    }
    (world.out.to_client, world.backend.ran)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn any_split_of_the_byte_streams_gives_the_same_result(
        turns in prop::collection::vec(steps(), 1..5),
        cuts in prop::collection::vec(1..40_usize, 1..8),
    ) {
        prop_assert_eq!(play(&turns, cuts, None), play(&turns, vec![usize::MAX], None));
    }

    #[test]
    fn no_statement_runs_before_its_context_even_if_the_poolers_own_fail(
        turns in prop::collection::vec(steps(), 1..5),
        cuts in prop::collection::vec(1..400_usize, 1..8),
        fails_in in prop::option::of(0..40_usize),
    ) {
        for (statement, tenant) in play(&turns, cuts, fails_in).1 {
            prop_assert_eq!(statement, format!("select as {tenant}"));
        }
    }
}

#[test]
fn a_failed_reset_is_retried_on_another_server_and_runs_the_statement_once() {
    let turns = [vec![Step::Query("select as ?")], vec![Step::Unnamed("select as ?")]];
    let expected = play(&turns, vec![usize::MAX], None);
    assert_eq!(expected.1.len(), 2);
    for fails_in in 0..16 {
        assert_eq!(play(&turns, vec![usize::MAX], Some(fails_in)), expected, "statement {fails_in} failed");
    }
}
