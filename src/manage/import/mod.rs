//! Turns a PgBouncer set-up into a pooler.toml that pools without tenants.

mod access;
mod auth_query;
mod databases;
mod globals;
mod hba;
mod ini;
mod reasons;
mod session;
mod tls;
mod url;
mod users;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use self::ini::{Disposition, Ini, Settings};
use crate::config::UNRESOLVED_KEY;
use crate::config::draft::Draft;
use crate::postgres::net::tls::FileError;

#[derive(Debug, thiserror::Error)]
pub(crate) enum ImportError {
    #[error("cannot read {}: {error}", path.display())]
    Unreadable { path: PathBuf, error: std::io::Error },
    #[error(transparent)]
    AuthFile(#[from] FileError),
    /// `place` is `file:line`.
    #[error("{place}: {problem}")]
    Line { place: String, problem: String },
    /// The settings lack something, or do not fit together.
    #[error("{0}")]
    Incomplete(&'static str),
    #[error("{} has no database to import", .0.display())]
    NoDatabase(PathBuf),
}

impl ImportError {
    fn at(place: &str, problem: impl ToString) -> Self {
        Self::Line { place: place.to_owned(), problem: problem.to_string() }
    }
}

pub(crate) struct Imported {
    pub toml: String,
    /// One line for each thing that was not carried over, or not exactly.
    pub remarks: Vec<String>,
    /// The restrictions and lost logins among them, listed apart. While there are any, the file cannot be served.
    pub unresolved: Vec<String>,
}

/// The work in progress. Each module adds its sections to `draft`.
struct Import<'a> {
    path: &'a Path,
    ini: &'a Ini,
    /// The `auth_file`: each user's password or hash.
    passwords: BTreeMap<String, String>,
    has_auth_query: bool,
    /// The largest `pool_size` of any database.
    largest_pool: u32,
    draft: Draft,
    /// The connection strings that were read, kept to report their unused parameters.
    parameters: Vec<Settings>,
    remarks: Vec<String>,
    unresolved: Vec<String>,
}

const INTRODUCTION: &str = "\
Written by `landlord import`. docs/configuration.md describes every key.

Every user is `direct`: pooled under a server role, with no tenant, as PgBouncer did it.
To move one over, add a [tiers.NAME] and a [tenants.NAME], put the shared application role in the
database's url, and replace the user's `direct = true` with `tenant = \"NAME\"`.";

/// `fallbacks` are names that the `*` entry serves, and that are to get a section of their own.
pub(crate) fn convert(path: &Path, fallbacks: &[String]) -> Result<Imported, ImportError> {
    let ini = Ini::read(path)?;
    let passwords = users::read_auth_file(&ini, path)?;
    let entries = databases::entries(&ini, path, fallbacks)?;
    let (draft, parameters, remarks, unresolved) = Default::default();
    let mut import = Import {
        path,
        ini: &ini,
        passwords,
        has_auth_query: entries.iter().any(|(_, own)| auth_query::has_user(&ini.globals, own)),
        largest_pool: 0,
        draft,
        parameters,
        remarks,
        unresolved,
    };
    let access = import.access()?;
    import.avoid_tenant_setting_clash(&entries);
    import.globals(access.transports)?;
    entries.iter().try_for_each(|(name, own)| import.database(name, own))?;
    if import.has_auth_query || access.rules.is_some() {
        import.draft.section(&["auth"]);
    }
    if let Some(rules) = &access.rules {
        import.draft.long_list("rules", rules);
    }
    import.auth_query(&entries, access.admits_others)?;
    import.users(&access, &entries)?;
    import.parameters.extend(entries.into_iter().map(|(_, own)| own));
    Ok(import.finish())
}

impl Import<'_> {
    /// A file that a global setting names, as an absolute path.
    fn file(&self, name: &str) -> Option<String> {
        let path: PathBuf = ini::locate(self.ini.globals.text(name)?, self.path);
        Some(std::path::absolute(&path).unwrap_or(path).display().to_string())
    }

    fn password_of(&self, user: &str) -> Option<&str> {
        self.passwords.get(user).map(String::as_str)
    }

    fn finish(self) -> Imported {
        let Ini { globals, databases, users, others, .. } = self.ini;
        let sections = [globals, databases, users, others].into_iter().chain(&self.parameters);
        let (mut remarks, mut unresolved) = (Vec::new(), Vec::new());
        for setting in sections.flat_map(|section| &section.0) {
            let (list, reason) = match setting.disposition() {
                Disposition::Carried => continue,
                Disposition::Remarked(reason) => (&mut remarks, reason),
                Disposition::Unresolved(fix) => (&mut unresolved, fix),
                Disposition::Unread => match reasons::why_not(&setting.name) {
                    Some(reason) => (&mut remarks, reason.into()),
                    None => (&mut unresolved, reasons::UNKNOWN.into()),
                },
            };
            list.push(format!("{}: {}: {reason}", setting.place, setting.name));
        }
        // The `*` entry is read once for each name that it stands for.
        let mut seen = std::collections::HashSet::new();
        for (list, more) in [(&mut remarks, self.remarks), (&mut unresolved, self.unresolved)] {
            list.extend(more);
            list.retain(|line| seen.insert(line.clone()));
        }

        let mut head = Draft::default();
        head.comment(INTRODUCTION);
        if !remarks.is_empty() {
            head.comment("\nNot carried over, or not exactly:");
            remarks.iter().for_each(|remark| head.comment(&format!("  {remark}")));
        }
        head.gap();
        if !unresolved.is_empty() {
            head.comment(
                "This file cannot be served yet. Make the edit that each item names, then delete the key.",
            );
            head.long_list(UNRESOLVED_KEY, &unresolved);
            head.gap();
        }
        Imported { toml: head.into_text() + &self.draft.into_text(), remarks, unresolved }
    }
}
