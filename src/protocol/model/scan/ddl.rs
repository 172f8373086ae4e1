//! Reads CREATE, ALTER and DROP: whether they change the schema, and what they run while they do.

use super::query::Until;
use super::{Command, Effects, Qualified, Scanner, Token, UseTarget};
use crate::protocol::model::names::EVENT_TRIGGERS;

impl Scanner<'_> {
    /// Notes a DDL statement, whose object is either permanent or temporary.
    pub(super) fn changes_schema(&mut self, is_permanent: bool) {
        self.note(Effects::WRITES | Effects::VARIES | Effects::CHANGES_SCHEMA.when(is_permanent));
        self.uses(UseTarget::Other(EVENT_TRIGGERS), false);
    }

    /// A table that the model lacks is temporary, or so new that the model is known to be out of date.
    fn is_permanent(&self, table: Option<Qualified>) -> bool {
        table.is_none_or(|table| {
            let is_known =
                !self.names.is_complete || self.names.find(&self.names.relations, &table).is_some();
            let may_be_known = is_known || self.is_guess || table.schema.is_some();
            may_be_known && !table.is_temporary() && !self.is_temporary_table(&table)
        })
    }

    pub(super) fn create(&mut self) {
        self.lexer.eat(&["or", "replace"]);
        self.eat_any(&["global", "local"]);
        let is_temporary = self.eat_any(&["temp", "temporary"]);
        self.eat_any(&["unlogged", "unique", "recursive"]);
        if self.lexer.eat(&["table"]) || self.lexer.eat(&["materialized", "view"]) {
            return self.create_table(is_temporary);
        }
        if self.lexer.eat(&["index"]) {
            while !self.lexer.at_statement_end() && !self.lexer.next().is_some_and(|token| token.is("on")) {}
            return self.alter_table(Effects::NONE);
        }
        let kind = self.lexer.next().unwrap_or(Token::Unread);
        self.lexer.eat(&["if", "not", "exists"]);
        let name = Qualified::read(&mut self.lexer);
        let is_temporary = is_temporary || name.is_some_and(|it| it.is_temporary());
        // The same transaction may use the extension, before the model knows what that keeps.
        let extension = Effects::UNREADABLE | Effects::PROCESS_MEMORY;
        self.note(Effects::TEMP_OBJECT.when(is_temporary) | extension.when(kind.is("extension")));
        self.changes_schema(!is_temporary);
        if !is_temporary || !kind.is("view") {
            return self.skip_statement();
        }
        self.is_definition = true;
        if self.read_query(Until::As) {
            self.is_definition = false;
            self.found.is_temporary_view = self.language == super::Language::Statement;
            self.read_query(Until::End);
        }
        self.add_temporary(name);
    }

    fn add_temporary(&mut self, table: Option<Qualified>) {
        self.temporary_tables.extend(table.map(|table| table.name));
        self.found.temporary_tables.extend(table.map(|table| table.name));
    }

    fn create_table(&mut self, is_temporary: bool) {
        self.lexer.eat(&["if", "not", "exists"]);
        let table = Qualified::read(&mut self.lexer);
        let is_temporary = is_temporary || table.is_some_and(|table| table.is_temporary());
        let uses_rows = std::mem::replace(&mut self.uses_rows, false);
        self.is_definition = true;
        if self.read_query(Until::As) {
            (self.uses_rows, self.is_definition) = (uses_rows, false);
            let is_prepared = self.lexer.eat(&["execute"]);
            self.note(Effects::UNKNOWN.when(is_prepared));
            self.read_query(Until::End);
        }
        self.note(Effects::TEMP_OBJECT.when(is_temporary && !self.query.drops_on_commit));
        self.add_temporary(table.filter(|_| is_temporary));
        self.changes_schema(!is_temporary);
    }

    /// Reads what follows the INTO of a SELECT, and returns whether the new table is permanent.
    pub(super) fn select_into(&mut self) -> bool {
        self.eat_any(&["global", "local"]);
        let mut ahead = self.lexer;
        let is_prefix =
            ahead.nth(1).is_some_and(|next| !next.is("from") && !matches!(next, Token::Symbol(_)));
        let is_temporary = is_prefix && self.eat_any(&["temp", "temporary"]);
        self.lexer.eat(&["unlogged"]);
        self.lexer.eat(&["table"]);
        let table = Qualified::read(&mut self.lexer);
        let is_temporary = is_temporary || table.is_some_and(|it| it.is_temporary());
        self.found.temporary_tables.extend(table.filter(|_| is_temporary).map(|table| table.name));
        self.note(Effects::TEMP_OBJECT.when(is_temporary));
        !is_temporary
    }

    pub(super) fn alter(&mut self) {
        // Checking or rewriting the rows of a table may run any of its constraints and defaults.
        if self.lexer.eat(&["table"]) {
            return self.alter_table(Effects::UNREADABLE);
        }
        let runs_code = self.eat_any(&["domain", "extension"]);
        self.note(Effects::UNREADABLE.when(runs_code));
        self.changes_schema(true);
        self.skip_statement();
    }

    fn alter_table(&mut self, effects: Effects) {
        self.lexer.eat(&["if", "exists"]);
        self.lexer.eat(&["only"]);
        let table = Qualified::read(&mut self.lexer);
        self.note(effects);
        self.changes_schema(self.is_permanent(table));
        (self.uses_rows, self.is_definition) = (false, true);
        self.read_query(Until::End);
    }

    pub(super) fn drop_objects(&mut self) {
        let mut is_permanent = !self.eat_any(&["table", "view", "sequence"]);
        self.lexer.eat(&["if", "exists"]);
        loop {
            let table = Qualified::read(&mut self.lexer);
            is_permanent |= self.is_permanent(table);
            self.found.dropped_tables.extend(table.map(|table| table.name));
            if !self.lexer.eat_symbol(b',') {
                break;
            }
        }
        self.note(Effects::FREES);
        self.changes_schema(is_permanent);
        self.skip_statement();
    }

    pub(super) fn refresh(&mut self) {
        self.lexer.eat(&["materialized", "view"]);
        self.lexer.eat(&["concurrently"]);
        if let Some(view) = Qualified::read(&mut self.lexer) {
            self.relation(&view, Command::Insert, false);
        }
        self.changes_schema(false);
        self.skip_statement();
    }
}
