//! A tenant, its tier and where its data lives.

use std::sync::{Arc, LazyLock};

use super::{Limits, TenantId, TenantName, TierName};
use crate::config::{Database, Role, ServerUrl, words};
use crate::protocol::wire::Setting;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Tier {
    pub name: TierName,
    pub limits: Arc<Limits>,
    /// A cap for all of the tier's tenants together.
    pub total_connections: Option<u32>,
    /// Servers kept free for the tier as a whole.
    pub reserve: u32,
    pub settings: Arc<[Setting]>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Tenant {
    pub name: TenantName,
    pub id: TenantId,
    pub tier: Arc<Tier>,
    /// The tier's, with this tenant's overrides.
    pub limits: Arc<Limits>,
    /// The tier's, with this tenant's overrides. The schema's `search_path` is not among them.
    pub settings: Arc<[Setting]>,
    pub placement: Arc<Placement>,
    pub status: Status,
}

words! {
    Status {
        Active = "active",
        /// Logins and transactions are refused.
        Suspended = "suspended",
        /// New transactions wait, as during a move.
        Held = "held",
    }
}

/// The default is shared tables in the database that the client asked for.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Placement {
    /// One of the database's stamps. Never set beside `url`.
    pub stamp: Option<String>,
    /// A server of the tenant's own.
    pub url: Option<Box<ServerUrl>>,
    /// A database of the tenant's own on that server.
    pub database: Option<String>,
    pub schema: Option<String>,
    pub role: Option<Box<Role>>,
}

impl Placement {
    /// Most tenants have the default, so they share one copy of it.
    pub(crate) fn shared(self) -> Arc<Self> {
        static DEFAULT: LazyLock<Arc<Placement>> = LazyLock::new(Arc::default);
        if self == **DEFAULT { DEFAULT.clone() } else { Arc::new(self) }
    }

    /// Whether the tenant lives anywhere but in the shared tables of a stamp.
    pub(crate) fn is_separate(&self) -> bool {
        self.url.is_some() || self.database.is_some() || self.schema.is_some()
    }

    /// Where the tenant's connections go. `None` if `database` lacks its stamp.
    pub(crate) fn server_url(&self, database: &Database) -> Option<ServerUrl> {
        let server = self.url.as_deref().or_else(|| Some(&database.stamp(self.stamp.as_deref())?.url))?;
        let url = self.role.as_ref().map_or_else(|| server.clone(), |role| server.with_role(role));
        Some(self.in_own_database(url))
    }

    /// The tenant's server and database, as the owner of the tables. `None` without an `owner_url`.
    pub(crate) fn owner_url(&self, database: &Database) -> Option<ServerUrl> {
        let owner = database.stamp(self.stamp.as_deref())?.owner_url.as_ref()?;
        let role = Role { name: owner.user.clone(), password: owner.password.clone() };
        let url = self.url.as_ref().map_or_else(|| owner.clone(), |own| own.with_role(&role));
        Some(self.in_own_database(ServerUrl { password_source: owner.password_source.clone(), ..url }))
    }

    fn in_own_database(&self, url: ServerUrl) -> ServerUrl {
        ServerUrl { database: self.database.clone().unwrap_or(url.database), ..url }
    }
}
