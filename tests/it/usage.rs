//! Usage in the catalog, `landlord usage`, and monthly quotas.

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::*;

const OFTEN: &str = "usage_interval = '100ms'";

async fn transact(client: &mut Wire, times: usize) {
    for _ in 0..times {
        client.rows("select * from orders").await;
    }
}

async fn flushed(estate: &Estate, column: &str) -> u64 {
    let sum = format!("select coalesce(sum({column}), 0) from usage where tenant = 'acme'");
    estate.sql(&sum).await[0][0].parse().unwrap()
}

async fn until_flushed(estate: &Estate, transactions: u64) {
    eventually("usage is flushed", async || flushed(estate, "transactions").await >= transactions).await;
    assert_eq!(flushed(estate, "transactions").await, transactions);
}

async fn report(estate: &Estate, options: &str) -> Outcome {
    estate.shell.command(&["usage"].into_iter().chain(options.split(' ')).collect::<Vec<_>>()).await
}

#[tokio::test]
async fn poolers_add_up_and_a_clean_stop_flushes_the_rest() {
    let estate = Estate::new().await;
    let (mut often, mut seldom) = (estate.pooler(OFTEN).await, estate.pooler("usage_interval = '1h'").await);
    transact(&mut often.wire("alice").await, 5).await;
    transact(&mut seldom.wire("web.acme").await, 3).await;
    until_flushed(&estate, 5).await;
    seldom.signal(Signal::TERM);
    seldom.exited().await;
    assert_eq!((flushed(&estate, "transactions").await, flushed(&estate, "rows").await), (8, 80));
    assert_eq!(estate.sql("table poolers").await.len(), 1);

    // A crash, and a new run that counts from zero.
    often.serve().await;
    transact(&mut often.wire("alice").await, 2).await;
    until_flushed(&estate, 10).await;
}

#[tokio::test]
async fn a_flush_whose_answer_is_lost_is_not_counted_twice() {
    let estate = Estate::new().await;
    let (pooler, cable) = estate.pooler_on_a_cable(OFTEN).await;
    let mut alice = pooler.wire("alice").await;
    // Holds a flush at its commit, when all of it has been sent.
    estate
        .sql("create function stall() returns trigger language plpgsql as
                  $$ begin perform pg_advisory_xact_lock(1); return null; end $$;
              create constraint trigger stall after insert on usage initially deferred for each row execute function stall()")
        .await;
    let obstacle = estate.catalog.client("postgres").await;
    obstacle.run("select pg_advisory_lock(1)").await;
    transact(&mut alice, 1).await;
    let stalled =
        "select from pg_stat_activity where datname = current_database() and wait_event = 'advisory'";
    eventually("a flush is committing", async || !estate.sql(stalled).await.is_empty()).await;
    cable.cut();
    pooler.logged("cannot flush usage").await;
    drop(obstacle);
    until_flushed(&estate, 1).await;

    transact(&mut alice, 6).await;
    cable.mend();
    pooler.logged("usage is being flushed again").await;
    until_flushed(&estate, 7).await;
}

#[tokio::test]
async fn a_month_is_reported_with_storage_and_shares_of_a_bill() {
    let estate = Estate::new().await;
    estate
        .sql("insert into usage select day::date, tenant, 'app', n, 2 * n, 0, 0, 0, 0, 0, 1500000, 0
              from (values ('2026-01-31', 'acme', 999), ('2026-02-01', 'acme', 10), ('2026-02-28', 'acme', 20),
                           ('2026-03-01', 'acme', 999), ('2026-02-10', 'departed', 70)) v (day, tenant, n)")
        .await;
    let lines: Vec<Value> =
        serde_json::from_str(&report(&estate, "--month 2026-02 --bill 100 --format json").await.success())
            .unwrap();
    let keys = ["tenant", "tier", "transactions", "server_seconds", "stored_rows", "cost"];
    assert_eq!(
        lines.iter().map(|line| json!(keys.map(|key| &line[key]))).collect::<Vec<_>>(),
        [
            json!(["acme", "small", 30, 3.0, 2535, 66.67]),
            json!(["departed", null, 70, 1.5, null, 33.33]),
            json!(["globex", "small", 0, 0.0, 42, 0.0]),
        ]
    );
    assert!(lines[0]["stored_bytes"].as_u64() > lines[2]["stored_bytes"].as_u64());

    let csv = report(&estate, "--month 2026-02 --bill 10 --by transactions --no-storage --format csv")
        .await
        .success();
    assert_eq!(csv.lines().nth(1), Some("2026-02,acme,small,30,60,0,0,0,0,0,3.000,0.000,,,30.00,3.00"));
    assert!(
        report(&estate, "--month 2026-02")
            .await
            .success()
            .starts_with("month    tenant    tier   transactions")
    );
    assert!(
        report(&estate, "--month 2025-02 --bill 10").await.stderr.contains("nothing was used in 2025-02")
    );
    assert!(report(&estate, "--bill 1,250").await.stderr.contains("as in 1250.50"));
}

#[tokio::test]
async fn a_quota_holds_across_poolers_and_restarts_until_it_is_raised() {
    let estate = Estate::new().await;
    estate.ok("set acme --limit monthly_transactions=5").await;
    estate
        .sql("insert into usage values (current_date - 40, 'acme', 'app', 999, 0, 0, 0, 0, 0, 0, 0, 0)")
        .await;
    let (one, two) = (estate.pooler(OFTEN).await, estate.pooler(OFTEN).await);
    let (mut first, mut second) = (one.wire("alice").await, two.wire("alice").await);
    transact(&mut first, 4).await;
    let limits: Value = serde_json::from_str(&first.value("show landlord.limits").await).unwrap();
    assert_eq!(limits["monthly_transactions_left"], 1);
    transact(&mut first, 1).await;
    let refusal = first.error("select 1").await;
    assert_eq!(
        (&*refusal.code, &*refusal.message),
        ("53400", "tenant \"acme\" has used its monthly quota of 5 transactions")
    );
    assert!(refusal.detail.starts_with("retry_after_ms="));
    transact(&mut two.wire("bob").await, 6).await;

    until_flushed(&estate, 999 + 5).await;
    let fresh = estate.pooler("usage_interval = '1h'").await;
    assert_eq!(fresh.wire("alice").await.error("select 1").await.code, "53400");
    // Only a round that begins after the flush can have seen it, and globex's usage shows when rounds pass.
    let rounds = "select coalesce(sum(transactions), 0) from usage where tenant = 'globex'";
    for total in ["7", "8"] {
        transact(&mut two.wire("bob").await, 1).await;
        eventually("a round has passed", async || estate.sql(rounds).await[0][0] == total).await;
    }
    assert_eq!(second.error("select 1").await.code, "53400");

    estate.ok("set acme --limit monthly_transactions=100").await;
    transact(&mut first, 1).await;
}

#[tokio::test]
async fn a_quota_of_server_time_works_with_no_catalog() {
    let db = Database::new().await;
    let pooler = Setup::new(&db).tier("monthly_server_time = '200ms'").start().await;
    let mut alice = pooler.wire("alice").await;
    alice.rows("select pg_sleep(0.25)").await;
    assert!(alice.error("select 1").await.message.contains("200ms of server time"));
}
