//! Which pools a client's transactions go to, and under which limits.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use tokio::time::Instant;

use super::client_slot::ClientSlot;
use super::handle::{AcquireError, PoolHandle};
use super::lease::Lease;
use super::membership::{FleetMode, Membership};
use super::now;
use super::principal::{Principal, PrincipalId};
use super::schema::Requirement;
use super::server_pool::{Pool, WaitReason};
use crate::config::tenancy::{Limits, OnRate};
use crate::protocol::model::Snapshot;
use crate::protocol::wire::{PgError, SqlState};
use crate::scheduler::{Nanos, RateLimit, nanos};

/// What a transaction needs of its server.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Want {
    /// A replica will do.
    pub(crate) read_only: bool,
    /// It takes no time, so it is served as the pool's own work is, outside the route's cap.
    pub(crate) is_brief: bool,
}

#[derive(Clone)]
pub(crate) struct Route {
    pub(super) primary: PoolHandle,
    pub(super) replicas: Box<[PoolHandle]>,
    pub(super) limits: Arc<Limits>,
    pub(super) required: Requirement,
    pub(super) fleet: Arc<Membership>,
}

impl Route {
    /// Admits a client: the database must not be disabled, nor the tenant at its `max_clients`.
    pub(crate) fn enter(&self) -> Result<ClientSlot, PgError> {
        let Pool { controls, key, .. } = &*self.primary.pool;
        if controls.disabled.load(Ordering::Relaxed) {
            let message = format!("database \"{}\" is disabled", key.database);
            return Err(PgError::new(SqlState::CANNOT_CONNECT_NOW, message));
        }
        let limit = self.limits.max_clients.map_or(usize::MAX, |limit| limit as usize);
        let pools = std::iter::once(&self.primary).chain(&self.replicas).map(|handle| &handle.pool);
        ClientSlot::new(self.principal(), limit, pools).ok_or_else(|| {
            let message = format!("too many clients for {}: max_clients is {limit}", self.who());
            PgError::new(SqlState::TOO_MANY_CONNECTIONS, message)
        })
    }

    /// The latest model of the primary's database. It may be unread.
    pub(crate) fn schema(&self) -> Arc<Snapshot> {
        self.primary.login.schema.load().snapshot()
    }

    /// Gets a server for one transaction. Dropping the future gives up its place and leaks nothing.
    pub(crate) async fn checkout(&self, want: Want) -> Result<Lease, PgError> {
        let max_wait = self.limits.queue_timeout.saturating_sub(self.spend_token().await?);
        let token = RefundOnDrop(self);
        self.acquire_with_schema(want, max_wait)
            .await
            .inspect(|_| token.keep())
            .map_err(|error| self.explain(error))
    }

    async fn acquire_with_schema(&self, want: Want, max_wait: Duration) -> Result<Lease, AcquireError> {
        let (primary, required) = (&self.primary, self.required);
        let mut has_waited = primary.await_change(required).await;
        loop {
            let mut max_wait = max_wait;
            if !primary.login.schema.load().database.is_ready(required) {
                let start = Instant::now();
                Box::pin(primary.await_schema(required, start + max_wait)).await?;
                max_wait = max_wait.saturating_sub(start.elapsed());
            }
            let lease = self.acquire(want, max_wait).await?;
            has_waited = has_waited || primary.await_change(required).await;
            if lease.schema.database.is_ready(required) {
                return Ok(lease);
            }
            if let Some(lease) = Box::pin(lease.confirm_schema(required, max_wait)).await {
                return Ok(lease);
            }
        }
    }

    async fn acquire(&self, want: Want, max_wait: Duration) -> Result<Lease, AcquireError> {
        if want.is_brief {
            return Box::pin(async { self.internal().acquire(max_wait).await }).await;
        }
        if want.read_only
            && let Some(replica) = self.fit_replica()
        {
            match Box::pin(replica.acquire(max_wait)).await {
                Err(AcquireError::Unreachable | AcquireError::Refused(_)) => {}
                outcome => return outcome,
            }
        }
        self.primary.acquire(max_wait).await
    }

