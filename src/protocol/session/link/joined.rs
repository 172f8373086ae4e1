//! The link itself, and what the relay can make it do besides relaying.

use std::sync::Arc;

use bytes::BytesMut;

use crate::protocol::model::{Doubts, Snapshot, Viewer};
use crate::protocol::session::analysis::Classifier;
use crate::protocol::session::client::{AnsweredChoice, Outline, Session};
use crate::protocol::session::frontend::Target;
use crate::protocol::session::objects::Objects;
use crate::protocol::session::pipeline::{Disposition, OnReply};
use crate::protocol::session::prepared::Preparer;
use crate::protocol::session::rules::{Checkout, Context, LimitsSource};
use crate::protocol::session::server::ServerState;
use crate::protocol::session::setup::{Arrival, Profile, ServerSetup};
use crate::protocol::session::transaction::{
    ContextState, Intended, Phase, Probe, SchemaChange, Stage, Transaction,
};
use crate::protocol::statement::PinReason;
use crate::protocol::wire::{PgError, SqlState, Status};

pub struct Link<'a> {
    pub(super) session: &'a mut Session,
    pub(super) server: &'a mut ServerState,
    pub(super) schema: &'a Snapshot,
    pub(super) limits: &'a dyn LimitsSource,
    to_client: &'a mut BytesMut,
}

/// Whether a message was dealt with, or must be offered again.
#[derive(PartialEq, Eq)]
pub(super) enum Taken {
    Yes,
    NotYet,
}

pub(super) fn denied(message: impl Into<String>) -> PgError {
    PgError::new(SqlState::INSUFFICIENT_PRIVILEGE, message)
}

fn classifier<'a>(
    schema: &'a Snapshot,
    setup: &'a ServerSetup,
    transaction: &'a Transaction,
    objects: &'a Objects,
) -> Classifier<'a> {
    let setting = |name| setup.profile().and_then(|profile| profile.get(name));
    let (role, path) = (&transaction.viewer.role, &transaction.viewer.search_path);
    let doubts = Doubts { role: role.is_unknown, path: path.is_unknown, temporary: &objects.temporary };
    let role = role.get(|| setting("role")).filter(|role| *role != "none");
    let search_path = path.get(|| setting("search_path"));
    let viewer = Viewer { role: role.unwrap_or(&schema.role), search_path };
    Classifier { schema, viewer, doubts, has_changed: transaction.schema_change() == SchemaChange::Written }
}

impl<'a> Link<'a> {
    pub fn new(
        session: &'a mut Session,
        server: &'a mut ServerState,
        to_client: &'a mut BytesMut,
        schema: &'a Snapshot,
        limits: &'a dyn LimitsSource,
    ) -> Self {
        Self { session, server, schema, limits, to_client }
    }

    /// Starts the transaction that `input` opens, and returns how many of its bytes that took. `seal` makes the
    /// seal for the context's tenant, and is called only if the server has to be set up.
    pub fn attach(
        &mut self,
        context: &Arc<Context>,
        checkout: Checkout,
        input: &[u8],
        seal: impl FnOnce(&mut String),
    ) -> usize {
        let session = &mut *self.session;
        self.server.held_replies.clear();
        self.server.templates.clear();
        let outline = match checkout {
            Checkout::Fresh if session.channels.is_none() => {
                session.outline(input, &context.id, &mut self.server.held_replies)
            }
            _ => Outline::default(),
        };
        let intended =
            outline.choice.map_or_else(|| session.intended(&context.id), |_| Intended::ServersTenant);
        let (settings, names_tenant) = (session.settings.under(context), intended == Intended::ServersTenant);
        let profile = Profile { context: context.clone(), settings, names_tenant };
        let changes_tenant = session.ran_as_other_than(&context.id);
        let (has_unknown_settings, generation) =
            (session.unseen_pin == Some(PinReason::ComputedSetting), self.schema.generation);
        let arrival = Arrival {
            profile,
            checkout,
            previous: session.turn,
            changes_tenant,
            has_unknown_settings,
            generation,
            is_plain_batch: outline.is_plain_batch,
        };
        session.turn.1 += 1;
        self.server.setup.receive(arrival, session.turn, seal);
        self.server.pipeline.begin(checkout == Checkout::Fresh);
        self.server.transaction =
            Transaction::new(checkout, intended, Probe::new(session.reported().clone()));
        self.server.transaction.lent_channels = session.channels_in_use(input);
        if outline.choice.is_some() || session.deferred_choice().is_some() {
            self.server.transaction.tenant.choose();
            session.choice_succeeded();
        }
        let Some(AnsweredChoice::Messages(length)) = outline.choice else { return 0 };
        self.server.transaction.reach(Stage::Running);
        length
    }

