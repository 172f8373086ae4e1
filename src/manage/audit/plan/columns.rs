//! Gives the tenant column to a table whose rows belong to tenants' rows, and fills it from their parents.

use super::{Change, text, with_all_rows};
use crate::manage::audit::finding::{Finding, Kind, Severity};
use crate::manage::audit::inventory::{Backfill, Inventory, Origin};
use crate::manage::audit::ownership::ADDED;
use crate::manage::audit::snapshot::{Column, ForeignKey, Relation};
use crate::manage::audit::step::{Phase, Step, Topic, code, dollar_quoted, literal, tables};

/// Triggers fire in the order of their names, and the application's own may set the keys that this one follows.
const TRIGGER: &str = "zz_landlord_fill";

struct Fill<'a> {
    inventory: &'a Inventory<'a>,
    table: &'a Relation,
    column: &'a Column,
    /// Each with its target and the target's tenant column.
    parents: Vec<(&'a ForeignKey, &'a Relation, &'a Column)>,
    rank: usize,
}

fn fills<'a>(inventory: &'a Inventory<'a>) -> impl Iterator<Item = Fill<'a>> {
    inventory.backfills.iter().enumerate().filter_map(move |(rank, Backfill { table, keys })| {
        let parent = |key: &&'a ForeignKey| {
            let target = inventory.relation(key.target)?;
            Some((*key, target, inventory.tenant_column(target)?))
        };
        let parents = keys.iter().filter_map(parent).collect();
        Some(Fill { inventory, table, column: inventory.tenant_column(table)?, parents, rank })
    })
}

pub(super) fn findings(inventory: &Inventory<'_>) -> Vec<Finding> {
    let mut findings: Vec<_> = fills(inventory).filter(Fill::is_new).filter_map(|it| it.finding()).collect();
    let is_open = |table: &&Relation| {
        inventory.tenant_column(table).is_none()
            && !table.row_security
            && !inventory.model.is_common(table.oid)
    };
    // What is left are those for which no plan is safe, as when it is unsure whose the parent's rows are.
    for table in inventory.relations().filter(is_open) {
        findings.extend(table.foreign_keys.iter().filter(|key| !key.ignored).find_map(|key| {
            let target = inventory.relation(key.target).filter(|it| inventory.tenant_column(it).is_some())?;
            Some(lacks_column(table, key, target))
        }));
    }
    findings
}

/// Fills the columns that are there but may be empty, as after a run that was interrupted.
pub(super) fn resumed(inventory: &Inventory<'_>) -> Vec<Step> {
    fills(inventory).filter(|fill| !fill.is_new()).map(|fill| fill.step()).collect()
}

fn lacks_column(table: &Relation, key: &ForeignKey, target: &Relation) -> Finding {
    Kind::ForeignKeyWithoutTenant.found(
        Severity::grave_if(table.reachable),
        &format!("{} ON {}", key.name, table.name),
        format!(
            "its rows belong to rows of {}, but it has no tenant column and no row security",
            target.name
        ),
        "-- Add the tenant column and fill it, or put landlord:common in the table's comment.",
    )
}

