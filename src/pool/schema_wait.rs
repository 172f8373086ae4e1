//! Keeps a transaction from starting until the model of its database is fit to judge it.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, timeout, timeout_at};

use super::handle::{AcquireError, PoolHandle};
use super::lease::Lease;
use super::schema::{Failure, Requirement};
use super::server_pool::WaitReason;
use crate::protocol::model::Snapshot;
use crate::protocol::session::SchemaChange;
use crate::protocol::wire::{PgError, SqlState};
use futures_util::future::{BoxFuture, FutureExt};

impl PoolHandle {
    /// Waits for a change of the schema to be read, if one is known of. Returns whether it did.
    pub(super) async fn await_change(&self, required: Requirement) -> bool {
        if !self.login.schema.load().database.is_changing(required) || self.is_paused() {
            return false;
        }
        let _parked = self.pool.park(&self.claim.principal, WaitReason::Connecting);
        let view = self.login.schema.load_full();
        Box::pin(view.database.await_change()).await;
        true
    }

    /// Waits with no server in hand, since the watcher may need that server's place.
    ///
    /// A model that could not be checked is served as it is, marked as not current. The lack of one refuses, and
    /// so does a server that answers but does not let its catalogs be read.
    pub(super) async fn await_schema(
        &self,
        required: Requirement,
        deadline: Instant,
    ) -> Result<(), AcquireError> {
        let _parked = self.pool.park(&self.claim.principal, WaitReason::Connecting);
        // A pause is waited out in the pool's queue, and the model is looked at again after that.
        while !self.is_paused() {
            // A reload may point the pool at another database meanwhile.
            let view = self.login.schema.load_full();
            let schema = &view.database;
            if schema.is_ready(required) {
                break;
            }
            match timeout_at(deadline, schema.check()).await {
                _ if schema.suffices(required) => break,
                Ok(Err(Failure::Refused(refusal))) => {
                    // The pool's own dial tells its health, and its error is that of this client's login.
                    self.acquire(deadline.saturating_duration_since(Instant::now())).await?.release();
                    return Err(AcquireError::Refused(refusal));
                }
                Ok(Err(failure @ (Failure::NoLogin | Failure::TooLarge))) => {
                    return Err(self.unread(Some(failure)));
                }
                Ok(_) => {}
                Err(_) if self.is_paused() => {}
                Err(_) if self.pool.lock().health.is_down() => return Err(AcquireError::Unreachable),
                Err(_) => return Err(self.unread(schema.failure())),
            }
        }
        Ok(())
    }

    fn unread(&self, failure: Option<Failure>) -> AcquireError {
        if failure == Some(Failure::Unreachable) {
            return AcquireError::Unreachable;
        }
        let cause = failure.map_or("reading it took longer than queue_timeout".into(), |it| it.to_string());
        let message = format!(
            "database \"{}\" serves no tenant until the pooler has read its schema: {cause}",
            self.pool.key.database
        );
        let refusal = PgError::new(SqlState::CANNOT_CONNECT_NOW, message);
        AcquireError::Refused(refusal.with_hint("Try again. The pooler's log has the details."))
    }
}

impl Lease {
    /// The latest model of this server's database.
    pub(crate) fn schema(&self) -> Arc<Snapshot> {
        self.schema.snapshot()
    }

    /// Resolves once the model knows what the latest transaction did to the schema, or a check has failed. After
    /// DDL the model is not current until then. `None` if there is nothing to wait for.
    pub(crate) fn schema_refresh(&self) -> Option<BoxFuture<'static, ()>> {
        let database = || self.schema.database.clone();
        match self.session.schema_change() {
            SchemaChange::None => None,
            SchemaChange::Possible => Some(database().poll().boxed()),
            SchemaChange::Written => Some(database().refresh().boxed()),
        }
    }

    /// For a server that came after a pause, a reload or a long wait. `None` if no model of its database will do.
    pub(super) async fn confirm_schema(self, required: Requirement, max_wait: Duration) -> Option<Self> {
        let view = self.schema.clone();
        let _ = timeout(max_wait, view.database.check()).await;
        if view.database.suffices(required) {
            return Some(self);
        }
        self.release();
        None
    }
}
