//! Usage by database and tenant, counted in memory since the process started.

use std::collections::BTreeMap;
use std::ops::AddAssign;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use dashmap::DashMap;
use foldhash::fast::RandomState;
use parking_lot::Mutex;

use super::histogram::Histogram;
use crate::config::DatabaseName;
use crate::config::tenancy::TenantName;

/// What a transaction used, or the sum over many.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Totals {
    pub(crate) transactions: u64,
    pub(crate) statements: u64,
    pub(crate) rows: u64,
    /// From the client.
    pub(crate) bytes_in: u64,
    /// To the client.
    pub(crate) bytes_out: u64,
    pub(crate) errors: u64,
    pub(crate) refusals: u64,
    /// How long a server was held.
    pub(crate) server_time: Duration,
    /// How long the client waited for that server.
    pub(crate) wait_time: Duration,
}

impl Totals {
    /// What was added after `earlier` was read.
    pub(crate) fn since(&self, earlier: &Self) -> Self {
        Self {
            transactions: self.transactions.saturating_sub(earlier.transactions),
            statements: self.statements.saturating_sub(earlier.statements),
            rows: self.rows.saturating_sub(earlier.rows),
            bytes_in: self.bytes_in.saturating_sub(earlier.bytes_in),
            bytes_out: self.bytes_out.saturating_sub(earlier.bytes_out),
            errors: self.errors.saturating_sub(earlier.errors),
            refusals: self.refusals.saturating_sub(earlier.refusals),
            server_time: self.server_time.saturating_sub(earlier.server_time),
            wait_time: self.wait_time.saturating_sub(earlier.wait_time),
        }
    }
}

impl AddAssign for Totals {
    fn add_assign(&mut self, more: Self) {
        self.transactions += more.transactions;
        self.statements += more.statements;
        // Row counts come from the server's command tags, so they can be anything.
        self.rows = self.rows.saturating_add(more.rows);
        self.bytes_in += more.bytes_in;
        self.bytes_out += more.bytes_out;
        self.errors += more.errors;
        self.refusals += more.refusals;
        self.server_time += more.server_time;
        self.wait_time += more.wait_time;
    }
}

/// Totals, with the spread of latencies and waits behind them.
#[derive(Clone, Debug, Default)]
pub(crate) struct Tally {
    pub(crate) totals: Totals,
    pub(crate) logins: u64,
    pub(crate) latency: Histogram,
    pub(crate) wait: Histogram,
}

impl Tally {
    pub(crate) fn merge(&mut self, other: &Self) {
        self.totals += other.totals;
        self.logins += other.logins;
        self.latency.merge(&other.latency);
        self.wait.merge(&other.wait);
    }
}

/// The usage of one tenant, or of the clients without one, in one database.
#[derive(Debug)]
pub(crate) struct Account {
    pub(crate) database: DatabaseName,
    pub(crate) tenant: Option<TenantName>,
    /// Counts up, so that accounts spread evenly over a table.
    pub(super) number: u64,
    books: Mutex<Books>,
    unsettled: Arc<Unsettled>,
}

/// The accounts that have been used since the last sample, which then need not visit the others.
type Unsettled = Mutex<Vec<Weak<Account>>>;

/// A transaction is entered once, in `fresh`, which each sample then moves to `settled`.
#[derive(Debug, Default)]
struct Books {
    fresh: Tally,
    settled: Tally,
    is_listed: bool,
}

impl Account {
    fn enter(self: &Arc<Self>, change: impl FnOnce(&mut Tally)) {
        let mut books = self.books.lock();
        change(&mut books.fresh);
        if !std::mem::replace(&mut books.is_listed, true) {
            self.unsettled.lock().push(Arc::downgrade(self));
        }
    }

    pub(crate) fn record(self: &Arc<Self>, usage: Totals) {
        self.enter(|fresh| {
            fresh.totals += usage;
            // A part of a transaction that is still open has no latency yet.
            if usage.transactions > 0 {
                fresh.latency.record(usage.wait_time + usage.server_time);
                fresh.wait.record(usage.wait_time);
            }
        });
    }

