//! Framing and the session core, with a client and a server that may each send anything, cut anywhere.
//!
//! The core must not panic or stall, must write only whole messages, and must put the tenant on a server before it
//! lets a statement of the client's run there.
#![no_main]

use std::sync::{Arc, LazyLock};

use bytes::{Buf, BytesMut};
use landlord::fuzzing::session::*;
use landlord::fuzzing::wire::{Header, PgError, SqlState};
use landlord::fuzzing::{Memory, MemoryLimits, Owner, Snapshot};
use landlord_fuzz::client::{Dice, client_message};
use landlord_fuzz::server::Server;

static SCHEMA: LazyLock<Snapshot> = LazyLock::new(|| Snapshot::empty("app.tenant_id"));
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

impl LimitsSource for NoLimits {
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
    to_client: BytesMut,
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
            defers_begin: dice.flip() || binding == Binding::Service,
            claims: None,
            marks_opaque: dice.flip(),
        };
        let share =
            Memory::new(MemoryLimits { total: 1 << 30, share: 1 << 30 }).share(Owner::User("".into()));
        let (context, state, server, attached, from_client, taken, from_server, to_client) =
            Default::default();
        let startup = [("timezone".into(), "UTC".into())];
        let session =
            Session::new(rules, binding, startup[..dice.below(2)].into(), Reported::default(), &share);
        Self { session, context, state, server, attached, from_client, taken, from_server, to_client }
    }

    fn link(&mut self) -> Link<'_> {
        Link::new(&mut self.session, &mut self.state, &mut self.to_client, &SCHEMA, &NoLimits)
    }

    /// Lets some of what is in transit arrive.
    fn step(&mut self, unread: &mut BytesMut, dice: &mut Dice) -> Result<(), End> {
        self.from_client.extend_from_slice(traced("from the client", &dice.piece(unread)));
        self.from_server.extend_from_slice(traced("from the server", &dice.piece(&mut self.server.replies)));
        if self.attached { self.relay(dice) } else { self.admit(dice) }?;
        assert!(dice.has_garbled || deliver(&mut self.to_client), "{:?}", self.to_client);
        Ok(())
    }

    fn admit(&mut self, dice: &mut Dice) -> Result<(), End> {
        let (used, need) = self.session.plan(&self.from_client, &mut |_| true, &mut self.to_client)?;
        self.from_client.advance(used);
        let Some(need) = need else { return Ok(()) };
        let checkout = if self.session.pin().is_some() { Checkout::Kept } else { Checkout::Fresh };
        let roll = dice.below(8);
        if roll == 1 {
            let refusal = PgError::new(SqlState::TOO_MANY_CONNECTIONS, "full");
            let used = self.session.refuse(&self.from_client, &refusal, &mut self.to_client)?;
            self.from_client.advance(used);
            return Ok(());
        }
        if self.state.must_close()
            || checkout == Checkout::Fresh && (roll > 4 || !self.from_server.is_empty())
        {
            (self.state, self.server, self.from_server) = Default::default();
        }
        let id = need.tenant.as_deref().unwrap_or(TENANTS[dice.below(TENANTS.len())]);
        let context =
            Context { tenant: id.into(), id: id.into(), may_pin: !dice.flip(), ..Context::default() };
        traced("attached as", id.as_bytes());
        self.context = Arc::new(context);
        let context = self.context.clone();
        let input = self.from_client.clone();
        self.taken = self.link().attach(&context, checkout, &input, |seal| seal.push_str("sealed"));
        self.attached = true;
        Ok(())
    }

    fn relay(&mut self, dice: &mut Dice) -> Result<(), End> {
        let mut link = Link::new(&mut self.session, &mut self.state, &mut self.to_client, &SCHEMA, &NoLimits);
        self.from_server.advance(link.server_data(&self.from_server)?);
        self.taken += link.client_data(&self.from_client[self.taken..])?;
        if !self.state.may_retry() {
            self.from_client.advance(std::mem::take(&mut self.taken));
        }
        let context = self.context.clone();
        match self.state.progress() {
            Progress::Open => {}
            Progress::Wants(_) if dice.flip() => {
                self.link().retarget(&context, |seal| seal.push_str("sealed"))
            }
            Progress::Wants(_) => {
                self.link().refuse_next(PgError::new(SqlState::INSUFFICIENT_PRIVILEGE, "no"))
            }
            Progress::Done | Progress::Retry => self.attached = false,
        }
        self.server.receive(traced("to the server", &self.state.unsent().split()), dice);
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
