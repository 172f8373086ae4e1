//! Makes sure that a connection keeps one backend to itself, which is not so behind a transaction pooler.
//!
//! A connection straight to PostgreSQL shows that by itself. Any other is compared with a second connection.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::{Arc, LazyLock, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::time::timeout;

use super::{DialError, Dialed, ask, dial, dial_internal};
use crate::config::{ServerUrl, TargetSession};
use crate::postgres::net::Stream;
use crate::protocol::wire::{Malformed, SqlState, to_server};

const ORIGIN_SQL: &str = "SELECT pg_catalog.pg_backend_pid(), pg_catalog.inet_client_port()";
const MARKER: &str = "landlord.session_probe";
/// The start time tells apart backends of two servers that have the same process id.
const BACKEND_COLUMNS: &str =
    "pg_catalog.pg_backend_pid(), pg_catalog.date_part('epoch', pg_catalog.pg_postmaster_start_time())";

/// A pooler that picks one of two servers at random passes this many rounds less than once in ten million.
const ROUNDS: usize = 4;
/// How long one comparison vouches for further connections to a pooler, whose mode a reload can change.
const PROOF_LIFETIME: Duration = Duration::from_secs(60);
/// A second connection is taken to be queueing once it has gone unanswered for this many pauses.
const PAUSES: usize = 10;
const PAUSE: Duration = Duration::from_millis(100);
/// One second connection may be unanswered because the network lost a packet.
const SECOND_CONNECTIONS: usize = 2;

/// When connections that take one path were last found to keep their backends.
///
/// Each of them holds it, so it ends with the last one: a proxy that restarts is examined afresh.
pub(crate) type Proof = Arc<tokio::sync::Mutex<Option<Instant>>>;

#[derive(PartialEq, Eq, Hash)]
struct Path {
    url: ServerUrl,
    peer: Option<SocketAddr>,
    /// Whether the cancel key names the backend that answers. Most poolers make up a key of their own.
    has_backends_key: bool,
}

impl Path {
    fn proof(self) -> Proof {
        type Proofs = HashMap<Path, Weak<tokio::sync::Mutex<Option<Instant>>>>;
        static PROOFS: LazyLock<Mutex<Proofs>> = LazyLock::new(Mutex::default);
        let mut proofs = PROOFS.lock();
        if proofs.len() == proofs.capacity() {
            proofs.retain(|_, proof| proof.strong_count() > 0);
        }
        let known = proofs.entry(self).or_default();
        let proof = known.upgrade().unwrap_or_default();
        *known = Arc::downgrade(&proof);
        proof
    }
}

/// Fails with [`DialError::TransactionPooler`] if `url` leads to one. It uses connections of its own.
pub(crate) async fn ensure_private_sessions(url: &ServerUrl) -> Result<(), DialError> {
    let mut dialed = dial(url).await?;
    dialed.prove_private(url).await?;
    close(dialed.stream).await;
    Ok(())
}

impl Dialed {
    /// Fails unless this connection has a backend to itself. The proof, which a direct connection does not
    /// need, is to be kept for as long as the connection is.
    pub(crate) async fn prove_private(&mut self, url: &ServerUrl) -> Result<Option<Proof>, DialError> {
        let socket = self.stream.tcp_socket();
        let peer = socket.map(|socket| socket.peer_addr()).transpose()?;
        let our_port = socket.map(|socket| socket.local_addr()).transpose()?.map(|at| at.port().to_string());
        let origin = ask_in_time(&mut self.stream, ORIGIN_SQL, url).await?;
        let [pid, port] = &origin[..] else {
            return Err(Malformed("a strange reply to the session check").into());
        };
        let has_backends_key = *pid == Some(self.key_pid.to_string());
        if has_backends_key && port.is_some() && *port == our_port {
            return Ok(None);
        }
        let mut first = Marked::new(&mut self.stream, url).await?;
        first.confirm("").await?;
        let proof =
            Path { url: ServerUrl { target: TargetSession::Any, ..url.clone() }, peer, has_backends_key }
                .proof();
        let mut proven_at = proof.lock().await;
        if proven_at.is_none_or(|at| !has_backends_key && at.elapsed() >= PROOF_LIFETIME) {
            Box::pin(compare(&mut first, has_backends_key)).await?;
            *proven_at = Some(Instant::now());
        }
        drop(proven_at);
        Ok(Some(proof))
    }
}

