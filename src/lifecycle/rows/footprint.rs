//! Which rows of which tables are one tenant's, read from the database's own catalogs.

use postgres_protocol::escape::{escape_identifier, escape_literal};
use serde::{Deserialize, Serialize};
use tokio_postgres::types::Oid;
use tokio_postgres::{GenericClient, Row};

use super::order;
use crate::lifecycle::error::{Context, Result, refuse};

/// How much of a database a tenant has to itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Extent {
    Rows,
    Schema,
    Database,
}

/// Where to look for a tenant's rows.
#[derive(Clone)]
pub(crate) struct Scope {
    pub(crate) extent: Extent,
    pub(crate) tenant_id: String,
    pub(crate) tenant_column: String,
    /// The schema that the tenant is placed in.
    pub(crate) schema: Option<String>,
    /// Schemas that belong to other tenants.
    pub(crate) foreign_schemas: Vec<String>,
}

impl Scope {
    /// A relation's name in reports and exports: without the tenant's schema, which may differ at a restore.
    pub(super) fn label(&self, schema: &str, name: &str) -> String {
        if self.schema.as_deref() == Some(schema) { name.to_owned() } else { format!("{schema}.{name}") }
    }

    /// Whether all that is in `schema` is the tenant's.
    pub(super) fn owns(&self, schema: &str) -> bool {
        match self.extent {
            Extent::Rows => false,
            Extent::Schema => self.schema.as_deref() == Some(schema),
            Extent::Database => true,
        }
    }
}

pub(crate) struct Table {
    pub(super) oid: Oid,
    pub(crate) label: String,
    /// The quoted name.
    pub(super) name: String,
    pub(super) partitioned: bool,
    /// The tenant column, if it has one.
    pub(super) key: Option<String>,
    /// All but generated columns.
    pub(super) columns: Vec<String>,
    pub(super) insert_triggers: bool,
    /// Whether all its rows are the tenant's.
    pub(super) whole: bool,
    /// Whether row security applies to us.
    pub(super) secured: bool,
    /// Whether its policies show us all of the tenant's rows.
    visible: bool,
    /// An expression for the id of the tenant that a row belongs to, with the table aliased `t` and its oid.
    pub(super) owner: String,
    /// A condition that holds for exactly the tenant's rows.
    pub(super) filter: String,
}

/// A foreign key.
pub(super) struct Link {
    pub(super) name: String,
    pub(super) child: Oid,
    pub(super) parent: Oid,
    child_name: String,
    pub(super) parent_name: String,
    pub(super) child_columns: Vec<String>,
    pub(super) parent_columns: Vec<String>,
    /// Whether every child row must have a parent.
    required: bool,
}

pub(crate) struct Footprint {
    pub(crate) scope: Scope,
    /// Parents before children; see [`order::parents_first`].
    pub(super) groups: Vec<Vec<Table>>,
    pub(super) links: Vec<Link>,
    /// Labels of the tables that belong to no tenant.
    pub(crate) common: Vec<String>,
}

/// Quotes and joins column names.
pub(super) fn list(columns: &[String]) -> String {
    columns.iter().map(|column| escape_identifier(column)).collect::<Vec<_>>().join(", ")
}

impl Table {
    fn from_row(row: &Row, scope: &Scope) -> Self {
        let (schema, name): (&str, &str) = (row.get("schema"), row.get("name"));
        Self {
            oid: row.get("oid"),
            label: scope.label(schema, name),
            name: format!("{}.{}", escape_identifier(schema), escape_identifier(name)),
            partitioned: row.get("partitioned"),
            key: row.get("key"),
            columns: row.get("columns"),
            insert_triggers: row.get("insert_triggers"),
            visible: row.get("visible"),
            whole: scope.owns(schema),
            secured: row.get("secured"),
            owner: String::new(),
            filter: String::new(),
        }
    }

    /// The table without those that inherit from it, which are found in their own right.
    pub(super) fn only(&self) -> String {
        if self.partitioned { self.name.clone() } else { format!("ONLY {}", self.name) }
    }

    /// What follows FROM to reach the tenant's rows.
    pub(super) fn tenant_rows(&self) -> String {
        format!("{} WHERE ({})", self.only(), self.filter)
    }

    pub(crate) async fn count(&self, client: &impl GenericClient) -> Result<u64> {
        let row = client.query_one(&format!("SELECT count(*) FROM {}", self.tenant_rows()), &[]).await;
        Ok(row.context(|| format!("cannot read {}", self.label))?.get::<_, i64>(0).unsigned_abs())
    }
}

impl Link {
    fn from_row(row: &Row) -> Self {
        Self {
            name: row.get("name"),
            child: row.get("child"),
            parent: row.get("parent"),
            child_name: row.get("child_name"),
            parent_name: row.get("parent_name"),
            child_columns: row.get("child_columns"),
            parent_columns: row.get("parent_columns"),
            required: row.get("required"),
        }
    }

    /// A condition on the child: it refers to one of the tenant's rows in `parent`.
    fn refers_to(&self, parent: &Table) -> String {
        let (from, to) = (list(&self.child_columns), list(&self.parent_columns));
        format!("({from}) IN (SELECT {to} FROM {})", parent.tenant_rows())
    }

    /// The owner of the parent row. Each table goes by the alias `t` and its oid.
    fn owner_through(&self, parent: &Table) -> String {
        let (from, to) = (self.child_columns_of(&format!("t{}", self.child)), list(&self.parent_columns));
        format!("(SELECT {} FROM {} t{} WHERE ({to}) = ({from}))", parent.owner, parent.only(), parent.oid)
    }

