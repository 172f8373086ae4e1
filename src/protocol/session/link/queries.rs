//! Query and FunctionCall: the messages that are a whole batch, and are answered up to ReadyForQuery.

use super::joined::{Link, Taken};
use super::preludes::{Prelude, Preludes};
use super::vetting::Verdict;
use crate::protocol::session::analysis::Analysis;
use crate::protocol::session::frontend::Frame;
use crate::protocol::session::parsed::Arguments;
use crate::protocol::session::pipeline::{Disposition, OnReply};
use crate::protocol::session::rewrite::{Edit, PROGRESS, Rewrite, Spliced};
use crate::protocol::session::server::Portal;
use crate::protocol::session::text::Text;
use crate::protocol::statement::{Class, Effect};
use crate::protocol::wire::{PgError, Status};

impl Link<'_> {
    pub(super) fn query(&mut self, frame: &Frame<'_>, sql: &[u8], refusal: Option<PgError>) -> Taken {
        self.server.transaction.batch.release_replies();
        Text::analyse(sql, self.session.dialect(), |analysis| self.send_query(frame, sql, analysis, refusal))
    }

    fn send_query(
        &mut self,
        frame: &Frame<'_>,
        sql: &[u8],
        analysis: &Analysis,
        refusal: Option<PgError>,
    ) -> Taken {
        let (verdict, mut preludes) = match refusal {
            Some(refusal) => (Verdict::Refuse(0, refusal), Preludes::new()),
            None => self.vet(sql, analysis, Arguments::default()),
        };
        let refused = match verdict {
            Verdict::Pass => None,
            Verdict::Refuse(at, refusal) => {
                self.note_refused(frame.request, at);
                Some((at, refusal))
            }
            Verdict::Switch(id) => {
                self.switch(id);
                return Taken::NotYet;
            }
        };
        self.remember(sql, analysis);
        self.start_running(|link| {
            if !analysis.scan.is_ping {
                link.provide(sql, analysis, None);
                link.send_lasting_preludes(analysis.scan.class, &mut preludes);
            }
        });
        let edits =
            self.edits(sql, analysis, &preludes, refused.as_ref().map_or(sql.len(), |refused| refused.0));
        if refused.is_none() && preludes.iter().any(|prelude| prelude.1 == Prelude::DiscardPlans) {
            self.server.setup.discarded_plans();
        }
        if edits.is_empty() && refused.is_none() {
            self.server.pipeline.forward(frame);
            // We have answered the choice. Spaces in its place keep the positions of errors.
            if let Some(choice) =
                analysis.scan.parts().next().filter(|_| !self.server.held_replies.is_empty())
            {
                let unsent = self.server.unsent();
                let text = unsent.len() - sql.len() - 1;
                unsent[text..][choice.span.clone()].fill(b' ');
            }
        } else {
            self.server.held_replies.clear();
            self.send_edited(sql, edits, refused);
        }
        self.server.transaction.await_replies();
        Taken::Yes
    }

    pub(super) fn call_function(&mut self, frame: &Frame<'_>, refusal: Option<PgError>) {
        self.server.transaction.batch.release_replies();
        let (verdict, mut preludes) = refusal.map_or_else(
            || self.vet_unseen(b"", Arguments::default()),
            |refusal| (Verdict::Refuse(0, refusal), Preludes::new()),
        );
        self.start_running(|link| {
            link.provide_for_unseen(None);
            link.send_lasting_preludes(Class::Utility, &mut preludes);
        });
        if let Verdict::Refuse(_, refusal) = verdict {
            // A Query that fails is answered just as a call that fails.
            self.session.dropping = frame.missing;
            self.send_edited(b"", Vec::new(), Some((0, refusal)));
        } else {
            if self.session.status == Status::InBlock {
                self.send_preludes(&preludes, Portal::Internal);
            }
            self.server.pipeline.forward(frame).on_reply = OnReply::FunctionCall;
        }
        self.server.transaction.await_replies();
    }

    fn send_edited(&mut self, sql: &[u8], edits: Vec<Edit>, refused: Option<(usize, PgError)>) {
        let (edited, rewrite) = Rewrite::new(sql, edits, refused);
        self.server.pipeline.query(&edited, Disposition::Forward).on_reply =
            OnReply::Rewritten(Box::new(rewrite));
    }

    /// What must change in the statements before byte `end`.
    fn edits(&self, sql: &[u8], analysis: &Analysis, preludes: &Preludes, end: usize) -> Vec<Edit> {
        let (scan, mut staged) = (&analysis.scan, 0);
        let is_timed = self.context().is_some_and(|context| context.times_statements);
        let mut resets =
            scan.effects.iter().filter(|found| matches!(found.effect, Effect::Reset { .. })).peekable();
        let mut parts = scan.parts().take_while(|part| part.span.start < end).enumerate().peekable();
        let (mut edits, mut preludes) = (Vec::new(), preludes.iter().peekable());
        while let Some((index, part)) = parts.next() {
            let added = |index, at, sql| Edit { index, span: at..at, sql, kind: Spliced::Added };
            let mut after = None;
            while let Some(&(_, prelude)) = preludes.next_if(|prelude| prelude.0 == index) {
                edits.extend(self.prelude_block(prelude).map(|sql| added(index, part.span.start, sql)));
                if let Prelude::CheckAfter { check, fits_query: true } = prelude {
                    after = Some(format!(";{}", self.checking_block(check)));
                }
            }
            if let Some(Effect::Reset { name, scope, tag }) =
                resets.next_if(|reset| reset.index == index).map(|reset| &reset.effect)
                && let Some(sql) = self.keeping_block(name.as_deref(), *scope)
            {
                edits.push(Edit { index, span: part.span.clone(), sql, kind: Spliced::InPlaceOf(tag) });
            }
            if part.class == Class::Copy {
                self.edit_copy((sql, analysis.dialect), part, &mut staged, &mut edits);
            }
            self.edit_sequence_calls(sql, analysis, part, &mut edits);
            edits.extend(
                after.map(|sql| Edit { kind: Spliced::Check, ..added(index + 1, part.span.end, sql) }),
            );
            // A notice makes the server send at once what it would keep until the Query's end.
            if is_timed && part.takes_snapshot() && parts.peek().is_some() {
                edits.push(added(
                    index + 1,
                    part.span.end,
                    format!(";DO $$BEGIN RAISE INFO '{PROGRESS}'; END$$"),
                ));
            }
        }
        edits
    }
}
