//! Changing, pausing and stopping a running pooler.

use std::process::Command;
use std::time::Duration;

use rustix::process::Signal;
use tokio::net::TcpStream;
use tokio::task::JoinHandle;

use crate::console::{shown, until_shown};
use crate::support::message::query;
use crate::support::*;

/// Long enough to show that something waits, where going ahead would take a millisecond.
const A_WHILE: Duration = Duration::from_millis(300);

/// pgbench as alice, which runs until `finish`.
struct Load {
    pgbench: JoinHandle<Outcome>,
    /// pgbench cannot be told to stop cleanly, so it has a quota that this throttles until the test is done.
    db: Database,
}

impl Load {
    const TRANSACTIONS: usize = 4 * 500;

    async fn start(db: &Database, pooler: &Pooler) -> Load {
        db.run("create table ticks (n int); create table pace as select 0.1::float8 as seconds").await;
        db.run("grant all on ticks, pace to app").await;
        let script = pooler.dir().join("load.sql");
        let transaction =
            "begin;\ninsert into ticks values (1);\nselect pg_sleep(seconds) from pace;\ncommit;\n";
        std::fs::write(&script, transaction).unwrap();
        let mut pgbench = Command::new(pg_tool("pgbench"));
        pgbench.args(["-n", "-c4", "-j4", "-t500", "-Mprepared", "-f"]).arg(script).arg(pooler.url("alice"));
        let load = Load { pgbench: tokio::spawn(async move { run(&mut pgbench).await }), db: db.clone() };
        load.advances().await;
        load
    }

    async fn ticks(db: &Database) -> usize {
        db.value("select count(*) from ticks").await.parse().unwrap()
    }

    async fn advances(&self) {
        let before = Self::ticks(&self.db).await;
        eventually("pgbench advances", async || Self::ticks(&self.db).await > before + 4).await;
    }

    async fn finish_without_a_failure(self) {
        self.advances().await;
        self.db.run("update pace set seconds = 0").await;
        let report = self.pgbench.await.unwrap().success();
        assert_eq!(Self::ticks(&self.db).await, Self::TRANSACTIONS, "{report}");
    }
}

#[tokio::test]
async fn reloads_under_load_fail_no_transaction() {
    let db = Database::new().await;
    let pooler = Setup::new(&db).start().await;
    let load = Load::start(&db, &pooler).await;
    for (size, cap) in [(4, 3), (1, 1), (3, 4)] {
        let changed = Setup::new(&db).size(size).tier(&format!("max_connections = {cap}")).text();
        pooler
            .reload(&changed.replace("sslmode=disable", &format!("sslmode=disable&connect_timeout=3{size}")))
            .await;
        load.advances().await;
    }
    load.finish_without_a_failure().await;
}

#[tokio::test]
async fn postgres_restarts_behind_a_pause_without_a_failed_transaction() {
    let db = Database::on(&Cluster::new().await).await;
    let pooler = Setup::new(&db).start().await;
    let load = Load::start(&db, &pooler).await;
    let mut console = pooler.console().await;
    console.rows("PAUSE").await;
    assert!(console.rows("SHOW SERVERS").await.is_empty());
    db.cluster.stop().await;

    let login = pooler.startup("bob");
    let newcomer = tokio::spawn(async move { login.connect().await.unwrap().value("select 1").await });
    db.cluster.start().await;
    assert!(!newcomer.is_finished());
    console.rows("RESUME").await;
    assert_eq!(newcomer.await.unwrap(), "1");
    load.finish_without_a_failure().await;
}

#[tokio::test]
async fn a_database_added_during_a_pause_of_everything_is_paused() {
    let db = Database::new().await;
    let pooler = Setup::new(&db).start().await;
    let mut console = pooler.console().await;
    let with =
        |name| Setup::new(&db).more(&format!("[databases.{name}]\nurl = \"{}\"", db.url("app"))).text();
    let count_in = async |name| {
        pooler
            .startup("alice")
            .database(name)
            .connect()
            .await
            .unwrap()
            .value("select count(*) from orders")
            .await
    };
    console.rows("PAUSE; RESUME app").await;
    pooler.reload(&with("early")).await;
    assert_eq!(count_in("early").await, "10");

    console.rows("PAUSE").await;
    pooler.reload(&with("late")).await;
    assert_eq!(shown(&mut console, "databases", "paused").await, ["1", "1"]);
    let (count, _) = tokio::join!(count_in("late"), console.rows("RESUME"));
    assert_eq!(count, "10");
}

