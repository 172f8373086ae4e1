//! Who gets a server next: caps, bounded queues, fair shares and rates.
//!
//! This core knows no socket and no clock. It hands out [`Ticket`]s, each the right to hold one server,
//! to *flows*: a flow is the work of one tenant, and a *group* is the flows of one tier.
//!
//! Under contention the flow that has held servers for the least time, divided by its weight, goes first.

mod bucket;
mod flow;
mod group;
mod headroom;
mod holdback;
mod presence;
#[cfg(test)]
mod tests;
mod view;

use std::time::Duration;

use foldhash::HashMap;

pub(crate) use bucket::{Bucket, RateLimit};
use flow::{Flow, Stint};
use group::Groups;
pub(crate) use group::{GroupId, GroupTerms};
use headroom::Headroom;
use presence::Presence;

/// Nanoseconds since an origin that the caller chooses.
pub(crate) type Nanos = u64;

const MILLISECOND: Nanos = 1_000_000;
const SECOND: Nanos = 1_000 * MILLISECOND;

/// How far a flow may lag behind the others. It lets a small burst of a quiet flow pass a backlog whole.
const CREDIT: Nanos = 100 * MILLISECOND;
/// How far a flow may run ahead, so that a server held for an hour does not cost an hour's wait.
const MAX_DEBT: Nanos = 10 * SECOND;
/// A flow that is this close to the front keeps the server it just released, which spares a reset.
const QUANTUM: Nanos = 4 * MILLISECOND;
/// An idle flow is forgotten after this long. Until then a pause between queries clears no debt.
const LINGER: Nanos = 2 * SECOND;

pub(crate) fn nanos(duration: Duration) -> Nanos {
    // Leaves room for sums: a century is as good as for ever.
    duration.as_nanos().min(u128::from(Nanos::MAX / 4)) as Nanos
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct FlowId(pub(crate) u64);

/// What a flow is entitled to. The latest terms replace earlier ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Terms {
    pub(crate) cap: usize,
    pub(crate) weight: u32,
    pub(crate) max_queue: usize,
    pub(crate) group: GroupId,
}

/// The right to hold one server, until it is given to [`Scheduler::release`].
#[derive(Debug)]
#[must_use]
pub(crate) struct Ticket {
    flow: FlowId,
    group: GroupId,
    stint: Stint,
}

impl Ticket {
    pub(crate) fn flow(&self) -> FlowId {
        self.flow
    }
}

/// Whose cap binds.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Limit {
    Flow,
    Group,
    Pool,
}

/// A position in a flow's queue.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Place {
    flow: FlowId,
    number: u64,
}

#[derive(Debug)]
pub(crate) enum Admission {
    Granted(Ticket),
    Queued(Place),
    QueueFull,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Load {
    pub(crate) held: usize,
    pub(crate) waiting: usize,
}

/// Shares `capacity` servers among flows. `W` is whatever wakes a waiter.
///
/// After any call that may free a server or raise a limit, call [`Scheduler::next`] until it gives `None`.
pub(crate) struct Scheduler<W> {
    capacity: usize,
    /// The cap of which `capacity` is this pooler's part.
    limit: usize,
    pub(crate) presence: Presence,
    load: Load,
    flows: HashMap<FlowId, Flow<W>>,
    groups: Groups,
    headroom: Headroom,
    clock: Clock,
    /// The weights of the flows that hold or await a server.
    busy_weight: u64,
    /// The weights of all remembered flows.
    known_weight: u64,
    /// Servers in the hands of flows whose transactions are slow.
    slow_held: usize,
    /// Servers that are likely to come back soon.
    quick_held: usize,
    /// How many flows hold a server.
    holders: usize,
    last_released: Option<FlowId>,
    places: u64,
}

#[derive(Clone, Copy, Default)]
struct Clock {
    now: Nanos,
    /// Advances only while someone waits for shared capacity: using what nobody wants is free.
    contended: Nanos,
    /// Virtual time: the service that a flow has had if it got exactly its share.
    par: f64,
}

impl<W> Scheduler<W> {
    pub(crate) fn new(capacity: usize) -> Self {
        Self {
            capacity,
            limit: capacity,
            presence: Presence::default(),
            load: Load::default(),
            flows: HashMap::default(),
            groups: Groups::default(),
            headroom: Headroom::default(),
            clock: Clock::default(),
            busy_weight: 0,
            known_weight: 0,
            slow_held: 0,
            quick_held: 0,
            holders: 0,
            last_released: None,
            places: 0,
        }
    }

