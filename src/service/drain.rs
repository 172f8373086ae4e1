//! What happens between closing the listeners and exiting.

use std::time::Duration;

use tokio::net::{TcpStream, UnixStream};
use tokio::time::{Instant, sleep, timeout};

use super::socket;
use crate::pool::Scope;
use crate::proxy::clients::Activity;
use crate::proxy::state::State;
use crate::util::Shutdown;

const TICK: Duration = Duration::from_millis(20);
const SUCCESSOR_CHECK: Duration = Duration::from_millis(200);
/// The limit on each last step, such as cancelling the queries of clients that were cut off.
const GRACE: Duration = Duration::from_secs(5);

/// Returns when every client has left or has been closed, as the kind of shutdown asks.
pub(super) async fn drain_clients(state: &State) {
    let service = &state.service;
    let mut deadline = None;
    loop {
        // Sleeping first also lets the console acknowledge its SHUTDOWN.
        sleep(TICK).await;
        let shutdown = service.shutdown();
        if shutdown == Some(Shutdown::AfterTransactions) && deadline.is_none() {
            deadline = Some(Instant::now() + state.published.config().shutdown_timeout);
            state.clients.drain();
        }
        if deadline.is_some() {
            close_paused(state);
        }
        let overdue = deadline.is_some_and(|deadline| Instant::now() >= deadline);
        // In this order, since a client is counted before it stops arriving.
        let all_gone = service.arriving.get() == 0 && state.clients.is_empty();
        if all_gone || overdue || shutdown == Some(Shutdown::Now) {
            break;
        }
    }
    let clients = state.clients.kill(|_| true);
    if clients > 0 {
        tracing::warn!(clients, "closing the clients that remain");
    }
    let queries_ended = async {
        while !state.clients.is_empty() || state.pools.busy(&Scope::All) > 0 {
            sleep(TICK).await;
        }
    };
    with_grace("running queries", queries_ended).await;
}

/// A queued transaction gets its turn during a drain, but one behind a pause would only run out the deadline.
fn close_paused(state: &State) {
    let paused = state.pools.paused();
    if !paused.is_empty() {
        state.clients.kill(|client| {
            matches!(client.activity, Activity::Waiting { .. })
                && paused.iter().any(|scope| scope.includes(&client.database, client.tenant.as_ref()))
        });
    }
}

pub(super) async fn with_grace(what: &str, step: impl Future) {
    if timeout(GRACE, step).await.is_err() {
        tracing::warn!("gave up waiting for {what}");
    }
}

/// Resolves when this process is stopping and another takes clients at its address.
pub(super) async fn successor(state: &State) {
    state.service.stopping().await;
    let config = state.published.config();
    loop {
        sleep(SUCCESSOR_CHECK).await;
        let answered = match (config.listen.first(), socket::unix_path(&config)) {
            (Some(address), _) => TcpStream::connect(address).await.is_ok(),
            (None, Some(path)) => UnixStream::connect(path).await.is_ok(),
            (None, None) => false,
        };
        if answered {
            return;
        }
    }
}
