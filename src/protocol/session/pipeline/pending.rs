//! One reply that the server owes, and what to do when it comes or never does.

use std::sync::Arc;

use crate::protocol::session::internal::InternalStatement;
use crate::protocol::session::parsed::Statement;
use crate::protocol::session::rewrite::Rewrite;
use crate::protocol::wire::PgError;
use crate::protocol::wire::tag::backend::*;

pub struct PendingReply {
    pub reply: Reply,
    pub disposition: Disposition,
    pub undo: Undo,
    pub on_reply: OnReply,
}

/// The messages that answer one request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reply {
    /// ParseComplete, BindComplete or CloseComplete.
    Ack,
    /// RowDescription or NoData.
    Description,
    /// Rows, and then CommandComplete, EmptyQueryResponse or PortalSuspended.
    Result,
    /// Everything up to ReadyForQuery, errors included, as for Query and FunctionCall.
    SimpleQuery,
    /// ReadyForQuery, for a Sync.
    Ready,
    /// None from the server. When its turn comes, the client gets a message with this tag, if any.
    Synthetic(Option<u8>),
}

impl Reply {
    /// Whether a message with this tag is the last of the reply. `None` if it cannot be part of it.
    pub fn ends_with(self, tag: u8) -> Option<bool> {
        match (self, tag) {
            (Self::Ack, PARSE_COMPLETE | BIND_COMPLETE | CLOSE_COMPLETE)
            | (Self::Description, ROW_DESCRIPTION | NO_DATA)
            | (Self::Result, COMMAND_COMPLETE | EMPTY_QUERY_RESPONSE | PORTAL_SUSPENDED) => Some(true),
            (Self::Description, PARAMETER_DESCRIPTION)
            | (
                Self::SimpleQuery,
                ROW_DESCRIPTION | COMMAND_COMPLETE | EMPTY_QUERY_RESPONSE | FUNCTION_CALL_RESPONSE,
            )
            | (
                Self::Result | Self::SimpleQuery,
                DATA_ROW | COPY_IN_RESPONSE | COPY_OUT_RESPONSE | COPY_DATA | COPY_DONE,
            ) => Some(false),
            _ => None,
        }
    }
}

/// Whose request it was, which decides who gets the reply and what an error means.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Disposition {
    /// The client's.
    Forward,
    /// We injected this. Drop its reply, and report its error against the client's next message.
    Swallow,
    /// Part of a reset. After an error the server must close.
    Handover,
    /// Sets the context of one transaction. After an error the server must close when the transaction ends.
    Context,
    /// Asks the server what a transaction left.
    Probe,
}

/// What we recorded when we sent the request, and must take back if it fails or is skipped.
pub enum Undo {
    Nothing,
    /// The client gave a statement this name.
    Named(Box<[u8]>),
    /// The client closed this statement.
    Closed(Box<[u8]>, Arc<Statement>),
    /// The client's unnamed statement was this one before.
    Unnamed(Option<Arc<Statement>>),
    /// The server's unnamed statement was replaced.
    ServerUnnamed,
    /// A statement entered the server's cache under this key.
    Cached(u64),
    Internal(InternalStatement),
    /// The server's statement of this name was closed.
    ClosedOnServer(Box<[u8]>),
}

/// What else the reply, or an error in its place, means.
pub enum OnReply {
    Nothing,
    /// The description is the shape of this statement, whose key in the cache is given.
    Shape(Arc<Statement>, u64),
    /// The client has this unnamed statement described, and may then bind values in those types.
    Types(Arc<Statement>),
    /// A FunctionCall, which unlike a Query leaves the unnamed statement alone.
    FunctionCall,
    /// Uses a statement from the server's cache.
    UsesCached,
    /// The same, for the statement with this key, whose Parse was not sent. So its ParseComplete is due first.
    SkippedParse(u64),
    /// Meant to fail, and the client gets this error instead.
    Refuses(Box<PgError>),
    Rewritten(Box<Rewrite>),
    /// Applies a setting of the client's or the tenant's, so a failure is not the server's fault.
    Setting,
    /// Fails if code has changed the tenant.
    ChecksTenant,
    /// The row tells what pins the client, and is not a setting.
    Pins,
    /// A capture of sequence values, whose failure only loses them.
    Sequences,
    /// Each row is a channel that the server listens on.
    Channels,
    TransactionNumber,
}
