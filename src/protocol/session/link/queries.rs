//! Query and FunctionCall: the messages that are a whole batch, and are answered up to ReadyForQuery.

use super::joined::{Link, Taken};
use super::vetting::Verdict;
use crate::protocol::session::frontend::Frame;
use crate::protocol::session::parsed::Arguments;
use crate::protocol::session::pipeline::{Disposition, OnReply};
use crate::protocol::session::rewrite::Rewrite;
use crate::protocol::statement::{self, Class, Scan};
use crate::protocol::wire::PgError;

impl Link<'_> {
    pub(super) fn query(&mut self, frame: &Frame<'_>, text: &[u8], refusal: Option<PgError>) -> Taken {
        self.server.transaction.batch.release_replies();
        let scan = statement::scan(text, self.session.dialect());
        let refused = match refusal
            .map_or_else(|| self.vet(&scan, Arguments::default()), |refusal| Verdict::Refuse(0, refusal))
        {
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
        self.remember(text, &scan);
        self.start_running(|link| {
            if !statement::is_ping(text) {
                link.provide(&scan, None);
            }
        });
        if !self.send_edited(text, &scan, refused) {
            self.server.pipeline.forward(frame);
        }
        self.server.transaction.await_replies();
        Taken::Yes
    }

    pub(super) fn call_function(&mut self, frame: &Frame<'_>, refusal: Option<PgError>) {
        self.server.transaction.batch.release_replies();
        self.start_running(|link| link.enter_context(Class::Utility, None));
        if let Verdict::Refuse(_, refusal) =
            refusal.map_or_else(|| self.vet_unseen(), |refusal| Verdict::Refuse(0, refusal))
        {
            // A Query that fails is answered just as a call that fails.
            self.session.dropping = frame.missing;
            self.send_edited(b"", &statement::scan(b"", self.session.dialect()), Some((0, refusal)));
        } else {
            self.server.transaction.batch.note_writes(None);
            self.server.pipeline.forward(frame).on_reply = OnReply::FunctionCall;
        }
        self.server.transaction.await_replies();
    }

    /// Returns false, and sends nothing, if the text can go as it is.
    fn send_edited(&mut self, text: &[u8], scan: &Scan, refused: Option<(usize, PgError)>) -> bool {
        let is_timed = self.context().is_some_and(|context| context.times_statements);
        let edit = Rewrite::new(text, scan, refused, is_timed, |name, scope| self.keeping_block(name, scope));
        let Some((edited, rewrite)) = edit else { return false };
        self.server.pipeline.query(&edited, Disposition::Forward).on_reply =
            OnReply::Rewritten(Box::new(rewrite));
        true
    }
}
