//! What holds from one ReadyForQuery to the next.

use crate::protocol::statement::Class;
use crate::protocol::wire::{PgError, Status};

#[derive(Default)]
pub struct Batch {
    block: Block,
    /// It has a transaction block of the pooler's own in it.
    has_injected_block: bool,
    /// It began with a handover that has no transaction of its own.
    has_inline_handover: bool,
    /// The batch before it was a Query or FunctionCall.
    follows_query: bool,
    /// Its latest statement has ended a transaction, and nothing has been bound since.
    has_just_committed: bool,
    may_commit_write: bool,
    delivery: Delivery,
    /// Statements of its Query that have completed.
    completed: usize,
    /// The CommandComplete of a statement, until the check that follows it has passed.
    pub held_tag: Vec<u8>,
    /// What the client is told if its statement ends as cancelled.
    cancel_reason: Option<Box<PgError>>,
    pub copy: CopyProgress,
}

/// How far a COPY through a temporary table has come.
#[derive(Default)]
pub struct CopyProgress {
    /// Its last step, while that waits for the end of the data.
    pub insert: Option<Box<str>>,
    pub rows: u64,
}

/// Where the server stands if all that was sent succeeds.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Block {
    #[default]
    Outside,
    Inside,
    /// A COMMIT or ROLLBACK was executed, and what follows it is to be admitted as a transaction of its own.
    AtBoundary,
}

/// PostgreSQL sends little before a Sync or Flush. A client that closes without reading depends on that: a reply
/// makes its system drop whatever it has yet to send.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Delivery {
    #[default]
    Undecided,
    Withheld,
    Released,
}

impl Batch {
    pub(super) fn after(status: Status, follows_query: bool) -> Self {
        let block = if status == Status::Idle { Block::Outside } else { Block::Inside };
        Self { block, follows_query, ..Self::default() }
    }

    pub fn in_block(&self) -> bool {
        self.block == Block::Inside
    }

    /// `splits` says whether the end of a block is a boundary.
    pub fn executed(&mut self, class: Class, splits: bool) {
        self.has_just_committed = matches!(class, Class::End(_));
        match class {
            Class::Begin(_) => self.block = Block::Inside,
            Class::End(_) => self.block = if splits { Block::AtBoundary } else { Block::Outside },
            _ => {}
        }
    }

    /// The latest statement commits by itself.
    pub fn note_commit(&mut self) {
        self.has_just_committed = true;
    }

    pub fn note_bind(&mut self) {
        self.has_just_committed = false;
    }

    pub fn has_just_committed(&self) -> bool {
        self.has_just_committed
    }

    /// Whether it is at a boundary, which this leaves.
    pub fn take_boundary(&mut self) -> bool {
        let is_there = self.block == Block::AtBoundary;
        if is_there {
            self.block = Block::Outside;
        }
        is_there
    }

    pub fn withhold_replies(&mut self) {
        if self.delivery == Delivery::Undecided {
            self.delivery = Delivery::Withheld;
        }
    }

    pub fn release_replies(&mut self) {
        self.delivery = Delivery::Released;
    }

    pub fn withholds_replies(&self) -> bool {
        self.delivery == Delivery::Withheld
    }

    pub fn inject_block(&mut self) {
        self.has_injected_block = true;
    }

    pub fn has_injected_block(&self) -> bool {
        self.has_injected_block
    }

    pub fn note_inline_handover(&mut self) {
        self.has_inline_handover = true;
    }

    pub fn has_inline_handover(&self) -> bool {
        self.has_inline_handover
    }

    pub fn follows_query(&self) -> bool {
        self.follows_query
    }

    pub fn note_write(&mut self) {
        self.may_commit_write = true;
    }

    pub fn may_commit_write(&self) -> bool {
        self.may_commit_write
    }

    /// The index of the statement of its Query that is running.
    pub fn running_statement(&self) -> usize {
        self.completed
    }

    pub fn complete_statement(&mut self) {
        self.completed += 1;
    }

    pub fn explain_cancel(&mut self, reason: PgError) {
        self.cancel_reason = Some(Box::new(reason));
    }

    pub fn take_cancel_reason(&mut self) -> Option<Box<PgError>> {
        self.cancel_reason.take()
    }
}
