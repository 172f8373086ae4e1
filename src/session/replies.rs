//! Matches the server's messages to the ledger, and passes on those that are the client's.

use memchr::memmem;

use super::End;
use super::exchange::{Copied, Intake, Link, Progress, Remainder, Stage, Tenure, Unnamed};
use super::ledger::{Entry, Fate, Note, Reply};
use super::prepared::Names;
use crate::wire::read::{self, Reader};
use crate::wire::{Header, Refusal, Severity, SqlState, Status, to_client};

/// How much of a message is awaited before it is looked at. Only rows and the text of errors are longer.
const MAX_HEAD: usize = 512 * 1024;

/// One message, or the start of a long one.
#[derive(Clone, Copy)]
struct Message<'a> {
    tag: u8,
    bytes: &'a [u8],
    missing: usize,
}

impl<'a> Message<'a> {
    fn body(&self) -> &'a [u8] {
        &self.bytes[Header::SIZE..]
    }
}

fn out_of_step() -> End {
    End::Fatal(Refusal::new(SqlState::PROTOCOL_VIOLATION, "the server sent a message that nothing asked for"))
}

/// The server's objection to a setting, as PostgreSQL would raise it at login.
fn bad_setting(error: &[u8]) -> Refusal {
    let known = [
        SqlState::UNDEFINED_OBJECT,
        SqlState::INSUFFICIENT_PRIVILEGE,
        SqlState("55P02"),
        SqlState::FEATURE_NOT_SUPPORTED,
    ];
    let code = known.into_iter().find(|code| code.0.as_bytes() == read::field(error, b'C'));
    Refusal::new(
        code.unwrap_or(SqlState::INVALID_PARAMETER_VALUE),
        String::from_utf8_lossy(read::field(error, b'M')),
    )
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

    fn pass(&mut self, message: Message<'_>) {
        self.out.to_client.extend_from_slice(message.bytes);
        (self.server.exchange.downstream.forward, self.server.exchange.pristine) = (true, false);
    }

    fn receive(&mut self, message: Message<'_>) -> Result<(), End> {
        let fate = self.fate();
        match message.tag {
            b'E' => return self.error(message),
            b'S' => {
                let mut body = Reader(message.body());
                let (name, value) = body.cstr().zip(body.cstr()).ok_or_else(out_of_step)?;
                self.server.reported.set(name, value);
            }
            // Until a handover is complete, these are meant for whoever had the server before.
            b'A' if self.server.exchange.tenure == Tenure::Kept
                || fate != Fate::Handover && !self.server.exchange.stale =>
            {
                self.pass(message)
            }
            b'N' if self.is_clients_notice() => self.pass_report(message),
            b'A' | b'N' => {}
            b'Z' => return self.ready(message),
            _ => return self.result(message),
        }
        Ok(())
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

    fn pass_report(&mut self, message: Message<'_>) {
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
                if matches!(note, Note::Reuses(_)) {
                    to_client::bare(&mut self.out.to_client, b'1');
                }
                self.session.tally.rows += u64::from(matches!(tag, b'D' | b'd'));
                self.pass(message);
            }
            (Fate::Probe, b'D', note) => {
                self.server.exchange.probe.take_row(message.body(), note);
                self.server.exchange.probe.failed |= message.missing > 0;
            }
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
        self.session.tally.statements += 1;
        let index = self.server.exchange.completed;
        self.server.exchange.completed +=
            usize::from(self.server.ledger.front().is_some_and(|entry| entry.reply == Reply::Script));
        let replaced = self.server.ledger.front().and_then(|entry| match &entry.note {
            Note::Rewritten(rewrite) => rewrite.tag(index),
            _ => None,
        });
        match replaced {
            Some(tag) => {
                to_client::command_complete(&mut self.out.to_client, tag);
                self.server.exchange.pristine = false;
            }
            _ => self.pass(message),
        }
        match message.body() {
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

    fn error(&mut self, message: Message<'_>) -> Result<(), End> {
        let code = read::field(message.body(), b'C');
        let is_fatal = read::field(message.body(), b'V') != b"ERROR";
        let Some(entry) = self.server.ledger.front() else {
            self.pass(message);
            // A statement timeout can strike between two messages of a batch.
            self.session.skipping = true;
            return if is_fatal || self.server.exchange.intake != Intake::Open {
                Err(End::ServerFatal)
            } else {
                Ok(())
            };
        };
        // No reset lets a server that has had temporary tables take another `temp_buffers`.
        let is_worn = memmem::find(read::field(message.body(), b'D'), b"temp_buffers").is_some();
        if let (Fate::Handover, Note::Setting, false) =
            (entry.fate, &entry.note, is_fatal || is_worn || code == b"57014")
        {
            return Err(End::BadSetting(bad_setting(message.body())));
        }
        let is_stale = matches!(entry.note, Note::Reuses(_)) && code == b"0A000";
        let is_lost = code == b"26000"
            && entry.reply != Reply::Result
            && (entry.fate != Fate::Forward || matches!(entry.note, Note::Uses | Note::Reuses(_)));
        let is_unfit = matches!(entry.fate, Fate::Handover | Fate::Context);
        let nothing_ran = !matches!(entry.reply, Reply::Result | Reply::Script | Reply::Ready);
        self.server.condemned |= is_fatal || is_unfit;
        if self.server.may_retry() && (is_unfit || is_stale || is_lost || is_fatal && nothing_ran) {
            self.session.distrusts_cache = is_stale;
            self.take_back(self.server.ledger.len());
            (self.server.condemned, self.server.exchange.progress) = (true, Progress::Retry);
            return Ok(());
        }
        if is_fatal {
            self.pass(message);
            return Err(End::ServerFatal);
        }
        // The pooler's own transaction has failed, and would pass for the client's.
        if entry.fate == Fate::Handover || entry.fate == Fate::Context && self.server.exchange.opened_block {
            return Err(End::Fatal(Refusal::new(
                SqlState::CONNECTION_FAILURE,
                "the server connection could not be prepared",
            )));
        }
        self.report(message, code);
        self.skip();
        if is_lost {
            self.server.distrust_statements();
            self.server.exchange.probe.ask_again();
        }
        Ok(())
    }

    /// Gives the client the error, or the refusal that it stands for.
    fn report(&mut self, message: Message<'_>, code: &[u8]) {
        let Some(entry) = self.server.ledger.front() else { return };
        if entry.fate == Fate::Probe {
            self.server.exchange.probe.failed = true;
            return;
        }
        self.session.tally.errors += 1;
        self.server.exchange.pristine = false;
        if let Note::Reuses(statement) = &entry.note {
            to_client::bare(&mut self.out.to_client, b'1');
            if code == b"0A000" {
                self.server.cache.evict(statement, &self.server.scope);
            }
        }
        let reason = self.server.exchange.cancel_reason.take_if(|_| code == b"57014");
        let refusal = match &entry.note {
            Note::Refuses(refusal) => Some(&**refusal),
            Note::Rewritten(rewrite) => rewrite.refusal(message.body()),
            _ => None,
        };
        match refusal.or(reason.as_deref()) {
            Some(refusal) => refusal.write(Severity::Error, &mut self.out.to_client),
            None => self.pass_report(message),
        }
    }

    /// Drops the entries that the server skips after an error: all up to the next Sync.
    fn skip(&mut self) {
        let (ledger, exchange) = (&mut self.server.ledger, &mut self.server.exchange);
        if exchange.intake == Intake::CopyIn {
            exchange.intake = Intake::Barred;
        }
        (exchange.refusal, exchange.at_boundary, exchange.owes_parse) = (None, false, false);
        if exchange.stage != Stage::Running && !self.session.held.is_empty() {
            self.session.status = Status::Failed;
        }
        match ledger.front_mut() {
            Some(Entry { reply: Reply::Script | Reply::Ready, .. }) | None => {
                return exchange.copied = Copied::Nothing;
            }
            // A Parse that fails takes the unnamed statement with it.
            Some(Entry { note: Note::Unnamed(previous), .. }) => *previous = None,
            Some(_) => {}
        }
        let last = ledger.back().map(|entry| (entry.reply, entry.fate));
        let is_synced = std::mem::take(&mut exchange.copied) == Copied::DataAndSync;
        let ends_unit = matches!(last, Some((Reply::Ready, _)));
        // A Query whose own preparation failed is answered as a Query is: with ReadyForQuery.
        exchange.owes_sync = is_synced
            || matches!(last, Some((Reply::Script, _))) && ledger.len() <= exchange.added_for_script;
        self.session.skipping =
            !exchange.owes_sync && !matches!(last, Some((Reply::Ready, Fate::Forward | Fate::Probe)));
        self.take_back(self.server.ledger.len() - usize::from(ends_unit));
    }

    /// Undoes, latest first, what was noted for the first `count` entries.
    fn take_back(&mut self, count: usize) {
        let (session, server) = (&mut *self.session, &mut *self.server);
        for entry in server.ledger.drain(..count).rev() {
            match entry.note {
                Note::Named(name) => drop(session.names.remove(&name)),
                Note::Closed(name, statement) => session.names.insert(name, statement),
                Note::Unnamed(previous) => (session.unnamed, server.unnamed) = (previous, Unnamed::Unknown),
                Note::ServerUnnamed => server.unnamed = Unnamed::Unknown,
                Note::Cached(statement) => server.cache.evict(&statement, &server.scope),
                Note::Own(own) => server.own.remove(own),
                Note::Stray(name) => server.cache.strays.push(name),
                _ => {}
            }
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
