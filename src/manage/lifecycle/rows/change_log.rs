//! What a move puts at its source while it runs: a log of the keys of changed rows, and a gate.
//!
//! Each table with a key has its own log, written by triggers and readable by the tables' owner alone. A round deletes
//! the entries that its snapshot sees, so a transaction that commits late is found by a later round.
//!
//! The gate stops the tenant's writers that no pooler holds. Each takes an advisory lock in shared mode until it
//! commits, and fails if a sequence stands at 1. The move takes that lock, which waits for the running writers, and sets
//! the sequence. Unlike the lock, that outlasts the command; unlike a row, it shows in every snapshot. Neither step locks
//! a table, so closing the gate is quick however many tables there are, and never waits for another tenant.

use std::time::{Duration, Instant};

use postgres_protocol::escape::{escape_identifier, escape_literal};
use ring::digest::{SHA256, digest};
use tokio_postgres::error::SqlState;
use tokio_postgres::types::Oid;
use tokio_postgres::{Client, GenericClient};

use super::fence::create_functions;
use super::scope::Scope;
use super::table::{Table, list};
use super::table_lock::Attempts;
use crate::manage::lifecycle::error::{Context, Result};

/// A log's column that marks the values that a row had before it was deleted or they were changed.
pub(super) const VACATED: &str = "landlord_vacated";

/// How long to wait for readers, in all, before the remaining triggers are only disabled.
const DROP_PATIENCE: Duration = Duration::from_secs(2);

/// The triggers of the move named $1, and those that any move has left disabled.
const TRIGGERS: &str = "
    SELECT tgrelid::regclass::text AS relation, quote_ident(tgname) AS name, tgenabled <> 'D' AS enabled
    FROM pg_trigger
    WHERE tgparentid = 0 AND (starts_with(tgname, $1) OR starts_with(tgname, 'landlord_move_') AND tgenabled = 'D')";

/// The logs and the gate of the move named $1, and the functions that no trigger uses any more.
const DROPS: &str = "
    SELECT format('DROP %s landlord_fence.%I', CASE relkind WHEN 'S' THEN 'SEQUENCE' ELSE 'TABLE' END, relname)
    FROM pg_class
    WHERE relnamespace = to_regnamespace('landlord_fence') AND relkind IN ('r', 'S') AND starts_with(relname, $1)
    UNION ALL
    SELECT format('DROP FUNCTION IF EXISTS landlord_fence.%I()', proname) FROM pg_proc f
    WHERE pronamespace = to_regnamespace('landlord_fence') AND starts_with(proname, 'landlord_move_')
      AND NOT EXISTS (SELECT FROM pg_trigger WHERE tgfoid = f.oid)";

/// The `application_name` of a move's connections, and the start of the name of all that it creates.
pub(crate) fn move_session_name(scope: &Scope) -> String {
    format!("landlord_move_{}", hex::encode(&digest(&SHA256, scope.tenant_id.as_bytes()).as_ref()[..8]))
}

/// Ends what a dead or stuck move of this tenant still runs in this database, and so frees its locks.
pub(crate) async fn end_move_sessions(client: &Client, scope: &Scope) -> Result<()> {
    const END: &str = "
        SELECT pg_terminate_backend(pid) FROM pg_stat_activity
        WHERE application_name = $1 AND datname = current_database() AND usename = session_user";
    client.execute(END, &[&move_session_name(scope)]).await?;
    Ok(())
}

/// Lets the tenant's writers through, if there is a gate.
pub(crate) async fn open_gate(client: &Client, scope: &Scope) -> Result<()> {
    let gate = format!("landlord_fence.{}_gate", move_session_name(scope));
    let open = format!("SELECT setval(to_regclass('{gate}'), 0); SELECT pg_advisory_unlock_all()");
    Ok(client.batch_execute(&open).await?)
}

/// Removes the logs, the gate and their triggers. Returns the tables whose readers kept the triggers from being
/// dropped: those are disabled, and go when a change log is next removed from this database.
pub(crate) async fn remove_change_log(
    client: &mut Client,
    scope: &Scope,
    timeout: Duration,
) -> Result<Vec<String>> {
    remove(client, &move_session_name(scope), timeout).await
}

/// Removes only the triggers that moves have left disabled. Returns the tables that are still in use.
pub(crate) async fn remove_disabled_triggers(client: &mut Client, timeout: Duration) -> Result<Vec<String>> {
    const NO_MOVE: &str = "landlord_move_none";
    remove(client, NO_MOVE, timeout).await
}

async fn remove(client: &mut Client, name: &str, timeout: Duration) -> Result<Vec<String>> {
    let deadline = Instant::now() + DROP_PATIENCE;
    let mut busy = Vec::new();
    for row in client.query(&format!("SELECT DISTINCT relation FROM ({TRIGGERS}) found"), &[&name]).await? {
        let table: String = row.get(0);
        let removed = remove_triggers(client, (name, &table), deadline, timeout).await;
        if !removed.context(|| format!("cannot remove the move's triggers from {table}"))? {
            busy.push(table);
        }
    }
    // One at a time, as each takes locks.
    for row in client.query(DROPS, &[&name]).await? {
        client.batch_execute(row.get(0)).await?;
    }
    Ok(busy)
}

