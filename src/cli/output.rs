//! Rows on standard output, as a table for people, or as CSV or JSON for programs.

use std::io::{self, Write};

#[derive(Clone, Copy, clap::ValueEnum)]
pub(super) enum Format {
    Table,
    Csv,
    Json,
}

pub(super) enum Cell {
    Text(String),
    /// As it is to be written.
    Number(String),
    Unknown,
}

impl Cell {
    fn text(&self) -> &str {
        match self {
            Self::Text(text) | Self::Number(text) => text,
            Self::Unknown => "",
        }
    }
}

impl Format {
    fn render(self, columns: &[&str], rows: &[Vec<Cell>]) -> io::Result<Vec<u8>> {
        let mut text = Vec::new();
        match self {
            Self::Table => table(&mut text, columns, rows)?,
            Self::Csv => csv(&mut text, columns, rows)?,
            Self::Json => json(&mut text, columns, rows)?,
        }
        Ok(text)
    }

    /// A reader that has seen enough, such as `head`, is no error.
    pub(super) fn print(self, columns: &[&str], rows: &[Vec<Cell>]) -> io::Result<()> {
        match io::stdout().write_all(&self.render(columns, rows)?) {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
            other => other,
        }
    }
}

fn table(out: &mut Vec<u8>, columns: &[&str], rows: &[Vec<Cell>]) -> io::Result<()> {
    // Catalog entries are other people's text, which must not steer a terminal.
    let plain = |cell: &Cell| cell.text().replace(char::is_control, " ");
    let mut lines = vec![columns.iter().map(ToString::to_string).collect::<Vec<_>>()];
    lines.extend(rows.iter().map(|row| row.iter().map(plain).collect()));
    // `format!` allows no more; a longer cell merely sticks out.
    let width =
        |column: usize| lines.iter().map(|line| line[column].chars().count()).max().unwrap_or(0).min(200);
    let is_numeric = |column: usize| rows.iter().any(|row| matches!(row[column], Cell::Number(_)));
    let layout: Vec<_> = (0..columns.len()).map(|column| (width(column), is_numeric(column))).collect();
    for line in &lines {
        let pad = |(text, &(width, numeric)): (&String, &(usize, bool))| match numeric {
            true => format!("{text:>width$}"),
            false => format!("{text:<width$}"),
        };
        writeln!(out, "{}", line.iter().zip(&layout).map(pad).collect::<Vec<_>>().join("  ").trim_end())?;
    }
    Ok(())
}

fn csv(out: &mut Vec<u8>, columns: &[&str], rows: &[Vec<Cell>]) -> io::Result<()> {
    let mut writer = csv::Writer::from_writer(out);
    writer.write_record(columns)?;
    for row in rows {
        // A spreadsheet would run these as formulas.
        writer.write_record(row.iter().map(|cell| match cell {
            Cell::Text(text) if text.starts_with(['=', '+', '-', '@', '\t', '\r']) => format!("'{text}"),
            cell => cell.text().to_owned(),
        }))?;
    }
    writer.flush()
}

/// An object a line, with its keys in the order of the columns.
fn json(out: &mut Vec<u8>, columns: &[&str], rows: &[Vec<Cell>]) -> io::Result<()> {
    let field = |(column, cell): (&&str, &Cell)| match cell {
        Cell::Text(text) => format!("\"{column}\": {}", serde_json::Value::from(text.as_str())),
        Cell::Number(number) => format!("\"{column}\": {number}"),
        Cell::Unknown => format!("\"{column}\": null"),
    };
    let object = |row: &Vec<Cell>| {
        format!("\n  {{{}}}", columns.iter().zip(row).map(field).collect::<Vec<_>>().join(", "))
    };
    writeln!(out, "[{}\n]", rows.iter().map(object).collect::<Vec<_>>().join(","))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_stays_text_in_every_format() {
        let rows = [vec![Cell::Text("=1+\"1\"\x1b".into()), Cell::Number("-2.50".into()), Cell::Unknown]];
        let written =
            |format: Format| String::from_utf8(format.render(&["a", "b", "c"], &rows).unwrap()).unwrap();
        assert_eq!(written(Format::Csv), "a,b,c\n\"'=1+\"\"1\"\"\x1b\",-2.50,\n");
        assert_eq!(written(Format::Table), "a            b  c\n=1+\"1\"   -2.50\n");
        let parsed: serde_json::Value = serde_json::from_str(&written(Format::Json)).unwrap();
        assert_eq!(parsed, serde_json::json!([{"a": "=1+\"1\"\x1b", "b": -2.5, "c": null}]));
    }
}
