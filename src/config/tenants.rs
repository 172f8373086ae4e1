//! `[tiers]`, `[tenants]` and `[users]`, and the catalog's rows, which have the same keys.

use std::sync::Arc;

use super::Config;
use super::error::{Problem, suggest};
use super::name::{DatabaseName, Identifier, SettingName};
use super::section::{Context, Result, Section};
use super::tree::Node;
use super::url::Role;
use super::value::{Parse, Positive, Quota, Secret};
use crate::tenancy::{
    Access, Direct, Directory, Limits, Membership, Placement, Rate, Tenant, TenantName, Tier, TierName, User,
    UserName,
};
use crate::wire::Setting;

const MAX_SETTINGS: usize = 256;

/// An item of `tenants`, where `*` is every tenant.
enum Member {
    All,
    One(TenantName),
}

impl Parse for Member {
    fn parse(text: &str) -> std::result::Result<Self, Problem> {
        if text == "*" { Ok(Self::All) } else { TenantName::parse(text).map(Self::One) }
    }
}

pub(super) fn read_directory(section: &mut Section<'_>, config: &Config) -> Result<Directory> {
    section.unlisted();
    let mut directory = Directory::default();
    section.each("tiers", |name, section| {
        directory.put_tier(read_tier(name, section, config)?);
        Ok(())
    })?;
    section.each("tenants", |name, section| {
        let tenant = read_tenant(name, section, config, &directory)?;
        directory.put_tenant(tenant).map_err(|problem| section.error("id", problem))
    })?;
    section.each("users", |name, section| {
        let user = read_user(name, section, config)?;
        check_references(&user, section, config, &directory)?;
        directory.put_user(user).map_err(|problem| section.error("", problem))
    })?;
    Ok(directory)
}

/// A row is a JSON object with the keys of the file's section. It cannot name a file or a variable.
impl Config {
    pub(crate) fn tier_from_row(&self, name: &str, row: &serde_json::Value) -> Result<Tier> {
        read_row(name, row, |name, section| read_tier(name, section, self))
    }

    /// The row's tier is looked up in `directory`.
    pub(crate) fn tenant_from_row(
        &self,
        name: &str,
        row: &serde_json::Value,
        directory: &Directory,
    ) -> Result<Tenant> {
        read_row(name, row, |name, section| read_tenant(name, section, self, directory))
    }

    pub(crate) fn user_from_row(&self, name: &str, row: &serde_json::Value) -> Result<User> {
        read_row(name, row, |name, section| read_user(name, section, self))
    }
}