/// Returns whether they were dropped, rather than disabled. Either waits until no transaction runs them.
async fn remove_triggers(
    client: &mut Client,
    (name, table): (&str, &str),
    drop_by: Instant,
    timeout: Duration,
) -> Result<bool> {
    let of_table = format!("SELECT name, enabled FROM ({TRIGGERS}) found WHERE relation = $2");
    let mut attempts = Attempts::for_readers(format!("ONLY {table}"), drop_by);
    loop {
        let work = attempts.begin(client).await?;
        let (mut drop, mut disable) = (String::new(), String::new());
        for row in work.query(&of_table, &[&name, &table]).await? {
            let trigger: &str = row.get("name");
            drop += &format!("DROP TRIGGER {trigger} ON {table};");
            if row.get("enabled") {
                disable += &format!("ALTER TABLE {table} DISABLE TRIGGER {trigger};");
            }
        }
        if attempts.commit(work, &drop).await? {
            return Ok(true);
        }
        if !attempts.has_time_left() {
            Attempts::for_writers(format!("ONLY {table}"), timeout).run(client, &disable).await?;
            return Ok(false);
        }
    }
}

/// What the triggers on one table record.
pub(super) struct Logged<'a> {
    pub(super) table: &'a Table,
    /// The columns of its log. With none, the table has only the gate.
    pub(super) columns: &'a [String],
    /// The columns by which the rows of other tables are attributed to its rows.
    pub(super) referenced: &'a [String],
}

/// The change log of one move.
pub(super) struct ChangeLog {
    pub(super) name: String,
    /// Random, so that no application uses it.
    lock_key: i64,
}

impl ChangeLog {
    pub(super) fn new(scope: &Scope) -> Self {
        Self { name: move_session_name(scope), lock_key: rand::random() }
    }

    /// The name of a table's log, and of the function that writes it.
    pub(super) fn of(&self, table: Oid) -> String {
        format!("landlord_fence.{}_{table}", self.name)
    }

    fn gate(&self) -> String {
        format!("landlord_fence.{}_gate", self.name)
    }

