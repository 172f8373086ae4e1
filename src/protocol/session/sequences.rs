//! What `lastval()` and `currval()` give a client whose server has since been another's.
//!
//! PostgreSQL cannot put these values back into a session. So they are *captured*, read from the server when a
//! transaction that may have changed them ends, and written into the text of a later statement that asks.
//!
//! A capture costs a round trip, and most applications never ask. It is made only for a statement's first runs, and
//! for good once any client has asked after it.

use std::sync::atomic::{AtomicU16, Ordering};

use super::rewrite::{Edit, Spliced};
use crate::protocol::model::catalog::Oid;
use crate::protocol::statement::SequenceCall;

/// For how many sequences a client's values are kept.
pub(super) const MAX_SEQUENCES: usize = 32;
/// Opens the notice that answers a capture.
pub(super) const CAPTURED: &str = "landlord: captured";
/// How often a statement is captured although nobody has asked.
const TRIAL_RUNS: u16 = 1000;
const ASKED: u16 = u16::MAX;
/// Stands for `lastval` among the sequences' oids.
const LAST: Oid = 0;

/// How often each statement has run, or `ASKED`, by its fingerprint. Statements that collide share a fate.
static RUNS: [AtomicU16; 1 << 16] = [const { AtomicU16::new(0) }; 1 << 16];

/// The relations that this transaction has locked as `nextval` and `setval` do.
const LOCKED: &str = "SELECT relation FROM pg_catalog.pg_lock_status() WHERE relation IS NOT NULL \
    AND pid OPERATOR(pg_catalog.=) pg_catalog.pg_backend_pid() AND mode OPERATOR(pg_catalog.=) 'RowExclusiveLock'";

#[derive(Default)]
pub(super) struct ClientSequences {
    pub values: Option<Box<Values>>,
    /// The places in `RUNS` of the client's latest statements that may have used a sequence.
    recent: [Option<u16>; 6],
    pub has_asked: bool,
}

impl ClientSequences {
    /// Counts a run of a statement that may use a sequence, and tells whether it is to be captured.
    pub(super) fn count_run(&mut self, fingerprint: u64) -> bool {
        let place = fingerprint as u16;
        if !self.recent.contains(&Some(place)) {
            self.recent.rotate_right(1);
            self.recent[0] = Some(place);
        }
        let next = |runs| (runs < TRIAL_RUNS).then(|| runs + 1);
        let counted = RUNS[usize::from(place)].fetch_update(Ordering::Relaxed, Ordering::Relaxed, next);
        self.has_asked || counted != Err(TRIAL_RUNS)
    }

    /// The client wants a value from an earlier transaction.
    pub(super) fn note_asked(&mut self) {
        self.has_asked = true;
        for place in self.recent.into_iter().flatten() {
            RUNS[usize::from(place)].store(ASKED, Ordering::Relaxed);
        }
    }
}

#[derive(Default)]
pub(super) struct Values {
    /// The id of the tenant as which they were drawn, if any.
    pub tenant: Box<str>,
    /// By sequence, the latest used first.
    known: Vec<(Oid, i64)>,
}

impl Values {
    fn get(&self, sequence: Oid) -> Option<i64> {
        self.known.iter().find(|known| known.0 == sequence).map(|known| known.1)
    }

    /// A block that reports on `lastval`, on these sequences and on all that have a value here, so that none goes
    /// stale where the model has missed a use. Each entry of its notice is `oid=value`, or `oid=` where the server
    /// has none. One that cannot be read is left out.
    pub(super) fn capture(&self, reached: &[Oid]) -> String {
        let mut oids = vec![LAST];
        for oid in reached.iter().chain(self.known.iter().map(|known| &known.0)) {
            if oids.len() <= MAX_SEQUENCES && !oids.contains(oid) {
                oids.push(*oid);
            }
        }
        format!(
            "DO $$DECLARE asked pg_catalog.oid; report pg_catalog.text := '{CAPTURED}'; \
             BEGIN FOREACH asked IN ARRAY '{}'::pg_catalog.oid[] LOOP BEGIN \
               report := pg_catalog.format('%s %s=%s', report, asked, CASE WHEN asked OPERATOR(pg_catalog.=) '{LAST}' \
                 THEN pg_catalog.lastval() ELSE pg_catalog.currval(asked) END); \
             EXCEPTION WHEN object_not_in_prerequisite_state THEN report := pg_catalog.format('%s %s=', report, asked); \
               WHEN OTHERS THEN NULL; END; END LOOP; RAISE INFO '%', report; END$$",
            array(oids)
        )
    }

