//! Which tenants live in each PostgreSQL database, and so which of its tables need no row security.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashMap;

use crate::config::tenancy::{Directory, Placement, Tenant, TenantName};
use crate::config::{Config, Database, DatabaseName, Host, Published, ServerUrl};
use crate::protocol::model::Policy;
use crate::util::run_blocking;

/// What the configuration says of one PostgreSQL database.
#[derive(Default)]
pub(in crate::pool) struct Occupancy {
    pub policy: Policy,
    /// It is the database of a `url`, where new tenants land.
    pub is_stamp: bool,
    /// Those with a schema, a database or a URL of their own.
    tenants: HashMap<TenantName, Arc<Placement>>,
}

impl Occupancy {
    /// Whether the policy already takes account of this configuration and this tenant.
    pub(super) fn covers(&self, config: &Config, database: &Database, tenant: Option<&Tenant>) -> bool {
        let is_known = |tenant: &Tenant| self.tenants.get(&tenant.name) == Some(&tenant.placement);
        self.policy.tenant_setting == config.tenant_setting
            && self.policy.tenant_column == database.tenant_column
            && self.policy.unprotected_tables == database.unprotected_tables
            && tenant.is_none_or(|tenant| !tenant.placement.is_separate() || is_known(tenant))
    }

    fn derive_policy(&mut self, config: &Config, database: &Database) {
        let mut schemas = BTreeMap::<&str, usize>::new();
        for schema in self.tenants.values().filter_map(|placement| placement.schema.as_deref()) {
            *schemas.entry(schema).or_default() += 1;
        }
        schemas.retain(|name, tenants| *tenants == 1 && *name != "public");
        self.policy = Policy {
            tenant_setting: config.tenant_setting.clone(),
            tenant_column: database.tenant_column.clone(),
            private_schemas: schemas.into_keys().map(str::to_owned).collect(),
            is_dedicated: !self.is_stamp && self.tenants.len() == 1,
            unprotected_tables: database.unprotected_tables,
        };
    }
}

/// A configured database's name, a server, and a database on it.
pub(super) type Address = (DatabaseName, Vec<Host>, String);

struct Table {
    config: Arc<Config>,
    placement_digest: u64,
    databases: HashMap<Address, Arc<Occupancy>>,
}

/// Goes through the tenants once for all databases, and only after a change that can affect a policy.
#[derive(Default)]
pub(super) struct OccupancyCache(tokio::sync::Mutex<Option<Table>>);

impl OccupancyCache {
    /// The version of the configuration, and what it says. `None` for a database in which it places nobody.
    pub(super) async fn get(
        &self,
        published: &Published,
        address: &Address,
    ) -> (u64, Option<Arc<Occupancy>>) {
        let mut table = self.0.lock().await;
        let snapshot = Arc::clone(&published.load());
        let version = snapshot.version;
        let still_holds = |table: &Table| {
            Arc::ptr_eq(&table.config, &snapshot.config)
                && table.placement_digest == snapshot.directory.placement_digest()
        };
        if !table.as_ref().is_some_and(still_holds) {
            let old = table.take();
            let rebuild = move || {
                drop(old);
                Table::new(&snapshot.config, &snapshot.directory)
            };
            *table = run_blocking(rebuild).await;
        }
        (version, table.as_ref().and_then(|table| table.get(address)))
    }
}

impl Table {
    fn get(&self, address: &Address) -> Option<Arc<Occupancy>> {
        let Some(wildcard) = self.config.wildcard_for(&address.0) else {
            return self.databases.get(address).cloned();
        };
        let mut empty = Occupancy::default();
        empty.derive_policy(&self.config, &wildcard.template);
        Some(empty.into())
    }

    fn new(config: &Arc<Config>, directory: &Directory) -> Self {
        let separate: Vec<_> = directory.tenants().filter(|tenant| tenant.placement.is_separate()).collect();
        let mut databases = HashMap::default();
        for database in config.databases.values() {
            let address = |url: ServerUrl| (database.name.clone(), url.hosts, url.database);
            let mut found = HashMap::<Address, Occupancy>::default();
            for stamp in database.stamps.values().chain([&database.home]) {
                found.entry(address(stamp.url.clone())).or_default().is_stamp = true;
            }
            for tenant in &separate {
                let Some(url) = tenant.placement.server_url(database) else { continue };
                let tenants = &mut found.entry(address(url)).or_default().tenants;
                tenants.insert(tenant.name.clone(), tenant.placement.clone());
            }
            for (address, mut occupancy) in found {
                occupancy.derive_policy(config, database);
                databases.insert(address, Arc::new(occupancy));
            }
        }
        Self { config: config.clone(), placement_digest: directory.placement_digest(), databases }
    }
}
