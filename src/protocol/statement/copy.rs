//! Reads a COPY FROM, in today's syntax or the old one, as far as it takes to send its rows to another table.

use std::ops::Range;

use super::dialect::Dialect;
use super::lexer::{Lexer, Token};

/// Names are as the client wrote them, quotes included.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct CopyFrom<'a> {
    /// The table's name and its qualifiers, joined by dots.
    pub table: Vec<u8>,
    /// Where they stand in the statement, and where the name alone does.
    pub table_span: Range<usize>,
    pub name_span: Range<usize>,
    /// Empty without a list.
    pub columns: Vec<&'a [u8]>,
    /// The words of its WHERE clause, any of which may be a column.
    pub condition: Vec<&'a [u8]>,
    /// The rows come as CopyData, and not from a file or a program.
    pub is_from_client: bool,
    pub freezes: bool,
    /// It has the DEFAULT option.
    pub marks_defaults: bool,
}

fn is_name(token: Token<'_>) -> bool {
    matches!(token, Token::Word(_) | Token::Name(_))
}

impl<'a> CopyFrom<'a> {
    /// `None` for a COPY TO, and for what PostgreSQL will reject anyway.
    pub fn read(statement: &'a [u8], dialect: Dialect) -> Option<Self> {
        let (mut lexer, mut copy) = (Lexer::new(statement, dialect), Self::default());
        let name = |lexer: &mut Lexer<'_>| lexer.next().filter(|token| is_name(*token)).map(|_| lexer.span());
        lexer.eat(&["copy"]).then_some(())?;
        lexer.eat(&["binary"]);
        copy.name_span = name(&mut lexer)?;
        let start = copy.name_span.start;
        while lexer.eat_symbol(b'.') {
            copy.table.extend([&statement[copy.name_span], b"."].concat());
            copy.name_span = name(&mut lexer)?;
        }
        copy.table.extend(&statement[copy.name_span.clone()]);
        copy.table_span = start..copy.name_span.end;
        if lexer.eat_symbol(b'(') {
            while copy.columns.is_empty() || lexer.eat_symbol(b',') {
                copy.columns.push(&statement[name(&mut lexer)?]);
            }
            lexer.eat_symbol(b')').then_some(())?;
        }
        lexer.eat(&["from"]).then_some(())?;
        copy.is_from_client = lexer.eat(&["stdin"]) || lexer.eat(&["stdout"]);
        copy.read_options(&mut lexer);
        while let Some(token) = lexer.next() {
            copy.condition.extend(is_name(token).then(|| &statement[lexer.span()]));
        }
        copy.condition.sort_unstable();
        copy.condition.dedup();
        Some(copy)
    }

    /// Reads up to the WHERE, or to the end.
    fn read_options(&mut self, lexer: &mut Lexer<'_>) {
        let is_off = |value: Token<'_>| {
            let value = value.identifier().or_else(|| value.constant()).unwrap_or_default();
            ["false", "off", "0"].iter().any(|off| value.eq_ignore_ascii_case(off.as_bytes()))
        };
        while let Some(token) = lexer.next().filter(|token| !token.is("where")) {
            self.freezes |= token.is("freeze") && !lexer.peek().is_some_and(is_off);
            self.marks_defaults |= token.is("default");
        }
    }
}
