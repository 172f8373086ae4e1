//! What every pool knows of the fleet that this pooler belongs to.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::principal::Principal;
use crate::config::tenancy::Limits;
use crate::scheduler::{RateLimit, nanos};

/// How much of each limit is this pooler's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FleetMode {
    /// All of it: no fleet is configured.
    Alone,
    /// What it has leased.
    Leasing,
    /// An equal share, because Redis does not answer.
    Fallback { poolers: usize },
}

impl FleetMode {
    /// The part of a cap that may be used without a lease.
    pub(super) fn unleased(self, limit: usize) -> usize {
        match self {
            Self::Alone => limit,
            Self::Leasing => 0,
            Self::Fallback { poolers } => (limit / poolers).max(1),
        }
    }
}

#[derive(Default)]
pub(super) struct Membership {
    /// A `FleetMode`, packed so that every transaction can read it without a lock.
    pub(super) mode: AtomicUsize,
    pub(super) urgent: Notify,
    /// Parties whose buckets are kept in step with the fleet's.
    pub(super) spenders: Mutex<Vec<Arc<Principal>>>,
}

impl Membership {
    pub(super) fn mode(&self) -> FleetMode {
        match self.mode.load(Ordering::Relaxed) {
            0 => FleetMode::Alone,
            1 => FleetMode::Leasing,
            packed => FleetMode::Fallback { poolers: packed - 1 },
        }
    }

    /// This pooler's part of a tenant's rate.
    pub(super) fn rate_limit(&self, limits: &Limits) -> Option<RateLimit> {
        let interval = nanos(limits.rate?.interval()).max(1);
        let rate_limit = RateLimit { interval, burst: limits.burst().into() };
        Some(match self.mode() {
            FleetMode::Fallback { poolers } => rate_limit.divided(poolers as u64),
            FleetMode::Alone | FleetMode::Leasing => rate_limit,
        })
    }

    /// Keeps a principal's bucket in step with the fleet's from now on.
    pub(super) fn add_spender(&self, principal: &Arc<Principal>) {
        self.spenders.lock().push(principal.clone());
        self.request_report();
    }

    /// Asks for the next exchange with Redis to come early.
    pub(super) fn request_report(&self) {
        self.urgent.notify_one();
    }
}

pub(crate) struct CapUse {
    /// The same on every pooler.
    pub(crate) name: String,
    pub(crate) limit: usize,
    pub(crate) want: usize,
    /// The most that can be in use here before the answer arrives.
    pub(crate) holding: usize,
    /// The lease is given up.
    pub(crate) leaving: bool,
}
