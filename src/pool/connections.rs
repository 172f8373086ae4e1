//! The open server connections of one pool: which are idle, which to reuse, and which to retire.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use foldhash::HashMap;

use super::Server;
use super::backend::Backend;
use super::liveness::{Cut, Liveness, Silence};
use super::principal::Principal;
use super::schema::DatabaseSchema;
use super::server_login::ServerLogin;
use super::spec::Spec;
use crate::config::tenancy::{Directory, Status};
use crate::config::{Host, ServerUrl};
use crate::scheduler::{Nanos, nanos};
use crate::util::Counted;

/// A server that was used this recently is likely to be wanted again by the same tenant.
const HOT: Duration = Duration::from_millis(50);
/// How long an idle server may keep what a client left on it, which may be a lock that others wait for.
const LEFTOVER_GRACE: Duration = Duration::from_secs(1);
/// A server that has been idle for less than this was not lost together with one that has been silent for seconds.
const PROVEN_FOR: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct ServerId(u64);

/// What is known of a connection even while a client has it.
pub(super) struct Record {
    pub(super) login: Arc<ServerLogin>,
    pub(super) host: Host,
    pub(super) pid: i32,
    pub(super) backend: Backend,
    pub(super) tls: bool,
    pub(super) connected: SystemTime,
    pub(super) opened: Nanos,
    /// Who has it now, or had it last.
    pub(super) principal: Arc<Principal>,
    /// When a client gave it back; `None` while one has it.
    pub(super) idle_since: Option<Nanos>,
    /// It closes as soon as it is released.
    pub(super) stale: bool,
    pub(super) liveness: Arc<Liveness>,
    pub(super) silence: Silence,
    /// Among its login's servers.
    pub(super) _counted: Counted,
}

impl Record {
    /// Its login, at the very address that it was opened to.
    pub(super) fn url(&self, spec: &Spec) -> ServerUrl {
        self.login.url(&spec.url).at(&self.host.pinned(self.backend.address))
    }

    pub(super) fn cut(&mut self, cut: Cut) {
        self.stale = true;
        self.liveness.cut(cut);
    }
}

struct Idle {
    id: ServerId,
    server: Box<Server>,
    login: Arc<ServerLogin>,
    principal: Arc<Principal>,
    since: Nanos,
}

#[derive(Default)]
pub(super) struct Connections {
    pub(super) records: HashMap<ServerId, Record>,
    /// The longest idle first.
    idle: VecDeque<Idle>,
    pub(super) dialing: usize,
    /// Whether a server has been found dead or unfit since one was last opened.
    pub(super) lost_one: bool,
    serial: u64,
}

impl Connections {
    pub(super) fn open(&self) -> usize {
        self.records.len() + self.dialing
    }

    pub(super) fn idle(&self) -> usize {
        self.idle.len()
    }

    pub(super) fn add(&mut self, record: Record) -> ServerId {
        self.lost_one = false;
        self.serial += 1;
        self.records.insert(ServerId(self.serial), record);
        ServerId(self.serial)
    }

    /// An idle, live server of `login`, if possible the one that `principal` used last.
    pub(super) fn take(
        &mut self,
        now: Nanos,
        login: &Arc<ServerLogin>,
        principal: &Arc<Principal>,
    ) -> Option<(ServerId, Box<Server>)> {
        loop {
            let Idle { id, mut server, .. } = self.idle.remove(self.choose(now, login, principal)?)?;
            if server.stream.is_closed() {
                self.records.remove(&id);
                continue;
            }
            self.assign(id, principal);
            return Some((id, server));
        }
    }

    /// Prefers the server that the principal used last, and then the newest that has been idle for `HOT`.
    /// So busy tenants keep their servers, and the longest idle ones reach their timeout.
    fn choose(&self, now: Nanos, login: &Arc<ServerLogin>, principal: &Arc<Principal>) -> Option<usize> {
        let fitting = || self.idle.iter().enumerate().filter(|(_, idle)| Arc::ptr_eq(&idle.login, login));
        let own = fitting().rfind(|(_, idle)| Arc::ptr_eq(&idle.principal, principal));
        own.or_else(|| fitting().rfind(|(_, idle)| now.saturating_sub(idle.since) >= nanos(HOT)))
            .or_else(|| fitting().next())
            .map(|(index, _)| index)
    }

    pub(super) fn assign(&mut self, id: ServerId, principal: &Arc<Principal>) {
        if let Some(record) = self.records.get_mut(&id) {
            record.idle_since = None;
            if !Arc::ptr_eq(&record.principal, principal) {
                record.principal = principal.clone();
            }
        }
    }

