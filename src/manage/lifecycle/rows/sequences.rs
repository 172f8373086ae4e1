//! Keeping sequences ahead of the rows that are loaded, so that no value is given out twice.

use std::collections::{BTreeMap, HashSet};
use std::ops::RangeInclusive;

use postgres_protocol::escape::escape_identifier;
use tokio_postgres::types::Oid;
use tokio_postgres::{GenericClient, Row};

use super::footprint::Footprint;
use super::scope::Scope;
use super::table::{Selection, qualified};
use crate::config::ServerUrl;
use crate::manage::lifecycle::error::{Context, Result, refuse};
use crate::manage::lifecycle::session;

/// Below this, a sequence is stepped: `setval` could undo other tenants' concurrent `nextval`s.
const MOST_STEPS: i128 = 100_000;

pub(super) struct Sequence {
    pub(super) oid: Oid,
    pub(super) label: String,
    name: String,
    pub(super) increment: i64,
    start: i64,
    pub(super) range: RangeInclusive<i64>,
    /// Whether it only numbers the rows of shared tables, which then tell how far the tenant has taken it.
    is_shared_serial: bool,
    /// The server role, if the sequence was granted to that and not to us.
    pub(super) reached_as: Option<ServerUrl>,
    /// The integer columns that take its values as they are.
    pub(super) columns: Vec<(Oid, String)>,
}

impl Sequence {
    fn from_row(row: &Row, scope: &Scope) -> Self {
        let (schema, name) = (row.get("schema"), row.get("name"));
        let (tables, columns): (Vec<Oid>, Vec<String>) = (row.get("tables"), row.get("columns"));
        Self {
            oid: row.get("oid"),
            label: scope.label(schema, name),
            name: qualified(schema, name),
            increment: row.get("increment"),
            start: row.get("start"),
            range: row.get("min")..=row.get("max"),
            is_shared_serial: row.get("is_serial") && !scope.owns(schema),
            reached_as: (!row.get::<_, bool>("readable")).then(|| scope.server_url.clone()),
            columns: tables.into_iter().zip(columns).collect(),
        }
    }

    async fn query(&self, client: &impl GenericClient, sql: &str) -> Result<Row> {
        let row = match &self.reached_as {
            None => client.query_one(sql, &[]).await,
            Some(url) => session::connect(url).await?.query_one(sql, &[]).await,
        };
        row.context(|| {
            format!("cannot use sequence {}; grant ALL on it to the role in owner_url", self.label)
        })
    }

    /// A query for its last value, and whether that has been given out.
    pub(super) fn state(&self) -> String {
        let Self { oid, name, start, .. } = self;
        match self.reached_as {
            None => format!("SELECT last_value, is_called FROM {name}"),
            // The server role may have only USAGE, which does not allow selecting from the sequence.
            Some(_) => format!(
                "SELECT coalesce(last, {start}), last IS NOT NULL FROM pg_sequence_last_value({oid}) last"
            ),
        }
    }

    /// The value one step before the next.
    fn position_in(&self, state: &Row) -> i128 {
        let unused = if state.get(1) { 0 } else { self.increment };
        i128::from(state.get::<_, i64>(0)) - i128::from(unused)
    }

    async fn position(&self, client: &impl GenericClient) -> Result<i128> {
        Ok(self.position_in(&self.query(client, &self.state()).await?))
    }

    /// Its position, unless it has never been used.
    pub(super) fn used_in(&self, state: &Row) -> Option<i64> {
        let position = self.position_in(state);
        let is_new = position + i128::from(self.increment) == i128::from(self.start);
        i64::try_from(position).ok().filter(|_| !is_new)
    }

    async fn used(&self, client: &impl GenericClient) -> Result<Option<i64>> {
        Ok(self.used_in(&self.query(client, &self.state()).await?))
    }

    /// The furthest of `position` and of the values that these rows have taken from it.
    pub(super) async fn furthest(
        &self,
        client: &impl GenericClient,
        (footprint, rows): (&Footprint, &Selection),
        position: Option<i64>,
    ) -> Result<Option<i64>> {
        let (mut values, rises) = (Vec::from_iter(position), self.increment > 0);
        for (table, column) in &self.columns {
            let Some((table, condition)) = footprint.table(*table).zip(rows.get(table)) else { continue };
            let (furthest, column) = (if rises { "max" } else { "min" }, escape_identifier(column));
            let sql = format!("SELECT {furthest}({column})::int8 FROM {}", table.rows_where(condition));
            values.extend(client.query_one(&sql, &[]).await?.get::<_, Option<i64>>(0));
        }
        Ok(if rises { values.into_iter().max() } else { values.into_iter().min() })
    }

