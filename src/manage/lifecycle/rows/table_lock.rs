//! Changing a table's triggers while it is in use. Others queue behind our request for its lock, so we ask briefly
//! and often.

use std::time::{Duration, Instant};

use tokio_postgres::error::SqlState;
use tokio_postgres::{Client, Transaction};

use crate::manage::lifecycle::error::{Result, refuse};

pub(super) const RETRY_AFTER: Duration = Duration::from_millis(200);
/// The first wait for the lock. It grows by as much every few attempts, since a table on which transactions always
/// overlap is never free for a short one.
const STEP: Duration = Duration::from_millis(50);
const ATTEMPTS_PER_STEP: u32 = 4;

pub(super) struct Attempts {
    /// As it follows LOCK.
    table: String,
    deadline: Instant,
    longest_wait: Duration,
    failed: u32,
}

impl Attempts {
    /// For statements that wait for the table's writers, as CREATE TRIGGER does.
    pub(super) fn for_writers(table: String, timeout: Duration) -> Self {
        Self { table, deadline: Instant::now() + timeout, longest_wait: 12 * STEP, failed: 0 }
    }

    /// For those that wait for its readers too, as DROP TRIGGER does.
    pub(super) fn for_readers(table: String, deadline: Instant) -> Self {
        Self { table, deadline, longest_wait: 3 * STEP, failed: 0 }
    }

    /// The lock that this takes stops no writer. It waits out autovacuum, and other moves that edit the triggers.
    pub(super) async fn begin<'a>(&self, client: &'a mut Client) -> Result<Transaction<'a>> {
        let wait = self.longest_wait.min(STEP * (1 + self.failed / ATTEMPTS_PER_STEP)).as_millis();
        let patience = self.deadline.saturating_duration_since(Instant::now()).max(Duration::from_secs(5));
        let work = client.transaction().await?;
        work.batch_execute(&format!(
            "SET LOCAL lock_timeout = {}; LOCK {} IN SHARE UPDATE EXCLUSIVE MODE; SET LOCAL lock_timeout = {wait}",
            patience.as_millis(),
            self.table
        ))
        .await?;
        Ok(work)
    }

    /// Runs `statements` and commits. Returns false, after a pause, if they did not get their lock.
    pub(super) async fn commit(&mut self, work: Transaction<'_>, statements: &str) -> Result<bool> {
        match work.batch_execute(statements).await {
            Err(error) if error.code() == Some(&SqlState::LOCK_NOT_AVAILABLE) => work.rollback().await?,
            other => return Ok(other.and(work.commit().await).map(|()| true)?),
        }
        self.failed += 1;
        tokio::time::sleep(RETRY_AFTER).await;
        Ok(false)
    }

    pub(super) fn has_time_left(&self) -> bool {
        Instant::now() < self.deadline
    }

    pub(super) fn ensure_time_left(&self) -> Result<()> {
        if !self.has_time_left() {
            refuse!("a transaction that wrote to it stayed open for too long; --timeout waits longer");
        }
        Ok(())
    }

    /// Runs statements that do not depend on what the triggers are now.
    pub(super) async fn run(mut self, client: &mut Client, statements: &str) -> Result<()> {
        loop {
            let work = self.begin(client).await?;
            if self.commit(work, statements).await? {
                return Ok(());
            }
            self.ensure_time_left()?;
        }
    }
}
