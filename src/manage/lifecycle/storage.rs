//! Rows and bytes for every tenant, wherever it is placed.

use std::collections::HashMap;

use super::error::Result;
use super::rows::{Census, Extent, Footprint, Size, own_size};
use super::site::Atlas;
use crate::catalog::Survey;
use crate::config::tenancy::{Tenant, TenantName};
use crate::config::{Config, Database, ServerUrl};
use crate::postgres::act_as;

type Sizes = HashMap<TenantName, Size>;

/// The tenants of one PostgreSQL database. There is at least one.
struct Household<'a> {
    database: &'a Database,
    tenants: Vec<&'a Tenant>,
}

/// Makes one connection to each database. A tenant with no `owner_url` is left out.
pub(crate) async fn storage(config: &Config, survey: &Survey) -> Result<Sizes> {
    let mut households: HashMap<ServerUrl, Household<'_>> = HashMap::new();
    for database in config.databases.values() {
        for tenant in survey.directory.tenants() {
            let Some(url) = tenant.placement.owner_url(database) else { continue };
            let household = households.entry(url).or_insert(Household { database, tenants: Vec::new() });
            // Two names for one database count once.
            if household.database.name == database.name {
                household.tenants.push(tenant);
            }
        }
    }
    let (atlas, mut sizes) = (Atlas::new(config, survey), Sizes::new());
    for household in households.into_values() {
        household.measure(config, &atlas, &mut sizes).await?;
    }
    Ok(sizes)
}

impl<'a> Household<'a> {
    async fn measure(self, config: &Config, atlas: &Atlas<'a>, sizes: &mut Sizes) -> Result<()> {
        let Self { database, tenants } = self;
        let site_of = |tenant: &Tenant| atlas.site(database, tenant, &tenant.placement);
        let first = site_of(tenants[0])?;
        let client = first.connect().await?;
        let model = first.scope.model.current(&client).await?;
        let act_as = async |tenant: &Tenant| {
            act_as(&client, database.seal.as_ref(), &config.tenant_setting, &tenant.id).await
        };
        let mut add = |tenant: &Tenant, size| *sizes.entry(tenant.name.clone()).or_default() += size;
        // Tenants placed in one schema see the same shared tables, and those with their own see the fewest.
        let mut sharers: HashMap<Option<&String>, Vec<&Tenant>> = HashMap::new();
        for tenant in tenants {
            let extent = atlas.extent(database, tenant, &tenant.placement);
            if extent != Extent::Rows {
                act_as(tenant).await?;
                let footprint =
                    Footprint::with_model(&client, &site_of(tenant)?.scope, model.clone()).await?;
                add(tenant, own_size(&client, &footprint).await?);
            }
            if extent != Extent::Database {
                let schema = tenant.placement.schema.as_ref().filter(|_| extent == Extent::Rows);
                sharers.entry(schema).or_default().push(tenant);
            }
        }
        for tenants in sharers.into_values() {
            let footprint =
                Footprint::with_model(&client, &site_of(tenants[0])?.scope, model.clone()).await?;
            let mut census = Census::begin(&client, &footprint).await?;
            if census.needs_each_tenant() {
                for tenant in &tenants {
                    act_as(tenant).await?;
                    census.count_visible(&client).await?;
                }
            }
            let by_id = census.sizes(&client).await?;
            for tenant in tenants {
                add(tenant, by_id.get(&*tenant.id).copied().unwrap_or_default());
            }
        }
        Ok(())
    }
}
