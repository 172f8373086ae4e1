//! Splits a file of SQL into statements where psql would, and says what running each would take.

use super::{Dialect, Lexer, Token};

/// One statement or psql command.
#[derive(Debug, PartialEq, Eq)]
pub struct FileStatement {
    /// The line on which it starts, from 1.
    pub line: usize,
    /// Without the semicolon.
    pub text: String,
    pub kind: FileStatementKind,
}

#[derive(Debug, PartialEq, Eq)]
pub enum FileStatementKind {
    /// BEGIN, START TRANSACTION or COMMIT AND CHAIN: a block is open afterwards.
    Begin,
    Commit,
    /// ROLLBACK, ABORT or PREPARE TRANSACTION: the block ends without its work being committed.
    Abandon,
    /// A backslash and the rest of its line.
    PsqlCommand,
    /// COPY FROM STDIN, with the rows that follow it. `None` if no `\.` ends them.
    CopyIn(Option<String>),
    /// It is bare if nothing follows the name.
    CreateSchema {
        name: String,
        is_bare: bool,
    },
    /// Not a temporary one.
    CreateTable {
        schema: Option<String>,
        name: String,
    },
    /// It may take a table's name away: a DROP, a RENAME or a SET SCHEMA.
    DropOrRename,
    Other,
}

use FileStatementKind as Kind;

const BEGIN_WORDS: &str = "work transaction isolation level serializable repeatable read committed uncommitted write not deferrable";

pub fn split_file(file: &str) -> Vec<FileStatement> {
    let (mut statements, mut rest, mut line) = (Vec::new(), file, 1);
    let breaks = |text: &str| text.bytes().filter(|&byte| byte == b'\n').count();
    loop {
        let mut lexer = Lexer::new(rest.as_bytes(), Dialect::default());
        let Some(first) = lexer.find(|token| *token != Token::Symbol(b';')) else { return statements };
        let (skipped, from_start) = rest.split_at(lexer.span().start);
        line += breaks(skipped);
        let is_command = first == Token::Symbol(b'\\');
        let length = if is_command { from_start.find('\n') } else { statement_length(from_start) };
        let (text, mut after) = from_start.split_at(length.unwrap_or(from_start.len()));
        let mut kind = if is_command { Kind::PsqlCommand } else { classify(text) };
        if let Kind::CopyIn(rows) = &mut kind {
            (*rows, after) = copy_rows(after).map_or((None, ""), |(rows, after)| (Some(rows.into()), after));
        }
        statements.push(FileStatement { line, text: text.to_owned(), kind });
        line += breaks(&from_start[..from_start.len() - after.len()]);
        rest = after;
    }
}

/// Up to a psql command, or a semicolon that is in neither parentheses nor a BEGIN ATOMIC body.
fn statement_length(text: &str) -> Option<usize> {
    let mut lexer = Lexer::new(text.as_bytes(), Dialect::default());
    let (mut parentheses, mut in_body, mut previous) = (0_usize, false, Token::Unread);
    let may_have_body = lexer.eat(&["create"]);
    while let Some(token) = lexer.next() {
        match token {
            Token::Symbol(b'\\') => return Some(lexer.span().start),
            Token::Symbol(b';') if parentheses == 0 && !in_body => return Some(lexer.span().start),
            Token::Symbol(b'(') => parentheses += 1,
            Token::Symbol(b')') => parentheses = parentheses.saturating_sub(1),
            _ if may_have_body && parentheses == 0 && previous.is("begin") && token.is("atomic") => {
                in_body = !lexer.eat(&["end"]);
            }
            // The END of a CASE never follows a semicolon.
            _ if previous == Token::Symbol(b';') && token.is("end") => in_body = false,
            _ => {}
        }
        previous = token;
    }
    None
}

