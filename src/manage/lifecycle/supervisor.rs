//! What runs beside a move: it publishes the progress, and watches for a reason to stop.

use std::convert::Infallible;
use std::time::Duration;

use tokio_postgres::Client;
use tokio_postgres::types::Json;

use super::database_move::DatabaseMove;
use super::error::{Context, Error, Result, refuse};
use super::progress::Progress;
use super::rows::move_session_name;
use super::tenant_lock::TenantLock;

const REPORT_EVERY: Duration = Duration::from_millis(250);
const LOOK_EVERY: Duration = Duration::from_millis(100);

/// A table that somebody has waited for since too long ago, because the move's sessions, named $1, read or write it.
/// Other moves, which ask for a lock only briefly, give up sooner.
const WANTED_TABLE: &str = "
    SELECT relation::regclass::text FROM pg_locks
    WHERE locktype = 'relation' AND NOT granted AND mode = 'AccessExclusiveLock'
      AND waitstart < clock_timestamp() - interval '300 ms'
      AND pg_blocking_pids(pid) && ARRAY(
          SELECT pid FROM pg_stat_activity WHERE application_name = $1 AND datname = current_database())
    LIMIT 1";

pub(super) struct Supervisor<'a> {
    catalog: TenantLock<'a>,
    /// A connection to each end, with the name of the move's sessions there.
    ends: Vec<(Client, String)>,
}

impl<'a> Supervisor<'a> {
    pub(super) async fn connect(lock: &TenantLock<'a>, moves: &[DatabaseMove<'_>]) -> Result<Self> {
        let catalog = TenantLock::unlocked(lock.config, lock.name).await?;
        catalog.client.batch_execute("SET synchronous_commit = off").await?;
        let mut ends = Vec::new();
        for database_move in moves {
            for db in [&database_move.from, &database_move.to] {
                ends.push((db.connect().await?, move_session_name(&db.scope)));
            }
        }
        Ok(Self { catalog, ends })
    }

    /// Runs until the move must stop, and says why.
    pub(super) async fn objection(self, progress: &Progress) -> Error {
        let Err(error) = tokio::select! {
            never = self.report(progress) => never,
            never = self.give_way() => never,
        };
        error
    }

    async fn report(&self, progress: &Progress) -> Result<Infallible> {
        const REPORT: &str = "
            UPDATE landlord_catalog.operations
            SET plan = plan || jsonb_build_object('progress', $2::jsonb, 'heard_at', now())
            WHERE tenant = $1 AND plan ->> 'step' = 'move' RETURNING plan ? 'cancel'";
        loop {
            let reading = serde_json::to_value(progress.read()).map_err(std::io::Error::from)?;
            let row = self.catalog.client.query_opt(REPORT, &[&self.catalog.name, &Json(reading)]).await;
            if row.context(|| "lost the catalog".to_owned())?.is_some_and(|row| row.get(0)) {
                return Err(Error::Cancelled);
            }
            tokio::time::sleep(REPORT_EVERY).await;
        }
    }

    /// DDL waits for the snapshot of the bulk copy, and every tenant's statements on that table wait behind it.
    async fn give_way(&self) -> Result<Infallible> {
        loop {
            tokio::time::sleep(LOOK_EVERY).await;
            for (client, name) in &self.ends {
                let wanted = client.query_opt(WANTED_TABLE, &[name]).await;
                if let Some(row) = wanted.context(|| "lost a server".to_owned())? {
                    let table: &str = row.get(0);
                    refuse!(
                        "DDL or TRUNCATE waited for {table}; run the move again when the migration is over"
                    );
                }
            }
        }
    }
}

/// Has the supervisor of the tenant's move, if one runs, end it.
pub(super) async fn request_cancel(catalog: &TenantLock<'_>) -> Result<()> {
    const CANCEL: &str = r#"
        UPDATE landlord_catalog.operations SET plan = plan || '{"cancel": true}'
        WHERE tenant = $1 AND plan ->> 'step' = 'move'"#;
    catalog.client.execute(CANCEL, &[&catalog.name]).await?;
    Ok(())
}
