//! Stamps, databases and roles of a tenant's own, several hosts, and replicas.

use crate::caps::{COUNT, answer, holding, queued};
use crate::support::*;

const PORT: &str = "select inet_server_port()";
const READ_ONLY_PORT: &str = "begin read only; select inet_server_port(); commit";

/// `config`, with keys added to one tenant.
pub fn placing(config: &str, tenant: &str, keys: &str) -> String {
    let header = format!("[tenants.{tenant}]\n");
    config.replace(&header, &format!("{header}{keys}\n"))
}

async fn served_by(client: &mut Wire, sql: &str, cluster: &Cluster) {
    let port = cluster.port.to_string();
    eventually(&format!("port {port} serves"), async || client.value(sql).await == port).await;
}

#[tokio::test]
async fn each_stamp_has_its_own_servers_and_cap() {
    let (db, east) = (Database::new().await, Database::new().await);
    let stamp = format!("[databases.app.stamps.east]\nurl = \"{}\"\nmax_connections = 1", east.url("app"));
    let config = placing(&Setup::new(&db).size(1).more(&stamp).text(), "globex", "stamp = \"east\"");
    let pooler = Pooler::start(&config).await;
    let (mut alice, mut bob) = (holding(&pooler, "alice").await, holding(&pooler, "bob").await);
    assert_eq!(alice.value("select current_database()").await, db.name);
    assert_eq!(bob.value("select current_database()").await, east.name);
    assert_eq!(bob.value(COUNT).await, "20");
}

#[tokio::test]
async fn databases_of_their_own_share_the_servers_cap_and_close_when_idle() {
    let (db, second, third) = (Database::new().await, Database::new().await, Database::new().await);
    let config = Setup::new(&db).size(1).database("server_idle_timeout = \"500ms\"").text();
    let config = placing(&config, "globex", &format!("database = \"{}\"", second.name));
    let pooler =
        Pooler::start(&placing(&config, "initech", &format!("url = \"{}\"", third.url("app")))).await;
    assert_eq!(second.backends("true").await, 0);

    let names = format!("'{}', '{}', '{}'", db.name, second.name, third.name);
    let sql = format!(
        "select current_database(), count(*) from pg_stat_activity where usename = 'app' and datname in ({names})
         and application_name <> 'landlord schema'"
    );
    for (user, home) in [("alice", &db), ("bob", &second), ("carol", &third), ("bob", &second)] {
        let mut client = pooler.wire(user).await;
        eventually("one server is open", async || client.rows(&sql).await == [[&*home.name, "1"]]).await;
    }
    let mut bob = pooler.wire("bob").await;
    bob.rows("begin; select 1").await;
    let mut alice = queued(&pooler, "alice", COUNT).await;
    bob.rows("commit").await;
    assert_eq!(answer(&mut alice).await, "10");
    eventually("all are closed", async || db.backends("true").await + second.backends("true").await == 0)
        .await;
}

#[tokio::test]
async fn a_role_of_its_own_is_never_lent_to_another_tenant() {
    let db = Database::new().await;
    db.run(&format!(
        "create role placement_globex login password '{PASSWORD}'; grant select on orders to placement_globex"
    ))
    .await;
    let role = format!("role = \"placement_globex\"\nrole_password = \"{PASSWORD}\"");
    let pooler = Pooler::start(&placing(&Setup::new(&db).size(1).text(), "globex", &role)).await;
    let (mut alice, mut bob) = (pooler.wire("alice").await, pooler.wire("bob").await);
    for _ in 0..2 {
        assert_eq!(bob.rows("select session_user, count(*) from orders").await, [["placement_globex", "20"]]);
        assert_eq!(alice.rows("select session_user, count(*) from orders").await, [["app", "10"]]);
    }
}

#[tokio::test]
async fn work_with_no_tenant_has_a_small_cap() {
    let db = Database::new().await;
    let pooler = Setup::new(&db).size(5).database("no_tenant_connections = 1").start().await;
    let mut holder = holding(&pooler, "web").await;
    let mut waiter = queued(&pooler, "web", "select count(*) from notes").await;
    assert_eq!(pooler.wire("web.acme").await.value(COUNT).await, "10");
    holder.rows("commit").await;
    assert_eq!(answer(&mut waiter).await, "0");
}

#[tokio::test]
async fn maintenance_has_a_pool_beside_a_full_one() {
    let db = Database::new().await;
    let more = format!(
        "[databases.app.maintenance]\nrole = \"maintainer\"\nrole_password = \"{PASSWORD}\"\nmax_connections = 1\n\
         [users.jobs]\npassword = \"{PASSWORD}\"\nmaintenance = true"
    );
    let pooler = Setup::new(&db).size(1).more(&more).start().await;
    let (_alice, mut job) = (holding(&pooler, "alice").await, holding(&pooler, "jobs").await);
    assert_eq!(job.value(COUNT).await, "60");
    queued(&pooler, "jobs", COUNT).await;
}

