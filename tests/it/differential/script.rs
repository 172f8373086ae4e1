//! The notation for conversations, in which cases are written and failures are printed.
//!
//! A line is one write, and ` | ` parts its messages. `-` is the unnamed statement or portal.
//!
//! | Notation | Message |
//! |---|---|
//! | `select 1` | Query; `Q` alone is an empty one |
//! | `P NAME SQL`, `Pt NAME OID SQL` | Parse, and Parse with a parameter type |
//! | `B PORTAL NAME VALUE…`, `E PORTAL [ROWS]` | Bind, Execute |
//! | `X SQL` | Parse, Bind and Execute, all unnamed |
//! | `D NAME`, `Dp PORTAL`, `C NAME`, `Cp PORTAL` | Describe, Close |
//! | `S`, `H`, `F OID VALUE…` | Sync, Flush, FunctionCall |
//! | `d ROW`, `c`, `f` | CopyData, CopyDone, CopyFail |
//!
//! In a file, `== NAME` opens a case, `@startup NAME=VALUE` adds a startup parameter, and `@pins` says
//! that the client may still hold its server at the end.

use crate::support::message::*;

#[derive(Clone, Default)]
pub struct Script {
    pub name: String,
    pub startup: Vec<(String, String)>,
    pub pins: bool,
    pub lines: Vec<String>,
}

pub fn scripts(file: &str) -> Vec<Script> {
    let mut scripts: Vec<Script> = Vec::new();
    for line in file.lines().filter(|line| !line.is_empty() && !line.starts_with('#')) {
        if let Some(name) = line.strip_prefix("== ") {
            scripts.push(Script { name: name.into(), ..Script::default() });
            continue;
        }
        let script = scripts.last_mut().expect("a file starts with `== NAME`");
        match line.strip_prefix("@startup ").and_then(|pair| pair.split_once('=')) {
            Some((name, value)) => script.startup.push((name.into(), value.into())),
            None if line == "@pins" => script.pins = true,
            None => script.lines.push(line.into()),
        }
    }
    scripts
}

pub fn messages(line: &str) -> Vec<Message> {
    line.split(" | ").flat_map(message).collect()
}

/// The SQL statements that a line sends or prepares.
pub fn statements(line: &str) -> impl Iterator<Item = &str> {
    let sql = line.split(" | ").filter_map(|text| match word(text) {
        ("X" | "Q", sql) => Some(sql),
        ("P", operands) => Some(word(operands).1),
        ("Pt", operands) => Some(word(word(operands).1).1),
        _ => (message(text)[0].tag() == 'Q').then_some(text),
    });
    sql.flat_map(|sql| sql.split("; "))
}

pub fn describes_statement(line: &str) -> bool {
    line.split(" | ").any(|text| word(text).0 == "D")
}

/// The first word, with `-` as the empty name, and the rest.
fn word(text: &str) -> (&str, &str) {
    let (first, rest) = text.split_once(' ').unwrap_or((text, ""));
    (if first == "-" { "" } else { first }, rest)
}

fn message(text: &str) -> Vec<Message> {
    let (kind, operands) = word(text);
    let (name, rest) = word(operands);
    let values = |text| str::split_whitespace(text).collect::<Vec<_>>();
    vec![match kind {
        "X" => return vec![parse("", operands), bind("", "", &[]), execute("", 0)],
        "P" => parse(name, rest),
        "Pt" => parse_typed(name, word(rest).1, &[word(rest).0.parse().unwrap()]),
        "B" => bind(name, word(rest).0, &values(word(rest).1)),
        "E" => execute(name, rest.parse().unwrap_or(0)),
        "D" => describe_statement(name),
        "Dp" => describe_portal(name),
        "C" => close_statement(name),
        "Cp" => close_portal(name),
        "S" => sync(),
        "H" => flush(),
        "F" => function_call(name.parse().unwrap(), &values(rest)),
        "d" => copy_data(&format!("{operands}\n")),
        "c" => copy_done(),
        "f" => copy_fail(),
        "Q" => query(operands),
        _ => query(text),
    }]
}
