//! The heaviest statements of the busiest tenants, in a table of fixed size.
//!
//! Both levels follow the Space-Saving algorithm of Metwally, Agrawal and El Abbadi: a newcomer replaces the
//! lightest entry and inherits its weight, so what is frequent builds up however cheap each call is.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::meter::Account;
use crate::protocol::statement::Summary;

/// An account may have a place only in the set that its number gives it.
const SETS: usize = 256;
const ACCOUNTS_PER_SET: usize = 8;
const STATEMENTS_PER_ACCOUNT: usize = 24;
/// How often `fade` is to be called.
pub(crate) const HALF_LIFE: Duration = Duration::from_secs(30);

/// A statement's figures since it got its place.
#[derive(Clone, Debug)]
pub(crate) struct StatementUse {
    /// With no literal in it.
    pub(crate) text: Arc<str>,
    pub(crate) calls: u64,
    pub(crate) server_time: Duration,
    pub(crate) longest: Duration,
    /// Server time, of which the older counts less.
    pub(crate) recent: Duration,
}

/// What decides on a place. It is kept apart from the figures, so that a search reads little memory.
#[derive(Clone, Copy)]
struct Rank {
    key: u64,
    weight: u64,
}

/// At most `N` values by key.
struct Heaviest<T, const N: usize> {
    ranks: Vec<Rank>,
    values: Vec<T>,
}

impl<T, const N: usize> Default for Heaviest<T, N> {
    fn default() -> Self {
        Self { ranks: Vec::new(), values: Vec::new() }
    }
}

impl<T, const N: usize> Heaviest<T, N> {
    fn add(&mut self, key: u64, weight: u64, new: impl FnOnce() -> T) -> &mut T {
        let place = match self.ranks.iter().position(|rank| rank.key == key) {
            Some(place) => place,
            None if self.ranks.len() < N => {
                self.ranks.push(Rank { key, weight: 0 });
                self.values.push(new());
                self.ranks.len() - 1
            }
            None => {
                let lightest = (0..N).min_by_key(|&place| self.ranks[place].weight).unwrap_or(0);
                (self.ranks[lightest].key, self.values[lightest]) = (key, new());
                lightest
            }
        };
        self.ranks[place].weight = self.ranks[place].weight.saturating_add(weight);
        &mut self.values[place]
    }

    fn fade(&mut self) -> &mut [T] {
        self.ranks.iter_mut().for_each(|rank| rank.weight /= 2);
        &mut self.values
    }
}

type Set = Heaviest<(Arc<Account>, Heaviest<StatementUse, STATEMENTS_PER_ACCOUNT>), ACCOUNTS_PER_SET>;

pub(crate) struct Statements(Box<[Mutex<Set>]>);

impl Default for Statements {
    fn default() -> Self {
        Self((0..SETS).map(|_| Mutex::default()).collect())
    }
}

impl Statements {
    /// Counts one call.
    pub(crate) fn record(&self, account: &Arc<Account>, summary: &Summary, time: Duration) {
        let weight = u64::try_from(time.as_nanos()).unwrap_or(u64::MAX);
        let mut set = self.0[account.number as usize % SETS].lock();
        let (_, statements) = set.add(account.number, weight, || (account.clone(), Heaviest::default()));
        let statement = statements.add(summary.key, weight, || {
            let (server_time, longest, recent) = Default::default();
            StatementUse { text: summary.text.clone(), calls: 0, server_time, longest, recent }
        });
        statement.calls += 1;
        statement.server_time += time;
        statement.recent += time;
        statement.longest = statement.longest.max(time);
    }

    /// Halves every weight, so that what is heavy now displaces what once was.
    pub(crate) fn fade(&self) {
        for set in &self.0 {
            for (_, statements) in set.lock().fade() {
                statements.fade().iter_mut().for_each(|statement| statement.recent /= 2);
            }
        }
    }

    pub(crate) fn list(&self, chosen: impl Fn(&Account) -> bool) -> Vec<(Arc<Account>, StatementUse)> {
        let mut list = Vec::new();
        for set in &self.0 {
            for (account, statements) in set.lock().values.iter().filter(|(account, _)| chosen(account)) {
                list.extend(statements.values.iter().map(|statement| (account.clone(), statement.clone())));
            }
        }
        list
    }
}

#[cfg(test)]
mod tests {
    use super::super::Meter;
    use super::*;

    const MS: Duration = Duration::from_millis(1);

    fn account(meter: &Meter, number: usize) -> Arc<Account> {
        meter.account(&"app".parse().unwrap(), Some(&format!("t{number}").parse().unwrap()))
    }

    #[test]
    fn a_frequent_statement_comes_through_a_stream_of_others() {
        let (meter, statements) = (Meter::default(), Statements::default());
        let (account, often) = (account(&meter, 0), Summary::of("often"));
        for other in 1..=10_000 {
            statements.record(&account, &Summary::of(&format!("once{other}")), 5 * MS);
            statements.record(&account, &often, MS);
        }
        let list = statements.list(|_| true);
        let (_, heaviest) = list.iter().max_by_key(|(_, statement)| statement.server_time).unwrap();
        assert_eq!((list.len(), &*heaviest.text), (STATEMENTS_PER_ACCOUNT, "often"));
        assert!(heaviest.calls > 9_900);
    }

    #[test]
    fn a_busy_tenant_keeps_its_place_among_a_hundred_thousand() {
        let (meter, statements, text) = (Meter::default(), Statements::default(), Summary::of("select"));
        let busy = account(&meter, 0);
        for number in 1..100_000 {
            statements.record(&account(&meter, number), &text, MS);
            if number % 100 == 1 {
                statements.record(&busy, &text, MS);
            }
        }
        assert!(statements.list(|_| true).len() <= SETS * ACCOUNTS_PER_SET);
        assert_eq!(statements.list(|account| account.number == busy.number)[0].1.calls, 1_000);
    }

    #[test]
    fn old_use_fades_and_a_long_text_is_cut() {
        let (meter, statements) = (Meter::default(), Statements::default());
        statements.record(&account(&meter, 0), &Summary::of(&"é".repeat(5_000)), 8 * MS);
        statements.fade();
        let (_, statement) = statements.list(|_| true).remove(0);
        assert_eq!((statement.server_time, statement.recent), (8 * MS, 4 * MS));
        assert!(statement.text.len() <= 1_024 && statement.text.ends_with("é…"));
    }
}
