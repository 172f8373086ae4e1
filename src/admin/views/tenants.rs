//! Views of tenants and tiers: their limits, their load now, and what they have used.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::{View, count_by};
use crate::admin::table::SqlType::{Float8, Int4, Int8, Text};
use crate::admin::table::Value;
use crate::admin::top::{self, Load, TopRow};
use crate::config::tenancy::{Tenant, Tier, TierName};
use crate::pool::Scope;
use crate::pool::metering::{Account, Tally};
use crate::proxy::state::State;

pub(super) struct TenantRow {
    tenant: Arc<Tenant>,
    paused: bool,
    clients: usize,
    load: Load,
}

fn tenants(state: &State) -> Vec<TenantRow> {
    let loads = top::loads(state);
    let of_tenant = |scope| if let Scope::Tenant(name) = scope { Some(name) } else { None };
    let paused: HashSet<_> = state.pools.paused().into_iter().filter_map(of_tenant).collect();
    let clients = count_by(state.clients.list().into_iter().filter_map(|client| client.tenant));
    let row = |tenant: &Arc<Tenant>| TenantRow {
        tenant: tenant.clone(),
        paused: paused.contains(&tenant.name),
        clients: clients(&tenant.name),
        load: loads.get(&Some(tenant.name.clone())).copied().unwrap_or_default(),
    };
    let mut rows: Vec<_> = state.published.directory().tenants().map(row).collect();
    rows.sort_unstable_by(|a, b| a.tenant.name.cmp(&b.tenant.name));
    rows
}

pub(super) const TENANTS: View<TenantRow> = View {
    collect_rows: tenants,
    columns: &[
        ("tenant", Text, |row| Value::text(&row.tenant.name)),
        ("id", Text, |row| Value::text(&row.tenant.id)),
        ("tier", Text, |row| Value::text(&row.tenant.tier.name)),
        ("status", Text, |row| Value::text(row.tenant.status)),
        ("paused", Int4, |row| Value::int(row.paused)),
        ("clients", Int4, |row| Value::int(row.clients)),
        ("sv_active", Int4, |row| Value::int(row.load.active)),
        ("max_connections", Int4, |row| Value::int(row.tenant.limits.max_connections)),
        ("cl_waiting", Int4, |row| Value::int(row.load.waiting)),
        ("max_queue", Int4, |row| Value::int(row.tenant.limits.max_queue)),
        ("maxwait_ms", Float8, |row| Value::millis(row.load.oldest_wait)),
        ("wait_reason", Text, |row| Value::maybe(row.load.wait_reason)),
        ("weight", Int4, |row| Value::int(row.tenant.limits.weight)),
        ("rate", Text, |row| Value::maybe(row.tenant.limits.rate)),
        ("burst", Int4, |row| Value::maybe_int(row.tenant.limits.rate.and(Some(row.tenant.limits.burst())))),
        ("stamp", Text, |row| Value::maybe(row.tenant.placement.stamp.as_ref())),
    ],
};

pub(super) struct TierRow {
    tier: Arc<Tier>,
    tenants: usize,
    load: Load,
}

fn tiers(state: &State) -> Vec<TierRow> {
    let directory = state.published.directory();
    let mut loads = HashMap::<&TierName, Load>::new();
    for view in state.pools.tenants() {
        if let Some(tenant) = view.tenant.as_ref().and_then(|name| directory.tenant(name)) {
            loads.entry(&tenant.tier.name).or_default().add(&view);
        }
    }
    let members = count_by(directory.tenants().map(|tenant| tenant.tier.name.clone()));
    let row = |tier: &Arc<Tier>| TierRow {
        tier: tier.clone(),
        tenants: members(&tier.name),
        load: loads.get(&tier.name).copied().unwrap_or_default(),
    };
    directory.tiers().map(row).collect()
}

