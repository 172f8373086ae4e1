//! Opens servers in tasks of their own, so that a client can take one that falls idle meanwhile.

use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use tokio::sync::oneshot;
use tokio::time::{Instant, timeout};

use super::connections::{Record, ServerId};
use super::lease::login_error;
use super::liveness::Silence;
use super::principal::Principal;
use super::server::Server;
use super::server_login::ServerLogin;
use super::server_pool::{Inner, Pool, Shortage};
use super::vetting::{OpenError, Requirements, Vetted};
use super::{now, succession};
use crate::config::{Host, ServerUrl};
use crate::postgres::dial::DialError;
use crate::protocol::seal::SealKeys;
use crate::protocol::wire::PgError;
use crate::util::Counted;

/// A dial that takes this long may be queueing in a session pooler, behind the watcher's connection.
const SLOW_DIAL: Duration = Duration::from_secs(2);
/// A dial that nobody waits for is given up after this long.
const UNWANTED_DIAL: Duration = Duration::from_secs(5);
/// How often a dial looks whether it is still wanted.
const TICK: Duration = Duration::from_millis(100);

/// Why no server could be had.
pub(super) enum ConnectError {
    /// The server is down, starting or full.
    Transient,
    Refused(PgError),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Urgency {
    /// If PostgreSQL is full, others make room.
    ClientWaits,
    Warming,
}

/// How to open one more connection of a login, as things stood when it was asked for.
pub(super) struct Plan {
    pub(super) login: Arc<ServerLogin>,
    pub(super) url: ServerUrl,
    pub(super) generation: u64,
    host: Host,
    /// The watcher's login stamp.
    stamp: Option<u64>,
    seal: Option<SealKeys>,
}

impl Plan {
    pub(super) fn new(pool: &Pool, inner: &Inner, login: &Arc<ServerLogin>) -> Result<Self, ConnectError> {
        let Some(host) = inner.host(&pool.key) else {
            pool.recheck.notify_one();
            return Err(inner.health.refusal.clone().map_or(ConnectError::Transient, ConnectError::Refused));
        };
        let url = login.url(&inner.spec.url);
        let url = ServerUrl { target: succession::target(pool, login, &url), ..url.at(&host) };
        let seal = inner.spec.seal.clone().filter(|_| !login.key.tenantless);
        let stamp = login.schema.load().database.logins.stamp();
        Ok(Self { login: login.clone(), url, generation: inner.generation, host, stamp, seal })
    }

    pub(super) async fn open(&self) -> Result<Vetted, OpenError> {
        let required = Requirements { row_security: !self.login.key.tenantless, seal: self.seal.as_ref() };
        Box::pin(Server::open(&self.url, required, self.login.schema.load_full())).await
    }
}

/// A new server. If nobody takes it, it becomes idle. Never drop it under the pool's lock.
pub(super) struct Opened {
    pool: Arc<Pool>,
    server: Option<(ServerId, Box<Server>)>,
}

impl Opened {
    pub(super) fn take(mut self) -> Option<(ServerId, Box<Server>)> {
        self.server.take()
    }
}

impl Drop for Opened {
    fn drop(&mut self) {
        let Some((id, server)) = self.server.take() else { return };
        let mut inner = self.pool.lock();
        let lifetime = inner.spec.lifetime;
        let surplus = inner.connections.put(now(), id, server, lifetime);
        drop(inner);
        self.pool.changed.notify_waiters();
        if let Some(mut server) = surplus {
            server.send_terminate();
        }
    }
}

pub(super) type Dial = oneshot::Receiver<Result<Opened, ConnectError>>;

struct Task {
    pool: Arc<Pool>,
    plan: Plan,
    principal: Arc<Principal>,
    urgency: Urgency,
    _counted: Counted,
}

/// Starts to open a server, closing an idle one of another login first if the pool is full. The caller holds a
/// ticket and counts among the login's seekers. `None` if the dials under way will do, or fill the pool.
pub(super) fn start(
    pool: &Arc<Pool>,
    login: &Arc<ServerLogin>,
    principal: &Arc<Principal>,
    urgency: Urgency,
) -> Result<Option<Dial>, ConnectError> {
    if let Some(refusal) = login.recent_refusal() {
        return Err(ConnectError::Refused(refusal));
    }
    let mut inner = pool.lock();
    let plan = Plan::new(pool, &inner, login)?;
    let scheduler = &inner.admission.scheduler;
    let is_full = inner.connections.open() >= scheduler.capacity().max(scheduler.load().held);
    if login.dials.get() >= login.seekers.get() || is_full && inner.connections.idle() == 0 {
        return Ok(None);
    }
    let evicted = if is_full { inner.connections.evict(|_| true) } else { None };
    inner.connections.dialing += 1;
    let task = Task {
        pool: pool.clone(),
        plan,
        principal: principal.clone(),
        urgency,
        _counted: login.dials.enter(),
    };
    drop(inner);
    let (sender, dial) = oneshot::channel();
    tokio::spawn(task.run(evicted, sender));
    Ok(Some(dial))
}

impl Task {
    async fn run(self, evicted: Option<Box<Server>>, sender: oneshot::Sender<Result<Opened, ConnectError>>) {
        if let Some(mut server) = evicted {
            server.close().await;
        }
        let opened = self.open(|| sender.is_closed()).await;
        let pool = self.pool.clone();
        let server = self.finish(opened);
        drop(sender.send(server.map(|server| Opened { pool: pool.clone(), server: Some(server) })));
        pool.changed.notify_waiters();
    }

