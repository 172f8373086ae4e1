//! Clients that are huge, slow or never finish, and a PostgreSQL that goes away. bench/memory.py has the figures.

use std::time::Duration;

use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

use crate::support::message::{bind, execute, parse, query, sync, unnamed};
use crate::support::{Cluster, Database, Pooler, Setup, Wire, eventually};

/// Far more than the kernel's socket buffers hold.
const MEGABYTES: usize = 200;

async fn assert_neighbour_is_served(pooler: &Pooler) {
    assert_eq!(pooler.wire("bob").await.value("select count(*) from orders").await, "20");
}

/// Asks for a megabyte a row and reads nothing. Returns how many rows PostgreSQL made before it had to stop.
async fn clog(db: &Database, client: &mut Wire) -> usize {
    let sql = format!("select nextval('tickets'), repeat('x', 1000000) from generate_series(1, {MEGABYTES})");
    client.send(&[query(&sql)]).await;
    let mut made = String::new();
    eventually("PostgreSQL is held back", async || {
        sleep(Duration::from_millis(200)).await;
        let before = std::mem::replace(&mut made, db.value("select last_value from tickets").await);
        before == made && db.backends("wait_event = 'ClientWrite'").await == 1
    })
    .await;
    made.parse().unwrap()
}

#[tokio::test]
async fn a_slow_reader_holds_postgresql_back_and_loses_nothing() {
    let db = Database::new().await;
    let pooler = Setup::new(&db).start().await;
    let mut alice = pooler.wire("alice").await;
    let made = clog(&db, &mut alice).await;
    assert!(made < MEGABYTES / 2, "{made} MB were taken from the server");
    assert_neighbour_is_served(&pooler).await;

    assert_eq!(alice.read().await.tag, 'T');
    let padding = "x".repeat(1_000_000);
    for number in 1..=MEGABYTES {
        let cells = alice.read().await.cells();
        assert!(cells[0] == number.to_string() && cells[1] == padding, "row {number} is damaged");
    }
    assert_eq!(alice.ready().await.tags(), "CZ");
}

#[tokio::test]
async fn a_slow_reader_that_leaves_frees_its_server() {
    let db = Database::new().await;
    let pooler = Setup::new(&db).size(1).start().await;
    let mut alice = pooler.wire("alice").await;
    clog(&db, &mut alice).await;
    drop(alice);
    assert_neighbour_is_served(&pooler).await;
}

#[tokio::test]
async fn a_slow_reader_cannot_outstay_the_transaction_timeout() {
    let db = Database::new().await;
    let pooler = Setup::new(&db).size(1).start().await;
    let mut alice = pooler.wire("alice").await;
    let limited =
        Setup::new(&db).size(1).text().replace("id = \"1\"", "id = \"1\"\ntransaction_timeout = \"1s\"");
    pooler.reload(&limited).await;
    alice.send(&[query("select repeat('x', 1000000) from generate_series(1, 1000)")]).await;
    assert_eq!(alice.read().await.tag, 'T');
    assert_neighbour_is_served(&pooler).await;
}

#[tokio::test]
async fn a_parameter_larger_than_any_statement_passes_in_pieces() {
    let db = Database::new().await;
    let pooler = Setup::new(&db).top("max_query_size = \"64KiB\"").start().await;
    let mut alice = pooler.wire("alice").await;
    let request = unnamed("select $1 = repeat('0123456789', 3000000)", &[&"0123456789".repeat(3_000_000)]);
    let (first, second) = request.bytes.split_at(request.bytes.len() / 2);
    alice.send_bytes(first).await;
    assert_neighbour_is_served(&pooler).await;
    alice.send_bytes(second).await;
    assert_eq!(alice.exchange(&[sync()]).await.rows(), [["t"]]);
}

