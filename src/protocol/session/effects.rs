//! Judges what a statement would do to the session, and notes what to ask the server afterwards.

use std::borrow::Cow;

use super::choice::{Choice, Intended, Intent};
use super::context::Portal;
use super::ledger::Fate;
use super::link::Link;
use super::profile::lookup;
use super::settings::selects_data;
use super::{Binding, Session};
use crate::protocol::seal;
use crate::protocol::statement::{
    Class, Effect, LIMITS_SETTING, Located, MAX_EFFECTS, Operand, Purpose, Scan, Scope, Verb,
};
use crate::protocol::wire::{PgError, SqlState, read};

/// Each may grow into a block that puts back all startup settings.
const MAX_RESETS: usize = 256;

/// The parameters of a Bind, or none for a Query.
#[derive(Clone, Copy, Default)]
pub(super) struct Arguments<'a> {
    /// What follows the names in the Bind.
    pub(super) bound: &'a [u8],
    /// The count and ids of the parameter types.
    pub(super) types: &'a [u8],
}

impl<'a> Arguments<'a> {
    /// An operand as text. NULL reads as empty.
    pub(super) fn resolve(self, operand: &'a Operand) -> Option<Cow<'a, [u8]>> {
        let number = match operand {
            Operand::Constant(text) => return Some(text.into()),
            Operand::Parameter(number) => *number,
            Operand::Computed => return None,
        };
        let Some(value) = read::parameter(self.bound, number)? else { return Some(Cow::Borrowed(b"")) };
        if !read::is_binary(self.bound, number) {
            return Some(value.into());
        }
        let mut types = read::Reader(self.types.get(2 + 4 * usize::from(number - 1)..).unwrap_or_default());
        let text = match (types.i32(), value.len()) {
            (Some(21), 2) => i16::from_be_bytes(value.try_into().ok()?).to_string(),
            (Some(23), 4) => i32::from_be_bytes(value.try_into().ok()?).to_string(),
            (Some(20), 8) => i64::from_be_bytes(value.try_into().ok()?).to_string(),
            (Some(2950), 16) => {
                [0..4, 4..6, 6..8, 8..10, 10..16].map(|part| hex::encode(&value[part])).join("-")
            }
            _ => return Some(value.into()),
        };
        Some(text.into_bytes().into())
    }
}

pub(super) enum Verdict {
    Pass,
    /// The statement that starts at this byte is refused.
    Refuse(usize, PgError),
    /// A service login chose a tenant that is not this server's.
    Switch(Box<str>),
}

/// What the statements of a text have done up to the one that is being vetted.
struct Walk {
    has_tenant: bool,
    intent: Intent,
    resets: usize,
}

pub(super) fn denied(message: impl Into<String>) -> PgError {
    PgError::new(SqlState::INSUFFICIENT_PRIVILEGE, message)
}

fn too_many(limit: usize, what: &str) -> PgError {
    PgError::new(SqlState::PROGRAM_LIMIT_EXCEEDED, format!("one query may have at most {limit} {what}"))
}

impl Session {
    pub(super) fn is_tenant_setting(&self, name: &[u8]) -> bool {
        name.eq_ignore_ascii_case(self.rules.tenant_setting.as_bytes())
    }

