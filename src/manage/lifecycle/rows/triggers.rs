//! Keeping the application's triggers and rules from firing for rows that are only being moved.
//!
//! `session_replication_role` does that without a lock, but few roles may set it. The table's owner can always
//! disable them inside a transaction and enable them again before it commits. No other session ever finds
//! them disabled, but other tenants' writes to the table wait for that transaction.

use std::time::{Duration, Instant};

use tokio_postgres::error::SqlState;
use tokio_postgres::types::Oid;
use tokio_postgres::{GenericClient, Transaction};

use super::table_lock::RETRY_AFTER;
use crate::manage::lifecycle::error::{Result, refuse};

/// Other tenants' writes queue behind our request for a table's lock, so we ask only briefly.
const LOCK_TIMEOUT: &str = "50ms";
const GIVE_UP_AFTER: Duration = Duration::from_secs(60);

const REPLICA: &str = "SET LOCAL session_replication_role = replica";

/// The enabled triggers and rules, on the tables $1 and their partitions, that the `Suppress` $2 is about.
/// ON DELETE SET NULL runs an UPDATE, which fires statement triggers and rules even if it finds no row.
const TRIGGERS_AND_RULES: &str = "
    SELECT c.oid::regclass::text, kind || ' ' || quote_ident(name), enabled::text, pg_has_role(c.relowner, 'USAGE')
    FROM (SELECT tgrelid, 'TRIGGER', tgname, tgenabled FROM pg_trigger JOIN pg_proc f ON f.oid = tgfoid
          WHERE NOT tgisinternal AND f.pronamespace IS DISTINCT FROM to_regnamespace('landlord_fence')
            AND CASE $2::text WHEN 'inserts' THEN tgtype & 4 <> 0
                              WHEN 'deletes' THEN tgtype & 8 <> 0 OR tgtype & 17 = 16
                              WHEN 'writes' THEN tgtype & 28 <> 0
                              ELSE proname = 'lo_manage' END
          UNION ALL
          SELECT ev_class, 'RULE', rulename, ev_enabled FROM pg_rewrite
          WHERE CASE $2::text WHEN 'inserts' THEN ev_type = '3' WHEN 'deletes' THEN ev_type IN ('2', '4')
                              WHEN 'writes' THEN ev_type <> '1' ELSE ev_type = '4' END) AS triggers (relation, kind, name, enabled)
    JOIN pg_class c ON c.oid = relation
    WHERE enabled <> 'D' AND coalesce(pg_partition_root(c.oid)::oid, c.oid) = ANY ($1)
    ORDER BY c.oid, name";

/// Which triggers and rules must not fire.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Suppress {
    Inserts,
    Deletes,
    /// Those for inserts, updates and deletes.
    Writes,
    /// Only what would stop a real deletion: rules, and `lo_manage`, which cannot unlink another role's objects.
    Blockers,
}

struct TriggerOrRule {
    table: String,
    /// As it follows ENABLE or DISABLE.
    name: String,
    /// As it stands between ENABLE and the name.
    mode: &'static str,
}

pub(super) struct Suppression {
    /// Whether it uses `session_replication_role`, which also stops foreign keys from being checked.
    pub(super) as_replica: bool,
    disabled: Vec<TriggerOrRule>,
}

impl Suppression {
    /// Changes nothing, and refuses if we could not suppress them.
    pub(super) async fn plan(
        client: &mut impl GenericClient,
        tables: &[Oid],
        suppress: Suppress,
    ) -> Result<Self> {
        let word = match suppress {
            Suppress::Inserts => "inserts",
            Suppress::Deletes => "deletes",
            Suppress::Writes => "writes",
            Suppress::Blockers => "obstacles",
        };
        let rows = client.query(TRIGGERS_AND_RULES, &[&tables, &word]).await?;
        let as_replica = !rows.is_empty() && suppress != Suppress::Blockers && may_be_replica(client).await?;
        let mut disabled = Vec::new();
        for row in rows {
            let mode = match (row.get(2), as_replica) {
                ("A", _) => "ALWAYS",
                ("R", true) => "REPLICA",
                ("O", false) => "",
                _ => continue,
            };
            let trigger = TriggerOrRule { table: row.get(0), name: row.get(1), mode };
            if !row.get::<_, bool>(3) {
                refuse!(
                    "{} on {} must not fire, and only the table's owner can disable it; \
                     give the table to the role in owner_url",
                    trigger.name,
                    trigger.table
                );
            }
            disabled.push(trigger);
        }
        Ok(Self { as_replica, disabled })
    }

    pub(super) fn is_empty(&self) -> bool {
        self.disabled.is_empty()
    }

    pub(super) async fn begin(&self, work: &mut Transaction<'_>) -> Result<()> {
        if self.as_replica {
            work.batch_execute(REPLICA).await?;
        }
        let Some(first) = self.disabled.first() else { return Ok(()) };
        let usual: String = work.query_one("SHOW lock_timeout", &[]).await?.get(0);
        // The first locks stop no writer, and wait out autovacuum.
        let sql = format!(
            "SET CONSTRAINTS ALL IMMEDIATE; SET LOCAL lock_timeout = '5s'; {}
             SET LOCAL lock_timeout = '{LOCK_TIMEOUT}'; {} SET LOCAL lock_timeout = '{usual}'",
            self.each(|trigger| format!("LOCK ONLY {} IN SHARE UPDATE EXCLUSIVE MODE;", trigger.table)),
            self.each(|trigger| format!("ALTER TABLE ONLY {} DISABLE {};", trigger.table, trigger.name))
        );
        let deadline = Instant::now() + GIVE_UP_AFTER;
        while Instant::now() < deadline {
            let attempt = work.transaction().await?;
            match attempt.batch_execute(&sql).await {
                Err(error) if error.code() == Some(&SqlState::LOCK_NOT_AVAILABLE) => {
                    attempt.rollback().await?
                }
                other => return Ok(other.and(attempt.commit().await)?),
            }
            tokio::time::sleep(RETRY_AFTER).await;
        }
        refuse!(
            "cannot disable {} on {}, because other transactions keep the tables busy; try again, or let the \
             role in owner_url set session_replication_role",
            first.name,
            first.table
        )
    }

    pub(super) async fn end(&self, work: &Transaction<'_>) -> Result<()> {
        let mut sql = self.each(|TriggerOrRule { table, name, mode }| {
            format!("ALTER TABLE ONLY {table} ENABLE {mode} {name};")
        });
        if self.as_replica {
            sql += "SET LOCAL session_replication_role = origin";
        }
        if !sql.is_empty() {
            work.batch_execute(&sql).await?;
        }
        Ok(())
    }

    fn each(&self, statement: impl Fn(&TriggerOrRule) -> String) -> String {
        self.disabled.iter().map(statement).collect()
    }
}

async fn may_be_replica(client: &mut impl GenericClient) -> Result<bool> {
    let attempt = client.transaction().await?;
    let allowed = attempt.batch_execute(REPLICA).await.is_ok();
    attempt.rollback().await?;
    Ok(allowed)
}
