//! A histogram of durations that stores only the buckets in use, so that a quiet tenant costs little.

use std::time::Duration;

/// Bucket bounds within each power of ten, in hundredths. Neighbours differ by a third at most.
const STEPS: [u64; 10] = [100, 125, 150, 200, 250, 300, 400, 500, 600, 800];

/// Inclusive upper bounds in nanoseconds, from 10 µs to 8,000 s. The last bucket also takes anything longer.
const BOUNDS: [u64; 90] = {
    let mut bounds = [0; 90];
    let mut i = 0;
    while i < bounds.len() {
        bounds[i] = STEPS[i % STEPS.len()] * 100 * 10u64.pow((i / STEPS.len()) as u32);
        i += 1;
    }
    bounds
};

/// Counts of durations by bucket, and their sum.
#[derive(Clone, Debug, Default)]
pub(crate) struct Histogram {
    /// Index into `BOUNDS` and count, in order of index.
    buckets: Vec<(u8, u64)>,
    sum: Duration,
}

impl Histogram {
    pub(crate) fn record(&mut self, value: Duration) {
        let nanos = u64::try_from(value.as_nanos()).unwrap_or(u64::MAX);
        let bucket = BOUNDS.partition_point(|&bound| bound < nanos).min(BOUNDS.len() - 1);
        self.add(bucket as u8, 1);
        self.sum = self.sum.saturating_add(value);
    }

    pub(crate) fn merge(&mut self, other: &Self) {
        for &(bucket, count) in &other.buckets {
            self.add(bucket, count);
        }
        self.sum = self.sum.saturating_add(other.sum);
    }

    fn add(&mut self, bucket: u8, count: u64) {
        match self.buckets.binary_search_by_key(&bucket, |&(index, _)| index) {
            Ok(at) => self.buckets[at].1 += count,
            Err(at) => self.buckets.insert(at, (bucket, count)),
        }
    }

    pub(crate) fn count(&self) -> u64 {
        self.buckets.iter().map(|&(_, count)| count).sum()
    }

    pub(crate) fn sum(&self) -> Duration {
        self.sum
    }

    /// How many values were at most `limit`. Exact when `limit` is a bucket's bound.
    pub(crate) fn count_up_to(&self, limit: Duration) -> u64 {
        let within = |&&(index, _): &&(u8, u64)| u128::from(BOUNDS[usize::from(index)]) <= limit.as_nanos();
        self.buckets.iter().take_while(within).map(|&(_, count)| count).sum()
    }

    /// The value below which `fraction` of all values lie, interpolated within its bucket.
    pub(crate) fn quantile(&self, fraction: f64) -> Option<Duration> {
        let mut rank = fraction * self.count() as f64;
        for &(index, count) in &self.buckets {
            if rank <= count as f64 {
                let index = usize::from(index);
                let low = index.checked_sub(1).map_or(0, |below| BOUNDS[below]);
                let above_low = (BOUNDS[index] - low) as f64 * rank / count as f64;
                return Some(Duration::from_nanos(low + above_low as u64));
            }
            rank -= count as f64;
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn of_micros(values: &[u64]) -> Histogram {
        let mut histogram = Histogram::default();
        values.iter().for_each(|&micros| histogram.record(Duration::from_micros(micros)));
        histogram
    }

    #[test]
    fn an_empty_histogram_has_no_quantile() {
        assert_eq!(Histogram::default().quantile(0.5), None);
    }

    #[test]
    fn a_value_on_a_bound_counts_towards_that_bound() {
        let histogram = of_micros(&[0, 999, 1000, 1001, u64::MAX]);
        assert_eq!(histogram.count_up_to(Duration::from_millis(1)), 3);
        assert_eq!(histogram.count(), 5);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn quantiles_of_merged_halves_are_within_a_third_of_the_truth(
            mut values in prop::collection::vec(11u64..100_000_000, 1..200),
        ) {
            let (left, right) = values.split_at(values.len() / 2);
            let mut histogram = of_micros(left);
            histogram.merge(&of_micros(right));
            values.sort_unstable();
            for fraction in [0.5, 0.99] {
                let truth = values[(fraction * values.len() as f64).ceil() as usize - 1] as f64;
                let ratio = histogram.quantile(fraction).unwrap().as_micros() as f64 / truth;
                prop_assert!((0.74..1.34).contains(&ratio), "{ratio}");
            }
        }
    }
}