#[tokio::test]
async fn a_bad_file_changes_nothing_and_a_fixed_key_is_named() {
    let setup = Setup::new(&Database::new().await);
    let pooler = setup.start().await;
    let mut console = pooler.console().await;
    pooler.write_config(&setup.clone().size(9).top("max_clents = 1").text());
    let error = console.error("RELOAD").await;
    assert!(error.code == "F0000" && error.message.contains("max_clents"), "{error:?}");
    assert_eq!(shown(&mut console, "databases", "pool_size").await, ["2"]);

    pooler.write_config(&setup.clone().size(3).top("workers = 2").text());
    let replies = console.query("RELOAD").await;
    assert_eq!(replies.tags(), "NCZ");
    assert!(replies.0[0].error().message.contains("workers"));
    until_shown(&mut console, "databases", "pool_size", &["3"]).await;

    pooler.write_config(&setup.size(4).text());
    pooler.signal(Signal::HUP);
    until_shown(&mut console, "databases", "pool_size", &["4"]).await;
}

#[tokio::test]
async fn pausing_a_tenant_waits_for_its_transaction_and_spares_the_others() {
    let pooler = Setup::new(&Database::new().await).start().await;
    let (mut alice, mut console) = (pooler.wire("alice").await, pooler.console().await);
    alice.rows("begin; select 1").await;
    console.send(&[query("PAUSE TENANT acme")]).await;
    until_shown(&mut pooler.console().await, "tenants acme", "paused", &["1"]).await;
    assert!(console.is_silent_for(A_WHILE).await);
    alice.rows("commit").await;
    assert_eq!(console.ready().await.tags(), "CZ");

    alice.send(&[query("select 1")]).await;
    assert_eq!(pooler.wire("bob").await.value("select 2").await, "2");
    assert!(alice.is_silent_for(A_WHILE).await);
    console.rows("RESUME TENANT acme").await;
    assert_eq!(alice.ready().await.rows(), [["1"]]);
    assert_eq!(console.error("PAUSE TENANT nobody").await.code, "42704");
    assert_eq!(console.error("PAUSE nowhere").await.code, "3D000");
}

#[tokio::test]
async fn a_pause_that_waits_can_be_cancelled() {
    let pooler = Setup::new(&Database::new().await).start().await;
    let (mut alice, mut console) = (pooler.wire("alice").await, pooler.console().await);
    alice.rows("begin; select 1").await;
    console.send(&[query("PAUSE app")]).await;
    until_shown(&mut pooler.console().await, "databases", "paused", &["1"]).await;
    console.cancel().await;
    assert_eq!(console.ready().await.error().unwrap().code, "57014");
    assert_eq!(shown(&mut console, "databases", "paused").await, ["1"]);
}

#[tokio::test]
async fn killing_a_tenant_ends_its_queries_and_no_others() {
    let db = Database::new().await;
    let pooler = Setup::new(&db).start().await;
    let (mut alice, mut bob) = (pooler.wire("alice").await, pooler.wire("bob").await);
    bob.rows("begin; select 1").await;
    alice.send(&[query("select pg_sleep(600)")]).await;
    eventually("the query runs", async || db.backends("wait_event = 'PgSleep'").await == 1).await;

    let mut console = pooler.console().await;
    console.rows("KILL TENANT acme").await;
    assert_eq!(alice.until_closed().await.error().unwrap().code, "57P01");
    eventually("the query ends", async || db.backends("wait_event = 'PgSleep'").await == 0).await;
    bob.rows("commit").await;
    console.rows("RESUME TENANT acme").await;
    assert_eq!(pooler.wire("alice").await.value("select 1").await, "1");
}