    /// The first tenant that these effects choose.
    pub(super) fn choice<'a>(&self, scan: &'a Scan, arguments: Arguments<'a>) -> Option<Cow<'a, [u8]>> {
        scan.effects.iter().find_map(|located| match &located.effect {
            Effect::Set { name, value, .. } if self.is_tenant_setting(&arguments.resolve(name)?) => {
                arguments.resolve(value).filter(|id| !id.is_empty())
            }
            _ => None,
        })
    }
}

impl Link<'_> {
    /// Judges a text before it is sent. What it notes only makes the pooler ask more, so it does no harm if
    /// the statement never runs.
    pub(super) fn vet(&mut self, scan: &Scan, arguments: Arguments<'_>) -> Verdict {
        let exchange = &self.server.exchange;
        let mut walk = Walk { has_tenant: exchange.has_tenant, intent: exchange.intent, resets: 0 };
        let mut effects = scan.effects.iter().peekable();
        for (index, part) in scan.parts().enumerate() {
            while let Some(located) = effects.next_if(|located| located.index == index) {
                match self.vet_effect(&located.effect, arguments, &mut walk) {
                    Ok(None) => {}
                    Ok(Some(id)) => return Verdict::Switch(id),
                    Err(refusal) => return Verdict::Refuse(part.span.start, refusal),
                }
                // A `set_config` in a query runs once for each row, and there may be none.
                if matches!(located.effect, Effect::Set { .. }) && part.purpose != Purpose::Setup {
                    self.server.exchange.probe.doubt();
                }
            }
            if let Err(refusal) = self.vet_purpose(part.purpose, &mut walk.intent) {
                return Verdict::Refuse(part.span.start, refusal);
            }
        }
        (self.server.exchange.has_tenant, self.server.exchange.intent) = (walk.has_tenant, walk.intent);
        Verdict::Pass
    }

    /// Returns the tenant to switch to, if there is one.
    fn vet_effect(
        &mut self,
        effect: &Effect,
        arguments: Arguments<'_>,
        walk: &mut Walk,
    ) -> Result<Option<Box<str>>, PgError> {
        let (session, probe) = (&*self.session, &mut self.server.exchange.probe);
        match effect {
            Effect::Set { name, value, scope } => match arguments.resolve(name) {
                Some(name) if session.is_tenant_setting(&name) && session.binding != Binding::Free => {
                    return self.vet_choice(arguments.resolve(value).as_deref(), *scope, walk);
                }
                Some(name) => {
                    self.vet_setting(&String::from_utf8_lossy(&name).to_ascii_lowercase(), *scope, walk)?
                }
                None => probe.suspect_everything(),
            },
            Effect::Reset { name, scope, .. } => {
                walk.resets += 1;
                if walk.resets > MAX_RESETS {
                    return Err(too_many(MAX_RESETS, "RESET statements"));
                }
                let clears_tenant = session.binding == Binding::Service
                    && name.as_ref().is_none_or(|name| session.is_tenant_setting(name.as_bytes()));
                probe.reset(name.as_deref(), *scope, clears_tenant);
                if clears_tenant {
                    self.accept_choice(Intended::Nobody, *scope, walk);
                }
            }
            Effect::Seeds => probe.seed(),
            Effect::Holds(hold) => {
                probe.holds = true;
                if self.context().is_some_and(|context| !context.may_pin) {
                    let message =
                        format!("your tier does not allow session state such as this: {}", hold.describe());
                    return Err(PgError::new(SqlState::FEATURE_NOT_SUPPORTED, message));
                }
            }
            Effect::MayHold => probe.holds = true,
            Effect::MayFree => probe.holds |= session.pin.is_some(),
            // What SQL's PREPARE made was not scanned as it now runs.
            Effect::Names(Verb::Execute, _) if session.pin.is_some() => probe.suspect_settings(),
            Effect::TooMany => return Err(too_many(MAX_EFFECTS, "settings and statement names")),
            Effect::Opaque => probe.suspect_everything(),
            Effect::Names(..) | Effect::DeallocatesAll | Effect::DiscardsAll | Effect::ReadsLimits => {}
        }
        Ok(None)
    }

    fn vet_setting(&mut self, name: &str, scope: Scope, walk: &Walk) -> Result<(), PgError> {
        let is_tenants = || self.context().is_some_and(|context| lookup(&context.settings, name).is_some());
        match name {
            seal::SETTING => return Err(denied(format!("only the pooler sets {name}"))),
            "seed" => self.server.exchange.probe.seed(),
            // The server has the chosen tenant's value already, and the choice would not put it back.
            _ if selects_data(name)
                && scope == Scope::Session
                && walk.intent.now() != Intended::ServersTenant
                && is_tenants() =>
            {
                return Err(self.outside_choice());
            }
            _ => self.server.exchange.probe.touch(name, scope),
        }
        Ok(())
    }

