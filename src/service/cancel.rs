//! Takes a cancel request to its client, which may be another process's.

use std::sync::Arc;

use tokio::sync::Semaphore;

use super::siblings::Siblings;
use crate::pool::fleet::{Arrivals, Cancels};
use crate::protocol::wire::CancelKey;
use crate::proxy::state::State;

/// Anybody can send a cancel request, so those beyond this many at once are not forwarded.
const MAX_FORWARDED: usize = 256;

pub(super) struct Canceller {
    state: Arc<State>,
    siblings: Siblings,
    fleet: Option<Arc<Cancels>>,
    forwarded: Semaphore,
}

impl Canceller {
    /// Starts to take the requests that other processes forward.
    pub(super) fn start(state: Arc<State>, fleet: Option<Arrivals>) -> Arc<Self> {
        let own = state.clone();
        let siblings = Siblings::join(&state.published.config(), move |key| {
            let state = own.clone();
            async move { cancel_here(&state, &key).await }
        });
        let cancels = fleet.as_ref().map(Arrivals::cancels);
        if let Some(arrivals) = fleet {
            tokio::spawn(serve_fleet(state.clone(), arrivals));
        }
        Arc::new(Self { state, siblings, fleet: cancels, forwarded: Semaphore::new(MAX_FORWARDED) })
    }

    /// Returns when the cancel has had its effect, or nobody has known the key.
    pub(super) async fn cancel(&self, key: &CancelKey) {
        if cancel_here(&self.state, key).await || !matches!(key.secret.len(), 4 | 32) {
            return;
        }
        let Ok(_place) = self.forwarded.try_acquire() else { return };
        if !self.siblings.forward(key).await
            && let Some(fleet) = &self.fleet
        {
            fleet.forward(key).await;
        }
    }
}

async fn serve_fleet(state: Arc<State>, mut arrivals: Arrivals) {
    while let Some(request) = arrivals.next().await {
        let (state, cancels) = (state.clone(), arrivals.cancels());
        tokio::spawn(async move {
            if cancel_here(&state, &request.key).await {
                cancels.confirm(request);
            }
        });
    }
}

/// Tells whether the key is of this process.
async fn cancel_here(state: &State, key: &CancelKey) -> bool {
    state.consoles.cancel(key) || state.clients.cancel(key).await
}
