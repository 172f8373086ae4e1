//! The `--sql` file, which takes effect whole, in one transaction and in the tenant's own place, or not at all.

use std::collections::BTreeSet;
use std::path::Path;
use std::pin::pin;

use bytes::Bytes;
use futures_util::SinkExt;
use tokio_postgres::Client;
use tokio_postgres::error::{ErrorPosition, SqlState};

use super::error::{Context, Error, Result, refuse};
use crate::config::read_text;
use crate::protocol::statement::{FileStatement, FileStatementKind as Kind, split_file};

/// The psql commands that make no difference here. pg_dump writes the first two.
const IGNORED_COMMANDS: [&[&str]; 5] =
    [&["\\restrict"], &["\\unrestrict"], &["\\echo"], &["\\timing"], &["\\set", "ON_ERROR_STOP"]];

pub(super) struct SqlFile {
    pub(super) name: String,
    /// Without the file's own BEGIN and COMMIT.
    pub(super) statements: Vec<FileStatement>,
    /// The line of its first BEGIN.
    pub(super) first_block: Option<usize>,
}

/// Each schema's name with a checksum of its contents. `None` stands for the database as a whole.
type Checksums = BTreeSet<(Option<String>, String)>;

impl SqlFile {
    pub(super) fn read(path: &Path) -> Result<Self> {
        let file = Self::parse(path.display().to_string(), &read_sql(path)?)?;
        if file.statements.is_empty() {
            refuse!("{} has no statements; leave out --sql if there are no tables to make", file.name);
        }
        Ok(file)
    }

    pub(super) fn parse(name: String, text: &str) -> Result<Self> {
        let (mut statements, mut open_block, mut first_block) = (Vec::new(), None, None);
        for statement in split_file(text) {
            let (line, words) = (statement.line, || statement.text.split_whitespace());
            match statement.kind {
                Kind::Begin => (open_block, first_block) = (Some(line), first_block.or(Some(line))),
                Kind::Commit => open_block = None,
                Kind::Abandon => {
                    refuse!(
                        "{name}: line {line}: the file runs as one transaction, which this would end; remove it"
                    )
                }
                Kind::PsqlCommand => {
                    if !IGNORED_COMMANDS
                        .iter()
                        .any(|known| words().take(known.len()).eq(known.iter().copied()))
                    {
                        let command = words().next().unwrap_or_default();
                        refuse!("{name}: line {line}: {command} is a psql command; write plain SQL");
                    }
                }
                Kind::CopyIn(None) => {
                    refuse!("{name}: line {line}: no line with \\. ends the rows of this COPY")
                }
                _ => statements.push(statement),
            }
        }
        if let Some(line) = open_block {
            refuse!("{name}: line {line}: this transaction has no COMMIT; is the file cut short?");
        }
        Ok(Self { name, statements, first_block })
    }

    /// Runs in the client's open transaction. `grants` gives the SQL to run on each schema that the file creates,
    /// which it does at once, so that a REVOKE in the file has the last word.
    pub(super) async fn run_in_database(
        &self,
        client: &Client,
        grants: impl Fn(&str) -> String,
    ) -> Result<()> {
        for part in
            self.statements.split_inclusive(|statement| matches!(statement.kind, Kind::CreateSchema { .. }))
        {
            self.run(part, client, None).await?;
            if let Some(FileStatement { kind: Kind::CreateSchema { name, .. }, .. }) = part.last() {
                client.batch_execute(&grants(name)).await?;
            }
        }
        self.check_deferred(client).await
    }

    /// Runs in the client's open transaction, which must be REPEATABLE READ. Fails if it has changed anything
    /// outside the schema `own`.
    pub(super) async fn run_in_schema(&self, client: &Client, own: &str) -> Result<()> {
        let before = checksums(client, own).await?;
        client.batch_execute("SAVEPOINT landlord_sql_file").await?;
        self.run(&self.statements, client, Some(own)).await?;
        self.check_deferred(client).await?;
        if let Some((changed, _)) = before.symmetric_difference(&checksums(client, own).await?).next() {
            let line = self.line_of_change(client, own, &before).await;
            refuse!(
                "{}: {}this changes {}, and the tenant's schema is {own}; write names without a schema, and leave \
                 search_path alone (pg_dump does neither), and make changes to shared objects separately",
                self.name,
                line.map(|line| format!("line {line}: ")).unwrap_or_default(),
                changed.as_ref().map_or("the whole database".into(), |name| format!("schema {name}")),
            );
        }
        if is_empty(client, Some(own)).await? {
            refuse!("{} makes nothing in schema {own}; write names without a schema", self.name);
        }
        Ok(())
    }

    /// Finds by bisection the statement that changes something outside `own`. Taking the checksums after
    /// every statement would be slow in a database with many tables.
    async fn line_of_change(&self, client: &Client, own: &str, before: &Checksums) -> Result<usize> {
        let (mut harmless, mut harmful) = (0, self.statements.len());
        while harmful - harmless > 1 {
            let count = harmless.midpoint(harmful);
            client.batch_execute("ROLLBACK TO landlord_sql_file").await?;
            self.run(&self.statements[..count], client, Some(own)).await?;
            if checksums(client, own).await? == *before {
                harmless = count;
            } else {
                harmful = count;
            }
        }
        Ok(self.statements[harmless].line)
    }

