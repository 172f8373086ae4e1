//! The large objects that a tenant's rows name. They keep their oids, which are keys like any other.
//!
//! They belong to the server role, and the tables' owner may not read them, so they take a second connection.
//! In an export each is lines of hex, a line `\.`, and a line with its SHA-256.

use std::collections::BTreeSet;

use postgres_protocol::escape::{escape_identifier, escape_literal};
use ring::digest::{self, SHA256};
use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio_postgres::types::Oid;
use tokio_postgres::{Client, GenericClient, Row, Transaction};

use super::footprint::Footprint;
use super::reader::{CHUNK, END, Reader};
use super::scope::{Extent, Scope};
use super::table::{Selection, exists};
use crate::manage::lifecycle::error::{Context, Result, refuse};
use crate::manage::lifecycle::session;

/// Each unlinked object takes a lock until its transaction ends.
const UNLINK_BATCH: usize = 200;

/// The columns of the tables $1 that could hold an oid under another type, as Hibernate's text columns do.
const UNTYPED_COLUMNS: &str = "
    SELECT attrelid, attname::text FROM pg_attribute
    WHERE attrelid = ANY ($1) AND attnum > 0 AND NOT attisdropped AND attidentity = ''
      AND atttypid = ANY ('{int4,int8,numeric,text,varchar,json,jsonb,int4[],int8[],text[]}'::regtype[])
      AND coalesce(col_description(attrelid, attnum), '') NOT ILIKE '%landlord:ignore%'
      AND NOT EXISTS (SELECT FROM pg_constraint
                      WHERE conrelid = attrelid AND contype IN ('p', 'f') AND attnum = ANY (conkey))";

async fn columns(client: &impl GenericClient) -> Result<Vec<Row>> {
    Ok(client.query(include_str!("../../../../sql/footprint_large_objects.sql"), &[]).await?)
}

/// A query for the oids in `columns`, in the rows that meet their table's condition, if it has one.
fn values(columns: &[Row], condition: impl Fn(Oid) -> Option<String>) -> String {
    let queries = columns.iter().filter_map(|column| {
        let (table, relation, value): (Oid, &str, &str) =
            (column.get("oid"), column.get("relation"), column.get("value"));
        Some(format!(" UNION ALL SELECT {value} FROM {relation} t{table} WHERE {}", condition(table)?))
    });
    format!("SELECT 0::oid{}", queries.collect::<String>())
}

/// The objects that these rows of the tenant name, or all in a database of its own.
pub(super) async fn named(
    client: &impl GenericClient,
    footprint: &Footprint,
    rows: &Selection,
) -> Result<Vec<Oid>> {
    if !exists(client, "pg_largeobject_metadata").await? {
        return Ok(Vec::new());
    }
    let own = values(&columns(client).await?, |table| rows.get(&table).cloned());
    let condition = if footprint.scope.extent == Extent::Database {
        "true".to_owned()
    } else {
        format!("oid IN ({own})")
    };
    let sql = format!("SELECT oid FROM pg_largeobject_metadata WHERE {condition} ORDER BY oid");
    Ok(client.query(&sql, &[]).await?.iter().map(|row| row.get(0)).collect())
}

/// The tenant's objects that nobody else's rows name.
pub(super) async fn exclusive(client: &impl GenericClient, footprint: &Footprint) -> Result<BTreeSet<Oid>> {
    let mut objects: BTreeSet<_> =
        named(client, footprint, &footprint.everything()).await?.into_iter().collect();
    if objects.is_empty() {
        return Ok(objects);
    }
    let columns = columns(client).await?;
    let own = values(&columns, |table| Some(footprint.table(table)?.filter.clone()));
    let others = values(&columns, |table| Some(footprint.others(table)));
    let query =
        format!("SELECT string_agg(oid::text, ',') FROM (({own}) INTERSECT ({others})) AS shared (oid)");
    let unfiltered = footprint.unfiltered().or_secured(columns.iter().any(|column| column.get("secured")));
    for shared in
        unfiltered.value(client, &query).await?.unwrap_or_default().split(',').flat_map(str::parse::<Oid>)
    {
        objects.remove(&shared);
    }
    Ok(objects)
}

