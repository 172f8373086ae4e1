//! Decides what an error from the server means: whose it is, what the server now skips, and whether to retry.

use memchr::memmem;

use super::End;
use super::exchange::{Intake, Progress, Stage};
use super::ledger::{Entry, Fate, Note, Reply};
use super::link::Link;
use super::replies::Message;
use super::server::Unnamed;
use crate::protocol::wire::{PgError, Severity, SqlState, Status, read, to_client};

/// Whether a setting was rejected that any other server would reject too.
fn is_bad_setting(entry: &Entry, error: &[u8]) -> bool {
    // No reset lets a server that has had temporary tables take another `temp_buffers`.
    let is_worn = memmem::find(read::field(error, b'D'), b"temp_buffers").is_some();
    matches!((entry.fate, &entry.note), (Fate::Handover, Note::Setting))
        && !is_worn
        && read::field(error, b'C') != b"57014"
}

/// The server's objection to a setting, as PostgreSQL would raise it at login.
fn bad_setting(error: &[u8]) -> PgError {
    let known = [
        SqlState::UNDEFINED_OBJECT,
        SqlState::INSUFFICIENT_PRIVILEGE,
        SqlState("55P02"),
        SqlState::FEATURE_NOT_SUPPORTED,
    ];
    let code = known.into_iter().find(|code| code.0.as_bytes() == read::field(error, b'C'));
    PgError::new(
        code.unwrap_or(SqlState::INVALID_PARAMETER_VALUE),
        String::from_utf8_lossy(read::field(error, b'M')),
    )
}

/// Whether the server lacks a statement that the pooler thought it had. A function can raise the same code, but
/// then the error says where.
fn is_lost(entry: &Entry, error: &[u8]) -> bool {
    read::field(error, b'C') == b"26000"
        && read::field(error, b'W').is_empty()
        && entry.reply != Reply::Result
        && (entry.fate != Fate::Forward || matches!(entry.note, Note::Uses | Note::Reuses(_)))
}

/// Whether a statement that was used in place of a Parse no longer fits its tables.
fn is_stale(entry: &Entry, error: &[u8]) -> bool {
    matches!(entry.note, Note::Reuses(_))
        && read::field(error, b'C') == b"0A000"
        && read::field(error, b'R') == b"RevalidateCachedQuery"
}

impl Link<'_> {
    pub(super) fn error(&mut self, message: Message<'_>) -> Result<(), End> {
        let code = read::field(message.body(), b'C');
        let is_fatal = read::field(message.body(), b'V') != b"ERROR";
        let Some(entry) = self.server.ledger.front() else { return self.unprompted_error(message, is_fatal) };
        if !is_fatal && is_bad_setting(entry, message.body()) {
            return Err(End::BadSetting(bad_setting(message.body())));
        }
        let (is_stale, is_lost) = (is_stale(entry, message.body()), is_lost(entry, message.body()));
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
            return Err(End::Fatal(PgError::new(
                SqlState::CONNECTION_FAILURE,
                "the server connection could not be prepared",
            )));
        }
        self.report(message, code);
        // A cancel or a timeout finds a COPY waiting for more, and so past the Sync.
        self.server.exchange.copy_synced &= code != b"57014";
        self.skip();
        if is_lost {
            self.server.distrust_statements();
            self.server.exchange.probe.ask_again();
        }
        Ok(())
    }

    fn unprompted_error(&mut self, message: Message<'_>, is_fatal: bool) -> Result<(), End> {
        self.pass(message);
        // A statement timeout can strike between two messages of a batch.
        self.session.skipping = true;
        if is_fatal || self.server.exchange.intake != Intake::Open { Err(End::ServerFatal) } else { Ok(()) }
    }

    /// Gives the client the error, or the refusal that it stands for.
    fn report(&mut self, message: Message<'_>, code: &[u8]) {
        let Some(entry) = self.server.ledger.front() else { return };
        if entry.fate == Fate::Probe {
            self.server.exchange.probe.failed = true;
            return;
        }
        self.session.tally.errors += 1;
        self.server.exchange.probe.statement_failed();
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
        let is_synced = std::mem::take(&mut exchange.copy_synced);
        match ledger.front_mut() {
            Some(Entry { reply: Reply::Script | Reply::Ready, .. }) | None => return,
            // A Parse that fails takes the unnamed statement with it.
            Some(Entry { note: Note::Unnamed(previous), .. }) => *previous = None,
            Some(_) => {}
        }
        let last = ledger.back().map(|entry| (entry.reply, entry.fate));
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
}
