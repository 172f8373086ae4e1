//! Reading entries from the catalog's tables or from the user's own queries, each as a name and a JSON
//! object with the keys of its section in the configuration file.

use std::collections::BTreeMap;
use std::pin::pin;

use futures_util::TryStreamExt;
use tokio_postgres::Client;
use tokio_postgres::types::ToSql;

use super::Error;
use crate::config;

/// Ten times the size that is benchmarked.
const MAX_ENTRIES: usize = 1_000_000;

/// Stands in for a name that a query returned twice. It is no object, so the entry is rejected.
pub(super) const DUPLICATE: &str = "\"duplicate\"";

/// JSON by name. Kept as text, which is a tenth the size of its parsed form.
pub(super) type Rows = BTreeMap<Box<str>, Box<str>>;

/// In the order in which they can be applied.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Kind {
    Tier,
    Tenant,
    User,
}

/// What was read of one kind.
pub(super) struct Update {
    pub(super) kind: Kind,
    /// The names that were asked for, or `None` for all. One that is not in `rows` is gone.
    pub(super) names: Option<Vec<String>>,
    pub(super) rows: Rows,
}

impl Kind {
    pub(super) const ALL: [Self; 3] = [Self::Tier, Self::Tenant, Self::User];

    /// As in `landlord_catalog.changes`.
    pub(super) fn as_str(self) -> &'static str {
        match self {
            Self::Tier => "tier",
            Self::Tenant => "tenant",
            Self::User => "user",
        }
    }

    /// The configured query that replaces this kind's table, with its key in the configuration.
    pub(super) fn custom_query(self, catalog: &config::Catalog) -> Option<(&'static str, &str)> {
        match self {
            Self::Tier => Some(("tiers_query", catalog.tiers_query.as_deref()?)),
            Self::Tenant => Some(("tenants_query", catalog.tenants_query.as_deref()?)),
            Self::User => Some(("users_query", catalog.users_query.as_deref()?)),
        }
    }

    fn table_query(self) -> &'static str {
        match self {
            Self::Tier => "SELECT name, limits::text FROM landlord_catalog.tiers",
            Self::Tenant => {
                "SELECT name, json_strip_nulls(json_build_object(
                     'id', id, 'tier', tier, 'status', nullif(status, 'active'),
                     'stamp', stamp, 'url', url, 'database', database, 'schema', schema,
                     'role', role, 'role_password', role_password,
                     'settings', nullif(settings, '{}'), 'overrides', nullif(overrides, '{}')))::text
                 FROM landlord_catalog.tenants"
            }
            // With neither a tenant nor another kind of access, it is a service login, even with no member.
            Self::User => {
                "SELECT name, (options || jsonb_strip_nulls(jsonb_build_object(
                     'password', password, 'tenant', tenant,
                     'tenants', CASE WHEN all_tenants THEN '{*}' WHEN tenant IS NULL THEN coalesce(
                         (SELECT array_agg(m.tenant ORDER BY m.tenant)
                          FROM landlord_catalog.memberships m WHERE m.name = u.name),
                         CASE WHEN 'true' IN (options->>'admin', options->>'monitor', options->>'maintenance',
                                              options->>'direct') THEN NULL ELSE '{}'::text[] END) END)))::text
                 FROM landlord_catalog.users u"
            }
        }
    }
}

/// Reads the named entries, or all, from the catalog's tables.
pub(super) async fn read_table(
    client: &Client,
    kind: Kind,
    names: Option<Vec<String>>,
) -> Result<Update, Error> {
    let rows = match &names {
        Some(names) => {
            collect(client, &format!("{} WHERE name = ANY ($1)", kind.table_query()), &[names]).await?
        }
        None => collect(client, kind.table_query(), &[]).await?,
    };
    Ok(Update { kind, names, rows })
}

/// Whether the catalog's tables have a service login of this name.
pub(crate) async fn is_service_login(client: &Client, name: &str) -> Result<bool, Error> {
    let Update { rows, .. } = read_table(client, Kind::User, Some(vec![name.to_owned()])).await?;
    let entry = rows.get(name).and_then(|json| serde_json::from_str::<serde_json::Value>(json).ok());
    Ok(entry.is_some_and(|entry| entry.get("tenants").is_some()))
}

/// Reads all entries of a kind, from wherever the configuration says.
pub(super) async fn read_all(
    client: &Client,
    catalog: &config::Catalog,
    kind: Kind,
) -> Result<Update, Error> {
    let Some((key, query)) = kind.custom_query(catalog) else { return read_table(client, kind, None).await };
    let query = query.trim_end().trim_end_matches(';');
    let sql = format!(
        "SELECT coalesce(entry.name::text, ''), jsonb_strip_nulls(to_jsonb(entry.*) - 'name')::text
         FROM (\n{query}\n) AS entry"
    );
    match collect(client, &sql, &[]).await {
        Ok(rows) => Ok(Update { kind, names: None, rows }),
        Err(Error::Query(source)) if source.as_db_error().is_some() => {
            Err(Error::CustomQuery { key, source })
        }
        Err(error) => Err(error),
    }
}

async fn collect(client: &Client, sql: &str, parameters: &[&(dyn ToSql + Sync)]) -> Result<Rows, Error> {
    let mut stream = pin!(client.query_raw(sql, parameters.iter().copied()).await?);
    let mut rows = Rows::new();
    while let Some(row) = stream.try_next().await? {
        let (name, json): (&str, &str) = (row.try_get(0)?, row.try_get(1)?);
        rows.entry(name.into()).and_modify(|twice| *twice = DUPLICATE.into()).or_insert_with(|| json.into());
        if rows.len() > MAX_ENTRIES {
            return Err(Error::TooLarge(MAX_ENTRIES));
        }
    }
    Ok(rows)
}
