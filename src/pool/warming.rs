//! Opens servers that no client has asked for: the warm minimum, and one to learn whether the server is up.

use std::sync::Arc;
use std::time::Duration;

use super::admission::{Answer, Claim};
use super::lease::{Slot, Unfilled};
use super::now;
use super::registry::Pools;
use super::server_pool::{Inner, Pool};
use super::target::Login;

/// The pause before the next attempt to warm a pool whose server would not have it.
const WARM_RETRY: Duration = Duration::from_millis(500);
/// The same when it refused the login, which waiting alone does not mend.
const WARM_RETRY_REFUSED: Duration = Duration::from_secs(5);

/// Starts warming, unless that is under way or enough servers are open.
pub(super) fn start_if_short(pools: &Pools, pool: &Arc<Pool>, inner: &mut Inner, capacity: usize) {
    // With only direct users the URL's role serves no tenant, and may be anything.
    let snapshot = pools.published.load();
    let tenantless = snapshot.directory.tenants().len() == 0 && snapshot.config.catalog.is_none();
    let login = Login { tenantless, ..Login::default() };
    let is_ours_to_prove =
        pool.key.is_standing() && !pool.key.is_replica() && !inner.spec.url.user.is_empty();
    inner.health.locked_out = is_ours_to_prove
        && inner.stock.records.is_empty()
        && inner.targets.get(&login).is_some_and(|target| target.is_refused());
    // One server is opened even with no minimum, so that a bad role or an outage is known before a client comes.
    let unproven = is_ours_to_prove && (inner.health.usable() != Some(true) || inner.stock.lost_one);
    let wanted = inner.spec.min.max(usize::from(unproven)).min(capacity);
    if inner.stock.open() < wanted && !std::mem::replace(&mut inner.warming, true) {
        tokio::spawn(warm(pool.clone(), login, wanted));
    }
}

/// Opens servers one at a time until `wanted` are open, or clients need the room.
async fn warm(pool: Arc<Pool>, login: Login, wanted: usize) {
    loop {
        let (target, ticket) = {
            let mut inner = pool.lock();
            let target = inner.target(&login);
            let mut claim = Claim::errand(target.greeter.clone());
            claim.terms.max_queue = 0;
            let short = inner.stock.open() < wanted.min(inner.admission.scheduler.capacity())
                && !pool.controls.gate.is_closed();
            match short.then(|| inner.admission.request(now(), &claim)) {
                Some(Answer::Granted(ticket)) => (target, ticket),
                _ => break,
            }
        };
        let mut slot = Slot::new(pool.clone(), ticket);
        let pause = match slot.dial(&target, &target.greeter).await {
            Ok((id, server)) => {
                slot.filled(id, server).release();
                continue;
            }
            Err(Unfilled::ForNow) => WARM_RETRY,
            Err(Unfilled::Refused(_)) => WARM_RETRY_REFUSED,
        };
        drop(slot);
        tokio::time::sleep(pause).await;
        break;
    }
    pool.lock().warming = false;
}
