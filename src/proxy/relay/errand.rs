//! Short exchanges with a server in which the client takes no part.

use std::time::Duration;

use bytes::BytesMut;
use tokio::io::AsyncReadExt;

use super::buffers::consume;
use crate::pool::{Lease, Server};
use crate::protocol::session::{End, Host, Link, Outbox, Progress, Session};

/// Dropping many temporary tables can take a while.
const PATIENCE: Duration = Duration::from_secs(10);

/// Sends what `start` asks for, if it returns true, and waits until the server is idle and fit for use.
pub(super) async fn run(
    session: &mut Session,
    lease: &mut Lease,
    host: &(dyn Host + Sync),
    start: impl FnOnce(&mut Link<'_>) -> bool,
) -> Result<(), Option<End>> {
    let Server { stream, session: server, .. } = &mut **lease;
    let (mut out, mut input) = (Outbox::default(), BytesMut::new());
    if !start(&mut Link { session, server, out: &mut out, host }) {
        return Err(None);
    }
    let exchange = async {
        while *server.progress() == Progress::Open {
            stream.send(&out.to_server.split()).await.map_err(|_| None)?;
            input.reserve(1024);
            stream.read_buf(&mut input).await.ok().filter(|&count| count > 0).ok_or(None)?;
            let used = Link { session, server, out: &mut out, host }.server_data(&input)?;
            consume(&mut input, used);
            out.to_client.clear();
        }
        if server.is_condemned() || !input.is_empty() { Err(None) } else { Ok(()) }
    };
    tokio::time::timeout(PATIENCE, exchange).await.unwrap_or(Err(None))
}
