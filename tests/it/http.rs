//! The HTTP listener: probes, metrics and the status page.

use std::process::Command;

use base64::prelude::*;
use rustix::process::Signal;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::console::until_shown;
use crate::support::*;

pub struct Response {
    pub status: u16,
    pub body: String,
}

pub async fn until_listening(port: u16) {
    eventually("the HTTP port is open", async || TcpStream::connect(("127.0.0.1", port)).await.is_ok()).await;
}

/// The status is 0 where there was no answer.
async fn request(port: u16, head: &str) -> Response {
    let mut text = String::new();
    if let Ok(mut stream) = TcpStream::connect(("127.0.0.1", port)).await {
        let _ = stream.write_all(format!("{head}\r\n\r\n").as_bytes()).await;
        let _ = within("an HTTP response", stream.read_to_string(&mut text)).await;
    }
    let status = text.split(' ').nth(1).map_or(0, |code| code.parse().unwrap());
    Response { status, body: text.split_once("\r\n\r\n").unwrap_or_default().1.to_owned() }
}

pub async fn get(port: u16, path: &str) -> Response {
    request(port, &format!("GET {path} HTTP/1.0")).await
}

pub async fn get_as(port: u16, path: &str, user: &str, password: &str) -> Response {
    let credentials = BASE64_STANDARD.encode(format!("{user}:{password}"));
    request(port, &format!("GET {path} HTTP/1.0\r\nAuthorization: Basic {credentials}")).await
}

async fn until_status(port: u16, path: &str, status: u16) {
    eventually(&format!("{path} gives {status}"), async || get(port, path).await.status == status).await;
}

/// Starts `setup` with an HTTP listener that has these further keys.
pub async fn with_http(setup: Setup, keys: &str) -> (Pooler, u16) {
    let port = free_port();
    let pooler = setup.more(&format!("[http]\nlisten = \"127.0.0.1:{port}\"\n{keys}")).start().await;
    until_listening(port).await;
    (pooler, port)
}

/// A database that nobody uses, under a name that is awkward in labels and in HTML.
pub fn awkward_database(db: &Database) -> String {
    format!("[databases.'<img src=x>\"\\']\nurl = \"{}\"", db.url("app"))
}

fn monitoring(file: &str) -> String {
    format!("{}/monitoring/{file}", env!("CARGO_MANIFEST_DIR"))
}

#[tokio::test]
async fn readiness_follows_postgres_and_liveness_does_not() {
    let db = Database::on(&Cluster::new().await).await;
    db.cluster.stop().await;
    let (_pooler, port) = with_http(Setup::new(&db), "").await;
    assert_eq!(get(port, "/healthz").await.status, 200);
    assert_eq!(get(port, "/readyz").await.status, 503);
    db.cluster.start().await;
    until_status(port, "/readyz", 200).await;
    assert_eq!(get(port, "/nothing").await.status, 404);
    assert_eq!(request(port, "POST /healthz HTTP/1.0").await.status, 405);
}

#[tokio::test]
async fn a_database_that_refuses_the_poolers_login_is_down_until_it_relents() {
    let db = Database::new().await;
    let (pooler, port) = with_http(Setup::new(&db), "").await;
    until_status(port, "/readyz", 200).await;
    db.run(&format!("revoke connect on database {} from public, app", db.name)).await;
    pooler.console().await.rows("RECONNECT").await;
    eventually("a client is refused", async || match pooler.startup("alice").connect().await {
        Ok(mut alice) => alice.query("select count(*) from orders").await.error().is_some(),
        Err(_) => true,
    })
    .await;
    until_status(port, "/readyz", 503).await;
    assert!(get(port, "/metrics").await.body.contains("landlord_database_up{database=\"app\"} 0"));
    db.run(&format!("grant connect on database {} to public", db.name)).await;
    until_status(port, "/readyz", 200).await;
}

#[tokio::test]
async fn a_pooler_of_direct_users_is_ready_before_its_first_client() {
    let (db, port) = (Database::new().await, free_port());
    let _pooler = Pooler::start(&format!(
        "[databases.app]\nurl = 'postgres://127.0.0.1:{}/{}'\n[http]\nlisten = '127.0.0.1:{port}'\n\
         [users.app]\npassword = '{PASSWORD}'\ndirect = true",
        db.cluster.port, db.name
    ))
    .await;
    until_status(port, "/readyz", 200).await;
}

