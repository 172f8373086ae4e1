//! Whether this pooler should be sent new clients.

use crate::pool::PoolView;
use crate::proxy::state::State;

#[derive(Debug, thiserror::Error)]
pub(super) enum NotReady {
    #[error("shutting down")]
    Stopping,
    #[error("the catalog has not been read yet")]
    NoCatalog,
    #[error("no database can be reached")]
    NoDatabase,
}

/// One database is enough, or its failure would take the others out of service.
pub(super) fn check(state: &State) -> Result<(), NotReady> {
    if state.service.shutdown().is_some() {
        return Err(NotReady::Stopping);
    }
    if state.published.config().catalog.is_some() && !state.catalog.status().loaded {
        return Err(NotReady::NoCatalog);
    }
    // The wildcard has no pool until a client comes.
    let has_wildcard = state.published.config().wildcard.is_some();
    if has_wildcard || state.pools.pools().iter().any(wants_clients) {
        Ok(())
    } else {
        Err(NotReady::NoDatabase)
    }
}

/// A paused pool's clients are meant to wait here. With no role in its URL a pool cannot connect until a
/// client comes, so holding clients back would keep it unready for ever.
fn wants_clients(pool: &PoolView) -> bool {
    pool.reachable == Some(true) || pool.paused || pool.role.is_empty()
}
