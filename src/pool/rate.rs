//! A tenant's token bucket, and what the rest of the fleet has yet to hear about it.

use crate::scheduler::{Bucket, Nanos, RateLimit};

#[derive(Default)]
pub(super) struct Rate {
    pub(super) bucket: Bucket,
    /// Present while the bucket is kept in step with the fleet's.
    shared: Option<Shared>,
}

struct Shared {
    rate_limit: RateLimit,
    unreported: u64,
}

impl Rate {
    /// Notes tokens for the next report to the fleet. True if no report was planned for this bucket.
    pub(super) fn note_spent(&mut self, rate_limit: RateLimit, tokens: u64) -> bool {
        let unreported = self.shared.as_ref().map_or(0, |shared| shared.unreported).saturating_add(tokens);
        self.shared.replace(Shared { rate_limit, unreported }).is_none()
    }

    pub(super) fn refund(&mut self) {
        self.bucket.refund();
        if let Some(shared) = &mut self.shared {
            shared.unreported = shared.unreported.saturating_sub(1);
        }
    }

    /// The tokens spent since the last report, or `None` once there is nothing left to keep in step.
    pub(super) fn report(&mut self, now: Nanos) -> Option<(RateLimit, u64)> {
        self.shared.take_if(|shared| shared.unreported == 0 && self.bucket.is_full(now));
        self.shared.as_mut().map(|shared| (shared.rate_limit, std::mem::take(&mut shared.unreported)))
    }

    /// Adopts the fleet's level, less what was spent here while the report was under way.
    pub(super) fn adopt(&mut self, now: Nanos, refill_time: Nanos) {
        if let Some(Shared { rate_limit, unreported }) = self.shared {
            let time = refill_time.saturating_add(rate_limit.interval.saturating_mul(unreported));
            // Never lower than our own count, which a Redis that has restarted knows nothing of.
            self.bucket.set_refill_time(now, rate_limit, time.max(self.bucket.refill_time(now, rate_limit)));
        }
    }

    pub(super) fn is_settled(&self, now: Nanos) -> bool {
        self.shared.is_none() && self.bucket.is_full(now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_debt_is_reported_whole_and_outlasts_the_fleets_answer() {
        let (mut rate, limit) = (Rate::default(), RateLimit { interval: 10, burst: 5 });
        rate.bucket.charge(0, limit, 300);
        assert!(rate.note_spent(limit, 300));
        assert_eq!(rate.report(0), Some((limit, 300)));
        rate.adopt(0, 0);
        assert_eq!(rate.bucket.wait(0, limit), 2960);
    }
}
