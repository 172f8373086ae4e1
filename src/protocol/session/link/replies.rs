//! Matches the server's messages to the replies that it owes, and passes on those that are the client's.

use super::joined::Link;
use crate::protocol::session::pipeline::{Disposition, OnReply, PendingReply, Reply, Undo};
use crate::protocol::session::rewrite::{PROGRESS, Rewrite, Spliced};
use crate::protocol::session::rules::End;
use crate::protocol::session::server::ReplyRest;
use crate::protocol::session::transaction::Phase;
use crate::protocol::statement::PinReason;
use crate::protocol::wire::tag::backend::*;
use crate::protocol::wire::{Header, Message, PgError, SqlState, Status, read, to_client};

/// How much of a message is awaited before it is looked at. Only rows and the text of errors are longer.
const MAX_HEAD: usize = 512 * 1024;

fn out_of_step() -> End {
    End::Fatal(PgError::new(SqlState::PROTOCOL_VIOLATION, "the server sent a message that nothing asked for"))
}

impl Link<'_> {
    /// Takes what it can of the server's bytes, and returns how many.
    pub fn server_data(&mut self, input: &[u8]) -> Result<usize, End> {
        let mut used = 0;
        loop {
            let count = self.server.reply_rest.bytes.min(input.len() - used);
            if count > 0 && self.server.reply_rest.is_clients {
                self.reply().extend_from_slice(&input[used..used + count]);
            }
            (self.server.reply_rest.bytes, used) = (self.server.reply_rest.bytes - count, used + count);
            self.advance();
            if matches!(self.server.transaction.phase(), Phase::Retry(_)) {
                return Ok(used);
            }
            used += self.forward_rows(&input[used..]);
            used += self.swallow_handover(&input[used..]);
            let rest = &input[used..];
            let Some(header) = Header::peek(rest).map_err(|_| out_of_step())? else { return Ok(used) };
            let streams =
                matches!(header.tag, DATA_ROW | COPY_DATA) && self.disposition() == Disposition::Forward;
            if !streams && rest.len() < header.total().min(MAX_HEAD) {
                return Ok(used);
            }
            let bytes = &rest[..header.total().min(rest.len())];
            let message = Message { tag: header.tag, bytes, missing: header.total() - bytes.len() };
            self.server.reply_rest = ReplyRest { bytes: message.missing, is_clients: false };
            used += bytes.len();
            self.receive(message)?;
        }
    }

    pub(super) fn oldest(&self) -> Option<&PendingReply> {
        self.server.pipeline.pending().front()
    }

    fn disposition(&self) -> Disposition {
        self.oldest().map_or(Disposition::Forward, |pending| pending.disposition)
    }

    fn rewrite(&self) -> Option<&Rewrite> {
        if let OnReply::Rewritten(rewrite) = &self.oldest()?.on_reply { Some(rewrite) } else { None }
    }

    /// The index of the running statement in the rewritten text. An Execute has only one.
    fn running_statement(&self) -> usize {
        let in_query = self.oldest().is_some_and(|pending| pending.reply == Reply::SimpleQuery);
        if in_query { self.server.transaction.batch.running_statement() } else { 0 }
    }

    /// What the running statement is, if it is the pooler's.
    pub(super) fn spliced(&self) -> Option<&Spliced> {
        self.rewrite()?.spliced(self.running_statement())
    }

    /// Whether the statement that has just completed is followed by a check, which may yet fail it.
    fn is_checked(&self) -> bool {
        self.spliced() == Some(&Spliced::Check)
    }

    /// Passes on a run of whole rows in one copy.
    fn forward_rows(&mut self, input: &[u8]) -> usize {
        let mut end = 0;
        while self.oldest().is_some_and(|pending| pending.disposition == Disposition::Forward)
            && let Ok(Some(header @ Header { tag: DATA_ROW | COPY_DATA, .. })) = Header::peek(&input[end..])
            && header.total() <= input.len() - end
        {
            end += header.total();
            self.session.tally.rows += 1;
        }
        if end > 0 {
            self.reply().extend_from_slice(&input[..end]);
        }
        end
    }

    /// Drops a run of a handover's plain acknowledgements. The last is left, since things may follow from it.
    fn swallow_handover(&mut self, input: &[u8]) -> usize {
        let mut end = 0;
        while self
            .server
            .pipeline
            .pending()
            .get(1)
            .is_some_and(|next| next.disposition == Disposition::Handover)
            && let Some(PendingReply { reply, disposition: Disposition::Handover, .. }) = self.oldest()
            && let Ok(Some(header)) = Header::peek(&input[end..])
            && matches!((reply, header.tag), (Reply::Ack, BIND_COMPLETE) | (Reply::Result, COMMAND_COMPLETE))
            && header.total() <= input.len() - end
        {
            end += header.total();
            self.server.pipeline.answered();
        }
        end
    }

    pub(super) fn pass(&mut self, message: Message<'_>) {
        self.reply().extend_from_slice(message.bytes);
        self.server.reply_rest.is_clients = true;
    }

    /// Passes on an error or notice, with its position counted in the client's own text.
    pub(super) fn pass_report(&mut self, message: Message<'_>) {
        let rewrite = self.rewrite().filter(|_| message.missing == 0);
        match rewrite.map(|rewrite| rewrite.relocate(message, self.running_statement())) {
            Some(relocated) => self.reply().extend_from_slice(&relocated),
            None => self.pass(message),
        }
    }

    fn receive(&mut self, message: Message<'_>) -> Result<(), End> {
        if matches!(message.tag, ERROR_RESPONSE | NOTICE_RESPONSE | COPY_IN_RESPONSE | COPY_OUT_RESPONSE) {
            self.server.transaction.batch.release_replies();
        }
        match message.tag {
            ERROR_RESPONSE => return self.error(message),
            READY_FOR_QUERY => return self.ready(message),
            PARAMETER_STATUS => self.server.reported.hear(message.body()).ok_or_else(out_of_step)?,
            NOTIFICATION_RESPONSE if self.is_own_notification(message) => self.pass(message),
            NOTICE_RESPONSE if self.count_inserted(message) || self.take_captured(message) => {}
            NOTICE_RESPONSE if self.is_clients_notice(message) => self.pass_report(message),
            NOTIFICATION_RESPONSE | NOTICE_RESPONSE => {}
            _ => return self.result(message),
        }
        Ok(())
    }

    fn is_clients_notice(&self, message: Message<'_>) -> bool {
        // A client's Parse goes to the server under another name, and its warnings are the client's.
        let mut pending = self.server.pipeline.pending().iter();
        let is_parsing = matches!(pending.next(), Some(PendingReply { undo: Undo::Cached(_), .. }))
            && pending
                .find(|next| next.reply != Reply::Description)
                .is_some_and(|next| next.reply == Reply::Synthetic(Some(PARSE_COMPLETE)));
        let is_ours = self.rewrite().is_some() && read::field(message.body(), b'M') == PROGRESS.as_bytes();
        (is_parsing || self.disposition() == Disposition::Forward) && !is_ours
    }

    fn result(&mut self, message: Message<'_>) -> Result<(), End> {
        let pending = self.server.pipeline.pending().front().ok_or_else(out_of_step)?;
        let is_last = pending.reply.ends_with(message.tag).ok_or_else(out_of_step)?;
        match (pending.disposition, message.tag, &pending.on_reply) {
            (_, _, OnReply::Refuses(_)) => return Err(out_of_step()),
            (Disposition::Forward, COMMAND_COMPLETE, _) => self.command_complete(message),
            (Disposition::Forward, COPY_IN_RESPONSE, _) => {
                // Whatever was sent after the COPY would be taken for its data.
                if self.server.pipeline.pending().len() > 1 {
                    return Err(out_of_step());
                }
                self.server.transaction.enter(Phase::CopyIn { after_sync: false });
                self.pass(message);
            }
            (Disposition::Forward, tag, on_reply) => {
                match (tag, on_reply) {
                    (_, OnReply::SkippedParse(_)) => to_client::bare(self.reply(), PARSE_COMPLETE),
                    (PARAMETER_DESCRIPTION, OnReply::Types(statement)) => {
                        statement.learn_types(message.body())
                    }
                    _ => {}
                }
                self.session.tally.rows += u64::from(matches!(tag, DATA_ROW | COPY_DATA));
                self.pass(message);
            }
            (Disposition::Probe, DATA_ROW, OnReply::Pins) => {
                self.server.transaction.probe.take_pins(message.body())
            }
            (Disposition::Probe, DATA_ROW, OnReply::Channels) => {
                self.server.transaction.probe.take_channel(message.body())
            }
            (disposition, DATA_ROW, OnReply::TransactionNumber) => {
                let number =
                    read::columns(message.body()).find_map(|text| str::from_utf8(text?).ok()?.parse().ok());
                match (number, disposition) {
                    (Some(number), Disposition::Probe) => {
                        self.server.transaction.count.after_procedure(number)
                    }
                    (Some(number), _) => self.server.transaction.count.before_procedure(number),
                    (None, _) => {}
                }
            }
            (Disposition::Probe, DATA_ROW, _) => self.server.transaction.probe.take_setting(message.body()),
            (_, PARAMETER_DESCRIPTION, OnReply::Shape(..)) => self.preparer().described_types(message.body()),
            (_, _, OnReply::Shape(statement, key)) => {
                let (statement, key) = (statement.clone(), *key);
                if let Err(refusal) = self.preparer().compare_shape(&statement, key, message.body()) {
                    self.refuse_next(refusal);
                }
            }
            _ => {}
        }
        if is_last {
            self.server.pipeline.answered();
        }
        Ok(())
    }

    /// A statement's own tag cannot be forged from inside a function, so the few that matter are believed.
    fn command_complete(&mut self, message: Message<'_>) {
        let spliced = self.spliced().cloned();
        if self.oldest().is_some_and(|pending| pending.reply == Reply::SimpleQuery) {
            self.server.transaction.batch.complete_statement();
        }
        match spliced {
            Some(Spliced::Added) => return,
            Some(Spliced::Copy(step)) if !self.complete_copy_step(&step, message) => return,
            Some(Spliced::Copy(_)) => {}
            Some(Spliced::Check) => {
                let tag = std::mem::take(&mut self.server.transaction.batch.held_tag);
                return self.reply().extend_from_slice(&tag);
            }
            None if self.is_checked() => self.server.transaction.batch.held_tag = message.bytes.to_vec(),
            Some(Spliced::InPlaceOf(tag)) => to_client::command_complete(self.reply(), tag),
            Some(Spliced::Within) | None => self.pass(message),
        }
        self.session.tally.statements += 1;
        self.server.transaction.count.complete(message.body());
        // Unlike a seed, a computed setting is gone after RESET ALL, and must outlast a change of tenant.
        if self.session.unseen_pin != Some(PinReason::ComputedSetting) {
            self.session.unseen_pin = self.server.transaction.probe.unseen_pin().or(self.session.unseen_pin);
        }
        match message.body() {
            b"ROLLBACK\0" => self.server.transaction.probe.doubt(),
            b"PREPARE\0" => self.server.objects.confirm(),
            b"DEALLOCATE\0" => self.server.must_close |= self.preparer().deallocated(),
            b"DEALLOCATE ALL\0" => self.preparer().deallocated_all(),
            b"DISCARD SEQUENCES\0" => self.session.sequences.values = None,
            b"DISCARD ALL\0" => self.discarded(),
            _ => {}
        }
    }

    fn ready(&mut self, message: Message<'_>) -> Result<(), End> {
        let status = match message.body() {
            b"I" => Status::Idle,
            b"T" => Status::InBlock,
            b"E" => Status::Failed,
            _ => return Err(out_of_step()),
        };
        let is_awaited = |pending: &PendingReply| matches!(pending.reply, Reply::Ready | Reply::SimpleQuery);
        let answered = self.server.pipeline.answered().filter(is_awaited).ok_or_else(out_of_step)?;
        self.end_batch(&answered, status);
        Ok(())
    }
}
