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

/// Fading sums over the transactions of flows that are not slow.
#[derive(Default)]
pub(super) struct Headroom {
    time_held: f64,
    count: f64,
    at: Nanos,
}

impl Headroom {
    pub(super) fn record(&mut self, now: Nanos, held_for: Nanos) {
        if held_for < SLOW_CEILING {
            let fade = self.fade(now);
            self.time_held = self.time_held * fade + held_for as f64;
            self.count = self.count * fade + 1.0;
            self.at = now;
        }
    }

    pub(super) fn is_slow(&self, hold: Nanos) -> bool {
        hold >= SLOW_CEILING
            || hold >= SLOW_FLOOR
                && self.count > 0.0
                && hold as f64 * self.count > SLOW_FACTOR * self.time_held
    }

    /// The mean number of servers in use, and one standard deviation for chance. A trickle rounds to none.
    pub(super) fn needed(&self, now: Nanos) -> usize {
        let mean = self.time_held * self.fade(now) / MEMORY;
        (mean + mean.sqrt()).round() as usize
    }

    fn fade(&self, now: Nanos) -> f64 {
        (-((now - self.at) as f64) / MEMORY).exp()
    }
}