    /// Makes a server idle, or returns it if it is due to close.
    pub(super) fn put(
        &mut self,
        now: Nanos,
        id: ServerId,
        mut server: Box<Server>,
        lifetime: Duration,
    ) -> Option<Box<Server>> {
        server.forget_output();
        match self.records.get_mut(&id) {
            Some(record) if !record.stale && !is_old(now, id, record, lifetime) => {
                let since = *record.idle_since.get_or_insert(now);
                let (login, principal) = (record.login.clone(), record.principal.clone());
                let place =
                    self.idle.iter().rposition(|idle| idle.since <= since).map_or(0, |index| index + 1);
                self.idle.insert(place, Idle { id, server, login, principal, since });
                None
            }
            _ => {
                self.records.remove(&id);
                Some(server)
            }
        }
    }

    /// A server that has been idle for a while and may still have session state.
    /// It keeps its age and its principal.
    pub(super) fn take_dirty(&mut self, now: Nanos) -> Option<(ServerId, Box<Server>)> {
        let mut cold =
            self.idle.iter().take_while(|idle| now.saturating_sub(idle.since) >= nanos(LEFTOVER_GRACE));
        let index = cold.position(|idle| idle.server.session.has_leftovers())?;
        self.idle.remove(index).map(|idle| (idle.id, idle.server))
    }

    /// Gives up the longest idle of these servers, to make room.
    pub(super) fn evict(&mut self, which: impl Fn(&Record) -> bool) -> Option<Box<Server>> {
        let index = self.idle.iter().position(|idle| self.records.get(&idle.id).is_some_and(&which))?;
        let idle = self.idle.remove(index)?;
        self.records.remove(&idle.id);
        Some(idle.server)
    }

    /// The same for the watcher of a database, whose own servers are the likeliest to count against its limit.
    pub(super) fn evict_for(&mut self, schema: &Arc<DatabaseSchema>) -> Option<Box<Server>> {
        let own = self.idle.iter().position(|idle| Arc::ptr_eq(&idle.server.schema.database, schema));
        let idle = self.idle.remove(own.unwrap_or(0))?;
        self.records.remove(&idle.id);
        Some(idle.server)
    }

    /// Marks servers to be closed: the idle ones now, the others when they are released.
    pub(super) fn mark_stale(&mut self, which: impl Fn(&Record) -> bool) {
        self.records.values_mut().filter(|record| which(record)).for_each(|record| record.stale = true);
        self.close_idle(|_, record| record.stale);
    }

    /// Closes servers now, and fails the transactions on them.
    pub(super) fn cut(&mut self, which: impl Fn(&Record) -> bool) {
        self.records.values_mut().filter(|record| which(record)).for_each(|record| record.cut(Cut::Lost));
        self.close_idle(|_, record| record.stale);
    }

    /// Closes the idle servers that may have been lost along with another. Each would cost a client its connection.
    pub(super) fn close_unproven(&mut self, now: Nanos) {
        self.close_idle(|idle, _| now.saturating_sub(idle.since) >= nanos(PROVEN_FOR));
    }

    /// Closes idle servers that are dead, old, long unused, or more than `capacity`.
    pub(super) fn retire(&mut self, now: Nanos, spec: &Spec, capacity: usize) {
        let (mut open, mut lost_one) = (self.open(), self.lost_one);
        self.close_idle(|idle, record| {
            let idle_for = now.saturating_sub(idle.since);
            let keeps_warm = idle.login.is_default_login() && open <= spec.min;
            let dead = idle.server.stream.is_closed();
            lost_one |= dead;
            let close = dead
                || open > capacity
                || idle_for >= nanos(spec.idle_timeout) && !keeps_warm
                || is_old(now, idle.id, record, spec.lifetime);
            open -= usize::from(close);
            close
        });
        self.lost_one = lost_one;
    }

    /// Closes the idle servers in the own database of a suspended tenant, so that the database can be dropped.
    pub(super) fn close_suspended(&mut self, directory: &Directory) {
        self.close_idle(|idle, _| {
            let name = idle.principal.who.tenant().filter(|_| idle.login.key.database.is_some());
            name.and_then(|name| directory.tenant(name.as_str()))
                .is_some_and(|it| it.status == Status::Suspended)
        });
    }

    fn close_idle(&mut self, mut which: impl FnMut(&mut Idle, &Record) -> bool) {
        self.idle.retain_mut(|idle| {
            let close = self.records.get(&idle.id).is_none_or(|record| which(idle, record));
            if close {
                self.records.remove(&idle.id);
                idle.server.send_terminate();
            }
            !close
        });
    }
}

/// Lifetimes differ by up to a tenth, so that servers opened together do not all close together.
fn is_old(now: Nanos, id: ServerId, record: &Record, lifetime: Duration) -> bool {
    let lifetime = nanos(lifetime);
    now.saturating_sub(record.opened) >= lifetime - lifetime / 160 * (id.0 % 16)
}
