//! One flow's queue, and its account of server time.

use std::collections::VecDeque;

use super::headroom::Headroom;
use super::{CREDIT, Clock, GroupId, Load, MAX_DEBT, MILLISECOND, Nanos, SECOND, Terms};

/// Bounds what one transaction tells of the next, and so how long a flow is left waiting for it.
const LONGEST_GUESS: Nanos = 2 * SECOND;
/// A flow that holds its share already still gets a turn after this many times its usual transaction.
const OVERDUE_FACTOR: Nanos = 10;
const OVERDUE_FLOOR: Nanos = 50 * MILLISECOND;

pub(super) struct Flow<W> {
    pub(super) terms: Terms,
    /// Waiters in order of arrival, each with the number of its place.
    pub(super) queue: VecDeque<(u64, W)>,
    pub(super) held: usize,
    /// Server time used under contention, divided by the weight.
    pub(super) service: f64,
    /// Whether its transactions last far longer than the pool's usual ones.
    pub(super) slow: bool,
    /// Its own part of the pool's quick transactions.
    pub(super) usage: Headroom,
    /// Whether many still waited when it last gave a server back: a surge, and not a turn to slowness.
    pub(super) works_off_a_backlog: bool,
    /// Where it stands among the flows that could take a server now.
    pub(super) listed: Option<(GroupId, i64)>,
    pub(super) touched: Nanos,
    /// The contended time up to which `service` is charged.
    charged_to: Nanos,
    /// A moving average of how long it holds a server.
    usual_hold: Option<Nanos>,
    /// A grant that no later one has overtaken. Those that were overtaken may be pinned, and say nothing of its pace.
    unanswered_since: Option<Nanos>,
    /// When its queue last formed or moved.
    stalled_since: Nanos,
    /// Whether it holds a server that it got out of turn.
    has_extra: bool,
}

/// One holding of a server.
#[derive(Clone, Copy, Debug)]
pub(super) struct Stint {
    pub(super) since: Nanos,
    extra: bool,
}

/// What a flow adds to the scheduler's sums.
pub(super) struct Totals {
    pub(super) load: Load,
    pub(super) weight: u64,
    pub(super) busy_weight: u64,
    pub(super) slow_held: usize,
    pub(super) quick_held: usize,
}

impl<W> Flow<W> {
    pub(super) fn new(terms: Terms, clock: Clock) -> Self {
        Self {
            terms,
            queue: VecDeque::new(),
            held: 0,
            service: clock.par - CREDIT as f64,
            slow: false,
            usage: Headroom::default(),
            works_off_a_backlog: false,
            listed: None,
            touched: clock.now,
            charged_to: clock.contended,
            usual_hold: None,
            unanswered_since: None,
            stalled_since: clock.now,
            has_extra: false,
        }
    }

    pub(super) fn is_busy(&self) -> bool {
        self.held > 0 || !self.queue.is_empty()
    }

    pub(super) fn wants_more(&self) -> bool {
        !self.queue.is_empty() && self.held < self.terms.cap
    }

    pub(super) fn has_finished_any(&self) -> bool {
        self.usual_hold.is_some()
    }

    /// The servers that it can be expected to give back soon. With no record, it is trusted for one.
    pub(super) fn quick_held(&self) -> usize {
        if !self.slow && (self.has_finished_any() || self.held == 1) { self.held } else { 0 }
    }

    /// Whether a transaction has run for most of its usual time.
    pub(super) fn is_due(&self, now: Nanos) -> bool {
        self.unanswered_since.zip(self.usual_hold).is_some_and(|(since, usual)| now - since >= usual * 2 / 3)
    }

    pub(super) fn load(&self) -> Load {
        Load { held: self.held, waiting: self.queue.len() }
    }

    pub(super) fn totals(&self) -> Totals {
        let weight = u64::from(self.terms.weight);
        Totals {
            load: self.load(),
            weight,
            busy_weight: if self.is_busy() { weight } else { 0 },
            slow_held: if self.slow { self.held } else { 0 },
            quick_held: self.quick_held(),
        }
    }

    pub(super) fn join(&mut self, now: Nanos, number: u64, waiter: W) {
        if self.queue.is_empty() {
            self.stalled_since = now;
        }
        self.queue.push_back((number, waiter));
    }

    pub(super) fn start(&mut self, now: Nanos) -> Stint {
        let extra = self.is_overdue(now);
        self.has_extra |= extra;
        self.held += 1;
        self.unanswered_since.get_or_insert(now);
        self.stalled_since = now;
        Stint { since: now, extra }
    }

    pub(super) fn finish(&mut self, stint: Stint, now: Nanos) {
        self.has_extra &= !stint.extra;
        self.works_off_a_backlog = self.queue.len() > self.held + 1;
        self.held -= 1;
        self.unanswered_since.take_if(|since| *since <= stint.since);
        self.stalled_since = now;
        let sample = (now - stint.since).min(LONGEST_GUESS);
        self.usual_hold = Some(self.usual_hold.map_or(sample, |usual| usual - usual / 4 + sample / 4));
    }

    /// Whether the flow gets one server out of turn. Pinned servers can use up its whole share for ever, and
    /// what waits may be the very statement that would free them.
    pub(super) fn is_overdue(&self, now: Nanos) -> bool {
        let overdue_after = || (OVERDUE_FACTOR * self.expected_hold(now)).clamp(OVERDUE_FLOOR, LONGEST_GUESS);
        self.held > 0
            && !self.has_extra
            && !self.queue.is_empty()
            && now.saturating_sub(self.stalled_since) >= overdue_after()
    }

    pub(super) fn accrue(&mut self, clock: Clock) {
        self.service += self.cost(clock.contended - self.charged_to);
        self.charged_to = clock.contended;
        self.touched = clock.now;
    }

    /// A running transaction is taken to be half done, so that a flow which turns slow is noticed before
    /// it has taken many servers.
    pub(super) fn expected_hold(&self, now: Nanos) -> Nanos {
        let age = self.unanswered_since.map_or(0, |since| now - since);
        self.usual_hold.unwrap_or(MILLISECOND).max(2 * age).min(LONGEST_GUESS)
    }

    /// The flow's position in virtual time; the lowest goes first. Servers still held count in advance,
    /// or one flow would take every server that comes free before its first bill arrives.
    pub(super) fn rank(&mut self, clock: Clock) -> i64 {
        let advance = self.cost(self.expected_hold(clock.now) / 2).min(MAX_DEBT as f64);
        self.service = self.service.clamp(clock.par - CREDIT as f64 - advance, clock.par + MAX_DEBT as f64);
        (self.service + advance) as i64
    }

    fn cost(&self, time: Nanos) -> f64 {
        time as f64 * self.held as f64 / f64::from(self.terms.weight.max(1))
    }
}
