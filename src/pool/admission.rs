//! A pool's scheduler, with the tier and principal behind each of its ids, and the leased caps.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use tokio::sync::oneshot;

use super::contention::Contention;
use super::membership::{CapUse, FleetMode, Membership};
use super::principal::{Principal, PrincipalId};
use super::spec::group_terms;
use crate::config::tenancy::{Directory, Limits, Tier};
use crate::scheduler::{self, FlowId, GroupId, GroupTerms, Nanos, Place, Scheduler, Terms, Ticket, nanos};

/// A lease on a tenant's cap is given up after this long without use.
const LEASE_LINGER: Duration = Duration::from_secs(10);

/// Who asks for a server, and on what terms.
#[derive(Clone)]
pub(super) struct Claim {
    pub(super) principal: Arc<Principal>,
    pub(super) terms: Terms,
}

impl Claim {
    /// For a connection that the pool opens for its own purposes.
    pub(super) fn internal(principal: Arc<Principal>) -> Self {
        Self { principal, terms: Terms { cap: 1, weight: 1, max_queue: usize::MAX, group: GroupId::NONE } }
    }
}

pub(super) struct Waiter {
    pub(super) principal: Arc<Principal>,
    pub(super) since: Nanos,
    wake: oneshot::Sender<Ticket>,
}

pub(super) enum Answer {
    Granted(Ticket),
    Queued(Place, oneshot::Receiver<Ticket>),
    QueueFull,
}

/// One of a pool's caps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Cap {
    Pool,
    Tier(GroupId),
    Principal(FlowId),
}

/// This pooler's part of a cap that the fleet shares.
struct LeasedCap {
    name: String,
    limit: usize,
    allowed: usize,
    /// The most that was asked for at once since the last report.
    peak: usize,
    last_wanted: Nanos,
    /// Keeps the flow's identity for as long as its lease lasts.
    _principal: Option<Arc<Principal>>,
}

pub(super) struct Admission {
    pub(super) scheduler: Scheduler<Waiter>,
    pub(super) contention: Contention,
    tiers: HashMap<String, (GroupId, GroupTerms)>,
    /// Empty unless the pooler is part of a fleet.
    leased_caps: HashMap<Cap, LeasedCap>,
    fleet: Arc<Membership>,
}

impl Admission {
    pub(super) fn new(capacity: usize, fleet: Arc<Membership>) -> Self {
        let (contention, tiers, leased_caps) = Default::default();
        let mut admission = Self { scheduler: Scheduler::new(0), contention, tiers, leased_caps, fleet };
        admission.set_capacity(capacity);
        admission
    }

    pub(super) fn request(&mut self, now: Nanos, claim: &Claim) -> Answer {
        let (terms, mut woken) = (self.terms(claim), None);
        self.note_request(now, claim);
        let answer = self.scheduler.request(now, claim.principal.flow, terms, || {
            let (wake, receiver) = oneshot::channel();
            woken = Some(receiver);
            Waiter { principal: claim.principal.clone(), since: now, wake }
        });
        self.note_demand(now, claim);
        match (answer, woken) {
            (scheduler::Admission::Granted(ticket), _) => Answer::Granted(ticket),
            (scheduler::Admission::Queued(place), Some(receiver)) => Answer::Queued(place, receiver),
            _ => Answer::QueueFull,
        }
    }

    pub(super) fn transfer(&mut self, now: Nanos, ticket: &mut Ticket, claim: &Claim) -> bool {
        let terms = self.terms(claim);
        self.note_request(now, claim);
        let moved = self.scheduler.transfer(now, ticket, claim.principal.flow, terms);
        self.note_demand(now, claim);
        self.dispatch(now);
        moved
    }

    pub(super) fn release(&mut self, now: Nanos, ticket: Ticket) {
        self.scheduler.release(now, ticket);
        self.dispatch(now);
    }

