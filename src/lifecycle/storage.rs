//! Rows and bytes for every tenant, wherever it is placed.

use std::collections::HashMap;

use super::error::Result;
use super::rows::{Census, Extent, Footprint, Size, own_size};
use super::site::Atlas;
use crate::config::{Config, ServerUrl};
use crate::seal;
use crate::tenancy::{Directory, Tenant, TenantName};

/// Makes one connection to each database. A tenant with no `owner_url` is left out.
pub(crate) async fn storage(config: &Config, directory: &Directory) -> Result<HashMap<TenantName, Size>> {
    let atlas = Atlas::new(config, directory);
    let mut residents: HashMap<ServerUrl, (_, Vec<&Tenant>)> = HashMap::new();
    for database in config.databases.values() {
        for tenant in directory.tenants() {
            let Some(url) = tenant.placement.owner_url(database) else { continue };
            let (first, tenants) = residents.entry(url).or_insert((database, Vec::new()));
            // Two names for one database count once.
            if first.name == database.name {
                tenants.push(tenant);
            }
        }
    }
    let mut sizes: HashMap<TenantName, Size> = HashMap::new();
    for (database, tenants) in residents.into_values() {
        let site_of = |tenant: &Tenant| atlas.site(database, tenant, &tenant.placement);
        let client = site_of(tenants[0])?.connect().await?;
        let act_as = async |tenant: &Tenant| {
            seal::act_as(&client, database.seal.as_ref(), &config.tenant_setting, &tenant.id).await
        };
        // Tenants placed in one schema see the same shared tables, and those with their own see the fewest.
        let mut sharers: HashMap<Option<&String>, Vec<&Tenant>> = HashMap::new();
        for &tenant in &tenants {
            let extent = atlas.extent(database, tenant, &tenant.placement);
            if extent != Extent::Rows {
                act_as(tenant).await?;
                let footprint = Footprint::discover(&client, &site_of(tenant)?.scope).await?;
                *sizes.entry(tenant.name.clone()).or_default() += own_size(&client, &footprint).await?;
            }
            if extent != Extent::Database {
                let schema = tenant.placement.schema.as_ref().filter(|_| extent == Extent::Rows);
                sharers.entry(schema).or_default().push(tenant);
            }
        }
        for tenants in sharers.into_values() {
            let footprint = Footprint::discover(&client, &site_of(tenants[0])?.scope).await?;
            let mut census = Census::begin(&client, &footprint).await?;
            if census.needs_each_tenant() {
                for tenant in &tenants {
                    act_as(tenant).await?;
                    census.count_visible(&client).await?;
                }
            }
            let by_id = census.sizes(&client).await?;
            for tenant in tenants {
                *sizes.entry(tenant.name.clone()).or_default() +=
                    by_id.get(&*tenant.id).copied().unwrap_or_default();
            }
        }
    }
    Ok(sizes)
}
