//! What kind of statement these bytes are, and what it may do to a session.
//!
//! This is a scanner, not a parser. It tells the session where context may go, and what a text itself sets and
//! names. What its functions and triggers do is for the schema model to say.

mod assignment;
mod constants;
mod copy;
mod dialect;
mod lexer;
mod normal;
mod purpose;
mod scanner;
mod sequence_calls;
mod setter;
mod settings;
mod sql_file;
mod summary;
#[cfg(test)]
mod tests;

use std::ops::Range;

pub use assignment::session_assignment;
pub use constants::Literals;
pub use copy::CopyFrom;
pub use dialect::Dialect;
pub use lexer::{Lexer, NAME_LENGTH, Token};
pub use normal::{display, normalise, redact};
pub use purpose::Purpose;
pub use scanner::scan;
pub use sequence_calls::{SequenceCall, sequence_calls};
pub use setter::{Setter, TEXT, VARCHAR};
pub use settings::{mentioned as mentioned_settings, name as setting_name};
pub use sql_file::{FileStatement, FileStatementKind, split_file};
pub use summary::Summary;

/// The setting through which a tenant reads its own limits.
pub const LIMITS_SETTING: &str = "landlord.limits";

/// How many effects are noted for one text.
pub const MAX_EFFECTS: usize = 20_000;
/// How many statements of one text are read.
pub const MAX_STATEMENTS: usize = 1_000_000;

/// What the scanner found in the text of one Query or Parse.
#[derive(Debug, PartialEq, Eq)]
pub struct Scan {
    pub class: Class,
    /// Whether it leaves a block open, if it begins or ends one.
    pub leaves_block: Option<bool>,
    /// What a leading BEGIN or SET TRANSACTION asks for, if anything.
    pub modes: Option<Modes>,
    pub effects: Vec<Located>,
    /// Its first statement, if that only calls `set_config`.
    pub setter: Option<Box<Setter>>,
    /// It is empty or selects constants, as a client's health check does. No tenant can matter to it.
    pub is_ping: bool,
    /// Most texts have one statement, which then costs no allocation.
    first: Option<Part>,
    others: Vec<Part>,
}

impl Scan {
    /// The text's statements, in order.
    pub fn parts(&self) -> impl Iterator<Item = &Part> {
        self.first.iter().chain(&self.others)
    }

    /// The same as [`Self::setter`], where the text has no other statement.
    pub fn lone_setter(&self) -> Option<&Setter> {
        self.setter.as_deref().filter(|_| self.others.is_empty())
    }

    /// Whether running the text may make a write permanent, given whether a block is open before it.
    pub fn may_commit_write(&self, mut in_block: bool, may_write: impl Fn(&Part) -> bool) -> bool {
        let mut written = false;
        for part in self.parts() {
            match part.purpose {
                Purpose::End(Ending::Commit) => return true,
                Purpose::End(Ending::Rollback) => (in_block, written) = (false, false),
                _ => written = written || may_write(part),
            }
            in_block |= matches!(part.class, Class::Begin(_));
        }
        written && !in_block
    }
}

/// One statement of a text.
#[derive(Debug, PartialEq, Eq)]
pub struct Part {
    /// How many statements come before it.
    pub index: usize,
    pub class: Class,
    pub purpose: Purpose,
    pub span: Range<usize>,
}

impl Part {
    /// Whether a query of ours can stand right before or after it, and change nothing that it may do.
    pub fn takes_snapshot(&self) -> bool {
        self.purpose == Purpose::Work && matches!(self.class, Class::Plain | Class::Copy | Class::Utility)
    }
}

/// How a text relates to transactions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// Queries and data changes, which run inside a transaction and never end it.
    Plain,
    /// A well-formed BEGIN or START TRANSACTION, with its command tag.
    Begin(&'static str),
    /// SET TRANSACTION or SET LOCAL.
    SetLocal,
    /// COMMIT or ROLLBACK, without AND CHAIN.
    End(Ending),
    /// Reads no rows and takes no snapshot, so that nothing which does may be put before it.
    Control,
    Copy,
    /// Any other single statement. It may commit, or refuse to run in a transaction.
    Utility,
    /// Several statements, not all of them plain.
    Mixed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    Commit,
    Rollback,
}

