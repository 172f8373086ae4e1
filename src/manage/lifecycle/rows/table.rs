//! Tables and foreign keys, and the pieces of SQL that name their rows.
//!
//! In all of that SQL a table goes by the alias `t` and its oid.

use std::collections::HashMap;

use postgres_protocol::escape::escape_identifier;
use tokio_postgres::types::Oid;
use tokio_postgres::{GenericClient, Row};

use super::scope::Scope;
use crate::manage::lifecycle::error::{Context, Result};
use crate::protocol::model::Model;

/// Some rows: for each table that has any, a condition that holds for them.
pub(super) type Selection = HashMap<Oid, String>;

#[derive(Clone)]
pub(crate) struct Table {
    pub(super) oid: Oid,
    pub(crate) label: String,
    /// The quoted name.
    pub(super) name: String,
    partitioned: bool,
    /// The tenant column, if it has one.
    pub(super) key: Option<String>,
    /// All but generated columns.
    pub(super) columns: Vec<String>,
    pub(super) generated: Vec<String>,
    /// Whether all its rows are taken as the tenant's.
    pub(super) whole: bool,
    /// Whether no other tenant uses it, even if a move takes only the rows that have the tenant's id.
    pub(crate) is_private: bool,
    /// Whether row security applies to us.
    pub(super) secured: bool,
    /// Whether its policies show us all of the tenant's rows.
    pub(super) visible: bool,
    /// Whether we can read every tenant's rows, if need be as a foreign key does.
    pub(super) readable: bool,
    /// Whether it is marked `landlord:common`.
    pub(super) declared_common: bool,
    /// A partition of it that is in another tenant's schema.
    pub(super) foreign_partition: Option<String>,
    /// The foreign keys by which its rows are attributed, if it has no tenant column.
    pub(super) through: Vec<Oid>,
    /// An expression for the id of the tenant that a row belongs to.
    pub(super) owner: String,
    /// A condition that holds for exactly the tenant's rows.
    pub(super) filter: String,
}

pub(super) struct ForeignKey {
    pub(super) oid: Oid,
    pub(super) name: String,
    pub(super) child: Oid,
    pub(super) parent: Oid,
    pub(super) child_name: String,
    pub(super) parent_name: String,
    pub(super) parent_label: String,
    /// What follows FROM to reach each end.
    pub(super) child_table: String,
    pub(super) parent_table: String,
    pub(super) child_columns: Vec<String>,
    pub(super) parent_columns: Vec<String>,
    pub(super) parent_types: Vec<String>,
    operators: Vec<String>,
    /// Whether every child row must have a parent.
    pub(super) required: bool,
    pub(super) on_delete: OnDelete,
    /// Whether row security applies to us at either end.
    pub(super) secured: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum OnDelete {
    /// Lets a parent be deleted and inserted again within one statement.
    NoAction,
    Restrict,
    Cascade,
    /// SET NULL or SET DEFAULT: the child outlives its parent.
    Detach,
}

/// Quotes and joins column names.
pub(super) fn list(columns: &[String]) -> String {
    columns.iter().map(|column| escape_identifier(column)).collect::<Vec<_>>().join(", ")
}

pub(super) fn qualified(schema: &str, name: &str) -> String {
    format!("{}.{}", escape_identifier(schema), escape_identifier(name))
}

pub(super) async fn exists(client: &impl GenericClient, rows: &str) -> Result<bool> {
    Ok(client.query_one(&format!("SELECT EXISTS (SELECT FROM {rows})"), &[]).await?.get(0))
}

/// A table without those that inherit from it, which are listed separately.
fn only(name: &str, partitioned: bool) -> String {
    if partitioned { name.to_owned() } else { format!("ONLY {name}") }
}

impl Table {
    pub(super) fn from_row(row: &Row, scope: &Scope, model: &Model) -> Self {
        let (schema, name): (&str, &str) = (row.get("schema"), row.get("name"));
        let (key, declared_common): (Option<String>, _) = (row.get("key"), model.is_common(row.get("oid")));
        let stays = scope.leaves_common_data() && declared_common && key.is_none();
        Self {
            oid: row.get("oid"),
            label: scope.label(schema, name),
            name: qualified(schema, name),
            partitioned: row.get("partitioned"),
            key,
            columns: row.get("columns"),
            generated: row.get("generated"),
            whole: scope.owns(schema) && !stays,
            is_private: scope.has_to_itself(schema),
            secured: row.get("secured"),
            visible: row.get("visible"),
            readable: row.get("readable"),
            declared_common,
            foreign_partition: row.get("foreign_partition"),
            through: Vec::new(),
            owner: String::new(),
            filter: String::new(),
        }
    }

