//! The watcher's own connection: whose login it uses, and how it finds room on a full server.

use std::future::poll_fn;
use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, timeout};
use tokio_postgres::{AsyncMessage, Client};

use crate::config::ServerUrl;
use crate::pool::lease::login_error;
use crate::pool::registry::Pools;
use crate::pool::schema::{DatabaseSchema, Failure, SchemaKey};
use crate::pool::server_pool::Pool;
use crate::pool::spec::{PoolKey, Purpose};
use crate::postgres::dial::{self, DialError};
use crate::protocol::wire::SqlState;
use crate::util::with_causes;

const APPLICATION_NAME: &str = "landlord schema";
/// The event trigger of `landlord install` announces DDL here.
const LISTEN: &str = "LISTEN landlord_ddl";
/// How many roles are tried in one check.
const MAX_LOGINS: usize = 3;
/// A session pooler that is full lets a client in, and then keeps its first statement waiting.
const FIRST_REPLY_TIMEOUT: Duration = Duration::from_secs(2);
/// How long to try for the place of an idle server, how often, and how many of them to close for it.
const ROOM_TIMEOUT: Duration = Duration::from_millis(500);
const ROOM_RETRY: Duration = Duration::from_millis(50);
const MAX_EVICTIONS: usize = 2;
const CLOSE_TIMEOUT: Duration = Duration::from_millis(200);

/// A failure, with the cause that only the log may show.
pub(super) struct CheckError {
    pub(super) failure: Failure,
    pub(super) cause: String,
}

impl From<Failure> for CheckError {
    fn from(failure: Failure) -> Self {
        Self { cause: failure.to_string(), failure }
    }
}

impl From<tokio_postgres::Error> for CheckError {
    fn from(error: tokio_postgres::Error) -> Self {
        let failure = if error.as_db_error().is_some() { Failure::Query } else { Failure::Unreachable };
        Self { failure, cause: with_causes(&error) }
    }
}

/// A login that one of the database's pools uses.
#[derive(Clone)]
pub(super) struct Source {
    pool: Arc<Pool>,
    generation: u64,
    /// With the one host that is the primary.
    url: ServerUrl,
}

impl Source {
    /// The best first: one that is not refused, the URL's own role, a role of tenants.
    pub(super) fn all(pools: &Pools, key: &SchemaKey) -> Result<Vec<Self>, Failure> {
        let (mut found, mut failure) = (Vec::new(), Failure::Unreachable);
        for purpose in [Purpose::Primary, Purpose::Maintenance] {
            let pool_key = PoolKey { database: key.name.clone(), site: key.site.clone(), purpose };
            let Some(pool) = pools.pools.lock().get(&pool_key).cloned() else { continue };
            let inner = pool.lock();
            let Some(host) = inner.host(&pool.key) else {
                failure = inner.health.refusal.clone().map_or(Failure::Unreachable, Failure::Refused);
                continue;
            };
            for login in
                inner.logins.values().filter(|login| login.key.database(&inner.spec.url) == key.database)
            {
                let mut url = login.url(&inner.spec.url);
                if url.hosts != key.hosts || url.user.is_empty() {
                    continue;
                }
                (url.hosts, url.application_name) = (vec![host.clone()], Some(APPLICATION_NAME.into()));
                let is_maintenance = pool_key.purpose == Purpose::Maintenance;
                let rank =
                    (login.is_refused(), is_maintenance, !login.is_default_login(), login.key.tenantless);
                found.push((rank, Self { pool: pool.clone(), generation: inner.generation, url }));
            }
        }
        found.sort_by_key(|(rank, _)| *rank);
        let mut sources: Vec<Self> = found.into_iter().map(|(_, source)| source).collect();
        sources.dedup_by(|a, b| a.url == b.url);
        sources.truncate(MAX_LOGINS);
        if sources.is_empty() { Err(failure) } else { Ok(sources) }
    }

