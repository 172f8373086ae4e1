//! What to ask the server, when a transaction is over, about what it left in the session.
//!
//! Asking is exact where tracking is not: rollbacks, savepoints and the spelling of values are the server's.

use std::collections::{BTreeMap, BTreeSet};

use crate::protocol::session::reported::Reported;
use crate::protocol::session::rules::Channel;
use crate::protocol::statement::{PinReason, Scope};
use crate::protocol::wire::read;

/// How many settings, and how many bytes of their values, are kept track of.
const MAX_TRACKED: usize = 4096;
const MAX_TRACKED_BYTES: usize = 1024 * 1024;
const MAX_GUESSED: usize = 1024;
const MAX_NAME: usize = 255;

/// In the order of the columns of `InternalStatement::ShowPins`, those that can hold rows first.
const PINS: [PinReason; 4] =
    [PinReason::TempTable, PinReason::Cursor, PinReason::AdvisoryLock, PinReason::Prepared];

#[derive(Default)]
pub struct Probe {
    findings: Findings,
    progress: Attempt,
    /// A setting was changed for this transaction.
    has_local: bool,
    /// A statement may not have run, or was rolled back, so a setting that it names may not be the client's.
    is_doubtful: bool,
    /// A statement is on its way that pins the client for this reason, which the server cannot be asked about.
    unseen_pin: Option<PinReason>,
    /// The parameters as the client knew them when the transaction began, until they have been compared.
    reported_before: Option<Reported>,
    found_bytes: usize,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Attempt {
    #[default]
    NotSent,
    First,
    /// The first met a statement that the server had lost.
    SecondDue,
    Second,
}

/// The questions, and the answers so far.
#[derive(Default)]
pub struct Findings {
    /// Settings that were set by name.
    pub named: BTreeSet<String>,
    /// Custom settings that code may have set.
    pub guessed: BTreeSet<String>,
    pub extent: Extent,
    pub has_reset: bool,
    /// The last that may have happened to a setting with a computed name was RESET ALL.
    pub has_reset_all: bool,
    /// Whether to ask for what pins the client, and for the channels that it listens on.
    pub asks_pins: bool,
    pub counts_transactions: bool,
    pub channels: Vec<Channel>,
    /// A service login set its tenant for the session.
    pub tenant: Option<TenantChange>,
    pub values: BTreeMap<String, String>,
    /// A value was too long to keep, and is given as empty.
    pub is_oversized: bool,
    /// Those of the values that take a privilege to set.
    pub privileged: Vec<String>,
    pub pin: Option<PinReason>,
    pub has_failed: bool,
}

/// Which settings may have changed.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Extent {
    #[default]
    Named,
    /// Any that PostgreSQL lists.
    Listed,
    /// The same, by code whose statements we did not see.
    ByCode,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum TenantChange {
    Unseen,
    Chosen,
    Cleared,
}

impl Findings {
    pub fn covers_all(&self) -> bool {
        self.extent >= Extent::Listed
    }

    pub fn covers_code(&self) -> bool {
        self.extent >= Extent::ByCode
    }
}

impl Probe {
    pub fn new(reported: Reported) -> Self {
        Self { reported_before: Some(reported), ..Self::default() }
    }

    pub fn take_reported_before(&mut self) -> Option<Reported> {
        self.reported_before.take()
    }

    pub fn touch(&mut self, name: &str, scope: Scope) {
        if scope == Scope::Transaction {
            self.has_local |= !name.contains('.') && !name.ends_with("_timeout");
        } else if self.findings.named.len() < MAX_TRACKED && name.len() <= MAX_NAME {
            self.findings.named.insert(name.to_owned());
        } else {
            self.suspect_everything();
        }
    }

    pub fn guess(&mut self, name: &str) {
        if self.findings.guessed.len() < MAX_GUESSED && name.len() <= MAX_NAME {
            self.findings.guessed.insert(name.to_owned());
        }
    }

    pub fn touch_tenant(&mut self, change: TenantChange) {
        self.findings.tenant = self.findings.tenant.max(Some(change));
    }

