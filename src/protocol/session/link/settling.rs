//! What happens between the server's ReadyForQuery and the client's.

use super::joined::Link;
use crate::protocol::session::client::Choice;
use crate::protocol::session::internal::InternalStatement::{
    Show, ShowChanged, ShowPins, ShowTransactionNumber,
};
use crate::protocol::session::pipeline::{Disposition, Drained, OnReply, PendingReply, Reply};
use crate::protocol::session::rules::Binding;
use crate::protocol::session::server::Portal;
use crate::protocol::session::setup::Profile;
use crate::protocol::session::transaction::{Findings, Intended, Phase, Probe, TenantChange};
use crate::protocol::statement::PinReason;
use crate::protocol::wire::{PgError, Severity, SqlState, Status, to_client};

impl Link<'_> {
    /// Does whatever has become due and needs nothing more from either side.
    pub(super) fn advance(&mut self) {
        if self.server.is_mid_reply() {
            return;
        }
        while let Some(&PendingReply { reply: Reply::Synthetic(tag), .. }) = self.oldest() {
            self.server.pipeline.answered();
            tag.into_iter().for_each(|tag| to_client::bare(self.reply(), tag));
        }
        let Some(drained) = self.server.pipeline.drained() else { return };
        match *self.server.transaction.phase() {
            Phase::AwaitingReplies { then_sync } => {
                self.server.transaction.enter(Phase::Open);
                if then_sync {
                    self.sync(Disposition::Forward);
                }
            }
            Phase::Settling { owes_ready } => self.settle(owes_ready, drained),
            _ => {}
        }
    }

    /// The server has answered a Sync, Query or FunctionCall.
    pub(super) fn end_batch(&mut self, answered: &PendingReply, status: Status) {
        if matches!(self.server.transaction.phase(), Phase::Settling { .. }) {
            return;
        }
        let (owes_ready, was_query) =
            (answered.disposition == Disposition::Forward, answered.reply == Reply::SimpleQuery);
        self.server.pipeline.forbid_retry();
        self.server.transaction.end_batch(status, was_query);
        self.preparer().end_batch();
        self.server.objects.end_batch();
        if was_query && !matches!(answered.on_reply, OnReply::FunctionCall) {
            self.preparer().forget_unnamed();
        }
        // A Parse-only batch does not change the status while BEGIN is deferred.
        if self.server.has_run() || self.session.deferred.is_empty() {
            self.session.deferred.clear();
            self.session.status = status;
        }
        if status == Status::Idle {
            let transaction = &mut self.server.transaction;
            if !transaction.portals.is_empty() {
                transaction.probe.doubt();
            }
            transaction.enter(Phase::Settling { owes_ready });
        } else if owes_ready {
            self.tell_ready();
        }
    }

    /// Takes the next step towards letting go of an idle server.
    fn settle(&mut self, owes_ready: bool, drained: Drained) {
        // A reset would discard the values.
        if self.capture_sequences() {
            return;
        }
        if self.server.setup.is_pending() && self.server.has_run() {
            self.reset_server();
            return self.sync(Disposition::Handover);
        }
        self.compare_reported();
        if self.send_probe() {
            return;
        }
        if let Some(findings) = self.server.transaction.probe.take_findings() {
            self.conclude(&findings);
        }
        self.settle_objects();
        if owes_ready {
            self.tell_ready();
        }
        self.server.transaction.enter(Phase::Done(drained));
    }

    /// A function can change a setting unseen, but the server reports the commonest ones.
    fn compare_reported(&mut self) {
        let (has_run, probe) = (self.server.has_run(), &mut self.server.transaction.probe);
        let (Some(before), Some(profile)) = (probe.take_reported_before(), self.server.setup.profile())
        else {
            return;
        };
        let is_same_context = self.session.note_context(&profile.context);
        if has_run && self.session.pin == Some(PinReason::Unknown) {
            probe.suspect_everything();
        }
        if has_run && self.server.reported.was_set_since(&before) {
            // After a change of tenant, the difference is most likely that tenant's settings.
            if is_same_context
                || profile.context.settings.is_empty() && self.session.binding != Binding::Service
            {
                probe.suspect_settings();
            } else if self.session.pin.is_none() {
                self.server.setup.distrust();
            }
        }
    }

    /// Returns whether there was anything to ask.
    fn send_probe(&mut self) -> bool {
        let probe = &mut self.server.transaction.probe;
        let Some(questions) = probe
            .take_due(matches!(self.session.pin, Some(PinReason::Settings | PinReason::ComputedSetting)))
        else {
            return false;
        };
        let (covers_all, asks_pins, mut names) =
            (questions.covers_all(), questions.asks_pins, questions.named.clone());
        let counts_transactions = questions.counts_transactions;
        if covers_all {
            // The list of all settings has neither the role nor custom ones.
            let carried = self.server.setup.profile().into_iter().flat_map(|profile| &*profile.settings);
            names.extend(carried.map(|setting| setting.0.clone()));
            names.extend(questions.guessed.iter().cloned());
            names.retain(|name| name.contains('.'));
            names.insert("role".to_owned());
        }
        names.extend(questions.tenant.map(|_| self.session.rules.tenant_setting.to_string()));
        let server = &mut *self.server;
        server.statements.close_pending(&mut server.pipeline, Disposition::Probe);
        for name in names {
            server.inject(Show, &[name.as_bytes()], Portal::Unnamed, Disposition::Probe, OnReply::Nothing);
        }
        if covers_all {
            server.step(ShowChanged, Disposition::Probe);
        }
        if counts_transactions {
            server.inject(
                ShowTransactionNumber,
                &[],
                Portal::Unnamed,
                Disposition::Probe,
                OnReply::TransactionNumber,
            );
        }
        if asks_pins {
            server.inject(ShowPins, &[], Portal::Unnamed, Disposition::Probe, OnReply::Pins);
            self.ask_channels();
        }
        self.sync(Disposition::Probe);
        true
    }

    /// Makes the server's answers the session's.
    fn conclude(&mut self, findings: &Findings) {
        let Some(profile) = self.server.setup.profile().cloned() else { return };
        if findings.has_failed {
            if findings.tenant.is_some() {
                self.session.refuse_choice();
            }
            // The server has the truth, so the client stays with it, and it is asked again next time.
            return self.pin_to(Some(PinReason::Unknown));
        }
        if findings.asks_pins {
            self.adopt_channels(findings);
        }
        let id = findings.values.get(&*self.session.rules.tenant_setting).map_or("", |id| id);
        let changes_tenant = findings.tenant.is_some_and(|change| self.adopt_choice(id, change, &profile));
        if findings.has_reset_all {
            self.session.unseen_pin.take_if(|pin| *pin == PinReason::ComputedSetting);
        }
        let had_too_many = self.session.pin == Some(PinReason::Settings);
        let (settings, can_follow) =
            self.session.settings.merged(findings, &profile, &self.session.rules.tenant_setting);
        if !can_follow {
            self.pin_to(Some(PinReason::Settings));
            if self.session.pin.is_none() {
                return;
            }
        } else if findings.asks_pins {
            let connection =
                self.server.objects.has_foreign_connection().then_some(PinReason::ForeignConnection);
            self.pin_to(findings.pin.or(self.session.unseen_pin).or(connection));
        }
        if findings.has_reset {
            self.session.settings.reset_hidden(&profile.context);
        }
        self.session.settings.adopt(&profile.context, settings);
        if changes_tenant && self.session.choice.id().is_none() {
            self.session.settings.drop_overrides();
        }
        self.server
            .setup
            .follow(Profile { settings: self.session.settings.under(&profile.context), ..profile });
        if changes_tenant || (findings.covers_code() || had_too_many) && self.session.pin.is_none() {
            self.server.setup.distrust();
        }
    }

    /// Only an id that was checked on its way in is taken. Returns whether the session's tenant has changed.
    fn adopt_choice(&mut self, id: &str, change: TenantChange, profile: &Profile) -> bool {
        self.session.choice = match (id, change) {
            _ if self.session.choice == Choice::Refused => return true,
            ("", TenantChange::Cleared) => Choice::Nobody,
            _ if id == profile.id() => return false,
            (_, TenantChange::Chosen | TenantChange::Cleared) if *id == *profile.context.id => {
                Choice::Tenant(id.into())
            }
            _ => Choice::Refused,
        };
        self.session.settings.drop_overrides();
        true
    }

    fn pin_to(&mut self, pin: Option<PinReason>) {
        self.session.pin = pin;
        if let Some(pin) = pin.filter(|_| self.context().is_some_and(|context| !context.may_pin)) {
            let message =
                format!("your tier does not allow session state, so this was discarded: {}", pin.describe());
            PgError::new(SqlState::FEATURE_NOT_SUPPORTED, message).write(Severity::Warning, self.reply());
            (self.session.pin, self.session.unseen_pin, self.server.must_close) = (None, None, true);
        }
    }

    /// DISCARD ALL has returned the server to what it was before it met this client.
    pub(super) fn discarded(&mut self) {
        self.preparer().deallocated_all();
        let session = &mut *self.session;
        (session.pin, session.choice, session.unseen_pin) = (None, Choice::Nobody, None);
        session.settings.discard();
        session.sequences.values = None;
        session.channels.iter_mut().for_each(|channels| channels.clear());
        let names_tenant = session.binding != Binding::Service;
        if let Some(Profile { context, .. }) = self.server.setup.profile().cloned() {
            self.server.setup.discarded(Profile {
                settings: session.settings.under(&context),
                context,
                names_tenant,
            });
        }
        if !names_tenant {
            self.server.transaction.tenant.force(Intended::Nobody);
        }
        self.server.transaction.probe = Probe::default();
    }
}
