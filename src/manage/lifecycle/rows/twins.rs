//! Whether the tables at the destination of a move can take the place of those at its source.

use std::collections::HashSet;

use tokio_postgres::Client;
use tokio_postgres::types::Oid;

use super::footprint::Footprint;
use super::scope::Scope;
use super::table::Table;
use crate::manage::lifecycle::error::{Result, refuse};

/// The table at the destination that takes the rows of `from`.
pub(super) fn twin_of<'a>(from: &Table, there: &'a Footprint) -> Result<&'a Table> {
    let label = &from.label;
    let Some(to) = there.tables().find(|table| table.label == *label) else {
        refuse!("the destination has no tenant table {label}; run your migrations there first");
    };
    if let Some(column) = from.columns.iter().find(|column| !to.columns.contains(column)) {
        refuse!("{label} has no column {column} at the destination");
    }
    Ok(to)
}

/// Refuses unless each table has a twin that the tenant will use in its stead.
pub(crate) async fn ensure_twins(
    (source, here): (&Client, &Footprint),
    (target, there): (&Client, &Footprint),
) -> Result<()> {
    let (granted_here, granted_there) = (granted(source, here).await?, granted(target, there).await?);
    for from in here.tables() {
        let to = twin_of(from, there)?;
        if granted_here.contains(&from.oid) && !granted_there.contains(&to.oid) {
            let (role, label) = (&there.scope.server_url.user, &to.label);
            refuse!(
                "the role {role} cannot read {label} at the destination; grant it the tables there first"
            );
        }
    }
    if here.scope.is_within_database()
        && let Some(fk) =
            here.foreign_keys.iter().find(|fk| there.table(fk.child).or(there.table(fk.parent)).is_some())
    {
        refuse!(
            "the constraint {} on {} ties the two schemas together; have it refer to a table of its own schema",
            fk.name,
            fk.child_name
        );
    }
    if here.scope.schema_change.is_some() && there.scope.first_schema() == "public" {
        ensure_public_is_unused(source, here).await?;
    }
    Ok(())
}

/// The tables that the server role can read.
async fn granted(client: &Client, footprint: &Footprint) -> Result<HashSet<Oid>> {
    const GRANTED: &str = "
        SELECT c.oid FROM pg_class c, pg_roles r
        WHERE c.oid = ANY ($1) AND rolname = $2::text
          AND has_schema_privilege(r.oid, relnamespace, 'USAGE') AND has_any_column_privilege(r.oid, c.oid, 'SELECT')";
    let rows = client.query(GRANTED, &[&footprint.oids(), &footprint.scope.server_url.user]).await?;
    Ok(rows.iter().map(|row| row.get(0)).collect())
}

/// A tenant with a schema reaches the tables in `public` too. Its rows there could not be told from those that arrive.
async fn ensure_public_is_unused(source: &Client, here: &Footprint) -> Result<()> {
    let all = Footprint::discover(source, &Scope { schema_change: None, ..here.scope.clone() }).await?;
    for table in all.tables().filter(|table| here.table(table.oid).is_none()) {
        let Some(name) = table.label.strip_prefix("public.") else { continue };
        let is_hidden = here.tables().chain(&here.common).any(|own| own.label == name);
        if !is_hidden || !here.scope.is_within_database() && table.count(source).await? > 0 {
            refuse!(
                "the tenant has the use of the shared table {} besides its schema {}, so it cannot leave the schema; \
                 keep all of its rows in tables of that schema first",
                table.label,
                here.scope.first_schema()
            );
        }
    }
    Ok(())
}
