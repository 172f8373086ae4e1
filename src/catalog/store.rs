//! Connecting to the catalog's database, and creating or upgrading its tables.

use std::time::Duration;

use tokio_postgres::error::SqlState;
use tokio_postgres::{Client, GenericClient};

use crate::config::{self, Config, DirectRole};
use crate::postgres::dial::{self, DialError};

/// Step N takes the tables from version N to N + 1. A released step is never edited.
const MIGRATIONS: [&str; 2] =
    [include_str!("../../sql/catalog_1.sql"), include_str!("../../sql/catalog_2.sql")];

/// The oldest version that has all that a pooler needs, and the oldest that can work with the latest tables.
const SERVING_VERSION: usize = 1;

/// How long a pooler's own statements wait for a lock.
const LOCK_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error("this needs a catalog: add a [catalog] section with a url")]
    NotConfigured,
    #[error("cannot connect to the catalog")]
    Dial(#[from] DialError),
    #[error("a query on the catalog failed")]
    Query(#[from] tokio_postgres::Error),
    #[error("the catalog did not answer within {0:?}")]
    Timeout(Duration),
    #[error(
        "the role in [catalog] url may not create schema landlord_catalog; grant it CREATE on the database"
    )]
    CannotInstall,
    #[error("the catalog has version {0}, which is newer than this Landlord; upgrade Landlord")]
    TooNew(usize),
    #[error(
        "the server role {0} can reach the catalog, and so could any tenant's SQL; give [catalog] url a \
         role of its own, and revoke USAGE on schema landlord_catalog from {0}"
    )]
    ReadableByTenants(String),
    #[error("{key} failed")]
    CustomQuery { key: &'static str, source: tokio_postgres::Error },
    #[error("the catalog has more than {0} entries of one kind")]
    TooLarge(usize),
}

/// A connection to a catalog whose tables are ready.
pub(crate) async fn connect(config: &Config) -> Result<Client, Error> {
    let catalog = config.catalog.as_ref().ok_or(Error::NotConfigured)?;
    let mut client = dial::connect(&catalog.url).await?;
    prepare(&mut client, config, catalog).await?;
    Ok(client)
}

/// The same, for a pooler, which gives up on the connection after `limit` and opens another.
pub(super) async fn connect_with_timeouts(config: &Config, limit: Duration) -> Result<Client, Error> {
    let catalog = config.catalog.as_ref().ok_or(Error::NotConfigured)?;
    let mut client = dial::connect(&catalog.url).await?;
    set_timeouts(&client, limit).await?;
    prepare(&mut client, config, catalog).await?;
    Ok(client)
}

/// A backend that waits or works does not notice that its client has gone, so it must give up by itself.
pub(super) async fn set_timeouts(client: &Client, statement: Duration) -> Result<(), Error> {
    let (lock, statement) = (LOCK_TIMEOUT.as_millis(), statement.as_millis());
    let sql = format!("SET lock_timeout = {lock}; SET statement_timeout = {statement}");
    Ok(client.batch_execute(&sql).await?)
}

/// Returns whether the tables exist. Where tenants come from the user's own query, they need not.
pub(super) async fn prepare_if_needed(
    client: &mut Client,
    config: &Config,
    catalog: &config::Catalog,
) -> Result<bool, Error> {
    match prepare(client, config, catalog).await {
        Err(Error::CannotInstall) if catalog.tenants_query.is_some() => Ok(false),
        other => other.map(|()| true),
    }
}

async fn prepare(client: &mut Client, config: &Config, catalog: &config::Catalog) -> Result<(), Error> {
    // Checked before installing too, so that a wrong URL leaves no schema under the wrong owner.
    ensure_out_of_reach(client, config, catalog).await?;
    if version(client).await? >= SERVING_VERSION {
        return Ok(());
    }
    let unable = [SqlState::INSUFFICIENT_PRIVILEGE, SqlState::READ_ONLY_SQL_TRANSACTION];
    match upgrade(client).await {
        Err(Error::Query(error)) if error.code().is_some_and(|code| unable.contains(code)) => {
            Err(Error::CannotInstall)
        }
        other => other,
    }
}

async fn version(client: &impl GenericClient) -> Result<usize, Error> {
    const INSTALLED: &str =
        "SELECT FROM pg_tables WHERE schemaname = 'landlord_catalog' AND tablename = 'version'";
    if client.query_opt(INSTALLED, &[]).await?.is_none() {
        return Ok(0);
    }
    // Version 1 has no column `installed`.
    const VERSIONS: &str = "SELECT version, coalesce((to_jsonb(v) ->> 'installed')::int, version) FROM landlord_catalog.version v";
    let row = client.query_one(VERSIONS, &[]).await?;
    let column = |index| row.try_get::<_, i32>(index).map(|version| version.unsigned_abs() as usize);
    match column(0)? {
        required if required > MIGRATIONS.len() => Err(Error::TooNew(required)),
        _ => Ok(column(1)?),
    }
}

/// Brings the tables to the latest version.
pub(crate) async fn upgrade(client: &mut Client) -> Result<(), Error> {
    let work = client.transaction().await?;
    // Poolers that start together take turns, and the later ones find nothing to do.
    work.batch_execute("SELECT pg_advisory_xact_lock(hashtext('landlord_catalog'))").await?;
    for step in MIGRATIONS.iter().skip(version(&work).await?) {
        work.batch_execute(step).await?;
        work.batch_execute(&format!("UPDATE landlord_catalog.version SET version = {SERVING_VERSION}"))
            .await?;
    }
    Ok(work.commit().await?)
}

/// Tenants' SQL runs in the configured databases only, so a catalog elsewhere is out of its reach.
async fn ensure_out_of_reach(
    client: &Client,
    config: &Config,
    catalog: &config::Catalog,
) -> Result<(), Error> {
    // A superuser is left to the pool, which refuses it as a server role with a better message.
    const WITHIN_REACH: &str = "
        SELECT rolname::text FROM pg_roles r
        WHERE rolname = ANY ($1::text[]) AND NOT rolsuper
          AND EXISTS (SELECT FROM pg_roles other
                      WHERE pg_has_role(r.oid, other.oid, 'MEMBER')
                        AND (other.rolname = current_user
                             OR has_schema_privilege(other.oid,
                                                     to_regnamespace('landlord_catalog')::oid, 'USAGE')))
        LIMIT 1";
    let servers =
        config.databases.values().flat_map(|database| database.stamps.values().chain([&database.home]));
    // The wildcard leads to every database, and may give all its users the role of its URL.
    let wildcard =
        config.wildcard.iter().map(|it| &it.template).filter(|it| it.direct_role == DirectRole::Url);
    let roles: Vec<&str> = servers
        .filter(|server| server.url.database == catalog.url.database)
        .chain(wildcard.map(|template| &template.home))
        .map(|server| server.url.user.as_str())
        .collect();
    match client.query_opt(WITHIN_REACH, &[&roles]).await? {
        Some(role) => Err(Error::ReadableByTenants(role.try_get(0)?)),
        None => Ok(()),
    }
}

/// Needed because a query on a connection that has gone silent would wait for ever.
pub(super) async fn within<T>(
    limit: Duration,
    work: impl Future<Output = Result<T, Error>>,
) -> Result<T, Error> {
    tokio::time::timeout(limit, work).await.map_err(|_| Error::Timeout(limit))?
}
