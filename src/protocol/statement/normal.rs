//! The normalised text of a statement: without its comments and constants, and with single spaces.

use super::dialect::Dialect;
use super::lexer::{Lexer, Token};

/// These stand for constants. No text holds a NUL, so none is taken for one of them.
const STRING: &[u8] = b"\0'";
const NUMBER: &[u8] = b"\x000";
const UNREAD: &[u8] = b"\0?";

/// Appends the normalised text.
pub fn normalise(text: &[u8], dialect: Dialect, out: &mut Vec<u8>) {
    let mut lexer = Lexer::new(text, dialect);
    // `kept` is a run of text that needs no change, and is copied in one piece.
    let mut kept = 0..0;
    while let Some(token) = lexer.next() {
        let span = lexer.span();
        if !matches!(text[kept.end..span.start], [] | [b' ']) || kept.end == 0 {
            out.extend_from_slice(&text[kept.clone()]);
            out.extend((kept.end > 0).then_some(b' '));
            kept.start = span.start;
        }
        kept.end = span.end;
        let placeholder = match token {
            Token::Text(..) | Token::Verbatim(_) => STRING,
            Token::Number(_) => NUMBER,
            Token::Unread => UNREAD,
            _ => continue,
        };
        out.extend_from_slice(&text[kept.start..span.start]);
        out.extend_from_slice(placeholder);
        kept.start = span.end;
    }
    out.extend_from_slice(&text[kept]);
}

/// A normalised text for people to read, with `?` for every constant.
pub fn display(normalised: &[u8]) -> String {
    let mut pieces = normalised.split(|byte| *byte == 0);
    let mut shown = pieces.next().unwrap_or_default().to_vec();
    for piece in pieces {
        shown.push(b'?');
        shown.extend(piece.iter().skip(1));
    }
    String::from_utf8_lossy(&shown).into_owned()
}

/// The text as it may be logged.
pub fn redact(text: &[u8], dialect: Dialect) -> String {
    let mut normalised = Vec::new();
    normalise(text, dialect, &mut normalised);
    display(&normalised)
}
