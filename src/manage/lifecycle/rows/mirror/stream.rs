//! Rows on their way from a query at the source to a table at the destination, a chunk at a time.

use std::pin::{Pin, pin};

use bytes::Bytes;
use futures_util::{SinkExt, TryStreamExt};
use tokio_postgres::{CopyOutStream, Transaction};

use crate::manage::lifecycle::error::Result;
use crate::manage::lifecycle::rows::reader::CHUNK;

/// A batch ends at whichever it reaches first.
#[derive(Clone, Copy)]
pub(super) struct Limit {
    pub(super) rows: u64,
    pub(super) bytes: usize,
}

pub(super) struct RowStream {
    /// None once the last row has been read.
    rows: Option<Pin<Box<CopyOutStream>>>,
}

impl RowStream {
    pub(super) async fn open(source: &Transaction<'_>, query: &str) -> Result<Self> {
        Ok(Self { rows: Some(Box::pin(source.copy_out(&format!("COPY ({query}) TO STDOUT")).await?)) })
    }

    pub(super) fn is_done(&self) -> bool {
        self.rows.is_none()
    }

    /// Adds the next rows to `table`, and returns how many.
    pub(super) async fn send(&mut self, target: &Transaction<'_>, table: &str, limit: Limit) -> Result<u64> {
        let Some(rows) = &mut self.rows else { return Ok(0) };
        let mut sink = pin!(target.copy_in::<_, Bytes>(&format!("COPY {table} FROM STDIN")).await?);
        let (mut chunk, mut count, mut bytes) = (Vec::new(), 0, 0);
        while count < limit.rows && bytes < limit.bytes {
            let Some(row) = rows.try_next().await? else {
                self.rows = None;
                break;
            };
            (count, bytes) = (count + 1, bytes + row.len());
            chunk.extend_from_slice(&row);
            if chunk.len() >= CHUNK {
                sink.send(std::mem::take(&mut chunk).into()).await?;
            }
        }
        sink.send(chunk.into()).await?;
        Ok(sink.finish().await?)
    }
}

/// Adds all the rows of `query` to `table`.
pub(super) async fn copy(
    source: &Transaction<'_>,
    query: &str,
    target: &Transaction<'_>,
    table: &str,
) -> Result<u64> {
    RowStream::open(source, query)
        .await?
        .send(target, table, Limit { rows: u64::MAX, bytes: usize::MAX })
        .await
}
