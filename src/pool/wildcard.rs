//! With `[databases."*"]`, database names come and go with their pools.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::registry::Pools;
use super::server_pool::Controls;
use super::spec::Site;
use crate::config::DatabaseName;

impl Pools {
    /// The databases that have a section, and those that have a pool from the wildcard.
    pub(crate) fn database_names(&self) -> BTreeSet<DatabaseName> {
        let mut names: BTreeSet<_> = self.published.config().databases.keys().cloned().collect();
        let pools = self.pools.lock();
        names.extend(pools.keys().filter(|key| key.site == Site::Wildcard).map(|key| key.database.clone()));
        names
    }

    /// Whether a database that gets its first pool now starts paused.
    pub(crate) fn pauses_new_databases(&self) -> bool {
        self.all_paused.load(Ordering::Relaxed)
    }

    /// Forgets the switches of names that have no pool, unless an operator has set one for that name.
    pub(super) fn sweep_controls(&self) {
        self.controls.lock().retain(|_, controls| {
            let Controls { gate, disabled, .. } = &**controls;
            Arc::strong_count(controls) > 1
                || gate.is_closed() != self.pauses_new_databases()
                || disabled.load(Ordering::Relaxed)
        });
    }
}
