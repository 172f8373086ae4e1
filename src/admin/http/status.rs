//! The data behind the status page.

use std::time::Duration;

use serde_json::{Value, json};

use crate::pool::PoolView;
use crate::pool::metering::recent::{FRAMES, INTERVAL, Ranked, Sample, Who, Window};
use crate::proxy::state::State;
use crate::util::VERSION;

const LISTED: usize = 20;
/// As many as the page has colours.
const PLOTTED: usize = 8;
/// More waiting than this in a minute is more than opening a few connections explains.
const NOTABLE_WAIT: Duration = Duration::from_secs(1);

pub(super) fn render(state: &State) -> String {
    let (window, directory) = (state.recent.window(), state.published.directory());
    let top = window.top();
    let tenants = top.iter().take(LISTED).enumerate().map(|(place, ranked)| {
        let tier =
            ranked.tenant.as_ref().and_then(|name| directory.tenant(name)).map(|tenant| &tenant.tier.name);
        let (tally, demand) = (&ranked.sample.tally, ranked.sample.demand);
        json!({
            "name": ranked.tenant, "tier": tier, "share": ranked.share, "noisy": ranked.is_noisy(),
            "rate": ranked.rate, "active": demand.active, "waiting": demand.waiting,
            "p50": millis(tally.latency.quantile(0.5)), "p99": millis(tally.latency.quantile(0.99)),
            "refusals": tally.totals.refusals, "errors": tally.totals.errors,
            "series": (place < PLOTTED).then(|| series(&window, &ranked.tenant)),
        })
    });
    let now = window.frames.last().map(|frame| frame.end);
    let ages = window.frames.iter().map(|frame| now.map(|now| (now - frame.end).as_secs_f64()));
    let uptime = Duration::from_secs(state.service.uptime().as_secs());
    let status = json!({
        "version": VERSION,
        "uptime": humantime::format_duration(uptime).to_string(),
        "clients": state.clients.count(),
        "databases": state.pools.pools().iter().take(LISTED).map(database).collect::<Vec<_>>(),
        "window": (INTERVAL * FRAMES as u32).as_secs(),
        "ages": ages.collect::<Vec<_>>(),
        "tenants": tenants.collect::<Vec<_>>(),
        "contended": top.iter().any(has_queued),
        "others_busy": others_busy(&window, &top[..top.len().min(PLOTTED)]),
    });
    status.to_string()
}

fn has_queued(ranked: &Ranked) -> bool {
    let Sample { tally, demand } = &ranked.sample;
    demand.waiting > 0 || tally.totals.wait_time > NOTABLE_WAIT
}

fn millis(time: Option<Duration>) -> Option<f64> {
    time.map(|time| time.as_secs_f64() * 1000.0)
}

fn database(pool: &PoolView) -> Value {
    let state = match pool.reachable {
        _ if pool.paused => "paused",
        Some(false) => "unreachable",
        _ if pool.disabled => "disabled",
        _ => "up",
    };
    json!({ "name": pool.name, "state": state, "active": pool.active, "max": pool.max, "waiting": pool.waiting })
}

/// For each frame: the mean number of servers held, the clients left waiting, and the p99.
fn series(window: &Window, who: &Who) -> Value {
    let (mut busy, mut waiting, mut p99) = (Vec::new(), Vec::new(), Vec::new());
    for frame in &window.frames {
        let sample = frame.tenants.get(who).cloned().unwrap_or_default();
        busy.push(sample.tally.totals.server_time.div_duration_f64(frame.span));
        waiting.push(sample.demand.waiting);
        p99.push(millis(sample.tally.latency.quantile(0.99)));
    }
    json!({ "busy": busy, "waiting": waiting, "p99": p99 })
}

fn others_busy(window: &Window, plotted: &[Ranked]) -> Vec<f64> {
    let frames = window.frames.iter().map(|frame| {
        let samples = plotted.iter().filter_map(|ranked| frame.tenants.get(&ranked.tenant));
        let shown = samples.map(|sample| sample.tally.totals.server_time).sum();
        frame.server_time.saturating_sub(shown).div_duration_f64(frame.span)
    });
    frames.collect()
}
