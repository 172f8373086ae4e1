//! The clocks of one transaction. They run in the pooler, where no client can lift them.

use std::time::{Duration, Instant};

use crate::config::tenancy::Limits;
use crate::protocol::session::ServerState;
use crate::protocol::wire::{PgError, SqlState};

/// How long a client that has only prepared statements may keep its server without a Sync.
const PREPARE_ONLY_TIMEOUT: Duration = Duration::from_millis(100);
/// PL/pgSQL can catch a cancel, so a statement that outlives one by this long loses its connection.
const CANCEL_TIMEOUT: Duration = Duration::from_secs(2);

/// What to do when a clock runs out.
pub(super) enum Expiry {
    SyncUnseen,
    Cancel(PgError),
    Close(PgError),
}

/// What the server is doing, as far as the clocks care.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    /// Working on the statement that follows this many.
    Working(u64),
    Waiting,
    PrepareOnly,
}

#[derive(Clone, Copy)]
enum Clock {
    PrepareOnly,
    Statement(Duration),
    Cancelled(Duration),
    Idle(Duration),
    Transaction(Duration),
}

pub(super) struct Clocks {
    began: Instant,
    phase: Option<(Phase, Instant)>,
    /// When the current statement was cancelled for taking too long.
    cancelled: Option<Instant>,
    next: Option<Clock>,
}

impl Clocks {
    pub(super) fn new(began: Instant) -> Self {
        Self { began, phase: None, cancelled: None, next: None }
    }

    /// When the first clock runs out. `statements` is how many have ended.
    pub(super) fn deadline(
        &mut self,
        server: &ServerState,
        statements: u64,
        limits: &Limits,
    ) -> Option<Instant> {
        let timeouts =
            [limits.statement_timeout, limits.idle_in_transaction_timeout, limits.transaction_timeout];
        let phase = match (server.is_prepare_only(), server.is_working()) {
            (true, _) => Phase::PrepareOnly,
            _ if timeouts == [None; 3] => return None,
            (_, true) => Phase::Working(statements),
            (_, false) => Phase::Waiting,
        };
        let since = match self.phase {
            Some((known, since)) if known == phase => since,
            _ => {
                self.cancelled = None;
                self.phase.insert((phase, Instant::now())).1
            }
        };
        let [statement, idle, transaction] = timeouts;
        let current = match (phase, self.cancelled) {
            (Phase::PrepareOnly, _) => Some((since + PREPARE_ONLY_TIMEOUT, Clock::PrepareOnly)),
            (Phase::Working(_), Some(at)) => {
                statement.map(|limit| (at + CANCEL_TIMEOUT, Clock::Cancelled(limit)))
            }
            (Phase::Working(_), None) => {
                statement.and_then(|limit| Some((since.checked_add(limit)?, Clock::Statement(limit))))
            }
            (Phase::Waiting, _) => {
                idle.and_then(|limit| Some((since.checked_add(limit)?, Clock::Idle(limit))))
            }
        };
        let whole =
            transaction.and_then(|limit| Some((self.began.checked_add(limit)?, Clock::Transaction(limit))));
        let first = current.into_iter().chain(whole).min_by_key(|clock| clock.0);
        self.next = first.map(|clock| clock.1);
        first.map(|clock| clock.0)
    }

    pub(super) fn expire(&mut self) -> Option<Expiry> {
        let over = |code, action: &str, setting: &str, limit| {
            PgError::new(
                code,
                format!("{action} due to the tenant's {setting} of {}", humantime::format_duration(limit)),
            )
        };
        let closing = "terminating connection";
        Some(match self.next.take()? {
            Clock::PrepareOnly => Expiry::SyncUnseen,
            Clock::Statement(limit) => {
                self.cancelled = Some(Instant::now());
                Expiry::Cancel(over(
                    SqlState::QUERY_CANCELED,
                    "canceling statement",
                    "statement_timeout",
                    limit,
                ))
            }
            Clock::Cancelled(limit) => {
                Expiry::Close(over(SqlState::QUERY_CANCELED, closing, "statement_timeout", limit))
            }
            Clock::Idle(limit) => Expiry::Close(over(
                SqlState::IDLE_IN_TRANSACTION_TIMEOUT,
                closing,
                "idle_in_transaction_timeout",
                limit,
            )),
            Clock::Transaction(limit) => {
                Expiry::Close(over(SqlState::TRANSACTION_TIMEOUT, closing, "transaction_timeout", limit))
            }
        })
    }
}
