//! Monthly quotas. A tenant's spending is this pooler's own meter, which is exact, plus an offset that
//! stands for other poolers, earlier runs and earlier months.

use std::time::Duration;

use foldhash::HashMap;
use parking_lot::RwLock;

use super::flush::micros;
use crate::config::tenancy::{Limits, Tenant, TenantName};
use crate::pool::metering::Totals;
use crate::protocol::wire::{PgError, SqlState};

/// What quotas count. Signed, because an offset takes away what the meter saw in earlier months.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Spending {
    pub(super) transactions: i64,
    pub(super) server_us: i64,
}

impl Spending {
    pub(super) fn minus(self, metered: &Totals) -> Self {
        Self {
            transactions: self.transactions.saturating_sub_unsigned(metered.transactions),
            server_us: self.server_us.saturating_sub(micros(metered.server_time)),
        }
    }
}

/// What a tenant has used this month, on all poolers, as far as this one knows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Spent {
    transactions: u64,
    server_time: Duration,
}

/// A tenant's quotas and what is left of them, for the tenant to read.
#[derive(Debug, serde::Serialize)]
pub(crate) struct QuotaLeft {
    monthly_transactions: Option<u64>,
    pub(crate) monthly_transactions_left: Option<u64>,
    monthly_server_time_ms: Option<u64>,
    pub(crate) monthly_server_time_left_ms: Option<u64>,
    month_ends_after_ms: u64,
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
        let offsets =
            metered.into_iter().map(|(tenant, totals)| (tenant, Spending::default().minus(&totals)));
        *self.0.write() = offsets.collect();
    }
}

pub(super) fn has_quota(limits: &Limits) -> bool {
    limits.monthly_transactions.is_some() || limits.monthly_server_time.is_some()
}

impl Spent {
    pub(super) fn check(self, tenant: &Tenant, month_ends_after: Duration) -> Result<QuotaLeft, PgError> {
        let millis = |time: Duration| time.as_millis() as u64;
        let Limits { monthly_transactions, monthly_server_time, .. } = *tenant.limits;
        let quota = match (monthly_transactions, monthly_server_time) {
            (Some(most), _) if self.transactions >= most => format!("{most} transactions"),
            (_, Some(most)) if self.server_time >= most => {
                format!("{} of server time", humantime::format_duration(most))
            }
            _ => {
                return Ok(QuotaLeft {
                    monthly_transactions,
                    monthly_transactions_left: monthly_transactions.map(|most| most - self.transactions),
                    monthly_server_time_ms: monthly_server_time.map(millis),
                    monthly_server_time_left_ms: monthly_server_time
                        .map(|most| millis(most - self.server_time)),
                    month_ends_after_ms: millis(month_ends_after),
                });
            }
        };
        let message = format!("tenant \"{}\" has used its monthly quota of {quota}", tenant.name);
        Err(PgError::new(SqlState::CONFIGURATION_LIMIT_EXCEEDED, message)
            .with_detail(format!("retry_after_ms={}", millis(month_ends_after)))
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
        offsets.update([(acme.clone(), everywhere.minus(&metered(30)))]);
        let spent = |transactions| Spent { transactions, server_time: Duration::from_millis(transactions) };
        assert_eq!(offsets.spent(&acme, &metered(35)), spent(105));

        offsets.restart(HashMap::from_iter([(acme.clone(), metered(35))]));
        assert_eq!(offsets.spent(&acme, &metered(37)), spent(2));
    }
}
