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
    match kind.custom_query(catalog) {
        Some(query) => Ok(Update { kind, names: None, rows: run_custom(client, query, "", &[]).await? }),
        None => read_table(client, kind, None).await,
    }
}

/// Reads the entries of the user's own query whose name or id is one of `keys`. `None` if there is none.
pub(super) async fn read_matching(
    client: &Client,
    catalog: &config::Catalog,
    kind: Kind,
    keys: &[&str],
) -> Result<Option<Update>, Error> {
    const BY_NAME: &str = "WHERE entry.name::text = ANY ($1)";
    let Some(query) = kind.custom_query(catalog) else { return Ok(None) };
    let rows = match kind {
        // There are few, and a new tenant may be the first on its tier.
        Kind::Tier => return read_all(client, catalog, kind).await.map(Some),
        Kind::User => run_custom(client, query, BY_NAME, &[&keys]).await?,
        Kind::Tenant => {
            let by_either = format!("{BY_NAME} OR entry.id::text = ANY ($1)");
            let found = run_custom(client, query, &by_either, &[&keys]).await?;
            let names: Vec<&str> = found.keys().map(|name| &**name).collect();
            if names.is_empty() {
                return Ok(None);
            }
            // Again by name, to see a second row that has the name and another id.
            run_custom(client, query, BY_NAME, &[&names]).await?
        }
    };
    let names: Vec<String> = rows.keys().map(ToString::to_string).collect();
    Ok((!names.is_empty()).then_some(Update { kind, names: Some(names), rows }))
}

async fn run_custom(
    client: &Client,
    (key, query): (&'static str, &str),
    filter: &str,
    parameters: &[&(dyn ToSql + Sync)],
) -> Result<Rows, Error> {
    let query = query.trim_end().trim_end_matches(';');
    let sql = format!(
        "SELECT coalesce(entry.name::text, ''), jsonb_strip_nulls(to_jsonb(entry.*) - 'name')::text
         FROM (\n{query}\n) AS entry {filter}"
    );
    collect(client, &sql, parameters).await.map_err(|error| match error {
        Error::Query(source) if source.as_db_error().is_some() => Error::CustomQuery { key, source },
        other => other,
    })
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
