//! Reads SQL or PL/pgSQL in one pass, for what it does by itself and for the objects that it uses.

mod ddl;
mod escapes;
mod overloads;
mod query;
mod settings;
mod statements;

use foldhash::HashSet;

pub(super) use self::escapes::without_escapes;
use self::query::Query;
use super::catalog::Command;
use super::effects::Effects;
use super::identifier::{Identifier, Qualified};
use super::names::{Names, Use, UseTarget};
use super::settings::Findings;
use crate::protocol::statement::{Dialect, Lexer, Token};

/// How many levels of code inside strings are read. Deeper code is opaque.
const MAX_NESTING: u8 = 4;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Language {
    /// One statement from a client.
    Statement,
    /// The body of a function.
    Sql,
    PlPgSql,
}

struct Fragment<'a> {
    string: Token<'a>,
    /// Whether it begins a value, and so perhaps a statement.
    is_leading: bool,
}

pub(super) struct Scanner<'a> {
    names: &'a Names,
    found: &'a mut Findings,
    visit: &'a mut dyn FnMut(Use),
    lexer: Lexer<'a>,
    dialect: Dialect,
    language: Language,
    nesting: u8,
    /// Whether this is no more than a guess at what some dynamic SQL will be.
    is_guess: bool,
    /// Whether the current statement surely uses the rows of the relations that it names.
    uses_rows: bool,
    /// Whether a name before a parenthesis may well be no function's, as in DDL.
    is_definition: bool,
    /// Whether the session reads the current statement's SET or `set_config` by itself.
    is_visible: bool,
    in_declarations: bool,
    temporary_tables: HashSet<Identifier>,
    /// What the code before the current statement did to the role and the path.
    viewer_changes: Effects,
    /// The strings of a function's body, from which its dynamic SQL may be put together.
    strings: Vec<Fragment<'a>>,
    query: Query,
}

impl<'a> Scanner<'a> {
    pub(super) fn new(
        names: &'a Names,
        (text, dialect, language): (&'a [u8], Dialect, Language),
        found: &'a mut Findings,
        visit: &'a mut dyn FnMut(Use),
    ) -> Self {
        Self {
            names,
            found,
            visit,
            lexer: Lexer::new(text, dialect),
            dialect,
            language,
            nesting: 0,
            is_guess: false,
            uses_rows: true,
            is_definition: false,
            is_visible: false,
            in_declarations: false,
            temporary_tables: HashSet::default(),
            viewer_changes: Effects::NONE,
            strings: Vec::new(),
            query: Query::default(),
        }
    }

    pub(super) fn run(mut self) {
        while self.lexer.peek().is_some() {
            // After a change of the schema, a name may no longer mean what the model says.
            self.uses_rows = !self.found.effects.has(Effects::CHANGES_SCHEMA);
            self.viewer_changes = self.found.effects & Effects::CHANGES_VIEWER;
            (self.is_definition, self.is_visible) = (false, false);
            self.query = Query::default();
            match self.language {
                Language::PlPgSql => self.procedural_statement(),
                _ => self.statement(),
            }
        }
        if self.found.effects.has(Effects::DYNAMIC_SQL) {
            std::mem::take(&mut self.strings).into_iter().for_each(|fragment| self.guess(fragment));
        }
    }

    fn guess(&mut self, Fragment { string, is_leading }: Fragment<'_>) {
        let computed = Effects::SETS_COMPUTED_NAME | Effects::SETS_COMPUTED_NAME_LOCALLY;
        let before = self.found.effects & computed;
        self.nested(string, Language::Sql, true);
        let text = string.constant().unwrap_or_default();
        // A `SET ` in the middle of a statement may belong to an UPDATE, and is no reason to pin.
        let may_set = is_leading && text.contains(&b' ');
        if !may_set && !Lexer::new(&text, self.dialect).any(|token| token.is("set_config")) {
            self.found.effects = self.found.effects.without(computed) | before;
        }
    }

    /// Reads the code inside a string.
    fn nested(&mut self, string: Token<'_>, language: Language, is_guess: bool) {
        let Some(text) = string.constant().filter(|_| self.nesting < MAX_NESTING) else {
            return self.note(Effects::DYNAMIC);
        };
        let (text, tenants) = (without_escapes(&text, self.dialect), self.found.tenants.len());
        let had_private_plan = self.found.effects.has(Effects::PRIVATE_PLAN);
        let (nesting, is_guess) = (self.nesting + 1, is_guess || !self.is_certain());
        let inner = Scanner::new(self.names, (&text, self.dialect, language), self.found, self.visit);
        Scanner { nesting, is_guess, ..inner }.run();
        if is_guess {
            self.found.tenants.truncate(tenants);
        }
        // Code in a string is planned anew each time, so its unknown names do not touch the statement's plan.
        self.found.effects = self.found.effects.without(Effects::PRIVATE_PLAN.when(!had_private_plan));
    }

    fn note(&mut self, effects: Effects) {
        self.found.effects |= effects;
    }

    fn is_certain(&self) -> bool {
        self.uses_rows && !self.is_guess
    }

    fn uses(&mut self, target: UseTarget, is_certain: bool) {
        let is_certain = is_certain && self.is_certain();
        (self.visit)(Use { target, is_certain, viewer_changes: self.viewer_changes });
    }

    fn is_temporary_table(&self, table: &Qualified) -> bool {
        (table.schema.is_none() || table.is_temporary()) && self.temporary_tables.contains(&table.name)
    }

    fn relation(&mut self, relation: &Qualified, command: Command, is_certain: bool) {
        self.note(Effects::VARIES | Effects::WRITES.when(command != Command::Select));
        if command == Command::Update && relation.name.bytes() == b"pg_settings" {
            self.note(Effects::SETS_COMPUTED_NAME);
        }
        if self.is_temporary_table(relation) {
            return self.note(Effects::USES_SEQUENCES.when(command == Command::Insert));
        }
        match self.names.find(&self.names.relations, relation) {
            Some(reference) => self.uses(UseTarget::Relation(reference, command), is_certain),
            None => self.note(Effects::UNKNOWN),
        }
    }

    fn skip(&mut self, tokens: usize) {
        self.lexer.by_ref().take(tokens).for_each(drop);
    }

    fn skip_statement(&mut self) {
        let mut depth = 0_usize;
        for token in self.lexer.by_ref() {
            match token {
                // In a client's one statement, a semicolon belongs to the body that is being defined.
                Token::Symbol(b';') if depth == 0 && self.language != Language::Statement => break,
                Token::Symbol(b'(') => depth += 1,
                Token::Symbol(b')') => depth = depth.saturating_sub(1),
                _ => {}
            }
        }
    }

    /// Consumes the next token if it is one of these keywords.
    fn eat_any(&mut self, words: &[&str]) -> bool {
        self.lexer.peek().is_some_and(|next| words.iter().any(|word| next.is(word)))
            && self.lexer.next().is_some()
    }
}
