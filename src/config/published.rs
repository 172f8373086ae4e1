//! The configuration in force. This is the only place to read it, or to learn that it has changed.

use std::sync::Arc;

use arc_swap::{ArcSwap, Guard};
use tokio::sync::Notify;

use super::Config;
use crate::config::tenancy::Directory;

pub(crate) struct Snapshot {
    pub(crate) config: Arc<Config>,
    /// The file's tenants and users, together with the catalog's.
    pub(crate) directory: Arc<Directory>,
    /// Starts at 1, and grows with every change of either.
    pub(crate) version: u64,
}

pub(crate) struct Published {
    current: ArcSwap<Snapshot>,
    replaced: Notify,
}

impl Published {
    pub(crate) fn new(config: Config) -> Self {
        let first = Snapshot { directory: config.directory.clone(), config: config.into(), version: 1 };
        Self { current: ArcSwap::from_pointee(first), replaced: Notify::new() }
    }

    /// Cheap enough for every transaction. Do not hold the result across an `await`.
    pub(crate) fn load(&self) -> Guard<Arc<Snapshot>> {
        self.current.load()
    }

    pub(crate) fn config(&self) -> Arc<Config> {
        self.load().config.clone()
    }

    pub(crate) fn directory(&self) -> Arc<Directory> {
        self.load().directory.clone()
    }

    pub(crate) fn version(&self) -> u64 {
        self.load().version
    }

    /// Callers must take turns, or two snapshots could get one version.
    pub(crate) fn publish(&self, config: Arc<Config>, directory: Arc<Directory>) {
        self.current.store(Snapshot { config, directory, version: self.version() + 1 }.into());
        self.replaced.notify_waiters();
    }

    /// Returns once the version is no longer `seen`.
    pub(crate) async fn changed(&self, seen: u64) {
        let replaced = self.replaced.notified();
        if self.version() == seen {
            replaced.await;
        }
    }

    /// Waits for a configuration other than `known`, ignoring changes of the directory alone.
    pub(crate) async fn reloaded(&self, known: &Arc<Config>) -> Arc<Config> {
        loop {
            let (seen, config) = (self.version(), self.config());
            if !Arc::ptr_eq(&config, known) {
                return config;
            }
            self.changed(seen).await;
        }
    }
}
