//! What makes a command refuse before it changes anything: rows that it would miss, and rows of others
//! that it would harm.

use postgres_protocol::escape::{escape_identifier, escape_literal};
use tokio_postgres::{Client, GenericClient};

use super::attribution::attributing;
use super::footprint::{Footprint, hidden};
use super::table::{ForeignKey, Selection, Table, exists};
use super::triggers::{Suppress, Suppression};
use super::{common, large_objects, sequences, size, views};
use crate::manage::lifecycle::error::{Context, Result, refuse};

/// Refuses unless all of the tenant's data can be deleted, and nobody else's with it.
pub(crate) async fn ensure_deletable(client: &mut Client, footprint: &Footprint) -> Result<()> {
    footprint.ensure_self_contained(client).await?;
    let snapshot = client.build_transaction().isolation_level(tokio_postgres::IsolationLevel::RepeatableRead);
    let snapshot = snapshot.start().await?;
    footprint.ensure_complete(&snapshot).await?;
    views::ensure_none_shared(&snapshot, footprint).await?;
    Ok(snapshot.commit().await?)
}

/// Refuses unless all of the tenant's data can be taken from `here`, and means the same `there`.
pub(crate) async fn ensure_movable(
    (source, here): (&mut Client, &Footprint),
    (target, there): (&mut Client, &Footprint),
) -> Result<()> {
    ensure_deletable(source, here).await?;
    for table in here.tables() {
        here.ensure_none_stranded(&*source, table, "true").await?;
    }
    there.ensure_exclusive(target).await?;
    if let Some(table) = here.tables().find(|table| !there.tables().any(|twin| twin.label == table.label)) {
        refuse!("the destination has no tenant table {}; run your migrations there first", table.label);
    }
    Suppression::plan(source, &here.oids(), Suppress::Deletes).await?;
    Suppression::plan(target, &there.oids(), Suppress::Writes).await?;
    sequences::ensure_present((&*source, here), (&*target, there)).await?;
    common::ensure_equal(target, there, &common::referred_to(source, here, &here.everything()).await?).await
}

impl Footprint {
    /// Refuses if the tenant may have data that the footprint misses. Needs one snapshot throughout.
    pub(super) async fn ensure_complete(&self, client: &impl GenericClient) -> Result<()> {
        self.ensure_common_is_declared(client).await?;
        for table in self.tables() {
            self.ensure_attributed(client, table).await?;
            if table.secured && table.readable {
                let count = format!("SELECT count(*) FROM {}", table.tenant_rows());
                if self.unfiltered().value(client, &count).await?
                    != Some(table.count(client).await?.to_string())
                {
                    return hidden(table);
                }
            }
        }
        large_objects::ensure_within_reach(client, self).await
    }

    pub(super) async fn ensure_common_is_declared(&self, client: &impl GenericClient) -> Result<()> {
        let mut undeclared = Vec::new();
        for table in self.common.iter().filter(|table| !self.is_excused(table.oid)) {
            let has_rows = match table.readable {
                true => self.unfiltered().exists(client, &table.all_rows()).await?,
                false => size::has_pages(client, table.oid).await?,
            };
            if has_rows {
                undeclared.push(table);
            }
        }
        let Some(first) = undeclared.first() else { return Ok(()) };
        refuse!(
            "cannot tell whose rows are in {}. Protect each such table by its tenant column, or give it the \
             column {} or a foreign key to a tenant's table. If no tenant owns its rows, say so: \
             COMMENT ON TABLE {} IS 'landlord:common'",
            undeclared.iter().map(|table| table.label.as_str()).collect::<Vec<_>>().join(", "),
            self.scope.tenant_column,
            first.name
        )
    }

    /// Refuses if one of the rows that meet `condition` has none of the keys set that could say whose it is.
    pub(super) async fn ensure_no_orphans(
        &self,
        client: &impl GenericClient,
        table: &Table,
        condition: &str,
    ) -> Result<()> {
        let used = self.foreign_keys.iter().filter(|fk| table.through.contains(&fk.oid) && !fk.required);
        let any_set = used.map(|fk| fk.is_set()).collect::<Vec<_>>().join(" OR ");
        let orphans = format!("{} AND NOT ({any_set})", table.rows_where(condition));
        if !any_set.is_empty()
            && !self.is_excused(table.oid)
            && self.unfiltered().exists(client, &orphans).await?
        {
            refuse!(
                "cannot tell whose rows of {} are those whose foreign key is null. Delete them, or give the \
                 table the column {}. If no tenant owns any of its rows, say so: \
                 COMMENT ON TABLE {} IS 'landlord:common'",
                table.label,
                self.scope.tenant_column,
                table.name
            );
        }
        Ok(())
    }

