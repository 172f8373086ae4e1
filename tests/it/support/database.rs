//! A database for one test.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use tokio_postgres::Client;

use super::{ClientExt, Cluster, Rows, Startup, Wire, connect};

/// A database in which `migrator` may create schemas. It lasts as long as its cluster.
#[derive(Clone)]
pub struct Database {
    pub cluster: Arc<Cluster>,
    pub name: String,
}

impl Database {
    /// On the shared cluster, with schema.sql: `orders` (tenant N has 10 * N rows), `notes`, `tickets`.
    pub async fn new() -> Database {
        Database::on(&Cluster::shared().await).await
    }

    /// With schema.sql, on a cluster of the test's choice.
    pub async fn on(cluster: &Arc<Cluster>) -> Database {
        let database = Database::empty_on(cluster).await;
        database.run(include_str!("schema.sql")).await;
        database
    }

    /// On the shared cluster, with no tables.
    pub async fn empty() -> Database {
        Database::empty_on(&Cluster::shared().await).await
    }

    pub async fn empty_on(cluster: &Arc<Cluster>) -> Database {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let name = format!("test_{}", COUNT.fetch_add(1, Ordering::Relaxed));
        let root = cluster.root().await;
        root.run(&format!("create database {name} template template0")).await;
        root.run(&format!("grant create on database {name} to migrator")).await;
        Database { cluster: cluster.clone(), name }
    }

    pub fn url(&self, role: &str) -> String {
        self.cluster.url(role, &self.name)
    }

    pub async fn client(&self, role: &str) -> Client {
        connect(&self.url(role)).await
    }

    /// Runs `sql` as the superuser, on a new connection; so do `rows` and `value`.
    pub async fn run(&self, sql: &str) {
        self.client("postgres").await.run(sql).await;
    }

    pub async fn rows(&self, sql: &str) -> Rows {
        self.client("postgres").await.rows(sql).await
    }

    pub async fn value(&self, sql: &str) -> String {
        self.client("postgres").await.value(sql).await
    }

    /// Counts `app`'s connections, but for the watcher's, that meet `condition` in pg_stat_activity, e.g. `state = 'active'`.
    pub async fn backends(&self, condition: &str) -> usize {
        let ours =
            "datname = current_database() and usename = 'app' and application_name <> 'landlord schema'";
        let sql = format!("select count(*) from pg_stat_activity where {ours} and ({condition})");
        self.value(&sql).await.parse().unwrap()
    }

    /// A raw login as `role`, straight to PostgreSQL.
    pub fn startup(&self, role: &str) -> Startup {
        Startup::new(self.cluster.port, role).database(&self.name)
    }

    /// The oracle: a connection of its own that has this tenant for its whole life.
    pub async fn private(&self, tenant_id: &str) -> Wire {
        self.startup("app").parameter("app.tenant_id", tenant_id).connect().await.unwrap()
    }
}
