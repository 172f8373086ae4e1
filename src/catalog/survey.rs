//! Reading the catalog once, for a command, as a pooler would see it.

use std::sync::Arc;

use tokio_postgres::{Client, GenericClient};

use super::entries::Entries;
use super::source::{self, Kind};
use super::{Error, store};
use crate::backend::dial;
use crate::config::Config;
use crate::tenancy::Directory;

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
            let in_table = kind.own_query(settings).is_none();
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
        let judged = tokio::task::spawn_blocking(move || {
            let mut entries = Entries::default();
            let directory = entries.apply(updates, &config, &config.directory);
            let rejected = entries.rejections().map(|(kind, name, reason)| Rejected {
                kind: kind.word(),
                name: name.to_owned(),
                reason: reason.to_owned(),
            });
            let directory = directory.unwrap_or_else(|| Directory::clone(&config.directory));
            Self { directory, rejected: rejected.collect() }
        });
        Ok(judged.await.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic())))
    }

    /// Why the tenant's entry is not valid.
    pub(crate) fn rejection(&self, tenant: &str) -> Option<&str> {
        let is_it = |entry: &&Rejected| entry.kind == Kind::Tenant.word() && entry.name == tenant;
        self.rejected.iter().find(is_it).map(|entry| entry.reason.as_str())
    }
}
