//! The admin console: its views, its protocol, and who may do what.

use std::process::{Command, Stdio};

use crate::support::message::*;
use crate::support::*;

const MONITOR: &str = "[users.watch]\npassword = \"test-password\"\nmonitor = true";

fn console_url(pooler: &Pooler) -> String {
    pooler.url("admin").replace("/app?", "/landlord?")
}

/// One column of a view.
pub async fn shown(console: &mut Wire, view: &str, column: &str) -> Vec<String> {
    console.query(&format!("show {view}")).await.column(column)
}

pub async fn until_shown(console: &mut Wire, view: &str, column: &str, expected: &[&str]) {
    let what = format!("SHOW {view} has {column} {expected:?}");
    eventually(&what, async || shown(console, view, column).await == expected).await;
}

async fn every_view(console: &mut Wire) -> Vec<String> {
    let mut commands = shown(console, "help", "command").await;
    commands.retain(|command| command.starts_with("SHOW "));
    assert!(commands.len() > 15, "{commands:?}");
    commands.iter().map(|command| command.replace(" [tenant]", "")).collect()
}

#[tokio::test]
async fn views_begin_with_pgbouncers_columns() {
    let sockets = "type user database replication state addr port:i local_addr local_port:i connect_time request_time \
        wait:i wait_us:i close_needed:i ptr link remote_pid:i tls application_name prepared_statements:i id:i";
    let views = [
        (
            "pools",
            "database user cl_active:i cl_waiting:i cl_active_cancel_req:i cl_waiting_cancel_req:i sv_active:i \
             sv_active_cancel:i sv_being_canceled:i sv_idle:i sv_used:i sv_tested:i sv_login:i maxwait:i \
             maxwait_us:i pool_mode load_balance_hosts",
        ),
        (
            "databases",
            "name host port:i database force_user pool_size:i min_pool_size:i reserve_pool_size:i server_lifetime:i \
             pool_mode load_balance_hosts max_connections:i current_connections:i max_client_connections:i \
             current_client_connections:i paused:i disabled:i",
        ),
        (
            "users",
            "name pool_size reserve_pool_size pool_mode max_user_connections:i current_connections:i \
             max_user_client_connections:i current_client_connections:i",
        ),
        (
            "stats",
            "database total_server_assignment_count:n total_xact_count:n total_query_count:n total_received:n \
             total_sent:n total_xact_time:n total_query_time:n total_wait_time:n total_client_parse_count:n \
             total_server_parse_count:n total_bind_count:n avg_server_assignment_count:n avg_xact_count:n \
             avg_query_count:n avg_recv:n avg_sent:n avg_xact_time:n avg_query_time:n avg_wait_time:n \
             avg_client_parse_count:n avg_server_parse_count:n avg_bind_count:n",
        ),
        ("stats_totals", "database server_assignment_count:n xact_count:n query_count:n bytes_received:n"),
        ("clients", sockets),
        ("servers", sockets),
        ("totals", "name value:n"),
        ("lists", "list items:i"),
        ("config", "key value default changeable"),
        ("state", "key value"),
        ("version", "version"),
    ];
    let pooler = Setup::new(&Database::new().await).start().await;
    let mut console = pooler.startup("admin").database("pgbouncer").connect().await.unwrap();
    for (view, columns) in views {
        let column = |word: &str| match word.split_once(':') {
            Some((name, kind)) => (name.to_owned(), if kind == "i" { 23 } else { 1700 }),
            None => (word.to_owned(), 25),
        };
        let expected: Vec<_> = columns.split_whitespace().map(column).collect();
        assert_eq!(console.query(&format!("show {view}")).await.0[0].columns()[..expected.len()], expected);
    }
}

#[tokio::test]
async fn a_driver_reads_every_view_in_binary() {
    let db = Database::new().await;
    db.run("create table leaky (tenant_id int); grant select on leaky to app").await;
    let pooler = Setup::new(&db).start().await;
    let mut alice = pooler.wire("alice").await;
    alice.rows("select 1").await;
    alice.rows("begin; select 1").await;
    let mut console = pooler.console().await;
    until_shown(&mut console, "top", "tenant", &["acme"]).await;
    until_shown(&mut console, "exposures", "relation", &["public.leaky"]).await;

    let driver = connect(&console_url(&pooler)).await;
    driver.batch_execute("SET extra_float_digits = 3; SET application_name = 'a; b'").await.unwrap();
    for view in every_view(&mut console).await {
        let rows = driver.query(&view, &[]).await.unwrap();
        let row = rows.first().unwrap_or_else(|| panic!("{view} is empty"));
        for (index, column) in row.columns().iter().enumerate() {
            let read = match column.type_().name() {
                "text" => row.try_get::<_, Option<&str>>(index).map(drop),
                "int4" => row.try_get::<_, Option<i32>>(index).map(drop),
                "int8" => row.try_get::<_, Option<i64>>(index).map(drop),
                "float8" => row.try_get::<_, Option<f64>>(index).map(drop),
                _ => continue,
            };
            read.unwrap_or_else(|error| panic!("{view}, {}: {error}", column.name()));
        }
    }
    assert_eq!(driver.query_one("SHOW POOLS", &[]).await.unwrap().get::<_, i32>("sv_active"), 1);
}