    /// Creating a trigger waits for the table's running writers, so a snapshot taken afterwards sees every write that
    /// is not logged.
    pub(super) async fn install(
        &self,
        client: &mut Client,
        scope: &Scope,
        tables: &[Logged<'_>],
        timeout: Duration,
    ) -> Result<()> {
        remove_change_log(client, scope, timeout).await?;
        create_functions(client).await?;
        let gate = self.gate();
        let create =
            format!("CREATE SEQUENCE {gate} MINVALUE 0; {} GRANT SELECT ON {gate} TO PUBLIC", revoke(&gate));
        client.batch_execute(&create).await?;
        let gate: Oid = client.query_one(&format!("SELECT '{gate}'::regclass::oid"), &[]).await?.get(0);
        for logged in tables {
            let Logged { table, columns, .. } = logged;
            let mut sql = String::new();
            // The log comes first, since the table's writers wait from the first trigger on.
            if !columns.is_empty() {
                sql += &(self.create_log(logged) + &self.log_triggers(logged, scope));
            }
            sql += &self.gate_triggers(table, scope, gate);
            let created = Attempts::for_writers(table.only(), timeout).run(client, &sql).await;
            created.context(|| format!("cannot record the changes to {}", table.label))?;
        }
        Ok(())
    }

    /// Returns false if a writer was still running after `timeout`.
    pub(super) async fn close_gate(&self, client: &impl GenericClient, timeout: Duration) -> Result<bool> {
        let (wait, key, gate) = (timeout.as_millis().max(1), self.lock_key, self.gate());
        let close =
            format!("SET lock_timeout = {wait}; SELECT pg_advisory_lock({key}); SELECT setval('{gate}', 1)");
        match client.batch_execute(&close).await {
            Err(error) if error.code() == Some(&SqlState::LOCK_NOT_AVAILABLE) => Ok(false),
            other => Ok(other.map(|()| true)?),
        }
    }

    /// The log is unlogged, since a crash ends the move anyway. If a migration renames or retypes a column the move
    /// ends too, but until then the application's writes must not fail.
    fn create_log(&self, Logged { table, columns, .. }: &Logged<'_>) -> String {
        let log = self.of(table.oid);
        let (old, new) = (fields("OLD", columns), fields("NEW", columns));
        let body = escape_literal(&format!(
            "DECLARE
                 was {log};
                 becomes {log};
             BEGIN
                 BEGIN
                     IF TG_OP <> 'INSERT' THEN was := ROW({old}, true); END IF;
                     IF TG_OP <> 'DELETE' THEN becomes := ROW({new}, true); END IF;
                 EXCEPTION WHEN syntax_error_or_access_rule_violation OR data_exception THEN
                     RETURN NULL;
                 END;
                 IF TG_OP = 'DELETE' OR TG_OP = 'UPDATE' AND was *<> becomes THEN
                     INSERT INTO {log} SELECT (was).*;
                 END IF;
                 IF TG_OP <> 'DELETE' THEN
                     becomes.{VACATED} := false;
                     INSERT INTO {log} SELECT (becomes).*;
                 END IF;
                 RETURN NULL;
             END"
        ));
        format!(
            "CREATE UNLOGGED TABLE {log} WITH (vacuum_truncate = off) AS
                 SELECT {}, true AS {VACATED} FROM {} WITH NO DATA;
             ALTER TABLE {log} ENABLE ROW LEVEL SECURITY; {}
             CREATE OR REPLACE FUNCTION {log}() RETURNS trigger
                 LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS {body};
             REVOKE ALL ON FUNCTION {log}() FROM PUBLIC;",
            list(columns),
            table.name,
            revoke(&log)
        )
    }

    /// Where the row does not say whose it is, everybody's changes are logged. So are the keys that any row vacates, if
    /// they attribute other rows: one of the tenant's may take the key over, and those rows with it. In a table that is
    /// the tenant's alone, every row is logged, so that a round notices one that lacks its id.
    fn log_triggers(&self, Logged { table, referenced, .. }: &Logged<'_>, scope: &Scope) -> String {
        let is_logged =
            |row| if table.is_private { "true".to_owned() } else { is_tenants(row, table, scope) };
        let (old, new) = (is_logged("OLD"), is_logged("NEW"));
        let (mut update, mut delete) = (format!("{old} OR {new}"), old);
        if !referenced.is_empty() {
            let (old, new) = (fields("OLD", referenced), fields("NEW", referenced));
            update += &format!(" OR record_image_ne(ROW({old}), ROW({new}))");
            delete = "true".to_owned();
        }
        let call = format!("{}()", self.of(table.oid));
        [("insert", new), ("update", update), ("delete", delete)]
            .map(|(event, when)| self.trigger(table, event, (event, "ROW"), &when, &call))
            .concat()
    }

    /// They stop the same writes as the [fence](super::fence).
    fn gate_triggers(&self, table: &Table, scope: &Scope, gate: Oid) -> String {
        const WRITES: (&str, &str) = ("INSERT OR UPDATE OR DELETE", "ROW");
        let id = escape_literal(&scope.tenant_id);
        let tenant = format!("current_setting({}, true)", escape_literal(&scope.tenant_setting));
        let acts_as_tenant = if table.whole { "true".to_owned() } else { format!("{tenant} = {id}") };
        let function = format!("landlord_fence.pass_gate('{}', '{gate}'", self.lock_key);
        let call = format!("{function})");
        let mut sql = self.trigger(table, "truncate", ("TRUNCATE", "STATEMENT"), &acts_as_tenant, &call);
        if table.key.is_some() && !table.whole {
            sql += &self.trigger(
                table,
                "new",
                ("INSERT OR UPDATE", "ROW"),
                &is_tenants("NEW", table, scope),
                &call,
            );
            sql += &self.trigger(
                table,
                "old",
                ("UPDATE OR DELETE", "ROW"),
                &is_tenants("OLD", table, scope),
                &call,
            );
            return sql;
        }
        sql += &self.trigger(table, "tenant", WRITES, &acts_as_tenant, &call);
        if !table.whole {
            let call = format!("{function}, {})", escape_literal(&table.is_row_of(&id)));
            sql += &self.trigger(table, "parent", WRITES, &format!("coalesce({tenant}, '') = ''"), &call);
        }
        sql
    }

    /// A row trigger reaches every partition. ALWAYS takes in writers that set `session_replication_role`.
    fn trigger(
        &self,
        table: &Table,
        suffix: &str,
        (events, each): (&str, &str),
        when: &str,
        call: &str,
    ) -> String {
        let (name, table) = (format!("{}_{suffix}", self.name), &table.name);
        format!(
            "CREATE OR REPLACE TRIGGER {name} AFTER {events} ON {table} FOR EACH {each} WHEN ({when})
                 EXECUTE FUNCTION {call};
             ALTER TABLE {table} ENABLE ALWAYS TRIGGER {name};"
        )
    }
}

/// A condition on a trigger's row that holds if it may be the tenant's.
fn is_tenants(row: &str, table: &Table, scope: &Scope) -> String {
    match table.key.as_deref().filter(|_| !table.whole) {
        Some(key) => format!("{row}.{} = {}", escape_identifier(key), escape_literal(&scope.tenant_id)),
        None => "true".to_owned(),
    }
}

pub(super) fn fields(row: &str, columns: &[String]) -> String {
    columns.iter().map(|column| format!("{row}.{}", escape_identifier(column))).collect::<Vec<_>>().join(", ")
}

/// Takes back what default privileges have just granted on a new table or sequence.
fn revoke(relation: &str) -> String {
    format!(
        "DO $$ BEGIN EXECUTE (
             SELECT concat('REVOKE ALL ON {relation} FROM PUBLIC', string_agg(', ' || grantee::regrole::text, ''))
             FROM pg_class, aclexplode(relacl) WHERE oid = '{relation}'::regclass AND grantee NOT IN (0, relowner));
         END $$;"
    )
}
