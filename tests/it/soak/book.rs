//! What the clients were told, and the audit that holds it against what the database has.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard};
use std::time::Instant;

use crate::support::Database;

/// A promise that the pooler has broken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Breach {
    ForeignRow,
    /// Another's setting or cancel arrived, or the client's own setting did not.
    ForeignState,
    /// A reply that belongs to no request, is incomplete, or is an error that no fault explains.
    WrongReply,
    NoReply,
    LostCommit,
    AppliedTwice,
    /// A write was stored although it failed, was rolled back, or was never committed.
    UnwantedCommit,
    CapExceeded,
    Leak,
    /// The quiet tenant was not served.
    Starved,
}

/// What a client knows of one of its writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Uncommitted,
    /// Its commit was sent, and the connection was lost.
    InDoubt,
    Acknowledged,
}

/// A time during which a tenant certainly held a server: from a reply in a transaction, to the sending of a
/// later statement that succeeded in the same one.
#[derive(Clone, Copy)]
pub struct Hold {
    pub tenant: u32,
    pub from: Instant,
    pub to: Instant,
}

#[derive(Default)]
struct Pages {
    /// The tenant and fate of each write, by its number.
    writes: Vec<(u32, Fate)>,
    holds: Vec<Hold>,
    counts: BTreeMap<String, usize>,
    breaches: Vec<(Breach, String)>,
}

#[derive(Default)]
pub struct Book(Mutex<Pages>);

impl Book {
    fn pages(&self) -> MutexGuard<'_, Pages> {
        self.0.lock().unwrap()
    }

    /// Numbers a write that is about to be sent.
    pub fn write(&self, tenant: u32) -> usize {
        let writes = &mut self.pages().writes;
        writes.push((tenant, Fate::Uncommitted));
        writes.len() - 1
    }

    pub fn settle(&self, number: usize, fate: Fate) {
        self.pages().writes[number].1 = fate;
    }

    pub fn hold(&self, hold: Hold) {
        self.pages().holds.push(hold);
    }

    pub fn count(&self, what: impl Into<String>) {
        *self.pages().counts.entry(what.into()).or_default() += 1;
    }

    pub fn counts(&self) -> BTreeMap<String, usize> {
        self.pages().counts.clone()
    }

    pub fn breach(&self, breach: Breach, evidence: String) {
        self.pages().breaches.push((breach, evidence));
    }

    pub fn breaches(&self) -> Vec<(Breach, String)> {
        self.pages().breaches.clone()
    }

    /// The most servers that one tenant, or all, certainly held at once.
    pub fn peak(&self, tenant: Option<u32>) -> usize {
        let pages = self.pages();
        let holds = pages.holds.iter().filter(|hold| tenant.is_none_or(|tenant| tenant == hold.tenant));
        let mut steps: Vec<_> = holds.flat_map(|hold| [(hold.from, 1), (hold.to, -1)]).collect();
        steps.sort_unstable();
        let levels = steps.iter().scan(0, |level, (_, step)| {
            *level += step;
            Some(*level)
        });
        levels.max().unwrap_or(0) as usize
    }

    /// Compares every write with the rows that the superuser finds.
    pub async fn audit(&self, db: &Database) {
        let writes = self.pages().writes.clone();
        let mut stored = vec![Vec::new(); writes.len()];
        for row in db.rows("select n, tenant_id from entries").await {
            stored[row[0].parse::<usize>().unwrap()].push(row[1].parse::<u32>().unwrap());
        }
        for (number, ((tenant, fate), owners)) in writes.into_iter().zip(stored).enumerate() {
            let breach = match (fate, &owners[..]) {
                (_, [_, _, ..]) => Breach::AppliedTwice,
                (_, [owner]) if *owner != tenant => Breach::ForeignRow,
                (Fate::Acknowledged, []) => Breach::LostCommit,
                (Fate::Uncommitted, [_]) => Breach::UnwantedCommit,
                _ => {
                    self.count(format!("write: {fate:?}, {}", ["absent", "stored"][owners.len()]));
                    continue;
                }
            };
            self.breach(
                breach,
                format!("write {number} of tenant {tenant}, {fate:?}, is stored for {owners:?}"),
            );
        }
    }
}
