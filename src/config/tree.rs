//! Untyped values that remember where they were written, whether in TOML, JSON or the environment.

use std::path::Path;
use std::sync::Arc;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::error::{ConfigError, Origin, Problem};

pub(super) struct Node {
    pub origin: Origin,
    pub value: Value,
}

/// Scalars are all text, so that `10`, `"10"` and a variable holding `10` mean the same.
pub(super) enum Value {
    Text(String),
    List(Vec<Node>),
    Table(Vec<(String, Node)>),
}

impl Node {
    pub fn empty(origin: Origin) -> Self {
        Self { origin, value: Value::Table(Vec::new()) }
    }

    pub fn from_toml(text: &str, path: &Path) -> Result<Self, ConfigError> {
        let file = TomlFile {
            text,
            path: path.into(),
            breaks: memchr::memchr_iter(b'\n', text.as_bytes()).collect(),
        };
        let root = DeTable::parse(text).map_err(|error| file.syntax_error(&error))?;
        Ok(Self { value: file.table(root.into_inner()), origin: Origin::File(file.path) })
    }

    /// A JSON `null` stands for an absent key.
    pub fn from_json(json: &serde_json::Value) -> Self {
        use serde_json::Value as Json;
        let value = match json {
            Json::Null => Value::Table(Vec::new()),
            Json::String(text) => Value::Text(text.clone()),
            Json::Bool(_) | Json::Number(_) => Value::Text(json.to_string()),
            Json::Array(items) => Value::List(items.iter().map(Self::from_json).collect()),
            Json::Object(map) => Value::Table(
                map.iter()
                    .filter(|(_, v)| !v.is_null())
                    .map(|(k, v)| (k.clone(), Self::from_json(v)))
                    .collect(),
            ),
        };
        Self { origin: Origin::Elsewhere, value }
    }

    /// The path that a dotted key stands for. A section's name may itself hold dots.
    pub fn split_key<'k>(&self, key: &'k str) -> Vec<&'k str> {
        let Value::Table(entries) = &self.value else { return key.split('.').collect() };
        let sections = entries.iter().filter_map(|(name, node)| {
            let rest = key.strip_prefix(name.as_str())?.strip_prefix('.')?;
            Some((&key[..name.len()], node, rest))
        });
        match sections.max_by_key(|(name, ..)| name.len()) {
            Some((name, node, rest)) => [vec![name], node.split_key(rest)].concat(),
            None => key.split('.').collect(),
        }
    }

    /// Puts `text` at `path`, making the tables on the way.
    pub fn set(&mut self, path: &[&str], text: &str, origin: &Origin) -> Result<(), Problem> {
        let Some((key, rest)) = path.split_first() else {
            *self = Self { origin: origin.clone(), value: Value::Text(text.to_owned()) };
            return Ok(());
        };
        let Value::Table(entries) = &mut self.value else {
            return Err(Problem::new(
                format!("`{key}` is under a key that is not a section"),
                "check the key",
            ));
        };
        let index = entries.iter().position(|(name, _)| name == key).unwrap_or_else(|| {
            entries.push(((*key).to_owned(), Self::empty(origin.clone())));
            entries.len() - 1
        });
        entries[index].1.set(rest, text, origin)
    }
}

struct TomlFile<'a> {
    text: &'a str,
    path: Arc<Path>,
    breaks: Vec<usize>,
}

impl TomlFile<'_> {
    fn line(&self, offset: usize) -> usize {
        self.breaks.partition_point(|&at| at < offset) + 1
    }

    fn origin(&self, offset: usize) -> Origin {
        Origin::Line(self.path.clone(), self.line(offset))
    }

    fn table(&self, table: DeTable<'_>) -> Value {
        let mut entries: Vec<_> = table.into_iter().collect();
        entries.sort_by_key(|(key, _)| key.span().start);
        let convert = |(key, value): (Spanned<toml::de::DeString<'_>>, _)| {
            let node = Node { origin: self.origin(key.span().start), value: self.value(value) };
            (key.into_inner().into_owned(), node)
        };
        Value::Table(entries.into_iter().map(convert).collect())
    }

    fn value(&self, value: Spanned<DeValue<'_>>) -> Value {
        let written = self.text.get(value.span()).unwrap_or_default();
        match value.into_inner() {
            DeValue::String(text) => Value::Text(text.into_owned()),
            DeValue::Table(table) => self.table(table),
            DeValue::Array(items) => Value::List(
                items
                    .into_iter()
                    .map(|item| Node { origin: self.origin(item.span().start), value: self.value(item) })
                    .collect(),
            ),
            _ => Value::Text(written.to_owned()),
        }
    }

    fn syntax_error(&self, error: &toml::de::Error) -> ConfigError {
        let offset = error.span().map_or(0, |span| span.start);
        let line = self.text.lines().nth(self.line(offset) - 1).unwrap_or_default().trim();
        let is_key = |key: &&str| key.bytes().all(|b| b.is_ascii_lowercase() || b == b'_');
        let key = line.split_once('=').map(|(key, _)| key.trim()).filter(is_key).unwrap_or_default();
        let fix = if error.message().contains("duplicate") {
            "keep only one of the two"
        } else if line.starts_with(';') || line.starts_with("//") {
            "comments begin with #; to convert a pgbouncer.ini, run `landlord import`"
        } else if line.contains(['\u{a0}', '\u{201c}', '\u{201d}']) {
            "retype the line: it has a curly quote or a no-break space"
        } else if line.starts_with('[') {
            "write a section as [users.name], with the name in double quotes if it has punctuation"
        } else if line.contains('\\') {
            "put text that has a backslash in 'single quotes'"
        } else {
            "write key = \"value\", with text in straight double quotes"
        };
        Problem::new(format!("not valid TOML: {}", error.message()), fix).at(&self.origin(offset), key)
    }
}
