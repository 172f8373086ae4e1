//! The tenants of the last minute, with what they hold and wait for now. SHOW TOP and the status page share it.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use crate::config::DatabaseName;
use crate::config::tenancy::{Status, TenantName};
use crate::pool::metering::Ranked;
use crate::pool::metering::recent::{Who, Window};
use crate::pool::{PoolVerdict, TenantView, WaitReason};
use crate::proxy::state::State;

/// Servers and waiters, over all databases.
#[derive(Clone, Copy, Default)]
pub(super) struct Load {
    pub(super) active: usize,
    pub(super) waiting: usize,
    pub(super) oldest_wait: Duration,
    pub(super) wait_reason: Option<WaitReason>,
}

impl Load {
    pub(super) fn add(&mut self, view: &TenantView) {
        self.active += view.active;
        self.add_wait(view.waiting, view.oldest_wait, view.wait_reason);
    }

    fn add_wait(&mut self, clients: usize, oldest: Duration, reason: Option<WaitReason>) {
        self.waiting += clients;
        if oldest > self.oldest_wait {
            (self.oldest_wait, self.wait_reason) = (oldest, reason);
        }
    }
}

pub(super) fn loads(state: &State) -> HashMap<Who, Load> {
    let mut loads = HashMap::<Who, Load>::new();
    for view in state.pools.tenants() {
        loads.entry(view.tenant.clone()).or_default().add(&view);
    }
    for (_, tenant, wait) in held(state) {
        loads.entry(Some(tenant)).or_default().add_wait(1, wait, Some(WaitReason::Paused));
    }
    loads
}

/// The clients of a tenant that is held, as for a move, wait before they reach any pool.
fn held(state: &State) -> Vec<(DatabaseName, TenantName, Duration)> {
    let (directory, mut waits) = (state.published.directory(), state.clients.waits());
    waits.retain(|(_, tenant, _)| directory.tenant(tenant).is_some_and(|it| it.status == Status::Held));
    waits
}

/// The pools' verdicts with the clients of held tenants in them, the gravest first.
pub(super) fn verdicts(state: &State) -> Vec<PoolVerdict> {
    let mut verdicts = state.pools.verdicts();
    for (database, tenant, wait) in held(state) {
        if let Some(verdict) = verdicts.iter_mut().find(|it| it.home && it.database == database) {
            verdict.add_held(tenant, wait);
        }
    }
    verdicts.sort_by_key(|verdict| verdict.condition);
    verdicts
}

pub(super) struct TopRow {
    pub(super) ranked: Ranked,
    pub(super) load: Load,
    pub(super) noisy: bool,
}

/// By server time, the most first. Whoever holds or awaits a server has a row.
pub(super) fn rows(state: &State, window: &Window, verdicts: &[PoolVerdict]) -> Vec<TopRow> {
    let noisy: HashSet<_> = verdicts.iter().flat_map(PoolVerdict::noisy).map(|it| &it.party.tenant).collect();
    let row = |ranked: Ranked, load| TopRow { noisy: noisy.contains(&ranked.tenant), ranked, load };
    let mut loads = loads(state);
    let with_load = |ranked: Ranked| {
        let load = loads.remove(&ranked.tenant).unwrap_or_default();
        row(ranked, load)
    };
    let mut rows: Vec<_> = window.top().into_iter().map(with_load).collect();
    let mut newcomers: Vec<_> = loads.into_iter().collect();
    newcomers.sort_by(|a, b| a.0.cmp(&b.0));
    rows.extend(
        newcomers.into_iter().map(|(tenant, load)| row(Ranked { tenant, ..Ranked::default() }, load)),
    );
    rows
}
