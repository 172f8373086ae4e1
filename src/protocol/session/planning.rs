//! Reads a client that has no server: answers what needs none, and says what the rest needs.

use std::sync::Arc;

use bytes::BytesMut;

use super::lookahead::Need;
use super::prepared::Statement;
use super::request::{self, Frame, Request, Target};
use super::{End, Host, Session};
use crate::protocol::statement::{self, LIMITS_SETTING};
use crate::protocol::wire::{PgError, Severity, SqlState, Status, to_client};

pub(crate) enum Plan {
    /// Nothing can be done until more bytes arrive.
    Wait,
    Server(Need),
}

/// The result of trying to answer a message without a server.
pub(super) enum Local {
    /// It was answered, together with this many bytes after it.
    Answered(usize),
    Incomplete,
    NeedsServer,
}

impl Session {
    /// Answers what it can, and returns how many bytes that took and what the rest needs.
    pub(crate) fn plan(&mut self, input: &[u8], out: &mut BytesMut) -> Result<(usize, Plan), End> {
        let mut used = 0;
        loop {
            used += self.drop_remainder(&input[used..]);
            let Some(frame) = request::next(&input[used..], self.rules.max_query_size)? else {
                return Ok((used, Plan::Wait));
            };
            let end = used + frame.bytes.len();
            match self.answer(&frame, &input[end..], out)? {
                Local::Answered(more) => used = end + more,
                Local::Incomplete => return Ok((used, Plan::Wait)),
                Local::NeedsServer => {
                    return Ok((used, self.need(&input[used..]).map_or(Plan::Wait, Plan::Server)));
                }
            }
        }
    }

    /// Fails the message that `input` starts with, which [`Session::plan`] wanted a server for. Returns how
    /// many bytes that took.
    pub(crate) fn refuse(
        &mut self,
        input: &[u8],
        refusal: &PgError,
        out: &mut BytesMut,
    ) -> Result<usize, End> {
        let Some(frame) = request::next(input, self.rules.max_query_size)? else { return Ok(0) };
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
    pub(crate) fn show_limits(&mut self, input: &[u8], host: &dyn Host, out: &mut BytesMut) -> Option<usize> {
        const MAX_LENGTH: usize = 64;
        let frame =
            request::next(input, MAX_LENGTH).ok().flatten().filter(|_| self.status == Status::Idle)?;
        let Request::Query(text) = frame.request else { return None };
        statement::is_show_limits(text).then(|| {
            to_client::text_result(out, LIMITS_SETTING, &host.limits());
            to_client::command_complete(out, "SHOW");
            to_client::ready(out, self.status);
            self.unnamed = None;
            frame.bytes.len()
        })
    }

    pub(super) fn drop_remainder(&mut self, input: &[u8]) -> usize {
        let count = self.dropping.min(input.len());
        self.dropping -= count;
        count
    }

    pub(super) fn statement(&self, name: &[u8]) -> Option<&Arc<Statement>> {
        if name.is_empty() { self.unnamed.as_ref() } else { self.names.get(name) }
    }

    pub(super) fn fail(&mut self, frame: &Frame<'_>, refusal: &PgError, out: &mut BytesMut) {
        refusal.write(Severity::Error, out);
        self.dropping = frame.missing;
        if self.status == Status::InBlock {
            self.status = Status::Failed;
        }
        if matches!(frame.request, Request::Query(_) | Request::Parse { name: [], .. }) {
            self.unnamed = None;
        }
        match frame.request {
            Request::Query(_) | Request::FunctionCall => to_client::ready(out, self.status),
            _ => self.skipping = true,
        }
    }

    fn answer(&mut self, frame: &Frame<'_>, following: &[u8], out: &mut BytesMut) -> Result<Local, End> {
        match frame.request {
            Request::Terminate => return Err(End::Terminated),
            Request::Sync => {
                self.skipping = false;
                to_client::ready(out, self.status);
            }
            Request::Flush | Request::CopyData | Request::CopyEnd => self.dropping = frame.missing,
            _ if self.skipping => {
                self.dropping = frame.missing;
                self.note_refused(frame.request, 0);
            }
            // A pinned server may have a statement or a cursor of that name.
            Request::Close(target) if self.pin.is_none() || self.status == Status::Failed => {
                match target {
                    Target::Statement([]) => self.unnamed = None,
                    Target::Statement(name) => drop(self.names.remove(name)),
                    Target::Portal(_) => {}
                }
                to_client::bare(out, b'3');
            }
            _ if !self.rules.hold_begin && self.status == Status::Idle => return Ok(Local::NeedsServer),
            _ => match self.hold(frame, following, out) {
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
