//! What the pooler knows of a server connection, and what the pool and the relay may ask about it.

use std::sync::Arc;

use bytes::BytesMut;

use super::frontend::Target;
use super::internal::{InternalStatement, PREFIX, StatementListSource};
use super::objects::Objects;
use super::pipeline::{Disposition, OnReply, Pipeline};
use super::prepared::ServerStatements;
use super::reported::Reported;
use super::rules::Context;
use super::setup::ServerSetup;
use super::template::Template;
use super::transaction::{Phase, Progress, SchemaChange, Stage, Transaction};
use crate::protocol::statement::Scope;
use crate::protocol::wire::PgError;

#[derive(Default)]
pub struct ServerState {
    pub(super) backend: Backend,
    pub(super) pipeline: Pipeline,
    pub(super) setup: ServerSetup,
    pub(super) statements: ServerStatements,
    pub(super) objects: Objects,
    pub(super) transaction: Transaction,
    pub(super) reported: Reported,
    /// The part of a long reply that has yet to arrive.
    pub(super) reply_rest: ReplyRest,
    /// The start of the latest statement, for the slow-query log.
    pub(super) text: Vec<u8>,
    /// The statements that have been sent and not yet timed.
    pub(super) templates: Vec<Arc<Template>>,
    /// Our replies to a choice of tenant that was not sent. They go ahead of the server's first.
    pub(super) held_replies: BytesMut,
    /// It may finish its transaction, but serve nobody after.
    pub(super) must_close: bool,
}

/// What never changes about a server connection.
#[derive(Default)]
pub struct Backend {
    pub pid: i32,
    /// It is one of `replicas`, and not the server of a `url`.
    pub is_replica: bool,
    /// For a [marker](crate::protocol::sender) that names no tenant. Empty where there is no seal.
    pub seal_of_nobody: Box<str>,
}

#[derive(Clone, Copy, Default)]
pub(super) struct ReplyRest {
    pub bytes: usize,
    pub is_clients: bool,
}

/// Which portal an injected statement runs in.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Portal {
    /// The client has none, or is about to replace it.
    Unnamed,
    Internal,
}

impl Portal {
    pub(super) fn name(self) -> &'static [u8] {
        if self == Self::Internal { PREFIX } else { b"" }
    }
}

/// The last parameter of `set_config`, in binary.
pub(super) fn is_local(scope: Scope) -> &'static [u8] {
    if scope == Scope::Transaction { &[1] } else { &[0] }
}

impl ServerState {
    /// What the pool runs on an idle server that [has leftovers](Self::has_leftovers).
    pub const SWEEP: &str = "CLOSE ALL; UNLISTEN *; DISCARD TEMP; SELECT pg_catalog.pg_advisory_unlock_all()";

    pub fn new(parameters: &[(String, String)], source: StatementListSource) -> Self {
        Self {
            reported: Reported::new(parameters),
            statements: ServerStatements::new(source),
            ..Self::default()
        }
    }

    pub fn identify(&mut self, backend: Backend) {
        self.backend = backend;
    }

    pub fn is_replica(&self) -> bool {
        self.backend.is_replica
    }

    /// How many transactions its client has run after the first, with no ReadyForQuery between.
    pub fn further_transactions(&self) -> u64 {
        self.transaction.count.further()
    }

    /// Bytes that wait to be written to the server.
    pub fn unsent(&mut self) -> &mut BytesMut {
        self.pipeline.unsent()
    }

    pub fn must_close(&self) -> bool {
        self.must_close
    }

    pub fn close_after_use(&mut self) {
        self.must_close = true;
    }

    pub fn reported(&self) -> &Reported {
        &self.reported
    }

    /// The name of the tenant that it ran a transaction for last.
    pub fn tenant(&self) -> Option<&str> {
        self.setup.context().map(|context| &*context.tenant)
    }

    /// False if it may have another tenant's data where no reset reaches. It must then be closed.
    pub fn may_serve(&self, context: &Context) -> bool {
        self.setup.may_serve(context)
    }

    /// Whether its latest transaction has changed the schema.
    pub fn schema_change(&self) -> SchemaChange {
        self.transaction.schema_change()
    }

