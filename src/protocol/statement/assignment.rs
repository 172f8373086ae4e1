//! Reads a statement that does nothing but give a setting a constant value for the session.

use super::sql_file::identifier;
use super::{Dialect, Lexer, Token};

/// The settings whose values are lists of names, each of which SET puts in quotes.
const NAME_LISTS: [&str; 4] =
    ["search_path", "temp_tablespaces", "local_preload_libraries", "session_preload_libraries"];

/// The setting's name in lower case, and its value as `set_config` or a startup option would take it.
pub fn session_assignment(statement: &str) -> Option<(String, String)> {
    let mut lexer = Lexer::new(statement.as_bytes(), Dialect::default());
    let (name, value) = if lexer.eat(&["set"]) { set(&mut lexer)? } else { set_config(&mut lexer)? };
    lexer.next().is_none().then(|| (name.to_ascii_lowercase(), value))
}

fn set(lexer: &mut Lexer<'_>) -> Option<(String, String)> {
    if lexer.eat(&["session", "characteristics", "as", "transaction", "read", "only"]) {
        return Some(("default_transaction_read_only".into(), "on".into()));
    }
    lexer.eat_undotted(&["session"]);
    if lexer.eat(&["time", "zone"]) {
        let is_named =
            !lexer.peek()?.is("local") && !matches!(lexer.peek()?, Token::Number(_) | Token::Symbol(_));
        return Some(("timezone".into(), value(lexer).filter(|_| is_named)?));
    }
    let mut name = identifier(lexer)?;
    while lexer.eat_symbol(b'.') {
        name = format!("{name}.{}", identifier(lexer)?);
    }
    let has_operator = lexer.eat(&["to"]) || lexer.eat_symbol(b'=');
    match name.as_str() {
        "schema" if !has_operator => name = "search_path".into(),
        "role" => {}
        _ if has_operator => {}
        _ => return None,
    }
    let mut values = vec![value(lexer)?];
    while lexer.eat_symbol(b',') {
        values.push(value(lexer)?);
    }
    if NAME_LISTS.contains(&name.to_ascii_lowercase().as_str()) {
        values.iter_mut().for_each(|name| *name = format!("\"{}\"", name.replace('"', "\"\"")));
    }
    Some((name, values.join(",")))
}

fn value(lexer: &mut Lexer<'_>) -> Option<String> {
    let sign = if lexer.eat_symbol(b'-') { "-" } else { "" };
    let text = match lexer.next()? {
        Token::Number(digits) => digits.to_vec(),
        token if token.is("default") || !sign.is_empty() => return None,
        token => token.constant().or_else(|| token.identifier())?,
    };
    Some(format!("{sign}{}", String::from_utf8(text).ok()?))
}

fn set_config(lexer: &mut Lexer<'_>) -> Option<(String, String)> {
    lexer.eat(&["select"]).then_some(())?;
    if lexer.eat(&["pg_catalog"]) {
        lexer.eat_symbol(b'.').then_some(())?;
    }
    (lexer.eat(&["set_config"]) && lexer.eat_symbol(b'(')).then_some(())?;
    let mut argument = || {
        let text = String::from_utf8(lexer.next()?.constant()?).ok()?;
        lexer.eat_symbol(b',').then_some(text)
    };
    let assignment = (argument()?, argument()?);
    (lexer.eat(&["false"]) && lexer.eat_symbol(b')')).then_some(assignment)
}
