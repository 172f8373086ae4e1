//! The fence: triggers by which a database refuses writes for tenants that have left it.
//!
//! Holding a tenant on every pooler keeps errors from its clients, but cannot bind a pooler that is cut
//! off from the catalog, or a job that connects directly. The fence binds them all. Creating a trigger
//! waits for the table's running writers, so once it stands, every write that will ever commit has.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use postgres_protocol::escape::{escape_identifier, escape_literal};
use tokio_postgres::error::SqlState;
use tokio_postgres::{Client, GenericClient};

use super::footprint::{Footprint, Table};
use crate::lifecycle::error::{Context, Error, Result, refuse};

/// Other tenants' writes queue behind our request for a table's lock, so we ask only briefly.
const LOCK_PATIENCE: &str = "50ms";
const RETRY_AFTER: Duration = Duration::from_millis(200);

/// Landlord's own connections set `landlord.past_fence`. The fence prevents accidents, not attacks:
/// whoever sets it loses only their own writes.
const FUNCTION: &str = "
    SELECT pg_advisory_xact_lock(hashtext('landlord_fence'));
    DO $do$ BEGIN
        IF to_regnamespace('landlord_fence') IS NULL THEN
            CREATE SCHEMA landlord_fence;
            CREATE FUNCTION landlord_fence.refuse() RETURNS trigger
            LANGUAGE plpgsql SET search_path = pg_catalog AS $$
            BEGIN
                IF current_setting('landlord.past_fence', true) = 'on' THEN
                    RETURN CASE TG_OP WHEN 'DELETE' THEN OLD ELSE NEW END;
                END IF;
                RAISE 'this tenant is moving or has moved to another database'
                    USING ERRCODE = 'object_not_in_prerequisite_state';
            END $$;
        END IF;
    END $do$";

/// A table and its partitions, each with the ids that are fenced off: one trigger's arguments.
const PARTS: &str = "
    SELECT c.oid::regclass::text, c.relkind = 'r', coalesce(t.tgargs, '')
    FROM pg_class c LEFT JOIN pg_trigger t ON t.tgrelid = c.oid AND t.tgname = 'landlord_fence'
    WHERE c.relkind IN ('r', 'p') AND (c.oid = $1 OR c.oid IN (SELECT relid FROM pg_partition_tree($1::oid)))";

pub(crate) async fn raise_fence(
    client: &mut Client,
    footprint: &Footprint,
    tenant_setting: &str,
    patience: Duration,
) -> Result<()> {
    client.batch_execute(FUNCTION).await.context(|| "cannot create schema landlord_fence".to_owned())?;
    Change { footprint, tenant_setting, fenced: true }.apply(client, patience).await
}

pub(crate) async fn is_fenced(client: &Client, tenant_id: &str) -> Result<bool> {
    const LISTS: &str = "SELECT DISTINCT tgargs FROM pg_trigger WHERE tgname = 'landlord_fence'";
    Ok(client.query(LISTS, &[]).await?.iter().any(|list| ids(list.get(0)).contains(tenant_id)))
}

fn ids(arguments: &[u8]) -> BTreeSet<&str> {
    str::from_utf8(arguments).unwrap_or_default().split_terminator('\0').collect()
}

/// Takes no lock where there is no fence.
pub(crate) async fn lift_fence(
    client: &mut Client,
    footprint: &Footprint,
    tenant_setting: &str,
    patience: Duration,
) -> Result<()> {
    Change { footprint, tenant_setting, fenced: false }.apply(client, patience).await
}

struct Change<'a> {
    footprint: &'a Footprint,
    tenant_setting: &'a str,
    fenced: bool,
}

impl Change<'_> {
    async fn apply(&self, client: &mut Client, patience: Duration) -> Result<()> {
        let deadline = Instant::now() + patience;
        for table in self.footprint.tables() {
            loop {
                match self.try_table(client, table).await {
                    Err(Error::Database(error)) if error.code() == Some(&SqlState::LOCK_NOT_AVAILABLE) => {}
                    other => {
                        break other.context(|| format!("cannot change the fence on {}", table.label))?;
                    }
                }
                if Instant::now() > deadline {
                    refuse!("a transaction that wrote to {} stayed open for too long", table.label);
                }
                tokio::time::sleep(RETRY_AFTER).await;
            }
        }
        Ok(())
    }

    async fn try_table(&self, client: &mut Client, table: &Table) -> Result<()> {
        if self.statements(client, table).await?.is_empty() {
            return Ok(());
        }
        let work = client.transaction().await?;
        // This lock stops no writer. It waits out autovacuum, and other moves that edit the same list.
        let only = table.only();
        work.batch_execute(&format!(
            "SET LOCAL lock_timeout = '5s'; LOCK {only} IN SHARE UPDATE EXCLUSIVE MODE;
             SET LOCAL lock_timeout = '{LOCK_PATIENCE}'"
        ))
        .await?;
        let statements = self.statements(&work, table).await?;
        work.batch_execute(&statements).await?;
        Ok(work.commit().await?)
    }

    async fn statements(&self, client: &impl GenericClient, table: &Table) -> Result<String> {
        let mut sql = String::new();
        for part in client.query(PARTS, &[&table.oid]).await? {
            let mut ids = ids(part.get(2));
            let id = self.footprint.scope.tenant_id.as_str();
            if if self.fenced { ids.insert(id) } else { ids.remove(id) } {
                sql += &self.triggers(table, part.get(0), part.get(1), &ids);
            }
        }
        Ok(sql)
    }

    /// Conditions stand in WHEN clauses, so that other tenants' writes call no function. The statement
    /// trigger also stops an UPDATE that would find no row, once the old copy is gone.
    fn triggers(&self, table: &Table, part: &str, holds_rows: bool, ids: &BTreeSet<&str>) -> String {
        let arguments = ids.iter().map(|id| escape_literal(id)).collect::<Vec<_>>().join(", ");
        let is_fenced = |value: &str| match ids.is_empty() {
            true => "false".to_owned(),
            false => format!("{value} IN ({arguments})"),
        };
        let trigger = |name: &str, events: &str, each: &str, when: &str, arguments: &str| {
            format!(
                "CREATE OR REPLACE TRIGGER {name} BEFORE {events} ON {part} FOR EACH {each}
                 WHEN ({when}) EXECUTE FUNCTION landlord_fence.refuse({arguments});"
            )
        };
        let when = match table.whole {
            false => is_fenced(&format!("current_setting({}, true)", escape_literal(self.tenant_setting))),
            true => (!ids.is_empty()).to_string(),
        };
        let writes = "INSERT OR UPDATE OR DELETE OR TRUNCATE";
        let mut sql = trigger("landlord_fence", writes, "STATEMENT", &when, &arguments);
        if let Some(key) = table.key.as_deref().filter(|_| holds_rows).map(escape_identifier) {
            sql += &trigger(
                "landlord_fence_new",
                "INSERT OR UPDATE",
                "ROW",
                &is_fenced(&format!("NEW.{key}")),
                "",
            );
            sql += &trigger(
                "landlord_fence_old",
                "UPDATE OR DELETE",
                "ROW",
                &is_fenced(&format!("OLD.{key}")),
                "",
            );
        }
        sql
    }
}
