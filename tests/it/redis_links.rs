//! Redis over TLS, and Redis Cluster.

use std::path::Path;
use std::process::{Command, Stdio};

use futures_util::future::join_all;
use tempfile::TempDir;
use tokio::process::Child;

use crate::caps::{COUNT, answer, holding, queued};
use crate::support::certificates::{Authority, subject};
use crate::support::*;

const FALLS_BACK: &str = "Redis is unavailable";

/// A folder with `ca`, and `server` and `client` from it. The server's certificate names only `localhost`.
fn certificates() -> TempDir {
    let (dir, authority) = (TempDir::new().unwrap(), Authority::new("Redis's authority"));
    authority.identity().save(dir.path(), "ca");
    authority.issue(&subject("server", &["localhost"])).save(dir.path(), "server");
    authority.issue(&subject("client", &[])).save(dir.path(), "client");
    dir
}

/// A Redis that speaks only TLS, and wants a password and a client certificate.
async fn start_redis(dir: &Path, port: u16, more: &str) -> Child {
    let arguments = format!(
        "--bind 127.0.0.1 --port 0 --tls-port {port} --tls-cert-file server.crt --tls-key-file server.key \
         --tls-ca-cert-file ca.crt --requirepass {PASSWORD} --masterauth {PASSWORD} {more}"
    );
    let mut command = tokio::process::Command::new("redis-server");
    command.args(arguments.split_whitespace()).args(["--save", ""]).current_dir(dir).stdout(Stdio::null());
    let redis = command.kill_on_drop(true).spawn().unwrap();
    eventually("Redis answers", async || cli(dir, port, "ping").await == "PONG").await;
    redis
}

async fn cli(dir: &Path, port: u16, command: &str) -> String {
    let arguments = format!("--tls --cacert ca.crt --cert client.crt --key client.key -p {port} {command}");
    let mut cli = Command::new("redis-cli");
    cli.args(arguments.split_whitespace()).env("REDISCLI_AUTH", PASSWORD).current_dir(dir);
    run(&mut cli).await.stdout.trim().to_owned()
}

fn setup(db: &Database, dir: &Path, host: &str, port: u16) -> Setup {
    let dir = dir.display();
    Setup::new(db).size(9).tier("max_connections = 1").more(&format!(
        "[redis]\nurl = 'rediss://:{PASSWORD}@{host}:{port}'\nlease = '1min'\n\
         ca = '{dir}/ca.crt'\ncert = '{dir}/client.crt'\nkey = '{dir}/client.key'"
    ))
}

/// Alone, or with a fallback share, each pooler would allow one connection.
async fn assert_share_a_cap(poolers: &[Pooler]) {
    let holder = holding(&poolers[0], "alice").await;
    let mut waiter = queued(&poolers[1], "alice", COUNT).await;
    drop(holder);
    assert_eq!(answer(&mut waiter).await, "10");
}

#[tokio::test]
async fn limits_are_shared_over_tls_with_a_server_that_proves_its_name() {
    let (db, dir, port) = (Database::new().await, certificates(), free_port());
    let _redis = start_redis(dir.path(), port, "").await;
    let trusting = setup(&db, dir.path(), "localhost", port);
    assert_share_a_cap(&join_all([trusting.start(), trusting.start()]).await).await;

    let misnamed = setup(&db, dir.path(), "127.0.0.1", port).start().await;
    misnamed.logged("not valid for name").await;
    let stranger = certificates();
    let misled = setup(&db, stranger.path(), "localhost", port).start().await;
    misled.logged("invalid peer certificate").await;
    assert!(misled.log().contains(FALLS_BACK) && !misled.log().contains(PASSWORD));
}

#[tokio::test]
async fn a_cluster_is_followed_to_the_fleets_node_and_past_its_loss() {
    let (db, certificates) = (Database::new().await, certificates());
    let (dir, nodes) = (certificates.path(), [(); 2].map(|()| (free_port(), free_port())));
    let start = async |(port, bus): (u16, u16)| {
        let cluster = "--cluster-enabled yes --tls-cluster yes --cluster-require-full-coverage no";
        start_redis(dir, port, &format!("{cluster} --cluster-port {bus} --cluster-config-file {port}.conf"))
            .await
    };
    let mut servers = join_all(nodes.map(start)).await;
    let [(seed, _), (owner, bus)] = nodes;
    cli(dir, seed, "cluster addslots 0").await;
    cli(dir, owner, "cluster addslotsrange 1 16383").await;
    cli(dir, seed, &format!("cluster meet 127.0.0.1 {owner} {bus}")).await;
    for port in [seed, owner] {
        let info = async || cli(dir, port, "cluster info").await;
        let is_whole = |info: String| info.contains("state:ok") && info.contains("slots_ok:16384");
        eventually("the cluster has formed", async || is_whole(info().await)).await;
    }

    let setup = setup(&db, dir, "localhost", seed);
    let poolers = join_all([setup.start(), setup.start()]).await;
    assert_share_a_cap(&poolers).await;
    assert_eq!(cli(dir, owner, "zcard {landlord:}:poolers").await, "2");
    assert!(poolers.iter().all(|pooler| !pooler.log().contains(FALLS_BACK)));

    servers[1].kill().await.unwrap();
    join_all(poolers.iter().map(|pooler| pooler.logged(FALLS_BACK))).await;
    let slot = cli(dir, seed, "cluster keyslot {landlord:}").await;
    let heir = cli(dir, seed, "cluster myid").await;
    assert_eq!(cli(dir, seed, &format!("cluster setslot {slot} node {heir}")).await, "OK");
    join_all(poolers.iter().map(|pooler| pooler.logged("Redis is back"))).await;
    assert_share_a_cap(&poolers).await;
}
