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
}
