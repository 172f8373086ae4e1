//! Once a second, feeds the window of recent usage and the pools' verdicts, and lets go of what is kept briefly.

use std::sync::Arc;
use std::time::Instant;

use tokio::time::MissedTickBehavior;

use super::logs;
use crate::pool::metering::recent::{Demand, INTERVAL};
use crate::pool::metering::statements::HALF_LIFE;
use crate::proxy::state::State;
use crate::util::run_blocking;

/// How often in each interval the pools are looked at for a queue.
const LOOKS: u32 = 10;

pub(crate) async fn keep_sampling(state: Arc<State>) {
    let mut ticks = tokio::time::interval_at((Instant::now() + INTERVAL / LOOKS).into(), INTERVAL / LOOKS);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut faded = Instant::now();
    loop {
        for _ in 0..LOOKS {
            ticks.tick().await;
            state.pools.look_for_contention();
        }
        state.pools.judge_contention();
        logs::report_losses();
        if faded.elapsed() >= HALF_LIFE {
            faded = Instant::now();
            state.statements.fade();
        }
        let state = state.clone();
        run_blocking(move || sample(&state)).await;
    }
}

fn sample(state: &State) {
    state.destinations.clear();
    let queues = state.pools.tenants().into_iter().map(|view| {
        (view.tenant, Demand { waiting: view.waiting, oldest_wait: view.oldest_wait, ..Demand::default() })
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
