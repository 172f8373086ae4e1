//! The fence: triggers by which a database refuses writes for tenants that have left it.
//!
//! Poolers that know of a move send the tenant elsewhere, but one that is cut off from the catalog does not,
//! and neither does a job that connects directly. The fence stops both. It takes over from the gate of the
//! [change log](super::change_log) after the switch, and stays for good.

use std::collections::BTreeSet;
use std::time::Duration;

use postgres_protocol::escape::{escape_identifier, escape_literal};
use tokio_postgres::{Client, GenericClient};

use super::footprint::Footprint;
use super::scope::{Extent, Scope};
use super::table::{Table, exists};
use super::table_lock::Attempts;
use crate::manage::lifecycle::error::{Context, Result};

/// The function checks that too, but a call for each row would slow the deletion of the old copy.
const NOT_PAST_FENCE: &str = "coalesce(current_setting('landlord.past_fence', true), '') <> 'on'";

/// A table and its partitions, each with the ids that are fenced off: one trigger's arguments.
const PARTS: &str = "
    SELECT c.oid::regclass::text, c.relkind = 'r', coalesce(t.tgargs, ''), c.oid = $1
    FROM pg_class c LEFT JOIN pg_trigger t ON t.tgrelid = c.oid AND t.tgname = 'landlord_fence'
    WHERE c.relkind IN ('r', 'p') AND (c.oid = $1 OR c.oid IN (SELECT relid FROM pg_partition_tree($1::oid)))";

pub(super) async fn create_functions(client: &Client) -> Result<()> {
    let created = client.batch_execute(include_str!("../../../../sql/fence.sql")).await;
    created.context(|| "cannot create schema landlord_fence".to_owned())
}

pub(crate) async fn raise_fence(client: &mut Client, footprint: &Footprint, timeout: Duration) -> Result<()> {
    Change { footprint, wanted: Fence::Up }.apply(client, timeout).await
}

/// Takes no lock where there is no fence.
pub(crate) async fn lift_fence(client: &mut Client, footprint: &Footprint, timeout: Duration) -> Result<()> {
    Change { footprint, wanted: Fence::Down }.apply(client, timeout).await
}

/// Whether a fence here may concern the tenant: one on its id, or any, if it has tables to itself.
pub(crate) async fn has_fence(client: &Client, scope: &Scope) -> Result<bool> {
    const LISTS: &str = "SELECT DISTINCT tgargs FROM pg_trigger WHERE tgname = 'landlord_fence'";
    let concerns = |ids: BTreeSet<&str>| ids.contains(&*scope.tenant_id) || scope.extent != Extent::Rows;
    Ok(client.query(LISTS, &[]).await?.iter().any(|list| concerns(ids(list.get(0)))))
}

/// The label of a table in which the tenant would find rows that a move has left behind.
pub(crate) async fn fenced_copy<'a>(client: &Client, footprint: &'a Footprint) -> Result<Option<&'a str>> {
    for table in footprint.tables() {
        let parts = client.query(PARTS, &[&table.oid]).await?;
        let concerns = |id: &&str| table.whole || *id == footprint.scope.tenant_id;
        let is_fenced = parts.iter().any(|part| ids(part.get(2)).iter().any(concerns));
        if is_fenced && exists(client, &table.tenant_rows()).await? {
            return Ok(Some(&table.label));
        }
    }
    Ok(None)
}

fn ids(arguments: &[u8]) -> BTreeSet<&str> {
    str::from_utf8(arguments).unwrap_or_default().split_terminator('\0').collect()
}

struct Change<'a> {
    footprint: &'a Footprint,
    wanted: Fence,
}

enum Fence {
    Up,
    Down,
}

