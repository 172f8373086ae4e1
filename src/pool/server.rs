//! One pooled connection: how it shows that it is alive, and how it is cleaned and brought to an end.

use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::FutureExt;
use tokio::io::AsyncWriteExt;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::backend::{self, Activity, Backend, Errand};
use super::liveness::{Cut, Liveness};
use super::schema::SchemaView;
use crate::config::ServerUrl;
use crate::postgres::dial::{self, Canceller, ask_and_hear};
use crate::postgres::net::{Stream, set_user_timeout};
use crate::protocol::seal::Sealer;
use crate::protocol::sender::NOBODY;
use crate::protocol::session::{self, ServerState};
use crate::protocol::wire::to_server;

const CLEAN_TIMEOUT: Duration = Duration::from_secs(5);
/// A cancel that arrives between two statements is lost, so it is repeated this often.
const CANCEL_INTERVAL: Duration = Duration::from_millis(200);
/// PL/pgSQL can catch a cancel, so after this long the backend is terminated.
const TERMINATE_AFTER: Duration = Duration::from_secs(2);
/// A backend that is being stopped holds its place for this long after it was last known to run.
const GIVE_UP_AFTER: Duration = Duration::from_secs(6);
/// What the receive buffer of any server takes, even while its backend does not read.
const SURE_TO_FIT: usize = 32 * 1024;
const FLUSH: &[u8] = b"H\0\0\0\x04";

pub(crate) struct Server {
    pub(crate) stream: Stream,
    pub(crate) pid: i32,
    pub(crate) canceller: Canceller,
    pub(crate) seal: Option<Sealer>,
    pub(crate) session: ServerState,
    pub(super) schema: Arc<SchemaView>,
    pub(super) liveness: Arc<Liveness>,
    pub(super) output: Output,
    /// The socket's user timeout, unless the URL names one, which is left as it is.
    pub(super) user_timeout: Option<Duration>,
    /// While this is held, new connections through the same proxy skip the check for a transaction pooler.
    pub(super) _proof: Option<dial::Proof>,
}

/// What a server has been given to send since it last owed no reply.
#[derive(Default)]
pub(super) struct Output {
    bytes: usize,
    /// How many of them were unsent after the last poll.
    unsent: usize,
    ends_with_flush: bool,
}

impl Server {
    /// Tells the session core which backend this is.
    pub(super) fn identify(&mut self, is_replica: bool) {
        let seal_of_nobody =
            self.seal.as_ref().map_or("".into(), |sealer| sealer.seal(NOBODY).as_str().into());
        self.session.identify(session::Backend { pid: self.pid, is_replica, seal_of_nobody });
    }

    /// Call it before the unsent bytes are written.
    pub(crate) fn note_output(&mut self) {
        let (unsent, before) = (self.session.unsent(), self.output.bytes);
        if unsent.len() <= self.output.unsent {
            return;
        }
        self.output.bytes = before.saturating_add(unsent.len() - self.output.unsent);
        self.output.ends_with_flush = unsent.ends_with(FLUSH);
        // The timeout also runs while the receiver is full, as behind a slow statement or in a COPY that is blocked.
        if before <= SURE_TO_FIT && self.output.bytes > SURE_TO_FIT {
            self.limit_unacknowledged(|_| Duration::ZERO);
        }
    }

    /// Call it after each attempt to read. Ready if the pool has given the server up.
    pub(crate) fn poll_given_up(
        &mut self,
        read_nothing: bool,
        has_client_left: bool,
        cx: &Context<'_>,
    ) -> Poll<()> {
        self.output.unsent = self.session.unsent().len();
        let (session, output) = (&self.session, &self.output);
        // Until a Sync or Flush, PostgreSQL may keep its replies, and waits for the client.
        let is_asked = !session.takes_input() || output.ends_with_flush && session.is_between_messages();
        let is_owed = output.unsent > 0 || session.is_working() && is_asked;
        self.liveness.beat(read_nothing && is_owed, has_client_left, output.bytes);
        if output.unsent == 0 && !session.is_working() {
            self.forget_output();
        }
        self.liveness.poll_cut(Cut::Abandoned, cx)
    }

    pub(crate) fn is_given_up(&self) -> bool {
        self.liveness.is_cut(Cut::Abandoned)
    }

    /// The server has read all that it was sent.
    pub(super) fn forget_output(&mut self) {
        if std::mem::take(&mut self.output).bytes > SURE_TO_FIT {
            self.limit_unacknowledged(|usual| usual);
        }
    }

    fn limit_unacknowledged(&self, limit: impl FnOnce(Duration) -> Duration) {
        if let Some((socket, usual)) = self.stream.tcp_socket().zip(self.user_timeout) {
            // It fails only on a socket that is already dead, which the next read reports.
            let _ = set_user_timeout(socket, limit(usual));
        }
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

    /// Stops whatever the server is doing, and returns when its backend has ended or cannot be found running.
    /// False if the connection never closed, and so was lost.
    ///
    /// Nothing more is sent: a Sync would commit a half-sent batch, and a message may be half written.
    pub(super) async fn stop(&mut self, url: &ServerUrl, backend: &Backend) -> bool {
        let canceller = self.canceller.clone();
        let closing = async {
            loop {
                // TLS may have to write to do this, and a server busy with a query does not read.
                let _ = self.stream.shutdown().now_or_never();
                if timeout(CANCEL_INTERVAL, self.read_to_close()).await.is_ok() {
                    break;
                }
            }
        };
        tokio::select! {
            biased;
            () = closing => true,
            () = keep_cancelling(&canceller) => false,
            () = terminate(url, backend) => false,
        }
    }

    async fn read_to_close(&mut self) {
        let _ = tokio::io::copy(&mut self.stream, &mut tokio::io::sink()).await;
    }
}

/// Never returns. The first pause lets an idle backend end without a cancel.
async fn keep_cancelling(canceller: &Canceller) {
    let (start, mut pause) = (Instant::now(), Duration::from_millis(2));
    loop {
        sleep(pause).await;
        let _ = canceller.cancel().await;
        pause = if start.elapsed() < TERMINATE_AFTER { CANCEL_INTERVAL } else { TERMINATE_AFTER };
    }
}

/// Returns once there is no reason to think that the backend still runs.
async fn terminate(url: &ServerUrl, backend: &Backend) {
    let (mut deadline, mut errand) = (Instant::now() + GIVE_UP_AFTER, Errand::TerminateAndLook);
    loop {
        sleep(TERMINATE_AFTER).await;
        // In a task, so that a slow server still gets the order after its place has been freed.
        let asking = tokio::spawn(backend::inspect(url.clone(), vec![backend.clone()], errand));
        let Ok(Ok(activities)) = timeout_at(deadline, asking).await else { return };
        match activities.first() {
            Some(Activity::Running | Activity::Sleeping { .. }) => errand = Errand::Look,
            // A replacement would find no room either.
            Some(Activity::Full) => {}
            Some(Activity::Unknown | Activity::Elsewhere) => continue,
            _ => return sleep(CANCEL_INTERVAL).await,
        }
        deadline = Instant::now() + GIVE_UP_AFTER;
    }
}
