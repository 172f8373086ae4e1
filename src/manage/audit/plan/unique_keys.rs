//! Adds the tenant column to unique and exclusion keys. Each keeps its name.

use super::indexes::{Indexes, Scoping, Successor};
use super::{Change, text};
use crate::manage::audit::finding::{Finding, Kind, Severity};
use crate::manage::audit::snapshot::{Column, Index, Relation};
use crate::manage::audit::step::{Phase, Topic, code, literal};

pub(super) fn finding(
    indexes: &mut Indexes<'_>,
    table: &Relation,
    column: &Column,
    old: &Index,
) -> Option<Finding> {
    let found = |fix: &str| {
        let problem =
            format!("it spans the tenants of {}, so one can learn or block another's values", table.name);
        Kind::UniqueWithoutTenant.found(Severity::Warning, &old.name, problem, fix)
    };
    let by_hand = |advice: &str| {
        Some(found(&format!(
            "-- {}, or put landlord:ignore in its comment.",
            advice.replace(char::is_control, " ")
        )))
    };
    let mut change = Change::default();
    let scoping = indexes.scoping(table, column, old);
    let swap = match scoping {
        Scoping::Unneeded => return None,
        Scoping::Referenced(key, of) => {
            return by_hand(&format!("Change {key} ON {of}, which needs it as it is"));
        }
        Scoping::GroupsAView => return by_hand("Change the views whose GROUP BY relies on it"),
        Scoping::SingleColumn => return by_hand("Use an access method that takes several columns"),
        Scoping::Drop => format!("-- A failed build left it invalid.\n{}", drop(table, old)),
        Scoping::UnderLock => rebuild(table, column, old),
        Scoping::Concurrent => match indexes.successor(&mut change, table, column, old) {
            Successor::Own(name) => swap(table, old, &text::quoted(&name)),
            Successor::Shared => drop(table, old),
        },
    };
    let mut arguments =
        vec![literal(&table.name), literal(&column.bare_name), literal(&old.name), code(&swap)];
    arguments.extend((scoping == Scoping::UnderLock).then(|| "builds => true".to_owned()));
    change.push(swap, Phase::UniqueKeys.call("scope_unique_key", &arguments));
    if old.valid && !old.exclusion {
        let primary = if old.primary { ", its primary key" } else { "" };
        change.steps.push(Topic::Upserts.item(format!(
            "{} ({}){primary}",
            table.name,
            old.columns.join(", ")
        )));
    }
    Some(change.mends(found("")))
}

fn drop(table: &Relation, old: &Index) -> String {
    match &old.constraint {
        Some(constraint) => format!("ALTER TABLE {} DROP CONSTRAINT {};", table.name, constraint.name),
        None => format!("DROP INDEX {};", old.name),
    }
}

fn swap(table: &Relation, old: &Index, new: &str) -> String {
    let Relation { name: on, schema, .. } = table;
    let swap = match &old.constraint {
        None => {
            format!("{}\nALTER INDEX {schema}.{new} RENAME TO {};", drop(table, old), unqualified(table, old))
        }
        Some(it) if table.is_partitioned => {
            format!("{}\nALTER TABLE {on} RENAME CONSTRAINT {new} TO {};", drop(table, old), it.name)
        }
        Some(it) => {
            let (name, kind) = (&it.name, if old.primary { "PRIMARY KEY" } else { "UNIQUE" });
            format!(
                "ALTER TABLE {on} DROP CONSTRAINT {name}, ADD CONSTRAINT {name} {kind} USING INDEX {new};"
            )
        }
    };
    swap + &properties(table, old)
}

fn rebuild(table: &Relation, column: &Column, old: &Index) -> String {
    let Some(constraint) = &old.constraint else { return String::new() };
    let operator = if constraint.definition.starts_with("EXCLUDE") { " WITH =" } else { "" };
    let definition = text::led_by(&format!("{}{operator}", column.name), &constraint.definition);
    let extension = match text::after_table(&old.definition).starts_with("USING gist") {
        true => format!("CREATE EXTENSION IF NOT EXISTS btree_gist SCHEMA {};\n", table.schema),
        false => String::new(),
    };
    let (on, name) = (&table.name, &constraint.name);
    format!(
        "{extension}ALTER TABLE {on} DROP CONSTRAINT {name}, ADD CONSTRAINT {name} {definition};{}",
        properties(table, old)
    )
}

/// Gives the new index what went with the old one.
fn properties(table: &Relation, old: &Index) -> String {
    let mut sql = String::new();
    if old.replica_identity {
        sql += &format!(
            "\nALTER TABLE {} REPLICA IDENTITY USING INDEX {};",
            table.name,
            unqualified(table, old)
        );
    }
    if let Some(comment) = old.comment.as_deref().map(literal) {
        sql += &match &old.constraint {
            Some(constraint) => {
                format!("\nCOMMENT ON CONSTRAINT {} ON {} IS {comment};", constraint.name, table.name)
            }
            None => format!("\nCOMMENT ON INDEX {} IS {comment};", old.name),
        };
    }
    sql
}

fn unqualified<'a>(table: &Relation, index: &'a Index) -> &'a str {
    index.name.strip_prefix(&format!("{}.", table.schema)).unwrap_or(&index.name)
}
