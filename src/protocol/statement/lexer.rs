//! Splits SQL into tokens by PostgreSQL's lexical rules, so that nothing hides in a string or a comment.

use std::ops::Range;

use memchr::{memchr, memchr2, memmem};

use super::dialect::{Backslash, Dialect};

/// PostgreSQL cuts identifiers, and the names of statements and portals, to this many bytes.
pub const NAME_LENGTH: usize = 63;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Token<'a> {
    /// A keyword or an unquoted name.
    Word(&'a [u8]),
    /// The inside of `"…"`.
    Name(&'a [u8]),
    /// The inside of `'…'`.
    Text(&'a [u8], Backslash),
    /// The inside of `$tag$…$tag$`.
    Verbatim(&'a [u8]),
    Number(&'a [u8]),
    /// A string in several pieces, or a comment that never ends.
    Unread,
    Parameter(u16),
    Symbol(u8),
}

impl Token<'_> {
    /// Whether this is the keyword `word`, which is given in lower case.
    pub fn is(self, word: &str) -> bool {
        matches!(self, Token::Word(text) if text.eq_ignore_ascii_case(word.as_bytes()))
    }

    /// The identifier that this spells.
    pub fn identifier(self) -> Option<Vec<u8>> {
        let mut name = match self {
            Token::Word(text) => text.to_ascii_lowercase(),
            Token::Name(text) => undouble(text, b'"'),
            _ => return None,
        };
        let is_inside_character = |at: &usize| name.get(*at).is_some_and(|byte| byte & 0xc0 == 0x80);
        name.truncate((0..=NAME_LENGTH).rfind(|at| !is_inside_character(at)).unwrap_or(NAME_LENGTH));
        Some(name)
    }

    /// The value of a constant, unless it uses escapes or is a number that PostgreSQL would spell otherwise.
    pub fn constant(self) -> Option<Vec<u8>> {
        match self {
            Token::Text(text, Backslash::Escapes) if text.contains(&b'\\') => None,
            Token::Text(text, _) => Some(undouble(text, b'\'')),
            Token::Number([b'0', _, ..]) => None,
            Token::Number(text) if !text.iter().all(u8::is_ascii_digit) => None,
            Token::Verbatim(text) | Token::Number(text) => Some(text.to_vec()),
            _ => None,
        }
    }
}

fn undouble(text: &[u8], quote: u8) -> Vec<u8> {
    let mut second = false;
    let first_of_each_pair = |byte: &u8| {
        second = *byte == quote && !second;
        *byte != quote || second
    };
    text.iter().copied().filter(first_of_each_pair).collect()
}

/// An iterator over tokens. Copy it to look ahead.
#[derive(Clone, Copy)]
pub struct Lexer<'a> {
    text: &'a [u8],
    start: usize,
    at: usize,
    dialect: Dialect,
}

const fn starts_word(byte: u8) -> bool {
    byte.is_ascii_alphabetic() || byte == b'_' || byte >= 0x80
}

/// Whether a byte goes on with a word. Most of a statement's bytes are asked this.
const CONTINUES_WORD: [bool; 256] = {
    let (mut table, mut index) = ([false; 256], 0);
    while index < table.len() {
        let byte = index as u8;
        table[index] = starts_word(byte) || byte.is_ascii_digit() || byte == b'$';
        index += 1;
    }
    table
};

impl<'a> Lexer<'a> {
    pub fn new(text: &'a [u8], dialect: Dialect) -> Self {
        Self { text, start: 0, at: 0, dialect }
    }

    /// Where the token returned last lies.
    pub fn span(&self) -> Range<usize> {
        self.start..self.at
    }

    pub fn peek(&self) -> Option<Token<'a>> {
        { *self }.next()
    }

    /// Consumes these keywords if all of them come next.
    pub fn eat(&mut self, words: &[&str]) -> bool {
        let mut ahead = *self;
        let found = words.iter().all(|word| ahead.next().is_some_and(|token| token.is(word)));
        if found {
            *self = ahead;
        }
        found
    }

    /// The same, unless the last begins a name such as `transaction.id`.
    pub fn eat_undotted(&mut self, words: &[&str]) -> bool {
        let mut ahead = *self;
        ahead.eat(words) && ahead.peek() != Some(Token::Symbol(b'.')) && self.eat(words)
    }

    pub fn eat_symbol(&mut self, symbol: u8) -> bool {
        self.peek() == Some(Token::Symbol(symbol)) && self.next().is_some()
    }

    pub fn at_statement_end(&self) -> bool {
        matches!(self.peek(), None | Some(Token::Symbol(b';')))
    }

    fn rest(&self) -> &'a [u8] {
        &self.text[self.at..]
    }

    fn take_while(&mut self, keep: impl Fn(u8) -> bool) -> &'a [u8] {
        let rest = self.rest();
        let length = rest.iter().position(|&byte| !keep(byte)).unwrap_or(rest.len());
        self.at += length;
        &rest[..length]
    }

    fn skip_blanks(&mut self) {
        loop {
            match self.rest() {
                [b' ' | b'\t'..=b'\r', ..] => self.at += 1,
                rest @ [b'-', b'-', ..] => self.at += memchr2(b'\n', b'\r', rest).unwrap_or(rest.len()),
                [b'/', b'*', ..] => match self.comment_end() {
                    Some(end) => self.at = end,
                    None => return,
                },
                _ => return,
            }
        }
    }

    fn comment_end(&self) -> Option<usize> {
        let (mut depth, mut at) = (0_usize, self.at);
        loop {
            match &self.text[at..] {
                [] => return None,
                [b'/', b'*', ..] => (depth, at) = (depth + 1, at + 2),
                [b'*', b'/', ..] => (depth, at) = (depth - 1, at + 2),
                _ => at += 1,
            }
            if depth == 0 {
                return Some(at);
            }
        }
    }

    /// Reads from an opening quote to its closing one, or to the end of the text.
    fn quoted(&mut self, quote: u8, backslash: Backslash) -> &'a [u8] {
        self.at += 1;
        let from = self.at;
        loop {
            let rest = self.rest();
            let found = match backslash {
                // Most names are too short for `memchr` to pay.
                Backslash::Literal if quote == b'"' => rest.iter().position(|&byte| byte == quote),
                Backslash::Literal => memchr(quote, rest),
                Backslash::Escapes => self.dialect.encoding.find(quote, b'\\', rest),
            };
            let Some(offset) = found else {
                self.at = self.text.len();
                return &self.text[from..];
            };
            if rest[offset] == quote && rest.get(offset + 1) != Some(&quote) {
                self.at += offset + 1;
                return &self.text[from..self.at - 1];
            }
            let escaped = rest.get(offset + 1).map_or(0, |&byte| self.dialect.encoding.width(byte));
            self.at = (self.at + offset + 1 + escaped).min(self.text.len());
        }
    }

    /// A string, with the pieces that continue it on later lines, which keep its escaping.
    fn string(&mut self, backslash: Backslash) -> Token<'a> {
        let first = self.quoted(b'\'', backslash);
        let first_end = self.at;
        while let Some(quote) = self.continuation() {
            self.at = quote;
            self.quoted(b'\'', backslash);
        }
        if self.at == first_end { Token::Text(first, backslash) } else { Token::Unread }
    }

    fn continuation(&self) -> Option<usize> {
        let (mut at, mut new_line) = (self.at, false);
        loop {
            match &self.text[at..] {
                [b'\n' | b'\r', ..] => (at, new_line) = (at + 1, true),
                [b' ' | b'\t'..=b'\r', ..] => at += 1,
                rest @ [b'-', b'-', ..] => at += memchr2(b'\n', b'\r', rest)?,
                [b'\'', ..] if new_line => return Some(at),
                _ => return None,
            }
        }
    }

    fn dollar(&mut self) -> Token<'a> {
        self.at += 1;
        let digits = self.take_while(|byte| byte.is_ascii_digit());
        if !digits.is_empty() {
            let add =
                |number: u16, digit: &u8| number.saturating_mul(10).saturating_add(u16::from(digit - b'0'));
            return Token::Parameter(digits.iter().fold(0, add));
        }
        self.take_while(|byte| starts_word(byte) || byte.is_ascii_digit());
        if self.rest().first() != Some(&b'$') {
            self.at = self.start + 1;
            return Token::Symbol(b'$');
        }
        self.at += 1;
        let (delimiter, rest) = (&self.text[self.span()], self.rest());
        let length = memmem::find(rest, delimiter).unwrap_or(rest.len());
        self.at = (self.at + length + delimiter.len()).min(self.text.len());
        Token::Verbatim(&rest[..length])
    }
}

impl<'a> Iterator for Lexer<'a> {
    type Item = Token<'a>;

    fn next(&mut self) -> Option<Token<'a>> {
        self.skip_blanks();
        self.start = self.at;
        Some(match *self.rest() {
            [] => return None,
            [b'\'', ..] => self.string(self.dialect.backslash),
            [b'"', ..] => Token::Name(self.quoted(b'"', Backslash::Literal)),
            [b'$', ..] => self.dollar(),
            [b'/', b'*', ..] => {
                self.at = self.text.len();
                Token::Unread
            }
            [b'e' | b'E', b'\'', ..] => {
                self.at += 1;
                self.string(Backslash::Escapes)
            }
            [byte, ..] if starts_word(byte) => {
                Token::Word(self.take_while(|byte| CONTINUES_WORD[usize::from(byte)]))
            }
            [b'0'..=b'9', ..] => Token::Number(
                self.take_while(|byte| byte.is_ascii_alphanumeric() || matches!(byte, b'.' | b'_')),
            ),
            [byte, ..] => {
                self.at += 1;
                Token::Symbol(byte)
            }
        })
    }
}
