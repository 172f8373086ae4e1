//! Framing and the session core, with a client and a server that may each send anything, cut anywhere.
//!
//! The core must not panic, must write only whole messages, and must put the tenant on a new server before it
//! lets a statement of the client's run there.
#![no_main]

#[path = "../../../src/session/mod.rs"]
mod session;
#[path = "../../../src/statement/mod.rs"]
mod statement;
#[path = "../../../src/wire/mod.rs"]
mod wire;
/// All that the session uses of the seal.
mod seal {
    pub(crate) const SETTING: &str = "landlord.seal";
}

#[path = "../peers.rs"]
mod peers;

use std::sync::Arc;

use bytes::{Buf, BytesMut};
use peers::{Dice, Server, client_message};
use session::*;
use wire::{Header, Refusal, SqlState};

const TENANT: &str = "the-tenant";

struct NoLimits;

impl Host for NoLimits {
    fn limits(&self) -> String {
        "{}".into()
    }
}

/// The relay's loop, with no sockets.
struct Shell {
    session: Session,
    context: Arc<Context>,
    state: ServerState,
    server: Server,
    attached: bool,
    from_client: BytesMut,
    /// How much of `from_client` the session has taken, and may want again.
    taken: usize,
    from_server: BytesMut,
    out: Outbox,
}

impl Shell {
    fn new(dice: &mut Dice) -> Self {
        let budget = |count| Budget { count, bytes: 1000 };
        let rules = Rules {
            tenant_setting: "app.tenant_id".into(),
            max_query_size: 1000,
            client_statements: budget(3),
            server_statements: budget(2),
            prepare_unnamed: dice.flip(),
            keep_text: true,
            hold_begin: dice.flip(),
        };
        let binding = if dice.flip() { Binding::Service } else { Binding::Fixed };
        let context = Context { id: TENANT.into(), may_pin: dice.flip(), ..Context::default() };
        let (state, server, attached, from_client, taken, from_server, out) = Default::default();
        let (session, context) =
            (Session::new(rules, binding, [].into(), Reported::default()), Arc::new(context));
        Self { session, context, state, server, attached, from_client, taken, from_server, out }
    }

    fn link(&mut self) -> Link<'_> {
        Link { session: &mut self.session, server: &mut self.state, out: &mut self.out, host: &NoLimits }
    }

    fn admit(&mut self, dice: &mut Dice) -> Result<(), End> {
        let (used, plan) = self.session.plan(&self.from_client, &mut self.out.to_client)?;
        self.from_client.advance(used);
        if matches!(plan, Plan::Wait) {
            return Ok(());
        }
        let tenure = if self.session.pin().is_some() { Tenure::Kept } else { Tenure::Fresh };
        let roll = dice.below(8);
        if roll == 1 {
            let refusal = Refusal::new(SqlState::TOO_MANY_CONNECTIONS, "full");
            let used = self.session.refuse(&self.from_client, &refusal, &mut self.out.to_client)?;
            self.from_client.advance(used);
            return Ok(());
        }
        if self.state.is_condemned() || tenure == Tenure::Fresh && (roll > 4 || !self.from_server.is_empty())
        {
            (self.state, self.server, self.from_server, self.out.to_server) = Default::default();
        }
        let context = self.context.clone();
        self.link().attach(&context, tenure, roll == 2, |seal| seal.push_str("sealed"));
        (self.attached, self.taken) = (true, 0);
        Ok(())
    }

    fn relay(&mut self, dice: &mut Dice) -> Result<(), End> {
        let Self { session, state: server, out, .. } = self;
        let mut link = Link { session, server, out, host: &NoLimits };
        self.from_server.advance(link.server_data(&self.from_server)?);
        self.taken += link.client_data(&self.from_client[self.taken..])?;
        if !self.state.may_retry() {
            self.from_client.advance(std::mem::take(&mut self.taken));
        }
        let context = self.context.clone();
        match self.state.progress() {
            Progress::Open if self.state.can_park() && dice.below(8) == 1 => self.link().park(),
            Progress::Open => {}
            Progress::Wants(_) if dice.flip() => {
                self.link().retarget(&context, |seal| seal.push_str("sealed"))
            }
            Progress::Wants(_) => {
                self.link().refuse_next(Refusal::new(SqlState::INSUFFICIENT_PRIVILEGE, "no"))
            }
            Progress::Done | Progress::Retry => self.attached = false,
        }
        self.server.receive(&self.out.to_server.split(), dice);
        Ok(())
    }
}

/// Takes the whole messages away, and tells whether no more is left than a row in transit.
fn deliver(bytes: &mut BytesMut) -> bool {
    while let Ok(Some(header)) = Header::peek(bytes) {
        if header.total() > bytes.len() {
            return matches!(header.tag, b'D' | b'd');
        }
        bytes.advance(header.total());
    }
    bytes.is_empty()
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut dice = Dice::new(input);
    let (mut shell, mut unread) = (Shell::new(&mut dice), BytesMut::new());
    // When the input runs out, the peers behave and all that is in transit arrives.
    for _ in 0..input.len() + 20 {
        if !dice.is_spent() && dice.flip() {
            client_message(&mut dice, &mut unread);
        }
        shell.from_client.extend_from_slice(&dice.piece(&mut unread));
        shell.from_server.extend_from_slice(&dice.piece(&mut shell.server.replies));
        if (if shell.attached { shell.relay(&mut dice) } else { shell.admit(&mut dice) }).is_err() {
            return;
        }
        assert!(dice.has_garbled || deliver(&mut shell.out.to_client), "{:?}", shell.out.to_client);
        let is_safe = shell.server.has_context || !shell.server.has_read;
        assert!(is_safe || dice.has_garbled, "a statement read rows on a server with no context");
    }
});
