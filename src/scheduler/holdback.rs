//! When a flow that holds servers is denied one that is free.
//!
//! A server cannot be taken back, and nothing tells in advance how long it will be held. So fair order is not
//! enough: some servers must stay free for those who come next. A flow that holds none is never held back.

use super::flow::Flow;
use super::headroom::with_margin;
use super::{FlowId, Scheduler};

/// In a smaller pool two flows take everything with one server each, so nothing can be kept for a third.
const SMALLEST_POOL: usize = 3;
/// In a smaller pool a server is too much to keep for a third flow that has not been seen.
const SMALL_POOL: usize = 6;
/// One more server is kept for every so many in the pool.
const SERVERS_PER_KEPT: usize = 20;
const MOST_KEPT: usize = 4;

impl<W> Scheduler<W> {
    /// How many of the last free servers are for flows that hold none.
    pub(super) fn kept(&self) -> usize {
        if self.limit < SMALLEST_POOL { 0 } else { (1 + self.capacity / SERVERS_PER_KEPT).min(MOST_KEPT) }
    }

    /// The most servers that are free while a flow is held back from the last ones.
    pub(crate) fn most_kept(&self) -> usize {
        if self.kept() == 0 { 0 } else { self.kept().max(2) }
    }

    /// Whether a flow may have a free server that its caps allow.
    pub(super) fn may_take(&self, id: FlowId) -> bool {
        let flow = &self.flows[&id];
        let group = &self.groups[flow.terms.group];
        flow.held == 0
            || group.held < group.terms.reserve
            || !(self.would_take_a_kept_server(id, flow) || self.grows_too_fast(flow))
            || self.holders == 1 && self.presence.others(self.clock.now, id) == 0
    }

    /// Two flows never hold the whole pool. More may, if some of them will soon give a server back.
    fn would_take_a_kept_server(&self, id: FlowId, flow: &Flow<W>) -> bool {
        let free = self.groups.unreserved(self.capacity, self.load.held);
        if free > self.most_kept() {
            return false;
        }
        let for_newcomers = match self.holders {
            1 if self.limit >= SMALL_POOL || self.presence.others(self.clock.now, id) >= 2 => 2,
            1 | 2 => 1,
            _ => 0,
        };
        let soon_free = free + self.quick_held - flow.quick_held();
        free <= for_newcomers || soon_free <= self.kept() && !self.is_known_quick(flow)
    }

    /// Whether moving a held server from one flow to a slow one would leave the whole pool to two flows.
    pub(super) fn transfer_takes_the_last(&self, from: FlowId, to: FlowId) -> bool {
        let (flow, holders) = (&self.flows[&to], self.holders - usize::from(self.flows[&from].held == 1));
        self.kept() > 0
            && self.load.held >= self.capacity
            && flow.held > 0
            && self.is_slow(flow)
            && (holders == 2 || holders == 1 && self.presence.others(self.clock.now, to) > 0)
    }

    /// Whether a flow would take what the others use, beyond what it has lately used itself. This bounds what one
    /// that turns slow can take before that shows: a third of the pool, or a quarter once it can as well wait
    /// for a server of its own.
    fn grows_too_fast(&self, flow: &Flow<W>) -> bool {
        if flow.held < self.capacity.div_ceil(4).max(2)
            || flow.works_off_a_backlog
            || flow.held < self.share(flow)
        {
            return false;
        }
        let now = self.clock.now;
        let own = flow.usage.servers(now);
        let has_enough = flow.is_due(now) && flow.held as f64 >= own + 0.5
            || flow.held >= self.capacity.div_ceil(3).max(with_margin(own));
        has_enough
            && flow.held + with_margin(self.headroom.servers(now) - own) >= self.capacity
            && !flow.is_overdue(now)
    }

    /// Whether a slow flow that has its share already would take a server that quick flows are about to need.
    pub(super) fn must_leave_room(&self, flow: &Flow<W>) -> bool {
        if flow.held == 0 || !self.is_slow(flow) {
            return false;
        }
        let slow_held = self.slow_held + if flow.slow { 0 } else { flow.held };
        let needed = with_margin(self.headroom.servers(self.clock.now));
        needed > 0 && flow.held >= self.share(flow) && slow_held + needed >= self.capacity
    }

    fn share(&self, flow: &Flow<W>) -> usize {
        (self.capacity as u64 * u64::from(flow.terms.weight) / self.known_weight.max(1)) as usize
    }

    fn is_slow(&self, flow: &Flow<W>) -> bool {
        self.headroom.is_slow(flow.expected_hold(self.clock.now))
    }

    fn is_known_quick(&self, flow: &Flow<W>) -> bool {
        flow.has_finished_any() && !self.is_slow(flow)
    }
}
