//! The right to one server, and the server itself while a client has it.

use std::future::poll_fn;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use super::connections::ServerId;
use super::liveness::Cut;
use super::now;
use super::principal::Principal;
use super::server::Server;
use super::server_login::ServerLogin;
use super::server_pool::Pool;
use super::spec::{Site, no_such_database};
use crate::postgres::dial::DialError;
use crate::protocol::wire::{PgError, SqlState};
use crate::scheduler::Ticket;

/// The scheduler's permission to use one server. Dropping it frees that, at any stage.
pub(super) struct Slot {
    pub(super) pool: Arc<Pool>,
    pub(super) ticket: Option<Ticket>,
    server: Option<ServerId>,
}

impl Slot {
    pub(super) fn new(pool: Arc<Pool>, ticket: Ticket) -> Self {
        Self { pool, ticket: Some(ticket), server: None }
    }

    pub(super) fn filled(mut self, id: ServerId, server: Box<Server>) -> Lease {
        self.server = Some(id);
        Lease { server, slot: self }
    }

    pub(super) fn take_idle(
        &self,
        login: &Arc<ServerLogin>,
        principal: &Arc<Principal>,
    ) -> Option<(ServerId, Box<Server>)> {
        self.pool.lock().connections.take(now(), login, principal)
    }

    fn vacate(&mut self, server: Option<Box<Server>>) {
        let Some(ticket) = self.ticket.take() else { return };
        let (now, mut inner) = (now(), self.pool.lock());
        let lifetime = inner.spec.lifetime;
        let surplus = match (self.server, server) {
            (Some(id), Some(server)) => inner.connections.put(now, id, server, lifetime),
            (Some(id), None) => inner.connections.records.remove(&id).and(None),
            (None, _) => None,
        };
        inner.admission.release(now, ticket);
        let is_awaited = !inner.parked.is_empty();
        drop(inner);
        if is_awaited {
            self.pool.changed.notify_waiters();
        }
        if let Some(mut server) = surplus {
            server.send_terminate();
        }
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.vacate(None);
    }
}

/// What a client is told when the pooler's own login fails. The cause names hosts and roles, so it is logged.
pub(super) fn login_error(pool: &Pool, error: &DialError) -> PgError {
    let cause = match error {
        DialError::Refused { code, .. } if code == SqlState::INVALID_CATALOG_NAME.0 => {
            if pool.key.site == Site::Wildcard {
                return no_such_database(&pool.key.database);
            }
            "the server has no such database"
        }
        DialError::Refused { .. } => "the server refused the pooler's login",
        DialError::Tls(_) => "TLS to the server failed",
        _ => "the pooler could not log in to the server",
    };
    PgError::new(
        SqlState::CONNECTION_FAILURE,
        format!("database \"{}\" is not available: {cause}", pool.key.database),
    )
    .with_hint("The pooler's log has the details.")
}

/// A server that a client has checked out. Dropping it closes the server and frees its slot.
pub(crate) struct Lease {
    // Declared first so that the socket closes before the slot is given to another.
    server: Box<Server>,
    pub(super) slot: Slot,
}

impl Lease {
    /// Returns a server that is idle and owes no reply.
    pub(crate) fn release(self) {
        let Self { server, mut slot } = self;
        slot.vacate(Some(server));
    }

    /// Stops whatever a vanished client left running. Until it has, the server counts against every cap, unless its
    /// connection is lost.
    pub(crate) async fn abandon(self) {
        let Self { mut server, slot } = self;
        let found = {
            let inner = slot.pool.lock();
            let record = slot.server.and_then(|id| inner.connections.records.get(&id));
            record.map(|record| Box::new((record.url(&inner.spec), record.backend.clone())))
        };
        let (Some(found), liveness) = (found, server.liveness.clone()) else { return };
        let mut stopping = Box::pin(server.stop(&found.0, &found.1));
        let has_closed = tokio::select! {
            biased;
            () = poll_fn(|cx| liveness.poll_cut(Cut::Lost, cx)) => None,
            has_closed = &mut stopping => Some(has_closed),
        };
        if has_closed == Some(false) {
            tracing::warn!(pool = %slot.pool.key, "gave up on a server that has fallen silent");
            slot.pool.lock().connections.close_unproven(now());
        }
        drop(slot);
        // The backend may still hold locks.
        if has_closed.is_none() {
            stopping.await;
        }
    }

    pub(super) fn id(&self) -> Option<ServerId> {
        self.slot.server
    }
}

impl Deref for Lease {
    type Target = Server;

    fn deref(&self) -> &Server {
        &self.server
    }
}

impl DerefMut for Lease {
    fn deref_mut(&mut self) -> &mut Server {
        &mut self.server
    }
}
