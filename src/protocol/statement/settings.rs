//! Reads SET, RESET and `set_config`: which setting, to what, and for how long.

use super::lexer::{Lexer, Token};
use super::{Class, Effect, Operand, Scope};

/// Settings that SQL spells with keywords.
const SPELLINGS: [(&[&str], &str); 7] = [
    (&["time", "zone"], "timezone"),
    (&["session", "authorization"], "session_authorization"),
    (&["transaction", "isolation", "level"], "transaction_isolation"),
    (&["xml", "option"], "xmloption"),
    (&["names"], "client_encoding"),
    (&["schema"], "search_path"),
    (&["role"], "role"),
];

/// The forms of SET that reset a setting without `TO DEFAULT`.
const DEFAULTS: [&[&str]; 4] = [
    &["time", "zone", "default"],
    &["time", "zone", "local"],
    &["session", "authorization", "default"],
    &["names", "default"],
];

/// A setting's name, in lower case.
pub fn name(rest: &mut Lexer<'_>) -> Option<String> {
    if let Some((_, name)) = SPELLINGS.into_iter().find(|(words, _)| rest.eat_undotted(words)) {
        return Some(name.to_owned());
    }
    let mut name = rest.next()?.identifier()?;
    while rest.eat_symbol(b'.') {
        name.push(b'.');
        name.extend(rest.next()?.identifier()?);
    }
    // `U&"…"` spells a name in escapes, which are not decoded here.
    (rest.peek() != Some(Token::Symbol(b'&'))).then(|| String::from_utf8_lossy(&name).to_ascii_lowercase())
}

/// Reads what follows SET.
pub(super) fn set(mut rest: Lexer<'_>, effects: &mut Vec<Effect>) -> Class {
    if rest.eat_undotted(&["constraints"]) {
        return Class::Control;
    }
    if rest.eat_undotted(&["session", "characteristics"]) {
        effects.push(Effect::Opaque);
        return Class::Control;
    }
    let scope = scope(&mut rest);
    let is_default = |mut rest: Lexer<'_>, words: &[&str]| rest.eat(words) && rest.at_statement_end();
    let resets_by_keyword = DEFAULTS.iter().any(|words| is_default(rest, words));
    let Some(name) = name(&mut rest) else {
        effects.push(Effect::Opaque);
        return Class::Control;
    };
    let assigns = rest.eat(&["to"]) || rest.eat_symbol(b'=');
    effects.push(if resets_by_keyword || assigns && is_default(rest, &["default"]) {
        Effect::Reset { name: Some(name), scope, tag: "SET" }
    } else {
        let value = if name == "search_path" { path(rest) } else { value(rest) };
        Effect::Set { name: Operand::Constant(name.into_bytes()), value, scope }
    });
    if scope == Scope::Transaction { Class::SetLocal } else { Class::Control }
}

fn scope(rest: &mut Lexer<'_>) -> Scope {
    let mut ahead = *rest;
    let local = ahead.eat(&["local"]);
    let is_prefix = (local || ahead.eat(&["session"]))
        && ahead.peek().is_some_and(|next| next != Token::Symbol(b'.') && !next.is("authorization"));
    if is_prefix {
        *rest = ahead;
    }
    if is_prefix && local { Scope::Transaction } else { Scope::Session }
}

fn value(mut rest: Lexer<'_>) -> Operand {
    let value = signed(&mut rest).or_else(|| rest.next()?.identifier());
    value.filter(|_| rest.at_statement_end()).map_or(Operand::Computed, Operand::Constant)
}

/// A list of schemas, as the setting stores it.
fn path(mut rest: Lexer<'_>) -> Operand {
    let mut path = Vec::new();
    while let Some(schema) = rest.next().and_then(|token| token.constant().or_else(|| token.identifier())) {
        let quoted =
            schema.into_iter().flat_map(|byte| std::iter::repeat_n(byte, 1 + usize::from(byte == b'"')));
        path.extend([b'"'].into_iter().chain(quoted).chain([b'"']));
        if !rest.eat_symbol(b',') {
            return Operand::Constant(path);
        }
        path.push(b',');
    }
    Operand::Computed
}

