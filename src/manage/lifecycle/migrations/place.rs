//! The places that hold tenants' tables: a tenant's schema, a tenant's database, or a stamp's shared tables.

use std::collections::HashMap;
use std::fmt;

use postgres_protocol::escape::escape_identifier;

use crate::catalog::Survey;
use crate::config::tenancy::Placement;
use crate::config::{Config, Database, Host, ServerUrl};
use crate::manage::lifecycle::error::Result;
use crate::manage::lifecycle::inspect::describe;
use crate::manage::lifecycle::placement::no_owner_url;

/// In the order in which a rollout takes them, so that the canary is one tenant.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, clap::ValueEnum)]
pub(crate) enum Kind {
    Schemas,
    Databases,
    Shared,
}

pub(crate) struct Place<'a> {
    /// Its key in the catalog. It names no host of a stamp, so that a failover does not change it.
    pub(crate) name: String,
    pub(crate) kind: Kind,
    pub(crate) config: &'a Config,
    pub(crate) database: &'a Database,
    /// Without a role, and without the schema if that is `public`.
    pub(crate) placement: Placement,
    /// In order of name.
    pub(crate) tenants: Vec<&'a str>,
    /// The id of the tenant that has it to itself.
    pub(crate) tenant_id: Option<String>,
    /// The server roles that use its tables.
    pub(super) roles: Vec<String>,
    /// The tenants' schemas in its database, unless it is one of them.
    pub(super) foreign_schemas: Vec<String>,
    server_url: ServerUrl,
}

/// The server, the database and the schema, which is empty for none.
type Address = (Vec<Host>, String, String);

/// Of two names for one database, one with an `owner_url` comes first. With no role in its URL, a database is for
/// direct users only.
fn databases(config: &Config) -> Vec<&Database> {
    let mut all: Vec<&Database> = config.databases.values().map(|database| &**database).collect();
    all.retain(|database| !database.home.url.user.is_empty());
    all.sort_by_key(|database| database.home.owner_url.is_none());
    all
}

fn stamp_names(database: &Database) -> impl Iterator<Item = Option<&String>> {
    [None].into_iter().chain(database.stamps.keys().map(Some))
}

impl<'a> Place<'a> {
    /// Every place, by kind and name, with the shared tables of stamps that nobody uses. A tenant whose entry is not
    /// valid counts, since its tables are there.
    pub(crate) fn all(config: &'a Config, survey: &'a Survey) -> Vec<Self> {
        let mut residents: Vec<_> = survey.residents().collect();
        residents.sort_unstable_by_key(|resident| resident.name);
        let (mut places, mut positions) = (Vec::<Self>::new(), HashMap::new());
        for database in databases(config) {
            let mut position_of = |places: &mut Vec<Self>, placement: &Placement| {
                let place = Self::new(config, database, placement)?;
                Some(*positions.entry(place.address()).or_insert_with(|| {
                    places.push(place);
                    places.len() - 1
                }))
            };
            for stamp in stamp_names(database) {
                position_of(&mut places, &Placement { stamp: stamp.cloned(), ..Placement::default() });
            }
            let mut known = HashMap::new();
            for resident in &residents {
                let placement = resident.placement;
                if let Some(at) =
                    *known.entry(placement).or_insert_with(|| position_of(&mut places, placement))
                {
                    places[at].admit(resident.name, database, placement);
                }
            }
        }
        for (hosts, database, schema) in positions.keys().filter(|address| !address.2.is_empty()) {
            if let Some(&at) = positions.get(&(hosts.clone(), database.clone(), String::new())) {
                places[at].foreign_schemas.push(schema.clone());
            }
        }
        for place in &mut places {
            place.tenants.sort_unstable();
            place.tenants.dedup();
            let tenant = place.only_tenant().and_then(|name| survey.directory.tenant(name));
            place.tenant_id = tenant.map(|tenant| tenant.id.to_string());
        }
        places.sort_by(|one, other| (one.kind, &one.name).cmp(&(other.kind, &other.name)));
        places
    }

