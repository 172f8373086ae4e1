//! Shorthands for tokio-postgres.

use tokio_postgres::{Client, Error, NoTls, SimpleQueryMessage};

use super::{Rows, within};

async fn try_connect(url: &str) -> Result<Client, Error> {
    let (client, connection) = within("a login", tokio_postgres::connect(url, NoTls)).await?;
    tokio::spawn(connection);
    Ok(client)
}

pub async fn connect(url: &str) -> Client {
    try_connect(url).await.unwrap_or_else(|error| panic!("cannot connect to {url}: {error:?}"))
}

/// The SQLSTATE of a call that must fail.
#[track_caller]
pub fn sqlstate<T>(result: Result<T, Error>) -> String {
    let error = result.err().expect("the call should have failed");
    error.code().unwrap_or_else(|| panic!("no SQLSTATE in {error:?}")).code().to_owned()
}

/// Simple queries with text results, which panic on an error. NULL reads as `NULL`.
pub trait ClientExt {
    async fn rows(&self, sql: &str) -> Rows;

    async fn run(&self, sql: &str) {
        self.rows(sql).await;
    }

    /// The first column of the first row.
    async fn value(&self, sql: &str) -> String {
        self.rows(sql).await.first().unwrap_or_else(|| panic!("no row from {sql}"))[0].clone()
    }
}

impl ClientExt for Client {
    async fn rows(&self, sql: &str) -> Rows {
        let messages = within(sql, self.simple_query(sql)).await.unwrap_or_else(|e| panic!("{sql}: {e:?}"));
        let rows = messages.iter().filter_map(|message| match message {
            SimpleQueryMessage::Row(row) => Some(row),
            _ => None,
        });
        rows.map(|row| (0..row.len()).map(|i| row.get(i).unwrap_or("NULL").to_owned()).collect()).collect()
    }
}
