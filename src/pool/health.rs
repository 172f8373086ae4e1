//! What is known of a pool's server: whether it answers, which host is the primary, how far a replica lags.

use std::fmt::Display;
use std::time::{Duration, Instant};

use foldhash::HashMap;

use super::spec::PoolKey;
use crate::config::Host;
use crate::protocol::wire::PgError;
use crate::scheduler::Nanos;

#[derive(Default)]
pub(super) struct Health {
    /// `None` until a connection has been tried.
    pub(super) reachable: Option<bool>,
    /// The URL's own login is refused, and no server from before is left.
    pub(super) locked_out: bool,
    /// Of several hosts, the one last seen to be the primary.
    pub(super) primary: Option<Host>,
    /// The primary's timeline. Every promotion starts a higher one, so a host on a lower one has been replaced.
    pub(super) timeline: u32,
    /// Why no host let the monitor in, if waiting will not help.
    pub(super) refusal: Option<PgError>,
    /// For a replica that answers.
    pub(super) lag: Option<Duration>,
    /// Whether a replica answers and lags no more than it may.
    pub(super) fit: bool,
    pub(super) monitored: bool,
    pub(super) looked_up_at: Nanos,
    /// When an idle server was last closed because PostgreSQL had no room for another's client.
    pub(super) made_room_at: Option<Instant>,
    /// Each host's timeline at its last probe, or `None` if it was a standby.
    timelines: HashMap<Host, Option<u32>>,
    warned_full: Option<Instant>,
}

impl Health {
    pub(super) fn reset(&mut self) {
        *self = Self { monitored: self.monitored, ..Self::default() };
    }

    pub(super) fn is_down(&self) -> bool {
        self.reachable == Some(false)
    }

    /// A server that refuses the pool's login is of no more use than one that is down.
    pub(super) fn usable(&self) -> Option<bool> {
        if self.locked_out { Some(false) } else { self.reachable }
    }

    pub(super) fn is_fit_replica(&self) -> bool {
        self.fit && !self.is_down()
    }

    /// A primary's timeline. Where it shows none, a standby that has become a primary counts as one further.
    pub(super) fn timeline_of(&mut self, host: &Host, is_standby: bool, shown: Option<u32>) -> Option<u32> {
        let counted = match self.timelines.get(host) {
            Some(None) => self.timeline.saturating_add(1),
            Some(Some(known)) => *known,
            None => self.timeline,
        };
        let timeline = (!is_standby).then(|| shown.unwrap_or(counted));
        self.timelines.insert(host.clone(), timeline);
        timeline
    }

    pub(super) fn note_reached(&mut self, pool: &PoolKey) {
        if self.reachable.replace(true) == Some(false) {
            tracing::info!(%pool, "the server accepts connections");
        }
    }

    pub(super) fn note_full(&mut self, pool: &PoolKey, open: usize) {
        if self.warned_full.is_none_or(|warned| warned.elapsed() > Duration::from_secs(60)) {
            self.warned_full = Some(Instant::now());
            tracing::warn!(%pool, open, "PostgreSQL allows no more connections: lower the database's max_connections");
        }
    }

    pub(super) fn note_unreachable(&mut self, pool: &PoolKey, cause: &dyn Display) {
        if self.reachable.replace(false) != Some(false) {
            tracing::warn!(%pool, "waiting for PostgreSQL: {cause}");
        }
    }
}
