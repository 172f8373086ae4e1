//! Findings about keys and indexes that leave out the tenant column.
//!
//! PostgreSQL checks constraints without row security, so their errors tell of other tenants' rows.

use super::finding::{Finding, Kind, Severity};
use super::inventory::Inventory;
use super::snapshot::{Column, ForeignKey, Index, Relation, RelationKind};

pub(super) fn findings(inventory: &Inventory<'_>) -> Vec<Finding> {
    let mut findings = Vec::new();
    for (table, column) in inventory.tenant_tables().filter(|(table, _)| table.kind == RelationKind::Table) {
        findings.extend(table.indexes.iter().filter_map(|index| unique(table, column, index)));
        findings.extend(leading_index(table, column));
    }
    for table in inventory.relations() {
        findings.extend(table.foreign_keys.iter().filter_map(|key| foreign_key(inventory, table, key)));
    }
    findings
}

fn unique(table: &Relation, column: &Column, index: &Index) -> Option<Finding> {
    if !index.unique || index.ignored || index.inherited || index.columns.contains(&column.name) {
        return None;
    }
    let fix = match &index.constraint {
        Some(constraint) => {
            let operator = if constraint.definition.starts_with("EXCLUDE") { " WITH =" } else { "" };
            let definition = led_by(&format!("{}{operator}", column.name), &constraint.definition);
            let name = &constraint.name;
            format!("ALTER TABLE {} DROP CONSTRAINT {name}, ADD CONSTRAINT {name} {definition};", table.name)
        }
        None => {
            let definition = led_by(&column.name, &index.definition).replacen(" ON ONLY ", " ON ", 1);
            format!("DROP INDEX {};\n{definition};", index.name)
        }
    };
    let problem =
        format!("it spans the tenants of {}, so one can learn or block another's values", table.name);
    Some(Kind::UniqueWithoutTenant.found(Severity::Warning, &index.name, problem, fix))
}

/// Puts `column` first in the first list of `definition`.
fn led_by(column: &str, definition: &str) -> String {
    let start = unquoted(definition, '(').next().map_or(0, |at| at + 1);
    format!("{}{column}, {}", &definition[..start], &definition[start..])
}

/// The offsets at which `symbol` stands outside quoted names.
fn unquoted(definition: &str, symbol: char) -> impl Iterator<Item = usize> {
    let mut is_quoted = false;
    definition.char_indices().filter_map(move |(at, found)| {
        is_quoted ^= found == '"';
        (found == symbol && !is_quoted).then_some(at)
    })
}

fn leading_index(table: &Relation, column: &Column) -> Option<Finding> {
    let leads = |index: &Index| index.whole && index.columns.first() == Some(&column.name);
    // A partition gets its indexes from its parent, where the finding belongs.
    if table.parent.is_some() || table.indexes.iter().any(leads) {
        return None;
    }
    let concurrently = if table.is_partitioned { "" } else { " CONCURRENTLY" };
    let problem =
        format!("no index leads with {}, so a tenant's queries may scan every tenant's rows", column.name);
    let fix = format!("CREATE INDEX{concurrently} ON {} ({});", table.name, column.name);
    Some(Kind::NoTenantIndex.found(Severity::Warning, &table.name, problem, fix))
}

fn foreign_key(inventory: &Inventory<'_>, table: &Relation, key: &ForeignKey) -> Option<Finding> {
    let target = inventory.relation(key.target).filter(|_| !key.ignored)?;
    let there = inventory.tenant_column(target)?;
    let object = format!("{} ON {}", key.name, table.name);
    let Some(here) = inventory.tenant_column(table) else {
        let problem = format!(
            "its rows belong to rows of {}, but it has no tenant column and no row security",
            target.name
        );
        let fix = format!(
            "ALTER TABLE {} ADD COLUMN {} {};\n-- Then fill and protect it: see docs/migrating-a-table.md.",
            table.name, there.name, there.type_name
        );
        let finding =
            Kind::ForeignKeyWithoutTenant.found(Severity::grave_if(table.reachable), &object, problem, fix);
        return (!table.row_security && !inventory.model.is_common(table.oid)).then_some(finding);
    };
    if key.pairs.iter().any(|(from, to)| *from == here.name && *to == there.name) {
        return None;
    }
    let problem =
        format!("a row can refer to another tenant's row in {}, and learn that it exists", target.name);
    let fix = widened_key(
        table,
        key,
        target,
        (here, there),
        &actions(key, inventory.snapshot.catalog.major_version),
    );
    Some(Kind::ForeignKeyWithoutTenant.found(Severity::Warning, &object, problem, fix))
}

fn widened_key(
    table: &Relation,
    key: &ForeignKey,
    target: &Relation,
    (here, there): (&Column, &Column),
    actions: &str,
) -> String {
    let (from, mut to): (Vec<&str>, Vec<&str>) = key.pairs.iter().map(|(from, to)| (&**from, &**to)).unzip();
    to.insert(0, &there.name);
    let has_index = target.indexes.iter().any(|index| index.unique && index.whole && index.columns == to);
    let (from, to, name) = (from.join(", "), to.join(", "), &key.name);
    let index =
        if has_index { String::new() } else { format!("CREATE UNIQUE INDEX ON {} ({to});\n", target.name) };
    let references = format!("REFERENCES {} ({to}){actions}", target.name);
    let add = format!("ADD CONSTRAINT {name} FOREIGN KEY ({}, {from}) {references}", here.name);
    format!("{index}ALTER TABLE {} DROP CONSTRAINT {name},\n    {add};", table.name)
}

/// What follows `FOREIGN KEY (..) REFERENCES target(..)`, changed so that SET NULL spares the tenant column.
fn actions(key: &ForeignKey, major_version: u32) -> String {
    const SET_NULL: &str = " ON DELETE SET NULL";
    let actions = unquoted(&key.definition, ')').nth(1).map_or("", |at| &key.definition[at + 1..]);
    let columns: Vec<&str> = key.pairs.iter().map(|(column, _)| &**column).collect();
    match major_version {
        _ if actions.contains(&format!("{SET_NULL} (")) => actions.to_owned(),
        ..15 => actions.replace(SET_NULL, " /* ON DELETE SET NULL would need PostgreSQL 15 */"),
        _ => actions.replace(SET_NULL, &format!("{SET_NULL} ({})", columns.join(", "))),
    }
}
