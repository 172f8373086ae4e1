//! Decides what an error from the server means: whose it is, what the server now skips, and whether to retry.

use memchr::memmem;

use super::joined::Link;
use crate::protocol::session::client::SkipCause;
use crate::protocol::session::internal::TENANT_CHANGED;
use crate::protocol::session::pipeline::{Disposition, OnReply, PendingReply, Reply, SkipUntil, Undo};
use crate::protocol::session::rules::End;
use crate::protocol::session::transaction::Phase;
use crate::protocol::wire::tag::backend::PARSE_COMPLETE;
use crate::protocol::wire::{Message, PgError, Severity, SqlState, Status, read, to_client};

fn has_code(error: &[u8], code: SqlState) -> bool {
    read::field(error, b'C') == code.0.as_bytes()
}

/// Whether a setting was rejected that any other server would reject too.
fn is_bad_setting(failed: &PendingReply, error: &[u8]) -> bool {
    // No reset lets a server that has had temporary tables take another `temp_buffers`.
    let is_this_servers_fault = memmem::find(read::field(error, b'D'), b"temp_buffers").is_some();
    matches!((failed.disposition, &failed.on_reply), (Disposition::Handover, OnReply::Setting))
        && !is_this_servers_fault
        && !has_code(error, SqlState::QUERY_CANCELED)
}

/// The server's objection to a setting, as PostgreSQL would raise it at login.
fn bad_setting(error: &[u8]) -> PgError {
    let known = [
        SqlState::UNDEFINED_OBJECT,
        SqlState::INSUFFICIENT_PRIVILEGE,
        SqlState("55P02"),
        SqlState::FEATURE_NOT_SUPPORTED,
    ];
    let code =
        known.into_iter().find(|code| has_code(error, *code)).unwrap_or(SqlState::INVALID_PARAMETER_VALUE);
    PgError::new(code, String::from_utf8_lossy(read::field(error, b'M')))
}

/// Whether the server lacks a statement that the pooler thought it had. A function can raise the same code, but
/// then the error says where.
fn is_lost(failed: &PendingReply, error: &[u8]) -> bool {
    has_code(error, SqlState::INVALID_STATEMENT_NAME)
        && read::field(error, b'W').is_empty()
        && failed.reply != Reply::Result
        && (failed.disposition != Disposition::Forward
            || matches!(failed.on_reply, OnReply::UsesCached | OnReply::SkippedParse(_)))
}

/// Whether a statement that was used in place of a Parse no longer fits its tables.
fn is_stale(failed: &PendingReply, error: &[u8]) -> bool {
    matches!(failed.on_reply, OnReply::SkippedParse(_))
        && has_code(error, SqlState::FEATURE_NOT_SUPPORTED)
        && read::field(error, b'R') == b"RevalidateCachedQuery"
}

/// Whether the server could not read the text of a Query, and so ran none of its statements.
fn is_unreadable(error: &[u8]) -> bool {
    matches!(read::field(error, b'F'), b"scan.l" | b"gram.y" | b"parser.c" | b"mbutils.c")
        && read::field(error, b'W').is_empty()
}

/// Whether the server has not accepted a statement's syntax and names, or has not looked at them.
fn has_wrong_text(error: &[u8]) -> bool {
    matches!(read::field(error, b'C'), [b'4', b'2', ..] | b"3F000" | b"0A000" | b"25P02")
}

