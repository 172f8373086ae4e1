//! Finds the literals of a statement, and those whose value depends on when, or under which settings, it is parsed.

use super::dialect::Dialect;
use super::lexer::{Lexer, Token};

/// The most delicate kind of literal in a text.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Literals {
    None,
    Firm,
    /// A setting such as `DateStyle` or `client_encoding` could change what it means. This errs towards yes.
    Fragile,
    /// It is one such as `'now'` or `'[today,)'`, which becomes a constant when it is parsed.
    Moment,
}

impl Literals {
    pub fn of(text: &[u8], dialect: Dialect) -> Self {
        let mut previous = Token::Symbol(b';');
        let kind = |token| match (std::mem::replace(&mut previous, token), token) {
            (_, Token::Text(text, _) | Token::Verbatim(text)) if has_moment(text) => Self::Moment,
            (_, Token::Text(text, _) | Token::Verbatim(text)) if is_fragile_string(text) => Self::Fragile,
            (_, Token::Text(..) | Token::Verbatim(_) | Token::Number(_)) => Self::Firm,
            (_, Token::Name(name) | Token::Word(name)) if !name.is_ascii() => Self::Fragile,
            (_, Token::Unread) => Self::Fragile,
            // `transform_null_equals`.
            (Token::Symbol(b'='), other) | (other, Token::Symbol(b'=')) if other.is("null") => Self::Fragile,
            _ => Self::None,
        };
        // A comment can carry a tenant's data as well as a literal can.
        let has_comment = [b"/*", b"--"].iter().any(|opening| memchr::memmem::find(text, *opening).is_some());
        Lexer::new(text, dialect).map(kind).fold(if has_comment { Self::Firm } else { Self::None }, Self::max)
    }
}

fn has_moment(string: &[u8]) -> bool {
    let is_moment = |word: &[u8]| {
        ["now", "today", "tomorrow", "yesterday"]
            .iter()
            .any(|moment| word.eq_ignore_ascii_case(moment.as_bytes()))
    };
    string.split(|byte| !byte.is_ascii_alphabetic()).any(is_moment)
}

/// A date, a time or a signed interval has several numbers or a long one. `array_nulls` decides about `{NULL}`.
fn is_fragile_string(text: &[u8]) -> bool {
    let mut numbers = text.split(|byte| !byte.is_ascii_digit()).filter(|digits| !digits.is_empty());
    numbers.next().is_some_and(|first| first.len() > 3 || numbers.next().is_some())
        || !text.is_ascii()
        || text.contains(&b'\\')
        || text.windows(4).any(|word| word.eq_ignore_ascii_case(b"null"))
}
