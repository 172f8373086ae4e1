//! One client's places on the listening connections of the databases that it hears.

use std::sync::Arc;
use std::time::Duration;

use bytes::BytesMut;
use futures_util::future::join_all;
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use super::inbox::{Inbox, Notification};
use super::table::{Audience, Update};
use super::{Key, Listeners, Request, connection};
use crate::pool::route::Route;
use crate::protocol::session::Channel;
use crate::protocol::wire::tag::backend::NOTIFICATION_RESPONSE;
use crate::protocol::wire::{self, Header, PgError, SqlState};
use crate::util::memory::Share;

/// How long a LISTEN waits for a database other than the session's own.
const JOIN_TIMEOUT: Duration = Duration::from_secs(5);
/// Between attempts to reach one that did not answer.
const RETRY: Duration = Duration::from_secs(2);

/// A place on one listening connection, until it is dropped.
struct Feed {
    key: Arc<Key>,
    inbox: Arc<Inbox>,
    requests: mpsc::UnboundedSender<Request>,
}

impl Feed {
    fn new(listeners: &Arc<Listeners>, route: &Route, inbox: &Arc<Inbox>) -> Self {
        let (key, requests) = listeners.connection(route);
        Self { key, inbox: inbox.clone(), requests }
    }

    /// False if the connection is lost.
    async fn update(&self, audience: Audience, added: Vec<Channel>, removed: Vec<Channel>) -> bool {
        let (done, is_done) = oneshot::channel();
        let update = Update { inbox: self.inbox.clone(), audience: Some(audience), added, removed };
        let _ = self.requests.send(Request::Update(update, Some(done)));
        is_done.await.is_ok()
    }

    /// The cells of the result, or `None` for an error.
    async fn query(&self, sql: String) -> Result<Option<Vec<Vec<u8>>>, PgError> {
        let (done, answer) = oneshot::channel();
        let _ = self.requests.send(Request::Query(sql, done));
        answer.await.map_err(|_| connection::lost())
    }
}

impl Drop for Feed {
    fn drop(&mut self) {
        let update =
            Update { inbox: self.inbox.clone(), audience: None, added: Vec::new(), removed: Vec::new() };
        let _ = self.requests.send(Request::Update(update, None));
    }
}

/// A further database that did not answer. It must not keep the client from hearing the others.
struct Unreachable {
    key: Arc<Key>,
    /// Closes the client once it answers.
    task: JoinHandle<()>,
}

impl Unreachable {
    fn warning(&self) -> PgError {
        PgError::new(SqlState::CONNECTION_FAILURE, format!("notifications from {} cannot be heard", self.key))
            .with_detail("This connection will be closed once they can, so that it catches up.")
    }
}

impl Drop for Unreachable {
    fn drop(&mut self) {
        self.task.abort();
    }
}

async fn close_when_reachable(listeners: Arc<Listeners>, route: Route, inbox: Arc<Inbox>) {
    while Feed::new(&listeners, &route, &inbox).query(String::new()).await.is_err() {
        sleep(RETRY).await;
    }
    let message = "terminating connection because a database that it could not hear is back";
    inbox.close(PgError::new(SqlState::CONNECTION_FAILURE, message).with_hint("Connect again."));
}

pub(crate) struct Subscription {
    own: Feed,
    further: Vec<Feed>,
    unreachable: Vec<Unreachable>,
}

impl Subscription {
    /// To the database of `route`. Its notifications wait in the pooler at the expense of `share`.
    pub(crate) fn new(listeners: &Arc<Listeners>, route: &Route, share: &Arc<Share>) -> Self {
        let own = Feed::new(listeners, route, &Arc::new(Inbox::new(share)));
        Self { own, further: Vec::new(), unreachable: Vec::new() }
    }

    pub(crate) fn inbox(&self) -> &Inbox {
        &self.own.inbox
    }

    /// Whether its own database is the one that this route leads to.
    pub(crate) fn suits(&self, route: &Route) -> bool {
        *self.own.key == Key::of(route)
    }

    /// Makes the database of `route` its own, and the old one a further one. What waits in the inbox stays.
    pub(crate) fn move_to(&mut self, listeners: &Arc<Listeners>, route: &Route) {
        let key = Key::of(route);
        if self.unreachable.iter().any(|it| *it.key == key) {
            self.inbox().close(connection::lost());
        }
        let known = self.further.extract_if(.., |feed| *feed.key == key).next();
        let own = known.unwrap_or_else(|| Feed::new(listeners, route, &self.own.inbox));
        self.further.push(std::mem::replace(&mut self.own, own));
    }

    fn feeds(&self) -> impl Iterator<Item = &Feed> {
        std::iter::once(&self.own).chain(&self.further)
    }

    /// Returns when the change is in force, and the inbox has all that was committed before the call. If that
    /// fails, the inbox says why.
    pub(crate) async fn update(&self, audience: &Audience, added: &[Channel], removed: &[Channel]) {
        let updates = self.feeds().map(|feed| feed.update(audience.clone(), added.into(), removed.into()));
        if join_all(updates).await.contains(&false) {
            self.inbox().close(connection::lost());
        }
    }

    /// Leaves the further databases that none of `routes` leads to. Returns a route to each that it has yet to join.
    pub(crate) fn restrict_to(&mut self, routes: Vec<Route>) -> Vec<Route> {
        let mut wanted: foldhash::HashMap<_, _> =
            routes.into_iter().map(|route| (Key::of(&route), route)).collect();
        wanted.remove(&self.own.key);
        self.further.retain(|feed| wanted.remove(&feed.key).is_some());
        self.unreachable.retain(|it| wanted.remove(&it.key).is_some());
        wanted.into_values().collect()
    }

    /// Hears everyone on `channels` in these databases too. Returns a warning for each that does not answer.
    pub(crate) async fn join(
        &mut self,
        listeners: &Arc<Listeners>,
        routes: Vec<Route>,
        channels: &[Channel],
    ) -> Vec<PgError> {
        let feeds: Vec<_> = routes.iter().map(|route| Feed::new(listeners, route, &self.own.inbox)).collect();
        let updates = feeds.iter().map(|feed| feed.update(Audience::Everyone, channels.into(), Vec::new()));
        let outcomes = join_all(updates.map(|update| timeout(JOIN_TIMEOUT, update))).await;
        let known = self.unreachable.len();
        for ((feed, route), outcome) in feeds.into_iter().zip(routes).zip(outcomes) {
            if outcome == Ok(true) {
                self.further.push(feed);
            } else {
                let task = tokio::spawn(close_when_reachable(listeners.clone(), route, feed.inbox.clone()));
                self.unreachable.push(Unreachable { key: feed.key.clone(), task });
            }
        }
        self.unreachable[known..].iter().map(Unreachable::warning).collect()
    }

    pub(crate) fn is_from_own_database(&self, notification: &Notification) -> bool {
        self.own.key == notification.origin
    }

    /// A notification's message for a client whose encoding is not its database's. PostgreSQL converts it, and a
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
        let feed = self.feeds().find(|feed| feed.key == notification.origin).ok_or_else(connection::lost)?;
        let converted = feed.query(format!("SELECT {}", columns.join(", "))).await?.ok_or_else(|| {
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
