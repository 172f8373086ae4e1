//! What every part of a running pooler shares.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use arc_swap::ArcSwap;
use tokio::sync::Notify;

use crate::admin::Consoles;
use crate::auth::{Authenticator, SetupError};
use crate::backend::Pools;
use crate::catalog::Catalog;
use crate::config::Config;
use crate::proxy::clients::Clients;
use crate::proxy::relay::Greetings;
use crate::service::Control;
use crate::telemetry::{Meter, Recent};
use crate::tenancy::Directory;

pub(crate) struct State {
    pub(crate) config: ArcSwap<Config>,
    pub(crate) directory: ArcSwap<Directory>,
    pub(crate) changed: Changes,
    pub(crate) auth: Authenticator,
    pub(crate) pools: Pools,
    pub(crate) catalog: Catalog,
    pub(crate) clients: Clients,
    pub(crate) greetings: Greetings,
    pub(crate) consoles: Consoles,
    pub(crate) meter: Meter,
    pub(crate) recent: Recent,
    pub(crate) service: Control,
}

impl State {
    pub(crate) fn new(config: Config) -> Result<Arc<Self>, SetupError> {
        Ok(Arc::new(Self {
            auth: Authenticator::new(&config)?,
            directory: ArcSwap::new(config.directory.clone()),
            config: ArcSwap::from_pointee(config),
            changed: Changes::default(),
            pools: Pools::default(),
            catalog: Catalog::default(),
            clients: Clients::default(),
            greetings: Greetings::default(),
            consoles: Consoles::default(),
            meter: Meter::default(),
            recent: Recent::default(),
            service: Control::default(),
        }))
    }
}

/// Counts swaps of the configuration and the directory, from one.
#[derive(Default)]
pub(crate) struct Changes {
    swaps: AtomicU64,
    swapped: Notify,
}

impl Changes {
    pub(crate) fn bump(&self) {
        self.swaps.fetch_add(1, Ordering::SeqCst);
        self.swapped.notify_waiters();
    }

    pub(crate) fn version(&self) -> u64 {
        self.swaps.load(Ordering::SeqCst) + 1
    }

    /// Returns once the version is no longer `seen`.
    pub(crate) async fn moved_on(&self, seen: u64) {
        let swapped = self.swapped.notified();
        if self.version() == seen {
            swapped.await;
        }
    }
}