    /// Gives a transaction that began without a tenant the one that it has now chosen.
    pub fn retarget(&mut self, context: &Arc<Context>, seal: impl FnOnce(&mut String)) {
        let settings = self.session.settings.under(context);
        self.server.setup.retarget(Profile { context: context.clone(), settings, names_tenant: false }, seal);
        self.server.transaction.set_context(ContextState::ChosenLate);
        self.server.transaction.enter(Phase::Open);
    }

    /// Fails the client's next message.
    pub fn refuse_next(&mut self, refusal: PgError) {
        self.server.transaction.refuse_next(refusal);
        if matches!(self.server.transaction.phase(), Phase::Choosing(_)) {
            self.server.transaction.enter(Phase::Open);
        }
    }

    /// Fails every further statement of this transaction, except those that roll it back.
    pub fn revoke(&mut self, refusal: PgError) {
        self.server.transaction.revoke(refusal);
    }

    /// Ends the batch with a Sync that the client knows nothing of.
    pub fn sync_unseen(&mut self) {
        self.sync(Disposition::Swallow);
    }

    /// Sets the server up and runs nothing, to learn whether it takes the client's settings.
    pub fn try_settings(&mut self) {
        self.reset_server();
        self.sync_unseen();
    }

    /// Ends an open transaction and clears all session state, for a client that has gone. Returns false, and
    /// does nothing, where the server is in the middle of something.
    pub fn clean_up(&mut self) -> bool {
        let server = &mut *self.server;
        let is_between_batches =
            matches!(server.transaction.phase(), Phase::Done(_)) || self.session.in_block();
        if !is_between_batches || server.pipeline.drained().is_none() || self.session.skipping.is_some() {
            return false;
        }
        if server.objects.had_foreign_connection() {
            return false;
        }
        server.objects = Objects::default();
        server.pipeline.begin(false);
        if self.session.status != Status::Idle {
            server.pipeline.query(b"ROLLBACK", Disposition::Handover);
        }
        server.pipeline.query(b"DISCARD ALL", Disposition::Handover);
        server.transaction = Transaction::new(Checkout::Fresh, Intended::Nobody, Probe::default());
        server.transaction.await_replies();
        server.statements.forget_named();
        server.setup.forget();
        server.reply_rest.is_clients = false;
        true
    }

    /// Where replies to the client go. Once it has had one, the transaction cannot start again elsewhere.
    pub(super) fn reply(&mut self) -> &mut BytesMut {
        self.server.pipeline.forbid_retry();
        if !self.server.held_replies.is_empty() {
            self.to_client.extend_from_slice(&self.server.held_replies);
            self.server.held_replies.clear();
            self.session.tally.statements += 1;
            self.session.tally.rows += 1;
        }
        self.to_client
    }

    pub(super) fn withhold_replies(&mut self) {
        if self.to_client.is_empty() {
            self.server.transaction.batch.withhold_replies();
        }
    }

    pub(super) fn tell_ready(&mut self) {
        // A server that was never set up for this client has another's parameters.
        if !self.server.setup.is_pending() {
            self.session.announce(&self.server.reported, self.to_client);
        }
        let status = self.session.status;
        crate::protocol::wire::to_client::ready(self.reply(), status);
    }

    pub(super) fn context(&self) -> Option<&Context> {
        self.server.setup.context()
    }

    pub(super) fn classifier(&self) -> Classifier<'_> {
        classifier(self.schema, &self.server.setup, &self.server.transaction, &self.server.objects)
    }

    pub(super) fn preparer(&mut self) -> Preparer<'_> {
        Preparer {
            classifier: classifier(
                self.schema,
                &self.server.setup,
                &self.server.transaction,
                &self.server.objects,
            ),
            client: &mut self.session.statements,
            server: &mut self.server.statements,
            pipeline: &mut self.server.pipeline,
            setup: &self.server.setup,
            rules: &self.session.rules,
            status: self.session.status,
            settings_in_flux: self.server.transaction.probe.settings_in_flux(),
        }
    }

    pub(super) fn sync(&mut self, disposition: Disposition) {
        self.server.transaction.batch.release_replies();
        self.server.pipeline.sync(disposition);
        self.server.transaction.await_replies();
    }

    /// Takes no more messages until all that was sent has been answered.
    pub(super) fn barrier(&mut self) {
        self.server.pipeline.flush();
        self.server.transaction.await_replies();
    }

    /// Fails the batch at this point on the server too, so that its transaction fails with it.
    pub(super) fn refuse(&mut self, refusal: PgError) {
        let doomed =
            self.server.pipeline.describe(Target::Portal(b"refused by landlord"), Disposition::Swallow);
        doomed.on_reply = OnReply::Refuses(Box::new(refusal));
        self.barrier();
    }
}
