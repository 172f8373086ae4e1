//! Finds constants whose value depends on when, or under which settings, their statement is parsed.

use super::dialect::Dialect;
use super::lexer::{Lexer, Token};

/// Whether the text has a literal such as `'now'`, which becomes a constant when it is parsed.
pub(crate) fn names_a_moment(text: &[u8]) -> bool {
    memchr::memchr_iter(b'\'', text).any(|quote| {
        let opens_with = |word: &&str| {
            text[quote + 1..]
                .get(..word.len())
                .is_some_and(|start| start.eq_ignore_ascii_case(word.as_bytes()))
        };
        ["now", "today", "tomorrow", "yesterday"].iter().any(opens_with)
    })
}

/// Whether a setting such as `DateStyle` or `client_encoding` could change what a constant in the text means.
/// It errs towards yes.
pub(crate) fn has_fragile_constant(text: &[u8], dialect: Dialect) -> bool {
    let mut previous = Token::Symbol(b';');
    let is_fragile = |token| match (std::mem::replace(&mut previous, token), token) {
        (_, Token::Text(text, _) | Token::Verbatim(text)) => is_fragile_string(text),
        (_, Token::Name(name) | Token::Word(name)) if !name.is_ascii() => true,
        (_, Token::Unread) => true,
        // `transform_null_equals`.
        (Token::Symbol(b'='), other) | (other, Token::Symbol(b'=')) => other.is("null"),
        _ => false,
    };
    Lexer::new(text, dialect).any(is_fragile) || names_a_moment(text)
}

/// A date, a time or a signed interval has several numbers or a long one. `array_nulls` decides about `{NULL}`.
fn is_fragile_string(text: &[u8]) -> bool {
    let mut numbers = text.split(|byte| !byte.is_ascii_digit()).filter(|digits| !digits.is_empty());
    numbers.next().is_some_and(|first| first.len() > 3 || numbers.next().is_some())
        || !text.is_ascii()
        || text.contains(&b'\\')
        || text.windows(4).any(|word| word.eq_ignore_ascii_case(b"null"))
}
