//! Asks the server, when a transaction is over, what it left in the session.
//!
//! Asking is exact where tracking is not: rollbacks, savepoints and the spelling of values are the server's.

use std::collections::{BTreeMap, BTreeSet};

use super::choice::Choice;
use super::context::Portal;
use super::ledger::{Fate, Note};
use super::link::Link;
use super::own::Own;
use super::profile::{Profile, lookup};
use super::{Binding, Pin};
use crate::protocol::seal;
use crate::protocol::statement::{Hold, LIMITS_SETTING, Scope};
use crate::protocol::wire::{PgError, Setting, Severity, SqlState, read};

/// How many settings, and how many bytes of them, follow a client. More pin it.
const MAX_SETTINGS: usize = 256;
const MAX_SETTINGS_BYTES: usize = 64 * 1024;
/// How many are kept track of for a client that is pinned, so that it is seen when they are gone.
const MAX_TRACKED: usize = 4096;
const MAX_TRACKED_BYTES: usize = 1024 * 1024;
const MAX_NAME: usize = 255;

/// Settings that end with the transaction, or that the pooler manages.
const NOT_CARRIED: [&str; 7] = [
    "transaction_isolation",
    "transaction_read_only",
    "transaction_deferrable",
    "seed",
    "session_authorization",
    seal::SETTING,
    LIMITS_SETTING,
];

/// In the order of the columns of [`Own::ShowHolds`], those that can hold rows first.
const HOLDS: [Hold; 5] = [Hold::TempTable, Hold::Cursor, Hold::AdvisoryLock, Hold::Prepared, Hold::Listen];

/// What there is to ask, and the answers so far.
#[derive(Default)]
pub(super) struct Probe {
    /// Settings that were set by name.
    named: BTreeSet<String>,
    /// Any setting may have changed.
    all: bool,
    /// Some were changed in ways that even `all` does not find.
    opaque: bool,
    /// A setting was changed for this transaction.
    local: bool,
    pub(super) holds: bool,
    /// A statement may not have run, or was rolled back, so a setting that it names may not be the client's.
    doubtful: bool,
    has_reset: bool,
    /// A statement that seeds `random()` is on its way.
    seeding: bool,
    /// A service login set its tenant for the session.
    tenant: Option<TenantChange>,
    found: BTreeMap<String, String>,
    found_bytes: usize,
    /// A value was too long to keep, and is found as empty.
    oversized: bool,
    hold: Option<Hold>,
    pub(super) failed: bool,
    pub(super) sent: bool,
    repeated: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum TenantChange {
    Chosen,
    Cleared,
}

impl Probe {
    pub(super) fn touch(&mut self, name: &str, scope: Scope) {
        if scope == Scope::Transaction {
            self.local |= !name.contains('.') && !name.ends_with("_timeout");
        } else if self.named.len() < MAX_TRACKED && name.len() <= MAX_NAME {
            self.named.insert(name.to_owned());
        } else {
            self.suspect_everything();
        }
    }

    pub(super) fn reset(&mut self, name: Option<&str>, scope: Scope, clears_tenant: bool) {
        self.all |= scope == Scope::Session;
        self.has_reset |= scope == Scope::Session;
        self.local |= scope == Scope::Transaction;
        if clears_tenant && scope == Scope::Session {
            self.touch_tenant(true);
        }
        if let Some(name) = name.filter(|name| name.contains('.')) {
            self.touch(name, scope);
        }
    }

    pub(super) fn doubt(&mut self) {
        self.doubtful = true;
    }

    pub(super) fn statement_failed(&mut self) {
        (self.doubtful, self.seeding) = (true, false);
    }

    pub(super) fn seed(&mut self) {
        (self.seeding, self.holds) = (true, true);
    }

    /// Whether a statement that has just succeeded may have seeded `random()`.
    pub(super) fn has_seeded(&self) -> bool {
        self.seeding
    }

