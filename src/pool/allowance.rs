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
        let (now, limits, party) = (now(), &self.limits, self.party());
        let load = self.primary.pool.lock().admission.scheduler.load_of(party.flow);
        let (bucket, pace) = (party.rate.lock().bucket, self.pace());
        let millis = |timeout: Option<Duration>| timeout.map(|timeout| timeout.as_millis());
        Allowance {
            max_connections: limits.max_connections,
            connections: load.held,
            max_queue: limits.max_queue,
            waiting: load.waiting + party.delayed.get(),
            queue_timeout_ms: limits.queue_timeout.as_millis(),
            max_clients: limits.max_clients,
            clients: party.clients.get(),
            weight: limits.weight,
            rate: limits.rate.map(|rate| rate.to_string()),
            burst: pace.map(|pace| pace.burst),
            remaining: pace.map(|pace| bucket.remaining(now, pace)),
            retry_after_ms: pace.map(|pace| whole_millis(bucket.wait(now, pace))),
            full_after_ms: pace.map(|pace| whole_millis(bucket.refill_time(now, pace))),
            statement_timeout_ms: millis(limits.statement_timeout),
            transaction_timeout_ms: millis(limits.transaction_timeout),
            idle_in_transaction_timeout_ms: millis(limits.idle_in_transaction_timeout),
        }
    }
}
