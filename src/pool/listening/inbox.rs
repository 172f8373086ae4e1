//! The notifications that wait for one client to be ready for them.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use parking_lot::Mutex;

use super::Key;
use crate::protocol::sender::Sender;
use crate::protocol::session::Channel;
use crate::protocol::wire::{Header, PgError, SqlState};
use crate::util::memory::{Charge, Share};

/// How many bytes of notifications may wait for one client.
const MAX_WAITING: usize = 8 * 1024 * 1024;
/// What a place in a queue costs, in bytes.
const PLACE_FOOTPRINT: usize = 16;

/// All who get it share one copy.
pub(crate) struct Notification {
    pub(crate) sender: Sender,
    pub(super) origin: Arc<Key>,
    pub(super) channel: Channel,
    /// The whole NotificationResponse.
    pub(crate) message: Box<[u8]>,
    pub(super) recipients: usize,
}

impl Notification {
    /// Whether its channel and payload, which follow the header and the process id, are the same in every encoding.
    pub(crate) fn is_ascii(&self) -> bool {
        self.message[Header::SIZE + 4..].is_ascii()
    }

    /// Each recipient's part in the memory that it takes.
    fn footprint(&self) -> usize {
        PLACE_FOOTPRINT + (size_of::<Self>() + self.message.len()) / self.recipients
    }
}

pub(crate) struct Inbox(Mutex<State>);

struct State {
    queue: VecDeque<Arc<Notification>>,
    bytes: usize,
    charge: Charge,
    /// Why the client must be closed, since it would miss something.
    failure: Option<Box<PgError>>,
    has_news: bool,
    waker: Option<Waker>,
}

impl State {
    fn wake(&mut self) {
        self.has_news = true;
        self.waker.take().into_iter().for_each(Waker::wake);
    }

    fn close(&mut self, failure: PgError) {
        self.failure.get_or_insert_with(|| Box::new(failure));
        (self.queue, self.bytes) = Default::default();
        self.charge.resize(0);
        self.wake();
    }

    fn forget(&mut self, notification: &Notification) {
        self.bytes -= notification.message.len();
        self.charge.resize(self.charge.bytes() - notification.footprint());
    }
}

impl Inbox {
    pub(super) fn new(share: &Arc<Share>) -> Self {
        let charge = share.charge(0);
        Self(Mutex::new(State {
            queue: VecDeque::new(),
            bytes: 0,
            charge,
            failure: None,
            has_news: false,
            waker: None,
        }))
    }

    pub(super) fn push(&self, notification: &Arc<Notification>) {
        let (mut state, footprint) = (self.0.lock(), notification.footprint());
        if state.failure.is_some() {
            return;
        }
        let has_room = state.queue.is_empty() || state.charge.share().has_room(footprint);
        if !has_room || state.bytes + notification.message.len() > MAX_WAITING {
            let message = "terminating connection because too many notifications are waiting for it";
            let hint = "Read them as they come, and keep a listener out of long transactions.";
            return state.close(PgError::new(SqlState::OUT_OF_MEMORY, message).with_hint(hint));
        }
        state.queue.push_back(notification.clone());
        state.bytes += notification.message.len();
        let charged = state.charge.bytes();
        state.charge.resize(charged + footprint);
        state.wake();
    }

    pub(super) fn discard(&self, is_unwanted: impl Fn(&Channel) -> bool) {
        let mut state = self.0.lock();
        let (unwanted, kept): (VecDeque<_>, _) =
            state.queue.drain(..).partition(|it| is_unwanted(&it.channel));
        unwanted.iter().for_each(|notification| state.forget(notification));
        state.queue = kept;
    }

    pub(super) fn close(&self, failure: PgError) {
        self.0.lock().close(failure);
    }

    /// Has its client look at the configuration again.
    pub(super) fn wake(&self) {
        self.0.lock().wake();
    }

    /// Ready once after each thing that happens to it.
    pub(crate) fn poll_news(&self, cx: &Context<'_>) -> Poll<()> {
        let mut state = self.0.lock();
        if std::mem::take(&mut state.has_news) {
            return Poll::Ready(());
        }
        state.waker = Some(cx.waker().clone());
        Poll::Pending
    }

    pub(crate) fn failure(&self) -> Option<PgError> {
        self.0.lock().failure.as_deref().cloned()
    }

    pub(crate) fn pop(&self) -> Option<Arc<Notification>> {
        let mut state = self.0.lock();
        let Some(notification) = state.queue.pop_front() else {
            state.queue.shrink_to(4);
            return None;
        };
        state.forget(&notification);
        Some(notification)
    }
}
