//! Whether the tables at the destination of a move can take the place of those at its source.

use std::collections::HashSet;

use tokio_postgres::Client;
use tokio_postgres::types::Oid;

use super::footprint::Footprint;
use super::scope::Scope;
use super::table::{Table, exists};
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
    // Its values are not copied.
    if let Some(column) = from.generated.iter().find(|column| !to.generated.contains(column)) {
        refuse!("{label} has no generated column {column} at the destination");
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
    if here.scope.schema_change.is_some() {
        ensure_none_unpaired(target, here, there).await?;
        ensure_none_outdated(target, here, there).await?;
    }
    Ok(())
}

/// A move empties the tenant's tables at the destination, and would not fill one that has no twin at the source.
async fn ensure_none_unpaired(target: &Client, here: &Footprint, there: &Footprint) -> Result<()> {
    for to in there.tables().filter(|to| to.whole && !here.tables().any(|from| from.label == to.label)) {
        if exists(target, &to.tenant_rows()).await? {
            refuse!(
                "{} has rows at the destination, and is not among the tenant's tables at the source. If no tenant \
                 owns its rows, say so at both ends: COMMENT ON TABLE {} IS 'landlord:common'",
                to.label,
                to.name
            );
        }
    }
    Ok(())
}

/// A view keeps to the tables that it was made on, whatever the `search_path`, and so do some functions. One on a table
/// that no longer has the tenant's rows would show it none, with no error.
async fn ensure_none_outdated(target: &Client, here: &Footprint, there: &Footprint) -> Result<()> {
    const OUTDATED: &str = concat!(
        "WITH RECURSIVE schemas AS MATERIALIZED (",
        include_str!("../../../../sql/footprint_schemas.sql"),
        "),",
        include_str!("../../../../sql/move_outdated.sql")
    );
    let (scope, schema) = (&there.scope, there.scope.first_schema());
    let old_schema = if scope.is_within_database() { here.scope.first_schema() } else { "public" };
    if old_schema == schema {
        return Ok(());
    }
    let (tables, role) = (there.oids(), &scope.server_url.user);
    let found = target
        .query_opt(OUTDATED, &[&scope.foreign_schemas, &scope.schema, &tables, &old_schema, role])
        .await?;
    let Some(found) = found else { return Ok(()) };
    let (kind, name): (&str, &str) = (found.get("kind"), found.get("name"));
    refuse!(
        "the {kind} {name} reads tables of the schema {old_schema}, where it would not find the tenant's rows; create \
         it in the schema {schema} too, on the tables there. If the tenant does not use it, say so: \
         COMMENT ON {} {name} IS 'landlord:common'",
        kind.to_uppercase()
    )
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