    /// Whether code that the model did not know yet may have left something that others can feel, such as a lock.
    pub fn has_leftovers(&self) -> bool {
        self.setup.is_unswept()
    }

    /// [`Self::SWEEP`] has succeeded.
    pub fn swept(&mut self) {
        self.setup.swept();
        self.statements.evict_abandoned();
        self.statements.forget_unnamed();
    }

    /// Takes a ParameterStatus that came outside any transaction, as after a reload of `postgresql.conf`.
    pub fn hear(&mut self, parameter: &[u8]) {
        self.must_close |= self.reported.hear(parameter).is_none();
    }

    /// Whether a cancel now would meet a statement of the client's, or what goes ahead of one.
    pub fn can_cancel(&self) -> bool {
        self.is_working() && !matches!(self.transaction.phase(), Phase::Settling { .. })
    }

    /// Replaces the error of a statement that the pooler is about to cancel.
    pub fn explain_cancel(&mut self, reason: PgError) {
        self.transaction.batch.explain_cancel(reason);
    }

    pub fn progress(&self) -> Progress<'_> {
        self.transaction.progress()
    }

    /// Whether the input taken so far may have to be offered again.
    pub fn may_retry(&self) -> bool {
        self.pipeline.may_retry()
    }

    /// Whether the server has been asked for something that it has not finished.
    pub fn is_working(&self) -> bool {
        self.pipeline.is_working()
    }

    /// Whether the client has had only part of a message, so that no other may be put after it.
    pub fn is_mid_reply(&self) -> bool {
        self.reply_rest.is_clients && self.reply_rest.bytes > 0
    }

    /// Whether a few replies should wait in the pooler, because the client has not yet asked for them.
    pub fn withholds_replies(&self) -> bool {
        self.transaction.batch.withholds_replies()
    }

    /// Whether it waits for the client's next message, or for the rest of one.
    pub fn takes_input(&self) -> bool {
        self.pipeline.unforwarded() > 0
            || matches!(self.transaction.phase(), Phase::Open | Phase::CopyIn { .. })
    }

    /// Whether it waits for the start of the client's next message, outside a COPY.
    pub fn is_between_messages(&self) -> bool {
        self.pipeline.unforwarded() == 0 && *self.transaction.phase() == Phase::Open
    }

    /// Whether the client has only prepared statements, so that `Link::sync_unseen` can free the server.
    pub fn is_prepare_only(&self) -> bool {
        self.transaction.stage() == Stage::PrepareOnly && *self.transaction.phase() == Phase::Open
    }

    /// Whether any of the client's statements ran.
    pub fn has_run(&self) -> bool {
        self.transaction.stage() == Stage::Running
    }

    pub fn latest_text(&self) -> &[u8] {
        &self.text
    }

    /// The normalised forms of the statements that do work, from when the caller last took them.
    pub fn sent_statements(&mut self) -> &mut Vec<Arc<Template>> {
        &mut self.templates
    }

    /// Runs one of the pooler's statements.
    pub(super) fn inject(
        &mut self,
        statement: InternalStatement,
        parameters: &[&[u8]],
        portal: Portal,
        disposition: Disposition,
        on_reply: OnReply,
    ) {
        let name = self.statements.prepare(&mut self.pipeline, statement, disposition);
        self.pipeline.run(portal.name(), &name, parameters, disposition).on_reply = on_reply;
        self.close_portal(portal, disposition);
    }

    /// The client must not come across a portal of ours.
    pub(super) fn close_portal(&mut self, portal: Portal, disposition: Disposition) {
        if portal == Portal::Internal {
            self.pipeline.close(Target::Portal(portal.name()), disposition);
        }
    }

    /// Runs one that has no parameters, where the client has no unnamed portal.
    pub(super) fn step(&mut self, statement: InternalStatement, disposition: Disposition) {
        self.inject(statement, &[], Portal::Unnamed, disposition, OnReply::Nothing);
    }

    pub(super) fn set(
        &mut self,
        name: &str,
        value: &str,
        scope: Scope,
        portal: Portal,
        disposition: Disposition,
    ) {
        let parameters = [name.as_bytes(), value.as_bytes(), is_local(scope)];
        self.inject(InternalStatement::Set, &parameters, portal, disposition, OnReply::Setting);
    }
}
