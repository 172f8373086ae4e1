//! The right to one server, and the server itself while a client has it.

use std::ops::{Deref, DerefMut};
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use tokio::time::timeout;

use super::connections::{Record, ServerId};
use super::now;
use super::principal::Principal;
use super::server::Server;
use super::server_login::{Greeting, ServerLogin};
use super::server_pool::{Inner, Pool};
use super::spec::{Site, no_such_database};
use super::vetting::{OpenError, Requirements};
use crate::config::ServerUrl;
use crate::postgres::dial::DialError;
use crate::protocol::wire::{PgError, SqlState};
use crate::scheduler::Ticket;

/// A dial that takes this long may be queueing in a session pooler, behind the watcher's connection.
const SLOW_DIAL: Duration = Duration::from_secs(2);

/// The scheduler's permission to use one server. Dropping it frees that, at any stage.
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
pub(super) enum ConnectError {
    /// The server is down, starting or full.
    Transient,
    Refused(PgError),
}

impl Slot {
    pub(super) fn new(pool: Arc<Pool>, ticket: Ticket) -> Self {
        Self { pool, ticket: Some(ticket), content: Content::Empty }
    }

    pub(super) fn filled(mut self, id: ServerId, server: Box<Server>) -> Lease {
        self.content = Content::Server(id);
        Lease { server, slot: self }
    }

    pub(super) fn take_idle(
        &self,
        login: &Arc<ServerLogin>,
        principal: &Arc<Principal>,
    ) -> Option<(ServerId, Box<Server>)> {
        self.pool.lock().connections.take(now(), login, principal)
    }

    /// Opens a server, closing an idle one of another login first if the pool is full.
    pub(super) async fn dial(
        &mut self,
        login: &Arc<ServerLogin>,
        principal: &Arc<Principal>,
    ) -> Result<(ServerId, Box<Server>), ConnectError> {
        if let Some(refusal) = login.recent_refusal() {
            return Err(ConnectError::Refused(refusal));
        }
        let (spec, host, generation, evicted) = {
            let mut inner = self.pool.lock();
            let Some(host) = inner.host(&self.pool.key) else {
                self.pool.recheck.notify_one();
                return inner
                    .health
                    .refusal
                    .clone()
                    .map_or(Err(ConnectError::Transient), |refusal| Err(ConnectError::Refused(refusal)));
            };
            let full = inner.connections.open() >= inner.admission.scheduler.capacity();
            let evicted = if full { inner.connections.evict() } else { None };
            inner.connections.dialing += 1;
            self.content = Content::Dialing;
            (inner.spec.clone(), host, inner.generation, evicted)
        };
        if let Some(mut server) = evicted {
            server.close().await;
        }
        let url = ServerUrl { hosts: vec![host.clone()], ..login.url(&spec.url) };
        let required = Requirements {
            row_security: !login.key.tenantless,
            primary: spec.url.hosts.len() > 1 && !self.pool.key.is_replica(),
            seal: spec.seal.as_ref().filter(|_| !login.key.tenantless),
        };
        let opened = self.open(&url, required, login).await;

        let mut inner = self.pool.lock();
        inner.connections.dialing -= 1;
        self.content = Content::Empty;
        if generation != inner.generation {
            return Err(ConnectError::Transient);
        }
        let (mut server, greeting) = opened.map_err(|error| self.explain(&mut inner, login, &url, error))?;
        server.identify(self.pool.key.is_replica());
        login.note_greeting(greeting);
        inner.health.note_reached(&self.pool.key);
        let (login, principal, tls) = (login.clone(), principal.clone(), server.stream.is_tls());
        let (pid, connected) = (server.pid, SystemTime::now());
        let record = Record {
            login,
            host,
            pid,
            tls,
            connected,
            opened: now(),
            principal,
            idle_since: None,
            stale: false,
        };
        server.schema.database.expect_use();
        Ok((inner.connections.add(record), server))
    }

    async fn open(
        &self,
        url: &ServerUrl,
        required: Requirements<'_>,
        login: &ServerLogin,
    ) -> Result<(Box<Server>, Greeting), OpenError> {
        let schema = login.schema.load_full();
        let mut opening = pin!(Server::open(url, required, schema.clone()));
        if let Ok(opened) = timeout(SLOW_DIAL, &mut opening).await {
            return opened;
        }
        if !self.pool.key.is_replica() {
            schema.database.make_room();
        }
        opening.await
    }

    fn explain(
        &self,
        inner: &mut Inner,
        login: &ServerLogin,
        url: &ServerUrl,
        error: OpenError,
    ) -> ConnectError {
        let refusal = match &error {
            OpenError::Dial(error) if error.is_transient() => {
                // A server that is merely full still serves the connections it has.
                let full = matches!(error, DialError::Refused { code, .. } if code == SqlState::TOO_MANY_CONNECTIONS.0);
                let schema = &login.schema.load().database;
                if full && !self.pool.key.is_replica() && self.pool.schemas.make_room(schema) {
                    return ConnectError::Transient;
                }
                if full && !inner.connections.records.is_empty() {
                    inner.health.note_full(&self.pool.key, inner.connections.records.len());
                } else {
                    inner.health.note_unreachable(&self.pool.key, error);
                }
                self.pool.recheck.notify_one();
                return ConnectError::Transient;
            }
            OpenError::Dial(error) => login_error(&self.pool, error),
            OpenError::UnsafeRole(refusal) => refusal.clone(),
        };
        if login.note_refusal(&refusal) {
            tracing::error!(pool = %self.pool.key, %url, "cannot use the server: {error}");
        }
        ConnectError::Refused(refusal)
    }

    fn vacate(&mut self, server: Option<Box<Server>>) {
        let Some(ticket) = self.ticket.take() else { return };
        let (now, mut inner) = (now(), self.pool.lock());
        let lifetime = inner.spec.lifetime;
        let surplus = match (self.content, server) {
            (Content::Server(id), Some(server)) => inner.connections.put(now, id, server, lifetime),
            (Content::Server(id), None) => inner.connections.records.remove(&id).and(None),
            (Content::Dialing, _) => {
                inner.connections.dialing -= 1;
                None
            }
            (Content::Empty, _) => None,
        };
        inner.admission.release(now, ticket);
        drop(inner);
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

    /// Stops whatever a vanished client left running. The server counts against every cap until it has.
    pub(crate) async fn abandon(mut self) {
        let url = {
            let inner = self.slot.pool.lock();
            let record = self.id().and_then(|id| inner.connections.records.get(&id));
            record.map(|record| ServerUrl {
                hosts: vec![record.host.clone()],
                ..record.login.url(&inner.spec.url)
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
