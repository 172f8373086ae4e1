//! Makes a client's prepared statements exist on whichever server it has. Every decision on a Parse is made here.

mod cache;
mod client;
mod held;
mod server;

use std::sync::Arc;

use self::cache::{ServerName, Sharing};
pub(super) use self::client::ClientStatements;
use self::held::Held;
pub(super) use self::server::ServerStatements;
use self::server::Unnamed;
use super::analysis::Classifier;
use super::frontend::{self, Bind, Frame, Request, Target};
use super::internal::PREFIX;
use super::parsed::{Home, Shape, Statement};
use super::pipeline::Disposition::{Forward, Swallow};
use super::pipeline::{OnReply, PendingReply, Pipeline, Undo};
use super::rules::Rules;
use super::setup::ServerSetup;
use super::text::{MAX_SHARED, NO_TYPES, Text};
use crate::protocol::statement::{Class, Literals, Verb};
use crate::protocol::wire::tag::backend::{CLOSE_COMPLETE, PARSE_COMPLETE};
use crate::protocol::wire::{PgError, SqlState, Status};

/// Bounds the recursion through statements that execute one another.
const MAX_NESTED_EXECUTE: usize = 64;

/// A client's statements and a server's, with what deciding between them takes.
pub(super) struct Preparer<'a> {
    pub client: &'a mut ClientStatements,
    pub server: &'a mut ServerStatements,
    pub pipeline: &'a mut Pipeline,
    pub setup: &'a ServerSetup,
    pub rules: &'a Rules,
    pub classifier: Classifier<'a>,
    pub status: Status,
    /// The transaction may have changed a setting that parsing reads.
    pub settings_in_flux: bool,
}

/// Where the server has a statement that the client named.
pub(super) enum Location {
    /// Under the client's own name, if at all.
    AsNamed,
    Cached(ServerName),
    /// It was parsed again. The client decodes rows by the shape that it was told, so that is compared first.
    Unverified,
}

