//! The end of a move: catching up, and then holding the tenant for a last round and the switch, against a deadline.

use std::time::{Duration, Instant};

use super::command::Location;
use super::error::{Context, Result, refuse};
use super::progress::Progress;
use super::rows::{Extent, Mirror, Round};
use super::tenant_lock::{Edit, Plan, TenantLock};

/// With the time that poolers take to hear of the end, no client waits for a second.
pub(super) const DEFAULT_HOLD: Duration = Duration::from_millis(750);

/// A command that is this far past the deadline is stuck, and loses the tenant's lock, so that a pooler steps in.
const GRACE: Duration = Duration::from_secs(2);

/// Between holds the tenant works undisturbed for this long, times the number of holds so far, up to the second.
const PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

pub(super) struct Switch<'a> {
    pub(super) mirrors: &'a mut [Mirror],
    pub(super) progress: &'a Progress,
    pub(super) from: &'a Location,
    pub(super) to: &'a Location,
    pub(super) extent: Extent,
    pub(super) max_hold: Option<Duration>,
    /// For how long to keep trying.
    pub(super) timeout: Duration,
}

/// Why a hold ended without the switch.
#[derive(Debug, thiserror::Error)]
enum Late {
    #[error("the pooler at {0} still has a transaction of the tenant; SHOW CLIENTS there tells which")]
    Pooler(String),
    #[error("a transaction that writes the tenant's rows, and that no pooler can hold, stayed open")]
    Writer,
    #[error("the last round did not end in time, as when the destination is locked or slow")]
    Round,
}

pub(super) struct Holds {
    pub(super) count: u32,
    pub(super) longest: Duration,
}

impl Switch<'_> {
    pub(super) async fn run(mut self, lock: &mut TenantLock<'_>) -> Result<Holds> {
        self.progress.begin("catching up");
        self.catch_up(Instant::now() + self.timeout).await?;
        self.progress.go_on_to("checking");
        let mut added = Duration::ZERO;
        for mirror in self.mirrors.iter_mut() {
            added += mirror.prepare_hold().await?;
        }
        let limit = self.max_hold.unwrap_or(DEFAULT_HOLD + added);
        let (give_up, mut holds) =
            (Instant::now() + self.timeout, Holds { count: 0, longest: Duration::ZERO });
        loop {
            self.catch_up(give_up).await?;
            let began = Instant::now();
            let late = self.hold(lock, limit).await?;
            holds = Holds { count: holds.count + 1, longest: holds.longest.max(began.elapsed()) };
            let Some(late) = late else { return Ok(holds) };
            if Instant::now() >= give_up {
                refuse!(
                    "no hold of {} ms was enough, in {} tries: {late}. --max-hold allows a longer one, and --timeout \
                     more tries",
                    limit.as_millis(),
                    holds.count
                );
            }
            self.progress.go_on_to("waiting to retry");
            tokio::time::sleep(LONGEST_PAUSE.min(PAUSE * holds.count)).await;
        }
    }

    /// What the hold is for transactions and logged rows, without what tables with no key add.
    fn base_limit(&self) -> Duration {
        self.max_hold.unwrap_or(DEFAULT_HOLD)
    }

    /// Runs rounds until one is well within the hold. They are judged by time, since the log's length says nothing of
    /// the rows' size, and may count other tenants' writes.
    async fn catch_up(&mut self, give_up: Instant) -> Result<()> {
        self.progress.go_on_to("catching up");
        let (limit, mut quickest, mut stalled) = (self.base_limit(), Duration::MAX, 0);
        loop {
            let (began, mut changes) = (Instant::now(), 0);
            for mirror in self.mirrors.iter_mut() {
                changes += mirror
                    .round(Round::Quick)
                    .await
                    .context(|| "cannot copy the latest changes".to_owned())?;
            }
            self.progress.copied(began, changes);
            let took = began.elapsed();
            stalled = if took + took / 4 < quickest { 0 } else { stalled + 1 };
            quickest = quickest.min(took);
            if changes == 0 || took < limit / 8 || stalled > 0 && took < limit / 2 {
                return Ok(());
            }
            if stalled > 1 && Instant::now() >= give_up {
                refuse!(
                    "the copy cannot catch up with the tenant's writes: a round of {changes} changes took {} ms, and \
                     the hold may last {} ms. Move it at a quieter time, lower its rate, or raise --max-hold",
                    took.as_millis(),
                    limit.as_millis()
                );
            }
        }
    }

    /// Ends with the tenant released: at the destination, or else where it was, for the reason that is returned.
    async fn hold(&mut self, lock: &mut TenantLock<'_>, limit: Duration) -> Result<Option<Late>> {
        let (from, to, extent) = (self.from, self.to, self.extent);
        let moving = || Some(Plan::Move { to: to.clone(), extent });
        self.progress.go_on_to("holding");
        lock.expire_when_idle_for(limit + GRACE).await?;
        let deadline = Instant::now() + limit;
        let mark = lock.advance(Edit::Hold, moving()).await?;
        let late = match lock.busy_pooler(&mark, self.base_limit() / 2).await? {
            Some(pooler) => Some(Late::Pooler(pooler)),
            None => {
                let finished = tokio::time::timeout_at(deadline.into(), self.last_round(deadline)).await;
                match finished {
                    // The server's own timeout may be the first to tell of the deadline.
                    Ok(Err(_)) if Instant::now() >= deadline => Some(Late::Round),
                    Ok(finished) => finished?,
                    Err(_) => Some(Late::Round),
                }
            }
        };
        if late.is_some() {
            for mirror in self.mirrors.iter() {
                let opened = tokio::time::timeout(GRACE, mirror.open_gate()).await;
                opened.context(|| "the source does not answer".to_owned())??;
            }
            lock.advance(Edit::Release, moving()).await?;
        } else {
            lock.advance(Edit::Switch(to), Some(Plan::Clear { at: from.clone(), extent, moved: true }))
                .await?;
        }
        lock.expire_when_idle_for(Duration::ZERO).await?;
        Ok(late)
    }

    async fn last_round(&mut self, deadline: Instant) -> Result<Option<Late>> {
        let left = || deadline.saturating_duration_since(Instant::now());
        for mirror in self.mirrors.iter() {
            if !mirror.close_gate(left().min(self.base_limit()) / 2).await? {
                return Ok(Some(Late::Writer));
            }
        }
        for mirror in self.mirrors.iter_mut() {
            mirror.round(Round::Last(left() + Duration::from_millis(1))).await?;
        }
        Ok(None)
    }
}
