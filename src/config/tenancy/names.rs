//! Names and ids, restricted so that none can be mistaken for another.

use std::borrow::Cow;
use std::sync::Arc;

use crate::config::{Identifier, MAX_NAME, Parse, Problem, name};

const MAX_ID: usize = 128;

name! {
    /// What people call a tenant. It has no dot, so `web.acme` splits one way only.
    TenantName
}

name! {
    /// The value of the tenant setting: ASCII letters, digits, `_` and `-`.
    TenantId
}

name! { TierName }

name! {
    /// A login name.
    UserName
}

fn check_label(text: &str) -> Result<(), Problem> {
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    if text.len() <= MAX_NAME
        && text.starts_with(is_plain)
        && text.chars().all(|c| is_plain(c) || c == '_' || c == '-')
    {
        return Ok(());
    }
    Err(Problem::new(
        "not a valid name",
        "use up to 63 of a-z, 0-9, _ and -, beginning with a letter or digit",
    ))
}

impl Parse for TenantName {
    fn parse(text: &str) -> Result<Self, Problem> {
        check_label(text).map(|()| Self(text.into()))
    }
}

impl Parse for TierName {
    fn parse(text: &str) -> Result<Self, Problem> {
        check_label(text).map(|()| Self(text.into()))
    }
}

impl Parse for UserName {
    fn parse(text: &str) -> Result<Self, Problem> {
        Identifier::parse(text).map(|_| Self(text.into()))
    }
}

/// A policy casts the id to its column's type, so two spellings of one value would share their rows.
impl Parse for TenantId {
    fn parse(text: &str) -> Result<Self, Problem> {
        let is_allowed = |b: u8| b.is_ascii_alphanumeric() || b == b'_' || b == b'-';
        if text.is_empty() || text.len() > MAX_ID || !text.bytes().all(is_allowed) {
            let fix = "use a whole number, a UUID, or up to 128 of A-Z, a-z, 0-9, _ and -";
            return Err(Problem::new("not a valid tenant id", fix));
        }
        if let Some(number) = as_integer(text).filter(|number| number.to_string() != text) {
            let what =
                format!("PostgreSQL can read this as the number {number}, which may be another tenant's id");
            return Err(Problem::new(what, format!("write \"{number}\"")));
        }
        if let Some(uuid) = respell_uuid(text).filter(|_| text.contains('-')) {
            return Err(Problem::new("a UUID has one spelling here", format!("write \"{uuid}\"")));
        }
        Ok(Self(text.into()))
    }
}

impl TenantId {
    /// The id as `fold` spells it, which for most ids takes no memory of its own.
    pub(super) fn folded(&self) -> Arc<str> {
        match fold(self) {
            Cow::Borrowed(_) => self.0.clone(),
            Cow::Owned(folded) => folded.into(),
        }
    }
}

/// One spelling for all ids that a `uuid` or case-insensitive column holds equal.
pub(super) fn fold(id: &str) -> Cow<'_, str> {
    match respell_uuid(id) {
        Some(uuid) => uuid.into(),
        None if id.bytes().any(|b| b.is_ascii_uppercase()) => id.to_ascii_lowercase().into(),
        None => id.into(),
    }
}

/// The value that PostgreSQL 16 and later give `text` as a `bigint`.
fn as_integer(text: &str) -> Option<i64> {
    let (sign, digits) = text.strip_prefix('-').map_or(("", text), |digits| ("-", digits));
    if !digits.starts_with(|c: char| c.is_ascii_digit()) {
        return None;
    }
    let digits = digits.replace('_', "").to_ascii_lowercase();
    let prefixed =
        [("0x", 16), ("0o", 8), ("0b", 2)].into_iter().find(|(prefix, _)| digits.starts_with(prefix));
    let (prefix, radix) = prefixed.unwrap_or(("", 10));
    i64::from_str_radix(&format!("{sign}{}", &digits[prefix.len()..]), radix).ok()
}

/// The usual spelling of `text`, if it is a UUID spelt some other way.
fn respell_uuid(text: &str) -> Option<String> {
    let is_usual = |(at, b): (usize, u8)| match at {
        8 | 13 | 18 | 23 => b == b'-',
        _ => matches!(b, b'0'..=b'9' | b'a'..=b'f'),
    };
    if text.len() < 32 || (text.len() == 36 && text.bytes().enumerate().all(is_usual)) {
        return None;
    }
    let hex = text.replace('-', "").to_ascii_lowercase();
    (hex.len() == 32 && hex.bytes().all(|b| b.is_ascii_hexdigit()))
        .then(|| [&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-"))
}