impl Link<'_> {
    pub(super) fn error(&mut self, message: Message<'_>) -> Result<(), End> {
        let error = message.body();
        let is_fatal = read::field(error, b'V') != b"ERROR";
        let Some(failed) = self.oldest() else { return self.unprompted_error(message, is_fatal) };
        if !is_fatal && is_bad_setting(failed, error) {
            return Err(End::BadSetting(bad_setting(error)));
        }
        let (disposition, is_stale, is_lost) =
            (failed.disposition, is_stale(failed, error), is_lost(failed, error));
        let is_unfit = matches!(disposition, Disposition::Handover | Disposition::Context);
        let nothing_ran = !matches!(failed.reply, Reply::Result | Reply::SimpleQuery | Reply::Ready);
        self.server.must_close |= is_fatal || is_unfit;
        if self.server.may_retry() && (is_unfit || is_stale || is_lost || is_fatal && nothing_ran) {
            self.start_over(is_stale);
            return Ok(());
        }
        if has_wrong_text(error) || self.server.templates.len() > 1 {
            // A misplaced quote leaves values among the words. Of several statements, some have not been read.
            self.server.templates.clear();
        }
        if is_fatal {
            self.pass(message);
            return Err(End::ServerFatal);
        }
        // The pooler's own transaction has failed, and would pass for the client's.
        if disposition == Disposition::Handover
            || is_unfit && self.server.transaction.batch.has_injected_block()
        {
            return Err(End::Fatal(PgError::new(
                SqlState::CONNECTION_FAILURE,
                "the server connection could not be prepared",
            )));
        }
        if self.server.transaction.batch.has_inline_handover() {
            self.server.setup.roll_back();
        }
        if self.oldest().is_some_and(|failed| matches!(failed.on_reply, OnReply::Sequences)) {
            self.skip(false);
            return Ok(());
        }
        if disposition == Disposition::Probe {
            self.server.transaction.probe.fail()
        } else {
            self.report(message)
        }
        self.skip(has_code(error, SqlState::QUERY_CANCELED));
        let is_forbidden =
            disposition == Disposition::Probe && has_code(error, SqlState::INSUFFICIENT_PRIVILEGE);
        if is_lost || is_forbidden && self.server.statements.assume_hardened() {
            self.server.statements.distrust();
            self.server.transaction.probe.ask_again();
        }
        Ok(())
    }

    fn start_over(&mut self, met_stale_statement: bool) {
        let (drained, owed) = self.server.pipeline.abandon();
        self.preparer().undo(owed);
        if met_stale_statement {
            self.preparer().distrust_cache();
        }
        self.server.must_close = true;
        self.server.transaction.enter(Phase::Retry(drained));
    }

    fn unprompted_error(&mut self, message: Message<'_>, is_fatal: bool) -> Result<(), End> {
        self.pass(message);
        // A statement timeout can strike between two messages of a batch.
        self.session.skipping = Some(SkipCause::ServerError);
        if is_fatal || *self.server.transaction.phase() != Phase::Open {
            Err(End::ServerFatal)
        } else {
            Ok(())
        }
    }

    /// Gives the client the error, or the refusal that it stands for.
    fn report(&mut self, message: Message<'_>) {
        self.session.tally.errors += 1;
        self.server.transaction.probe.statement_failed();
        let error = message.body();
        self.note_missing_value(error);
        if self.oldest().is_some_and(|failed| failed.reply == Reply::SimpleQuery) && is_unreadable(error) {
            self.server.held_replies.clear();
        }
        let refusal = match self.oldest().map(|failed| &failed.on_reply) {
            Some(OnReply::ChecksTenant | OnReply::Rewritten(_))
                if memmem::find(read::field(error, b'M'), TENANT_CHANGED.as_bytes()).is_some() =>
            {
                Some(Box::new(self.tenant_changed_unseen()))
            }
            Some(OnReply::Refuses(refusal)) => Some(refusal.clone()),
            Some(OnReply::Rewritten(rewrite)) => rewrite.refusal(error).cloned().map(Box::new),
            Some(&OnReply::SkippedParse(key)) => {
                to_client::bare(self.reply(), PARSE_COMPLETE);
                if has_code(error, SqlState::FEATURE_NOT_SUPPORTED) {
                    self.server.statements.evict(key);
                }
                None
            }
            _ => None,
        };
        let is_cancel = has_code(error, SqlState::QUERY_CANCELED);
        match refusal.or_else(|| is_cancel.then(|| self.server.transaction.batch.take_cancel_reason())?) {
            Some(refusal) => refusal.write(Severity::Error, self.reply()),
            None => self.pass_report(message),
        }
    }

    /// Follows the server as it skips what was sent after the request that failed, up to the next Sync.
    fn skip(&mut self, was_cancelled: bool) {
        let transaction = &mut self.server.transaction;
        // A cancel or a timeout finds a COPY waiting for more, and so past the Sync.
        let swallowed_sync = *transaction.phase() == Phase::CopyIn { after_sync: true } && !was_cancelled;
        if matches!(transaction.phase(), Phase::CopyIn { .. }) {
            transaction.await_replies();
        }
        transaction.take_refusal();
        transaction.owed_check = None;
        transaction.batch.take_boundary();
        if !self.server.has_run() && !self.session.deferred.is_empty() {
            self.session.status = Status::Failed;
        }
        let Some((end, mut skipped)) = self.server.pipeline.fail() else { return };
        let end = if swallowed_sync { SkipUntil::WeSync } else { end };
        if end == SkipUntil::WeSync {
            self.server.transaction.enter(Phase::AwaitingReplies { then_sync: true });
        }
        let is_ours = skipped.first().is_some_and(|failed| matches!(failed.on_reply, OnReply::Refuses(_)));
        let cause = if is_ours { SkipCause::Refusal } else { SkipCause::ServerError };
        self.session.skipping = (end == SkipUntil::ClientSyncs).then_some(cause);
        // A Parse that fails takes the unnamed statement with it.
        if let Some(PendingReply { undo: Undo::Unnamed(previous), .. }) = skipped.first_mut() {
            *previous = None;
        }
        self.preparer().undo(skipped);
    }
}
