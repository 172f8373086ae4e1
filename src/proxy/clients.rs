//! The registry of connected clients, through which a cancel or the console reaches each one's task.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, Ordering};
use std::task::{Context, Poll};
use std::time::{Duration, Instant, SystemTime};

use bytes::Bytes;
use dashmap::DashMap;
use futures_util::task::AtomicWaker;
use parking_lot::Mutex;
use subtle::ConstantTimeEq;
use tokio::sync::Notify;

use super::handshake::{Login, Protocol};
use crate::config::DatabaseName;
use crate::config::tenancy::{TenantName, UserName};
use crate::pool::metering::{Meter, Totals};
use crate::postgres::net::Peer;
use crate::protocol::session::Reported;
use crate::protocol::wire::CancelKey;
use crate::util::{Counted, Counter};

/// How long a cancel request is kept open while it is being acted on.
const CANCEL_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(crate) struct Clients {
    /// By the process id that each client was given.
    entries: Arc<DashMap<i32, Arc<Client>>>,
    /// Counts a client from the moment that its login is accepted, a little before it is registered.
    admitted: Counter,
    last_id: AtomicU64,
    draining: AtomicBool,
    meter: Arc<Meter>,
}

/// What a client is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Activity {
    Idle,
    Waiting {
        since: Instant,
    },
    /// `pid` is the server's.
    Active {
        pid: i32,
        since: Instant,
    },
    Pinned {
        pid: i32,
        reason: &'static str,
    },
}

#[derive(Clone, Debug)]
pub(crate) struct ClientView {
    pub(crate) id: u64,
    pub(crate) user: UserName,
    pub(crate) database: DatabaseName,
    /// For a service login, the tenant of its latest transaction.
    pub(crate) tenant: Option<TenantName>,
    pub(crate) peer: Peer,
    pub(crate) tls: bool,
    pub(crate) connected: SystemTime,
    pub(crate) last_request: SystemTime,
    pub(crate) application_name: String,
    pub(crate) activity: Activity,
    /// The latest statement of its open transaction, with no literal in it.
    pub(crate) statement: Option<Arc<str>>,
}

/// Something asked of a client's task from outside, in order of urgency.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Signal {
    Kill = 1,
    Cancel = 2,
    /// Close at the next transaction boundary.
    Drain = 4,
}

struct Client {
    id: u64,
    key: CancelKey,
    user: UserName,
    database: DatabaseName,
    peer: Peer,
    tls: bool,
    connected: SystemTime,
    live: Mutex<Live>,
    meter: Arc<Meter>,
    signals: AtomicU8,
    waker: AtomicWaker,
    cancel_done: Notify,
}

/// What changes while a client is connected.
pub(super) struct Live {
    pub(super) tenant: Option<TenantName>,
    pub(super) activity: Activity,
    pub(super) statement: Option<Arc<str>>,
    pub(super) last_request: Instant,
    pub(super) reported: Reported,
    /// Up to when a server that it keeps between transactions has been billed.
    billed_to: Option<Instant>,
}

/// A client's place in the registry, until it is dropped.
pub(super) struct Registration {
    entry: Arc<Client>,
    entries: Arc<DashMap<i32, Arc<Client>>>,
}

impl Client {
    fn signal(&self, signal: Signal) {
        self.signals.fetch_or(signal as u8, Ordering::AcqRel);
        self.waker.wake();
    }

    /// Bills the time for which it has kept a server between transactions.
    fn bill(&self, live: &mut Live) {
        if let Some(billed_to) = &mut live.billed_to {
            let now = Instant::now();
            let usage = Totals { server_time: now - std::mem::replace(billed_to, now), ..Totals::default() };
            self.meter.account(&self.database, live.tenant.as_ref()).record(usage);
        }
    }

    fn view(&self) -> ClientView {
        let live = self.live.lock();
        ClientView {
            id: self.id,
            user: self.user.clone(),
            database: self.database.clone(),
            tenant: live.tenant.clone(),
            peer: self.peer,
            tls: self.tls,
            connected: self.connected,
            last_request: SystemTime::now() - live.last_request.elapsed(),
            application_name: String::from_utf8_lossy(
                live.reported.get("application_name").unwrap_or_default(),
            )
            .into(),
            activity: live.activity,
            statement: live.statement.clone(),
        }
    }
}

impl Clients {
    pub(super) fn new(meter: Arc<Meter>) -> Self {
        Self { meter, ..Self::default() }
    }

    pub(super) fn register(&self, login: &Login) -> Registration {
        let secret = match login.admission.protocol {
            Protocol::V3_0 => Bytes::copy_from_slice(&rand::random::<[u8; 4]>()),
            Protocol::V3_2 => Bytes::copy_from_slice(&rand::random::<[u8; 32]>()),
        };
        // Above any real process id, so that none passed to pg_cancel_backend can hit a server.
        let vacancy = loop {
            if let dashmap::Entry::Vacant(vacancy) = self.entries.entry(rand::random_range(1 << 23..i32::MAX))
            {
                break vacancy;
            }
        };
        let tenant = login.admission.tenant.as_ref().map(|tenant| tenant.name.clone());
        let entry = Arc::new(Client {
            id: self.last_id.fetch_add(1, Ordering::Relaxed) + 1,
            key: CancelKey { pid: *vacancy.key(), secret },
            user: login.admission.user.name.clone(),
            database: login.admission.database.clone(),
            peer: login.peer,
            tls: login.stream.is_tls(),
            connected: SystemTime::now(),
            live: Mutex::new(Live {
                tenant,
                activity: Activity::Idle,
                statement: None,
                last_request: Instant::now(),
                reported: Reported::default(),
                billed_to: None,
            }),
            meter: self.meter.clone(),
            signals: AtomicU8::new(0),
            waker: AtomicWaker::new(),
            cancel_done: Notify::new(),
        });
        drop(vacancy.insert(entry.clone()));
        if self.draining.load(Ordering::SeqCst) {
            entry.signal(Signal::Drain);
        }
        Registration { entry, entries: self.entries.clone() }
    }

