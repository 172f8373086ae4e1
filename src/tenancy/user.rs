//! A login and what it may reach.

use std::collections::BTreeSet;
use std::sync::Arc;

use ipnet::IpNet;

use super::{Limits, TenantName, UserName};
use crate::config::{Database, DatabaseName, PoolMode, Problem, Role, Secret};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct User {
    pub name: UserName,
    /// Plain text or verifiers; two during a rotation. With none, the userlist and the auth query are asked.
    pub passwords: Vec<Secret>,
    /// The common name of a client certificate that logs this user in.
    pub certificate: Option<String>,
    /// Whether the password is a JWT.
    pub token: bool,
    /// Empty allows all.
    pub networks: Vec<IpNet>,
    /// Empty allows all.
    pub databases: Vec<DatabaseName>,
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
    Only(BTreeSet<TenantName>),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Direct {
    /// `None` follows the database's `direct_role`.
    pub role: Option<Role>,
    /// `None` takes that of the database's `direct_limits`.
    pub max_connections: Option<u32>,
    /// `Admin` or `Monitor`, for one who also uses the console, as PgBouncer allows.
    pub console: Option<Access>,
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

    /// `Admin` or `Monitor`, if this user may open the console.
    pub(crate) fn console_access(&self) -> Option<&Access> {
        match &self.access {
            Access::Admin | Access::Monitor => Some(&self.access),
            Access::Direct(direct) => direct.console.as_ref(),
            _ => None,
        }
    }

    pub(crate) fn may_use(&self, database: &str) -> bool {
        self.databases.is_empty() || self.databases.iter().any(|name| name.as_str() == database)
    }

    /// A damaged verifier must not pass for plain text, and SCRAM offers one salt for both passwords.
    pub(crate) fn check_passwords(&self) -> Result<(), Problem> {
        if self.passwords.iter().any(|secret| is_md5_hash(secret.expose())) {
            let fix = "write the password itself, or a verifier from `landlord hash-password`";
            return Err(Problem::new("an MD5 hash cannot serve a SCRAM login", fix));
        }
        let verifiers =
            self.passwords.iter().filter_map(|secret| secret.expose().strip_prefix("SCRAM-SHA-256$"));
        let salts: Option<Vec<&str>> = verifiers.map(salt_of).collect();
        match salts.as_deref() {
            None => Err(Problem::new(
                "a damaged SCRAM verifier",
                "copy it whole, or make one with `landlord hash-password`",
            )),
            Some([new, old]) if new != old => {
                let fix = "make the new one with `landlord hash-password --like OLD_VERIFIER`";
                Err(Problem::new("the two verifiers have different salts", fix))
            }
            Some(_) => Ok(()),
        }
    }
}

/// The `iterations:salt` of `iterations:salt$stored:server`.
fn salt_of(verifier: &str) -> Option<&str> {
    use base64::prelude::{BASE64_STANDARD, Engine};
    let length = |text: &str| BASE64_STANDARD.decode(text).map_or(0, |bytes| bytes.len());
    let (head, keys) = verifier.split_once('$')?;
    let ((iterations, salt), (stored, server)) = (head.split_once(':')?, keys.split_once(':')?);
    let is_whole = iterations.parse::<u32>().is_ok_and(|count| count > 0) && length(salt) > 0;
    (is_whole && length(stored) == 32 && length(server) == 32).then_some(head)
}

pub(crate) fn is_md5_hash(password: &str) -> bool {
    password
        .strip_prefix("md5")
        .is_some_and(|hash| hash.len() == 32 && hash.bytes().all(|b| b.is_ascii_hexdigit()))
}
