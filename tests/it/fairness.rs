//! Fair shares and rate limits. Exact shares are proved in virtual time, in src/scheduler.

use std::time::{Duration, Instant};

use futures_util::future::join_all;

use crate::caps::{COUNT, answer, holding, queued};
use crate::support::*;

const TICKET: &str = "select nextval('tickets'), pg_sleep(0.02)";

/// Queues `count` statements for each user behind one held server, and returns the order they ran in.
async fn order_of_service(pooler: &Pooler, backlog: &[(&str, usize, &str)]) -> Vec<Vec<usize>> {
    let mut holder = holding(pooler, "carol").await;
    let mut users = Vec::new();
    for &(user, count, sql) in backlog {
        users.push(join_all((0..count).map(|_| queued(pooler, user, sql))).await);
    }
    holder.rows("commit").await;
    let tickets = async |clients: &mut Vec<Wire>| {
        join_all(clients.iter_mut().map(answer)).await.iter().map(|ticket| ticket.parse().unwrap()).collect()
    };
    join_all(users.iter_mut().map(tickets)).await
}

fn among_first(tickets: &[usize], first: usize) -> usize {
    tickets.iter().filter(|ticket| **ticket <= first).count()
}

#[tokio::test]
async fn a_quiet_tenant_passes_a_backlog() {
    let db = Database::new().await;
    let pooler = Setup::new(&db).size(1).start().await;
    let order = order_of_service(&pooler, &[("alice", 20, TICKET), ("bob", 1, TICKET)]).await;
    assert!(order[1][0] <= 3, "{order:?}");
}

#[tokio::test]
async fn a_heavier_weight_gets_more_turns() {
    let db = Database::new().await;
    let text =
        Setup::new(&db).size(1).text().replace("[tenants.globex]\n", "[tenants.globex]\nweight = 20\n");
    let order =
        order_of_service(&Pooler::start(&text).await, &[("alice", 12, TICKET), ("bob", 12, TICKET)]).await;
    assert!(among_first(&order[1], 12) >= 8, "{order:?}");
}

#[tokio::test]
async fn slow_queries_get_fewer_turns() {
    let db = Database::new().await;
    let pooler = Setup::new(&db).size(1).start().await;
    let (slow, quick) = ("select nextval('tickets'), pg_sleep(0.4)", "select nextval('tickets')");
    let order = order_of_service(&pooler, &[("alice", 5, slow), ("bob", 8, quick)]).await;
    assert!(among_first(&order[1], 8) >= 5, "{order:?}");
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
