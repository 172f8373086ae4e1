//! The databases that hold a tenant's rows, whether it shares them, and connecting to them as the tables' owner.

use std::collections::{HashMap, HashSet};

use postgres_protocol::escape::escape_identifier;
use tokio_postgres::Client;

use super::error::{Error, Result, refuse};
use super::rows::{Extent, ModelCache, SchemaChange, Scope};
pub(super) use super::session::connect;
use crate::catalog::{Resident, Survey};
use crate::config::tenancy::{Placement, Tenant, TenantName};
use crate::config::{Config, Database, Host, ServerUrl};
use crate::postgres::act_as;

/// A PostgreSQL database that holds one tenant's rows, or will, and the part of it that is the tenant's.
pub(super) struct TenantDatabase<'a> {
    pub(super) config: &'a Config,
    pub(super) database: &'a Database,
    pub(super) tenant: TenantName,
    pub(super) placement: Placement,
    /// With the role that owns the tables.
    pub(super) url: ServerUrl,
    pub(super) scope: Scope,
}

impl TenantDatabase<'_> {
    /// A connection that acts as the tenant, for tables whose owner is under row security too.
    pub(super) async fn connect(&self) -> Result<Client> {
        let client = connect(&self.url).await?;
        client.batch_execute("SET landlord.past_fence = on").await?;
        if let Some(schema) = &self.scope.schema {
            client.batch_execute(&format!("SET search_path = {}, public", escape_identifier(schema))).await?;
        }
        let keys = self.database.seal.as_ref();
        act_as(&client, keys, &self.config.tenant_setting, &self.scope.tenant_id).await?;
        Ok(client)
    }

    /// A connection to the tenant's server that does not need the tenant's own database.
    pub(super) async fn connect_outside(&self) -> Result<Client> {
        connect(&self.outside_url()).await
    }

    pub(super) fn outside_url(&self) -> ServerUrl {
        let outside = Placement { database: None, ..self.placement.clone() }.owner_url(self.database);
        outside.unwrap_or_else(|| self.url.clone())
    }

    /// Refuses a database that seems to be the tenant's own, but is a stamp's under another host name. Row
    /// security can hide the other tenants there, and its common tables would be deleted as this one's.
    pub(super) async fn ensure_not_shared(&self, client: &Client) -> Result<()> {
        if self.scope.own_extent != Extent::Database || self.scope.extent == Extent::Rows {
            return Ok(());
        }
        let stamps = self.database.stamps.values().chain([&self.database.home]);
        let urls = stamps.filter_map(|stamp| stamp.owner_url.as_ref());
        for url in urls.filter(|url| url.database == self.url.database) {
            // One that is down is not the one that has just answered.
            if let Ok(shared) = connect(url).await
                && is_same_database(client, &shared).await?
            {
                refuse!(
                    "{} is the shared database {url}; place `{}` there by its stamp",
                    self.url,
                    self.tenant
                );
            }
        }
        Ok(())
    }

    pub(super) fn is_at(&self, other: &Self) -> bool {
        address(&self.url) == address(&other.url)
    }

    /// For a move between the two, in either direction.
    pub(super) fn schema_change(&self, other: &Self) -> Option<SchemaChange> {
        let schemas = [self.scope.first_schema(), other.scope.first_schema()];
        if schemas[0] == schemas[1] {
            None
        } else if self.is_at(other) {
            Some(SchemaChange::WithinDatabase)
        } else {
            schemas.contains(&"public").then_some(SchemaChange::BetweenDatabases)
        }
    }
}

/// Different URLs can name one database. Advisory locks are per database, so a conflict over one proves it.
pub(super) async fn is_same_database(one: &Client, other: &Client) -> Result<bool> {
    let key: i64 = rand::random();
    one.execute("SELECT pg_advisory_lock($1)", &[&key]).await?;
    Ok(other.query_one("SELECT NOT pg_try_advisory_lock($1)", &[&key]).await?.get(0))
}

type Address = (Vec<Host>, String);

fn address(url: &ServerUrl) -> Address {
    (url.hosts.clone(), url.database.clone())
}

/// Every tenant's placement. A schema or database is a tenant's own only if no other tenant is placed there.
pub(super) struct PlacementMap<'a> {
    config: &'a Config,
    /// The stamps' own databases, where any tenant may be placed.
    common: HashSet<Address>,
    /// The tenants that are placed in a schema, database or server other than a stamp's shared tables.
    residents: HashMap<Address, Vec<Resident<'a>>>,
}

