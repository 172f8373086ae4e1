//! One pooled connection: how it is opened and vetted, and how it is brought to an end.

use std::io;
use std::time::Duration;

use bytes::BytesMut;
use futures_util::FutureExt;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{Instant, timeout};

use super::dial::{self, Canceller, DialError};
use super::target::Greeting;
use crate::config::ServerUrl;
use crate::net::Stream;
use crate::seal::{SealKeys, Sealer};
use crate::session::{Census, ServerState};
use crate::telemetry::with_causes;
use crate::wire::{Header, Refusal, SqlState, read, to_server};

/// The backend's pid, whether it is a standby, the first role within reach that escapes row security, and
/// whether the database has been hardened.
const VETTING_SQL: &str = "\
    SELECT pg_catalog.pg_backend_pid(), pg_catalog.pg_is_in_recovery(), r.rolname, r.rolsuper, \
    NOT pg_catalog.has_function_privilege('pg_catalog.pg_prepared_statement()', 'EXECUTE') \
    FROM (VALUES (1)) AS one LEFT JOIN pg_catalog.pg_roles AS r ON (r.rolsuper OR r.rolbypassrls) \
    AND pg_catalog.pg_has_role(SESSION_USER, r.oid, CASE WHEN \
    pg_catalog.current_setting('server_version_num')::pg_catalog.int4 OPERATOR(pg_catalog.<) 160000 \
    THEN 'MEMBER' ELSE 'SET' END) \
    ORDER BY r.rolname OPERATOR(pg_catalog.<>) SESSION_USER LIMIT 1";
/// Far more than the replies to the pool's own SQL need.
const MAX_REPLY: usize = 64 * 1024;

const TIDY_PATIENCE: Duration = Duration::from_secs(5);

/// A cancel that arrives between two statements is lost, so it is repeated this often.
const CANCEL_INTERVAL: Duration = Duration::from_millis(200);
/// PL/pgSQL can catch a cancel, so after this long the backend is terminated.
const TERMINATE_AFTER: Duration = Duration::from_secs(2);
/// A server that has taken no cancel request for this long is taken to be gone.
const GIVE_UP_AFTER: Duration = Duration::from_secs(60);

pub(crate) struct Server {
    pub(crate) stream: Stream,
    pub(crate) pid: i32,
    pub(crate) canceller: Canceller,
    pub(crate) seal: Option<Sealer>,
    /// Whether a cached plan may have a tenant baked into it.
    pub(crate) plans_leak: bool,
    pub(crate) session: ServerState,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum OpenError {
    #[error(transparent)]
    Dial(#[from] DialError),
    #[error("{0}")]
    UnsafeRole(Refusal),
}

/// What a server must be to join a pool.
pub(super) struct Requirements<'a> {
    pub(super) row_security: bool,
    pub(super) primary: bool,
    pub(super) seal: Option<&'a SealKeys>,
}

impl Server {
    pub(super) async fn open(
        url: &ServerUrl,
        required: Requirements<'_>,
    ) -> Result<(Box<Self>, Greeting), OpenError> {
        let dial::Dialed { mut stream, parameters, canceller, .. } = dial::dial(url).await?;
        let sql = match required.seal {
            Some(_) => format!("{VETTING_SQL}; {}", Sealer::BINDING_SQL),
            None => VETTING_SQL.to_owned(),
        };
        let answer = timeout(url.connect_timeout, ask(&mut stream, &sql)).await;
        let columns = answer.unwrap_or(Err(DialError::Timeout(url.connect_timeout)))?;
        let strange = || DialError::Protocol("a strange reply to the role check".into());
        let [Some(pid), Some(standby), unsafe_role, superuser, Some(hardened), binding @ ..] = &columns[..]
        else {
            return Err(strange().into());
        };
        if required.primary && standby != "f" {
            return Err(DialError::Standby.into());
        }
        if let Some(role) = unsafe_role.as_ref().filter(|_| required.row_security) {
            return Err(OpenError::UnsafeRole(unsafe_role_refusal(
                &url.user,
                role,
                superuser.as_deref() == Some("t"),
            )));
        }
        let seal = match (required.seal, binding) {
            (None, _) => None,
            (Some(keys), [Some(binding)]) => Some(Sealer::new(keys, binding)),
            (Some(_), _) => return Err(strange().into()),
        };
        let (pid, greeting) = (pid.parse().map_err(|_| strange())?, Greeting::from(parameters.as_slice()));
        let session =
            ServerState::new(&parameters, if hardened == "t" { Census::Hardened } else { Census::Catalog });
        Ok((Box::new(Self { stream, pid, canceller, seal, plans_leak: false, session }), greeting))
    }

