//! Keeping sequences ahead of the rows that are loaded, so that the next insert gets a fresh key.

use std::collections::BTreeMap;

use postgres_protocol::escape::escape_identifier;
use tokio_postgres::GenericClient;
use tokio_postgres::types::Oid;

use super::footprint::{Footprint, Scope};
use crate::lifecycle::error::{Context, Result};

/// Below this, a sequence is stepped: `setval` could undo other tenants' concurrent `nextval`s.
const MOST_STEPS: i64 = 100_000;

const IN_SCOPE: &str = "
    SELECT c.oid, n.nspname::text, c.relname::text
    FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE c.relkind = 'S' AND c.relpersistence <> 't'
      AND n.nspname NOT IN ('landlord', 'landlord_catalog') AND n.nspname <> ALL ($1::text[])";

/// For each table in $1, the integer columns that a rising sequence fills, by default or as an identity.
const FILLED_COLUMNS: &str = "
    SELECT a.attrelid, a.attname::text, s.seqrelid
    FROM (SELECT f.adrelid, f.adnum, d.refobjid
          FROM pg_attrdef f JOIN pg_depend d ON d.classid = 'pg_attrdef'::regclass AND d.objid = f.oid
          UNION
          SELECT refobjid, refobjsubid, objid FROM pg_depend
          WHERE classid = 'pg_class'::regclass AND deptype = 'i') AS used (relation, place, sequence)
    JOIN pg_sequence s ON s.seqrelid = used.sequence AND s.seqincrement > 0
    JOIN pg_attribute a ON (a.attrelid, a.attnum) = (used.relation, used.place)
    WHERE a.attrelid = ANY ($1) AND a.atttypid IN ('int2'::regtype, 'int4'::regtype, 'int8'::regtype)";

struct Sequence {
    label: String,
    /// Whether it is the tenant's alone.
    is_own: bool,
}

async fn in_scope(client: &impl GenericClient, scope: &Scope) -> Result<BTreeMap<Oid, Sequence>> {
    let sequence = |schema, name| Sequence { label: scope.label(schema, name), is_own: scope.owns(schema) };
    let rows = client.query(IN_SCOPE, &[&scope.foreign_schemas]).await?;
    Ok(rows.iter().map(|row| (row.get(0), sequence(row.get(1), row.get(2)))).collect())
}

/// How far the tenant has taken each sequence. Of a shared one, only its own rows tell: the sequence's
/// position would show an export's reader how busy other tenants are.
pub(super) async fn reached(
    client: &impl GenericClient,
    footprint: &Footprint,
) -> Result<BTreeMap<String, i64>> {
    let sequences = in_scope(client, &footprint.scope).await?;
    let mut reached = BTreeMap::new();
    let mut note = |sequence: Oid, value: Option<i64>| {
        if let (Some(Sequence { label, .. }), Some(value)) = (sequences.get(&sequence), value) {
            reached.entry(label.clone()).and_modify(|most| *most = value.max(*most)).or_insert(value);
        }
    };
    for (&sequence, _) in sequences.iter().filter(|(_, sequence)| sequence.is_own) {
        let last = client.query_one("SELECT pg_sequence_last_value($1::oid)", &[&sequence]).await?;
        note(sequence, last.get(0));
    }
    let oids: Vec<_> = footprint.tables().map(|table| table.oid).collect();
    for filled in client.query(FILLED_COLUMNS, &[&oids]).await? {
        let Some(table) = footprint.tables().find(|table| table.oid == filled.get::<_, Oid>(0)) else {
            continue;
        };
        let most =
            format!("SELECT max({})::int8 FROM {}", escape_identifier(filled.get(1)), table.tenant_rows());
        note(filled.get(2), client.query_one(&most, &[]).await?.get(0));
    }
    Ok(reached)
}

/// Moves each sequence past `reached` in whole increments, so that interleaved sequences stay so.
pub(super) async fn advance(
    client: &impl GenericClient,
    scope: &Scope,
    reached: &BTreeMap<String, i64>,
) -> Result<()> {
    const ADVANCE: &str = "
        SELECT CASE WHEN steps > $3::int8 THEN setval(seqrelid, last + steps * seqincrement)
                    ELSE (SELECT max(next)
                          FROM (SELECT nextval(seqrelid) FROM generate_series(1, steps)) AS taken (next)) END
        FROM pg_sequence,
             coalesce(pg_sequence_last_value(seqrelid), seqstart - seqincrement) AS last,
             CAST(div($2::int8 - last::numeric, seqincrement) AS int8) AS steps
        WHERE seqrelid = $1 AND seqincrement > 0";
    for (sequence, Sequence { label, .. }) in in_scope(client, scope).await? {
        if let Some(value) = reached.get(&label) {
            let advanced = client.execute(ADVANCE, &[&sequence, value, &MOST_STEPS]).await;
            advanced.context(|| format!("cannot advance sequence {label}"))?;
        }
    }
    Ok(())
}
