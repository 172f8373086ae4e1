//! The work of each `usage_interval`: flush usage, read what other poolers have counted, and delete old rows.

use std::time::{Duration, Instant, SystemTime};

use tokio_postgres::Client;

use super::calendar::{Day, Month};
use super::flush::UsageBuffer;
use super::poolers::{self, RunId};
use super::quotas::{Spending, has_quota};
use super::store::{self, within};
use super::{Catalog, Error};
use crate::config::tenancy::TenantName;
use crate::config::{Config, ServerUrl};
use crate::util::{run_blocking, with_causes};

const ROUND_TIMEOUT: Duration = Duration::from_secs(30);
const CLEANUP_INTERVAL: Duration = Duration::from_secs(600);

/// This month's totals of the tenants with usage written since `$2`, or of all if that is null. The margin
/// covers flushes that began before `$2` and committed after it.
const SPENT: &str = "
    SELECT tenant, sum(transactions)::int8, sum(server_us)::int8
    FROM landlord_catalog.usage
    WHERE day >= to_date($1, 'YYYY-MM')
      AND ($2::timestamptz IS NULL OR tenant IN (
          SELECT tenant FROM landlord_catalog.usage
          WHERE day >= to_date($1, 'YYYY-MM')
            AND day >= $2::date - 2 AND updated_at > $2 - interval '1 minute'))
    GROUP BY tenant";

const DELETE_OLD_ROWS: &str = "
    DELETE FROM landlord_catalog.changes WHERE changed_at < now() - interval '1 hour';
    DELETE FROM landlord_catalog.poolers WHERE heard_at < now() - interval '1 hour';
    DELETE FROM landlord_catalog.usage_batches WHERE flushed_at < now() - interval '90 days'";

#[derive(Default)]
pub(super) struct Billing {
    usage: UsageBuffer,
    /// The month of the last round.
    month: Option<Month>,
    /// The catalog's clock when spending was last read.
    read_at: Option<SystemTime>,
    cleanup_at: Option<Instant>,
    connection: Option<(ServerUrl, Client)>,
    failing: bool,
}

impl Billing {
    /// Usage that cannot be flushed is kept for the next round.
    pub(super) async fn round(&mut self, catalog: &Catalog) {
        let today = Day::of(SystemTime::now());
        if self.month.replace(today.month()).is_some_and(|last| last != today.month()) {
            catalog.offsets.restart(self.usage.counted_by_tenant());
            self.read_at = None;
        }
        self.usage.collect(&catalog.meter, today).await;
        let config = catalog.published.config();
        if config.catalog.is_none() {
            return self.usage.discard();
        }
        let outcome = within(ROUND_TIMEOUT, self.sync(catalog, &config)).await;
        match (std::mem::replace(&mut self.failing, outcome.is_err()), outcome) {
            (_, Err(Error::CannotInstall)) => self.usage.discard(),
            (false, Err(error)) => {
                tracing::warn!(cause = with_causes(&error), "cannot flush usage; keeping it")
            }
            (true, Ok(())) => tracing::info!("usage is being flushed again"),
            _ => {}
        }
    }

    /// Takes this pooler off the catalog's list, so that no operation waits for it.
    pub(super) async fn leave(&mut self, run: &RunId) {
        if let Some((_, client)) = &self.connection {
            // If this fails the pooler counts as silent, as after a crash.
            let _ = poolers::leave(client, run).await;
        }
    }

    async fn sync(&mut self, catalog: &Catalog, config: &Config) -> Result<(), Error> {
        let url = &config.catalog.as_ref().ok_or(Error::NotConfigured)?.url;
        // Taken out while in use, so that a failure or a timeout drops it.
        let client = match self.connection.take().filter(|(old, client)| old == url && !client.is_closed()) {
            Some((_, client)) => client,
            None => store::connect_with_timeouts(config, ROUND_TIMEOUT).await?,
        };
        self.usage.flush(&client, &catalog.run).await?;
        let directory = catalog.published.directory();
        let any_quota = run_blocking(move || directory.tenants().any(|tenant| has_quota(&tenant.limits)));
        if any_quota.await == Some(true) {
            self.read_spending(catalog, &client).await?;
        }
        if self.cleanup_at.is_none_or(|due| Instant::now() >= due) {
            self.cleanup_at = Some(Instant::now() + CLEANUP_INTERVAL);
            client.batch_execute(DELETE_OLD_ROWS).await?;
        }
        self.connection = Some((url.clone(), client));
        Ok(())
    }

    /// Runs straight after a flush, when the catalog holds exactly what this pooler has collected.
    async fn read_spending(&mut self, catalog: &Catalog, client: &Client) -> Result<(), Error> {
        let now = client.query_one("SELECT now()", &[]).await?.try_get(0)?;
        let own = self.usage.counted_by_tenant();
        let mut offsets = Vec::new();
        for row in client.query(SPENT, &[&self.month.map(|month| month.to_string()), &self.read_at]).await? {
            let Ok(tenant) = row.try_get::<_, &str>(0)?.parse::<TenantName>() else { continue };
            let everywhere = Spending { transactions: row.try_get(1)?, server_us: row.try_get(2)? };
            let offset = own.get(&tenant).map_or(everywhere, |own| everywhere.minus(own));
            offsets.push((tenant, offset));
        }
        catalog.offsets.update(offsets);
        self.read_at = Some(now);
        Ok(())
    }
}
