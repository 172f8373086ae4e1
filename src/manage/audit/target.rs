//! Lists the logins to audit: each pair of a PostgreSQL database and a server role that tenants use.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use crate::config::tenancy::{Access, Directory, Tenant};
use crate::config::{Config, Database, DatabaseName, ServerUrl};
use crate::protocol::seal::SealKeys;

/// Two, so that each has another's rows to look for.
const SAMPLES: usize = 2;

pub(crate) struct AuditLogin {
    pub database: DatabaseName,
    pub url: ServerUrl,
    /// More than one tenant may run as this role.
    pub is_shared: bool,
    /// The PostgreSQL database is one tenant's own, and needs no row security.
    pub is_dedicated: bool,
    pub(super) sharing: Sharing,
    pub(super) keys: Option<SealKeys>,
    pub(super) tenant_setting: String,
    pub(super) tenant_column: String,
    /// Of all tenants in this PostgreSQL database.
    pub(super) schemas: Arc<Schemas>,
    /// Those among them whose tenants run as this role.
    pub(super) own_schemas: BTreeSet<String>,
    pub(super) sample_ids: Vec<String>,
}

/// Whether a PostgreSQL database should have tenant tables.
#[derive(Clone, Copy)]
pub(super) enum Sharing {
    /// Some tenant there has no schema of its own.
    Tables,
    None,
    /// There is no tenant anywhere, to tell by.
    NoTenantYet,
}

/// The schemas in which tenants are placed, each with how many are.
pub(super) struct Schemas(BTreeMap<String, usize>);

impl Schemas {
    pub(super) fn contains(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    /// Those that hold one tenant's rows alone, and so need no row security.
    pub(super) fn private(&self) -> Vec<&str> {
        self.0
            .iter()
            .filter(|&(name, &tenants)| tenants == 1 && name != "public")
            .map(|(name, _)| &**name)
            .collect()
    }
}

/// The users of one login, or of one PostgreSQL database.
#[derive(Default)]
struct Occupants<'a> {
    tenants: Vec<&'a Tenant>,
    /// New tenants land here.
    is_stamp: bool,
}

impl Occupants<'_> {
    fn is_shared(&self) -> bool {
        self.is_stamp || self.tenants.len() > 1
    }

    fn schemas(&self) -> Schemas {
        let mut counts = BTreeMap::new();
        for schema in self.tenants.iter().filter_map(|tenant| tenant.placement.schema.clone()) {
            *counts.entry(schema).or_default() += 1;
        }
        Schemas(counts)
    }

    fn sharing(&self, directory: &Directory) -> Sharing {
        match self.tenants.iter().any(|it| it.placement.schema.as_deref().is_none_or(|name| name == "public"))
        {
            true => Sharing::Tables,
            false if directory.tenants().len() == 0 => Sharing::NoTenantYet,
            false => Sharing::None,
        }
    }

    /// Tenants in shared tables come first, since they have the rows to look for.
    fn sample_ids(&self) -> Vec<String> {
        let mut samples = BTreeSet::new();
        for tenant in &self.tenants {
            samples.insert((tenant.placement.schema.is_some(), tenant.id.as_str()));
            if samples.len() > SAMPLES {
                samples.pop_last();
            }
        }
        samples.into_iter().map(|(_, id)| id.to_owned()).collect()
    }
}

impl AuditLogin {
    pub(crate) fn all(config: &Config, directory: &Directory) -> Vec<Self> {
        config.databases.values().flat_map(|database| Self::of(config, database, directory)).collect()
    }

    /// None for a configuration that only pools direct users.
    pub(super) fn of(config: &Config, database: &Database, directory: &Directory) -> Vec<Self> {
        let has_direct = directory.users().any(|user| matches!(user.access, Access::Direct(_)));
        if has_direct && directory.tenants().len() == 0 && config.catalog.is_none() {
            return Vec::new();
        }
        let logins = logins(database, directory);
        let mut places: HashMap<_, Occupants<'_>> = HashMap::new();
        for (url, occupants) in &logins {
            let place = places.entry((&url.hosts, &url.database)).or_default();
            place.tenants.extend(&occupants.tenants);
            place.is_stamp |= occupants.is_stamp;
        }
        let summary = |(key, place): (_, Occupants<'_>)| {
            (key, (place.is_shared(), place.sharing(directory), Arc::new(place.schemas())))
        };
        let places: HashMap<_, _> = places.into_iter().map(summary).collect();

        let target = |(url, occupants): (&ServerUrl, &Occupants<'_>)| {
            let (is_shared_place, sharing, schemas) = &places[&(&url.hosts, &url.database)];
            Self {
                database: database.name.clone(),
                url: url.clone(),
                is_shared: occupants.is_shared(),
                is_dedicated: !is_shared_place,
                sharing: *sharing,
                keys: database.seal.clone(),
                tenant_setting: config.tenant_setting.clone(),
                tenant_column: database.tenant_column.clone(),
                schemas: Arc::clone(schemas),
                own_schemas: occupants.schemas().0.into_keys().collect(),
                sample_ids: occupants.sample_ids(),
            }
        };
        let mut targets: Vec<Self> = logins.iter().map(target).collect();
        targets.sort_by_cached_key(|target| (!target.is_shared, target.url.to_string()));
        targets
    }

    /// A step of a fix, as an SQL comment.
    pub(super) fn install_step(&self) -> String {
        format!("-- Run: landlord install --database {} --url OWNER_URL", self.database)
    }
}

fn logins<'a>(database: &Database, directory: &'a Directory) -> HashMap<ServerUrl, Occupants<'a>> {
    let mut logins: HashMap<ServerUrl, Occupants<'_>> = HashMap::new();
    for stamp in database.stamps.values().chain([&database.home]) {
        logins.entry(stamp.url.clone()).or_default().is_stamp = true;
    }
    for tenant in directory.tenants() {
        if let Some(url) = tenant.placement.server_url(database) {
            logins.entry(url).or_default().tenants.push(tenant);
        }
    }
    logins.retain(|url, _| !url.user.is_empty());
    logins
}
