//! State that cannot move keeps its client on one server, for as long as it lasts.

use super::COUNT;
use crate::support::message::*;
use crate::support::*;

/// Every cell of the client's line in SHOW CLIENTS.
async fn shown(pooler: &Pooler, user: &str) -> Vec<String> {
    let clients = pooler.console().await.rows("show clients").await;
    clients.into_iter().find(|row| row.iter().any(|cell| cell == user)).unwrap()
}

#[tokio::test]
async fn state_that_cannot_move_pins_until_it_is_gone() {
    let pooler = Setup::new(&Database::new().await).size(1).start().await;
    let (mut alice, mut bob) = (pooler.wire("alice").await, pooler.wire("bob").await);
    for (take, reason, free) in [
        ("create temp table t (n int)", "temporary table", "drop table t"),
        ("create table pg_temp.t (n int)", "temporary table", "discard temp"),
        ("declare c cursor with hold for select 1", "held cursor", "close c"),
        ("select pg_advisory_lock(7)", "advisory lock", "select pg_advisory_unlock(7)"),
        ("prepare p as select 1", "SQL PREPARE", "deallocate p"),
        ("do $$ begin perform pg_advisory_lock(7); end $$", "advisory lock", "discard all"),
    ] {
        alice.rows(take).await;
        assert!(shown(&pooler, "alice").await.iter().any(|cell| cell.contains(reason)), "{take}");
        alice.rows(free).await;
        assert_eq!(bob.value(COUNT).await, "20", "{free}");
    }
}

#[tokio::test]
async fn too_many_settings_pin_until_they_are_reset() {
    let pooler = Setup::new(&Database::new().await).size(1).start().await;
    let (mut alice, mut bob) = (pooler.wire("alice").await, pooler.wire("bob").await);
    let many = |count| (0..count).map(|n| format!("set my.s{n} = 'x';")).collect::<String>();
    let long = |bytes| format!("select set_config('my.s7', repeat('x', {bytes}), false) is null");
    for (take, length, free) in [
        (many(300), "1", "reset all"),
        (many(5000), "1", "reset all"),
        (long(70_000), "70000", "reset my.s7"),
        (long(2_000_000), "2000000", "set my.s7 = ''"),
    ] {
        for statement in [&take, "begin; reset all; rollback", "set work_mem = '7MB'", "select 1"] {
            alice.rows(statement).await;
        }
        assert!(shown(&pooler, "alice").await.iter().any(|cell| cell.contains("too many settings")));
        assert_eq!(alice.value("select length(current_setting('my.s7'))").await, length);
        alice.rows(&format!("{free}; set my.kept = 'yes'")).await;
        assert_eq!(bob.value("select current_setting('my.s7') || current_setting('my.kept')").await, "");
        assert_eq!(alice.value("select current_setting('my.s7') || current_setting('my.kept')").await, "yes");
    }
}

#[tokio::test]
async fn an_idle_listener_is_notified_and_its_lock_goes_with_it() {
    let db = Database::new().await;
    let pooler = Setup::new(&db).start().await;
    let mut alice = pooler.wire("alice").await;
    alice.rows("listen news; select pg_advisory_lock(7)").await;
    pooler.wire("alice").await.rows("notify news, 'hello'").await;
    assert!(alice.read().await.body.ends_with(b"news\0hello\0"));
    drop(alice);
    eventually("the lock is free", async || db.value("select pg_try_advisory_xact_lock(7)").await == "t")
        .await;
}

#[tokio::test]
async fn a_tier_can_forbid_pinning() {
    let pooler =
        Setup::new(&Database::new().await).size(1).tier("max_connections = 1\npinning = false").start().await;
    let (mut alice, mut bob) = (pooler.wire("alice").await, pooler.wire("bob").await);
    assert_eq!(alice.error("select pg_advisory_lock(1)").await.code, "0A000");
    alice.rows("create temp table t (n int) on commit drop").await;
    assert_eq!(alice.query("do $$ begin perform pg_advisory_lock(7); end $$").await.tags(), "CNZ");
    assert_eq!(bob.value("select pg_try_advisory_xact_lock(7)").await, "t");
}

#[tokio::test]
async fn a_client_that_prepares_and_goes_quiet_frees_its_server() {
    let pooler = Setup::new(&Database::new().await).size(1).start().await;
    let (mut alice, mut bob) = (pooler.wire("alice").await, pooler.wire("bob").await);
    alice.send(&[parse("", COUNT), describe_statement(""), flush()]).await;
    alice.until('T').await;
    assert_eq!(bob.value(COUNT).await, "20");
    let replies = alice.exchange(&[bind("", "", &[]), execute("", 0), sync()]).await;
    assert_eq!((replies.tags().as_str(), replies.rows()[0][0].as_str()), ("2DCZ", "10"));
}

#[tokio::test]
async fn session_pooling_keeps_the_server_and_resets_it_afterwards() {
    let pooler = Setup::new(&Database::new().await).size(1).database("pool_mode = \"session\"").start().await;
    let (mut alice, mut bob) = (pooler.wire("alice").await, pooler.wire("bob").await);
    alice.rows("select nextval('tickets')").await;
    bob.send(&[query("select lastval()")]).await;
    assert_eq!(alice.rows("select lastval(), count(*) from orders").await, [["1", "10"]]);
    drop(alice);
    assert_eq!(bob.ready().await.error().unwrap().code, "55000");
}

#[tokio::test]
async fn a_listener_whose_user_is_removed_hears_no_more() {
    let setup = Setup::new(&Database::new().await);
    let pooler = setup.start().await;
    let mut alice = pooler.wire("alice").await;
    alice.rows("listen news").await;
    pooler.reload(&setup.text().replace("users.alice", "users.ann")).await;
    pooler.wire("ann").await.rows("notify news").await;
    assert_eq!(alice.until_closed().await.tags(), "E");
}