impl Change<'_> {
    async fn apply(&self, client: &mut Client, timeout: Duration) -> Result<()> {
        for table in self.footprint.tables() {
            let changed = self.apply_to(client, table, timeout).await;
            changed.context(|| format!("cannot change the fence on {}", table.label))?;
        }
        Ok(())
    }

    async fn apply_to(&self, client: &mut Client, table: &Table, timeout: Duration) -> Result<()> {
        if self.statements(client, table).await?.is_empty() {
            return Ok(());
        }
        create_functions(client).await?;
        let mut attempts = Attempts::for_writers(table.only(), timeout);
        loop {
            let work = attempts.begin(client).await?;
            let statements = self.statements(&work, table).await?;
            if attempts.commit(work, &statements).await? {
                return Ok(());
            }
            attempts.ensure_time_left()?;
        }
    }

    async fn statements(&self, client: &impl GenericClient, table: &Table) -> Result<String> {
        let mut sql = String::new();
        for row in client.query(PARTS, &[&table.oid]).await? {
            let mut part =
                Part { name: row.get(0), holds_rows: row.get(1), is_root: row.get(3), ids: ids(row.get(2)) };
            let id = self.footprint.scope.tenant_id.as_str();
            let is_changed = match self.wanted {
                Fence::Up => part.ids.insert(id),
                Fence::Down => part.ids.remove(id),
            };
            if is_changed {
                sql += &part.triggers(table, &self.footprint.scope.tenant_setting);
            }
        }
        Ok(sql)
    }
}

/// A table or one of its partitions.
struct Part<'a> {
    name: &'a str,
    holds_rows: bool,
    is_root: bool,
    /// The ids of the tenants whose writes are refused.
    ids: BTreeSet<&'a str>,
}

impl Part<'_> {
    /// Conditions stand in WHEN clauses, so that other tenants' writes call no function. The statement
    /// trigger also stops an UPDATE that would find no row, once the old copy is gone.
    fn triggers(&self, table: &Table, tenant_setting: &str) -> String {
        let ids = self.ids.iter().map(|id| escape_literal(id)).collect::<Vec<_>>().join(", ");
        let tenant = format!("current_setting({}, true)", escape_literal(tenant_setting));
        let when = if table.whole { "true".to_owned() } else { format!("{tenant} IN ({ids})") };
        let writes = "INSERT OR UPDATE OR DELETE";
        let mut sql =
            self.trigger("", &format!("{writes} OR TRUNCATE"), "STATEMENT", &when, &format!("refuse({ids})"));
        match table.key.as_deref().map(escape_identifier) {
            // Partitions that are made later inherit this one.
            Some(key) if self.is_root && !self.holds_rows => {
                sql += &self.trigger(
                    "_inherited",
                    "INSERT OR UPDATE",
                    "ROW",
                    &format!("NEW.{key} IN ({ids})"),
                    "refuse()",
                );
            }
            _ if !self.holds_rows => {}
            Some(key) => {
                sql += &self.trigger(
                    "_new",
                    "INSERT OR UPDATE",
                    "ROW",
                    &format!("NEW.{key} IN ({ids})"),
                    "refuse()",
                );
                sql += &self.trigger(
                    "_old",
                    "UPDATE OR DELETE",
                    "ROW",
                    &format!("OLD.{key} IN ({ids}) AND {NOT_PAST_FENCE}"),
                    "refuse()",
                );
            }
            None if table.whole => {}
            // A WHEN clause cannot look at the parent, so a function does, for writers that set no tenant.
            None => {
                let call = format!("refuse_by_parent({})", escape_literal(&table.is_row_of(&ids)));
                sql +=
                    &self.trigger("_parent", writes, "ROW", &format!("coalesce({tenant}, '') = ''"), &call);
            }
        }
        sql
    }

    /// With nobody left to fence off, the trigger stays and never fires: dropping it would block readers.
    /// ALWAYS takes in writers that set `session_replication_role`.
    fn trigger(&self, suffix: &str, events: &str, each: &str, when: &str, call: &str) -> String {
        let when = if self.ids.is_empty() { "false" } else { when };
        format!(
            "CREATE OR REPLACE TRIGGER landlord_fence{suffix} BEFORE {events} ON {0} FOR EACH {each}
             WHEN ({when}) EXECUTE FUNCTION landlord_fence.{call};
             ALTER TABLE {0} ENABLE ALWAYS TRIGGER landlord_fence{suffix};",
            self.name
        )
    }
}
