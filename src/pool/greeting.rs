//! The parameters that a client is told at login, as a server that was opened just now would report them.

use std::time::Duration;

use tokio::time::timeout;

use super::admission::Claim;
use super::dialling::ConnectError;
use super::handle::{AcquireError, PoolHandle};
use super::recheck;
use super::route::Route;
use super::server_login::Greeting;
use crate::protocol::wire::PgError;

/// How long a login waits for PostgreSQL to come up.
const GREETING_TIMEOUT: Duration = Duration::from_secs(30);
/// How long it waits for a newer greeting, if there is an old one.
const REFRESH_TIMEOUT: Duration = Duration::from_secs(2);
const FIRST_READING_TIMEOUT: Duration = Duration::from_secs(5);

impl Route {
    /// The first call opens a server, outside the tenant's cap, and waits for PostgreSQL or the end of a pause to do so.
    pub(crate) async fn greeting(&self) -> Result<Greeting, PgError> {
        let login = &self.primary.login;
        if login.is_greeting_outdated() {
            Box::pin(self.refresh_greeting()).await?;
        }
        loop {
            if let Some(greeting) = login.greeting() {
                self.prepare_schema().await;
                return Ok(greeting);
            }
            if login.is_refused() && login.servers.get() > 0 && Box::pin(self.retry_login()).await? {
                continue;
            }
            let internal = self.internal();
            let lease = Box::pin(internal.acquire(GREETING_TIMEOUT)).await.map_err(|it| self.explain(it))?;
            // If the greeting was cleared meanwhile, the URL or login has changed, so the server is closed.
            if login.greeting().is_some() {
                lease.release();
            }
        }
    }

    /// Whether PostgreSQL no longer accepts the credentials that this client brought.
    pub(crate) fn is_locked_out(&self) -> bool {
        self.primary.login.key.is_clients_own && self.primary.login.is_refused()
    }

    pub(super) fn internal(&self) -> PoolHandle {
        let claim = Claim::internal(self.primary.login.own_principal.clone());
        PoolHandle { claim, ..self.primary.clone() }
    }

    /// Opens a server, if one can be had soon. Otherwise the client's first transaction corrects what it was told.
    async fn refresh_greeting(&self) -> Result<(), PgError> {
        let must_wait = {
            let inner = self.primary.pool.lock();
            let scheduler = &inner.admission.scheduler;
            inner.health.is_down() || scheduler.load().held >= scheduler.capacity()
        };
        if must_wait || self.primary.is_paused() {
            return Ok(());
        }
        match timeout(REFRESH_TIMEOUT, self.internal().acquire(REFRESH_TIMEOUT)).await {
            Ok(Ok(lease)) => lease.release(),
            Ok(Err(AcquireError::Refused(refusal))) => return Err(refusal),
            _ => {}
        }
        Ok(())
    }

    /// Asks PostgreSQL again for a login that it has refused, and leaves the open clients their servers.
    /// False if there was no answer.
    async fn retry_login(&self) -> Result<bool, PgError> {
        let PoolHandle { pool, login, .. } = &self.primary;
        let _turn = login.retrying.lock().await;
        match login.recent_refusal() {
            Some(refusal) => Err(refusal),
            None if login.greeting().is_some() => Ok(true),
            None => match recheck::log_in(pool, login).await {
                Err(ConnectError::Refused(refusal)) => Err(refusal),
                outcome => Ok(outcome.is_ok()),
            },
        }
    }

    /// Has the schema checked while the client logs in. A first reading is waited for, since it can take longer
    /// than a short `queue_timeout`.
    async fn prepare_schema(&self) {
        let view = self.primary.login.schema.load_full();
        if self.primary.is_paused() || view.database.is_ready(self.required) {
            return;
        }
        view.database.expect_use();
        if self.schema().generation == 0 {
            let _ = Box::pin(timeout(FIRST_READING_TIMEOUT, view.database.check())).await;
        }
    }
}