    /// Whether its pool has since replaced its servers, as after a failover, a reload, RECONNECT or PAUSE.
    pub(super) fn is_outdated(&self) -> bool {
        self.pool.lock().generation != self.generation
    }

    fn explain(&self, error: &DialError) -> CheckError {
        let failure = match error {
            DialError::Refused { code, .. } if code == SqlState::TOO_MANY_CONNECTIONS.0 => Failure::NoRoom,
            _ if error.is_transient() => Failure::Unreachable,
            _ => Failure::Refused(login_error(&self.pool, error)),
        };
        CheckError { failure, cause: format!("{}: {error}", self.url) }
    }
}

/// Shows the watcher as connected, from the start of a dial until the socket is closed.
struct Presence {
    schema: Arc<DatabaseSchema>,
    driver: Option<JoinHandle<()>>,
    has_backend: bool,
}

impl Drop for Presence {
    fn drop(&mut self) {
        self.driver.iter().for_each(JoinHandle::abort);
        self.schema.set_connected(false, self.has_backend);
    }
}

pub(super) struct Connection {
    pub(super) client: Client,
    pub(super) source: Source,
    presence: Presence,
}

impl Connection {
    /// Logs in as the first of `sources` that PostgreSQL accepts.
    pub(super) async fn open(sources: &[Source], schema: &Arc<DatabaseSchema>) -> Result<Self, CheckError> {
        let mut outcome = Err(Failure::NoLogin.into());
        for source in sources {
            outcome = Self::open_with_room(source, schema).await;
            if !matches!(outcome, Err(CheckError { failure: Failure::Refused(_), .. })) {
                break;
            }
        }
        outcome
    }

    /// If the server is full, takes the place of one of the pool's idle servers.
    async fn open_with_room(source: &Source, schema: &Arc<DatabaseSchema>) -> Result<Self, CheckError> {
        let (mut deadline, mut evictions) = (None, 0);
        loop {
            let error = match Self::dial(source, schema).await {
                Err(error) if error.failure == Failure::NoRoom => error,
                outcome => return outcome,
            };
            schema.note_crowded();
            if Instant::now() >= *deadline.get_or_insert_with(|| Instant::now() + ROOM_TIMEOUT) {
                return Err(error);
            }
            let evicted =
                (evictions < MAX_EVICTIONS).then(|| source.pool.lock().connections.evict_for(schema));
            match evicted.flatten() {
                Some(mut server) => {
                    evictions += 1;
                    server.close().await;
                }
                None => sleep(ROOM_RETRY).await,
            }
        }
    }

    async fn dial(source: &Source, schema: &Arc<DatabaseSchema>) -> Result<Self, CheckError> {
        schema.set_connected(true, false);
        let mut presence = Presence { schema: schema.clone(), driver: None, has_backend: false };
        let dialed = dial::connect_undriven(&source.url).await;
        let (client, mut connection) = dialed.map_err(|error| source.explain(&error))?;
        let schema = schema.clone();
        presence.driver = Some(tokio::spawn(async move {
            while let Some(Ok(message)) = poll_fn(|cx| connection.poll_message(cx)).await {
                if matches!(message, AsyncMessage::Notification(_)) {
                    schema.suspect();
                    schema.wake.notify_one();
                }
            }
        }));
        // A standby refuses LISTEN, and is only polled.
        let _ =
            timeout(FIRST_REPLY_TIMEOUT, client.batch_execute(LISTEN)).await.map_err(|_| Failure::NoRoom)?;
        presence.has_backend = true;
        Ok(Self { client, source: source.clone(), presence })
    }

    /// Says goodbye to PostgreSQL, which dropping it does not.
    pub(super) async fn close(self) {
        let Self { client, mut presence, .. } = self;
        drop(client);
        if let Some(driver) = &mut presence.driver {
            let _ = timeout(CLOSE_TIMEOUT, driver).await;
        }
    }
}
