//! The session core: messages in, messages out, with no socket and no clock.
//!
//! A [`Session`] is what one client has built up, and a [`ServerState`] is what one server connection holds.
//! Between transactions the session reads alone, with [`Session::plan`]. For a transaction the two are joined
//! in a [`Link`], which makes the server look like the client's private connection.
//!
//! One *unit* is in flight at a time: the messages up to a Sync, Query or FunctionCall. So the transaction
//! status is always known when the next unit starts, and every transaction is admitted on its own.

mod cache;
mod choice;
mod context;
mod effects;
mod errors;
mod exchange;
mod holding;
mod ledger;
mod link;
mod lookahead;
mod own;
mod planning;
mod portals;
mod prepared;
mod probe;
mod profile;
mod replies;
mod reported;
mod request;
mod requests;
mod resets;
mod rewrite;
mod scripts;
mod server;
mod settings;
mod settling;
mod statements;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use bytes::BytesMut;

use crate::protocol::statement::{Dialect, Hold};
use crate::protocol::wire::{PgError, Setting, Status};
use choice::Choice;
pub(crate) use exchange::{Progress, Tenure};
pub(crate) use link::Link;
pub(crate) use lookahead::Need;
pub(crate) use own::Census;
pub(crate) use planning::Plan;
pub(crate) use prepared::Budget;
use prepared::{Names, Statement};
pub(crate) use profile::Context;
pub(crate) use reported::Reported;
pub(crate) use server::ServerState;
use settings::Settings;

/// Bytes waiting to be written.
#[derive(Default)]
pub(crate) struct Outbox {
    pub(crate) to_client: BytesMut,
    pub(crate) to_server: BytesMut,
}

/// The settings that the core obeys.
#[derive(Clone, Debug)]
pub(crate) struct Rules {
    /// The PostgreSQL setting that carries the tenant's id.
    pub(crate) tenant_setting: Box<str>,
    pub(crate) max_query_size: usize,
    pub(crate) client_statements: Budget,
    pub(crate) server_statements: Budget,
    pub(crate) prepare_unnamed: bool,
    /// Whether to remember each transaction's latest statement, for the slow-query log.
    pub(crate) keep_text: bool,
    /// Whether BEGIN waits in the pooler until it is known where the transaction should run.
    pub(crate) hold_begin: bool,
}

/// How a login comes by its tenant.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Binding {
    /// It has one, for good.
    Fixed,
    /// It chooses one by setting the tenant's id.
    Service,
    /// It has none and is not held to one, as a maintenance login.
    Free,
}

/// What the core asks of the shell in the middle of a message.
pub(crate) trait Host {
    /// The tenant's limits and what remains of them, as JSON.
    fn limits(&self) -> String;
}

/// Why a client's connection must end.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum End {
    /// The client said goodbye.
    Terminated,
    /// The client is to be told this.
    Fatal(PgError),
    /// The server rejects a setting of the client's or the tenant's.
    BadSetting(PgError),
    /// The server's last words are on their way to the client already.
    ServerFatal,
}

impl From<crate::protocol::wire::Malformed> for End {
    fn from(malformed: crate::protocol::wire::Malformed) -> Self {
        Self::Fatal(PgError::new(crate::protocol::wire::SqlState::PROTOCOL_VIOLATION, malformed.0))
    }
}

/// Why a client keeps its server between transactions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Pin {
    Holds(Hold),
    /// More settings than are carried from server to server.
    Settings,
    /// The server could not be asked what the client left.
    Unknown,
}

impl Pin {
    pub(crate) fn describe(self) -> &'static str {
        match self {
            Self::Holds(hold) => hold.describe(),
            Self::Settings => "too many settings",
            Self::Unknown => "unknown session state",
        }
    }

    /// Whether rows may lie in the session, where row-level security no longer guards them.
    pub(crate) fn may_hold_rows(self) -> bool {
        matches!(self, Self::Holds(Hold::TempTable | Hold::Cursor) | Self::Unknown)
    }
}

/// What the client's statements have come to since the shell last took it.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Tally {
    pub(crate) statements: u64,
    pub(crate) rows: u64,
    pub(crate) errors: u64,
}

/// A session's serial number, and how many transactions it has begun.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Turn(u64, u64);

impl Turn {
    fn bytes(self) -> [u8; 16] {
        (u128::from(self.0) << 64 | u128::from(self.1)).to_be_bytes()
    }
}

/// What one client has built up, which follows it from server to server.
pub(crate) struct Session {
    pub(crate) rules: Rules,
    pub(crate) tally: Tally,
    binding: Binding,
    settings: Settings,
    reported: Reported,
    names: Names,
    unnamed: Option<Arc<Statement>>,
    status: Status,
    /// The opening statements of a transaction that no server has seen yet.
    held: Vec<Arc<Statement>>,
    /// An extended-protocol message failed, so all up to the next Sync is dropped.
    skipping: bool,
    /// Bytes still to come of a message that is being dropped.
    dropping: usize,
    choice: Choice,
    pin: Option<Pin>,
    /// The context of the latest transaction.
    latest: Option<Arc<Context>>,
    /// The latest context that had a tenant.
    last_tenant: Option<Arc<Context>>,
    /// The latest attempt met a stale statement, so the next one parses afresh.
    distrusts_cache: bool,
    turn: Turn,
    /// It has seeded `random()`, and so keeps its server until DISCARD ALL.
    is_seeded: bool,
}

impl Session {
    /// `reported` is what the client was told of its parameters at login.
    pub(crate) fn new(rules: Rules, binding: Binding, startup: Arc<[Setting]>, reported: Reported) -> Self {
        static SESSIONS: AtomicU64 = AtomicU64::new(0);
        Self {
            rules,
            tally: Tally::default(),
            binding,
            settings: Settings::new(binding, startup),
            reported,
            names: Names::default(),
            unnamed: None,
            status: Status::Idle,
            held: Vec::new(),
            skipping: false,
            dropping: 0,
            choice: Choice::Nobody,
            pin: None,
            latest: None,
            last_tenant: None,
            distrusts_cache: false,
            turn: Turn(SESSIONS.fetch_add(1, Ordering::Relaxed), 0),
            is_seeded: false,
        }
    }

    pub(crate) fn pin(&self) -> Option<Pin> {
        self.pin
    }

    /// Whether `id` is a tenant's, and the client last ran as another.
    pub(crate) fn ran_as_other_than(&self, id: &str) -> bool {
        !id.is_empty() && self.last_tenant.as_ref().is_some_and(|last| *last.id != *id)
    }

    /// Whether the client believes that it is inside a transaction block.
    pub(crate) fn in_block(&self) -> bool {
        self.status != Status::Idle
    }

    pub(crate) fn reported(&self) -> &Reported {
        &self.reported
    }

    pub(crate) fn dialect(&self) -> Dialect {
        let value = |name| self.reported.get(name).unwrap_or_default();
        Dialect::new(value("standard_conforming_strings"), value("client_encoding"))
    }
}
