//! URLs that do not lead straight to PostgreSQL: a transaction pooler is refused, and a 1:1 proxy works.

mod middlemen;

use std::sync::atomic::Ordering;

use self::middlemen::{Choice, PgBouncer, mock_pooler, tcp_proxy, through};
use crate::support::*;

const CAUSE: &str = "transaction pooler";
const ORDERS: &str = "select count(*) from orders";
const TRANSACTION_MODE: &str = "pool_mode = transaction";

/// The standard config, with the database behind `url`.
fn config(db: &Database, url: &str) -> String {
    Setup::new(db).size(3).text().replace(&db.url("app"), url)
}

/// The severity and object of each `transaction-pooler` finding.
async fn reported(pooler: &Pooler) -> Vec<(String, String)> {
    let outcome = pooler.command(&["check", "--json"]).await;
    assert_ne!(outcome.code, Some(2), "{outcome:?}");
    let report: serde_json::Value = serde_json::from_str(&outcome.stdout).unwrap();
    let findings =
        report["audits"].as_array().unwrap().iter().flat_map(|a| a["findings"].as_array().unwrap());
    let text = |value: &serde_json::Value| value.as_str().unwrap().to_owned();
    let pooled = findings.filter(|finding| finding["kind"] == "transaction-pooler");
    pooled.map(|finding| (text(&finding["severity"]), text(&finding["object"]))).collect()
}

async fn is_refused(pooler: &Pooler, user: &str) {
    let error = pooler.startup(user).connect().await.unwrap_err();
    assert!(error.code == "08006" && error.message.contains(CAUSE), "{error:?}");
}

async fn refuses_tenants(db: &Database, url: &str) {
    let mut pooler = Pooler::prepare(&config(db, url));
    let found = reported(&pooler).await;
    assert!(matches!(&found[..], [(severity, _)] if severity == "grave"), "{found:?}");
    pooler.serve().await;
    is_refused(&pooler, "alice").await;
    is_refused(&pooler, "web").await;
    pooler.logged(CAUSE).await;
}

/// Opens a server for each of `users` at once, and returns the clients, each in its transaction.
async fn serves(pooler: &Pooler, users: &[(&str, &str)]) -> Vec<Wire> {
    let mut clients = Vec::new();
    for (user, orders) in users {
        let mut client = pooler.wire(user).await;
        client.rows("begin").await;
        assert_eq!(client.value(ORDERS).await, *orders);
        clients.push(client);
    }
    clients
}

const EVERYONE: &[(&str, &str)] = &[("alice", "10"), ("bob", "20"), ("carol", "30")];

#[tokio::test]
async fn pgbouncer_is_refused_in_transaction_and_statement_mode() {
    let db = Database::new().await;
    for mode in ["transaction", "statement"] {
        for (size, more) in
            [(1, ""), (3, ""), (3, "server_round_robin = 1"), (3, "server_reset_query_always = 1")]
        {
            let settings = format!("pool_mode = {mode}\ndefault_pool_size = {size}\n{more}");
            let bouncer = PgBouncer::start(&db, &settings).await;
            let url = through(bouncer.port, &db, "app");
            let fill = async || connect(&url).await.run("select pg_sleep(0.1)").await;
            tokio::join!(fill(), fill(), fill());
            refuses_tenants(&db, &url).await;
        }
    }
}

#[tokio::test]
async fn a_pooler_that_passes_a_real_key_through_is_refused() {
    let db = Database::new().await;
    for choice in [Choice::LastUsed, Choice::LongestIdle] {
        for size in [1, 2, 5] {
            refuses_tenants(&db, &through(mock_pooler(&db, size, choice).await, &db, "app")).await;
        }
    }
}

#[tokio::test]
async fn another_landlord_is_a_transaction_pooler_unless_in_session_mode() {
    let db = Database::new().await;
    let setup = Setup::new(&db).more(&format!("[users.app]\npassword = \"{PASSWORD}\"\ndirect = true"));
    for size in [1, 4] {
        let upstream = setup.clone().size(size).database(&format!("min_connections = {size}")).start().await;
        for user in ["app", "alice", "web"] {
            refuses_tenants(&db, &upstream.url(user)).await;
        }
    }
    let upstream = setup.size(5).database("pool_mode = \"session\"").start().await;
    assert_eq!(reported(&Pooler::prepare(&config(&db, &upstream.url("app")))).await, []);
}

#[tokio::test]
async fn a_tcp_proxy_works_and_is_compared_once() {
    let db = Database::new().await;
    let (port, connections) = tcp_proxy(db.cluster.port).await;
    let pooler = Pooler::start(&config(&db, &through(port, &db, "app"))).await;
    let _clients = serves(&pooler, EVERYONE).await;
    // Three servers, the audit's connection, the watcher's, one to compare with, and perhaps a check of the role.
    assert!(connections.load(Ordering::Relaxed) <= 7, "{connections:?}");
    assert_eq!(reported(&pooler).await, []);
}

#[tokio::test]
async fn a_tcp_proxy_works_with_no_room_for_a_second_connection() {
    let db = Database::new().await;
    db.run(&format!("alter database {} connection limit 1", db.name)).await;
    let (port, _) = tcp_proxy(db.cluster.port).await;
    serves(&Pooler::start(&config(&db, &through(port, &db, "app"))).await, &EVERYONE[..1]).await;
}

