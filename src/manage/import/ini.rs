//! Reads pgbouncer.ini, keeping track of which settings the import has not used.

use std::cell::RefCell;
use std::fmt::Display;
use std::path::{Path, PathBuf};

use super::ImportError;
use crate::config::{Parse, content_lines, read_text, unquote};

/// PgBouncer's own limit, which also ends a loop of includes.
const MAX_INCLUDE_DEPTH: usize = 10;

/// The most connections that a PostgreSQL server can have, and so no limit.
pub(super) const UNLIMITED: u32 = 262_143;

/// One `name = value`. The value may be a secret, so messages give only its place and name.
pub(super) struct Setting {
    pub name: String,
    pub value: String,
    /// As `file:line`.
    pub place: String,
    disposition: RefCell<Disposition>,
}

/// What the import has done with a setting.
#[derive(Clone, PartialEq)]
pub(super) enum Disposition {
    Unread,
    Carried,
    /// Not carried over, or not exactly, for this reason.
    Remarked(String),
    /// A restriction that is not carried over, so that the file must not be served. The text says what to edit.
    Unresolved(String),
}

/// The settings of a section or of a connection string. Of two with one name, the later counts.
#[derive(Default)]
pub(super) struct Settings(pub Vec<Setting>);

#[derive(Default)]
pub(super) struct Ini {
    pub globals: Settings,
    pub databases: Settings,
    pub users: Settings,
    /// `[peers]`, and sections that PgBouncer would not know.
    pub others: Settings,
    section: Option<String>,
}

impl Setting {
    fn new(name: String, value: String, place: String) -> Self {
        Self { name, value, place, disposition: Disposition::Unread.into() }
    }

    pub fn disposition(&self) -> Disposition {
        self.disposition.borrow().clone()
    }

    pub fn carry(&self) {
        if self.disposition() == Disposition::Unread {
            self.disposition.replace(Disposition::Carried);
        }
    }

    pub fn remark(&self, reason: impl Into<String>) {
        self.disposition.replace(Disposition::Remarked(reason.into()));
    }

    pub fn leave_unresolved(&self, fix: impl Into<String>) {
        self.disposition.replace(Disposition::Unresolved(fix.into()));
    }

    /// A comment after the value is the usual cause, since PgBouncer takes it for part of the value.
    pub fn malformed(&self, problem: impl Display) -> ImportError {
        ImportError::at(&self.place, format!("{}: {problem}; a comment needs a line of its own", self.name))
    }

    /// The value as a connection string: `name=value name='quoted ''value'''`.
    pub fn parameters(&self) -> Result<Settings, ImportError> {
        let malformed =
            || self.malformed("expected name=value pairs, with 'quotes' round a value that has spaces");
        let (mut parameters, mut rest) = (Settings::default(), self.value.trim());
        while !rest.is_empty() {
            let (name, after) = rest.split_once('=').ok_or_else(malformed)?;
            let (name, after) = (name.trim_end(), after.trim_start());
            if name.is_empty() || !name.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'_') {
                return Err(malformed());
            }
            let (value, after) = if after.starts_with('\'') {
                unquote(after, '\'').ok_or_else(malformed)?
            } else {
                let (value, after) = after.split_once(char::is_whitespace).unwrap_or((after, ""));
                (value.to_owned(), after)
            };
            let place = format!("{}: {}", self.place, self.name);
            parameters.0.push(Setting::new(name.to_ascii_lowercase(), value, place));
            rest = after.trim_start();
        }
        Ok(parameters)
    }
}

impl Settings {
    /// Reads a setting, which then counts as carried over. An empty value is PgBouncer's way to unset one.
    pub fn take(&self, name: &str) -> Option<&Setting> {
        let named = self.0.iter().filter(|setting| setting.name == name);
        named
            .inspect(|setting| setting.carry())
            .fold(None, |_, later| Some(later))
            .filter(|last| !last.value.is_empty())
    }

    pub fn text(&self, name: &str) -> Option<&str> {
        self.take(name).map(|setting| setting.value.as_str())
    }

    /// A choice among words, in lower case.
    pub fn word(&self, name: &str) -> Option<String> {
        self.text(name).map(str::to_ascii_lowercase)
    }

    pub fn list(&self, name: &str) -> Vec<&str> {
        let items = self.text(name).unwrap_or_default().split(',');
        items.map(|item| item.trim().trim_matches('"')).filter(|item| !item.is_empty()).collect()
    }

    /// `None` if unset, which PgBouncer also writes as -1.
    pub fn number(&self, name: &str) -> Result<Option<u32>, ImportError> {
        let parse =
            |setting: &Setting| setting.value.parse().map_err(|_| setting.malformed("expected a number"));
        self.take(name).filter(|setting| setting.value != "-1").map(parse).transpose()
    }

    /// For a setting of which zero is the same as none.
    pub fn count(&self, name: &str) -> Result<Option<u32>, ImportError> {
        Ok(self.number(name)?.filter(|count| *count > 0))
    }