    /// In a place of its own the tenant can have rows without its id, which a move to shared tables would leave behind.
    /// Refuses if one of the rows that meet `condition` is such. Under row security, it has never seen another id.
    pub(super) async fn ensure_none_stranded(
        &self,
        client: &impl GenericClient,
        table: &Table,
        condition: &str,
    ) -> Result<()> {
        let Some(column) = table.key.as_deref().filter(|_| table.is_private && !table.whole) else {
            return Ok(());
        };
        let (Table { oid, owner, label, .. }, id) = (table, escape_literal(&self.scope.tenant_id));
        let is_open = format!("(SELECT NOT relrowsecurity FROM pg_class WHERE oid = {oid})");
        let stranded =
            format!("{} AND ({owner} IS NULL OR {owner} <> {id} AND {is_open})", table.rows_where(condition));
        if exists(client, &stranded).await? {
            refuse!(
                "{label} has rows whose {column} is not {id}, which the move would leave behind; \
                 give them that id, or delete them"
            );
        }
        Ok(())
    }

    /// Checks for these rows what the foreign keys would have, had they not been suppressed with the triggers.
    pub(super) async fn ensure_parents(&self, client: &impl GenericClient, rows: &Selection) -> Result<()> {
        for fk in &self.foreign_keys {
            let Some((child, condition)) = self.table(fk.child).zip(rows.get(&fk.child)) else { continue };
            let rows = child.rows_where(condition);
            let orphans = format!("{rows} AND {} AND NOT {}", fk.is_set(), fk.refers_to(&fk.parent_table));
            if self.unfiltered().exists(client, &orphans).await? {
                refuse!("rows refer to rows that {} lacks (constraint {})", fk.parent_name, fk.name);
            }
        }
        Ok(())
    }

    /// In a table with no tenant column, the keys must give each row one tenant: not none, and not two.
    async fn ensure_attributed(&self, client: &impl GenericClient, table: &Table) -> Result<()> {
        let (label, column) = (&table.label, &self.scope.tenant_column);
        let used = self.foreign_keys.iter().find(|fk| table.through.contains(&fk.oid));
        let Some(required) = used.map(|fk| fk.required) else { return Ok(()) };
        self.ensure_no_orphans(client, table, "true").await?;
        for fk in attributing(table, &self.foreign_keys).filter(|fk| self.may_cross(fk)) {
            let Some(parent) = self.table(fk.parent) else { continue };
            self.ensure_unreferenced(client, fk, &parent.tenant_rows()).await?;
            let foreign = format!(
                "{} WHERE {} AND {} IS NOT NULL",
                parent.all_rows(),
                self.others(parent.oid),
                parent.owner
            );
            let shared = format!("{} AND {}", table.tenant_rows(), fk.refers_to(&foreign));
            if fk.required == required && self.unfiltered().exists(client, &shared).await? {
                refuse!(
                    "rows of {label} refer both to this tenant's rows and to another's (constraint {}); \
                     delete them, or give the table the column {column}",
                    fk.name
                );
            }
        }
        Ok(())
    }

    /// Refuses if deleting these rows would take or change anybody else's.
    pub(crate) async fn ensure_self_contained(&self, client: &impl GenericClient) -> Result<()> {
        self.ensure_exclusive(client).await?;
        for fk in self.foreign_keys.iter().filter(|fk| self.may_cross(fk)) {
            if let Some(parent) = self.table(fk.parent) {
                self.ensure_unreferenced(client, fk, &parent.tenant_rows()).await?;
            }
        }
        Ok(())
    }

    /// Every cascade that leaves the tenant begins with a row of somebody else's that refers to one of its own.
    pub(super) async fn ensure_unreferenced(
        &self,
        client: &impl GenericClient,
        fk: &ForeignKey,
        parent_rows: &str,
    ) -> Result<()> {
        let ForeignKey { child_table, child_name, parent_label, name, .. } = fk;
        let rows = format!("{child_table} WHERE {} AND {}", self.others(fk.child), fk.refers_to(parent_rows));
        let found = self.unfiltered().exists(client, &rows).await;
        if found.context(|| format!("cannot tell whether rows of {child_name} refer to the tenant's"))? {
            refuse!(
                "rows of {child_name} that are not the tenant's refer to its rows in {parent_label} \
                 (constraint {name}); change or delete them first"
            );
        }
        Ok(())
    }

    /// A schema or database that is thought to be one tenant's may be a shared one under another name.
    pub(crate) async fn ensure_exclusive(&self, client: &impl GenericClient) -> Result<()> {
        let id = escape_literal(&self.scope.tenant_id);
        for table in self.tables().filter(|table| table.whole) {
            let label = &table.label;
            if let Some(partition) = &table.foreign_partition {
                refuse!(
                    "{label} should be this tenant's alone, but has the partition {partition}; detach that first"
                );
            }
            let Some(key) = table.key.as_deref().map(escape_identifier) else { continue };
            if self.unfiltered().exists(client, &format!("{} WHERE {key} <> {id}", table.only())).await? {
                refuse!("{label} should be this tenant's alone, but has rows with another {key}");
            }
        }
        Ok(())
    }
}
