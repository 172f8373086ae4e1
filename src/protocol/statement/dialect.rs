//! The settings of a session that decide where a string ends.

use memchr::memchr2;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Dialect {
    pub(super) backslash: Backslash,
    pub(super) encoding: Encoding,
}

/// What a backslash means inside `'…'`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Backslash {
    #[default]
    Literal,
    Escapes,
}

/// In some client encodings a character's second byte may be that of a backslash. It is never that of a quote.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Encoding {
    /// A byte below 128 is always an ASCII character.
    #[default]
    Safe,
    /// A byte from 128 up opens a pair.
    Pairs,
    /// The same, except for the half-width katakana.
    ShiftJis,
}

impl Dialect {
    /// From the values of `standard_conforming_strings` and `client_encoding`.
    pub fn new(conforming: &[u8], encoding: &[u8]) -> Self {
        let backslash = if conforming == b"off" { Backslash::Escapes } else { Backslash::Literal };
        Self { backslash, encoding: Encoding::named(encoding) }
    }
}

impl Encoding {
    /// Until a server has spelt it, the name is as the client gave it.
    fn named(name: &[u8]) -> Self {
        let letters = || name.iter().filter(|byte| byte.is_ascii_alphanumeric()).map(u8::to_ascii_lowercase);
        let is_among = |names: &str| names.split(' ').any(|known| letters().eq(known.bytes()));
        match name {
            b"UTF8" => Self::Safe,
            _ if is_among("sjis shiftjis shiftjis2004 mskanji win932 windows932") => Self::ShiftJis,
            _ if is_among("big5 win950 windows950 gbk win936 windows936 gb18030 johab") => Self::Pairs,
            _ => Self::Safe,
        }
    }

    /// How many bytes to pass over for a character that starts with this one.
    pub(super) fn width(self, first: u8) -> usize {
        match (self, first) {
            (Self::Safe, _) | (_, ..0x80) | (Self::ShiftJis, 0xa1..=0xdf) => 1,
            _ => 2,
        }
    }

    /// Where the first of two ASCII characters stands.
    pub(super) fn find(self, one: u8, other: u8, text: &[u8]) -> Option<usize> {
        if self == Self::Safe {
            return memchr2(one, other, text);
        }
        let mut at = 0;
        while ![one, other].contains(text.get(at)?) {
            at += self.width(text[at]);
        }
        Some(at)
    }
}
