//! The tenant's tables at both ends of a move, paired, and noticing that they have changed.

use std::collections::{HashMap, HashSet};

use postgres_protocol::escape::escape_identifier;
use tokio_postgres::types::Oid;
use tokio_postgres::{GenericClient, Row};

use crate::manage::lifecycle::error::{Result, refuse};
use crate::manage::lifecycle::rows::change_log::{Logged, move_session_name};
use crate::manage::lifecycle::rows::footprint::Footprint;
use crate::manage::lifecycle::rows::scope::Scope;
use crate::manage::lifecycle::rows::table::{OnDelete, Table, list};
use crate::manage::lifecycle::rows::twins::twin_of;

const KEYS: &str = include_str!("../../../../../sql/move_keys.sql");

/// The columns that tell a table's rows apart.
pub(super) struct Key {
    pub(super) columns: Vec<String>,
    operators: Vec<String>,
    /// Those of the table's columns that UPDATE cannot set. They count as part of the key.
    pub(super) identities: Vec<String>,
}

impl Key {
    fn from_row(row: &Row) -> Option<Self> {
        let mut key = Self {
            columns: row.get("columns"),
            operators: row.get("operators"),
            identities: row.get("identities"),
        };
        if key.columns.is_empty() {
            return None;
        }
        for identity in &key.identities {
            if !key.columns.contains(identity) {
                key.columns.push(identity.clone());
                key.operators.push("=".to_owned());
            }
        }
        Some(key)
    }

    /// The keys of the tables that are copied while the tenant works. The others have none, or refer to a table that
    /// has none by one of the `(child, parent)` pairs.
    pub(super) async fn all(
        client: &impl GenericClient,
        footprint: &Footprint,
        mut links: Vec<(Oid, Oid)>,
    ) -> Result<HashMap<Oid, Self>> {
        let rows = client.query(KEYS, &[&footprint.oids()]).await?;
        let mut keys: HashMap<Oid, Self> =
            rows.iter().filter_map(|row| Some((row.get("oid"), Self::from_row(row)?))).collect();
        links.extend(footprint.foreign_keys.iter().map(|fk| (fk.child, fk.parent)));
        links.retain(|(_, parent)| footprint.table(*parent).is_some());
        while let Some((child, _)) =
            links.iter().find(|(child, parent)| keys.contains_key(child) && !keys.contains_key(parent))
        {
            keys.remove(child);
        }
        Ok(keys)
    }

    /// The condition that two rows, given their aliases, have the same key.
    pub(super) fn join(&self, one: &str, other: &str) -> String {
        let equals = |(column, operator): (&String, &String)| {
            format!("{one}.{0} {operator} {other}.{0}", escape_identifier(column))
        };
        self.columns.iter().zip(&self.operators).map(equals).collect::<Vec<_>>().join(" AND ")
    }

    /// A condition on `table`: its key is among the `count` rows of `list`.
    pub(super) fn is_in(&self, table: &Table, list: &str, count: u64) -> String {
        let join = self.join(&format!("t{}", table.oid), "listed");
        format!("EXISTS (SELECT FROM {} listed WHERE {join})", counted(list, count))
    }
}

/// A log or a stage has no statistics. The limit, which leaves out no row, tells the planner how few it has.
pub(super) fn counted(relation: &str, count: u64) -> String {
    format!("(SELECT * FROM {relation} LIMIT {count})")
}

/// One table at the source and at the destination.
pub(super) struct Pair {
    pub(super) from: Table,
    pub(super) to: Table,
    /// Without one, the table is copied during the hold.
    pub(super) key: Option<Key>,
    /// The key, and all that decides whose the rows are that are attributed through this table.
    logged: Vec<String>,
    referenced: Vec<String>,
    /// Whether a changed row must be updated, since deleting it would set off a foreign key's action.
    pub(super) is_updated_in_place: bool,
    /// The columns on which two rows can conflict at the destination.
    pub(super) unique_columns: Vec<String>,
}

impl Pair {
    fn new(
        (here, from): (&Footprint, &Table),
        (there, to): (&Footprint, &Table),
        key: Option<Key>,
        mut unique_columns: Vec<String>,
    ) -> Self {
        let attributing = here.foreign_keys.iter().filter(|fk| {
            fk.parent == from.oid && here.table(fk.child).is_some_and(|child| child.through.contains(&fk.oid))
        });
        let referenced = distinct(attributing.flat_map(|fk| &fk.parent_columns));
        let own_keys = here.foreign_keys.iter().filter(|fk| from.through.contains(&fk.oid));
        let owner =
            own_keys.flat_map(|fk| &fk.child_columns).chain(&from.key).filter(|_| !referenced.is_empty());
        let logged = match &key {
            Some(key) => distinct(key.columns.iter().chain(&referenced).chain(owner)),
            None => Vec::new(),
        };
        // A generated column may depend on any other.
        if unique_columns.iter().any(|column| !from.columns.contains(column)) {
            unique_columns.clone_from(&from.columns);
        }
        let is_updated_in_place =
            there.foreign_keys.iter().any(|fk| fk.parent == to.oid && fk.on_delete != OnDelete::NoAction);
        Self {
            from: from.clone(),
            to: to.clone(),
            key,
            logged,
            referenced,
            is_updated_in_place,
            unique_columns,
        }
    }

