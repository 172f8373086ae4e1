//! The verdict on each pool, a tenant's statements, and the page that shows them.

mod browser;
mod page;

use futures_util::future::{join_all, select_all};
use serde_json::{Value, json};

use crate::caps::{COUNT, holding, queued};
use crate::console::{shown, until_shown};
use crate::http::{get, get_as, with_http};
use crate::support::message::{query, sync, unnamed};
use crate::support::*;

const PATIENT: &str = "max_connections = 50\nqueue_timeout = '10m'";

async fn status(port: u16, parameters: &str) -> Value {
    let page = get_as(port, &format!("/status.json?{parameters}"), "admin", PASSWORD).await;
    serde_json::from_str(&page.body).unwrap()
}

/// The gravest pool, once it has this headline.
async fn until_headline(port: u16, headline: &str) -> Value {
    let mut pool = Value::Null;
    eventually(headline, async || {
        pool = status(port, "").await["databases"][0].take();
        pool["headline"] == headline
    })
    .await;
    pool
}

#[track_caller]
fn assert_says(pool: &Value, text: &str) {
    assert!(pool["details"].to_string().contains(text), "{pool}");
}

/// Keeps so many clients of a user busy with statements of this length, for as long as it is polled.
async fn load(pooler: &Pooler, user: &str, clients: usize, seconds: f64) {
    let sql = format!("select pg_sleep({seconds})");
    let client = async || {
        let mut client = pooler.wire(user).await;
        loop {
            client.rows(&sql).await;
        }
    };
    select_all((0..clients).map(|_| Box::pin(client()))).await;
}

#[tokio::test]
async fn a_surge_is_blamed_on_its_tenant_and_not_on_a_steady_one_and_then_is_past() {
    let (pooler, port) = with_http(Setup::new(&Database::new().await).size(8).tier(PATIENT), "").await;
    let mut console = pooler.console().await;
    let mut steady = holding(&pooler, "bob").await;
    steady.rows("select pg_sleep(2)").await;
    assert_eq!(shown(&mut console, "top globex", "noisy").await, ["no"], "it has all the server time so far");

    let _first = holding(&pooler, "carol").await;
    let observe = async {
        until_shown(&mut console, "top acme", "sv_active", &["5"]).await;
        let _second = holding(&pooler, "carol").await;
        let observe = async {
            let pool = until_headline(port, "acme is the noisy neighbour in app").await;
            assert_says(&pool, "initech waited up to");
            until_shown(&mut console, "top acme", "noisy", &["yes"]).await;
            assert_eq!(shown(&mut console, "top globex", "noisy").await, ["no"]);
            let noisy = r#"landlord_tenant_noisy{database="app",tenant="acme"} 1"#;
            eventually("the alert's metric agrees", async || {
                get(port, "/metrics").await.body.contains(noisy)
            })
            .await;
        };
        tokio::select! {
            () = observe => {}
            () = load(&pooler, "carol", 1, 0.01) => unreachable!(),
        }
    };
    tokio::select! {
        () = observe => {}
        () = load(&pooler, "alice", 5, 30.0) => unreachable!(),
    }
    let pool = until_headline(port, "No queue in app").await;
    assert!(pool["past"].as_str().unwrap().contains("a surge of acme ended"), "{pool}");
    assert!(shown(&mut console, "top", "noisy").await.iter().all(|noisy| noisy == "no"));
}

#[tokio::test]
async fn a_surge_that_holds_up_nobody_else_is_not_blamed() {
    let (pooler, port) = with_http(Setup::new(&Database::new().await).size(6).tier(PATIENT), "").await;
    let observe = async {
        assert_says(&until_headline(port, "app is full").await, "acme has");
        assert_eq!(shown(&mut pooler.console().await, "top acme", "noisy").await, ["no"]);
    };
    tokio::select! {
        () = observe => {}
        () = load(&pooler, "alice", 20, 0.05) => unreachable!(),
    }
}

#[tokio::test]
async fn two_noisy_tenants_a_pause_and_an_outage_are_each_said_as_such() {
    let db = Database::on(&Cluster::new().await).await;
    let (pooler, port) = with_http(Setup::new(&db).size(7).tier(PATIENT), "").await;
    let mut console = pooler.console().await;
    let mut holders = Vec::new();
    for user in ["alice", "bob", "alice", "bob", "alice", "bob", "carol"] {
        holders.push(holding(&pooler, user).await);
    }
    let waiter = queued(&pooler, "carol", COUNT).await;
    let pool = until_headline(port, "acme and globex are noisy neighbours in app").await;
    assert_says(&pool, "initech has 1 client waiting for the database's cap");
    drop((holders, waiter));

    let mut client = pooler.wire("carol").await;
    console.rows("PAUSE").await;
    client.send(&[query(COUNT)]).await;
    until_shown(&mut console, "top initech", "wait_reason", &["paused"]).await;
    assert_says(&until_headline(port, "app is paused").await, "waiting for a pause to end");

    db.cluster.stop().await;
    console.rows("RESUME").await;
    until_shown(&mut console, "top initech", "wait_reason", &["outage"]).await;
    assert_says(&until_headline(port, "app cannot be reached").await, "waiting for an outage to end");
}

