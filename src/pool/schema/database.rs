//! What is known of one PostgreSQL database: its model, whether that is current, and which checks are owed.
//!
//! Checks are numbered as they start. Whoever needs one names the lowest number that will do.

mod watching;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use arc_swap::ArcSwap;
use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout};

use super::login_stamp::LoginStamp;
use super::reading::{Failure, Reading, Requirement, SchemaKey};
use crate::config::tenancy::Tenant;
use crate::config::{Config, Database};
use crate::pool::now;
use crate::protocol::model::{Exposure, Snapshot};
use crate::scheduler::Nanos;

const REFRESH_TIMEOUT: Duration = Duration::from_secs(10);
/// How long the watcher keeps no connection between checks, after PostgreSQL has run out of them.
const CROWDED_FOR: Duration = Duration::from_secs(30);
/// A closed connection counts against PostgreSQL's limits until its backend has ended.
const BACKEND_EXIT: Duration = Duration::from_secs(1);

/// The longest that a transaction waits for a change to be read. It then runs, and its statements are suspect.
const CHANGE_TIMEOUT: Duration = Duration::from_secs(1);
/// Anyone can announce a change. After this many in a row that were none, announcements hold nobody for a while.
const MAX_FALSE_ALARMS: u32 = 4;
const FALSE_ALARMS_KEPT: Duration = Duration::from_secs(5);

/// A database as one role has it.
pub(in crate::pool) struct SchemaView {
    pub database: Arc<DatabaseSchema>,
    snapshot: ArcSwap<Snapshot>,
}

impl SchemaView {
    pub(crate) fn snapshot(&self) -> Arc<Snapshot> {
        self.snapshot.load_full()
    }
}

pub(in crate::pool) struct DatabaseSchema {
    pub key: SchemaKey,
    /// Tells the watcher to look at its state again.
    pub wake: Notify,
    /// Tells it that there is a new model or a new role to list the exposures for.
    pub findings_outdated: Notify,
    /// Those of the latest model, each with the first role that has it.
    pub findings: Mutex<Arc<BTreeMap<Exposure, Arc<str>>>>,
    pub logins: LoginStamp,
    check_finished: Notify,
    /// Nobody has been watching, so the next transaction waits for a check.
    must_check: AtomicBool,
    /// A change is known of and has not been read yet.
    is_changing: AtomicBool,
    serves_tenants: AtomicBool,
    policy_version: AtomicU64,
    /// When the pool last had a server open here, and when it last had one in use.
    open_at: AtomicU64,
    used_at: AtomicU64,
    state: Mutex<State>,
}

struct State {
    reading: Reading,
    is_current: bool,
    views: HashMap<Arc<str>, Weak<SchemaView>>,
    tenant_roles: BTreeSet<Arc<str>>,
    started: u64,
    finished: u64,
    /// Somebody waits for this check.
    requested: u64,
    /// Somebody waits for this one too, but needs no more than a poll.
    polled: u64,
    /// The model is not current before this one.
    suspected: u64,
    /// Tenants' transactions wait for this one.
    awaited: u64,
    /// How many checks in a row they waited for in vain, and when the last of those was.
    false_alarms: (u32, Instant),
    failure: Option<Failure>,
    is_cheap_to_poll: bool,
    is_connected: bool,
    closed_at: Option<Instant>,
    crowded_until: Option<Instant>,
}

impl State {
    fn snapshot(&self, role: &str) -> Arc<Snapshot> {
        let Reading { model, generation, .. } = &self.reading;
        let (model, role) = (model.clone(), role.into());
        Arc::new(Snapshot { model, role, generation: *generation, is_current: self.is_current })
    }

    fn publish(&self) {
        for (role, view) in &self.views {
            view.upgrade().inspect(|view| view.snapshot.store(self.snapshot(role)));
        }
    }

    fn set_current(&mut self, is_current: bool) {
        if std::mem::replace(&mut self.is_current, is_current) != is_current {
            self.publish();
        }
    }
}

/// For the pool and its clients.
impl DatabaseSchema {
    pub(super) fn new(key: SchemaKey, unread: Reading) -> Arc<Self> {
        let state = State {
            reading: unread,
            is_current: false,
            views: HashMap::default(),
            tenant_roles: BTreeSet::new(),
            started: 0,
            finished: 0,
            requested: 0,
            polled: 0,
            is_cheap_to_poll: true,
            suspected: 0,
            awaited: 0,
            false_alarms: (0, Instant::now()),
            failure: None,
            is_connected: false,
            closed_at: None,
            crowded_until: None,
        };
        Arc::new(Self {
            key,
            wake: Notify::new(),
            findings_outdated: Notify::new(),
            findings: Mutex::default(),
            logins: LoginStamp::default(),
            check_finished: Notify::new(),
            must_check: true.into(),
            is_changing: false.into(),
            serves_tenants: false.into(),
            policy_version: 0.into(),
            open_at: now().into(),
            used_at: now().into(),
            state: Mutex::new(state),
        })
    }