impl Fill<'_> {
    fn is_new(&self) -> bool {
        self.inventory.origin(self.table) == Some(Origin::Missing)
    }

    fn finding(&self) -> Option<Finding> {
        let (table, Column { name: column, bare_name, type_name, .. }) = (&self.table.name, self.column);
        let add = format!(
            "ALTER TABLE {table} ADD COLUMN {column} {type_name};\nCOMMENT ON COLUMN {table}.{column} IS {};",
            literal(ADDED)
        );
        let mut change = Change::default();
        let step = Phase::AddColumns.call("add_column", &[literal(table), literal(bare_name), code(&add)]);
        change.push(add, step);
        change.steps.push(Topic::AddedColumns.item(table));
        change.push(format!("{}\n{}", self.trigger(), self.update()), self.step());
        let (key, target, _) = self.parents.first()?;
        Some(change.mends(lacks_column(self.table, key, target)))
    }

    fn step(&self) -> Step {
        let arguments = [
            literal(&self.table.name),
            literal(&self.column.bare_name),
            tables(self.parents.iter().map(|(_, target, _)| &*target.name)),
            code(&self.tenant(None)),
            code(&self.trigger()),
        ];
        Step { rank: self.rank, ..Phase::Backfill.call("backfill", &arguments) }
    }

    /// The tenant of the row named `new`.
    fn tenant(&self, otherwise: Option<String>) -> String {
        let lookups = self.parents.iter().map(|(key, target, there)| {
            format!(
                "(SELECT parent.{} FROM {} AS parent WHERE {})",
                there.name,
                target.own_rows(),
                key.condition("new")
            )
        });
        match &lookups.chain(otherwise).collect::<Vec<_>>()[..] {
            [only] => only.clone(),
            several => format!("coalesce({})", several.join(", ")),
        }
    }

    /// It stays, for jobs that write with no tenant. For a tenant the column's default comes first.
    fn trigger(&self) -> String {
        let Column { name: column, type_name, .. } = self.column;
        let function = text::quoted(&text::name(&self.table.bare_name, "_fill_tenant"));
        let function = format!("{}.{function}()", self.table.schema);
        let tenant = self.tenant(Some(format!("landlord.tenant_id()::{type_name}")));
        let body = dollar_quoted(&format!("\n    BEGIN new.{column} := {tenant}; RETURN new; END "));
        let mut sql =
            format!("CREATE OR REPLACE FUNCTION {function} RETURNS trigger LANGUAGE plpgsql AS {body};");
        // A partition gets its parent's triggers, but a child by inheritance does not.
        for table in self.inventory.tree(self.table).into_iter().filter(|it| !it.is_partition) {
            sql += &format!(
                "\nCREATE OR REPLACE TRIGGER {TRIGGER} BEFORE INSERT OR UPDATE ON {}\n    \
                 FOR EACH ROW WHEN (new.{column} IS NULL) EXECUTE FUNCTION {function};",
                table.name
            );
        }
        sql
    }

    /// The backfill as one statement, which the application's triggers do not see.
    fn update(&self) -> String {
        let (table, column) = (&self.table.name, &self.column.name);
        let (mut disable, mut enable) = (String::new(), String::new());
        for member in self
            .inventory
            .tree(self.table)
            .into_iter()
            .filter(|it| self.table.oid == it.oid || !it.is_partitioned)
        {
            for trigger in &member.update_triggers {
                let always = if trigger.fires_always { " ALWAYS" } else { "" };
                disable += &format!("ALTER TABLE ONLY {} DISABLE TRIGGER {}; ", member.name, trigger.name);
                enable +=
                    &format!(" ALTER TABLE ONLY {} ENABLE{always} TRIGGER {};", member.name, trigger.name);
            }
        }
        let tenant = self.tenant(None);
        let mut update = format!("UPDATE {table} AS new SET {column} = {tenant}");
        // A row may have to wait for another row of the same table.
        let repeats = self.parents.iter().any(|(_, target, _)| target.oid == self.table.oid);
        if repeats {
            update = format!(
                "LOOP {update}\n    WHERE {column} IS NULL AND {tenant} IS NOT NULL; EXIT WHEN NOT FOUND; END LOOP"
            );
        }
        if repeats || !disable.is_empty() {
            update =
                format!("DO {}", dollar_quoted(&format!("BEGIN {disable}\n    {update};\n   {enable} END")));
        }
        update.push(';');
        let parents: Vec<_> = self.parents.iter().map(|(_, target, _)| *target).collect();
        format!(
            "{}\nALTER TABLE {table} ALTER {column} SET NOT NULL;",
            with_all_rows(self.inventory, &parents, update)
        )
    }
}
