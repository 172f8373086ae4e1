//! What the running process knows about itself: its connections, and whether it is stopping.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::watch;

/// Ways to stop, from the slowest to the fastest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Shutdown {
    /// When the last client has left by itself.
    AfterClients,
    /// Each client is closed when its transaction ends, or at `shutdown_timeout`.
    AfterTransactions,
    Now,
}

pub(crate) struct Control {
    started: Instant,
    shutdown: watch::Sender<Option<Shutdown>>,
    /// Held while the configuration changes, so that no change overwrites another.
    pub(crate) changing: Mutex<()>,
    reload_failed: AtomicBool,
    /// Connections that have not logged in yet.
    pub(crate) arriving: Counter,
}

impl Default for Control {
    fn default() -> Self {
        let (shutdown, changing, reload_failed, arriving) = Default::default();
        Self { started: Instant::now(), shutdown, changing, reload_failed, arriving }
    }
}

impl Control {
    pub(crate) fn uptime(&self) -> Duration {
        self.started.elapsed()
    }

    pub(crate) fn last_reload_failed(&self) -> bool {
        self.reload_failed.load(Ordering::Relaxed)
    }

    pub(crate) fn note_reload(&self, succeeded: bool) {
        self.reload_failed.store(!succeeded, Ordering::Relaxed);
    }

    /// Begins a shutdown or hastens one; it never slows one down.
    pub(crate) fn shut_down(&self, how: Shutdown) {
        self.shutdown.send_modify(|current| *current = Some(how).max(*current));
    }

    pub(crate) fn shutdown(&self) -> Option<Shutdown> {
        *self.shutdown.borrow()
    }

    /// Resolves once any shutdown has begun.
    pub(crate) async fn stopping(&self) {
        let _ = self.shutdown.subscribe().wait_for(Option::is_some).await;
    }
}

/// Counts the guards that it has handed out and that still live.
#[derive(Default)]
pub(crate) struct Counter(Arc<AtomicUsize>);

pub(crate) struct Counted(Arc<AtomicUsize>);

impl Counter {
    pub(crate) fn get(&self) -> usize {
        self.0.load(Ordering::SeqCst)
    }

    pub(crate) fn enter(&self) -> Counted {
        self.0.fetch_add(1, Ordering::SeqCst);
        Counted(self.0.clone())
    }

    /// `None` if `limit` guards live already.
    pub(crate) fn enter_below(&self, limit: usize) -> Option<Counted> {
        let one_more = |count| (count < limit).then_some(count + 1);
        self.0.fetch_update(Ordering::SeqCst, Ordering::SeqCst, one_more).ok()?;
        Some(Counted(self.0.clone()))
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::SeqCst);
    }
}
