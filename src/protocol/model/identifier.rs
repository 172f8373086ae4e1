//! Identifiers as PostgreSQL compares them, held without allocating.

use crate::protocol::statement::{Lexer, NAME_LENGTH, Token};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Identifier {
    bytes: [u8; NAME_LENGTH],
    length: u8,
}

impl Identifier {
    pub(super) fn of(token: Token<'_>) -> Option<Self> {
        match token {
            Token::Word(word) => Some(Self::unquoted(word)),
            Token::Name(name) if name.contains(&b'"') => token.identifier().map(|name| Self::exact(&name)),
            Token::Name(name) => Some(Self::exact(name)),
            _ => None,
        }
    }

    pub(super) fn unquoted(word: &[u8]) -> Self {
        let mut identifier = Self::exact(word);
        identifier.bytes.make_ascii_lowercase();
        identifier
    }

    pub(super) fn exact(name: &[u8]) -> Self {
        let mut length = name.len().min(NAME_LENGTH);
        while length > 0 && name.get(length).is_some_and(|byte| byte & 0xc0 == 0x80) {
            length -= 1;
        }
        let mut bytes = [0; NAME_LENGTH];
        bytes[..length].copy_from_slice(&name[..length]);
        Self { bytes, length: length as u8 }
    }

    pub(super) fn bytes(&self) -> &[u8] {
        &self.bytes[..usize::from(self.length)]
    }
}

/// The last two parts of a dotted name.
#[derive(Clone, Copy)]
pub(super) struct Qualified {
    pub schema: Option<Identifier>,
    pub name: Identifier,
}

impl Qualified {
    pub(super) fn read(lexer: &mut Lexer<'_>) -> Option<Self> {
        let mut ahead = *lexer;
        let first = Identifier::of(ahead.next()?)?;
        *lexer = ahead;
        Some(Self::continuing(first, lexer).0)
    }

    /// Reads the parts that follow `first`, and also returns the next token, which it leaves unread.
    pub(super) fn continuing<'a>(first: Identifier, lexer: &mut Lexer<'a>) -> (Self, Option<Token<'a>>) {
        let mut qualified = Self { schema: None, name: first };
        loop {
            let mut ahead = *lexer;
            let next = ahead.next();
            let part = if next == Some(Token::Symbol(b'.')) { ahead.next() } else { None };
            let Some(name) = part.and_then(Identifier::of) else { return (qualified, next) };
            (qualified, *lexer) = (Self { schema: Some(qualified.name), name }, ahead);
        }
    }

    pub(super) fn is_temporary(&self) -> bool {
        self.schema.is_some_and(|schema| schema.bytes().starts_with(b"pg_temp"))
    }

    pub(super) fn may_be_built_in(&self) -> bool {
        self.schema.is_none_or(|schema| schema.bytes() == b"pg_catalog")
    }
}

/// The schemas that a value of `search_path` lists.
pub(super) fn search_path(text: &str) -> impl Iterator<Item = Identifier> {
    let mut is_quoted = false;
    let separates = move |character| {
        is_quoted ^= character == '"';
        character == ',' && !is_quoted
    };
    text.split(separates).map(str::trim).filter_map(|part| {
        match part.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')) {
            Some(inside) => Identifier::of(Token::Name(inside.as_bytes())),
            None => Some(Identifier::unquoted(part.as_bytes())),
        }
    })
}

/// Whether a plain CREATE makes a temporary object under this `search_path`.
pub(super) fn begins_with_temporary(path: &str) -> bool {
    path.trim_start_matches([' ', '"']).starts_with("pg_temp")
}