#[tokio::test]
async fn a_draining_pooler_is_alive_but_not_ready_until_a_successor_takes_its_probes() {
    let (mut old, port) =
        with_http(Setup::new(&Database::new().await).top("shutdown_timeout = \"10m\""), "").await;
    let mut alice = old.wire("alice").await;
    alice.rows("begin; select 1").await;
    old.signal(Signal::TERM);
    until_status(port, "/readyz", 503).await;
    assert_eq!(get(port, "/healthz").await.status, 200);

    let _new = crate::operations::successor(&old).await;
    until_status(port, "/readyz", 200).await;
    assert!(old.is_running());
}

#[tokio::test]
async fn metrics_are_clean_and_name_only_the_busiest_tenants() {
    let db = Database::new().await;
    let (pooler, port) =
        with_http(Setup::new(&db).more(&awkward_database(&db)), "max_tenant_labels = 1").await;
    pooler.wire("bob").await.rows("select 1").await;
    pooler.wire("alice").await.rows("select pg_sleep(2)").await;
    until_shown(&mut pooler.console().await, "top", "tenant", &["acme", "globex"]).await;

    let metrics = get(port, "/metrics").await.body;
    for line in [
        r#"landlord_transactions_total{database="app"} 2"#,
        r#"landlord_tenant_transactions_total{database="app",tenant="acme"} 1"#,
        r#"landlord_tenant_transaction_duration_seconds_bucket{database="app",tenant="acme",le="1"} 0"#,
        r#"landlord_tenant_transaction_duration_seconds_bucket{database="app",tenant="acme",le="60"} 1"#,
    ] {
        assert!(metrics.lines().any(|found| found == line), "{line} is missing from {metrics}");
    }
    assert!(!metrics.contains("globex"));
    let saved = pooler.dir().join("metrics");
    std::fs::write(&saved, &metrics).unwrap();
    run(Command::new("sh").args(["-c", "promtool check metrics <\"$0\""]).arg(saved)).await.success();
}

#[tokio::test]
async fn the_alerts_and_the_dashboard_are_valid_and_use_metrics_that_exist() {
    let (pooler, port) = with_http(Setup::new(&Database::new().await), "").await;
    let metrics = get(port, "/metrics").await.body;
    let [alerts, dashboard] = ["alerts.yml", "grafana-dashboard.json"]
        .map(|file| std::fs::read_to_string(monitoring(file)).unwrap());
    let words = [&alerts, &dashboard].map(|text| text.split(|c: char| !c.is_alphanumeric() && c != '_'));
    for name in words.into_iter().flatten().filter(|word| word.starts_with("landlord_")) {
        assert!(metrics.contains(&format!("# TYPE {} ", name.trim_end_matches("_bucket"))), "{name}");
    }
    run(Command::new("promtool").args(["test", "rules", &monitoring("alerts.test.yml")])).await.success();

    // promtool checks a panel's query when it is dressed as a recording rule.
    let dashboard: serde_json::Value =
        serde_json::from_str(&dashboard.replace("$__rate_interval", "5m")).unwrap();
    let targets =
        dashboard["panels"].as_array().unwrap().iter().flat_map(|panel| panel["targets"].as_array().unwrap());
    let rules: Vec<_> =
        targets.map(|target| serde_json::json!({ "record": "panel", "expr": target["expr"] })).collect();
    let file = pooler.dir().join("panels.yml");
    std::fs::write(
        &file,
        serde_json::json!({ "groups": [{ "name": "panels", "rules": rules }] }).to_string(),
    )
    .unwrap();
    run(Command::new("promtool").args(["check", "rules", "--lint=none"]).arg(file)).await.success();
}

#[tokio::test]
async fn the_status_page_is_for_console_users_only() {
    let monitor = "[users.watch]\npassword = \"pass:wörd\"\nmonitor = true";
    let (_pooler, port) = with_http(Setup::new(&Database::new().await).more(monitor), "").await;
    for path in ["/", "/status.json"] {
        assert_eq!(get_as(port, path, "admin", PASSWORD).await.status, 200);
        assert_eq!(get_as(port, path, "watch", "pass:wörd").await.status, 200);
    }
    assert_eq!(get(port, "/").await.status, 401);
    assert_eq!(get(port, "/status.json").await.status, 401);
    assert_eq!(request(port, "GET / HTTP/1.0\r\nAuthorization: Basic ???").await.status, 401);
    for (user, password) in [("alice", PASSWORD), ("nobody", PASSWORD), ("admin", "wrong")] {
        assert_eq!(get_as(port, "/status.json", user, password).await.status, 401, "{user}");
    }
}