    /// Asks for a server. `waiter` is called only if the request has to queue.
    pub(crate) fn request(
        &mut self,
        now: Nanos,
        id: FlowId,
        terms: Terms,
        waiter: impl FnOnce() -> W,
    ) -> Admission {
        self.advance(now);
        self.remember(id, terms);
        if let Some(ticket) = self.grant_at_once(id) {
            return Admission::Granted(ticket);
        }
        if self.flows[&id].queue.len() >= terms.max_queue {
            return Admission::QueueFull;
        }
        self.places += 1;
        let number = self.places;
        self.update(id, |flow| flow.join(now, number, waiter()));
        Admission::Queued(Place { flow: id, number })
    }

    /// Charges a held server to another flow from now on, if that flow's own and group caps allow it.
    pub(crate) fn transfer(&mut self, now: Nanos, ticket: &mut Ticket, id: FlowId, terms: Terms) -> bool {
        self.advance(now);
        self.remember(id, terms);
        let group = &self.groups[terms.group];
        if self.flows[&id].held >= terms.cap
            || terms.group != ticket.group && group.held >= group.terms.cap
            || self.transfer_takes_the_last(ticket.flow, id)
        {
            return false;
        }
        let former = std::mem::replace(ticket, self.issue(id));
        self.release(now, former);
        true
    }

    /// Leaves the queue. `None` means that the place has been granted already.
    pub(crate) fn withdraw(&mut self, now: Nanos, place: Place) -> Option<W> {
        self.advance(now);
        let queue = &self.flows.get(&place.flow)?.queue;
        let index = queue.binary_search_by_key(&place.number, |(number, _)| *number).ok()?;
        self.update(place.flow, |flow| flow.queue.remove(index)).map(|(_, waiter)| waiter)
    }

    pub(crate) fn release(&mut self, now: Nanos, ticket: Ticket) {
        self.advance(now);
        let now = self.clock.now;
        let held_for = now - ticket.stint.since;
        let quick = !self.flows[&ticket.flow].slow && self.headroom.record(now, held_for);
        self.groups[ticket.group].held -= 1;
        self.update(ticket.flow, |flow| {
            if quick {
                flow.usage.record(now, held_for);
            }
            flow.finish(ticket.stint, now);
        });
        self.last_released = Some(ticket.flow);
    }

    /// The next waiter to serve, if a server is free for one.
    pub(crate) fn next(&mut self, now: Nanos) -> Option<(W, Ticket)> {
        let released = self.last_released.take();
        if self.load.waiting == 0 {
            return None;
        }
        self.advance(now);
        let spare = self.spare();
        let (rank, first) = self.groups.first(spare, |id| self.may_take(id))?;
        let keeps_its_server = |id: &FlowId| {
            self.flows.get(id).and_then(|flow| flow.listed).is_some_and(|(group, own_rank)| {
                self.groups[group].admits(spare) && own_rank <= rank + QUANTUM as i64 && self.may_take(*id)
            })
        };
        let id = released.filter(keeps_its_server).unwrap_or(first);
        self.clock.par = self.clock.par.max(rank as f64);
        let (waiter, ticket) = self.issue_with(id, |flow| flow.queue.pop_front());
        waiter.map(|(_, waiter)| (waiter, ticket))
    }

    /// Charges for servers that are still held and forgets idle flows. Call it a few times a second.
    pub(crate) fn tick(&mut self, now: Nanos) {
        self.advance(now);
        let holders: Vec<_> =
            self.flows.iter().filter(|(_, flow)| flow.held > 0).map(|(id, _)| *id).collect();
        for id in holders {
            self.update(id, |_| ());
        }
        self.flows.retain(|_, flow| {
            let keep = flow.is_busy() || self.clock.now - flow.touched < LINGER;
            if !keep {
                self.known_weight -= u64::from(flow.terms.weight);
            }
            keep
        });
        if self.flows.capacity() > 4 * self.flows.len().max(16) {
            self.flows.shrink_to_fit();
        }
        if self.flows.is_empty() {
            // Keeps virtual time small enough for a float to count nanoseconds.
            self.clock.par = 0.0;
        }
    }

