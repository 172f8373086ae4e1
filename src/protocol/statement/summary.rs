//! A statement as its tenant's statistics list it: one entry, whatever the lengths of its lists.

use std::hash::{DefaultHasher, Hasher};
use std::sync::Arc;

const MAX_TEXT_BYTES: usize = 1_024;

#[derive(Debug)]
pub struct Summary {
    /// Equal for statements that count as one.
    pub key: u64,
    pub text: Arc<str>,
}

impl Summary {
    /// `text` has `?` for every constant.
    pub fn of(text: &str) -> Self {
        let text = shortened(condense(text));
        Self { key: key_of(&text), text: text.into() }
    }
}

fn shortened(text: String) -> String {
    if text.len() <= MAX_TEXT_BYTES {
        return text;
    }
    let end = (0..MAX_TEXT_BYTES - 2).rfind(|&end| text.is_char_boundary(end)).unwrap_or(0);
    format!("{}…", &text[..end])
}

/// It leaves out the numbers of parameters, which depend on the lengths of the lists before them.
fn key_of(text: &str) -> u64 {
    let mut hasher = DefaultHasher::new();
    for piece in text.split('$') {
        hasher.write(piece.trim_start_matches(|c: char| c.is_ascii_digit()).as_bytes());
        hasher.write_u8(b'$');
    }
    hasher.finish()
}

/// The text with `…` for the values of `IN (…)` and `ARRAY[…]`, and for the rows of VALUES after the first.
fn condense(text: &str) -> String {
    let (mut out, mut rest) = (String::with_capacity(text.len()), text);
    while let Some(open) = rest.find(['(', '[']) {
        let (before, group) = rest.split_at(open);
        let word = before.trim_end().rsplit(|c: char| !c.is_alphanumeric() && c != '_').next();
        let is = |keyword: &str| word.is_some_and(|word| word.eq_ignore_ascii_case(keyword));
        out.push_str(before);
        rest = if is("values") {
            let (first, after) = split_group(group);
            let beyond = skip_rows(after);
            out.extend([first, if beyond.len() < after.len() { ", …" } else { "" }]);
            beyond
        } else if (is("in") || is("array")) && has_only_values(split_group(group).0) {
            out.push_str(if group.starts_with('(') { "(…)" } else { "[…]" });
            split_group(group).1
        } else {
            out.push_str(&group[..1]);
            &group[1..]
        };
    }
    out + rest
}

/// Splits after the bracket that closes the opening one, or at the end of a text that was cut.
fn split_group(text: &str) -> (&str, &str) {
    let mut depth = 0;
    let close = text.bytes().position(|byte| {
        depth += i32::from(matches!(byte, b'(' | b'[')) - i32::from(matches!(byte, b')' | b']'));
        depth == 0
    });
    text.split_at(close.map_or(text.len(), |at| at + 1))
}

fn skip_rows(mut text: &str) -> &str {
    while let Some(row) = text.trim_start().strip_prefix(',').map(str::trim_start)
        && (row.is_empty() || row.starts_with('('))
    {
        text = split_group(row).1;
    }
    text
}

fn has_only_values(group: &str) -> bool {
    let mut items = group.split(',').map(|item| item.trim_start_matches([' ', '(', '[', '-']));
    items.all(|item| item.is_empty() || item.starts_with(['?', '$']))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_of_values_are_shortened_and_nothing_else() {
        for (text, expected) in [
            ("where a IN (?, -?) and b in($1::uuid)", "where a IN (…) and b in(…)"),
            ("(a, b) in ((?, ?), (?, ?)) or c = any(ARRAY[?,?])", "(a, b) in (…) or c = any(ARRAY[…])"),
            ("values (?, now()), (?, now()),(?, é) returning id", "values (?, now()), … returning id"),
            ("cut in (?, ?, ", "cut in (…)"),
            ("cut values (?), (?),", "cut values (?), …"),
            ("a in (select b from t where c in (?, ?))", "a in (select b from t where c in (…))"),
        ] {
            assert_eq!(condense(text), expected);
        }
        for text in ["min(?), checked_in(?, ?)", "a in (b, ?)", "values (?, ?)", "é(", ")) ["] {
            assert_eq!(condense(text), text);
        }
    }
}
