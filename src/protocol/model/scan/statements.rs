//! Tells statements apart by their first words.

use super::query::Until;
use super::{Command, Effects, Identifier, Language, Lexer, Qualified, Scanner, Token};

impl Scanner<'_> {
    pub(super) fn statement(&mut self) {
        let start = self.lexer;
        let word = match self.lexer.next() {
            None | Some(Token::Symbol(b';')) => return,
            Some(Token::Word(word)) => Identifier::unquoted(word),
            Some(Token::Symbol(b'(')) => Identifier::exact(b"select"),
            Some(_) => Identifier::exact(b""),
        };
        match word.bytes() {
            b"select" | b"insert" | b"update" | b"delete" | b"merge" | b"with" | b"values" | b"table" => {
                (self.lexer, self.is_visible) = (start, self.language == Language::Statement);
                self.read_query(Until::End);
            }
            word if self.utility(word) => {}
            _ => {
                self.note(Effects::UNREADABLE);
                (self.lexer, self.uses_rows) = (start, false);
                self.query.expect_from();
                self.read_query(Until::End);
            }
        }
    }

    /// Reads the rest of a statement that is no query. False if `word` begins none.
    fn utility(&mut self, word: &[u8]) -> bool {
        match word {
            b"set" => self.set(),
            b"reset" => self.reset(),
            b"show" => self.show(),
            b"create" => self.create(),
            b"alter" => self.alter(),
            b"drop" => self.drop_objects(),
            b"grant" | b"revoke" | b"comment" | b"security" | b"reassign" | b"import" => {
                self.changes_schema(true);
                self.skip_statement();
            }
            b"refresh" => self.refresh(),
            b"truncate" => self.truncate(),
            b"copy" => self.copy(),
            b"do" => self.anonymous_block(),
            b"explain" => self.explain(),
            b"declare" => self.declare(),
            b"prepare" => self.prepare(),
            b"call" | b"execute" => {
                self.note(Effects::RUNS_CODE | Effects::UNKNOWN.when(word == b"execute"));
                self.read_query(Until::End);
            }
            _ => {
                let Some(effects) = self.fixed_effects(word) else { return false };
                self.note(effects);
                self.skip_statement();
            }
        }
        true
    }

    fn fixed_effects(&mut self, word: &[u8]) -> Option<Effects> {
        let in_code = self.language != Language::Statement;
        Some(match word {
            b"commit" | b"rollback" if in_code => Effects::ENDS_TRANSACTION,
            b"commit" => Effects::WRITES.when(self.lexer.eat(&["prepared"])),
            b"begin" | b"start" | b"end" | b"rollback" | b"abort" | b"savepoint" | b"release" | b"lock"
            | b"fetch" | b"move" | b"checkpoint" => Effects::NONE,
            b"vacuum" | b"analyze" | b"analyse" | b"reindex" | b"cluster" => Effects::WRITES,
            b"listen" => Effects::LISTENS,
            b"notify" => Effects::NOTIFIES | Effects::WRITES,
            b"unlisten" | b"close" => Effects::FREES,
            b"deallocate" => Effects::FREES | Effects::OPAQUE.when(in_code),
            b"discard" if self.lexer.eat(&["all"]) => {
                Effects::FREES | Effects::SETS_BUILT_IN | Effects::SETS_ROLE
            }
            b"discard" => Effects::FREES,
            b"load" => Effects::UNREADABLE | Effects::PROCESS_MEMORY,
            _ => return None,
        })
    }

    pub(super) fn procedural_statement(&mut self) {
        let start = self.lexer;
        let word = match self.lexer.next() {
            None | Some(Token::Symbol(b';')) => return,
            // A label, `<<name>>`, and an option, `#name value`.
            Some(Token::Symbol(b'<')) => return self.skip(4),
            Some(Token::Symbol(b'#')) => return self.skip(2),
            Some(Token::Word(word)) => Identifier::unquoted(word),
            Some(_) => Identifier::exact(b""),
        };
        let is_assigned = matches!(self.lexer.peek(), Some(Token::Symbol(b':' | b'=' | b'.' | b'[')));
        match word.bytes() {
            b"declare" => self.in_declarations = true,
            b"begin" => self.in_declarations = false,
            b"else" | b"loop" => {}
            _ if self.in_declarations || is_assigned => {
                if self.in_declarations {
                    self.found.declared.extend(declared_type(self.lexer));
                }
                self.lexer = start;
                self.expression(Until::End);
            }
            b"exception" => self.found.has_branches = true,
            b"if" | b"elsif" | b"elseif" | b"when" | b"case" | b"while" | b"for" | b"foreach" => {
                self.found.has_branches = true;
                self.expression(Until::Body);
            }
            b"open" => {
                self.lexer.next();
                self.expression(Until::End);
            }
            b"end" | b"get" | b"close" | b"null" => self.skip_statement(),
            word @ (b"execute" | b"return" | b"perform" | b"raise" | b"assert" | b"exit" | b"continue") => {
                if word == b"execute" {
                    self.dynamic_sql();
                }
                self.expression(Until::End);
            }
            _ => {
                self.lexer = start;
                self.statement();
            }
        }
    }

    /// PL/pgSQL runs an expression as a SELECT, so it may have a FROM.
    fn expression(&mut self, until: Until) {
        self.query.expect_from();
        self.read_query(until);
    }

    /// Looks at what follows PL/pgSQL's EXECUTE.
    pub(super) fn dynamic_sql(&mut self) {
        self.note(Effects::DYNAMIC);
        let mut ahead = self.lexer;
        let is_format = ahead.eat(&["format"]) | ahead.eat_symbol(b'(');
        if let Some(string @ (Token::Text(..) | Token::Verbatim(_))) = ahead.next() {
            let is_whole = !is_format && ahead.peek() != Some(Token::Symbol(b'|'));
            self.nested(string, Language::Sql, !is_whole);
        }
    }

    fn anonymous_block(&mut self) {
        let (mut body, mut is_readable) = (Token::Unread, true);
        self.note(Effects::RUNS_CODE);
        while let Some(token) = self.lexer.next().filter(|token| *token != Token::Symbol(b';')) {
            if token.is("language") {
                let name = self.lexer.next().and_then(|name| name.identifier().or_else(|| name.constant()));
                is_readable = name.is_some_and(|name| name == b"plpgsql");
            } else {
                body = token;
            }
        }
        if is_readable {
            self.nested(body, Language::PlPgSql, false)
        } else {
            self.note(Effects::INTERPRETED)
        }
    }

    fn explain(&mut self) {
        let is_analyze = |token: Token<'_>| token.is("analyze") || token.is("analyse");
        let mut ahead = self.lexer;
        let is_query = |token: Token<'_>| {
            token == Token::Symbol(b'(')
                || ["select", "with", "values", "table"].iter().any(|word| token.is(word))
        };
        if ahead.eat_symbol(b'(') && !ahead.peek().is_some_and(is_query) {
            let options = ahead.by_ref().take_while(|token| *token != Token::Symbol(b')'));
            self.uses_rows &= options.filter(|token| is_analyze(*token)).count() > 0;
            self.lexer = ahead;
        } else {
            self.uses_rows &= self.eat_any(&["analyze", "analyse"]);
            self.lexer.eat(&["verbose"]);
        }
        self.found.is_only_planned |= !self.uses_rows && self.language == Language::Statement;
        if self.lexer.eat(&["create"]) {
            self.create();
        } else if self.lexer.eat(&["refresh"]) {
            self.refresh();
        } else {
            let is_prepared = self.lexer.eat(&["execute"]);
            self.note(Effects::UNKNOWN.when(is_prepared));
            self.read_query(Until::End);
        }
    }

    fn declare(&mut self) {
        self.lexer.next();
        while !self.lexer.at_statement_end() && !self.lexer.eat(&["for"]) {
            if self.lexer.eat(&["with", "hold"]) {
                self.note(Effects::HELD_CURSOR);
            } else {
                self.lexer.next();
            }
        }
        self.read_query(Until::End);
    }

    fn prepare(&mut self) {
        self.is_definition = true;
        // PREPARE TRANSACTION has no AS.
        if self.read_query(Until::As) {
            let is_own = self.language == Language::Statement;
            self.note(if is_own { Effects::VISIBLE_STATE } else { Effects::OPAQUE });
            self.found.is_only_planned |= is_own;
            // The session judges the query at each EXECUTE, but sees none of those that code makes.
            (self.is_definition, self.uses_rows) = (false, self.uses_rows && !is_own);
            self.read_query(Until::End);
        }
    }

    fn copy(&mut self) {
        self.lexer.eat(&["binary"]);
        if let Some(table) = Qualified::read(&mut self.lexer) {
            if self.lexer.eat_symbol(b'(') {
                self.lexer.find(|token| *token == Token::Symbol(b')'));
            }
            let command = if self.lexer.eat(&["from"]) { Command::Insert } else { Command::Select };
            self.relation(&table, command, true);
        }
        self.read_query(Until::End);
    }

    fn truncate(&mut self) {
        self.lexer.eat(&["table"]);
        loop {
            self.lexer.eat(&["only"]);
            let Some(table) = Qualified::read(&mut self.lexer) else { break };
            self.relation(&table, Command::Truncate, true);
            self.lexer.eat_symbol(b'*');
            if !self.lexer.eat_symbol(b',') {
                break;
            }
        }
        self.note(Effects::UNKNOWN.when(self.lexer.peek() == Some(Token::Symbol(b'&'))));
        self.skip_statement();
    }
}

/// The type or table that a variable is declared with, unless it has a schema. `rest` stands after the variable.
fn declared_type(mut rest: Lexer<'_>) -> Option<Identifier> {
    rest.eat(&["constant"]);
    let name = Identifier::of(rest.next()?)?;
    let is_column = |mut rest: Lexer<'_>| rest.nth(2) == Some(Token::Symbol(b'%')) && rest.eat(&["type"]);
    (rest.peek() != Some(Token::Symbol(b'.')) || is_column(rest)).then_some(name)
}
