//! Captures a client's [sequence values](crate::protocol::session::sequences), and gives them to statements that ask.

use super::joined::Link;
use crate::protocol::model::Reach;
use crate::protocol::session::analysis::Analysis;
use crate::protocol::session::frontend::Target;
use crate::protocol::session::parsed::Statement;
use crate::protocol::session::pipeline::{Disposition, OnReply};
use crate::protocol::session::prepared::Location;
use crate::protocol::session::rewrite::{Edit, Rewrite};
use crate::protocol::session::rules::Checkout;
use crate::protocol::session::sequences::{CAPTURED, MAX_SEQUENCES, UseStage, Values};
use crate::protocol::session::text::NO_TYPES;
use crate::protocol::statement::{Class, Lexer, Part, Purpose, sequence_calls};
use crate::protocol::wire::{Message, read};

/// How many calls of one text get a captured value, for each grows by some hundred bytes.
const MAX_CALLS: usize = 5000;

impl Link<'_> {
    /// Notes what one statement of the text `sql` has to do with sequences.
    pub(super) fn note_sequences(&mut self, reach: &Reach, sql: &[u8], analysis: &Analysis, part: &Part) {
        let (client, used) = (&mut self.session.sequences, &mut self.server.transaction.sequences);
        let statement = &sql[part.span.clone()];
        if reach.reads_sequences() {
            used.reads = true;
            if used.stage == UseStage::Untraceable {
                used.stage = UseStage::Withheld;
            } else if used.stage == UseStage::Unused
                && sequence_calls(statement, analysis.dialect).next().is_some()
            {
                client.note_asked();
            }
        }
        if reach.uses_sequences() {
            used.stage = used.stage.max(UseStage::Used);
        }
        if part.class != Class::Plain && client.values.is_some() {
            let starts_with = |words| Lexer::new(statement, analysis.dialect).eat(words);
            let ends = matches!(part.purpose, Purpose::End(_))
                || reach.may_end_transaction()
                || starts_with(&["prepare", "transaction"][..]);
            if ends && used.stage == UseStage::Used {
                used.stage = UseStage::Untraceable;
            } else if starts_with(&["discard", "sequences"][..]) {
                used.stage = used.stage.max(UseStage::Untraceable);
            }
        }
        if reach.uses_sequences() && client.count_run(analysis.template(sql, part).fingerprint) {
            let found = self.reached_sequences(statement, analysis);
            let reached = self.server.transaction.sequences.reached.get_or_insert_default();
            reached.retain(|oid| !found.contains(oid));
            reached.splice(..0, found);
            reached.truncate(MAX_SEQUENCES);
        }
    }

    /// The same for work whose text we do not have.
    pub(super) fn note_unseen_sequences(&mut self) {
        let used = &mut self.server.transaction.sequences;
        used.stage = used.stage.max(UseStage::Used);
        if self.session.sequences.has_asked {
            used.reached.get_or_insert_default();
        }
    }

    /// An error shows that the client asks for values which it no longer has.
    pub(super) fn note_missing_value(&mut self, error: &[u8]) {
        if matches!(read::field(error, b'R'), b"lastval" | b"currval_oid") {
            self.session.sequences.note_asked();
        }
    }

    fn reached_sequences(&self, statement: &[u8], analysis: &Analysis) -> Vec<u32> {
        let mut found = self.schema.model.sequences(statement, analysis.dialect, &self.classifier().viewer);
        found.truncate(MAX_SEQUENCES);
        found
    }

    /// Work with no tenant keeps the values, and another tenant's does not.
    fn is_for_another_tenant(&self, values: &Values) -> bool {
        let id = self.context().map_or("", |context| &context.id);
        !id.is_empty() && !values.tenant.is_empty() && *values.tenant != *id
    }

    /// Adds the edits that give captured values to one statement of `sql`.
    pub(super) fn edit_sequence_calls(
        &self,
        sql: &[u8],
        analysis: &Analysis,
        part: &Part,
        edits: &mut Vec<Edit>,
    ) {
        let used = &self.server.transaction.sequences;
        let may_answer = |values: &&Values| {
            used.reads
                && used.stage != UseStage::Withheld
                && part.class == Class::Plain
                && !self.is_for_another_tenant(values)
        };
        let Some(values) = self.session.sequences.values.as_deref().filter(may_answer) else { return };
        let (statement, checks_locks) = (&sql[part.span.clone()], used.stage != UseStage::Unused);
        let mut own = None;
        for call in
            sequence_calls(statement, analysis.dialect).take(MAX_CALLS.saturating_sub(edits.len() / 2))
        {
            let own = own.get_or_insert_with(|| self.reached_sequences(statement, analysis));
            edits.extend(
                values
                    .edits((part.index, part.span.start, statement), &call, own, checks_locks)
                    .into_iter()
                    .flatten(),
            );
        }
    }

    /// Where the statement that is about to be bound from `location` is, once it has its captured values.
    pub(super) fn with_sequence_values(
        &mut self,
        statement: &Statement,
        is_named: bool,
        location: Location,
    ) -> Location {
        let (text, mut edits) = (&statement.text, Vec::new());
        if let Some(part) = statement.scan().parts().next() {
            self.edit_sequence_calls(&text.sql, &text.analysis, part, &mut edits);
        }
        if edits.is_empty() {
            return location;
        }
        let server = &mut *self.server;
        // This fails, as the Bind would, if the statement's result has changed shape.
        if let (Location::Cached(name), true) = (location, is_named) {
            server.pipeline.describe(Target::Statement(name.as_bytes()), Disposition::Swallow);
        }
        let (sql, types) = (Rewrite::new(&text.sql, edits, None).0, statement.parameter_types());
        Location::Cached(server.statements.parse_temporary(
            &mut server.pipeline,
            &sql,
            types,
            Disposition::Swallow,
        ))
    }

    /// Asks an idle server for the values, if they may have changed and are worth it. Returns whether it has.
    pub(super) fn capture_sequences(&mut self) -> bool {
        if self.session.sequences.values.as_ref().is_some_and(|values| self.is_for_another_tenant(values)) {
            self.session.sequences.values = None;
        }
        if self.server.transaction.sequences.stage == UseStage::Unused {
            return false;
        }
        let reached = std::mem::take(&mut self.server.transaction.sequences).reached;
        let values = self.session.sequences.values.take();
        let keeps_server_for_good =
            self.server.transaction.checkout() == Checkout::Kept && self.session.pin.is_none();
        let Some(reached) = reached.filter(|_| !keeps_server_for_good && self.server.has_run()) else {
            return false;
        };
        let mut values = values.unwrap_or_default();
        if let Some(context) = self.context().filter(|context| !context.id.is_empty()) {
            values.tenant = context.id.clone();
        }
        let (server, sql) = (&mut *self.server, values.capture(&reached));
        server.statements.close_pending(&mut server.pipeline, Disposition::Probe);
        let name = server.statements.parse_temporary(
            &mut server.pipeline,
            sql.as_bytes(),
            NO_TYPES,
            Disposition::Probe,
        );
        server.pipeline.run(b"", name.as_bytes(), &[], Disposition::Probe).on_reply = OnReply::Sequences;
        server.transaction.sequences.updating = Some(values);
        server.transaction.count.skip_own();
        self.sync(Disposition::Probe);
        true
    }

    /// Takes the notice that answers a capture. False for any other.
    pub(super) fn take_captured(&mut self, notice: Message<'_>) -> bool {
        let updating = &mut self.server.transaction.sequences.updating;
        let report = || str::from_utf8(read::field(notice.body(), b'M')).ok()?.strip_prefix(CAPTURED);
        let Some(report) = updating.as_ref().and_then(|_| report()) else { return false };
        self.session.sequences.values = updating.take();
        self.session.sequences.values.iter_mut().for_each(|values| values.update(report));
        true
    }
}
