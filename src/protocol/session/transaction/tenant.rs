//! Follows the tenant setting through a transaction's statements, as PostgreSQL would.

use crate::protocol::statement::{Ending, Scope};

/// Whom the client means a statement to run as.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Intended {
    /// The tenant that the server is set up for.
    #[default]
    ServersTenant,
    Nobody,
    /// The session's tenant, while the server is set up for one that this transaction chooses.
    AnotherTenant,
    /// A tenant that was refused.
    Refused,
}

/// A statement of ours that fails if code has changed the tenant.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct TenantCheck {
    pub intended: Intended,
    /// A change does no harm by itself, so it passes unless the transaction has written.
    pub spares_readers: bool,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct TenantTracker {
    now: Intended,
    after_commit: Intended,
    after_rollback: Intended,
    /// The transaction has named its tenant, or has read as one, and so cannot have another.
    is_settled: bool,
    /// Code has run that may have changed the setting, so it is checked ahead of all further work.
    is_in_doubt: bool,
    /// A login that has its tenant for good has emptied the setting, so it is put back ahead of all further work.
    is_cleared: bool,
    /// It has run as the server's tenant since the transaction began.
    had_tenant: bool,
}

impl TenantTracker {
    pub fn new(intended: Intended) -> Self {
        Self { now: intended, after_commit: intended, after_rollback: intended, ..Self::default() }
    }

    pub fn now(self) -> Intended {
        self.now
    }

    pub fn set(&mut self, intended: Intended, scope: Scope) {
        self.had_tenant |= self.now == Intended::ServersTenant;
        self.now = intended;
        if scope == Scope::Session {
            self.after_commit = intended;
        }
    }

    /// The transaction has chosen the tenant that its server is set up for.
    pub fn choose(&mut self) {
        (self.now, self.is_settled) = (Intended::ServersTenant, true);
    }

    /// Whose the transaction's notifications are. Those of a deferred trigger come last, whenever their cause was,
    /// so once it has had a tenant they stay that tenant's.
    pub fn sender(self) -> Intended {
        if self.had_tenant { Intended::ServersTenant } else { self.now }
    }

    /// ROLLBACK TO a savepoint. It does not make up for a refused choice.
    pub fn return_to(&mut self, saved: Self) {
        if self.now != Intended::Refused {
            self.set(saved.now, Scope::Transaction);
            self.after_commit = saved.after_commit;
        }
    }

    /// A change that no rollback undoes.
    pub fn force(&mut self, intended: Intended) {
        (self.now, self.after_commit, self.after_rollback) = (intended, intended, intended);
    }

    /// The pooler has refused a change that would have held for this long, if any.
    pub fn refuse(&mut self, scope: Option<Scope>) {
        match scope {
            Some(Scope::Session) => self.force(Intended::Refused),
            Some(Scope::Transaction) => self.now = Intended::Refused,
            None => {}
        }
    }

    pub fn end(&mut self, ending: Ending) {
        self.had_tenant = false;
        self.force(if ending == Ending::Commit { self.after_commit } else { self.after_rollback });
    }

    pub fn doubt(&mut self) {
        self.is_in_doubt = true;
    }

    pub fn is_in_doubt(self) -> bool {
        self.is_in_doubt
    }

    pub fn clear(&mut self) {
        self.is_cleared = true;
    }

    pub fn is_cleared(self) -> bool {
        self.is_cleared
    }

    pub fn settle(&mut self) {
        self.is_settled = true;
    }

    pub fn is_settled(self) -> bool {
        self.is_settled
    }
}
