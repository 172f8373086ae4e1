//! What a lease is told of its database, on a real server.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::join_all;

use crate::config::{Config, Published};
use crate::pool::{Lease, Pools, Route, Want};
use crate::postgres::system_catalog::tests::server::{ClientExt, Cluster, within};

fn config(cluster: &Cluster, placement: &str) -> Config {
    let text = format!(
        "[databases.app]\nurl = \"{}\"\n[tiers.all]\n[tenants.acme]\nid = \"1\"\ntier = \"all\"\n{placement}\n\
         [users.alice]\npassword = \"secret\"\ntenant = \"acme\"",
        cluster.url("app", "postgres")
    );
    Config::parse(&text, "pooler.toml".as_ref()).unwrap()
}

fn route(pools: &Pools) -> Route {
    let (config, directory) = (pools.published.config(), pools.published.directory());
    pools
        .route(&config, &"app".parse().unwrap(), directory.user("alice").unwrap(), directory.tenant("acme"))
        .unwrap()
}

fn exposed(lease: &Lease) -> Vec<String> {
    let snapshot = lease.schema();
    snapshot.model.exposures(&snapshot.role).into_iter().map(|exposure| exposure.relation).collect()
}

async fn until(what: &str, condition: impl Fn() -> bool) {
    within(what, async {
        while !condition() {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    })
    .await;
}

#[tokio::test]
async fn a_lease_has_the_model_of_the_latest_schema_and_policy() {
    let cluster = Cluster::new().await;
    let root = cluster.root().await;
    root.run("create schema own; grant usage on schema own to app").await;
    root.run("create table own.t (customer bigint); grant select on own.t to app").await;
    let pools = Arc::new(Pools::new(Published::new(config(&cluster, "")).into()));
    crate::pool::start(&pools);
    assert_eq!(route(&pools).schema().generation, 0);
    let lease = route(&pools).checkout(Want::default()).await.unwrap();
    let first = lease.schema();
    assert!(first.model.is_read() && &*first.role == "app");

    let mut refresh = Box::pin(lease.schema.database.clone().refresh());
    assert!((&mut refresh).now_or_never().is_none());
    assert!(!lease.schema().is_current);
    refresh.await;
    assert!(lease.schema().is_current);
    assert_eq!(lease.schema().generation, first.generation, "nothing has changed");

    root.run("alter table own.t rename customer to tenant_id").await;
    join_all((0..20).map(|_| lease.schema.database.clone().refresh())).await;
    assert_eq!(exposed(&lease), ["own.t"]);
    assert!(lease.schema().generation > first.generation);

    let placed = Arc::new(config(&cluster, "schema = \"own\""));
    pools.published.publish(placed.clone(), placed.directory.clone());
    let second = route(&pools).checkout(Want::default()).await.unwrap();
    assert!(exposed(&second).is_empty(), "its first transaction knows that the schema is private");

    cluster.stop().await;
    until("the model is out of date", || !lease.schema().is_current).await;
    lease.schema.database.clone().refresh().await;
    assert!(lease.schema().model.is_read() && !lease.schema().is_current);
    cluster.start().await;
    until("the model is current again", || lease.schema().is_current).await;
}

#[tokio::test]
async fn an_announcement_has_all_catalogs_checked() {
    let cluster = Cluster::new().await;
    let root = cluster.root().await;
    // With so many columns, polling would not see a renamed one for 10 s.
    let columns: Vec<_> = (0..1500).map(|n| format!("c{n} int")).collect();
    root.run(&format!("create table wide ({})", columns.join(","))).await;
    root.run("do $$ begin for n in 1..60 loop execute format('create table wide%s (like wide)', n); end loop; end $$")
        .await;
    root.run("create table t (customer bigint); grant select on t to app").await;
    let pools = Arc::new(Pools::new(Published::new(config(&cluster, "")).into()));
    crate::pool::start(&pools);
    let lease = route(&pools).checkout(Want::default()).await.unwrap();
    lease.schema.database.clone().refresh().await;
    root.run("alter table t rename customer to tenant_id; notify landlord_ddl").await;
    let seen = until("the column is known", || exposed(&lease) == ["public.t"]);
    tokio::time::timeout(Duration::from_secs(9), seen).await.unwrap();
}

#[tokio::test]
async fn a_transaction_waits_for_an_announced_change_to_be_read() {
    let cluster = Cluster::new().await;
    let root = cluster.root().await;
    let pools = Arc::new(Pools::new(Published::new(config(&cluster, "")).into()));
    crate::pool::start(&pools);
    let first = route(&pools).checkout(Want::default()).await.unwrap();
    let database = first.schema.database.clone();
    first.release();
    root.run("create table t (tenant_id bigint); grant select on t to app").await;
    database.suspect();
    let start = tokio::time::Instant::now();
    let lease = route(&pools).checkout(Want::default()).await.unwrap();
    assert!(exposed(&lease) == ["public.t"] || start.elapsed() >= Duration::from_secs(1));
}
