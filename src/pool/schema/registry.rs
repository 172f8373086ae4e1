//! All databases that have a model, each added on first use.

use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::database::{DatabaseSchema, SchemaView};
use super::occupancy::{Occupancy, OccupancyCache};
use super::reading::{Reading, SchemaKey};
use crate::config::{Published, Stamp};
use crate::protocol::model::{Model, Policy};

pub(in crate::pool) struct Schemas {
    published: Arc<Published>,
    databases: Mutex<HashMap<SchemaKey, Arc<DatabaseSchema>>>,
    occupancies: OccupancyCache,
    /// Those that have no watcher yet.
    added: Mutex<Vec<Arc<DatabaseSchema>>>,
    has_added: Notify,
}

impl Schemas {
    pub(crate) fn new(published: Arc<Published>) -> Arc<Self> {
        let (databases, occupancies, added, has_added) = Default::default();
        Arc::new(Self { published, databases, occupancies, added, has_added })
    }

    pub(crate) fn view(&self, key: SchemaKey, role: &str, serves_tenants: bool) -> Arc<SchemaView> {
        let mut databases = self.databases.lock();
        let database = databases.entry(key).or_insert_with_key(|key| {
            let database = DatabaseSchema::new(key.clone(), self.unread());
            self.added.lock().push(database.clone());
            self.has_added.notify_one();
            database
        });
        database.view(role, serves_tenants)
    }

    pub(crate) fn unread(&self) -> Reading {
        let tenant_setting = self.published.load().config.tenant_setting.clone();
        let model = Model::unread(&Policy { tenant_setting, ..Policy::default() }).into();
        Reading { model, generation: 0, occupancy: Arc::default(), serves_tenants: false }
    }

    pub(crate) fn all(&self) -> Vec<Arc<DatabaseSchema>> {
        self.databases.lock().values().cloned().collect()
    }

    /// Waits for databases that need a watcher.
    pub(crate) async fn added(&self) -> Vec<Arc<DatabaseSchema>> {
        self.has_added.notified().await;
        std::mem::take(&mut self.added.lock())
    }

    /// The version of the configuration in force, and what it says of a database.
    pub(crate) async fn occupancy(&self, key: &SchemaKey) -> (u64, Option<Arc<Occupancy>>) {
        self.occupancies.get(&self.published, &key.address()).await
    }

    /// Whether it is the database of a `url` in the configuration.
    pub(crate) fn is_configured(&self, key: &SchemaKey) -> bool {
        let config = self.published.config();
        let is_its = |stamp: &Stamp| stamp.url.hosts == key.hosts && stamp.url.database == key.database;
        config.databases.get(&key.name).and_then(|database| key.site.stamp(database)).is_some_and(is_its)
    }

    /// Removes a database that no route and no server refers to. True if it did.
    pub(crate) fn remove_if_unused(&self, database: &DatabaseSchema) -> bool {
        let mut databases = self.databases.lock();
        !database.has_views() && databases.remove(&database.key).is_some()
    }

    /// Frees one watcher's connection for a client of `full`: its own, or else another's on that server.
    pub(crate) fn make_room(&self, full: &DatabaseSchema) -> bool {
        full.make_room()
            || self.all().iter().any(|other| other.key.hosts == full.key.hosts && other.make_room())
    }
}
