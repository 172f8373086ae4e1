//! Snapshots of the pools, for the console, the metrics and the status page.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, SystemTime};

use foldhash::HashMap;

use super::backend::Activity;
use super::principal::{Principal, PrincipalId};
use super::server_pool::{Inner, Pool, WaitReason};
use super::{Pools, now};
use crate::config::tenancy::{Tenant, TenantName, UserName};
use crate::config::{DatabaseName, Host};
use crate::scheduler::{FlowId, Limit, Nanos};

pub(crate) struct PoolView {
    /// The database's name, followed by the stamp, replica or purpose if there is one.
    pub(crate) name: String,
    pub(crate) database: DatabaseName,
    /// Whether this is the pool of the database's own `url`.
    pub(crate) home: bool,
    pub(crate) host: Option<Host>,
    pub(crate) server_database: String,
    pub(crate) role: String,
    pub(crate) max: usize,
    pub(crate) min: usize,
    pub(crate) active: usize,
    pub(crate) idle: usize,
    pub(crate) dialing: usize,
    pub(crate) waiting: usize,
    pub(crate) oldest_wait: Duration,
    pub(crate) paused: bool,
    pub(crate) disabled: bool,
    /// Whether the last attempt to connect succeeded; `None` before the first.
    pub(crate) reachable: Option<bool>,
    /// For a replica that answers.
    pub(crate) lag: Option<Duration>,
}

pub(crate) struct ServerView {
    pub(crate) pool: String,
    pub(crate) database: DatabaseName,
    pub(crate) role: String,
    pub(crate) host: Host,
    pub(crate) pid: i32,
    pub(crate) tls: bool,
    pub(crate) connected: SystemTime,
    pub(crate) active: bool,
    /// Who has it now, or had it last.
    pub(crate) tenant: Option<TenantName>,
    pub(crate) close_needed: bool,
}

/// The work of a tenant that holds or awaits a server. Direct and maintenance users have one too, and so
/// has work with no tenant.
pub(crate) struct TenantView {
    pub(crate) database: DatabaseName,
    pub(crate) tenant: Option<TenantName>,
    pub(crate) user: Option<UserName>,
    pub(crate) active: usize,
    pub(crate) waiting: usize,
    pub(crate) oldest_wait: Duration,
    /// What holds up the longest waiter.
    pub(crate) wait_reason: Option<WaitReason>,
}

/// Clients of one principal that wait for the same reason.
pub(super) struct Waiting<'a> {
    pub(super) principal: &'a Principal,
    pub(super) count: usize,
    pub(super) since: Nanos,
    pub(super) wait_reason: WaitReason,
}

impl Pools {
    pub(crate) fn pools(&self) -> Vec<PoolView> {
        let mut views: Vec<_> = self.all().iter().map(|pool| pool.view()).collect();
        views.sort_by(|a, b| a.name.cmp(&b.name));
        views
    }

    /// How many clients have logged in as a tenant.
    pub(crate) fn clients_of(&self, tenant: &TenantName) -> usize {
        let principals = self.principals.lock();
        principals.get(&PrincipalId::Tenant(tenant.clone())).map_or(0, |principal| principal.clients.get())
    }

    /// The tokens in a tenant's bucket, and how many it can hold. `None` without a rate.
    pub(crate) fn tokens_of(&self, tenant: &Tenant) -> Option<(u64, u64)> {
        let limit = self.fleet.rate_limit(&tenant.limits)?;
        let principal = self.principals.lock().get(&PrincipalId::Tenant(tenant.name.clone())).cloned();
        let bucket = principal.map(|principal| principal.rate.lock().bucket).unwrap_or_default();
        Some((bucket.remaining(now(), limit), limit.burst))
    }

    pub(crate) fn servers(&self) -> Vec<ServerView> {
        let mut views = Vec::new();
        for pool in self.all() {
            let (name, inner) = (pool.key.to_string(), pool.lock());
            views.extend(inner.connections.records.values().map(|record| ServerView {
                pool: name.clone(),
                database: pool.key.database.clone(),
                role: record.login.url(&inner.spec.url).user,
                host: record.host.clone(),
                pid: record.pid,
                tls: record.tls,
                connected: record.connected,
                active: record.idle_since.is_none(),
                tenant: record.principal.who.tenant().cloned(),
                close_needed: record.stale,
            }));
        }
        views.sort_by(|a, b| (&a.pool, a.connected).cmp(&(&b.pool, b.connected)));
        views
    }

