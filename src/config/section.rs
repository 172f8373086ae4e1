//! Reads typed keys from one table, and refuses the keys that nobody asked for.

use std::borrow::Cow;
use std::cell::RefCell;
use std::path::Path;

use super::draft::heading;
use super::error::{ConfigError, Origin, Problem, nearest, suggest};
use super::text::read_text;
use super::tree::{Node, Value};
use super::value::Parse;

pub(super) type Result<T> = std::result::Result<T, ConfigError>;

/// One row of SHOW CONFIG.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct KeyValue {
    /// Dotted, as in `databases.app.max_connections`.
    pub key: String,
    /// As written, with secrets masked. Empty when unset.
    pub value: String,
    pub default: String,
}

/// A key whose name is the user's own, such as a PostgreSQL setting.
pub(super) struct FreeKey<'a> {
    pub name: String,
    pub value: String,
    pub origin: &'a Origin,
}

/// What all sections of one source share.
pub(super) struct Context<'a> {
    /// Relative paths start here. `None` marks the catalog, which may not name files or variables.
    pub base: Option<&'a Path>,
    pub entries: RefCell<Vec<KeyValue>>,
}

pub(super) struct Section<'a> {
    context: &'a Context<'a>,
    path: String,
    origin: &'a Origin,
    table: &'a [(String, Node)],
    asked: Vec<&'static str>,
    listed: bool,
}

impl<'a> Context<'a> {
    pub fn new(base: Option<&'a Path>) -> Self {
        Self { base, entries: RefCell::default() }
    }

    /// Reads the whole of `node` with `read`.
    pub fn read<T>(&'a self, node: &'a Node, read: impl FnOnce(&mut Section<'a>) -> Result<T>) -> Result<T> {
        self.open(node)?.read(read)
    }

    pub fn open(&'a self, node: &'a Node) -> Result<Section<'a>> {
        Section::open(self, String::new(), node, self.base.is_some())
    }

    /// The text of a scalar, following `{ env = "NAME" }` and `{ file = "path" }`.
    fn text<'n>(&self, node: &'n Node) -> std::result::Result<Cow<'n, str>, Problem> {
        let expected = || Problem::new("expected one value", "write it as key = \"value\"");
        let entries = match &node.value {
            Value::Text(text) => return Ok(text.into()),
            Value::List(_) => return Err(expected()),
            Value::Table(entries) => entries.as_slice(),
        };
        let (Some(base), [(kind, Node { value: Value::Text(name), .. })]) = (self.base, entries) else {
            return Err(expected());
        };
        match kind.as_str() {
            "env" => std::env::var(name).map(Cow::Owned).map_err(|_| {
                Problem::new(format!("the environment variable {name} is not set"), "set it for this process")
            }),
            "file" => match read_text(&base.join(name)) {
                Ok(text) => Ok(text.trim_end_matches(['\r', '\n']).to_owned().into()),
                Err(error) => Err(Problem::new(
                    format!("cannot read {}: {error}", base.join(name).display()),
                    "name a readable UTF-8 file",
                )),
            },
            _ => Err(Problem::new(
                "expected one value",
                "write \"text\", { env = \"NAME\" } or { file = \"path\" }",
            )),
        }
    }
}

impl<'a> Section<'a> {
    fn open(context: &'a Context<'a>, path: String, node: &'a Node, listed: bool) -> Result<Self> {
        let Value::Table(table) = &node.value else {
            let fix = format!("write [{path}] on a line of its own, with its keys below");
            return Err(Problem::new("expected a section of keys", fix).at(&node.origin, path));
        };
        Ok(Self { context, path, origin: &node.origin, table, asked: Vec::new(), listed })
    }

    fn read<T>(mut self, read: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let value = read(&mut self)?;
        self.refuse_unknown_keys()?;
        Ok(value)
    }

    /// Called early where a misspelt key would otherwise be reported as some other fault.
    pub fn refuse_unknown_keys(&self) -> Result<()> {
        let Some((key, _)) = self.table.iter().find(|(key, _)| !self.asked.contains(&key.as_str())) else {
            return Ok(());
        };
        let mut fix = suggest(key, self.asked.iter().copied()).unwrap_or_else(|| "remove it".into());
        if !self.path.is_empty() && fix.starts_with("use one of") {
            fix.push_str(" (top-level keys go above the first [section])");
        }
        Err(self.error(key, Problem::new("unknown key", fix)))
    }

