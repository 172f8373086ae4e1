//! A move while the tenant writes. Locks and open transactions keep it at the step that a test needs.

mod changes;
mod control;
mod hold;
mod kills;
mod models;
mod writer;

use tokio_postgres::Client;

use crate::support::*;

/// What a move has put in a database and should take away again.
const REMAINS: &str = "
    select tgname from pg_trigger where tgname like 'landlord_move%'
    union all select relname from pg_class where relname like 'landlord_move%'
    union all select proname from pg_proc where proname like 'landlord_move%'";

/// Waits until the owner's connection to `database` waits for a table or a row.
pub(super) async fn until_blocked(database: &Database) {
    let blocked = "select count(*) from pg_stat_activity
                   where datname = current_database() and usename = 'migrator' and wait_event_type = 'Lock'";
    let root = database.client("postgres").await;
    eventually("the move waits for a lock", async || root.value(blocked).await != "0").await;
}

/// Waits until a hold has come and gone.
async fn until_retrying(estate: &Estate) {
    let retrying = "select from operations where plan -> 'progress' ->> 'step' = 'waiting to retry'";
    eventually("a hold fails", async || !estate.sql(retrying).await.is_empty()).await;
}

/// A transaction that has run `sql`, and stays open until this is dropped.
async fn open(database: &Database, sql: &str) -> Client {
    let client = database.client("postgres").await;
    client.run(&format!("begin; {sql}")).await;
    client
}

/// Stops the bulk copy, which has its snapshot by then.
async fn stop_copy(destination: &Database) -> Client {
    open(destination, "lock orders in share mode").await
}

/// Stops the last round, which alone writes to this table with no key.
async fn stop_last_round(destination: &Database) -> Client {
    open(destination, "lock lines in share mode").await
}

/// Moves acme to east, and runs `meanwhile` once the bulk copy has its snapshot.
async fn during_copy(estate: &Estate, meanwhile: impl Future<Output = ()>) -> Outcome {
    let obstacle = stop_copy(&estate.east).await;
    let act = async {
        until_blocked(&estate.east).await;
        meanwhile.await;
        drop(obstacle);
    };
    tokio::join!(estate.tenant("move acme --stamp east --max-hold 20s"), act).0
}

/// Moves `name` to east, and runs `meanwhile` after the last check of all its rows.
async fn between_holds(estate: &Estate, name: &str, meanwhile: impl Future<Output = ()>) -> Outcome {
    let pooler = estate.pooler("").await;
    let mut client = pooler.wire(&format!("web.{name}")).await;
    client.rows("begin; select pg_backend_pid()").await;
    let act = async {
        until_retrying(estate).await;
        meanwhile.await;
        client.rows("commit").await;
    };
    let line = format!("move {name} --stamp east --max-hold 1s --timeout 50s");
    let outcome = tokio::join!(estate.tenant(&line), act).0;
    drop(pooler);
    estate.sql("delete from poolers").await;
    outcome
}

/// The move has failed for `reason`, and left nothing behind.
async fn assert_undone(estate: &Estate, outcome: &Outcome, reason: &str) {
    assert!(outcome.stderr.contains(reason) && outcome.stderr.contains("stays where it was"), "{outcome:?}");
    assert_nothing_remains(estate).await;
}

async fn assert_nothing_remains(estate: &Estate) {
    assert_eq!(estate.standing("acme").await, "active home");
    assert_eq!(estate.home.rows(REMAINS).await, Rows::new());
    assert_eq!(estate.east.everything(1).await, Rows::new());
    assert_eq!(estate.sql("table operations").await, Rows::new());
}
