//! The entries of the ledger: one for each reply that is owed, in the order in which they will come.

use std::sync::Arc;

use super::own::Own;
use super::prepared::Statement;
use super::rewrite::Rewrite;
use crate::protocol::wire::PgError;

pub(super) struct Entry {
    pub(super) reply: Reply,
    pub(super) fate: Fate,
    pub(super) note: Note,
}

/// The reply that settles an entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Reply {
    /// ParseComplete, BindComplete or CloseComplete.
    Ack,
    /// RowDescription or NoData.
    Description,
    /// Rows, and then CommandComplete, EmptyQueryResponse or PortalSuspended.
    Result,
    /// Everything up to ReadyForQuery, errors included, as for Query and FunctionCall.
    Script,
    /// ReadyForQuery, for a Sync.
    Ready,
    /// None from the server: when its turn comes the client gets this bare message, if any.
    MadeUp(Option<u8>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fate {
    Forward,
    /// The pooler's, on behalf of the client's next message, which therefore gets any error.
    Swallow,
    /// Part of a reset. An error condemns the server.
    Handover,
    /// Sets the context of one transaction. An error condemns the server once the transaction is over.
    Context,
    /// Asks the server what a transaction left.
    Probe,
}

/// What to do when the reply comes, or to take back when it never does.
pub(super) enum Note {
    None,
    /// The client gave a statement this name.
    Named(Box<[u8]>),
    /// The client closed this statement.
    Closed(Box<[u8]>, Arc<Statement>),
    /// The client's unnamed statement was this one before.
    Unnamed(Option<Arc<Statement>>),
    /// The server's unnamed statement is replaced.
    ServerUnnamed,
    /// A statement enters the server's cache.
    Cached(Arc<Statement>),
    Own(Own),
    /// A stray statement is closed.
    Stray(Box<[u8]>),
    /// The description is this statement's shape, to be learnt or compared.
    Shape(Arc<Statement>),
    /// The client has this unnamed statement described, and may then bind values in those types.
    Types(Arc<Statement>),
    /// A FunctionCall, which unlike a Query leaves the unnamed statement alone.
    Call,
    /// Uses a statement from the server's cache.
    Uses,
    /// The same, for a Parse that was not sent, and whose ParseComplete is due first.
    Reuses(Arc<Statement>),
    /// Meant to fail, and the client gets this error instead.
    Refuses(Box<PgError>),
    Rewritten(Box<Rewrite>),
    /// Applies a setting of the client's or the tenant's, so a failure is not the server's fault.
    Setting,
    /// The row is a list of holds, not a setting.
    Holds,
}
