//! `tenant list` and `tenant show`.

use std::sync::Arc;
use std::time::Duration;

use super::Items;
use super::error::Result;
use super::tenant_lock::{TenantLock, find, kept_elsewhere};
use crate::catalog::{Survey, Wanted};
use crate::config::Config;
use crate::config::tenancy::{Access, Limits, Placement};

pub(super) async fn list(config: &Arc<Config>) -> Result<Vec<Vec<String>>> {
    let survey = Survey::take(config, Wanted::Everything).await?;
    let mut tenants: Vec<_> = survey.directory.tenants().collect();
    tenants.sort_unstable_by_key(|tenant| &tenant.name);
    let valid = tenants.into_iter().map(|tenant| {
        let (place, source) = (describe(&tenant.placement), source(config, &tenant.name));
        [&*tenant.name, &tenant.id, &tenant.tier.name, tenant.status.as_str(), &place, source, ""]
            .map(String::from)
    });
    let rejected = survey.rejected.iter().map(|entry| {
        [&*entry.name, "", "", &format!("rejected {}", entry.kind), "", "catalog", &entry.reason]
            .map(String::from)
    });
    Ok(valid.chain(rejected).map(Vec::from).collect())
}

pub(super) async fn show(config: &Arc<Config>, name: &str) -> Result<Items> {
    let survey = Survey::take(config, Wanted::Everything).await?;
    let tenant = find(&survey, name)?;
    let mut items = Items::default();
    items.add("name", &tenant.name);
    items.add("id", &tenant.id);
    items.add("tier", &tenant.tier.name);
    items.add("status", tenant.status);
    items.add("place", describe(&tenant.placement));
    if kept_elsewhere(config, name).is_none() {
        for copy in TenantLock::unlocked(config, name).await?.kept().await? {
            items.add("kept copy", describe(&copy.at.of(&tenant.placement)?));
        }
    }
    items.add("source", source(config, name));
    for ((key, value), (_, of_tier)) in limits(&tenant.limits).into_iter().zip(limits(&tenant.tier.limits)) {
        items.add(key, if value == of_tier { value } else { format!("{value} (tier: {of_tier})") });
    }
    for (setting, value) in tenant.settings.iter() {
        items.add(format!("settings.{setting}"), value);
    }
    let logins = survey.directory.users().filter_map(|user| match &user.access {
        Access::Tenant(own) if *own == tenant.name => Some(user.name.to_string()),
        Access::Service(members) if members.allows(&tenant.name) => Some(format!("{}.{name}", user.name)),
        _ => None,
    });
    let mut logins: Vec<_> = logins.collect();
    logins.sort_unstable();
    items.add("logins", logins.join(", "));
    Ok(items)
}

fn source(config: &Config, name: &str) -> &'static str {
    if config.directory.tenant(name).is_some() { "file" } else { "catalog" }
}

/// A placement in words, with no password.
pub(super) fn describe(placement: &Placement) -> String {
    let parts = [
        placement.stamp.as_ref().map(|stamp| format!("stamp {stamp}")),
        placement.url.as_ref().map(ToString::to_string),
        placement.database.as_ref().map(|database| format!("database {database}")),
        placement.schema.as_ref().map(|schema| format!("schema {schema}")),
        placement.role.as_ref().map(|role| format!("role {}", role.name)),
    ];
    let parts: Vec<_> = parts.into_iter().flatten().collect();
    if parts.is_empty() { "home".to_owned() } else { parts.join(", ") }
}

fn limits(limits: &Limits) -> [(&'static str, String); 15] {
    fn or_off(value: Option<impl ToString>) -> String {
        value.map_or_else(|| "off".to_owned(), |value| value.to_string())
    }
    let time = |time: Option<Duration>| or_off(time.map(humantime::format_duration));
    [
        ("max_connections", limits.max_connections.to_string()),
        ("weight", limits.weight.to_string()),
        ("max_queue", limits.max_queue.to_string()),
        ("queue_timeout", time(Some(limits.queue_timeout))),
        ("rate", or_off(limits.rate)),
        ("burst", limits.burst().to_string()),
        ("on_rate", limits.on_rate.to_string()),
        ("max_clients", or_off(limits.max_clients)),
        ("pinning", limits.pinning.to_string()),
        ("statement_timeout", time(limits.statement_timeout)),
        ("transaction_timeout", time(limits.transaction_timeout)),
        ("idle_in_transaction_timeout", time(limits.idle_in_transaction_timeout)),
        ("replicas", limits.replicas.to_string()),
        ("monthly_transactions", or_off(limits.monthly_transactions)),
        ("monthly_server_time", time(limits.monthly_server_time)),
    ]
}
