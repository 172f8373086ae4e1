//! The ways in which a script can go wrong, and which of them docs/differences.md and docs/protocol.md list.

use std::fmt;

use super::rig::SERVICE;
use super::script::{self, Script};
use super::transcript::Entry;
use crate::support::ServerError;

pub const NO_REPLY: &str = "no reply came";

#[derive(Debug, thiserror::Error)]
pub enum Difference {
    #[error("the login failed: {0:?}")]
    Login(ServerError),
    #[error("{0}")]
    Replies(Divergence),
    #[error("{when}\n{harm}")]
    Neighbour { when: String, harm: Harm },
}

#[derive(Debug, thiserror::Error)]
pub enum Harm {
    #[error("a neighbour got no server")]
    NoServer,
    #[error("a neighbour was disturbed: {0}")]
    Disturbed(String),
}

/// Where two transcripts part.
#[derive(Debug)]
pub struct Divergence {
    /// The index of the script's line that was being answered.
    line: usize,
    /// What both sides agreed on since that line was sent.
    common: Vec<Entry>,
    /// These two start at the first entry that differs.
    private: Vec<Entry>,
    pooled: Vec<Entry>,
}

impl Divergence {
    pub fn find(line: usize, private: &[Entry], pooled: &[Entry]) -> Option<Divergence> {
        let at = (0..private.len().max(pooled.len())).find(|&at| fact(private, at) != fact(pooled, at))?;
        let (common, private) = private.split_at(at);
        Some(Divergence { line, common: common.into(), private: private.into(), pooled: pooled[at..].into() })
    }
}

impl Difference {
    pub fn is_hang(&self) -> bool {
        match self {
            Self::Replies(replies) => replies.pooled.iter().any(|entry| entry.fact == NO_REPLY),
            Self::Neighbour { harm, .. } => matches!(harm, Harm::NoServer),
            Self::Login(_) => false,
        }
    }

    /// Whether the manual lists this. The first replies that differ must be the listed ones, and
    /// the listed cause must have been sent by then.
    pub fn is_documented(&self, script: &Script, user: &str) -> bool {
        let Self::Replies(Divergence { line, private, pooled, .. }) = self else { return false };
        let sent = || script.lines.iter().take(line + 1);
        let has_sent =
            |causes: &[&str]| sent().flat_map(|it| script::statements(it)).any(|it| causes.contains(&it));
        match (fact(private, 0), fact(pooled, 0)) {
            // An isolation level is chosen after the tenant had to be put back.
            (Some(_), Some("ERROR 25001 at []")) => {
                pooled[0].remark == "SET TRANSACTION ISOLATION LEVEL must be called before any query"
                    && has_sent(&["reset all", "reset app.tenant_id"])
                    && has_sent(&CHOOSING_ISOLATION)
            }
            // Describe, in a failed transaction, of a statement with no parameters and no rows.
            (Some(r"t(\x00\x00)"), Some("ERROR 25P02 at []")) => {
                fact(private, 1) == Some("n()") && sent().any(|line| script::describes_statement(line))
            }
            // A deferred SET LOCAL is reported only with the first statement that takes a server.
            (Some(r#"TimeZone is "America/Lima""#), Some("Z(T)")) => {
                user == SERVICE && has_sent(&["set local time zone 'America/Lima'"])
            }
            // The context was committed together with a Parse, and so took that snapshot away.
            (Some("ERROR 25001 at []"), Some(r"C(SET\x00)")) => script
                .lines
                .iter()
                .take(line + 1)
                .any(|it| it.starts_with("P ") && it.contains(&format!(" | X {}", CHOOSING_ISOLATION[1]))),
            // PostgreSQL has skipped a choice, after an error in its batch.
            (Some(_), Some("ERROR 42501 at []"))
                if pooled[0].remark.starts_with("the last change of tenant") =>
            {
                let is_skipped = |pair: &[String]| {
                    pair[0].starts_with("P ")
                        && !pair[0].ends_with("| S")
                        && pair[1].starts_with("set app.tenant_id")
                };
                user == SERVICE && script.lines.windows(2).take(*line).any(is_skipped)
            }
            _ => self.is_refusal_without_tenant(script, user),
        }
    }

    /// A service login that has cleared its tenant is refused, where a private connection finds no rows.
    pub fn is_refusal_without_tenant(&self, script: &Script, user: &str) -> bool {
        let Self::Replies(Divergence { line, pooled, .. }) = self else { return false };
        let clears = |sql: &str| CLEARING.iter().any(|clearing| sql.to_lowercase().starts_with(clearing));
        user == SERVICE
            && fact(pooled, 0) == Some("ERROR 42501 at []")
            && pooled[0].remark.starts_with("this statement has no tenant, and ")
            && script.lines.iter().take(line + 1).flat_map(|it| script::statements(it)).any(clears)
    }
}

const CLEARING: [&str; 3] = ["reset all", "reset app.tenant_id", "discard all"];

const CHOOSING_ISOLATION: [&str; 2] =
    ["begin isolation level repeatable read", "set transaction isolation level serializable"];

fn fact(entries: &[Entry], at: usize) -> Option<&str> {
    entries.get(at).map(|entry| entry.fact.as_str())
}

impl fmt::Display for Divergence {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let show = |entries: &[Entry]| {
            let shown = entries.iter().take(4).map(|entry| format!("{} {}", entry.fact, entry.remark));
            shown.map(|text| text.trim_end().to_owned()).collect::<Vec<_>>().join(", ")
        };
        let (line, replies) = match self.common.iter().rposition(|entry| entry.fact.starts_with("> ")) {
            Some(at) => (self.common[at].fact.as_str(), &self.common[at + 1..]),
            None => ("login", &[][..]),
        };
        writeln!(out, "at      {line}\nafter   {}", show(&replies[replies.len().saturating_sub(4)..]))?;
        write!(out, "private {}\npooled  {}", show(&self.private), show(&self.pooled))
    }
}

