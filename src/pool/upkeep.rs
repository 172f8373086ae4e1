//! The task that applies the configuration to all pools, opens and closes servers, and drops unused entries.

use std::sync::Arc;
use std::time::Duration;

use super::admission::{Answer, Claim};
use super::lease::{Lease, Slot};
use super::principal::{Principal, PrincipalId};
use super::server_pool::{Inner, Pool, Shortage};
use super::spec::{PoolKey, group_terms};
use super::{Pools, monitor, now, recheck, silence, warming, watcher};
use crate::config::Snapshot;
use crate::scheduler::Nanos;

const TICK: Duration = Duration::from_millis(100);
/// A sweep scans every principal and login, so it is done only every so many ticks.
const TICKS_PER_SWEEP: u32 = 20;

/// Creates the configured pools and starts their upkeep.
pub(crate) fn start(pools: &Arc<Pools>) {
    pools.refresh();
    tokio::spawn(maintain(pools.clone()));
    tokio::spawn(watcher::start_watchers(pools.clone()));
}

async fn maintain(pools: Arc<Pools>) {
    let mut ticks = tokio::time::interval(TICK);
    ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    for tick in (0..TICKS_PER_SWEEP).cycle() {
        ticks.tick().await;
        pools.refresh();
        for pool in pools.all() {
            maintain_pool(&pools, &pool);
        }
        if tick == 0 {
            pools.sweep();
        }
    }
}

impl Pools {
    /// Applies the current configuration. Upkeep does so within a tick; a reload calls this to have it done on return.
    pub(crate) fn refresh(&self) {
        // Read under the lock, so that a slow caller cannot put an older configuration back.
        let _turn = self.refreshing.lock();
        let snapshot = self.published.load();
        let Snapshot { config, directory, .. } = &**snapshot;
        for key in PoolKey::permanent(config) {
            self.pool(config, key);
        }
        for pool in self.all() {
            let mut inner = pool.lock();
            let spec = pool.key.spec(config);
            inner.configured = spec.map(|spec| inner.apply(&pool, spec)).is_some();
            inner.admission.follow(now(), directory);
            inner.connections.close_suspended(directory);
            if pool.key.is_home() && pool.key.is_permanent() {
                // A reserve must be kept free before the tier's first client comes.
                for tier in directory.tiers().filter(|tier| tier.reserve > 0) {
                    inner.admission.group(tier.name.as_str(), group_terms(tier));
                }
            }
        }
    }

    /// Forgets the logins, pools and principals that nothing refers to.
    fn sweep(&self) {
        self.pools.lock().retain(|key, pool| {
            let mut inner = pool.lock();
            inner.logins.retain(|_, login| Arc::strong_count(login) > 1 || login.is_default_login());
            let unused = Arc::strong_count(pool) == 1 + usize::from(inner.health.monitored)
                && inner.connections.open() == 0;
            inner.dropped = unused && !(key.is_permanent() && inner.configured);
            !inner.dropped
        });
        self.sweep_controls();
        let (now, mut principals) = (now(), self.principals.lock());
        principals.retain(|_, principal| Arc::strong_count(principal) > 1 || !principal.is_default(now));
        if principals.capacity() > 4 * principals.len().max(16) {
            principals.shrink_to_fit();
        }
    }
}

fn maintain_pool(pools: &Arc<Pools>, pool: &Arc<Pool>) {
    let (now, mut inner) = (now(), pool.lock());
    inner.admission.scheduler.tick(now);
    inner.admission.dispatch(now);
    let spec = inner.spec.clone();
    let in_service = inner.configured && !pool.controls.gate.is_closed();
    let capacity = if in_service { inner.admission.scheduler.capacity() } else { 0 };
    inner.connections.retire(now, &spec, capacity);
    keep_watched(&inner, now, in_service);
    let dirty = take_dirty(pool, &mut inner, now);
    silence::look_into(pool, &mut inner, now);
    recheck::start_due(pool, &mut inner, now);
    let shortage = inner.shortage.take();

    let needs_monitor =
        monitor::is_needed(pool, &spec) && !std::mem::replace(&mut inner.health.monitored, true);
    warming::start_if_short(pools, pool, &mut inner, capacity);
    drop(inner);

    if let Some(shortage) = shortage {
        make_room_elsewhere(pools, pool, &shortage);
    }
    if needs_monitor {
        tokio::spawn(monitor::watch(pools.clone(), pool.clone()));
    }
    for mut lease in dirty {
        tokio::spawn(async move {
            if lease.clean().await {
                lease.release();
            }
        });
    }
}

/// Closes one idle server of another pool on the same host, for a client that PostgreSQL had no room for.
fn make_room_elsewhere(pools: &Pools, needy: &Arc<Pool>, shortage: &Shortage) {
    for pool in pools.all().iter().filter(|pool| !Arc::ptr_eq(pool, needy)) {
        if pool.lock().relieve(shortage, |_| true) {
            break;
        }
    }
}

/// Tells the watchers which databases have servers, so that no transaction has to.
fn keep_watched(inner: &Inner, now: Nanos, in_service: bool) {
    for record in inner.connections.records.values() {
        let schema = &record.login.schema.load().database;
        schema.note_server(now, record.idle_since);
        if in_service && record.idle_since.is_none() {
            schema.expect_use();
        }
    }
}

/// Leases the idle servers that may still have session state. If clients hold every ticket, they are closed instead.
fn take_dirty(pool: &Arc<Pool>, inner: &mut Inner, now: Nanos) -> Vec<Lease> {
    let mut internal = None;
    let mut leases = Vec::new();
    while let Some((id, mut server)) = inner.connections.take_dirty(now) {
        let claim = internal.get_or_insert_with(|| {
            let mut claim = Claim::internal(Principal::new(PrincipalId::Pooler));
            (claim.terms.cap, claim.terms.max_queue) = (usize::MAX, 0);
            claim
        });
        if let Answer::Granted(ticket) = inner.admission.request(now, claim) {
            leases.push(Slot::new(pool.clone(), ticket).filled(id, server));
        } else if leases.is_empty() {
            inner.connections.records.remove(&id);
            server.send_terminate();
        } else {
            // The scheduler lets no flow take the whole pool, so the rest have their turn at the next tick.
            let due_to_close = inner.connections.put(now, id, server, inner.spec.lifetime);
            due_to_close.into_iter().for_each(|mut server| server.send_terminate());
            break;
        }
    }
    leases
}
