//! Asks the catalog for a login or a tenant that may have been added a moment ago.

use std::time::Duration;

use crate::catalog::Unavailable;
use crate::postgres::net::Peer;
use crate::protocol::wire::{PgError, SqlState};
use crate::proxy::state::State;

/// The longest that a known user waits only in order to look like an unknown one.
const MAX_DISGUISE: Duration = Duration::from_millis(100);

impl From<Unavailable> for PgError {
    fn from(cause: Unavailable) -> Self {
        Self::new(SqlState::CANNOT_CONNECT_NOW, cause.to_string())
            .with_hint("Try again. The pooler's log has the cause.")
    }
}

/// Brings the directory up to date if it lacks this login name.
pub(super) async fn login(state: &State, name: &str, peer: Peer) -> Result<(), Unavailable> {
    if state.published.load().config.catalog.is_none() {
        return Ok(());
    }
    if state.published.load().directory.resolve_login(name).is_none() {
        state.auth.throttle.note_unknown_name(peer);
        let service = name.rsplit_once('.').map_or(name, |(service, _)| service);
        return Box::pin(state.catalog.look_up(&[name, service])).await;
    }
    // Otherwise the time that the answer takes would tell a stranger, name after name, which users exist.
    if state.auth.throttle.has_tried_unknown_name(peer) {
        let _ = Box::pin(tokio::time::timeout(MAX_DISGUISE, state.catalog.look_up(&[]))).await;
    }
    Ok(())
}
