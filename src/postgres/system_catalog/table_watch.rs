//! Tells, with no scan, that an existing relation or domain may have changed. ANALYZE and VACUUM can set it off too.

use tokio_postgres::{Client, Error, Statement};

use super::{ISOLATION, SETTINGS};

const WRITE_QUERY: &str = include_str!("../../../sql/system_catalog/table_watch.sql");

/// It belongs to one connection, and covers the relations and domains that there were when it was made.
#[derive(Clone, Debug)]
pub(super) struct TableWatch {
    query: Statement,
    result: String,
}

impl TableWatch {
    /// Whether there may have been a change since the last call. The first call makes the watch, and says yes.
    pub(super) async fn poll(watch: &mut Option<Self>, client: &Client) -> Result<bool, Error> {
        client.batch_execute(&format!("BEGIN; {ISOLATION}; {SETTINGS}")).await?;
        let query = match watch {
            Some(watch) => watch.query.clone(),
            None => client.prepare(client.query_one(WRITE_QUERY, &[]).await?.try_get(0)?).await?,
        };
        let result: String = client.query_one(&query, &[]).await?.try_get(0)?;
        client.batch_execute("COMMIT").await?;
        let is_same = watch.as_ref().is_some_and(|old| old.result == result);
        *watch = Some(Self { query, result });
        Ok(!is_same)
    }
}