    /// Moves it past `value` in whole increments, so that interleaved sequences stay so.
    pub(super) async fn pass(&self, client: &impl GenericClient, value: i64) -> Result<()> {
        // It can never give out a value beyond its range, which is how stamps keep their keys apart.
        if !self.range.contains(&value) {
            return Ok(());
        }
        let (position, increment) = (self.position(client).await?, i128::from(self.increment));
        let (oid, steps) = (self.oid, (i128::from(value) - position) / increment);
        let sql = match steps {
            ..=0 => return Ok(()),
            1..=MOST_STEPS => format!("SELECT count(nextval({oid})) FROM generate_series(1, {steps})"),
            _ => {
                let furthest = if increment > 0 { "greatest" } else { "least" };
                format!("SELECT setval({oid}, {furthest}(nextval({oid}), {}))", position + steps * increment)
            }
        };
        self.query(client, &sql).await.map(drop)
    }
}

/// The sequences that the tenant's data may depend on.
pub(super) async fn all(client: &impl GenericClient, footprint: &Footprint) -> Result<Vec<Sequence>> {
    const SEQUENCES: &str = include_str!("../../../../sql/footprint_sequences.sql");
    const NAMES: &str =
        "SELECT oid, nspname::text FROM pg_namespace WHERE oid = ANY ($1) OR nspname = 'public'";
    let scope = &footprint.scope;
    // A tenant reaches the sequences in `public` even where its tables are left out.
    let mut names = client.query(NAMES, &[&footprint.schemas]).await?;
    names.retain(|row| scope.schema_change.is_some() || footprint.schemas.contains(&row.get(0)));
    let schemas: Vec<Oid> = names.iter().map(|row| row.get(0)).collect();
    let own = names.iter().filter(|row| scope.owns(row.get(1)) && !scope.leaves_common_data());
    let own: Vec<Oid> = own.map(|row| row.get(0)).collect();
    let rows = client.query(SEQUENCES, &[&schemas, &footprint.oids(), &own, &scope.server_url.user]).await?;
    let is_in = |row: &Row, schema: &str| row.get::<_, &str>("schema") == schema;
    let first = rows.iter().filter(|row| scope.schema_change.is_some() && is_in(row, scope.first_schema()));
    let hiding: HashSet<&str> =
        first.filter(|row| !is_in(row, "public")).map(|row| row.get("name")).collect();
    let rows =
        rows.iter().filter(|row| !(is_in(row, "public") && hiding.contains(row.get::<_, &str>("name"))));
    let rows = rows.filter(|row| row.get("is_own") || !footprint.is_excused(row.get("oid")));
    Ok(rows.map(|row| Sequence::from_row(row, scope)).collect())
}

/// How far the tenant may have taken each sequence. A shared serial's position is left out, since it would show how
/// busy other tenants are.
pub(super) async fn reached(
    client: &impl GenericClient,
    footprint: &Footprint,
) -> Result<BTreeMap<String, i64>> {
    let (mut reached, everything) = (BTreeMap::new(), footprint.everything());
    for sequence in all(client, footprint).await? {
        let position = if sequence.is_shared_serial { None } else { sequence.used(client).await? };
        let furthest = sequence.furthest(client, (footprint, &everything), position).await?;
        reached.extend(furthest.map(|value| (sequence.label, value)));
    }
    Ok(reached)
}

/// Refuses if the destination lacks a sequence that is in use at the source.
pub(super) async fn ensure_present(
    (source, here): (&impl GenericClient, &Footprint),
    (target, there): (&impl GenericClient, &Footprint),
) -> Result<()> {
    let twins = all(target, there).await?;
    for sequence in all(source, here).await? {
        let Sequence { label, name, .. } = &sequence;
        if sequence.used(source).await?.is_some() && !twins.iter().any(|twin| twin.label == *label) {
            refuse!(
                "the destination has no sequence {label}; create it there first. If no tenant uses it, say so: \
                 COMMENT ON SEQUENCE {name} IS 'landlord:common'"
            );
        }
    }
    Ok(())
}

pub(super) async fn advance(
    client: &impl GenericClient,
    footprint: &Footprint,
    reached: &BTreeMap<String, i64>,
) -> Result<()> {
    for sequence in all(client, footprint).await? {
        if let Some(&value) = reached.get(&sequence.label) {
            sequence.pass(client, value).await?;
        }
    }
    Ok(())
}