    /// Clears what functions left on an idle server. False if it is unfit for further use.
    pub(super) async fn tidy(&mut self) -> bool {
        let tidied =
            matches!(timeout(TIDY_PATIENCE, ask(&mut self.stream, ServerState::SWEEP)).await, Ok(Ok(_)));
        self.session.swept();
        tidied
    }

    /// Tells an idle server that the socket is about to close, which spares its log a complaint.
    pub(super) fn say_goodbye(&mut self) {
        let _ = self.stream.send(to_server::TERMINATE).now_or_never();
    }

    /// Closes an idle server and waits briefly for its backend to end, so that its successor is no extra one.
    pub(super) async fn close(&mut self) {
        self.say_goodbye();
        let _ = timeout(Duration::from_secs(1), self.read_to_close()).await;
    }

    /// Stops whatever the server is doing, and returns when its backend has ended.
    ///
    /// Nothing more is sent: a Sync would commit a half-sent batch, and a message may be half written.
    pub(super) async fn stop(&mut self, url: &ServerUrl) {
        let mut last_heard = Instant::now();
        let mut terminate_at = Some(last_heard + TERMINATE_AFTER);
        let mut patience = Duration::from_millis(2);
        while last_heard.elapsed() < GIVE_UP_AFTER {
            // TLS may have to write to do this, and a server busy with a query does not read.
            let _ = self.stream.shutdown().now_or_never();
            if timeout(patience, self.read_to_close()).await.is_ok() {
                return;
            }
            patience = if terminate_at.is_some() { CANCEL_INTERVAL } else { TERMINATE_AFTER };
            if terminate_at.take_if(|at| *at <= Instant::now()).is_some() {
                let outcome = timeout(url.connect_timeout, terminate(url, self.pid)).await;
                if let Err(error) = outcome.unwrap_or_else(|late| Err(late.into())) {
                    let cause = with_causes(&*error);
                    tracing::warn!(
                        pid = self.pid,
                        "an abandoned query ignores cancels and cannot be terminated: {cause}"
                    );
                }
            } else if self.canceller.cancel().await.is_ok() {
                last_heard = Instant::now();
            }
        }
        tracing::warn!(pid = self.pid, "gave up on a server that would not stop");
    }

    async fn read_to_close(&mut self) {
        let _ = tokio::io::copy(&mut self.stream, &mut tokio::io::sink()).await;
    }
}

async fn terminate(url: &ServerUrl, pid: i32) -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
    dial::connect(url).await?.simple_query(&format!("SELECT pg_catalog.pg_terminate_backend({pid})")).await?;
    Ok(())
}

fn unsafe_role_refusal(login: &str, role: &str, superuser: bool) -> Refusal {
    let what = if superuser { "is a superuser" } else { "has BYPASSRLS" };
    let through = if login == role { String::new() } else { format!("can SET ROLE to \"{role}\", which ") };
    let message = format!(
        "refusing to pool tenants: server role \"{login}\" {through}{what} and so ignores row-level security"
    );
    Refusal::new(SqlState::INVALID_AUTHORIZATION, message)
        .with_hint("Put a role with NOSUPERUSER NOBYPASSRLS in the database's url.")
}

/// Runs a simple query, and returns the columns of all its rows in one list.
async fn ask(stream: &mut Stream, sql: &str) -> Result<Vec<Option<String>>, DialError> {
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    let (mut buffer, mut columns) = (BytesMut::new(), Vec::new());
    to_server::query(&mut buffer, sql);
    stream.send(&buffer.split()).await?;
    let mut received = 0;
    while received < MAX_REPLY {
        let Some(header) = Header::peek(&buffer)?.filter(|header| header.total() <= buffer.len()) else {
            buffer.reserve(1024);
            match stream.read_buf(&mut buffer).await? {
                0 => return Err(io::Error::from(io::ErrorKind::UnexpectedEof).into()),
                count => received += count,
            }
            continue;
        };
        let body = &buffer.split_to(header.total())[Header::SIZE..];
        match header.tag {
            b'D' => columns.extend(read::columns(body).map(|column| column.map(text))),
            b'E' => {
                let (code, message) = (text(read::field(body, b'C')), text(read::field(body, b'M')));
                return Err(DialError::Refused { code, message });
            }
            b'Z' => return Ok(columns),
            _ => {}
        }
    }
    Err(DialError::Protocol("an oversized reply".into()))
}
