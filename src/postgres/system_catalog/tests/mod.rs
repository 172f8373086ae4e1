//! The reader and the model together, on real servers.

mod changes;
pub(crate) mod server;
mod statements;

use std::sync::Arc;

use tokio_postgres::Client;

use self::server::{ClientExt, Cluster, connect};
use crate::protocol::model::Policy;

/// A database of its own, with connections as the superuser and as the server role.
struct Database {
    root: Client,
    app: Client,
    url: String,
}

impl Database {
    async fn new(cluster: &Arc<Cluster>, name: &str, ddl: &str) -> Self {
        cluster.root().await.run(&format!("create database {name}")).await;
        let url = cluster.url("postgres", name);
        let root = connect(&url).await;
        root.run(ddl).await;
        Self { root, app: connect(&cluster.url("app", name)).await, url }
    }
}

fn policy() -> Policy {
    Policy {
        tenant_setting: "app.tenant_id".into(),
        tenant_column: "tenant_id".into(),
        private_schemas: vec!["acme".into()],
        ..Policy::default()
    }
}
