//! Where a tenant's rows are, how much of that place is its own, and connecting there as the tables' owner.

use std::collections::HashMap;

use postgres_protocol::escape::escape_identifier;
use tokio_postgres::Client;

use super::error::{Context, Result, refuse};
use super::rows::{Extent, Scope};
use crate::backend::dial;
use crate::config::{Config, Database, Host, ServerUrl};
use crate::seal;
use crate::tenancy::{Directory, Placement, Tenant};

/// Values print the same on every server, no role's timeout cuts a copy short, and if we vanish the
/// server lets go of our locks.
const SESSION: &str = "
    SET DateStyle = 'ISO, YMD'; SET IntervalStyle = postgres; SET TimeZone = UTC; SET extra_float_digits = 3;
    SET bytea_output = hex; SET lc_monetary = 'C'; SET default_transaction_isolation = 'read committed';
    SET statement_timeout = 0; SET idle_in_transaction_session_timeout = 0; SET synchronous_commit = on;
    SET tcp_keepalives_idle = 10; SET tcp_keepalives_interval = 5; SET tcp_keepalives_count = 3;
    SET landlord.past_fence = on";

/// One tenant's place in one database.
pub(super) struct Site<'a> {
    pub(super) config: &'a Config,
    pub(super) database: &'a Database,
    /// With the role that owns the tables.
    pub(super) url: ServerUrl,
    pub(super) scope: Scope,
}

impl Site<'_> {
    /// A connection that acts as the tenant, for tables whose owner is under row security too.
    pub(super) async fn connect(&self) -> Result<Client> {
        let client = connect(&self.url).await?;
        client.batch_execute(SESSION).await?;
        if let Some(schema) = &self.scope.schema {
            client.batch_execute(&format!("SET search_path = {}, public", escape_identifier(schema))).await?;
        }
        let keys = self.database.seal.as_ref();
        seal::act_as(&client, keys, &self.config.tenant_setting, &self.scope.tenant_id).await?;
        Ok(client)
    }

    pub(super) fn is_at(&self, other: &Self) -> bool {
        address(&self.url) == address(&other.url)
    }
}

pub(super) async fn connect(url: &ServerUrl) -> Result<Client> {
    dial::connect(url).await.context(|| format!("cannot connect to {url}"))
}

type Address = (Vec<Host>, String);

fn address(url: &ServerUrl) -> Address {
    (url.hosts.clone(), url.database.clone())
}

/// Who lives in one database.
#[derive(Default)]
struct Residents<'a> {
    /// Whether it is a stamp's own database, where any tenant may be placed.
    common: bool,
    tenants: Vec<&'a Tenant>,
}

/// Who lives where. A place is a tenant's own only if nobody else is placed there.
pub(super) struct Atlas<'a> {
    config: &'a Config,
    residents: HashMap<Address, Residents<'a>>,
}

impl<'a> Atlas<'a> {
    pub(super) fn new(config: &'a Config, directory: &'a Directory) -> Self {
        let mut residents: HashMap<Address, Residents<'_>> = HashMap::new();
        for database in config.databases.values() {
            for stamp in database.stamps.values().chain([&database.home]) {
                residents.entry(address(&stamp.url)).or_default().common = true;
            }
            for tenant in directory.tenants().filter(|tenant| is_set_apart(&tenant.placement)) {
                if let Some(url) = tenant.placement.server_url(database) {
                    residents.entry(address(&url)).or_default().tenants.push(tenant);
                }
            }
        }
        Self { config, residents }
    }

    /// The tenant's site in each database that can serve `placement`, once for each real database.
    pub(super) fn sites(&self, tenant: &Tenant, placement: &Placement) -> Result<Vec<Site<'a>>> {
        let mut databases: Vec<&Database> =
            self.config.databases.values().map(|database| &**database).collect();
        // Of two names for one database, one with an `owner_url` will do.
        databases.sort_by_key(|database| placement.owner_url(database).is_none());
        let (mut seen, mut sites) = (Vec::new(), Vec::new());
        for database in databases {
            // With no role in its URL, a database is for direct users only.
            let Some(url) = placement.server_url(database).filter(|url| !url.user.is_empty()) else {
                continue;
            };
            if !seen.contains(&address(&url)) {
                seen.push(address(&url));
                sites.push(self.site(database, tenant, placement)?);
            }
        }
        if sites.is_empty() {
            refuse!("no database has the stamp `{}`", placement.stamp.as_deref().unwrap_or_default());
        }
        Ok(sites)
    }

    pub(super) fn site(
        &self,
        database: &'a Database,
        tenant: &Tenant,
        placement: &Placement,
    ) -> Result<Site<'a>> {
        let Some(url) = placement.owner_url(database) else {
            let stamp = placement.stamp.as_ref().map(|stamp| format!(".stamps.{stamp}")).unwrap_or_default();
            refuse!(
                "add owner_url, with the role that owns the tables, to [databases.{}{stamp}]",
                database.name
            );
        };
        let schemas =
            self.others(database, tenant, placement).1.filter_map(|other| other.placement.schema.as_ref());
        let is_foreign = |schema: &&String| *schema != "public" && Some(*schema) != placement.schema.as_ref();
        let scope = Scope {
            extent: self.extent(database, tenant, placement),
            tenant_id: tenant.id.to_string(),
            tenant_column: database.tenant_column.clone(),
            schema: placement.schema.clone(),
            foreign_schemas: schemas.filter(is_foreign).cloned().collect(),
        };
        Ok(Site { config: self.config, database, url, scope })
    }

    pub(super) fn extent(&self, database: &Database, tenant: &Tenant, placement: &Placement) -> Extent {
        if !is_set_apart(placement) {
            return Extent::Rows;
        }
        let (common, mut others) = self.others(database, tenant, placement);
        match placement.schema.as_deref() {
            None | Some("public") if !common && others.next().is_none() => Extent::Database,
            None | Some("public") => Extent::Rows,
            Some(_) if others.any(|other| other.placement.schema == placement.schema) => Extent::Rows,
            Some(_) => Extent::Schema,
        }
    }

    /// Whether the place is a stamp's own database, and the other tenants that are set apart in it.
    fn others(
        &self,
        database: &Database,
        tenant: &Tenant,
        placement: &Placement,
    ) -> (bool, impl Iterator<Item = &'a Tenant>) {
        let residents = placement.server_url(database).and_then(|url| self.residents.get(&address(&url)));
        let tenants = residents.into_iter().flat_map(|residents| &residents.tenants).copied();
        (
            residents.is_some_and(|residents| residents.common),
            tenants.filter(|other| other.name != tenant.name),
        )
    }
}

/// Whether the tenant is anywhere but in a stamp's shared tables.
fn is_set_apart(placement: &Placement) -> bool {
    placement.url.is_some() || placement.database.is_some() || placement.schema.is_some()
}
