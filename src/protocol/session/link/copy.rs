//! Sends a COPY into a table with row security as the three statements of a
//! [`StagedCopy`], and makes their replies look like those of one.

use super::joined::Link;
use crate::protocol::session::frontend::Target;
use crate::protocol::session::pipeline::{Disposition, OnReply};
use crate::protocol::session::rewrite::{Edit, Rewrite, Spliced};
use crate::protocol::session::server::Portal;
use crate::protocol::session::staging::{CopyStep, INSERTED, StagedCopy, failing};
use crate::protocol::session::text::{NO_TYPES, Text};
use crate::protocol::statement::{Dialect, Part};
use crate::protocol::wire::{Message, SqlState, read, to_client};

/// How many of one Query's statements may be staged, for each grows by some kilobytes.
const MAX_STAGED: usize = 1000;

fn number_after(prefix: &str, text: &[u8]) -> Option<u64> {
    str::from_utf8(text.strip_prefix(prefix.as_bytes())?).ok()?.trim_end_matches('\0').parse().ok()
}

impl Link<'_> {
    /// Adds the edits for a COPY that is part of the Query `sql`. `staged` counts those that needed any.
    pub(super) fn edit_copy(
        &self,
        (sql, dialect): (&[u8], Dialect),
        part: &Part,
        staged: &mut usize,
        edits: &mut Vec<Edit>,
    ) {
        let (index, start, end) = (part.index, part.span.start, part.span.end);
        let plan = || StagedCopy::plan(&sql[start..end], dialect, self.classifier());
        let Some(mut copy) = (*staged <= MAX_STAGED).then(plan).flatten() else { return };
        *staged += 1;
        if *staged > MAX_STAGED {
            let message =
                format!("one query may COPY into tables with row-level security {MAX_STAGED} times");
            copy.stage = failing(SqlState::PROGRAM_LIMIT_EXCEEDED, &message);
        }
        let edit = |index, span, sql, step| Edit { index, span, sql, kind: Spliced::Copy(step) };
        let (span, target) = copy.target;
        edits.extend([
            edit(index, start..start, copy.stage + ";", CopyStep::Stage),
            edit(index, start + span.start..start + span.end, target, copy.load),
            edit(index + 1, end..end, format!(";{}", copy.insert), CopyStep::Insert),
        ]);
    }

    /// Runs a staged COPY in place of the client's portal. False if this one needs no stage.
    pub(super) fn execute_copy(&mut self, portal: &[u8], text: &Text) -> bool {
        let Some(copy) = StagedCopy::plan(&text.sql, text.analysis.dialect, self.classifier()) else {
            return false;
        };
        self.server.pipeline.close(Target::Portal(portal), Disposition::Swallow);
        self.run_block(copy.stage, CopyStep::Stage);
        let (span, sql) = copy.target;
        self.run_edited(&text.sql, Edit { index: 0, span, sql, kind: Spliced::Copy(copy.load) });
        self.server.transaction.batch.copy.insert = Some(copy.insert.into());
        if !copy.is_from_client {
            self.finish_copy();
        }
        true
    }

    /// Call it when a COPY of the extended protocol has had all its data. The server would have taken the last step
    /// for some of that.
    pub(super) fn finish_copy(&mut self) {
        if let Some(insert) = self.server.transaction.batch.copy.insert.take() {
            self.server.close_portal(Portal::Internal, Disposition::Swallow);
            self.run_block(insert.into(), CopyStep::Insert);
        }
    }

    fn run_block(&mut self, sql: String, step: CopyStep) {
        self.run_edited(b"", Edit { index: 0, span: 0..0, sql, kind: Spliced::Copy(step) });
        self.server.close_portal(Portal::Internal, Disposition::Swallow);
    }

    fn run_edited(&mut self, sql: &[u8], edit: Edit) {
        let (sql, rewrite) = Rewrite::new(sql, vec![edit], None);
        let server = &mut *self.server;
        let name =
            server.statements.parse_temporary(&mut server.pipeline, &sql, NO_TYPES, Disposition::Swallow);
        let result = server.pipeline.run(Portal::Internal.name(), name.as_bytes(), &[], Disposition::Swallow);
        (result.disposition, result.on_reply) = (Disposition::Forward, OnReply::Rewritten(Box::new(rewrite)));
    }

    /// Takes the notice with the number of rows. False for any other.
    pub(super) fn count_inserted(&mut self, notice: Message<'_>) -> bool {
        let is_inserting = self.spliced() == Some(&Spliced::Copy(CopyStep::Insert));
        let rows = is_inserting.then(|| number_after(INSERTED, read::field(notice.body(), b'M'))).flatten();
        rows.inspect(|rows| self.server.transaction.batch.copy.rows = *rows).is_some()
    }

    /// One of the three statements has ended with this CommandComplete. Returns whether the client's COPY has.
    pub(super) fn complete_copy_step(&mut self, step: &CopyStep, message: Message<'_>) -> bool {
        let rows = &mut self.server.transaction.batch.copy.rows;
        match step {
            CopyStep::Stage => {}
            CopyStep::Load(_) => *rows = number_after("COPY ", message.body()).unwrap_or(0),
            CopyStep::Insert => {
                let tag = format!("COPY {rows}");
                to_client::command_complete(self.reply(), &tag);
            }
        }
        *step == CopyStep::Insert
    }
}