    pub(super) fn suspect_settings(&mut self) {
        self.all = true;
    }

    pub(super) fn suspect_everything(&mut self) {
        (self.all, self.opaque, self.holds) = (true, true, true);
    }

    /// Forgets that the questions were put, the first time that it is called.
    pub(super) fn ask_again(&mut self) {
        if self.sent && !std::mem::replace(&mut self.repeated, true) {
            (self.sent, self.failed) = (false, false);
        }
    }

    pub(super) fn touch_tenant(&mut self, cleared: bool) {
        self.tenant =
            self.tenant.max(Some(if cleared { TenantChange::Cleared } else { TenantChange::Chosen }));
    }

    pub(super) fn settings_in_flux(&self) -> bool {
        self.local || self.all || !self.named.is_empty()
    }

    pub(super) fn is_due(&self) -> bool {
        self.all || self.holds || self.tenant.is_some() || !self.named.is_empty()
    }

    pub(super) fn take_row(&mut self, row: &[u8], note: &Note) {
        let mut columns = read::columns(row);
        if matches!(note, Note::Holds) {
            self.hold =
                HOLDS.into_iter().zip(columns).find(|(_, held)| *held == Some(&[1])).map(|(hold, _)| hold);
        } else if let Some(Some(name)) = columns.next() {
            let name = String::from_utf8_lossy(name).to_ascii_lowercase();
            let value = match columns.next() {
                Some(None) => return drop(self.found.remove(&name)),
                // A long row arrives without its end.
                value => value.flatten().filter(|value| self.found_bytes + value.len() <= MAX_TRACKED_BYTES),
            };
            self.oversized |= value.is_none();
            let value = String::from_utf8_lossy(value.unwrap_or_default()).into_owned();
            self.found_bytes += value.len();
            self.found.insert(name, value);
        }
    }
}

fn can_follow(settings: &[Setting]) -> bool {
    let bytes: usize = settings.iter().map(|(name, value)| name.len() + value.len()).sum();
    settings.len() <= MAX_SETTINGS && bytes <= MAX_SETTINGS_BYTES
}

impl Link<'_> {
    pub(super) fn send_probe(&mut self) {
        self.close_strays(Fate::Probe);
        let probe = &mut self.server.exchange.probe;
        probe.sent = true;
        if self.session.pin == Some(Pin::Settings) {
            (probe.all, probe.holds) = (true, true);
        }
        probe.all |= probe.doubtful && !probe.named.is_empty();
        let (all, holds, mut names) = (probe.all, probe.holds, probe.named.clone());
        if all {
            // The list of all settings has neither the role nor custom ones.
            let carried = self.server.profile.iter().flat_map(|profile| &*profile.settings);
            names.extend(carried.map(|setting| setting.0.clone()));
            names.retain(|name| name.contains('.'));
            names.insert("role".to_owned());
        }
        if probe.tenant.is_some() {
            names.insert(self.session.rules.tenant_setting.to_string());
        }
        for name in names {
            self.run_own(Own::Show, &[name.as_bytes()], Portal::Unnamed, Fate::Probe, Note::None);
        }
        if all {
            self.run_own(Own::ShowChanged, &[], Portal::Unnamed, Fate::Probe, Note::None);
        }
        if holds {
            self.run_own(Own::ShowHolds, &[], Portal::Unnamed, Fate::Probe, Note::Holds);
        }
        self.sync(Fate::Probe);
    }

