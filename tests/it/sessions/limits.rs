//! A tier's timeouts and limits, as a session meets them.

use super::COUNT;
use crate::support::message::*;
use crate::support::*;

#[tokio::test]
async fn a_server_keeps_a_bounded_number_of_statements() {
    let pooler = Setup::new(&Database::new().await).size(1).top("max_prepared_statements = 3").start().await;
    let mut alice = pooler.wire("alice").await;
    let names: Vec<String> = (0..10).map(|n| n.to_string()).collect();
    let mut batch: Vec<_> = names.iter().map(|n| parse(n, &format!("select {n} as mine"))).collect();
    batch.extend(names.iter().flat_map(|n| [bind("", n, &[]), execute("", 0)]).chain([sync()]));
    assert_eq!(alice.exchange(&batch).await.rows().concat(), names);
    assert_eq!(
        alice.value("select count(*) from pg_prepared_statements where statement like '% as mine'").await,
        "3"
    );
}

#[tokio::test]
async fn a_client_cannot_lift_its_tiers_timeouts() {
    let db = Database::new().await;
    let pooler = Setup::new(&db).tier("max_connections = 2\nstatement_timeout = \"2s\"").start().await;
    let mut alice = pooler.wire("alice").await;
    let error = alice.error("set statement_timeout = 0; select pg_sleep(50)").await;
    assert_eq!((error.code.as_str(), error.message.contains("statement_timeout of 2s")), ("57014", true));
    assert_eq!(alice.value(COUNT).await, "10");
    let stubborn = "do $$ begin loop begin perform pg_sleep(50); exception when query_canceled then end; end loop; end $$";
    alice.send(&[query(stubborn)]).await;
    assert_eq!(alice.until_closed().await.error().unwrap().severity, "FATAL");
    eventually("the backend is gone", async || db.backends("state = 'active'").await == 0).await;
}

#[tokio::test]
async fn a_transaction_that_idles_or_runs_too_long_is_rolled_back() {
    let db = Database::new().await;
    for (key, code) in [("idle_in_transaction_timeout", "25P03"), ("transaction_timeout", "25P04")] {
        let pooler =
            Setup::new(&db).size(1).tier(&format!("max_connections = 1\n{key} = \"2s\"")).start().await;
        let mut alice = pooler.wire("alice").await;
        alice.rows("begin; insert into notes values (1)").await;
        assert_eq!(alice.until_closed().await.error().unwrap().code, code);
        assert_eq!(pooler.wire("bob").await.value("select count(*) from notes").await, "0");
    }
}

#[tokio::test]
async fn a_tenant_reads_its_own_limits_and_preparing_costs_it_nothing() {
    let tier = "max_connections = 2\nrate = \"1/min\"\nburst = 10";
    let pooler = Setup::new(&Database::new().await).tier(tier).start().await;
    let mut alice = pooler.wire("alice").await;
    alice
        .exchange(&[parse("left", "select current_setting('landlord.limits')::json ->> 'remaining'"), sync()])
        .await;
    let limits: serde_json::Value = serde_json::from_str(&alice.value("show landlord.limits").await).unwrap();
    assert_eq!((limits["max_connections"].as_u64(), limits["remaining"].as_u64()), (Some(2), Some(10)));
    assert_eq!(alice.exchange(&[bind("", "left", &[]), execute("", 0), sync()]).await.rows(), [["9"]]);
}

#[tokio::test]
async fn the_slow_query_log_names_the_tenant_and_no_value() {
    let pooler = Setup::new(&Database::new().await).top("slow_query = \"50ms\"").start().await;
    let slow = unnamed("select pg_sleep(0.1), 'inline-secret', $1::text", &["bound-secret"]);
    pooler.wire("alice").await.exchange(&[slow, sync()]).await;
    pooler.logged("select pg_sleep(?), ?, $1::text").await;
    assert!(pooler.log().contains("acme") && !pooler.log().contains("-secret"));
}

#[tokio::test]
async fn a_statement_timeout_applies_to_each_statement_of_a_batch_or_query() {
    let pooler = Setup::new(&Database::new().await)
        .tier("max_connections = 2\nstatement_timeout = \"2s\"")
        .start()
        .await;
    let short = "select pg_sleep(0.3)";
    let outcome = async |messages: Vec<Message>| {
        let replies = pooler.wire("alice").await.exchange(&messages).await;
        (replies.tags(), replies.error().map(|error| (error.code, error.position)))
    };
    let (batch, text) = tokio::join!(
        outcome([vec![unnamed(short, &[]); 8], vec![sync()]].concat()),
        outcome(vec![query(&[short; 8].join(";"))])
    );
    assert_eq!((batch, text), (("12DC".repeat(8) + "Z", None), ("TDC".repeat(8) + "Z", None)));
    let error = |code: &str, position: &str| Some((code.into(), position.into()));
    assert_eq!(outcome(vec![query("select 1; select pg_sleep(50); select 2")]).await.1, error("57014", ""));
    assert_eq!(outcome(vec![query("select 1; select 'é'; select nope")]).await.1, error("42703", "30"));
}
