//! Reading the lines that follow an export's manifest.

use std::pin::pin;

use bytes::Bytes;
use futures_util::SinkExt;
use indicatif::ProgressBar;
use tokio::fs::File;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio_postgres::CopyInSink;

use crate::manage::lifecycle::error::{Result, refuse};

/// The line that closes a table or a large object.
pub(super) const END: &[u8] = b"\\.";
pub(super) const CHUNK: usize = 256 << 10;
/// The longest row, which is as long as PostgreSQL allows.
const MAX_ROW: u64 = 1 << 30;

pub(super) struct Reader(pub(super) BufReader<File>);

impl Reader {
    /// Adds the next line to `buffer`, without its line break. Returns false, and adds nothing, at [`END`].
    pub(super) async fn next_line(&mut self, buffer: &mut Vec<u8>) -> Result<bool> {
        let start = buffer.len();
        (&mut self.0).take(MAX_ROW).read_until(b'\n', buffer).await?;
        // COPY escapes a carriage return in data, so a bare one comes from an editor or from git.
        let read = &buffer[start..];
        let line = read.strip_suffix(b"\r\n").or(read.strip_suffix(b"\n"));
        if line.unwrap_or(read) == END {
            buffer.truncate(start);
            return Ok(false);
        }
        let Some(length) = line.map(<[u8]>::len) else { refuse!("the file is cut short") };
        buffer.truncate(start + length);
        Ok(true)
    }

    /// Sends the next table's rows.
    pub(super) async fn copy_table(&mut self, sink: CopyInSink<Bytes>, progress: &ProgressBar) -> Result<()> {
        let mut sink = pin!(sink);
        let mut chunk = Vec::new();
        while self.next_line(&mut chunk).await? {
            chunk.push(b'\n');
            progress.inc(1);
            if chunk.len() >= CHUNK {
                sink.send(std::mem::take(&mut chunk).into()).await?;
            }
        }
        sink.send(chunk.into()).await?;
        sink.finish().await?;
        Ok(())
    }
}
