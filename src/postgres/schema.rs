//! Installs and upgrades the `landlord` schema from the files in `sql/`.

use std::pin::pin;

use postgres_protocol::escape::{escape_identifier, escape_literal};
use tokio_postgres::binary_copy::BinaryCopyInWriter;
use tokio_postgres::error::SqlState;
use tokio_postgres::types::{Oid, Type};
use tokio_postgres::{Client, Row, SimpleQueryMessage, Transaction};

use crate::protocol::seal::{SealKey, SealKeys, Sealer};

/// Step N takes the tables from version N - 1 to N. Append to it, and never edit a released step.
/// Functions are not versioned: every install replaces them.
/// Version 2 changes none of these tables, but the policies of protected ones: see [`upgrade_tables`].
const STEPS: [&str; 2] = [include_str!("../../sql/0001_seal_keys.sql"), ""];

/// The version that this binary installs.
pub(crate) const VERSION: usize = STEPS.len();

const PRIVILEGES: &str = include_str!("../../sql/privileges.sql");
const PROTECT: &str = include_str!("../../sql/protect.sql");

/// How long the upgrade of a table waits for its lock. The table's queries wait behind it meanwhile.
const TABLE_LOCK_TIMEOUT: &str = "1s";

/// After this many busy tables the rest are not tried: a dump, for one, holds them all.
const MAX_BUSY_TABLES: usize = 10;

/// Serialises installs in one database; the number spells "landlord".
const LOCK: i64 = 0x6c61_6e64_6c6f_7264;

/// What the schema is to be.
pub(crate) struct Wanted<'a> {
    pub keys: Option<&'a SealKeys>,
    pub tenant_setting: &'a str,
    /// The role that tenants' statements run as, which must not be able to read the keys.
    pub server_role: &'a str,
    /// Whether a sealed database may lose its seal when there are no `keys`.
    pub may_unseal: bool,
}

/// What an install found and did.
pub(crate) struct Installed {
    /// The version that the schema had, 0 for none.
    pub found: usize,
    /// The protected tables that were out of date.
    pub tables: Vec<(OutdatedTable, Upgrade)>,
    /// Whether the database has the event triggers of `sql/guard.sql`.
    pub is_guarded: bool,
}

/// A row of `sql/outdated_tables.sql`. Names are quoted for SQL.
pub(crate) struct OutdatedTable {
    oid: Oid,
    pub name: String,
    pub owner: String,
    /// Its permissive policies that the upgrade confines to the tenant's rows.
    pub narrowed: Option<String>,
}

impl From<Row> for OutdatedTable {
    fn from(row: Row) -> Self {
        Self { oid: row.get(0), name: row.get(1), owner: row.get(2), narrowed: row.get(3) }
    }
}

/// How the upgrade of one table ended. Unless it is done, the table is as it was.
pub(crate) enum Upgrade {
    Done,
    Busy,
    NotOwner,
    /// With the server's message.
    Failed(String),
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum InstallError {
    #[error("the landlord schema is at version {0}, and this Landlord knows only {VERSION}: use a newer one")]
    Newer(usize),
    #[error(
        "the server role {server_role} could read the seal key, as it has the rights of {owner}, who owns \
         the landlord schema: install as a role that the pooler does not log in as"
    )]
    KeyReadable { server_role: String, owner: String },
    #[error("the database is sealed but the configuration has no seal_key: add it, or pass --unseal")]
    WouldUnseal,
    #[error("the landlord schema belongs to {0}: install as that role")]
    NotOwner(String),
    #[error(transparent)]
    Postgres(#[from] tokio_postgres::Error),
}

/// Brings the schema to what is wanted, and the protected tables up to date.
///
/// It is safe under load and after a failure. It changes the session's role and settings, so the
/// connection is of no further use.
pub(crate) async fn install(client: &mut Client, wanted: &Wanted<'_>) -> Result<Installed, InstallError> {
    let session =
        "SET search_path = pg_catalog, pg_temp; SET lock_timeout = '30s'; SET landlord.past_guard = on";
    client.batch_execute(&format!("{session}; SELECT pg_advisory_lock({LOCK})")).await?;

    // Keys are committed before the function that names them, so that running statements can see them.
    let first = client.transaction().await?;
    become_owner(&first, wanted).await?;
    let found = upgrade(&first).await?;
    let key_ids = store_keys(&first, wanted).await?;
    first.batch_execute(PRIVILEGES).await?;
    first.commit().await?;

    let second = client.transaction().await?;
    second.batch_execute(&functions(wanted, key_ids.first())).await?;
    second.execute("DELETE FROM landlord.seal_keys WHERE id <> ALL ($1)", &[&key_ids]).await?;
    second.batch_execute(PRIVILEGES).await?;
    second.commit().await?;

    client.batch_execute("RESET ROLE").await?;
    let tables = upgrade_tables(client).await?;
    let is_guarded = guard(client).await?;
    client.batch_execute(&format!("SELECT pg_advisory_unlock({LOCK})")).await?;
    Ok(Installed { found, tables, is_guarded })
}