    /// Returns when the cancel has had its effect, because a driver then sends its next statement.
    /// Tells whether the key is a client's.
    pub(crate) async fn cancel(&self, key: &CancelKey) -> bool {
        let entry = self.entries.get(&key.pid).map(|entry| entry.clone());
        let Some(entry) = entry.filter(|entry| entry.key.secret.ct_eq(&key.secret).into()) else {
            return false;
        };
        let done = entry.cancel_done.notified();
        entry.signal(Signal::Cancel);
        let _ = tokio::time::timeout(CANCEL_TIMEOUT, done).await;
        true
    }

    pub(crate) fn list(&self) -> Vec<ClientView> {
        let mut views: Vec<ClientView> = self.entries.iter().map(|entry| entry.view()).collect();
        views.sort_by_key(|view| view.id);
        views
    }

    /// A tenant's clients that hold or await a server.
    pub(crate) fn of_tenant(&self, tenant: &TenantName) -> Vec<ClientView> {
        let is_busy = |live: &Live| live.activity != Activity::Idle && live.tenant.as_ref() == Some(tenant);
        self.entries.iter().filter(|entry| is_busy(&entry.live.lock())).map(|entry| entry.view()).collect()
    }

    /// The database and tenant of each client that waits, and for how long it has.
    pub(crate) fn waits(&self) -> Vec<(DatabaseName, TenantName, Duration)> {
        let wait = |client: &Client| {
            let live = client.live.lock();
            let Activity::Waiting { since } = live.activity else { return None };
            Some((client.database.clone(), live.tenant.clone()?, since.elapsed()))
        };
        self.entries.iter().filter_map(|entry| wait(&entry)).collect()
    }

    /// Bills the servers that are kept between transactions. Gives the tenant and age of each open transaction.
    pub(crate) fn settle(&self) -> Vec<(Option<TenantName>, Duration)> {
        let settle = |client: &Client| {
            let live = &mut client.live.lock();
            client.bill(live);
            let Activity::Active { since, .. } = live.activity else { return None };
            Some((live.tenant.clone(), since.elapsed()))
        };
        self.entries.iter().filter_map(|entry| settle(&entry)).collect()
    }

    /// Closes the chosen clients and stops their statements. Returns how many.
    pub(crate) fn kill(&self, chosen: impl Fn(&ClientView) -> bool) -> usize {
        let matching = self.entries.iter().filter(|entry| chosen(&entry.view()));
        matching.map(|entry| entry.signal(Signal::Kill)).count()
    }

    /// Closes every client at its next transaction boundary.
    pub(crate) fn drain(&self) {
        self.draining.store(true, Ordering::SeqCst);
        self.entries.iter().for_each(|entry| entry.signal(Signal::Drain));
    }

    /// A permit for one more client, unless there are `max_clients` already.
    pub(super) fn admit(&self, max_clients: usize) -> Option<Counted> {
        self.admitted.enter_below(max_clients)
    }

    /// The last tenth of `max_clients` is only for tenants that have fewer clients than there are places left.
    pub(super) fn is_over_share(&self, max_clients: usize, own_clients: impl FnOnce() -> usize) -> bool {
        let free = max_clients.saturating_sub(self.count());
        (1..=max_clients.div_ceil(10)).contains(&free) && own_clients() >= free
    }

    pub(crate) fn count(&self) -> usize {
        self.admitted.get()
    }

    /// Whether every client has gone, including those that are still being sent their last message.
    pub(crate) fn is_empty(&self) -> bool {
        self.count() == 0 && self.entries.is_empty()
    }
}

impl Registration {
    pub(super) fn key(&self) -> &CancelKey {
        &self.entry.key
    }

    pub(super) fn peer(&self) -> Peer {
        self.entry.peer
    }

    pub(super) fn update(&self, change: impl FnOnce(&mut Live)) {
        let live = &mut self.entry.live.lock();
        self.entry.bill(live);
        change(live);
        match live.activity {
            Activity::Pinned { .. } => live.billed_to = live.billed_to.or_else(|| Some(Instant::now())),
            Activity::Idle | Activity::Active { .. } => live.billed_to = None,
            // A client that waits for a rate token keeps its server meanwhile.
            Activity::Waiting { .. } => {}
        }
        if !matches!(live.activity, Activity::Active { .. }) {
            live.statement = None;
        }
    }

    /// Takes the most urgent signal.
    pub(super) fn poll_signal(&self, cx: &Context<'_>) -> Poll<Signal> {
        self.entry.waker.register(cx.waker());
        let pending = self.entry.signals.load(Ordering::Acquire);
        let found = [Signal::Kill, Signal::Cancel, Signal::Drain]
            .into_iter()
            .find(|&signal| pending & signal as u8 != 0);
        let Some(signal) = found else { return Poll::Pending };
        self.entry.signals.fetch_and(!(signal as u8), Ordering::AcqRel);
        Poll::Ready(signal)
    }

    /// Wakes the cancel requests that wait for this client.
    pub(super) fn cancel_done(&self) {
        self.entry.cancel_done.notify_waiters();
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.entries.remove(&self.entry.key.pid);
        self.entry.bill(&mut self.entry.live.lock());
        self.cancel_done();
    }
}
