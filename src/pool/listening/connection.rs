//! The task that listens on one database. If its connection is lost, so are its clients, which then reconnect and
//! catch up rather than miss something in silence.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use bytes::BytesMut;
use foldhash::{HashMap, HashSet};
use tokio::io::AsyncReadExt;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::{MissedTickBehavior, interval, timeout};

use super::table::Table;
use super::{Key, Listeners, Request};
use crate::config::ServerUrl;
use crate::pool::handle::PoolHandle;
use crate::pool::instance::Instance;
use crate::postgres::dial::{self, DialError};
use crate::postgres::net::Stream;
use crate::protocol::sender::{self, Sender};
use crate::protocol::session::Channel;
use crate::protocol::wire::read::{self, Reader};
use crate::protocol::wire::tag::backend::{DATA_ROW, ERROR_RESPONSE, NOTIFICATION_RESPONSE, READY_FOR_QUERY};
use crate::protocol::wire::{Header, Malformed, PgError, SqlState, to_server};

const APPLICATION_NAME: &str = "landlord listener";
const HEARTBEAT: Duration = Duration::from_secs(1);
/// A server that says nothing for this long, when it has been asked, is taken to be gone.
const REPLY_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_MESSAGE: usize = 64 * 1024;
/// How many requests share one round trip.
const MAX_REQUESTS: usize = 1024;
const BACKENDS: &[u8] =
    b"SELECT pg_catalog.pg_stat_get_backend_pid(id) FROM pg_catalog.pg_stat_get_backend_idset() id;";

pub(super) fn lost() -> PgError {
    let message = "terminating connection because the pooler cannot listen for notifications";
    PgError::new(SqlState::CONNECTION_FAILURE, message)
        .with_hint("Connect again. The pooler's log has the cause.")
}

pub(super) async fn run(
    listeners: Arc<Listeners>,
    key: Arc<Key>,
    source: PoolHandle,
    mut requests: UnboundedReceiver<Request>,
) {
    let mut table = Table::default();
    let listening = async {
        let url = url(&source).ok_or_else(|| DialError::Unusable("no primary is known".into()))?;
        let known = source.login.seen.lock().started;
        let mut stream = open(&source, &url).await?;
        let instance = timeout(REPLY_TIMEOUT, Instance::read(&mut stream)).await;
        let instances =
            [known, Some(instance.map_err(|_| DialError::Timeout(REPLY_TIMEOUT))??.started), None];
        let (input, senders) = Default::default();
        Connection {
            listeners: &listeners,
            key: &key,
            source: &source,
            url,
            instances,
            stream,
            input,
            senders,
            table: &mut table,
        }
        .serve(&mut requests)
        .await
    };
    if let Err(error) = listening.await {
        tracing::warn!(database = %key.name, "the listening connection to {key} is lost, and its clients are closed: {error}");
        listeners.connections.lock().remove(&key);
        table.inboxes().for_each(|inbox| inbox.close(lost()));
    }
}

fn url(source: &PoolHandle) -> Option<ServerUrl> {
    let inner = source.pool.lock();
    let (hosts, application_name) = (vec![inner.host(&source.pool.key)?], Some(APPLICATION_NAME.into()));
    Some(ServerUrl { hosts, application_name, ..source.login.url(&inner.spec.url) })
}

/// If PostgreSQL is full, takes the place of one of the pool's idle servers.
async fn open(source: &PoolHandle, url: &ServerUrl) -> Result<Stream, DialError> {
    let first = dial::dial_internal(url).await;
    let is_full = first.as_ref().is_err_and(DialError::is_full);
    let evicted = is_full.then(|| source.pool.lock().connections.evict(|_| true)).flatten();
    let Some(mut server) = evicted else { return first };
    server.close().await;
    dial::dial_internal(url).await
}

