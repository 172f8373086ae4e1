//! Judges what a statement would do to the session, and notes what to ask the server afterwards.

use super::joined::{Link, denied};
use super::preludes::{Prelude, Preludes};
use crate::protocol::model::Reach;
use crate::protocol::seal;
use crate::protocol::session::analysis::Analysis;
use crate::protocol::session::client::selects_data;
use crate::protocol::session::frontend::Request;
use crate::protocol::session::parsed::Arguments;
use crate::protocol::session::pipeline::Disposition;
use crate::protocol::session::rules::{Binding, Checkout, Context, lookup};
use crate::protocol::session::server::Portal;
use crate::protocol::session::transaction::{ContextState, Intended, TenantChange, TenantTracker};
use crate::protocol::statement::{
    Class, Effect, Ending, LIMITS_SETTING, Located, MAX_EFFECTS, MAX_STATEMENTS, Operand, PinReason, Purpose,
    Scope, Verb,
};
use crate::protocol::wire::{PgError, SqlState};

/// Each may grow into a block that puts back all startup settings.
const MAX_RESETS: usize = 256;

pub(super) enum Verdict {
    Pass,
    /// The statement that starts at this byte is refused.
    Refuse(usize, PgError),
    /// A service login chose a tenant that is not this server's.
    Switch(Box<str>),
}

/// The tenant to switch to, if there is one.
type Vetted = Result<Option<Box<str>>, PgError>;

fn too_many(limit: usize, what: &str) -> PgError {
    PgError::new(SqlState::PROGRAM_LIMIT_EXCEEDED, format!("one query may have at most {limit} {what}"))
}

