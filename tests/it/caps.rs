//! Caps, queues, cancellation, and the life of server connections.

use std::time::Duration;

use crate::support::*;

pub const COUNT: &str = "select count(*) from orders";
/// Long enough for a statement that was wrongly let through to be answered.
pub const A_WHILE: Duration = Duration::from_millis(300);
const SLEEPING: &str = "wait_event = 'PgSleep'";

/// A client that holds a server until it commits.
pub async fn holding(pooler: &Pooler, user: &str) -> Wire {
    let mut client = pooler.wire(user).await;
    client.rows("begin; select 1").await;
    client
}

/// A client whose `sql` waits in the pooler.
pub async fn queued(pooler: &Pooler, user: &str, sql: &str) -> Wire {
    let mut client = pooler.wire(user).await;
    client.send(&[message::query(sql)]).await;
    assert!(client.is_silent_for(A_WHILE).await, "{user} did not have to wait");
    client
}

pub async fn answer(client: &mut Wire) -> String {
    client.ready().await.rows()[0][0].clone()
}

#[tokio::test]
async fn a_tenant_at_its_cap_waits_while_others_get_through() {
    let db = Database::new().await;
    let pooler = Setup::new(&db).size(5).tier("max_connections = 2").start().await;
    let (mut first, _second) = (holding(&pooler, "alice").await, holding(&pooler, "alice").await);
    let mut third = queued(&pooler, "alice", COUNT).await;
    assert_eq!(pooler.wire("bob").await.value(COUNT).await, "20");
    first.rows("commit").await;
    assert_eq!(answer(&mut third).await, "10");
}

#[tokio::test]
async fn a_tier_cap_covers_all_its_tenants_together() {
    let db = Database::new().await;
    let pooler = Setup::new(&db).size(5).tier("max_connections = 2\ntotal_connections = 2").start().await;
    let (mut alice, _bob) = (holding(&pooler, "alice").await, holding(&pooler, "bob").await);
    let mut carol = queued(&pooler, "carol", COUNT).await;
    alice.rows("commit").await;
    assert_eq!(answer(&mut carol).await, "30");
}

#[tokio::test]
async fn a_reserve_is_free_when_its_tier_comes() {
    let db = Database::new().await;
    let gold = format!(
        "[tiers.gold]\nmax_connections = 5\nreserve = 1\n[tenants.vip]\nid = \"4\"\ntier = \"gold\"\n\
         [users.vera]\npassword = \"{PASSWORD}\"\ntenant = \"vip\""
    );
    let pooler = Setup::new(&db).size(2).more(&gold).start().await;
    let _alice = holding(&pooler, "alice").await;
    let _bob = queued(&pooler, "bob", COUNT).await;
    assert_eq!(pooler.wire("vera").await.value(COUNT).await, "0");
}

#[tokio::test]
async fn many_clients_never_use_more_servers_than_the_database_allows() {
    let db = Database::new().await;
    let pooler = Setup::new(&db).size(3).start().await;
    let work = ["alice", "bob", "carol"].repeat(5).into_iter().map(async |user| {
        let (mut client, mut pids) = (pooler.wire(user).await, Vec::new());
        for _ in 0..5 {
            pids.push(client.value("select pg_backend_pid(), pg_sleep(0.005)").await);
        }
        pids
    });
    let pids: std::collections::HashSet<_> =
        futures_util::future::join_all(work).await.concat().into_iter().collect();
    assert!(pids.len() <= 3, "{pids:?}");
}

#[tokio::test]
async fn a_full_queue_refuses_and_keeps_the_client() {
    let db = Database::new().await;
    let pooler = Setup::new(&db).tier("max_connections = 1\nmax_queue = 1").start().await;
    let mut holder = holding(&pooler, "alice").await;
    let (mut waiter, mut extra) = (queued(&pooler, "alice", COUNT).await, pooler.wire("alice").await);
    let error = extra.error(COUNT).await;
    assert_eq!(
        (&*error.code, &*error.message),
        ("53300", "the queue of tenant \"acme\" is full: max_queue is 1")
    );
    holder.rows("commit").await;
    assert_eq!(answer(&mut waiter).await, "10");
    assert_eq!(extra.value(COUNT).await, "10");
}

