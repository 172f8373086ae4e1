//! The copies of a tenant's rows that moves leave behind, until they are deleted or because they are kept.

use tokio_postgres::Client;

use super::demolition::is_gone;
use super::desk::{Desk, Edit, Leftover, Plan};
use super::error::{Result, refuse};
use super::marks::{Found, Mark, Object};
use super::rows::{Extent, Footprint, Removal, purge};
use super::site::{Atlas, Site};
use super::{Operator, inspect};
use crate::catalog;
use crate::config::tenancy::Tenant;

/// Deletes the copy that a move has left over, if there is one.
pub(super) async fn clear(desk: &mut Desk<'_>, operator: &Operator) -> Result<()> {
    let Some(Plan::Clear { at, extent, .. }) = desk.plan().await? else { return Ok(()) };
    let (tenant, survey) = desk.survey().await?;
    for site in sites(&Atlas::new(desk.config, &survey), &tenant, &Leftover { at, extent })? {
        clear_site(&site, operator).await?;
    }
    desk.advance(Edit::Nothing, None).await?;
    Ok(())
}

/// Ends a move by recording its copy, so that deleting the tenant reaches it.
pub(super) async fn keep(desk: &mut Desk<'_>, copy: Leftover) -> Result<catalog::Mark> {
    let (tenant, survey) = desk.survey().await?;
    // A copy is also kept because its server is out of reach, so that must not stop us.
    for site in sites(&Atlas::new(desk.config, &survey), &tenant, &copy).unwrap_or_default() {
        if let Ok(client) = site.connect().await {
            vacate(&site, &client).await?;
        }
    }
    desk.advance(Edit::Keep(copy), None).await
}

pub(super) async fn clear_site(site: &Site<'_>, operator: &Operator) -> Result<()> {
    if is_gone(site).await? {
        return Ok(());
    }
    let mut client = site.connect().await?;
    let footprint = Footprint::discover(&client, &site.scope).await?;
    let progress = operator.progress("clearing");
    progress.set_length(footprint.counts(&client).await?.iter().map(|(_, rows)| rows).sum());
    purge(&mut client, &footprint, Removal::OfCopy, &progress).await?;
    vacate(site, &client).await
}

/// Marks the tenant's old schema, so that its tables do not pass for shared ones.
async fn vacate(site: &Site<'_>, client: &Client) -> Result<()> {
    if let Some(schema) = site.placement.schema.as_deref().map(Object::Schema)
        && site.scope.extent == Extent::Schema
        && schema.find(client, &site.tenant).await? == Found::Unmarked
    {
        client.batch_execute(&schema.mark(Mark::Vacated, &site.tenant)).await?;
    }
    Ok(())
}

/// The sites that are still only a copy: the catalog may have been edited by hand since.
pub(super) fn sites<'a>(atlas: &Atlas<'a>, tenant: &Tenant, copy: &Leftover) -> Result<Vec<Site<'a>>> {
    let (live, placement) = (atlas.sites(tenant, &tenant.placement)?, copy.at.of(&tenant.placement)?);
    let mut sites = atlas.sites(tenant, &placement)?;
    sites.retain(|site| !live.iter().any(|live| live.is_at(site)));
    for site in &mut sites {
        if copy.extent != Extent::Rows && site.scope.extent != copy.extent {
            refuse!(
                "another tenant now lives in {}, where a copy is left over",
                inspect::describe(&placement)
            );
        }
        site.scope.extent = copy.extent;
    }
    Ok(sites)
}
