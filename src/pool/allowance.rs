//! What a tenant reads with `SHOW landlord.limits`.

use std::time::Duration;

use super::route::whole_millis;
use super::{Route, now};

/// A tenant's limits and what is left of them. It tells nothing of other tenants.
#[derive(Debug, serde::Serialize)]
pub(crate) struct Allowance {
    max_connections: u32,
    connections: usize,
    max_queue: u32,
    waiting: usize,
    queue_timeout_ms: u128,
    max_clients: Option<u32>,
    clients: usize,
    weight: u32,
    rate: Option<String>,
    burst: Option<u64>,
    remaining: Option<u64>,
    retry_after_ms: Option<u64>,
    full_after_ms: Option<u64>,
    statement_timeout_ms: Option<u128>,
    transaction_timeout_ms: Option<u128>,
    idle_in_transaction_timeout_ms: Option<u128>,
}

impl Route {
    pub(crate) fn allowance(&self) -> Allowance {
        let (now, limits, principal) = (now(), &self.limits, self.principal());
        let load = self.primary.pool.lock().admission.scheduler.load_of(principal.flow);
        let (bucket, rate_limit) = (principal.rate.lock().bucket, self.rate_limit());
        let millis = |timeout: Option<Duration>| timeout.map(|timeout| timeout.as_millis());
        Allowance {
            max_connections: limits.max_connections,
            connections: load.held,
            max_queue: limits.max_queue,
            waiting: load.waiting + principal.delayed.get(),
            queue_timeout_ms: limits.queue_timeout.as_millis(),
            max_clients: limits.max_clients,
            clients: principal.clients.get(),
            weight: limits.weight,
            rate: limits.rate.map(|rate| rate.to_string()),
            burst: rate_limit.map(|rate_limit| rate_limit.burst),
            remaining: rate_limit.map(|rate_limit| bucket.remaining(now, rate_limit)),
            retry_after_ms: rate_limit.map(|rate_limit| whole_millis(bucket.wait(now, rate_limit))),
            full_after_ms: rate_limit.map(|rate_limit| whole_millis(bucket.refill_time(now, rate_limit))),
            statement_timeout_ms: millis(limits.statement_timeout),
            transaction_timeout_ms: millis(limits.transaction_timeout),
            idle_in_transaction_timeout_ms: millis(limits.idle_in_transaction_timeout),
        }
    }
}
