//! Takes a client's messages in turn, as fast as its server can have them, and passes each to its handler.

use super::joined::{Link, Taken};
use crate::protocol::session::analysis::Analysis;
use crate::protocol::session::frontend::{self, Frame, Request, Target};
use crate::protocol::session::internal::InternalStatement;
use crate::protocol::session::pipeline::{Disposition, Reply};
use crate::protocol::session::prepared::Location;
use crate::protocol::session::rules::End;
use crate::protocol::session::text::Text;
use crate::protocol::session::transaction::{Phase, Stage};
use crate::protocol::statement::{self, Class, Ending, PinReason, Purpose, Scope};
use crate::protocol::wire::{Malformed, PgError, Status};

/// How much may wait to be written before no more input is taken: a short Bind can bring a long Parse.
const MAX_UNSENT: usize = 256 * 1024;
/// How much of a statement the slow-query log shows.
const MAX_TEXT: usize = 2048;
/// How many statements of one Query or batch count in the tenant's statistics.
const MAX_TIMED: usize = 64;

impl Link<'_> {
    /// Takes what it can of the client's bytes, and returns how many.
    pub fn client_data(&mut self, input: &[u8]) -> Result<usize, End> {
        let mut used = 0;
        loop {
            used += self.session.drop_rest(&input[used..]);
            used += self.server.pipeline.forward_rest(&input[used..]);
            self.advance();
            if !self.server.takes_input()
                || self.server.unsent().len() > MAX_UNSENT
                || self.session.has_had_its_turn()
            {
                return Ok(used);
            }
            if let Some((frame, refusal)) = self.session.unread_frame(&input[used..]) {
                used += self.take_unread(&frame, refusal)?;
                continue;
            }
            let Some(frame) = frontend::next(&input[used..], self.session.rules.max_query_size)? else {
                return Ok(used);
            };
            let end = used + frame.bytes.len();
            self.server.pipeline.start_message();
            if self.take(&frame, &input[end..])? == Taken::Yes {
                used = end;
                if self.server.pipeline.finish_message(&frame)
                    && *self.server.transaction.phase() == Phase::Open
                {
                    self.barrier();
                }
            }
        }
    }

    /// Fails a message for which there is no memory, and returns how many bytes that took.
    fn take_unread(&mut self, frame: &Frame<'_>, refusal: PgError) -> Result<usize, End> {
        self.server.pipeline.start_message();
        self.server.pipeline.forbid_retry();
        if self.session.skipping.is_none() {
            self.refuse_next(refusal);
        }
        if self.take(frame, &[])? == Taken::NotYet {
            return Ok(0);
        }
        if self.session.drop_unread(frame) {
            self.server.transaction.tenant.refuse(Some(Scope::Session));
        }
        Ok(frame.bytes.len())
    }

    fn take(&mut self, frame: &Frame<'_>, following: &[u8]) -> Result<Taken, End> {
        match frame.request {
            // A COMMIT needs no Sync, so it may be on its way.
            Request::Terminate if self.is_committing() => {
                self.barrier();
                return Ok(Taken::NotYet);
            }
            Request::Terminate => return Err(End::Terminated),
            _ if matches!(self.server.transaction.phase(), Phase::CopyIn { .. }) => {
                self.take_during_copy(frame)?
            }
            Request::Sync => self.take_sync(),
            Request::CopyData | Request::CopyEnd => self.session.dropping = frame.missing,
            _ if self.session.skipping.is_some() => {
                let scope = self.session.skip(frame);
                self.server.transaction.tenant.refuse(scope);
            }
            Request::Flush => {
                self.server.transaction.batch.release_replies();
                self.server.pipeline.flush();
            }
            _ => return Ok(self.take_statement(frame, following)),
        }
        Ok(Taken::Yes)
    }

    fn is_committing(&self) -> bool {
        let transaction = &self.server.transaction;
        *transaction.phase() == Phase::Open
            && transaction.batch.may_commit_write()
            && self.server.is_working()
    }

    fn take_sync(&mut self) {
        self.send_owed_check();
        let (server, was_skipping) = (&mut *self.server, self.session.skipping.take().is_some());
        // On PostgreSQL 18 a Query inside a batch leaves the batch's transaction open, and a Sync right after it
        // reports success without committing. Any Describe in between makes that Sync commit.
        if !was_skipping && server.transaction.batch.follows_query() && self.session.status == Status::InBlock
        {
            let name = server.statements.prepare(
                &mut server.pipeline,
                InternalStatement::Commit,
                Disposition::Swallow,
            );
            server.pipeline.describe(Target::Statement(&name), Disposition::Swallow);
        }
        self.sync(Disposition::Forward);
    }

    fn take_during_copy(&mut self, frame: &Frame<'_>) -> Result<(), Malformed> {
        let in_query =
            self.server.pipeline.pending().front().is_some_and(|copy| copy.reply == Reply::SimpleQuery);
        self.server.transaction.enter(match frame.request {
            Request::Flush => return Ok(()),
            Request::Sync | Request::CopyData => Phase::CopyIn { after_sync: frame.request == Request::Sync },
            Request::CopyEnd if in_query => Phase::AwaitingReplies { then_sync: false },
            Request::CopyEnd => Phase::Open,
            _ => return Err(Malformed("unexpected message type during COPY from stdin")),
        });
        if frame.request != Request::Sync {
            self.server.pipeline.forward_data(frame);
        }
        if frame.request == Request::CopyEnd {
            self.finish_copy();
        }
        Ok(())
    }

    fn take_statement(&mut self, frame: &Frame<'_>, following: &[u8]) -> Taken {
        self.send_owed_check();
        if !matches!(frame.request, Request::Close(_)) && self.server.transaction.batch.take_boundary() {
            self.sync_unseen();
            return Taken::NotYet;
        }
        self.preparer().drop_others();
        self.reset_server();
        self.server.statements.close_pending(&mut self.server.pipeline, Disposition::Swallow);
        if !matches!(frame.request, Request::Query(_) | Request::FunctionCall) {
            self.withhold_replies();
        }
        // A streamed message cannot be sent twice, so it waits until the server has proved fit.
        if frame.missing > 0 && self.server.may_retry() && self.server.is_working() {
            self.barrier();
            return Taken::NotYet;
        }
        self.server.transaction.reach(Stage::PrepareOnly);
        let revocation =
            self.server.transaction.revocation().filter(|_| !self.only_rolls_back(frame.request)).cloned();
        let refusal = self.server.transaction.take_refusal();
        match (frame.request, revocation.or(refusal)) {
            (Request::Query(text), refusal) => return self.query(frame, text, refusal),
            (Request::FunctionCall, refusal) => self.call_function(frame, refusal),
            (request, Some(refusal)) => {
                self.session.dropping = frame.missing;
                self.note_refused(request, 0);
                self.refuse(refusal);
            }
            (_, None) => return self.take_extended(frame, following),
        }
        Taken::Yes
    }

    fn take_extended(&mut self, frame: &Frame<'_>, following: &[u8]) -> Taken {
        if self.ends_deferral(frame.request) {
            self.start_running(|_| {});
        }
        match frame.request {
            Request::Parse { name, sql, types } => {
                let text = Text::new(sql, types, self.session.dialect());
                if name.is_empty() {
                    self.preparer().parse_unnamed(frame, text, following);
                } else if let Err(refusal) = self.preparer().parse_named(name, text) {
                    self.refuse(refusal);
                }
            }
            Request::Bind(bind) => return self.bind(frame, bind),
            Request::Describe(Target::Statement(name)) => {
                let Some(location) = self.locate(name) else { return Taken::NotYet };
                self.preparer().describe(frame, name, &location);
            }
            Request::Close(Target::Statement(name)) => {
                if self.preparer().close(frame, name) && self.session.pin.is_some() {
                    self.server.transaction.probe.suspect_pins();
                }
            }
            Request::Execute { portal } => self.execute(frame, portal, following),
            request => {
                if matches!(request, Request::Close(_)) && self.session.pin == Some(PinReason::Cursor) {
                    self.server.transaction.probe.suspect_pins();
                }
                self.start_running(|_| {});
                self.server.pipeline.forward(frame);
            }
        }
        Taken::Yes
    }

    /// `None` if the message that names the statement must be offered again.
    pub(super) fn locate(&mut self, name: &[u8]) -> Option<Location> {
        match self.preparer().locate(name) {
            Ok(Location::Unverified) => self.barrier(),
            Ok(location) => return Some(location),
            Err(refusal) => self.refuse_next(refusal),
        }
        None
    }

    fn only_rolls_back(&self, request: Request<'_>) -> bool {
        let class_of = |text| Some(statement::scan(text, self.session.dialect()).class);
        let class = match request {
            Request::Query(text) => class_of(text),
            Request::Parse { sql, .. } => class_of(sql),
            Request::Bind(bind) => {
                self.session.statements.get(bind.statement).map(|bound| bound.scan().class)
            }
            Request::Execute { portal } => {
                self.server.transaction.portals.get(portal).map(|bound| bound.scan().class)
            }
            _ => return request != Request::FunctionCall,
        };
        matches!(
            (class, self.session.status),
            (Some(Class::End(Ending::Rollback)), _) | (Some(Class::End(_)), Status::Failed)
        )
    }

    /// Moves the transaction to the tenant that it chose: by starting it afresh, if nothing has run yet.
    pub(super) fn switch(&mut self, id: Box<str>) {
        if self.server.has_run() {
            self.server.transaction.enter(Phase::Choosing(id))
        } else {
            self.sync_unseen()
        }
    }

    /// Notes a statement for the tenant's statistics and the slow-query log.
    pub(super) fn remember(&mut self, text: &[u8], analysis: &Analysis) {
        let scan = &analysis.scan;
        let work = scan.parts().filter(|part| part.purpose == Purpose::Work);
        let room = MAX_TIMED.saturating_sub(self.server.templates.len());
        self.server.templates.extend(work.take(room).map(|part| analysis.template(text, part)));
        if self.session.rules.keep_text && !matches!(scan.class, Class::End(_)) {
            self.server.text.clear();
            self.server.text.extend_from_slice(&text[..text.len().min(MAX_TEXT)]);
        }
    }
}