    /// Refuses unknown keys now, given the `keys` that are still to be read.
    pub fn expect(&mut self, keys: &[&'static str]) -> Result<()> {
        self.asked.extend(keys);
        self.refuse_unknown_keys()
    }

    /// Keeps this section out of SHOW CONFIG; tenants and users have views of their own.
    pub fn unlisted(&mut self) {
        self.listed = false;
    }

    /// The dotted path of `key`.
    pub fn full(&self, key: &str) -> String {
        match (self.path.as_str(), key) {
            ("", key) | (key, "") => key.to_owned(),
            (path, key) => format!("{path}.{key}"),
        }
    }

    fn find(&self, key: &str) -> Option<&'a Node> {
        self.table.iter().find(|(name, _)| name == key).map(|(_, node)| node)
    }

    fn ask(&mut self, key: &'static str) -> Option<&'a Node> {
        self.asked.push(key);
        self.find(key)
    }

    pub fn has(&self, key: &str) -> bool {
        self.find(key).is_some()
    }

    /// Places a problem at `key`, or at the section's heading if `key` is empty or absent.
    pub fn error(&self, key: &str, problem: Problem) -> ConfigError {
        problem.at(self.find(key).map_or(self.origin, |node| &node.origin), self.full(key))
    }

    fn list_entry(&self, key: &str, value: &str, default: &str) {
        if self.listed {
            let entry =
                KeyValue { key: self.full(key), value: value.to_owned(), default: default.to_owned() };
            self.context.entries.borrow_mut().push(entry);
        }
    }

    /// The value of `node`, and how to show it.
    fn parse<T: Parse>(&self, key: &str, text: &str, origin: &Origin) -> Result<(T, String)> {
        let mut value = T::parse(text).map_err(|problem| problem.at(origin, self.full(key)))?;
        if value.fetches_secrets() && (self.context.base.is_none() || *origin == Origin::Elsewhere) {
            let what =
                "password_command, password_file and passfile are not taken from the catalog or the console";
            return Err(Problem::new(what, "put this URL in pooler.toml").at(origin, self.full(key)));
        }
        value.anchor(self.context.base.unwrap_or(Path::new("")));
        let shown = value.masked().unwrap_or_else(|| text.to_owned());
        Ok((value, shown))
    }

    fn text(&self, key: &str, node: &'a Node) -> Result<Cow<'a, str>> {
        self.context.text(node).map_err(|problem| problem.at(&node.origin, self.full(key)))
    }

    pub fn optional<T: Parse>(&mut self, key: &'static str) -> Result<Option<T>> {
        let Some(node) = self.ask(key) else {
            self.list_entry(key, "", "");
            return Ok(None);
        };
        let (value, shown) = self.parse(key, &self.text(key, node)?, &node.origin)?;
        self.list_entry(key, &shown, "");
        Ok(Some(value))
    }

    /// `default` is written as a user would write it, which is how SHOW CONFIG shows it.
    pub fn or<T: Parse>(&mut self, key: &'static str, default: &str) -> Result<T> {
        let (value, shown) = match self.ask(key) {
            Some(node) => self.parse(key, &self.text(key, node)?, &node.origin)?,
            None => self.parse(key, default, self.origin)?,
        };
        self.list_entry(key, &shown, default);
        Ok(value)
    }

    pub fn required<T: Parse>(&mut self, key: &'static str, example: &str) -> Result<T> {
        self.optional(key)?.ok_or_else(|| self.missing(key, example))
    }

    pub fn missing(&self, key: &str, example: &str) -> ConfigError {
        let unasked =
            self.table.iter().map(|(name, _)| name.as_str()).filter(|name| !self.asked.contains(name));
        match nearest(key, unasked) {
            Some(typo) => self.error(typo, Problem::new("unknown key", format!("did you mean `{key}`?"))),
            None => self.error(key, Problem::new("missing", format!("add a line such as {key} = {example}"))),
        }
    }

    /// A list, or one text. A text is split at commas, since a variable cannot hold a list.
    pub fn list<T: Parse>(&mut self, key: &'static str) -> Result<Option<Vec<T>>> {
        let present = self.has(key);
        self.list_or(key, "").map(|list| present.then_some(list))
    }

    pub fn list_or<T: Parse>(&mut self, key: &'static str, default: &str) -> Result<Vec<T>> {
        let node = self.ask(key);
        let split = |text: &str, origin| {
            let parts = text.split(|c| c == ',' && !T::HAS_COMMAS).map(str::trim);
            parts.filter(|part| !part.is_empty()).map(|part| self.parse(key, part, origin)).collect()
        };
        let items: Result<(Vec<T>, Vec<String>)> = match node {
            Some(Node { value: Value::List(items), .. }) => {
                items.iter().map(|item| self.parse(key, &self.text(key, item)?, &item.origin)).collect()
            }
            Some(node) => split(&self.text(key, node)?, &node.origin),
            None => split(default, self.origin),
        };
        let (values, shown) = items?;
        self.list_entry(key, &shown.join(", "), default);
        Ok(values)
    }

    /// A sub-section that may be absent.
    pub fn section<T>(
        &mut self,
        key: &'static str,
        read: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<Option<T>> {
        let Some(node) = self.ask(key) else { return Ok(None) };
        Self::open(self.context, self.full(key), node, self.listed)?.read(read).map(Some)
    }

    /// A sub-section whose keys all have defaults.
    pub fn defaulted<T>(
        &mut self,
        key: &'static str,
        read: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        match self.ask(key) {
            Some(node) => Self::open(self.context, self.full(key), node, self.listed)?.read(read),
            None => Self { path: self.full(key), table: &[], asked: Vec::new(), ..*self }.read(read),
        }
    }

    /// Reads each `[key.NAME]` in the order written.
    pub fn each<N: Parse>(
        &mut self,
        key: &'static str,
        mut read: impl FnMut(N, &mut Self) -> Result<()>,
    ) -> Result<()> {
        let Some(node) = self.ask(key) else { return Ok(()) };
        let group = Self::open(self.context, self.full(key), node, self.listed)?;
        for (name, node) in group.table {
            group.check_named_section(name, node)?;
            let (parsed, _) = group.parse(name, name, &node.origin)?;
            Self::open(self.context, group.full(name), node, self.listed)?
                .read(|section| read(parsed, section))?;
        }
        Ok(())
    }

    fn check_named_section(&self, name: &str, node: &Node) -> Result<()> {
        let problem = match &node.value {
            Value::Table(table) => match table.as_slice() {
                // TOML reads `[users.john.doe]` as a `john` that holds nothing but a `doe`.
                [(rest, Node { value: Value::Table(inner), origin })]
                    if rest != "settings"
                        && *origin == node.origin
                        && inner.iter().any(|(_, key)| key.origin != *origin) =>
                {
                    let heading = heading(&[&self.path, &format!("{name}.{rest}")]);
                    Problem::new(
                        format!("has nothing but a sub-section `{rest}`"),
                        format!("add its own keys, or write {heading}"),
                    )
                }
                _ => return Ok(()),
            },
            _ => Problem::new(
                "expected a section",
                format!("put this key under a heading such as [{}.NAME]", self.path),
            ),
        };
        Err(problem.at(&node.origin, self.full(name)))
    }

    /// Every key of a sub-section. TOML turns an unquoted `app.flag` into nested tables, so those are
    /// joined again.
    pub fn free_form(&mut self, key: &'static str) -> Result<Vec<FreeKey<'a>>> {
        let mut found = Vec::new();
        if let Some(node) = self.ask(key) {
            let section = Self::open(self.context, self.full(key), node, false)?;
            section.flatten("", section.table, &mut found)?;
        }
        Ok(found)
    }

    fn flatten(&self, prefix: &str, table: &'a [(String, Node)], found: &mut Vec<FreeKey<'a>>) -> Result<()> {
        for (name, node) in table {
            let name = format!("{prefix}{name}");
            match &node.value {
                Value::Table(inner) => self.flatten(&format!("{name}."), inner, found)?,
                _ => {
                    let value = self.text(&name, node)?.into_owned();
                    found.push(FreeKey { name, value, origin: &node.origin });
                }
            }
        }
        Ok(())
    }
}
