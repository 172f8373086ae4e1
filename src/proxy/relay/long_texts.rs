//! Has the session read a long text on another thread, so that the worker goes on serving other clients.

use std::sync::{Arc, LazyLock};

use tokio::sync::Semaphore;

use super::buffers::Buffers;
use super::{Relay, shutting_down};
use crate::protocol::session::{End, ServerState, Session};
use crate::util::run_blocking_limited;

/// How many long texts are read at once.
static READERS: LazyLock<Arc<Semaphore>> = LazyLock::new(|| Arc::new(Semaphore::new(2)));

impl Relay {
    /// Whether the session's next step may have to go through a long text.
    pub(super) fn has_long_text(&mut self) -> bool {
        self.io.has_long_message() || self.session.has_long_statement()
    }

    /// Lends `work` the session, the state of its server if it has one, and the buffers.
    pub(super) async fn off_worker<T: Send + 'static>(
        &mut self,
        work: impl FnOnce(&mut Session, &mut ServerState, &mut Buffers) -> T + Send + 'static,
    ) -> Result<T, End> {
        let stand_in = self.session.stand_in();
        let mut session = std::mem::replace(&mut self.session, stand_in);
        let mut server =
            self.lease.as_mut().map(|lease| std::mem::take(&mut lease.session)).unwrap_or_default();
        let mut buffers = std::mem::take(self.io.buffers.get());
        let done = run_blocking_limited(&READERS, move || {
            (work(&mut session, &mut server, &mut buffers), session, server, buffers)
        });
        let Some((outcome, session, server, buffers)) = done.await else {
            self.lease = None;
            return Err(shutting_down());
        };
        (self.session, *self.io.buffers.get()) = (session, buffers);
        if let Some(lease) = &mut self.lease {
            lease.session = server;
        }
        Ok(outcome)
    }
}
