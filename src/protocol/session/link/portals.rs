//! Bind and Execute: puts the context ahead of a statement, and notices what a portal does when it runs.

use std::sync::Arc;

use super::joined::{Link, Taken};
use super::preludes::Preludes;
use super::vetting::Verdict;
use crate::protocol::session::frontend::{Bind, Frame};
use crate::protocol::session::parsed::{Arguments, Statement};
use crate::protocol::session::rules::Binding;
use crate::protocol::session::server::Portal;
use crate::protocol::session::transaction::ContextState;
use crate::protocol::statement::{Class, Effect, Verb};
use crate::protocol::wire::tag::frontend::{FLUSH, SYNC};
use crate::protocol::wire::{PgError, Status};

impl Link<'_> {
    pub(super) fn bind(&mut self, frame: &Frame<'_>, bind: Bind<'_>) -> Taken {
        let statement = self.session.statements.get(bind.statement).cloned();
        let (verdict, preludes) = match &statement {
            Some(statement) => {
                self.vet(&statement.text.sql, &statement.text.analysis, statement.arguments(bind.rest))
            }
            None => self.vet_unseen(bind.statement, Arguments { bound: bind.rest, types: &[] }),
        };
        match verdict {
            Verdict::Pass => return self.bind_vetted(frame, bind, statement.as_ref(), preludes),
            Verdict::Switch(id) => self.switch(id),
            Verdict::Refuse(_, refusal) => self.refuse_next(refusal),
        }
        Taken::NotYet
    }

    fn bind_vetted(
        &mut self,
        frame: &Frame<'_>,
        bind: Bind<'_>,
        statement: Option<&Arc<Statement>>,
        mut preludes: Preludes,
    ) -> Taken {
        if !self.session.deferred.is_empty() {
            self.start_running(|_| {});
        }
        let Some(location) = self.locate(bind.statement) else { return Taken::NotYet };
        if let Err(refusal) = self.watch(bind.portal, statement) {
            self.refuse_next(refusal);
            return Taken::NotYet;
        }
        let portal = if bind.portal.is_empty() { Portal::Unnamed } else { Portal::Internal };
        self.start_running(|link| match statement {
            Some(statement) => {
                link.remember(&statement.text.sql, &statement.text.analysis);
                link.provide(&statement.text.sql, &statement.text.analysis, Some(portal));
                link.send_lasting_preludes(statement.scan().class, &mut preludes);
            }
            None => link.provide_for_unseen(Some(portal)),
        });
        self.send_preludes(&preludes, portal);
        self.server.transaction.batch.note_bind();
        let location = match statement.filter(|_| self.server.transaction.sequences.reads) {
            Some(statement) => self.with_sequence_values(statement, !bind.statement.is_empty(), location),
            None => location,
        };
        self.preparer().bind(frame, bind, &location);
        Taken::Yes
    }

    fn watch(&mut self, portal: &[u8], statement: Option<&Arc<Statement>>) -> Result<(), PgError> {
        let transaction = &mut self.server.transaction;
        if transaction.portals.remove(portal).is_some() {
            transaction.probe.doubt();
        }
        let watched = statement.filter(|statement| statement.scan().class != Class::Plain);
        watched.map_or(Ok(()), |statement| transaction.portals.insert(portal, statement))
    }

    pub(super) fn execute(&mut self, frame: &Frame<'_>, portal: &[u8], following: &[u8]) {
        self.start_running(|_| {});
        let statement = self.server.transaction.portals.remove(portal);
        let (class, effects) = statement
            .as_ref()
            .map_or((Class::Plain, &[][..]), |bound| (bound.scan().class, &bound.scan().effects));
        for located in effects {
            if let Effect::Names(verb @ (Verb::Deallocate | Verb::Prepare), name) = &located.effect {
                self.preparer().lend(*verb, name);
            }
        }
        let copy = statement.as_ref().filter(|_| class == Class::Copy);
        if !copy.is_some_and(|copy| self.execute_copy(portal, &copy.text)) {
            self.server.pipeline.forward(frame);
        }
        // The server would keep this statement's end to itself until the batch's.
        let is_timed = self.context().is_some_and(|context| context.times_statements);
        let is_slow_to_end = match following.first() {
            Some(&SYNC) => self.server.transaction.batch.may_commit_write(),
            next => next != Some(&FLUSH),
        };
        if is_timed && is_slow_to_end {
            self.server.pipeline.flush();
        }
        self.server.transaction.owed_check =
            self.server.transaction.after_execute.filter(|_| !matches!(class, Class::End(_)));
        let mut must_wait = class == Class::Copy;
        for located in effects {
            match &located.effect {
                Effect::Reset { name, scope, .. } => self.restore(name.as_deref(), *scope),
                Effect::Names(Verb::Deallocate, _) | Effect::DeallocatesAll | Effect::DiscardsAll => {
                    must_wait = true
                }
                _ => {}
            }
        }
        let splits = self.session.binding == Binding::Service || self.session.status == Status::Failed;
        self.server.transaction.batch.executed(class, splits);
        if effects.iter().any(|located| located.effect == Effect::DiscardsAll) {
            self.server.transaction.batch.note_commit();
        }
        if matches!(class, Class::End(_)) {
            self.server.transaction.set_context(ContextState::Due);
        }
        if must_wait {
            self.barrier();
        }
    }
}
