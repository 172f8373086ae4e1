//! Fair shares and rate limits. Exact shares are proved in virtual time, in src/scheduler.

use std::time::{Duration, Instant};

use futures_util::future::join_all;

use crate::caps::{COUNT, answer, holding, queued};
use crate::support::message::{query, sync, unnamed};
use crate::support::*;

const NOW: &str = "select extract(epoch from clock_timestamp())";

/// Queues each user's statements behind one held server: so many of them, each sleeping for so many seconds.
/// Returns when each began, in order, in seconds since that server was released.
async fn starts(pooler: &Pooler, backlog: [(&str, usize, f64); 2]) -> [Vec<f64>; 2] {
    let (mut holder, mut console) = (holding(pooler, "carol").await, pooler.console().await);
    let (mut users, mut busy) = (Vec::new(), 1);
    for (user, count, seconds) in backlog {
        let mut clients = join_all((0..count).map(|_| pooler.wire(user))).await;
        for client in &mut clients {
            client.send(&[message::query(&format!("{NOW}, pg_sleep({seconds})"))]).await;
        }
        users.push(clients);
        busy += count;
        eventually("all are queued", async || console.rows("show activity").await.len() == busy).await;
    }
    let released: f64 = holder.value(&format!("{NOW}; commit")).await.parse().unwrap();
    let starts = async |clients: &mut Vec<Wire>| {
        let times = join_all(clients.iter_mut().map(answer)).await;
        let mut starts: Vec<f64> = times.iter().map(|time| time.parse::<f64>().unwrap() - released).collect();
        starts.sort_by(f64::total_cmp);
        starts
    };
    join_all(users.iter_mut().map(starts)).await.try_into().unwrap()
}

/// After Alice's first statement Bob is owed `weight` times as long. Shares are of time, so on a busy machine
/// fewer of his statements fit in that: he must have either finished or had the time before her second.
/// Taking turns gives him neither.
async fn assert_bob_catches_up(pooler: &Pooler, alice_seconds: f64, bob_seconds: f64, weight: f64) {
    let [alice, bob] = starts(pooler, [("alice", 2, alice_seconds), ("bob", 8, bob_seconds)]).await;
    // Only a quarter is demanded, since the scheduler limits how much credit a waiting tenant builds up.
    let had_the_time = alice[1] - alice_seconds >= alice_seconds * weight / 4.0;
    assert!(bob[7] < alice[1] || had_the_time, "{alice:?} {bob:?}");
}

#[tokio::test]
async fn a_quiet_tenant_passes_a_backlog() {
    let db = Database::new().await;
    let pooler = Setup::new(&db).size(1).start().await;
    let [alice, bob] = starts(&pooler, [("alice", 20, 0.02), ("bob", 1, 0.02)]).await;
    assert!(bob[0] < alice[2], "{alice:?} {bob:?}");
}

#[tokio::test]
async fn a_heavier_weight_gets_more_turns() {
    let db = Database::new().await;
    let text =
        Setup::new(&db).size(1).text().replace("[tenants.globex]\n", "[tenants.globex]\nweight = 20\n");
    assert_bob_catches_up(&Pooler::start(&text).await, 0.05, 0.05, 20.0).await;
}

#[tokio::test]
async fn slow_queries_get_fewer_turns() {
    let db = Database::new().await;
    assert_bob_catches_up(&Setup::new(&db).size(1).start().await, 0.4, 0.0, 1.0).await;
}

fn retry_after(error: &ServerError) -> Duration {
    assert_eq!(error.code, "53400");
    Duration::from_millis(error.detail.strip_prefix("retry_after_ms=").unwrap().parse().unwrap())
}

#[tokio::test]
async fn a_rate_counts_transactions_across_connections_and_never_splits_one() {
    let db = Database::new().await;
    let pooler = Setup::new(&db).tier("max_connections = 5\nrate = \"1/h\"\nburst = 2").start().await;
    pooler.wire("alice").await.rows(COUNT).await;
    let mut client = holding(&pooler, "web.acme").await;
    for sql in [COUNT, COUNT, COUNT, "commit"] {
        client.rows(sql).await;
    }
    let error = client.error(COUNT).await;
    assert_eq!(error.message, "tenant \"acme\" is over its rate limit of 1/h (burst 2)");
    assert!(retry_after(&error) > Duration::from_secs(3000));
    assert_eq!(pooler.wire("bob").await.value(COUNT).await, "20");
}

