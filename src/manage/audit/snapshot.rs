//! What the audit reads of a database: the schema model's catalog, and from `sql/audit.sql` the grants, indexes and
//! definitions that the model leaves out.
//!
//! Every `name` is quoted and qualified as SQL needs it. A `bare_name` is neither.

use serde::Deserialize;
use tokio_postgres::types::Json;
use tokio_postgres::{Client, Error};

use crate::postgres::system_catalog;
use crate::protocol::model::Catalog;
use crate::protocol::model::catalog::Oid;

#[derive(Deserialize)]
pub(super) struct Snapshot {
    #[serde(skip)]
    pub catalog: Catalog,
    /// Those that tenants can act as, and the owners of views and of SECURITY DEFINER functions.
    pub roles: Vec<Role>,
    pub schemas: Vec<Schema>,
    pub relations: Vec<Relation>,
    pub functions: Vec<Function>,
    /// `landlord.tenant_id()`, if it is installed.
    pub landlord: Option<Installed>,
    pub sees_activity: bool,
}

#[derive(Deserialize)]
pub(super) struct Role {
    pub oid: Oid,
    pub name: String,
    pub bare_name: String,
    pub is_login: bool,
    /// It is the server role, or one that the server role can switch to.
    pub is_acting: bool,
    /// Those that break isolation, such as `SUPERUSER`.
    pub attributes: Vec<String>,
    /// The server role's own memberships that lead to it.
    pub granted_through: Vec<String>,
}

#[derive(Deserialize)]
pub(super) struct Schema {
    pub bare_name: String,
    pub name: String,
    pub may_use: bool,
    pub may_create: bool,
    pub grants: Vec<Grant>,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
pub(super) enum RelationKind {
    #[serde(rename = "r", alias = "p")]
    Table,
    #[serde(rename = "f")]
    ForeignTable,
    #[serde(rename = "v")]
    View,
    #[serde(rename = "m")]
    MaterializedView,
}

#[derive(Deserialize)]
pub(super) struct Relation {
    pub oid: Oid,
    pub name: String,
    pub bare_name: String,
    pub schema: String,
    pub kind: RelationKind,
    pub owner: String,
    pub row_security: bool,
    pub forced: bool,
    pub security_invoker: bool,
    pub is_partitioned: bool,
    pub is_partition: bool,
    pub in_extension: bool,
    pub parent: Option<String>,
    pub children: Vec<Oid>,
    /// Those that are enabled.
    pub update_triggers: Vec<Trigger>,
    /// The server role can select from it as it is.
    pub readable: bool,
    /// An acting role can read or write it.
    pub reachable: bool,
    pub grants: Vec<Grant>,
    pub columns: Vec<Column>,
    /// The relations that a view's query names.
    pub reads: Vec<Oid>,
    pub indexes: Vec<Index>,
    pub foreign_keys: Vec<ForeignKey>,
}

/// To an acting role or to `PUBLIC`.
#[derive(Deserialize)]
pub(super) struct Grant {
    pub role: String,
    pub privilege: String,
}

#[derive(Deserialize)]
pub(super) struct Trigger {
    pub name: String,
    pub fires_always: bool,
}

#[derive(Clone, Deserialize)]
pub(super) struct Column {
    pub name: String,
    pub bare_name: String,
    #[serde(rename = "type")]
    pub type_name: String,
    pub not_null: bool,
    /// A sequence or a random function makes its values.
    pub is_generated: bool,
    pub comment: Option<String>,
}

#[derive(Deserialize)]
pub(super) struct Index {
    pub oid: Oid,
    pub name: String,
    pub bare_name: String,
    pub definition: String,
    /// Unique, or behind an exclusion constraint.
    pub unique: bool,
    /// Valid, and not partial.
    pub whole: bool,
    pub valid: bool,
    pub primary: bool,
    pub exclusion: bool,
    pub deferrable: bool,
    pub replica_identity: bool,
    /// A view's GROUP BY relies on its being the primary key.
    pub groups_a_view: bool,
    pub comment: Option<String>,
    pub inherited: bool,
    pub ignored: bool,
    pub columns: Vec<String>,
    pub constraint: Option<Constraint>,
}

#[derive(Deserialize)]
pub(super) struct Constraint {
    pub name: String,
    pub definition: String,
}

#[derive(Deserialize)]
pub(super) struct ForeignKey {
    pub oid: Oid,
    pub name: String,
    pub bare_name: String,
    pub valid: bool,
    pub comment: Option<String>,
    /// The target's index that it rests on.
    pub index: Oid,
    /// For each pair, what compares the target's column with its own.
    pub operators: Vec<String>,
    pub definition: String,
    pub ignored: bool,
    pub target: Oid,
    /// Each column with the target's column that it refers to.
    pub pairs: Vec<(String, String)>,
}

#[derive(Deserialize)]
pub(super) struct Function {
    pub oid: Oid,
    pub name: String,
    pub owner: String,
    pub security_definer: bool,
    pub callable: bool,
    pub in_extension: bool,
}

#[derive(Deserialize)]
pub(super) struct Installed {
    pub owner: String,
    pub sealed: bool,
    /// Whether the login is `landlord.server_role()`, which no exemption covers. Version 1 has no such function.
    pub names_login: Option<bool>,
}

impl Snapshot {
    /// Leaves out the relations of `private_schemas`, which hold one tenant's rows each.
    pub(super) async fn read(client: &mut Client, private_schemas: &[&str]) -> Result<Self, Error> {
        let transaction = client.build_transaction().read_only(true).start().await?;
        // The query's cost estimate would have it compiled, which takes longer than running it.
        transaction.batch_execute("SET LOCAL search_path = pg_catalog, pg_temp; SET LOCAL jit = off").await?;
        let row = transaction.query_one(include_str!("../../../sql/audit.sql"), &[&private_schemas]).await?;
        transaction.rollback().await?;
        Ok(Self { catalog: system_catalog::read(client, None).await?, ..row.try_get::<_, Json<Self>>(0)?.0 })
    }