#[tokio::test]
async fn clients_who_wait_out_a_pause_follow_a_reload_to_the_new_server() {
    let (old, new) = (Database::new().await, Database::new().await);
    let tier = "max_connections = 1\nmax_queue = 1\nqueue_timeout = \"20s\"";
    let pooler = Setup::new(&old).tier(tier).start().await;
    let mut console = pooler.console().await;
    let mut clients = [pooler.wire("alice").await, pooler.wire("alice").await, pooler.wire("alice").await];
    console.rows("PAUSE").await;
    eventually("the old servers are closed", async || old.backends("true").await == 0).await;
    for client in &mut clients {
        client.send(&[message::query("select current_database()")]).await;
    }
    pooler.reload(&Setup::new(&new).tier(tier).text()).await;
    console.rows("RESUME").await;
    for client in &mut clients {
        assert_eq!(answer(client).await, new.name);
    }
}

#[tokio::test]
async fn the_pool_follows_a_promotion_and_never_returns_to_the_old_primary() {
    let first = Cluster::new().await;
    let db = Database::on(&first).await;
    let second = first.replica().await;
    let (one, both) =
        (format!("127.0.0.1:{}", first.port), format!("127.0.0.1:{},127.0.0.1:{}", second.port, first.port));
    let pooler =
        Pooler::start(&Setup::new(&db).database("health_interval = \"100ms\"").text().replace(&one, &both))
            .await;
    let mut client = pooler.wire("alice").await;
    assert_eq!(client.value(PORT).await, first.port.to_string());

    // The old primary stays up and writable, as one that was cut off from its supervisor would.
    second.promote().await;
    served_by(&mut client, PORT, &second).await;
    client.rows("insert into notes values (1)").await;

    second.stop().await;
    let mut waiter = queued(&pooler, "alice", PORT).await;
    second.start().await;
    assert_eq!(answer(&mut waiter).await, second.port.to_string());
}

#[tokio::test]
async fn the_primary_is_found_with_only_a_direct_users_verifier_on_record() {
    let db = Database::new().await;
    let verifier = db.value("select rolpassword from pg_authid where rolname = 'app'").await;
    let (port, name) = (db.cluster.port, &db.name);
    let pooler = Pooler::start(&format!(
        "[databases.app]\nurl = 'postgres://127.0.0.1:{},127.0.0.1:{port}/{name}'\n\
         [users.app]\npassword = '{verifier}'\ndirect = true",
        free_port()
    ))
    .await;
    assert_eq!(pooler.wire("app").await.value(PORT).await, port.to_string());
}

#[tokio::test]
async fn a_replica_serves_those_who_opt_in_while_it_is_healthy_and_current() {
    let primary = Cluster::new().await;
    let db = Database::on(&primary).await;
    let replica = primary.replica().await;
    let keys = format!(
        "replicas = [\"{}\"]\nhealth_interval = \"100ms\"\nmax_replica_lag = \"1s\"",
        replica.url("app", &db.name)
    );
    let pooler =
        Pooler::start(&placing(&Setup::new(&db).database(&keys).text(), "acme", "replicas = true")).await;
    let (mut alice, mut bob) = (pooler.wire("alice").await, pooler.wire("bob").await);
    served_by(&mut alice, READ_ONLY_PORT, &replica).await;
    assert_eq!(alice.value("begin read only; select count(*) from orders; commit").await, "10");
    assert_eq!(alice.value(PORT).await, primary.port.to_string());
    assert_eq!(bob.value(READ_ONLY_PORT).await, primary.port.to_string());

    let standby = replica.root().await;
    standby.run("select pg_wal_replay_pause()").await;
    eventually("replay has paused", async || {
        standby.value("select pg_get_wal_replay_pause_state()").await == "paused"
    })
    .await;
    alice.rows("insert into notes values (1)").await;
    served_by(&mut alice, READ_ONLY_PORT, &primary).await;
    standby.run("select pg_wal_replay_resume()").await;
    served_by(&mut alice, READ_ONLY_PORT, &replica).await;

    replica.stop().await;
    assert_eq!(alice.value(READ_ONLY_PORT).await, primary.port.to_string());
    replica.start().await;
    served_by(&mut alice, READ_ONLY_PORT, &replica).await;
}

#[tokio::test]
async fn no_lock_is_taken_on_a_replica() {
    let primary = Cluster::new().await;
    let db = Database::on(&primary).await;
    let replica = primary.replica().await;
    let keys = format!("replicas = [\"{}\"]\nhealth_interval = \"100ms\"", replica.url("app", &db.name));
    let pooler =
        Pooler::start(&placing(&Setup::new(&db).database(&keys).text(), "acme", "replicas = true")).await;
    let mut alice = pooler.wire("alice").await;
    served_by(&mut alice, READ_ONLY_PORT, &replica).await;
    alice.rows("begin isolation level serializable read only; select 1; commit").await;
    alice.rows("begin read only; select 1; commit; insert into notes values (2)").await;
    for lock in ["select pg_advisory_lock(7)", "select pg_advisory_xact_lock(7)"] {
        alice.rows("begin read only; select 1").await;
        assert_eq!(alice.error(lock).await.code, "0A000");
        alice.rows("rollback").await;
        alice.rows(&format!("begin read only; {lock}")).await;
        assert_eq!(db.value("select pg_try_advisory_xact_lock(7)").await, "f");
        alice.rows("commit; insert into notes values (1); select pg_advisory_unlock_all()").await;
    }
    alice.send(&[message::query("begin read only; select 1")]).await;
    alice.ready().await;
    alice.send(&[message::query("select conceal(reverse('select pg_advisory_lock(7)')); commit")]).await;
    assert_eq!(alice.until_closed().await.error().unwrap().code, "0A000");
}
