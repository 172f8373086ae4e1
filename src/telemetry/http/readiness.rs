//! Whether this pooler should be sent new clients.

use crate::state::State;

#[derive(Debug, thiserror::Error)]
pub(super) enum NotReady {
    #[error("shutting down")]
    Stopping,
    #[error("the catalog has not been read yet")]
    NoCatalog,
    #[error("no database can be reached")]
    NoDatabase,
}

/// One database is enough, lest its failure take the others out of service. A paused one counts, since
/// its clients are meant to wait here.
pub(super) fn check(state: &State) -> Result<(), NotReady> {
    if state.service.shutdown().is_some() {
        return Err(NotReady::Stopping);
    }
    if state.config.load().catalog.is_some() && !state.catalog.status().loaded {
        return Err(NotReady::NoCatalog);
    }
    let serves = state.pools.pools().iter().any(|pool| pool.paused || pool.reachable == Some(true));
    if serves { Ok(()) } else { Err(NotReady::NoDatabase) }
}
