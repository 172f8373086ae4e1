//! The last minute of usage, second by second, behind SHOW TOP, the averages and the status page.

use std::cmp::Reverse;
use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use parking_lot::Mutex;

use super::meter::{Meter, Tally};
use crate::config::DatabaseName;
use crate::config::tenancy::TenantName;

pub(crate) const INTERVAL: Duration = Duration::from_secs(1);
pub(crate) const FRAMES: usize = 60;
/// A frame keeps only this many tenants: those that wait, and the busiest. The rest still count towards their databases.
const MAX_TENANTS: usize = 1_000;

/// `None` stands for the clients that have no tenant.
pub(crate) type Who = Option<TenantName>;

/// What a tenant holds and wants at one moment.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Demand {
    pub(crate) waiting: usize,
    pub(crate) oldest_wait: Duration,
    /// How long the open transactions have run. The meter hears of each only when it ends.
    pub(crate) unmetered: Duration,
}

/// One tenant's usage over some time, and its demand at the end of it.
#[derive(Clone, Debug, Default)]
pub(crate) struct Sample {
    pub(crate) tally: Tally,
    pub(crate) demand: Demand,
}

pub(crate) struct Frame {
    pub(crate) end: Instant,
    pub(crate) span: Duration,
    /// Of all tenants, those left out too.
    pub(crate) server_time: Duration,
    pub(crate) tenants: HashMap<Who, Sample>,
    /// Whether tenants were left out.
    pub(crate) is_cut: bool,
    databases: BTreeMap<DatabaseName, Tally>,
}

#[derive(Default)]
pub(crate) struct Recent {
    frames: Mutex<VecDeque<Arc<Frame>>>,
    /// Server time that frames have shown before the meter had it.
    advanced: Mutex<HashMap<Who, Duration>>,
}

impl Recent {
    /// Closes a frame with all that `meter` has counted since the last.
    pub(crate) fn sample(
        &self,
        now: Instant,
        meter: &Meter,
        demands: impl IntoIterator<Item = (Who, Demand)>,
    ) {
        let mut tenants = HashMap::<Who, Sample>::default();
        for (who, more) in demands {
            let demand = &mut tenants.entry(who).or_default().demand;
            demand.oldest_wait = demand.oldest_wait.max(more.oldest_wait);
            demand.waiting += more.waiting;
            demand.unmetered += more.unmetered;
        }
        let mut databases = BTreeMap::<DatabaseName, Tally>::new();
        meter.settle(|account, fresh| {
            databases.entry(account.database.clone()).or_default().merge(&fresh);
            match tenants.entry(account.tenant.clone()) {
                Entry::Occupied(sample) => sample.into_mut().tally.merge(&fresh),
                Entry::Vacant(place) => _ = place.insert(Sample { tally: fresh, demand: Demand::default() }),
            }
        });
        let span = self.frames.lock().back().map_or(INTERVAL, |last| now - last.end);
        self.charge_as_held(&mut tenants);
        let server_time = tenants.values().map(|sample| sample.tally.totals.server_time).sum();
        let is_cut = tenants.len() > MAX_TENANTS;
        let frame = Frame { end: now, span, server_time, is_cut, tenants: busiest(tenants), databases };

        let mut frames = self.frames.lock();
        if frames.len() == FRAMES {
            frames.pop_front();
        }
        frames.push_back(Arc::new(frame));
    }

    /// Moves server time to the frames in which it passed, so that a long query shows while it runs.
    fn charge_as_held(&self, tenants: &mut HashMap<Who, Sample>) {
        let mut advanced = self.advanced.lock();
        for (who, Sample { tally, demand }) in tenants {
            let (metered, shown) = (tally.totals.server_time, advanced.remove(who).unwrap_or_default());
            tally.totals.server_time = (metered + demand.unmetered).saturating_sub(shown);
            let ahead = shown.saturating_sub(metered).max(demand.unmetered);
            if !ahead.is_zero() {
                advanced.insert(who.clone(), ahead);
            }
        }
    }

    pub(crate) fn window(&self) -> Window {
        Window { frames: self.frames.lock().iter().cloned().collect() }
    }
}

fn busiest(tenants: HashMap<Who, Sample>) -> HashMap<Who, Sample> {
    if tenants.len() <= MAX_TENANTS {
        return tenants;
    }
    let mut all: Vec<_> = tenants.into_iter().collect();
    all.select_nth_unstable_by_key(MAX_TENANTS, |(_, sample)| {
        Reverse((sample.demand.waiting > 0, sample.tally.totals.server_time))
    });
    all.into_iter().take(MAX_TENANTS).collect()
}