#[tokio::test]
async fn a_wait_ends_at_the_queue_timeout_and_the_statement_never_runs() {
    let db = Database::new().await;
    let pooler = Setup::new(&db).tier("max_connections = 1\nqueue_timeout = \"200ms\"").start().await;
    let (mut holder, mut late) = (holding(&pooler, "alice").await, pooler.wire("alice").await);
    let error = late.error("insert into notes values (1)").await;
    assert!(error.code == "53300" && error.message.contains("queue_timeout of 200ms"), "{error:?}");
    holder.rows("commit").await;
    assert_eq!(late.value("select count(*) from notes").await, "0");
}

#[tokio::test]
async fn a_tenant_has_no_more_clients_than_its_tier_allows() {
    let db = Database::new().await;
    let pooler = Setup::new(&db).tier("max_connections = 1\nmax_clients = 1").start().await;
    let first = pooler.wire("alice").await;
    assert_eq!(pooler.startup("web.acme").connect().await.err().unwrap().code, "53300");
    pooler.wire("bob").await;
    drop(first);
    eventually("the place is free", async || pooler.startup("alice").connect().await.is_ok()).await;
}

#[tokio::test]
async fn a_cancel_reaches_its_own_statement_queued_or_running() {
    let db = Database::new().await;
    let pooler = Setup::new(&db).size(1).start().await;
    let mut running = queued(&pooler, "alice", "select pg_sleep(60)").await;
    eventually("it runs", async || db.backends(SLEEPING).await == 1).await;
    let mut waiting = queued(&pooler, "bob", "insert into notes values (1)").await;
    waiting.cancel().await;
    assert_eq!(waiting.ready().await.error().unwrap().code, "57014");
    assert_eq!(db.backends(SLEEPING).await, 1);
    running.cancel().await;
    assert_eq!(running.ready().await.error().unwrap().code, "57014");
    assert_eq!(waiting.value("select count(*) from notes").await, "0");
}

#[tokio::test]
async fn a_vanished_clients_query_counts_until_it_ends_even_if_it_ignores_cancels() {
    let db = Database::new().await;
    let pooler = Setup::new(&db).size(5).tier("max_connections = 1").start().await;
    let stubborn = "do $$ begin loop begin perform pg_sleep(60); exception when query_canceled then null; end; end loop; end $$";
    for sql in ["select pg_sleep(60)", stubborn] {
        let client = queued(&pooler, "alice", sql).await;
        eventually("it runs", async || db.backends(SLEEPING).await == 1).await;
        drop(client);
        assert_eq!(pooler.wire("alice").await.value(COUNT).await, "10");
        assert_eq!(db.backends(SLEEPING).await, 0);
    }
}

#[tokio::test]
async fn a_tenant_gets_back_the_server_it_used_last() {
    let db = Database::new().await;
    let pooler = Setup::new(&db).start().await;
    let mut clients = [holding(&pooler, "alice").await, holding(&pooler, "bob").await];
    let mut pids = Vec::new();
    for client in &mut clients {
        pids.push(client.value("select pg_backend_pid(); commit").await);
    }
    for index in [0, 1, 1, 0] {
        assert_eq!(clients[index].value("select pg_backend_pid()").await, pids[index]);
    }
}

#[tokio::test]
async fn idle_servers_retire_down_to_the_warm_minimum_which_is_kept() {
    let db = Database::new().await;
    let setup = Setup::new(&db).size(4).database("min_connections = 2\nserver_idle_timeout = \"200ms\"");
    let pooler = setup.start().await;
    let settled = async || db.backends("true").await == 2;
    eventually("the pool is warm", settled).await;
    for mut client in futures_util::future::join_all(["alice"; 4].map(|user| holding(&pooler, user))).await {
        client.rows("commit").await;
    }
    eventually("the pool has shrunk", settled).await;
    db.run("select pg_terminate_backend(pid, 5000) from pg_stat_activity where datname = current_database() and usename = 'app'").await;
    eventually("the dead servers are replaced", settled).await;
    assert_eq!(pooler.wire("alice").await.value(COUNT).await, "10");
}

#[tokio::test]
async fn a_parameter_that_changes_while_its_server_is_idle_is_reported() {
    let db = Database::on(&Cluster::new().await).await;
    let pooler = Setup::new(&db).size(1).start().await;
    let mut wire = pooler.wire("alice").await;
    wire.rows("select count(*) from orders").await;
    db.run("alter system set intervalstyle = iso_8601").await;
    db.run("select pg_reload_conf()").await;
    eventually("the sweep", async || db.backends("query like 'CLOSE ALL; UNLISTEN%'").await == 1).await;
    eventually("the new value", async || wire.value("show intervalstyle").await == "iso_8601").await;
    assert_eq!(wire.parameters["IntervalStyle"], "iso_8601");
}

