//! Finds the calls of `lastval` and `currval` in a statement.

use std::ops::Range;

use super::dialect::Dialect;
use super::lexer::{Lexer, Token};

/// How deeply an argument may nest, which also bounds how often a token is read.
const MAX_DEPTH: usize = 16;

#[derive(Debug, PartialEq, Eq)]
pub struct SequenceCall {
    /// From its name, with any `pg_catalog`, to its closing parenthesis.
    pub span: Range<usize>,
    /// That of `currval`, with its parentheses.
    pub argument: Option<Range<usize>>,
}

fn is_named(token: Token<'_>, name: &str) -> bool {
    token.is(name) || token == Token::Name(name.as_bytes())
}

/// The calls in order, but for those inside another's argument.
pub fn sequence_calls(statement: &[u8], dialect: Dialect) -> impl Iterator<Item = SequenceCall> {
    let (mut lexer, mut previous) = (Lexer::new(statement, dialect), Token::Symbol(b';'));
    std::iter::from_fn(move || {
        loop {
            let token = lexer.next()?;
            let before = std::mem::replace(&mut previous, token);
            // Another schema's function, or a table with its columns.
            let is_other = || before == Token::Symbol(b'.') || before.is("as") || before.is("into");
            let may_open = ["lastval", "currval", "pg_catalog"].iter().any(|name| is_named(token, name));
            let mut ahead = lexer;
            if may_open
                && !is_other()
                && let Some(call) = read_call(token, &mut ahead)
            {
                (lexer, previous) = (ahead, Token::Symbol(b')'));
                return Some(call);
            }
        }
    })
}

/// `lexer` has just returned `name`.
fn read_call<'a>(mut name: Token<'a>, lexer: &mut Lexer<'a>) -> Option<SequenceCall> {
    let start = lexer.span().start;
    if is_named(name, "pg_catalog") && lexer.eat_symbol(b'.') {
        name = lexer.next()?;
    }
    let has_argument = is_named(name, "currval");
    ((has_argument || is_named(name, "lastval")) && lexer.eat_symbol(b'(')).then_some(())?;
    (has_argument != (lexer.peek() == Some(Token::Symbol(b')')))).then_some(())?;
    let (open, mut depth) = (lexer.span().start, 1_usize);
    while depth > 0 {
        match lexer.next()? {
            Token::Symbol(b'(') if depth == MAX_DEPTH => return None,
            Token::Symbol(b'(') => depth += 1,
            Token::Symbol(b')') => depth -= 1,
            Token::Symbol(b',') if depth == 1 => return None,
            _ => {}
        }
    }
    let (end, mut ahead) = (lexer.span().end, *lexer);
    let names_a_query = ahead.eat(&["as"]) && ahead.eat_symbol(b'(');
    (!names_a_query).then(|| SequenceCall { span: start..end, argument: has_argument.then_some(open..end) })
}
