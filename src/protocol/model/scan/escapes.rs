//! Spells out the names that are written in Unicode escapes, such as `U&"\0074"`.

use std::borrow::Cow;

use crate::protocol::statement::{Dialect, Lexer, Token};

/// The same text with plain quoted names. One that PostgreSQL would reject is left as it is.
pub(in crate::protocol::model) fn without_escapes(text: &[u8], dialect: Dialect) -> Cow<'_, [u8]> {
    if !memchr::memchr_iter(b'&', text).any(|at| text.get(at + 1) == Some(&b'"')) {
        return text.into();
    }
    let (mut lexer, mut plain, mut copied) = (Lexer::new(text, dialect), Vec::new(), 0);
    while let Some(token) = lexer.next() {
        let (span, mut ahead) = (lexer.span(), lexer);
        if token.is("u")
            && text[span.end..].starts_with(b"&\"")
            && let Some(name) = escaped_name(&mut ahead)
        {
            plain.extend([&text[copied..span.start], b" \"", &name, b"\" "].concat());
            (copied, lexer) = (ahead.span().end, ahead);
        }
    }
    [&plain[..], &text[copied..]].concat().into()
}

/// Reads from the `&` to the end of the name, and returns what belongs between plain quotes.
fn escaped_name(lexer: &mut Lexer<'_>) -> Option<Vec<u8>> {
    let Token::Name(mut rest) = lexer.nth(1)? else { return None };
    let escape = if lexer.eat(&["uescape"]) { *lexer.next()?.constant()?.first()? } else { b'\\' };
    let mut name = Vec::new();
    loop {
        let (digits, after) = match rest {
            [] => return Some(name),
            [first, second, after @ ..] if *first == escape && *second == escape => {
                name.push(escape);
                rest = after;
                continue;
            }
            [first, b'+', after @ ..] if *first == escape => after.split_at_checked(6)?,
            [first, after @ ..] if *first == escape => after.split_at_checked(4)?,
            [first, after @ ..] => {
                name.push(*first);
                rest = after;
                continue;
            }
        };
        let character = char::from_u32(u32::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()?)?;
        name.extend(character.to_string().replace('"', "\"\"").bytes());
        rest = after;
    }
}
