//! The pools' side of a fleet: a report of what they use and want, and the answer to it.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::admission::Cap;
use super::membership::{CapUse, FleetMode};
use super::principal::Principal;
use super::server_pool::Pool;
use super::{Pools, now};
use crate::scheduler::{Nanos, RateLimit};

pub(crate) struct RateUse {
    pub(crate) name: String,
    pub(crate) rate_limit: RateLimit,
    pub(crate) spent: u64,
}

#[derive(Default)]
pub(crate) struct Report {
    pub(crate) caps: Vec<CapUse>,
    pub(crate) rates: Vec<RateUse>,
    pools: Vec<(Arc<Pool>, Vec<Cap>)>,
    spenders: Vec<Arc<Principal>>,
}

impl Report {
    /// Takes the fleet's answer: a lease for each cap, and the time until each bucket is full.
    pub(crate) fn settle(
        &self,
        leases: impl IntoIterator<Item = usize>,
        refills: impl IntoIterator<Item = Nanos>,
    ) {
        let (now, mut leases) = (now(), leases.into_iter());
        for (pool, caps) in &self.pools {
            let mut inner = pool.lock();
            for (&cap, allowed) in caps.iter().zip(&mut leases) {
                inner.admission.allow(cap, allowed);
            }
            inner.admission.dispatch(now);
        }
        for (principal, refill_time) in self.spenders.iter().zip(refills) {
            principal.rate.lock().adopt(now, refill_time);
        }
    }

    /// Gives each cap its fallback share, for when Redis does not answer.
    pub(crate) fn settle_alone(&self, mode: FleetMode) {
        self.settle(self.caps.iter().map(|cap| mode.unleased(cap.limit)), []);
    }
}

impl Pools {
    pub(crate) fn fleet_mode(&self) -> FleetMode {
        self.fleet.mode()
    }

    pub(crate) fn set_fleet_mode(&self, mode: FleetMode) {
        let packed = match mode {
            FleetMode::Alone => 0,
            FleetMode::Leasing => 1,
            FleetMode::Fallback { poolers } => poolers.max(1) + 1,
        };
        self.fleet.mode.store(packed, Ordering::Relaxed);
    }

    /// Resolves when a client waits for a lease, or a bucket has been touched that the fleet may have emptied.
    pub(crate) async fn report_is_urgent(&self) {
        self.fleet.urgent.notified().await;
    }

    pub(crate) fn report(&self) -> Report {
        let (now, mut report) = (now(), Report::default());
        for pool in self.all() {
            let uses = {
                let mut inner = pool.lock();
                let open = inner.connections.open();
                inner.admission.report(now, open)
            };
            report.pools.push((pool.clone(), uses.iter().map(|(cap, _)| *cap).collect()));
            let qualified =
                |(_, cap): (_, CapUse)| CapUse { name: format!("{}:{}", pool.key, cap.name), ..cap };
            report.caps.extend(uses.into_iter().map(qualified));
        }
        self.fleet.spenders.lock().retain(|principal| {
            let Some((rate_limit, spent)) = principal.rate.lock().report(now) else { return false };
            report.rates.push(RateUse { name: principal.who.key(), rate_limit, spent });
            report.spenders.push(principal.clone());
            true
        });
        report
    }
}
