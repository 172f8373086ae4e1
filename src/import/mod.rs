//! Turns a PgBouncer set-up into a pooler.toml that pools without tenants.

mod auth_query;
mod databases;
mod globals;
mod ini;
mod reasons;
mod url;
mod users;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use self::ini::{Fate, Ini, Settings};
use crate::config::draft::Draft;

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct ImportError(String);

pub(crate) struct Imported {
    pub toml: String,
    /// One line for each thing that was not carried over, or not exactly.
    pub remarks: Vec<String>,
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
    /// The connection strings that were read, kept to report what is left of them.
    parameters: Vec<Settings>,
    remarks: Vec<String>,
}

const INTRODUCTION: &str = "\
Written by `landlord import`. docs/configuration.md describes every key.

Every user is `direct`: pooled under a server role, with no tenant, as PgBouncer did it.
To move one over, add a [tiers.NAME] and a [tenants.NAME], put the shared application role in the
database's url, and replace the user's `direct = true` with `tenant = \"NAME\"`.";

/// `fallbacks` are the database names that the `*` entry stands for.
pub(crate) fn convert(path: &Path, fallbacks: &[String]) -> Result<Imported, ImportError> {
    let ini = Ini::read(path)?;
    let passwords = users::read_auth_file(&ini, path)?;
    let (draft, parameters, remarks) = Default::default();
    let mut import = Import {
        path,
        ini: &ini,
        passwords,
        has_auth_query: false,
        largest_pool: 0,
        draft,
        parameters,
        remarks,
    };
    import.globals()?;
    import.databases(fallbacks)?;
    import.users()?;
    Ok(import.finish())
}

impl Import<'_> {
    /// A file that a global setting names, as a path that holds from any folder.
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
        let mut remarks: Vec<String> = Vec::new();
        for setting in sections.flat_map(|section| &section.0) {
            let reason = match setting.fate() {
                Fate::Carried => continue,
                Fate::Unread => reasons::why_not(&setting.name).to_owned(),
                Fate::Remarked(reason) => reason,
            };
            remarks.push(format!("{}: {}: {reason}", setting.place, setting.name));
        }
        // The `*` entry is read once for each name that it stands for.
        let mut seen = std::collections::HashSet::new();
        remarks.retain(|remark| seen.insert(remark.clone()));
        remarks.extend(self.remarks);

        let mut head = Draft::default();
        head.comment(INTRODUCTION);
        if !remarks.is_empty() {
            head.comment("\nNot carried over, or not exactly:");
            remarks.iter().for_each(|remark| head.comment(&format!("  {remark}")));
        }
        head.gap();
        Imported { toml: head.into_text() + &self.draft.into_text(), remarks }
    }
}