    /// Applies the rate to another transaction on a server that the client has kept.
    pub(crate) async fn readmit(&self) -> Result<(), PgError> {
        self.spend_token().await?;
        self.primary.await_change(self.required).await;
        Ok(())
    }

    /// Gives back the token of a checkout that ran no statement.
    pub(crate) fn refund(&self) {
        if self.limits.rate.is_some() {
            self.principal().rate.lock().refund();
        }
    }

    /// Whether read-only transactions may go elsewhere than the others.
    pub(crate) fn has_replicas(&self) -> bool {
        !self.replicas.is_empty()
    }

    /// The limits that apply on this route.
    pub(crate) fn terms(&self) -> &Limits {
        &self.limits
    }

    pub(super) fn principal(&self) -> &Arc<Principal> {
        &self.primary.claim.principal
    }

    fn who(&self) -> &PrincipalId {
        &self.principal().who
    }

    fn fit_replica(&self) -> Option<&PoolHandle> {
        static TURN: AtomicUsize = AtomicUsize::new(0);
        let first = TURN.fetch_add(1, Ordering::Relaxed).checked_rem(self.replicas.len())?;
        let (before, after) = self.replicas.split_at(first);
        after.iter().chain(before).find(|handle| handle.pool.lock().health.is_fit_replica())
    }

    fn handle_in(&self, pool: &Arc<Pool>) -> Option<&PoolHandle> {
        std::iter::once(&self.primary).chain(&self.replicas).find(|handle| Arc::ptr_eq(&handle.pool, pool))
    }

    pub(super) fn rate_limit(&self) -> Option<RateLimit> {
        self.fleet.rate_limit(&self.limits)
    }

    /// Takes a token, waiting for it if the tier delays. Tells how long that took.
    async fn spend_token(&self) -> Result<Duration, PgError> {
        if self.limits.rate.is_none() {
            return Ok(Duration::ZERO);
        }
        let max_wait = match self.limits.on_rate {
            OnRate::Refuse => 0,
            OnRate::Delay => nanos(self.limits.queue_timeout),
        };
        let wait = Duration::from_nanos(self.take_token(now(), max_wait)?);
        if !wait.is_zero() {
            Box::pin(self.await_token(wait)).await?;
        }
        Ok(wait)
    }

    async fn await_token(&self, wait: Duration) -> Result<(), PgError> {
        let token = RefundOnDrop(self);
        let room = self.principal().delayed.enter_below(self.limits.max_queue as usize);
        let _room = room.ok_or_else(|| self.explain(AcquireError::QueueFull))?;
        let _parked = self.primary.pool.park(self.principal(), WaitReason::Rate);
        tokio::time::sleep(wait).await;
        token.keep();
        Ok(())
    }

    fn take_token(&self, now: Nanos, max_wait: Nanos) -> Result<Nanos, PgError> {
        let Some(rate_limit) = self.rate_limit() else { return Ok(0) };
        let mut rate = self.principal().rate.lock();
        let wait =
            rate.bucket.take(now, rate_limit, max_wait).map_err(|retry_after| self.over_rate(retry_after))?;
        let first_to_report = self.fleet.mode() == FleetMode::Leasing && rate.note_spent(rate_limit, 1);
        drop(rate);
        if first_to_report {
            self.fleet.add_spender(self.principal());
        }
        Ok(wait)
    }

    /// Admits a transaction that has its server already and so cannot wait.
    fn admit_at_once(&self) -> Result<(), PgError> {
        if self.principal().gate.is_closed() {
            return Err(PgError::new(SqlState::TOO_MANY_CONNECTIONS, format!("{} is paused", self.who())));
        }
        self.take_token(now(), 0).map(drop)
    }