    pub(super) fn child_columns_of(&self, alias: &str) -> String {
        let columns =
            self.child_columns.iter().map(|column| format!("{alias}.{}", escape_identifier(column)));
        columns.collect::<Vec<_>>().join(", ")
    }

    /// Whether it pairs the two tenant columns, and so cannot cross from one tenant to another.
    fn carries_tenant(&self, child: &Table, parent: &Table) -> bool {
        let mut pairs = self.child_columns.iter().zip(&self.parent_columns);
        pairs.any(|(from, to)| Some(from) == child.key.as_ref() && Some(to) == parent.key.as_ref())
    }
}

impl Footprint {
    pub(crate) async fn discover(client: &impl GenericClient, scope: &Scope) -> Result<Self> {
        const TABLES: &str = include_str!("../../../sql/footprint_tables.sql");
        const LINKS: &str = include_str!("../../../sql/footprint_links.sql");
        let rows =
            client.query(TABLES, &[&scope.tenant_column, &scope.foreign_schemas, &scope.schema]).await?;
        let all: Vec<_> = rows.iter().map(|row| Table::from_row(row, scope)).collect();
        let oids: Vec<_> = all.iter().map(|table| table.oid).collect();
        let links: Vec<_> = client.query(LINKS, &[&oids]).await?.iter().map(Link::from_row).collect();

        let (owned, common) = claim(all, &links, scope);
        if let Some(table) = owned.iter().find(|table| !table.visible) {
            refuse!(
                "the policies on {} may hide some of the tenant's rows from the role in owner_url; \
                 give that role BYPASSRLS, or a policy on the tenant column alone",
                table.label
            );
        }
        let common = common.into_iter().map(|table| table.label).collect();
        Ok(Self { scope: scope.clone(), groups: arrange(owned, &links), links, common })
    }

    /// Parents before children.
    pub(crate) fn tables(&self) -> impl DoubleEndedIterator<Item = &Table> {
        self.groups.iter().flatten()
    }

    /// The tenant's rows in each table, parents before children.
    pub(crate) async fn counts(&self, client: &impl GenericClient) -> Result<Vec<(String, u64)>> {
        let mut counts = Vec::new();
        for table in self.tables() {
            counts.push((table.label.clone(), table.count(client).await?));
        }
        Ok(counts)
    }

    /// Refuses if deleting these rows would take or change anybody else's.
    pub(crate) async fn ensure_self_contained(&self, client: &impl GenericClient) -> Result<()> {
        self.ensure_exclusive(client).await?;
        for link in &self.links {
            let find = |oid| self.tables().find(|table| table.oid == oid);
            let Some(parent) = find(link.parent) else { continue };
            let outside = match find(link.child) {
                Some(child) if link.carries_tenant(child, parent) => continue,
                Some(child) => format!("({}) IS NOT TRUE", child.filter),
                None => "true".to_owned(),
            };
            let refers = link.refers_to(parent);
            if exists(client, &format!("{} WHERE {outside} AND {refers}", link.child_name)).await? {
                refuse!(
                    "rows of {} that are not the tenant's refer to its rows in {} (constraint {}); \
                     change or delete them first",
                    link.child_name,
                    parent.label,
                    link.name
                );
            }
        }
        Ok(())
    }

    /// A schema or database that is thought to be one tenant's may be a shared one under another name.
    pub(crate) async fn ensure_exclusive(&self, client: &impl GenericClient) -> Result<()> {
        let id = escape_literal(&self.scope.tenant_id);
        for table in self.tables().filter(|table| table.whole) {
            let Some(key) = table.key.as_deref().map(escape_identifier) else { continue };
            if exists(client, &format!("{} WHERE {key} <> {id}", table.only())).await? {
                refuse!("{} should be this tenant's alone, but has rows with another {key}", table.label);
            }
        }
        Ok(())
    }
}

pub(super) async fn exists(client: &impl GenericClient, rows: &str) -> Result<bool> {
    Ok(client.query_one(&format!("SELECT EXISTS (SELECT FROM {rows})"), &[]).await?.get(0))
}

/// Splits tables into the tenant's, each with its filter, and the common ones. A shared table with no
/// tenant column is the tenant's where its rows cannot exist without a parent that is.
fn claim(mut rest: Vec<Table>, links: &[Link], scope: &Scope) -> (Vec<Table>, Vec<Table>) {
    let mut owned: Vec<Table> = Vec::new();
    loop {
        for table in &mut rest {
            let mut required = links.iter().filter(|link| link.child == table.oid && link.required);
            if table.whole {
                table.filter = "true".to_owned();
                table.owner = escape_literal(&scope.tenant_id);
            } else if let Some(key) = table.key.as_deref().map(escape_identifier) {
                table.filter = format!("{key} = {}", escape_literal(&scope.tenant_id));
                table.owner = key;
            } else if let Some((link, parent)) =
                required.find_map(|link| Some((link, owned.iter().find(|other| other.oid == link.parent)?)))
            {
                table.filter = link.refers_to(parent);
                table.owner = link.owner_through(parent);
            }
        }
        let before = owned.len();
        owned.extend(rest.extract_if(.., |table| !table.filter.is_empty()));
        if owned.len() == before {
            return (owned, rest);
        }
    }
}

fn arrange(tables: Vec<Table>, links: &[Link]) -> Vec<Vec<Table>> {
    let place = |oid| tables.iter().position(|table| table.oid == oid);
    let pairs: Vec<_> = links.iter().filter_map(|link| place(link.child).zip(place(link.parent))).collect();
    let groups = order::parents_first(tables.len(), &pairs);
    let mut tables: Vec<_> = tables.into_iter().map(Some).collect();
    groups.iter().map(|group| group.iter().filter_map(|&place| tables[place].take()).collect()).collect()
}
