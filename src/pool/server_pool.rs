//! The connections to one PostgreSQL server for one database name, under one cap and one lock.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Instant;

use foldhash::HashMap;
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Notify;

use super::admission::Admission;
use super::connections::{Connections, Record};
use super::gate::Gate;
use super::health::Health;
use super::membership::Membership;
use super::now;
use super::principal::Principal;
use super::schema::Schemas;
use super::server_login::{LoginKey, Seen, ServerLogin};
use super::spec::{PoolKey, Spec};
use crate::config::{Host, ServerUrl};
use crate::postgres::dial::DialError;
use crate::scheduler::Nanos;

/// What an operator has switched on or off for a database name.
#[derive(Default)]
pub(super) struct Controls {
    pub(super) gate: Gate,
    pub(super) disabled: AtomicBool,
}

pub(super) struct Pool {
    pub(super) key: PoolKey,
    pub(super) controls: Arc<Controls>,
    pub(super) schemas: Arc<Schemas>,
    /// Asks the health monitor to look now.
    pub(super) recheck: Notify,
    /// Tells those who wait for a server that one has become idle, or a dial has ended.
    pub(super) changed: Notify,
    inner: Mutex<Inner>,
}

/// Every server in use belongs to a ticket of the scheduler. A dial starts under one, and may outlast it.
pub(super) struct Inner {
    pub(super) spec: Arc<Spec>,
    pub(super) admission: Admission,
    pub(super) connections: Connections,
    pub(super) health: Health,
    pub(super) logins: HashMap<LoginKey, Arc<ServerLogin>>,
    /// Advances when all servers are marked stale, so that dials under way are caught as well.
    pub(super) generation: u64,
    /// Clients that wait for something other than a ticket.
    pub(super) parked: HashMap<u64, Parked>,
    parked_serial: u64,
    pub(super) warming: bool,
    /// For upkeep to relieve from another pool.
    pub(super) shortage: Option<Shortage>,
    /// False once a reload has removed the pool. It lives on until its clients have left.
    pub(super) configured: bool,
    /// Tells the monitor that nothing else refers to the pool.
    pub(super) dropped: bool,
}

/// Which of PostgreSQL's connection limits a client has met.
pub(super) struct Shortage {
    host: Host,
    /// `None` unless the limit is the role's, or the database's.
    role: Option<String>,
    database: Option<String>,
}

impl Shortage {
    pub(super) fn new(host: &Host, url: &ServerUrl, refusal: &DialError) -> Self {
        Self {
            host: host.clone(),
            role: refusal.is_about_role().then(|| url.user.clone()),
            database: refusal.is_about_database().then(|| url.database.clone()),
        }
    }
}

/// Why a client waits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum WaitReason {
    OwnCap,
    TierCap,
    DatabaseCap,
    Rate,
    Paused,
    Connecting,
    Outage,
}

pub(super) struct Parked {
    pub(super) principal: Arc<Principal>,
    pub(super) since: Nanos,
    pub(super) wait_reason: WaitReason,
}

impl Pool {
    pub(super) fn new(
        key: PoolKey,
        spec: Spec,
        controls: Arc<Controls>,
        fleet: Arc<Membership>,
        schemas: Arc<Schemas>,
    ) -> Arc<Self> {
        let inner = Inner {
            admission: Admission::new(spec.max, fleet),
            connections: Connections::default(),
            health: Health::default(),
            spec: Arc::new(spec),
            logins: HashMap::default(),
            generation: 0,
            parked: HashMap::default(),
            parked_serial: 0,
            warming: false,
            shortage: None,
            configured: true,
            dropped: false,
        };
        let (recheck, changed) = Default::default();
        Arc::new(Self { key, controls, schemas, recheck, changed, inner: Mutex::new(inner) })
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, Inner> {
        self.inner.lock()
    }

    /// Shows a client as waiting until the guard is dropped.
    pub(super) fn park(&self, principal: &Arc<Principal>, wait_reason: WaitReason) -> ParkGuard<'_> {
        let mut inner = self.lock();
        inner.parked_serial += 1;
        let serial = inner.parked_serial;
        inner.parked.insert(serial, Parked { principal: principal.clone(), since: now(), wait_reason });
        ParkGuard { pool: self, serial }
    }
}

impl Inner {
    /// The host to dial. `None` while none of several is known to be the primary.
    pub(super) fn host(&self, key: &PoolKey) -> Option<Host> {
        match &self.spec.url.hosts[..] {
            [_, _, ..] if !key.is_replica() => self.health.primary.clone(),
            hosts => hosts.first().cloned(),
        }
    }

    pub(super) fn login(&mut self, pool: &Pool, key: &LoginKey) -> Arc<ServerLogin> {
        let new = || ServerLogin::new(key.clone(), key.schema(&pool.schemas, &pool.key, &self.spec));
        self.logins.entry(key.clone()).or_insert_with(new).clone()
    }

    /// For a direct user whose password PostgreSQL now refuses, the same role with one that it has accepted.
    pub(super) fn successor(&self, login: &ServerLogin) -> Option<Arc<ServerLogin>> {
        if !login.key.is_clients_own || !login.is_refused() {
            return None;
        }
        let is_accepted = |other: &ServerLogin| !other.is_refused() && other.greeting().is_some();
        self.logins.values().find(|other| other.key.is_like(&login.key) && is_accepted(other)).cloned()
    }

    /// Closes one of these idle servers that counts against the limit. False if there is none.
    pub(super) fn relieve(&mut self, shortage: &Shortage, which: impl Fn(&Record) -> bool) -> bool {
        let counts = |record: &Record| {
            let url = record.login.url(&self.spec.url);
            shortage.role.as_ref().is_none_or(|role| *role == url.user)
                && shortage.database.as_ref().is_none_or(|database| *database == url.database)
        };
        let evicted = self.connections.evict(|it| it.host == shortage.host && which(it) && counts(it));
        let Some(mut server) = evicted else { return false };
        server.send_terminate();
        self.health.made_room_at = Some(Instant::now());
        true
    }

    /// Replaces every server, each when it is next idle.
    pub(super) fn reconnect(&mut self) {
        self.generation += 1;
        self.connections.mark_stale(|_| true);
        for login in self.logins.values() {
            login.forget_refusal();
            login.outdate_greeting();
            login.seen.lock().started = None;
            // The new servers may be another host's.
            let schema = &login.schema.load().database;
            schema.stop_watching();
            schema.wake.notify_one();
        }
    }

    pub(super) fn apply(&mut self, pool: &Pool, spec: Spec) {
        if *self.spec == spec {
            return;
        }
        if spec.url != self.spec.url {
            self.health.reset();
            for login in self.logins.values() {
                login.forget_greeting();
                *login.seen.lock() = Seen::default();
            }
        }
        if (&spec.url, &spec.primary, &spec.seal) != (&self.spec.url, &self.spec.primary, &self.spec.seal) {
            for login in self.logins.values() {
                login.schema.store(login.key.schema(&pool.schemas, &pool.key, &spec));
            }
            self.reconnect();
        }
        self.admission.set_capacity(spec.max);
        self.admission.dispatch(now());
        self.spec = Arc::new(spec);
    }
}

pub(super) struct ParkGuard<'a> {
    pool: &'a Pool,
    serial: u64,
}

impl Drop for ParkGuard<'_> {
    fn drop(&mut self) {
        self.pool.lock().parked.remove(&self.serial);
    }
}
