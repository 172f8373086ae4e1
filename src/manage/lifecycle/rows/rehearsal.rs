//! Finds what would stop a deletion halfway or leave rows behind, before anything is deleted.

use tokio_postgres::error::SqlState;
use tokio_postgres::types::Oid;
use tokio_postgres::{Client, GenericClient, Transaction};

use super::footprint::Footprint;
use super::table::Table;
use super::triggers::{Suppress, Suppression};
use crate::manage::lifecycle::error::{Context, Result, refuse};

/// How many rows of each table are tried.
const SAMPLE: usize = 100;

/// The tenant may still be at work, and must not wait long for the rows that are tried.
const TIMEOUTS: &str = "SET LOCAL lock_timeout = '200ms'; SET LOCAL statement_timeout = '2s'";

/// These say nothing of the real deletion, which takes every child first and waits for its locks.
const INCONCLUSIVE: [SqlState; 5] = [
    SqlState::FOREIGN_KEY_VIOLATION,
    SqlState::RESTRICT_VIOLATION,
    SqlState::LOCK_NOT_AVAILABLE,
    SqlState::T_R_DEADLOCK_DETECTED,
    SqlState::QUERY_CANCELED,
];

/// Checks the privileges, deletes some rows of each table, and rolls that back.
pub(crate) async fn rehearse_deletion(client: &mut Client, footprint: &Footprint) -> Result<()> {
    // Locking rows to which others could come to refer takes the right to update them.
    const LACKING: &str = "SELECT CASE WHEN NOT has_table_privilege($1::oid, 'DELETE') THEN 'DELETE'
        WHEN $2 AND NOT has_any_column_privilege($1::oid, 'UPDATE') THEN 'UPDATE' END";
    for table in footprint.tables() {
        let is_locked =
            footprint.foreign_keys.iter().any(|fk| fk.parent == table.oid && footprint.may_cross(fk));
        let lacking: Option<String> = client.query_one(LACKING, &[&table.oid, &is_locked]).await?.get(0);
        if let Some(privilege) = lacking
            && table.count(&*client).await? > 0
        {
            refuse!("cannot delete from {}: grant {privilege} on it to the role in owner_url", table.label);
        }
    }
    let mut work = client.transaction().await?;
    work.batch_execute("SET CONSTRAINTS ALL IMMEDIATE").await?;
    for table in footprint.tables().rev() {
        // Disabling a rule would hold up other tenants' writes.
        if Suppression::plan(&mut work, &[table.oid], Suppress::Blockers).await?.is_empty() {
            let tried = try_table(&mut work, table).await;
            tried.context(|| format!("cannot delete from {}, so nothing was deleted", table.label))?;
        }
    }
    Ok(work.rollback().await?)
}

async fn try_table(work: &mut Transaction<'_>, table: &Table) -> Result<()> {
    let rows = table.tenant_rows();
    let sample = format!(
        "{TIMEOUTS}; DELETE FROM {rows} AND ctid = ANY (ARRAY(SELECT ctid FROM {rows} LIMIT {SAMPLE}))"
    );
    let attempt = work.transaction().await?;
    match attempt.batch_execute(&sample).await {
        Err(error) if error.code().is_some_and(|code| INCONCLUSIVE.contains(code)) => {
            attempt.rollback().await?
        }
        other => other.and(attempt.commit().await)?,
    }
    Ok(())
}

impl Footprint {
    /// The foreign tables that have a tenant column. Their rows are on other servers, and are left there.
    pub(crate) async fn foreign_tables(&self, client: &impl GenericClient) -> Result<Vec<String>> {
        const FOREIGN: &str = "SELECT relnamespace::regnamespace || '.' || relname FROM pg_class
            WHERE relkind = 'f' AND NOT relispartition AND relnamespace = ANY ($1) AND oid = ANY ($2) ORDER BY 1";
        let tables = self.model.tenant_tables().map(|table| table.oid).filter(|oid| !self.is_excused(*oid));
        let tables: Vec<Oid> = tables.collect();
        Ok(client.query(FOREIGN, &[&self.schemas, &tables]).await?.iter().map(|row| row.get(0)).collect())
    }
}