#[tokio::test]
async fn disable_refuses_only_new_clients() {
    let pooler = Setup::new(&Database::new().await).start().await;
    let (mut alice, mut console) = (pooler.wire("alice").await, pooler.console().await);
    console.rows("DISABLE app").await;
    assert!(pooler.startup("bob").connect().await.is_err());
    assert_eq!(alice.value("select 1").await, "1");
    console.rows("ENABLE app").await;
    assert_eq!(pooler.wire("bob").await.value("select 1").await, "1");
}

#[tokio::test]
async fn reconnect_replaces_a_server_once_its_transaction_is_over() {
    let pooler = Setup::new(&Database::new().await).size(1).start().await;
    let (mut alice, mut console) = (pooler.wire("alice").await, pooler.console().await);
    alice.rows("begin").await;
    let before = alice.value("select pg_backend_pid()").await;
    console.rows("RECONNECT app").await;
    assert_eq!(shown(&mut console, "servers", "close_needed").await, ["1"]);
    console.send(&[query("WAIT_CLOSE app")]).await;
    assert!(console.is_silent_for(A_WHILE).await);
    alice.rows("commit").await;
    assert_eq!(console.ready().await.tags(), "CZ");
    assert_ne!(alice.value("select pg_backend_pid()").await, before);
}

/// A second process with the first one's file, and so its ports.
pub async fn successor(first: &Pooler) -> Pooler {
    let mut second = Pooler::prepare("");
    second.port = first.port;
    std::fs::copy(first.config_path(), second.config_path()).unwrap();
    second.spawn(&mut landlord());
    second.logged("listening").await;
    second
}

#[tokio::test]
async fn sigterm_lets_a_transaction_finish_while_a_successor_takes_the_port() {
    let db = Database::new().await;
    let mut old = Setup::new(&db).top("unix_socket_dir = \".\"\nshutdown_timeout = \"10m\"").start().await;
    let (mut busy, mut idle) = (old.wire("alice").await, old.wire("bob").await);
    busy.rows("begin; delete from orders").await;
    old.signal(Signal::TERM);
    assert_eq!(idle.until_closed().await.error().unwrap().code, "57P01");

    let new = successor(&old).await;
    assert_eq!(new.wire("bob").await.value("select 1").await, "1");
    assert!(old.is_running());
    assert_eq!(busy.query("commit").await.tags(), "CZ");
    assert_eq!(busy.until_closed().await.error().unwrap().code, "57P01");
    assert!(old.exited().await.success());
    assert_eq!(new.wire("alice").await.value("select count(*) from orders").await, "0");
    assert!(!old.dir().join(format!(".s.PGSQL.{}", old.port)).exists());
}

#[tokio::test]
async fn a_drain_does_not_wait_for_clients_that_are_paused_or_only_listening() {
    let mut pooler = Setup::new(&Database::new().await).top("shutdown_timeout = \"10m\"").start().await;
    let (mut listener, mut queued) = (pooler.wire("alice").await, pooler.wire("bob").await);
    let mut console = pooler.console().await;
    listener.rows("listen news").await;
    console.rows("PAUSE TENANT globex").await;
    queued.send(&[query("select 1")]).await;
    until_shown(&mut console, "activity globex", "reason", &["paused"]).await;
    pooler.signal(Signal::TERM);
    for client in [&mut listener, &mut queued] {
        assert_eq!(client.until_closed().await.error().unwrap().code, "57P01");
    }
    assert!(pooler.exited().await.success());
}

#[tokio::test]
async fn a_drain_ends_a_login_that_waits_for_postgres() {
    let db = Database::on(&Cluster::new().await).await;
    db.cluster.stop().await;
    let mut pooler = Setup::new(&db).top("shutdown_timeout = \"10m\"").start().await;
    let login = pooler.startup("alice");
    let login = tokio::spawn(async move { login.connect().await.err() });
    until_shown(&mut pooler.console().await, "clients", "user", &["alice"]).await;
    pooler.signal(Signal::TERM);
    assert_eq!(login.await.unwrap().unwrap().code, "57P01");
    assert!(pooler.exited().await.success());
}

