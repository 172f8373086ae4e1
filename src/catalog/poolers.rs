//! What poolers tell the catalog about themselves, and waiting until all have applied a change.

use std::time::{Duration, Instant};

use tokio_postgres::{Client, GenericClient};

use super::Error;

/// A pooler with nothing to report still writes this often. After three times as long it counts as silent.
pub(super) const HEARTBEAT: Duration = Duration::from_secs(5);

/// Tells this process apart from every other, past or present.
pub(super) struct RunId(pub(super) String);

impl Default for RunId {
    fn default() -> Self {
        Self(hex::encode(rand::random::<[u8; 16]>()))
    }
}

/// What one pooler reports.
pub(super) struct Heartbeat<'a> {
    pub(super) run: &'a RunId,
    /// The snapshot whose changes it has applied.
    pub(super) seen: &'a str,
    /// Tenants under an operation for which it still runs a transaction.
    pub(super) busy: &'a [String],
    pub(super) stamps: &'a [String],
}

impl Heartbeat<'_> {
    pub(super) async fn report(&self, client: &Client) -> Result<(), Error> {
        const REPORT: &str = "
            INSERT INTO landlord_catalog.poolers (run, name, backend_pid, seen, busy, stamps)
            VALUES ($1, format('%s (pid %s)', coalesce(host(inet_client_addr()), 'local'), $2::int8),
                    pg_backend_pid(), $3::text::pg_snapshot, $4, $5)
            ON CONFLICT (run) DO UPDATE
            SET (backend_pid, seen, busy, stamps, heard_at) =
                (excluded.backend_pid, excluded.seen, excluded.busy, excluded.stamps, now())";
        let pid = i64::from(std::process::id());
        client.execute(REPORT, &[&self.run.0, &pid, &self.seen, &self.busy, &self.stamps]).await?;
        Ok(())
    }
}

pub(super) async fn leave(client: &Client, run: &RunId) -> Result<(), Error> {
    client.execute("DELETE FROM landlord_catalog.poolers WHERE run = $1", &[&run.0]).await?;
    Ok(())
}

/// A transaction on the catalog, by which to ask whether poolers have seen it.
pub(crate) struct Mark(String);

impl Mark {
    /// Marks the open transaction, and has poolers read the catalog once it commits.
    pub(crate) async fn of(work: &impl GenericClient) -> Result<Self, Error> {
        const MARK: &str = "
            INSERT INTO landlord_catalog.changes (kind) VALUES ('mark')
            RETURNING xid::text, pg_notify('landlord_catalog', '')";
        Ok(Self(work.query_one(MARK, &[]).await?.try_get(0)?))
    }
}

/// The poolers that have not confirmed a change, by name.
#[derive(Default)]
pub(crate) struct Laggards {
    /// Connected to the catalog, but behind, or still running a transaction of the tenant.
    pub(crate) behind: Vec<String>,
    /// Dead, or cut off from the catalog and carrying on with what they last knew.
    pub(crate) silent: Vec<String>,
}

impl Laggards {
    pub(crate) fn all(&self) -> impl Iterator<Item = &String> {
        self.behind.iter().chain(&self.silent)
    }
}

/// Waits until every connected pooler has seen `mark` and is done with `tenant`.
pub(crate) async fn await_poolers(
    client: &Client,
    mark: &Mark,
    tenant: &str,
    timeout: Duration,
) -> Result<Laggards, Error> {
    const LAGGARDS: &str = "
        SELECT name, heard_at > now() - make_interval(secs => $3)
                     AND backend_pid IN (SELECT pid FROM pg_stat_activity)
        FROM landlord_catalog.poolers
        WHERE heard_at > now() - interval '1 hour'
          AND (NOT pg_visible_in_snapshot($1::text::xid8, seen) OR $2 = ANY (busy))
        ORDER BY name";
    let deadline = Instant::now() + timeout;
    loop {
        let mut laggards = Laggards::default();
        for row in client.query(LAGGARDS, &[&mark.0, &tenant, &(3 * HEARTBEAT).as_secs_f64()]).await? {
            let list = if row.try_get(1)? { &mut laggards.behind } else { &mut laggards.silent };
            list.push(row.try_get(0)?);
        }
        if laggards.behind.is_empty() || Instant::now() > deadline {
            return Ok(laggards);
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

/// A running pooler whose configuration lacks `stamp`, and which could not serve a tenant there.
pub(crate) async fn pooler_without(client: &Client, stamp: &str) -> Result<Option<String>, Error> {
    const WITHOUT: &str = "
        SELECT name FROM landlord_catalog.poolers
        WHERE $1 <> ALL (stamps) AND backend_pid IN (SELECT pid FROM pg_stat_activity) LIMIT 1";
    Ok(client.query_opt(WITHOUT, &[&stamp]).await?.map(|row| row.try_get(0)).transpose()?)
}