impl<'a> PlacementMap<'a> {
    pub(super) fn new(config: &'a Config, survey: &'a Survey) -> Self {
        let mut placements = Self { config, common: HashSet::new(), residents: HashMap::new() };
        for database in config.databases.values() {
            let stamps = database.stamps.values().chain([&database.home]);
            placements.common.extend(stamps.map(|stamp| address(&stamp.url)));
            for resident in survey.residents().filter(|resident| is_outside_shared_tables(resident.placement))
            {
                if let Some(url) = resident.placement.server_url(database) {
                    placements.residents.entry(address(&url)).or_default().push(resident);
                }
            }
        }
        placements
    }

    /// Where `placement` leads from each configured database. Two that name one PostgreSQL database count once.
    pub(super) fn locate(&self, tenant: &Tenant, placement: &Placement) -> Result<Vec<TenantDatabase<'a>>> {
        let mut databases: Vec<&Database> =
            self.config.databases.values().map(|database| &**database).collect();
        // Of two names for one database, one with an `owner_url` will do.
        databases.sort_by_key(|database| placement.owner_url(database).is_none());
        let (mut seen, mut dbs) = (Vec::new(), Vec::new());
        for database in databases {
            // With no role in its URL, a database is for direct users only.
            let Some(url) = placement.server_url(database).filter(|url| !url.user.is_empty()) else {
                continue;
            };
            if !seen.contains(&address(&url)) {
                seen.push(address(&url));
                dbs.push(self.locate_in(database, tenant, placement)?);
            }
        }
        if dbs.is_empty() {
            refuse!("no database has the stamp `{}`", placement.stamp.as_deref().unwrap_or_default());
        }
        Ok(dbs)
    }

    pub(super) fn locate_in(
        &self,
        database: &'a Database,
        tenant: &Tenant,
        placement: &Placement,
    ) -> Result<TenantDatabase<'a>> {
        let url = placement.owner_url(database).ok_or_else(|| no_owner_url(database, placement))?;
        let schemas = self.neighbours(database, tenant, placement).filter_map(|other| other.schema.as_ref());
        let is_foreign = |schema: &&String| *schema != "public" && Some(*schema) != placement.schema.as_ref();
        let extent = self.extent(database, tenant, placement);
        let scope = Scope {
            extent,
            own_extent: extent,
            tenant_id: tenant.id.to_string(),
            tenant_column: database.tenant_column.clone(),
            tenant_setting: self.config.tenant_setting.to_string(),
            model: ModelCache::new(&self.config.tenant_setting, &database.tenant_column),
            server_url: placement.server_url(database).unwrap_or_else(|| url.clone()),
            schema: placement.schema.clone(),
            foreign_schemas: schemas.filter(is_foreign).cloned().collect(),
            schema_change: None,
        };
        let (tenant, placement) = (tenant.name.clone(), placement.clone());
        Ok(TenantDatabase { config: self.config, database, tenant, placement, url, scope })
    }

    pub(super) fn extent(&self, database: &Database, tenant: &Tenant, placement: &Placement) -> Extent {
        if !is_outside_shared_tables(placement) {
            return Extent::Rows;
        }
        let is_common =
            placement.server_url(database).is_some_and(|url| self.common.contains(&address(&url)));
        let mut neighbours = self.neighbours(database, tenant, placement);
        match placement.schema.as_deref() {
            None | Some("public") if !is_common && neighbours.next().is_none() => Extent::Database,
            None | Some("public") => Extent::Rows,
            Some(_) if neighbours.any(|other| other.schema == placement.schema) => Extent::Rows,
            Some(_) => Extent::Schema,
        }
    }

    /// The placements of the other tenants that are set apart in the database that `placement` leads to.
    fn neighbours(
        &self,
        database: &Database,
        tenant: &Tenant,
        placement: &Placement,
    ) -> impl Iterator<Item = &'a Placement> {
        let residents = placement.server_url(database).and_then(|url| self.residents.get(&address(&url)));
        residents
            .into_iter()
            .flatten()
            .filter(|other| other.name != &*tenant.name)
            .map(|other| other.placement)
    }
}

/// Whether the tenant is anywhere but in a stamp's shared tables.
fn is_outside_shared_tables(placement: &Placement) -> bool {
    placement.url.is_some() || placement.database.is_some() || placement.schema.is_some()
}

pub(super) fn no_owner_url(database: &Database, placement: &Placement) -> Error {
    let stamp = placement.stamp.as_ref().map(|stamp| format!(".stamps.{stamp}")).unwrap_or_default();
    let section = format!("[databases.{}{stamp}]", database.name);
    Error::Refused(format!("add owner_url, with the role that owns the tables, to {section}"))
}