#[tokio::test]
async fn half_a_parameter_writes_nothing_and_frees_its_server() {
    let db = Database::new().await;
    let pooler = Setup::new(&db).size(1).start().await;
    let mut alice = pooler.wire("alice").await;
    alice.exchange(&[unnamed("insert into notes values (1)", &[]), sync()]).await.rows();
    alice.send(&[unnamed("insert into notes values (2)", &[])]).await;
    let request = unnamed("insert into notes values (length($1))", &[&"x".repeat(20_000_000)]);
    alice.send_bytes(&request.bytes[..10_000_000]).await;
    drop(alice);
    assert_neighbour_is_served(&pooler).await;
    assert_eq!(db.rows("select n from notes").await, [["1"]]);
}

#[tokio::test]
async fn a_client_that_only_writes_is_held_back() {
    let db = Database::new().await;
    let pooler = Setup::new(&db).start().await;
    let mut alice = pooler.wire("alice").await;
    // The pooler answers these itself, with more than it was sent.
    let (megabyte, mut sent) = (sync().bytes.repeat(200_000), 0);
    while timeout(Duration::from_secs(2), alice.send_bytes(&megabyte)).await.is_ok() {
        sent += 1;
        assert!(sent < MEGABYTES / 2, "the pooler took {sent} MB, and could deliver no reply");
    }
    assert_neighbour_is_served(&pooler).await;
}

#[tokio::test]
async fn half_finished_logins_keep_nobody_out_and_are_bounded() {
    let db = Database::new().await;
    let pooler = Setup::new(&db).top("max_pending_logins = 200\nlogin_timeout = \"10min\"").start().await;
    let (mut alice, packet) = (pooler.wire("alice").await, pooler.startup("alice").packet());
    let (usual, mut stalled) = (pooler.descriptors(), Vec::new());
    for sent in [0, packet.len() / 2, packet.len()].into_iter().cycle().take(2000) {
        let mut socket = TcpStream::connect(("127.0.0.1", pooler.port)).await.unwrap();
        socket.write_all(&packet[..sent]).await.unwrap();
        stalled.push(socket);
    }
    assert_neighbour_is_served(&pooler).await;
    assert_eq!(alice.value("select count(*) from orders").await, "10");
    eventually("the oldest are closed", async || pooler.descriptors() <= usual + 205).await;
    drop(stalled);
    eventually("all are closed", async || pooler.descriptors() <= usual + 5).await;
}

#[tokio::test]
async fn an_idle_client_keeps_its_settings_and_statements_across_a_restart_and_a_crash() {
    let cluster = Cluster::new().await;
    let pooler = Setup::new(&Database::on(&cluster).await).start().await;
    let mut alice = pooler.wire("alice").await;
    alice.rows("set work_mem = '7MB'").await;
    alice
        .exchange(&[parse("s", "select count(*), current_setting('work_mem') from orders"), sync()])
        .await
        .rows();
    for crash in [false, true] {
        if crash {
            cluster.crash().await
        } else {
            cluster.stop().await
        }
        cluster.start().await;
        let replies = alice.exchange(&[bind("", "s", &[]), execute("", 0), sync()]).await;
        assert_eq!(replies.rows(), [["10", "7MB"]]);
        assert_eq!(replies.tags(), "2DCZ", "the client is told nothing of it");
    }
}

#[tokio::test]
async fn a_statement_that_may_have_run_is_not_retried() {
    let db = Database::new().await;
    let pooler = Setup::new(&db).start().await;
    let mut alice = pooler.wire("alice").await;
    // A sequence counts attempts, whatever becomes of their transactions.
    alice.send(&[unnamed("select pg_sleep(600 * nextval('tickets'))", &[]), sync()]).await;
    eventually("it runs", async || db.backends("wait_event = 'PgSleep'").await == 1).await;
    db.run("select pg_terminate_backend(pid) from pg_stat_activity where datname = current_database() and usename = 'app'").await;
    assert_eq!(alice.until_closed().await.error().unwrap().code, "57P01");
    assert_neighbour_is_served(&pooler).await;
    assert_eq!(db.value("select last_value from tickets").await, "1");
}
