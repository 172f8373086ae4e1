//! Carrying usage from the meter to the catalog exactly once.
//!
//! A batch gets a number before it is first sent, and is sent unchanged until the catalog confirms it. The
//! catalog keeps the last number of each pooler process, and ignores a batch that it has already added.

use std::time::Duration;

use foldhash::HashMap;
use tokio_postgres::Client;

use super::Error;
use super::calendar::Day;
use super::poolers::RunId;
use crate::config::DatabaseName;
use crate::config::tenancy::TenantName;
use crate::pool::metering::{Meter, Totals};

type AccountKey = (DatabaseName, TenantName);
type Batch = HashMap<(Day, AccountKey), Totals>;

/// One statement, so that the number and the sums commit together. Rows are sorted so that two poolers
/// lock them in the same order.
const ADD: &str = "
    WITH fresh AS (
        INSERT INTO landlord_catalog.usage_batches AS last (run, batch) VALUES ($1, $2)
        ON CONFLICT (run) DO UPDATE SET batch = $2, flushed_at = now() WHERE last.batch < $2
        RETURNING 1)
    INSERT INTO landlord_catalog.usage AS u
    SELECT (r->>0)::date, r->>1, r->>2, (r->>3)::int8, (r->>4)::int8, (r->>5)::int8,
           (r->>6)::int8, (r->>7)::int8, (r->>8)::int8, (r->>9)::int8, (r->>10)::int8, (r->>11)::int8
    FROM jsonb_array_elements($3::text::jsonb) AS r
    WHERE EXISTS (TABLE fresh)
    ORDER BY 1, 2, 3
    ON CONFLICT (day, tenant, database) DO UPDATE SET
        transactions = u.transactions + excluded.transactions,
        statements = u.statements + excluded.statements,
        rows = least(u.rows::numeric + excluded.rows, 9223372036854775807),
        bytes_in = u.bytes_in + excluded.bytes_in,
        bytes_out = u.bytes_out + excluded.bytes_out,
        errors = u.errors + excluded.errors,
        refusals = u.refusals + excluded.refusals,
        server_us = u.server_us + excluded.server_us,
        wait_us = u.wait_us + excluded.wait_us,
        updated_at = now()";

#[derive(Default)]
pub(super) struct UsageBuffer {
    /// Each account as it stood when last collected.
    counted: HashMap<AccountKey, Totals>,
    unsent: Batch,
    /// Sent, perhaps, but not confirmed.
    unconfirmed: Batch,
    number: i64,
}

impl UsageBuffer {
    /// Records under `day` what the meter has counted since the last call.
    pub(super) async fn collect(&mut self, meter: &Meter, day: Day) {
        for account in meter.accounts() {
            // There may be 100,000 of them, and this thread also serves queries.
            tokio::task::coop::consume_budget().await;
            let Some(tenant) = &account.tenant else { continue };
            let key = (account.database.clone(), tenant.clone());
            let now = account.totals();
            let before = self.counted.insert(key.clone(), now).unwrap_or_default();
            if now != before {
                *self.unsent.entry((day, key)).or_default() += now.since(&before);
            }
        }
    }

    /// For a pooler with no catalog to send to.
    pub(super) fn discard(&mut self) {
        self.unsent.clear();
    }

    /// May be dropped or fail at any point, and called again.
    pub(super) async fn flush(&mut self, client: &Client, run: &RunId) -> Result<(), Error> {
        loop {
            if self.unconfirmed.is_empty() {
                if self.unsent.is_empty() {
                    return Ok(());
                }
                self.unconfirmed = std::mem::take(&mut self.unsent);
                self.number += 1;
            }
            client.execute(ADD, &[&run.0, &self.number, &encode(&self.unconfirmed)]).await?;
            self.unconfirmed = Batch::default();
        }
    }

    /// What has been collected for each tenant, over all databases.
    pub(super) fn counted_by_tenant(&self) -> HashMap<TenantName, Totals> {
        let mut sums: HashMap<TenantName, Totals> = HashMap::default();
        for ((_, tenant), totals) in &self.counted {
            *sums.entry(tenant.clone()).or_default() += *totals;
        }
        sums
    }
}

pub(super) fn micros(time: Duration) -> i64 {
    time.as_micros().try_into().unwrap_or(i64::MAX)
}

fn encode(batch: &Batch) -> String {
    let rows = batch.iter().map(|((day, (database, tenant)), t)| {
        serde_json::json!([
            day.0.to_string(),
            tenant.as_str(),
            database.as_str(),
            t.transactions,
            t.statements,
            t.rows.min(i64::MAX.unsigned_abs()),
            t.bytes_in,
            t.bytes_out,
            t.errors,
            t.refusals,
            micros(t.server_time),
            micros(t.wait_time),
        ])
        .to_string()
    });
    format!("[{}]", rows.collect::<Vec<_>>().join(","))
}
