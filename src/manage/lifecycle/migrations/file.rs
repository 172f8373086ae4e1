//! A migration's SQL file.

use std::path::Path;

use ring::digest::{SHA256, digest};

use crate::manage::lifecycle::error::{Result, refuse};
use crate::manage::lifecycle::sql_file::{SqlFile, read_sql};
use crate::protocol::statement::{Dialect, FileStatement, Lexer};

const DIRECTIVE: &str = "landlord:no-transaction";

pub(super) const NO_TRANSACTION_ADVICE: &str =
    "to commit each statement by itself, put the line `-- landlord:no-transaction` at the top of the file";

pub(crate) struct MigrationFile {
    pub(super) sql: SqlFile,
    pub(crate) text: String,
    pub(crate) checksum: String,
    /// False if it has the directive.
    pub(crate) is_transaction: bool,
}

pub(crate) fn checksum(bytes: &[u8]) -> String {
    hex::encode(digest(&SHA256, bytes))
}

impl MigrationFile {
    pub(crate) fn read(path: &Path) -> Result<Self> {
        Self::parse(path.display().to_string(), read_sql(path)?)
    }

    pub(super) fn parse(name: String, text: String) -> Result<Self> {
        if text.contains('\0') {
            refuse!("{name} has a zero byte; save it as UTF-8");
        }
        let sql = SqlFile::parse(name, &text)?;
        let name = &sql.name;
        let Some(first) = sql.statements.first() else { refuse!("{name} has no statements") };
        let is_directive = |line: &str| {
            line.trim().strip_prefix("--").is_some_and(|rest| rest.trim().eq_ignore_ascii_case(DIRECTIVE))
        };
        let is_transaction =
            !text.lines().take(first.line).flat_map(|line| line.split('\r')).any(is_directive);
        if is_transaction && let Some(found) = sql.statements.iter().find(|it| forbids_transaction(it)) {
            refuse!("{name}: line {}: this cannot run in a transaction; {NO_TRANSACTION_ADVICE}", found.line);
        }
        if !is_transaction && let Some(line) = sql.first_block {
            refuse!(
                "{name}: line {line}: with {DIRECTIVE} there can be no BEGIN; make this a migration of its own"
            );
        }
        Ok(Self { checksum: checksum(text.trim().as_bytes()), sql, text, is_transaction })
    }

    /// How many statements the two files begin with alike.
    pub(crate) fn common_start(&self, other: &Self) -> usize {
        let pairs = self.sql.statements.iter().zip(&other.sql.statements);
        pairs
            .take_while(|(one, other)| one.text.trim() == other.text.trim() && one.kind == other.kind)
            .count()
    }

    /// The client cannot see into a DO block, so any mention counts.
    pub(super) fn may_revoke(&self) -> bool {
        self.text.to_ascii_lowercase().contains("revoke")
    }
}

fn lexer(statement: &FileStatement) -> Lexer<'_> {
    Lexer::new(statement.text.as_bytes(), Dialect::default())
}

pub(super) fn starts_with_any(statement: &FileStatement, words: &[&str]) -> bool {
    lexer(statement).next().is_some_and(|token| words.iter().any(|word| token.is(word)))
}

pub(super) fn has_word(statement: &FileStatement, word: &str) -> bool {
    lexer(statement).any(|token| token.is(word))
}

pub(super) fn is_concurrent(statement: &FileStatement) -> bool {
    starts_with_any(statement, &["create", "drop", "reindex", "alter"]) && has_word(statement, "concurrently")
}

/// The common cases. The server tells of the others.
fn forbids_transaction(statement: &FileStatement) -> bool {
    is_concurrent(statement) || starts_with_any(statement, &["vacuum"])
}
