//! Each pool's verdict: who waits, for what, and who causes it.

use std::cmp::Reverse;
use std::time::Duration;

use foldhash::HashMap;

use super::contention::{Hog, Use};
use super::principal::PrincipalId;
use super::server_pool::{Inner, Pool, WaitReason};
use super::view::age;
use super::{Pools, now};
use crate::config::DatabaseName;
use crate::config::tenancy::TenantName;

/// A wait for a connection, or in a full pool, that is shorter than this is no trouble yet.
const NOTABLE_WAIT: Duration = Duration::from_millis(100);

/// The state of a pool, the gravest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Condition {
    Unreachable,
    Paused,
    /// Some wait for servers that another holds beyond its share.
    Noisy,
    /// Clients wait for the database's cap, and nobody is to blame.
    Full,
    /// Clients wait, but only for their own limits, their tenant's pause, or a new connection.
    Limited,
    Calm,
}

/// A tenant, a direct user, or the work that has no tenant.
#[derive(Clone, Debug)]
pub(crate) struct Party {
    pub(crate) tenant: Option<TenantName>,
    /// What to call it in a sentence.
    pub(crate) name: String,
}

pub(crate) struct Noisy {
    pub(crate) party: Party,
    /// Means, in servers.
    pub(crate) held: f64,
    pub(crate) share: f64,
}

pub(crate) struct Wait {
    pub(crate) party: Party,
    pub(crate) reason: WaitReason,
    pub(crate) clients: usize,
    pub(crate) longest: Duration,
}

/// The present surge, or the last.
pub(crate) struct SurgeView {
    pub(crate) noisy: Vec<Noisy>,
    /// Who else waited longest during it.
    pub(crate) worst_wait: (Party, Duration),
    pub(crate) length: Duration,
    /// How long ago it ended.
    pub(crate) ended: Option<Duration>,
}

pub(crate) struct PoolVerdict {
    pub(crate) pool: String,
    pub(crate) database: DatabaseName,
    /// Whether this is the pool of the database's own `url`.
    pub(crate) home: bool,
    pub(crate) condition: Condition,
    pub(crate) disabled: bool,
    pub(crate) active: usize,
    pub(crate) max: usize,
    /// The longest first.
    pub(crate) waits: Vec<Wait>,
    pub(crate) surge: Option<SurgeView>,
}

impl PoolVerdict {
    /// Who is noisy now.
    pub(crate) fn noisy(&self) -> &[Noisy] {
        self.surge.as_ref().filter(|_| self.condition == Condition::Noisy).map_or(&[], |surge| &surge.noisy)
    }

    /// Counts a client of a held tenant, which waits before it reaches the pool.
    pub(crate) fn add_held(&mut self, tenant: TenantName, waited: Duration) {
        let party = Party::from(&PrincipalId::Tenant(tenant));
        let reason = WaitReason::Paused;
        match self.waits.iter_mut().find(|wait| wait.reason == reason && wait.party.name == party.name) {
            Some(wait) => (wait.clients, wait.longest) = (wait.clients + 1, wait.longest.max(waited)),
            None => self.waits.push(Wait { party, reason, clients: 1, longest: waited }),
        }
        self.waits.sort_by_key(|wait| Reverse(wait.longest));
        self.condition = self.condition.min(Condition::Limited);
    }
}

impl Pools {
    /// Notes who holds and who waits in each pool that has a queue. Call it ten times a second.
    pub(crate) fn look_for_contention(&self) {
        for pool in self.all() {
            let mut inner = pool.lock();
            if let Some(uses) = uses(&pool, &inner) {
                inner.admission.contention.look(uses);
            }
        }
    }

    /// Decides who is noisy. Call it once a second.
    pub(crate) fn judge_contention(&self) {
        for pool in self.all() {
            let mut inner = pool.lock();
            if inner.is_out() {
                // Until an outage is noticed, it looks like a surge of whoever had the servers.
                inner.admission.contention.surge.take_if(|surge| !surge.is_over);
            }
            let admission = &mut inner.admission;
            admission.contention.judge(now(), admission.scheduler.capacity());
        }
    }

    /// The gravest first.
    pub(crate) fn verdicts(&self) -> Vec<PoolVerdict> {
        let mut verdicts: Vec<_> = self.all().iter().map(|pool| verdict(pool)).collect();
        verdicts
            .sort_by_cached_key(|it| (it.condition, it.surge.is_none(), Reverse(it.active), it.pool.clone()));
        verdicts
    }
}