/// Refuses if the tenant has objects that we cannot read and unlink, or cannot be sure of.
pub(super) async fn ensure_within_reach(client: &impl GenericClient, footprint: &Footprint) -> Result<()> {
    const FOREIGN: &str = "
        SELECT oid FROM pg_largeobject_metadata
        WHERE oid = ANY ($1) AND NOT pg_has_role($2::text::name, lomowner, 'USAGE') LIMIT 1";
    if !exists(client, "pg_largeobject_metadata").await? {
        return Ok(());
    }
    let role = &footprint.scope.server_url.user;
    let objects = named(client, footprint, &footprint.everything()).await?;
    if let Some(row) = client.query_opt(FOREIGN, &[&objects, role]).await? {
        let (oid, role): (Oid, _) = (row.get(0), escape_identifier(role));
        refuse!(
            "the tenant's large object {oid} is not the server role's: ALTER LARGE OBJECT {oid} OWNER TO {role}"
        );
    }
    match footprint.scope.extent {
        Extent::Database => Ok(()),
        _ => ensure_none_mentioned(client, footprint).await,
    }
}

/// An object that no oid column names is an orphan, unless the tenant keeps its oid as a number or in text.
async fn ensure_none_mentioned(client: &impl GenericClient, footprint: &Footprint) -> Result<()> {
    let columns = columns(client).await?;
    let named = values(&columns, |_| Some("true".to_owned()));
    let query = format!(
        "SELECT array_agg(oid) FROM (SELECT oid FROM pg_largeobject_metadata EXCEPT ({named})) AS loose"
    );
    let unfiltered = footprint.unfiltered().or_secured(columns.iter().any(|column| column.get("secured")));
    let Some(loose) = unfiltered.value(client, &query).await? else { return Ok(()) };
    for row in client.query(UNTYPED_COLUMNS, &[&footprint.oids()]).await? {
        let Some(table) = footprint.table(row.get(0)) else { continue };
        if table.key.as_deref() == Some(row.get(1)) {
            continue;
        }
        let column = escape_identifier(row.get(1));
        let mention = format!(
            r"SELECT number[1] FROM (SELECT {column}::text FROM {}) AS cells (cell), regexp_matches(cell, '\d+', 'g') number
              WHERE number[1] IN (SELECT unnest($1::text::text[])) LIMIT 1",
            table.tenant_rows()
        );
        if let Some(found) = client.query_opt(&mention, &[&loose]).await? {
            let oid: &str = found.get(0);
            refuse!(
                "{}.{column} seems to name large object {oid}; keep that in a column of type oid. If it does \
                 not, unlink the object or say so: COMMENT ON COLUMN {}.{column} IS 'landlord:ignore'",
                table.label,
                table.name
            );
        }
    }
    Ok(())
}

/// Up to `length` bytes of an object.
pub(super) async fn read(
    server: &impl GenericClient,
    oid: Oid,
    offset: usize,
    length: usize,
) -> Result<Vec<u8>> {
    let row = server.query_one(&format!("SELECT lo_get({oid}, {offset}, {length})"), &[]).await;
    Ok(row.context(|| format!("cannot read large object {oid}"))?.get(0))
}

/// Writes the objects as they are in `snapshot`.
pub(super) async fn save(
    snapshot: &Transaction<'_>,
    scope: &Scope,
    objects: &[Oid],
    out: &mut (impl AsyncWrite + Unpin),
) -> Result<()> {
    if objects.is_empty() {
        return Ok(());
    }
    let id = escape_literal(snapshot.query_one("SELECT pg_export_snapshot()", &[]).await?.get(0));
    let server = session::connect(&scope.server_url).await?;
    server
        .batch_execute(&format!("BEGIN ISOLATION LEVEL REPEATABLE READ; SET TRANSACTION SNAPSHOT {id}"))
        .await?;
    for &oid in objects {
        let mut hash = digest::Context::new(&SHA256);
        for offset in (0..).step_by(CHUNK) {
            let chunk = read(&server, oid, offset, CHUNK).await?;
            hash.update(&chunk);
            out.write_all((hex::encode(&chunk) + "\n").as_bytes()).await?;
            if chunk.len() < CHUNK {
                break;
            }
        }
        out.write_all(&[END, b"\n", hex::encode(hash.finish()).as_bytes(), b"\n"].concat()).await?;
    }
    Ok(())
}

