//! Sends a client's messages on to its server, and enters what each is owed in the ledger.

use std::sync::Arc;

use bytes::BufMut;

use super::context::Portal;
use super::effects::{Arguments, Verdict};
use super::exchange::{Copied, Intake, Link, Progress, Stage};
use super::ledger::{Fate, Note, Reply};
use super::prepared::{Statement, text_of};
use super::request::{self, Bind, Frame, Request, Target};
use super::statements::Whereabouts;
use super::{Binding, End};
use crate::statement::{self, Class, Effect, Ending, Scan, Verb};
use crate::wire::{self, Header, Malformed, Refusal, SqlState, Status, to_server};

/// How many replies may be owed before the client has to wait for them.
const MAX_OWED: usize = 4096;
/// How many bytes of statements may await their ParseComplete.
const MAX_UNANSWERED: usize = 1024 * 1024;
/// How much input is kept for a second attempt.
const MAX_REPLAY: usize = 256 * 1024;
/// How much may wait to be written before no more input is taken: a short Bind can bring a long Parse.
const MAX_UNSENT: usize = 256 * 1024;
/// How many portals of utility statements may be bound and not yet executed.
const MAX_WATCHED_PORTALS: usize = 256;
/// How much of a statement the slow-query log shows.
const MAX_TEXT: usize = 2048;

/// Whether a message was dealt with, or must be offered again.
#[derive(PartialEq, Eq)]
enum Taken {
    Yes,
    NotYet,
}

