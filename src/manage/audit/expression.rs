//! Takes apart expressions as PostgreSQL prints them, with every operation in parentheses of its own.

/// The operands of `text` if its outermost operation is `operator`, such as `" AND "`; else `text` alone.
pub(super) fn operands<'a>(text: &'a str, operator: &str) -> Vec<&'a str> {
    let text = unwrapped(text);
    let (mut parts, mut start) = (Vec::new(), 0);
    for (at, _) in outside_quotes(text).filter(|(_, depth)| *depth == 0) {
        if at >= start && text[at..].starts_with(operator) {
            parts.push(&text[start..at]);
            start = at + operator.len();
        }
    }
    parts.push(&text[start..]);
    parts
}

/// `text` without the casts and parentheses around it.
pub(super) fn uncast(text: &str) -> &str {
    match operands(text, "::")[..] {
        [inner, _] => uncast(inner),
        _ => unwrapped(text),
    }
}

pub(super) fn is_subquery(text: &str) -> bool {
    unwrapped(text).split_whitespace().next() == Some("SELECT")
}

/// Whether `text` holds a query of some table.
pub(super) fn has_from(text: &str) -> bool {
    mentions(text, "SELECT") && mentions(text, "FROM")
}

/// Whether `word` stands in `text`, and not as part of a longer name.
pub(super) fn mentions(text: &str, word: &str) -> bool {
    text.match_indices(word)
        .any(|(at, _)| !text[..at].ends_with(is_in_name) && !text[at + word.len()..].starts_with(is_in_name))
}

/// The names in `text` that a parenthesis follows.
pub(super) fn calls(text: &str) -> impl Iterator<Item = &str> {
    text.match_indices('(').filter_map(|(at, _)| {
        let before = text[..at].trim_end();
        match before.strip_suffix('"') {
            Some(quoted) => quoted.rsplit('"').next(),
            None => before.rsplit(|c| !is_in_name(c)).next(),
        }
    })
}

/// Whether `text` uses `column` itself, as opposed to a setting, function or label of that name.
pub(super) fn uses_column(text: &str, column: &str) -> bool {
    outside_quotes(text).any(|(at, _)| {
        let (before, rest) = text.split_at(at);
        let ends = |after: &str| !after.starts_with(|c| is_in_name(c) || c == '(');
        rest.strip_prefix(column).is_some_and(ends)
            && !before.ends_with(is_in_name)
            && !before.ends_with("AS ")
    })
}

fn is_in_name(c: char) -> bool {
    c.is_alphanumeric() || c == '_'
}

fn unwrapped(text: &str) -> &str {
    let text = text.trim();
    let is_wrapped = text.starts_with('(') && outside_quotes(text).skip(1).all(|(_, depth)| depth > 0);
    match text.strip_suffix(')') {
        Some(rest) if is_wrapped => unwrapped(&rest[1..]),
        _ => text,
    }
}

/// The offset of each character outside quotes, opening quotes included, with the depth of brackets before it.
fn outside_quotes(text: &str) -> impl Iterator<Item = (usize, i32)> {
    let (mut depth, mut quote) = (0, None);
    text.char_indices().filter_map(move |(at, c)| {
        if quote.is_some() {
            quote.take_if(|open| *open == c);
            return None;
        }
        let before = depth;
        match c {
            '\'' | '"' => quote = Some(c),
            '(' | '[' => depth += 1,
            ')' | ']' => depth -= 1,
            _ => {}
        }
        Some((at, before))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn splits_only_at_the_outermost_operator() {
        assert_eq!(operands("((a OR b) AND (c = ' AND '))", " AND "), ["(a OR b)", "(c = ' AND ')"]);
        assert_eq!(operands("((a OR b) AND c)", " OR "), ["(a OR b) AND c"]);
        assert_eq!(operands("(a) OR (\")é\")", " OR "), ["(a)", "(\")é\")"]);
    }

    #[test]
    fn sees_through_casts() {
        assert_eq!(uncast("((\"Org\")::character varying)::text"), "\"Org\"");
    }

    #[test]
    fn tells_a_column_from_its_namesakes() {
        let namesakes =
            "( SELECT (landlord.tenant_id())::bigint AS tenant_id) || 'app.tenant_id' || my_tenant_id";
        assert!(!uses_column(namesakes, "tenant_id"));
        assert!(uses_column("COALESCE(f(), tenant_id)", "tenant_id"));
    }

    #[test]
    fn lists_called_functions() {
        assert_eq!(calls("s.f(1) + \"My f\" (2)").collect::<Vec<_>>(), ["f", "My f"]);
    }
}