    pub(crate) fn tenants(&self) -> Vec<TenantView> {
        let mut views = HashMap::<(DatabaseName, FlowId), TenantView>::default();
        for pool in self.all() {
            let inner = pool.lock();
            let mut change = |principal: &Principal, change: &dyn Fn(&mut TenantView)| {
                if principal.who != PrincipalId::Pooler {
                    let view = views.entry((pool.key.database.clone(), principal.flow));
                    change(view.or_insert_with(|| TenantView::blank(&pool, principal)));
                }
            };
            for record in inner.connections.records.values().filter(|record| record.idle_since.is_none()) {
                change(&record.principal, &|view| view.active += 1);
            }
            for waiting in inner.waiting(&pool) {
                change(waiting.principal, &|view| view.add(&waiting));
            }
        }
        let mut views: Vec<_> = views.into_values().collect();
        views.sort_by(|a, b| (&a.database, &a.tenant, &a.user).cmp(&(&b.database, &b.tenant, &b.user)));
        views
    }
}

impl Pool {
    fn view(self: &Arc<Self>) -> PoolView {
        let inner = self.lock();
        let Inner { spec, connections, health, .. } = &*inner;
        let (waiting, oldest_wait) = inner
            .waiting(self)
            .fold((0, Duration::ZERO), |(count, oldest), it| (count + it.count, oldest.max(age(it.since))));
        PoolView {
            name: self.key.to_string(),
            database: self.key.database.clone(),
            home: self.key.is_home(),
            host: inner.host(&self.key),
            server_database: spec.url.database.clone(),
            role: spec.url.user.clone(),
            max: spec.max,
            min: spec.min,
            active: connections.records.len() - connections.idle(),
            idle: connections.idle(),
            dialing: connections.dialing,
            waiting,
            oldest_wait,
            paused: self.controls.gate.is_closed(),
            disabled: self.controls.disabled.load(Ordering::Relaxed),
            reachable: health.usable(),
            lag: health.lag,
        }
    }
}

impl Inner {
    /// Whether the server is down, refuses the login, or has frozen with most of the statements that it was sent.
    pub(super) fn is_out(&self) -> bool {
        let asked = || self.connections.records.values().filter(|record| record.silence.pulse.awaits_reply());
        let silent = asked().filter(|record| matches!(record.silence.activity, Some((Activity::Silent, _))));
        self.health.usable() == Some(false) || 2 * silent.count() > asked().count()
    }

    pub(super) fn waiting<'a>(&'a self, pool: &Pool) -> impl Iterator<Item = Waiting<'a>> + use<'a> {
        let (paused, down) = (pool.controls.gate.is_closed(), self.is_out());
        // During a pause or an outage a queue would not move under any cap.
        let with_root_cause = move |mut waiting: Waiting<'a>| {
            if paused || waiting.principal.gate.is_closed() {
                waiting.wait_reason = WaitReason::Paused;
            } else if down && waiting.wait_reason != WaitReason::Rate {
                waiting.wait_reason = WaitReason::Outage;
            }
            waiting
        };
        let queued = self.admission.scheduler.queues().map(|(first, count, limit)| {
            let wait_reason = match limit {
                Limit::Flow => WaitReason::OwnCap,
                Limit::Group => WaitReason::TierCap,
                Limit::Pool => WaitReason::DatabaseCap,
            };
            Waiting { principal: &first.principal, count, since: first.since, wait_reason }
        });
        let parked = self.parked.values();
        queued
            .chain(parked.map(|one| Waiting {
                principal: &one.principal,
                count: 1,
                since: one.since,
                wait_reason: one.wait_reason,
            }))
            .map(with_root_cause)
    }
}

impl TenantView {
    fn add(&mut self, waiting: &Waiting) {
        self.waiting += waiting.count;
        if age(waiting.since) >= self.oldest_wait {
            (self.oldest_wait, self.wait_reason) = (age(waiting.since), Some(waiting.wait_reason));
        }
    }

    fn blank(pool: &Pool, principal: &Principal) -> Self {
        Self {
            database: pool.key.database.clone(),
            tenant: principal.who.tenant().cloned(),
            user: if let PrincipalId::User(name) = &principal.who { Some(name.clone()) } else { None },
            active: 0,
            waiting: 0,
            oldest_wait: Duration::ZERO,
            wait_reason: None,
        }
    }
}

impl fmt::Display for WaitReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::OwnCap => "own cap",
            Self::TierCap => "tier cap",
            Self::DatabaseCap => "database cap",
            Self::Rate => "rate",
            Self::Paused => "paused",
            Self::Connecting => "connecting",
            Self::Outage => "outage",
        })
    }
}

pub(super) fn age(since: Nanos) -> Duration {
    Duration::from_nanos(now().saturating_sub(since))
}
