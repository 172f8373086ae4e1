//! Opens servers that no client has asked for: the warm minimum, and one to learn whether the server is up.

use std::sync::Arc;
use std::time::Duration;

use super::admission::{Answer, Claim};
use super::dialling::{self, ConnectError, Urgency};
use super::lease::Slot;
use super::now;
use super::registry::Pools;
use super::server_login::LoginKey;
use super::server_pool::{Inner, Pool};

/// The pause before the next attempt to warm a pool whose server could not be reached.
const WARM_RETRY: Duration = Duration::from_millis(500);
/// The same when it refused the login, which a retry is unlikely to fix.
const WARM_RETRY_REFUSED: Duration = Duration::from_secs(5);
/// How long a pool leaves the place of a server that it closed for another's client.
const ROOM_LEFT_FOR: Duration = Duration::from_secs(5);

/// Starts warming, unless that is under way or enough servers are open.
pub(super) fn start_if_short(pools: &Pools, pool: &Arc<Pool>, inner: &mut Inner, capacity: usize) {
    // With only direct users the URL's role serves no tenant, and may be anything.
    let snapshot = pools.published.load();
    let tenantless = snapshot.directory.tenants().len() == 0 && snapshot.config.catalog.is_none();
    let key = LoginKey { tenantless, ..LoginKey::default() };
    let has_own_login = pool.key.is_permanent() && !pool.key.is_replica() && !inner.spec.url.user.is_empty();
    inner.health.locked_out = has_own_login
        && inner.connections.records.is_empty()
        && inner.logins.get(&key).is_some_and(|login| login.is_refused());
    // One server is opened even with no minimum, so that a bad role or an outage is known before a client comes.
    let unchecked = has_own_login && (inner.health.usable() != Some(true) || inner.connections.lost_one);
    let wanted = inner.spec.min.max(usize::from(unchecked)).min(capacity);
    let is_crowded = inner.health.made_room_at.is_some_and(|at| at.elapsed() < ROOM_LEFT_FOR);
    if inner.connections.open() < wanted && !is_crowded && !std::mem::replace(&mut inner.warming, true) {
        tokio::spawn(warm(pool.clone(), key, wanted));
    }
}

/// Opens servers one at a time until `wanted` are open, or clients need the room.
async fn warm(pool: Arc<Pool>, key: LoginKey, wanted: usize) {
    loop {
        let (login, ticket) = {
            let mut inner = pool.lock();
            let login = inner.login(&pool, &key);
            let mut claim = Claim::internal(login.own_principal.clone());
            claim.terms.max_queue = 0;
            let short = inner.connections.open() < wanted.min(inner.admission.scheduler.capacity())
                && !pool.controls.gate.is_closed();
            match short.then(|| inner.admission.request(now(), &claim)) {
                Some(Answer::Granted(ticket)) => (login, ticket),
                _ => break,
            }
        };
        let held = (Slot::new(pool.clone(), ticket), login.seekers.enter());
        let opened = match dialling::start(&pool, &login, &login.own_principal, Urgency::Warming) {
            Ok(Some(dial)) => dial.await.unwrap_or(Err(ConnectError::Transient)).map(drop),
            Ok(None) => break,
            Err(error) => Err(error),
        };
        let pause = match opened {
            Ok(()) => continue,
            Err(ConnectError::Transient) => WARM_RETRY,
            Err(ConnectError::Refused(_)) => WARM_RETRY_REFUSED,
        };
        drop(held);
        tokio::time::sleep(pause).await;
        break;
    }
    pool.lock().warming = false;
}
