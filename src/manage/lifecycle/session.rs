//! Connections whose behaviour does not depend on the defaults that a database or a role sets.

use tokio_postgres::Client;

use super::error::{Context, Result};
use crate::config::ServerUrl;
use crate::postgres::dial;

/// No timeout cuts the work short, and if we vanish the server lets go of our locks. PostgreSQL 17 added
/// `transaction_timeout`.
pub(super) const UNINTERRUPTED: &str = "
    SET statement_timeout = 0;
    SELECT pg_catalog.set_config('transaction_timeout', '0', false)
    WHERE pg_catalog.current_setting('transaction_timeout', true) IS NOT NULL;
    SET lock_timeout = 0; SET idle_in_transaction_session_timeout = 0; SET idle_session_timeout = 0;
    SET default_transaction_read_only = off; SET default_transaction_isolation = 'read committed';
    SET default_transaction_deferrable = off; SET exit_on_error = off; SET synchronous_commit = on;
    SET tcp_keepalives_idle = 10; SET tcp_keepalives_interval = 5; SET tcp_keepalives_count = 3";

/// Values print and parse the same on every server, and queries mean the same. The search path is kept,
/// since the application's functions may need it, but nothing comes before `pg_catalog`.
const FAITHFUL: &str = r#"
    SET DateStyle = 'ISO, YMD'; SET IntervalStyle = postgres; SET TimeZone = UTC; SET extra_float_digits = 3;
    SET bytea_output = hex; SET lc_monetary = 'C'; SET xmloption = content; SET array_nulls = on;
    SET standard_conforming_strings = on; SET quote_all_identifiers = off; SET transform_null_equals = off;
    SET row_security = on; SET gin_fuzzy_search_limit = 0; SET jit = off;
    SELECT pg_catalog.set_config('search_path', pg_catalog.regexp_replace(
        pg_catalog.current_setting('search_path'), '"?[[:<:]]pg_catalog[[:>:]]"?', '""', 'gi'), false)"#;

pub(super) async fn connect(url: &ServerUrl) -> Result<Client> {
    let client = dial::connect_private(url).await.context(|| format!("cannot connect to {url}"))?;
    client.batch_execute(&format!("{UNINTERRUPTED}; {FAITHFUL}")).await?;
    Ok(client)
}
