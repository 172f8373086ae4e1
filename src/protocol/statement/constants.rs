//! Finds constants whose value depends on when, or under which settings, their statement is parsed.

use super::dialect::Dialect;
use super::lexer::{Lexer, Token};

/// Whether the text has a literal such as `'now'` or `'[today,)'`, which becomes a constant when it is parsed.
pub(crate) fn names_a_moment(text: &[u8], dialect: Dialect) -> bool {
    // Most texts have parameters and no string, and this runs for each transaction.
    let opens_string = |at: usize| text[at] == b'\'' || !text.get(at + 1).is_some_and(u8::is_ascii_digit);
    memchr::memchr2_iter(b'\'', b'$', text).any(opens_string)
        && Lexer::new(text, dialect).any(
            |token| matches!(token, Token::Text(string, _) | Token::Verbatim(string) if has_moment(string)),
        )
}

fn has_moment(string: &[u8]) -> bool {
    let is_moment = |word: &[u8]| {
        ["now", "today", "tomorrow", "yesterday"]
            .iter()
            .any(|moment| word.eq_ignore_ascii_case(moment.as_bytes()))
    };
    string.split(|byte| !byte.is_ascii_alphabetic()).any(is_moment)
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
    Lexer::new(text, dialect).any(is_fragile)
}

/// A date, a time or a signed interval has several numbers or a long one. `array_nulls` decides about `{NULL}`.
fn is_fragile_string(text: &[u8]) -> bool {
    let mut numbers = text.split(|byte| !byte.is_ascii_digit()).filter(|digits| !digits.is_empty());
    numbers.next().is_some_and(|first| first.len() > 3 || numbers.next().is_some())
        || has_moment(text)
        || !text.is_ascii()
        || text.contains(&b'\\')
        || text.windows(4).any(|word| word.eq_ignore_ascii_case(b"null"))
}