/// Transaction modes, which must be set before the transaction's first snapshot.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Modes {
    pub access: Option<Access>,
    pub is_serializable: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    ReadOnly,
    ReadWrite,
}

/// An effect, and the statement that has it.
#[derive(Debug, PartialEq, Eq)]
pub struct Located {
    pub effect: Effect,
    /// How many statements come before it in the text.
    pub index: usize,
    pub span: Range<usize>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Effect {
    /// SET or `set_config`.
    Set {
        name: Operand,
        value: Operand,
        scope: Scope,
    },
    /// RESET or SET … TO DEFAULT, with its command tag. No name means all.
    Reset {
        name: Option<String>,
        scope: Scope,
        tag: &'static str,
    },
    /// Leaves state that cannot move to another server.
    Pins(PinReason),
    /// Changes settings that the scanner cannot name.
    Opaque,
    /// Names a prepared statement in SQL.
    Names(Verb, Vec<u8>),
    Listen,
    /// With the channel, unless it is all or cannot be read.
    Unlisten(Option<Vec<u8>>),
    DeallocatesAll,
    DiscardsAll,
    ReadsLimits,
    /// There are more than [`MAX_EFFECTS`] effects or [`MAX_STATEMENTS`] statements, and the rest were not read.
    TooMany,
}

/// An argument, as far as the text gives it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Operand {
    Constant(Vec<u8>),
    Parameter(u16),
    Computed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Scope {
    Transaction,
    /// Known to outlast the transaction, or not known to end with it.
    Session,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verb {
    Prepare,
    Execute,
    Deallocate,
}

/// Why a client keeps its server between transactions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PinReason {
    TempTable,
    Cursor,
    AdvisoryLock,
    Prepared,
    /// The state of `random()` after `setseed`, which no SQL can read.
    Seed,
    /// It has set a setting under a computed name. PostgreSQL does not list custom ones.
    ComputedSetting,
    /// It has opened a dblink connection.
    ForeignConnection,
    /// More settings than are carried from server to server.
    Settings,
    /// The server could not be asked what the client left.
    Unknown,
}

impl PinReason {
    pub fn describe(self) -> &'static str {
        match self {
            Self::TempTable => "temporary table",
            Self::Cursor => "held cursor",
            Self::AdvisoryLock => "advisory lock",
            Self::Prepared => "SQL PREPARE",
            Self::Seed => "random seed",
            Self::ComputedSetting => "computed setting",
            Self::ForeignConnection => "dblink connection",
            Self::Settings => "too many settings",
            Self::Unknown => "unknown session state",
        }
    }

    /// Whether rows may lie in the session, where row-level security no longer guards them.
    pub fn may_hold_rows(self) -> bool {
        matches!(self, Self::TempTable | Self::Cursor | Self::Unknown)
    }
}

/// Whether the text is `SHOW landlord.limits` and nothing else.
pub fn is_show_limits(text: &[u8]) -> bool {
    let mut lexer = Lexer::new(text, Dialect::default());
    lexer.eat(&["show"])
        && settings::name(&mut lexer).is_some_and(|name| name == LIMITS_SETTING)
        && lexer.all(|token| token == Token::Symbol(b';'))
}

fn is_ping(mut lexer: Lexer<'_>) -> bool {
    if lexer.eat(&["select"]) {
        while matches!(lexer.next(), Some(Token::Number(_) | Token::Text(..))) {
            if lexer.eat(&["as"]) {
                lexer.next();
            }
            if !lexer.eat_symbol(b'+') && !lexer.eat_symbol(b',') {
                return lexer.all(|token| token == Token::Symbol(b';'));
            }
        }
        return false;
    }
    lexer.all(|token| token == Token::Symbol(b';'))
}