    pub(super) fn acting_roles(&self) -> impl Iterator<Item = &Role> {
        self.roles.iter().filter(|role| role.is_acting)
    }

    pub(super) fn relation_named(&self, name: &str) -> Option<&Relation> {
        self.relations.iter().find(|relation| relation.name == name)
    }

    pub(super) fn role(&self, name: &str) -> Option<&Role> {
        self.roles.iter().find(|role| role.name == name)
    }
}

impl Relation {
    pub(super) fn is_view(&self) -> bool {
        matches!(self.kind, RelationKind::View | RelationKind::MaterializedView)
    }

    pub(super) fn column(&self, name: &str) -> Option<&Column> {
        self.columns.iter().find(|column| column.name == name)
    }

    /// The primary key, if it is a single column.
    pub(super) fn primary_column(&self) -> Option<&Column> {
        let key = self.indexes.iter().find(|index| index.primary && index.columns.len() == 1)?;
        self.column(&key.columns[0])
    }

    /// For a FROM clause: the rows that its keys cover, which leaves out children by inheritance.
    pub(super) fn own_rows(&self) -> String {
        format!("{}{}", if self.is_partitioned || self.children.is_empty() { "" } else { "ONLY " }, self.name)
    }

    /// Whether a unique index allows only one row for each value of `column`.
    pub(super) fn is_keyed_by(&self, column: &Column) -> bool {
        self.indexes.iter().any(|it| it.unique && it.whole && it.columns == [&*column.name])
    }

    /// Whether every row refers to some row through `key`.
    pub(super) fn requires(&self, key: &ForeignKey) -> bool {
        key.pairs.iter().all(|(name, _)| self.column(name).is_some_and(|column| column.not_null))
    }
}

impl ForeignKey {
    pub(super) fn joins(&self, here: &str, there: &str) -> bool {
        self.pairs.iter().any(|(from, to)| from == here && to == there)
    }

    /// Its own column that refers to the target's column `there`.
    pub(super) fn column_for(&self, there: &str) -> Option<&str> {
        self.pairs.iter().find(|(_, to)| to == there).map(|(from, _)| &**from)
    }

    /// The condition under which the row named `parent` is the one that the row named `child` refers to.
    pub(super) fn condition(&self, child: &str) -> String {
        let pairs = self.pairs.iter().zip(&self.operators);
        let parts = pairs.map(|((from, to), operator)| format!("parent.{to} {operator} {child}.{from}"));
        parts.collect::<Vec<_>>().join(" AND ")
    }
}

impl Role {
    pub(super) fn bypasses_policies(&self) -> bool {
        self.attributes.iter().any(|it| it == "SUPERUSER" || it == "BYPASSRLS")
    }
}

/// The roles that hold `privilege`, as a list for REVOKE.
pub(super) fn holders(grants: &[Grant], privilege: &str) -> Option<String> {
    let mut roles: Vec<&str> = grants.iter().filter(|g| g.privilege == privilege).map(|g| &*g.role).collect();
    roles.sort_unstable();
    roles.dedup();
    (!roles.is_empty()).then(|| roles.join(", "))
}
