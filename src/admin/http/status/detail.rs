//! One tenant on the status page: its limits and their use, its pins, what it runs, and its heaviest statements.

use std::cmp::Reverse;
use std::time::Duration;

use serde_json::{Value, json};

use super::{millis, section, wording};
use crate::admin::top::Load;
use crate::catalog;
use crate::config::tenancy::Tenant;
use crate::proxy::clients::{Activity, ClientView};
use crate::proxy::state::State;

/// Of each list.
const LISTED: usize = 24;

pub(super) fn render(state: &State, tenant: &Tenant, load: Load) -> Value {
    let clients = state.clients.of_tenant(&tenant.name);
    let mut statements = state.statements.list(|account| account.tenant.as_ref() == Some(&tenant.name));
    statements.sort_by_key(|(_, statement)| Reverse((statement.recent, statement.server_time)));
    let recent = statements.iter().map(|(_, statement)| statement.recent).sum::<Duration>();
    let statements = statements.iter().map(|(account, statement)| {
        json!({
            "database": account.database, "text": statement.text, "calls": statement.calls,
            "total": millis(statement.server_time), "longest": millis(statement.longest),
            "share": statement.recent.div_duration_f64(recent.max(Duration::from_nanos(1))),
        })
    });
    json!({
        "name": tenant.name, "tier": tenant.tier.name, "status": tenant.status.to_string(),
        "waits_for": load.wait_reason.map(wording::cause), "longest_wait": millis(load.oldest_wait),
        "limits": limits(state, tenant, load),
        "running": oldest_first(&clients, running),
        "pins": oldest_first(&clients, pin),
        "statements": section(statements, LISTED),
    })
}

/// Each limit's key, its value, and how much of it is in use.
fn limits(state: &State, tenant: &Tenant, load: Load) -> Vec<(&'static str, String, String)> {
    let limits = &tenant.limits;
    let time = |time| humantime::format_duration(time).to_string();
    let clients = state.pools.clients_of(&tenant.name);
    let mut rows = vec![
        ("max_connections", limits.max_connections.to_string(), format!("{} held", load.active)),
        ("max_queue", limits.max_queue.to_string(), format!("{} waiting", load.waiting)),
        (
            "max_clients",
            limits.max_clients.map_or("off".into(), |most| most.to_string()),
            format!("{clients} connected"),
        ),
    ];
    if let Some((rate, (left, burst))) = limits.rate.zip(state.pools.tokens_of(tenant)) {
        rows.push(("rate", rate.to_string(), format!("{left} of {burst} tokens left")));
    }
    let quota = catalog::check_quota(&state.catalog, tenant).ok().flatten();
    let left = |left: Option<String>| left.map_or("a quota is used up".into(), |left| format!("{left} left"));
    if let Some(most) = limits.monthly_transactions {
        let count = quota.as_ref().and_then(|quota| quota.monthly_transactions_left);
        rows.push(("monthly_transactions", most.to_string(), left(count.map(|count| count.to_string()))));
    }
    if let Some(most) = limits.monthly_server_time {
        let ms = quota.as_ref().and_then(|quota| quota.monthly_server_time_left_ms);
        rows.push((
            "monthly_server_time",
            time(most),
            left(ms.map(|ms| time(Duration::from_secs(ms / 1000)))),
        ));
    }
    rows.push(("weight", limits.weight.to_string(), String::new()));
    let timeouts = [
        ("queue_timeout", Some(limits.queue_timeout)),
        ("statement_timeout", limits.statement_timeout),
        ("transaction_timeout", limits.transaction_timeout),
        ("idle_in_transaction_timeout", limits.idle_in_transaction_timeout),
    ];
    rows.extend(timeouts.into_iter().filter_map(|(key, limit)| Some((key, time(limit?), String::new()))));
    rows
}

/// A row for each client that `describe` gives a server's pid, an age and a text.
fn oldest_first(clients: &[ClientView], describe: fn(&ClientView) -> Option<(i32, Duration, &str)>) -> Value {
    let mut rows: Vec<_> = clients.iter().filter_map(|client| Some((client, describe(client)?))).collect();
    rows.sort_by_key(|&(_, (_, age, _))| Reverse(age));
    let rows = rows.into_iter().map(|(client, (pid, age, text))| {
        json!({
            "client": client.id, "user": client.user, "application": client.application_name,
            "pid": pid, "age": millis(age), "text": text,
        })
    });
    section(rows, LISTED)
}

fn running(client: &ClientView) -> Option<(i32, Duration, &str)> {
    let Activity::Active { pid, since } = client.activity else { return None };
    Some((pid, since.elapsed(), client.statement.as_deref().unwrap_or_default()))
}

fn pin(client: &ClientView) -> Option<(i32, Duration, &str)> {
    let Activity::Pinned { pid, reason } = client.activity else { return None };
    Some((pid, client.last_request.elapsed().unwrap_or_default(), reason))
}
