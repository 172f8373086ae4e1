//! Plays a script on one connection and writes down all that a client could tell from the replies.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio_postgres::Client;

use super::difference::NO_REPLY;
use super::owed::Owed;
use super::script::messages;
use crate::support::{ClientExt, Reply, Wire};

#[derive(Clone, Debug)]
pub struct Entry {
    /// What must be equal on both connections.
    pub fact: String,
    /// For the reader only: an error's wording may name a statement that the pooler renamed.
    pub remark: String,
}

pub struct Player<'a> {
    pub wire: Wire,
    /// Another connection to the same database, which sees what has been committed.
    witness: &'a Client,
    patience: Duration,
    owed: Owed,
    reported: BTreeMap<String, String>,
    pub transcript: Vec<Entry>,
    /// The connection closed or fell silent, so the rest of the script is moot.
    pub ended: bool,
}

impl<'a> Player<'a> {
    pub fn new(wire: Wire, witness: &'a Client, patience: Duration) -> Player<'a> {
        let (owed, reported, transcript) = Default::default();
        let mut player = Player { wire, witness, patience, owed, reported, transcript, ended: false };
        player.note_parameters();
        player
    }

    pub async fn play(&mut self, line: &str) {
        if self.ended {
            return;
        }
        let messages = messages(line);
        self.note(format!("> {line}"));
        self.wire.send(&messages).await;
        messages.iter().for_each(|message| self.owed.sent(message.tag()));
        let mut ready = false;
        while self.owed.is_due() {
            let reply = match tokio::time::timeout(self.patience, self.wire.next()).await {
                Ok(Some(reply)) => reply,
                Ok(None) => return self.end("the connection closed"),
                Err(_) => return self.end(NO_REPLY),
            };
            self.owed.received(reply.tag);
            self.note_reply(&reply);
            ready = reply.tag == 'Z';
        }
        if ready && self.owed.is_empty() && messages.last().is_some_and(|last| "QFSc".contains(last.tag())) {
            let notes = self.witness.rows("select n, tenant from notes order by 1, 2").await;
            self.note(format!("committed: {notes:?}"));
        }
    }

    /// After a Query in an unsynced batch and a Sync, PostgreSQL 18 reports that it is idle without having
    /// committed, and fails the next statement with an internal error. The pooler commits.
    pub async fn has_lost_its_transaction(&mut self) -> bool {
        self.play("S | select").await;
        self.transcript.iter().any(|entry| entry.remark.contains("unexpected state STARTED"))
    }

    fn end(&mut self, why: &str) {
        self.note(why.into());
        self.ended = true;
    }

    fn note(&mut self, fact: String) {
        self.transcript.push(Entry { fact, remark: String::new() });
    }

    fn note_reply(&mut self, reply: &Reply) {
        match reply.tag {
            'E' | 'N' => {
                let error = reply.error();
                // A known difference: a Describe that fails may not have listed the parameters first.
                self.transcript.pop_if(|last| reply.tag == 'E' && last.fact.starts_with("t("));
                // Drivers tell a stale statement from other unsupported things by the routine's name.
                let routine = if error.code == "0A000" { &error.routine[..] } else { "" };
                let fact = format!("{} {} at [{}]{routine}", error.severity, error.code, error.position);
                self.transcript.push(Entry { fact, remark: error.message });
            }
            // Clients read parameters when the server is ready, so only their values then matter.
            'S' => {}
            'Z' => {
                self.note_parameters();
                self.note(format!("{reply:?}"));
            }
            'A' => self.note(format!("notified {}", reply.body[4..].escape_ascii())),
            'D' | 'd' if reply.body.len() > 200 => {
                let digest = ring::digest::digest(&ring::digest::SHA256, &reply.body);
                self.note(format!("{reply:?} {digest:?}"));
            }
            'D' if str::from_utf8(&reply.body).is_err() => {
                self.note(format!("{reply:?} {}", reply.body.escape_ascii()));
            }
            _ => self.note(format!("{reply:?}")),
        }
    }

    fn note_parameters(&mut self) {
        let now = self.wire.parameters.clone();
        for (name, value) in &now {
            if self.reported.get(name) != Some(value) {
                self.note(format!("{name} is {value:?}"));
            }
        }
        self.reported = now;
    }
}
