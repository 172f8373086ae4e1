//! What the readers of pooler.toml, pgbouncer.ini and userlist.txt share.

use std::io::Read;
use std::path::Path;

/// Above a file with 100,000 tenants and as many users.
const MAX_FILE_SIZE: u64 = 64 << 20;

/// Reads a text file that a person saved, without the byte order mark that some editors add.
pub(crate) fn read_text(path: &Path) -> std::io::Result<String> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)?.take(MAX_FILE_SIZE + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_FILE_SIZE {
        return Err(std::io::Error::other("it is larger than 64 MiB"));
    }
    let text = String::from_utf8(bytes).map_err(|error| {
        let up_to_fault = String::from_utf8_lossy(&error.as_bytes()[..=error.utf8_error().valid_up_to()]);
        let line = lines(&up_to_fault).count();
        std::io::Error::other(format!("line {line} is not UTF-8; save the file in that encoding"))
    })?;
    Ok(text.strip_prefix('\u{feff}').map(str::to_owned).unwrap_or(text))
}

fn lines(text: &str) -> impl Iterator<Item = &str> {
    text.lines().flat_map(|line| line.split('\r'))
}

/// The lines of one of PgBouncer's files that are neither blank nor comments, trimmed, with their numbers.
pub(crate) fn content_lines(text: &str) -> impl Iterator<Item = (&str, usize)> {
    let lines = lines(text).map(str::trim).zip(1..);
    lines.filter(|(line, _)| !line.is_empty() && !line.starts_with([';', '#']))
}

/// The quoted text at the start, in which two quotes stand for one, and what follows it.
pub(crate) fn unquote(text: &str, quote: char) -> Option<(String, &str)> {
    let (mut inside, mut rest) = (String::new(), text.strip_prefix(quote)?);
    loop {
        let (part, after) = rest.split_once(quote)?;
        inside.push_str(part);
        let Some(more) = after.strip_prefix(quote) else { return Some((inside, after)) };
        inside.push(quote);
        rest = more;
    }
}