/// The custom settings that follow SET or `set_config` anywhere in these bytes, in strings too. Dynamic SQL may
/// be given them to run.
pub fn mentioned(bytes: &[u8]) -> impl Iterator<Item = String> {
    let words = bytes
        .split(|byte| !byte.is_ascii_alphanumeric() && !b"_.".contains(byte))
        .filter(|word| !word.is_empty());
    let sets = |word: &[u8]| {
        ["set", "session", "set_config"].iter().any(|verb| word.eq_ignore_ascii_case(verb.as_bytes()))
    };
    let pairs =
        words.clone().zip(words.skip(1)).filter(move |(verb, name)| sets(verb) && name.contains(&b'.'));
    pairs.map(|(_, name)| String::from_utf8_lossy(name).to_ascii_lowercase())
}

/// A constant, with its minus sign. Nothing is consumed if none comes next.
fn signed(rest: &mut Lexer<'_>) -> Option<Vec<u8>> {
    let mut ahead = *rest;
    let sign: &[u8] = if ahead.eat_symbol(b'-') { b"-" } else { b"" };
    let constant = ahead.next()?.constant()?;
    *rest = ahead;
    Some([if constant == b"0" { b"" } else { sign }, &constant].concat())
}

/// Reads what follows RESET.
pub(super) fn reset(mut rest: Lexer<'_>) -> Effect {
    let name = if rest.eat(&["all"]) { Some(None) } else { name(&mut rest).map(Some) };
    match name {
        Some(name) if rest.at_statement_end() => Effect::Reset { name, scope: Scope::Session, tag: "RESET" },
        _ => Effect::Opaque,
    }
}

/// Reads the arguments of `set_config`, if it is called here with a name that can be read.
pub(super) fn set_config(mut rest: Lexer<'_>) -> Option<Effect> {
    if !rest.eat_symbol(b'(') {
        return None;
    }
    let name = argument(&mut rest, b',')?;
    let Some(value) = argument(&mut rest, b',') else {
        return Some(Effect::Set { name, value: Operand::Computed, scope: Scope::Session });
    };
    let local = match argument(&mut rest, b')') {
        Some(Operand::Constant(flag)) => matches!(&flag.to_ascii_lowercase()[..], b"true" | b"t"),
        _ => false,
    };
    Some(Effect::Set { name, value, scope: if local { Scope::Transaction } else { Scope::Session } })
}

/// A constant or parameter, perhaps in casts and parentheses, up to `separator`. NULL reads as empty.
fn argument(rest: &mut Lexer<'_>, separator: u8) -> Option<Operand> {
    const MAX_DEPTH: usize = 8;
    let mut depth = 0;
    while depth < MAX_DEPTH && (rest.eat(&["cast"]) | rest.eat_symbol(b'(')) {
        depth += 1;
    }
    let operand = match signed(rest) {
        Some(constant) => Operand::Constant(constant),
        None => match rest.next()? {
            Token::Parameter(number) => Operand::Parameter(number),
            token if token.is("null") => Operand::Constant(Vec::new()),
            token if token.is("true") || token.is("false") => Operand::Constant(token.identifier()?),
            _ => return None,
        },
    };
    loop {
        if rest.eat(&["as"]) || rest.eat_symbol(b':') && rest.eat_symbol(b':') {
            lossless_type(rest)?;
        } else if depth > 0 && rest.eat_symbol(b')') {
            depth -= 1;
        } else {
            return (depth == 0 && rest.eat_symbol(separator)).then_some(operand);
        }
    }
}

/// Consumes a type through which a tenant id passes unchanged. `char`, for one, would cut `12` to `1`.
fn lossless_type(rest: &mut Lexer<'_>) -> Option<()> {
    const TYPES: [&str; 11] = [
        "text", "varchar", "uuid", "bigint", "integer", "int", "smallint", "int8", "int4", "boolean", "bool",
    ];
    (rest.eat(&["character", "varying"]) || TYPES.iter().any(|name| rest.eat(&[name]))).then_some(())
}
