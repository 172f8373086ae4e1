//! Console results, and their encoding in PostgreSQL's text and binary formats.

use std::time::{Duration, SystemTime};

use bytes::{BufMut, BytesMut};
use pgwire::api::Type;
use pgwire::messages::Message;
use pgwire::messages::data::{FieldDescription, RowDescription};

use crate::wire::{self, Refusal, SqlState};

/// The SQL type of a column.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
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
    pub(super) kind: Kind,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Value {
    Null,
    Text(String),
    Whole(u64),
    Fraction(f64),
}

impl Value {
    pub(super) fn text(text: impl ToString) -> Self {
        Self::Text(text.to_string())
    }

    pub(super) fn maybe(text: Option<impl ToString>) -> Self {
        text.map_or(Self::Null, Self::text)
    }

    pub(super) fn whole(number: impl TryInto<u64>) -> Self {
        number.try_into().map_or(Self::Null, Self::Whole)
    }

    pub(super) fn maybe_whole(number: Option<impl TryInto<u64>>) -> Self {
        number.map_or(Self::Null, Self::whole)
    }

    pub(super) fn yes_no(yes: bool) -> Self {
        Self::text(if yes { "yes" } else { "no" })
    }

    pub(super) fn rounded(number: f64) -> Self {
        Self::Fraction((number * 1000.0).round() / 1000.0)
    }

    pub(super) fn millis(time: impl Into<Option<Duration>>) -> Self {
        time.into().map_or(Self::Null, |time| Self::rounded(time.as_secs_f64() * 1000.0))
    }

    pub(super) fn span(time: impl Into<Option<Duration>>) -> Self {
        Self::maybe(time.into().map(humantime::format_duration))
    }

    /// A moment as PgBouncer writes it: `2025-01-31 12:00:00 UTC`.
    pub(super) fn moment(time: SystemTime) -> Self {
        Self::Text(humantime::format_rfc3339_seconds(time).to_string().replace('T', " ").replace('Z', " UTC"))
    }
}

/// Rows, made as they are sent.
pub(super) type Rows = Box<dyn Iterator<Item = Vec<Value>> + Send>;

/// The columns of a result, each with the format that the client asked for.
pub(super) struct Layout(Vec<(Field, Format)>);

#[derive(Clone, Copy)]
enum Format {
    Text = 0,
    Binary = 1,
}

impl Layout {
    /// `codes` are a Bind's result formats: none for text, one for every column, or one each.
    pub(super) fn new(fields: &[Field], codes: &[u16]) -> Result<Self, Refusal> {
        let format = |index: usize| match codes.get(if codes.len() == 1 { 0 } else { index }) {
            _ if codes.len() > 1 && codes.len() != fields.len() => None,
            None | Some(0) => Some(Format::Text),
            Some(1) => Some(Format::Binary),
            Some(_) => None,
        };
        let columns = fields.iter().enumerate().map(|(index, &field)| Some((field, format(index)?)));
        let mismatch =
            || Refusal::new(SqlState::PROTOCOL_VIOLATION, "the result formats do not fit the columns");
        columns.collect::<Option<_>>().map(Self).ok_or_else(mismatch)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Appends a RowDescription, or NoData for a command without a result.
    pub(super) fn describe(&self, out: &mut BytesMut) -> Result<(), Refusal> {
        if self.is_empty() {
            wire::to_client::bare(out, b'n');
            return Ok(());
        }
        let fields = self.0.iter().map(|&(field, format)| {
            let (sql_type, size) = match field.kind {
                Kind::Text => (Type::TEXT, -1),
                Kind::Int4 => (Type::INT4, 4),
                Kind::Int8 => (Type::INT8, 8),
                Kind::Numeric => (Type::NUMERIC, -1),
                Kind::Float8 => (Type::FLOAT8, 8),
            };
            FieldDescription::new(field.name.to_owned(), 0, 0, sql_type.oid(), size, -1, format as i16)
        });
        let described = RowDescription::new(fields.collect()).encode(out);
        described.map_err(|error| Refusal::new(SqlState::INTERNAL_ERROR, error.to_string()))
    }

    /// Appends a DataRow.
    pub(super) fn row(&self, values: &[Value], out: &mut BytesMut) {
        wire::message(out, b'D', |out| {
            out.put_u16(self.0.len() as u16);
            for (index, &(field, format)) in self.0.iter().enumerate() {
                match values.get(index).and_then(|value| encode(value, field.kind, format)) {
                    Some(bytes) => {
                        out.put_u32(bytes.len() as u32);
                        out.put_slice(&bytes);
                    }
                    None => out.put_i32(-1),
                }
            }
        });
    }
}

/// A number too large for its column is sent as the largest that fits.
fn encode(value: &Value, kind: Kind, format: Format) -> Option<Vec<u8>> {
    let int4 = |number: &u64| i32::try_from(*number).unwrap_or(i32::MAX);
    let int8 = |number: &u64| i64::try_from(*number).unwrap_or(i64::MAX);
    Some(match (value, kind, format) {
        (Value::Null, ..) => return None,
        (Value::Text(text), ..) => text.clone().into_bytes(),
        (Value::Whole(number), Kind::Int4, Format::Text) => int4(number).to_string().into_bytes(),
        (Value::Whole(number), Kind::Int4, Format::Binary) => int4(number).to_be_bytes().into(),
        (Value::Whole(number), Kind::Int8, Format::Text) => int8(number).to_string().into_bytes(),
        (Value::Whole(number), Kind::Int8, Format::Binary) => int8(number).to_be_bytes().into(),
        (Value::Whole(number), Kind::Numeric, Format::Binary) => binary_numeric(*number),
        (Value::Whole(number), ..) => number.to_string().into_bytes(),
        (Value::Fraction(number), Kind::Float8, Format::Binary) => number.to_be_bytes().into(),
        (Value::Fraction(number), ..) => number.to_string().into_bytes(),
    })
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
        let fields = [Field { name: "n", kind: Kind::Int4 }; 3];
        assert!(Layout::new(&fields, &[0, 1, 0]).is_ok());
        assert!(Layout::new(&fields, &[0, 1]).is_err());
        assert!(Layout::new(&fields, &[2]).is_err());
    }
}