    fn over_rate(&self, retry_after: Nanos) -> PgError {
        let rate = self.limits.rate.map(|rate| rate.to_string()).unwrap_or_default();
        let message =
            format!("{} is over its rate limit of {rate} (burst {})", self.who(), self.limits.burst());
        PgError::new(SqlState::CONFIGURATION_LIMIT_EXCEEDED, message)
            .with_detail(format!("retry_after_ms={}", whole_millis(retry_after)))
    }

    fn at_cap(&self) -> PgError {
        let message = format!(
            "no server is free for {}: max_connections is {}",
            self.who(),
            self.limits.max_connections
        );
        PgError::new(SqlState::TOO_MANY_CONNECTIONS, message).with_hint(CHOOSE_FIRST)
    }

    fn needs_other_server(&self) -> PgError {
        let message = format!("{} needs another server than the one this session holds", self.who());
        PgError::new(SqlState::FEATURE_NOT_SUPPORTED, message).with_hint(CHOOSE_FIRST)
    }

    pub(super) fn explain(&self, error: AcquireError) -> PgError {
        let (who, Limits { max_queue, max_connections, queue_timeout, .. }) = (self.who(), &*self.limits);
        let busy = |message| {
            let refusal = PgError::new(SqlState::TOO_MANY_CONNECTIONS, message).with_detail(format!(
                "It may use {max_connections} server connections at once (max_connections)."
            ));
            if *who == PrincipalId::Untenanted { refusal.with_hint(CHOOSE_FIRST) } else { refusal }
        };
        match error {
            AcquireError::QueueFull => busy(format!("the queue of {who} is full: max_queue is {max_queue}")),
            AcquireError::QueueTimeout => busy(format!(
                "{who} got no server within its queue_timeout of {}",
                humantime::format_duration(*queue_timeout)
            )),
            AcquireError::Unreachable => {
                let message = format!(
                    "the server of database \"{}\" cannot be reached",
                    self.primary.pool.key.database
                );
                PgError::new(SqlState::CANNOT_CONNECT_NOW, message)
            }
            AcquireError::Refused(refusal) => refusal,
        }
    }
}

const CHOOSE_FIRST: &str = "Choose the tenant in the first statement of the transaction.";

/// A rate token that goes back if its transaction gets no server.
struct RefundOnDrop<'a>(&'a Route);

impl RefundOnDrop<'_> {
    fn keep(self) {
        std::mem::forget(self);
    }
}

impl Drop for RefundOnDrop<'_> {
    fn drop(&mut self) {
        self.0.refund();
    }
}

/// Rounded up, so that a client that waits this long finds its token.
pub(super) fn whole_millis(time: Nanos) -> u64 {
    time.div_ceil(1_000_000)
}

impl Lease {
    /// Charges this server to another route from now on, if it suits that route and its limits allow it at once.
    pub(crate) fn transfer(&mut self, route: &Route) -> Result<(), PgError> {
        let handle = route.handle_in(&self.slot.pool).filter(|_| self.suits(route));
        let Some(((handle, id), ticket)) = handle.zip(self.id()).zip(self.slot.ticket.as_mut()) else {
            return Err(route.needs_other_server());
        };
        if ticket.flow() == handle.claim.principal.flow {
            return Ok(());
        }
        route.admit_at_once()?;
        let token = RefundOnDrop(route);
        let mut inner = self.slot.pool.lock();
        if !inner.admission.transfer(now(), ticket, &handle.claim) {
            return Err(route.at_cap());
        }
        inner.connections.assign(id, &handle.claim.principal);
        token.keep();
        Ok(())
    }

    /// Whether this server is one that `route` could have been given.
    pub(crate) fn suits(&self, route: &Route) -> bool {
        let inner = self.slot.pool.lock();
        let record = self.id().and_then(|id| inner.connections.records.get(&id));
        route.handle_in(&self.slot.pool).zip(record).is_some_and(|(handle, record)| {
            Arc::ptr_eq(&record.login, &handle.login) || record.login.key.is_like(&handle.login.key)
        })
    }
}
