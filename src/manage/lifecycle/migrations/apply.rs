//! Applying a SQL file to one place, exactly once.
//!
//! Statements run with `row_security` off, so one that a policy would filter fails and does not miss rows. FORCE is
//! then lifted from that table and the statement runs again. It is back before the commit, so nobody sees it gone.

use tokio_postgres::SimpleQueryMessage;
use tokio_postgres::error::SqlState;
use tokio_postgres::types::Oid;

use super::file::{MigrationFile, NO_TRANSACTION_ADVICE, has_word, is_concurrent, starts_with_any};
use super::place::Place;
use super::retry::Failure;
use super::session::{Progress, Session};
use crate::manage::lifecycle::Error;
use crate::manage::lifecycle::sql_file::execute;
use crate::protocol::statement::{FileStatement, FileStatementKind};
use crate::util::with_causes;

type Result<T> = std::result::Result<T, Failure>;

/// A concurrent command waits for every older transaction, but nobody waits behind it.
const CONCURRENT_LOCK_TIMEOUT: &str = "10min";

struct Run<'r> {
    session: &'r mut Session,
    place: &'r Place<'r>,
    name: &'r str,
    file: &'r MigrationFile,
    /// The tables whose FORCE ROW LEVEL SECURITY the open transaction has lifted.
    lifted: Vec<Oid>,
}

/// How a statement fared in a transaction.
#[derive(PartialEq, Eq)]
enum Ran {
    Inside,
    NeedsNoTransaction,
}

/// The session must have entered the place. Returns the new relations.
pub(crate) async fn apply(
    session: &mut Session,
    place: &Place<'_>,
    name: &str,
    file: &MigrationFile,
) -> Result<Vec<Oid>> {
    if file.is_transaction {
        session.client.batch_execute("BEGIN").await?;
    }
    let progress = session.begin(place, name, &file.checksum).await?;
    if progress.checksum != file.checksum {
        let reason = format!("another file was applied here as `{name}`, at least in part; use a new name");
        return Err(Error::Refused(reason).into());
    }
    let mut new = Vec::new();
    if !progress.is_done {
        session.set_search_path(place).await?;
        let mut run = Run { session: &mut *session, place, name, file, lifted: Vec::new() };
        if file.is_transaction {
            run.whole(&progress).await?
        } else {
            run.stepwise(&progress).await?
        }
        new = session.finish((place, name), &progress, file.may_revoke()).await?;
    }
    if file.is_transaction {
        session.client.batch_execute("COMMIT").await?;
    }
    Ok(new)
}

