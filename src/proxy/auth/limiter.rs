//! Bounds the logins in progress, and keeps a burst of logins from stalling queries.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::{Semaphore, oneshot};

/// More logins than this at once are a burst, and take turns.
const BURST_THRESHOLD: usize = 16;
/// How many login steps may run before tokio polls the sockets of logged-in clients again.
const TURNS: usize = 8;
/// Longer than a real login takes, even when it is throttled.
const STALLED: Duration = Duration::from_secs(2);
/// Unauthenticated clients must not be able to fill the disk, or to block a worker on a slow log.
const LINES_PER_SECOND: u32 = 50;

pub(crate) struct LoginLimiter {
    waiting: Mutex<Waiting>,
    turns: Semaphore,
    logged: Mutex<Logged>,
}

#[derive(Default)]
struct Logged {
    since: Option<Instant>,
    lines: u32,
    skipped: u64,
}

#[derive(Default)]
struct Waiting {
    next: u64,
    /// Oldest first. Dropping a sender evicts its login.
    logins: BTreeMap<u64, (Instant, oneshot::Sender<()>)>,
}

impl Default for LoginLimiter {
    fn default() -> Self {
        Self { waiting: Mutex::default(), turns: Semaphore::new(TURNS), logged: Mutex::default() }
    }
}

impl LoginLimiter {
    /// Admits a new connection. A full limiter evicts its oldest: refusing the newest would let
    /// anyone keep everybody out by opening connections and saying nothing.
    pub(crate) fn enter(&self, capacity: usize) -> PendingLogin<'_> {
        let (sender, eviction) = oneshot::channel();
        let mut waiting = self.waiting.lock();
        while waiting.logins.len() >= capacity.max(1) {
            waiting.logins.pop_first();
        }
        waiting.next += 1;
        let number = waiting.next;
        waiting.logins.insert(number, (Instant::now(), sender));
        PendingLogin { limiter: self, number, eviction }
    }

    /// Frees the sockets of logins that have stalled, for when the process has no descriptor left.
    pub(crate) fn evict_stalled(&self) {
        self.waiting.lock().logins.retain(|_, (began, _)| began.elapsed() < STALLED);
    }

    /// Waits, in a burst, for this login's turn at the processor.
    ///
    /// The turn is held across a yield, which tokio resumes only after it has polled for I/O. So however many
    /// logins are runnable, few stand in the run queue ahead of a query.
    pub(crate) async fn turn(&self, cost: Cost) {
        if self.waiting.lock().logins.len() > BURST_THRESHOLD {
            let _turn = self.turns.acquire_many(cost as u32).await;
            tokio::task::yield_now().await;
        }
    }

    /// Whether a refusal may be logged now and, if so, how many before it were not.
    pub(crate) fn may_log(&self) -> Option<u64> {
        let mut logged = self.logged.lock();
        if logged.since.is_none_or(|since| since.elapsed().as_secs() >= 1) {
            (logged.since, logged.lines) = (Some(Instant::now()), 0);
        }
        if logged.lines == LINES_PER_SECOND {
            logged.skipped += 1;
            return None;
        }
        logged.lines += 1;
        Some(std::mem::take(&mut logged.skipped))
    }
}

/// What a step of a login takes of the processor, in turns.
#[derive(Clone, Copy)]
pub(crate) enum Cost {
    Message = 1,
    /// Public-key cryptography, which takes up to a millisecond.
    Signature = TURNS as isize,
}

/// A login in progress.
pub(crate) struct PendingLogin<'a> {
    limiter: &'a LoginLimiter,
    number: u64,
    eviction: oneshot::Receiver<()>,
}

impl PendingLogin<'_> {
    pub(crate) async fn evicted(&mut self) {
        let _ = (&mut self.eviction).await;
    }
}

impl Drop for PendingLogin<'_> {
    fn drop(&mut self) {
        // Closed first, so that dropping the sender does not wake this very task.
        self.eviction.close();
        self.limiter.waiting.lock().logins.remove(&self.number);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::sync::atomic::{AtomicUsize, Ordering};

    use super::*;

    #[tokio::test]
    async fn in_a_storm_few_steps_run_ahead_of_another_task() {
        let (limiter, steps) = (Arc::new(LoginLimiter::default()), Arc::new(AtomicUsize::new(0)));
        let _storm: Vec<_> = (0..=BURST_THRESHOLD).map(|_| limiter.enter(100)).collect();
        for _ in 0..200 {
            let (limiter, steps) = (limiter.clone(), steps.clone());
            tokio::spawn(async move {
                limiter.turn(Cost::Signature).await;
                steps.fetch_add(1, Ordering::Relaxed);
            });
        }
        let seen = steps.clone();
        let ahead = tokio::spawn(async move { seen.load(Ordering::Relaxed) }).await.unwrap();
        assert!(ahead < 10, "{ahead} steps ran first");
        while steps.load(Ordering::Relaxed) < 200 {
            tokio::task::yield_now().await;
        }
    }
}
