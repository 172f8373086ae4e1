//! The data behind the status page.

mod detail;
mod wording;

use std::cmp::Reverse;
use std::collections::HashSet;
use std::time::Duration;

use percent_encoding::percent_decode_str;
use serde_json::{Value, json};

use crate::admin::top::{self, TopRow};
use crate::config::tenancy::Directory;
use crate::pool::PoolVerdict;
use crate::pool::metering::Ranked;
use crate::pool::metering::recent::{FRAMES, INTERVAL, Who, Window};
use crate::proxy::state::State;
use crate::util::VERSION;

/// Of pools, of the busiest tenants, and of those that a search finds.
const LISTED: usize = 20;
/// Of the tenants that wait or are noisy.
const LISTED_IN_TROUBLE: usize = 1_000;
/// As many as the page has colours.
const PLOTTED: usize = 8;

/// `query` is the URL's: `search` narrows the tenants to those with that in their name, and `tenant` opens one.
pub(super) fn render(state: &State, query: &str) -> String {
    let (window, directory, verdicts) =
        (state.recent.window(), state.published.directory(), top::verdicts(state));
    let mut rows = top::rows(state, &window, &verdicts);
    // Stable, so the rest stay in order of server time.
    rows.sort_by_key(|row| Reverse(row.noisy));
    let opened = parameter(query, "tenant").and_then(|name| directory.tenant(&name)).map(|tenant| {
        let row = rows.iter().find(|row| row.ranked.tenant.as_ref() == Some(&tenant.name));
        detail::render(state, tenant, row.map(|row| row.load).unwrap_or_default())
    });
    let plotted = plotted(&rows);
    let plots: Vec<_> = plotted.iter().map(|who| series(&window, who)).collect();
    let (others_busy, active) = (others_busy(&window, &plotted), rows.len());
    let (listed, found) = match parameter(query, "search") {
        Some(text) => search(rows, &directory, &text.trim().to_lowercase()),
        None => (most_notable(rows), active),
    };
    let now = window.frames.last().map(|frame| frame.end);
    let ages = window.frames.iter().map(|frame| now.map(|now| (now - frame.end).as_secs_f64()));
    let uptime = Duration::from_secs(state.service.uptime().as_secs());
    let status = json!({
        "version": VERSION,
        "uptime": humantime::format_duration(uptime).to_string(),
        "clients": state.clients.count(),
        "databases": verdicts.iter().take(LISTED).map(database).collect::<Vec<_>>(),
        "databases_left_out": verdicts.len().saturating_sub(LISTED),
        "tenants": listed.iter().map(|row| tenant(row, &directory)).collect::<Vec<_>>(),
        "tenants_left_out": found - listed.len(),
        "more_were_active": window.frames.iter().any(|frame| frame.is_cut),
        "all_tenants": directory.tenants().len(),
        "tenant": opened,
        "window": (INTERVAL * FRAMES as u32).as_secs(),
        "ages": ages.collect::<Vec<_>>(),
        "plots": plots,
        "others_busy": others_busy,
    });
    status.to_string()
}

fn parameter(query: &str, name: &str) -> Option<String> {
    let value = query.split('&').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='))?;
    let value = percent_decode_str(&value.replace('+', " ")).decode_utf8_lossy().into_owned();
    (!value.is_empty()).then_some(value)
}

/// The first `most` rows, and a count of the rest.
fn section(rows: impl ExactSizeIterator<Item = Value>, most: usize) -> Value {
    let left_out = rows.len().saturating_sub(most);
    json!({ "left_out": left_out, "rows": rows.take(most).collect::<Vec<_>>() })
}

fn millis(time: Duration) -> f64 {
    time.as_secs_f64() * 1000.0
}

/// The noisy, those that wait, and the busiest of the rest.
fn most_notable(mut rows: Vec<TopRow>) -> Vec<TopRow> {
    // In whole seconds, so that rows do not trade places for every short wait.
    rows.sort_by_key(|row| Reverse((row.noisy, row.load.oldest_wait.as_secs())));
    let (mut in_trouble, mut others) = (0..LISTED_IN_TROUBLE, 0..LISTED);
    rows.retain(|row| {
        if row.noisy || row.load.waiting > 0 { in_trouble.next() } else { others.next() }.is_some()
    });
    rows
}