/// The frames of one moment, oldest first.
pub(crate) struct Window {
    pub(crate) frames: Vec<Arc<Frame>>,
}

/// A tenant's usage over a window.
#[derive(Default)]
pub(crate) struct Ranked {
    pub(crate) tenant: Who,
    pub(crate) tally: Tally,
    /// Of all server time, from 0 to 1.
    pub(crate) share: f64,
    /// Transactions a second.
    pub(crate) rate: f64,
}

impl Window {
    /// Never zero, so that rates can be divided by it.
    pub(crate) fn span(&self) -> Duration {
        self.frames.iter().map(|frame| frame.span).sum::<Duration>().max(INTERVAL)
    }

    pub(crate) fn by_database(&self) -> BTreeMap<DatabaseName, Tally> {
        let mut databases = BTreeMap::<DatabaseName, Tally>::new();
        for (database, tally) in self.frames.iter().flat_map(|frame| &frame.databases) {
            databases.entry(database.clone()).or_default().merge(tally);
        }
        databases
    }

    /// The tenants that were active, by server time, the most first.
    pub(crate) fn top(&self) -> Vec<Ranked> {
        let mut tallies = HashMap::<&Who, Tally>::default();
        for (who, sample) in self.frames.iter().flat_map(|frame| &frame.tenants) {
            tallies.entry(who).or_default().merge(&sample.tally);
        }
        let all =
            self.frames.iter().map(|frame| frame.server_time).sum::<Duration>().max(Duration::from_nanos(1));
        let seconds = self.span().as_secs_f64();
        let rank = |(who, tally): (&Who, Tally)| Ranked {
            tenant: who.clone(),
            share: tally.totals.server_time.div_duration_f64(all),
            rate: tally.totals.transactions as f64 / seconds,
            tally,
        };
        let mut top: Vec<_> = tallies.into_iter().map(rank).collect();
        top.sort_by(|a, b| b.share.total_cmp(&a.share).then_with(|| a.tenant.cmp(&b.tenant)));
        top
    }
}

#[cfg(test)]
mod tests {
    use super::super::Totals;
    use super::*;

    fn spend(meter: &Meter, tenant: &str, millis: u64) {
        let usage =
            Totals { transactions: 1, server_time: Duration::from_millis(millis), ..Totals::default() };
        meter.account(&"app".parse().unwrap(), Some(&tenant.parse().unwrap())).record(usage);
    }

    #[test]
    fn a_tenant_ranks_first_until_its_use_leaves_the_window() {
        let (meter, recent, start) = (Meter::default(), Recent::default(), Instant::now());
        spend(&meter, "acme", 1000);
        spend(&meter, "globex", 1000);
        recent.sample(start, &meter, []);

        spend(&meter, "acme", 1);
        for second in 1..=FRAMES as u32 {
            recent.sample(start + INTERVAL * second, &meter, []);
            assert_eq!(recent.window().top()[0].tenant.as_deref(), Some("acme"));
        }
        recent.sample(start + INTERVAL * 61, &meter, []);
        assert!(recent.window().top().is_empty());
        assert_eq!(meter.accounts().iter().map(|account| account.totals().transactions).sum::<u64>(), 3);
    }

    #[test]
    fn a_long_query_shows_while_it_runs_and_is_not_counted_again_at_its_end() {
        let (meter, recent, start) = (Meter::default(), Recent::default(), Instant::now());
        for second in 1..=3 {
            let running = Demand { unmetered: INTERVAL * second, ..Demand::default() };
            recent.sample(start + INTERVAL * second, &meter, [(Some("acme".parse().unwrap()), running)]);
        }
        spend(&meter, "acme", 3500);
        recent.sample(start + INTERVAL * 4, &meter, []);
        let millis: Vec<_> =
            recent.window().frames.iter().map(|frame| frame.server_time.as_millis()).collect();
        assert_eq!(millis, [1000, 1000, 1000, 500]);
    }

    #[test]
    fn tenants_left_out_of_a_frame_still_count_towards_shares() {
        let (meter, recent) = (Meter::default(), Recent::default());
        (0..2 * MAX_TENANTS).for_each(|n| spend(&meter, &format!("t{n}"), 1));
        spend(&meter, "acme", 2 * MAX_TENANTS as u64);
        recent.sample(Instant::now(), &meter, []);
        let top = recent.window().top();
        assert_eq!((top.len(), top[0].share), (MAX_TENANTS, 0.5));
    }
}
