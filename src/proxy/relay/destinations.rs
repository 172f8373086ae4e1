//! Destinations that were resolved lately, since a service login may change tenant at every transaction.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use dashmap::DashMap;
use foldhash::fast::RandomState;

use super::identity::Destination;
use crate::config::DatabaseName;
use crate::config::tenancy::{Tenant, User};

/// Past this many, a destination is resolved each time.
const MAX_KEPT: usize = 4096;

/// The addresses of a user and a tenant. An entry holds both, so neither address can pass to another.
type Key = (usize, usize, DatabaseName);

#[derive(Default)]
pub(crate) struct Destinations {
    kept: DashMap<Key, (Arc<User>, Arc<Destination>), RandomState>,
    /// How many have been resolved since the last clearing.
    count: AtomicUsize,
}

impl Destinations {
    /// The destination for this version of the configuration, from `resolve` if it is not kept.
    pub(super) fn get<E>(
        &self,
        (user, tenant, database): (&Arc<User>, &Arc<Tenant>, &DatabaseName),
        version: u64,
        resolve: impl FnOnce() -> Result<Arc<Destination>, E>,
    ) -> Result<Arc<Destination>, E> {
        let key = (Arc::as_ptr(user).addr(), Arc::as_ptr(tenant).addr(), database.clone());
        if let Some(kept) = self.kept.get(&key).filter(|kept| kept.1.version == version) {
            return Ok(kept.1.clone());
        }
        let destination = resolve()?;
        if self.count.fetch_add(1, Ordering::Relaxed) < MAX_KEPT {
            self.kept.insert(key, (user.clone(), destination.clone()));
        }
        Ok(destination)
    }

    /// Lets go of all, so that the pools and roles which nobody uses can be dropped.
    pub(crate) fn clear(&self) {
        self.kept.clear();
        self.count.store(0, Ordering::Relaxed);
    }
}
