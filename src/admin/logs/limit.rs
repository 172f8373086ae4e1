//! Limits how often each kind of line is logged, so that no client can flood the log.

use std::collections::HashMap;
use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tracing::callsite::Identifier;
use tracing::field::Field;
use tracing::{Event, Level, Metadata, Subscriber};
use tracing_subscriber::Layer;
use tracing_subscriber::layer::Context;

use super::CHANGES;
use crate::scheduler::{Bucket, RateLimit, nanos};

const INTERVAL: Duration = Duration::from_millis(100);
/// For lines that name a user or a peer.
const CLIENT_BURST: u64 = 100;
/// For the others, of which a start on a large schema has many.
const OWN_BURST: u64 = 5_000;

pub(super) struct Limiter {
    started: Instant,
    /// By the place in the code that logs them.
    kinds: Mutex<HashMap<Identifier, Kind>>,
    left_out: AtomicU64,
}

#[derive(Default)]
struct Kind {
    bucket: Bucket,
    /// The message of the first line that has been left out since the last report, and how many were.
    unreported: Option<(String, u64)>,
}

impl Default for Limiter {
    fn default() -> Self {
        Self { started: Instant::now(), kinds: Mutex::default(), left_out: AtomicU64::new(0) }
    }
}

impl Limiter {
    pub(super) fn left_out(&self) -> u64 {
        self.left_out.load(Ordering::Relaxed)
    }

    pub(super) fn take_unreported(&self) -> Vec<(String, u64)> {
        self.kinds.lock().values_mut().filter_map(|kind| kind.unreported.take()).collect()
    }
}

impl<S: Subscriber> Layer<S> for &'static Limiter {
    fn event_enabled(&self, event: &Event<'_>, _: Context<'_, S>) -> bool {
        let Some(limit) = rate_limit(event.metadata()) else { return true };
        let mut kinds = self.kinds.lock();
        let kind = kinds.entry(event.metadata().callsite()).or_default();
        let allowed = kind.bucket.take(nanos(self.started.elapsed()), limit, 0).is_ok();
        if !allowed {
            kind.unreported.get_or_insert_with(|| (message(event), 0)).1 += 1;
            self.left_out.fetch_add(1, Ordering::Relaxed);
        }
        allowed
    }
}

/// Debugging output, the record of changes, and lines that count their own omissions have no limit.
fn rate_limit(line: &Metadata<'_>) -> Option<RateLimit> {
    let has = |field| line.fields().field(field).is_some();
    let is_change = line.target() == CHANGES && *line.level() == Level::INFO;
    if *line.level() == Level::DEBUG || is_change || has("unlogged") {
        return None;
    }
    let burst = if has("user") || has("peer") { CLIENT_BURST } else { OWN_BURST };
    Some(RateLimit { interval: nanos(INTERVAL), burst })
}

fn message(event: &Event<'_>) -> String {
    let mut message = String::new();
    event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
        if field.name() == "message" {
            message = format!("{value:?}");
        }
    });
    message
}
