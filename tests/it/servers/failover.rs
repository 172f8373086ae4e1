//! Promotions, demotions and silent hosts, also where the WAL functions fail.

use std::sync::Arc;

use super::{Link, PORT, is_lost, through_link, until_value, url_at, with_url};
use crate::caps::{answer, holding, queued};
use crate::http::get;
use crate::support::message::query;
use crate::support::*;

const READ_ONLY_PORT: &str = "begin read only; select inet_server_port(); commit";
const WRITE: &str = "insert into notes values (1)";
const NO_WAL_FUNCTIONS: &str =
    "revoke execute on function pg_current_wal_lsn, pg_last_wal_replay_lsn, pg_walfile_name from public";

/// A pooler that reaches a primary and its standby through links, both as hosts and as a replica.
struct Pair {
    pooler: Pooler,
    to_primary: Link,
    to_replica: Link,
}

impl Pair {
    async fn start(db: &Database, standby: &Cluster) -> Pair {
        let (to_primary, to_replica) = (Link::to(db.cluster.port).await, Link::to(standby.port).await);
        let (http, replica) = (free_port(), url_at(db, &to_replica.host(), ""));
        let setup = Setup::new(db)
            .database(&format!(
                "replicas = [\"{replica}\"]\nhealth_interval = \"200ms\"\nmax_replica_lag = \"1s\""
            ))
            .tier("replicas = true")
            .more(&format!("[http]\nlisten = \"127.0.0.1:{http}\""));
        let hosts = format!("{},127.0.0.1:{}", to_primary.host(), standby.port);
        let pooler = Pooler::start(&with_url(&setup, db, &url_at(db, &hosts, ""))).await;
        eventually("it is ready", async || get(http, "/readyz").await.status == 200).await;
        Pair { pooler, to_primary, to_replica }
    }

    async fn reads_from(&self, cluster: &Cluster) {
        until_value(&mut self.pooler.wire("alice").await, READ_ONLY_PORT, cluster.port).await;
    }

    async fn loses_its_replica(&self, primary: &Cluster, standby: &Cluster) {
        self.reads_from(standby).await;
        let mut readers = [self.pooler.wire("alice").await, self.pooler.wire("alice").await];
        for reader in &mut readers {
            assert_eq!(reader.value(&format!("begin read only; {PORT}")).await, standby.port.to_string());
        }
        let mut waiter = queued(&self.pooler, "bob", READ_ONLY_PORT).await;
        self.to_replica.lose_all();
        readers[0].send(&[query(PORT)]).await;
        for reader in &mut readers {
            is_lost(reader).await;
        }
        assert_eq!(answer(&mut waiter).await, primary.port.to_string());
    }
}

/// Fills a pool of two with transactions, one of which awaits a reply when its server falls silent.
async fn strand(pooler: &Pooler, link: &Link) -> ([Wire; 2], Wire) {
    let mut stranded = [holding(pooler, "alice").await, holding(pooler, "alice").await];
    let waiter = queued(pooler, "bob", &format!("{WRITE}; {PORT}")).await;
    link.lose_all();
    stranded[0].send(&[query(WRITE)]).await;
    (stranded, waiter)
}

