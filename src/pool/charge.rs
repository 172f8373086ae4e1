//! Charges for transactions that could not be admitted one by one.

use std::sync::Arc;

use super::membership::FleetMode;
use super::metering::Account;
use super::{Route, now};

impl Route {
    /// Meters the transactions that a Query or batch made beyond its first, and takes their rate tokens. They
    /// have run already, so the bucket goes into debt.
    pub(crate) fn charge(&self, account: &Arc<Account>, extra_transactions: u64) {
        if extra_transactions == 0 {
            return;
        }
        account.add_transactions(extra_transactions);
        let Some(rate_limit) = self.rate_limit() else { return };
        let mut rate = self.principal().rate.lock();
        rate.bucket.charge(now(), rate_limit, extra_transactions);
        let first_to_report =
            self.fleet.mode() == FleetMode::Leasing && rate.note_spent(rate_limit, extra_transactions);
        drop(rate);
        if first_to_report {
            self.fleet.add_spender(self.principal());
        }
    }
}
