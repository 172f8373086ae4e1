//! A pool's verdict in sentences.

use std::time::Duration;

use crate::pool::{Condition, Noisy, PoolVerdict, SurgeView, Wait, WaitReason};

/// How many tenants a sentence names before it counts the rest.
const NAMED: usize = 3;

pub(super) fn headline(verdict: &PoolVerdict) -> String {
    let pool = &verdict.pool;
    match (verdict.condition, verdict.noisy()) {
        (Condition::Unreachable, _) => format!("{pool} cannot be reached"),
        (Condition::Paused, _) => format!("{pool} is paused"),
        (Condition::Noisy, [one]) => format!("{} is the noisy neighbour in {pool}", one.party.name),
        (Condition::Noisy, several) => format!("{} are noisy neighbours in {pool}", names(several)),
        (Condition::Full, _) => format!("{pool} is full"),
        (Condition::Limited, _) => format!("Some clients wait in {pool}, but not for its cap"),
        (Condition::Calm, _) => format!("No queue in {pool}"),
    }
}

/// The cause, and then who waits.
pub(super) fn details(verdict: &PoolVerdict) -> Vec<String> {
    let mut lines = match verdict.condition {
        Condition::Unreachable => {
            vec!["The server is down, is silent or refuses the pooler's login. The log has the cause.".into()]
        }
        Condition::Paused => vec!["New transactions wait until RESUME.".into()],
        Condition::Noisy => verdict.noisy().iter().take(NAMED).map(excess).collect(),
        Condition::Full => {
            vec!["Nobody waits for a neighbour's excess. Any free servers are kept for other tenants.".into()]
        }
        Condition::Limited => Vec::new(),
        Condition::Calm => return Vec::new(),
    };
    // Those who suffer come before those who cause it.
    let is_noisy = |wait: &&Wait| verdict.noisy().iter().any(|noisy| noisy.party.name == wait.party.name);
    let (own, others): (Vec<_>, Vec<_>) = verdict.waits.iter().partition(is_noisy);
    if let Some(surge) = verdict.surge.as_ref().filter(|_| verdict.condition == Condition::Noisy) {
        lines.push(format!("It has lasted {}, and {}.", span(surge.length), worst_wait(surge)));
    }
    let mut waits = others.into_iter().chain(own);
    lines.extend(waits.by_ref().take(NAMED).map(wait));
    match waits.map(|wait| wait.clients).sum() {
        0 => {}
        more => lines.push(format!("Also waiting: {}.", clients(more))),
    }
    lines
}

/// A surge that has ended.
pub(super) fn past(verdict: &PoolVerdict) -> Option<String> {
    let surge = verdict.surge.as_ref()?;
    let (ago, who) = (span(surge.ended?), names(&surge.noisy));
    Some(format!(
        "Past: a surge of {who} ended {ago} ago. It lasted {}, and {}.",
        span(surge.length),
        worst_wait(surge)
    ))
}

fn excess(noisy: &Noisy) -> String {
    let rounded = |servers: f64| (servers * 10.0).round() / 10.0;
    format!(
        "{} holds {} of the servers; its share is {}.",
        noisy.party.name,
        rounded(noisy.held),
        rounded(noisy.share)
    )
}

fn worst_wait(surge: &SurgeView) -> String {
    format!("{} waited up to {}", surge.worst_wait.0.name, span(surge.worst_wait.1))
}

fn wait(wait: &Wait) -> String {
    let (name, clients, longest) = (&wait.party.name, clients(wait.clients), span(wait.longest));
    format!("{name} has {clients} waiting for {}, the first for {longest}.", cause(wait.reason))
}

pub(super) fn cause(reason: WaitReason) -> &'static str {
    match reason {
        WaitReason::OwnCap => "its own cap",
        WaitReason::TierCap => "its tier's cap",
        WaitReason::DatabaseCap => "the database's cap",
        WaitReason::Rate => "its rate",
        WaitReason::Paused => "a pause to end",
        WaitReason::Connecting => "a new connection",
        WaitReason::Outage => "an outage to end",
    }
}

fn names(noisy: &[Noisy]) -> String {
    let mut names: Vec<_> = noisy.iter().take(NAMED).map(|noisy| noisy.party.name.clone()).collect();
    names.extend((noisy.len() > NAMED).then(|| format!("{} more", noisy.len() - NAMED)));
    match names.split_last() {
        Some((last, first @ [_, ..])) => format!("{} and {last}", first.join(", ")),
        _ => names.concat(),
    }
}

fn clients(count: usize) -> String {
    format!("{count} client{}", if count == 1 { "" } else { "s" })
}

fn span(time: Duration) -> String {
    match time.as_secs() {
        0 => format!("{} ms", time.as_millis()),
        seconds @ 1..120 => format!("{seconds} s"),
        seconds => format!("{} min", seconds / 60),
    }
}
