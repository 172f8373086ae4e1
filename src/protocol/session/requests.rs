//! Takes a client's messages in turn, as fast as its server can have them, and passes each to its handler.

use super::exchange::{Intake, Progress, Stage};
use super::ledger::{Fate, Note, Reply};
use super::link::Link;
use super::own::Own;
use super::prepared::text_of;
use super::request::{self, Frame, Request, Target};
use super::{End, Pin};
use crate::protocol::statement::{self, Class, Ending, Hold, Scan};
use crate::protocol::wire::{Malformed, PgError, Status, to_server};

/// How many replies may be owed before the client has to wait for them.
const MAX_OWED: usize = 4096;
/// How many bytes of statements may await their ParseComplete.
const MAX_UNANSWERED: usize = 1024 * 1024;
/// How much input is kept for a second attempt.
const MAX_REPLAY: usize = 256 * 1024;
/// How much may wait to be written before no more input is taken: a short Bind can bring a long Parse.
const MAX_UNSENT: usize = 256 * 1024;
/// How much of a statement the slow-query log shows.
const MAX_TEXT: usize = 2048;

/// Whether a message was dealt with, or must be offered again.
#[derive(PartialEq, Eq)]
pub(super) enum Taken {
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
        match frame.request {
            Request::Terminate => return Err(End::Terminated),
            _ if self.server.exchange.intake == Intake::CopyIn => self.take_during_copy(frame)?,
            Request::Sync => {
                if !std::mem::take(&mut self.session.skipping) {
                    self.resume_implicit_block();
                }
                self.sync(Fate::Forward);
            }
            Request::CopyData | Request::CopyEnd => self.session.dropping = frame.missing,
            _ if self.session.skipping => self.session.dropping = frame.missing,
            Request::Flush => self.forward(frame),
            _ => return Ok(self.take_statement(frame, following)),
        }
        Ok(Taken::Yes)
    }

    /// On PostgreSQL 18 a Query inside a batch leaves the batch's transaction open, and a Sync right after it
    /// reports success without committing. Any Describe in between makes that Sync commit.
    fn resume_implicit_block(&mut self) {
        if self.server.exchange.follows_script && self.session.status == Status::InBlock {
            self.prepare_own(Own::Commit, Fate::Swallow);
            to_server::about(&mut self.out.to_server, b'D', b'S', &Own::Commit.name());
            self.expect(Reply::Description, Fate::Swallow, Note::None);
        }
    }

    fn take_during_copy(&mut self, frame: &Frame<'_>) -> Result<(), Malformed> {
        match frame.request {
            Request::CopyData => self.forward(frame),
            Request::CopyEnd => {
                self.forward(frame);
                let in_script = self.server.ledger.front().is_some_and(|entry| entry.reply == Reply::Script);
                self.server.exchange.intake = if in_script { Intake::Barred } else { Intake::Open };
            }
            Request::Flush => return Ok(()),
            // PostgreSQL ignores it during a COPY, but would answer it if the COPY had just failed.
            Request::Sync => {}
            _ => return Err(Malformed("unexpected message type during COPY from stdin")),
        }
        self.server.exchange.copy_synced = frame.request == Request::Sync;
        Ok(())
    }

    fn take_statement(&mut self, frame: &Frame<'_>, following: &[u8]) -> Taken {
        if !matches!(frame.request, Request::Close(_))
            && std::mem::take(&mut self.server.exchange.at_boundary)
        {
            self.park();
            return Taken::NotYet;
        }
        let before = self.server.ledger.len();
        self.drop_others_statements();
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
            self.note_refused(frame.request, 0);
            if frame.request == Request::FunctionCall {
                self.refuse_call(*refusal, before)
            } else {
                self.refuse(*refusal)
            }
            return Taken::Yes;
        }
        if self.ends_holding(frame.request) {
            self.start_running(|_| {});
        }
        self.dispatch(frame, following, before)
    }

    fn dispatch(&mut self, frame: &Frame<'_>, following: &[u8], before: usize) -> Taken {
        match frame.request {
            Request::Query(text) => return self.query(frame, text, before),
            Request::FunctionCall => return self.call_function(frame, before),
            Request::Parse { name: [], definition } => self.parse_unnamed(frame, definition, following),
            Request::Parse { name, definition } => self.parse_named(name, definition),
            Request::Bind(bind) => return self.bind(frame, bind),
            Request::Describe(Target::Statement(name)) => return self.describe(frame, name),
            Request::Close(Target::Statement(name)) => self.close_statement(name, frame),
            Request::Execute { portal } => self.execute(frame, portal, following),
            Request::Close(Target::Portal(_)) => {
                self.server.exchange.probe.holds |= self.session.pin == Some(Pin::Holds(Hold::Cursor));
                self.forward_about_portal(frame, Reply::Ack);
            }
            _ => self.forward_about_portal(frame, Reply::Description),
        }
        Taken::Yes
    }

    fn forward_about_portal(&mut self, frame: &Frame<'_>, reply: Reply) {
        self.start_running(|_| {});
        self.forward(frame);
        self.expect(reply, Fate::Forward, Note::None);
    }

    pub(super) fn forward(&mut self, frame: &Frame<'_>) {
        self.out.to_server.extend_from_slice(frame.bytes);
        self.server.exchange.upstream = frame.missing;
    }

    /// Fails the batch at this point on the server too, so that its transaction fails with it.
    pub(super) fn refuse(&mut self, refusal: PgError) {
        to_server::about(&mut self.out.to_server, b'D', b'P', b"refused by landlord");
        self.expect(Reply::Description, Fate::Swallow, Note::Refuses(Box::new(refusal)));
        self.barrier();
    }

    fn only_rolls_back(&self, request: Request<'_>) -> bool {
        let class_of = |text| Some(statement::scan(text, self.session.dialect()).class);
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

    /// Moves the transaction to the tenant that it chose, the cheap way if nothing has run yet.
    pub(super) fn switch(&mut self, id: Box<str>) {
        if self.server.exchange.stage == Stage::Running {
            self.server.exchange.progress = Progress::Wants(id);
        } else {
            self.park();
        }
    }

    pub(super) fn remember(&mut self, text: &[u8], scan: &Scan) {
        if self.session.rules.keep_text && !matches!(scan.class, Class::End(_)) {
            self.server.text.clear();
            self.server.text.extend_from_slice(&text[..text.len().min(MAX_TEXT)]);
        }
    }
}