    /// Changes the terms of a flow, if it is active.
    pub(crate) fn retune(&mut self, id: FlowId, terms: Terms) {
        if self.flows.get(&id).is_some_and(|flow| flow.terms != terms) {
            self.update(id, |flow| flow.terms = terms);
        }
    }

    /// Servers held beyond a lowered capacity stay held; none is granted until they are back.
    pub(crate) fn set_capacity(&mut self, capacity: usize, limit: usize) {
        (self.capacity, self.limit) = (capacity, limit);
    }

    pub(crate) fn add_group(&mut self) -> GroupId {
        self.groups.add()
    }

    pub(crate) fn set_group(&mut self, group: GroupId, terms: GroupTerms) {
        self.groups[group].terms = terms;
    }

    fn remember(&mut self, id: FlowId, terms: Terms) {
        self.flows.entry(id).or_insert_with(|| {
            self.known_weight += u64::from(terms.weight);
            Flow::new(terms, self.clock)
        });
        self.retune(id, terms);
    }

    fn advance(&mut self, now: Nanos) {
        let elapsed = now.saturating_sub(self.clock.now);
        self.clock.now += elapsed;
        if self.load.waiting > 0 && self.groups.anyone_ready() {
            self.clock.contended += elapsed;
            // Without this an endless supply of new flows would hold virtual time still and starve old ones.
            self.clock.par += elapsed as f64 * self.load.held as f64 / self.busy_weight.max(1) as f64;
        }
    }

    fn spare(&self) -> group::Spare {
        self.groups.spare(self.capacity, self.load.held)
    }

    fn grant_at_once(&mut self, id: FlowId) -> Option<Ticket> {
        let flow = &self.flows[&id];
        let free = flow.queue.is_empty()
            && flow.held < flow.terms.cap
            && self.groups[flow.terms.group].admits(self.spare())
            && !self.must_leave_room(flow)
            && self.may_take(id);
        if !free {
            return None;
        }
        // Nobody wanted this server, so whatever the flow owed the others is settled.
        if self.load.waiting == 0 {
            self.clock.par = self.clock.par.max(flow.service);
        }
        Some(self.issue(id))
    }

    fn issue(&mut self, id: FlowId) -> Ticket {
        self.issue_with(id, |_| ()).1
    }

    fn issue_with<T>(&mut self, id: FlowId, also: impl FnOnce(&mut Flow<W>) -> T) -> (T, Ticket) {
        let now = self.clock.now;
        let (stint, result, group) = self.update(id, |flow| (flow.start(now), also(flow), flow.terms.group));
        self.groups[group].held += 1;
        (result, Ticket { flow: id, group, stint })
    }

    /// The only way a flow changes: takes it out of every total and ranking, and puts it back afterwards.
    fn update<T>(&mut self, id: FlowId, change: impl FnOnce(&mut Flow<W>) -> T) -> T {
        let flow = self.flows.get_mut(&id).expect("a flow is remembered while it holds or awaits a server");
        if let Some((group, rank)) = flow.listed.take() {
            self.groups[group].ready.remove(&(rank, id));
        }
        let before = flow.totals();
        flow.accrue(self.clock);
        let result = change(flow);
        flow.slow = self.headroom.is_slow(flow.expected_hold(self.clock.now));
        let rank = flow.rank(self.clock);
        let overdue = flow.is_overdue(self.clock.now);
        let after = flow.totals();

        self.load.held = self.load.held + after.load.held - before.load.held;
        self.load.waiting = self.load.waiting + after.load.waiting - before.load.waiting;
        self.busy_weight = self.busy_weight + after.busy_weight - before.busy_weight;
        self.known_weight = self.known_weight + after.weight - before.weight;
        self.slow_held = self.slow_held + after.slow_held - before.slow_held;
        self.quick_held = self.quick_held + after.quick_held - before.quick_held;
        self.holders = self.holders + usize::from(after.load.held > 0) - usize::from(before.load.held > 0);

        let group = flow.terms.group;
        if flow.wants_more() && (overdue || !self.must_leave_room(&self.flows[&id])) {
            let rank = if overdue { i64::MIN } else { rank };
            self.groups[group].ready.insert((rank, id));
            self.flows.entry(id).and_modify(|flow| flow.listed = Some((group, rank)));
        }
        result
    }
}
