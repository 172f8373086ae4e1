//! Cancel requests on their way to the pooler that has their client.
//!
//! A request is posted in Redis with one exchange, and every pooler sees it with its next. The one that knows
//! the key takes the request down when it has acted on it. Otherwise it expires.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use bytes::{Buf, Bytes};
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;

use crate::pool::Pools;
use crate::protocol::wire::CancelKey;

/// How long a request stays posted.
pub(super) const LIFETIME: Duration = Duration::from_secs(2);
/// Requests of others that this pooler has yet to look at.
const MAX_ARRIVALS: usize = 4_096;

/// A random number, so that a key can be cancelled twice, and then the key.
type Entry = Vec<u8>;

pub(crate) struct Cancels {
    pools: Arc<Pools>,
    board: Mutex<Board>,
    arrivals: mpsc::Sender<Request>,
}

#[derive(Default)]
struct Board {
    /// This pooler's requests, each with what wakes its client when dropped.
    unposted: Vec<(Entry, oneshot::Sender<()>)>,
    posted: HashMap<Entry, oneshot::Sender<()>>,
    confirmed: Vec<Entry>,
    /// What was posted at the last exchange.
    seen: HashSet<Entry>,
}

/// What one exchange posts and takes down.
#[derive(Default)]
pub(super) struct Changes {
    pub(super) posted: Vec<Entry>,
    pub(super) confirmed: Vec<Entry>,
}

/// Another pooler's request.
pub(crate) struct Request {
    pub(crate) key: CancelKey,
    entry: Entry,
}

pub(crate) struct Arrivals {
    cancels: Arc<Cancels>,
    requests: mpsc::Receiver<Request>,
}

impl Arrivals {
    pub(super) fn new(pools: Arc<Pools>) -> Self {
        let (arrivals, requests) = mpsc::channel(MAX_ARRIVALS);
        Self { cancels: Arc::new(Cancels { pools, board: Mutex::default(), arrivals }), requests }
    }

    pub(crate) fn cancels(&self) -> Arc<Cancels> {
        self.cancels.clone()
    }

    pub(crate) async fn next(&mut self) -> Option<Request> {
        self.requests.recv().await
    }
}

impl Cancels {
    /// Returns when another pooler has acted on the request, or none will.
    pub(crate) async fn forward(&self, key: &CancelKey) {
        let entry = [&rand::random::<[u8; 8]>()[..], &key.pid.to_be_bytes(), &key.secret].concat();
        let (waker, taken_down) = oneshot::channel();
        self.board.lock().unposted.push((entry, waker));
        self.pools.fleet.request_report();
        let _ = timeout(2 * LIFETIME, taken_down).await;
    }

    pub(crate) fn confirm(&self, request: Request) {
        self.board.lock().confirmed.push(request.entry);
        self.pools.fleet.request_report();
    }

    /// A request whose client has stopped waiting is not posted: it could meet that client's next statement.
    pub(super) fn changes(&self) -> Changes {
        let board = &mut *self.board.lock();
        let mut changes = Changes { posted: Vec::new(), confirmed: std::mem::take(&mut board.confirmed) };
        for (entry, waker) in board.unposted.drain(..).filter(|(_, waker)| !waker.is_closed()) {
            changes.posted.push(entry.clone());
            board.posted.insert(entry, waker);
        }
        changes
    }

    /// Takes note of the requests that are posted now.
    pub(super) fn settle(&self, entries: Vec<Entry>) {
        let (board, entries) = (&mut *self.board.lock(), HashSet::from_iter(entries));
        for entry in entries.difference(&board.seen).filter(|entry| !board.posted.contains_key(*entry)) {
            let mut secret = Bytes::copy_from_slice(entry.get(8..).unwrap_or_default());
            if let Ok(pid) = secret.try_get_i32() {
                let _ =
                    self.arrivals.try_send(Request { key: CancelKey { pid, secret }, entry: entry.clone() });
            }
        }
        board.posted.retain(|entry, _| entries.contains(entry));
        board.seen = entries;
    }

    /// Lets the clients go whose requests Redis may never have had.
    pub(super) fn give_up(&self) {
        let mut board = self.board.lock();
        board.unposted.clear();
        board.posted.clear();
    }
}
