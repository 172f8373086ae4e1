//! What happens between the server's ReadyForQuery and the client's.

use std::sync::Arc;

use super::Binding;
use super::Pin;
use super::choice::{Choice, Intended, Intent};
use super::exchange::{Intake, Progress, Stage};
use super::ledger::{Entry, Fate, Note, Reply};
use super::link::Link;
use super::probe::Probe;
use super::profile::Profile;
use super::server::Unnamed;
use crate::protocol::wire::{Status, to_client};

impl Link<'_> {
    /// Does whatever has become due and needs nothing more from either side.
    pub(super) fn advance(&mut self) {
        if self.server.is_mid_reply() {
            return;
        }
        while let Some(&Entry { reply: Reply::MadeUp(tag), .. }) = self.server.ledger.front() {
            self.server.ledger.pop_front();
            if let Some(tag) = tag {
                to_client::bare(&mut self.out.to_client, tag);
                self.server.exchange.pristine = false;
            }
        }
        if self.server.is_working() || self.server.exchange.upstream > 0 {
            return;
        }
        self.server.exchange.unanswered = 0;
        if std::mem::take(&mut self.server.exchange.owes_sync) {
            return self.sync(Fate::Forward);
        }
        match self.server.exchange.intake {
            Intake::Barred => self.server.exchange.intake = Intake::Open,
            Intake::Settling { visible } if self.server.exchange.progress == Progress::Open => {
                self.settle(visible)
            }
            _ => {}
        }
    }

    /// The server has answered a Sync, Query or FunctionCall.
    pub(super) fn end_unit(&mut self, entry: &Entry, status: Status) {
        let exchange = &mut self.server.exchange;
        if matches!(exchange.intake, Intake::Settling { .. }) {
            return;
        }
        let visible = entry.fate == Fate::Forward;
        (exchange.pristine, exchange.at_boundary, exchange.opened_block) = (false, false, false);
        (exchange.in_block, exchange.has_snapshot) = (status != Status::Idle, false);
        (exchange.may_commit_write, exchange.follows_script) = (false, entry.reply == Reply::Script);
        exchange.cancel_reason = None;
        exchange.deallocating.clear();
        self.server.cache.strays.extend(std::mem::take(&mut exchange.lent));
        self.session.distrusts_cache = false;
        if entry.reply == Reply::Script && !matches!(entry.note, Note::Call) {
            (self.session.unnamed, self.server.unnamed) = (None, Unnamed::Unknown);
        }
        // Errands leave a transaction that is being held back as it was.
        if exchange.stage == Stage::Running || self.session.held.is_empty() {
            self.session.held.clear();
            self.session.status = status;
        }
        if status == Status::Idle {
            for _ in self.server.portals.drain(..) {
                exchange.probe.doubt();
            }
            exchange.intake = Intake::Settling { visible };
        } else if visible {
            self.tell_ready();
        }
    }

    fn tell_ready(&mut self) {
        // A server that was never set up for this client has another's parameters.
        if !self.server.exchange.stale {
            self.server.reported.announce(&self.session.reported, &mut self.out.to_client);
            self.session.reported = self.server.reported.clone();
        }
        to_client::ready(&mut self.out.to_client, self.session.status);
    }

    /// Takes the next step towards letting go of an idle server.
    fn settle(&mut self, visible: bool) {
        if self.server.profile.is_some() {
            if self.server.exchange.stale && self.server.has_run() {
                self.freshen();
                return self.sync(Fate::Handover);
            }
            self.compare_reported();
            let probe = &mut self.server.exchange.probe;
            if probe.sent {
                self.conclude_probe();
            } else if probe.is_due() {
                return self.send_probe();
            }
            if visible {
                self.tell_ready();
            }
        }
        self.server.exchange.progress = Progress::Done;
    }

    /// A function can change a setting unseen, but the server reports the commonest ones.
    fn compare_reported(&mut self) {
        let (Some(before), Some(profile)) =
            (self.server.exchange.reported_before.take(), &self.server.profile)
        else {
            return;
        };
        let same_context =
            self.session.latest.as_ref().is_some_and(|latest| Arc::ptr_eq(latest, &profile.context));
        if !same_context {
            self.session.latest = Some(profile.context.clone());
            if !profile.context.id.is_empty() {
                self.session.last_tenant = Some(profile.context.clone());
            }
        }
        if !self.server.has_run() {
            return;
        }
        if self.session.pin == Some(Pin::Unknown) {
            self.server.exchange.probe.suspect_everything();
        }
        if self.server.reported.was_set_since(&before) {
            // After a change of tenant, the difference is most likely that tenant's settings.
            if same_context || profile.context.settings.is_empty() && self.session.binding != Binding::Service
            {
                self.server.exchange.probe.suspect_settings();
            } else if self.session.pin.is_none() {
                self.server.applied = None;
            }
        }
    }

    /// DISCARD ALL has returned the server to what it was before it met this client.
    pub(super) fn discarded(&mut self) {
        let session = &mut *self.session;
        (session.pin, session.choice, session.is_seeded) = (None, Choice::Nobody, false);
        session.settings.discard();
        if let Some(profile) = self.server.profile.take() {
            let names_tenant = session.binding != Binding::Service;
            let profile =
                Profile { settings: session.settings.under(&profile.context), names_tenant, ..profile };
            self.server.scope = profile.plan_scope(self.server.plans_leak);
            self.server.profile = Some(profile);
        }
        let exchange = &mut self.server.exchange;
        if session.binding == Binding::Service {
            exchange.intent = Intent::new(Intended::Nobody);
        }
        (self.server.applied, exchange.stale, exchange.probe, exchange.reported_before) =
            (None, true, Probe::default(), None);
    }
}