#[tokio::test]
async fn portals_suspend_and_an_error_skips_to_the_sync() {
    let pooler = Setup::new(&Database::new().await).start().await;
    let mut console = pooler.console().await;
    let paged = [parse("s", "show tenants"), bind("p", "s", &[]), execute("p", 2), execute("p", 2), sync()];
    assert_eq!(console.exchange(&paged).await.tags(), "12DDsDCZ");
    assert_eq!(
        console.exchange(&[unnamed("show nothing", &[]), unnamed("pause", &[]), sync()]).await.tags(),
        "EZ"
    );
    assert_eq!(console.error("pause; shw pools").await.code, "42601");
    assert_eq!(shown(&mut console, "databases", "paused").await, ["0"]);
    assert_eq!(console.query(" ; ").await.tags(), "IZ");

    console.send_bytes(b"Q\x7f\xff\xff\xff").await;
    assert_eq!(console.until_closed().await.error().unwrap().code, "54000");
}

#[tokio::test]
async fn a_monitor_sees_every_view_and_changes_nothing() {
    let pooler = Setup::new(&Database::new().await).more(MONITOR).start().await;
    let mut monitor = pooler.startup("watch").database("landlord").connect().await.unwrap();
    for view in every_view(&mut monitor).await {
        assert!(!format!("{:?}", monitor.rows(&view).await).contains(PASSWORD), "{view} shows a password");
    }
    let changes = "pause; resume; kill app; kill_client 1; disable app; enable app; reconnect; wait_close; reload; \
        set max_clients = 1; shutdown; pause tenant acme; tenant list";
    for change in changes.split("; ") {
        assert_eq!(monitor.error(change).await.code, "42501", "{change}");
        assert_eq!(monitor.exchange(&[unnamed(change, &[]), sync()]).await.error().unwrap().code, "42501");
    }
    assert_eq!(pooler.wire("alice").await.value("select 1").await, "1");
    assert!(pooler.startup("alice").database("landlord").connect().await.is_err());
}

#[tokio::test]
async fn an_admin_who_is_removed_loses_an_open_console() {
    let setup = Setup::new(&Database::new().await);
    let pooler = setup.clone().more(&MONITOR.replace("monitor", "admin")).start().await;
    let mut former = pooler.startup("watch").database("landlord").connect().await.unwrap();
    assert_eq!(former.exchange(&[parse("later", "pause"), sync()]).await.tags(), "1Z");
    pooler.reload(&setup.text()).await;
    assert_eq!(former.error("show pools").await.code, "42501");
    let late = former.exchange(&[bind("", "later", &[]), execute("", 0), sync()]).await;
    assert_eq!(late.error().unwrap().code, "42501");
}

#[tokio::test]
async fn set_applies_at_once_and_is_logged_with_its_author() {
    let pooler = Setup::new(&Database::new().await).top("log_level = \"error\"").start().await;
    let mut console = pooler.console().await;
    let _alice = pooler.wire("alice").await;
    console.rows("SET max_clients = 1").await;
    assert_eq!(pooler.startup("bob").connect().await.err().unwrap().code, "53300");
    pooler.logged("max_clients").await;
    let log = pooler.log();
    assert!(log.lines().any(|line| line.contains("max_clients") && line.contains("user=admin")), "{log}");

    assert!(console.error("SET max_clients = many").await.message.contains("max_clients"));
    assert!(console.error("SET workers = 2").await.message.contains("restart"));
    console.error("SET databases.app.url = 'mysql://app:hunter2@db'").await;
    assert!(!pooler.log().contains("hunter2"));
}

#[tokio::test]
async fn activity_tells_who_holds_a_server_and_why_another_waits() {
    let pooler = Setup::new(&Database::new().await).tier("max_connections = 1").start().await;
    let (mut holder, mut waiter) = (pooler.wire("alice").await, pooler.wire("alice").await);
    holder.rows("create temp table scratch ()").await;
    let pid = holder.value("select pg_backend_pid()").await;
    waiter.send(&[query("select 1")]).await;

    let mut console = pooler.console().await;
    until_shown(&mut console, "activity acme", "state", &["pinned", "waiting"]).await;
    assert_eq!(shown(&mut console, "activity", "backend_pid").await[0], pid);
    let reasons = shown(&mut console, "activity", "reason").await;
    assert!(reasons[0].contains("temp") && reasons[1] == "own cap", "{reasons:?}");
    assert_eq!(shown(&mut console, "servers", "remote_pid").await, [pid]);
    assert_eq!(shown(&mut console, "tenants", "cl_waiting").await, ["1", "0", "0"]);
    assert_eq!(shown(&mut console, "pools", "cl_waiting").await, ["1"]);

    let id = &shown(&mut console, "activity", "id").await[0];
    console.rows(&format!("KILL_CLIENT {id}")).await;
    assert_eq!(holder.until_closed().await.error().unwrap().code, "57P01");
    assert_eq!(waiter.ready().await.rows(), [["1"]]);
    assert_eq!(console.error("KILL_CLIENT 999999").await.code, "42704");
}

