//! Three poolers and a real Redis.

use std::process::Stdio;

use futures_util::future::{join_all, select_all};
use tokio::process::{Child, Command};

use crate::caps::{A_WHILE, COUNT, answer, holding, queued};
use crate::support::*;

struct Fleet {
    poolers: Vec<Pooler>,
    redis: Child,
    redis_port: u16,
}

async fn start_redis(port: u16) -> Child {
    let mut command = Command::new("redis-server");
    command.args(["--bind", "127.0.0.1", "--port", &port.to_string(), "--save", ""]).stdout(Stdio::null());
    let redis = command.kill_on_drop(true).spawn().expect("redis-server is on PATH: run `make test`");
    eventually("Redis listens", async || tokio::net::TcpStream::connect(("127.0.0.1", port)).await.is_ok())
        .await;
    redis
}

impl Fleet {
    /// A pooler falls back when Redis takes a third of the lease to answer. No busy machine is as slow as this.
    async fn start(setup: Setup) -> Fleet {
        Fleet::with_lease(setup, "10min").await
    }

    async fn with_lease(setup: Setup, lease: &str) -> Fleet {
        let redis_port = free_port();
        let redis = start_redis(redis_port).await;
        let setup =
            setup.more(&format!("[redis]\nurl = \"redis://127.0.0.1:{redis_port}\"\nlease = \"{lease}\""));
        let fleet = Fleet { poolers: join_all([(); 3].map(|()| setup.start())).await, redis, redis_port };
        let client = redis::Client::open(("127.0.0.1", redis_port)).unwrap();
        let size = || redis::cmd("ZCARD").arg("landlord:poolers").query(&mut client.get_connection()?);
        eventually("all have joined", async || size().is_ok_and(|size: usize| size == 3)).await;
        for pooler in &fleet.poolers {
            // A login needs a lease, so each pooler has heard from Redis since all joined.
            pooler.wire("carol").await.rows(COUNT).await;
        }
        fleet
    }

    async fn logged(&self, text: &str) {
        join_all(self.poolers.iter().map(|pooler| pooler.logged(text))).await;
    }

    /// Opens `each` transactions of every user on every pooler, of which exactly `expected` must start.
    async fn assert_admits(&self, db: &Database, users: &[&str], each: usize, expected: usize) {
        let mut clients = Vec::new();
        for pooler in &self.poolers {
            clients.extend(join_all(users.repeat(each).into_iter().map(|user| pooler.wire(user))).await);
        }
        for client in &mut clients {
            client.send(&[message::query("begin; select 1")]).await;
        }
        let open = async || db.backends("state = 'idle in transaction'").await;
        eventually("the cap is reached", async || open().await >= expected).await;
        tokio::time::sleep(A_WHILE).await;
        assert_eq!(open().await, expected);
        drop(clients);
        eventually("all have ended", async || open().await == 0).await;
    }
}

#[tokio::test]
async fn caps_of_tenant_tier_and_database_hold_across_poolers() {
    let db = Database::new().await;
    let setup = Setup::new(&db).size(9).database("no_tenant_connections = 20");
    let fleet = Fleet::start(setup.tier("max_connections = 4\ntotal_connections = 6")).await;
    fleet.assert_admits(&db, &["alice"], 4, 4).await;
    fleet.assert_admits(&db, &["alice", "bob"], 3, 6).await;
    fleet.assert_admits(&db, &["web"], 4, 9).await;
}

#[tokio::test]
async fn the_databases_cap_holds_across_poolers_that_have_a_catalog() {
    let (db, catalog) = (Database::new().await, Database::empty().await);
    let setup = Setup::new(&db).size(4).more(&format!("[catalog]\nurl = '{}'", catalog.url("migrator")));
    Pooler::prepare(&setup.text()).command(&["tenant", "list"]).await.success();
    catalog.run("insert into landlord_catalog.tiers values ('listed')").await;
    Fleet::start(setup).await.assert_admits(&db, &["alice"], 3, 4).await;
}

#[tokio::test]
async fn one_pooler_may_use_a_whole_cap_and_hands_it_over() {
    let db = Database::new().await;
    let fleet = Fleet::start(Setup::new(&db).size(9).tier("max_connections = 2")).await;
    let holders = join_all(["alice"; 2].map(|user| holding(&fleet.poolers[0], user))).await;
    let mut waiter = queued(&fleet.poolers[1], "alice", COUNT).await;
    drop(holders);
    assert_eq!(answer(&mut waiter).await, "10");
}

#[tokio::test]
async fn a_cap_smaller_than_the_fleet_goes_round() {
    let db = Database::new().await;
    let fleet = Fleet::start(Setup::new(&db).size(9).tier("max_connections = 1")).await;
    let hog = async |pooler: &Pooler| {
        let mut client = pooler.wire("alice").await;
        loop {
            client.rows("select pg_sleep(0.02)").await;
        }
    };
    let hogs = select_all([0, 0, 1, 1].map(|index| Box::pin(hog(&fleet.poolers[index]))));
    let mut third = fleet.poolers[2].wire("alice").await;
    let latecomer = async {
        eventually("the others are busy", async || db.backends("wait_event = 'PgSleep'").await == 1).await;
        third.value(COUNT).await
    };
    tokio::select! {
        count = latecomer => assert_eq!(count, "10"),
        _ = hogs => unreachable!(),
    }
}

