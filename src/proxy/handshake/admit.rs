//! Decides what a proven user may have: which database, which tenant, and whether there is room.

use std::sync::Arc;
use std::time::SystemTime;

use super::prove::Proven;
use super::startup::{Protocol, Startup};
use crate::config::tenancy::{Access, Directory, Status, Tenant, User};
use crate::config::{Config, DatabaseName, Snapshot};
use crate::protocol::wire::{PgError, Setting, SqlState};
use crate::proxy::state::State;
use crate::util::Counted;

pub(super) enum Destination {
    Console,
    Pool,
}

/// Who a client is, and what it was let in to.
pub(crate) struct Admission {
    pub(super) destination: Destination,
    pub(crate) user: Arc<User>,
    /// False for a user that came from the auth query and is in no directory.
    pub(crate) listed: bool,
    pub(crate) database: DatabaseName,
    /// The tenant for the whole connection. A service login without one chooses for each transaction.
    pub(crate) tenant: Option<Arc<Tenant>>,
    /// From the startup packet and its `options`: each name once, and never the one that chose the tenant.
    pub(crate) settings: Vec<Setting>,
    pub(crate) protocol: Protocol,
    /// When the token that it logged in with runs out.
    pub(crate) expires: Option<SystemTime>,
    /// Counts against `max_clients` until it is dropped.
    pub(crate) permit: Option<Counted>,
}

pub(super) fn decide(state: &State, proven: Proven<'_>, startup: Startup) -> Result<Admission, PgError> {
    // Loaded anew: a client can stretch its login over a reload that withdrew its user or its tenant.
    let snapshot = state.published.load();
    let Snapshot { config, directory, .. } = &**snapshot;
    if proven.listed && !directory.user(&proven.user.name).is_some_and(|now| is_unchanged(&proven.user, now))
    {
        return Err(denied("the user was changed during the login").with_hint("Connect again."));
    }
    let (destination, database) = destination(config, &proven.user, &startup.database)?;
    let mut settings = startup.settings;
    let (tenant, permit) = match destination {
        // Outside `max_clients`, so that an operator can get in to see why the pooler is full.
        Destination::Console => (None, None),
        Destination::Pool => {
            let tenant = tenant(directory, &proven, &config.tenant_setting, &mut settings)?;
            let permit = state.clients.admit(config.max_clients).ok_or_else(|| {
                PgError::new(SqlState::TOO_MANY_CONNECTIONS, "sorry, too many clients already")
                    .with_detail("The pooler has reached max_clients.")
            })?;
            (tenant, Some(permit))
        }
    };
    Ok(Admission {
        destination,
        database,
        tenant,
        permit,
        settings: last_of_each(settings),
        protocol: startup.protocol,
        expires: proven.grant.map(|grant| grant.expires),
        listed: proven.listed,
        user: proven.user,
    })
}

/// A direct user's entry has gained the password that was looked up for it.
fn is_unchanged(proven: &Arc<User>, now: &Arc<User>) -> bool {
    Arc::ptr_eq(proven, now)
        || proven == now
        || User { passwords: Box::default(), ..User::clone(proven) } == **now
}

fn denied(message: impl Into<String>) -> PgError {
    PgError::new(SqlState::INVALID_AUTHORIZATION, message)
}

fn destination(config: &Config, user: &User, asked: &str) -> Result<(Destination, DatabaseName), PgError> {
    let name = &user.name;
    match (DatabaseName::is_console(asked), matches!(user.access, Access::Admin | Access::Monitor)) {
        (true, _) if user.console_access().is_some() => Ok((Destination::Console, DatabaseName::console())),
        (true, _) => Err(denied(format!("user \"{name}\" may not use the admin console"))),
        (false, true) => Err(denied(format!("user \"{name}\" may use only the admin console"))
            .with_hint("Connect to the database \"landlord\".")),
        // One answer for both, so that a user cannot list the databases of others.
        (false, false) => match config.database(asked).filter(|_| user.may_use(asked)) {
            Some(database) => Ok((Destination::Pool, database.name.clone())),
            None => Err(PgError::new(
                SqlState::INVALID_CATALOG_NAME,
                format!("database \"{asked}\" does not exist"),
            )
            .with_detail("The pooler has no database of that name for this user.")),
        },
    }
}

/// The connection's tenant. The user, a token, the login name and startup settings may each name one, and
/// must agree. Those settings are taken out of `settings`.
fn tenant(
    directory: &Directory,
    proven: &Proven<'_>,
    tenant_setting: &str,
    settings: &mut Vec<Setting>,
) -> Result<Option<Arc<Tenant>>, PgError> {
    let user = &proven.user;
    let (own, membership) = match &user.access {
        Access::Tenant(name) => (Some(directory.tenant(name)), None),
        Access::Service(membership) => (None, Some(membership)),
        _ => return Ok(None),
    };
    if let Some((name, _)) = settings.iter().find(|(name, _)| name == crate::protocol::seal::SETTING) {
        return Err(denied(format!("only the pooler may set \"{name}\"")));
    }
    let ids: Vec<Setting> = settings.extract_if(.., |(name, _)| name == tenant_setting).collect();
    let mut named = (own.into_iter())
        .chain(proven.grant.as_ref().map(|grant| grant.tenant(directory)))
        .chain(proven.chosen.map(|name| directory.tenant(name)))
        .chain(ids.iter().filter(|(_, id)| !id.is_empty()).map(|(_, id)| directory.tenant_by_id(id)));
    let Some(first) = named.next() else { return Ok(None) };

    // Unknown and another's get one answer, so that a user cannot list tenants.
    let tenant = first
        .filter(|tenant| membership.is_none_or(|membership| membership.allows(&tenant.name)))
        .filter(|tenant| named.all(|other| other.is_some_and(|other| other.name == tenant.name)))
        .ok_or_else(|| {
            denied(format!("the tenant is unknown, or user \"{}\" may not act for it", user.name))
        })?;
    match tenant.status {
        Status::Suspended => Err(denied(format!("tenant \"{}\" is suspended", tenant.name))),
        Status::Active | Status::Held => Ok(Some(tenant.clone())),
    }
}

fn last_of_each(mut settings: Vec<Setting>) -> Vec<Setting> {
    let mut kept: Vec<Setting> = Vec::with_capacity(settings.len());
    while let Some(setting) = settings.pop() {
        if kept.iter().all(|(name, _)| *name != setting.0) {
            kept.push(setting);
        }
    }
    kept.reverse();
    kept
}
