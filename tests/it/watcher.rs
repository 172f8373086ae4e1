//! The watcher of each database's schema: what it reports, and how it shares the server.

use rustix::process::Signal;

use crate::caps::{COUNT, answer, holding, queued};
use crate::http::{get, until_listening};
use crate::placement::placing;
use crate::support::*;

const OPEN_TABLE: &str = "create table leaky (tenant_id bigint); grant select on leaky to app";
const WATCHERS: &str =
    "from pg_stat_activity where datname = current_database() and application_name = 'landlord schema'";

async fn watchers(db: &Database) -> Rows {
    db.rows(&format!("select pid {WATCHERS}")).await
}

async fn until_watchers(db: &Database, count: usize) {
    eventually(&format!("{count} watchers are connected"), async || watchers(db).await.len() == count).await;
}

/// Waits until `SHOW EXPOSURES` has just these, each as its relation and status.
async fn until_exposed(pooler: &Pooler, expected: &[&str]) {
    let mut console = pooler.console().await;
    eventually(&format!("the exposures are {expected:?}"), async || {
        let replies = console.query("SHOW EXPOSURES").await;
        let rows = replies.column("relation").into_iter().zip(replies.column("status"));
        rows.map(|(relation, status)| format!("{relation} {status}")).collect::<Vec<_>>() == expected
    })
    .await;
}

#[tokio::test]
async fn an_exposure_shows_in_the_log_the_console_and_the_metrics_until_it_is_mended() {
    let (db, port) = (Database::new().await, free_port());
    let setup = Setup::new(&db).more(&format!("[http]\nlisten = \"127.0.0.1:{port}\""));
    let pooler = setup.start().await;
    until_listening(port).await;
    assert_eq!(pooler.wire("alice").await.value(COUNT).await, "10");
    let metric = async |status: &str, count: usize| {
        let line = format!("landlord_exposures{{database=\"app\",status=\"{status}\"}} {count}\n");
        assert!(get(port, "/metrics").await.body.contains(&line), "{line}");
    };
    metric("refused", 0).await;

    db.run("alter table orders disable row level security").await;
    until_exposed(&pooler, &["public.orders refused"]).await;
    metric("refused", 1).await;
    db.run(OPEN_TABLE).await;
    pooler.reload(&setup.database("unprotected_tables = \"allow\"").text()).await;
    until_exposed(&pooler, &["public.leaky allowed", "public.orders allowed"]).await;
    metric("allowed", 2).await;

    db.run("alter table orders enable row level security; drop table leaky").await;
    until_exposed(&pooler, &[]).await;
    pooler.logged("an exposure is mended").await;
    let log = pooler.log();
    let found = log.lines().filter(|line| line.contains("is exposed") && line.contains("public.orders"));
    assert_eq!(found.count(), 1, "{log}");
}

#[tokio::test]
async fn a_schema_is_private_only_while_one_tenant_has_it() {
    let db = Database::new().await;
    db.run("create schema own; grant usage on schema own to app").await;
    db.run("create table own.t (tenant_id bigint); grant select on own.t to app").await;
    let config = Setup::new(&db).text();
    let pooler = Pooler::start(&config).await;
    until_exposed(&pooler, &["own.t refused"]).await;
    let config = placing(&config, "acme", "schema = \"own\"");
    pooler.reload(&config).await;
    assert_eq!(pooler.wire("alice").await.value("select count(*) from t").await, "0");
    until_exposed(&pooler, &[]).await;
    pooler.reload(&placing(&config, "globex", "schema = \"own\"")).await;
    until_exposed(&pooler, &["own.t refused"]).await;
}

#[tokio::test]
async fn roles_share_one_watcher_which_outlives_termination_and_leaves_for_a_pause() {
    let db = Database::new().await;
    db.run(&format!("create role watched login password '{PASSWORD}'; grant select on orders to watched"))
        .await;
    let role = format!("role = \"watched\"\nrole_password = \"{PASSWORD}\"");
    let mut pooler = Pooler::start(&placing(&Setup::new(&db).text(), "globex", &role)).await;
    let (mut alice, mut bob) = (pooler.wire("alice").await, pooler.wire("bob").await);
    assert_eq!([alice.value(COUNT).await, bob.value(COUNT).await], ["10", "20"]);
    until_watchers(&db, 1).await;

    db.run(&format!("select pg_terminate_backend(pid, 5000) {WATCHERS}")).await;
    db.run("create table leaky (tenant_id bigint); grant select on leaky to watched").await;
    until_exposed(&pooler, &["public.leaky refused"]).await;

    let mut console = pooler.console().await;
    assert_eq!(console.query("SHOW EXPOSURES").await.column("role"), ["watched"]);
    console.rows("PAUSE").await;
    until_watchers(&db, 0).await;
    db.run("drop table leaky").await;
    console.rows("RESUME").await;
    assert_eq!(alice.value(COUNT).await, "10");
    until_exposed(&pooler, &[]).await;
    pooler.signal(Signal::TERM);
    assert!(pooler.exited().await.success());
    until_watchers(&db, 0).await;
}