#[test]
fn only_the_documented_effect_of_the_documented_cause_is_excused() {
    let excused = |user, lines: &[&str], line, private: &[&str], pooled: &[&str]| {
        let remark = "SET TRANSACTION ISOLATION LEVEL must be called before any query";
        let entries = |facts: &[&str]| -> Vec<Entry> {
            facts.iter().map(|&fact| Entry { fact: fact.into(), remark: remark.into() }).collect()
        };
        let script = Script { lines: lines.iter().map(|&line| line.into()).collect(), ..Script::default() };
        let divergence = Divergence::find(line, &entries(private), &entries(pooled)).unwrap();
        Difference::Replies(divergence).is_documented(&script, user)
    };
    let (choose, too_late) = (CHOOSING_ISOLATION[1], "ERROR 25001 at []");
    assert!(excused("alice", &["begin; reset all", choose], 1, &["C(SET)"], &[too_late]));
    assert!(!excused("alice", &["begin; reset work_mem", choose], 1, &["C(SET)"], &[too_late]));
    assert!(!excused("alice", &[choose, "reset all"], 0, &["C(SET)"], &[too_late]));
    assert!(!excused("alice", &["reset all", choose], 1, &["D[1]"], &["D[2]", too_late]));

    let (parameters, failed) = (r"t(\x00\x00)", "ERROR 25P02 at []");
    assert!(excused("alice", &["D s1 | S"], 0, &[parameters, "n()"], &[failed]));
    assert!(!excused("alice", &["D s1 | S"], 0, &[parameters, "T[]"], &[failed]));

    let (set, reported) = ("X set local time zone 'America/Lima' | S", r#"TimeZone is "America/Lima""#);
    assert!(excused(SERVICE, &["begin", set], 1, &[reported], &["Z(T)"]));
    assert!(!excused("alice", &["begin", set], 1, &[reported], &["Z(T)"]));
    assert!(!excused(SERVICE, &["begin", set], 1, &[r#"TimeZone is "UTC""#], &["Z(T)"]));
}