    async fn run(&self, statements: &[FileStatement], client: &Client, schema: Option<&str>) -> Result<()> {
        let who = client.prepare("SELECT current_user").await?;
        let owner: String = client.query_one(&who, &[]).await?.get(0);
        for statement in statements {
            if matches!(&statement.kind, Kind::CreateSchema { name, is_bare: true } if Some(&**name) == schema)
            {
                continue;
            }
            execute(client, statement).await.map_err(|error| self.failure(statement, error))?;
            let role = client.query_one(&who, &[]).await.map_err(|error| self.failure(statement, error))?;
            self.ensure_role(statement, role.get(0), &owner)?;
        }
        Ok(())
    }

    /// The server role's grants are the owner's default privileges, which another role's tables would lack.
    pub(super) fn ensure_role(&self, after: &FileStatement, role: &str, owner: &str) -> Result<()> {
        if role != owner {
            let (name, line) = (&self.name, after.line);
            refuse!(
                "{name}: line {line}: this changes the role, and the file must run as {owner}; remove it"
            );
        }
        Ok(())
    }

    async fn check_deferred(&self, client: &Client) -> Result<()> {
        let checked = client.batch_execute("SET CONSTRAINTS ALL IMMEDIATE").await;
        checked.context(|| format!("{}: a deferred constraint fails at the end of the file", self.name))
    }

    pub(super) fn failure(&self, statement: &FileStatement, error: tokio_postgres::Error) -> Error {
        let position = match error.as_db_error().and_then(|error| error.position()) {
            Some(ErrorPosition::Original(position)) => (*position as usize).saturating_sub(1),
            _ => 0,
        };
        let line = statement.line + statement.text.chars().take(position).filter(|&c| c == '\n').count();
        let mut doing = format!("{}: line {line}", self.name);
        if error.code() == Some(&SqlState::ACTIVE_SQL_TRANSACTION) {
            doing += ": the file runs as one transaction";
        }
        match error.as_db_error() {
            Some(refusal) => Error::Refused(format!("{doing}: {refusal}")),
            None => Error::While { doing, source: error.into() },
        }
    }

    /// For a place that has tables already, where the file will not run: refuses if it would have added one.
    pub(super) async fn ensure_tables_exist(&self, client: &Client, own: Option<&str>) -> Result<()> {
        const EXISTS: &str = "
            SELECT FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
            WHERE relname = $2::text AND nspname = coalesce($1::text, nspname)";
        let lasting =
            self.statements.iter().rev().take_while(|statement| statement.kind != Kind::DropOrRename);
        for FileStatement { line, kind, .. } in lasting {
            if let Kind::CreateTable { schema, name } = kind
                && client.query(EXISTS, &[&own.or(schema.as_deref()), name]).await?.is_empty()
            {
                refuse!(
                    "it exists and is not empty, so {} cannot run, yet it lacks the table {name} of line {line}; \
                     add what is missing, or leave out --sql to use it as it is",
                    self.name
                );
            }
        }
        Ok(())
    }
}

pub(super) fn read_sql(path: &Path) -> Result<String> {
    let text = read_text(path).context(|| format!("cannot read {}", path.display()))?;
    // Among plain line endings, a CRLF is part of a value.
    let has_only_crlf = text.matches('\n').count() == text.matches("\r\n").count();
    Ok(if has_only_crlf { text.replace("\r\n", "\n") } else { text })
}

/// Uses the extended protocol, in which the server refuses two statements that were taken for one.
pub(super) async fn execute(
    client: &Client,
    statement: &FileStatement,
) -> std::result::Result<u64, tokio_postgres::Error> {
    let Kind::CopyIn(Some(rows)) = &statement.kind else {
        return client.execute(&*statement.text, &[]).await;
    };
    let mut sink = pin!(client.copy_in(&*statement.text).await?);
    sink.send(Bytes::from(rows.clone())).await?;
    sink.finish().await
}

async fn checksums(client: &Client, own: &str) -> Result<Checksums> {
    let rows = client.query(include_str!("../../../sql/schema_checksums.sql"), &[&own]).await?;
    Ok(rows.iter().map(|row| (row.get(0), row.get(1))).collect())
}

/// Whether the schema, or with none the database, has no table, type or function but those of extensions.
pub(super) async fn is_empty(client: &Client, schema: Option<&str>) -> Result<bool> {
    const IS_EMPTY: &str = "
        SELECT NOT EXISTS (
            SELECT FROM pg_depend d JOIN pg_namespace n ON n.oid = d.refobjid
            WHERE d.refclassid = 'pg_namespace'::regclass
                AND d.classid IN ('pg_class'::regclass, 'pg_type'::regclass, 'pg_proc'::regclass)
                AND coalesce(nspname = $1::text, nspname !~ '^(pg_|information_schema$|landlord$|landlord_migrations$)')
                AND NOT EXISTS (SELECT FROM pg_depend e
                                WHERE (e.classid, e.objid, e.deptype) = (d.classid, d.objid, 'e')))";
    Ok(client.query_one(IS_EMPTY, &[&schema]).await?.get(0))
}
