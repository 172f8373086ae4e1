//! All pools and principals of the process, each made on first use, and the routes into them.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use foldhash::HashMap;
use parking_lot::Mutex;

use super::handle::PoolHandle;
use super::membership::Membership;
use super::principal::{Principal, PrincipalId};
use super::schema::{Requirement, Schemas};
use super::server_login::LoginKey;
use super::server_pool::{Controls, Pool};
use super::spec::{PoolKey, Purpose, Site, no_such_database};
use super::{Route, now};
use crate::config::tenancy::{Access, Limits, Placement, Tenant, Tier, User};
use crate::config::{Config, Database, DatabaseName, DirectRole, Published, Role};
use crate::protocol::wire::{PgError, SqlState};

pub(crate) struct Pools {
    pub(super) published: Arc<Published>,
    pub(super) pools: Mutex<HashMap<PoolKey, Arc<Pool>>>,
    pub(super) principals: Mutex<HashMap<PrincipalId, Arc<Principal>>>,
    pub(super) controls: Mutex<HashMap<DatabaseName, Arc<Controls>>>,
    /// Whether a new database starts paused. Read it under the lock of `controls`.
    pub(super) all_paused: AtomicBool,
    pub(super) fleet: Arc<Membership>,
    pub(super) schemas: Arc<Schemas>,
    pub(super) refreshing: Mutex<()>,
}

/// What a login is entitled to, before any pool is involved.
struct Entitlement<'a> {
    who: PrincipalId,
    purpose: Purpose,
    key: LoginKey,
    limits: Arc<Limits>,
    tier: Option<&'a Tier>,
}

/// Whether `key` may be added. At the wildcard's limit, the pool of a name that has no client gives way to it.
fn make_room(pools: &mut HashMap<PoolKey, Arc<Pool>>, key: &PoolKey, limit: usize) -> bool {
    // A name's replicas come and go with its primary's clients.
    let counts = |key: &PoolKey| key.site == Site::Wildcard && key.purpose == Purpose::Primary;
    if !counts(key) || pools.contains_key(key) || pools.keys().filter(|key| counts(key)).count() < limit {
        return true;
    }
    let open_if_unused = |pool: &Arc<Pool>| {
        let inner = pool.lock();
        let is_unused = Arc::strong_count(pool) == 1 + usize::from(inner.health.monitored);
        is_unused.then(|| (inner.connections.open(), pool.key.clone()))
    };
    let unused = pools.values().filter(|pool| counts(&pool.key)).filter_map(open_if_unused);
    let Some(pool) = unused.min_by_key(|(open, _)| *open).and_then(|(_, key)| pools.remove(&key)) else {
        return false;
    };
    let mut inner = pool.lock();
    inner.reconnect();
    inner.dropped = true;
    true
}

/// Why a client's database has no pool at this site.
fn no_pool(site: &Site, name: &DatabaseName, who: &PrincipalId) -> PgError {
    if *site == Site::Wildcard {
        return PgError::new(SqlState::TOO_MANY_CONNECTIONS, "too many databases are in use")
            .with_detail("The pooler has reached max_databases.");
    }
    let message = format!("{who} is placed on a server that database \"{name}\" does not have");
    PgError::new(SqlState::INVALID_CATALOG_NAME, message)
}

impl Pools {
    pub(crate) fn new(published: Arc<Published>) -> Self {
        let (pools, principals, controls, all_paused, fleet, refreshing) = Default::default();
        let schemas = Schemas::new(published.clone());
        Self { published, pools, principals, controls, all_paused, fleet, schemas, refreshing }
    }

    /// Resolves where a client's work goes. Ask again when the configuration or the directory changes.
    pub(crate) fn route(
        &self,
        config: &Config,
        name: &DatabaseName,
        user: &User,
        tenant: Option<&Arc<Tenant>>,
    ) -> Result<Route, PgError> {
        let database = config.database_for(user, name).ok_or_else(|| no_such_database(name))?;
        let site = match tenant {
            Some(tenant) => Site::of(&tenant.placement, database),
            None if config.wildcard_for(name).is_some() => Site::Wildcard,
            None => Site::Home,
        };
        let Entitlement { who, purpose, key, limits, tier } = Entitlement::of(database, user, tenant)?;
        let principal = self.principal(who);
        let handle = |purpose| {
            let pool = self.pool(config, PoolKey { database: name.clone(), site: site.clone(), purpose })?;
            let mut inner = pool.lock();
            let claim = inner.admission.claim(principal.clone(), &limits, tier);
            inner.admission.retune(now(), &claim);
            let login = inner.login(&pool, &key);
            drop(inner);
            Some(PoolHandle { pool, login, claim })
        };
        let primary = handle(purpose).ok_or_else(|| no_pool(&site, name, &principal.who))?;
        let stamp = site.stamp(database).filter(|_| limits.replicas && key.url.is_none());
        let replicas = stamp.iter().flat_map(|stamp| &stamp.replicas);
        let replicas = replicas.filter_map(|url| handle(Purpose::Replica(url.hosts.clone()))).collect();
        // Others go on under the policy that they have, while one is made for a new tenant or a new setting.
        let is_covered =
            primary.login.schema.load().database.covers(config, database, tenant.map(Arc::as_ref));
        let version = if is_covered { 0 } else { self.published.version() };
        let required = Requirement { serves_tenants: !key.tenantless, version };
        Ok(Route { primary, replicas, limits, required, fleet: self.fleet.clone() })
    }

