//! The way of one party to the servers of one target: past a pause, through the queue, and by dialling.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, timeout_at};

use super::admission::{Answer, Claim};
use super::lease::{Lease, Slot, Unfilled};
use super::now;
use super::server_pool::{Obstacle, Pool};
use super::target::Target;
use crate::protocol::wire::PgError;
use crate::scheduler::{Place, Ticket};

const FIRST_RETRY: Duration = Duration::from_millis(25);
const LONGEST_RETRY: Duration = Duration::from_millis(500);

#[derive(Clone)]
pub(super) struct Lane {
    pub(super) pool: Arc<Pool>,
    pub(super) target: Arc<Target>,
    pub(super) claim: Claim,
}

pub(super) enum Denial {
    QueueFull,
    QueueTimeout,
    Unreachable,
    Refused(PgError),
}

enum Entry {
    Ready(Lease),
    /// A ticket, but no idle server to go with it.
    Admitted(Slot),
    Queued(Queued),
    QueueFull,
}

impl Lane {
    /// Asks for a server. The usual case, an idle one and nobody waiting, takes the lock once.
    fn enter(&self, claim: &Claim) -> Entry {
        let (now, mut inner) = (now(), self.pool.lock());
        match inner.admission.request(now, claim) {
            Answer::Granted(ticket) => {
                let slot = Slot::new(self.pool.clone(), ticket);
                match inner.stock.take(now, &self.target, &claim.party) {
                    Some((id, server)) => Entry::Ready(slot.filled(id, server)),
                    None => Entry::Admitted(slot),
                }
            }
            Answer::Queued(place, woken) => {
                Entry::Queued(Queued { pool: self.pool.clone(), place: Some(place), woken })
            }
            Answer::QueueFull => Entry::QueueFull,
        }
    }

    pub(super) fn is_paused(&self) -> bool {
        self.pool.controls.gate.is_closed() || self.claim.party.gate.is_closed()
    }

    /// Gets a server within `patience`. Time spent paused does not count.
    pub(super) async fn acquire(&self, patience: Duration) -> Result<Lease, Denial> {
        if self.is_paused() {
            return Box::pin(self.pursue(None, patience)).await;
        }
        match self.enter(&self.claim) {
            // A pause that began since the first look may have seen no server in use and returned.
            Entry::Ready(lease) if !self.is_paused() => Ok(lease),
            entry => Box::pin(self.pursue(Some(entry), patience)).await,
        }
    }

    async fn pursue(&self, mut entry: Option<Entry>, patience: Duration) -> Result<Lease, Denial> {
        loop {
            let entry = match entry.take() {
                Some(entry) => entry,
                None => self.wait_out_pause().await,
            };
            let deadline = Instant::now() + patience;
            let lease = match entry {
                Entry::Ready(lease) => Some(lease),
                Entry::Admitted(slot) => self.fill(slot, deadline).await?,
                Entry::Queued(queued) => match timeout_at(deadline, queued.turn()).await {
                    Ok(slot) => self.fill(slot, deadline).await?,
                    Err(_) if self.is_paused() => None,
                    Err(_) if self.pool.lock().health.is_down() => return Err(Denial::Unreachable),
                    Err(_) => return Err(Denial::QueueTimeout),
                },
                Entry::QueueFull => return Err(Denial::QueueFull),
            };
            match lease {
                Some(lease) if self.is_paused() => lease.release(),
                Some(lease) => return Ok(lease),
                None => {}
            }
        }
    }

    async fn wait_out_pause(&self) -> Entry {
        let _parked = self.pool.park(&self.claim.party, Obstacle::Paused);
        while self.is_paused() {
            self.pool.controls.gate.pass().await;
            self.claim.party.gate.pass().await;
        }
        // Everyone comes back at once, and a pause is to fail nobody.
        let mut claim = self.claim.clone();
        claim.terms.max_queue = usize::MAX;
        self.enter(&claim)
    }

    /// Finds or opens a server for a slot, waiting for PostgreSQL if need be. `None` if a pause intervenes.
    async fn fill(&self, mut slot: Slot, deadline: Instant) -> Result<Option<Lease>, Denial> {
        let (target, party) = (&self.target, &self.claim.party);
        let (mut parked, mut delay) = (None, FIRST_RETRY);
        while !self.is_paused() {
            if let Some((id, server)) = slot.take_idle(target, party) {
                return Ok(Some(slot.filled(id, server)));
            }
            parked.get_or_insert_with(|| self.pool.park(party, Obstacle::Connecting));
            // Boxed, so that clients who only queue do not carry a login's worth of state.
            match Box::pin(slot.dial(target, party)).await {
                Ok((id, server)) => return Ok(Some(slot.filled(id, server))),
                Err(Unfilled::Refused(refusal)) => return Err(Denial::Refused(refusal)),
                Err(Unfilled::ForNow) if self.pool.key.is_replica() || Instant::now() >= deadline => {
                    return Err(Denial::Unreachable);
                }
                Err(Unfilled::ForNow) => sleep(delay).await,
            }
            delay = (delay * 2).min(LONGEST_RETRY);
        }
        Ok(None)
    }
}

/// A place in the queue, which is given up on drop.
struct Queued {
    pool: Arc<Pool>,
    place: Option<Place>,
    woken: oneshot::Receiver<Ticket>,
}

impl Queued {
    async fn turn(mut self) -> Slot {
        let ticket =
            (&mut self.woken).await.expect("a waiter leaves the queue only with a ticket or by its own drop");
        self.place = None;
        Slot::new(self.pool.clone(), ticket)
    }
}

impl Drop for Queued {
    fn drop(&mut self) {
        let Some(place) = self.place else { return };
        let (now, mut inner) = (now(), self.pool.lock());
        // Tickets are sent under this lock, so a place that is gone has its ticket in the channel.
        if inner.admission.scheduler.withdraw(now, place).is_none()
            && let Ok(ticket) = self.woken.try_recv()
        {
            inner.admission.release(now, ticket);
        }
    }
}