    /// Takes the entries of that notice.
    pub(super) fn update(&mut self, report: &str) {
        let entries = || report.split(' ').filter_map(|entry| entry.split_once('='));
        let merged = entries().filter_map(|(oid, value)| {
            let oid = oid.parse().ok()?;
            Some((oid, value.parse().ok().or_else(|| self.get(oid))?))
        });
        let mut known: Vec<(Oid, i64)> = merged.collect();
        // `setval` also changes `lastval` if it is on the sequence that was used last, which we cannot tell.
        let was_set = |(oid, value): &(Oid, i64)| {
            self.get(*oid).is_some_and(|old| old != *value && Some(old) == self.get(LAST))
        };
        if entries().any(|entry| entry == ("0", "")) && known.iter().any(was_set) {
            known.retain(|known| known.0 != LAST);
        }
        self.known = known;
    }

    /// What goes before and after a call so that it gives the captured value, if there is one. `statement` has the
    /// call, and advances the sequences `own`, whose values change from row to row and are left to the server.
    ///
    /// The result keeps the call's column name and type. With `checks_locks`, a sequence that the transaction has
    /// used, and so has a lock on, gives the server's value.
    fn wrap(
        &self,
        statement: &[u8],
        call: &SequenceCall,
        own: &[Oid],
        checks_locks: bool,
    ) -> Option<[String; 2]> {
        let Some(argument) = &call.argument else {
            let value = self.get(LAST).filter(|_| own.is_empty())?;
            let condition = match checks_locks {
                true => format!(
                    "NOT EXISTS ({LOCKED} AND relation OPERATOR(pg_catalog.=) ANY (SELECT seqrelid FROM pg_catalog.pg_sequence))"
                ),
                false => "true".to_owned(),
            };
            return Some([
                format!(" CAST(CASE WHEN {condition} THEN '{value}' ELSE "),
                " END AS pg_catalog.int8)".to_owned(),
            ]);
        };
        let argument = str::from_utf8(&statement[argument.clone()]).ok()?;
        let (oids, values): (Vec<Oid>, Vec<i64>) =
            self.known.iter().copied().filter(|(oid, _)| *oid != LAST && !own.contains(oid)).unzip();
        let (oids, values) = (format!("'{}'::pg_catalog.oid[]", array(oids)), array(values));
        let unused = match checks_locks {
            true => format!("ARRAY(SELECT pg_catalog.unnest({oids}) EXCEPT {LOCKED})"),
            false => oids.clone(),
        };
        let oid = "::pg_catalog.regclass::pg_catalog.oid";
        Some([
            " CAST(CASE WHEN ".to_owned(),
            format!(
                "{oid} OPERATOR(pg_catalog.=) ANY ({unused}) \
                 THEN ('{values}'::pg_catalog.int8[])[pg_catalog.array_position({oids}, {argument}{oid})] \
                 ELSE pg_catalog.currval{argument} END AS pg_catalog.int8)"
            ),
        ])
    }

    /// The edits for one call in the statement of this index, which starts at byte `start` of its text. The client's
    /// own argument comes before its copies, so an error in it has its position.
    pub(super) fn edits(
        &self,
        (index, start, statement): (usize, usize, &[u8]),
        call: &SequenceCall,
        own: &[Oid],
        checks_locks: bool,
    ) -> Option<[Edit; 2]> {
        let [before, after] = self.wrap(statement, call, own, checks_locks)?;
        let kept = call.argument.as_ref().unwrap_or(&call.span);
        let edit = |from, to, sql| Edit { index, span: start + from..start + to, sql, kind: Spliced::Within };
        Some([edit(call.span.start, kept.start, before), edit(kept.end, kept.end, after)])
    }
}

/// The text of an SQL array.
fn array(numbers: Vec<impl ToString>) -> String {
    format!("{{{}}}", numbers.iter().map(ToString::to_string).collect::<Vec<_>>().join(","))
}

/// What the statements of one checkout have to do with sequences.
#[derive(Default)]
pub(super) struct SequenceUse {
    pub stage: UseStage,
    /// A statement may ask for a value.
    pub reads: bool,
    /// The sequences to capture besides those that have a value, if there is to be a capture.
    pub reached: Option<Vec<Oid>>,
    /// The client's values, while a capture is on its way. If that fails they are gone.
    pub updating: Option<Box<Values>>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum UseStage {
    #[default]
    Unused,
    /// A statement may have used one, and its lock would tell.
    Used,
    /// That lock is gone, or the values were discarded.
    Untraceable,
    /// A statement asks after that, so none gets a captured value.
    Withheld,
}
