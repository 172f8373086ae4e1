//! Writes a commented pooler.toml, for `landlord init` and `landlord import`.

use std::fmt::{self, Write as _};
use std::io::{ErrorKind, Write as _};
use std::path::{Path, PathBuf};

use toml::Value;

/// TOML text in the making. Names and values are quoted here, so any text is safe to pass.
#[derive(Default)]
pub(crate) struct Draft(String);

impl Draft {
    pub(crate) fn comment(&mut self, text: &str) {
        for line in text.lines() {
            let line: String = line.chars().filter(|c| !c.is_control()).collect();
            self.line(format_args!("{}", format!("# {line}").trim_end()));
        }
    }

    pub(crate) fn gap(&mut self) {
        self.0.push('\n');
    }

    pub(crate) fn section(&mut self, path: &[&str]) {
        self.gap();
        self.line(format_args!("{}", heading(path)));
    }

    /// `note` follows on the same line, unless it is empty.
    pub(crate) fn key(&mut self, key: &str, value: impl Into<Value>, note: &str) {
        let gap = if note.is_empty() { "" } else { "  # " };
        self.line(format_args!("{key} = {}{gap}{note}", value.into()));
    }

    /// A list of texts, each on a line of its own.
    pub(crate) fn long_list(&mut self, key: &str, items: &[String]) {
        self.line(format_args!("{key} = ["));
        items.iter().for_each(|item| self.line(format_args!("    {},", Value::from(item.as_str()))));
        self.line(format_args!("]"));
    }

    fn line(&mut self, line: fmt::Arguments<'_>) {
        // Writing to a string cannot fail.
        let _ = writeln!(self.0, "{line}");
    }

    pub(crate) fn into_text(self) -> String {
        self.0
    }
}

/// `[users."john.doe"]`, with quotes only where TOML needs them.
pub(crate) fn heading(path: &[&str]) -> String {
    let is_bare =
        |key: &str| !key.is_empty() && key.bytes().all(|b| b.is_ascii_alphanumeric() || b"_-".contains(&b));
    let keys: Vec<String> = path
        .iter()
        .map(|&key| if is_bare(key) { key.to_owned() } else { Value::from(key).to_string() })
        .collect();
    format!("[{}]", keys.join("."))
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum SaveError {
    #[error("{0} exists; name another file with --config, or replace it with --force")]
    Exists(PathBuf),
    #[error("cannot write {0}: its folder does not exist")]
    NoFolder(PathBuf),
    #[error("cannot write {0}: {1}")]
    Io(PathBuf, ErrorKind),
}

/// Writes `text` whole or not at all, readable by its owner alone because it holds passwords.
pub(crate) fn save(path: &Path, text: &str, overwrite: bool) -> Result<(), SaveError> {
    let write = || -> std::io::Result<()> {
        let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty());
        let mut file = tempfile::NamedTempFile::new_in(folder.unwrap_or(Path::new(".")))?;
        file.write_all(text.as_bytes())?;
        if overwrite { file.persist(path) } else { file.persist_noclobber(path) }?.sync_all()
    };
    write().map_err(|error| match error.kind() {
        ErrorKind::AlreadyExists => SaveError::Exists(path.into()),
        ErrorKind::NotFound => SaveError::NoFolder(path.into()),
        kind => SaveError::Io(path.into(), kind),
    })
}