    /// No name means all.
    pub fn reset(&mut self, name: Option<&str>, scope: Scope) {
        self.has_local |= scope == Scope::Transaction;
        if scope == Scope::Session {
            self.findings.has_reset = true;
            self.findings.has_reset_all |= name.is_none();
            self.suspect_settings();
        }
        name.filter(|name| name.contains('.')).inspect(|name| self.touch(name, scope));
    }

    pub fn doubt(&mut self) {
        self.is_doubtful = true;
    }

    pub fn statement_failed(&mut self) {
        (self.is_doubtful, self.unseen_pin, self.findings.has_reset_all) = (true, None, false);
    }

    pub fn pin_for(&mut self, reason: PinReason) {
        (self.unseen_pin, self.findings.asks_pins, self.findings.has_reset_all) = (Some(reason), true, false);
    }

    /// What a statement that has just succeeded may have pinned the client for.
    pub fn unseen_pin(&self) -> Option<PinReason> {
        self.unseen_pin
    }

    pub fn count_transactions(&mut self) {
        self.findings.counts_transactions = true;
    }

    pub fn suspect_pins(&mut self) {
        self.findings.asks_pins = true;
    }

    pub fn suspect_settings(&mut self) {
        self.findings.extent = self.findings.extent.max(Extent::Listed);
    }

    pub fn suspect_code(&mut self) {
        self.findings.extent = self.findings.extent.max(Extent::ByCode);
    }

    pub fn suspect_everything(&mut self) {
        (self.findings.extent, self.findings.asks_pins) = (Extent::ByCode, true);
    }

    pub fn settings_in_flux(&self) -> bool {
        self.has_local || self.findings.covers_all() || !self.findings.named.is_empty()
    }

    /// The questions, if there are any that have not been sent. The caller must send them.
    /// `recounts` widens any questions to all that could end a pin for too many settings.
    pub fn take_due(&mut self, recounts: bool) -> Option<&Findings> {
        let Findings { named, asks_pins, counts_transactions, tenant, .. } = &self.findings;
        let has_questions = self.findings.covers_all()
            || *asks_pins
            || *counts_transactions
            || tenant.is_some()
            || !named.is_empty();
        self.progress = match self.progress {
            Attempt::NotSent if has_questions => Attempt::First,
            Attempt::SecondDue => Attempt::Second,
            _ => return None,
        };
        if recounts {
            self.suspect_code();
        } else if self.is_doubtful && !named.is_empty() {
            self.suspect_settings();
        }
        self.findings.asks_pins |= recounts;
        Some(&self.findings)
    }

    /// The answers, if questions were sent.
    pub fn take_findings(&mut self) -> Option<Findings> {
        (self.progress != Attempt::NotSent).then(|| std::mem::take(self).findings)
    }

    pub fn fail(&mut self) {
        self.findings.has_failed = true;
    }

    /// Has the questions sent a second time, but no third.
    pub fn ask_again(&mut self) {
        if self.progress == Attempt::First {
            (self.progress, self.findings.has_failed) = (Attempt::SecondDue, false);
        }
    }

    pub fn take_pins(&mut self, row: &[u8]) {
        let mut answers = PINS.into_iter().zip(read::columns(row));
        self.findings.pin = answers.find(|(_, is_held)| *is_held == Some(&[1])).map(|(pin, _)| pin);
    }

    pub fn take_channel(&mut self, row: &[u8]) {
        self.findings.channels.extend(read::columns(row).flatten().map(Channel::from));
    }

    pub fn take_setting(&mut self, row: &[u8]) {
        let mut columns = read::columns(row);
        let Some(Some(name)) = columns.next() else { return };
        let name = String::from_utf8_lossy(name).to_ascii_lowercase();
        let value = match columns.next() {
            Some(None) => return drop(self.findings.values.remove(&name)),
            // A long row arrives without its end.
            value => value.flatten().filter(|value| self.found_bytes + value.len() <= MAX_TRACKED_BYTES),
        };
        self.findings.is_oversized |= value.is_none();
        let value = String::from_utf8_lossy(value.unwrap_or_default()).into_owned();
        self.found_bytes += value.len();
        if columns.next() == Some(Some(&[1])) {
            self.findings.privileged.push(name.clone());
        }
        self.findings.values.insert(name, value);
    }
}
