//! The demo's clients: a steady trickle for the status page, and a surge on request.

use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{Instant, sleep};

use super::Address;

const SURGE_CLIENTS: usize = 60;
const QUIET_QUERY: &str = "SELECT count(*), pg_sleep(0.005) FROM orders";
const HEAVY_QUERY: &str = "SELECT count(*), pg_sleep(0.03) FROM orders";

/// Keeps three tenants busy, well within their rates.
pub(super) async fn trickle(address: Address) {
    let users = [("alice", 100), ("bob", 300), ("web.hooli", 100)];
    let forever = async |(user, pause)| loop {
        // People try PAUSE, KILL and RELOAD on the demo, so a lost connection is made again.
        repeat(&address, user, QUIET_QUERY, Duration::from_millis(pause), Duration::from_secs(600)).await;
        sleep(Duration::from_millis(pause)).await;
    };
    join_all(users.map(forever)).await;
}

/// Has hooli ask for far more than the pool can give, and reports how acme fared meanwhile.
pub(super) async fn surge(address: &Address, length: Duration) {
    println!("Surge: hooli runs {SURGE_CLIENTS} busy clients for {}.", humantime::format_duration(length));
    let heavy = (0..SURGE_CLIENTS).map(|_| repeat(address, "web.hooli", HEAVY_QUERY, Duration::ZERO, length));
    let quiet = repeat(address, "alice", QUIET_QUERY, Duration::from_millis(100), length);
    let (heavy, quiet) = tokio::join!(join_all(heavy), quiet);
    println!("Surge over.\n  hooli: {}\n  acme:  {}", summary(heavy.concat()), summary(quiet));
}

/// Runs `query` until `length` has passed or it fails, and returns how long each run took.
async fn repeat(
    address: &Address,
    user: &str,
    query: &str,
    pause: Duration,
    length: Duration,
) -> Vec<Duration> {
    let mut times = Vec::new();
    let Ok(client) = address.connect(user).await else { return times };
    let end = Instant::now() + length;
    while let start = Instant::now()
        && start < end
        && client.batch_execute(query).await.is_ok()
    {
        times.push(start.elapsed());
        sleep(pause).await;
    }
    times
}

fn summary(mut times: Vec<Duration>) -> String {
    times.sort_unstable();
    match times.get(times.len() / 2) {
        Some(median) => format!("{} queries, median {} ms", times.len(), median.as_millis()),
        None => "no query succeeded".into(),
    }
}
