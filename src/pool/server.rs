//! One pooled connection, and how it is cleaned and brought to an end.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::io::AsyncWriteExt;
use tokio::time::{Instant, timeout};

use super::schema::SchemaView;
use crate::config::ServerUrl;
use crate::postgres::dial::{self, Canceller, DialError, ask, ask_and_hear};
use crate::postgres::net::Stream;
use crate::protocol::seal::Sealer;
use crate::protocol::sender::NOBODY;
use crate::protocol::session::{Backend, ServerState};
use crate::protocol::wire::to_server;

const CLEAN_TIMEOUT: Duration = Duration::from_secs(5);
/// A cancel that arrives between two statements is lost, so it is repeated this often.
const CANCEL_INTERVAL: Duration = Duration::from_millis(200);
/// PL/pgSQL can catch a cancel, so after this long the backend is terminated.
const TERMINATE_AFTER: Duration = Duration::from_secs(2);
/// A server that has taken no cancel request for this long is taken to be gone.
const GIVE_UP_AFTER: Duration = Duration::from_secs(60);

pub(crate) struct Server {
    pub(crate) stream: Stream,
    pub(crate) pid: i32,
    pub(crate) canceller: Canceller,
    pub(crate) seal: Option<Sealer>,
    pub(crate) session: ServerState,
    pub(super) schema: Arc<SchemaView>,
    /// While this is held, new connections through the same proxy skip the check for a transaction pooler.
    pub(super) _proof: Option<dial::Proof>,
}

impl Server {
    /// Tells the session core which backend this is.
    pub(super) fn identify(&mut self, is_replica: bool) {
        let seal_of_nobody =
            self.seal.as_ref().map_or("".into(), |sealer| sealer.seal(NOBODY).as_str().into());
        self.session.identify(Backend { pid: self.pid, is_replica, seal_of_nobody });
    }

    /// Clears what functions left on an idle server. False if it is unfit for further use.
    pub(super) async fn clean(&mut self) -> bool {
        let sweep = ask_and_hear(&mut self.stream, ServerState::SWEEP, |body| self.session.hear(body));
        let cleaned = matches!(timeout(CLEAN_TIMEOUT, sweep).await, Ok(Ok(_)));
        self.session.swept();
        cleaned && !self.session.must_close()
    }

    /// Tells an idle server that the socket is about to close, so that it logs no unexpected EOF.
    pub(super) fn send_terminate(&mut self) {
        let _ = self.stream.send(to_server::TERMINATE).now_or_never();
    }

    /// Closes an idle server and waits briefly for its backend to end, so that a new one fits the cap.
    pub(super) async fn close(&mut self) {
        self.send_terminate();
        let _ = timeout(Duration::from_secs(1), self.read_to_close()).await;
    }

    /// Stops whatever the server is doing, and returns when its backend has ended.
    ///
    /// Nothing more is sent: a Sync would commit a half-sent batch, and a message may be half written.
    pub(super) async fn stop(&mut self, url: &ServerUrl) {
        let mut last_heard = Instant::now();
        let mut terminate_at = Some(last_heard + TERMINATE_AFTER);
        let mut max_wait = Duration::from_millis(2);
        while last_heard.elapsed() < GIVE_UP_AFTER {
            // TLS may have to write to do this, and a server busy with a query does not read.
            let _ = self.stream.shutdown().now_or_never();
            if timeout(max_wait, self.read_to_close()).await.is_ok() {
                return;
            }
            max_wait = if terminate_at.is_some() { CANCEL_INTERVAL } else { TERMINATE_AFTER };
            if terminate_at.take_if(|at| *at <= Instant::now()).is_some() {
                if let Err(error) = terminate(url, self.pid).await {
                    tracing::warn!(
                        pid = self.pid,
                        "an abandoned query ignores cancels and cannot be terminated: {error}"
                    );
                }
            } else if self.canceller.cancel().await.is_ok() {
                last_heard = Instant::now();
            }
        }
        tracing::warn!(pid = self.pid, "gave up on a server that would not stop");
    }

    async fn read_to_close(&mut self) {
        let _ = tokio::io::copy(&mut self.stream, &mut tokio::io::sink()).await;
    }
}

async fn terminate(url: &ServerUrl, pid: i32) -> Result<(), DialError> {
    let sql = format!("SELECT pg_catalog.pg_terminate_backend({pid})");
    let attempt = async { ask(&mut dial::dial_internal(url).await?, &sql).await.map(drop) };
    timeout(url.connect_timeout, attempt).await.unwrap_or(Err(DialError::Timeout(url.connect_timeout)))
}
