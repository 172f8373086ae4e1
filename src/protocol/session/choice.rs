//! A service login's choice of tenant, and the rule that no statement runs as another tenant than the one meant.

use super::effects::{Arguments, denied};
use super::link::Link;
use super::prepared::text_of;
use super::request::{Request, Target};
use super::{Binding, Session};
use crate::protocol::statement::{self, Effect, Ending, Purpose, Scan, Scope};
use crate::protocol::wire::{PgError, Status};

/// What a service login has chosen for its session.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) enum Choice {
    #[default]
    Nobody,
    Tenant(Box<str>),
    /// The latest choice was refused, so nothing runs until another succeeds.
    Refused,
}

impl Choice {
    pub(super) fn id(&self) -> Option<&str> {
        if let Self::Tenant(id) = self { Some(id) } else { None }
    }
}

/// Whom the client means a statement to run as.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Intended {
    /// The tenant that the server is set up for.
    #[default]
    ServersTenant,
    Nobody,
    /// The session's tenant, while the server is set up for one that this transaction chooses.
    AnotherTenant,
    /// A tenant that was refused.
    Refused,
}

/// Follows the tenant setting through a transaction's statements, as PostgreSQL would.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Intent {
    now: Intended,
    after_commit: Intended,
    after_rollback: Intended,
}

impl Intent {
    pub(super) fn new(intended: Intended) -> Self {
        Self { now: intended, after_commit: intended, after_rollback: intended }
    }

    pub(super) fn now(self) -> Intended {
        self.now
    }

    pub(super) fn set(&mut self, intended: Intended, scope: Scope) {
        self.now = intended;
        if scope == Scope::Session {
            self.after_commit = intended;
        }
    }

    fn end(&mut self, ending: Ending) {
        *self = Self::new(if ending == Ending::Commit { self.after_commit } else { self.after_rollback });
    }
}

impl Session {
    /// How far the tenant is changed by the statements from byte `from` on, if it may be.
    fn change_of_tenant(&self, scan: &Scan, arguments: Arguments<'_>, from: usize) -> Option<Scope> {
        let is_tenant = |name: &[u8]| self.is_tenant_setting(name);
        let change = |effect: &Effect| match effect {
            Effect::Set { name, scope, .. } => {
                arguments.resolve(name).is_none_or(|name| is_tenant(&name)).then_some(*scope)
            }
            Effect::Reset { name, scope, .. } => {
                name.as_ref().is_none_or(|name| is_tenant(name.as_bytes())).then_some(*scope)
            }
            Effect::DiscardsAll => Some(Scope::Session),
            _ => None,
        };
        let effects = scan.effects.iter().filter(|located| located.span.start >= from);
        let scope = effects.filter_map(|located| change(&located.effect)).max()?;
        // The client may go on as if its block were open, and we cannot tell where it means that to end.
        let opens_block = self.status == Status::Idle && scan.leaves_block == Some(true);
        Some(if opens_block { Scope::Session } else { scope })
    }

    /// Takes note that the pooler refused this message, or a Query from byte `from` on. If that would have
    /// changed the tenant, says for how long.
    pub(super) fn note_refused(&mut self, request: Request<'_>, from: usize) -> Option<Scope> {
        if self.binding != Binding::Service {
            return None;
        }
        let of_text =
            |text| self.change_of_tenant(&statement::scan(text, self.dialect()), Arguments::default(), from);
        let of_name = |name, bound| {
            let statement = self.statement(name)?;
            self.change_of_tenant(&statement.scan, Arguments { bound, types: statement.parameter_types() }, 0)
        };
        let scope = match request {
            Request::Query(text) => of_text(text),
            Request::Parse { definition, .. } => of_text(text_of(definition)),
            Request::Bind(bind) => of_name(bind.statement, bind.rest),
            Request::Describe(Target::Statement(name)) => of_name(name, &[]),
            _ => None,
        }?;
        if scope == Scope::Session {
            self.choice = Choice::Refused;
        }
        Some(scope)
    }
}

impl Link<'_> {
    pub(super) fn note_refused(&mut self, request: Request<'_>, from: usize) {
        let intent = &mut self.server.exchange.intent;
        match self.session.note_refused(request, from) {
            Some(Scope::Session) => *intent = Intent::new(Intended::Refused),
            Some(Scope::Transaction) => intent.set(Intended::Refused, Scope::Transaction),
            None => {}
        }
    }

    /// Refuses a statement that would run as, or in the schema of, a tenant that the client does not mean.
    pub(super) fn vet_purpose(&self, purpose: Purpose, intent: &mut Intent) -> Result<(), PgError> {
        let setting = &self.session.rules.tenant_setting;
        match (purpose, intent.now) {
            (Purpose::End(ending), _) => intent.end(ending),
            (Purpose::Setup, _) | (_, Intended::ServersTenant) => {}
            (_, Intended::Nobody) if self.context().is_none_or(|context| context.is_like_no_tenant) => {}
            (_, Intended::Refused) => {
                return Err(denied("the last change of tenant was refused, so this statement has no tenant")
                    .with_hint(format!("Set {setting} again, or RESET it.")));
            }
            (_, Intended::Nobody | Intended::AnotherTenant) => return Err(self.outside_choice()),
        }
        Ok(())
    }

    pub(super) fn outside_choice(&self) -> PgError {
        let setting = &self.session.rules.tenant_setting;
        denied("this statement was sent with a choice of tenant that does not apply to it")
            .with_hint(format!("Set {setting} first, and send work for another tenant separately."))
    }
}
