//! Conversations that the differential harness cannot play: refused, broken off, malformed or timed.

use super::COUNT;
use crate::support::message::*;
use crate::support::*;

#[tokio::test]
async fn what_is_pipelined_behind_a_refused_begin_does_not_commit() {
    let db = Database::new().await;
    let pooler = Setup::new(&db).tier("max_connections = 1").start().await;
    let (mut holder, mut alice) = (pooler.wire("alice").await, pooler.wire("alice").await);
    holder.rows("begin").await;
    alice.send(&[query("begin"), unnamed("insert into notes values (1)", &[]), sync()]).await;
    eventually("the BEGIN waits", async || {
        pooler.console().await.query("show pools").await.column("cl_waiting").contains(&"1".into())
    })
    .await;
    alice.cancel().await;
    holder.rows("commit").await;
    assert_eq!(alice.ready().await.error().unwrap().code, "57014");
    assert_eq!(alice.ready().await.error().unwrap().code, "25P02");
    alice.rows("rollback").await;
    assert_eq!(alice.value("select count(*) from notes").await, "0");
}

#[tokio::test]
async fn a_sync_behind_bad_copy_data_is_answered() {
    let pooler = Setup::new(&Database::new().await).start().await;
    let copy = [unnamed("copy notes (n) from stdin", &[]), sync(), copy_data("x\n"), sync()];
    assert_eq!(pooler.wire("alice").await.exchange(&copy).await.tags(), "12GEZ");
}

#[tokio::test]
async fn a_sync_is_answered_if_its_copy_fails_before_reading_and_not_if_it_is_cancelled() {
    let db = Database::new().await;
    db.run(
        "create function refuse() returns trigger language plpgsql as $$ begin perform pg_sleep(0.1); raise 'no'; end $$;
         create table closed (n int); grant all on closed to app;
         create trigger refuse before insert on closed execute function refuse()",
    )
    .await;
    let pooler = Setup::new(&db).start().await;
    for mut wire in [db.private("1").await, pooler.wire("alice").await] {
        assert_eq!(wire.exchange(&[unnamed("copy closed from stdin", &[]), sync()]).await.tags(), "12GEZ");
        wire.send(&[unnamed("copy notes (n) from stdin", &[]), sync(), copy_data("1\n"), sync()]).await;
        wire.until('G').await;
        let waits = "query like 'copy notes%' and state = 'active' and wait_event = 'ClientRead'";
        eventually("the COPY waits", async || db.backends(waits).await == 1).await;
        wire.cancel().await;
        assert_eq!(wire.exchange(&[copy_done(), sync()]).await.tags(), "EZ");
        assert_eq!(wire.value(COUNT).await, "10");
    }
}

#[tokio::test]
async fn startup_settings_are_spelt_by_the_server_and_bad_ones_fail_the_login() {
    let pooler = Setup::new(&Database::new().await).start().await;
    let german = pooler.startup("alice").parameter("DateStyle", "german").connect().await.unwrap();
    assert_eq!(german.parameters["DateStyle"], "German, DMY");
    let refusal = pooler.startup("alice").parameter("work_mem", "lots").connect().await.err().unwrap();
    assert_eq!((refusal.code.as_str(), refusal.message.contains("work_mem")), ("22023", true));
}

#[tokio::test]
async fn a_half_sent_batch_is_never_committed_but_a_whole_one_is() {
    let db = Database::new().await;
    let pooler = Setup::new(&db).size(1).start().await;
    let mut half = pooler.wire("alice").await;
    half.send(&[unnamed("insert into notes values (1)", &[]), flush()]).await;
    half.until('C').await;
    drop(half);
    assert_eq!(pooler.wire("bob").await.value("select count(*) from notes").await, "0");
    let mut whole = pooler.wire("alice").await;
    whole.send(&[query("insert into notes values (2)"), terminate()]).await;
    whole.until_closed().await;
    assert_eq!(db.rows("select n from notes").await, [["2"]]);
}

#[tokio::test]
async fn a_malformed_or_oversized_message_closes_only_its_connection() {
    let pooler = Setup::new(&Database::new().await).size(1).top("max_query_size = \"1MiB\"").start().await;
    let mut bob = pooler.wire("bob").await;
    for bytes in [
        &b"Q\0\0\0\x03"[..],
        b"Q\0\x20\0\0",
        b"?\0\0\0\x04",
        b"P\0\0\0\x06a\0",
        b"S\x7f\0\0\0",
        b"D\0\0\0\x06X\0",
    ] {
        let mut alice = pooler.wire("alice").await;
        alice.rows("begin").await;
        alice.send_bytes(bytes).await;
        assert_eq!(alice.until_closed().await.error().unwrap().code, "08P01", "{bytes:?}");
        assert_eq!(bob.value(COUNT).await, "20");
    }
}

#[tokio::test]
async fn a_query_or_call_inside_an_unsynced_batch_is_committed_by_the_sync() {
    let db = Database::new().await;
    let pooler = Setup::new(&db).size(1).start().await;
    let (mut alice, insert) = (pooler.wire("alice").await, "insert into notes values (1)");
    for (inner, stored) in [(query(insert), "2"), (query(""), "3"), (function_call(177, &["1", "2"]), "4")] {
        alice.send(&[unnamed(insert, &[]), inner, sync()]).await;
        assert_eq!(
            (alice.ready().await.error(), alice.ready().await.error(), alice.status),
            (None, None, 'I')
        );
        assert_eq!(db.value("select count(*) from notes").await, stored);
    }
}

#[tokio::test]
async fn the_role_none_follows_a_client_whose_server_role_has_a_default() {
    let db = Database::new().await;
    db.run(&format!("alter role app in database {} set role = reporter", db.name)).await;
    let pooler = Setup::new(&db).size(1).start().await;
    for how in ["set role none", "do $$ begin set role none; end $$"] {
        let mut alice = pooler.wire("alice").await;
        alice.rows(how).await;
        assert_eq!(pooler.wire("bob").await.value("select current_user").await, "reporter");
        assert_eq!(alice.value("select current_user").await, "app", "{how}");
    }
    let mut pinned = pooler.wire("web").await;
    pinned.rows("select pg_advisory_lock(1)").await;
    assert_eq!(pinned.value("set local app.tenant_id = 1; select current_user").await, "reporter");
}
