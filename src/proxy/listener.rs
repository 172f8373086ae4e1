//! Accepts connections, and hands each to the relay, the console or the cancel registry.

use std::io::ErrorKind;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::io::AsyncWriteExt;

use super::handshake::{self, Arrival, Login};
use super::relay;
use super::socket::Socket;
use crate::admin;
use crate::net::{Peer, Stream};
use crate::service::Counted;
use crate::state::State;

/// The rest after a failed accept. Without a free descriptor, trying again at once would only spin.
const BACK_OFF: Duration = Duration::from_millis(50);
const COMPLAINT_INTERVAL: Duration = Duration::from_secs(10);

/// Serves `socket` until shutdown begins, and then closes it for a successor to bind.
pub(crate) async fn run(state: Arc<State>, socket: Socket) {
    let mut complained: Option<Instant> = None;
    let mut stopping = std::pin::pin!(state.service.stopping());
    loop {
        let accepted = tokio::select! {
            accepted = socket.accept() => accepted,
            () = &mut stopping => break,
        };
        match accepted {
            Ok((stream, peer)) => welcome(&state, stream, peer),
            Err(error) if error.kind() == ErrorKind::ConnectionAborted => {}
            Err(error) => {
                if complained.is_none_or(|at| at.elapsed() > COMPLAINT_INTERVAL) {
                    tracing::warn!(%error, "cannot accept clients for now; they wait in the kernel's queue");
                    complained = Some(Instant::now());
                }
                state.auth.lobby.evict_stalled();
                tokio::time::sleep(BACK_OFF).await;
            }
        }
    }
    while let Some((stream, peer)) = socket.accept_queued() {
        welcome(&state, stream, peer);
    }
}

/// The login has a task of its own, so that the one that lasts is no larger than the relay needs.
fn welcome(state: &Arc<State>, stream: Stream, peer: Peer) {
    let (state, arriving) = (state.clone(), state.service.arriving.enter());
    tokio::spawn(async move {
        let _arriving = arriving;
        match handshake::accept(&state, stream, peer).await {
            None => {}
            Some(Arrival::Cancel(key, mut stream)) => {
                state.consoles.cancel(&key);
                state.clients.cancel(&key).await;
                let _ = tokio::time::timeout(BACK_OFF, stream.shutdown()).await;
            }
            Some(Arrival::Console(login)) => drop(tokio::spawn(admin::serve(state, login))),
            Some(Arrival::Pooled(login)) => {
                let tenant = login.tenant.as_ref().map(|tenant| &tenant.name);
                state.meter.account(&login.database, tenant).logged_in();
                let seat = state.service.seated.enter();
                tokio::spawn(relay_seated(state, Box::new(login), seat));
            }
        }
    });
}

/// `login` is boxed because an async function keeps room for its arguments to its end.
async fn relay_seated(state: Arc<State>, login: Box<Login>, _seat: Counted) {
    let relaying = relay::run(state, *{ login });
    relaying.await;
}
