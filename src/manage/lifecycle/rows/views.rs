//! Materialized views. Nothing can be inserted into one, so the tenant's own are refreshed from its rows.

use postgres_protocol::escape::{escape_identifier, escape_literal};
use tokio_postgres::GenericClient;

use super::footprint::Footprint;
use super::table::{exists, qualified};
use crate::manage::lifecycle::error::{Context, Result, refuse};

struct View {
    label: String,
    name: String,
    /// Whether it is the tenant's alone.
    is_own: bool,
    populated: bool,
    /// Whether it is made from the tenant's tables, or from a function, and is not declared common.
    may_show_tenant: bool,
    has_key: bool,
}

/// Each comes after those that it reads.
async fn all(client: &impl GenericClient, footprint: &Footprint) -> Result<Vec<View>> {
    const VIEWS: &str = include_str!("../../../../sql/footprint_views.sql");
    let (scope, tables) = (&footprint.scope, footprint.oids());
    let rows = client.query(VIEWS, &[&footprint.schemas, &tables, &scope.tenant_column]).await?;
    let views = rows.iter().map(|row| {
        let (schema, name) = (row.get("schema"), row.get("name"));
        View {
            label: scope.label(schema, name),
            name: qualified(schema, name),
            is_own: scope.owns(schema),
            populated: row.get("populated"),
            may_show_tenant: row.get("may_show_tenant") && !footprint.is_excused(row.get("oid")),
            has_key: row.get("has_key"),
        }
    });
    Ok(views.collect())
}

/// The labels of the tenant's own views that have contents.
pub(super) async fn populated(client: &impl GenericClient, footprint: &Footprint) -> Result<Vec<String>> {
    let views = all(client, footprint).await?.into_iter();
    Ok(views.filter(|view| view.is_own && view.populated).map(|view| view.label).collect())
}

/// Refreshing a shared view would change what other tenants see, so that is for the application to do.
pub(super) async fn ensure_none_shared(client: &impl GenericClient, footprint: &Footprint) -> Result<()> {
    let (key, id) =
        (escape_identifier(&footprint.scope.tenant_column), escape_literal(&footprint.scope.tenant_id));
    let views = all(client, footprint).await?;
    for view in views.iter().filter(|view| !view.is_own && view.populated && view.may_show_tenant) {
        let View { label, name, .. } = view;
        let rows = if view.has_key { format!("{name} WHERE {key} = {id}") } else { name.clone() };
        if exists(client, &rows).await.context(|| format!("cannot read {label}"))? {
            refuse!(
                "the materialized view {label} is shared, so the tenant's rows cannot be taken out of it. If you \
                 will refresh it afterwards, say so: COMMENT ON MATERIALIZED VIEW {name} IS 'landlord:common'"
            );
        }
    }
    Ok(())
}

/// Refreshes the tenant's own views that have contents, or are `wanted` to.
pub(super) async fn refresh(
    client: &impl GenericClient,
    footprint: &Footprint,
    wanted: &[String],
) -> Result<()> {
    let mut views = all(client, footprint).await?;
    views.retain(|view| view.is_own && (view.populated || wanted.contains(&view.label)));
    if let Some(label) = wanted.iter().find(|label| !views.iter().any(|view| view.label == **label)) {
        refuse!("the destination has no materialized view {label}; run your migrations there first");
    }
    for View { label, name, .. } in views {
        let refreshed = client.batch_execute(&format!("REFRESH MATERIALIZED VIEW {name}")).await;
        refreshed.context(|| format!("cannot refresh {label}"))?;
    }
    Ok(())
}

/// Refreshes the tenant's own views while it may be reading them, and returns the labels of those left as they were:
/// without a unique index a refresh locks readers out, which is done only if `may_block`.
pub(super) async fn refresh_in_use(
    client: &impl GenericClient,
    footprint: &Footprint,
    may_block: bool,
) -> Result<Vec<String>> {
    let mut stale = Vec::new();
    for View { label, name, is_own, populated, .. } in all(client, footprint).await? {
        let is_done = !(is_own && populated)
            || client.batch_execute(&format!("REFRESH MATERIALIZED VIEW CONCURRENTLY {name}")).await.is_ok()
            || may_block && client.batch_execute(&format!("REFRESH MATERIALIZED VIEW {name}")).await.is_ok();
        if !is_done {
            stale.push(label);
        }
    }
    Ok(stale)
}

/// Takes the contents out of the tenant's own views.
pub(super) async fn empty(client: &impl GenericClient, footprint: &Footprint) -> Result<()> {
    for view in all(client, footprint).await?.iter().filter(|view| view.is_own && view.populated) {
        let emptied =
            client.batch_execute(&format!("REFRESH MATERIALIZED VIEW {} WITH NO DATA", view.name)).await;
        emptied.context(|| format!("cannot empty {}", view.label))?;
    }
    Ok(())
}