    /// Hands every free ticket to a waiter.
    pub(super) fn dispatch(&mut self, now: Nanos) {
        while let Some((waiter, ticket)) = self.scheduler.next(now) {
            if let Err(ticket) = waiter.wake.send(ticket) {
                self.scheduler.release(now, ticket);
            }
        }
    }

    /// Applies new terms to clients that wait already.
    pub(super) fn retune(&mut self, now: Nanos, claim: &Claim) {
        let terms = self.terms(claim);
        self.scheduler.retune(claim.principal.flow, terms);
        self.dispatch(now);
    }

    pub(super) fn set_capacity(&mut self, limit: usize) {
        let allowed = self.allowed(Cap::Pool, limit, || ("database".to_owned(), None));
        self.scheduler.set_capacity(allowed, limit);
    }

    pub(super) fn claim(&mut self, principal: Arc<Principal>, limits: &Limits, tier: Option<&Tier>) -> Claim {
        let group = tier.map_or(GroupId::NONE, |tier| self.group(tier.name.as_str(), group_terms(tier)));
        let (cap, max_queue) = (limits.max_connections as usize, limits.max_queue as usize);
        Claim { principal, terms: Terms { cap, weight: limits.weight, max_queue, group } }
    }

    /// Brings tiers up to date, and the terms of tenants that wait: they will not ask for a route meanwhile.
    pub(super) fn follow(&mut self, now: Nanos, directory: &Directory) {
        self.update_tiers(|name| directory.tier(name).map(|tier| group_terms(tier)).unwrap_or_default());
        let waiting: Vec<_> = self.scheduler.queues().map(|(first, ..)| first.principal.clone()).collect();
        for principal in waiting {
            if let Some(tenant) = principal.who.tenant().and_then(|name| directory.tenant(name.as_str())) {
                let claim = self.claim(principal, &tenant.limits, Some(&tenant.tier));
                self.retune(now, &claim);
            }
        }
    }

    /// The group of a tier. `terms` count only if the tier is new to this pool.
    pub(super) fn group(&mut self, tier: &str, terms: GroupTerms) -> GroupId {
        match self.tiers.get(tier) {
            Some((group, _)) => *group,
            None => {
                let group = self.scheduler.add_group();
                self.tiers.insert(tier.to_owned(), (group, terms));
                self.set_group(tier, group, terms);
                group
            }
        }
    }

    fn update_tiers(&mut self, current: impl Fn(&str) -> GroupTerms) {
        let changed = |(name, (group, terms)): (&String, &mut (GroupId, GroupTerms))| {
            let new = current(name);
            (std::mem::replace(terms, new) != new).then(|| (name.clone(), *group, new))
        };
        for (name, group, terms) in self.tiers.iter_mut().filter_map(changed).collect::<Vec<_>>() {
            self.set_group(&name, group, terms);
        }
    }

    fn set_group(&mut self, name: &str, group: GroupId, terms: GroupTerms) {
        let cap = if terms.cap == usize::MAX {
            self.leased_caps.remove(&Cap::Tier(group));
            terms.cap
        } else {
            self.allowed(Cap::Tier(group), terms.cap, || (format!("tier:{name}"), None))
        };
        self.scheduler.set_group(group, GroupTerms { cap, ..terms });
    }

    fn terms(&mut self, Claim { principal, terms }: &Claim) -> Terms {
        if principal.who == PrincipalId::Pooler {
            return *terms;
        }
        let describe = || (principal.who.key(), Some(principal.clone()));
        Terms { cap: self.allowed(Cap::Principal(principal.flow), terms.cap, describe), ..*terms }
    }

    /// How much of `limit` this pooler may use now.
    fn allowed(
        &mut self,
        cap: Cap,
        limit: usize,
        describe: impl FnOnce() -> (String, Option<Arc<Principal>>),
    ) -> usize {
        let mode = self.fleet.mode();
        if mode == FleetMode::Alone {
            return limit;
        }
        let leased = self.leased_caps.entry(cap).or_insert_with(|| {
            let (name, _principal) = describe();
            self.fleet.request_report();
            LeasedCap {
                name,
                limit,
                allowed: mode.unleased(limit),
                peak: 0,
                last_wanted: super::now(),
                _principal,
            }
        });
        leased.limit = limit;
        leased.allowed.min(limit)
    }

