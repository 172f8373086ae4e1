//! Reads a query or an expression, and tells relations and functions from columns, aliases and CTEs.

mod clauses;
mod nesting;
mod syntax;

use self::nesting::Level;
pub(super) use self::nesting::Query;
use self::syntax::is_syntax;
use super::settings::first_argument;
use super::{Command, Effects, Fragment, Identifier, Language, Lexer, Qualified, Scanner, Token, UseTarget};
use crate::protocol::model::names::{ANY_QUERY, TYPE_INPUT};

/// Where to stop, if the statement does not end first.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Until {
    End,
    /// The THEN or LOOP that ends a condition of PL/pgSQL.
    Body,
    As,
}

/// What came before a word.
#[derive(Clone, Copy, PartialEq, Eq)]
enum After {
    /// AS, or the `::` of a cast: a label or a type follows.
    AsOrCast,
    Dot,
    /// A table, subquery or function in FROM: an alias may follow.
    FromItem,
    /// SELECT or a comma: a column may follow.
    ListStart,
    Other,
}

fn is_operator(byte: u8) -> bool {
    b"+-*/<>=~!@#%^&|`?".contains(&byte)
}

impl<'a> Scanner<'a> {
    /// Returns whether it stopped at `until` rather than at the end of the statement.
    pub(super) fn read_query(&mut self, until: Until) -> bool {
        self.uses(UseTarget::Other(ANY_QUERY), false);
        let (mut after, mut previous) = (After::Other, Token::Unread);
        while let Some(token) = self.lexer.next() {
            let expects_relation = std::mem::take(&mut self.query.expects_relation);
            after = match token {
                Token::Symbol(b';') => break,
                Token::Symbol(symbol) => self.symbol(symbol, expects_relation),
                Token::Word(_) if self.is_end(token, until) => return true,
                Token::Word(word) => {
                    let word = Identifier::unquoted(word);
                    let may_be_keyword = !matches!(after, After::AsOrCast | After::Dot);
                    let keyword = may_be_keyword.then(|| self.keyword(&word, after, expects_relation));
                    keyword.flatten().unwrap_or_else(|| self.name(word, after, expects_relation))
                }
                Token::Name(_) => Identifier::of(token)
                    .map_or(After::Other, |name| self.name(name, after, expects_relation)),
                Token::Text(..) | Token::Verbatim(_) if self.language == Language::PlPgSql => {
                    let is_leading = matches!(previous, Token::Symbol(b'=' | b'(')) || previous.is("default");
                    self.strings.push(Fragment { string: token, is_leading });
                    After::Other
                }
                _ => After::Other,
            };
            previous = token;
        }
        self.close_set_configs(0);
        self.query.recursive_at = None;
        self.begin(Level::default());
        if let Some(is_permanent) = self.query.creates_table.take() {
            self.changes_schema(is_permanent);
        }
        false
    }

    fn is_end(&self, token: Token<'_>, until: Until) -> bool {
        match until {
            Until::End => false,
            _ if self.query.depth() > 0 || self.query.open_cases > 0 => false,
            Until::Body => token.is("then") || token.is("loop"),
            Until::As => token.is("as"),
        }
    }

    fn symbol(&mut self, symbol: u8, expects_relation: bool) -> After {
        match symbol {
            b'(' | b'[' => self.query.open(expects_relation),
            b')' | b']' => {
                self.close_set_configs(self.query.depth());
                self.query.close();
                return if self.query.level.in_from { After::FromItem } else { After::Other };
            }
            b',' => {
                self.next_argument();
                self.query.expects_relation = self.query.level.in_from;
                if self.query.level.in_with {
                    self.common_table();
                }
                return After::ListStart;
            }
            b'.' => return After::Dot,
            b':' if self.lexer.eat_symbol(b':') => return After::AsOrCast,
            _ if is_operator(symbol) && !self.names.operators.is_empty() => self.operator(symbol),
            _ => {}
        }
        After::Other
    }

