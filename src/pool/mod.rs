//! Pools of server connections: their caps, health and usage, alone or in a fleet.
//!
//! [`Pools::route`] resolves a login to a [`Route`], whose `checkout` lends a [`Server`] as a [`Lease`].

mod admission;
mod allowance;
mod backend;
mod charge;
mod client_slot;
mod connections;
mod contention;
mod control;
mod dialling;
pub(crate) mod fleet;
mod fleet_report;
mod gate;
mod greeting;
mod handle;
mod health;
mod instance;
mod lease;
mod listening;
mod liveness;
mod membership;
pub(crate) mod metering;
mod monitor;
mod principal;
mod probe;
mod rate;
mod recheck;
mod registry;
mod route;
mod schema;
mod schema_wait;
mod seeking;
mod server;
mod server_login;
mod server_pool;
mod silence;
mod spec;
mod succession;
mod upkeep;
mod verdict;
mod vetting;
mod view;
mod warming;
mod watcher;
mod wildcard;

use std::sync::LazyLock;
use std::time::Instant;

pub(crate) use client_slot::ClientSlot;
pub(crate) use control::Scope;
pub(crate) use fleet_report::Report;
pub(crate) use lease::Lease;
pub(crate) use listening::{Audience, Listeners, Subscription};
pub(crate) use membership::FleetMode;
pub(crate) use registry::Pools;
pub(crate) use route::{Route, Want};
pub(crate) use server::Server;
pub(crate) use server_pool::WaitReason;
pub(crate) use upkeep::start;
pub(crate) use verdict::{Condition, Noisy, PoolVerdict, SurgeView, Wait};
pub(crate) use view::{PoolView, ServerView, TenantView};
pub(crate) use watcher::{ExposureView, Verdict};

use crate::scheduler::{Nanos, nanos};

/// The time as the scheduler is told it.
fn now() -> Nanos {
    static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);
    nanos(ORIGIN.elapsed())
}
