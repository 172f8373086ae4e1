//! What the pooler tells about itself: usage by tenant, logs, metrics and the status page.

mod histogram;
pub(crate) mod http;
pub(crate) mod logs;
mod meter;
mod recent;

use std::sync::Arc;
use std::time::Instant;

use tokio::time::MissedTickBehavior;

pub(crate) use self::logs::with_causes;
pub(crate) use self::meter::{Account, Meter, Tally, Totals, Usage};
use self::recent::{Demand, INTERVAL};
pub(crate) use self::recent::{Ranked, Recent};
use crate::state::State;

/// Feeds the window of recent usage.
pub(crate) async fn keep_sampling(state: Arc<State>) {
    let mut ticks = tokio::time::interval_at((Instant::now() + INTERVAL).into(), INTERVAL);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        ticks.tick().await;
        let state = state.clone();
        let sampling = aside(move || {
            let views = state.pools.tenants().into_iter();
            let demands =
                views.map(|view| (view.tenant, Demand { active: view.active, waiting: view.waiting }));
            state.recent.sample(Instant::now(), &state.meter, demands);
        });
        sampling.await;
    }
}

/// Runs work that grows with the number of tenants on another thread than the queries.
/// `None` if the process is exiting.
pub(crate) async fn aside<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Option<T> {
    tokio::task::spawn_blocking(work).await.ok()
}