impl Link<'_> {
    /// Takes what it can of the client's bytes, and returns how many.
    pub(crate) fn client_data(&mut self, input: &[u8]) -> Result<usize, End> {
        let mut used = 0;
        loop {
            used += self.session.drop_remainder(&input[used..]);
            let exchange = &mut self.server.exchange;
            let count = exchange.upstream.min(input.len() - used);
            self.out.to_server.extend_from_slice(&input[used..used + count]);
            (exchange.upstream, used) = (exchange.upstream - count, used + count);
            self.advance();
            let is_open = self.server.exchange.progress == Progress::Open && self.server.takes_input();
            if !is_open || self.out.to_server.len() > MAX_UNSENT {
                return Ok(used);
            }
            let Some(frame) = request::next(&input[used..], self.session.rules.max_query_size)? else {
                return Ok(used);
            };
            let end = used + frame.bytes.len();
            if self.take(&frame, &input[end..])? == Taken::Yes {
                used = end;
                self.keep_within_bounds(&frame);
            }
        }
    }

    fn keep_within_bounds(&mut self, taken: &Frame<'_>) {
        let (exchange, owed) = (&mut self.server.exchange, self.server.ledger.len());
        exchange.replayable += taken.bytes.len();
        let keeps_too_much = exchange.pristine && exchange.replayable > MAX_REPLAY;
        exchange.pristine &= taken.missing == 0 && !(keeps_too_much && owed == 0);
        if matches!(taken.request, Request::Parse { .. }) {
            exchange.unanswered += taken.bytes.len();
        }
        let is_too_much =
            owed > MAX_OWED || exchange.unanswered > MAX_UNANSWERED || keeps_too_much && owed > 0;
        if is_too_much && exchange.intake == Intake::Open && taken.missing == 0 {
            self.barrier();
        }
    }

    fn take(&mut self, frame: &Frame<'_>, following: &[u8]) -> Result<Taken, End> {
        let copying = self.server.exchange.intake == Intake::CopyIn;
        match frame.request {
            Request::Terminate => return Err(End::Terminated),
            Request::CopyData if copying => {
                self.server.exchange.copied = Copied::Data;
                self.forward(frame);
            }
            Request::CopyEnd if copying => {
                self.server.exchange.copied = Copied::Nothing;
                self.forward(frame);
                let in_script = self.server.ledger.front().is_some_and(|entry| entry.reply == Reply::Script);
                self.server.exchange.intake = if in_script { Intake::Barred } else { Intake::Open };
            }
            // PostgreSQL ignores these during a COPY, but would answer them if the COPY had just failed.
            Request::Sync if copying && self.server.exchange.copied == Copied::Data => {
                self.server.exchange.copied = Copied::DataAndSync
            }
            Request::Sync | Request::Flush if copying => {}
            _ if copying => return Err(Malformed("unexpected message type during COPY from stdin").into()),
            Request::Sync => {
                self.session.skipping = false;
                self.sync(Fate::Forward);
            }
            Request::CopyData | Request::CopyEnd => self.session.dropping = frame.missing,
            _ if self.session.skipping => self.session.dropping = frame.missing,
            Request::Flush => self.forward(frame),
            _ => return Ok(self.take_statement(frame, following)),
        }
        Ok(Taken::Yes)
    }

    fn take_statement(&mut self, frame: &Frame<'_>, following: &[u8]) -> Taken {
        let is_close = matches!(frame.request, Request::Close(_));
        if !is_close && std::mem::take(&mut self.server.exchange.at_boundary) {
            self.park();
            return Taken::NotYet;
        }
        let before = self.server.ledger.len();
        self.freshen();
        self.close_strays(Fate::Swallow);
        // A streamed message cannot be sent twice, so it waits until the server has proved fit.
        if frame.missing > 0 && self.server.may_retry() && self.server.is_working() {
            self.barrier();
            return Taken::NotYet;
        }
        self.server.exchange.stage = self.server.exchange.stage.max(Stage::Errands);
        if self.server.exchange.revoked.is_some() && !self.only_rolls_back(frame.request) {
            self.server.exchange.refusal = self.server.exchange.revoked.clone();
        }
        if !matches!(frame.request, Request::Query(_))
            && let Some(refusal) = self.server.exchange.refusal.take()
        {
            self.session.dropping = frame.missing;
            self.refuse(*refusal);
            return Taken::Yes;
        }
        if self.ends_holding(frame.request) {
            self.start_running(|_| {});
        }
        match frame.request {
            Request::Query(text) => return self.query(frame, text, before),
            Request::FunctionCall => {
                self.start_running(|link| link.enter_context(Class::Utility, None));
                self.forward(frame);
                self.server.exchange.called_function = true;
                self.await_script(Note::None, before);
            }
            Request::Parse { name: [], definition } => self.parse_unnamed(frame, definition, following),
            Request::Parse { name, definition } => self.parse_named(name, definition),
            Request::Bind(bind) => return self.bind(frame, bind),
            Request::Describe(Target::Statement(name)) => return self.describe(frame, name),
            Request::Close(Target::Statement(name)) => self.close_statement(name, frame),
            Request::Execute { portal } => self.execute(frame, portal),
            _ => {
                self.start_running(|_| {});
                self.forward(frame);
                self.expect(
                    if is_close { Reply::Ack } else { Reply::Description },
                    Fate::Forward,
                    Note::None,
                );
            }
        }
        Taken::Yes
    }

    fn forward(&mut self, frame: &Frame<'_>) {
        self.out.to_server.extend_from_slice(frame.bytes);
        self.server.exchange.upstream = frame.missing;
    }

    /// Fails the batch at this point on the server too, so that its transaction fails with it.
    pub(super) fn refuse(&mut self, refusal: Refusal) {
        to_server::about(&mut self.out.to_server, b'D', b'P', b"refused by landlord");
        self.expect(Reply::Description, Fate::Swallow, Note::Refuses(Box::new(refusal)));
        self.barrier();
    }

    fn only_rolls_back(&self, request: Request<'_>) -> bool {
        let class_of = |text| Some(statement::scan(text, self.session.backslash()).class);
        let class = match request {
            Request::Query(text) => class_of(text),
            Request::Parse { definition, .. } => class_of(text_of(definition)),
            Request::Bind(bind) => {
                self.session.statement(bind.statement).map(|statement| statement.scan.class)
            }
            Request::Execute { portal } => self
                .server
                .portals
                .iter()
                .find(|watched| *watched.0 == *portal)
                .map(|watched| watched.1.scan.class),
            _ => return request != Request::FunctionCall,
        };
        matches!(
            (class, self.session.status),
            (Some(Class::End(Ending::Rollback)), _) | (Some(Class::End(_)), Status::Failed)
        )
    }

    /// Whether this Parse or Describe must see the transaction that is being held back, with its settings. Only
    /// the statement that is about to choose a tenant is prepared outside it.
    fn ends_holding(&self, request: Request<'_>) -> bool {
        let may_choose = |scan: &Scan| {
            self.session.binding == Binding::Service
                && scan.effects.iter().any(|located| matches!(located.effect, Effect::Set { .. }))
        };
        match request {
            _ if self.session.held.is_empty() || self.server.has_run() => false,
            Request::Parse { definition, .. } => {
                !may_choose(&statement::scan(text_of(definition), self.session.backslash()))
            }
            Request::Describe(Target::Statement(name)) => {
                self.session.statement(name).is_none_or(|statement| !may_choose(&statement.scan))
            }
            _ => false,
        }
    }

    /// Opens the transaction that was held back, if any, and then sends what the next statement needs.
    fn start_running(&mut self, provide: impl FnOnce(&mut Self)) {
        if !self.server.has_run() && !self.session.held.is_empty() {
            self.prepare_for_block(self.session.held.iter().any(|held| held.scan.modes.is_some()));
            for index in 0..self.session.held.len() {
                let statement = self.session.held[index].clone();
                let name = self.cached_name(&statement);
                let _ = self.vet(&statement.scan, Arguments::default());
                self.run_named(name.as_bytes(), &[], Portal::Unnamed, Fate::Swallow, Note::None);
                self.server.exchange.in_block = true;
            }
        }
        provide(self);
        self.server.exchange.stage = Stage::Running;
    }

    /// Moves the transaction to the tenant that it chose, the cheap way if nothing has run yet.
    fn switch(&mut self, id: Box<str>) -> Taken {
        if self.server.exchange.stage == Stage::Running {
            self.server.exchange.progress = Progress::Wants(id);
        } else {
            self.park();
        }
        Taken::NotYet
    }

    fn remember(&mut self, text: &[u8], scan: &Scan) {
        if self.session.rules.keep_text && !matches!(scan.class, Class::End(_)) {
            self.server.text.clear();
            self.server.text.extend_from_slice(&text[..text.len().min(MAX_TEXT)]);
        }
    }

    fn query(&mut self, frame: &Frame<'_>, text: &[u8], before: usize) -> Taken {
        let scan = statement::scan(text, self.session.backslash());
        let refused = match self.server.exchange.refusal.take() {
            Some(refusal) => Some((None, *refusal)),
            None => match self.vet(&scan, Arguments::default()) {
                Verdict::Pass => None,
                Verdict::Refuse(located, refusal) => Some((Some(located), refusal)),
                Verdict::Switch(id) => return self.switch(id),
            },
        };
        self.remember(text, &scan);
        self.start_running(|link| {
            if !statement::is_ping(text) {
                link.provide(&scan, None);
            }
        });
        let note = match self.rewrite(text, &scan, refused) {
            Some((edited, rewrite)) => {
                to_server::query(&mut self.out.to_server, edited);
                Note::Rewritten(Box::new(rewrite))
            }
            None => {
                self.forward(frame);
                Note::None
            }
        };
        self.await_script(note, before);
        Taken::Yes
    }

    fn await_script(&mut self, note: Note, before: usize) {
        self.expect(Reply::Script, Fate::Forward, note);
        let exchange = &mut self.server.exchange;
        exchange.added_for_script = self.server.ledger.len() - before;
        (exchange.completed, exchange.intake) = (0, Intake::Barred);
    }

    fn describe(&mut self, frame: &Frame<'_>, name: &[u8]) -> Taken {
        let statement = self.session.statement(name).cloned();
        let note = match self.locate(name, statement.as_ref()) {
            Whereabouts::Pending => return Taken::NotYet,
            Whereabouts::Cached(name) => {
                to_server::about(&mut self.out.to_server, b'D', b'S', name.as_bytes());
                Note::Uses
            }
            _ => {
                self.forward(frame);
                Note::None
            }
        };
        self.expect(Reply::Description, Fate::Forward, note);
        Taken::Yes
    }

    fn bind(&mut self, frame: &Frame<'_>, bind: Bind<'_>) -> Taken {
        let statement = self.session.statement(bind.statement).cloned();
        if let Some(statement) = statement.as_ref().filter(|statement| !statement.scan.effects.is_empty()) {
            match self
                .vet(&statement.scan, Arguments { bound: bind.rest, types: statement.parameter_types() })
            {
                Verdict::Pass => {}
                Verdict::Switch(id) => return self.switch(id),
                Verdict::Refuse(_, refusal) => {
                    self.refuse_next(refusal);
                    return Taken::NotYet;
                }
            }
        }
        let portal =
            if bind.portal.is_empty() || !self.server.has_run() { Portal::Unnamed } else { Portal::Own };
        if !self.session.held.is_empty() {
            self.start_running(|_| {});
        }
        let whereabouts = self.locate(bind.statement, statement.as_ref());
        if matches!(whereabouts, Whereabouts::Pending) || !self.watch(bind.portal, statement.as_ref()) {
            return Taken::NotYet;
        }
        self.start_running(|link| {
            if let Some(statement) = &statement {
                link.remember(statement.text(), &statement.scan);
                link.provide(&statement.scan, Some(portal));
            }
        });
        let note = match (whereabouts, statement) {
            (Whereabouts::Cached(name), Some(statement)) => {
                self.forward_renamed(frame, bind, name.as_bytes());
                if std::mem::take(&mut self.server.exchange.owes_parse) {
                    Note::Reuses(statement)
                } else {
                    Note::Uses
                }
            }
            _ => {
                self.forward(frame);
                Note::None
            }
        };
        self.expect(Reply::Ack, Fate::Forward, note);
        Taken::Yes
    }

    fn forward_renamed(&mut self, frame: &Frame<'_>, bind: Bind<'_>, name: &[u8]) {
        let out = &mut self.out.to_server;
        let body = bind.portal.len() + name.len() + 2 + bind.rest.len() + frame.missing;
        out.put_u8(b'B');
        out.put_u32((body + Header::SIZE - 1) as u32);
        wire::put_cstr(out, bind.portal);
        wire::put_cstr(out, name);
        out.put_slice(bind.rest);
        self.server.exchange.upstream = frame.missing;
    }

    /// Remembers what a portal will run, unless it is a plain statement. False if the Bind is refused.
    fn watch(&mut self, portal: &[u8], statement: Option<&Arc<Statement>>) -> bool {
        self.server.portals.retain(|watched| *watched.0 != *portal);
        if let Some(statement) = statement.filter(|statement| statement.scan.class != Class::Plain) {
            let bytes: usize = self.server.portals.iter().map(|watched| watched.1.definition.len()).sum();
            if self.server.portals.len() >= MAX_WATCHED_PORTALS || bytes > MAX_UNANSWERED {
                let message = format!(
                    "at most {MAX_WATCHED_PORTALS} utility statements, of 1 MiB, may be bound and not executed"
                );
                self.refuse_next(Refusal::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message));
                return false;
            }
            self.server.portals.push((portal.into(), statement.clone()));
        }
        true
    }

    fn execute(&mut self, frame: &Frame<'_>, portal: &[u8]) {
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
        let mut must_wait = false;
        for located in effects {
            match &located.effect {
                Effect::Reset { name, scope, .. } => self.restore(name.as_deref(), *scope),
                Effect::Names(Verb::Deallocate, _) | Effect::DropsStatements => must_wait = true,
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
