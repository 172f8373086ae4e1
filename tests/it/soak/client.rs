//! One connection of a tenant's application, which checks every reply that it gets.

use std::sync::Arc;

use rand::rngs::StdRng;

use super::book::{Book, Breach, Fate};
use crate::support::message::query;
use crate::support::{Message, PATIENCE, Replies, ServerError, Wire};

/// What a fault may make of a statement or a login: a shutdown, a crash, a lost server or a long wait.
const EXPLAINED: [&str; 5] = ["57P01", "57P02", "57P03", "08006", "53300"];
const CANCELLED: &str = "57014";

/// Why a piece of work stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    /// A statement failed, and the connection goes on.
    Failed,
    Closed,
}

pub struct Client {
    pub wire: Wire,
    pub book: Arc<Book>,
    pub random: StdRng,
    pub tenant: u32,
    /// Whether it is a service login, which may change its tenant.
    pub roams: bool,
    /// What it last set `soak.mine` to.
    pub mine: String,
    pub has_prepared: bool,
    /// Whether the work in progress has sent a cancel.
    pub cancelling: bool,
    /// The tenant and number of its latest acknowledged write.
    pub latest: Option<(u32, usize)>,
}

/// Counts an error, which is a breach unless a fault explains it.
pub fn judge(book: &Book, error: &ServerError, cancelling: bool, request: &dyn std::fmt::Debug) {
    book.count(format!("reply: {} {}", error.severity, error.code));
    let breach = match error.code.as_str() {
        CANCELLED if cancelling => return,
        CANCELLED => Breach::ForeignState,
        code if EXPLAINED.contains(&code) => return,
        _ => Breach::WrongReply,
    };
    book.breach(breach, format!("{request:?} got {error:?}"));
}

impl Client {
    pub fn expect(&self, holds: bool, breach: Breach, evidence: impl FnOnce() -> String) {
        if !holds {
            self.book.breach(breach, format!("tenant {}: {}", self.tenant, evidence()));
        }
    }

    /// The replies to `request`, up to ReadyForQuery.
    pub async fn receive(&mut self, request: &[Message]) -> Result<Replies, Stop> {
        let mut replies = Replies::default();
        let mut outcome = Err(Stop::Closed);
        while outcome.is_err() {
            let next = tokio::time::timeout(PATIENCE, self.wire.next()).await;
            self.expect(next.is_ok(), Breach::NoReply, || format!("{request:?} got only {replies:?}"));
            let Ok(Some(reply)) = next else { break };
            if reply.tag == 'Z' {
                outcome = Ok(());
            }
            replies.0.push(reply);
        }
        if let Some(error) = replies.error() {
            judge(&self.book, &error, self.cancelling, &request);
            return outcome.and(Err(Stop::Failed));
        }
        self.book.count(if outcome.is_ok() { "reply: success" } else { "reply: connection closed" });
        outcome.map(|()| replies)
    }

    pub async fn exchange(&mut self, request: &[Message]) -> Result<Replies, Stop> {
        self.wire.send(request).await;
        self.receive(request).await
    }

    pub async fn run(&mut self, sql: &str) -> Result<Replies, Stop> {
        self.exchange(&[query(sql)]).await
    }

    /// Books the answer to a request that commits write `number` if it succeeds.
    pub fn settle(&mut self, number: usize, answer: Result<Replies, Stop>) -> Result<Replies, Stop> {
        let fate = match answer {
            Ok(_) => Fate::Acknowledged,
            Err(Stop::Failed) => Fate::Uncommitted,
            Err(Stop::Closed) => Fate::InDoubt,
        };
        self.book.settle(number, fate);
        if fate == Fate::Acknowledged {
            self.latest = Some((self.tenant, number));
        }
        answer
    }

    /// Checks the row that an insert returned.
    pub fn check_entry(&self, replies: &Replies, number: usize, size: usize) {
        let (rows, wanted) =
            (replies.rows(), [number.to_string(), self.tenant.to_string(), size.to_string()]);
        let foreign = rows.iter().any(|row| row.get(1) != Some(&wanted[1]));
        let breach = if foreign { Breach::ForeignRow } else { Breach::WrongReply };
        self.expect(rows == [wanted], breach, || format!("write {number} returned {replies:?}"));
    }

    /// Checks the rows of a read: tenant, the request's mark, `soak.mine`, `soak.litter` and padding.
    pub fn check_orders(&self, replies: &Replies, mark: &str, padding: usize) {
        let (rows, tenant) = (replies.rows(), self.tenant.to_string());
        let evidence =
            || format!("read {mark} with soak.mine = {:?} got {:.600}", self.mine, format!("{replies:?}"));
        let is_answer = |row: &Vec<String>| row.len() == 5 && row[1] == mark && row[4] == "x".repeat(padding);
        if !rows.iter().all(is_answer) {
            return self.expect(false, Breach::WrongReply, evidence);
        }
        if rows.iter().any(|row| row[0] != tenant) {
            return self.expect(false, Breach::ForeignRow, evidence);
        }
        let is_own = |row: &Vec<String>| row[2] == self.mine && (row[3].is_empty() || row[3] == tenant);
        self.expect(rows.iter().all(is_own), Breach::ForeignState, evidence);
        self.expect(rows.len() == 10 * self.tenant as usize, Breach::WrongReply, evidence);
    }
}