    fn operator(&mut self, first: u8) {
        let (mut symbol, mut length) = ([first; 64], 1);
        let mut ahead = self.lexer;
        while let Some(Token::Symbol(next)) = ahead.next()
            && is_operator(next)
            && ahead.span().start == self.lexer.span().end
            && length < symbol.len()
        {
            (symbol[length], length, self.lexer) = (next, length + 1, ahead);
        }
        // In `a=-1` the sign is not part of the operator.
        let unsigned = symbol[..length].iter().rposition(|byte| !b"+-".contains(byte)).map_or(1, |at| at + 1);
        for length in [length, unsigned] {
            if let Some(name) = self.names.operators.name(&symbol[..length]) {
                self.uses(UseTarget::Other(self.names.operators.name_node(name, 0)), false);
            }
        }
    }

    fn name(&mut self, first: Identifier, after: After, expects_relation: bool) -> After {
        let (name, next) = Qualified::continuing(first, &mut self.lexer);
        if next == Some(Token::Symbol(b'&')) && name.name.bytes() == b"u" && is_escaped_name(self.lexer) {
            self.note(Effects::UNKNOWN);
        } else if next == Some(Token::Symbol(b'(')) {
            self.call(&name, after);
        } else if expects_relation {
            self.read_table(name);
            return After::FromItem;
        } else if after == After::AsOrCast || self.in_declarations || matches!(next, Some(Token::Text(..))) {
            self.type_name(&name);
        } else if (name.schema.is_some() || after == After::Dot)
            && let Some(&is_column) = self.names.row_functions.get(name.name.bytes())
            && let Some(function) =
                self.names.find(&self.names.functions, &Qualified { schema: None, ..name })
        {
            self.uses(UseTarget::Function(function), !is_column);
        }
        After::Other
    }

    fn type_name(&mut self, name: &Qualified) -> bool {
        let types = &self.names.types;
        let node = types.name(name.name.bytes()).map(|name| types.name_node(name, TYPE_INPUT));
        node.inspect(|node| self.uses(UseTarget::Other(*node), false)).is_some()
    }

    /// A name before a parenthesis, which may also be a type with a length or an alias with columns.
    fn call(&mut self, name: &Qualified, after: After) {
        let is_call = !matches!(after, After::AsOrCast | After::FromItem);
        if name.may_be_built_in() && is_call {
            self.built_in(name.name.bytes());
        }
        let is_type = self.type_name(name);
        let is_syntax = || name.schema.is_none() && is_syntax(name.name.bytes());
        match self.names.find(&self.names.functions, name) {
            Some(reference) => {
                self.uses(UseTarget::Function(reference), is_call);
                if is_call && !self.names.overloads.is_empty() {
                    self.choose_overload(reference);
                }
            }
            _ if !is_call || is_type || self.is_definition || is_syntax() => {}
            _ => self.note(Effects::UNKNOWN),
        }
    }

    /// Which sequence it is adds nothing to what the call may do, so a reach does not depend on that constant.
    fn advance_sequence(&mut self) {
        let text = first_argument(self.lexer).and_then(Token::constant).unwrap_or_default();
        let name = Qualified::read(&mut Lexer::new(&text, self.dialect));
        if let Some(sequence) = name.and_then(|name| self.names.find(&self.names.relations, &name)) {
            self.uses(UseTarget::Relation(sequence, Command::Update), false);
        }
    }

    /// Reads the arguments of the functions whose effect depends on them.
    fn built_in(&mut self, name: &[u8]) {
        match name {
            b"set_config" => self.open_set_config(),
            b"current_setting" => return self.current_setting(),
            b"nextval" | b"setval" => return self.advance_sequence(),
            b"query_to_xml" | b"query_to_xml_and_xmlschema" | b"ts_stat" => {
                if let Some(query) = first_argument(self.lexer) {
                    self.nested(query, Language::Sql, false);
                }
            }
            b"table_to_xml" | b"table_to_xml_and_xmlschema" => {
                let text = first_argument(self.lexer).and_then(Token::constant).unwrap_or_default();
                if let Some(table) = Qualified::read(&mut Lexer::new(&text, self.dialect)) {
                    self.relation(&table, Command::Select, true);
                }
            }
            _ => return,
        }
        self.note(Effects::READS_CONSTANT.when(self.language == Language::Statement));
    }
}

/// Whether the `&` that comes next opens a name in Unicode escapes, which could not be decoded.
fn is_escaped_name(mut rest: Lexer<'_>) -> bool {
    matches!(rest.nth(1), Some(Token::Name(_)))
}
