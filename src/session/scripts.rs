//! Query and FunctionCall: the messages that are a whole unit, and are answered up to ReadyForQuery.

use super::effects::{Arguments, Verdict};
use super::exchange::Intake;
use super::ledger::{Fate, Note, Reply};
use super::link::Link;
use super::request::Frame;
use super::requests::Taken;
use crate::statement::{self, Class};
use crate::wire::to_server;

impl Link<'_> {
    /// `before` is how long the ledger was before anything was sent for this message's sake.
    pub(super) fn query(&mut self, frame: &Frame<'_>, text: &[u8], before: usize) -> Taken {
        let scan = statement::scan(text, self.session.dialect());
        let refused = match self.server.exchange.refusal.take() {
            Some(refusal) => Some((None, *refusal)),
            None => match self.vet(&scan, Arguments::default()) {
                Verdict::Pass => None,
                Verdict::Refuse(located, refusal) => Some((Some(located), refusal)),
                Verdict::Switch(id) => {
                    self.switch(id);
                    return Taken::NotYet;
                }
            },
        };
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

    pub(super) fn call_function(&mut self, frame: &Frame<'_>, before: usize) {
        self.start_running(|link| link.enter_context(Class::Utility, None));
        self.forward(frame);
        self.await_script(Note::Call, before);
    }

    fn await_script(&mut self, note: Note, before: usize) {
        self.expect(Reply::Script, Fate::Forward, note);
        let exchange = &mut self.server.exchange;
        exchange.added_for_script = self.server.ledger.len() - before;
        (exchange.completed, exchange.intake) = (0, Intake::Barred);
    }
}
