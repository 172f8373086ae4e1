//! `[tiers.NAME]`, and the limits and settings that a tenant may override.

use std::sync::Arc;

use super::Config;
use super::error::Problem;
use super::name::SettingName;
use super::section::{FreeKey, Result, Section};
use super::value::{Parse, Positive, Quota};
use crate::config::tenancy::{Limits, Tier, TierName};
use crate::protocol::wire::Setting;

const MAX_SETTINGS: usize = 256;

pub(super) fn read_tier(name: TierName, section: &mut Section<'_>, config: &Config) -> Result<Tier> {
    Ok(Tier {
        name,
        total_connections: section.optional("total_connections")?.map(Positive::get),
        reserve: section.or("reserve", "0")?,
        limits: read_limits(section, &Limits::default())?.into(),
        settings: read_settings(section, &Arc::default(), config)?,
    })
}

/// `base`, with whatever the section overrides.
pub(super) fn read_limits(section: &mut Section<'_>, base: &Limits) -> Result<Limits> {
    Ok(Limits {
        max_connections: section.optional("max_connections")?.map_or(base.max_connections, Positive::get),
        weight: section.optional("weight")?.map_or(base.weight, Positive::get),
        max_queue: section.optional("max_queue")?.unwrap_or(base.max_queue),
        queue_timeout: section.optional("queue_timeout")?.unwrap_or(base.queue_timeout),
        rate: section.optional("rate")?.unwrap_or(base.rate),
        burst: section.optional("burst")?.map(Positive::get).or(base.burst),
        on_rate: section.optional("on_rate")?.unwrap_or(base.on_rate),
        max_clients: section
            .optional::<Option<Positive>>("max_clients")?
            .map_or(base.max_clients, |cap| cap.map(Positive::get)),
        pinning: section.optional("pinning")?.unwrap_or(base.pinning),
        statement_timeout: section.optional("statement_timeout")?.unwrap_or(base.statement_timeout),
        transaction_timeout: section.optional("transaction_timeout")?.unwrap_or(base.transaction_timeout),
        idle_in_transaction_timeout: section
            .optional("idle_in_transaction_timeout")?
            .unwrap_or(base.idle_in_transaction_timeout),
        replicas: section.optional("replicas")?.unwrap_or(base.replicas),
        monthly_transactions: section.optional("monthly_transactions")?.unwrap_or(base.monthly_transactions),
        monthly_server_time: section
            .optional::<Option<Quota>>("monthly_server_time")?
            .map_or(base.monthly_server_time, |quota| quota.map(|Quota(time)| time)),
    })
}

/// `base`, with whatever the section's `settings` add or replace.
pub(super) fn read_settings(
    section: &mut Section<'_>,
    base: &Arc<[Setting]>,
    config: &Config,
) -> Result<Arc<[Setting]>> {
    let written = section.free_form("settings")?;
    if written.is_empty() {
        return Ok(base.clone());
    }
    if written.len() > MAX_SETTINGS {
        return Err(
            section.error("settings", Problem::new("too many", format!("keep at most {MAX_SETTINGS}")))
        );
    }
    let mut settings = base.to_vec();
    for FreeKey { name, value, origin } in written {
        let checked = check_setting(&name, &value, config);
        let name =
            checked.map_err(|problem| problem.at(origin, section.full(&format!("settings.{name}"))))?;
        settings.retain(|(other, _)| *other != name);
        settings.push((name, value));
    }
    Ok(settings.into())
}

fn check_setting(name: &str, value: &str, config: &Config) -> std::result::Result<String, Problem> {
    let SettingName(name) = Parse::parse(name)?;
    if name == config.tenant_setting || name.starts_with("landlord.") {
        Err(Problem::new("the pooler sets this itself", "remove it"))
    } else if name == "role" || name == "session_authorization" {
        Err(Problem::new("a client could undo this", "give the tenant a `role` key instead"))
    } else if value.contains('\0') {
        Err(Problem::new("has a NUL character, which PostgreSQL cannot carry", "remove it"))
    } else {
        Ok(name)
    }
}