    /// Zero means no limit, and overrides a default as any other size does.
    pub fn pool_size(&self, name: &str) -> Result<Option<u32>, ImportError> {
        Ok(self.number(name)?.map(|size| if size == 0 { UNLIMITED } else { size.min(UNLIMITED) }))
    }

    pub fn seconds(&self, name: &str) -> Result<Option<Timeout>, ImportError> {
        let Some(setting) = self.take(name).filter(|setting| setting.value != "-1") else { return Ok(None) };
        let seconds =
            setting.value.parse().ok().filter(|seconds: &f64| seconds.is_finite() && *seconds >= 0.0);
        let millis = (seconds.ok_or_else(|| setting.malformed("expected a number"))? * 1000.0).ceil() as u64;
        Ok(Some(if millis == 0 { Timeout::Off } else { Timeout::Millis(millis) }))
    }

    /// One of the words that pooler.toml has for the same thing.
    pub fn choice<T: Parse>(&self, name: &str) -> Result<Option<T>, ImportError> {
        let parse =
            |setting: &Setting| T::parse(&setting.value).map_err(|problem| setting.malformed(problem));
        self.take(name).map(parse).transpose()
    }

    /// Whether it is written at all, even if empty. That does not count as carrying it over.
    pub fn has(&self, name: &str) -> bool {
        self.0.iter().any(|setting| setting.name == name)
    }

    pub fn remark(&self, name: &str, reason: &str) {
        if let Some(setting) = self.take(name) {
            setting.remark(reason);
        }
    }

    pub fn leave_unresolved(&self, name: &str, fix: &str) {
        if let Some(setting) = self.take(name) {
            setting.leave_unresolved(fix);
        }
    }
}

/// A duration. PgBouncer writes `Off` as zero.
#[derive(Clone, Copy)]
pub(super) enum Timeout {
    Off,
    Millis(u64),
}

impl From<Timeout> for toml::Value {
    fn from(timeout: Timeout) -> Self {
        Self::String(match timeout {
            Timeout::Off => "off".to_owned(),
            Timeout::Millis(millis) if millis.is_multiple_of(1000) => format!("{}s", millis / 1000),
            Timeout::Millis(millis) => format!("{millis}ms"),
        })
    }
}

impl Ini {
    pub fn read(path: &Path) -> Result<Self, ImportError> {
        let mut ini = Self::default();
        ini.include(path, 0)?;
        Ok(ini)
    }

    fn include(&mut self, path: &Path, depth: usize) -> Result<(), ImportError> {
        let text =
            read_text(path).map_err(|error| ImportError::Unreadable { path: path.to_owned(), error })?;
        for (line, number) in content_lines(&text) {
            let place = format!("{}:{number}", path.display());
            if let Some(name) = line.strip_prefix("%include") {
                if depth == MAX_INCLUDE_DEPTH {
                    return Err(ImportError::at(
                        &place,
                        "includes nest over 10 deep; does a file include itself?",
                    ));
                }
                self.include(&locate(name.trim(), path), depth + 1)?;
            } else if let Some((name, _)) = line.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
                self.section = Some(name.trim().to_ascii_lowercase());
            } else {
                self.add(line, place)?;
            }
        }
        Ok(())
    }

    fn add(&mut self, line: &str, place: String) -> Result<(), ImportError> {
        let Some((name, value)) = split_setting(line) else {
            return Err(ImportError::at(&place, "expected name = value, a [section] or a ; comment"));
        };
        let (settings, name) = match self.section.as_deref() {
            Some("pgbouncer") => (&mut self.globals, name.to_ascii_lowercase()),
            Some("databases") => (&mut self.databases, name),
            Some("users") => (&mut self.users, name),
            Some(section) => (&mut self.others, format!("[{section}] {name}")),
            None => {
                return Err(ImportError::at(
                    &place,
                    "a setting before any section; add [pgbouncer] above it",
                ));
            }
        };
        settings.0.push(Setting::new(name, value.trim().to_owned(), place));
        Ok(())
    }
}

fn split_setting(line: &str) -> Option<(String, &str)> {
    match line.chars().next()? {
        quote @ ('"' | '\'') => {
            let (name, rest) = unquote(line, quote)?;
            Some((name, rest.trim_start().strip_prefix('=')?))
        }
        _ => {
            let (name, value) = line.split_once('=')?;
            let name = name.trim_end();
            (!name.is_empty() && !name.contains(char::is_whitespace)).then(|| (name.to_owned(), value))
        }
    }
}

/// Finds a file that `ini` names. PgBouncer looks from its working directory, which we cannot know, and the
/// files may have been copied from another machine; so we also look beside `ini`.
pub(super) fn locate(name: &str, ini: &Path) -> PathBuf {
    let (name, folder) = (Path::new(name), ini.parent().unwrap_or(Path::new("")));
    let places = [folder.join(name), name.to_owned(), folder.join(name.file_name().unwrap_or_default())];
    places.into_iter().find(|path| path.is_file()).unwrap_or_else(|| name.to_owned())
}
