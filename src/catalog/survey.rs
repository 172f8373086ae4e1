//! Reading the catalog once, for a command, as a pooler would see it.

use std::sync::Arc;

use tokio_postgres::{Client, GenericClient};

use super::entries::{Entries, Invalid};
use super::source::{self, Kind};
use super::{Error, store};
use crate::config::tenancy::{Directory, Placement};
use crate::config::{Config, Role};
use crate::postgres::dial;

/// How much to read beside the tiers.
#[derive(Clone, Copy)]
pub(crate) enum Wanted<'a> {
    Tenant(&'a str),
    AllTenants,
    Everything,
}

pub(crate) struct Survey {
    /// The file's entries, and the valid ones among those wanted.
    pub(crate) directory: Directory,
    pub(crate) rejected: Vec<Rejected>,
}

pub(crate) struct Rejected {
    pub(crate) kind: &'static str,
    pub(crate) name: String,
    pub(crate) reason: String,
    /// For a tenant, where its entry says that it is.
    placement: Option<Placement>,
}

/// A tenant that may have rows at `placement`.
#[derive(Clone, Copy)]
pub(crate) struct Resident<'a> {
    pub(crate) name: &'a str,
    pub(crate) placement: &'a Placement,
}

impl Rejected {
    fn new(Invalid { kind, name, json, reason }: Invalid<'_>) -> Self {
        let row: serde_json::Value = serde_json::from_str(json).unwrap_or_default();
        let text = |key: &str| Some(row.get(key)?.as_str()?.to_owned());
        let placement = (kind == Kind::Tenant).then(|| Placement {
            stamp: text("stamp"),
            url: text("url").and_then(|url| url.parse().ok()).map(Box::new),
            database: text("database"),
            schema: text("schema"),
            role: text("role").map(|name| Role { name, password: None }.into()),
        });
        Self { kind: kind.as_str(), name: name.to_owned(), reason: reason.to_owned(), placement }
    }
}

impl Survey {
    /// Reads on a connection of its own. With no catalog, it has the file's entries.
    pub(crate) async fn take(config: &Arc<Config>, wanted: Wanted<'_>) -> Result<Self, Error> {
        let Some(settings) = &config.catalog else {
            return Ok(Self { directory: Directory::clone(&config.directory), rejected: Vec::new() });
        };
        let mut client: Client = dial::connect(&settings.url).await?;
        let has_tables = store::prepare_if_needed(&mut client, config, settings).await?;
        Self::read(&client, config, wanted, has_tables).await
    }

    /// Reads on the caller's connection, so that it shows what an open transaction has written.
    pub(crate) async fn on(
        client: &impl GenericClient,
        config: &Arc<Config>,
        wanted: Wanted<'_>,
    ) -> Result<Self, Error> {
        Self::read(client.client(), config, wanted, true).await
    }

    async fn read(
        client: &Client,
        config: &Arc<Config>,
        wanted: Wanted<'_>,
        has_tables: bool,
    ) -> Result<Self, Error> {
        let settings = config.catalog.as_ref().ok_or(Error::NotConfigured)?;
        let mut updates = Vec::new();
        for kind in Kind::ALL {
            let in_table = kind.custom_query(settings).is_none();
            updates.push(match (kind, wanted) {
                _ if in_table && !has_tables => continue,
                (Kind::User, Wanted::Tenant(_) | Wanted::AllTenants) => continue,
                (Kind::Tenant, Wanted::Tenant(name)) if in_table => {
                    source::read_table(client, kind, Some(vec![name.to_owned()])).await?
                }
                _ => source::read_all(client, settings, kind).await?,
            });
        }
        let config = config.clone();
        let validated = tokio::task::spawn_blocking(move || {
            let mut entries = Entries::default();
            let directory = entries.apply(updates, &config, &config.directory);
            let directory = directory.unwrap_or_else(|| Directory::clone(&config.directory));
            Self { directory, rejected: entries.invalid().map(Rejected::new).collect() }
        });
        Ok(validated.await.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic())))
    }

    /// Includes tenants whose entry is not valid, since a typo in a limit does not take their rows away.
    pub(crate) fn residents(&self) -> impl Iterator<Item = Resident<'_>> {
        let valid = self
            .directory
            .tenants()
            .map(|tenant| Resident { name: &tenant.name, placement: &tenant.placement });
        let rejected = self.rejected.iter();
        valid.chain(
            rejected.filter_map(|entry| {
                Some(Resident { name: &entry.name, placement: entry.placement.as_ref()? })
            }),
        )
    }

    /// Why the tenant's entry is not valid.
    pub(crate) fn rejection(&self, tenant: &str) -> Option<&str> {
        let is_it = |entry: &&Rejected| entry.kind == Kind::Tenant.as_str() && entry.name == tenant;
        self.rejected.iter().find(is_it).map(|entry| entry.reason.as_str())
    }
}