fn is_for_a_cap(reason: WaitReason) -> bool {
    matches!(reason, WaitReason::OwnCap | WaitReason::TierCap | WaitReason::DatabaseCap)
}

/// `None` unless somebody waits for the database's cap.
fn uses(pool: &Pool, inner: &Inner) -> Option<HashMap<PrincipalId, Use>> {
    let scheduler = &inner.admission.scheduler;
    let queues: Vec<_> = inner.waiting(pool).filter(|it| is_for_a_cap(it.wait_reason)).collect();
    queues.iter().find(|waiting| waiting.wait_reason == WaitReason::DatabaseCap)?;
    let mut uses = HashMap::default();
    let blank = |flow| {
        let (terms, held) = (scheduler.terms_of(flow)?, scheduler.load_of(flow).held);
        Some((
            Use { weight: terms.weight, held, waiting: 0, queued: 0, oldest_wait: Duration::ZERO },
            terms.cap,
        ))
    };
    for queue in queues {
        let Some((mut one, cap)) = blank(queue.principal.flow) else { continue };
        if queue.wait_reason == WaitReason::DatabaseCap {
            (one.waiting, one.oldest_wait) =
                (queue.count.min(cap.saturating_sub(one.held)), age(queue.since));
        }
        uses.insert(queue.principal.who.clone(), Use { queued: queue.count, ..one });
    }
    for record in inner.connections.records.values().filter(|record| record.idle_since.is_none()) {
        if let Some((one, _)) = blank(record.principal.flow) {
            uses.entry(record.principal.who.clone()).or_insert(one);
        }
    }
    Some(uses)
}

fn verdict(pool: &Pool) -> PoolVerdict {
    let inner = pool.lock();
    let mut waits = HashMap::<_, Wait>::default();
    for waiting in inner.waiting(pool) {
        let (party, reason) = (&waiting.principal.who, waiting.wait_reason);
        let new = || Wait { party: party.into(), reason, clients: 0, longest: Duration::ZERO };
        let wait = waits.entry((waiting.principal.flow, reason as u8)).or_insert_with(new);
        wait.clients += waiting.count;
        wait.longest = wait.longest.max(age(waiting.since));
    }
    let mut waits: Vec<_> = waits.into_values().collect();
    waits.sort_by_key(|wait| Reverse(wait.longest));
    let surge = inner.admission.contention.surge.as_ref().map(|surge| SurgeView {
        noisy: surge.hogs.iter().map(Noisy::from).collect(),
        worst_wait: ((&surge.worst_wait.0).into(), surge.worst_wait.1),
        // Its first second had passed when it was first seen.
        length: Duration::from_nanos(surge.last_seen - surge.began) + Duration::from_secs(1),
        ended: surge.is_over.then(|| age(surge.last_seen)),
    });
    let is_stuck = |wait: &Wait| wait.reason == WaitReason::DatabaseCap && wait.longest >= NOTABLE_WAIT;
    let is_for_a_limit = |reason| !matches!(reason, WaitReason::DatabaseCap | WaitReason::Connecting);
    let condition = if pool.controls.gate.is_closed() {
        Condition::Paused
    } else if inner.is_out() {
        Condition::Unreachable
    } else if surge.as_ref().is_some_and(|surge| surge.ended.is_none()) {
        Condition::Noisy
    } else if inner.admission.contention.is_steady || waits.iter().any(is_stuck) {
        Condition::Full
    } else if waits.iter().any(|wait| wait.longest >= NOTABLE_WAIT || is_for_a_limit(wait.reason)) {
        Condition::Limited
    } else {
        Condition::Calm
    };
    PoolVerdict {
        pool: pool.key.to_string(),
        database: pool.key.database.clone(),
        home: pool.key.is_home(),
        condition,
        disabled: pool.controls.disabled.load(std::sync::atomic::Ordering::Relaxed),
        active: inner.connections.records.len() - inner.connections.idle(),
        max: inner.spec.max,
        waits,
        surge,
    }
}

impl From<&PrincipalId> for Party {
    fn from(who: &PrincipalId) -> Self {
        let name = match who {
            PrincipalId::Tenant(name) => name.to_string(),
            PrincipalId::User(name) => format!("user {name}"),
            PrincipalId::Untenanted | PrincipalId::Pooler => who.to_string(),
        };
        Self { tenant: who.tenant().cloned(), name }
    }
}

impl From<&Hog> for Noisy {
    fn from(hog: &Hog) -> Self {
        Self { party: (&hog.who).into(), held: hog.held, share: hog.share }
    }
}