    fn note_request(&mut self, now: Nanos, claim: &Claim) {
        if claim.principal.who.is_party() {
            self.scheduler.presence.note_request(now, claim.principal.flow);
        }
    }

    fn note_demand(&mut self, now: Nanos, claim: &Claim) {
        if self.leased_caps.is_empty() {
            return;
        }
        let (load, group) = (self.scheduler.load_of(claim.principal.flow), claim.terms.group);
        let demands = [
            (Cap::Principal(claim.principal.flow), (load.held + load.waiting).max(1)),
            (Cap::Tier(group), self.scheduler.held_by(group)),
            (Cap::Pool, self.scheduler.load().held),
        ];
        for (cap, demand) in demands {
            if let Some(leased) = self.leased_caps.get_mut(&cap) {
                if demand > leased.allowed && leased.peak <= leased.allowed && leased.allowed < leased.limit {
                    self.fleet.request_report();
                }
                leased.peak = leased.peak.max(demand);
                leased.last_wanted = now;
            }
        }
    }

    /// What this pooler holds and wants of each shared cap. `open` is the number of open servers.
    pub(super) fn report(&mut self, now: Nanos, open: usize) -> Vec<(Cap, CapUse)> {
        let mut backlog = HashMap::<Cap, usize>::default();
        for (flow, terms, load) in self.scheduler.flows() {
            let limit = self.leased_caps.get(&Cap::Principal(flow)).map_or(terms.cap, |leased| leased.limit);
            let more = load.waiting.min(limit.saturating_sub(load.held));
            for cap in [Cap::Principal(flow), Cap::Tier(terms.group), Cap::Pool] {
                *backlog.entry(cap).or_default() += more;
            }
        }
        // The servers that are kept free must be leased too, before those who wait get any.
        if let Some(more) = backlog.get_mut(&Cap::Pool).filter(|more| **more > 0) {
            *more += self.scheduler.most_kept();
        }
        let mut uses = Vec::new();
        self.leased_caps.retain(|&cap, leased| {
            let held = match cap {
                Cap::Pool => self.scheduler.load().held,
                Cap::Tier(group) => self.scheduler.held_by(group),
                Cap::Principal(flow) => self.scheduler.load_of(flow).held,
            };
            let want = std::mem::take(&mut leased.peak).max(held + backlog.get(&cap).unwrap_or(&0));
            if want > 0 {
                leased.last_wanted = now;
            }
            // Until a smaller lease takes effect here, all of the present one may come into use.
            let holding = leased.allowed.max(held).max(if cap == Cap::Pool { open } else { 0 });
            let leaving = matches!(cap, Cap::Principal(_))
                && now.saturating_sub(leased.last_wanted) > nanos(LEASE_LINGER);
            let (name, limit) = (leased.name.clone(), leased.limit);
            uses.push((cap, CapUse { name, limit, want: want.min(limit), holding, leaving }));
            !leaving
        });
        uses
    }

    pub(super) fn allow(&mut self, cap: Cap, allowed: usize) {
        let Some(leased) = self.leased_caps.get_mut(&cap) else { return };
        leased.allowed = allowed;
        let allowed = allowed.min(leased.limit);
        match cap {
            Cap::Pool => self.scheduler.set_capacity(allowed, leased.limit),
            Cap::Tier(group) => {
                let reserve =
                    self.tiers.values().find(|tier| tier.0 == group).map_or(0, |tier| tier.1.reserve);
                self.scheduler.set_group(group, GroupTerms { cap: allowed, reserve });
            }
            Cap::Principal(flow) => {
                if let Some(terms) = self.scheduler.terms_of(flow) {
                    self.scheduler.retune(flow, Terms { cap: allowed, ..terms });
                }
            }
        }
    }
}
