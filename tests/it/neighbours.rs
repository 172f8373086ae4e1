//! What one or two tenants can take from the others: servers, places for clients, and the log.

use std::process::Stdio;

use futures_util::future::join_all;
use rustix::process::{Pid, Signal, kill_process};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

use crate::caps::{COUNT, holding};
use crate::support::*;

/// Each user sends `sql` on `each` connections. Returns when all of them run or wait.
async fn crowd(pooler: &Pooler, users: &[&str], each: usize, sql: &str) -> Vec<Wire> {
    let logins = users.iter().flat_map(|user| vec![*user; each]).map(|user| pooler.wire(user));
    let (mut clients, mut console) = (join_all(logins).await, pooler.console().await);
    for client in &mut clients {
        client.send(&[message::query(sql)]).await;
    }
    eventually("all run or wait", async || console.rows("show activity").await.len() == clients.len()).await;
    clients
}

#[tokio::test]
async fn a_third_tenant_is_served_whatever_two_others_do() {
    let db = Database::new().await;
    for (size, sql) in
        [(20, "begin; select 1"), (3, "create temp table mine ()"), (8, "select pg_sleep(600)")]
    {
        let mut pooler = Setup::new(&db).size(size).tier("").start().await;
        let mut carol = pooler.wire("carol").await;
        let _greedy = crowd(&pooler, &["alice", "bob"], 10, sql).await;
        assert_eq!(carol.value(COUNT).await, "30", "{sql}");
        pooler.signal(Signal::QUIT);
        pooler.exited().await;
    }
}

#[tokio::test]
async fn a_lone_tenant_gets_every_server() {
    let db = Database::new().await;
    for user in ["alice", "web.acme"] {
        let pooler = Setup::new(&db).size(4).start().await;
        let mut holders = join_all([user; 4].map(|user| holding(&pooler, user))).await;
        assert_eq!(holders[3].value(COUNT).await, "10");
    }
}

#[tokio::test]
async fn one_tenant_cannot_take_all_of_max_clients() {
    let pooler = Setup::new(&Database::new().await).top("max_clients = 20").start().await;
    let startup = pooler.startup("alice");
    let (inside, outside): (Vec<_>, Vec<_>) =
        join_all((0..25).map(|_| startup.connect())).await.into_iter().partition(Result::is_ok);
    assert_eq!(inside.len(), 18);
    assert!(outside.into_iter().all(|refused| refused.unwrap_err().code == "53300"));
    assert_eq!(pooler.startup("web.acme").connect().await.unwrap_err().code, "53300");
    let (mut bob, mut carol) = (pooler.wire("bob").await, pooler.wire("carol").await);
    assert_eq!([bob.value(COUNT).await, carol.value(COUNT).await], ["20", "30"]);
}

#[tokio::test]
async fn a_pinned_server_is_billed_while_its_client_is_idle() {
    let pooler = Setup::new(&Database::new().await).tier("monthly_server_time = '2s'").start().await;
    let (mut pinned, mut other) = (pooler.wire("alice").await, pooler.wire("alice").await);
    pinned.rows("create temp table mine ()").await;
    let used_up = async || other.value("show landlord.limits").await.contains("\"quota_used_up\":true");
    eventually("the quota is used up", used_up).await;
    assert_eq!(pinned.error(COUNT).await.code, "53400");
}

#[tokio::test]
async fn the_lines_that_a_client_causes_are_limited_and_counted() {
    let pooler = Setup::new(&Database::new().await).top("slow_query = '1ms'").start().await;
    let mut alice = pooler.wire("alice").await;
    alice.send(&vec![message::query("select pg_sleep(0.001)"); 1000]).await;
    for _ in 0..1000 {
        alice.ready().await;
    }
    let count = |line: &str| match line.split_once("lines=") {
        Some((_, rest)) => rest.split(' ').next().unwrap().parse().unwrap(),
        None => usize::from(line.contains("slow query")),
    };
    eventually("all are accounted for", async || pooler.log().lines().map(count).sum::<usize>() == 1000)
        .await;
    assert!(pooler.log().contains("like=\"slow query\""));
}

#[tokio::test]
async fn a_log_that_nobody_reads_stops_nothing() {
    let (db, http) = (Database::new().await, free_port());
    let pooler =
        Pooler::prepare(&Setup::new(&db).more(&format!("[http]\nlisten = '127.0.0.1:{http}'")).text());
    let mut command = tokio::process::Command::from(landlord());
    command.args(["serve", "--config"]).arg(pooler.config_path()).stderr(Stdio::piped());
    let mut process = command.kill_on_drop(true).spawn().unwrap();
    eventually("it listens", async || TcpStream::connect(("127.0.0.1", pooler.port)).await.is_ok()).await;
    let get = async |path: &str| {
        let (mut stream, mut page) = (TcpStream::connect(("127.0.0.1", http)).await.unwrap(), String::new());
        stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).await.unwrap();
        within("the page", stream.read_to_string(&mut page)).await.unwrap();
        page
    };
    // Every console command is logged.
    let (mut console, commands) = (pooler.console().await, "RESUME;".repeat(50));
    let mut flood = async || {
        for _ in 0..500 {
            console.query(&commands).await;
        }
    };

    flood().await;
    assert_eq!(pooler.wire("bob").await.value(COUNT).await, "20");
    assert!(get("/healthz").await.contains(" 200 "));
    assert!(!get("/metrics").await.contains("landlord_log_lines_lost_total 0\n"));
    let mut lines = BufReader::new(process.stderr.take().unwrap()).lines();
    while !within("a line", lines.next_line()).await.unwrap().unwrap().contains("log lines were dropped") {}

    flood().await;
    kill_process(Pid::from_raw(process.id().unwrap() as i32).unwrap(), Signal::TERM).unwrap();
    assert!(within("the exit", process.wait()).await.unwrap().success());
}
