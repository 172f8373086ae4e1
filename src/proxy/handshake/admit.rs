//! Decides what a proven user may have: which database, which tenant, and whether there is room.

use std::sync::Arc;
use std::time::SystemTime;

use super::prove::Proven;
use super::startup::{Protocol, Startup};
use crate::config::tenancy::{Access, Status, Tenant, User};
use crate::config::{Config, DatabaseName, Snapshot};
use crate::protocol::seal::{self, Claims};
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
    pub(crate) claims: Option<Arc<Claims>>,
    /// Counts against `max_clients` until it is dropped.
    pub(crate) permit: Option<Counted>,
}

pub(super) async fn decide(
    state: &State,
    proven: Proven<'_>,
    startup: Startup,
) -> Result<Admission, PgError> {
    let may_be_new = {
        let snapshot = state.published.load();
        destination(&snapshot.config, &proven.user, &startup.database)?;
        tenant(&snapshot, &proven, &startup.settings).is_err()
    };
    if may_be_new {
        let config = state.published.config();
        let keys = tenant_keys(&proven, &config.tenant_setting, &startup.settings);
        Box::pin(state.catalog.look_up(&keys)).await?;
    }
    admit(state, proven, startup)
}

/// The names and ids by which the catalog would know the login's tenant, and the user who may act for it.
fn tenant_keys<'a>(proven: &'a Proven<'_>, tenant_setting: &str, settings: &'a [Setting]) -> Vec<&'a str> {
    let own = if let Access::Tenant(name) = &proven.user.access { Some(name.as_str()) } else { None };
    let id = settings.iter().find(|(name, _)| name == tenant_setting).map(|(_, id)| id.as_str());
    let granted = proven.grant.as_ref().map(|grant| grant.claim.as_str());
    [Some(proven.user.name.as_str()), own, granted, proven.chosen, id].into_iter().flatten().collect()
}

fn admit(state: &State, mut proven: Proven<'_>, startup: Startup) -> Result<Admission, PgError> {
    // Loaded anew: a client can stretch its login over a reload that withdrew its user or its tenant.
    let snapshot = state.published.load();
    let Snapshot { config, directory, .. } = &**snapshot;
    if proven.listed {
        let now = directory.user(&proven.user.name).and_then(|now| refreshed(&proven.user, now));
        proven.user =
            now.ok_or_else(|| denied("the user was changed during the login").with_hint("Connect again."))?;
    }
    let (destination, database) = destination(config, &proven.user, &startup.database)?;
    let mut settings = startup.settings;
    let claims = proven.grant.as_ref().and_then(|grant| grant.claims.clone());
    let (tenant, permit) = match destination {
        // Outside `max_clients`, so that an operator can get in to see why the pooler is full.
        Destination::Console => (None, None),
        Destination::Pool => {
            let tenant = tenant(&snapshot, &proven, &settings)?;
            if matches!(proven.user.access, Access::Tenant(_) | Access::Service(_)) {
                refuse_reserved(&settings, claims.as_deref())?;
                settings.retain(|(name, _)| *name != config.tenant_setting);
            } else if let Some(tenant) = &tenant {
                // For a maintenance login it is an ordinary setting.
                settings.push((config.tenant_setting.clone(), tenant.id.to_string()));
            }
            if let Some(tenant) = &tenant
                && state.clients.is_over_share(config.max_clients, || state.pools.clients_of(&tenant.name))
            {
                let message = format!("too many clients for tenant \"{}\"", tenant.name);
                return Err(PgError::new(SqlState::TOO_MANY_CONNECTIONS, message).with_detail(
                    "The last places under the pooler's max_clients are kept for other tenants.",
                ));
            }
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
        claims,
        listed: proven.listed,
        user: proven.user,
    })
}

/// The user to go on with, or `None` if its entry has changed in a way that the proof may not hold for.
fn refreshed(proven: &Arc<User>, now: &Arc<User>) -> Option<Arc<User>> {
    match (&proven.access, &now.access) {
        _ if Arc::ptr_eq(proven, now) || proven == now => Some(proven.clone()),
        // Each sign-up may add a tenant to a service login.
        (Access::Service(_), Access::Service(_)) => {
            (User { access: now.access.clone(), ..User::clone(proven) } == **now).then(|| now.clone())
        }
        // A direct user's entry has gained the password that was looked up for it.
        _ => (User { passwords: Box::default(), ..User::clone(proven) } == **now).then(|| proven.clone()),
    }
}

fn refuse_reserved(settings: &[Setting], claims: Option<&Claims>) -> Result<(), PgError> {
    let is_reserved = |name: &str| name == seal::SETTING || claims.is_some_and(|claims| claims.has(name));
    match settings.iter().find(|(name, _)| is_reserved(name)) {
        Some((name, _)) => Err(denied(format!("only the pooler may set \"{name}\""))),
        None => Ok(()),
    }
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
        (false, false) => {
            match config.database_for(user, asked).and(asked.parse().ok()).filter(|_| user.may_use(asked)) {
                Some(database) => Ok((Destination::Pool, database)),
                None => Err(PgError::new(
                    SqlState::INVALID_CATALOG_NAME,
                    format!("database \"{asked}\" does not exist"),
                )
                .with_detail("The pooler has no database of that name for this user.")),
            }
        }
    }
}

/// The connection's tenant. The user, a token, the login name and startup settings may each name one, and
/// must agree.
fn tenant(
    Snapshot { config, directory, .. }: &Snapshot,
    proven: &Proven<'_>,
    settings: &[Setting],
) -> Result<Option<Arc<Tenant>>, PgError> {
    let user = &proven.user;
    let (own, membership) = match &user.access {
        Access::Tenant(name) => (Some(directory.tenant(name)), None),
        Access::Service(membership) => (None, Some(membership)),
        Access::Maintenance => (None, None),
        _ => return Ok(None),
    };
    let ids = settings.iter().filter(|(name, id)| *name == config.tenant_setting && !id.is_empty());
    let mut named = (own.into_iter())
        .chain(proven.grant.as_ref().map(|grant| grant.tenant(directory)))
        .chain(proven.chosen.map(|name| directory.tenant(name)))
        .chain(ids.map(|(_, id)| directory.tenant_by_id(id)));
    let Some(first) = named.next() else { return Ok(None) };

    // Unknown and another's get one answer, so that a user cannot list tenants.
    let tenant = first
        .filter(|tenant| membership.is_none_or(|membership| membership.allows(&tenant.name)))
        .filter(|tenant| named.all(|other| other.is_some_and(|other| other.name == tenant.name)))
        .ok_or_else(|| {
            denied(format!("the tenant is unknown, or user \"{}\" may not act for it", user.name))
        })?;
    match tenant.status {
        Status::Suspended if user.access == Access::Maintenance => Ok(Some(tenant.clone())),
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