#[tokio::test]
async fn every_transaction_of_a_query_a_batch_or_a_procedure_takes_a_token() {
    let db = Database::new().await;
    db.run("create procedure four() language plpgsql as 'begin commit; rollback; commit; end'").await;
    let pooler = Setup::new(&db).tier("max_connections = 5\nrate = \"1/h\"\nburst = 100").start().await;
    let mut alice = pooler.wire("alice").await;
    let batch = ["begin", COUNT, "commit"].map(|sql| unnamed(sql, &[]));
    let mut remaining = 100;
    for (messages, transactions) in [
        (vec![query("begin; savepoint s; rollback to s; commit")], 1),
        (vec![query("begin; commit and chain; rollback; select 1")], 3),
        ([&batch[..], &batch, &[sync()]].concat(), 2),
        (vec![query("call four()")], 4),
        (vec![query("do $$ begin for n in 1..9 loop commit; end loop; end $$")], 10),
    ] {
        alice.exchange(&messages).await.rows();
        remaining -= transactions;
        let limits = alice.value("show landlord.limits").await;
        assert!(limits.contains(&format!("\"remaining\":{remaining},")), "{remaining}: {limits}");
    }
}

#[tokio::test]
async fn a_refusal_says_truly_when_to_retry() {
    let db = Database::new().await;
    let pooler = Setup::new(&db).tier("max_connections = 5\nrate = \"2/s\"\nburst = 1").start().await;
    let (mut client, mut refusal) = (pooler.wire("alice").await, None);
    eventually("one is refused", async || {
        refusal = client.query(COUNT).await.error();
        refusal.is_some()
    })
    .await;
    tokio::time::sleep(retry_after(&refusal.unwrap())).await;
    assert_eq!(client.value(COUNT).await, "10");
}

#[tokio::test]
async fn a_delaying_tier_paces_instead_of_refusing() {
    let db = Database::new().await;
    let pooler = Setup::new(&db)
        .tier("max_connections = 5\nrate = \"10/s\"\nburst = 1\non_rate = \"delay\"")
        .start()
        .await;
    let (mut client, began) = (pooler.wire("alice").await, Instant::now());
    for _ in 0..6 {
        assert_eq!(client.value(COUNT).await, "10");
    }
    assert!(began.elapsed() >= Duration::from_millis(500));
}

#[tokio::test]
async fn delays_stay_within_the_queues_bounds_and_can_be_cancelled() {
    let db = Database::new().await;
    let delaying =
        |bounds| format!("max_connections = 5\nrate = \"1/h\"\nburst = 1\non_rate = \"delay\"\n{bounds}");
    for (bounds, code) in
        [("queue_timeout = \"90min\"", "53400"), ("queue_timeout = \"9h\"\nmax_queue = 1", "53300")]
    {
        let pooler = Setup::new(&db).tier(&delaying(bounds)).start().await;
        let mut client = pooler.wire("alice").await;
        client.rows(COUNT).await;
        let mut delayed = queued(&pooler, "alice", COUNT).await;
        assert_eq!(client.error(COUNT).await.code, code);
        delayed.cancel().await;
        assert_eq!(delayed.ready().await.error().unwrap().code, "57014");
        // Its token and its place went back, so another may wait.
        queued(&pooler, "alice", COUNT).await;
    }
}

#[tokio::test]
async fn a_tenant_reads_its_own_limits_even_when_over_them() {
    let db = Database::new().await;
    let pooler = Setup::new(&db).tier("max_connections = 5\nrate = \"1/h\"\nburst = 1").start().await;
    let mut client = pooler.wire("alice").await;
    client.rows(COUNT).await;
    let limits: serde_json::Value =
        serde_json::from_str(&client.value("show landlord.limits").await).unwrap();
    assert_eq!((&limits["max_connections"], &limits["remaining"]), (&5.into(), &0.into()));
    assert!(limits["retry_after_ms"].as_u64().unwrap() > 3_000_000);
}

#[tokio::test]
async fn a_transaction_that_gets_no_server_spends_no_token() {
    let db = Database::new().await;
    for bound in ["max_queue = 0", "queue_timeout = \"20ms\""] {
        let tier = format!("max_connections = 1\nrate = \"1/h\"\nburst = 2\n{bound}");
        let pooler = Setup::new(&db).tier(&tier).start().await;
        let mut client = pooler.wire("alice").await;
        let mut holder = holding(&pooler, "alice").await;
        for _ in 0..3 {
            assert_eq!(client.error(COUNT).await.code, "53300", "{bound}");
        }
        let mut web = holding(&pooler, "web").await;
        assert_eq!(web.error("set local app.tenant_id = 1").await.code, "53300", "a late choice");
        holder.rows("commit").await;
        assert_eq!(client.value(COUNT).await, "10");
        assert_eq!(client.error(COUNT).await.code, "53400");
    }
}

#[tokio::test]
async fn the_transactions_within_one_query_are_owed_afterwards() {
    let pooler = Setup::new(&Database::new().await).tier("rate = \"1/min\"\nburst = 10").start().await;
    let mut client = pooler.wire("alice").await;
    client.rows(&"begin; select 1; commit;".repeat(30)).await;
    assert!(retry_after(&client.error(COUNT).await) > Duration::from_secs(19 * 60));
    assert_eq!(pooler.console().await.query("show usage acme").await.column("transactions"), ["30"]);
}