    pub(super) fn only(&self) -> String {
        only(&self.name, self.partitioned)
    }

    /// What follows FROM to reach everybody's rows.
    pub(super) fn all_rows(&self) -> String {
        format!("{} t{}", self.only(), self.oid)
    }

    /// What follows FROM to reach the tenant's rows.
    pub(super) fn tenant_rows(&self) -> String {
        self.rows_where(&self.filter)
    }

    pub(super) fn rows_where(&self, condition: &str) -> String {
        format!("{} WHERE ({condition})", self.all_rows())
    }

    /// A query that tells from a trigger's old and new row, `$1` and `$2`, whether either is of one of these tenants.
    pub(super) fn is_row_of(&self, ids: &str) -> String {
        let rows = format!("(SELECT ($1).* UNION ALL SELECT ($2).*) t{}", self.oid);
        format!("SELECT EXISTS (SELECT FROM {rows} WHERE {} IN ({ids}))", self.owner)
    }

    pub(crate) async fn count(&self, client: &impl GenericClient) -> Result<u64> {
        let row = client.query_one(&format!("SELECT count(*) FROM {}", self.tenant_rows()), &[]).await;
        Ok(row.context(|| format!("cannot read {}", self.label))?.get::<_, i64>(0).unsigned_abs())
    }
}

impl ForeignKey {
    pub(super) fn from_row(row: &Row, scope: &Scope) -> Self {
        let (child, parent): (Oid, Oid) = (row.get("child"), row.get("parent"));
        Self {
            oid: row.get("oid"),
            name: row.get("name"),
            child,
            parent,
            child_name: row.get("child_name"),
            parent_name: row.get("parent_name"),
            parent_label: scope.label(row.get("parent_schema"), row.get("parent_bare_name")),
            child_table: format!("{} t{child}", only(row.get("child_name"), row.get("child_partitioned"))),
            parent_table: format!(
                "{} t{parent}",
                only(row.get("parent_name"), row.get("parent_partitioned"))
            ),
            child_columns: row.get("child_columns"),
            parent_columns: row.get("parent_columns"),
            parent_types: row.get("parent_types"),
            operators: row.get("operators"),
            required: row.get("required"),
            on_delete: match row.get("on_delete") {
                "c" => OnDelete::Cascade,
                "n" | "d" => OnDelete::Detach,
                "r" => OnDelete::Restrict,
                _ => OnDelete::NoAction,
            },
            secured: row.get("secured"),
        }
    }

    /// The condition that pairs a child row with its parent, given their aliases.
    pub(super) fn join(&self, child: &str, parent: &str) -> String {
        let pairs = self.parent_columns.iter().zip(&self.operators).zip(&self.child_columns);
        let pairs = pairs.map(|((to, operator), from)| {
            format!("{parent}.{} {operator} {child}.{}", escape_identifier(to), escape_identifier(from))
        });
        pairs.collect::<Vec<_>>().join(" AND ")
    }

    /// A condition on the child: it refers to one of `parent_rows`.
    pub(super) fn refers_to(&self, parent_rows: &str) -> String {
        let join = self.join(&format!("t{}", self.child), "parent");
        format!("EXISTS (SELECT FROM (SELECT * FROM {parent_rows}) parent WHERE {join})")
    }

    /// A condition on the parent: one of `child_rows` refers to it.
    pub(super) fn is_referred_to_by(&self, child_rows: &str) -> String {
        let join = self.join("child", &format!("t{}", self.parent));
        format!("EXISTS (SELECT FROM (SELECT * FROM {child_rows}) child WHERE {join})")
    }

    /// A condition on the child: it refers to some row.
    pub(super) fn is_set(&self) -> String {
        format!("({}) IS NOT NULL", list(&self.child_columns))
    }

    /// Whether a child and its parent are always the same tenant's, because the key pairs the two tenant
    /// columns or is all that attributes the child.
    pub(super) fn stays_within_tenant(&self, child: &Table, parent: &Table) -> bool {
        let mut pairs = self.child_columns.iter().zip(&self.parent_columns);
        let is_exact = self.operators.iter().all(|operator| !operator.contains("&&"));
        child.whole && parent.whole
            || child.through == [self.oid] && is_exact
            || pairs.any(|(from, to)| Some(from) == child.key.as_ref() && Some(to) == parent.key.as_ref())
    }
}
