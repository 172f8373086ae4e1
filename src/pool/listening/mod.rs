//! Notifications for clients that hold no server: one listening connection for each database, shared by all.

mod connection;
mod inbox;
mod places;
mod subscription;
mod table;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};

pub(crate) use self::subscription::Subscription;
pub(crate) use self::table::Audience;
use self::table::Update;
use super::route::Route;
use super::spec::Site;
use crate::config::tenancy::Tenant;
use crate::config::{DatabaseName, Published};

/// One PostgreSQL database.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Key {
    name: DatabaseName,
    site: Site,
    database: String,
}

impl Key {
    fn of(route: &Route) -> Self {
        let pool = &route.primary.pool;
        let database = route.primary.login.key.database(&pool.lock().spec.url).to_owned();
        Self { name: pool.key.database.clone(), site: pool.key.site.clone(), database }
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "database \"{}\"", self.database)?;
        match &self.site {
            Site::Stamp(name) => write!(f, " on stamp \"{name}\""),
            Site::Own(_) => write!(f, " on a tenant's own server"),
            Site::Home | Site::Wildcard => Ok(()),
        }
    }
}

enum Request {
    /// With whoever waits for it to take effect.
    Update(Update, Option<oneshot::Sender<()>>),
    /// It is answered with the cells of the result, or with `None` for an error.
    Query(String, oneshot::Sender<Option<Vec<Vec<u8>>>>),
}

/// The listening connections of the process.
pub(crate) struct Listeners {
    published: Arc<Published>,
    connections: Mutex<HashMap<Arc<Key>, mpsc::UnboundedSender<Request>>>,
    /// A tenant in each database but the shared one, as of this version of the configuration.
    all_elsewhere: Mutex<(u64, Arc<[Arc<Tenant>]>)>,
    withheld: AtomicU64,
}

impl Listeners {
    pub(crate) fn new(published: Arc<Published>) -> Arc<Self> {
        let (connections, all_elsewhere, withheld) = Default::default();
        Arc::new(Self { published, connections, all_elsewhere, withheld })
    }

    /// How many notifications that no tenant sent were kept from tenants.
    pub(crate) fn withheld(&self) -> u64 {
        self.withheld.load(Ordering::Relaxed)
    }

    /// The listening connection of the database that `route` leads to, which is started if there is none.
    fn connection(self: &Arc<Self>, route: &Route) -> (Arc<Key>, mpsc::UnboundedSender<Request>) {
        let key = Key::of(route);
        let mut connections = self.connections.lock();
        let known = connections.get_key_value(&key).map(|(key, requests)| (key.clone(), requests.clone()));
        known.unwrap_or_else(|| {
            let (key, (requests, receiver)) = (Arc::new(key), mpsc::unbounded_channel());
            tokio::spawn(connection::run(self.clone(), key.clone(), route.primary.clone(), receiver));
            connections.insert(key.clone(), requests.clone());
            (key, requests)
        })
    }
}