    /// `None` if it was given up.
    async fn open(&self, is_unwanted: impl Fn() -> bool) -> Option<Result<Vetted, OpenError>> {
        let (start, mut opening) = (Instant::now(), pin!(self.plan.open()));
        let mut may_make_room = !self.pool.key.is_replica();
        loop {
            if let Ok(opened) = timeout(TICK, &mut opening).await {
                return Some(opened);
            }
            let is_outdated = self.pool.lock().generation != self.plan.generation;
            if is_outdated || start.elapsed() >= UNWANTED_DIAL && is_unwanted() {
                return None;
            }
            if start.elapsed() >= SLOW_DIAL && std::mem::take(&mut may_make_room) {
                self.plan.login.schema.load().database.make_room();
            }
        }
    }

    fn finish(
        self,
        opened: Option<Result<Vetted, OpenError>>,
    ) -> Result<(ServerId, Box<Server>), ConnectError> {
        let (pool, Plan { login, host, generation, .. }) = (&self.pool, &self.plan);
        let mut inner = pool.lock();
        inner.connections.dialing -= 1;
        let opened = opened.filter(|_| *generation == inner.generation).ok_or(ConnectError::Transient)?;
        let Vetted { mut server, greeting, backend } =
            opened.map_err(|error| self.explain(&mut inner, &error))?;
        server.identify(pool.key.is_replica());
        if login.servers.get() == 0 {
            login.seen.lock().note_checked(now(), self.plan.stamp);
        }
        succession::note_session(pool, &mut inner, login, &backend.instance);
        login.note_greeting(greeting);
        inner.health.note_reached(&pool.key);
        let record = Record {
            login: login.clone(),
            host: host.clone(),
            pid: server.pid,
            backend,
            tls: server.stream.is_tls(),
            connected: SystemTime::now(),
            opened: now(),
            principal: self.principal.clone(),
            idle_since: None,
            stale: false,
            liveness: server.liveness.clone(),
            silence: Silence::default(),
            _counted: login.servers.enter(),
        };
        server.schema.database.expect_use();
        Ok((inner.connections.add(record), server))
    }

    fn explain(&self, inner: &mut Inner, error: &OpenError) -> ConnectError {
        let (pool, Plan { login, url, .. }) = (&self.pool, &self.plan);
        succession::note_failure(inner, login, error);
        let cause = match error {
            OpenError::Dial(cause) if cause.is_transient() => cause,
            _ => return ConnectError::Refused(refuse(pool, login, url, error)),
        };
        if cause.is_full() && self.make_room(inner, cause) {
            return ConnectError::Transient;
        }
        // A server that is merely full still serves the connections it has.
        match inner.connections.records.len() {
            open @ 1.. if cause.is_full() => inner.health.note_full(&pool.key, open),
            _ => inner.health.note_unreachable(&pool.key, cause),
        }
        pool.recheck.notify_one();
        ConnectError::Transient
    }

    /// Closes an idle server that counts against the same limit, or else has other pools and the watchers do so.
    fn make_room(&self, inner: &mut Inner, cause: &DialError) -> bool {
        let Plan { login, url, host, .. } = &self.plan;
        if self.urgency == Urgency::ClientWaits {
            let shortage = Shortage::new(host, url, cause);
            if inner.relieve(&shortage, |record| !Arc::ptr_eq(&record.login, login)) {
                return true;
            }
            inner.shortage = Some(shortage);
        }
        !self.pool.key.is_replica() && self.pool.schemas.make_room(&login.schema.load().database)
    }
}

/// Remembers a lasting failure, and returns what clients are told of it.
pub(super) fn refuse(pool: &Pool, login: &ServerLogin, url: &ServerUrl, error: &OpenError) -> PgError {
    let refusal = match error {
        OpenError::Dial(error) => login_error(pool, error),
        OpenError::UnsafeRole(refusal) => refusal.clone(),
    };
    if login.note_refusal(&refusal) {
        tracing::error!(pool = %pool.key, %url, "cannot use the server: {error}");
    }
    refusal
}
