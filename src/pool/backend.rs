//! Asks PostgreSQL, on a second connection, what the backend of a connection that says nothing is doing.

use std::net::IpAddr;
use std::pin::pin;
use std::time::Duration;

use foldhash::HashMap;
use tokio::time::timeout;

use super::instance::Instance;
use crate::config::ServerUrl;
use crate::postgres::dial::{self, DialError, ask, ask_until_error};
use crate::postgres::net::Stream;
use crate::protocol::wire::to_server;

/// A host that has not answered the question by then is asked for any sign of life, for `SILENT_AFTER`.
const KNOCK_AFTER: Duration = Duration::from_secs(1);
const SILENT_AFTER: Duration = Duration::from_secs(4);
const TIMEOUT: Duration = Duration::from_secs(10);

/// These functions stay open on a hardened database, unlike `pg_stat_activity`. The third column changes with every
/// statement and transaction, and the last tells whether the transaction has written.
const ACTIVITY_SQL: &str = "SELECT pid, pg_stat_get_backend_wait_event(id), \
    concat(pg_stat_get_backend_activity_start(id), pg_stat_get_backend_xact_start(id)), \
    CASE WHEN pg_stat_get_backend_wait_event(id) = 'PgSleep' THEN EXISTS \
    (SELECT FROM pg_locks AS l WHERE l.pid = b.pid AND locktype = 'transactionid') END \
    FROM pg_stat_get_backend_idset() AS id, pg_stat_get_backend_pid(id) AS b (pid)";

/// The process at the other end of a server connection.
#[derive(Clone)]
pub(super) struct Backend {
    /// `None` where a transaction pooler may give each transaction another.
    pub(super) pid: Option<i32>,
    /// Where the connection was opened to, unless that is a Unix socket.
    pub(super) address: Option<IpAddr>,
    pub(super) instance: Instance,
}

/// `step` is the same for as long as the backend stays in one statement, or between the same two.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Activity {
    Running,
    /// In `pg_sleep`, with nothing written.
    Sleeping {
        step: String,
    },
    /// For us to send, or to read.
    Waiting {
        step: String,
    },
    /// It has ended, or its server has been replaced.
    Gone,
    /// The address leads to another primary now, which knows nothing of it.
    Elsewhere,
    /// The host gives no sign of life.
    Silent,
    /// PostgreSQL has no room for the connection to ask on.
    Full,
    Unknown,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Errand {
    Look,
    TerminateAndLook,
}

/// The activity of each of `backends`, which were all opened with `url`.
pub(super) async fn inspect(url: ServerUrl, backends: Vec<Backend>, errand: Errand) -> Vec<Activity> {
    let mut asking = pin!(timeout(TIMEOUT, ask_server(&url, &backends, errand)));
    let silence = async {
        tokio::time::sleep(KNOCK_AFTER).await;
        is_silent(&url).await
    };
    let activity = tokio::select! {
        outcome = &mut asking => match outcome {
            Ok(Ok(activities)) => return activities,
            Ok(Err(error)) if error.is_full() => Activity::Full,
            Ok(Err(DialError::Io(_) | DialError::Timeout(_))) if is_silent(&url).await => Activity::Silent,
            _ => Activity::Unknown,
        },
        true = silence => Activity::Silent,
    };
    vec![activity; backends.len()]
}

async fn is_silent(url: &ServerUrl) -> bool {
    let Some(host) = url.hosts.first() else { return false };
    dial::is_silent(host, SILENT_AFTER).await
}

async fn ask_server(
    url: &ServerUrl,
    backends: &[Backend],
    errand: Errand,
) -> Result<Vec<Activity>, DialError> {
    let mut stream = dial::dial_internal(url).await?;
    let here = Instance::read(&mut stream).await?;
    // A process id means something on its own server alone.
    let pid_here = |backend: &Backend| backend.pid.filter(|_| backend.instance.started == here.started);
    let pids: Vec<i32> = backends.iter().filter_map(pid_here).collect();
    if errand == Errand::TerminateAndLook {
        terminate(&mut stream, &pids).await?;
    }
    let mut seen = activities(&mut stream, &pids).await?;
    let _ = stream.send(to_server::TERMINATE).await;
    let activity = |backend: &Backend| match pid_here(backend) {
        Some(pid) => seen.remove(&pid).unwrap_or(Activity::Gone),
        None if here.replaces(&backend.instance) => Activity::Gone,
        None if backend.pid.is_some() && !here.is_standby => Activity::Elsewhere,
        None => Activity::Unknown,
    };
    Ok(backends.iter().map(activity).collect())
}

async fn terminate(stream: &mut Stream, pids: &[i32]) -> Result<(), DialError> {
    for pid in pids {
        let sql = format!("SELECT 1; SELECT pg_catalog.pg_terminate_backend({pid})");
        if ask_until_error(stream, &sql).await?.len() < 2 {
            tracing::warn!(pid, "an abandoned query ignores cancels and cannot be terminated by its role");
        }
    }
    Ok(())
}

async fn activities(stream: &mut Stream, pids: &[i32]) -> Result<HashMap<i32, Activity>, DialError> {
    let list = pids.iter().map(i32::to_string).collect::<Vec<_>>().join(",");
    let sql = format!("SET LOCAL search_path = pg_catalog; {ACTIVITY_SQL} WHERE pid = ANY ('{{{list}}}')");
    let row = |columns: &[Option<String>]| {
        let [Some(pid), event, Some(step), has_written] = columns else { return None };
        let step = step.clone();
        let activity = match event.as_deref() {
            Some("ClientRead" | "ClientWrite") => Activity::Waiting { step },
            Some("PgSleep") if has_written.as_deref() == Some("f") => Activity::Sleeping { step },
            Some("<insufficient privilege>") => Activity::Unknown,
            _ => Activity::Running,
        };
        Some((pid.parse().ok()?, activity))
    };
    let rows: Option<_> = ask(stream, &sql).await?.chunks(4).map(row).collect();
    rows.ok_or_else(|| DialError::Protocol("a strange reply to the activity check".into()))
}