    fn accept_choice(&mut self, intended: Intended, scope: Scope, walk: &mut Walk) {
        walk.intent.set(intended, scope);
        if self.session.choice == Choice::Refused {
            self.session.choice = Choice::Nobody;
        }
    }

    /// Returns the tenant to switch to, if there is one.
    fn vet_choice(
        &mut self,
        id: Option<&[u8]>,
        scope: Scope,
        walk: &mut Walk,
    ) -> Result<Option<Box<str>>, PgError> {
        let setting = &self.session.rules.tenant_setting;
        let Some(id) = id else {
            return Err(denied(format!(
                "{setting} must be set to a constant or a parameter, so that it can be checked"
            )));
        };
        let is_current = self.context().is_some_and(|context| context.id.as_bytes() == id);
        if self.session.binding == Binding::Fixed {
            return if is_current {
                Ok(None)
            } else {
                Err(denied(format!("this login cannot set {setting} to another tenant")))
            };
        }
        if !id.is_empty() && !is_current {
            // A server that is some tenant's goes to another only by way of a reset.
            let is_taken =
                self.server.has_run() && self.context().is_some_and(|context| !context.id.is_empty());
            let id = String::from_utf8_lossy(id);
            if walk.has_tenant || is_taken || self.server.has_run() && self.changes_tenant(&id) {
                return Err(denied("a transaction has one tenant, and this one has chosen already"));
            }
            return Ok(Some(id.into()));
        }
        walk.has_tenant |= !id.is_empty();
        self.accept_choice(
            if id.is_empty() { Intended::Nobody } else { Intended::ServersTenant },
            scope,
            walk,
        );
        if scope == Scope::Session {
            self.server.exchange.probe.touch_tenant(id.is_empty());
        }
        Ok(None)
    }

    /// Sends what a vetted text needs ahead of it. `portal` is given for a Bind.
    pub(super) fn provide(&mut self, scan: &Scan, portal: Option<Portal>) {
        self.enter_context(scan.class, portal);
        let sets_tenant = |located: &Located| match &located.effect {
            Effect::Set { name: Operand::Constant(name), .. } => self.session.is_tenant_setting(name),
            effect => matches!(effect, Effect::Set { .. }),
        };
        if self.server.exchange.retargeted && scan.effects.iter().any(sets_tenant) {
            self.back_late_choice();
        }
        let exchange = &mut self.server.exchange;
        exchange.may_commit_write |= scan.may_commit_write(exchange.in_block);
        // The client's own choice stands from here on.
        exchange.in_context |= exchange.has_tenant;
        let reads = !matches!(scan.class, Class::Begin(_) | Class::SetLocal | Class::End(_) | Class::Control);
        exchange.has_tenant |=
            reads && self.server.profile.as_ref().is_some_and(|profile| !profile.id().is_empty());
        for located in &scan.effects {
            match &located.effect {
                Effect::ReadsLimits => self.provide_limits(scan.class, portal),
                // DEALLOCATE and PREPARE look the name up when they are executed, and EXECUTE when it is bound.
                Effect::Names(verb, name) if portal.is_none() || *verb == Verb::Execute => {
                    self.lend(*verb, name)
                }
                _ => {}
            }
        }
    }

    fn provide_limits(&mut self, class: Class, portal: Option<Portal>) {
        let limits = self.host.limits();
        let class =
            if class == Class::Mixed && self.server.exchange.in_block { Class::Utility } else { class };
        self.ahead_of(class, portal, |link, scope, portal| {
            link.set(LIMITS_SETTING, &limits, scope, portal, Fate::Swallow)
        });
    }
}
