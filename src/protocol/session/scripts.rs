//! Query and FunctionCall: the messages that are a whole unit, and are answered up to ReadyForQuery.

use super::effects::{Arguments, Verdict};
use super::exchange::Intake;
use super::ledger::{Fate, Note, Reply};
use super::link::Link;
use super::request::Frame;
use super::requests::Taken;
use crate::protocol::statement::{self, Class, Purpose};
use crate::protocol::wire::{PgError, to_server};

impl Link<'_> {
    /// `before` is how long the ledger was before anything was sent for this message's sake.
    pub(super) fn query(&mut self, frame: &Frame<'_>, text: &[u8], before: usize) -> Taken {
        let scan = statement::scan(text, self.session.dialect());
        let refused = match self.server.exchange.refusal.take() {
            Some(refusal) => Some((0, *refusal)),
            None => match self.vet(&scan, Arguments::default()) {
                Verdict::Pass => None,
                Verdict::Refuse(at, refusal) => Some((at, refusal)),
                Verdict::Switch(id) => {
                    self.switch(id);
                    return Taken::NotYet;
                }
            },
        };
        if let Some((at, _)) = refused {
            self.note_refused(frame.request, at);
        }
        self.remember(text, &scan);
        self.start_running(|link| {
            if !statement::is_ping(text) {
                link.provide(&scan, None);
            }
        });
        let note = match self.rewrite(text, &scan, refused) {
            Some((edited, rewrite)) => {
                to_server::query(&mut self.out.to_server, edited);
                Note::Rewritten(Box::new(rewrite))
            }
            None => {
                self.forward(frame);
                Note::None
            }
        };
        self.await_script(note, before);
        Taken::Yes
    }

    pub(super) fn call_function(&mut self, frame: &Frame<'_>, before: usize) -> Taken {
        if let Err(refusal) = self.vet_purpose(Purpose::Write, &mut { self.server.exchange.intent }) {
            self.session.dropping = frame.missing;
            self.refuse_call(refusal, before);
            return Taken::Yes;
        }
        self.server.exchange.may_commit_write |= !self.session.in_block();
        self.start_running(|link| link.enter_context(Class::Utility, None));
        self.forward(frame);
        self.await_script(Note::Call, before);
        Taken::Yes
    }

    /// Sends a Query that fails in the call's place, and is answered as the call would be.
    pub(super) fn refuse_call(&mut self, refusal: PgError, before: usize) {
        let scan = statement::scan(b"", self.session.dialect());
        if let Some((edited, rewrite)) = self.rewrite(b"", &scan, Some((0, refusal))) {
            self.start_running(|_| {});
            to_server::query(&mut self.out.to_server, edited);
            self.await_script(Note::Rewritten(Box::new(rewrite)), before);
        }
    }

    fn await_script(&mut self, note: Note, before: usize) {
        self.expect(Reply::Script, Fate::Forward, note);
        let exchange = &mut self.server.exchange;
        exchange.added_for_script = self.server.ledger.len() - before;
        (exchange.completed, exchange.intake) = (0, Intake::Barred);
    }
}
