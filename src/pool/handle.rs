//! Gets one principal a server from one pool: waits out a pause, queues, and dials if none is idle.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::{Instant, timeout_at};

use super::admission::{Answer, Claim};
use super::dialling::ConnectError;
use super::lease::{Lease, Slot};
use super::now;
use super::seeking::seek;
use super::server_login::ServerLogin;
use super::server_pool::{Pool, WaitReason};
use crate::protocol::wire::PgError;
use crate::scheduler::{Place, Ticket};

#[derive(Clone)]
pub(super) struct PoolHandle {
    pub(super) pool: Arc<Pool>,
    pub(super) login: Arc<ServerLogin>,
    pub(super) claim: Claim,
}

pub(super) enum AcquireError {
    QueueFull,
    QueueTimeout,
    Unreachable,
    Refused(PgError),
}

enum Attempt {
    Ready(Lease),
    /// A ticket, but no idle server to go with it.
    Admitted(Slot),
    Queued(Queued),
    QueueFull,
}

impl PoolHandle {
    /// Asks for a server. The usual case, an idle one and nobody waiting, takes the lock once.
    fn enter(&self, claim: &Claim) -> Attempt {
        let (now, mut inner) = (now(), self.pool.lock());
        match inner.admission.request(now, claim) {
            Answer::Granted(ticket) => {
                let slot = Slot::new(self.pool.clone(), ticket);
                match inner.connections.take(now, &self.login, &claim.principal) {
                    Some((id, server)) => Attempt::Ready(slot.filled(id, server)),
                    None => Attempt::Admitted(slot),
                }
            }
            Answer::Queued(place, woken) => {
                Attempt::Queued(Queued { pool: self.pool.clone(), place: Some(place), woken })
            }
            Answer::QueueFull => Attempt::QueueFull,
        }
    }

    pub(super) fn is_paused(&self) -> bool {
        self.pool.controls.gate.is_closed() || self.claim.principal.gate.is_closed()
    }

    /// Gets a server within `max_wait`. Time spent paused does not count.
    pub(super) async fn acquire(&self, max_wait: Duration) -> Result<Lease, AcquireError> {
        if self.is_paused() {
            return Box::pin(self.acquire_slowly(None, max_wait)).await;
        }
        match self.enter(&self.claim) {
            // A pause that began since the first look may have seen no server in use and returned.
            Attempt::Ready(lease) if !self.is_paused() => Ok(lease),
            attempt => Box::pin(self.acquire_slowly(Some(attempt), max_wait)).await,
        }
    }

    async fn acquire_slowly(
        &self,
        mut attempt: Option<Attempt>,
        max_wait: Duration,
    ) -> Result<Lease, AcquireError> {
        loop {
            let attempt = match attempt.take() {
                Some(attempt) => attempt,
                None => self.wait_out_pause().await,
            };
            let deadline = Instant::now() + max_wait;
            let lease = match attempt {
                Attempt::Ready(lease) => Some(lease),
                Attempt::Admitted(slot) => self.fill(slot, deadline).await?,
                Attempt::Queued(queued) => match timeout_at(deadline, queued.turn()).await {
                    Ok(slot) => self.fill(slot, deadline).await?,
                    Err(_) if self.is_paused() => None,
                    Err(_) if self.pool.lock().health.is_down() => return Err(AcquireError::Unreachable),
                    Err(_) => return Err(AcquireError::QueueTimeout),
                },
                Attempt::QueueFull => return Err(AcquireError::QueueFull),
            };
            match lease {
                Some(lease) if self.is_paused() => lease.release(),
                Some(lease) => return Ok(lease),
                None => {}
            }
        }
    }

    async fn wait_out_pause(&self) -> Attempt {
        let _parked = self.pool.park(&self.claim.principal, WaitReason::Paused);
        while self.is_paused() {
            self.pool.controls.gate.pass().await;
            self.claim.principal.gate.pass().await;
        }
        // All paused clients queue at once, and none may fail for that, so `max_queue` does not apply.
        let mut claim = self.claim.clone();
        claim.terms.max_queue = usize::MAX;
        self.enter(&claim)
    }

    /// Finds or opens a server for a slot, waiting for PostgreSQL if need be. `None` if a pause intervenes.
    async fn fill(&self, slot: Slot, deadline: Instant) -> Result<Option<Lease>, AcquireError> {
        let (login, principal) = (&self.login, &self.claim.principal);
        let found = match slot.take_idle(login, principal) {
            // Boxed, so that the future of a client that only queues stays small.
            None => Box::pin(seek(&self.pool, login, principal, deadline)).await,
            idle => Ok(idle),
        };
        match found {
            Ok(found) => Ok(found.map(|(id, server)| slot.filled(id, server))),
            Err(ConnectError::Refused(refusal)) => Err(AcquireError::Refused(refusal)),
            Err(ConnectError::Transient) => Err(AcquireError::Unreachable),
        }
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
