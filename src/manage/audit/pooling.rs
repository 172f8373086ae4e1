//! Finds URLs that lead to a transaction pooler, behind which no session state holds.

use std::collections::HashSet;

use futures_util::{StreamExt, stream};

use super::finding::{Finding, Kind, Severity};
use crate::config::{Config, ServerUrl};
use crate::postgres::dial::{self, DialError};

/// Hosts that are down each take a `connect_timeout`, so several are tried at once.
const AT_ONCE: usize = 8;

/// What Landlord uses a URL for.
#[derive(Clone, Copy)]
pub(super) enum Usage {
    Tenants,
    Replica,
    Owner,
    Catalog,
}

impl Usage {
    pub(super) fn finding(self, url: &ServerUrl) -> Finding {
        let (severity, consequence) = match self {
            Self::Tenants => {
                (Severity::Grave, "one tenant's context would reach another; none is served here")
            }
            Self::Replica => {
                (Severity::Grave, "one tenant's context would reach another; this replica is not used")
            }
            Self::Owner => (Severity::Warning, "`install` and the tenant commands refuse this owner_url"),
            Self::Catalog => (
                Severity::Warning,
                "changes to the catalog are found only by polling, and commands that lock a tenant are refused",
            ),
        };
        let problem =
            format!("it leads to a transaction pooler, where no session state holds, so {consequence}");
        let fix = format!("-- {}", dial::POOLER_ADVICE);
        Kind::TransactionPooler.found(severity, &url.to_string(), problem, fix)
    }
}

/// A URL that the audits of tenants' logins do not cover, and that leads to a transaction pooler.
pub(crate) struct PooledUrl {
    /// The configured database, or `[catalog]`.
    pub database: String,
    pub url: ServerUrl,
    pub finding: Finding,
}

/// Tries each replica, `owner_url` and failover host, and the catalog. One that cannot be reached is passed over.
pub(crate) async fn pooled_urls(config: &Config, targets: &[super::AuditLogin]) -> Vec<PooledUrl> {
    let mut urls = Vec::new();
    for target in targets.iter().filter(|target| target.url.hosts.len() > 1) {
        urls.push((target.database.to_string(), Usage::Tenants, &target.url));
    }
    for database in config.databases.values() {
        let has_tenants = targets.iter().any(|target| target.database == database.name);
        for stamp in database.stamps.values().chain([&database.home]).filter(|_| has_tenants) {
            let replicas = stamp.replicas.iter().map(|url| (Usage::Replica, url));
            let of_stamp = replicas.chain(stamp.owner_url.iter().map(|url| (Usage::Owner, url)));
            urls.extend(of_stamp.map(|(usage, url)| (database.name.to_string(), usage, url)));
        }
    }
    urls.extend(config.catalog.iter().map(|catalog| ("[catalog]".to_owned(), Usage::Catalog, &catalog.url)));

    let mut seen = HashSet::new();
    let by_host = urls.iter().flat_map(|(database, usage, url)| {
        url.hosts
            .iter()
            .map(move |host| (database, *usage, ServerUrl { hosts: vec![host.clone()], ..(*url).clone() }))
    });
    let tries = by_host.filter(|(_, _, url)| seen.insert(url.clone())).map(async |(database, usage, url)| {
        let is_pooled =
            matches!(dial::ensure_private_sessions(&url).await, Err(DialError::TransactionPooler));
        is_pooled.then(|| PooledUrl { database: database.clone(), finding: usage.finding(&url), url })
    });
    stream::iter(tries).buffered(AT_ONCE).filter_map(std::future::ready).collect().await
}
