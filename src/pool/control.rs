//! What an operator can do to the pools.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::Pools;
use super::principal::{Principal, PrincipalId};
use super::schema::DatabaseSchema;
use super::server_pool::Pool;
use crate::config::DatabaseName;
use crate::config::tenancy::TenantName;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Scope {
    /// Every database.
    All,
    Database(DatabaseName),
    /// One tenant, in every database.
    Tenant(TenantName),
}

impl Scope {
    pub(crate) fn includes(&self, database: &DatabaseName, tenant: Option<&TenantName>) -> bool {
        match self {
            Self::All => true,
            Self::Database(name) => database == name,
            Self::Tenant(name) => tenant == Some(name),
        }
    }

    fn covers(&self, pool: &Pool, principal: &Principal) -> bool {
        self.includes(&pool.key.database, principal.who.tenant())
    }
}

impl Pools {
    /// Makes new transactions wait, without a timeout. Running ones go on: see [`Pools::busy`].
    /// A paused database also closes its servers as they come back.
    pub(crate) fn pause(&self, scope: &Scope) {
        self.set_paused(scope, true);
        if !matches!(scope, Scope::Tenant(_)) {
            self.reconnect(scope);
        }
    }

    /// Lifts a pause of the same scope. `All` lifts every pause, those of tenants too.
    pub(crate) fn resume(&self, scope: &Scope) {
        self.set_paused(scope, false);
        if *scope == Scope::All {
            self.principals.lock().values().for_each(|principal| principal.gate.set_closed(false));
        } else if !self.controls.lock().values().any(|controls| controls.gate.is_closed()) {
            self.all_paused.store(false, Ordering::Relaxed);
        }
    }

    fn set_paused(&self, scope: &Scope, paused: bool) {
        match scope {
            Scope::All => {
                let databases = self.controls.lock();
                self.all_paused.store(paused, Ordering::Relaxed);
                databases.values().for_each(|controls| controls.gate.set_closed(paused));
            }
            Scope::Database(name) => self.controls(name).gate.set_closed(paused),
            Scope::Tenant(name) => self.principal(PrincipalId::Tenant(name.clone())).gate.set_closed(paused),
        }
    }

    /// The databases and tenants that are paused.
    pub(crate) fn paused(&self) -> Vec<Scope> {
        let controls = self.controls.lock();
        let databases = controls.iter().filter(|(_, controls)| controls.gate.is_closed());
        let mut scopes: Vec<_> = databases.map(|(name, _)| Scope::Database(name.clone())).collect();
        drop(controls);
        let principals = self.principals.lock();
        let tenants = principals
            .values()
            .filter(|principal| principal.gate.is_closed())
            .filter_map(|principal| principal.who.tenant());
        scopes.extend(tenants.cloned().map(Scope::Tenant));
        scopes
    }

    /// Refuses or admits new clients.
    pub(crate) fn disable(&self, database: &DatabaseName, disabled: bool) {
        self.controls(database).disabled.store(disabled, Ordering::Relaxed);
    }

    /// Closes idle servers now and busy ones when they come back: see [`Pools::closing`].
    pub(crate) fn reconnect(&self, scope: &Scope) {
        for pool in self.all() {
            let mut inner = pool.lock();
            match scope {
                Scope::Tenant(_) => {
                    inner.connections.mark_stale(|record| scope.covers(&pool, &record.principal))
                }
                Scope::Database(name) if pool.key.database != *name => {}
                Scope::All | Scope::Database(_) => inner.reconnect(),
            }
        }
    }

    /// How many servers are in use, or being opened for a client, and how many watchers of paused databases
    /// are still connected. At zero a pause has taken hold.
    pub(crate) fn busy(&self, scope: &Scope) -> usize {
        let flow = if let Scope::Tenant(name) = scope {
            Some(self.principal(PrincipalId::Tenant(name.clone())).flow)
        } else {
            None
        };
        let held = |pool: Arc<Pool>| {
            let inner = pool.lock();
            let scheduler = &inner.admission.scheduler;
            match flow {
                Some(flow) => scheduler.load_of(flow).held,
                None if scope.includes(&pool.key.database, None) => {
                    scheduler.load().held.max(inner.connections.dialing)
                }
                None => 0,
            }
        };
        let is_closing = |schema: &&Arc<DatabaseSchema>| {
            let name = &schema.key.name;
            scope.includes(name, None) && schema.is_connected() && self.controls(name).gate.is_closed()
        };
        self.all().into_iter().map(held).sum::<usize>() + self.schemas.all().iter().filter(is_closing).count()
    }

    /// How many servers are to close when their clients are done with them.
    pub(crate) fn closing(&self, scope: &Scope) -> usize {
        let stale = |pool: Arc<Pool>| {
            let inner = pool.lock();
            inner
                .connections
                .records
                .values()
                .filter(|record| record.stale && scope.covers(&pool, &record.principal))
                .count()
        };
        self.all().into_iter().map(stale).sum()
    }
}