impl Preparer<'_> {
    /// Keeps the client from the statements that another tenant had to itself, and from their texts.
    pub(super) fn drop_others(&mut self) {
        if let Some(context) = self.setup.context() {
            self.server.cache.serve(context);
        }
    }

    /// Always parses, so that the client gets today's errors and today's shape.
    pub(super) fn parse_named(&mut self, name: &[u8], text: Arc<Text>) -> Result<(), PgError> {
        let admitted = self.client.admit(name, text.size(), self.rules.client_statements);
        let held = admitted.and_then(|()| self.hold(&text)).inspect_err(|_| {
            // PostgreSQL finds fault with the text before it looks at the name.
            self.server.parse_temporary(self.pipeline, &text.sql, &text.types, Swallow);
        })?;
        let statement = Statement::new(held.text.clone(), Home::Cache);
        self.cache(&statement);
        self.client.insert(name, statement);
        self.pipeline.synthesize(Some(PARSE_COMPLETE)).undo = Undo::Named(name.into());
        Ok(())
    }

    fn hold(&self, text: &Arc<Text>) -> Result<Arc<Held>, PgError> {
        self.client.hold(text, self.setup.context().map_or("", |context| &context.id))
    }

    /// `following` is the input after this message.
    pub(super) fn parse_unnamed(&mut self, frame: &Frame<'_>, text: Arc<Text>, following: &[u8]) {
        let previous = Undo::Unnamed(self.client.remove(b""));
        // So that its tenant pays, where it has room, and not a login that serves many.
        let _held = (text.size() > MAX_SHARED).then(|| self.hold(&text));
        let may_cache = self.rules.prepare_unnamed
            && text.size() <= MAX_SHARED
            && self.status != Status::Failed
            && text.analysis.scan.class == Class::Plain
            && text.literals() != Literals::Moment;
        if may_cache && let Some(statement) = self.reusable(&text, following) {
            self.server.batch.skipped_parse = true;
            self.pipeline.synthesize(None).undo = previous;
            return self.client.insert(b"", statement);
        }
        let is_repeated = may_cache && self.server.cache.has_seen(text.hash);
        let statement = Statement::new(text, if is_repeated { Home::Cache } else { Home::Unnamed });
        if is_repeated {
            self.pipeline.synthesize(None).undo = previous;
            self.cache(&statement);
            self.pipeline.synthesize(Some(PARSE_COMPLETE)).undo = Undo::Unnamed(None);
        } else {
            self.before_parse(&statement);
            self.pipeline.forward(frame).undo = previous;
            self.server.unnamed = Unnamed::Client(Arc::downgrade(&statement));
        }
        self.client.insert(b"", statement);
    }

    /// The server's copy of an unnamed statement that is bound at once.
    fn reusable(&self, text: &Arc<Text>, following: &[u8]) -> Option<Arc<Statement>> {
        let next = frontend::next(following, 0).ok()??;
        let bound_next =
            matches!(next.request, Request::Bind(Bind { statement: [], .. })) && next.missing == 0;
        if !bound_next || self.client.distrusts_cache || self.settings_in_flux {
            return None;
        }
        self.server
            .cache
            .shared(text, self.setup.scope())
            .filter(|_| text.analysis.scan.effects.is_empty())
            .cloned()
    }

    /// Parses a statement into the server's cache.
    fn cache(&mut self, statement: &Arc<Statement>) -> ServerName {
        let text = &statement.text;
        let has_private_plan = text
            .analysis
            .scan
            .parts()
            .any(|part| self.classifier.reach(&text.sql, &text.analysis, part).has_private_plan());
        let is_private = has_private_plan || self.settings_in_flux || statement.executed_name().is_some();
        let sharing = if is_private { Sharing::Private } else { Sharing::Scope };
        let (key, name) =
            self.server.cache.insert(statement, self.setup.scope(), sharing, self.rules.server_statements);
        if let Some(profile) = self.setup.profile() {
            let is_tenants_own = match text.literals() {
                Literals::None => false,
                // Whoever has the server can read the texts of its statements,
                Literals::Firm => !text.is_common(&profile.context.tenant),
                // and make it read their constants anew, under settings that the pooler does not see.
                Literals::Fragile | Literals::Moment => true,
            };
            if is_tenants_own || has_private_plan {
                self.server.cache.reserve(key, &profile.context);
            }
        }
        self.server.close_pending(self.pipeline, Swallow);
        self.before_parse(statement);
        self.parse_again(name.as_bytes(), statement).undo = Undo::Cached(key);
        if statement.scan().class == Class::Plain {
            let target = Target::Statement(name.as_bytes());
            self.pipeline.describe(target, Swallow).on_reply = OnReply::Shape(statement.clone(), key);
        }
        name
    }

    fn before_parse(&mut self, statement: &Statement) {
        self.server.batch.has_snapshot |=
            matches!(statement.scan().class, Class::Plain | Class::Utility | Class::Mixed);
        self.lend_executed(statement);
    }

    /// PostgreSQL looks up the statement behind `EXECUTE name` when it parses or describes that.
    fn lend_executed(&mut self, statement: &Statement) {
        if let Some(name) =
            statement.executed_name().filter(|_| self.server.batch.lent.len() < MAX_NESTED_EXECUTE)
        {
            self.lend(Verb::Execute, name);
        }
    }

    /// With the parameter types that the statement had at first.
    fn parse_again(&mut self, name: &[u8], statement: &Statement) -> &mut PendingReply {
        self.pipeline.parse(name, &statement.text.sql, statement.parameter_types(), Swallow)
    }

    pub(super) fn cached_name(&mut self, statement: &Arc<Statement>) -> ServerName {
        self.server.cache.find(statement, self.setup.scope()).unwrap_or_else(|| self.cache(statement))
    }

    /// Sees to it that the server has the statement that the client knows by `name`, or lacks it likewise.
    pub(super) fn locate(&mut self, name: &[u8]) -> Result<Location, PgError> {
        match &self.client.get(name).cloned() {
            Some(statement) if statement.home == Home::Cache => {
                if let Some(name) = self.server.cache.find(statement, self.setup.scope()) {
                    return Ok(Location::Cached(name));
                }
                let name = self.cache(statement);
                let has_shape = statement.scan().class == Class::Plain;
                return Ok(if has_shape { Location::Unverified } else { Location::Cached(name) });
            }
            Some(statement) if self.server.unnamed.is(statement) => {}
            Some(statement) => {
                self.before_parse(statement);
                self.parse_again(b"", statement).undo = Undo::ServerUnnamed;
                self.server.unnamed = Unnamed::Client(Arc::downgrade(statement));
            }
            None if name.is_empty() => {
                self.pipeline.close(Target::Statement(b""), Swallow);
                self.server.unnamed = Unnamed::Unknown;
            }
            None if name.starts_with(PREFIX) => {
                let message =
                    format!("prepared statement \"{}\" does not exist", String::from_utf8_lossy(name));
                return Err(PgError::new(SqlState::INVALID_STATEMENT_NAME, message));
            }
            None => {}
        }
        Ok(Location::AsNamed)
    }

    /// Forwards a Bind of a statement that has been located.
    pub(super) fn bind(&mut self, frame: &Frame<'_>, bind: Bind<'_>, location: &Location) {
        let Location::Cached(name) = location else {
            self.pipeline.forward(frame);
            return;
        };
        let skipped =
            self.client.get(bind.statement).filter(|_| std::mem::take(&mut self.server.batch.skipped_parse));
        let key = skipped.map(|statement| cache::key(statement.text.hash, self.setup.scope()));
        self.pipeline.forward_renamed(frame, bind, name.as_bytes()).on_reply =
            key.map_or(OnReply::UsesCached, OnReply::SkippedParse);
    }

    /// Forwards a Describe of the statement with this name, which has been located.
    pub(super) fn describe(&mut self, frame: &Frame<'_>, name: &[u8], location: &Location) {
        // A statement whose table has changed is parsed again to be described.
        self.server.batch.has_snapshot = true;
        self.client.get(name).cloned().inspect(|statement| self.lend_executed(statement));
        if let Location::Cached(name) = location {
            self.pipeline.describe(Target::Statement(name.as_bytes()), Forward).on_reply =
                OnReply::UsesCached;
        } else {
            let reads_values = self.client.get(name).filter(|statement| !statement.scan().effects.is_empty());
            self.pipeline.forward(frame).on_reply =
                reads_values.cloned().map_or(OnReply::Nothing, OnReply::Types);
        }
    }

    /// Returns whether the Close went to the server, which may have a statement of that name from SQL's PREPARE.
    pub(super) fn close(&mut self, frame: &Frame<'_>, name: &[u8]) -> bool {
        let undo = match self.client.remove(name) {
            previous if name.is_empty() => Undo::Unnamed(previous),
            Some(statement) => Undo::Closed(name.into(), statement),
            None if name.starts_with(PREFIX) => Undo::Nothing,
            None => {
                self.pipeline.forward(frame);
                return true;
            }
        };
        self.server.cache.pending_close.extend(self.server.batch.lent.take(name));
        self.pipeline.synthesize(Some(CLOSE_COMPLETE)).undo = undo;
        false
    }

    /// Gives the server a statement under the client's own name, for SQL that is about to mention it.
    pub(super) fn lend(&mut self, verb: Verb, name: &[u8]) {
        if verb == Verb::Deallocate {
            self.server.batch.deallocating.push_back(name.into());
        }
        let Some(statement) = self.client.get(name).filter(|_| !name.is_empty()).cloned() else { return };
        if name.starts_with(PREFIX) || !self.server.batch.lent.insert(name.into()) {
            return;
        }
        self.pipeline.close(Target::Statement(name), Swallow);
        if verb == Verb::Execute && self.status != Status::Failed {
            self.before_parse(&statement);
            self.parse_again(name, &statement);
        } else {
            // An empty statement parses even in a failed transaction.
            self.pipeline.parse(name, b"", NO_TYPES, Swallow);
        }
    }

    /// A DEALLOCATE of one statement has succeeded. Returns whether that was one of the pooler's.
    pub(super) fn deallocated(&mut self) -> bool {
        let Some(name) = self.server.batch.deallocating.pop_front() else { return false };
        self.client.remove(&name);
        self.server.batch.lent.remove(&name);
        name.starts_with(PREFIX)
    }

    pub(super) fn deallocated_all(&mut self) {
        self.client.remove_named();
        self.server.forget_named();
    }

    /// Takes the body of a ParameterDescription that we asked for.
    pub(super) fn described_types(&mut self, body: &[u8]) {
        self.server.batch.described_types = body.into();
    }

    /// Learns a statement's shape from a RowDescription, or refuses as PostgreSQL does if it has changed.
    pub(super) fn compare_shape(
        &mut self,
        statement: &Statement,
        key: u64,
        row: &[u8],
    ) -> Result<(), PgError> {
        let shape = Shape::new(std::mem::take(&mut self.server.batch.described_types), row);
        if statement.shape.set(shape).is_err_and(|shape| statement.shape.get() != Some(&shape)) {
            self.server.cache.evict(key);
            let refusal =
                PgError::new(SqlState::FEATURE_NOT_SUPPORTED, "cached plan must not change result type");
            return Err(PgError { routine: Some("RevalidateCachedQuery"), ..refusal });
        }
        Ok(())
    }

    /// Has the next attempt at this batch parse afresh.
    pub(super) fn distrust_cache(&mut self) {
        self.client.distrusts_cache = true;
    }

    /// Takes back, latest first, what was recorded for requests that failed or were skipped.
    pub(super) fn undo(&mut self, skipped: Vec<PendingReply>) {
        self.server.batch.skipped_parse = false;
        for pending in skipped.into_iter().rev() {
            match pending.undo {
                Undo::Nothing => {}
                Undo::Named(name) => drop(self.client.remove(&name)),
                Undo::Closed(name, statement) => self.client.insert(&name, statement),
                Undo::Unnamed(previous) => {
                    self.forget_unnamed();
                    previous.into_iter().for_each(|statement| self.client.insert(b"", statement));
                }
                Undo::ServerUnnamed => self.server.forget_unnamed(),
                Undo::Cached(key) => self.server.cache.evict(key),
                Undo::Internal(statement) => self.server.internal.remove(statement),
                Undo::ClosedOnServer(name) => self.server.cache.pending_close.push(name),
            }
        }
    }

    pub(super) fn forget_unnamed(&mut self) {
        self.client.remove(b"");
        self.server.forget_unnamed();
    }

    pub(super) fn end_batch(&mut self) {
        self.server.cache.end_batch();
        self.server.cache.pending_close.extend(std::mem::take(&mut self.server.batch).lent);
        self.client.distrusts_cache = false;
    }
}