/// Objects that have been written, in a transaction that ends with this value unless it is committed.
pub(super) struct Loaded(Option<Client>);

impl Loaded {
    pub(super) async fn commit(self) -> Result<()> {
        let Some(server) = self.0 else { return Ok(()) };
        Ok(server.batch_execute("COMMIT").await?)
    }
}

/// An object that exists is overwritten only if it is `replaceable`. Any other must be the same already, as
/// it is after an attempt that died between the two commits.
pub(super) async fn load(
    scope: &Scope,
    objects: &[Oid],
    replaceable: &BTreeSet<Oid>,
    reader: &mut Reader,
) -> Result<Loaded> {
    if objects.is_empty() {
        return Ok(Loaded(None));
    }
    let server = session::connect(&scope.server_url).await?;
    server.batch_execute("BEGIN").await?;
    for &oid in objects {
        let is_taken = exists(&server, &format!("pg_largeobject_metadata WHERE oid = {oid}")).await?;
        let access = if is_taken && !replaceable.contains(&oid) { Access::Compare } else { Access::Write };
        if access == Access::Write {
            create_or_empty(&server, oid, is_taken).await?;
        }
        if !load_one(&server, oid, access, reader).await? {
            return taken(oid);
        }
    }
    Ok(Loaded(Some(server)))
}

pub(super) async fn create_or_empty(server: &impl GenericClient, oid: Oid, exists: bool) -> Result<()> {
    // 131072 is INV_WRITE.
    const EMPTY: &str = "SELECT lo_truncate(fd, 0), lo_close(fd) FROM lo_open($1, 131072) fd";
    server.execute(if exists { EMPTY } else { "SELECT lo_create($1)" }, &[&oid]).await?;
    Ok(())
}

pub(super) fn taken<T>(oid: Oid) -> Result<T> {
    refuse!(
        "the destination has a large object {oid} with other contents. If it is this tenant's, pass \
         --replace; if not, give one of the two a new oid"
    )
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Access {
    Write,
    Compare,
}

/// Returns whether the object now has the contents that are next in the file.
async fn load_one(server: &Client, oid: Oid, access: Access, reader: &mut Reader) -> Result<bool> {
    let (mut hash, mut offset, mut line) = (digest::Context::new(&SHA256), 0, Vec::new());
    while reader.next_line(&mut line).await? {
        let chunk = hex::decode(&line).context(|| format!("large object {oid} is damaged in the file"))?;
        if access == Access::Write {
            server.execute(&format!("SELECT lo_put({oid}, {offset}, $1)"), &[&chunk]).await?;
        } else if read(server, oid, offset, chunk.len()).await? != chunk {
            return Ok(false);
        }
        hash.update(&chunk);
        offset += chunk.len();
        line.clear();
    }
    reader.next_line(&mut line).await?;
    if line != hex::encode(hash.finish()).as_bytes() {
        refuse!("large object {oid} differs from the one exported, so nothing was changed");
    }
    Ok(access == Access::Write || read(server, oid, offset, 1).await?.is_empty())
}

pub(super) async fn unlink(scope: &Scope, objects: BTreeSet<Oid>) -> Result<()> {
    const UNLINK: &str = "SELECT count(lo_unlink(oid)) FROM pg_largeobject_metadata WHERE oid = ANY ($1)";
    if objects.is_empty() {
        return Ok(());
    }
    let server = session::connect(&scope.server_url).await?;
    for batch in Vec::from_iter(objects).chunks(UNLINK_BATCH) {
        server
            .execute(UNLINK, &[&batch])
            .await
            .context(|| "cannot delete the tenant's large objects".to_owned())?;
    }
    Ok(())
}