#[tokio::test]
async fn a_rate_holds_across_poolers() {
    let db = Database::new().await;
    let fleet =
        Fleet::start(Setup::new(&db).size(9).tier("max_connections = 9\nrate = \"1/h\"\nburst = 12")).await;
    let mut clients = join_all(fleet.poolers.iter().map(|pooler| pooler.wire("alice"))).await;
    // A pooler follows the fleet's bucket from its own first transaction on.
    for client in &mut clients {
        client.rows(COUNT).await;
    }
    for (spender, remaining) in [9, 6, 3].into_iter().enumerate() {
        all_report_remaining(&mut clients, remaining).await;
        for _ in 0..3 {
            clients[spender].rows(COUNT).await;
        }
    }
    all_report_remaining(&mut clients, 0).await;
    for client in &mut clients {
        assert_eq!(client.error(COUNT).await.code, "53400");
    }
}

async fn all_report_remaining(clients: &mut [Wire], tokens: u64) {
    for client in clients {
        eventually(&format!("{tokens} tokens remain"), async || {
            let limits = client.value("show landlord.limits").await;
            serde_json::from_str::<serde_json::Value>(&limits).unwrap()["remaining"] == tokens
        })
        .await;
    }
}

#[tokio::test]
async fn the_lease_of_each_dead_pooler_expires() {
    let db = Database::new().await;
    let mut fleet = Fleet::with_lease(Setup::new(&db).size(9).tier("max_connections = 1"), "6s").await;
    let mut holder = holding(&fleet.poolers[0], "alice").await;
    for dying in 0..3 {
        let heir = (dying + 1) % 3;
        if !fleet.poolers[heir].is_running() {
            fleet.poolers[heir].serve().await;
        }
        let mut waiter = queued(&fleet.poolers[heir], "alice", "begin; select count(*) from orders").await;
        fleet.poolers[dying].kill();
        assert_eq!(answer(&mut waiter).await, "10");
        drop(std::mem::replace(&mut holder, waiter));
    }
}

#[tokio::test]
async fn without_redis_each_pooler_takes_its_share_and_says_so() {
    let db = Database::new().await;
    let mut fleet =
        Fleet::start(Setup::new(&db).size(12).tier("max_connections = 4\nrate = \"1/h\"\nburst = 60")).await;
    fleet.redis.kill().await.unwrap();
    fleet.logged("falling back to 1/3 of every cap and rate").await;
    fleet.assert_admits(&db, &["alice"], 3, 3).await;
    let mut bob = fleet.poolers[0].wire("bob").await;
    for _ in 0..20 {
        bob.rows(COUNT).await;
    }
    assert_eq!(bob.error(COUNT).await.code, "53400");

    fleet.redis = start_redis(fleet.redis_port).await;
    fleet.logged("Redis is back").await;
    fleet.assert_admits(&db, &["alice"], 3, 4).await;
}

#[tokio::test]
async fn a_cancel_reaches_its_client_through_any_pooler() {
    let db = Database::new().await;
    let fleet = Fleet::start(Setup::new(&db).size(9)).await;
    for (minor_version, other) in [(0, 1), (2, 2)] {
        let mut client =
            fleet.poolers[0].startup("alice").minor_version(minor_version).connect().await.unwrap();
        for _ in 0..2 {
            client.send(&[message::query("select pg_sleep(600)")]).await;
            eventually("it sleeps", async || db.backends("wait_event = 'PgSleep'").await == 1).await;
            client.cancel_at(fleet.poolers[other].port).await;
            assert_eq!(client.ready().await.error().unwrap().code, "57014");
        }
        // Once the request has been answered, it cannot meet the next statement.
        client.cancel_at(fleet.poolers[other].port).await;
        client.rows("select pg_sleep(0.2)").await;
    }

    let mut client = fleet.poolers[0].wire("alice").await;
    client.send(&[message::query("select pg_sleep(1)")]).await;
    client.key[7] ^= 1;
    client.cancel_at(fleet.poolers[1].port).await;
    assert_eq!(client.ready().await.error(), None);
}

#[tokio::test]
async fn a_cancel_reaches_the_old_process_during_a_restart_with_no_redis() {
    let db = Database::new().await;
    let old = Setup::new(&db).top("reuse_port = true").start().await;
    let (mut client, mut console) = (old.wire("alice").await, old.console().await);
    let _new = crate::operations::successor(&old).await;
    for round in 0..8 {
        // Until then, the kernel gives each request to either process.
        if round == 6 {
            console.rows("SHUTDOWN WAIT_FOR_CLIENTS").await;
            old.logged("stopped accepting").await;
        }
        client.send(&[message::query("select pg_sleep(600)")]).await;
        eventually("it sleeps", async || db.backends("wait_event = 'PgSleep'").await == 1).await;
        client.cancel().await;
        assert_eq!(client.ready().await.error().unwrap().code, "57014");
    }
}
