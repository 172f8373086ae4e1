//! The right to one server, and the server itself while a client has it.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::SystemTime;

use super::now;
use super::party::Party;
use super::server::Server;
use super::server_pool::{Inner, Pool};
use super::stock::{Record, ServerId};
use super::target::Target;
use super::vetting::{OpenError, Requirements};
use crate::config::ServerUrl;
use crate::postgres::dial::DialError;
use crate::protocol::wire::{PgError, SqlState};
use crate::scheduler::Ticket;

/// A place within all caps. Dropping it, at any stage, frees the place and whatever filled it.
pub(super) struct Slot {
    pub(super) pool: Arc<Pool>,
    pub(super) ticket: Option<Ticket>,
    content: Content,
}

#[derive(Clone, Copy)]
enum Content {
    Empty,
    Dialing,
    Server(ServerId),
}

/// Why a slot could not be filled.
pub(super) enum Unfilled {
    /// The server is down, starting or full.
    ForNow,
    Refused(PgError),
}

impl Slot {
    pub(super) fn new(pool: Arc<Pool>, ticket: Ticket) -> Self {
        Self { pool, ticket: Some(ticket), content: Content::Empty }
    }

    pub(super) fn filled(mut self, id: ServerId, mut server: Box<Server>) -> Lease {
        self.content = Content::Server(id);
        server.plans_leak = !self.pool.controls.shares_plans.load(Ordering::Relaxed);
        Lease { server, slot: self }
    }

    pub(super) fn take_idle(
        &self,
        target: &Arc<Target>,
        party: &Arc<Party>,
    ) -> Option<(ServerId, Box<Server>)> {
        self.pool.lock().stock.take(now(), target, party)
    }

    /// Opens a server, closing an idle one of another target first if the pool is full.
    pub(super) async fn dial(
        &mut self,
        target: &Arc<Target>,
        party: &Arc<Party>,
    ) -> Result<(ServerId, Box<Server>), Unfilled> {
        if let Some(refusal) = target.recent_refusal() {
            return Err(Unfilled::Refused(refusal));
        }
        let (spec, host, generation, evicted) = {
            let mut inner = self.pool.lock();
            let Some(host) = inner.host(&self.pool.key) else {
                self.pool.recheck.notify_one();
                return inner
                    .health
                    .refusal
                    .clone()
                    .map_or(Err(Unfilled::ForNow), |refusal| Err(Unfilled::Refused(refusal)));
            };
            let full = inner.stock.open() >= inner.admission.scheduler.capacity();
            let evicted = if full { inner.stock.evict() } else { None };
            inner.stock.dialing += 1;
            self.content = Content::Dialing;
            (inner.spec.clone(), host, inner.generation, evicted)
        };
        if let Some(mut server) = evicted {
            server.close().await;
        }
        let url = ServerUrl { hosts: vec![host.clone()], ..target.url(&spec.url) };
        let required = Requirements {
            row_security: !target.login.tenantless,
            primary: spec.url.hosts.len() > 1 && !self.pool.key.is_replica(),
            seal: spec.seal.as_ref().filter(|_| !target.login.tenantless),
        };
        let opened = Server::open(&url, required).await;

        let mut inner = self.pool.lock();
        inner.stock.dialing -= 1;
        self.content = Content::Empty;
        if generation != inner.generation {
            return Err(Unfilled::ForNow);
        }
        let (server, greeting) = opened.map_err(|error| self.explain(&mut inner, target, &url, error))?;
        target.note_greeting(greeting);
        inner.health.note_reached(&self.pool.key);
        let (target, party, tls) = (target.clone(), party.clone(), server.stream.is_tls());
        let (pid, connected) = (server.pid, SystemTime::now());
        let record = Record {
            target,
            host,
            pid,
            tls,
            connected,
            opened: now(),
            party,
            idle_since: None,
            stale: false,
        };
        Ok((inner.stock.add(record), server))
    }

    fn explain(&self, inner: &mut Inner, target: &Target, url: &ServerUrl, error: OpenError) -> Unfilled {
        let refusal = match &error {
            OpenError::Dial(error) if error.is_transient() => {
                // A server that is merely full still serves the connections it has.
                let full = matches!(error, DialError::Refused { code, .. } if code == SqlState::TOO_MANY_CONNECTIONS.0);
                if full && !inner.stock.records.is_empty() {
                    inner.health.note_full(&self.pool.key, inner.stock.records.len());
                } else {
                    inner.health.note_unreachable(&self.pool.key, error);
                }
                self.pool.recheck.notify_one();
                return Unfilled::ForNow;
            }
            OpenError::Dial(error) => login_refusal(&self.pool, error),
            OpenError::UnsafeRole(refusal) => refusal.clone(),
        };
        if target.note_refusal(&refusal) {
            tracing::error!(pool = %self.pool.key, %url, "cannot use the server: {error}");
        }
        Unfilled::Refused(refusal)
    }

    fn vacate(&mut self, server: Option<Box<Server>>) {
        let Some(ticket) = self.ticket.take() else { return };
        let (now, mut inner) = (now(), self.pool.lock());
        let lifetime = inner.spec.lifetime;
        let surplus = match (self.content, server) {
            (Content::Server(id), Some(server)) => inner.stock.put(now, id, server, lifetime),
            (Content::Server(id), None) => inner.stock.records.remove(&id).and(None),
            (Content::Dialing, _) => {
                inner.stock.dialing -= 1;
                None
            }
            (Content::Empty, _) => None,
        };
        inner.admission.release(now, ticket);
        drop(inner);
        if let Some(mut server) = surplus {
            server.say_goodbye();
        }
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.vacate(None);
    }
}

/// What a client is told when the pooler's own login fails. The cause names hosts and roles, so it is logged.
pub(super) fn login_refusal(pool: &Pool, error: &DialError) -> PgError {
    let cause = match error {
        DialError::Refused { code, .. } if code == SqlState::INVALID_CATALOG_NAME.0 => {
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

/// A server on loan. Dropping it closes the server and frees its place.
pub(crate) struct Lease {
    // Declared first so that the socket closes before the place is given to another.
    server: Box<Server>,
    pub(super) slot: Slot,
}

impl Lease {
    /// Returns a server that is idle and owes no reply.
    pub(crate) fn release(self) {
        let Self { server, mut slot } = self;
        slot.vacate(Some(server));
    }

    /// Stops whatever a vanished client left running. The server counts against every cap until it has.
    pub(crate) async fn abandon(mut self) {
        let url = {
            let inner = self.slot.pool.lock();
            let record = self.id().and_then(|id| inner.stock.records.get(&id));
            record.map(|record| ServerUrl {
                hosts: vec![record.host.clone()],
                ..record.target.url(&inner.spec.url)
            })
        };
        if let Some(url) = url {
            Box::pin(self.server.stop(&url)).await;
        }
    }

    pub(super) fn id(&self) -> Option<ServerId> {
        match self.slot.content {
            Content::Server(id) => Some(id),
            Content::Empty | Content::Dialing => None,
        }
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
