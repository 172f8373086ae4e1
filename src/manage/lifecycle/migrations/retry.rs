//! Waiting for locks briefly and often, since a table's queries queue behind whoever waits to alter it.

use std::time::Duration;

use tokio_postgres::error::SqlState;

use crate::manage::lifecycle::Error;

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

#[derive(Clone, Copy)]
pub(crate) struct LockPolicy {
    pub(crate) timeout: Duration,
    pub(crate) retries: u32,
}

impl LockPolicy {
    /// Under PostgreSQL's default `deadlock_timeout`, so that the migration gives way before a tenant's transaction.
    pub(crate) const DEFAULT: Self = Self { timeout: Duration::from_millis(500), retries: 20 };

    /// After the failure of an attempt, counted from 0: pauses if another is due, and otherwise returns the error.
    pub(crate) async fn pause(self, attempt: u32, failure: Failure) -> Result<(), Error> {
        match failure {
            Failure::Busy(_) if attempt < self.retries => {
                tokio::time::sleep(FIRST_PAUSE.saturating_mul(1 << attempt.min(8)).min(LONGEST_PAUSE)).await;
                Ok(())
            }
            Failure::Busy(error) => Err(Error::While {
                doing: format!("still busy after {attempt} retries"),
                source: error.into(),
            }),
            Failure::Final(error) => Err(error),
        }
    }
}

/// Why one attempt at a place failed.
pub(crate) enum Failure {
    /// Someone else had a lock.
    Busy(Error),
    Final(Error),
}

impl Failure {
    /// `explain` puts the server's error into words.
    pub(super) fn of(
        error: tokio_postgres::Error,
        explain: impl FnOnce(tokio_postgres::Error) -> Error,
    ) -> Self {
        match error.code() {
            Some(&SqlState::LOCK_NOT_AVAILABLE | &SqlState::T_R_DEADLOCK_DETECTED) => {
                Self::Busy(explain(error))
            }
            _ => Self::Final(explain(error)),
        }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error {
            Error::Database(error) => error.into(),
            other => Self::Final(other),
        }
    }
}

impl From<tokio_postgres::Error> for Failure {
    fn from(error: tokio_postgres::Error) -> Self {
        Self::of(error, Error::Database)
    }
}
