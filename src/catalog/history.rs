//! Reading back the usage that poolers have flushed.

use std::time::Duration;

use tokio_postgres::{Client, Row};

use super::{Error, Month};
use crate::pool::metering::Totals;

const MONTH: &str = "
    SELECT tenant, sum(transactions)::int8 AS transactions, sum(statements)::int8 AS statements,
           least(sum(rows), 9223372036854775807)::int8 AS rows,
           sum(bytes_in)::int8 AS bytes_in, sum(bytes_out)::int8 AS bytes_out,
           sum(errors)::int8 AS errors, sum(refusals)::int8 AS refusals,
           sum(server_us)::int8 AS server_us, sum(wait_us)::int8 AS wait_us
    FROM landlord_catalog.usage, to_date($1, 'YYYY-MM') AS first
    WHERE day >= first AND day < first + interval '1 month'
    GROUP BY tenant";

/// A month's totals, by the tenant's name.
pub(crate) async fn usage_in(client: &Client, month: Month) -> Result<Vec<(String, Totals)>, Error> {
    let rows = client.query(MONTH, &[&month.to_string()]).await?;
    Ok(rows.iter().map(|row| (row.get("tenant"), totals(row))).collect())
}

fn totals(row: &Row) -> Totals {
    let sum = |column| row.get::<_, i64>(column).max(0).unsigned_abs();
    Totals {
        transactions: sum("transactions"),
        statements: sum("statements"),
        rows: sum("rows"),
        bytes_in: sum("bytes_in"),
        bytes_out: sum("bytes_out"),
        errors: sum("errors"),
        refusals: sum("refusals"),
        server_time: Duration::from_micros(sum("server_us")),
        wait_time: Duration::from_micros(sum("wait_us")),
    }
}
