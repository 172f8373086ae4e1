//! The statements that are prepared on one server, under names of the pooler's own.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use crate::protocol::session::internal::PREFIX;
use crate::protocol::session::parsed::Statement;
use crate::protocol::session::rules::{Budget, Context};
use crate::protocol::session::setup::PlanScope;
use crate::protocol::session::text::{MAX_SHARED, Text};
use crate::protocol::statement::Literals;

/// How many texts are remembered in order to tell a repeated unnamed statement from a single one.
const MAX_SEEN: usize = 1024;
const MAX_DISPLACED: usize = 16;

/// The prefix and a serial number in hex.
#[derive(Clone, Copy)]
pub struct ServerName([u8; PREFIX.len() + 12]);

impl ServerName {
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }
}

struct Cached {
    statement: Arc<Statement>,
    scope: PlanScope,
    sharing: Sharing,
    name: ServerName,
    used: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Sharing {
    Scope,
    /// Its meaning or its plan may depend on the client, so it serves only the Parse that made it.
    Private,
}

#[derive(Default)]
pub(super) struct Cache {
    /// The hash only finds an entry; the text, types and scope decide whether it fits.
    entries: HashMap<u64, Cached>,
    bytes: usize,
    clock: u64,
    seen: HashSet<u64>,
    /// The entries that serve one tenant's login only, and whose they are.
    reserved: HashSet<u64>,
    holder: Option<Arc<Context>>,
    /// Entries whose text has been parsed again in this batch, which may yet turn out to need no replacing.
    displaced: Vec<(u64, Cached)>,
    /// Statements that the server still has, to be closed ahead of the next message.
    pub(super) pending_close: Vec<Box<[u8]>>,
}

pub(super) fn key(statement_hash: u64, scope: &PlanScope) -> u64 {
    statement_hash ^ scope.hash()
}

impl Cache {
    pub(super) fn len(&self) -> usize {
        self.entries.len() + self.displaced.len()
    }

    /// The server's name for a statement that gives what `statement` gave when its client prepared it.
    pub(super) fn find(&mut self, statement: &Arc<Statement>, scope: &PlanScope) -> Option<ServerName> {
        let cached = self.entries.get_mut(&key(statement.text.hash, scope))?;
        let alike = || {
            cached.sharing == Sharing::Scope
                && cached.statement.text.is_same(&statement.text)
                && cached.statement.shape.get() == statement.shape.get()
        };
        if cached.scope != *scope || !(Arc::ptr_eq(&cached.statement, statement) || alike()) {
            return None;
        }
        self.clock += 1;
        cached.used = self.clock;
        Some(cached.name)
    }

    /// A statement with this text, whoever prepared it.
    pub(super) fn shared(&self, text: &Arc<Text>, scope: &PlanScope) -> Option<&Arc<Statement>> {
        let cached = self.entries.get(&key(text.hash, scope))?;
        (cached.sharing == Sharing::Scope && cached.scope == *scope && cached.statement.text.is_same(text))
            .then_some(&cached.statement)
    }

    /// Whether this text has come by before.
    pub(super) fn has_seen(&mut self, hash: u64) -> bool {
        if self.seen.len() >= MAX_SEEN {
            self.seen.clear();
        }
        !self.seen.insert(hash)
    }

    pub(super) fn next_name(&mut self) -> ServerName {
        self.clock += 1;
        let mut name = [0; PREFIX.len() + 12];
        let (prefix, digits) = name.split_at_mut(PREFIX.len());
        prefix.copy_from_slice(PREFIX);
        for (place, digit) in digits.iter_mut().rev().enumerate() {
            *digit = b"0123456789abcdef"[(self.clock >> (4 * place)) as usize & 15];
        }
        ServerName(name)
    }

    /// Makes room for a statement that is about to be parsed, and returns its key and name.
    pub(super) fn insert(
        &mut self,
        statement: &Arc<Statement>,
        scope: &PlanScope,
        sharing: Sharing,
        budget: Budget,
    ) -> (u64, ServerName) {
        let key = key(statement.text.hash, scope);
        let may_return = sharing == Sharing::Scope
            && statement.text.literals() <= Literals::Firm
            && self.displaced.len() < MAX_DISPLACED
            && self.shared(&statement.text, scope).is_some();
        if may_return && let Some(old) = self.entries.remove(&key) {
            self.bytes -= old.statement.text.size();
            self.displaced.push((key, old));
        }
        self.evict(key);
        while self.entries.len() >= budget.count || self.bytes + statement.text.size() > budget.bytes {
            let Some((&oldest, _)) = self.entries.iter().min_by_key(|entry| entry.1.used) else { break };
            self.evict(oldest);
        }
        let name = self.next_name();
        self.bytes += statement.text.size();
        let cached =
            Cached { statement: statement.clone(), scope: scope.clone(), sharing, name, used: self.clock };
        self.entries.insert(key, cached);
        (key, name)
    }

    /// Goes back to the statements that a second Parse has shown to be right still, for they have their plans.
    pub(super) fn end_batch(&mut self) {
        for (key, mut old) in self.displaced.drain(..) {
            let is_alike = |new: &&mut Cached| {
                let is_shared = new.sharing == Sharing::Scope && new.scope == old.scope;
                let (new, old) = (&new.statement, &old.statement);
                is_shared
                    && new.text.is_same(&old.text)
                    && new.shape.get().is_some_and(|shape| old.shape.get() == Some(shape))
            };
            if let Some(new) = self.entries.get_mut(&key).filter(is_alike) {
                std::mem::swap(&mut new.name, &mut old.name);
            }
            self.pending_close.push(old.name.as_bytes().into());
        }
    }

    /// Has a statement closed before anyone but `holder` uses the server.
    pub(super) fn reserve(&mut self, key: u64, holder: &Arc<Context>) {
        self.reserved.insert(key);
        self.holder = Some(holder.clone());
    }

    /// Evicts what is reserved for anyone but `context`.
    pub(super) fn serve(&mut self, context: &Context) {
        let is_another =
            |holder: &mut Arc<Context>| holder.tenant != context.tenant || holder.login != context.login;
        if self.holder.take_if(is_another).is_some() {
            std::mem::take(&mut self.reserved).into_iter().for_each(|key| self.evict(key));
        }
    }

    pub(super) fn evict_abandoned(&mut self) {
        let is_abandoned = |cached: &Cached| {
            cached.statement.text.size() > MAX_SHARED && Arc::strong_count(&cached.statement) == 1
        };
        let keys: Vec<u64> =
            self.entries.iter().filter(|entry| is_abandoned(entry.1)).map(|entry| *entry.0).collect();
        keys.into_iter().for_each(|key| self.evict(key));
    }

    pub(super) fn evict_all(&mut self) {
        self.pending_close.extend(self.entries.drain().map(|(_, cached)| cached.name.as_bytes().into()));
        self.reserved.clear();
        self.bytes = 0;
    }

    /// Closing a statement that the server lacks is no error, so this also serves for a Parse that failed.
    pub(super) fn evict(&mut self, key: u64) {
        if let Some(cached) = self.entries.remove(&key) {
            self.reserved.remove(&key);
            self.bytes -= cached.statement.text.size();
            self.pending_close.push(cached.name.as_bytes().into());
        }
    }

    /// The server has dropped all its statements.
    pub(super) fn clear(&mut self) {
        *self = Self { clock: self.clock, ..Self::default() };
    }
}