/// Each table has a transaction of its own, so that it is locked only for a moment.
async fn upgrade_tables(client: &Client) -> Result<Vec<(OutdatedTable, Upgrade)>, tokio_postgres::Error> {
    let outdated = client.query(include_str!("../../sql/outdated_tables.sql"), &[]).await?;
    let (mut tables, mut busy) = (Vec::new(), 0);
    for table in outdated.into_iter().map(OutdatedTable::from) {
        let upgrade =
            if busy < MAX_BUSY_TABLES { upgrade_table(client, &table).await? } else { Upgrade::Busy };
        busy += usize::from(matches!(upgrade, Upgrade::Busy));
        tables.push((table, upgrade));
    }
    Ok(tables)
}

async fn upgrade_table(client: &Client, table: &OutdatedTable) -> Result<Upgrade, tokio_postgres::Error> {
    let OutdatedTable { oid, owner, .. } = table;
    let sql = format!(
        "SET LOCAL lock_timeout = '{TABLE_LOCK_TIMEOUT}'; SET LOCAL ROLE {owner};
         SELECT landlord.upgrade_table(oid) FROM pg_class WHERE oid = {oid}"
    );
    let Err(error) = client.batch_execute(&sql).await else { return Ok(Upgrade::Done) };
    let Some(refusal) = error.as_db_error() else { return Err(error) };
    Ok(match *refusal.code() {
        SqlState::LOCK_NOT_AVAILABLE | SqlState::T_R_DEADLOCK_DETECTED => Upgrade::Busy,
        SqlState::INSUFFICIENT_PRIVILEGE => Upgrade::NotOwner,
        _ => Upgrade::Failed(refusal.message().to_owned()),
    })
}

/// Installs the guard if the role may, and returns whether the database has one. Managed services each have
/// their own rule for who may create an event trigger, so the way to know is to try.
async fn guard(client: &Client) -> Result<bool, tokio_postgres::Error> {
    const IS_GUARDED: &str = "
        SELECT count(*) = 2 FROM pg_event_trigger
        WHERE evtname IN ('landlord_guard_ddl', 'landlord_guard_drop') AND evtenabled IN ('O', 'A')";
    // A superuser's DDL must not call the original, which the owner of the landlord schema can replace.
    let protect = PROTECT.replace("landlord.protect", "landlord_guard.protect");
    let script =
        [include_str!("../../sql/guard_schema.sql"), &protect, include_str!("../../sql/guard.sql")].concat();
    match client.batch_execute(&script).await {
        Err(error) if error.code() == Some(&SqlState::INSUFFICIENT_PRIVILEGE) => {
            Ok(client.query_one(IS_GUARDED, &[]).await?.get(0))
        }
        result => result.map(|()| true),
    }
}

/// Something that tenants under one server role can see or do, until hardening closes it.
pub(crate) struct HardeningItem {
    pub what: String,
    pub is_open: bool,
}

/// Runs `sql/harden.sql`, and returns its report.
pub(crate) async fn harden(client: &Client) -> Result<Vec<HardeningItem>, tokio_postgres::Error> {
    let messages = client.simple_query(include_str!("../../sql/harden.sql")).await?;
    let exposures = messages.iter().filter_map(|message| {
        let SimpleQueryMessage::Row(row) = message else { return None };
        Some(HardeningItem { what: row.get(0)?.to_owned(), is_open: row.get(1) != Some("closed") })
    });
    Ok(exposures.collect())
}