#[tokio::test]
async fn a_full_pool_that_falls_idle_keeps_all_its_servers() {
    let db = Database::new().await;
    let pooler = Setup::new(&db).size(8).tier("max_connections = 8").start().await;
    let mut clients = Vec::new();
    for _ in 0..8 {
        clients.push(holding(&pooler, "alice").await);
    }
    let _neighbour = pooler.wire("bob").await;
    for client in &mut clients {
        client.rows("commit").await;
    }
    eventually("all are swept", async || db.backends("query like 'CLOSE ALL; UNLISTEN%'").await == 8).await;
}

#[tokio::test]
async fn an_old_server_retires_but_not_inside_a_transaction() {
    let db = Database::new().await;
    let pooler = Setup::new(&db).size(1).database("server_lifetime = \"100ms\"").start().await;
    let mut client = holding(&pooler, "alice").await;
    let old = client.value("select pg_backend_pid(), pg_sleep(0.3)").await;
    assert_eq!(client.value("select pg_backend_pid(); commit").await, old);
    assert_ne!(client.value("select pg_backend_pid()").await, old);
}

#[tokio::test]
async fn roles_that_escape_row_security_are_refused_with_the_reason() {
    let db = Database::new().await;
    db.run(&format!("create role caps_climber login password '{PASSWORD}' in role maintainer")).await;
    let reasons = [
        ("postgres", "is a superuser"),
        ("maintainer", "has BYPASSRLS"),
        ("caps_climber", "can SET ROLE to \"maintainer\""),
    ];
    for (role, reason) in reasons {
        let pooler = Pooler::start(&Setup::new(&db).text().replace(&db.url("app"), &db.url(role))).await;
        pooler.logged(reason).await;
        let error = pooler.startup("alice").connect().await.err().unwrap();
        assert!(error.message.contains(reason), "{error:?}");
    }
}

#[tokio::test]
async fn a_wrong_server_password_fails_logins_at_once_and_the_log_says_why() {
    let db = Database::new().await;
    let url = db.url("app").replace(PASSWORD, "mistyped");
    let pooler = Pooler::start(&Setup::new(&db).text().replace(&db.url("app"), &url)).await;
    assert_eq!(pooler.startup("alice").connect().await.err().unwrap().code, "08006");
    pooler.logged("password authentication failed").await;
    assert!(!pooler.log().contains("mistyped"));
}

#[tokio::test]
async fn clients_wait_for_postgresql_at_start_and_across_a_restart() {
    let cluster = Cluster::new().await;
    let db = Database::on(&cluster).await;
    cluster.stop().await;
    let pooler = Setup::new(&db).start().await;
    pooler.logged("waiting for PostgreSQL").await;
    let (mut client, ()) = tokio::join!(pooler.wire("alice"), cluster.start());
    assert_eq!(client.value(COUNT).await, "10");

    cluster.stop().await;
    client.send(&[message::query(COUNT)]).await;
    cluster.start().await;
    assert_eq!(answer(&mut client).await, "10");
}

#[tokio::test]
async fn clients_take_turns_when_postgresql_allows_fewer_connections_than_the_cap() {
    let db = Database::new().await;
    db.run(&format!("alter database {} connection limit 2", db.name)).await;
    let pooler = Setup::new(&db).size(5).start().await;
    let (mut first, _second) = (holding(&pooler, "alice").await, holding(&pooler, "alice").await);
    let mut third = queued(&pooler, "bob", COUNT).await;
    pooler.logged("PostgreSQL allows no more connections").await;
    first.rows("commit").await;
    assert_eq!(answer(&mut third).await, "20");
}

#[tokio::test]
async fn a_raised_cap_serves_those_who_wait_already() {
    let db = Database::new().await;
    let setup = Setup::new(&db).size(1).tier("max_connections = 1");
    let pooler = setup.start().await;
    let _holder = holding(&pooler, "alice").await;
    let mut waiter = queued(&pooler, "alice", COUNT).await;
    pooler.reload(&setup.size(2).tier("max_connections = 2").text()).await;
    assert_eq!(answer(&mut waiter).await, "10");
}
