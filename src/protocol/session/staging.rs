//! COPY FROM into a table with row security, which PostgreSQL refuses, as three statements that it accepts.
//!
//! The first makes a temporary table, the *stage*. The second is the client's COPY, aimed at the stage. The third
//! inserts from there and drops it, so policies, defaults and triggers apply as they do to any INSERT.
//!
//! Where the model cannot tell whether the table has row security, the server decides: the COPY keeps the table's
//! own name, and the first statement hides the table behind a stage of that name only if it has to.

use std::ops::Range;

use memchr::memmem;

use super::analysis::Classifier;
use crate::protocol::model::RowSecurity;
use crate::protocol::statement::{CopyFrom, Dialect, Lexer, Token};
use crate::protocol::wire::SqlState;

/// No application's table has this name, so the stage hides none from a trigger.
const STAGE: &str = "landlord_copy_7c1f0e5a";
/// Opens the notice that tells how many rows were inserted, which triggers can make fewer than were sent.
pub(super) const INSERTED: &str = "landlord: inserted ";

/// Which of the three a statement is.
#[derive(Clone, PartialEq, Eq)]
pub(super) enum CopyStep {
    Stage,
    /// With the name of the client's table.
    Load(Box<[u8]>),
    Insert,
}

pub(super) struct StagedCopy {
    pub stage: String,
    /// The bytes of the COPY that are replaced, and by what.
    pub target: (Range<usize>, String),
    pub load: CopyStep,
    pub insert: String,
    pub is_from_client: bool,
}

/// Text of the client's as an SQL expression.
fn expression(text: &[u8]) -> String {
    let hex = hex::encode(text);
    format!("pg_catalog.convert_from(pg_catalog.decode('{hex}', 'hex'), pg_catalog.pg_client_encoding())")
}

/// The same for a list, where only `pg_catalog` is searched.
fn array(texts: &[&[u8]]) -> String {
    let list = texts.iter().map(hex::encode).collect::<Vec<_>>().join(",");
    format!(
        "ARRAY(SELECT convert_from(decode(hex, 'hex'), pg_client_encoding()) FROM unnest('{{{list}}}'::text[]) AS hex)"
    )
}

fn identifier(written: &[u8], dialect: Dialect) -> Vec<u8> {
    Lexer::new(written, dialect).next().and_then(Token::identifier).unwrap_or_default()
}

/// A statement that fails with this message, which has no quote in it.
pub(super) fn failing(code: SqlState, message: &str) -> String {
    format!("DO $$BEGIN RAISE SQLSTATE '{}' USING MESSAGE = '{message}'; END$$", code.0)
}

impl StagedCopy {
    /// `None` if the statement can go to the server as it is.
    pub(super) fn plan(statement: &[u8], dialect: Dialect, classifier: Classifier<'_>) -> Option<Self> {
        let (copy, is_current) = (CopyFrom::read(statement, dialect)?, classifier.is_current());
        let security =
            classifier.schema.model.row_security((&copy.table, dialect), &classifier.viewer, is_current);
        let is_certain = security == RowSecurity::Applies && is_current;
        if security == RowSecurity::DoesNotApply || copy.freezes && !is_certain {
            return None;
        }
        let written = &statement[copy.name_span.clone()];
        let name = identifier(written, dialect);
        // A condition may qualify its columns by the table's name.
        let keeps_name = security == RowSecurity::Unknown
            || copy.condition.iter().any(|word| identifier(word, dialect) == name);
        let own_name = format!("pg_temp.{STAGE}");
        let (target, copied_into) = if keeps_name {
            ((copy.table_span.start..copy.name_span.start, " ".to_owned()), written)
        } else {
            // A quoted name needs no space before or after it.
            ((copy.table_span.clone(), format!(" {own_name} ")), own_name.as_bytes())
        };
        let fill = |template: &str| {
            template.trim_end().replace("{stage}", STAGE).replace("{table}", &expression(&copy.table))
        };
        let stage = if copy.freezes {
            let message = "COPY FREEZE is not possible into a table with row-level security";
            failing(SqlState::FEATURE_NOT_SUPPORTED, message)
        } else {
            fill(include_str!("../../../sql/copy_stage.sql"))
                .replace("{copied_into}", &expression(copied_into))
                .replace("{marks_defaults}", &copy.marks_defaults.to_string())
                .replace("{listed}", &array(&copy.columns))
                .replace("{in_condition}", &array(&copy.condition))
        };
        let insert = fill(include_str!("../../../sql/copy_insert.sql")).replace("{inserted}", INSERTED);
        let (load, is_from_client) = (CopyStep::Load(name.into()), copy.is_from_client);
        Some(Self { stage, target, load, insert, is_from_client })
    }
}

impl CopyStep {
    /// One field of this step's error or notice, as the client's own COPY would have it. `None` drops the field.
    pub(super) fn disguise(&self, kind: u8, value: &[u8]) -> Option<Vec<u8>> {
        let stage = memmem::find(value, STAGE.as_bytes());
        match (self, kind) {
            (Self::Load(table), _) => Some(match stage {
                Some(at) => [&value[..at], table, &value[at + STAGE.len()..]].concat(),
                None => value.to_vec(),
            }),
            // The internal query, the position in it, and the context.
            (Self::Stage, b'q' | b'p' | b'W') => None,
            // The context ends with our INSERT and our block. The lines before those are a trigger's.
            (Self::Insert, b'W') => {
                let end = memchr::memrchr(b'\n', &value[..stage.unwrap_or(value.len())])?;
                Some(value[..end].to_vec())
            }
            _ => Some(value.to_vec()),
        }
    }
}
