//! Reading every tenant's rows as the tables' owner, although row security is forced on it.
//!
//! ON DELETE CASCADE ignores FORCE ROW LEVEL SECURITY, so a check on what it would reach must too. The owner
//! could lift FORCE for a moment, but that locks out the table's readers. Instead the query runs in a trigger
//! that a foreign key of a temporary table fires, where it sees what a cascade sees, and takes no such lock.

use tokio_postgres::GenericClient;

use super::footprint::Footprint;
use crate::manage::lifecycle::error::{Context, Result};

/// Whether row security applies to us on some table that a query reads.
#[derive(Clone, Copy)]
pub(super) struct Unfiltered {
    is_secured: bool,
}

impl Footprint {
    /// For queries on its tables, common ones too, and on the other ends of their foreign keys.
    pub(super) fn unfiltered(&self) -> Unfiltered {
        let mut tables = self.tables().chain(&self.common);
        Unfiltered {
            is_secured: tables.any(|table| table.secured) || self.foreign_keys.iter().any(|fk| fk.secured),
        }
    }
}

impl Unfiltered {
    /// For a query that reads further tables.
    pub(super) fn or_secured(self, is_secured: bool) -> Self {
        Self { is_secured: self.is_secured || is_secured }
    }

    /// Needed only ahead of a read-only transaction, which cannot create the temporary table.
    pub(super) async fn prepare(self, client: &impl GenericClient) -> Result<()> {
        if self.is_secured {
            let created = client.batch_execute(include_str!("../../../../sql/unfiltered.sql")).await;
            created.context(|| "cannot create a temporary table as the role in owner_url".to_owned())?;
        }
        Ok(())
    }

    /// The result, as text, of a query that gives one value.
    pub(super) async fn value(self, client: &impl GenericClient, query: &str) -> Result<Option<String>> {
        let query = format!("SELECT ({query})::text");
        if !self.is_secured {
            return Ok(client.query_one(&query, &[]).await?.get(0));
        }
        self.prepare(client).await?;
        let row = client.query_one("SELECT pg_temp.landlord_unfiltered($1)", &[&query]).await;
        let doing = "cannot read other tenants' rows, for which the role in owner_url must own the table or have BYPASSRLS";
        Ok(row.context(|| doing.to_owned())?.get(0))
    }

    pub(super) async fn exists(self, client: &impl GenericClient, rows: &str) -> Result<bool> {
        Ok(self.value(client, &format!("EXISTS (SELECT FROM {rows})")).await?.as_deref() == Some("true"))
    }
}