    /// Makes the server's answers the session's.
    pub(super) fn conclude_probe(&mut self) {
        let probe = std::mem::take(&mut self.server.exchange.probe);
        let Some(profile) = self.server.profile.clone() else { return };
        if probe.failed {
            if probe.tenant.is_some() {
                self.session.choice = Choice::Refused;
            }
            // The server has the truth, so the client stays with it, and it is asked again next time.
            return self.pin_to(Some(Pin::Unknown));
        }
        if let Some(change) = probe.tenant {
            self.adopt_choice(
                probe.found.get(&*self.session.rules.tenant_setting).map_or("", |id| id),
                change,
            );
        }
        let (settings, was_crowded) =
            (self.merged(&probe, &profile), self.session.pin == Some(Pin::Settings));
        if probe.oversized || !can_follow(&settings) {
            self.pin_to(Some(Pin::Settings));
            if self.session.pin.is_none() {
                return;
            }
        } else if probe.holds {
            self.pin_to(probe.hold.or(self.session.is_seeded.then_some(Hold::Seed)).map(Pin::Holds));
        }
        if probe.has_reset {
            self.session.settings.reset_hidden(&profile.context);
        }
        self.session.settings.adopt(&profile.context, settings);
        if self.session.choice.id().is_none() && probe.tenant.is_some() {
            self.session.settings.drop_overrides();
        }
        let profile = Profile { settings: self.session.settings.under(&profile.context), ..profile };
        self.server.scope = profile.plan_scope(self.server.plans_leak);
        self.server.profile = Some(profile);
        let trusted = self.server.applied.is_some()
            && probe.tenant.is_none()
            && (!probe.opaque && !was_crowded || self.session.pin.is_some());
        self.server.applied = self.server.profile.clone().filter(|_| trusted);
    }

    fn merged(&self, probe: &Probe, profile: &Profile) -> Vec<Setting> {
        let (tenant, carried) = (&profile.context.settings, &profile.settings);
        let is_clients = |(name, value): &Setting| {
            let managed =
                self.session.binding != Binding::Free && self.session.is_tenant_setting(name.as_bytes());
            // The tenant's settings are in the session too, spelt as the server likes.
            let is_tenants = lookup(tenant, name).is_some_and(|given| {
                given == value || !probe.named.contains(name) && lookup(carried, name).is_none()
            });
            // `none` is a choice too where the server role has a default role.
            let was_set = probe.opaque || probe.named.contains(name) || lookup(carried, name).is_some();
            let is_default = name == "role" && value == "none" && !was_set;
            !(managed || is_tenants || is_default || NOT_CARRIED.contains(&name.as_str()))
        };
        let unasked = carried.iter().filter(|setting| !probe.all && !probe.named.contains(&setting.0));
        let found = probe.found.clone().into_iter().filter(is_clients);
        let mut settings: Vec<Setting> = unasked.cloned().chain(found).collect();
        // A custom setting that was reset lives on as empty, which is not worth a pin.
        if !probe.oversized && !can_follow(&settings) {
            settings.retain(|(name, value)| {
                !value.is_empty() || !name.contains('.') || lookup(tenant, name).is_some()
            });
        }
        settings.sort();
        settings.truncate(MAX_TRACKED);
        settings
    }

    /// Only an id that was checked on its way in is taken.
    fn adopt_choice(&mut self, id: &str, change: TenantChange) {
        if self.session.choice == Choice::Refused || self.session.choice.id() == Some(id) {
            return;
        }
        if id.is_empty() && change == TenantChange::Cleared {
            self.session.choice = Choice::Nobody;
        } else if !id.is_empty() && self.context().is_some_and(|context| *context.id == *id) {
            self.session.choice = Choice::Tenant(id.into());
            self.session.settings.drop_overrides();
        }
    }

    fn pin_to(&mut self, pin: Option<Pin>) {
        self.session.pin = pin;
        if let Some(pin) = pin.filter(|_| self.context().is_some_and(|context| !context.may_pin)) {
            let message =
                format!("your tier does not allow session state, so this was discarded: {}", pin.describe());
            PgError::new(SqlState::FEATURE_NOT_SUPPORTED, message)
                .write(Severity::Warning, &mut self.out.to_client);
            (self.session.pin, self.session.is_seeded, self.server.condemned) = (None, false, true);
        }
    }
}