/// Opens a second connection beside `first`, and fails if either loses its backend to the other.
async fn compare(first: &mut Marked<'_>, has_backends_key: bool) -> Result<(), DialError> {
    let url = first.url;
    for _ in 0..SECOND_CONNECTIONS {
        let mut stream = match dial_internal(url).await {
            Ok(stream) => stream,
            // PostgreSQL itself is full. A pooler would have lent the first connection's idle backend.
            Err(DialError::Refused { code, .. })
                if has_backends_key && code == SqlState::TOO_MANY_CONNECTIONS.0 =>
            {
                return first.confirm("").await;
            }
            Err(error) => return Err(error),
        };
        let Some(mut second) = first.keep_busy_during(Marked::new(&mut stream, url)).await? else { continue };
        if second.backend == first.backend {
            return Err(DialError::TransactionPooler);
        }
        for _ in 0..ROUNDS {
            second.hold_beside(first).await?;
            first.hold_beside(&mut second).await?;
        }
        close(stream).await;
        return Ok(());
    }
    // A session pooler that is full. The others queued while the first one's backend stood idle, so it is not lent.
    Ok(())
}

/// A connection whose session has been given a marker, with the backend that took it.
struct Marked<'a> {
    stream: &'a mut Stream,
    url: &'a ServerUrl,
    marker: String,
    backend: Vec<Option<String>>,
}

impl<'a> Marked<'a> {
    /// The SET also makes a proxy that pins on session state, such as RDS Proxy, keep the backend from now on.
    async fn new(stream: &'a mut Stream, url: &'a ServerUrl) -> Result<Self, DialError> {
        let marker = rand::random::<u64>().to_string();
        let sql = format!("SET {MARKER} = '{marker}'; SELECT {BACKEND_COLUMNS}");
        let backend = ask_in_time(stream, &sql, url).await?;
        Ok(Self { stream, url, marker, backend })
    }

    /// Runs the statements in `prefix`, and fails unless the backend and the marker are still the same.
    async fn confirm(&mut self, prefix: &str) -> Result<(), DialError> {
        let sql = format!("{prefix}SELECT pg_catalog.current_setting('{MARKER}', true), {BACKEND_COLUMNS}");
        match &ask_in_time(self.stream, &sql, self.url).await?[..] {
            [Some(marker), backend @ ..] if *marker == self.marker && backend == self.backend => Ok(()),
            _ => Err(DialError::TransactionPooler),
        }
    }

    /// Keeps a transaction open while `other` runs a statement, which makes a pooler choose among its servers.
    async fn hold_beside(&mut self, other: &mut Marked<'_>) -> Result<(), DialError> {
        self.confirm("").await?;
        self.confirm("BEGIN; ").await.map_err(|error| match error {
            // How a statement pooler answers BEGIN.
            DialError::Refused { code, .. }
                if [SqlState::PROTOCOL_VIOLATION.0, SqlState::FEATURE_NOT_SUPPORTED.0].contains(&&*code) =>
            {
                DialError::TransactionPooler
            }
            other => other,
        })?;
        other.confirm("").await?;
        ask_in_time(self.stream, "COMMIT", self.url).await.map(drop)
    }

    /// Confirms this session now and then until `work` ends. `None` if that is still waiting after all the pauses.
    async fn keep_busy_during<T>(
        &mut self,
        work: impl Future<Output = Result<T, DialError>>,
    ) -> Result<Option<T>, DialError> {
        let mut work = pin!(work);
        for _ in 0..PAUSES {
            match timeout(PAUSE, &mut work).await {
                Ok(outcome) => return outcome.map(Some),
                Err(_) => self.confirm("").await?,
            }
        }
        Ok(None)
    }
}

async fn ask_in_time(
    stream: &mut Stream,
    sql: &str,
    url: &ServerUrl,
) -> Result<Vec<Option<String>>, DialError> {
    let answer = timeout(url.connect_timeout, ask(stream, sql)).await;
    answer.unwrap_or(Err(DialError::Timeout(url.connect_timeout)))
}

/// Waits briefly for the backend to end, so that the next connection finds its place free.
async fn close(mut stream: Stream) {
    let goodbye = async {
        stream.send(to_server::TERMINATE).await?;
        tokio::io::copy(&mut stream, &mut tokio::io::sink()).await
    };
    let _ = timeout(PAUSE, goodbye).await;
}