#[tokio::test]
async fn the_deadline_ends_a_drain_and_the_query_that_held_it_up() {
    let db = Database::new().await;
    let mut pooler = Setup::new(&db).top("shutdown_timeout = \"200ms\"").start().await;
    let mut alice = pooler.wire("alice").await;
    alice.send(&[query("select pg_sleep(600)")]).await;
    eventually("the query runs", async || db.backends("wait_event = 'PgSleep'").await == 1).await;
    pooler.signal(Signal::TERM);
    assert_eq!(alice.until_closed().await.error().unwrap().code, "57P01");
    assert!(pooler.exited().await.success());
    eventually("the query ends", async || db.backends("wait_event = 'PgSleep'").await == 0).await;
}

#[tokio::test]
async fn a_shared_port_is_handed_over_without_closing_a_client() {
    let sockets = tempfile::tempdir().unwrap();
    let top = format!("reuse_port = true\nunix_socket_dir = {:?}", sockets.path());
    let mut old = Setup::new(&Database::new().await).top(&top).start().await;
    let (mut alice, mut console) = (old.wire("alice").await, old.console().await);
    let new = successor(&old).await;
    console.rows("SHUTDOWN WAIT_FOR_CLIENTS").await;
    old.logged("stopped accepting").await;

    let mut bob = new.wire("bob").await;
    assert_eq!(alice.value("select 1").await, "1");
    drop(alice);
    assert!(old.exited().await.success());
    assert_eq!(bob.value("select 1").await, "1");
    let socket = tokio::net::UnixStream::connect(sockets.path().join(format!(".s.PGSQL.{}", new.port))).await;
    assert!(new.startup("bob").connect_over(socket.unwrap()).await.is_ok());
}

#[tokio::test]
async fn shutdown_is_acknowledged_and_waits_for_nobody() {
    let mut pooler = Setup::new(&Database::new().await).top("workers = 2").start().await;
    let mut alice = pooler.wire("alice").await;
    alice.rows("begin; select 1").await;
    pooler.console().await.rows("SHUTDOWN").await;
    assert!(pooler.exited().await.success());
}

#[tokio::test]
async fn a_port_that_is_taken_is_named() {
    let pooler = Setup::new(&Database::new().await).start().await;
    let second = pooler.command(&["serve"]).await;
    assert_eq!(second.code, Some(2));
    assert!(second.stderr.contains(&format!("cannot listen on 127.0.0.1:{}", pooler.port)), "{second:?}");
}

#[tokio::test]
async fn running_out_of_file_descriptors_is_survived() {
    let mut pooler = Pooler::prepare(&Setup::new(&Database::new().await).text());
    let limited = ["-c", "ulimit -n 48 && exec \"$0\" \"$@\"", env!("CARGO_BIN_EXE_landlord")];
    pooler.spawn(Command::new("sh").args(limited));
    pooler.logged("listening").await;
    let mut alice = pooler.wire("alice").await;
    alice.rows("select 1").await;

    let mut crowd = Vec::new();
    for _ in 0..64 {
        crowd.push(TcpStream::connect(("127.0.0.1", pooler.port)).await.unwrap());
    }
    pooler.logged("cannot accept clients").await;
    assert_eq!(alice.value("select 2").await, "2");
    drop(crowd);
    assert_eq!(pooler.wire("bob").await.value("select 3").await, "3");
}

#[tokio::test]
async fn json_logs_carry_the_tenant_and_the_user() {
    let top = "log_format = \"json\"\nslow_query = \"1ms\"";
    let pooler = Setup::new(&Database::new().await).top(top).start().await;
    pooler.wire("alice").await.rows("select\npg_sleep(0.05)").await;
    pooler.logged("acme").await;
    let log = pooler.log();
    for line in log.lines() {
        let event: serde_json::Value = serde_json::from_str(line).unwrap();
        assert!(["timestamp", "level", "message"].iter().all(|key| event[key].is_string()), "{line}");
    }
    assert!(
        log.lines().any(|line| line.contains(r#""tenant":"acme""#) && line.contains(r#""user":"alice""#))
    );
}
