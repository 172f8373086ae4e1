//! Console results, and their encoding in PostgreSQL's text and binary formats.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use pgwire::api::Type;
use pgwire::api::results::{DataRowEncoder, FieldFormat, FieldInfo};
use pgwire::error::PgWireResult;
use pgwire::messages::data::{DataRow, RowDescription};

use crate::protocol::wire::{PgError, SqlState};

/// The SQL type of a column.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum SqlType {
    Text,
    Int4,
    Int8,
    /// A whole number under the type that PgBouncer gives its statistics.
    Numeric,
    Float8,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Field {
    pub(super) name: &'static str,
    pub(super) kind: SqlType,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Value {
    Null,
    Text(String),
    Int(u64),
    Float(f64),
}

impl Value {
    pub(super) fn text(text: impl ToString) -> Self {
        Self::Text(text.to_string())
    }

    pub(super) fn maybe(text: Option<impl ToString>) -> Self {
        text.map_or(Self::Null, Self::text)
    }

    pub(super) fn int(number: impl TryInto<u64>) -> Self {
        number.try_into().map_or(Self::Null, Self::Int)
    }

    pub(super) fn maybe_int(number: Option<impl TryInto<u64>>) -> Self {
        number.map_or(Self::Null, Self::int)
    }

    pub(super) fn yes_no(yes: bool) -> Self {
        Self::text(if yes { "yes" } else { "no" })
    }

    pub(super) fn rounded(number: f64) -> Self {
        Self::Float((number * 1000.0).round() / 1000.0)
    }

    pub(super) fn millis(time: impl Into<Option<Duration>>) -> Self {
        time.into().map_or(Self::Null, |time| Self::rounded(time.as_secs_f64() * 1000.0))
    }

    pub(super) fn duration(time: impl Into<Option<Duration>>) -> Self {
        Self::maybe(time.into().map(humantime::format_duration))
    }

    /// A moment as PgBouncer writes it: `2025-01-31 12:00:00 UTC`.
    pub(super) fn timestamp(time: SystemTime) -> Self {
        Self::text(chrono::DateTime::<chrono::Utc>::from(time).format("%F %T UTC"))
    }
}

/// Rows, made as they are sent.
pub(super) type Rows = Box<dyn Iterator<Item = Vec<Value>> + Send>;

/// The columns of a result, each with the format that the client asked for.
pub(super) struct RowFormat(Arc<Vec<FieldInfo>>);

impl RowFormat {
    /// `codes` are a Bind's result formats: none for text, one for every column, or one each.
    pub(super) fn new(fields: &[Field], codes: &[i16]) -> Result<Self, PgError> {
        let column = |(index, field): (usize, &Field)| {
            let code = codes.get(index).or(codes.first()).copied().unwrap_or(0);
            let fits = matches!(code, 0 | 1) && (codes.len() <= 1 || codes.len() == fields.len());
            let (sql_type, size) = match field.kind {
                SqlType::Text => (Type::TEXT, -1),
                SqlType::Int4 => (Type::INT4, 4),
                SqlType::Int8 => (Type::INT8, 8),
                SqlType::Numeric => (Type::NUMERIC, -1),
                SqlType::Float8 => (Type::FLOAT8, 8),
            };
            let column = FieldInfo::new(field.name.into(), None, None, sql_type, FieldFormat::from(code));
            fits.then(|| column.with_type_size(size))
        };
        let columns: Option<Vec<_>> = fields.iter().enumerate().map(column).collect();
        let mismatch = "the result formats do not fit the columns";
        Ok(Self(columns.ok_or_else(|| PgError::new(SqlState::PROTOCOL_VIOLATION, mismatch))?.into()))
    }

    /// `None` for a command without a result.
    pub(super) fn description(&self) -> Option<RowDescription> {
        (!self.0.is_empty()).then(|| RowDescription::new(self.0.iter().map(Into::into).collect()))
    }

    /// A number too large for its column is sent as the largest that fits.
    pub(super) fn row(&self, values: Vec<Value>) -> PgWireResult<DataRow> {
        let (mut row, mut values) = (DataRowEncoder::new(self.0.clone()), values.into_iter());
        for column in self.0.iter() {
            match (values.next().unwrap_or(Value::Null), column.datatype(), column.format()) {
                (Value::Null, ..) => row.encode_field(&None::<&str>),
                (Value::Text(text), ..) => row.encode_field(&text),
                (Value::Int(n), &Type::INT4, _) => row.encode_field(&i32::try_from(n).unwrap_or(i32::MAX)),
                (Value::Int(n), &Type::INT8, _) => row.encode_field(&i64::try_from(n).unwrap_or(i64::MAX)),
                (Value::Int(n), &Type::NUMERIC, FieldFormat::Binary) => row.encode_field(&binary_numeric(n)),
                (Value::Int(n), ..) => row.encode_field(&n.to_string()),
                (Value::Float(n), &Type::FLOAT8, FieldFormat::Binary) => row.encode_field(&n),
                (Value::Float(n), ..) => row.encode_field(&n.to_string()),
            }?;
        }
        Ok(row.take_row())
    }
}

/// Digit count, weight, sign and scale, then the digits in base 10,000.
fn binary_numeric(number: u64) -> Vec<u8> {
    let quotients =
        std::iter::successors(Some(number), |rest| Some(rest / 10_000)).take_while(|&rest| rest > 0);
    let digits: Vec<u16> = quotients.map(|rest| (rest % 10_000) as u16).collect();
    let count = digits.len() as u16;
    let header = [count, count.saturating_sub(1), 0, 0];
    header.iter().chain(digits.iter().rev()).flat_map(|word| word.to_be_bytes()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numerics_are_written_as_numeric_send_writes_them() {
        assert_eq!(hex::encode(binary_numeric(0)), "0000000000000000");
        assert_eq!(
            hex::encode(binary_numeric(123_456_789)),
            "00030002000000000001 0929 1a85".replace(' ', "")
        );
    }

    #[test]
    fn formats_must_fit_the_columns() {
        let fields = [Field { name: "n", kind: SqlType::Int4 }; 3];
        assert!(RowFormat::new(&fields, &[0, 1, 0]).is_ok());
        assert!(RowFormat::new(&fields, &[0, 1]).is_err());
        assert!(RowFormat::new(&fields, &[2]).is_err());
    }
}
