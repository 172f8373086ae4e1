//! Rows and bytes for every tenant, wherever it is placed.

use std::collections::HashMap;

use super::error::Result;
use super::placement::PlacementMap;
use super::rows::{Extent, Footprint, SharedRowCounts, Size, own_size};
use crate::catalog::Survey;
use crate::config::tenancy::{Tenant, TenantName};
use crate::config::{Config, Database, ServerUrl};
use crate::postgres::act_as;

type Sizes = HashMap<TenantName, Size>;

/// The tenants of one PostgreSQL database. There is at least one.
struct DatabaseTenants<'a> {
    database: &'a Database,
    tenants: Vec<&'a Tenant>,
}

/// Makes one connection to each database. A tenant with no `owner_url` is left out.
pub(crate) async fn storage(config: &Config, survey: &Survey) -> Result<Sizes> {
    let mut groups: HashMap<ServerUrl, DatabaseTenants<'_>> = HashMap::new();
    for database in config.databases.values() {
        for tenant in survey.directory.tenants() {
            let Some(url) = tenant.placement.owner_url(database) else { continue };
            let group = groups.entry(url).or_insert(DatabaseTenants { database, tenants: Vec::new() });
            // Two names for one database count once.
            if group.database.name == database.name {
                group.tenants.push(tenant);
            }
        }
    }
    let (placements, mut sizes) = (PlacementMap::new(config, survey), Sizes::new());
    for group in groups.into_values() {
        group.measure(config, &placements, &mut sizes).await?;
    }
    Ok(sizes)
}

impl<'a> DatabaseTenants<'a> {
    async fn measure(self, config: &Config, placements: &PlacementMap<'a>, sizes: &mut Sizes) -> Result<()> {
        let Self { database, tenants } = self;
        let database_of = |tenant: &Tenant| placements.locate_in(database, tenant, &tenant.placement);
        let first = database_of(tenants[0])?;
        let client = first.connect().await?;
        let model = first.scope.model.current(&client).await?;
        let act_as = async |tenant: &Tenant| {
            act_as(&client, database.seal.as_ref(), &config.tenant_setting, &tenant.id).await
        };
        let mut add = |tenant: &Tenant, size| *sizes.entry(tenant.name.clone()).or_default() += size;
        // Tenants that see the same shared tables are counted together, by the schema that they share, if any.
        let mut sharers: HashMap<Option<&String>, Vec<&Tenant>> = HashMap::new();
        for tenant in tenants {
            let extent = placements.extent(database, tenant, &tenant.placement);
            if extent != Extent::Rows {
                act_as(tenant).await?;
                let footprint =
                    Footprint::with_model(&client, &database_of(tenant)?.scope, model.clone()).await?;
                add(tenant, own_size(&client, &footprint).await?);
            }
            if extent != Extent::Database {
                let schema = tenant.placement.schema.as_ref().filter(|_| extent == Extent::Rows);
                sharers.entry(schema).or_default().push(tenant);
            }
        }
        for tenants in sharers.into_values() {
            let footprint =
                Footprint::with_model(&client, &database_of(tenants[0])?.scope, model.clone()).await?;
            let mut counts = SharedRowCounts::begin(&client, &footprint).await?;
            if counts.needs_each_tenant() {
                for tenant in &tenants {
                    act_as(tenant).await?;
                    counts.count_visible(&client).await?;
                }
            }
            let by_id = counts.sizes(&client).await?;
            for tenant in tenants {
                add(tenant, by_id.get(&*tenant.id).copied().unwrap_or_default());
            }
        }
        Ok(())
    }
}