#[tokio::test]
async fn an_idle_tenant_database_is_not_watched_until_its_next_transaction() {
    let (db, own) = (Database::new().await, Database::new().await);
    let place = format!("database = \"{}\"", own.name);
    let config = placing(&placing(&Setup::new(&db).text(), "globex", &place), "initech", &place);
    let pooler = Pooler::start(&config).await;
    let mut bob = pooler.wire("bob").await;
    assert_eq!(bob.value(COUNT).await, "20");
    until_watchers(&own, 0).await;
    assert_eq!(own.backends("true").await, 1, "the pool's server stays");
    own.run(OPEN_TABLE).await;
    assert_eq!(bob.value(&format!("select count(*) {WATCHERS}")).await, "1");
    until_exposed(&pooler, &["public.leaky refused"]).await;
}

#[tokio::test]
async fn a_database_of_one_tenant_needs_no_row_security() {
    let (db, own) = (Database::new().await, Database::new().await);
    own.run(OPEN_TABLE).await;
    let place = format!("database = \"{}\"", own.name);
    let config = placing(&Setup::new(&db).text(), "globex", &place);
    let pooler = Pooler::start(&config).await;
    let mut bob = pooler.wire("bob").await;
    assert_eq!(bob.value("select count(*) from leaky").await, "0");
    assert!(!pooler.log().contains("is exposed"));
    pooler.reload(&placing(&config, "initech", &place)).await;
    assert_eq!(pooler.wire("carol").await.value(COUNT).await, "30");
    until_exposed(&pooler, &["public.leaky refused"]).await;
}

#[tokio::test]
async fn no_tenant_is_served_before_the_first_reading() {
    let db = Database::new().await;
    db.run("revoke select on pg_policy from public").await;
    let direct = format!("[users.migrator]\npassword = \"{PASSWORD}\"\ndirect = true");
    let pooler = Setup::new(&db).tier("queue_timeout = \"1s\"").more(&direct).start().await;
    let mut alice = pooler.wire("alice").await;
    let error = alice.error("select 2").await;
    assert_eq!(error.code, "57P03");
    assert!(error.message.contains("until the pooler has read its schema"), "{error:?}");
    pooler.logged("permission denied for table pg_policy").await;
    assert_eq!(pooler.wire("migrator").await.value("select 2").await, "2");

    db.run("grant select on pg_policy to public").await;
    pooler.logged("the schema can be read again").await;
    assert_eq!(alice.value(COUNT).await, "10");
}

#[tokio::test]
async fn clients_get_every_connection_that_postgresql_allows_and_changes_are_still_seen() {
    let db = Database::new().await;
    db.run(&format!("alter database {} connection limit 1", db.name)).await;
    let pooler = Setup::new(&db).size(1).start().await;
    let mut alice = holding(&pooler, "alice").await;
    let mut bob = queued(&pooler, "bob", COUNT).await;
    db.run(OPEN_TABLE).await;
    alice.rows("commit").await;
    assert_eq!(answer(&mut bob).await, "20");
    until_exposed(&pooler, &["public.leaky refused"]).await;
    assert_eq!(alice.value(COUNT).await, "10");
}

#[tokio::test]
async fn the_watcher_follows_a_reload_to_another_database() {
    let (old, new) = (Database::new().await, Database::new().await);
    old.run(OPEN_TABLE).await;
    new.run("alter table orders disable row level security").await;
    let pooler = Setup::new(&old).start().await;
    let mut alice = pooler.wire("alice").await;
    until_exposed(&pooler, &["public.leaky refused"]).await;
    pooler.reload(&Setup::new(&new).text()).await;
    assert_eq!(alice.value("select current_database()").await, new.name);
    until_watchers(&old, 0).await;
    until_exposed(&pooler, &["public.orders refused"]).await;
}

#[tokio::test]
async fn the_watcher_follows_a_failover() {
    let first = Cluster::new().await;
    let db = Database::on(&first).await;
    let second = first.replica().await;
    let host = format!("127.0.0.1:{}", first.port);
    let config = Setup::new(&db).database("health_interval = \"100ms\"").text();
    let pooler = Pooler::start(&config.replace(&host, &format!("{host},127.0.0.1:{}", second.port))).await;
    let mut alice = pooler.wire("alice").await;
    assert_eq!(alice.value(COUNT).await, "10");
    second.promote().await;
    pooler.logged("following a new primary").await;
    Database { cluster: second.clone(), name: db.name.clone() }.run(OPEN_TABLE).await;
    assert_eq!(alice.value(COUNT).await, "10");
    until_exposed(&pooler, &["public.leaky refused"]).await;
    until_watchers(&db, 0).await;
}
