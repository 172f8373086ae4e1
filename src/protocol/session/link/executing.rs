//! Judges SQL's EXECUTE by the statement that it runs, and keeps track of what SQL makes on the server.

use std::sync::Arc;

use super::joined::Link;
use crate::protocol::model::Reach;
use crate::protocol::session::text::{NO_TYPES, Text};
use crate::protocol::statement::{Effect, Lexer, PinReason, Token, Verb};
use crate::protocol::wire::PgError;

/// A statement of the protocol may itself be an EXECUTE. Longer chains are not followed.
const MAX_CHAIN: usize = 8;

impl Link<'_> {
    /// Notes an effect of the statement `sql`. Returns the name of the prepared statement that it runs, if any.
    pub(super) fn follow_prepared<'e>(
        &mut self,
        effect: &'e Effect,
        sql: &[u8],
    ) -> Result<Option<&'e [u8]>, PgError> {
        let (objects, dialect) = (&mut self.server.objects, self.session.dialect());
        match effect {
            Effect::Names(Verb::Execute, name) => return Ok(Some(name)),
            Effect::Names(Verb::Prepare, name) => {
                let mut lexer = Lexer::new(sql, dialect);
                lexer.find(|token: &Token<'_>| token.is("as"));
                let query = Text::new(&sql[lexer.span().end..], NO_TYPES, dialect);
                objects.prepare(name, query, self.session.statements.share())?;
            }
            Effect::Names(Verb::Deallocate, name) => objects.deallocate(name),
            Effect::DeallocatesAll | Effect::DiscardsAll => objects.deallocate_all(),
            _ => {}
        }
        Ok(None)
    }

    fn prepared_text(&self, name: &[u8]) -> Option<&Arc<Text>> {
        let parsed = self.session.statements.get(name).filter(|_| !name.is_empty());
        parsed.map(|statement| &statement.text).or_else(|| self.server.objects.prepared(name))
    }

    /// Adds to `reach` what the prepared statement of this name may do. Code may have replaced it, so what was
    /// suspected stays so.
    pub(super) fn add_prepared<'n>(&'n self, reach: &mut Reach, mut name: &'n [u8]) {
        for _ in 0..MAX_CHAIN {
            let Some(text) = self.prepared_text(name) else { return };
            let scan = &text.analysis.scan;
            for part in scan.parts() {
                reach.merge(&self.classifier().reach(&text.sql, &text.analysis, part).executed());
            }
            let next = scan.effects.iter().find_map(|located| match &located.effect {
                Effect::Names(Verb::Execute, name) => Some(name),
                _ => None,
            });
            let Some(next) = next else { return };
            name = next;
        }
    }

    /// The transaction is over, and it is known what pins the client.
    pub(super) fn settle_objects(&mut self) {
        let (objects, pin) = (&mut self.server.objects, self.session.pin);
        if pin != Some(PinReason::TempTable) {
            objects.temporary.clear();
        }
        if pin.is_none() {
            objects.deallocate_all();
            self.server.must_close |= objects.had_foreign_connection();
        }
    }
}
