//! A role and database within a pool. Servers are interchangeable only if they have the same login.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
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
use crate::util::Counter;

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
    /// The role is a direct user's own, with the password that its client logged in with.
    pub(super) is_clients_own: bool,
}

/// What a login's sessions have shown so far, and when one was last opened to look.
#[derive(Default)]
pub(super) struct Seen {
    /// The start time of the server that the last one reached.
    pub(super) started: Option<i64>,
    pub(super) has_been_writable: bool,
    pub(super) read_only_since: Option<Nanos>,
    pub(super) checked_at: Nanos,
    /// The watcher's login stamp at that time.
    pub(super) stamp: Option<u64>,
    /// Something else has hinted at a change since.
    pub(super) is_suspect: bool,
    pub(super) unwatched_since: Option<Nanos>,
}

impl Seen {
    pub(super) fn note_checked(&mut self, now: Nanos, stamp: Option<u64>) {
        (self.checked_at, self.stamp, self.is_suspect) = (now, stamp, false);
    }
}

impl LoginKey {
    /// Whether their sessions are alike, because they differ at most in a direct user's own password.
    pub(super) fn is_like(&self, other: &Self) -> bool {
        let same_role = self.role.as_ref().zip(other.role.as_ref()).is_some_and(|(a, b)| a.name == b.name);
        self.is_clients_own && other.is_clients_own && same_role && self.database == other.database
    }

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
    pub(super) servers: Counter,
    /// Those who hold a ticket and wait for one of its servers, and the dials under way.
    pub(super) seekers: Counter,
    pub(super) dials: Counter,
    pub(super) seen: Mutex<Seen>,
    /// Held while a new client has a refused login tried again.
    pub(super) retrying: tokio::sync::Mutex<()>,
    greeting: Mutex<Option<Greeting>>,
    is_greeting_outdated: AtomicBool,
    refusal: Mutex<Option<(Nanos, PgError)>>,
}

impl ServerLogin {
    pub(super) fn new(key: LoginKey, schema: Arc<SchemaView>) -> Arc<Self> {
        Arc::new(Self {
            key,
            own_principal: Principal::new(PrincipalId::Pooler),
            schema: schema.into(),
            servers: Counter::default(),
            seekers: Counter::default(),
            dials: Counter::default(),
            seen: Mutex::default(),
            retrying: Default::default(),
            greeting: Mutex::default(),
            is_greeting_outdated: AtomicBool::new(false),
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
        self.is_greeting_outdated.store(false, Ordering::Relaxed);
        self.forget_refusal();
    }

    pub(super) fn outdate_greeting(&self) {
        self.is_greeting_outdated.store(true, Ordering::Relaxed);
    }

    /// A login with no server is not checked, so its greeting may be of any age.
    pub(super) fn is_greeting_outdated(&self) -> bool {
        (self.is_greeting_outdated.load(Ordering::Relaxed) || self.servers.get() == 0)
            && self.greeting.lock().is_some()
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
