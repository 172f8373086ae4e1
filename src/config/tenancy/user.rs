//! A login and what it may reach.

use std::collections::BTreeSet;
use std::sync::Arc;

use ipnet::IpNet;

use super::{Limits, TenantName, UserName};
use crate::config::{Database, DatabaseName, PoolMode, Role, Secret};

/// A catalog may hold one for each tenant, so the fields are kept small.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct User {
    pub name: UserName,
    /// Plain text or verifiers; two during a rotation. With none, the userlist and the auth query are asked.
    pub passwords: Box<[Secret]>,
    /// The common name of a client certificate that logs this user in.
    pub certificate: Option<Box<str>>,
    /// Whether the password is a JWT.
    pub token: bool,
    /// Empty allows all.
    pub networks: Box<[IpNet]>,
    /// Empty allows all.
    pub databases: Box<[DatabaseName]>,
    /// `None` takes the database's.
    pub pool_mode: Option<PoolMode>,
    pub access: Access,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Access {
    Tenant(TenantName),
    Service(Membership),
    /// The database's maintenance role, with no context.
    Maintenance,
    /// Plain pooling with no tenant, as PgBouncer does it.
    Direct(Box<Direct>),
    Admin,
    /// The console, read-only.
    Monitor,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Membership {
    All,
    Only(Arc<BTreeSet<TenantName>>),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Direct {
    /// `None` follows the database's `direct_role`.
    pub role: Option<Role>,
    /// `None` takes that of the database's `direct_limits`.
    pub max_connections: Option<u32>,
    /// For one who also uses the console, as PgBouncer allows.
    pub console: Option<ConsoleRights>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ConsoleRights {
    Full,
    ReadOnly,
}

impl Direct {
    pub(crate) fn limits(&self, database: &Database) -> Arc<Limits> {
        let shared = &database.direct_limits;
        let with_cap = |max_connections| Arc::new(Limits { max_connections, ..Limits::clone(shared) });
        self.max_connections.map_or_else(|| shared.clone(), with_cap)
    }
}

impl Membership {
    pub(crate) fn allows(&self, tenant: &TenantName) -> bool {
        match self {
            Self::All => true,
            Self::Only(names) => names.contains(tenant),
        }
    }
}

impl User {
    /// A user with no credentials of its own and no restrictions.
    pub(crate) fn new(name: UserName, access: Access) -> Self {
        let (passwords, networks, databases) = Default::default();
        Self {
            name,
            passwords,
            certificate: None,
            token: false,
            networks,
            databases,
            pool_mode: None,
            access,
        }
    }

    /// `None` if this user may not open the console.
    pub(crate) fn console_access(&self) -> Option<ConsoleRights> {
        match &self.access {
            Access::Admin => Some(ConsoleRights::Full),
            Access::Monitor => Some(ConsoleRights::ReadOnly),
            Access::Direct(direct) => direct.console,
            _ => None,
        }
    }

    pub(crate) fn may_use(&self, database: &str) -> bool {
        self.databases.is_empty() || self.databases.iter().any(|name| name.as_str() == database)
    }
}

pub(crate) fn is_md5_hash(password: &str) -> bool {
    password
        .strip_prefix("md5")
        .is_some_and(|hash| hash.len() == 32 && hash.bytes().all(|b| b.is_ascii_hexdigit()))
}

/// Whether a password is meant as a verifier, be it whole or damaged.
pub(crate) fn is_scram_verifier(password: &str) -> bool {
    password.starts_with("SCRAM-SHA-256$")
}
