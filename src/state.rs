//! What every part of a running pooler shares.

use arc_swap::ArcSwap;

use crate::auth::Authenticator;
use crate::config::Config;
use crate::tenancy::Directory;

pub(crate) struct State {
    pub(crate) config: ArcSwap<Config>,
    pub(crate) directory: ArcSwap<Directory>,
    pub(crate) auth: Authenticator,
    pub(crate) pools: crate::backend::Pools,
    pub(crate) catalog: crate::catalog::Catalog,
    pub(crate) meter: crate::telemetry::Meter,
    pub(crate) changed: Changes,
}

/// Counts swaps of the configuration and the directory.
#[derive(Default)]
pub(crate) struct Changes(tokio::sync::watch::Sender<u64>);

impl Changes {
    pub(crate) fn bump(&self) {
        self.0.send_modify(|version| *version += 1);
    }
}
