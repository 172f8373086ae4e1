//! `[databases."*"]`: every database name that has no section of its own, for direct users.

use std::sync::Arc;

use super::Config;
use super::database::Database;
use super::error::Problem;
use super::name::{DatabaseName, Identifier};
use super::section::{Result, Section};
use super::url::ServerUrl;
use super::value::{Parse, Positive};
use crate::config::tenancy::{Access, User};

/// Keys that are about tenants, or that would keep an unused pool open.
const NOT_HERE: [&str; 5] = ["stamps", "owner_url", "seal_key", "maintenance", "min_connections"];

#[derive(Clone)]
pub(crate) struct Wildcard {
    /// Its caps and timeouts apply to each name separately.
    pub template: Arc<Database>,
    /// How many names may have a pool at once.
    pub max_databases: usize,
    /// Where every name leads, if not to the database of that name.
    server_database: Option<String>,
}

/// What may stand in `[databases.NAME]`.
pub(super) enum Heading {
    Named(DatabaseName),
    Wildcard,
}

impl Parse for Heading {
    fn parse(text: &str) -> std::result::Result<Self, Problem> {
        if text == DatabaseName::WILDCARD { Ok(Self::Wildcard) } else { text.parse().map(Self::Named) }
    }
}

impl Wildcard {
    pub(super) fn read(section: &mut Section<'_>) -> Result<Self> {
        if let Some(key) = NOT_HERE.into_iter().find(|key| section.has(key)) {
            let problem = Problem::new("is not for the wildcard", "give that database a section of its own");
            return Err(section.error(key, problem));
        }
        Ok(Self {
            max_databases: section.or::<Positive>("max_databases", "1000")?.get() as usize,
            server_database: section.optional("server_database")?.map(|Identifier(name)| name),
            template: Database::read(DatabaseName::wildcard(), section)?.into(),
        })
    }

    /// One of the template's URLs, for the database that clients know by this name.
    pub(crate) fn url_for(&self, name: &DatabaseName, url: ServerUrl) -> ServerUrl {
        ServerUrl { database: self.server_database.clone().unwrap_or_else(|| name.to_string()), ..url }
    }
}

impl Config {
    /// The wildcard, if this name has no section of its own.
    pub(crate) fn wildcard_for(&self, name: &str) -> Option<&Wildcard> {
        self.wildcard.as_ref().filter(|_| !self.databases.contains_key(name))
    }

    /// The section that applies to a name: its own, or the wildcard's.
    pub(crate) fn section_for(&self, name: &str) -> Option<&Arc<Database>> {
        self.database(name).or_else(|| Some(&self.wildcard.as_ref()?.template))
    }

    /// The same, if this user's kind of login may use it. The wildcard would take a tenant's login, under the
    /// role that tenants share, to databases that nobody has isolated.
    pub(crate) fn database_for(&self, user: &User, name: &str) -> Option<&Arc<Database>> {
        if matches!(user.access, Access::Direct(_)) { self.section_for(name) } else { self.database(name) }
    }
}
