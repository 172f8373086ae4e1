//! Decodes the rows of the queries in sql/system_catalog.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use tokio_postgres::{Error, Row};

use crate::protocol::model::Expression;
use crate::protocol::model::catalog::{
    Action, Attachment, Column, Columns, Command, ForeignKey, Function, Inheritance, Inputs, Object, Oid,
    Operator, Relation, RelationKind, Role, RowPolicy, Schema, Source, Type, Volatility,
};

/// How many bytes of expressions are remembered, so that their repetitions need not be parsed.
const REMEMBERED_BYTES: usize = 2 << 20;

/// What identical tables can share.
#[derive(Default)]
pub(super) struct Shared {
    columns: HashSet<Arc<[Column]>>,
    expressions: HashMap<Box<str>, Arc<Expression>>,
    bytes: usize,
}

impl Shared {
    fn expression(&mut self, row: &Row, index: usize) -> Result<Option<Arc<Expression>>, Error> {
        let Some(text) = row.try_get::<_, Option<&str>>(index)? else { return Ok(None) };
        if let Some(known) = self.expressions.get(text) {
            return Ok(Some(known.clone()));
        }
        let expression = Arc::new(Expression::parse(text));
        if text.len() < REMEMBERED_BYTES {
            self.bytes += text.len();
            if self.bytes > REMEMBERED_BYTES {
                self.expressions.clear();
                self.bytes = text.len();
            }
            self.expressions.insert(text.into(), expression.clone());
        }
        Ok(Some(expression))
    }
}

/// A column of the type `"char"`.
fn letter(row: &Row, index: usize) -> Result<u8, Error> {
    row.try_get(index).map(i8::cast_unsigned)
}

pub(super) fn role(row: &Row, _: &mut Shared) -> Result<Role, Error> {
    Ok(Role {
        oid: row.try_get(0)?,
        name: row.try_get(1)?,
        is_superuser: row.try_get(2)?,
        bypasses_row_security: row.try_get(3)?,
        can_log_in: row.try_get(4)?,
        is_reader: row.try_get(5)?,
        inherits: row.try_get(6)?,
        search_path: row.try_get(7)?,
        member_of: row.try_get(8)?,
    })
}

pub(super) fn schema(row: &Row, _: &mut Shared) -> Result<Schema, Error> {
    Ok(Schema { oid: row.try_get(0)?, name: row.try_get(1)?, users: row.try_get(2)? })
}

pub(super) fn relation(row: &Row, _: &mut Shared) -> Result<Relation, Error> {
    let kind = match (letter(row, 3)?, row.try_get(9)?) {
        (b'p', _) => RelationKind::PartitionedTable,
        (b'f', Some("file_fdw")) => RelationKind::FileTable,
        (b'f', _) => RelationKind::RemoteTable,
        (b'v', _) => RelationKind::View,
        (b'm', _) => RelationKind::MaterializedView,
        (b'S', _) => RelationKind::Sequence,
        _ => RelationKind::Table,
    };
    Ok(Relation {
        oid: row.try_get(0)?,
        schema: row.try_get(1)?,
        name: row.try_get(2)?,
        kind,
        owner: row.try_get(4)?,
        has_row_security: row.try_get(5)?,
        forces_row_security: row.try_get(6)?,
        is_security_invoker: row.try_get(7)?,
        grantees: row.try_get(8)?,
        inserters: row.try_get(10)?,
    })
}

pub(super) fn columns(row: &Row, shared: &mut Shared) -> Result<Columns, Error> {
    let (numbers, names, types): (Vec<i16>, Vec<String>, Vec<Oid>) =
        (row.try_get(1)?, row.try_get(2)?, row.try_get(3)?);
    let column = |(((number, name), type_oid), is_required)| Column { number, name, type_oid, is_required };
    let required: Vec<bool> = row.try_get(6)?;
    let mut list: Vec<Column> = numbers.into_iter().zip(names).zip(types).zip(required).map(column).collect();
    list.sort_unstable();
    let list = shared.columns.get(&list[..]).cloned().unwrap_or_else(|| {
        let list = Arc::<[Column]>::from(list);
        shared.columns.insert(list.clone());
        list
    });
    Ok(Columns { relation: row.try_get(0)?, list, sequences: row.try_get(4)?, grantees: row.try_get(5)? })
}