impl Link<'_> {
    /// Judges a text before it is sent. What it notes only makes the pooler ask more, so it does no harm if
    /// the statement never runs.
    pub(super) fn vet(
        &mut self,
        sql: &[u8],
        analysis: &Analysis,
        arguments: Arguments<'_>,
    ) -> (Verdict, Preludes) {
        let (scan, mut preludes, mut resets) = (&analysis.scan, Preludes::new(), 0);
        self.session.work += scan.effects.len();
        let (mut tenant, mut effects) = (self.server.transaction.tenant, scan.effects.iter().peekable());
        for (index, part) in scan.parts().enumerate() {
            let mut vet_part = || {
                self.vet_purpose(part.purpose, tenant.now())?;
                if tenant.is_cleared() && part.purpose == Purpose::Work {
                    preludes.push((index, Prelude::RestoreTenant));
                }
                if tenant.is_in_doubt() && part.takes_snapshot() {
                    preludes.push((index, Prelude::CheckTenant(tenant.now())));
                }
                let (text, mut executed) = (&sql[part.span.clone()], None);
                while let Some(Located { effect, .. }) = effects.next_if(|located| located.index == index) {
                    resets += usize::from(matches!(effect, Effect::Reset { .. }));
                    if resets > MAX_RESETS {
                        return Err(too_many(MAX_RESETS, "RESET statements"));
                    }
                    if let Some(id) = self.vet_effect(effect, part.purpose, arguments, &mut tenant)? {
                        return Ok(Some(id));
                    }
                    executed = executed.or(self.follow_prepared(effect, text)?);
                }
                let mut reach = self.classifier().reach(sql, analysis, part);
                executed.inspect(|name| self.add_prepared(&mut reach, name));
                self.vet_rows(&reach, tenant.now(), (text, arguments))?;
                if let Some(check) = self.check_after(&reach, tenant.now()) {
                    let fits_query = self.takes_addition(scan.class, &reach, executed.is_some());
                    preludes.push((index, Prelude::CheckAfter { check, fits_query }));
                }
                preludes.extend(
                    self.server.setup.has_unfit_plans(&reach).then_some((index, Prelude::DiscardPlans)),
                );
                self.follow_rollback(part, text);
                self.note_sequences(&reach, sql, analysis, part);
                self.vet_replica(reach.may_lock() || reach.may_hold())?;
                let inputs = [text, arguments.bound];
                preludes.extend(
                    self.note_notify(&reach, inputs, tenant).map(|it| (index, Prelude::MarkSender(it))),
                );
                if reach.may_end_transaction() && scan.class == Class::Utility {
                    preludes.push((index, Prelude::CountTransactions));
                }
                self.note_reach(&reach, part.purpose, inputs, &mut tenant);
                Ok(None)
            };
            match (vet_part(), part.purpose) {
                (Ok(None), Purpose::End(ending)) => {
                    tenant.end(ending);
                    if ending == Ending::Rollback {
                        self.server.transaction.count.expect_rollback();
                    }
                }
                (Ok(None), Purpose::Savepoint | Purpose::Setup)
                    if part.class == Class::Control && self.session.binding == Binding::Service =>
                {
                    self.server.transaction.savepoints.follow(
                        &sql[part.span.clone()],
                        analysis.dialect,
                        &mut tenant,
                    )
                }
                (Ok(None), _) => {}
                (Ok(Some(id)), _) => return (Verdict::Switch(id), preludes),
                (Err(refusal), _) => {
                    // The statements before it still run.
                    if tenant.is_in_doubt() {
                        self.server.transaction.tenant.doubt();
                    }
                    return (Verdict::Refuse(part.span.start, refusal), preludes);
                }
            }
        }
        self.server.transaction.tenant = tenant;
        (Verdict::Pass, preludes)
    }

    /// Judges work that comes with no text: a FunctionCall, or the statement that SQL's PREPARE gave this `name`.
    pub(super) fn vet_unseen(&mut self, name: &[u8], arguments: Arguments<'_>) -> (Verdict, Preludes) {
        let mut tenant = self.server.transaction.tenant;
        let mut preludes =
            Vec::from_iter(tenant.is_in_doubt().then_some((0, Prelude::CheckTenant(tenant.now()))));
        let mut reach = self.schema.model.suspect(Reach::default());
        self.add_prepared(&mut reach, name);
        let vetted = self.vet_purpose(Purpose::Work, tenant.now());
        if let Err(refusal) = vetted.and_then(|()| self.vet_rows(&reach, tenant.now(), (b"", arguments))) {
            return (Verdict::Refuse(0, refusal), preludes);
        }
        let check = self.check_after(&reach, tenant.now());
        preludes.extend(check.map(|check| (0, Prelude::CheckAfter { check, fits_query: false })));
        self.note_unseen_sequences();
        preludes.extend(self.note_notify(&reach, [b""; 2], tenant).map(|it| (0, Prelude::MarkSender(it))));
        self.note_reach(&reach, Purpose::Work, [b""; 2], &mut tenant);
        self.server.transaction.tenant = tenant;
        (Verdict::Pass, preludes)
    }

    /// Refuses work that would run as, or in the schema of, a tenant that the client does not mean. That includes
    /// work with a choice inside, which runs once for each row and so perhaps never, and a SAVEPOINT, a rollback to
    /// which would undo a later choice but not what the handover has set for it.
    fn vet_purpose(&self, purpose: Purpose, intended: Intended) -> Result<(), PgError> {
        match intended {
            _ if matches!(purpose, Purpose::Setup | Purpose::End(_)) => Ok(()),
            Intended::Refused if purpose == Purpose::Savepoint => Ok(()),
            Intended::ServersTenant => Ok(()),
            Intended::Nobody if self.context().is_none_or(|context| context.is_like_no_tenant) => Ok(()),
            Intended::Nobody | Intended::AnotherTenant => Err(self.outside_choice()),
            Intended::Refused => {
                Err(denied("the last change of tenant was refused, so this statement has no tenant")
                    .with_hint(format!("Set {} again, or RESET it.", self.session.rules.tenant_setting)))
            }
        }
    }

    /// A lock on a replica keeps nobody out on the primary, and a client that is pinned there could write no more.
    fn vet_replica(&self, locks_or_pins: bool) -> Result<(), PgError> {
        if !(locks_or_pins && self.server.is_replica()) {
            return Ok(());
        }
        let message =
            "this read-only transaction runs on a replica, where it cannot take a lock or keep session state";
        Err(PgError::new(SqlState::FEATURE_NOT_SUPPORTED, message)
            .with_hint("Do that in its first statement, or in a transaction that is not read-only."))
    }

    fn outside_choice(&self) -> PgError {
        let setting = &self.session.rules.tenant_setting;
        denied("this statement was sent with a choice of tenant that does not apply to it")
            .with_hint(format!("Set {setting} first, and send work for another tenant separately."))
    }

    pub(super) fn note_refused(&mut self, request: Request<'_>, from: usize) {
        self.server.transaction.tenant.refuse(self.session.note_refused(request, from));
    }

    fn vet_effect(
        &mut self,
        effect: &Effect,
        purpose: Purpose,
        arguments: Arguments<'_>,
        tenant: &mut TenantTracker,
    ) -> Vetted {
        let (session, probe) = (&*self.session, &mut self.server.transaction.probe);
        if matches!(effect, Effect::Set { .. }) && purpose != Purpose::Setup {
            probe.doubt();
        }
        match effect {
            Effect::Set { name, value, scope } => match arguments.resolve(name) {
                Some(name) if session.is_tenant_setting(&name) && session.binding != Binding::Free => {
                    return self.vet_choice(arguments.resolve(value).as_deref(), *scope, tenant);
                }
                Some(name) => {
                    let name = String::from_utf8_lossy(&name).to_ascii_lowercase();
                    self.vet_setting(&name, *scope, tenant.now())?;
                    self.follow_setting(&name, arguments.resolve(value).as_deref());
                }
                // The name is a parameter too far into a long Bind.
                None => {
                    probe.pin_for(PinReason::ComputedSetting);
                    tenant.doubt();
                }
            },
            Effect::Reset { name, scope, .. } => {
                probe.reset(name.as_deref(), *scope);
                let clears_tenant =
                    name.as_ref().is_none_or(|name| session.is_tenant_setting(name.as_bytes()));
                if clears_tenant && session.binding == Binding::Service {
                    self.accept_choice(Intended::Nobody, *scope, tenant);
                }
                self.follow_reset(name.as_deref());
            }
            Effect::Pins(reason) => {
                probe.suspect_pins();
                if *reason == PinReason::Prepared {
                    self.server.setup.note_prepare();
                }
                self.vet_replica(true)?;
                if self.context().is_some_and(|context| !context.may_pin) {
                    let message =
                        format!("your tier does not allow session state such as this: {}", reason.describe());
                    return Err(PgError::new(SqlState::FEATURE_NOT_SUPPORTED, message));
                }
            }
            Effect::TooMany => {
                let others = format!("settings and statement names, and {MAX_STATEMENTS} statements");
                return Err(too_many(MAX_EFFECTS, &others));
            }
            Effect::Opaque => probe.suspect_everything(),
            Effect::Listen | Effect::Unlisten(_) => probe.suspect_pins(),
            Effect::Names(..) | Effect::DeallocatesAll | Effect::DiscardsAll | Effect::ReadsLimits => {}
        }
        Ok(None)
    }

    pub(super) fn vet_setting(
        &mut self,
        name: &str,
        scope: Scope,
        intended: Intended,
    ) -> Result<(), PgError> {
        let gives = |context: Option<&Context>| {
            context.is_some_and(|context| lookup(&context.settings, name).is_some())
        };
        // The server has the settings of the coming choice already, so that choice would not replace this one.
        let outlasts_choice = || match intended {
            Intended::ServersTenant => false,
            Intended::AnotherTenant => gives(self.context()) || gives(self.session.last_tenant()),
            Intended::Nobody | Intended::Refused => gives(self.context()),
        };
        match name {
            seal::SETTING => return Err(denied(format!("only the pooler sets {name}"))),
            _ if self.context().and_then(|it| it.claims.as_ref()).is_some_and(|claims| claims.has(name)) => {
                return Err(denied(format!("{name} comes from the token, and cannot be set")));
            }
            "seed" => self.server.transaction.probe.pin_for(PinReason::Seed),
            _ if selects_data(name) && outlasts_choice() => return Err(self.outside_choice()),
            _ => self.server.transaction.probe.touch(name, scope),
        }
        Ok(())
    }

    fn vet_choice(&mut self, id: Option<&[u8]>, scope: Scope, tenant: &mut TenantTracker) -> Vetted {
        let setting = &self.session.rules.tenant_setting;
        let id = id.ok_or_else(|| {
            denied(format!("{setting} must be set to a constant or a parameter, so that it can be checked"))
        })?;
        let servers = self.context().map_or("", |context| &context.id);
        match self.session.binding {
            Binding::Fixed if id == servers.as_bytes() => {}
            // As with RESET, the login's own tenant is what it returns to.
            Binding::Fixed if id.is_empty() => {
                tenant.clear();
                self.server.setup.distrust();
            }
            Binding::Fixed => {
                return Err(denied(format!("this login cannot set {setting} to another tenant")));
            }
            _ if id.is_empty() => self.accept_choice(Intended::Nobody, scope, tenant),
            _ if id == servers.as_bytes() => {
                tenant.settle();
                self.accept_choice(Intended::ServersTenant, scope, tenant);
            }
            _ => {
                // A server that has been some tenant's goes to another only by way of a reset.
                let id = String::from_utf8_lossy(id);
                let was_anothers = self.server.transaction.checkout() == Checkout::Kept
                    && self.session.ran_as_other_than(&id);
                if tenant.is_settled() || self.server.has_run() && (!servers.is_empty() || was_anothers) {
                    return Err(denied("a transaction has one tenant, and this one has chosen already"));
                }
                return Ok(Some(id.into()));
            }
        }
        Ok(None)
    }

    fn accept_choice(&mut self, intended: Intended, scope: Scope, tenant: &mut TenantTracker) {
        tenant.set(intended, scope);
        if scope == Scope::Session {
            let change =
                if intended == Intended::Nobody { TenantChange::Cleared } else { TenantChange::Chosen };
            self.server.transaction.probe.touch_tenant(change);
        }
        self.session.choice_succeeded();
    }

    /// Sends what a vetted text needs ahead of it. `portal` is given for a Bind.
    pub(super) fn provide(&mut self, sql: &[u8], analysis: &Analysis, portal: Option<Portal>) {
        let scan = &analysis.scan;
        if self.classifier().may_commit_write(sql, analysis, self.server.transaction.batch.in_block()) {
            self.server.transaction.batch.note_write();
        }
        self.enter_context(scan.class, portal);
        let sets_tenant = |located: &Located| match &located.effect {
            Effect::Set { name: Operand::Constant(name), .. } => self.session.is_tenant_setting(name),
            effect => matches!(effect, Effect::Set { .. }),
        };
        if self.server.transaction.context() == ContextState::ChosenLate
            && scan.effects.iter().any(sets_tenant)
        {
            self.back_late_choice();
        }
        let transaction = &mut self.server.transaction;
        // The client's own choice stands from here on.
        if transaction.tenant.is_settled() {
            transaction.set_context(ContextState::InPlace);
        }
        let reads = !matches!(scan.class, Class::Begin(_) | Class::SetLocal | Class::End(_) | Class::Control);
        if reads && self.server.setup.profile().is_some_and(|profile| !profile.id().is_empty()) {
            transaction.tenant.settle();
        }
        for located in &scan.effects {
            match &located.effect {
                Effect::ReadsLimits => self.provide_limits(scan.class, portal),
                // DEALLOCATE and PREPARE look the name up when they are executed, and EXECUTE when it is bound.
                Effect::Names(verb, name) if portal.is_none() || *verb == Verb::Execute => {
                    self.preparer().lend(*verb, name)
                }
                _ => {}
            }
        }
    }

    /// The same for work whose text we do not have.
    pub(super) fn provide_for_unseen(&mut self, portal: Option<Portal>) {
        self.enter_context(if portal.is_some() { Class::Plain } else { Class::Utility }, portal);
        if !self.server.transaction.batch.in_block() {
            self.server.transaction.batch.note_write();
        }
    }

    fn provide_limits(&mut self, class: Class, portal: Option<Portal>) {
        let limits = self.limits.limits();
        let class = if class == Class::Mixed && self.server.transaction.batch.in_block() {
            Class::Utility
        } else {
            class
        };
        self.ahead_of(class, portal, |link, scope, portal| {
            link.server.set(LIMITS_SETTING, &limits, scope, portal, Disposition::Swallow)
        });
    }
}