fn statements<'a>(verb: &str, channels: impl IntoIterator<Item = &'a Channel>) -> Vec<u8> {
    let mut sql = Vec::new();
    for channel in channels {
        let name = channel.split(|byte| *byte == b'"').collect::<Vec<_>>().join(&b"\"\""[..]);
        sql.extend([verb.as_bytes(), b" \"", &name, b"\";"].concat());
    }
    sql
}

/// The cells of all rows of a Query, or its error.
type Answer = Result<Vec<Vec<u8>>, DialError>;

struct Connection<'a> {
    listeners: &'a Listeners,
    key: &'a Arc<Key>,
    source: &'a PoolHandle,
    url: ServerUrl,
    /// The start times that the pool may know its server by, if it has not moved to another behind the same host.
    instances: [Option<i64>; 3],
    stream: Stream,
    input: BytesMut,
    /// The tenant that each backend's latest marker named.
    senders: HashMap<i32, Box<str>>,
    table: &'a mut Table,
}

impl Connection<'_> {
    /// Returns when the last client has left.
    async fn serve(mut self, requests: &mut UnboundedReceiver<Request>) -> Result<(), DialError> {
        // PostgreSQL then converts nothing, so no payload can make it end the connection.
        self.ask(format!("SET client_encoding = SQL_ASCII; LISTEN {}", sender::CHANNEL).as_bytes()).await??;
        let (mut heartbeat, mut batch) = (interval(HEARTBEAT), Vec::new());
        heartbeat.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut version = self.listeners.published.version();
        loop {
            self.take_messages(&mut Ok(Vec::new()))?;
            self.input.reserve(4096);
            tokio::select! {
                count = self.stream.read_buf(&mut self.input) => self.after_read(count?).await?,
                _ = requests.recv_many(&mut batch, MAX_REQUESTS) => self.update(std::mem::take(&mut batch)).await?,
                _ = heartbeat.tick() => {
                    if self.retire_if_unused(requests) {
                        return Ok(self.stream.send(to_server::TERMINATE).await?);
                    }
                    self.tidy().await?;
                    if std::mem::replace(&mut version, self.listeners.published.version()) != version {
                        self.table.inboxes().for_each(|inbox| inbox.wake());
                    }
                }
            }
        }
    }

    /// The registry holds one sender, and every subscription another.
    fn retire_if_unused(&self, requests: &UnboundedReceiver<Request>) -> bool {
        let mut connections = self.listeners.connections.lock();
        self.table.is_empty() && requests.sender_strong_count() == 1 && connections.remove(self.key).is_some()
    }

    /// Whatever was committed before the round trip arrives before its end, and so goes by the old table.
    async fn update(&mut self, batch: Vec<Request>) -> Result<(), DialError> {
        let mut updates = Vec::new();
        for request in batch {
            match request {
                Request::Update(update, done) => updates.push((update, done)),
                Request::Query(sql, done) => drop(done.send(self.ask(sql.as_bytes()).await?.ok())),
            }
        }
        if !updates.is_empty() {
            let added = updates.iter().flat_map(|(update, _)| &update.added);
            let new: HashSet<_> = added.filter(|channel| !self.table.has_channel(channel)).collect();
            self.ask(&statements("LISTEN", new)).await??;
        }
        for (update, done) in updates {
            self.table.apply(update);
            done.map(|done| done.send(()));
        }
        Ok(())
    }

    /// Sees that the server still answers and is still the primary, and forgets what is no longer needed.
    async fn tidy(&mut self) -> Result<(), DialError> {
        if url(self.source)
            .is_some_and(|now| (&now.hosts, &now.database) != (&self.url.hosts, &self.url.database))
            || !self.instances.contains(&self.source.login.seen.lock().started)
        {
            return Err(DialError::Unusable("the database has another primary".into()));
        }
        let mut unwanted = self.table.take_unwanted();
        unwanted.retain(|channel| **channel != *sender::CHANNEL.as_bytes());
        // A backend that ends sends no last marker, and its process id will come round again.
        let mut ended: HashSet<i32> = self.senders.keys().copied().collect();
        let backends = if ended.is_empty() { &[] } else { BACKENDS };
        let alive = self.ask(&[&statements("UNLISTEN", &unwanted), backends].concat()).await??;
        for pid in alive.iter().filter_map(|pid| str::from_utf8(pid).ok()?.parse::<i32>().ok()) {
            ended.remove(&pid);
        }
        self.senders.retain(|pid, _| !ended.contains(pid));
        Ok(())
    }

    /// Runs a Query. The outer error is one of the connection.
    async fn ask(&mut self, sql: &[u8]) -> Result<Answer, DialError> {
        let (mut query, mut answer) = (BytesMut::new(), Ok(Vec::new()));
        let silent = |_| DialError::Timeout(REPLY_TIMEOUT);
        to_server::query(&mut query, sql);
        timeout(REPLY_TIMEOUT, self.stream.send(&query)).await.map_err(silent)??;
        while !self.take_messages(&mut answer)? {
            self.input.reserve(4096);
            let count =
                timeout(REPLY_TIMEOUT, self.stream.read_buf(&mut self.input)).await.map_err(silent)??;
            self.after_read(count).await?;
        }
        Ok(answer)
    }

    /// Gives the listeners a turn, so that a burst does not pile up in their inboxes.
    async fn after_read(&mut self, count: usize) -> Result<(), DialError> {
        if count == 0 {
            return Err(std::io::Error::from(std::io::ErrorKind::UnexpectedEof).into());
        }
        tokio::task::yield_now().await;
        Ok(())
    }

    /// Takes whole messages up to a ReadyForQuery, and tells whether one came.
    fn take_messages(&mut self, answer: &mut Answer) -> Result<bool, DialError> {
        while let Some(header) = Header::peek(&self.input)? {
            if header.total() > MAX_MESSAGE {
                return Err(Malformed("a message is too long for a notification").into());
            } else if header.total() > self.input.len() {
                break;
            }
            let message = self.input.split_to(header.total());
            let body = &message[Header::SIZE..];
            match header.tag {
                READY_FOR_QUERY => return Ok(true),
                ERROR_RESPONSE if read::field(body, b'V') == b"ERROR" => {
                    *answer = Err(DialError::refused(body))
                }
                ERROR_RESPONSE => return Err(DialError::refused(body)),
                NOTIFICATION_RESPONSE => self.route(&message).ok_or(Malformed("a malformed notification"))?,
                DATA_ROW => answer
                    .iter_mut()
                    .for_each(|cells| cells.extend(read::columns(body).flatten().map(Vec::from))),
                _ => {}
            }
        }
        Ok(false)
    }

    fn route(&mut self, message: &[u8]) -> Option<()> {
        let mut body = Reader(&message[Header::SIZE..]);
        let (pid, channel, payload) = (body.i32()?, body.cstr()?, body.cstr()?);
        let snapshot = self.listeners.published.load();
        let database = snapshot.config.database(&self.key.name);
        if channel == sender::CHANNEL.as_bytes() {
            match database.and_then(|database| Sender::read(payload, pid, database.seal.as_ref())) {
                Some(Sender::Tenant(id)) => drop(self.senders.insert(pid, id)),
                Some(Sender::Nobody) => drop(self.senders.remove(&pid)),
                None => tracing::debug!(database = %self.key.name, pid, "a forged marker was ignored"),
            }
            return Some(());
        }
        let sender = self.senders.get(&pid).cloned().map_or(Sender::Nobody, Sender::Tenant);
        let is_shared =
            database.is_some_and(|it| it.shared_channels.iter().any(|shared| shared.as_bytes() == channel));
        if let Some(withheld) = self.table.deliver(self.key, channel, message, sender, is_shared) {
            self.listeners.withheld.fetch_add(1, Ordering::Relaxed);
            if withheld.is_first {
                tracing::warn!(
                    database = %self.key.name,
                    channel = ?String::from_utf8_lossy(channel),
                    "a notification that no tenant sent is withheld from tenants; list its channel in shared_channels"
                );
            }
        }
        Some(())
    }
}