/// Everything in the schema must have one owner, whichever member of that role installs.
async fn become_owner(transaction: &Transaction<'_>, wanted: &Wanted<'_>) -> Result<(), InstallError> {
    const OWNER: &str = "
        SELECT pg_get_userbyid(nspowner)::text, pg_has_role(nspowner, 'MEMBER'),
            EXISTS (SELECT FROM pg_roles r WHERE rolname = $1 AND pg_has_role(r.oid, nspowner, 'MEMBER'))
        FROM pg_namespace WHERE nspname = 'landlord'";
    if transaction.query_opt(OWNER, &[&wanted.server_role]).await?.is_none() {
        transaction.batch_execute("CREATE SCHEMA landlord").await?;
    }
    let row = transaction.query_one(OWNER, &[&wanted.server_role]).await?;
    let (owner, is_member, server_is_member): (String, bool, bool) = (row.get(0), row.get(1), row.get(2));
    if !is_member {
        return Err(InstallError::NotOwner(owner));
    }
    if server_is_member && wanted.keys.is_some() {
        return Err(InstallError::KeyReadable { server_role: wanted.server_role.to_owned(), owner });
    }
    Ok(transaction.batch_execute(&format!("SET ROLE {}", escape_identifier(&owner))).await?)
}

async fn upgrade(transaction: &Transaction<'_>) -> Result<usize, InstallError> {
    const VERSIONS: &str = "
        CREATE TABLE IF NOT EXISTS landlord.schema_version (
            version integer PRIMARY KEY,
            installed_at timestamptz NOT NULL DEFAULT now()
        )";
    transaction.batch_execute(VERSIONS).await?;
    let row =
        transaction.query_one("SELECT coalesce(max(version), 0) FROM landlord.schema_version", &[]).await?;
    let found = usize::try_from(row.get::<_, i32>(0)).unwrap_or(0);
    let missing = STEPS.get(found..).ok_or(InstallError::Newer(found))?;
    for (step, version) in missing.iter().zip(found + 1..) {
        transaction.batch_execute(step).await?;
        transaction.batch_execute(&format!("INSERT INTO landlord.schema_version VALUES ({version})")).await?;
    }
    Ok(found)
}

/// Adds the keys that are not stored yet, and returns the ids of all wanted ones, the current first.
async fn store_keys(transaction: &Transaction<'_>, wanted: &Wanted<'_>) -> Result<Vec<i32>, InstallError> {
    let Some(keys) = wanted.keys else {
        let sealed = !transaction.query("SELECT FROM landlord.seal_keys", &[]).await?.is_empty();
        return if sealed && !wanted.may_unseal { Err(InstallError::WouldUnseal) } else { Ok(Vec::new()) };
    };
    let mut ids = vec![store_key(transaction, &keys.current).await?];
    if let Some(previous) = &keys.previous {
        ids.push(store_key(transaction, previous).await?);
    }
    Ok(ids)
}

/// A key travels only as row data, since statement logging records both query text and parameters.
async fn store_key(transaction: &Transaction<'_>, key: &SealKey) -> Result<i32, tokio_postgres::Error> {
    let [inner, outer] = key.hmac_blocks();
    let stored = transaction.query("SELECT id, inner_block FROM landlord.seal_keys", &[]).await?;
    if let Some(row) = stored.iter().find(|row| row.get::<_, &[u8]>(1) == inner) {
        return Ok(row.get(0));
    }
    let copy = "COPY landlord.seal_keys (inner_block, outer_block) FROM STDIN (FORMAT binary)";
    let mut writer =
        pin!(BinaryCopyInWriter::new(transaction.copy_in(copy).await?, &[Type::BYTEA, Type::BYTEA]));
    writer.as_mut().write(&[&inner.as_slice(), &outer.as_slice()]).await?;
    writer.finish().await?;
    Ok(transaction.query_one("SELECT max(id) FROM landlord.seal_keys", &[]).await?.get(0))
}

fn functions(wanted: &Wanted<'_>, current_key_id: Option<&i32>) -> String {
    let define = |name: &str, traits: &str, value: &str| {
        format!(
            "CREATE OR REPLACE FUNCTION landlord.{name}() RETURNS {traits} LANGUAGE sql RETURN ({value});\n"
        )
    };
    let mut sql =
        define("tenant_setting", "text IMMUTABLE PARALLEL SAFE", &escape_literal(wanted.tenant_setting));
    sql += &define("server_role", "name IMMUTABLE PARALLEL SAFE", &escape_literal(wanted.server_role));
    match current_key_id {
        Some(id) => {
            sql += &define("current_key_id", "integer IMMUTABLE PARALLEL SAFE", &id.to_string());
            sql += &define("binding", "text STABLE PARALLEL RESTRICTED", Sealer::BINDING_SQL);
            sql += include_str!("../../sql/seal.sql");
        }
        None => sql += include_str!("../../sql/plain.sql"),
    }
    sql + include_str!("../../sql/exemption.sql")
        + PROTECT
        + include_str!("../../sql/unprotect.sql")
        + include_str!("../../sql/upgrade_table.sql")
}
