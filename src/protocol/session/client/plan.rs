//! Reads a client that has no server: answers what needs none, and says what the rest needs.

use bytes::BytesMut;

use super::deferred::{Local, MayChoose};
use super::lookahead::Need;
use super::session::Session;
use crate::protocol::session::frontend::{self, Frame, Request, Target};
use crate::protocol::session::rules::{End, LimitsSource};
use crate::protocol::statement::{self, LIMITS_SETTING};
use crate::protocol::wire::tag::backend::CLOSE_COMPLETE;
use crate::protocol::wire::{PgError, SqlState, Status, to_client};

impl Session {
    /// Answers what it can. Returns how many bytes that took, and what the rest needs unless it needs more bytes.
    pub fn plan(
        &mut self,
        input: &[u8],
        may_choose: MayChoose<'_>,
        out: &mut BytesMut,
    ) -> Result<(usize, Option<Need>), End> {
        let mut used = 0;
        loop {
            used += self.drop_rest(&input[used..]);
            if let Some((frame, refusal)) = self.unread_frame(&input[used..]) {
                if self.skipping.is_none() {
                    self.fail(&frame, &refusal, out);
                }
                self.drop_unread(&frame);
                used += frame.bytes.len();
                continue;
            }
            let frame = frontend::next(&input[used..], self.rules.max_query_size)?;
            let Some(frame) = frame.filter(|_| !self.has_had_its_turn()) else { return Ok((used, None)) };
            let end = used + frame.bytes.len();
            match self.answer(&frame, &input[end..], may_choose, out)? {
                Local::Answered(more) => used = end + more,
                Local::Incomplete => return Ok((used, None)),
                Local::NeedsServer => return Ok((used, self.need(&input[used..]))),
            }
        }
    }

    /// Fails the message that `input` starts with, which [`Session::plan`] wanted a server for. Returns how
    /// many bytes that took.
    pub fn refuse(&mut self, input: &[u8], refusal: &PgError, out: &mut BytesMut) -> Result<usize, End> {
        let Some(frame) = frontend::next(input, self.rules.max_query_size)? else { return Ok(0) };
        self.note_refused(frame.request, 0);
        // What was sent behind a BEGIN without waiting must not run, and commit, outside its transaction.
        if self.status == Status::Idle && self.opens_block_for_more(input) {
            self.status = Status::InBlock;
        }
        self.fail(&frame, refusal, out);
        Ok(frame.bytes.len())
    }

    /// Answers the message that `input` starts with if it is a lone `SHOW landlord.limits`, so that a tenant
    /// that is over its limits can read them. Returns how many bytes that took.
    pub fn show_limits(
        &mut self,
        input: &[u8],
        source: &dyn LimitsSource,
        out: &mut BytesMut,
    ) -> Option<usize> {
        const MAX_LENGTH: usize = 64;
        let frame =
            frontend::next(input, MAX_LENGTH).ok().flatten().filter(|_| self.status == Status::Idle)?;
        let Request::Query(text) = frame.request else { return None };
        statement::is_show_limits(text).then(|| {
            to_client::text_columns(out, [LIMITS_SETTING.as_bytes()].into_iter(), 0);
            to_client::text_row(out, [&*source.limits()].into_iter());
            to_client::command_complete(out, "SHOW");
            to_client::ready(out, self.status);
            self.statements.remove(b"");
            frame.bytes.len()
        })
    }

    fn answer(
        &mut self,
        frame: &Frame<'_>,
        following: &[u8],
        may_choose: MayChoose<'_>,
        out: &mut BytesMut,
    ) -> Result<Local, End> {
        match frame.request {
            Request::Terminate => return Err(End::Terminated),
            Request::Sync => {
                self.skipping = None;
                to_client::ready(out, self.status);
            }
            Request::Flush | Request::CopyData | Request::CopyEnd => self.dropping = frame.missing,
            _ if self.skipping.is_some() => {
                self.skip(frame);
            }
            // A pinned server may have a statement or a cursor of that name.
            Request::Close(target) if self.pin.is_none() || self.status == Status::Failed => {
                if let Target::Statement(name) = target {
                    self.statements.remove(name);
                }
                to_client::bare(out, CLOSE_COMPLETE);
            }
            _ if !self.rules.defers_begin && self.status == Status::Idle => return Ok(Local::NeedsServer),
            _ => match self.defer(frame, following, may_choose, out) {
                Local::NeedsServer if self.status == Status::Failed => {
                    let message =
                        "current transaction is aborted, commands ignored until end of transaction block";
                    self.note_refused(frame.request, 0);
                    self.fail(frame, &PgError::new(SqlState::IN_FAILED_TRANSACTION, message), out);
                }
                local => return Ok(local),
            },
        }
        Ok(Local::Answered(0))
    }
}