impl Run<'_> {
    async fn whole(&mut self, progress: &Progress) -> Result<()> {
        let file = self.file;
        for statement in &file.sql.statements {
            self.statement(statement).await?;
        }
        self.prepare_commit(progress).await
    }

    /// Each statement commits with the count of those that are done, if it can be in a transaction at all.
    async fn stepwise(&mut self, progress: &Progress) -> Result<()> {
        let (file, key) = (self.file, (self.place, self.name));
        let mut done = progress.statements;
        if let Some(before) = &progress.indexes {
            let has_ended =
                self.settle(before).await? && file.sql.statements.get(done).is_some_and(is_concurrent);
            done += usize::from(has_ended);
            self.session.advance(key, done, None).await?;
        }
        for (index, statement) in file.sql.statements.iter().enumerate() {
            // The settings went with the connection of the earlier run.
            if index < done && !starts_with_any(statement, &["set", "reset"]) {
                continue;
            }
            self.session.client.batch_execute("BEGIN").await?;
            if self.statement(statement).await? == Ran::Inside {
                self.prepare_commit(progress).await?;
                self.session.advance(key, done.max(index + 1), None).await?;
                self.session.client.batch_execute("COMMIT").await?;
            } else {
                self.session.client.batch_execute("ROLLBACK; SET row_security = off").await?;
                self.lifted.clear();
                self.outside_transaction(index, statement).await?;
            }
        }
        Ok(self.session.client.batch_execute("SET search_path = pg_catalog").await?)
    }

    async fn outside_transaction(&mut self, index: usize, statement: &FileStatement) -> Result<()> {
        const SET: &str = "SELECT pg_catalog.set_config('lock_timeout', $1, false)";
        let key = (self.place, self.name);
        let before = <[_; 2]>::from(self.session.indexes(self.place).await?).concat();
        self.session.advance(key, index, Some(&before)).await?;
        let usual: String = self.session.client.query_one("SHOW lock_timeout", &[]).await?.get(0);
        if is_concurrent(statement) {
            self.session.query(SET, &[&CONCURRENT_LOCK_TIMEOUT]).await?;
        }
        if let Err(error) = execute(&self.session.client, statement).await {
            // An index that is not valid costs every write, and if unique refuses some. The next run tries again.
            if is_concurrent(statement) && matches!(self.settle(&before).await, Ok(false)) {
                self.session.advance(key, index, None).await?;
            }
            return Err(self.failure(statement, error));
        }
        self.session.query(SET, &[&usual]).await?;
        Ok(self.session.advance(key, index + 1, None).await?)
    }

    /// Drops the unfinished indexes that an interrupted statement has left, which IF NOT EXISTS would take for good.
    /// Returns whether the valid ones show that it came to its end.
    async fn settle(&mut self, before: &[Oid]) -> Result<bool> {
        const DROPS: &str = "SELECT format('DROP INDEX CONCURRENTLY %s', unnest($1::oid[])::regclass)";
        let (valid, invalid) = self.session.indexes(self.place).await?;
        let is_one_gone = before.iter().any(|oid| !valid.contains(oid) && !invalid.contains(oid));
        let left: Vec<Oid> = invalid.into_iter().filter(|oid| !before.contains(oid)).collect();
        for row in self.session.query(DROPS, &[&left]).await? {
            self.session.run_each(&[row]).await?;
        }
        Ok(left.is_empty() && (is_one_gone || valid.iter().any(|oid| !before.contains(oid))))
    }

    /// Runs in the open transaction.
    async fn statement(&mut self, statement: &FileStatement) -> Result<Ran> {
        const BEFORE: &str = "SET LOCAL row_security = off; SAVEPOINT landlord_statement";
        // Our savepoint would take the file's own along when it is released.
        if starts_with_any(statement, &["savepoint", "release", "rollback"]) {
            let ran = execute(&self.session.client, statement).await;
            return ran.map(|_| Ran::Inside).map_err(|error| self.failure(statement, error));
        }
        // The file has the last word on a table's row security.
        if has_word(statement, "security") {
            self.restore_force().await?;
        }
        self.session.client.batch_execute(BEFORE).await?;
        while let Err(error) = execute(&self.session.client, statement).await {
            if needs_no_transaction(&error) && !self.file.is_transaction {
                return Ok(Ran::NeedsNoTransaction);
            }
            let Some(message) = row_security_message(&error) else {
                return Err(self.failure(statement, error));
            };
            self.session
                .client
                .batch_execute("ROLLBACK TO landlord_statement; RELEASE landlord_statement")
                .await?;
            let tables = self.session.forced_tables(self.place, message).await?;
            if tables.is_empty() {
                return Err(self.failure(statement, error));
            }
            self.alter_force("NO FORCE", &tables).await?;
            self.lifted.extend(tables);
            self.session.client.batch_execute(BEFORE).await?;
        }
        for message in
            self.session.client.simple_query("RELEASE landlord_statement; SELECT current_user").await?
        {
            if let SimpleQueryMessage::Row(row) = message {
                self.file.sql.ensure_role(statement, row.get(0).unwrap_or_default(), &self.session.owner)?;
            }
        }
        Ok(Ran::Inside)
    }

    async fn prepare_commit(&mut self, progress: &Progress) -> Result<()> {
        // Deferred triggers are the file's work too, and a table that has one pending cannot be altered.
        let line = self.file.sql.statements.last().map_or(1, |last| last.line);
        let text = "SET CONSTRAINTS ALL IMMEDIATE".to_owned();
        self.statement(&FileStatement { line, text, kind: FileStatementKind::Other }).await?;
        self.session.client.batch_execute("SET LOCAL search_path = pg_catalog").await?;
        self.restore_force().await?;
        Ok(self.session.ensure_confined(self.place, progress).await?)
    }

    async fn restore_force(&mut self) -> Result<()> {
        let tables = std::mem::take(&mut self.lifted);
        if tables.is_empty() { Ok(()) } else { self.alter_force("FORCE", &tables).await }
    }

    async fn alter_force(&mut self, force: &str, tables: &[Oid]) -> Result<()> {
        const ALTER: &str = "
            SELECT format('SET LOCAL landlord.past_guard = on; ALTER TABLE ONLY %s %s ROW LEVEL SECURITY;
                           SET LOCAL landlord.past_guard = off', oid::regclass, $1::text)
            FROM pg_catalog.pg_class WHERE oid = ANY ($2)";
        let rows = self.session.query(ALTER, &[&force, &tables]).await?;
        Ok(self.session.run_each(&rows).await?)
    }

    fn failure(&self, statement: &FileStatement, error: tokio_postgres::Error) -> Failure {
        let advice = match row_security_message(&error) {
            Some(_) => Some("row security would hide rows from it; give the role in owner_url BYPASSRLS"),
            None if !self.file.is_transaction => None,
            None if error.code() == Some(&SqlState::UNSAFE_NEW_ENUM_VALUE_USAGE) => {
                Some(NO_TRANSACTION_ADVICE)
            }
            None => needs_no_transaction(&error).then_some(NO_TRANSACTION_ADVICE),
        };
        Failure::of(error, |error| {
            let error = self.file.sql.failure(statement, error);
            match advice {
                Some(advice) => Error::Refused(format!("{}\n{advice}", with_causes(&error))),
                None => error,
            }
        })
    }
}

fn needs_no_transaction(error: &tokio_postgres::Error) -> bool {
    matches!(
        error.code(),
        Some(&SqlState::ACTIVE_SQL_TRANSACTION | &SqlState::INVALID_TRANSACTION_TERMINATION)
    )
}

/// The message, if the error is that a policy would have applied.
fn row_security_message(error: &tokio_postgres::Error) -> Option<&str> {
    error
        .as_db_error()
        .filter(|error| error.routine() == Some("check_enable_rls"))
        .map(|error| error.message())
}