    /// Counts transactions whose time and latency are part of another's.
    pub(crate) fn add_transactions(self: &Arc<Self>, count: u64) {
        self.enter(|fresh| fresh.totals.transactions += count);
    }

    /// Counts a request that a limit turned away.
    pub(crate) fn refused(self: &Arc<Self>) {
        self.enter(|fresh| fresh.totals.refusals += 1);
    }

    pub(crate) fn logged_in(self: &Arc<Self>) {
        self.enter(|fresh| fresh.logins += 1);
    }

    pub(crate) fn totals(&self) -> Totals {
        let books = self.books.lock();
        let mut totals = books.settled.totals;
        totals += books.fresh.totals;
        totals
    }

    pub(crate) fn tally(&self) -> Tally {
        let books = self.books.lock();
        let mut tally = books.settled.clone();
        tally.merge(&books.fresh);
        tally
    }

    /// What was used since the last call, if anything.
    fn settle(&self) -> Option<Tally> {
        let mut books = self.books.lock();
        books.is_listed = false;
        if books.fresh.totals == Totals::default() && books.fresh.logins == 0 {
            return None;
        }
        let fresh = std::mem::take(&mut books.fresh);
        books.settled.merge(&fresh);
        Some(fresh)
    }
}

/// Every account. There is one for each tenant that has used a database, so clients cannot make up more.
#[derive(Debug, Default)]
pub(crate) struct Meter {
    accounts: DashMap<(DatabaseName, Option<TenantName>), Arc<Account>, RandomState>,
    opened: AtomicU64,
    unsettled: Arc<Unsettled>,
}

impl Meter {
    /// The account to charge, made on first use. Callers keep it rather than ask at each transaction.
    pub(crate) fn account(&self, database: &DatabaseName, tenant: Option<&TenantName>) -> Arc<Account> {
        let key = (database.clone(), tenant.cloned());
        let open = || Account {
            database: database.clone(),
            tenant: tenant.cloned(),
            number: self.opened.fetch_add(1, Ordering::Relaxed),
            books: Mutex::default(),
            unsettled: self.unsettled.clone(),
        };
        self.accounts.entry(key).or_insert_with(|| Arc::new(open())).clone()
    }

    /// A tenant's totals in one database, without opening an account for it.
    pub(crate) fn totals(&self, database: &DatabaseName, tenant: &TenantName) -> Totals {
        let account = self.accounts.get(&(database.clone(), Some(tenant.clone())));
        account.map(|account| account.totals()).unwrap_or_default()
    }

    /// Closes the accounts that are not in use and have no tenant to bill, in the databases that are gone.
    pub(crate) fn close_accounts(&self, is_gone: impl Fn(&DatabaseName) -> bool) {
        self.accounts.retain(|(database, tenant), account| {
            tenant.is_some() || Arc::strong_count(account) > 1 || !is_gone(database)
        });
    }

    pub(crate) fn accounts(&self) -> Vec<Arc<Account>> {
        self.accounts.iter().map(|entry| entry.value().clone()).collect()
    }

    pub(crate) fn by_database(&self) -> BTreeMap<DatabaseName, Tally> {
        let mut databases = BTreeMap::<DatabaseName, Tally>::new();
        for account in self.accounts() {
            databases.entry(account.database.clone()).or_default().merge(&account.tally());
        }
        databases
    }

    /// Shows `visit` what each account has used since the last call.
    pub(super) fn settle(&self, mut visit: impl FnMut(&Account, Tally)) {
        let unsettled = std::mem::take(&mut *self.unsettled.lock());
        for account in unsettled.iter().filter_map(Weak::upgrade) {
            if let Some(fresh) = account.settle() {
                visit(&account, fresh);
            }
        }
    }
}
