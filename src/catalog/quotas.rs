//! Monthly quotas. A tenant's spending is this pooler's own meter, which is exact, plus an offset that
//! stands for other poolers, earlier runs and earlier months.

use std::collections::HashMap;
use std::time::{Duration, SystemTime};

use parking_lot::RwLock;

use super::calendar::Month;
use super::ledger::micros;
use crate::telemetry::Totals;
use crate::tenancy::{Limits, Tenant, TenantName};
use crate::wire::{Refusal, SqlState};

/// What quotas count. Signed, because an offset takes away what the meter saw in earlier months.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Spending {
    pub(super) transactions: i64,
    pub(super) server_us: i64,
}

impl Spending {
    pub(super) fn less(self, metered: &Totals) -> Self {
        Self {
            transactions: self.transactions.saturating_sub_unsigned(metered.transactions),
            server_us: self.server_us.saturating_sub(micros(metered.server_time)),
        }
    }
}

/// What a tenant has used this month, on all poolers, as far as this one knows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Spent {
    pub(crate) transactions: u64,
    pub(crate) server_time: Duration,
}

#[derive(Default)]
pub(super) struct Offsets(RwLock<HashMap<TenantName, Spending>>);

impl Offsets {
    pub(super) fn spent(&self, tenant: &TenantName, metered: &Totals) -> Spent {
        let offset = self.0.read().get(tenant).copied().unwrap_or_default();
        let server_us = micros(metered.server_time).saturating_add(offset.server_us);
        Spent {
            transactions: metered.transactions.saturating_add_signed(offset.transactions),
            server_time: Duration::from_micros(server_us.try_into().unwrap_or(0)),
        }
    }

    pub(super) fn update(&self, offsets: impl IntoIterator<Item = (TenantName, Spending)>) {
        self.0.write().extend(offsets);
    }

    /// Starts a month: all that has been `metered` so far no longer counts.
    pub(super) fn restart(&self, metered: HashMap<TenantName, Totals>) {
        let offsets = metered.into_iter().map(|(tenant, totals)| (tenant, Spending::default().less(&totals)));
        *self.0.write() = offsets.collect();
    }
}

pub(super) fn has_quota(limits: &Limits) -> bool {
    limits.monthly_transactions.is_some() || limits.monthly_server_time.is_some()
}

impl Spent {
    pub(super) fn check(self, tenant: &Tenant, now: SystemTime, month: Month) -> Result<(), Refusal> {
        let quota = match (tenant.limits.monthly_transactions, tenant.limits.monthly_server_time) {
            (Some(most), _) if self.transactions >= most => format!("{most} transactions"),
            (_, Some(most)) if self.server_time >= most => {
                format!("{} of server time", humantime::format_duration(most))
            }
            _ => return Ok(()),
        };
        let message = format!("tenant \"{}\" has used its monthly quota of {quota}", tenant.name);
        let wait = month.end().duration_since(now).unwrap_or_default();
        Err(Refusal::new(SqlState::CONFIGURATION_LIMIT_EXCEEDED, message)
            .with_detail(format!("retry_after_ms={}", wait.as_millis()))
            .with_hint("The quota starts again on the first of the month, at 00:00 UTC."))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn metered(transactions: u64) -> Totals {
        Totals { transactions, server_time: Duration::from_millis(transactions), ..Totals::default() }
    }

    #[test]
    fn spending_counts_other_poolers_and_starts_again_with_the_month() {
        let (offsets, acme) = (Offsets::default(), "acme".parse::<TenantName>().unwrap());
        let everywhere = Spending { transactions: 100, server_us: 100_000 };
        offsets.update([(acme.clone(), everywhere.less(&metered(30)))]);
        let spent = |transactions| Spent { transactions, server_time: Duration::from_millis(transactions) };
        assert_eq!(offsets.spent(&acme, &metered(35)), spent(105));

        offsets.restart([(acme.clone(), metered(35))].into());
        assert_eq!(offsets.spent(&acme, &metered(37)), spent(2));
    }
}
