//! Feeds the window of recent usage, once a second.

use std::sync::Arc;
use std::time::Instant;

use tokio::time::MissedTickBehavior;

use super::logs;
use crate::pool::metering::recent::{Demand, INTERVAL};
use crate::proxy::state::State;
use crate::util::run_blocking;

pub(crate) async fn keep_sampling(state: Arc<State>) {
    let mut ticks = tokio::time::interval_at((Instant::now() + INTERVAL).into(), INTERVAL);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        ticks.tick().await;
        logs::report_losses();
        let state = state.clone();
        run_blocking(move || sample(&state)).await;
    }
}

fn sample(state: &State) {
    let queues = state.pools.tenants().into_iter().map(|view| {
        (view.tenant, Demand { active: view.active, waiting: view.waiting, ..Demand::default() })
    });
    let holders = state.clients.settle().into_iter();
    let holders = holders.map(|(tenant, unmetered)| (tenant, Demand { unmetered, ..Demand::default() }));
    state.recent.sample(Instant::now(), &state.meter, queues.chain(holders));
    // Clients choose the names that the wildcard serves, so there is no end to them.
    if state.published.config().wildcard.is_some() {
        let names = state.pools.database_names();
        state.meter.close_accounts(|database| !names.contains(database));
    }
}