    /// Where `placement` leads, with no tenants yet. `None` if `database` lacks its stamp.
    pub(crate) fn new(config: &'a Config, database: &'a Database, placement: &Placement) -> Option<Self> {
        let schema = placement.schema.clone().filter(|schema| schema != "public");
        let placement = Placement { role: None, schema: schema.clone(), ..placement.clone() };
        let server_url = placement.server_url(database)?;
        let is_it = |url: &ServerUrl| url.hosts == server_url.hosts && url.database == server_url.database;
        // A tenant's `url` or `database` may be another way to name a stamp.
        let stamp = databases(config).into_iter().find_map(|database| {
            let has_it = |name: &Option<&String>| {
                database.stamp(name.map(String::as_str)).is_some_and(|it| is_it(&it.url))
            };
            Some((database, stamp_names(database).find(has_it)?.cloned()))
        });
        let kind = match (&schema, &stamp) {
            (Some(_), _) => Kind::Schemas,
            (None, Some(_)) => Kind::Shared,
            (None, None) => Kind::Databases,
        };
        let (database, placement) = match stamp {
            Some((database, stamp)) => (database, Placement { stamp, schema, ..Placement::default() }),
            None => (database, placement),
        };
        let name = match &placement.url {
            None => describe(&placement),
            Some(url) => {
                let hosts: Vec<_> = url.hosts.iter().map(Host::to_string).collect();
                let database = Some(server_url.database.clone());
                let inside = Placement { database, schema: placement.schema.clone(), ..Placement::default() };
                format!("server {}, {}", hosts.join(","), describe(&inside))
            }
        };
        Some(Self {
            name: format!("{}, {name}", database.name),
            roles: Vec::from_iter((kind == Kind::Shared).then(|| server_url.user.clone())),
            tenants: Vec::new(),
            tenant_id: None,
            foreign_schemas: Vec::new(),
            kind,
            config,
            database,
            placement,
            server_url,
        })
    }

    pub(super) fn admit(&mut self, tenant: &'a str, database: &Database, placement: &Placement) {
        self.tenants.push(tenant);
        // A tenant's own role gets no grant on shared tables.
        if self.kind != Kind::Shared
            && let Some(url) = placement.server_url(database).filter(|url| !self.roles.contains(&url.user))
        {
            self.roles.push(url.user);
        }
    }

    fn address(&self) -> Address {
        (self.server_url.hosts.clone(), self.server_url.database.clone(), self.schema().to_owned())
    }

    /// Empty if it is not a schema.
    pub(crate) fn schema(&self) -> &str {
        self.placement.schema.as_deref().unwrap_or_default()
    }

    /// `None` keeps the owner's default.
    pub(crate) fn search_path(&self) -> Option<String> {
        self.placement.schema.as_ref().map(|schema| format!("{},public", escape_identifier(schema)))
    }

    pub(crate) fn only_tenant(&self) -> Option<&'a str> {
        match self.tenants[..] {
            [tenant] if self.kind != Kind::Shared => Some(tenant),
            _ => None,
        }
    }

    /// The places of its kind in its configured database, which are meant to be alike.
    pub(crate) fn scope(&self) -> String {
        self.kind.scope(self.database)
    }

    pub(crate) fn owner_url(&self) -> Result<ServerUrl> {
        self.placement.owner_url(self.database).ok_or_else(|| no_owner_url(self.database, &self.placement))
    }
}

impl Kind {
    /// As in `landlord_catalog.migrations`.
    pub(crate) fn scope(self, database: &Database) -> String {
        let kind = match self {
            Self::Schemas => "schemas",
            Self::Databases => "databases",
            Self::Shared => "shared tables",
        };
        format!("{kind} of {}", database.name)
    }

    /// Stands in a migration's scope if it passed these places over only because no tenant used any.
    pub(crate) fn unused_scope(self, database: &Database) -> String {
        format!("unused {}", self.scope(database))
    }
}

/// For people: the tenant, if it has only one, and the name.
impl fmt::Display for Place<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.tenants[..] {
            _ if self.kind == Kind::Shared => write!(f, "the shared tables ({})", self.name),
            [] => f.write_str(&self.name),
            [tenant] => write!(f, "{tenant} ({})", self.name),
            [first, ..] => write!(f, "{first} and {} more ({})", self.tenants.len() - 1, self.name),
        }
    }
}
