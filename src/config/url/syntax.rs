//! Splits a connection string into its parameters, from either of libpq's forms: a URL, or `keyword=value` pairs.

use percent_encoding::percent_decode_str;

use crate::config::error::Problem;

pub(super) const ESCAPE: &str = "in a password write / as %2F, ? as %3F and % as %25";
const QUOTE: &str = "put a value with spaces in single quotes, and write ' as \\' and \\ as \\\\";

pub(super) struct Parameter {
    pub name: String,
    pub value: String,
    /// It stands before a raw `@`, so it may be the tail of a password with a raw `?` in it.
    pub may_be_secret: bool,
}

impl Parameter {
    fn new(name: &str, value: String) -> Self {
        Self { name: name.to_owned(), value, may_be_secret: false }
    }
}

pub(super) fn split(text: &str) -> Result<Vec<Parameter>, Problem> {
    let is_postgres = |scheme: &str| ["postgres", "postgresql"].contains(&&*scheme.to_ascii_lowercase());
    match (text.split_once("://"), text.split_once('=')) {
        (Some((scheme, rest)), _) if is_postgres(scheme) => split_url(rest),
        (_, Some((first, _))) if is_keyword(first.trim_end()) && !text.contains('\0') => split_keywords(text),
        _ => Err(Problem::new(
            "not a PostgreSQL URL",
            "write it as postgres://user:password@host:5432/database, or as host=… user=… dbname=…",
        )),
    }
}

pub(super) fn is_keyword(word: &str) -> bool {
    (1..64).contains(&word.len()) && word.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
}

fn split_url(rest: &str) -> Result<Vec<Parameter>, Problem> {
    let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
    let (authority, database) = rest.split_once('/').unwrap_or((rest, ""));
    if database.contains('@') {
        return Err(Problem::new("the URL has an @ after its first /", ESCAPE));
    }
    let (login, addresses) = authority.rsplit_once('@').unwrap_or(("", authority));
    let (user, password) = login.split_once(':').unwrap_or((login, ""));
    let (hosts, ports): (Vec<&str>, Vec<&str>) = addresses.split(',').map(split_address).unzip();
    let (hosts, ports) = (hosts.join(","), ports.join(","));

    let mut parameters = Vec::new();
    for (name, value) in
        [("host", &*hosts), ("port", &*ports), ("user", user), ("password", password), ("dbname", database)]
    {
        parameters.push(Parameter::new(name, decode(value)?));
    }
    let mut signs_ahead = query.matches('@').count();
    for pair in query.split('&').filter(|pair| !pair.is_empty()) {
        let (name, value) = pair
            .split_once('=')
            .ok_or_else(|| Problem::new("the URL has a parameter with no value", ESCAPE))?;
        parameters.push(Parameter { may_be_secret: signs_ahead > 0, ..Parameter::new(name, decode(value)?) });
        signs_ahead -= pair.matches('@').count();
    }
    Ok(parameters)
}

fn split_address(address: &str) -> (&str, &str) {
    match address.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
        Some((host, rest)) => (host, rest.strip_prefix(':').unwrap_or(rest)),
        None => address.split_once(':').unwrap_or((address, "")),
    }
}

fn decode(text: &str) -> Result<String, Problem> {
    let escapes_are_whole =
        text.split('%').skip(1).all(|rest| rest.bytes().take(2).filter(u8::is_ascii_hexdigit).count() == 2);
    let decoded =
        percent_decode_str(text).decode_utf8().ok().filter(|text| escapes_are_whole && !text.contains('\0'));
    decoded.map(Into::into).ok_or_else(|| Problem::new("the URL has a bad % escape", ESCAPE))
}

fn split_keywords(mut text: &str) -> Result<Vec<Parameter>, Problem> {
    let mut parameters = Vec::new();
    while !text.is_empty() {
        let (name, rest) = text
            .split_once('=')
            .filter(|(name, _)| is_keyword(name.trim_end()))
            .ok_or_else(|| Problem::new("a word of the connection string has no = after it", QUOTE))?;
        let (value, rest) = take_value(rest.trim_start())?;
        parameters.push(Parameter::new(name.trim_end(), value));
        text = rest.trim_start();
    }
    Ok(parameters)
}

/// The value at the start of `text`, and what follows it.
fn take_value(text: &str) -> Result<(String, &str), Problem> {
    let is_quoted = text.starts_with('\'');
    let (mut value, mut letters) = (String::new(), text[usize::from(is_quoted)..].chars());
    loop {
        match letters.next() {
            None if is_quoted => {
                return Err(Problem::new("a value of the connection string has no closing quote", QUOTE));
            }
            None => break,
            Some('\'') if is_quoted => break,
            Some(letter) if letter.is_ascii_whitespace() && !is_quoted => break,
            Some('\\') => value.extend(letters.next()),
            Some(letter) => value.push(letter),
        }
    }
    Ok((value, letters.as_str()))
}
