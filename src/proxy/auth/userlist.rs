//! Reads PgBouncer's userlist.txt: a line for each user, as `"name" "password"`.

use std::collections::HashMap;
use std::path::Path;

use crate::config::tenancy::is_md5_hash;
use crate::config::{Secret, content_lines, unquote};
use crate::postgres::net::tls::{FileError, read_text};
use crate::protocol::auth::verifier::{self, Verifier};

/// Passwords, plain or as verifiers, by user name.
pub(super) type Userlist = HashMap<String, Secret>;

/// The users who can log in. Of two lines for one name the later counts.
pub(super) fn read(path: &Path) -> Result<Userlist, FileError> {
    let mut users = Userlist::new();
    for (name, password) in entries(path)? {
        if password.is_empty() || is_md5_hash(&password) {
            let fix = "an empty or MD5 password cannot serve a SCRAM login; use `landlord hash-password`";
            tracing::warn!(user = name, "{}", FileError::new(path, fix));
            users.remove(&name);
        } else {
            users.insert(name, Secret::new(&password));
        }
    }
    Ok(users)
}

/// Every name and password, in the order of the file.
pub(crate) fn entries(path: &Path) -> Result<Vec<(String, String)>, FileError> {
    let read = |(line, number): (&str, usize)| {
        // The line itself is never quoted: it holds a password.
        let problem = |what: &str| FileError::new(path, format!("line {number}: {what}"));
        let (name, password) =
            entry(line).ok_or_else(|| problem(r#"expected "name" "password", in quotes"#))?;
        if password.starts_with(verifier::PREFIX) && Verifier::parse(&password).is_none() {
            return Err(problem(
                "the SCRAM verifier is damaged; make it again with `landlord hash-password`",
            ));
        }
        Ok((name, password))
    };
    content_lines(&read_text(path)?).map(read).collect()
}

/// The first two fields; PgBouncer ignores whatever follows them.
fn entry(line: &str) -> Option<(String, String)> {
    let (name, rest) = unquote(line, '"')?;
    Some((name, unquote(rest.trim_start(), '"')?.0))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn users(text: &str) -> Result<Vec<String>, String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, text).unwrap();
        let users = read(file.path()).map_err(|error| error.to_string())?;
        let mut users: Vec<_> =
            users.iter().map(|(name, secret)| format!("{name}={}", secret.expose())).collect();
        users.sort();
        Ok(users)
    }

    #[test]
    fn a_file_saved_on_windows_reads_as_a_clean_one() {
        let text =
            "\u{feff}\"ann\" \"old\"\r\n\r\n; note\r\n  \"b\"\"ob\"\t\"a b\"\"\" \"\"\r\n\"ann\" \"new\"";
        assert_eq!(users(text).unwrap(), ["ann=new", "b\"ob=a b\""]);
    }

    #[test]
    fn an_md5_hash_or_an_empty_field_is_never_taken_for_a_password() {
        let text = format!("\"ann\" \"md5{}\"\n\"bob\" \"\"\n\"cy\" \"md5\"", "0a".repeat(16));
        assert_eq!(users(&text).unwrap(), ["cy=md5"]);
    }

    #[test]
    fn a_bad_line_is_numbered_and_not_quoted() {
        for line in ["ann hunter2", "\"ann\" \"hunter2", "\"ann\" \"SCRAM-SHA-256$hunter2\""] {
            let error = users(&format!("\n{line}")).unwrap_err();
            assert!(error.contains("line 2") && !error.contains("hunter2"), "{error}");
        }
    }
}
