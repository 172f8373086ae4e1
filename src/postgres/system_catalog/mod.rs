//! Reads a database's system catalogs for the schema model, and tells when they have changed.
//!
//! It needs no privilege, works on a standby, and locks no user's table, so no migration can hold it up.

mod fingerprint;
mod rows;
mod table_watch;
#[cfg(test)]
pub(crate) mod tests;

use std::pin::pin;
use std::sync::Arc;

use futures_util::TryStreamExt;
use tokio_postgres::{Client, Error, IsolationLevel, Row, Transaction};

pub(crate) use self::fingerprint::{Fingerprint, fingerprint};
use self::rows::Shared;
use crate::protocol::model::Catalog;

/// A database with more rows than this of any one kind, such as relations or defaults, is left unread.
const MAX_ROWS: usize = 1_000_000;

const SETTINGS: &str = include_str!("../../../sql/system_catalog/settings.sql");

/// A role's default isolation level may be one that a standby refuses.
const ISOLATION: &str = "SET TRANSACTION ISOLATION LEVEL READ COMMITTED, READ ONLY";

/// Takes one consistent reading. The parts of `previous`, a reading of the same database, that still hold are kept.
pub(crate) async fn read(client: &mut Client, previous: Option<&Catalog>) -> Result<Catalog, Error> {
    let begin = client.build_transaction().isolation_level(IsolationLevel::RepeatableRead).read_only(true);
    let transaction = begin.start().await?;
    let (major_version, session_path) = describe_session(&transaction).await?;
    transaction.batch_execute(SETTINGS).await?;
    let mut catalog = read_parts(transaction.client(), major_version, previous).await?;
    let own_path = catalog.roles.iter().find(|role| role.is_reader).and_then(|role| role.search_path.clone());
    catalog.search_path = match session_path {
        SessionPath::Given(path) => path,
        SessionPath::Default(path) => own_path.unwrap_or(path),
    };
    transaction.rollback().await?;
    Ok(catalog)
}

/// Takes a reading in the client's own transaction, if it has one, and changes no setting. The client's
/// `search_path` must begin with `pg_catalog`, and the reading has none.
pub(crate) async fn read_in_place(client: &Client, previous: Option<&Catalog>) -> Result<Catalog, Error> {
    let version = client.query_one("SELECT current_setting('server_version_num')::oid", &[]).await?;
    read_parts(client, version.try_get::<_, u32>(0)? / 10_000, previous).await
}

async fn read_parts(
    client: &Client,
    major_version: u32,
    previous: Option<&Catalog>,
) -> Result<Catalog, Error> {
    let stamps = fingerprint::all_stamps(client).await?;
    let blank = Catalog { stamps, major_version, ..Catalog::default() };
    let unread = Catalog::default();
    let previous =
        previous.filter(|it| it.is_complete && it.major_version == major_version).unwrap_or(&unread);
    let mut reader = Reader { client, blank: &blank, previous, shared: Shared::default(), is_complete: true };
    let catalog = reader.parts().await?;
    Ok(if catalog.is_complete { catalog } else { blank })
}

enum SessionPath {
    /// In the options of the connection, which outrank a role's setting.
    Given(String),
    /// For a role that has no setting.
    Default(String),
}

/// Runs before `search_path` is made safe, so it qualifies every name.
async fn describe_session(transaction: &Transaction<'_>) -> Result<(u32, SessionPath), Error> {
    const QUERY: &str = "
        SELECT pg_catalog.current_setting('server_version_num')::pg_catalog.oid, source, setting, boot_val
        FROM pg_catalog.pg_settings WHERE name OPERATOR(pg_catalog.=) 'search_path'";
    transaction.batch_execute("SET LOCAL statement_timeout = '60s'").await?;
    let row = transaction.query_one(QUERY, &[]).await?;
    let path = match row.try_get(1)? {
        "client" | "session" => SessionPath::Given(row.try_get(2)?),
        // The setting with which this connection began may have been removed since.
        "global" | "database" | "user" | "database user" => SessionPath::Default(row.try_get(3)?),
        _ => SessionPath::Default(row.try_get(2)?),
    };
    Ok((row.try_get::<_, u32>(0)? / 10_000, path))
}

struct Reader<'a> {
    client: &'a Client,
    /// The new reading, with its stamps alone.
    blank: &'a Catalog,
    previous: &'a Catalog,
    shared: Shared,
    is_complete: bool,
}

impl Reader<'_> {
    async fn parts(&mut self) -> Result<Catalog, Error> {
        /// Reads a field from the file of its name, unless the stamps of these catalogs are as before.
        macro_rules! part {
            ($field:ident, $decode:path, $catalogs:expr) => {{
                let query = include_str!(concat!("../../../sql/system_catalog/", stringify!($field), ".sql"));
                match self.is_unchanged($catalogs) {
                    true => self.previous.$field.clone(),
                    false => self.rows(query, $decode).await?,
                }
            }};
        }
        Ok(Catalog {
            roles: part!(roles, rows::role, &["roles", "auth_members", "db_role_setting", "database"]),
            schemas: part!(schemas, rows::schema, &["namespace"]),
            relations: part!(relations, rows::relation, &["class"]),
            columns: part!(columns, rows::columns, &["attribute"]),
            functions: part!(functions, rows::function, &["proc"]),
            rules: part!(rules, rows::attachment, &["rewrite"]),
            attachments: part!(
                attachments,
                rows::attachment,
                &["trigger", "event_trigger", "attrdef", "constraint", "class"]
            ),
            policies: part!(policies, rows::policy, &["policy"]),
            parents: part!(parents, rows::inheritance, &["inherits"]),
            foreign_keys: part!(foreign_keys, rows::foreign_key, &["constraint"]),
            types: part!(types, rows::user_type, &["type", "constraint", "attribute"]),
            operators: part!(operators, rows::operator, &["operator", "cast"]),
            ignored: part!(ignored, rows::object, &["description"]),
            common: part!(common, rows::object, &["description"]),
            tenant_columns: part!(tenant_columns, rows::column, &["column_description"]),
            is_complete: self.is_complete,
            ..self.blank.clone()
        })
    }

    fn is_unchanged(&self, catalogs: &[&str]) -> bool {
        let (old, new) = (&self.previous.stamps, &self.blank.stamps);
        self.previous.is_complete && catalogs.iter().all(|name| old.get(*name) == new.get(*name))
    }

    /// Decodes rows as they arrive, so that the long texts of stored queries are never all in memory.
    async fn rows<T>(
        &mut self,
        query: &str,
        decode: fn(&Row, &mut Shared) -> Result<T, Error>,
    ) -> Result<Arc<[T]>, Error> {
        let mut found = Vec::new();
        let mut rows = pin!(self.client.query_raw(query, std::iter::empty::<i32>()).await?);
        while let Some(row) = rows.try_next().await? {
            self.is_complete &= found.len() < MAX_ROWS;
            if !self.is_complete {
                break;
            }
            found.push(decode(&row, &mut self.shared)?);
            tokio::task::coop::consume_budget().await;
        }
        Ok(found.into())
    }
}