pub(super) const TIERS: View<TierRow> = View {
    collect_rows: tiers,
    columns: &[
        ("tier", Text, |row| Value::text(&row.tier.name)),
        ("tenants", Int4, |row| Value::int(row.tenants)),
        ("sv_active", Int4, |row| Value::int(row.load.active)),
        ("cl_waiting", Int4, |row| Value::int(row.load.waiting)),
        ("max_connections", Int4, |row| Value::int(row.tier.limits.max_connections)),
        ("total_connections", Int4, |row| Value::maybe_int(row.tier.total_connections)),
        ("reserve", Int4, |row| Value::int(row.tier.reserve)),
        ("weight", Int4, |row| Value::int(row.tier.limits.weight)),
        ("max_clients", Int4, |row| Value::maybe_int(row.tier.limits.max_clients)),
        ("max_queue", Int4, |row| Value::int(row.tier.limits.max_queue)),
        ("queue_timeout", Text, |row| Value::duration(row.tier.limits.queue_timeout)),
        ("rate", Text, |row| Value::maybe(row.tier.limits.rate)),
        ("burst", Int4, |row| Value::maybe_int(row.tier.limits.rate.and(Some(row.tier.limits.burst())))),
        ("on_rate", Text, |row| Value::text(row.tier.limits.on_rate)),
        ("statement_timeout", Text, |row| Value::duration(row.tier.limits.statement_timeout)),
        ("transaction_timeout", Text, |row| Value::duration(row.tier.limits.transaction_timeout)),
        ("idle_in_transaction_timeout", Text, |row| {
            Value::duration(row.tier.limits.idle_in_transaction_timeout)
        }),
        ("monthly_transactions", Int8, |row| Value::maybe_int(row.tier.limits.monthly_transactions)),
        ("monthly_server_time", Text, |row| Value::duration(row.tier.limits.monthly_server_time)),
    ],
};

pub(super) struct UsageRow {
    account: Arc<Account>,
    tally: Tally,
}

fn usage(state: &State) -> Vec<UsageRow> {
    let mut accounts = state.meter.accounts();
    accounts.sort_unstable_by(|a, b| (&a.database, &a.tenant).cmp(&(&b.database, &b.tenant)));
    accounts.into_iter().map(|account| UsageRow { tally: account.tally(), account }).collect()
}

pub(super) const USAGE: View<UsageRow> = View {
    collect_rows: usage,
    columns: &[
        ("database", Text, |row| Value::text(&row.account.database)),
        ("tenant", Text, |row| Value::maybe(row.account.tenant.as_ref())),
        ("transactions", Int8, |row| Value::Int(row.tally.totals.transactions)),
        ("statements", Int8, |row| Value::Int(row.tally.totals.statements)),
        ("server_ms", Float8, |row| Value::millis(row.tally.totals.server_time)),
        ("wait_ms", Float8, |row| Value::millis(row.tally.totals.wait_time)),
        ("rows", Int8, |row| Value::Int(row.tally.totals.rows)),
        ("bytes_in", Int8, |row| Value::Int(row.tally.totals.bytes_in)),
        ("bytes_out", Int8, |row| Value::Int(row.tally.totals.bytes_out)),
        ("errors", Int8, |row| Value::Int(row.tally.totals.errors)),
        ("refusals", Int8, |row| Value::Int(row.tally.totals.refusals)),
        ("p50_ms", Float8, |row| Value::millis(row.tally.latency.quantile(0.5))),
        ("p99_ms", Float8, |row| Value::millis(row.tally.latency.quantile(0.99))),
    ],
};

pub(super) const TOP: View<TopRow> = View {
    collect_rows: |state| top::rows(state, &state.recent.window(), &state.pools.verdicts()),
    columns: &[
        ("tenant", Text, |row| Value::maybe(row.ranked.tenant.as_ref())),
        ("share_percent", Float8, |row| Value::Float((row.ranked.share * 1000.0).round() / 10.0)),
        ("noisy", Text, |row| Value::yes_no(row.noisy)),
        ("tps", Float8, |row| Value::rounded(row.ranked.rate)),
        ("server_ms", Float8, |row| Value::millis(row.ranked.tally.totals.server_time)),
        ("wait_ms", Float8, |row| Value::millis(row.ranked.tally.totals.wait_time)),
        ("p50_ms", Float8, |row| Value::millis(row.ranked.tally.latency.quantile(0.5))),
        ("p99_ms", Float8, |row| Value::millis(row.ranked.tally.latency.quantile(0.99))),
        ("errors", Int8, |row| Value::Int(row.ranked.tally.totals.errors)),
        ("refusals", Int8, |row| Value::Int(row.ranked.tally.totals.refusals)),
        ("sv_active", Int4, |row| Value::int(row.load.active)),
        ("cl_waiting", Int4, |row| Value::int(row.load.waiting)),
        ("maxwait_ms", Float8, |row| Value::millis(row.load.oldest_wait)),
        ("wait_reason", Text, |row| Value::maybe(row.load.wait_reason)),
    ],
};
