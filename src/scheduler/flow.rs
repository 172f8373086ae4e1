//! One flow's queue, and its account of server time.

use std::collections::VecDeque;

use super::{CREDIT, Clock, GroupId, Load, MAX_DEBT, MILLISECOND, Nanos, Terms};

pub(super) struct Flow<W> {
    pub(super) terms: Terms,
    /// Waiters in order of arrival, each with the number of its place.
    pub(super) queue: VecDeque<(u64, W)>,
    pub(super) held: usize,
    /// Server time used under contention, divided by the weight.
    pub(super) service: f64,
    /// Whether its transactions last far longer than the pool's usual ones.
    pub(super) slow: bool,
    /// Where it stands among the flows that could take a server now.
    pub(super) listed: Option<(GroupId, i64)>,
    pub(super) touched: Nanos,
    /// The contended time up to which `service` is charged.
    charged_to: Nanos,
    /// A moving average of how long it holds a server.
    usual_hold: Option<Nanos>,
    /// The sum of the times at which its held servers were granted.
    starts: u128,
}

/// What a flow adds to the scheduler's sums.
pub(super) struct Totals {
    pub(super) load: Load,
    pub(super) weight: u64,
    pub(super) busy_weight: u64,
    pub(super) slow_held: usize,
}

impl<W> Flow<W> {
    pub(super) fn new(terms: Terms, clock: Clock) -> Self {
        Self {
            terms,
            queue: VecDeque::new(),
            held: 0,
            service: clock.par - CREDIT as f64,
            slow: false,
            listed: None,
            touched: clock.now,
            charged_to: clock.contended,
            usual_hold: None,
            starts: 0,
        }
    }

    pub(super) fn is_busy(&self) -> bool {
        self.held > 0 || !self.queue.is_empty()
    }

    pub(super) fn wants_more(&self) -> bool {
        !self.queue.is_empty() && self.held < self.terms.cap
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
        }
    }

    pub(super) fn start(&mut self, now: Nanos) {
        self.held += 1;
        self.starts += u128::from(now);
    }

    pub(super) fn finish(&mut self, since: Nanos, held_for: Nanos) {
        self.held -= 1;
        self.starts -= u128::from(since);
        self.usual_hold = Some(self.usual_hold.map_or(held_for, |usual| usual - usual / 4 + held_for / 4));
    }

    pub(super) fn accrue(&mut self, clock: Clock) {
        self.service += self.cost(clock.contended - self.charged_to);
        self.charged_to = clock.contended;
        self.touched = clock.now;
    }

    /// The age of running transactions counts, so that a flow which turns slow is noticed before any ends.
    pub(super) fn expected_hold(&self, now: Nanos) -> Nanos {
        let mean_age = self.starts.checked_div(self.held as u128).map_or(0, |start| now - start as Nanos);
        self.usual_hold.unwrap_or(MILLISECOND).max(mean_age)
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
