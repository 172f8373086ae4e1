//! Views of the process as a whole.

use super::{VIEWS, View, pgbouncer_keys};
use crate::admin::command;
use crate::admin::table::SqlType::{Int4, Text};
use crate::admin::table::Value;
use crate::config::KeyValue;
use crate::pool::{FleetMode, Scope};
use crate::proxy::state::State;
use crate::util;

pub(super) const VERSION: View<()> = View {
    collect_rows: |_| vec![()],
    columns: &[("version", Text, |()| Value::Text(format!("Landlord {}", util::VERSION)))],
};

pub(super) const HELP: View<(String, &str)> = View {
    collect_rows: |_| {
        let views = VIEWS.iter().map(|(name, summary, view)| {
            (format!("SHOW {name}{}", if view.has_tenant() { " [tenant]" } else { "" }), *summary)
        });
        views.chain(command::HELP.iter().map(|&(usage, summary)| (usage.to_owned(), summary))).collect()
    },
    columns: &[("command", Text, |row| Value::text(&row.0)), ("description", Text, |row| Value::text(row.1))],
};

/// Each key, and whether it can be changed.
pub(super) const CONFIG: View<(KeyValue, bool)> = View {
    collect_rows: |state| {
        let config = state.published.config();
        let ours = config.entries().iter().map(|entry| (entry.clone(), entry.is_changeable()));
        let derived =
            |(key, value): (&str, _)| (KeyValue { key: key.into(), value, default: String::new() }, false);
        let mut entries: Vec<_> = ours.chain(pgbouncer_keys::of(&config).map(derived)).collect();
        entries.sort_by(|a, b| a.0.key.cmp(&b.0.key));
        entries
    },
    columns: &[
        ("key", Text, |(entry, _)| Value::text(&entry.key)),
        ("value", Text, |(entry, _)| Value::text(&entry.value)),
        ("default", Text, |(entry, _)| Value::text(&entry.default)),
        ("changeable", Text, |(_, is_changeable)| Value::yes_no(*is_changeable)),
    ],
};

pub(super) const LISTS: View<(&str, usize)> = View {
    collect_rows: lists,
    columns: &[("list", Text, |row| Value::text(row.0)), ("items", Int4, |row| Value::int(row.1))],
};

pub(super) const STATE: View<(&str, Value)> = View {
    collect_rows: condition,
    columns: &[("key", Text, |row| Value::text(row.0)), ("value", Text, |row| row.1.clone())],
};

/// The zeros are PgBouncer's peers, slab caches and DNS cache, which its exporters insist on.
fn lists(state: &State) -> Vec<(&'static str, usize)> {
    let (directory, pools) = (state.published.directory(), state.pools.pools());
    vec![
        ("databases", state.pools.database_names().len()),
        ("users", directory.users().len()),
        ("peers", 0),
        ("pools", pools.len()),
        ("peer_pools", 0),
        ("free_clients", 0),
        ("used_clients", state.clients.count()),
        ("login_clients", state.service.arriving.get()),
        ("free_servers", 0),
        ("used_servers", pools.iter().map(|pool| pool.active + pool.idle + pool.dialing).sum()),
        ("dns_names", 0),
        ("dns_zones", 0),
        ("dns_queries", 0),
        ("dns_pending", 0),
        ("tenants", directory.tenants().len()),
        ("tiers", directory.tiers().len()),
    ]
}

fn condition(state: &State) -> Vec<(&'static str, Value)> {
    let (config, service, paused) = (state.published.config(), &state.service, state.pools.paused());
    let all_paused = config.databases.keys().all(|name| paused.contains(&Scope::Database(name.clone())))
        && (config.wildcard.is_none() || state.pools.pauses_new_databases());
    let catalog = state.catalog.status();
    let link = if catalog.connected { "connected" } else { "unreachable" };
    let fleet = match state.pools.fleet_mode() {
        FleetMode::Alone => "off".to_owned(),
        FleetMode::Leasing => "connected".to_owned(),
        FleetMode::Fallback { poolers } => format!("unreachable; using 1/{poolers} of each limit"),
    };
    vec![
        ("active", Value::yes_no(!all_paused)),
        ("paused", Value::yes_no(all_paused)),
        ("suspended", Value::yes_no(false)),
        ("stopping", Value::yes_no(service.shutdown().is_some())),
        ("last_reload_failed", Value::yes_no(service.last_reload_failed())),
        ("catalog", Value::text(if config.catalog.is_some() { link } else { "off" })),
        ("catalog_rejected_entries", Value::text(catalog.rejected)),
        ("fleet", Value::Text(fleet)),
        ("uptime_seconds", Value::text(service.uptime().as_secs())),
    ]
}
