//! `[users.NAME]`: how a user proves itself, and what it may reach.

use std::sync::Arc;

use super::Config;
use super::error::{Problem, suggest};
use super::name::DatabaseName;
use super::section::{Result, Section};
use super::tenants::read_role;
use super::value::{Parse, Positive, Secret};
use crate::config::tenancy::{
    Access, ConsoleRights, Direct, Directory, Membership, TenantName, User, UserName, is_md5_hash,
    is_scram_verifier,
};
use crate::protocol::auth::Verifier;

const KINDS_OF_ACCESS: &str =
    "tenant = \"name\", tenants = [\"*\"], admin = true, monitor = true, maintenance = true or direct = true";

/// An item of `tenants`. `None` is `*`, every tenant.
struct Member(Option<TenantName>);

impl Parse for Member {
    fn parse(text: &str) -> std::result::Result<Self, Problem> {
        (text != "*").then(|| TenantName::parse(text)).transpose().map(Self)
    }
}

pub(super) fn read_user(name: UserName, section: &mut Section<'_>, config: &Config) -> Result<User> {
    let (password, previous) =
        (section.optional::<Secret>("password")?, section.optional("previous_password")?);
    let lacks_password = password.is_none();
    let user = User {
        name,
        passwords: password.into_iter().chain(previous).collect(),
        certificate: section.optional::<String>("certificate")?.map(Into::into),
        token: section.or("token", "false")?,
        networks: read_allowed(section, "networks")?,
        databases: read_allowed(section, "databases")?,
        pool_mode: section.optional("pool_mode")?,
        access: read_access(section)?,
    };
    let needs_password = user.certificate.is_none() && !user.token && !config.auth.has_password_source();
    if lacks_password && (needs_password || section.has("previous_password")) {
        return Err(section.missing("password", "\"…\""));
    }
    check_passwords(&user.passwords).map_err(|problem| section.error("password", problem))?;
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
    Ok(user)
}

/// A damaged verifier must not pass for plain text, and SCRAM offers one salt for both passwords.
fn check_passwords(passwords: &[Secret]) -> std::result::Result<(), Problem> {
    let passwords = || passwords.iter().map(Secret::expose);
    if passwords().any(is_md5_hash) {
        let fix = "write the password itself, or a verifier from `landlord hash-password`";
        return Err(Problem::new("an MD5 hash cannot serve a SCRAM login", fix));
    }
    let verifiers: Option<Vec<_>> =
        passwords().filter(|text| is_scram_verifier(text)).map(Verifier::parse).collect();
    match verifiers.as_deref() {
        None => {
            let fix = "copy it whole, or make one with `landlord hash-password`";
            Err(Problem::new("a damaged SCRAM verifier", fix))
        }
        Some([new, old]) if new.salt != old.salt => {
            let fix = "make the new one with `landlord hash-password --like OLD_VERIFIER`";
            Err(Problem::new("the two verifiers have different salts", fix))
        }
        Some(_) => Ok(()),
    }
}

/// A list that allows everything when absent. An empty one would read as the opposite, so it is refused.
fn read_allowed<T: Parse>(section: &mut Section<'_>, key: &'static str) -> Result<Box<[T]>> {
    match section.list(key)? {
        Some(list) if list.is_empty() => {
            Err(section.error(key, Problem::new("is empty", "list some, or remove the key to allow all")))
        }
        list => Ok(list.unwrap_or_default().into()),
    }
}

/// Must be the last to read a user's section, so that a misspelt key is reported as such.
fn read_access(section: &mut Section<'_>) -> Result<Access> {
    let kinds = [
        section.optional("tenant")?.map(Access::Tenant),
        section.list("tenants")?.map(membership).map(Access::Service),
        section.or::<bool>("maintenance", "false")?.then_some(Access::Maintenance),
        read_direct_or_console(section)?,
    ];
    section.refuse_unknown_keys()?;
    let mut kinds = kinds.into_iter().flatten();
    let problem = match (kinds.next(), kinds.next()) {
        (Some(access), None) => return Ok(access),
        (None, _) => Problem::new("has access to nothing", format!("add one of {KINDS_OF_ACCESS}")),
        (Some(_), Some(_)) => {
            Problem::new("has two kinds of access", format!("keep one of {KINDS_OF_ACCESS}"))
        }
    };
    Err(section.error("", problem))
}

fn membership(members: Vec<Member>) -> Membership {
    let names: Option<_> = members.into_iter().map(|Member(name)| name).collect();
    names.map_or(Membership::All, |names| Membership::Only(Arc::new(names)))
}

/// These go together, since a direct user may have the console as well.
fn read_direct_or_console(section: &mut Section<'_>) -> Result<Option<Access>> {
    let monitor = section.or::<bool>("monitor", "false")?.then_some(ConsoleRights::ReadOnly);
    let console = section.or::<bool>("admin", "false")?.then_some(ConsoleRights::Full).or(monitor);
    if section.or("direct", "false")? {
        let max_connections = section.optional("max_connections")?.map(Positive::get);
        let direct = Direct { role: read_role(section)?, max_connections, console };
        return Ok(Some(Access::Direct(direct.into())));
    }
    Ok(console.map(|rights| match rights {
        ConsoleRights::Full => Access::Admin,
        ConsoleRights::ReadOnly => Access::Monitor,
    }))
}

/// With a catalog, a user may name a tenant that does not exist yet.
pub(super) fn check_references(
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
    if let Some(name) = user.databases.iter().find(|name| config.database_for(user, name).is_none()) {
        let fix = suggest(name, config.databases.keys().map(DatabaseName::as_str))
            .unwrap_or_else(|| "remove it".into());
        return Err(section.error("databases", Problem::new(format!("there is no database `{name}`"), fix)));
    }
    let needs_url_role = matches!(user.access, Access::Tenant(_) | Access::Service(_));
    let mut usable = config.databases.values().filter(|database| user.may_use(&database.name));
    if needs_url_role
        && !config.databases.is_empty()
        && usable.all(|database| database.home.url.user.is_empty())
    {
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
