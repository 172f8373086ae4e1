//! The tenant or user that work is charged to. Its rate, client count and pause apply across all pools.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;

use super::gate::Gate;
use super::rate::Rate;
use crate::config::tenancy::{TenantName, UserName};
use crate::scheduler::{FlowId, Nanos};
use crate::util::Counter;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum PrincipalId {
    Tenant(TenantName),
    /// Service logins, before they choose a tenant.
    Untenanted,
    /// A maintenance or direct login.
    User(UserName),
    /// The pool's own work, such as warming.
    Pooler,
}

impl PrincipalId {
    /// Its name in Redis.
    pub(super) fn key(&self) -> String {
        match self {
            Self::Tenant(name) => format!("tenant:{name}"),
            Self::User(name) => format!("user:{name}"),
            Self::Untenanted => "untenanted".to_owned(),
            Self::Pooler => "pooler".to_owned(),
        }
    }

    /// Whether it is somebody for whom servers are kept free.
    pub(super) fn is_party(&self) -> bool {
        matches!(self, Self::Tenant(_) | Self::User(_))
    }

    pub(super) fn tenant(&self) -> Option<&TenantName> {
        match self {
            Self::Tenant(name) => Some(name),
            _ => None,
        }
    }
}

impl fmt::Display for PrincipalId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tenant(name) => write!(f, "tenant \"{name}\""),
            Self::Untenanted => f.write_str("work with no tenant"),
            Self::User(name) => write!(f, "user \"{name}\""),
            Self::Pooler => f.write_str("the pooler"),
        }
    }
}

pub(super) struct Principal {
    pub(super) who: PrincipalId,
    pub(super) flow: FlowId,
    pub(super) gate: Gate,
    pub(super) rate: Mutex<Rate>,
    pub(super) clients: Counter,
    /// Transactions that wait for a token.
    pub(super) delayed: Counter,
}

impl Principal {
    pub(super) fn new(who: PrincipalId) -> Arc<Self> {
        static FLOWS: AtomicU64 = AtomicU64::new(0);
        Arc::new(Self {
            who,
            flow: FlowId(FLOWS.fetch_add(1, Ordering::Relaxed)),
            gate: Gate::default(),
            rate: Mutex::default(),
            clients: Counter::default(),
            delayed: Counter::default(),
        })
    }

    /// Whether a new one would be just the same, so that this one need not be kept.
    pub(super) fn is_default(&self, now: Nanos) -> bool {
        self.clients.get() == 0 && !self.gate.is_closed() && self.rate.lock().is_settled(now)
    }
}
