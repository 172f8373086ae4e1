//! The rules for which rows are a tenant's, strongest first:
//!
//! 1. All rows of a schema or database that it has to itself.
//! 2. Those with its id in the tenant column.
//! 3. In a table with no such column, those whose NOT NULL foreign key leads to a row of the tenant.
//! 4. Failing that, those whose nullable keys do.
//!
//! The last two do not apply to a table that is marked `landlord:common`.

use std::collections::HashSet;

use postgres_protocol::escape::{escape_identifier, escape_literal};
use tokio_postgres::types::Oid;

use super::table::{ForeignKey, OnDelete, Table};

/// Splits tables into those that hold tenants' rows, each with its filter, and the rest.
pub(super) fn attribute(
    mut rest: Vec<Table>,
    foreign_keys: &[ForeignKey],
    tenant_id: &str,
) -> (Vec<Table>, Vec<Table>) {
    let id = escape_literal(tenant_id);
    let mut owned: Vec<_> = rest.extract_if(.., |table| table.whole || table.key.is_some()).collect();
    for table in &mut owned {
        (table.filter, table.owner) = match table.key.as_deref().filter(|_| !table.whole) {
            Some(key) => {
                let key = format!("t{}.{}", table.oid, escape_identifier(key));
                (format!("{key} = {id}"), key)
            }
            None => ("true".to_owned(), id.clone()),
        };
    }
    while let Some((place, through)) = next_child(&rest, &owned, foreign_keys) {
        let mut table = rest.remove(place);
        follow(&mut table, &through, &owned);
        owned.push(table);
    }
    (owned, rest)
}

/// The keys of `table` that can say whose a row is.
pub(super) fn attributing<'a>(
    table: &Table,
    foreign_keys: &'a [ForeignKey],
) -> impl Iterator<Item = &'a ForeignKey> {
    foreign_keys.iter().filter(|fk| {
        fk.child == table.oid
            && fk.parent != table.oid
            && fk.on_delete != OnDelete::Detach
            && !table.declared_common
    })
}

/// The index in `rest` of a table that can now be attributed, and the keys by which.
fn next_child<'a>(
    rest: &[Table],
    owned: &[Table],
    foreign_keys: &'a [ForeignKey],
) -> Option<(usize, Vec<&'a ForeignKey>)> {
    let known: HashSet<Oid> = owned.iter().map(|table| table.oid).collect();
    let usable = |table| attributing(table, foreign_keys).filter(|fk| known.contains(&fk.parent));
    let mut tables = rest.iter().enumerate();
    let required = tables.find_map(|(place, table)| Some((place, usable(table).find(|fk| fk.required)?)));
    if let Some((place, fk)) = required {
        return Some((place, vec![fk]));
    }
    // A table waits for all its parents that can be attributed, unless they wait for it in a cycle.
    let pending = descendants(rest, &known, foreign_keys);
    let waits = |table| attributing(table, foreign_keys).any(|fk| pending.contains(&fk.parent));
    let ready = rest.iter().enumerate().filter(|(_, table)| usable(table).next().is_some());
    let (place, table) = ready.min_by_key(|(_, table)| waits(table))?;
    Some((place, usable(table).collect()))
}

/// The tables of `rest` whose keys lead to a `known` one, directly or not.
fn descendants(rest: &[Table], known: &HashSet<Oid>, foreign_keys: &[ForeignKey]) -> HashSet<Oid> {
    let mut found = HashSet::new();
    loop {
        let before = found.len();
        for table in rest {
            if attributing(table, foreign_keys)
                .any(|fk| known.contains(&fk.parent) || found.contains(&fk.parent))
            {
                found.insert(table.oid);
            }
        }
        if found.len() == before {
            return found;
        }
    }
}

fn follow(table: &mut Table, through: &[&ForeignKey], owned: &[Table]) {
    let (mut filters, mut owners) = (Vec::new(), Vec::new());
    for fk in through {
        let Some(parent) = owned.iter().find(|parent| parent.oid == fk.parent) else { continue };
        filters.push(fk.refers_to(&parent.tenant_rows()));
        let join = fk.join(&format!("t{}", table.oid), &format!("t{}", parent.oid));
        owners.push(format!("(SELECT {} FROM {} WHERE {join} LIMIT 1)", parent.owner, parent.all_rows()));
        table.through.push(fk.oid);
    }
    table.filter = filters.join(" OR ");
    table.owner = match &owners[..] {
        [owner] => owner.clone(),
        several => format!("coalesce({}::text)", several.join("::text, ")),
    };
}
