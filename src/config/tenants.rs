//! `[tenants.NAME]`: a tenant's id, tier and place.

use super::Config;
use super::error::{Problem, suggest};
use super::name::Identifier;
use super::section::{Result, Section};
use super::tiers::{read_limits, read_settings};
use super::url::Role;
use crate::config::tenancy::{Directory, Placement, Tenant, TenantName, TierName};

pub(super) fn read_tenant(
    name: TenantName,
    section: &mut Section<'_>,
    config: &Config,
    directory: &Directory,
) -> Result<Tenant> {
    let id = section.required("id", "\"1\"")?;
    let tier: TierName = section.required("tier", "\"free\"")?;
    let tier = directory.tier(&tier).ok_or_else(|| {
        let fix = suggest(&tier, directory.tiers().map(|tier| tier.name.as_str()));
        let fix = fix.unwrap_or_else(|| format!("add [tiers.{tier}]"));
        section.error("tier", Problem::new(format!("there is no tier `{tier}`"), fix))
    })?;
    let limits = read_limits(section, &tier.limits)?;
    Ok(Tenant {
        name,
        id,
        tier: tier.clone(),
        limits: if limits == *tier.limits { tier.limits.clone() } else { limits.into() },
        settings: read_settings(section, &tier.settings, config)?,
        placement: read_placement(section, config)?.shared(),
        status: section.or("status", "active")?,
    })
}

fn read_placement(section: &mut Section<'_>, config: &Config) -> Result<Placement> {
    let mut name = |key| Ok(section.optional(key)?.map(|Identifier(name)| name));
    let placement = Placement {
        stamp: name("stamp")?,
        database: name("database")?,
        schema: name("schema")?,
        url: section.optional("url")?.map(Box::new),
        role: read_role(section)?.map(Box::new),
    };
    let Some(stamp) = &placement.stamp else { return Ok(placement) };
    if placement.url.is_some() {
        return Err(section.error("stamp", Problem::new("url is set too", "keep one of the two")));
    }
    let stamps = || config.databases.values().flat_map(|database| database.stamps.keys().map(String::as_str));
    if !stamps().any(|known| known == stamp) {
        let fix = suggest(stamp, stamps()).unwrap_or_else(|| format!("add [databases.NAME.stamps.{stamp}]"));
        return Err(section.error("stamp", Problem::new(format!("there is no stamp `{stamp}`"), fix)));
    }
    Ok(placement)
}

pub(super) fn read_role(section: &mut Section<'_>) -> Result<Option<Role>> {
    match (section.optional("role")?, section.optional("role_password")?) {
        (Some(Identifier(name)), password) => Ok(Some(Role { name, password })),
        (None, None) => Ok(None),
        (None, Some(_)) => Err(section.missing("role", "\"acme\"")),
    }
}
