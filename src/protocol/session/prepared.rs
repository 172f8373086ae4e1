//! A client's prepared statements, as the client knows them.

use std::hash::BuildHasher;
use std::sync::{Arc, LazyLock, OnceLock};

use foldhash::HashMap;

use crate::protocol::statement::{self, Dialect, Scan};
use crate::protocol::wire::read::Reader;
use crate::protocol::wire::{PgError, SqlState};

pub(super) fn hash(bytes: &[u8]) -> u64 {
    static HASHER: LazyLock<foldhash::quality::RandomState> = LazyLock::new(Default::default);
    HASHER.hash_one(bytes)
}

/// A bound on a collection of statements.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Budget {
    pub(crate) count: usize,
    pub(crate) bytes: usize,
}

/// Where on a server a statement is kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Home {
    Unnamed,
    Cache,
    /// In the cache too, but it came as a Query that was held back, so the client has no name for it.
    Query,
}

/// One Parse of one client.
#[derive(Debug)]
pub(super) struct Statement {
    /// The text, its terminator, and the parameter types that the client gave.
    pub(super) definition: Box<[u8]>,
    pub(super) hash: u64,
    pub(super) home: Home,
    pub(super) scan: Scan,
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

pub(super) fn text_of(definition: &[u8]) -> &[u8] {
    Reader(definition).cstr().unwrap_or_default()
}

impl Statement {
    pub(super) fn new(definition: &[u8], home: Home, dialect: Dialect) -> Arc<Self> {
        let scan = statement::scan(text_of(definition), dialect);
        Arc::new(Self {
            definition: definition.into(),
            hash: hash(definition),
            home,
            scan,
            shape: OnceLock::new(),
        })
    }

    /// `description` is the body of the ParameterDescription of an unnamed statement, whose result is never compared.
    pub(super) fn learn_types(&self, description: &[u8]) {
        self.shape.get_or_init(|| Shape::new(description.into(), &[]));
    }

    pub(super) fn text(&self) -> &[u8] {
        text_of(&self.definition)
    }

    /// The count and ids of the parameter types: as the server settled them, or else as the client gave them.
    pub(super) fn parameter_types(&self) -> &[u8] {
        let given = || self.definition.get(self.text().len() + 1..).unwrap_or_default();
        self.shape.get().map_or_else(given, |shape| &shape.parameters)
    }
}

/// The client's named statements.
#[derive(Default)]
pub(super) struct Names {
    statements: HashMap<Box<[u8]>, Arc<Statement>>,
    bytes: usize,
}

impl Names {
    pub(super) fn get(&self, name: &[u8]) -> Option<&Arc<Statement>> {
        self.statements.get(name)
    }

    /// Whether a new statement may take this name.
    pub(super) fn admit(&self, name: &[u8], definition: &[u8], budget: Budget) -> Result<(), PgError> {
        if self.statements.contains_key(name) {
            let message = format!("prepared statement \"{}\" already exists", String::from_utf8_lossy(name));
            return Err(PgError::new(SqlState::DUPLICATE_STATEMENT, message));
        }
        if self.statements.len() >= budget.count || self.bytes + definition.len() > budget.bytes {
            let message = format!(
                "a client may have {} prepared statements of {} bytes in all",
                budget.count, budget.bytes
            );
            let hint = "Close the statements that are no longer needed.";
            return Err(PgError::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message).with_hint(hint));
        }
        Ok(())
    }

    pub(super) fn insert(&mut self, name: Box<[u8]>, statement: Arc<Statement>) {
        self.remove(&name);
        self.bytes += statement.definition.len();
        self.statements.insert(name, statement);
    }

    pub(super) fn remove(&mut self, name: &[u8]) -> Option<(Box<[u8]>, Arc<Statement>)> {
        let removed = self.statements.remove_entry(name)?;
        self.bytes -= removed.1.definition.len();
        Some(removed)
    }
}
