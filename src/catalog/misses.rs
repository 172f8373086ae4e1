//! Reading the catalog at once when a client names a tenant or login that the directory lacks.
//!
//! Clients never query the catalog themselves. All who miss meanwhile share the watcher's next read, so any number
//! of unknown names costs the same, and none of them can crowd out a name that exists.

use std::collections::BTreeSet;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

use super::{Catalog, Health};

/// How long a client waits for the read.
const TIMEOUT: Duration = Duration::from_secs(5);
/// Above the names that all clients and pending logins can wait for by default.
const MAX_KEYS: usize = 100_000;
/// That of a tenant's id. Names are shorter.
const MAX_KEY_LENGTH: usize = 128;

/// The catalog could not be read, so what the directory lacks may yet exist.
#[derive(Debug, thiserror::Error)]
#[error("the catalog of tenants and logins cannot be read at the moment")]
pub(crate) struct Unavailable;

#[derive(Default)]
pub(super) struct Misses {
    next: Mutex<Batch>,
    pub(super) arrived: Notify,
}

/// The misses that one read answers. Dropping it tells their clients that the read failed.
#[derive(Default)]
pub(super) struct Batch {
    /// Names and ids. The catalog's tables list their own changes, so only the user's own queries need these.
    pub(super) keys: BTreeSet<String>,
    answered: watch::Sender<bool>,
}

impl Batch {
    pub(super) fn answer(self) {
        self.answered.send_replace(true);
    }
}

impl Misses {
    /// Call it before the read begins, so that the read sees all that was committed before each miss.
    pub(super) fn take(&self) -> Batch {
        std::mem::take(&mut self.next.lock())
    }

    fn join(&self, keys: &[&str]) -> Result<watch::Receiver<bool>, Unavailable> {
        // Other text might not fit the catalog's encoding, which would fail the read for everyone.
        let is_plain =
            |key: &&&str| key.len() <= MAX_KEY_LENGTH && key.bytes().all(|byte| matches!(byte, b' '..=b'~'));
        let mut next = self.next.lock();
        if next.keys.len() >= MAX_KEYS {
            return Err(Unavailable);
        }
        next.keys.extend(keys.iter().filter(is_plain).map(|&key| key.to_owned()));
        self.arrived.notify_one();
        Ok(next.answered.subscribe())
    }
}

impl Catalog {
    /// Returns once the directory has the entries with these names or ids, if they exist by now.
    pub(crate) async fn look_up(&self, keys: &[&str]) -> Result<(), Unavailable> {
        if self.published.load().config.catalog.is_none() {
            return Ok(());
        }
        let (mut answered, mut health) = (self.misses.join(keys)?, self.health.subscribe());
        let read = async { answered.wait_for(|answered| *answered).await.map(drop).map_err(|_| Unavailable) };
        let down = async { health.wait_for(|health| matches!(health, Health::Down(_))).await.is_ok() };
        tokio::select! {
            biased;
            outcome = read => outcome,
            _ = down => Err(Unavailable),
            () = tokio::time::sleep(TIMEOUT) => Err(Unavailable),
        }
    }
}
