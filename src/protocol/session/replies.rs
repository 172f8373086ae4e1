//! Matches the server's messages to the ledger, and passes on those that are the client's.

use super::End;
use super::exchange::{Intake, Progress, Remainder, Tenure};
use super::ledger::{Entry, Fate, Note, Reply};
use super::link::Link;
use super::prepared::Names;
use super::rewrite::{PROGRESS, Spliced};
use crate::protocol::wire::{Header, PgError, SqlState, Status, read, to_client};

/// How much of a message is awaited before it is looked at. Only rows and the text of errors are longer.
const MAX_HEAD: usize = 512 * 1024;

/// One message, or the start of a long one.
#[derive(Clone, Copy)]
pub(super) struct Message<'a> {
    tag: u8,
    bytes: &'a [u8],
    missing: usize,
}

impl<'a> Message<'a> {
    pub(super) fn body(&self) -> &'a [u8] {
        &self.bytes[Header::SIZE..]
    }
}

fn out_of_step() -> End {
    End::Fatal(PgError::new(SqlState::PROTOCOL_VIOLATION, "the server sent a message that nothing asked for"))
}

impl Link<'_> {
    /// Takes what it can of the server's bytes, and returns how many.
    pub(crate) fn server_data(&mut self, input: &[u8]) -> Result<usize, End> {
        let mut used = 0;
        loop {
            let downstream = &mut self.server.exchange.downstream;
            let count = downstream.bytes.min(input.len() - used);
            if downstream.forward {
                self.out.to_client.extend_from_slice(&input[used..used + count]);
            }
            (downstream.bytes, used) = (downstream.bytes - count, used + count);
            self.advance();
            if self.server.exchange.progress == Progress::Retry {
                return Ok(used);
            }
            used += self.forward_rows(&input[used..]);
            used += self.swallow_handover(&input[used..]);
            let rest = &input[used..];
            let Some(header) = Header::peek(rest).map_err(|_| out_of_step())? else { return Ok(used) };
            let streams = matches!(header.tag, b'D' | b'd') && self.fate() == Fate::Forward;
            if !streams && rest.len() < header.total().min(MAX_HEAD) {
                return Ok(used);
            }
            let bytes = &rest[..header.total().min(rest.len())];
            let message = Message { tag: header.tag, bytes, missing: header.total() - bytes.len() };
            self.server.exchange.downstream = Remainder { bytes: message.missing, forward: false };
            used += bytes.len();
            self.receive(message)?;
        }
    }

    fn fate(&self) -> Fate {
        self.server.ledger.front().map_or(Fate::Forward, |entry| entry.fate)
    }

    /// Passes on a run of whole rows in one copy.
    fn forward_rows(&mut self, input: &[u8]) -> usize {
        if self.server.ledger.front().is_none_or(|entry| entry.fate != Fate::Forward) {
            return 0;
        }
        let mut end = 0;
        while let Ok(Some(header @ Header { tag: b'D' | b'd', .. })) = Header::peek(&input[end..])
            && header.total() <= input.len() - end
        {
            end += header.total();
            self.session.tally.rows += 1;
        }
        self.server.exchange.pristine &= end == 0;
        self.out.to_client.extend_from_slice(&input[..end]);
        end
    }

    /// Drops a run of a handover's plain acknowledgements. The last is left, since things may follow from it.
    fn swallow_handover(&mut self, input: &[u8]) -> usize {
        let (ledger, mut end) = (&mut self.server.ledger, 0);
        while ledger.get(1).is_some_and(|next| next.fate == Fate::Handover)
            && let Some(Entry { reply, fate: Fate::Handover, .. }) = ledger.front()
            && let Ok(Some(header)) = Header::peek(&input[end..])
            && matches!((reply, header.tag), (Reply::Ack, b'2') | (Reply::Result, b'C'))
            && header.total() <= input.len() - end
        {
            end += header.total();
            ledger.pop_front();
        }
        end
    }

    pub(super) fn pass(&mut self, message: Message<'_>) {
        self.out.to_client.extend_from_slice(message.bytes);
        (self.server.exchange.downstream.forward, self.server.exchange.pristine) = (true, false);
    }

    fn receive(&mut self, message: Message<'_>) -> Result<(), End> {
        let fate = self.fate();
        match message.tag {
            b'E' => return self.error(message),
            b'S' => self.server.reported.hear(message.body()).ok_or_else(out_of_step)?,
            // Until a handover is complete, these are meant for whoever had the server before.
            b'A' if self.server.exchange.tenure == Tenure::Kept
                || fate != Fate::Handover && !self.server.exchange.stale =>
            {
                self.pass(message)
            }
            b'N' if self.is_progress_notice(message) => {}
            b'N' if self.is_clients_notice() => self.pass_report(message),
            b'A' | b'N' => {}
            b'Z' => return self.ready(message),
            _ => return self.result(message),
        }
        Ok(())
    }

    fn is_progress_notice(&self, message: Message<'_>) -> bool {
        matches!(self.server.ledger.front(), Some(Entry { note: Note::Rewritten(_), .. }))
            && read::field(message.body(), b'M') == PROGRESS.as_bytes()
    }

    /// A client's Parse goes to the server under another name, and its warnings are the client's.
    fn is_clients_notice(&self) -> bool {
        let mut entries = self.server.ledger.iter();
        let parsing = matches!(entries.next(), Some(Entry { note: Note::Cached(_), .. }))
            && entries
                .find(|entry| entry.reply != Reply::Description)
                .is_some_and(|entry| entry.reply == Reply::MadeUp(Some(b'1')));
        parsing || self.fate() == Fate::Forward
    }

    pub(super) fn pass_report(&mut self, message: Message<'_>) {
        match self.server.ledger.front() {
            Some(Entry { note: Note::Rewritten(rewrite), .. }) if message.missing == 0 => {
                rewrite.relocate(message.tag, message.body(), &mut self.out.to_client);
                self.server.exchange.pristine = false;
            }
            _ => self.pass(message),
        }
    }

    fn result(&mut self, message: Message<'_>) -> Result<(), End> {
        let entry = self.server.ledger.front().ok_or_else(out_of_step)?;
        let settles = match (entry.reply, message.tag) {
            (Reply::Ack, b'1' | b'2' | b'3')
            | (Reply::Description, b'T' | b'n')
            | (Reply::Result, b'C' | b'I' | b's') => true,
            (Reply::Description, b't') | (Reply::Script, b'T' | b'C' | b'I' | b'V') => false,
            (Reply::Result | Reply::Script, b'D' | b'G' | b'H' | b'd' | b'c') => false,
            _ => return Err(out_of_step()),
        };
        match (entry.fate, message.tag, &entry.note) {
            (_, _, Note::Refuses(_)) => return Err(out_of_step()),
            (Fate::Forward, b'C', _) => self.command_complete(message),
            (Fate::Forward, b'G', _) => {
                // Whatever was sent after the COPY would be taken for its data.
                if self.server.ledger.len() > 1 {
                    return Err(out_of_step());
                }
                self.server.exchange.intake = Intake::CopyIn;
                self.pass(message);
            }
            (Fate::Forward, tag, note) => {
                match (tag, note) {
                    (_, Note::Reuses(_)) => to_client::bare(&mut self.out.to_client, b'1'),
                    (b't', Note::Types(statement)) => statement.learn_types(message.body()),
                    _ => {}
                }
                self.session.tally.rows += u64::from(matches!(tag, b'D' | b'd'));
                self.pass(message);
            }
            (Fate::Probe, b'D', note) => self.server.exchange.probe.take_row(message.body(), note),
            (_, b't', _) => self.server.exchange.parameter_types = message.body().into(),
            (_, b'T' | b'n', Note::Shape(statement)) => {
                self.compare_shape(&statement.clone(), message.body())
            }
            _ => {}
        }
        if settles {
            self.server.ledger.pop_front();
        }
        Ok(())
    }

    /// A statement's own tag cannot be forged from inside a function, so these few are believed.
    fn command_complete(&mut self, message: Message<'_>) {
        let index = self.server.exchange.completed;
        self.server.exchange.completed +=
            usize::from(self.server.ledger.front().is_some_and(|entry| entry.reply == Reply::Script));
        let replaced = self.server.ledger.front().and_then(|entry| match &entry.note {
            Note::Rewritten(rewrite) => rewrite.spliced(index),
            _ => None,
        });
        match replaced {
            Some(Spliced::Added) => return,
            Some(Spliced::InPlaceOf(tag)) => {
                to_client::command_complete(&mut self.out.to_client, tag);
                self.server.exchange.pristine = false;
            }
            _ => self.pass(message),
        }
        self.session.tally.statements += 1;
        self.session.is_seeded |= self.server.exchange.probe.has_seeded();
        match message.body() {
            b"ROLLBACK\0" => self.server.exchange.probe.doubt(),
            b"DEALLOCATE\0" => self.deallocated(),
            tag @ (b"DEALLOCATE ALL\0" | b"DISCARD ALL\0") => {
                self.session.names = Names::default();
                self.server.forget_statements();
                if tag.starts_with(b"DISCARD") {
                    self.discarded();
                }
            }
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
        let is_awaited = |entry: &Entry| matches!(entry.reply, Reply::Ready | Reply::Script);
        let entry = self.server.ledger.pop_front().filter(is_awaited).ok_or_else(out_of_step)?;
        self.end_unit(&entry, status);
        Ok(())
    }
}