fn read_row<N: Parse, T>(
    name: &str,
    row: &serde_json::Value,
    read: impl FnOnce(N, &mut Section<'_>) -> Result<T>,
) -> Result<T> {
    let node = Node::from_json(row);
    let name = N::parse(name).map_err(|problem| problem.at(&node.origin, "name"))?;
    Context::new(None).read(&node, |section| read(name, section))
}

fn read_tier(name: TierName, section: &mut Section<'_>, config: &Config) -> Result<Tier> {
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
    let rate: Option<Option<Rate>> = section.optional("rate")?;
    let burst = section.optional("burst")?.map(Positive::get);
    Ok(Limits {
        max_connections: section.optional("max_connections")?.map_or(base.max_connections, Positive::get),
        weight: section.optional("weight")?.map_or(base.weight, Positive::get),
        max_queue: section.optional("max_queue")?.unwrap_or(base.max_queue),
        queue_timeout: section.optional("queue_timeout")?.unwrap_or(base.queue_timeout),
        rate: rate.unwrap_or(base.rate),
        burst: burst
            .or(rate.flatten().filter(|_| base.rate.is_none()).map(Rate::default_burst))
            .unwrap_or(base.burst),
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
fn read_settings(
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
    for (name, value, origin) in written {
        let checked = check_setting(&name, &value, config);
        let name =
            checked.map_err(|problem| section.error_at(&format!("settings.{name}"), origin, problem))?;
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

fn read_tenant(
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
        placement: read_placement(section, config)?,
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

fn read_role(section: &mut Section<'_>) -> Result<Option<Role>> {
    match (section.optional("role")?, section.optional("role_password")?) {
        (Some(Identifier(name)), password) => Ok(Some(Role { name, password })),
        (None, None) => Ok(None),
        (None, Some(_)) => Err(section.missing("role", "\"acme\"")),
    }
}

fn read_user(name: UserName, section: &mut Section<'_>, config: &Config) -> Result<User> {
    let passwords = [section.optional::<Secret>("password")?, section.optional("previous_password")?];
    let user = User {
        name,
        passwords: passwords.into_iter().flatten().collect(),
        certificate: section.optional("certificate")?,
        token: section.or("token", "false")?,
        networks: read_allowed(section, "networks")?,
        databases: read_allowed::<DatabaseName>(section, "databases")?,
        pool_mode: section.optional("pool_mode")?,
        access: read_access(section)?,
    };
    if section.has("previous_password") && !section.has("password") {
        return Err(section.missing("password", "\"…\""));
    }
    user.check_passwords().map_err(|problem| section.error("password", problem))?;
    let refuse = |key, what, fix| Err(section.error(key, Problem::new(what, fix)));
    if user.token && (config.auth.jwt.is_none() || !matches!(user.access, Access::Service(_))) {
        return refuse(
            "token",
            "is for service logins, with [auth.jwt]",
            "add that section, and `tenants` here",
        );
    }
    if user.certificate.is_some() && config.tls.as_ref().is_none_or(|tls| tls.client_ca.is_none()) {
        return refuse("certificate", "no CA is trusted for clients", "set client_ca under [tls]");
    }
    if user.passwords.is_empty()
        && user.certificate.is_none()
        && !user.token
        && !config.auth.has_password_source()
    {
        return Err(section.missing("password", "\"…\""));
    }
    Ok(user)
}

/// A list that allows everything when absent. An empty one would read as the opposite, so it is refused.
fn read_allowed<T: Parse>(section: &mut Section<'_>, key: &'static str) -> Result<Vec<T>> {
    match section.list(key)? {
        Some(list) if list.is_empty() => {
            Err(section.error(key, Problem::new("is empty", "list some, or remove the key to allow all")))
        }
        list => Ok(list.unwrap_or_default()),
    }
}

/// Must be the last to read a user's section, so that a misspelt key is reported as such.
fn read_access(section: &mut Section<'_>) -> Result<Access> {
    let membership = |members: Vec<Member>| {
        let names = members.into_iter().map(|member| match member {
            Member::All => None,
            Member::One(name) => Some(name),
        });
        Access::Service(names.collect::<Option<_>>().map_or(Membership::All, Membership::Only))
    };
    let mut kinds =
        vec![section.optional("tenant")?.map(Access::Tenant), section.list("tenants")?.map(membership)];
    kinds.push(section.or::<bool>("maintenance", "false")?.then_some(Access::Maintenance));
    let monitor = section.or::<bool>("monitor", "false")?.then_some(Access::Monitor);
    let console = section.or::<bool>("admin", "false")?.then_some(Access::Admin).or(monitor);
    if section.or("direct", "false")? {
        let max_connections = section.optional("max_connections")?.map(Positive::get);
        kinds.push(Some(Access::Direct(
            Direct { role: read_role(section)?, max_connections, console }.into(),
        )));
    } else {
        kinds.push(console);
    }
    section.refuse_unknown_keys()?;
    let mut kinds = kinds.into_iter().flatten();
    let choices = "tenant = \"name\", tenants = [\"*\"], admin = true, monitor = true, maintenance = true or direct = true";
    match (kinds.next(), kinds.next()) {
        (Some(access), None) => Ok(access),
        (None, _) => {
            Err(section.error("", Problem::new("has access to nothing", format!("add one of {choices}"))))
        }
        (Some(_), Some(_)) => {
            Err(section.error("", Problem::new("has two kinds of access", format!("keep one of {choices}"))))
        }
    }
}

/// With a catalog, a user may name a tenant that does not exist yet.
fn check_references(
    user: &User,
    section: &Section<'_>,
    config: &Config,
    directory: &Directory,
) -> Result<()> {
    let is_unknown = |name: &&TenantName| config.catalog.is_none() && directory.tenant(name).is_none();
    let unknown = match &user.access {
        Access::Tenant(name) => Some(name).filter(is_unknown).map(|name| ("tenant", name)),
        Access::Service(Membership::Only(names)) => {
            names.iter().find(is_unknown).map(|name| ("tenants", name))
        }
        _ => None,
    };
    if let Some((key, name)) = unknown {
        let fix = suggest(name, directory.tenants().map(|tenant| tenant.name.as_str()));
        let fix = fix.unwrap_or_else(|| format!("add [tenants.{name}]"));
        return Err(section.error(key, Problem::new(format!("there is no tenant `{name}`"), fix)));
    }
    if let Some(name) = user.databases.iter().find(|name| config.database(name).is_none()) {
        let fix = suggest(name, config.databases.keys().map(DatabaseName::as_str))
            .unwrap_or_else(|| "remove it".into());
        return Err(section.error("databases", Problem::new(format!("there is no database `{name}`"), fix)));
    }
    let needs_url_role = matches!(user.access, Access::Tenant(_) | Access::Service(_));
    let mut usable = config.databases.values().filter(|database| user.may_use(&database.name));
    if needs_url_role && usable.all(|database| database.home.url.user.is_empty()) {
        let fix = "put the role that tenants share in it, as in postgres://app:password@host/app";
        return Err(section.error("", Problem::new("its database's url names no role", fix)));
    }
    if user.access == Access::Maintenance
        && config.databases.values().all(|database| database.maintenance.is_none())
    {
        let fix = "add [databases.NAME.maintenance] with role and role_password";
        return Err(section.error("maintenance", Problem::new("no database has a maintenance role", fix)));
    }
    Ok(())
}
