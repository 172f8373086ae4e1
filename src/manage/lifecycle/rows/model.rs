//! The schema model of the database that holds a tenant's rows, which says what the tenant tables are.

use std::sync::Arc;

use tokio::sync::Mutex;
use tokio_postgres::Client;

use crate::manage::lifecycle::error::{Context, Result, refuse};
use crate::postgres::system_catalog;
use crate::protocol::model::{Catalog, Model, Policy};

/// Keeps the last reading, since a command looks several times, and some of them while the tenant waits.
#[derive(Clone)]
pub(crate) struct ModelCache {
    policy: Policy,
    last: Arc<Mutex<Option<Reading>>>,
}

struct Reading {
    catalog: Catalog,
    model: Arc<Model>,
}

impl ModelCache {
    pub(crate) fn new(tenant_setting: &str, tenant_column: &str) -> Self {
        let (tenant_setting, tenant_column) = (tenant_setting.to_owned(), tenant_column.to_owned());
        Self { policy: Policy { tenant_setting, tenant_column, ..Policy::default() }, last: Arc::default() }
    }

    /// The model of the database as `client` sees it now.
    pub(crate) async fn current(&self, client: &Client) -> Result<Arc<Model>> {
        let mut last = self.last.lock().await;
        let catalog = system_catalog::read_in_place(client, last.as_ref().map(|it| &it.catalog)).await?;
        if !catalog.is_complete {
            refuse!("the database's system catalogs are too large to read");
        }
        if let Some(same) = last.as_ref().filter(|it| it.catalog.stamps == catalog.stamps) {
            return Ok(same.model.clone());
        }
        let policy = self.policy.clone();
        let build = move || Reading { model: Arc::new(Model::new(&catalog, &policy)), catalog };
        let reading = tokio::task::spawn_blocking(build).await.context(|| "cannot read the schema".into())?;
        Ok(last.insert(reading).model.clone())
    }
}
