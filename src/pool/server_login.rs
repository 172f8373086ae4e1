//! A role and database within a pool. Servers are interchangeable only if they have the same login.

use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use parking_lot::Mutex;

use super::now;
use super::principal::{Principal, PrincipalId};
use super::schema::{SchemaKey, SchemaView, Schemas};
use super::spec::{PoolKey, Spec};
use crate::config::{Role, ServerUrl};
use crate::protocol::wire::PgError;
use crate::scheduler::{Nanos, nanos};

/// How long a lasting failure is repeated to clients before the server is asked again.
const REFUSAL_MEMORY: Duration = Duration::from_secs(1);

/// The ParameterStatus values with which a server greets a new session.
pub(crate) type Greeting = Arc<[(String, String)]>;

/// How a login differs from the pool's URL. The default is the URL as it stands, serving tenants.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct LoginKey {
    pub(super) url: Option<Box<ServerUrl>>,
    pub(super) role: Option<Role>,
    pub(super) database: Option<String>,
    /// No tenant is served, so the role may bypass row security.
    pub(super) tenantless: bool,
}

impl LoginKey {
    pub(super) fn database<'a>(&'a self, pool_url: &'a ServerUrl) -> &'a str {
        self.database.as_deref().unwrap_or(&self.url.as_deref().unwrap_or(pool_url).database)
    }

    /// The schema that this login's servers have in a pool.
    pub(super) fn schema(&self, schemas: &Schemas, pool: &PoolKey, spec: &Spec) -> Arc<SchemaView> {
        let key = SchemaKey {
            name: pool.database.clone(),
            site: pool.site.clone(),
            hosts: spec.primary.hosts.clone(),
            database: self.database(&spec.primary).to_owned(),
        };
        let url = self.url.as_deref().unwrap_or(&spec.url);
        schemas.view(key, self.role.as_ref().map_or(&url.user, |role| &role.name), !self.tenantless)
    }
}

pub(super) struct ServerLogin {
    pub(super) key: LoginKey,
    /// Opens servers that no client has asked for: the first, and those kept warm.
    pub(super) own_principal: Arc<Principal>,
    /// Replaced when a reload points the pool elsewhere.
    pub(super) schema: ArcSwap<SchemaView>,
    greeting: Mutex<Option<Greeting>>,
    refusal: Mutex<Option<(Nanos, PgError)>>,
}

impl ServerLogin {
    pub(super) fn new(key: LoginKey, schema: Arc<SchemaView>) -> Arc<Self> {
        Arc::new(Self {
            key,
            own_principal: Principal::new(PrincipalId::Pooler),
            schema: schema.into(),
            greeting: Mutex::default(),
            refusal: Mutex::default(),
        })
    }

    /// Whether it is the URL's own role and database, which the warm minimum is for.
    pub(super) fn is_default_login(&self) -> bool {
        matches!(self.key, LoginKey { url: None, role: None, database: None, .. })
    }

    pub(super) fn url(&self, pool_url: &ServerUrl) -> ServerUrl {
        let server = self.key.url.as_deref().unwrap_or(pool_url);
        let mut url = self.key.role.as_ref().map_or_else(|| server.clone(), |role| server.with_role(role));
        url.hosts.clone_from(&pool_url.hosts);
        if let Some(database) = &self.key.database {
            url.database.clone_from(database);
        }
        url
    }

    pub(super) fn greeting(&self) -> Option<Greeting> {
        self.greeting.lock().clone()
    }

    pub(super) fn note_greeting(&self, greeting: Greeting) {
        *self.greeting.lock() = Some(greeting);
        self.forget_refusal();
    }

    pub(super) fn forget_greeting(&self) {
        *self.greeting.lock() = None;
    }

    /// Whether the last attempt to log in was a lasting failure, however long ago.
    pub(super) fn is_refused(&self) -> bool {
        self.refusal.lock().is_some()
    }

    pub(super) fn recent_refusal(&self) -> Option<PgError> {
        let refusal = self.refusal.lock();
        refusal
            .as_ref()
            .filter(|(at, _)| now() - at < nanos(REFUSAL_MEMORY))
            .map(|(_, refusal)| refusal.clone())
    }

    /// Remembers a lasting failure. True if it differs from the last one.
    pub(super) fn note_refusal(&self, refusal: &PgError) -> bool {
        self.forget_greeting();
        self.refusal.lock().replace((now(), refusal.clone())).is_none_or(|(_, earlier)| earlier != *refusal)
    }

    pub(super) fn forget_refusal(&self) {
        *self.refusal.lock() = None;
    }
}
