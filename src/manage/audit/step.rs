//! The steps of the script of `landlord adopt`. They call the routines of `sql/adopt.sql`.

use postgres_protocol::escape::escape_literal;

/// In the order of the script.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Phase {
    /// What the script cannot do. The text is prose.
    Decide,
    /// What to know before running it. The text is one item of a list.
    Review(Topic),
    Preflight,
    AddColumns,
    Backfill,
    Verify,
    Indexes,
    ForeignKeys,
    UniqueKeys,
    Privileges,
    Protect,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Topic {
    Polymorphic,
    LeftOpen,
    GuessedOwner,
    TenantsTable,
    AddedColumns,
    Upserts,
    MaterializedViews,
    Refreshes,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Step {
    pub phase: Phase,
    /// Within a phase, lower ranks go first.
    pub rank: usize,
    pub text: String,
}

impl Phase {
    pub(super) fn step(self, text: impl Into<String>) -> Step {
        Step { phase: self, rank: 0, text: text.into() }
    }

    pub(super) fn call(self, procedure: &str, arguments: &[String]) -> Step {
        self.step(format!("CALL pg_temp.{procedure}({});", arguments.join(", ").replace(", \n", ",\n")))
    }

    /// Runs `sql`, which locks `table`, with a short `lock_timeout` and retries.
    pub(super) fn briefly(self, table: &str, sql: &str) -> Step {
        self.call("briefly", &[tables([table]), code(sql)])
    }

    /// Runs `sql` if the script's role owns `relation`, and otherwise warns.
    pub(super) fn if_owner(self, relation: &str, sql: &str) -> Step {
        self.call("if_owner", &[literal(relation), code(sql)])
    }
}

impl Topic {
    pub(super) fn item(self, text: impl Into<String>) -> Step {
        Phase::Review(self).step(text)
    }
}

pub(super) fn literal(text: &str) -> String {
    escape_literal(text).trim_start().to_owned()
}

pub(super) fn tables<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    format!("ARRAY[{}]::regclass[]", names.into_iter().map(literal).collect::<Vec<_>>().join(", "))
}

/// SQL as a string constant, between dollar signs that it does not hold itself.
pub(super) fn dollar_quoted(sql: &str) -> String {
    let mut tag = String::new();
    while format!("{sql}$").contains(&format!("${tag}$")) {
        tag.push('q');
    }
    format!("${tag}${sql}${tag}$")
}

/// SQL as an argument, on a line of its own.
pub(super) fn code(sql: &str) -> String {
    format!("\n    {}", dollar_quoted(sql))
}
