//! The session core, with clients taking turns on one modelled server.

mod model;
mod relay;

use bytes::BytesMut;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use self::relay::{Client, Relay};
use super::frontend::Target;
use super::text::NO_TYPES;
use crate::protocol::wire::tag::frontend::{CLOSE, COPY_DATA, COPY_DONE, COPY_FAIL};
use crate::protocol::wire::{self, Header, to_server};

#[derive(Clone, Debug)]
enum Step {
    Query(&'static str),
    Unnamed(&'static str),
    Prepare(u8, &'static str),
    Use(u8),
    Close(u8),
    /// A COPY FROM STDIN in a Query, its one row, and the message that ends it.
    Copy(&'static str, u8),
    CopyData(&'static str, u8),
    Sync,
    Flush,
}

/// `?` stands for the tenant's id.
const READ: &str = "select as ?";
const COPY: &str = "copy pg_temp.t from stdin";
const CHOOSE: &str = "set local app.tenant_id = ?";

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let sql = || prop::sample::select(&[READ, READ, "begin", "commit", "select error", CHOOSE][..]);
    let step = prop_oneof![
        sql().prop_map(Step::Query),
        Just(Step::Query("begin;select as ?;commit;select as ?")),
        sql().prop_map(Step::Unnamed),
        (0..3_u8, sql()).prop_map(|(name, sql)| Step::Prepare(name, sql)),
        (0..3_u8).prop_map(Step::Use),
        (0..3_u8).prop_map(Step::Close),
        prop::sample::select(&[("row", COPY_DONE), ("bad", COPY_DONE), ("row", COPY_FAIL)][..])
            .prop_map(|(row, end)| Step::Copy(row, end)),
        Just(Step::Sync),
        Just(Step::Flush),
    ];
    prop::collection::vec(step, 0..16)
}

fn encode(steps: &[Step], id: &str) -> BytesMut {
    let mut out = BytesMut::new();
    let parse = |out: &mut _, name: &[u8], sql: &str| {
        to_server::parse(out, name, sql.replace('?', id).as_bytes(), NO_TYPES)
    };
    for step in steps {
        match *step {
            Step::Query(sql) => to_server::query(&mut out, sql.replace('?', id)),
            Step::Unnamed(sql) => {
                parse(&mut out, b"", sql);
                to_server::run(&mut out, b"", b"", &[]);
            }
            Step::Prepare(name, sql) => parse(&mut out, &[b'a' + name], sql),
            Step::Use(name) => to_server::run(&mut out, b"", &[b'a' + name], &[]),
            Step::Close(name) => Target::Statement(&[b'a' + name]).write(CLOSE, &mut out),
            Step::Copy(row, end) => out.extend(encode(&[Step::Query(COPY), Step::CopyData(row, end)], id)),
            Step::CopyData(row, end) => {
                wire::message(&mut out, COPY_DATA, |out| out.extend_from_slice(row.as_bytes()));
                wire::message(&mut out, end, |_| {});
            }
            Step::Sync => out.extend_from_slice(to_server::SYNC),
            Step::Flush => out.extend_from_slice(to_server::FLUSH),
        }
    }
    out
}

/// Two tenants' own logins and a service login take turns. Gives all that they received, and all that ran.
fn play(turns: &[Vec<Step>], cuts: Vec<usize>, fails_in: Option<usize>) -> (BytesMut, Vec<(String, String)>) {
    let logins = [Some("1"), Some("2"), None];
    let (mut relay, mut clients) = (Relay::new(cuts, fails_in), logins.map(Client::new));
    for (turn, steps) in turns.iter().enumerate() {
        let (login, id) = (turn % 3, ["1", "2"][turn % 3 % 2]);
        let steps =
            [&[Step::Query("set app.tenant_id = ?")], &steps[..], &[Step::Sync, Step::Query("commit")]]
                .concat();
        if relay.play(&mut clients[login], encode(&steps, id)).is_err() {
            assert!(fails_in.is_some(), "a client was closed for no reason");
            clients[login] = Client::new(logins[login]);
        }
    }
    (relay.to_client, relay.backend.ran)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn any_split_of_the_byte_streams_gives_the_same_result(
        turns in prop::collection::vec(steps(), 1..7),
        cuts in prop::collection::vec(1..40_usize, 1..8),
    ) {
        prop_assert_eq!(play(&turns, cuts, None), play(&turns, vec![usize::MAX], None));
    }

    #[test]
    fn no_statement_runs_before_its_context_even_if_the_poolers_own_fail(
        turns in prop::collection::vec(steps(), 1..7),
        cuts in prop::collection::vec(1..400_usize, 1..8),
        fails_in in prop::option::of(0..60_usize),
    ) {
        for (statement, tenant) in play(&turns, cuts, fails_in).1 {
            prop_assert_eq!(statement, format!("select as {tenant}"));
        }
    }
}

#[test]
fn a_failed_reset_is_retried_on_another_server_and_runs_the_statement_once() {
    let turns = [vec![Step::Query(READ)], vec![Step::Unnamed(READ)]];
    let expected = play(&turns, vec![usize::MAX], None);
    assert_eq!(expected.1.len(), 2);
    for fails_in in 0..16 {
        assert_eq!(play(&turns, vec![usize::MAX], Some(fails_in)), expected, "statement {fails_in} failed");
    }
}

/// The tags of one client's replies, with the status after each `Z`; whose transactions took the server; and as
/// whom each read ran.
fn converse(tenant: Option<&'static str>, steps: &[Step]) -> (String, Vec<String>, Vec<String>) {
    let mut relay = Relay::new(vec![3, 50], None);
    relay.play(&mut Client::new(tenant), encode(steps, "2")).unwrap();
    let (mut tags, mut rest) = (String::new(), &relay.to_client[..]);
    while let Some(header) = Header::peek(rest).unwrap() {
        tags.push(header.tag.into());
        if header.tag == b'Z' {
            tags.extend([char::from(rest[Header::SIZE]).to_ascii_lowercase(), ' ']);
        }
        rest = &rest[header.total()..];
    }
    (tags.trim_end().into(), relay.checkouts, relay.backend.ran.into_iter().map(|ran| ran.1).collect())
}

#[test]
fn a_deferred_begin_takes_no_server_until_the_choice_and_then_that_tenants() {
    let empty = converse(None, &["begin", "set local a.b = 1", "commit"].map(Step::Query));
    assert_eq!(empty, ("CZt CZt CZi".into(), vec![], vec![]));
    let (tags, checkouts, ran) = converse(None, &["begin", CHOOSE, READ, "commit", READ].map(Step::Query));
    assert_eq!(
        (&*tags, checkouts, ran),
        ("CZt CZt DCZt CZi DCZi", vec!["2".into(), "".into()], vec!["2".into(), "".into()])
    );
}

#[test]
fn a_late_choice_keeps_its_server_and_a_second_one_is_refused() {
    let steps = ["begin", READ, CHOOSE, READ, "set local app.tenant_id = 1", "commit"].map(Step::Query);
    let (tags, checkouts, ran) = converse(None, &steps);
    assert_eq!(
        (&*tags, checkouts, ran),
        ("CZt DCZt CZt DCZt EZe CZi", vec!["".into()], vec!["".into(), "2".into()])
    );
}

#[test]
fn a_batch_changes_tenant_after_each_commit() {
    let transaction = |choice| ["begin", choice, READ, "commit"].map(Step::Unnamed);
    let batch =
        [&transaction(CHOOSE)[..], &transaction("set local app.tenant_id = 1"), &[Step::Sync]].concat();
    let (tags, _, ran) = converse(None, &batch);
    assert_eq!((tags, ran), ("12C12C12DC12C".repeat(2) + "Zi", vec!["2".into(), "1".into()]));
}

#[test]
fn a_refused_choice_stops_all_work_until_the_next() {
    let steps = ["set app.tenant_id = 1", "set app.tenant_id = 9", READ, "set app.tenant_id = 2", READ];
    let (tags, _, ran) = converse(None, &steps.map(Step::Query));
    assert_eq!((&*tags, ran), ("CZi EZi EZi CZi DCZi", vec!["2".into()]));
}

#[test]
fn a_copy_ends_with_one_ready_for_query_however_it_is_sent() {
    let extended = |row| vec![Step::Unnamed(COPY), Step::Sync, Step::CopyData(row, COPY_DONE), Step::Sync];
    for (copy, expected) in [
        (vec![Step::Copy("row", COPY_DONE)], "GCZi"),
        (vec![Step::Copy("bad", COPY_DONE)], "GEZi"),
        (vec![Step::Copy("row", COPY_FAIL)], "GEZi"),
        (extended("row"), "12GCZi"),
        (extended("bad"), "12GEZi"),
    ] {
        let (tags, ..) = converse(Some("2"), &[&copy[..], &[Step::Query(READ)]].concat());
        assert_eq!(tags, format!("{expected} DCZi"), "{copy:?}");
    }
}
