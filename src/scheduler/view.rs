//! What can be read of a scheduler.

use super::flow::Flow;
use super::{FlowId, GroupId, Limit, Load, Scheduler, Terms};

impl<W> Scheduler<W> {
    pub(crate) fn capacity(&self) -> usize {
        self.capacity
    }

    pub(crate) fn load(&self) -> Load {
        self.load
    }

    pub(crate) fn terms_of(&self, id: FlowId) -> Option<Terms> {
        self.flows.get(&id).map(|flow| flow.terms)
    }

    pub(crate) fn load_of(&self, id: FlowId) -> Load {
        self.flows.get(&id).map(Flow::load).unwrap_or_default()
    }

    pub(crate) fn held_by(&self, group: GroupId) -> usize {
        self.groups[group].held
    }

    pub(crate) fn flows(&self) -> impl Iterator<Item = (FlowId, Terms, Load)> {
        self.flows.iter().map(|(id, flow)| (*id, flow.terms, flow.load()))
    }

    /// For each flow that waits: its first waiter, how many wait, and what holds them up.
    pub(crate) fn queues(&self) -> impl Iterator<Item = (&W, usize, Limit)> {
        self.flows.values().filter_map(|flow| {
            let group = &self.groups[flow.terms.group];
            let limit = match (flow.held >= flow.terms.cap, group.held >= group.terms.cap) {
                (true, _) => Limit::Flow,
                (false, true) => Limit::Group,
                (false, false) => Limit::Pool,
            };
            Some((&flow.queue.front()?.1, flow.queue.len(), limit))
        })
    }
}
