//! Leaving a server time for other tenants' work between the batches of a long job.

use std::time::{Duration, Instant};

/// A batch that waited for a lock was no load.
const LONGEST_REST: Duration = Duration::from_millis(200);

/// Rests for half as long as the batch took, so a busy server, where batches take longer, gets longer rests.
pub(super) async fn rest(batch_began: Instant) {
    tokio::time::sleep(LONGEST_REST.min(batch_began.elapsed() / 2)).await;
}