    pub(super) fn logged(&self) -> Logged<'_> {
        Logged { table: &self.from, columns: &self.logged, referenced: &self.referenced }
    }

    /// The columns that are copied, as a list.
    pub(super) fn columns(&self) -> String {
        list(&self.from.columns)
    }

    /// The temporary table at the destination for rows on their way in. It is empty between transactions.
    pub(super) fn staged_rows(&self) -> String {
        format!("pg_temp.landlord_rows_{}", self.to.oid)
    }

    /// The same for the keys of changed rows.
    pub(super) fn staged_keys(&self) -> String {
        format!("pg_temp.landlord_keys_{}", self.to.oid)
    }

    /// Takes the columns from a query.
    pub(super) fn insert(&self) -> String {
        format!("INSERT INTO {} ({}) OVERRIDING SYSTEM VALUE", self.to.name, self.columns())
    }
}

fn distinct<'a>(columns: impl Iterator<Item = &'a String>) -> Vec<String> {
    let mut seen = HashSet::new();
    columns.filter(|column| seen.insert(*column)).cloned().collect()
}

/// Finds each table's twin and key. A table comes after those through which it is attributed.
pub(super) async fn pair_tables(
    (source, here): (&impl GenericClient, &Footprint),
    (target, there): (&impl GenericClient, &Footprint),
) -> Result<Vec<Pair>> {
    let mut twins = Vec::new();
    for from in here.tables() {
        twins.push((from, twin_of(from, there)?));
    }
    twins.sort_by_cached_key(|(from, _)| depth(here, from));
    let at_source: HashMap<Oid, Oid> = twins.iter().map(|(from, to)| (to.oid, from.oid)).collect();
    let links = there.foreign_keys.iter();
    let links =
        links.filter_map(|fk| Some((*at_source.get(&fk.child)?, *at_source.get(&fk.parent)?))).collect();
    let mut keys = Key::all(source, here, links).await?;
    let rows = target.query(KEYS, &[&there.oids()]).await?;
    let mut unique: HashMap<Oid, Vec<String>> =
        rows.iter().map(|row| (row.get("oid"), row.get("unique_columns"))).collect();
    let pairs = twins.into_iter().map(|(from, to)| {
        Pair::new(
            (here, from),
            (there, to),
            keys.remove(&from.oid),
            unique.remove(&to.oid).unwrap_or_default(),
        )
    });
    Ok(pairs.collect())
}

/// How many foreign keys lie between a table and one that says whose a row is.
fn depth(footprint: &Footprint, table: &Table) -> usize {
    let through = footprint.foreign_keys.iter().filter(|fk| table.through.contains(&fk.oid));
    through
        .filter_map(|fk| footprint.table(fk.parent))
        .map(|parent| 1 + depth(footprint, parent))
        .max()
        .unwrap_or(0)
}

/// One end of a move, as it was when the move began.
pub(super) struct End {
    pub(super) footprint: Footprint,
    fingerprint: Fingerprint,
}

#[derive(PartialEq, Eq)]
struct Fingerprint {
    schema: String,
    /// What the move itself changes: its triggers, and which materialized views are populated.
    own: String,
}

impl End {
    /// The tables are read again after the fingerprint, so that no change falls between the two.
    pub(super) async fn read(client: &impl GenericClient, scope: &Scope) -> Result<Self> {
        let fingerprint = fingerprint(client, &Footprint::discover(client, scope).await?).await?;
        Ok(Self { footprint: Footprint::discover(client, scope).await?, fingerprint })
    }

    /// Takes in the triggers that the move has just created, or the views that it has refreshed.
    pub(super) async fn note_own_changes(&mut self, client: &impl GenericClient) -> Result<()> {
        self.fingerprint.own = fingerprint(client, &self.footprint).await?.own;
        Ok(())
    }

    pub(super) async fn ensure_unchanged(&self, client: &impl GenericClient, end: &str) -> Result<()> {
        if fingerprint(client, &self.footprint).await? != self.fingerprint {
            refuse!(
                "DDL or TRUNCATE changed the {end} during the move; run it again when the migration is over"
            );
        }
        Ok(())
    }
}

async fn fingerprint(client: &impl GenericClient, footprint: &Footprint) -> Result<Fingerprint> {
    const FINGERPRINT: &str = concat!(
        "WITH schemas AS MATERIALIZED (",
        include_str!("../../../../../sql/footprint_schemas.sql"),
        "),",
        include_str!("../../../../../sql/move_fingerprint.sql")
    );
    let (scope, tables) = (&footprint.scope, footprint.oids());
    let name = move_session_name(scope);
    let row = client.query_one(FINGERPRINT, &[&scope.foreign_schemas, &scope.schema, &tables, &name]).await?;
    Ok(Fingerprint { schema: row.get(0), own: row.get(1) })
}
