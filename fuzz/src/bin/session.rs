//! Framing and the session core, with a client and a server that may each send anything, cut anywhere.
//!
//! The core must not panic or stall, must write only whole messages, and must put the tenant on a server before it
//! lets a statement of the client's run there.
#![no_main]

#[path = "../../../src/protocol/session/mod.rs"]
mod session;
#[path = "../../../src/protocol/statement/mod.rs"]
mod statement;
#[path = "../../../src/protocol/wire/mod.rs"]
mod wire;
/// All that the session uses of the seal.
mod seal {
    pub(crate) const SETTING: &str = "landlord.seal";
}

#[path = "../client.rs"]
mod client;
#[path = "../server.rs"]
mod server;

use std::sync::{Arc, LazyLock};

use bytes::{Buf, BytesMut};
use client::{Dice, client_message};
use server::Server;
use session::*;
use wire::{Header, Refusal, SqlState};

const TENANTS: [&str; 3] = ["the-tenant", "another", ""];

/// With `TRACE` set, prints what passes, to explain a finding.
fn traced<'a>(way: &str, bytes: &'a [u8]) -> &'a [u8] {
    static TRACE: LazyLock<bool> = LazyLock::new(|| std::env::var_os("TRACE").is_some());
    if *TRACE && !bytes.is_empty() {
        eprintln!("{way}: {}", String::from_utf8_lossy(bytes).replace(char::is_control, "."));
    }
    bytes
}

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
        let binding = if dice.flip() { Binding::Service } else { Binding::Fixed };
        let rules = Rules {
            tenant_setting: "app.tenant_id".into(),
            max_query_size: 1000,
            client_statements: budget(3),
            server_statements: budget(2),
            prepare_unnamed: dice.flip(),
            keep_text: true,
            hold_begin: dice.flip() || binding == Binding::Service,
        };
        let (context, state, server, attached, from_client, taken, from_server, out) = Default::default();
        let startup = [("timezone".into(), "UTC".into())];
        let session = Session::new(rules, binding, startup[..dice.below(2)].into(), Reported::default());
        Self { session, context, state, server, attached, from_client, taken, from_server, out }
    }

    fn link(&mut self) -> Link<'_> {
        Link { session: &mut self.session, server: &mut self.state, out: &mut self.out, host: &NoLimits }
    }

    /// Lets some of what is in transit arrive.
    fn step(&mut self, unread: &mut BytesMut, dice: &mut Dice) -> Result<(), End> {
        self.from_client.extend_from_slice(traced("from the client", &dice.piece(unread)));
        self.from_server.extend_from_slice(traced("from the server", &dice.piece(&mut self.server.replies)));
        if self.attached { self.relay(dice) } else { self.admit(dice) }?;
        assert!(dice.has_garbled || deliver(&mut self.out.to_client), "{:?}", self.out.to_client);
        Ok(())
    }

    fn admit(&mut self, dice: &mut Dice) -> Result<(), End> {
        let (used, plan) = self.session.plan(&self.from_client, &mut self.out.to_client)?;
        self.from_client.advance(used);
        let Plan::Server(need) = plan else { return Ok(()) };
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
        let id = need.tenant.as_deref().unwrap_or(TENANTS[dice.below(TENANTS.len())]);
        let context =
            Context { tenant: id.into(), id: id.into(), may_pin: !dice.flip(), ..Context::default() };
        traced("attached as", id.as_bytes());
        self.context = Arc::new(context);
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
        self.server.receive(traced("to the server", &self.out.to_server.split()), dice);
        for tenant in self.server.read_as.drain(..).filter(|_| !dice.has_garbled) {
            let tenant = tenant.expect("rows were read on a server with no context");
            assert!(tenant.is_empty() || tenant == context.id.as_bytes(), "rows were read as another tenant");
        }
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
    while !dice.is_spent() {
        if dice.flip() {
            client_message(&mut dice, &mut unread);
        }
        if shell.step(&mut unread, &mut dice).is_err() {
            return;
        }
    }
    // From here on the peers behave, so CopyDone and Sync must bring everything to an end.
    unread.extend_from_slice(b"c\0\0\0\x04S\0\0\0\x04");
    for _ in 0..20 * (input.len() + 2) {
        let is_quiet = unread.is_empty() && shell.from_client.is_empty() && !shell.state.is_working();
        if is_quiet || shell.step(&mut unread, &mut dice).is_err() {
            return;
        }
    }
    assert!(dice.has_garbled || shell.server.copying, "stalled before {:?}", shell.from_client);
});
