//! Notifications for clients that hold no server: one listening connection for each database, shared by all.

mod connection;
mod inbox;
mod table;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use bytes::BytesMut;
use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};

use self::inbox::{Inbox, Notification};
pub(crate) use self::table::Audience;
use self::table::Update;
use super::route::Route;
use super::spec::Site;
use crate::config::{DatabaseName, Published};
use crate::protocol::session::Channel;
use crate::protocol::wire::tag::backend::NOTIFICATION_RESPONSE;
use crate::protocol::wire::{self, Header, PgError, SqlState};
use crate::util::memory::Share;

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

enum Request {
    /// With whoever waits for it to take effect.
    Update(Update, Option<oneshot::Sender<()>>),
    /// A query that converts a notification's channel and payload. `None` answers that it cannot.
    Convert(String, oneshot::Sender<Option<Vec<Vec<u8>>>>),
}

/// The listening connections of the process.
pub(crate) struct Listeners {
    published: Arc<Published>,
    connections: Mutex<HashMap<Arc<Key>, mpsc::UnboundedSender<Request>>>,
    withheld: AtomicU64,
}

impl Listeners {
    pub(crate) fn new(published: Arc<Published>) -> Arc<Self> {
        Arc::new(Self { published, connections: Mutex::default(), withheld: AtomicU64::default() })
    }

    /// How many notifications that no tenant sent were kept from tenants.
    pub(crate) fn withheld(&self) -> u64 {
        self.withheld.load(Ordering::Relaxed)
    }
}

/// One client's place on a listening connection, until it is dropped.
pub(crate) struct Subscription {
    key: Arc<Key>,
    inbox: Arc<Inbox>,
    requests: mpsc::UnboundedSender<Request>,
}

impl Listeners {
    /// Its notifications wait in the pooler at the expense of `share`.
    pub(crate) fn subscribe(self: &Arc<Self>, route: &Route, share: &Arc<Share>) -> Subscription {
        let key = Key::of(route);
        let mut connections = self.connections.lock();
        let known = connections.get_key_value(&key).map(|(key, requests)| (key.clone(), requests.clone()));
        let (key, requests) = known.unwrap_or_else(|| {
            let (key, (requests, receiver)) = (Arc::new(key), mpsc::unbounded_channel());
            tokio::spawn(connection::run(self.clone(), key.clone(), route.primary.clone(), receiver));
            connections.insert(key.clone(), requests.clone());
            (key, requests)
        });
        Subscription { key, inbox: Arc::new(Inbox::new(share)), requests }
    }
}

impl Subscription {
    pub(crate) fn inbox(&self) -> &Inbox {
        &self.inbox
    }

    /// Whether it is to the database that this route leads to.
    pub(crate) fn suits(&self, route: &Route) -> bool {
        *self.key == Key::of(route)
    }

    /// Returns when the change is in force, and the inbox has all that was committed before the call. If that
    /// fails, the inbox says why.
    pub(crate) async fn update(&self, audience: Audience, added: Vec<Channel>, removed: Vec<Channel>) {
        let (done, is_done) = oneshot::channel();
        let update = Update { inbox: self.inbox.clone(), audience: Some(audience), added, removed };
        let _ = self.requests.send(Request::Update(update, Some(done)));
        if is_done.await.is_err() {
            self.inbox.close(connection::lost());
        }
    }

    /// A notification's message for a client whose encoding is not the database's. PostgreSQL converts it, and a
    /// character that the encoding lacks ends that client's connection, as it would a private one.
    pub(crate) async fn convert(
        &self,
        notification: &Notification,
        encoding: &[u8],
    ) -> Result<Vec<u8>, PgError> {
        let (pid, texts) = notification.message[Header::SIZE..].split_at(4);
        let convert = |text| {
            let (text, encoding) = (hex::encode(text), encoding.escape_ascii());
            format!(
                "pg_catalog.encode(pg_catalog.convert(pg_catalog.decode('{text}', 'hex'), pg_catalog.getdatabaseencoding(), '{encoding}'), 'hex')"
            )
        };
        let columns: Vec<String> = texts.split(|byte| *byte == 0).take(2).map(convert).collect();
        let (done, answer) = oneshot::channel();
        let _ = self.requests.send(Request::Convert(format!("SELECT {}", columns.join(", ")), done));
        let converted = answer.await.map_err(|_| connection::lost())?.ok_or_else(|| {
            let message =
                format!("a notification has a character that encoding \"{}\" lacks", encoding.escape_ascii());
            PgError::new(SqlState::UNTRANSLATABLE_CHARACTER, message)
        })?;
        let mut message = BytesMut::new();
        wire::message(&mut message, NOTIFICATION_RESPONSE, |out| {
            out.extend_from_slice(pid);
            converted.iter().flat_map(hex::decode).for_each(|text| wire::put_cstr(out, text));
        });
        Ok(message.into())
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        let update =
            Update { inbox: self.inbox.clone(), audience: None, added: Vec::new(), removed: Vec::new() };
        let _ = self.requests.send(Request::Update(update, None));
    }
}
