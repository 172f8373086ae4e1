//! The rows that a tenant refers to and does not own. They are not copied, so the same keys must lead to
//! the same values wherever its rows go.

use std::collections::{HashSet, VecDeque};

use postgres_protocol::escape::{escape_identifier, escape_literal};
use tokio_postgres::GenericClient;

use super::footprint::Footprint;
use super::manifest::{Reference, checksum};
use super::table::{ForeignKey, Selection, list};
use crate::manage::lifecycle::error::{Context, Result, refuse};

const COMPARED_COLUMNS: &str = "
    SELECT attname::text FROM pg_attribute
    WHERE attrelid = $1 AND attnum > 0 AND NOT attisdropped
      AND coalesce(col_description(attrelid, attnum), '') NOT ILIKE '%landlord:ignore%'
    ORDER BY attnum";

/// Follows the foreign keys that leave these rows of the tenant, and then those of the rows that they reach.
pub(super) async fn referred_to(
    client: &impl GenericClient,
    footprint: &Footprint,
    rows: &Selection,
) -> Result<Vec<Reference>> {
    let from = |table| footprint.foreign_keys.iter().filter(move |fk| fk.child == table);
    let mut open = VecDeque::new();
    for table in footprint.tables() {
        let Some(condition) = rows.get(&table.oid) else { continue };
        let foreign_keys = from(table.oid).filter(|fk| footprint.may_cross(fk));
        open.extend(foreign_keys.map(|fk| (fk, table.rows_where(condition))));
    }
    let (mut references, mut seen) = (Vec::new(), HashSet::new());
    while let Some((fk, child_rows)) = open.pop_front() {
        let (others, is_referred_to) = (footprint.others(fk.parent), fk.is_referred_to_by(&child_rows));
        let rows = format!("{} WHERE {others} AND {is_referred_to}", fk.parent_table);
        let reference = describe(client, footprint, fk, &rows).await;
        let Some(reference) = reference.context(|| format!("cannot read {}", fk.parent_label))? else {
            continue;
        };
        // A table that refers to itself is followed until no new set of rows turns up.
        if seen.insert((fk.parent, reference.keys.clone())) {
            let rows = with_keys(fk, &reference.keys);
            open.extend(from(fk.parent).map(|next| (next, rows.clone())));
            references.push(reference);
        }
    }
    Ok(references)
}

async fn describe(
    client: &impl GenericClient,
    footprint: &Footprint,
    fk: &ForeignKey,
    rows: &str,
) -> Result<Option<Reference>> {
    let columns: Vec<String> =
        client.query(COMPARED_COLUMNS, &[&fk.parent]).await?.iter().map(|row| row.get(0)).collect();
    let pairs = fk.parent_columns.iter();
    let pairs = pairs.map(|column| format!("{}, {}", escape_literal(column), escape_identifier(column)));
    let keys = format!(
        "jsonb_agg(jsonb_build_object({}) ORDER BY {})",
        pairs.collect::<Vec<_>>().join(", "),
        list(&fk.parent_columns)
    );
    let query = format!("SELECT {} || ' ' || {keys}::text FROM {rows}", checksum(&columns));
    let answer = footprint.unfiltered().value(client, &query).await?;
    Ok(answer.as_deref().and_then(|answer| answer.split_once(' ')).map(|(checksum, keys)| Reference {
        table: fk.parent_label.clone(),
        key_columns: fk.parent_columns.clone(),
        keys: keys.to_owned(),
        columns,
        checksum: checksum.to_owned(),
    }))
}

/// What follows FROM to reach the parent's rows that have these keys.
fn with_keys(fk: &ForeignKey, keys: &str) -> String {
    let shape = fk.parent_columns.iter().zip(&fk.parent_types);
    let shape: Vec<_> = shape.map(|(column, kind)| format!("{} {kind}", escape_identifier(column))).collect();
    format!(
        "{} WHERE ({}) IN (SELECT * FROM jsonb_to_recordset({}) AS keys ({}))",
        fk.parent_table,
        list(&fk.parent_columns),
        escape_literal(keys),
        shape.join(", ")
    )
}

pub(super) async fn ensure_equal(
    client: &impl GenericClient,
    footprint: &Footprint,
    references: &[Reference],
) -> Result<()> {
    for Reference { table, key_columns, keys, columns, checksum: wanted } in references {
        let is_it = |fk: &&ForeignKey| fk.parent_label == *table && fk.parent_columns == *key_columns;
        let Some(fk) = footprint.foreign_keys.iter().find(is_it) else {
            refuse!("the destination has no foreign key to {table}; run your migrations there first");
        };
        let query = format!("SELECT {} FROM {}", checksum(columns), with_keys(fk, keys));
        let found = footprint.unfiltered().value(client, &query).await;
        if found.context(|| format!("cannot compare the rows of {table}"))?.as_ref() != Some(wanted) {
            refuse!(
                "the tenant's rows refer to rows of {table} that are missing or different at the destination; \
                 make them equal first. A column with the comment 'landlord:ignore' is left out of a move's \
                 comparison, and a restore skips it all with --accept-common"
            );
        }
    }
    Ok(())
}
