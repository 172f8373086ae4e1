//! What becomes of the statements of a client that leaves without waiting for their replies.

use crate::support::message::*;
use crate::support::*;

const SLOW_INSERT: &str = "insert into notes select 1 from pg_sleep(0.4)";

async fn await_notes(db: &Database, count: usize) {
    eventually("the writes are stored", async || {
        db.value("select count(*) from notes").await == count.to_string()
    })
    .await;
}

#[tokio::test]
async fn a_whole_unit_that_may_write_runs_to_its_end() {
    let db = Database::new().await;
    db.run(&format!("create function add_note() returns void language sql as '{SLOW_INSERT}'")).await;
    let pooler = Setup::new(&db).size(8).start().await;
    let copy = "copy notes (n) from stdin";
    let mut stored = 0;
    for goodbye in [vec![], vec![terminate()]] {
        for unit in [
            vec![query(SLOW_INSERT)],
            vec![unnamed(SLOW_INSERT, &[]), sync()],
            vec![query("select add_note()")],
            vec![query(&format!("with added as ({SLOW_INSERT}) select"))],
            vec![query("begin"), query(SLOW_INSERT), query("commit")],
            vec![
                query("select pg_sleep(0.4)"),
                query("insert into notes values (1)"),
                query("select pg_sleep(50)"),
            ],
            vec![query("begin"), unnamed(SLOW_INSERT, &[]), unnamed("commit", &[])],
            vec![
                parse("c", "commit"),
                parse("i", SLOW_INSERT),
                query("begin"),
                bind("", "i", &[]),
                execute("", 0),
                bind("", "c", &[]),
                execute("", 0),
                sync(),
            ],
            vec![unnamed("insert into notes select length($1)", &[&"x".repeat(2_000_000)]), sync()],
            vec![query(copy), copy_data("1\n"), copy_done()],
            vec![unnamed(copy, &[]), sync(), copy_data("1\n"), copy_done(), sync()],
        ] {
            pooler.wire("alice").await.send(&[unit, goodbye.clone()].concat()).await;
            stored += 1;
        }
        await_notes(&db, stored).await;
    }
    eventually("no read goes on", async || db.backends("state <> 'idle'").await == 0).await;
}

#[tokio::test]
async fn a_write_waits_for_its_tenants_cap_and_a_read_does_not() {
    let db = Database::new().await;
    let pooler = Setup::new(&db).size(4).tier("max_connections = 1\nqueue_timeout = '1m'").start().await;
    let (mut holder, mut console) = (pooler.wire("alice").await, pooler.console().await);
    holder.rows("begin; select 1").await;
    for text in ["select pg_sleep(50)", "insert into notes values (1)"] {
        pooler.wire("alice").await.send(&[query(text)]).await;
    }
    eventually("the write alone waits", async || {
        console.query("show clients").await.column("user").iter().filter(|user| *user == "alice").count() == 2
    })
    .await;
    assert_eq!(db.value("select count(*) from notes").await, "0");
    holder.rows("commit").await;
    await_notes(&db, 1).await;
}

#[tokio::test]
async fn reads_and_writes_that_cannot_commit_are_cancelled_and_timeouts_still_hold() {
    let db = Database::new().await;
    let endless = "insert into notes select 1 from pg_sleep(500)";
    for (tier, text) in [
        ("", "select count(*), pg_sleep(500) from generate_series(1, 3) g (n)"),
        ("", &format!("begin; {endless}")),
        ("statement_timeout = '1s'", endless),
    ] {
        let pooler = Setup::new(&db).tier(&format!("max_connections = 1\n{tier}")).start().await;
        let mut alice = pooler.wire("alice").await;
        alice.send(&[query(text)]).await;
        eventually("it runs", async || db.backends("wait_event = 'PgSleep'").await == 1).await;
        drop(alice);
        eventually("it is stopped", async || db.backends("wait_event = 'PgSleep'").await == 0).await;
    }
    assert_eq!(db.value("select count(*) from notes").await, "0");
}