    pub(super) fn view(self: &Arc<Self>, role: &str, serves_tenants: bool) -> Arc<SchemaView> {
        let mut state = self.state.lock();
        if serves_tenants && !state.tenant_roles.contains(role) {
            state.tenant_roles.insert(role.into());
            self.findings_outdated.notify_one();
        }
        state.views.get(role).and_then(Weak::upgrade).unwrap_or_else(|| {
            let view = Arc::new(SchemaView { database: self.clone(), snapshot: state.snapshot(role).into() });
            state.views.insert(role.into(), Arc::downgrade(&view));
            view
        })
    }

    /// Whether a route or a server still refers to it.
    pub(super) fn has_views(&self) -> bool {
        let views = &mut self.state.lock().views;
        views.retain(|_, view| view.strong_count() > 0);
        !views.is_empty()
    }

    pub(crate) fn covers(&self, config: &Config, database: &Database, tenant: Option<&Tenant>) -> bool {
        self.state.lock().reading.occupancy.covers(config, database, tenant)
    }

    /// Whether a transaction may start without waiting for a check.
    pub(crate) fn is_ready(&self, required: Requirement) -> bool {
        !self.must_check.load(Ordering::Acquire) && self.suffices(required)
    }

    /// Whether it may start at all, if need be with a model that is not current.
    pub(crate) fn suffices(&self, required: Requirement) -> bool {
        !required.serves_tenants
            || self.serves_tenants.load(Ordering::Acquire)
                && self.policy_version.load(Ordering::Acquire) >= required.version
    }

    /// Whether a transaction should wait for a change to be read.
    pub(crate) fn is_changing(&self, required: Requirement) -> bool {
        required.serves_tenants && self.is_changing.load(Ordering::Acquire)
    }

    /// Waits for one reading that began after the changes that are known now, and not for later ones.
    pub(crate) async fn await_change(&self) {
        let check = {
            let mut state = self.state.lock();
            state.polled = state.polled.max(state.awaited);
            state.awaited
        };
        self.wake.notify_one();
        let _ = timeout(CHANGE_TIMEOUT, self.outcome(check)).await;
    }

    /// Has a database that nobody is watching checked, since a transaction is likely to come.
    pub(crate) fn expect_use(&self) {
        if self.must_check.load(Ordering::Acquire) {
            self.request_check();
        }
    }

    /// Notes an open server, which is in use unless it has been idle since some time.
    pub(crate) fn note_server(&self, now: Nanos, idle_since: Option<Nanos>) {
        self.open_at.fetch_max(now, Ordering::Relaxed);
        self.used_at.fetch_max(idle_since.unwrap_or(now), Ordering::Relaxed);
    }

    fn request_check(&self) -> u64 {
        self.note_server(now(), None);
        let mut state = self.state.lock();
        let check = state.finished + 1;
        state.requested = state.requested.max(check);
        self.wake.notify_one();
        check
    }

    /// Waits for the check that is under way, or else for a new one.
    pub(crate) async fn check(&self) -> Result<(), Failure> {
        self.outcome(self.request_check()).await
    }

    /// Waits for a check of all catalogs that starts after this call.
    pub(crate) async fn refresh(self: Arc<Self>) {
        let check = self.suspect();
        self.state.lock().requested = check;
        self.wake.notify_one();
        if let Ok(Err(_)) = timeout(REFRESH_TIMEOUT, self.outcome(check)).await {
            // There may be room for the watcher once the caller has given back its server.
            self.must_check.store(true, Ordering::Release);
        }
    }

    /// Waits for a poll that starts after this call, where polls are cheap. The model stays current meanwhile.
    pub(crate) async fn poll(self: Arc<Self>) {
        let check = {
            let mut state = self.state.lock();
            if !state.is_cheap_to_poll || !state.is_connected {
                return;
            }
            state.polled = state.started + 1;
            state.polled
        };
        self.wake.notify_one();
        let _ = timeout(REFRESH_TIMEOUT, self.outcome(check)).await;
    }

    async fn outcome(&self, check: u64) -> Result<(), Failure> {
        loop {
            let finished = self.check_finished.notified();
            {
                let state = self.state.lock();
                if state.finished >= check {
                    return state.failure.clone().map_or(Ok(()), Err);
                }
            }
            finished.await;
        }
    }

    /// Marks the model as outdated until the next check to start, whose number it returns.
    pub(crate) fn suspect(&self) -> u64 {
        let mut state = self.state.lock();
        state.suspected = state.started + 1;
        state.set_current(false);
        let (count, latest) = state.false_alarms;
        if count < MAX_FALSE_ALARMS || latest.elapsed() > FALSE_ALARMS_KEPT {
            state.awaited = state.suspected;
            self.is_changing.store(true, Ordering::Release);
        }
        state.suspected
    }

    pub(crate) fn failure(&self) -> Option<Failure> {
        self.state.lock().failure.clone()
    }

    /// Asks the watcher to leave its connection to clients. False if it has none.
    pub(crate) fn make_room(&self) -> bool {
        let state = self.state.lock();
        let was_connected = state.closed_at.is_some_and(|at| at.elapsed() < BACKEND_EXIT);
        let is_connected = state.is_connected;
        drop(state);
        if is_connected {
            self.note_crowded();
        }
        is_connected || was_connected
    }

    pub(crate) fn is_connected(&self) -> bool {
        self.state.lock().is_connected
    }
}