#[tokio::test]
async fn a_silent_replica_and_a_silent_old_primary_lose_their_transactions() {
    let primary = Cluster::new().await;
    let (db, aurora) = (Database::on(&primary).await, Database::on(&primary).await);
    aurora.run(NO_WAL_FUNCTIONS).await;
    let standby = primary.replica().await;
    let pairs = [Pair::start(&db, &standby).await, Pair::start(&aurora, &standby).await];

    // Lag is seen with and without the WAL functions.
    let replay = standby.root().await;
    pairs[1].reads_from(&standby).await;
    replay.run("select pg_wal_replay_pause()").await;
    let state = "select pg_get_wal_replay_pause_state()";
    eventually("replay has paused", async || replay.value(state).await == "paused").await;
    db.run(WRITE).await;
    tokio::join!(pairs[0].reads_from(&primary), pairs[1].reads_from(&primary));
    replay.run("select pg_wal_replay_resume()").await;
    tokio::join!(
        pairs[0].loses_its_replica(&primary, &standby),
        pairs[1].loses_its_replica(&primary, &standby)
    );

    let (address, one_host) = through_link(&db, Setup::new(&db)).await;
    let mut groups = vec![strand(&one_host, &address).await];
    for pair in &pairs {
        groups.push(strand(&pair.pooler, &pair.to_primary).await);
    }
    standby.promote().await;
    address.lead_to(standby.port);
    address.lose_open();
    for (stranded, waiter) in &mut groups {
        for client in stranded {
            is_lost(client).await;
        }
        assert_eq!(answer(waiter).await, standby.port.to_string());
    }
}

async fn pooler_at(db: &Database, hosts: &str, target: &str) -> Pooler {
    let url = url_at(db, hosts, &format!("target_session_attrs={target}"));
    Pooler::start(&with_url(&Setup::new(db), db, &url)).await
}

/// The address leads to the standby for longer than a failover takes, and then to the primary again.
async fn leaves_a_demoted_primary(db: &Database, standby: &Cluster) {
    let (link, pooler) = through_link(db, Setup::new(db)).await;
    let mut alice = pooler.wire("alice").await;
    alice.rows(WRITE).await;
    link.lead_to(standby.port);
    pooler.console().await.rows("RECONNECT").await;
    assert_eq!(alice.value(PORT).await, standby.port.to_string());
    link.lead_to(db.cluster.port);
    until_value(&mut alice, PORT, db.cluster.port).await;
    alice.rows(WRITE).await;
    assert_eq!(pooler.wire("bob").await.parameters["in_hot_standby"], "off");
}

async fn honours_the_target(db: &Database, standby: &Arc<Cluster>) {
    let (first, second) = (format!("127.0.0.1:{}", db.cluster.port), format!("127.0.0.1:{}", standby.port));
    let both = format!("{first},{second}");
    for (hosts, target, expected) in [
        (&second, "", standby),
        (&second, "read-only", standby),
        (&both, "standby", standby),
        (&both, "prefer-standby", standby),
        (&first, "prefer-standby", &db.cluster),
        (&both, "read-write", &db.cluster),
    ] {
        let pooler = pooler_at(db, hosts, target).await;
        assert_eq!(pooler.wire("alice").await.value(PORT).await, expected.port.to_string(), "{target}");
    }
    for (host, target, cause) in [(&second, "primary", "is a standby"), (&first, "standby", "is a primary")] {
        pooler_at(db, host, target).await.logged(cause).await;
    }
}

#[tokio::test]
async fn one_host_is_held_to_what_its_url_is_meant_for() {
    let db = Database::on(&Cluster::new().await).await;
    let standby = db.cluster.replica().await;
    tokio::join!(leaves_a_demoted_primary(&db, &standby), honours_the_target(&db, &standby));

    let writer = pooler_at(&db, &format!("127.0.0.1:{}", db.cluster.port), "read-write").await;
    let mut alice = writer.wire("alice").await;
    db.run("alter system set default_transaction_read_only = on").await;
    db.run("select pg_reload_conf()").await;
    writer.logged("is a read-only primary").await;
    alice.send(&[query(&format!("{WRITE}; select 'stored'"))]).await;
    db.run("alter system reset all").await;
    db.run("select pg_reload_conf()").await;
    assert_eq!(answer(&mut alice).await, "stored");

    let reader = pooler_at(&db, &format!("127.0.0.1:{}", standby.port), "").await;
    let told = async || reader.wire("alice").await.parameters["in_hot_standby"].clone();
    assert_eq!(told().await, "on");
    standby.promote().await;
    eventually("logins hear of the promotion", async || told().await == "off").await;
}