pub(super) fn function(row: &Row, shared: &mut Shared) -> Result<Function, Error> {
    let source = match (row.try_get(6)?, row.try_get::<_, Option<String>>(7)?, shared.expression(row, 8)?) {
        ("built in", ..) => Source::BuiltIn,
        ("aggregate", ..) => Source::Aggregate(row.try_get(13)?),
        (_, _, Some(body)) => Source::Parsed(body),
        ("sql", Some(text), _) => Source::Sql(text),
        ("plpgsql", Some(text), _) => Source::PlPgSql(text),
        ("sql" | "plpgsql", None, _) => Source::TooLong,
        ("internal", ..) => Source::Alias(row.try_get(13)?),
        ("c", path, _) => Source::Library(path.unwrap_or_default()),
        _ => Source::Interpreted,
    };
    Ok(Function {
        oid: row.try_get(0)?,
        schema: row.try_get(1)?,
        name: row.try_get(2)?,
        owner: row.try_get(3)?,
        volatility: match letter(row, 4)? {
            b'i' => Volatility::Immutable,
            b's' => Volatility::Stable,
            _ => Volatility::Volatile,
        },
        is_security_definer: row.try_get(5)?,
        source,
        defaults: shared.expression(row, 9)?,
        settings: row.try_get(10)?,
        result: row.try_get(11)?,
        arguments: row.try_get(12)?,
        inputs: Inputs {
            types: row.try_get(14)?,
            defaults: row.try_get::<_, i16>(15)?.unsigned_abs().into(),
            is_variadic: row.try_get(16)?,
        },
    })
}

pub(super) fn attachment(row: &Row, shared: &mut Shared) -> Result<Attachment, Error> {
    Ok(Attachment {
        relation: row.try_get(0)?,
        commands: row.try_get::<_, &str>(1)?.bytes().filter_map(Command::from_letter).collect(),
        function: Some(row.try_get(2)?).filter(|oid| *oid != 0),
        expression: shared.expression(row, 3)?,
        column: row.try_get(4)?,
    })
}

pub(super) fn policy(row: &Row, shared: &mut Shared) -> Result<RowPolicy, Error> {
    Ok(RowPolicy {
        oid: row.try_get(0)?,
        relation: row.try_get(1)?,
        name: row.try_get(2)?,
        command: Command::from_letter(letter(row, 3)?),
        is_permissive: row.try_get(4)?,
        roles: row.try_get(5)?,
        using: shared.expression(row, 6)?,
        check: shared.expression(row, 7)?,
    })
}

pub(super) fn inheritance(row: &Row, _: &mut Shared) -> Result<Inheritance, Error> {
    Ok(Inheritance { child: row.try_get(0)?, parent: row.try_get(1)? })
}

pub(super) fn foreign_key(row: &Row, _: &mut Shared) -> Result<ForeignKey, Error> {
    let action = |letter| match letter {
        b'c' => Action::Cascade,
        b'n' => Action::SetNull,
        b'd' => Action::SetDefault,
        _ => Action::Nothing,
    };
    let (here, there): (Vec<i16>, Vec<i16>) = (row.try_get(2)?, row.try_get(3)?);
    Ok(ForeignKey {
        relation: row.try_get(0)?,
        target: row.try_get(1)?,
        pairs: here.into_iter().zip(there).collect(),
        on_update: action(letter(row, 4)?),
        on_delete: action(letter(row, 5)?),
    })
}

pub(super) fn user_type(row: &Row, shared: &mut Shared) -> Result<Type, Error> {
    Ok(Type {
        oid: row.try_get(0)?,
        array: row.try_get(1)?,
        schema: row.try_get(2)?,
        name: row.try_get(3)?,
        parts: row.try_get(4)?,
        checks: shared.expression(row, 5)?,
    })
}

pub(super) fn operator(row: &Row, _: &mut Shared) -> Result<Operator, Error> {
    Ok(Operator {
        symbol: row.try_get(0)?,
        function: row.try_get(1)?,
        types: [row.try_get(2)?, row.try_get(3)?],
    })
}

pub(super) fn object(row: &Row, _: &mut Shared) -> Result<Object, Error> {
    Ok(match row.try_get(0)? {
        "pg_namespace" => Object::Schema(row.try_get(1)?),
        "pg_class" => Object::Relation(row.try_get(1)?),
        "pg_proc" => Object::Function(row.try_get(1)?),
        "pg_policy" => Object::Policy(row.try_get(1)?),
        _ => Object::Other,
    })
}

pub(super) fn column(row: &Row, _: &mut Shared) -> Result<(Oid, i16), Error> {
    Ok((row.try_get(0)?, row.try_get(1)?))
}
