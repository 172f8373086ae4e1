//! Caps and rates that hold across poolers, through Redis.
//!
//! No query talks to Redis. One task reports what this pooler uses and wants, and gets back a lease on a
//! part of each cap and the fleet's level of each token bucket. `exchange.lua` does the sharing out.

mod cancels;
mod link;

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use redis::{Script, ScriptInvocation};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, timeout};

use self::cancels::Changes;
pub(crate) use self::cancels::{Arrivals, Cancels};
use self::link::{Link, LinkError};
use crate::config::{Published, Redis};
use crate::pool::{FleetMode, Pools, Report};

const INTERVAL: Duration = Duration::from_millis(50);
/// The shortest pause between two exchanges, when a client waits for a lease.
const URGENT_INTERVAL: Duration = Duration::from_millis(2);
const RECONNECT_INTERVAL: Duration = Duration::from_millis(250);
/// After an outage Redis may know nothing, so every pooler gets this long to say what it holds.
const REJOIN_TIME: Duration = Duration::from_secs(1);

static EXCHANGE: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("exchange.lua")));

/// This pooler's membership of its fleet.
pub(crate) struct Fleet {
    stop: oneshot::Sender<()>,
    task: JoinHandle<()>,
}

/// Joins the fleet, if one is configured.
pub(crate) fn start(published: &Published, pools: &Arc<Pools>) -> Option<(Fleet, Arrivals)> {
    let arrivals = Arrivals::new(pools.clone());
    let member = Member::new(published.config().redis.clone()?, arrivals.cancels());
    let (stop, stopped) = oneshot::channel();
    Some((Fleet { stop, task: tokio::spawn(member.run(pools.clone(), stopped)) }, arrivals))
}

/// Gives the leases back, so that the others need not wait for them to expire.
pub(crate) async fn finish(fleet: Option<Fleet>) {
    if let Some(Fleet { stop, task }) = fleet {
        let _ = stop.send(());
        let _ = task.await;
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Intent {
    Stay,
    Leave,
}

struct Member {
    redis: Redis,
    id: String,
    link: Link,
    cancels: Arc<Cancels>,
    /// The size of the fleet when Redis last answered.
    poolers_seen: usize,
    last_failure: Option<Instant>,
}

struct Answer {
    poolers: usize,
    leases: Vec<usize>,
    refill_micros: Vec<u64>,
    cancels: Vec<Vec<u8>>,
}

impl Member {
    fn new(redis: Redis, cancels: Arc<Cancels>) -> Self {
        let id = format!("{:016x}", rand::random::<u64>());
        Self { link: Link::new(redis.clone()), redis, id, cancels, poolers_seen: 1, last_failure: None }
    }

    async fn run(mut self, pools: Arc<Pools>, stopped: oneshot::Receiver<()>) {
        let take_part = async {
            loop {
                self.round(&pools).await;
            }
        };
        tokio::select! {
            Ok(()) = stopped => {}
            () = take_part => {}
        }
        let _ = timeout(self.redis_timeout(), self.exchange(&pools.report(), Intent::Leave)).await;
    }

    /// A pooler must know that it is on its own well before the others take its leases.
    fn redis_timeout(&self) -> Duration {
        self.redis.lease / 3
    }

    async fn round(&mut self, pools: &Pools) {
        let (began, report) = (Instant::now(), pools.report());
        let answer = match timeout(self.redis_timeout(), self.exchange(&report, Intent::Stay)).await {
            Ok(Ok(answer)) => answer,
            Ok(Err(error)) => return self.fall_back(pools, &error).await,
            Err(late) => return self.fall_back(pools, &late).await,
        };
        self.cancels.settle(answer.cancels);
        if self.last_failure.is_some_and(|failure| failure.elapsed() < REJOIN_TIME) {
            return sleep(INTERVAL).await;
        }
        if self.last_failure.take().is_some() {
            tracing::info!(poolers = answer.poolers, "Redis is back: limits hold across the fleet again");
            pools.set_fleet_mode(FleetMode::Leasing);
        }
        self.poolers_seen = answer.poolers;
        report.settle(answer.leases, answer.refill_micros.iter().map(|micros| micros.saturating_mul(1000)));

        // The more there is to report, the less often, which bounds the load on Redis.
        let cost = began.elapsed().min(self.redis_timeout() / 5);
        sleep(URGENT_INTERVAL.max(cost)).await;
        let _ = timeout(INTERVAL.max(4 * cost).min(self.redis_timeout()), pools.report_is_urgent()).await;
    }

    async fn fall_back(&mut self, pools: &Pools, cause: &(dyn std::error::Error + Sync)) {
        let poolers = self.redis.poolers.map_or(self.poolers_seen, |count| count as usize).max(1);
        if self.last_failure.replace(Instant::now()).is_none() {
            tracing::warn!(
                "Redis is unavailable ({cause}): falling back to 1/{poolers} of every cap and rate"
            );
        }
        self.link.give_up();
        self.cancels.give_up();
        let mode = FleetMode::Fallback { poolers };
        pools.set_fleet_mode(mode);
        // A new report, because clients may have come while the last one went unanswered.
        pools.report().settle_alone(mode);
        sleep(RECONNECT_INTERVAL).await;
    }

    async fn exchange(&mut self, report: &Report, intent: Intent) -> Result<Answer, LinkError> {
        let (changes, id, lease) = (self.cancels.changes(), &self.id, self.redis.lease);
        let (poolers, leases, refill_micros, cancels) = (self.link)
            .run(|prefix| {
                let mut call = EXCHANGE.key(format!("{prefix}:poolers"));
                call.key(format!("{prefix}:cancels")).arg(id).arg(lease.as_millis() as u64);
                add_report(&mut call, prefix, report, intent);
                add_cancels(&mut call, &changes);
                call
            })
            .await?;
        Ok(Answer { poolers, leases, refill_micros, cancels })
    }
}

fn add_report(call: &mut ScriptInvocation<'_>, prefix: &str, report: &Report, intent: Intent) {
    let staying = intent == Intent::Stay;
    call.arg(staying).arg(report.caps.len());
    for cap in &report.caps {
        call.key(format!("{prefix}:cap:{}", cap.name));
        call.arg(cap.limit).arg(cap.want).arg(cap.holding).arg(staying && !cap.leaving);
    }
    for rate in &report.rates {
        // With the rate in its key, a tenant that changes tier starts a new bucket.
        call.key(format!("{prefix}:rate:{}:{}", rate.name, rate.rate_limit.interval));
        call.arg(rate.rate_limit.interval as f64 / 1000.0).arg(rate.spent);
    }
}

fn add_cancels(call: &mut ScriptInvocation<'_>, changes: &Changes) {
    call.arg(cancels::LIFETIME.as_millis() as u64).arg(changes.posted.len());
    for entry in changes.posted.iter().chain(&changes.confirmed) {
        call.arg(&entry[..]);
    }
}
