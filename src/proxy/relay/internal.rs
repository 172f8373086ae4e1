//! Short exchanges with a server in which the client takes no part.

use std::time::Duration;

use bytes::BytesMut;
use tokio::io::AsyncReadExt;

use super::buffers::consume;
use crate::pool::{Lease, Server};
use crate::protocol::session::{End, LimitsSource, Link, Progress, Session};

/// A server that takes longer may have fallen silent, and is closed.
const TIMEOUT: Duration = Duration::from_secs(3);

/// Sends what `start` asks for, if it returns true, and waits until the server is idle and fit for use.
pub(super) async fn run(
    session: &mut Session,
    lease: &mut Lease,
    limits: &(dyn LimitsSource + Sync),
    start: impl FnOnce(&mut Link<'_>) -> bool,
) -> Result<(), Option<End>> {
    let schema = lease.schema();
    let Server { stream, session: server, .. } = &mut **lease;
    let (mut out, mut input) = (BytesMut::new(), BytesMut::new());
    if !start(&mut Link::new(session, server, &mut out, &schema, limits)) {
        return Err(None);
    }
    let exchange = async {
        while server.progress() == Progress::Open {
            stream.send(&server.unsent().split()).await.map_err(|_| None)?;
            input.reserve(1024);
            stream.read_buf(&mut input).await.ok().filter(|&count| count > 0).ok_or(None)?;
            let used = Link::new(session, server, &mut out, &schema, limits).server_data(&input)?;
            consume(&mut input, used);
            out.clear();
        }
        if server.must_close() || !input.is_empty() { Err(None) } else { Ok(()) }
    };
    tokio::time::timeout(TIMEOUT, exchange).await.unwrap_or(Err(None))
}
