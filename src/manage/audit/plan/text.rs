//! Edits the definitions that PostgreSQL prints, and makes names for new objects.

use postgres_protocol::escape::escape_identifier;
use ring::digest::{SHA256, digest};

use crate::protocol::statement::NAME_LENGTH;

/// Puts `column` first in the first list of `definition`.
pub(super) fn led_by(column: &str, definition: &str) -> String {
    let start = unquoted(definition, '(').next().map_or(0, |at| at + 1);
    format!("{}{column}, {}", &definition[..start], &definition[start..])
}

/// The offsets at which `symbol` stands outside quoted names.
pub(super) fn unquoted(definition: &str, symbol: char) -> impl Iterator<Item = usize> {
    let mut is_quoted = false;
    definition.char_indices().filter_map(move |(at, found)| {
        is_quoted ^= found == '"';
        (found == symbol && !is_quoted).then_some(at)
    })
}

/// What follows the table's name in CREATE INDEX, such as `USING btree (email)`.
pub(super) fn after_table(definition: &str) -> &str {
    let list = unquoted(definition, '(').next().unwrap_or(0);
    &definition[definition[..list].rfind("USING ").unwrap_or(0)..]
}

/// A name that PostgreSQL will not cut. Where it is too long, a hash keeps it apart from others that begin alike.
pub(super) fn name(start: &str, suffix: &str) -> String {
    if start.len() + suffix.len() <= NAME_LENGTH {
        return format!("{start}{suffix}");
    }
    let hash = hex::encode(&digest(&SHA256, start.as_bytes()).as_ref()[..4]);
    let room = NAME_LENGTH - suffix.len() - hash.len() - 1;
    let end = (0..=room).rev().find(|end| start.is_char_boundary(*end)).unwrap_or(0);
    format!("{}_{hash}{suffix}", &start[..end])
}

/// For a result of [`name`], whose suffix keeps it from being a keyword.
pub(super) fn quoted(name: &str) -> String {
    let is_plain = name.bytes().all(|it| it.is_ascii_lowercase() || it.is_ascii_digit() || it == b'_');
    match is_plain && !name.starts_with(|first: char| first.is_ascii_digit()) {
        true => name.to_owned(),
        false => escape_identifier(name),
    }
}