/// The first tenants with `text` in their name, an exact match and the active ones first, and how many there are.
fn search(mut rows: Vec<TopRow>, directory: &Directory, text: &str) -> (Vec<TopRow>, usize) {
    let matches = |name: &str| name.to_lowercase().contains(text);
    rows.retain(|row| row.ranked.tenant.as_deref().is_some_and(matches));
    let active: HashSet<_> = rows.iter().filter_map(|row| row.ranked.tenant.clone()).collect();
    let names = directory.tenants().map(|tenant| &tenant.name);
    let mut idle: Vec<_> = names.filter(|name| matches(name) && !active.contains(*name)).collect();
    let found = rows.len() + idle.len();
    idle.sort_unstable_by_key(|name| (name.len(), *name));
    rows.extend(idle.into_iter().take(LISTED).map(|name| TopRow {
        ranked: Ranked { tenant: Some(name.clone()), ..Ranked::default() },
        load: top::Load::default(),
        noisy: false,
    }));
    rows.sort_by_key(|row| row.ranked.tenant.as_deref().is_none_or(|name| name.len() != text.len()));
    rows.truncate(LISTED);
    (rows, found)
}

/// The noisy and the busiest, with two places for those that have waited longest.
fn plotted(rows: &[TopRow]) -> Vec<Who> {
    let (first, rest) = rows.split_at(rows.len().min(PLOTTED - 2));
    let mut rest: Vec<_> = rest.iter().collect();
    rest.sort_by_key(|row| Reverse((row.load.oldest_wait + row.ranked.tally.totals.wait_time).as_secs()));
    first.iter().chain(rest).take(PLOTTED).map(|row| row.ranked.tenant.clone()).collect()
}

fn tenant(TopRow { ranked, load, noisy }: &TopRow, directory: &Directory) -> Value {
    let tier = ranked.tenant.as_ref().and_then(|name| directory.tenant(name)).map(|tenant| &tenant.tier.name);
    let tally = &ranked.tally;
    json!({
        "name": ranked.tenant, "tier": tier, "share": ranked.share, "noisy": noisy, "rate": ranked.rate,
        "active": load.active, "waiting": load.waiting, "longest_wait": millis(load.oldest_wait),
        "wait_reason": load.wait_reason.map(|reason| reason.to_string()),
        "p50": tally.latency.quantile(0.5).map(millis), "p99": tally.latency.quantile(0.99).map(millis),
        "refusals": tally.totals.refusals, "errors": tally.totals.errors,
    })
}

fn database(verdict: &PoolVerdict) -> Value {
    json!({
        "name": verdict.pool, "condition": verdict.condition, "disabled": verdict.disabled,
        "active": verdict.active, "max": verdict.max,
        "waiting": verdict.waits.iter().map(|wait| wait.clients).sum::<usize>(),
        "noisy": verdict.noisy().iter().map(|noisy| &noisy.party.name).collect::<Vec<_>>(),
        "headline": wording::headline(verdict), "details": wording::details(verdict), "past": wording::past(verdict),
    })
}

/// For each frame: the mean number of servers held, the clients left waiting, and the p99.
fn series(window: &Window, who: &Who) -> Value {
    let (mut busy, mut waiting, mut p99) = (Vec::new(), Vec::new(), Vec::new());
    for frame in &window.frames {
        let sample = frame.tenants.get(who).cloned().unwrap_or_default();
        busy.push(sample.tally.totals.server_time.div_duration_f64(frame.span));
        waiting.push(sample.demand.waiting);
        // A tenant that is blocked finishes nothing, and would otherwise show no latency at all.
        let blocked = Some(sample.demand.oldest_wait).filter(|wait| !wait.is_zero());
        p99.push(sample.tally.latency.quantile(0.99).max(blocked).map(millis));
    }
    json!({ "name": who, "busy": busy, "waiting": waiting, "p99": p99 })
}

fn others_busy(window: &Window, plotted: &[Who]) -> Vec<f64> {
    let frames = window.frames.iter().map(|frame| {
        let samples = plotted.iter().filter_map(|who| frame.tenants.get(who));
        let shown = samples.map(|sample| sample.tally.totals.server_time).sum();
        frame.server_time.saturating_sub(shown).div_duration_f64(frame.span)
    });
    frames.collect()
}