#[tokio::test]
async fn activity_tells_that_a_held_tenant_waits() {
    let config = Setup::new(&Database::new().await).text();
    let pooler = Pooler::start(&config).await;
    let mut alice = pooler.wire("alice").await;
    pooler.reload(&config.replace("[tenants.acme]", "[tenants.acme]\nstatus = 'held'")).await;
    alice.send(&[query("select count(*) from orders")]).await;
    until_shown(&mut pooler.console().await, "activity", "reason", &["paused"]).await;
}

#[tokio::test]
async fn usage_counts_what_each_tenant_did_and_top_flags_the_heaviest() {
    let pooler = Setup::new(&Database::new().await).start().await;
    let (mut alice, mut bob) = (pooler.wire("alice").await, pooler.wire("bob").await);
    bob.rows("select generate_series(1, 7)").await;
    bob.rows("begin").await;
    bob.rows("select 1").await;
    bob.rows("commit").await;
    bob.error("select 1 / 0").await;
    alice.rows("select pg_sleep(3)").await;

    let mut console = pooler.console().await;
    until_shown(&mut console, "usage", "transactions", &["1", "3"]).await;
    assert_eq!(shown(&mut console, "usage globex", "rows").await, ["8"]);
    assert_eq!(shown(&mut console, "usage globex", "errors").await, ["1"]);
    for column in ["server_ms", "p99_ms"] {
        assert!(shown(&mut console, "usage acme", column).await[0].parse::<f64>().unwrap() >= 3000.0);
    }
    assert_eq!(shown(&mut console, "stats", "total_xact_count").await, ["4"]);
    until_shown(&mut console, "top", "tenant", &["acme", "globex"]).await;
    assert_eq!(shown(&mut console, "top", "noisy").await, ["no", "no"], "nobody has had to wait");
}

#[tokio::test]
async fn top_shows_a_tenant_whose_query_is_still_running() {
    let pooler = Setup::new(&Database::new().await).start().await;
    let (mut alice, mut console) = (pooler.wire("alice").await, pooler.console().await);
    pooler.wire("bob").await.rows("select 1").await;
    alice.send(&[query("select pg_sleep(600)")]).await;
    until_shown(&mut console, "top", "tenant", &["acme", "globex"]).await;
    alice.cancel().await;
}

#[tokio::test]
async fn debians_pgbouncer_exporter_works_unchanged() {
    let pooler = Setup::new(&Database::new().await).size(7).more(MONITOR).start().await;
    let mut alice = pooler.wire("alice").await;
    alice.rows("select 1").await;
    until_shown(&mut pooler.console().await, "usage", "statements", &["1"]).await;

    let port = free_port();
    let mut exporter = Command::new("prometheus-pgbouncer-exporter");
    exporter.args(["--host=127.0.0.1", "--pgbouncer-host=127.0.0.1", "--pgbouncer-user=watch"]);
    exporter.args([format!("--port={port}"), format!("--pgbouncer-port={}", pooler.port)]);
    exporter.env("PGPASSWORD", PASSWORD).stderr(Stdio::null());
    let exporter = tokio::process::Command::from(exporter).kill_on_drop(true).spawn();
    let _exporter = exporter.expect("prometheus-pgbouncer-exporter is installed");
    crate::http::until_listening(port).await;

    let metrics = crate::http::get(port, "/metrics").await.body;
    for line in [
        r#"pgbouncer_requests_total{database="app"} 1.0"#,
        r#"pgbouncer_active_clients{database="app",user="app"} 1.0"#,
        "pgbouncer_used_clients 1.0",
    ] {
        assert!(metrics.contains(line), "{line} is missing from {metrics}");
    }
    assert!(metrics.lines().any(|line| line.starts_with("pgbouncer_pool_size") && line.ends_with(" 7.0")));
}

#[tokio::test]
async fn psql_runs_a_script() {
    let pooler = Setup::new(&Database::new().await).start().await;
    let script = pooler.dir().join("script.sql");
    std::fs::write(&script, "-- tiers\r\nshow tiers;\r\nRELOAD;\r\n").unwrap();
    let mut psql = Command::new(pg_tool("psql"));
    let output =
        run(psql.args(["-XAt", "-vON_ERROR_STOP=1", "-f"]).arg(script).arg(console_url(&pooler))).await;
    assert_eq!(output.stderr, "");
    assert!(output.stdout.starts_with("standard|3|") && output.stdout.ends_with("RELOAD\n"), "{output:?}");
}