/// The lines between that of a COPY and `\.`, and what follows them.
fn copy_rows(after_statement: &str) -> Option<(&str, &str)> {
    let (_, text) = after_statement.split_once('\n')?;
    let mut length = 0;
    for line in text.split_inclusive('\n') {
        if line.trim_end() == "\\." {
            return Some((&text[..length], &text[length + line.len()..]));
        }
        length += line.len();
    }
    None
}

fn classify(text: &str) -> Kind {
    let whole = Lexer::new(text.as_bytes(), Dialect::default());
    let starts = |words: &[&str]| { whole }.eat(words);
    let has = |words: &[&str]| {
        let mut lexer = whole;
        std::iter::from_fn(|| lexer.next().map(|_| lexer)).any(|mut rest| rest.eat(words))
    };
    // With its semicolon forgotten, a BEGIN or COMMIT runs into the next statement, and is a syntax error.
    let has_only = |words: &str| {
        let is_known = |token: Token<'_>| words.split(' ').any(|word| token.is(word));
        whole.skip(1).all(|token| token == Token::Symbol(b',') || is_known(token))
    };
    if (starts(&["begin"]) || starts(&["start", "transaction"])) && has_only(BEGIN_WORDS) {
        Kind::Begin
    } else if starts(&["commit", "prepared"]) || starts(&["prepare", "transaction"]) {
        Kind::Abandon
    } else if (starts(&["commit"]) || starts(&["end"])) && has_only("work transaction and no chain") {
        if has(&["and", "chain"]) { Kind::Begin } else { Kind::Commit }
    } else if starts(&["abort"]) || (starts(&["rollback"]) && !has(&["to"])) {
        Kind::Abandon
    } else if starts(&["copy"]) && has(&["from", "stdin"]) {
        Kind::CopyIn(None)
    } else if starts(&["drop"]) || has(&["rename", "to"]) || (starts(&["alter"]) && has(&["set", "schema"])) {
        Kind::DropOrRename
    } else {
        creation(whole).unwrap_or(Kind::Other)
    }
}

fn creation(mut lexer: Lexer<'_>) -> Option<Kind> {
    let is_schema = lexer.eat(&["create", "schema"]);
    if !(is_schema || lexer.eat(&["create", "table"]) || lexer.eat(&["create", "unlogged", "table"])) {
        return None;
    }
    lexer.eat(&["if", "not", "exists"]);
    lexer.eat(&["authorization"]);
    let first = identifier(&mut lexer)?;
    if is_schema {
        Some(Kind::CreateSchema { name: first, is_bare: lexer.at_statement_end() })
    } else if lexer.eat_symbol(b'.') {
        Some(Kind::CreateTable { schema: Some(first), name: identifier(&mut lexer)? })
    } else {
        Some(Kind::CreateTable { schema: None, name: first })
    }
}

pub(super) fn identifier(lexer: &mut Lexer<'_>) -> Option<String> {
    String::from_utf8(lexer.next()?.identifier()?).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_semicolon_between_statements_splits() {
        let statements = [
            "select ';', \";\", $a$;\ncommit;$a$ /* ; */",
            "create rule r as on insert to t do (select 1; select 2)",
            "create function f() returns int begin atomic select case when true then 1 end; end",
            "create procedure p() begin atomic end",
            "end",
        ];
        let split = split_file(&format!("-- ;\n;{}", statements.join(";\n")));
        assert_eq!(split.iter().map(|statement| &statement.text).collect::<Vec<_>>(), statements);
        assert_eq!(split.iter().map(|statement| statement.line).collect::<Vec<_>>(), [2, 4, 5, 6, 7]);
    }

    #[test]
    fn rows_and_psql_commands_are_not_read_as_sql() {
        let split = split_file("\\echo it's\ncopy t from stdin;\nit's;\n\\.\ncommit");
        let found: Vec<_> = split.into_iter().map(|statement| (statement.line, statement.kind)).collect();
        assert_eq!(
            found,
            [(1, Kind::PsqlCommand), (2, Kind::CopyIn(Some("it's;\n".into()))), (5, Kind::Commit)]
        );
    }
}
