//! `[databases.NAME]`: the servers behind one database name.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::error::Problem;
use super::name::{DatabaseName, Identifier};
use super::section::{Result, Section};
use super::tiers::read_limits;
use super::url::{Role, ServerUrl};
use super::value::{MASK, Parse, Positive, Secret, words};
use crate::config::tenancy::Limits;
use crate::protocol::model::UnprotectedTables;
use crate::protocol::seal::{SealKey, SealKeys};

words! {
    /// How long a client keeps a server.
    PoolMode { Transaction = "transaction", Session = "session" }
}

words! {
    /// Which server role a direct user's connections have.
    DirectRole {
        /// The role of the user's own name.
        Own = "own",
        /// The URL's, unless the user names one.
        Url = "url",
    }
}

words! {
    /// The spellings of [`UnprotectedTables`].
    Unprotected { Refuse = "refuse", Allow = "allow" }
}

/// One primary with its replicas.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Stamp {
    pub url: ServerUrl,
    /// The role that owns the tables, for lifecycle commands.
    pub owner_url: Option<ServerUrl>,
    pub replicas: Vec<ServerUrl>,
    /// For all tenants on this server together, whatever their databases and roles.
    pub max_connections: u32,
    /// Kept warm. At most `max_connections`.
    pub min_connections: u32,
}

/// The server role and pool of maintenance logins.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Maintenance {
    pub role: Role,
    pub max_connections: u32,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Database {
    pub name: DatabaseName,
    /// Where tenants live unless their placement says otherwise.
    pub home: Stamp,
    pub stamps: BTreeMap<String, Stamp>,
    pub pool_mode: PoolMode,
    pub seal: Option<SealKeys>,
    pub maintenance: Option<Maintenance>,
    pub tenant_column: String,
    pub unprotected_tables: UnprotectedTables,
    /// Channels on which a tenant also hears what no tenant sent.
    pub shared_channels: Vec<String>,
    /// The cap on service logins' work with no tenant chosen.
    pub no_tenant_connections: u32,
    /// For each direct user.
    pub direct_limits: Arc<Limits>,
    pub direct_role: DirectRole,
    pub server_idle_timeout: Option<Duration>,
    pub server_lifetime: Option<Duration>,
    /// How often several hosts, and replicas, are probed.
    pub health_interval: Duration,
    pub max_replica_lag: Duration,
}

impl Stamp {
    fn read(section: &mut Section<'_>) -> Result<Self> {
        let stamp = Self {
            url: section.required("url", "\"postgres://app:password@127.0.0.1:5432/app\"")?,
            owner_url: section.optional("owner_url")?,
            replicas: section.list("replicas")?.unwrap_or_default(),
            max_connections: section.or::<Positive>("max_connections", "20")?.get(),
            min_connections: section.or("min_connections", "0")?,
        };
        if stamp.min_connections > stamp.max_connections {
            let fix = format!("lower it to {} or raise max_connections", stamp.max_connections);
            return Err(section.error("min_connections", Problem::new("is above max_connections", fix)));
        }
        Ok(stamp)
    }
}

impl Database {
    /// The named stamp, or the database's own server.
    pub(crate) fn stamp(&self, name: Option<&str>) -> Option<&Stamp> {
        name.map_or(Some(&self.home), |name| self.stamps.get(name))
    }

    pub(super) fn read(name: DatabaseName, section: &mut Section<'_>) -> Result<Self> {
        let home = Stamp::read(section)?;
        let mut stamps = BTreeMap::new();
        section.each("stamps", |Identifier(name), section| {
            stamps.insert(name, Stamp::read(section)?);
            Ok(())
        })?;
        let direct_limits = section.defaulted("direct", |section| {
            section.unlisted();
            read_limits(section, &Limits { max_connections: 20, ..Limits::default() })
        })?;
        Ok(Self {
            name,
            home,
            stamps,
            pool_mode: section.or("pool_mode", "transaction")?,
            seal: read_seal(section)?,
            maintenance: section.section("maintenance", Maintenance::read)?,
            tenant_column: section.or::<Identifier>("tenant_column", "tenant_id")?.0,
            unprotected_tables: match section.or("unprotected_tables", "refuse")? {
                Unprotected::Refuse => UnprotectedTables::Refuse,
                Unprotected::Allow => UnprotectedTables::Allow,
            },
            shared_channels: section.list("shared_channels")?.unwrap_or_default(),
            no_tenant_connections: section.or::<Positive>("no_tenant_connections", "2")?.get(),
            direct_limits: direct_limits.into(),
            direct_role: section.or("direct_role", "own")?,
            server_idle_timeout: section.or("server_idle_timeout", "10min")?,
            server_lifetime: section.or("server_lifetime", "1h")?,
            health_interval: section.or("health_interval", "1s")?,
            max_replica_lag: section.or("max_replica_lag", "10s")?,
        })
    }
}

impl Maintenance {
    fn read(section: &mut Section<'_>) -> Result<Self> {
        let name = section.required::<Identifier>("role", "\"app_owner\"")?.0;
        let password = section.optional::<Secret>("role_password")?;
        let max_connections = section.or::<Positive>("max_connections", "2")?.get();
        Ok(Self { role: Role { name, password }, max_connections })
    }
}

fn read_seal(section: &mut Section<'_>) -> Result<Option<SealKeys>> {
    match (section.optional("seal_key")?, section.optional("previous_seal_key")?) {
        (Some(current), previous) => Ok(Some(SealKeys { current, previous })),
        (None, None) => Ok(None),
        (None, Some(_)) => Err(section.missing("seal_key", "\"64 hex digits\"")),
    }
}

impl Parse for SealKey {
    fn parse(text: &str) -> std::result::Result<Self, Problem> {
        text.parse().map_err(|_| Problem::new("not 64 hex digits", "make a key with `openssl rand -hex 32`"))
    }

    fn masked(&self) -> Option<String> {
        Some(MASK.into())
    }
}
