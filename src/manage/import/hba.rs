//! Reads the `auth_hba_file`, and rewrites its lines for `auth.rules`.

use std::path::Path;

use super::ImportError;
use super::ini::locate;
use crate::config::hba::{self, Field, Method, Rule, Word};
use crate::config::{DatabaseName, Parse, Problem, content_lines, read_text};

pub(super) struct Line {
    /// As `file:line`.
    pub place: String,
    pub text: String,
    pub rule: Rule,
    pub change: Option<Change>,
}

/// A method that Landlord lacks.
#[derive(Clone, Copy)]
pub(super) enum Change {
    Trust,
    /// It rejects now: a password must not open what only a Unix account did.
    Peer,
    /// LDAP, PAM, or any method with options such as `map=`. It rejects now.
    Unsupported,
}

/// A line that is not understood fails the whole file, since it may be the one that rejects. The error never
/// quotes the line, which may hold an LDAP password.
pub(super) fn read(path: &Path) -> Result<Vec<Line>, ImportError> {
    let mut found = Vec::new();
    for (place, mut fields) in lines(path)? {
        if hba::word(&fields, 0).contains(char::is_uppercase) {
            let problem =
                Problem::new("PgBouncer ignores a line of this type", "write it in lower case, or remove it");
            return Err(ImportError::at(&place, problem));
        }
        let tail = fields.split_off(hba::method_position(&fields).min(fields.len()));
        let (method, change) = match hba::word(&tail, 0) {
            "" => ("", None),
            "reject" => (Method::Reject.as_str(), None),
            "peer" => (Method::Reject.as_str(), Some(Change::Peer)),
            "trust" if tail.len() == 1 => (Method::Password.as_str(), Some(Change::Trust)),
            "scram-sha-256" | "md5" | "password" | "plain" if tail.len() == 1 => {
                (Method::Password.as_str(), None)
            }
            "cert" if tail.len() == 1 => (Method::Certificate.as_str(), None),
            _ => (Method::Reject.as_str(), Some(Change::Unsupported)),
        };
        for names in fields.iter_mut().skip(1).take(2) {
            *names = with_files_read(names, path)?;
        }
        // To PgBouncer that is a database like any other, and here it would be the console.
        if let Some(databases) = fields.get_mut(1) {
            databases.retain(|word| word.text != DatabaseName::console().as_str());
        }
        // An empty `@file` names nobody.
        if fields.iter().any(Vec::is_empty) {
            continue;
        }
        let text = fields.iter().map(|field| written(field) + " ").collect::<String>() + method;
        let rule = Rule::parse(&text).map_err(|problem| ImportError::at(&place, problem))?;
        found.push(Line { place, text, rule, change });
    }
    Ok(found)
}

fn lines(path: &Path) -> Result<Vec<(String, Vec<Field>)>, ImportError> {
    let text = read_text(path).map_err(|error| ImportError::Unreadable { path: path.to_owned(), error })?;
    let read = |(line, number)| {
        let place = format!("{}:{number}", path.display());
        let fields = hba::fields(line).map_err(|problem| ImportError::at(&place, problem))?;
        Ok((place, fields))
    };
    content_lines(&text).map(read).collect()
}

/// Puts the names of each `@file`, which is looked for beside the HBA file, in its place.
fn with_files_read(names: &[Word], path: &Path) -> Result<Field, ImportError> {
    let mut found = Field::new();
    for word in names {
        match word.text.strip_prefix('@').filter(|_| !word.is_quoted) {
            Some(file) => {
                found.extend(lines(&locate(file, path))?.into_iter().flat_map(|line| line.1).flatten())
            }
            None => found.push(word.clone()),
        }
    }
    Ok(found)
}

fn written(field: &[Word]) -> String {
    let word = |Word { text, is_quoted }: &Word| {
        if *is_quoted { format!("\"{}\"", text.replace('"', "\"\"")) } else { text.clone() }
    };
    field.iter().map(word).collect::<Vec<_>>().join(",")
}