#[tokio::test]
async fn a_session_pooler_works_even_when_full_until_it_changes_its_mode() {
    let db = Database::new().await;
    for size in [1, 3] {
        let bouncer =
            PgBouncer::start(&db, &format!("pool_mode = session\ndefault_pool_size = {size}")).await;
        let port = bouncer.port;
        let mut pooler = Pooler::prepare(&config(&db, &through(port, &db, "app")));
        assert_eq!(reported(&pooler).await, []);
        pooler.serve().await;
        for mut client in serves(&pooler, &EVERYONE[..size]).await {
            client.rows("commit").await;
        }
        let mut client = pooler.wire("alice").await;
        bouncer.stop().await;
        let _bouncer = PgBouncer::start_on(port, &db, TRANSACTION_MODE).await;
        assert!(client.error(ORDERS).await.message.contains(CAUSE));
    }
}

#[tokio::test]
async fn only_the_tenants_behind_the_pooler_are_refused() {
    let (db, own) = (Database::new().await, Database::new().await);
    let bouncer = PgBouncer::start(&db, TRANSACTION_MODE).await;
    let (stamp, own) = (through(bouncer.port, &db, "app"), through(bouncer.port, &own, "app"));
    let setup = Setup::new(&db).more(&format!("[databases.app.stamps.far]\nurl = \"{stamp}\""));
    let text = (setup.text())
        .replace("[tenants.globex]\n", "[tenants.globex]\nstamp = \"far\"\n")
        .replace("[tenants.initech]\n", &format!("[tenants.initech]\nurl = \"{own}\"\n"));
    let pooler = Pooler::start(&text).await;
    is_refused(&pooler, "bob").await;
    is_refused(&pooler, "carol").await;
    serves(&pooler, &EVERYONE[..1]).await;
    assert_eq!(reported(&pooler).await.len(), 2);
}

#[tokio::test]
async fn a_replica_behind_a_pooler_gets_no_reads() {
    let db = Database::on(&Cluster::new().await).await;
    let replica = Database { cluster: db.cluster.replica().await, name: db.name.clone() };
    let bouncer = PgBouncer::start(&replica, TRANSACTION_MODE).await;
    let replicas = format!("replicas = [\"{}\"]", through(bouncer.port, &replica, "app"));
    let pooler =
        Setup::new(&db).database(&replicas).tier("max_connections = 2\nreplicas = true").start().await;
    let mut alice = pooler.wire("alice").await;
    eventually("the replica has been tried", async || {
        assert_eq!(alice.value("begin read only; select pg_is_in_recovery(); commit").await, "f");
        pooler.log().contains(CAUSE)
    })
    .await;
    let found = reported(&pooler).await;
    assert!(matches!(&found[..], [(_, url)] if url.contains(&bouncer.port.to_string())), "{found:?}");
}

#[tokio::test]
async fn direct_users_may_still_go_through_a_pooler() {
    let db = Database::new().await;
    let bouncer = PgBouncer::start(&db, TRANSACTION_MODE).await;
    let url = through(bouncer.port, &db, "app");
    let text =
        format!("[databases.app]\nurl = \"{url}\"\n[users.app]\npassword = \"{PASSWORD}\"\ndirect = true");
    let pooler = Pooler::start(&text).await;
    assert_eq!(pooler.wire("app").await.value("select current_user").await, "app");
    assert_eq!(reported(&pooler).await, []);
}

#[tokio::test]
async fn commands_that_need_a_session_refuse_a_pooler() {
    let (db, catalog) = (Database::new().await, Database::empty().await);
    let bouncer = PgBouncer::start(&db, TRANSACTION_MODE).await;
    let owner = format!("owner_url = \"{}\"", through(bouncer.port, &db, "migrator"));
    let with_catalog =
        |url: &str| Setup::new(&db).database(&owner).more(&format!("[catalog]\nurl = \"{url}\""));
    let fails = async |pooler: &Pooler, command: &[&str]| {
        let outcome = pooler.command(command).await;
        assert!(outcome.code != Some(0) && outcome.stderr.contains(CAUSE), "{command:?}: {outcome:?}");
    };
    let add = ["tenant", "add", "hooli", "--id", "9", "--tier", "standard", "--schema", "hooli"];

    let pooler = Pooler::prepare(&with_catalog(&catalog.url("migrator")).text());
    fails(&pooler, &["install"]).await;
    fails(&pooler, &add).await;
    assert_eq!(
        db.value("select count(*) from pg_namespace where nspname in ('landlord', 'hooli')").await,
        "0"
    );
    let found = reported(&pooler).await;
    assert!(matches!(&found[..], [(severity, _)] if severity == "warning"), "{found:?}");

    let mut pooler = Pooler::prepare(&with_catalog(&through(bouncer.port, &catalog, "migrator")).text());
    fails(&pooler, &add).await;
    assert_eq!(reported(&pooler).await.len(), 2);
    pooler.serve().await;
    pooler.logged("polling only").await;
}