    /// `None` if the configuration has no such pool, or the wildcard has too many.
    pub(super) fn pool(&self, config: &Config, key: PoolKey) -> Option<Arc<Pool>> {
        if let Some(pool) = self.pools.lock().get(&key).filter(|_| key.is_in(config)) {
            return Some(pool.clone());
        }
        let spec = key.spec(config)?;
        let controls = self.controls(&key.database);
        let mut pools = self.pools.lock();
        if config.wildcard.as_ref().is_some_and(|it| !make_room(&mut pools, &key, it.max_databases)) {
            return None;
        }
        Some(
            pools
                .entry(key.clone())
                .or_insert_with(|| Pool::new(key, spec, controls, self.fleet.clone(), self.schemas.clone()))
                .clone(),
        )
    }

    pub(super) fn all(&self) -> Vec<Arc<Pool>> {
        self.pools.lock().values().cloned().collect()
    }

    pub(super) fn principal(&self, who: PrincipalId) -> Arc<Principal> {
        self.principals.lock().entry(who.clone()).or_insert_with(|| Principal::new(who)).clone()
    }

    pub(super) fn controls(&self, database: &DatabaseName) -> Arc<Controls> {
        let new = || {
            let controls = Controls::default();
            controls.gate.set_closed(self.all_paused.load(Ordering::Relaxed));
            Arc::new(controls)
        };
        self.controls.lock().entry(database.clone()).or_insert_with(new).clone()
    }
}

impl<'a> Entitlement<'a> {
    fn of(database: &Database, user: &User, tenant: Option<&'a Arc<Tenant>>) -> Result<Self, PgError> {
        let refuse = |message| Err(PgError::new(SqlState::INVALID_AUTHORIZATION, message));
        let plain = |who, purpose, key, max_connections| {
            let limits = Arc::new(Limits { max_connections, ..Limits::default() });
            Ok(Self { who, purpose, key, limits, tier: None })
        };
        let placed = tenant.map(|tenant| login_of(&tenant.placement)).unwrap_or_default();
        let name = &database.name;
        match (&user.access, tenant) {
            (Access::Maintenance, _) => match &database.maintenance {
                Some(maintenance) => {
                    let role = placed.url.as_ref().map(|_| maintenance.role.clone());
                    let key = LoginKey { role, tenantless: true, ..placed };
                    plain(
                        PrincipalId::User(user.name.clone()),
                        Purpose::Maintenance,
                        key,
                        maintenance.max_connections,
                    )
                }
                None => refuse(format!("database \"{name}\" has no maintenance role")),
            },
            (Access::Direct(direct), _) => {
                let own = || Role { name: user.name.to_string(), password: user.passwords.first().cloned() };
                let role =
                    direct.role.clone().or_else(|| (database.direct_role == DirectRole::Own).then(own));
                let is_clients_own = direct.role.is_none() && role.is_some();
                let key = LoginKey { role, tenantless: true, is_clients_own, ..LoginKey::default() };
                let limits = direct.limits(database);
                Ok(Self {
                    who: PrincipalId::User(user.name.clone()),
                    purpose: Purpose::Primary,
                    key,
                    limits,
                    tier: None,
                })
            }
            (Access::Tenant(_) | Access::Service(_), Some(tenant)) => Ok(Self {
                who: PrincipalId::Tenant(tenant.name.clone()),
                purpose: Purpose::Primary,
                key: placed,
                limits: tenant.limits.clone(),
                tier: Some(&tenant.tier),
            }),
            (Access::Service(_), None) => {
                plain(PrincipalId::Untenanted, Purpose::Primary, placed, database.no_tenant_connections)
            }
            (Access::Tenant(_), None) | (Access::Admin | Access::Monitor, _) => {
                refuse(format!("user \"{}\" has no tenant in database \"{name}\"", user.name))
            }
        }
    }
}

fn login_of(placement: &Placement) -> LoginKey {
    let Placement { url, database, role, .. } = placement.clone();
    LoginKey { url, role: role.map(|role| *role), database, ..LoginKey::default() }
}
