//! A pool's scheduler, told of names: tiers, parties, and the part of each cap that this pooler may use.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use tokio::sync::oneshot;

use super::membership::{CapUse, Membership, Standing};
use super::party::{Party, Who};
use super::spec::group_terms;
use crate::config::tenancy::{Directory, Limits, Tier};
use crate::scheduler::{self, FlowId, GroupId, GroupTerms, Nanos, Place, Scheduler, Terms, Ticket, nanos};

/// A lease on a tenant's cap is given up after this long without use.
const LEASE_LINGER: Duration = Duration::from_secs(10);

/// Who asks for a server, and on what terms.
#[derive(Clone)]
pub(super) struct Claim {
    pub(super) party: Arc<Party>,
    pub(super) terms: Terms,
}

impl Claim {
    /// For a connection that the pool opens for its own purposes.
    pub(super) fn errand(party: Arc<Party>) -> Self {
        Self { party, terms: Terms { cap: 1, weight: 1, max_queue: usize::MAX, group: GroupId::NONE } }
    }
}

pub(super) struct Waiter {
    pub(super) party: Arc<Party>,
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
    Party(FlowId),
}

/// This pooler's part of a cap that the fleet shares.
struct Portion {
    name: String,
    limit: usize,
    allowed: usize,
    /// The most that was asked for at once since the last report.
    peak: usize,
    last_wanted: Nanos,
    /// Keeps the flow's identity for as long as its lease lasts.
    _party: Option<Arc<Party>>,
}

pub(super) struct Admission {
    pub(super) scheduler: Scheduler<Waiter>,
    tiers: HashMap<String, (GroupId, GroupTerms)>,
    /// Empty unless the pooler is part of a fleet.
    portions: HashMap<Cap, Portion>,
    fleet: Arc<Membership>,
}

impl Admission {
    pub(super) fn new(capacity: usize, fleet: Arc<Membership>) -> Self {
        let (tiers, portions) = Default::default();
        let mut admission = Self { scheduler: Scheduler::new(0), tiers, portions, fleet };
        admission.set_capacity(capacity);
        admission
    }

