//! Tells a connection that has been lost from one whose query is slow, and takes the first from its client.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;

use super::backend::{self, Activity, Backend, Errand};
use super::connections::{Record, ServerId};
use super::liveness::{Cut, Pulse, Silence};
use super::now;
use super::server_pool::{Inner, Pool};
use crate::config::{Host, ServerUrl};
use crate::scheduler::{Nanos, nanos};

/// How long a reply may take before the backend is asked about, and the time between two such questions.
const ASK_AFTER: Duration = Duration::from_secs(3);
const RETRY_AFTER: Duration = Duration::from_millis(500);
/// A reply may be on its way when a backend is first seen waiting, so it must still wait this much later.
const CONFIRM_AFTER: Duration = Duration::from_millis(2500);
/// A backend also waits while a long message crosses a slow link, which is allowed a second for this many bytes.
const SLOWEST_LINK: u64 = 64 * 1024;
/// More than this does not fit the buffers on the way, so the sender would see progress.
const MAX_IN_TRANSIT: u64 = 8 * 1024 * 1024;
/// The pids of one question. Its answer must fit the limit on replies.
const MAX_BATCH: usize = 1000;

/// The servers of one login at one address, which one connection can ask about.
struct Question {
    url: ServerUrl,
    servers: Vec<(ServerId, Pulse)>,
    backends: Vec<Backend>,
}

/// Asks about each server whose client has waited long for it.
pub(super) fn look_into(pool: &Arc<Pool>, inner: &mut Inner, now: Nanos) {
    let mut questions = HashMap::<(usize, Host, Option<IpAddr>), Question>::default();
    for (id, record) in &mut inner.connections.records {
        let pulse = record.liveness.pulse();
        if pulse != record.silence.pulse {
            let ask_at = Some(now + nanos(ASK_AFTER));
            record.silence = Silence { pulse, since: now, ask_at, activity: None };
        }
        let is_due = record.silence.ask_at.is_some_and(|at| at <= now);
        if !(is_due && pulse.awaits_reply() && record.idle_since.is_none()) {
            continue;
        }
        let key = (Arc::as_ptr(&record.login).addr(), record.host.clone(), record.backend.address);
        let new = || Question { url: record.url(&inner.spec), servers: Vec::new(), backends: Vec::new() };
        let question = questions.entry(key).or_insert_with(new);
        if question.servers.len() < MAX_BATCH {
            record.silence.ask_at = None;
            question.servers.push((*id, pulse));
            question.backends.push(record.backend.clone());
        }
    }
    for question in questions.into_values() {
        tokio::spawn(ask(pool.clone(), question));
    }
}

async fn ask(pool: Arc<Pool>, Question { url, servers, backends }: Question) {
    let activities = backend::inspect(url, backends, Errand::Look).await;
    let (now, mut inner) = (now(), pool.lock());
    let is_contended = inner.admission.scheduler.load().waiting > 0;
    let mut has_lost_one = false;
    for ((id, pulse), activity) in servers.into_iter().zip(activities) {
        let record = inner.connections.records.get_mut(&id);
        let Some(record) = record.filter(|record| record.liveness.pulse() == pulse) else { continue };
        let Some((cut, cause)) = judge(record, activity, is_contended, now) else { continue };
        let seconds = Duration::from_nanos(now.saturating_sub(record.silence.since)).as_secs();
        tracing::warn!(pool = %pool.key, pid = record.pid, seconds, "giving up on a silent server: {cause}");
        record.cut(cut);
        has_lost_one |= cut == Cut::Lost;
    }
    if has_lost_one {
        inner.connections.close_unproven(now);
    }
}

/// A statement that runs is never cut, and nor is one that cannot be asked about while its client waits for it.
fn judge(
    record: &mut Record,
    activity: Activity,
    is_contended: bool,
    now: Nanos,
) -> Option<(Cut, &'static str)> {
    let silence = &mut record.silence;
    let since =
        silence.activity.take().filter(|(known, _)| *known == activity).map_or(now, |(_, since)| since);
    let has_lasted = |time| now.saturating_sub(since) >= nanos(time);
    let in_transit = Duration::from_secs(record.liveness.backlog().min(MAX_IN_TRANSIT) / SLOWEST_LINK);
    let has_client_left = silence.pulse.has_client_left();
    let pause = match activity {
        Activity::Gone => return Some((Cut::Lost, "its backend is gone")),
        Activity::Waiting { .. } if has_lasted(CONFIRM_AFTER + in_transit) => {
            return Some((Cut::Lost, "its backend is waiting too, so the connection is lost"));
        }
        Activity::Silent if has_client_left || record.stale => {
            return Some((Cut::Lost, "its host does not answer"));
        }
        Activity::Elsewhere if has_client_left && has_lasted(CONFIRM_AFTER) => {
            return Some((Cut::Lost, "its client has left, and its address leads to another server"));
        }
        Activity::Sleeping { .. }
            if has_client_left && (is_contended || record.stale) && has_lasted(CONFIRM_AFTER) =>
        {
            return Some((Cut::Abandoned, "its client has left, it only sleeps, and its place is needed"));
        }
        Activity::Silent => RETRY_AFTER,
        _ => ASK_AFTER,
    };
    (silence.activity, silence.ask_at) = (Some((activity, since)), Some(now + nanos(pause)));
    None
}
