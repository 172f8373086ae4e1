//! One reading of a database's system catalogs, as plain data. Two readings share the parts that did not change.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::expression::{Expression, Predicate};

pub(crate) type Oid = u32;

/// The grantee or policy role that stands for everyone.
pub(super) const PUBLIC: Oid = 0;

/// Objects that come with PostgreSQL have lower oids.
pub(super) const FIRST_USER_OID: Oid = 16_384;

/// For each system catalog, its number of rows and a checksum of their versions.
pub(crate) type Stamps = BTreeMap<String, (i64, i64)>;

#[derive(Clone, Default)]
pub(crate) struct Catalog {
    pub stamps: Stamps,
    pub major_version: u32,
    /// False if the database is past a limit of the reader. The lists are then empty.
    pub is_complete: bool,
    /// The `search_path` of a role that has none of its own.
    pub search_path: String,
    pub roles: Arc<[Role]>,
    pub schemas: Arc<[Schema]>,
    pub relations: Arc<[Relation]>,
    pub columns: Arc<[Columns]>,
    pub functions: Arc<[Function]>,
    pub rules: Arc<[Attachment]>,
    pub attachments: Arc<[Attachment]>,
    pub policies: Arc<[RowPolicy]>,
    pub parents: Arc<[Inheritance]>,
    pub foreign_keys: Arc<[ForeignKey]>,
    pub types: Arc<[Type]>,
    pub operators: Arc<[Operator]>,
    /// What is marked `landlord:ignore`.
    pub ignored: Arc<[Object]>,
    /// What is marked `landlord:common`.
    pub common: Arc<[Object]>,
    /// The columns marked `landlord:tenant`, by relation and number.
    pub tenant_columns: Arc<[(Oid, i16)]>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Object {
    Schema(Oid),
    Relation(Oid),
    Function(Oid),
    Policy(Oid),
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Command {
    Select,
    Insert,
    Update,
    Delete,
    Truncate,
}

impl Command {
    pub(crate) const ALL: [Self; 5] =
        [Self::Select, Self::Insert, Self::Update, Self::Delete, Self::Truncate];

    /// From the letter of its privilege.
    pub(crate) fn from_letter(letter: u8) -> Option<Self> {
        b"rawdD".iter().position(|known| *known == letter).map(|at| Self::ALL[at])
    }
}

pub(crate) struct Role {
    pub oid: Oid,
    pub name: String,
    pub is_superuser: bool,
    pub bypasses_row_security: bool,
    pub can_log_in: bool,
    /// Whether the catalog was read as this role.
    pub is_reader: bool,
    pub inherits: Vec<Oid>,
    /// Those too, and the roles that it can only become.
    pub member_of: Vec<Oid>,
    pub search_path: Option<String>,
}

pub(crate) struct Schema {
    pub oid: Oid,
    pub name: String,
    /// The roles that were granted USAGE.
    pub users: Vec<Oid>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RelationKind {
    Table,
    PartitionedTable,
    /// A foreign table whose wrapper keeps a connection.
    RemoteTable,
    FileTable,
    View,
    MaterializedView,
    Sequence,
}

pub(crate) struct Relation {
    pub oid: Oid,
    pub schema: Oid,
    pub name: Box<str>,
    pub kind: RelationKind,
    pub owner: Oid,
    pub has_row_security: bool,
    pub forces_row_security: bool,
    pub is_security_invoker: bool,
    /// The roles that were granted some way to read or change its rows.
    pub grantees: Box<[Oid]>,
    /// Those of them that may do no more than add rows.
    pub inserters: Box<[Oid]>,
}

pub(crate) struct Columns {
    pub relation: Oid,
    /// In order. Identical tables share one list.
    pub list: Arc<[Column]>,
    /// The sequences of its identity columns.
    pub sequences: Box<[Oid]>,
    /// The roles that were granted something on single columns.
    pub grantees: Box<[Oid]>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Column {
    pub number: i16,
    pub name: String,
    pub type_oid: Oid,
    pub is_required: bool,
}

pub(crate) struct Function {
    pub oid: Oid,
    pub schema: Oid,
    pub name: Box<str>,
    pub owner: Oid,
    pub volatility: Volatility,
    pub is_security_definer: bool,
    pub source: Source,
    pub defaults: Option<Arc<Expression>>,
    /// Its SET clauses, as `name=value`.
    pub settings: Vec<String>,
    pub result: Oid,
    pub arguments: Vec<Oid>,
    pub inputs: Inputs,
}

/// The arguments that a call gives.
#[derive(Clone, Default)]
pub(crate) struct Inputs {
    pub types: Box<[Oid]>,
    pub defaults: usize,
    pub is_variadic: bool,
}

impl Function {
    /// The value that its SET clause gives to `name`.
    pub(super) fn setting(&self, name: &str) -> Option<&str> {
        let mut pairs = self.settings.iter().filter_map(|setting| setting.split_once('='));
        pairs.find(|(known, _)| known.eq_ignore_ascii_case(name)).map(|(_, value)| value)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Volatility {
    Immutable,
    Stable,
    Volatile,
}

pub(crate) enum Source {
    BuiltIn,
    Sql(String),
    PlPgSql(String),
    /// A body in the SQL standard's form, which PostgreSQL stores parsed.
    Parsed(Arc<Expression>),
    /// Compiled code, with the path of its library.
    Library(String),
    /// Another name for these built-in functions.
    Alias(Vec<Oid>),
    /// An aggregate's support functions.
    Aggregate(Vec<Oid>),
    /// A language whose interpreter lives as long as the server process.
    Interpreted,
    TooLong,
}

/// A rule, trigger, default, constraint or index expression. An event trigger has the relation 0.
pub(crate) struct Attachment {
    pub relation: Oid,
    pub commands: Box<[Command]>,
    pub function: Option<Oid>,
    pub expression: Option<Arc<Expression>>,
    /// The number of the column whose default it is, or else 0.
    pub column: i16,
}

pub(crate) struct RowPolicy {
    pub oid: Oid,
    pub relation: Oid,
    pub name: String,
    /// None for all.
    pub command: Option<Command>,
    pub is_permissive: bool,
    pub roles: Vec<Oid>,
    pub using: Option<Arc<Expression>>,
    pub check: Option<Arc<Expression>>,
}

impl RowPolicy {
    pub(super) fn expressions(&self) -> impl Iterator<Item = &Expression> {
        self.using.iter().chain(&self.check).map(|expression| &**expression)
    }

    pub(super) fn predicates(&self) -> impl Iterator<Item = &Predicate> {
        self.expressions().map(|expression| &expression.predicate)
    }
}

pub(crate) struct Inheritance {
    pub child: Oid,
    pub parent: Oid,
}

pub(crate) struct ForeignKey {
    pub relation: Oid,
    pub target: Oid,
    /// Each column's number, and that of the target's column to which it refers.
    pub pairs: Vec<(i16, i16)>,
    pub on_update: Action,
    pub on_delete: Action,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Action {
    Nothing,
    Cascade,
    SetNull,
    SetDefault,
}

pub(crate) struct Type {
    pub oid: Oid,
    pub array: Oid,
    pub schema: Oid,
    pub name: String,
    pub parts: Vec<Oid>,
    /// A domain's default and constraints.
    pub checks: Option<Arc<Expression>>,
}

/// An operator or, with no symbol, a cast.
pub(crate) struct Operator {
    pub symbol: Option<String>,
    pub function: Oid,
    pub types: [Oid; 2],
}
