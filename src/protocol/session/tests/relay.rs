//! Stands in for the relay: drives the core between clients' bytes and one modelled server.

use std::sync::Arc;

use bytes::{Buf, BytesMut};

use super::model::Backend;
use crate::protocol::model::Snapshot;
use crate::protocol::session::*;
use crate::protocol::wire::{PgError, SqlState};
use crate::util::memory::{Memory, MemoryLimits, Owner};

struct NoLimits;

impl LimitsSource for NoLimits {
    fn limits(&self) -> String {
        String::new()
    }
}

/// A login that has this tenant, or chooses among 1 and 2 if it has none.
pub(super) struct Client {
    session: Session,
    tenant: Option<&'static str>,
}

impl Client {
    pub(super) fn new(tenant: Option<&'static str>) -> Self {
        let budget = |count| Budget { count, bytes: 1 << 20 };
        let rules = Rules {
            tenant_setting: "app.tenant_id".into(),
            max_query_size: 1 << 20,
            client_statements: budget(10),
            server_statements: budget(2),
            prepare_unnamed: false,
            keep_text: false,
            defers_begin: tenant.is_none(),
            claims: None,
            marks_opaque: false,
        };
        let binding = if tenant.is_some() { Binding::Fixed } else { Binding::Service };
        let share =
            Memory::new(MemoryLimits { total: 1 << 30, share: 1 << 30 }).share(Owner::User("".into()));
        Self { session: Session::new(rules, binding, [].into(), Reported::default(), &share), tenant }
    }
}

fn context(id: &str) -> Result<Arc<Context>, PgError> {
    let context = Context { tenant: id.into(), id: id.into(), is_like_no_tenant: true, ..Context::default() };
    let is_known = ["", "1", "2"].contains(&id);
    is_known.then(|| context.into()).ok_or_else(|| PgError::new(SqlState::INSUFFICIENT_PRIVILEGE, "unknown"))
}

/// Every read is cut to the next of `cuts`.
pub(super) struct Relay {
    server: ServerState,
    schema: Snapshot,
    pub(super) backend: Backend,
    cuts: Box<dyn Iterator<Item = usize>>,
    pub(super) to_client: BytesMut,
    /// The tenant of each transaction that took the server.
    pub(super) checkouts: Vec<String>,
}

impl Relay {
    pub(super) fn new(cuts: Vec<usize>, fails_in: Option<usize>) -> Self {
        let (server, mut backend, to_client, checkouts) = <(_, Backend, _, _)>::default();
        backend.fails_in = fails_in;
        let schema = Snapshot::empty("app.tenant_id");
        Self { server, schema, backend, cuts: Box::new(cuts.into_iter().cycle()), to_client, checkouts }
    }

    fn read(&mut self, from: &mut BytesMut, into: &mut BytesMut) -> bool {
        let count = self.cuts.next().unwrap().min(from.len());
        into.extend_from_slice(&from.split_to(count));
        count > 0
    }

    fn replace_server(&mut self) {
        let ran = std::mem::take(&mut self.backend.ran);
        (self.server, self.backend) = Default::default();
        self.backend.ran = ran;
    }

    /// Plays all that one client sends, unless its connection is closed first.
    pub(super) fn play(&mut self, client: &mut Client, mut unread: BytesMut) -> Result<(), End> {
        let (session, mut input) = (&mut client.session, BytesMut::new());
        loop {
            let (used, need) = session.plan(&input, &mut |_| true, &mut self.to_client)?;
            input.advance(used);
            match need.map(|need| context(client.tenant.or(need.tenant.as_deref()).unwrap_or(""))) {
                Some(Ok(context)) => {
                    let outcome = self.transact(session, &context, &mut unread, &mut input);
                    if outcome.is_err() || self.server.must_close() {
                        self.replace_server();
                    }
                    outcome?;
                }
                Some(Err(refusal)) => input.advance(session.refuse(&input, &refusal, &mut self.to_client)?),
                None if self.read(&mut unread, &mut input) => {}
                None => return Ok(()),
            }
        }
    }

    fn link<'a>(&'a mut self, session: &'a mut Session) -> Link<'a> {
        Link::new(session, &mut self.server, &mut self.to_client, &self.schema, &NoLimits)
    }

    fn transact(
        &mut self,
        session: &mut Session,
        first: &Arc<Context>,
        unread: &mut BytesMut,
        input: &mut BytesMut,
    ) -> Result<(), End> {
        let (mut in_transit, mut replies, mut taken) = (BytesMut::new(), BytesMut::new(), 0);
        self.checkouts.push(first.id.to_string());
        taken += self.link(session).attach(first, Checkout::Fresh, input, |_| {});
        loop {
            replies.advance(self.link(session).server_data(&replies)?);
            taken += self.link(session).client_data(&input[taken..])?;
            if !self.server.may_retry() {
                input.advance(std::mem::take(&mut taken));
            }
            match self.server.progress() {
                Progress::Done | Progress::Retry => return Ok(()),
                Progress::Wants(id) => match context(id) {
                    Ok(context) => self.link(session).retarget(&context, |_| {}),
                    Err(refusal) => self.link(session).refuse_next(refusal),
                },
                Progress::Open => {
                    self.backend.receive(&self.server.unsent().split(), &mut in_transit);
                    assert!(
                        self.read(&mut in_transit, &mut replies) | self.read(unread, input),
                        "both sides wait"
                    );
                }
            }
        }
    }
}