#[tokio::test]
async fn those_that_wait_are_listed_with_their_reason_however_many_are_busier() {
    let busy: String =
        (0..25).map(|n| format!("[tenants.busy{n}]\nid = '{}'\ntier = 'standard'\n", n + 10)).collect();
    let setup = Setup::new(&Database::new().await).size(9).tier("max_connections = 1\nqueue_timeout = '10m'");
    let text = format!("{busy}[users.api]\npassword = '{PASSWORD}'\ntenants = ['*']");
    let (pooler, port) = with_http(setup.more(&text), "").await;
    let work = async |n| pooler.wire(&format!("api.busy{n}")).await.rows("select pg_sleep(0.05)").await;
    join_all((0..25).map(work)).await;
    let mut console = pooler.console().await;
    console.rows("SET tiers.standard.rate = '1/min'; SET tiers.standard.on_rate = delay").await;
    pooler.wire("bob").await.rows(COUNT).await;
    let _delayed = queued(&pooler, "bob", COUNT).await;

    let pool = until_headline(port, "Some clients wait in app, but not for its cap").await;
    assert_says(&pool, "globex has 1 client waiting for its rate");
    eventually("the rest are counted", async || status(port, "").await["tenants_left_out"] == 5).await;
    eventually("it comes first", async || status(port, "").await["tenants"][0]["name"] == "globex").await;
    let first = status(port, "").await["tenants"][0].take();
    assert_eq!(first["wait_reason"], "rate");
    let found = status(port, "search=BUSY").await;
    assert_eq!((found["tenants"].as_array().unwrap().len(), &found["tenants_left_out"]), (20, &json!(5)));
    assert_eq!(status(port, "search=nitec").await["tenants"][0]["name"], "initech", "though it is idle");
}

#[tokio::test]
async fn statements_are_kept_by_tenant_with_no_value_in_them() {
    let pooler = Setup::new(&Database::new().await).start().await;
    let (mut web, mut console) = (pooler.wire("web").await, pooler.console().await);
    for n in 0..3 {
        web.rows("begin; set local app.tenant_id = '1'").await;
        web.rows(&format!("select pg_sleep(0.1), 'secret-{n}', $x$secret$x$ /* secret */")).await;
        web.exchange(&[unnamed("select $1::text", &["secret"]), sync()]).await;
        web.rows("commit").await;
    }
    let mut bob = pooler.wire("bob").await;
    bob.rows("select count(*) from orders; select max(id) from orders").await;
    for wrong in
        ["select 1 / 0", "select 'O'secret x'", "select \"secret\"", "select 1 / 0; table \"secret\""]
    {
        bob.error(wrong).await;
    }

    let acme = console.query("show statements acme").await;
    assert_eq!(acme.column("calls"), ["3", "3"], "{acme:?}");
    assert!(acme.column("statement")[0].starts_with("select pg_sleep(?)"), "{acme:?}");
    assert!(acme.column("server_ms")[0].parse::<f64>().unwrap() >= 300.0);
    assert_eq!(shown(&mut console, "statements globex", "calls").await, ["1"; 3]);
    assert!(!format!("{:?}", console.rows("show statements").await).contains("secret"));
}

#[tokio::test]
async fn a_statement_is_one_whatever_the_length_of_its_lists() {
    let pooler = Setup::new(&Database::new().await).start().await;
    let mut alice = pooler.wire("alice").await;
    for length in 1..=30 {
        let list: Vec<_> = (1..=length).map(|n| format!("${n}")).collect();
        let sql = format!("select id from orders where id in ({}) limit ${}", list.join(", "), length + 1);
        alice.exchange(&[unnamed(&sql, &vec!["1"; length + 1]), sync()]).await;
    }
    let listed = pooler.console().await.query("show statements").await;
    assert_eq!(listed.column("statement"), ["select id from orders where id in (…) limit $2"]);
    assert_eq!(listed.column("calls"), ["30"]);
}

#[tokio::test]
async fn the_clients_of_a_held_tenant_are_in_the_verdict() {
    let more = "[tenants.moving]\nid = '9'\ntier = 'standard'\nstatus = 'held'";
    let dora = format!("[users.dora]\npassword = '{PASSWORD}'\ntenant = 'moving'");
    let setup = Setup::new(&Database::new().await).tier(PATIENT).more(&format!("{more}\n{dora}"));
    let (pooler, port) = with_http(setup, "").await;
    let _waiter = queued(&pooler, "dora", COUNT).await;
    let pool = until_headline(port, "Some clients wait in app, but not for its cap").await;
    assert_says(&pool, "moving has 1 client waiting for a pause to end");
}

#[tokio::test]
async fn a_noisy_direct_user_reaches_the_alert() {
    let user = format!("[users.migrator]\npassword = '{PASSWORD}'\ndirect = true");
    let (pooler, port) =
        with_http(Setup::new(&Database::new().await).size(2).tier(PATIENT).more(&user), "").await;
    let _holders = (holding(&pooler, "migrator").await, holding(&pooler, "migrator").await);
    let _waiter = queued(&pooler, "alice", COUNT).await;
    until_headline(port, "user migrator is the noisy neighbour in app").await;
    let noisy = r#"landlord_tenant_noisy{database="app",tenant="user migrator"} 1"#;
    assert!(get(port, "/metrics").await.body.contains(noisy));
}
