//! What the task that uses a server shares with the pool's upkeep: whether it awaits a reply, and whether to give up.
//!
//! The task reads no clock and sets no timer. It only counts its polls, and upkeep sees when the count stands still.

use std::sync::atomic::{AtomicU8, AtomicU64, Ordering};
use std::task::{Context, Poll};

use futures_util::task::AtomicWaker;

use super::backend::Activity;
use crate::scheduler::Nanos;

const AWAITS_REPLY: u64 = 1;
const CLIENT_LEFT: u64 = 2;
const ONE_POLL: u64 = 4;

/// Why the pool takes a server from its client.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Cut {
    /// It runs a statement that nobody waits for, which counts against the caps until it has been stopped.
    Abandoned = 1,
    /// The connection is of no more use, so its place is free at once.
    Lost = 2,
}

#[derive(Default)]
pub(super) struct Liveness {
    pulse: AtomicU64,
    /// Bytes sent since the server last owed no reply. They may still be on their way.
    backlog: AtomicU64,
    cut: AtomicU8,
    waker: AtomicWaker,
}

/// The state at the task's latest poll. It differs after every poll.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Pulse(u64);

impl Pulse {
    pub(super) fn awaits_reply(self) -> bool {
        self.0 & AWAITS_REPLY != 0
    }

    pub(super) fn has_client_left(self) -> bool {
        self.0 & CLIENT_LEFT != 0
    }
}

/// What upkeep knows of the time since a server's pulse last changed.
#[derive(Default)]
pub(super) struct Silence {
    pub(super) pulse: Pulse,
    pub(super) since: Nanos,
    /// When to ask about its backend. `None` while that is under way.
    pub(super) ask_at: Option<Nanos>,
    /// The last answer, and when it was first given.
    pub(super) activity: Option<(Activity, Nanos)>,
}

impl Liveness {
    /// Only the task that has the server calls this.
    pub(super) fn beat(&self, awaits_reply: bool, has_client_left: bool, backlog: usize) {
        let polls = self.pulse().0.wrapping_add(ONE_POLL) & !(AWAITS_REPLY | CLIENT_LEFT);
        let flags = u64::from(awaits_reply) * AWAITS_REPLY + u64::from(has_client_left) * CLIENT_LEFT;
        self.backlog.store(backlog as u64, Ordering::Relaxed);
        self.pulse.store(polls | flags, Ordering::Relaxed);
    }

    pub(super) fn pulse(&self) -> Pulse {
        Pulse(self.pulse.load(Ordering::Relaxed))
    }

    pub(super) fn backlog(&self) -> u64 {
        self.backlog.load(Ordering::Relaxed)
    }

    pub(super) fn cut(&self, cut: Cut) {
        self.cut.fetch_max(cut as u8, Ordering::AcqRel);
        self.waker.wake();
    }

    /// Whether it has been cut for this reason or a graver one.
    pub(super) fn is_cut(&self, cut: Cut) -> bool {
        self.cut.load(Ordering::Acquire) >= cut as u8
    }

    pub(super) fn poll_cut(&self, cut: Cut, cx: &Context<'_>) -> Poll<()> {
        self.waker.register(cx.waker());
        if self.is_cut(cut) { Poll::Ready(()) } else { Poll::Pending }
    }
}
