//! Keeps the limits on memory in step with the configuration, and returns what has been freed to the system.

use std::sync::Arc;
use std::time::Duration;

use crate::proxy::state::State;

/// Also how long a thread for blocking work is kept, since what it allocated is returned only after it has ended.
pub(super) const INTERVAL: Duration = Duration::from_secs(2);

pub(super) async fn maintain(state: Arc<State>) {
    let mut ticks = tokio::time::interval(INTERVAL);
    loop {
        let version = state.published.version();
        state.memory.set_limits(state.published.config().memory);
        tokio::select! {
            // The allocator looks at its free pages only when it is called, which an idle process does not do.
            _ = ticks.tick() => mimalloc::collect(true),
            () = state.published.changed(version) => {}
        }
    }
}
