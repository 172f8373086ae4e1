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

use super::table::{Link, OnDelete, Table};

/// Splits tables into those that hold tenants' rows, each with its filter, and the rest.
pub(super) fn attribute(mut rest: Vec<Table>, links: &[Link], tenant_id: &str) -> (Vec<Table>, Vec<Table>) {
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
    while let Some((place, through)) = next_child(&rest, &owned, links) {
        let mut table = rest.remove(place);
        follow(&mut table, &through, &owned);
        owned.push(table);
    }
    (owned, rest)
}

/// The keys of `table` that can say whose a row is.
pub(super) fn attributing<'a>(table: &Table, links: &'a [Link]) -> impl Iterator<Item = &'a Link> {
    links.iter().filter(|link| {
        link.child == table.oid
            && link.parent != table.oid
            && link.on_delete != OnDelete::Detach
            && !table.declared_common
    })
}

/// The place in `rest` of a table that can now be attributed, and the keys by which.
fn next_child<'a>(rest: &[Table], owned: &[Table], links: &'a [Link]) -> Option<(usize, Vec<&'a Link>)> {
    let known: HashSet<Oid> = owned.iter().map(|table| table.oid).collect();
    let usable = |table| attributing(table, links).filter(|link| known.contains(&link.parent));
    let mut tables = rest.iter().enumerate();
    let required = tables.find_map(|(place, table)| Some((place, usable(table).find(|link| link.required)?)));
    if let Some((place, link)) = required {
        return Some((place, vec![link]));
    }
    // A table waits for all its parents that can be attributed, unless they wait for it in a circle.
    let pending = descendants(rest, &known, links);
    let waits = |table| attributing(table, links).any(|link| pending.contains(&link.parent));
    let ready = rest.iter().enumerate().filter(|(_, table)| usable(table).next().is_some());
    let (place, table) = ready.min_by_key(|(_, table)| waits(table))?;
    Some((place, usable(table).collect()))
}

/// The tables of `rest` whose keys lead to a `known` one, at any remove.
fn descendants(rest: &[Table], known: &HashSet<Oid>, links: &[Link]) -> HashSet<Oid> {
    let mut found = HashSet::new();
    loop {
        let before = found.len();
        for table in rest {
            if attributing(table, links)
                .any(|link| known.contains(&link.parent) || found.contains(&link.parent))
            {
                found.insert(table.oid);
            }
        }
        if found.len() == before {
            return found;
        }
    }
}

fn follow(table: &mut Table, through: &[&Link], owned: &[Table]) {
    let (mut filters, mut owners) = (Vec::new(), Vec::new());
    for link in through {
        let Some(parent) = owned.iter().find(|parent| parent.oid == link.parent) else { continue };
        filters.push(link.refers_to(&parent.tenant_rows()));
        let join = link.join(&format!("t{}", table.oid), &format!("t{}", parent.oid));
        owners.push(format!("(SELECT {} FROM {} WHERE {join} LIMIT 1)", parent.owner, parent.all_rows()));
        table.through.push(link.oid);
    }
    table.filter = filters.join(" OR ");
    table.owner = match &owners[..] {
        [owner] => owner.clone(),
        several => format!("coalesce({}::text)", several.join("::text, ")),
    };
}
