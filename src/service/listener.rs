//! Accepts connections, and hands each to the relay, the console or the cancel registry.

use std::io::ErrorKind;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::io::AsyncWriteExt;

use super::cancel::Canceller;
use super::socket::Socket;
use crate::admin;
use crate::postgres::net::{Peer, Stream};
use crate::proxy::handshake::{self, Arrival};
use crate::proxy::relay::Relay;
use crate::proxy::state::State;
use crate::util::Counted;

/// The rest after a failed accept. Without a free descriptor, trying again at once would only spin.
const BACK_OFF: Duration = Duration::from_millis(50);
const COMPLAINT_INTERVAL: Duration = Duration::from_secs(10);

/// Serves `socket` until shutdown begins, and then closes it for a successor to bind.
pub(super) async fn run(state: Arc<State>, canceller: Arc<Canceller>, socket: Socket) {
    let mut complained: Option<Instant> = None;
    let mut stopping = std::pin::pin!(state.service.stopping());
    loop {
        let accepted = tokio::select! {
            accepted = socket.accept() => accepted,
            () = &mut stopping => break,
        };
        match accepted {
            Ok((stream, peer)) => spawn_client(&state, &canceller, stream, peer),
            Err(error) if error.kind() == ErrorKind::ConnectionAborted => {}
            Err(error) => {
                if complained.is_none_or(|at| at.elapsed() > COMPLAINT_INTERVAL) {
                    tracing::warn!(%error, "cannot accept clients for now; they wait in the kernel's queue");
                    complained = Some(Instant::now());
                }
                state.auth.limiter.evict_stalled();
                tokio::time::sleep(BACK_OFF).await;
            }
        }
    }
    while let Some((stream, peer)) = socket.accept_queued() {
        spawn_client(&state, &canceller, stream, peer);
    }
}

fn spawn_client(state: &Arc<State>, canceller: &Arc<Canceller>, stream: Stream, peer: Peer) {
    // Boxed, so that the task, which lasts, is no larger than the relay needs.
    let arrival =
        Box::pin(log_in(state.clone(), canceller.clone(), stream, peer, state.service.arriving.enter()));
    tokio::spawn(async move {
        let Some(relay) = arrival.await else { return };
        relay.run().await;
    });
}

/// Sees a connection through its login. Only a client of a pool is left for this task to serve.
async fn log_in(
    state: Arc<State>,
    canceller: Arc<Canceller>,
    stream: Stream,
    peer: Peer,
    arriving: Counted,
) -> Option<Box<Relay>> {
    match handshake::accept(&state, stream, peer).await? {
        Arrival::Cancel(key, mut stream) => {
            Box::pin(canceller.cancel(&key)).await;
            let _ = tokio::time::timeout(BACK_OFF, stream.shutdown()).await;
            None
        }
        Arrival::Console(login) => {
            tokio::spawn(admin::serve(state, login));
            None
        }
        Arrival::Pooled(login) => {
            drop(arriving);
            Box::pin(Relay::open(state, login)).await
        }
    }
}