    pub(super) fn request(&mut self, now: Nanos, claim: &Claim) -> Answer {
        let (terms, mut woken) = (self.terms(claim), None);
        let answer = self.scheduler.request(now, claim.party.flow, terms, || {
            let (wake, receiver) = oneshot::channel();
            woken = Some(receiver);
            Waiter { party: claim.party.clone(), since: now, wake }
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
        let moved = self.scheduler.transfer(now, ticket, claim.party.flow, terms);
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
        self.scheduler.retune(claim.party.flow, terms);
        self.dispatch(now);
    }

    pub(super) fn set_capacity(&mut self, limit: usize) {
        let allowed = self.portion(Cap::Pool, limit, || ("database".to_owned(), None));
        self.scheduler.set_capacity(allowed);
    }

    pub(super) fn claim(&mut self, party: Arc<Party>, limits: &Limits, tier: Option<&Tier>) -> Claim {
        let group = tier.map_or(GroupId::NONE, |tier| self.group(tier.name.as_str(), group_terms(tier)));
        let (cap, max_queue) = (limits.max_connections as usize, limits.max_queue as usize);
        Claim { party, terms: Terms { cap, weight: limits.weight, max_queue, group } }
    }

    /// Brings tiers up to date, and the terms of tenants that wait: they will not ask for a route meanwhile.
    pub(super) fn follow(&mut self, now: Nanos, directory: &Directory) {
        self.update_tiers(|name| directory.tier(name).map(|tier| group_terms(tier)).unwrap_or_default());
        let waiting: Vec<_> = self.scheduler.queues().map(|(first, ..)| first.party.clone()).collect();
        for party in waiting {
            if let Some(tenant) = party.who.tenant().and_then(|name| directory.tenant(name.as_str())) {
                let claim = self.claim(party, &tenant.limits, Some(&tenant.tier));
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
            self.portions.remove(&Cap::Tier(group));
            terms.cap
        } else {
            self.portion(Cap::Tier(group), terms.cap, || (format!("tier:{name}"), None))
        };
        self.scheduler.set_group(group, GroupTerms { cap, ..terms });
    }

    fn terms(&mut self, Claim { party, terms }: &Claim) -> Terms {
        if party.who == Who::Pooler {
            return *terms;
        }
        let describe = || (party.who.key(), Some(party.clone()));
        Terms { cap: self.portion(Cap::Party(party.flow), terms.cap, describe), ..*terms }
    }

    /// How much of `limit` this pooler may use now.
    fn portion(
        &mut self,
        cap: Cap,
        limit: usize,
        describe: impl FnOnce() -> (String, Option<Arc<Party>>),
    ) -> usize {
        let standing = self.fleet.standing();
        if standing == Standing::Alone {
            return limit;
        }
        let portion = self.portions.entry(cap).or_insert_with(|| {
            let (name, _party) = describe();
            self.fleet.hurry();
            Portion {
                name,
                limit,
                allowed: standing.unleased(limit),
                peak: 0,
                last_wanted: super::now(),
                _party,
            }
        });
        portion.limit = limit;
        portion.allowed.min(limit)
    }

    fn note_demand(&mut self, now: Nanos, claim: &Claim) {
        if self.portions.is_empty() {
            return;
        }
        let (load, group) = (self.scheduler.load_of(claim.party.flow), claim.terms.group);
        let demands = [
            (Cap::Party(claim.party.flow), (load.held + load.waiting).max(1)),
            (Cap::Tier(group), self.scheduler.held_by(group)),
            (Cap::Pool, self.scheduler.load().held),
        ];
        for (cap, demand) in demands {
            if let Some(portion) = self.portions.get_mut(&cap) {
                if demand > portion.allowed
                    && portion.peak <= portion.allowed
                    && portion.allowed < portion.limit
                {
                    self.fleet.hurry();
                }
                portion.peak = portion.peak.max(demand);
                portion.last_wanted = now;
            }
        }
    }

    /// What this pooler holds and wants of each shared cap. `open` is the number of open servers.
    pub(super) fn report(&mut self, now: Nanos, open: usize) -> Vec<(Cap, CapUse)> {
        let mut backlog = HashMap::<Cap, usize>::default();
        for (flow, terms, load) in self.scheduler.flows() {
            let limit = self.portions.get(&Cap::Party(flow)).map_or(terms.cap, |portion| portion.limit);
            let more = load.waiting.min(limit.saturating_sub(load.held));
            for cap in [Cap::Party(flow), Cap::Tier(terms.group), Cap::Pool] {
                *backlog.entry(cap).or_default() += more;
            }
        }
        let mut uses = Vec::new();
        self.portions.retain(|&cap, portion| {
            let held = match cap {
                Cap::Pool => self.scheduler.load().held,
                Cap::Tier(group) => self.scheduler.held_by(group),
                Cap::Party(flow) => self.scheduler.load_of(flow).held,
            };
            let want = std::mem::take(&mut portion.peak).max(held + backlog.get(&cap).unwrap_or(&0));
            if want > 0 {
                portion.last_wanted = now;
            }
            // Until a smaller lease takes effect here, all of the present one may come into use.
            let holding = portion.allowed.max(held).max(if cap == Cap::Pool { open } else { 0 });
            let leaving =
                matches!(cap, Cap::Party(_)) && now.saturating_sub(portion.last_wanted) > nanos(LEASE_LINGER);
            let (name, limit) = (portion.name.clone(), portion.limit);
            uses.push((cap, CapUse { name, limit, want: want.min(limit), holding, leaving }));
            !leaving
        });
        uses
    }

    pub(super) fn allow(&mut self, cap: Cap, allowed: usize) {
        let Some(portion) = self.portions.get_mut(&cap) else { return };
        portion.allowed = allowed;
        let allowed = allowed.min(portion.limit);
        match cap {
            Cap::Pool => self.scheduler.set_capacity(allowed),
            Cap::Tier(group) => {
                let reserve =
                    self.tiers.values().find(|tier| tier.0 == group).map_or(0, |tier| tier.1.reserve);
                self.scheduler.set_group(group, GroupTerms { cap: allowed, reserve });
            }
            Cap::Party(flow) => {
                if let Some(terms) = self.scheduler.terms_of(flow) {
                    self.scheduler.retune(flow, Terms { cap: allowed, ..terms });
                }
            }
        }
    }
}
