//! Connections that fall silent are freed, and slow ones are not. The cases of a test share their waiting.

use std::time::Duration;

use super::{is_lost, through_link};
use crate::caps::{COUNT, answer, holding, queued};
use crate::console::{shown, until_shown};
use crate::support::message::{flush, query, sync, unnamed};
use crate::support::*;

const WRITE: &str = "insert into notes values (1)";

/// `last` is what the client sends, if anything, after its connection was lost and before it leaves.
async fn client_leaves(first: &str, last: Option<&str>) {
    let db = Database::new().await;
    let (link, pooler) = through_link(&db, Setup::new(&db).size(1)).await;
    let (mut alice, mut bob) = (pooler.wire("alice").await, pooler.wire("bob").await);
    alice.rows(first).await;
    link.lose_open();
    alice.send(&Vec::from_iter(last.map(query))).await;
    assert!(alice.is_silent_for(Duration::from_millis(300)).await);
    drop(alice);
    assert_eq!(bob.value(COUNT).await, "20", "after {first} and {last:?}");
}

async fn client_stays(request: &[Message], is_hardened: bool) {
    let db = Database::new().await;
    if is_hardened {
        db.run(include_str!("../../../sql/harden.sql")).await;
    }
    let (link, pooler) = through_link(&db, Setup::new(&db).size(3)).await;
    let (mut alice, mut bob) = (holding(&pooler, "alice").await, pooler.wire("bob").await);
    alice.rows("lock table notes").await;
    assert_eq!(bob.value(COUNT).await, "20");
    link.lose_open();
    alice.send(request).await;
    is_lost(&mut alice).await;
    assert_eq!(bob.value(COUNT).await, "20", "the idle server was lost too, and must not be used");
    if !is_hardened {
        bob.rows(WRITE).await;
    }
}

async fn operator_steps_in_on_a_silent_host(commands: &[&str]) {
    let db = Database::new().await;
    let (link, pooler) = through_link(&db, Setup::new(&db)).await;
    let (mut alice, mut console) = (holding(&pooler, "alice").await, pooler.console().await);
    link.lose_all();
    alice.send(&[query(WRITE)]).await;
    for command in commands {
        console.rows(command).await;
    }
    assert_eq!(alice.until_closed().await.error().unwrap().severity, "FATAL");
    eventually("no server is left", async || console.rows("SHOW SERVERS").await.is_empty()).await;
}

#[tokio::test]
async fn a_lost_connection_gives_up_its_place() {
    let (simple, flushed) = ([query(COUNT)], [unnamed(COUNT, &[]), flush()]);
    tokio::join!(
        Box::pin(client_leaves(COUNT, Some(COUNT))),
        Box::pin(client_leaves(COUNT, Some(WRITE))),
        Box::pin(client_leaves("begin; select 1", None)),
        Box::pin(client_stays(&simple, true)),
        Box::pin(client_stays(&flushed, false)),
        Box::pin(operator_steps_in_on_a_silent_host(&["PAUSE"])),
        Box::pin(operator_steps_in_on_a_silent_host(&["RECONNECT", "WAIT_CLOSE"])),
        Box::pin(operator_steps_in_on_a_silent_host(&["KILL app"])),
    );
}

#[tokio::test]
async fn what_is_merely_slow_is_never_cut() {
    let db = Database::new().await;
    let pooler = Setup::new(&db).size(8).start().await;
    let (link, far) = through_link(&db, Setup::new(&db)).await;
    let (mut slow, mut backed_up, mut unsynced, mut departed, mut misled) = (
        pooler.wire("alice").await,
        pooler.wire("alice").await,
        pooler.wire("alice").await,
        pooler.wire("alice").await,
        far.wire("alice").await,
    );
    // Longer than the TCP user timeout, which also runs while the receiver's buffer is full.
    let sleep = "select 'woke' from pg_sleep(11)";
    slow.send(&[query(sleep)]).await;
    misled.send(&[query(sleep)]).await;
    unsynced.send(&[unnamed(WRITE, &[])]).await;
    departed.send(&[query("insert into notes select 2 from pg_sleep(9)")]).await;
    drop(departed);
    // Until a server has answered once, a long message is kept back.
    backed_up.rows("begin; select 1").await;
    let long = "x".repeat(20_000_000);
    let batch = [unnamed(sleep, &[]), unnamed("select length($1)", &[&long]), sync()];
    let meanwhile = async {
        eventually("all run", async || db.backends("wait_event = 'PgSleep'").await == 4).await;
        // No second connection can tell what that backend does.
        link.lead_to(free_port());
        far.console().await.rows("RECONNECT").await;
    };
    let (replies, ()) = tokio::join!(backed_up.exchange(&batch), meanwhile);
    assert_eq!(replies.rows(), [["woke"], ["20000000"]]);
    assert_eq!([answer(&mut slow).await, answer(&mut misled).await], ["woke"; 2]);
    unsynced.exchange(&[sync()]).await.rows();
    assert_eq!(db.value("select sum(n) from notes").await, "3");
}

#[tokio::test]
async fn a_silent_host_is_an_outage_and_no_tenant_is_blamed() {
    let db = Database::new().await;
    let (link, pooler) = through_link(&db, Setup::new(&db).size(1).tier("queue_timeout = '10m'")).await;
    let (mut alice, mut console) = (holding(&pooler, "alice").await, pooler.console().await);
    let _bob = queued(&pooler, "bob", COUNT).await;
    link.lose_all();
    alice.send(&[query(COUNT)]).await;
    until_shown(&mut console, "top globex", "wait_reason", &["outage"]).await;
    assert_eq!(shown(&mut console, "top acme", "noisy").await, ["no"]);
}
