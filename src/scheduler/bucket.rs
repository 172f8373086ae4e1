//! A token bucket, kept as one number: the time at which it will be full again.

use super::Nanos;

/// One token every `interval`, and at most `burst` of them saved up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RateLimit {
    pub(crate) interval: Nanos,
    pub(crate) burst: u64,
}

impl RateLimit {
    /// One of `parts` equal shares.
    pub(crate) fn divided(self, parts: u64) -> Self {
        Self { interval: self.interval.saturating_mul(parts), burst: (self.burst / parts).max(1) }
    }

    fn span(self) -> Nanos {
        self.interval.saturating_mul(self.burst)
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Bucket {
    full_at: Nanos,
    /// The interval in which the missing tokens were counted.
    interval: Nanos,
}

impl Bucket {
    /// Takes a token if one is there within `max_wait`, and tells how long to wait for it.
    /// Otherwise takes nothing, and the error tells when one will be there.
    pub(crate) fn take(&mut self, now: Nanos, limit: RateLimit, max_wait: Nanos) -> Result<Nanos, Nanos> {
        let wait = self.wait(now, limit);
        if wait > max_wait {
            return Err(wait);
        }
        self.charge(now, limit, 1);
        Ok(wait)
    }

    /// Takes tokens whether they are there or not. What is missing is a debt, which later takers wait out.
    pub(crate) fn charge(&mut self, now: Nanos, limit: RateLimit, tokens: u64) {
        let time = self.refill_time(now, limit).saturating_add(limit.interval.saturating_mul(tokens));
        self.set_refill_time(now, limit, time);
    }

    /// Returns a token that was taken and not used.
    pub(crate) fn refund(&mut self) {
        self.full_at = self.full_at.saturating_sub(self.interval);
    }

    /// How long until a token is there.
    pub(crate) fn wait(&self, now: Nanos, limit: RateLimit) -> Nanos {
        self.refill_time(now, limit).saturating_add(limit.interval).saturating_sub(limit.span())
    }

    pub(crate) fn remaining(&self, now: Nanos, limit: RateLimit) -> u64 {
        limit.span().saturating_sub(self.refill_time(now, limit)) / limit.interval.max(1)
    }

    /// How long until the bucket is full. After a change of rate the same tokens are missing, up to a
    /// bucketful, and they come back at the new rate.
    pub(crate) fn refill_time(&self, now: Nanos, limit: RateLimit) -> Nanos {
        let time = self.full_at.saturating_sub(now);
        if self.interval == limit.interval {
            return time;
        }
        let scaled = u128::from(time) * u128::from(limit.interval) / u128::from(self.interval.max(1));
        scaled.min(u128::from(limit.span())) as Nanos
    }

    /// Replaces the level with one learned elsewhere.
    pub(crate) fn set_refill_time(&mut self, now: Nanos, limit: RateLimit, time: Nanos) {
        *self = Self { full_at: now.saturating_add(time), interval: limit.interval };
    }

    /// A full bucket is the same as none, so it need not be kept.
    pub(crate) fn is_full(&self, now: Nanos) -> bool {
        self.full_at <= now
    }
}
