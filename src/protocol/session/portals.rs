//! Bind and Execute: puts the context ahead of a statement, and notices what a portal does when it runs.

use std::sync::Arc;

use bytes::BufMut;

use super::Binding;
use super::context::Portal;
use super::effects::{Arguments, Verdict};
use super::ledger::{Fate, Note, Reply};
use super::link::Link;
use super::prepared::Statement;
use super::request::{Bind, Frame};
use super::requests::Taken;
use super::statements::Whereabouts;
use crate::protocol::statement::{Class, Effect, Purpose, Verb};
use crate::protocol::wire::read::Reader;
use crate::protocol::wire::{self, Header, PgError, SqlState, Status, to_server};

/// How many portals of utility statements may be bound and not yet executed, and how long their texts may be.
const MAX_WATCHED_PORTALS: usize = 256;
const MAX_WATCHED_BYTES: usize = 1024 * 1024;

impl Link<'_> {
    pub(super) fn bind(&mut self, frame: &Frame<'_>, bind: Bind<'_>) -> Taken {
        let statement = self.session.statement(bind.statement).cloned();
        if let Some(statement) = statement.as_ref().filter(|statement| {
            !statement.scan.effects.is_empty() || self.session.binding == Binding::Service
        }) && !self.passes(statement, bind)
        {
            return Taken::NotYet;
        }
        if statement.is_none()
            && let Err(refusal) = self.vet_purpose(Purpose::Write, &mut { self.server.exchange.intent })
        {
            self.refuse_next(refusal);
            return Taken::NotYet;
        }
        let portal = if bind.portal.is_empty() { Portal::Unnamed } else { Portal::Own };
        if !self.session.held.is_empty() {
            self.start_running(|_| {});
        }
        let whereabouts = self.locate(bind.statement, statement.as_ref());
        if matches!(whereabouts, Whereabouts::Pending) || !self.watch(bind.portal, statement.as_ref()) {
            return Taken::NotYet;
        }
        self.start_running(|link| match &statement {
            Some(statement) => {
                link.remember(statement.text(), &statement.scan);
                link.provide(&statement.scan, Some(portal));
            }
            None => link.provide_for_unknown(portal),
        });
        let note = match (whereabouts, statement) {
            (Whereabouts::Cached(name), Some(statement)) => {
                self.forward_renamed(frame, bind, name.as_bytes());
                let owes_parse = std::mem::take(&mut self.server.exchange.owes_parse);
                if owes_parse { Note::Reuses(statement) } else { Note::Uses }
            }
            _ => {
                self.forward(frame);
                Note::None
            }
        };
        self.expect(Reply::Ack, Fate::Forward, note);
        Taken::Yes
    }

    /// Vets a statement with its parameters. If it fails, the Bind is refused or meets another tenant next time.
    fn passes(&mut self, statement: &Statement, bind: Bind<'_>) -> bool {
        match self.vet(&statement.scan, Arguments { bound: bind.rest, types: statement.parameter_types() }) {
            Verdict::Pass => return true,
            Verdict::Switch(id) => self.switch(id),
            Verdict::Refuse(_, refusal) => self.refuse_next(refusal),
        }
        false
    }

    /// For a statement that no Parse made. SQL's PREPARE may have, and its text was not scanned as it now runs.
    fn provide_for_unknown(&mut self, portal: Portal) {
        self.enter_context(Class::Plain, Some(portal));
        self.server.exchange.may_commit_write |= !self.server.exchange.in_block;
        if self.session.pin.is_some() {
            self.server.exchange.probe.suspect_settings();
        }
    }

    fn forward_renamed(&mut self, frame: &Frame<'_>, bind: Bind<'_>, name: &[u8]) {
        let out = &mut self.out.to_server;
        // `bind.portal` may be cut inside a character, which the server would reject.
        let portal = Reader(&frame.bytes[Header::SIZE..]).cstr().unwrap_or_default();
        let body = portal.len() + name.len() + 2 + bind.rest.len() + frame.missing;
        out.put_u8(b'B');
        out.put_u32((body + Header::SIZE - 1) as u32);
        wire::put_cstr(out, portal);
        wire::put_cstr(out, name);
        out.put_slice(bind.rest);
        self.server.exchange.upstream = frame.missing;
    }

    /// Remembers what a portal will run, unless it is a plain statement. False if the Bind is refused.
    fn watch(&mut self, portal: &[u8], statement: Option<&Arc<Statement>>) -> bool {
        for _ in self.server.portals.extract_if(.., |watched| *watched.0 == *portal) {
            self.server.exchange.probe.doubt();
        }
        if let Some(statement) = statement.filter(|statement| statement.scan.class != Class::Plain) {
            let bytes: usize = self.server.portals.iter().map(|watched| watched.1.definition.len()).sum();
            if self.server.portals.len() >= MAX_WATCHED_PORTALS || bytes > MAX_WATCHED_BYTES {
                let message = format!(
                    "at most {MAX_WATCHED_PORTALS} utility statements, of 1 MiB, may be bound and not executed"
                );
                self.refuse_next(PgError::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message));
                return false;
            }
            self.server.portals.push((portal.into(), statement.clone()));
        }
        true
    }

    pub(super) fn execute(&mut self, frame: &Frame<'_>, portal: &[u8], following: &[u8]) {
        self.start_running(|_| {});
        let watched = self.server.portals.iter().position(|watched| *watched.0 == *portal);
        let statement = watched.map(|at| self.server.portals.swap_remove(at).1);
        let effects = statement.as_ref().map_or(&[][..], |statement| &statement.scan.effects);
        for located in effects {
            if let Effect::Names(verb @ (Verb::Deallocate | Verb::Prepare), name) = &located.effect {
                self.lend(*verb, name);
            }
        }
        self.forward(frame);
        self.expect(Reply::Result, Fate::Forward, Note::None);
        // The server would keep this statement's end to itself until the batch's.
        let is_timed = self.context().is_some_and(|context| context.times_statements);
        if is_timed && !matches!(following.first(), Some(b'S' | b'H')) {
            self.out.to_server.extend_from_slice(to_server::FLUSH);
        }
        let mut must_wait = false;
        for located in effects {
            match &located.effect {
                Effect::Reset { name, scope, .. } => self.restore(name.as_deref(), *scope),
                Effect::Names(Verb::Deallocate, _) | Effect::DeallocatesAll | Effect::DiscardsAll => {
                    must_wait = true
                }
                _ => {}
            }
        }
        let exchange = &mut self.server.exchange;
        match statement.as_ref().map(|statement| statement.scan.class) {
            Some(Class::Begin(_)) => exchange.in_block = true,
            Some(Class::End(_)) => {
                (exchange.in_block, exchange.in_context) = (false, false);
                exchange.at_boundary =
                    self.session.binding == Binding::Service || self.session.status == Status::Failed;
            }
            Some(Class::Copy) => must_wait = true,
            _ => {}
        }
        if must_wait {
            self.barrier();
        }
    }
}
