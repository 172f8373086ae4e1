//! Splits console input into statements and words, honouring SQL's quotes and comments.

use std::iter::Peekable;
use std::str::Chars;

use crate::protocol::wire::{PgError, SqlState};

/// The words of each statement in `text`. Quotes are removed, letter case is kept, empty statements are dropped.
pub fn split(text: &str) -> Result<Vec<Vec<String>>, PgError> {
    let mut statements = Vec::new();
    let mut words = Vec::new();
    let mut word: Option<String> = None;
    let mut chars = text.trim_start_matches('\u{feff}').chars().peekable();
    while let Some(c) = chars.next() {
        match c {
            '\'' | '"' => quoted(c, &mut chars, word.get_or_insert_default())?,
            '-' if word.is_none() && opens_comment(&chars) => {
                while chars.next_if(|&c| c != '\n').is_some() {}
            }
            '/' if chars.next_if_eq(&'*').is_some() => {
                words.extend(word.take());
                skip_block_comment(&mut chars)?;
            }
            ';' => {
                words.extend(word.take());
                statements.push(std::mem::take(&mut words));
            }
            c if c.is_whitespace() => words.extend(word.take()),
            c => word.get_or_insert_default().push(c),
        }
    }
    words.extend(word);
    statements.push(words);
    statements.retain(|words| !words.is_empty());
    Ok(statements)
}

/// Whether a dash is followed by a second that opens a comment, rather than an option such as `--tier`.
fn opens_comment(rest: &Peekable<Chars>) -> bool {
    let mut rest = rest.clone();
    rest.next() == Some('-') && !rest.next().is_some_and(char::is_alphabetic)
}

fn quoted(quote: char, chars: &mut Peekable<Chars>, word: &mut String) -> Result<(), PgError> {
    while let Some(c) = chars.next() {
        if c == quote && chars.next_if_eq(&quote).is_none() {
            return Ok(());
        }
        word.push(c);
    }
    Err(PgError::new(SqlState::SYNTAX_ERROR, format!("a closing {quote} is missing")))
}

fn skip_block_comment(chars: &mut Peekable<Chars>) -> Result<(), PgError> {
    while let Some(c) = chars.next() {
        if c == '*' && chars.next_if_eq(&'/').is_some() {
            return Ok(());
        }
    }
    Err(PgError::new(SqlState::SYNTAX_ERROR, "a closing */ is missing"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quotes_keep_blanks_semicolons_and_doubled_quotes() {
        assert_eq!(
            split(r#"pause "my ""db"; SET a='x; y' ''"#).unwrap(),
            [vec!["pause", "my \"db"], vec!["SET", "a=x; y", ""]]
        );
    }

    #[test]
    fn a_script_from_an_editor_reads_like_a_clean_one() {
        let saved = "\u{feff}-- nightly\r\n\r\nSHOW/* all */POOLS ;\r\n;\r\n";
        assert_eq!(split(saved).unwrap(), [["SHOW", "POOLS"]]);
    }

    #[test]
    fn an_option_is_not_a_comment() {
        assert_eq!(
            split("tenant add a --tier free -- why").unwrap(),
            [["tenant", "add", "a", "--tier", "free"]]
        );
    }

    #[test]
    fn what_is_left_open_is_named() {
        assert_eq!(split("kill 'app").unwrap_err().message, "a closing ' is missing");
        assert_eq!(split("kill /* app").unwrap_err().message, "a closing */ is missing");
    }
}
