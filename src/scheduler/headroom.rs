//! How many servers the quick transactions need, so that slow ones do not take them in a lull.
//!
//! A server cannot be taken back. Fair order alone gives a flow of one-second queries every server that is
//! free for an instant, and flows of 10 ms queries then wait most of a second however little they use.

use super::{MILLISECOND, Nanos, SECOND};

/// The time over which past use fades.
const MEMORY: f64 = SECOND as f64;
/// A transaction is slow if it lasts this many times the usual one...
const SLOW_FACTOR: f64 = 3.0;
/// ...and long enough for a person to mind the wait.
const SLOW_FLOOR: Nanos = 25 * MILLISECOND;
/// Anything longer is slow, whatever the others do.
const SLOW_CEILING: Nanos = 250 * MILLISECOND;
/// How many standard deviations above their mean use quick transactions are given.
const MARGIN: f64 = 1.25;

/// Fading sums over quick transactions.
#[derive(Default)]
pub(super) struct Headroom {
    time_held: f64,
    count: f64,
    at: Nanos,
}

impl Headroom {
    /// Tells whether the transaction was quick enough to count.
    pub(super) fn record(&mut self, now: Nanos, held_for: Nanos) -> bool {
        if held_for < SLOW_CEILING {
            let fade = self.fade(now);
            self.time_held = self.time_held * fade + held_for as f64;
            self.count = self.count * fade + 1.0;
            self.at = now;
        }
        held_for < SLOW_CEILING
    }

    pub(super) fn is_slow(&self, hold: Nanos) -> bool {
        hold >= SLOW_CEILING
            || hold >= SLOW_FLOOR
                && self.count > 0.0
                && hold as f64 * self.count > SLOW_FACTOR * self.time_held
    }

    /// The mean number of servers in use.
    pub(super) fn servers(&self, now: Nanos) -> f64 {
        self.time_held * self.fade(now) / MEMORY
    }

    fn fade(&self, now: Nanos) -> f64 {
        (-((now - self.at) as f64) / MEMORY).exp()
    }
}

/// The servers needed for a mean use, with a margin for chance. A trickle rounds to none.
pub(super) fn with_margin(mean: f64) -> usize {
    (mean + MARGIN * mean.max(0.0).sqrt()).round() as usize
}
