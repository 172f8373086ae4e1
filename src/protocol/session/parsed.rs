//! A statement as a client parsed it, and the values that it binds.

use std::borrow::Cow;
use std::sync::{Arc, OnceLock};

use super::recent::hash;
use super::text::Text;
use crate::protocol::statement::{Effect, Operand, Scan, Verb};
use crate::protocol::wire::read::{self, Reader};

/// Where on a server a statement is kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Home {
    Unnamed,
    Cache,
    /// In the cache too, but it came as a Query that was deferred, so the client has no name for it.
    Query,
}

/// One Parse of one client.
#[derive(Debug)]
pub(super) struct Statement {
    pub(super) text: Arc<Text>,
    pub(super) home: Home,
    /// What the server made of it when the client prepared it.
    pub(super) shape: OnceLock<Shape>,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Shape {
    /// The body of the ParameterDescription.
    pub(super) parameters: Box<[u8]>,
    /// A digest of the result's column names and types.
    pub(super) columns: u64,
}

impl Shape {
    /// `row` is the body of a RowDescription. Table ids are left out, as PostgreSQL leaves them out.
    pub(super) fn new(parameters: Box<[u8]>, row: &[u8]) -> Self {
        let mut reader = Reader(row.get(2..).unwrap_or_default());
        let mut kept = Vec::new();
        while let (Some(name), Some(numbers)) = (reader.cstr(), reader.take(18)) {
            kept.extend([name, &numbers[6..16]].concat());
        }
        Self { parameters, columns: hash(&kept) }
    }
}

impl Statement {
    pub(super) fn new(text: Arc<Text>, home: Home) -> Arc<Self> {
        Arc::new(Self { text, home, shape: OnceLock::new() })
    }

    /// `description` is the body of the ParameterDescription of an unnamed statement, whose result is never compared.
    pub(super) fn learn_types(&self, description: &[u8]) {
        self.shape.get_or_init(|| Shape::new(description.into(), &[]));
    }

    pub(super) fn scan(&self) -> &Scan {
        &self.text.analysis.scan
    }

    pub(super) fn arguments<'a>(&'a self, bound: &'a [u8]) -> Arguments<'a> {
        Arguments { bound, types: self.parameter_types() }
    }

    /// The name of the prepared statement that this one executes, if any.
    pub(super) fn executed_name(&self) -> Option<&[u8]> {
        self.scan().effects.iter().find_map(|located| match &located.effect {
            Effect::Names(Verb::Execute, name) => Some(&name[..]),
            _ => None,
        })
    }

    /// The count and ids of the parameter types: as the server settled them, or else as the client gave them.
    pub(super) fn parameter_types(&self) -> &[u8] {
        self.shape.get().map_or(&self.text.types, |shape| &shape.parameters)
    }
}

/// The parameters of a Bind, or none for a Query.
#[derive(Clone, Copy, Default)]
pub(super) struct Arguments<'a> {
    /// What follows the names in the Bind.
    pub(super) bound: &'a [u8],
    /// The count and ids of the parameter types.
    pub(super) types: &'a [u8],
}

impl<'a> Arguments<'a> {
    /// An operand as text. NULL reads as empty.
    pub(super) fn resolve(self, operand: &'a Operand) -> Option<Cow<'a, [u8]>> {
        let number = match operand {
            Operand::Constant(text) => return Some(text.into()),
            Operand::Parameter(number) => *number,
            Operand::Computed => return None,
        };
        let Some(value) = read::parameter(self.bound, number)? else { return Some(Cow::Borrowed(b"")) };
        if !read::is_binary(self.bound, number) {
            return Some(value.into());
        }
        let mut types = read::Reader(self.types.get(2 + 4 * usize::from(number - 1)..).unwrap_or_default());
        let text = match (types.i32(), value.len()) {
            (Some(21), 2) => i16::from_be_bytes(value.try_into().ok()?).to_string(),
            (Some(23), 4) => i32::from_be_bytes(value.try_into().ok()?).to_string(),
            (Some(20), 8) => i64::from_be_bytes(value.try_into().ok()?).to_string(),
            (Some(2950), 16) => {
                [0..4, 4..6, 6..8, 8..10, 10..16].map(|part| hex::encode(&value[part])).join("-")
            }
            _ => return Some(value.into()),
        };
        Some(text.into_bytes().into())
    }
}
