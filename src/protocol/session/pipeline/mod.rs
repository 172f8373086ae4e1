//! What is on its way to one server, and the replies that it owes.
//!
//! Sending a message and expecting its reply are one call, so the two cannot fall out of step. The pipeline also
//! knows whether the transaction could still start again on another server.

mod pending;

use std::collections::VecDeque;

use bytes::{BufMut, BytesMut};

pub(super) use self::pending::{Disposition, OnReply, PendingReply, Reply, Undo};
use super::frontend::{Bind, Frame, Request, Target};
use crate::protocol::wire::read::Reader;
use crate::protocol::wire::tag::frontend::*;
use crate::protocol::wire::{self, Header, to_server};

/// How many replies may be owed before the client has to wait for them.
const MAX_PENDING: usize = 4096;
/// How many bytes of statements may await their ParseComplete.
const MAX_UNANSWERED: usize = 1024 * 1024;
/// How much input is kept for a second attempt.
const MAX_REPLAY: usize = 256 * 1024;

#[derive(Default)]
pub(super) struct Pipeline {
    unsent: BytesMut,
    pending: VecDeque<PendingReply>,
    /// How many replies were asked for since the client's latest message was taken up.
    for_latest_message: usize,
    /// Bytes still to come of a client's message that is being forwarded.
    unforwarded: usize,
    unanswered_parse_bytes: usize,
    /// While another server could take over: how much of the client's input it would have to be sent.
    replay: Option<usize>,
}

/// Proof that no reply is owed and no message is half sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Drained(());

/// What ends the skipping that follows an error in the extended protocol.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum SkipUntil {
    /// A Sync that is on its way, and after which the client may go on.
    SyncSent,
    /// A Sync that the client has yet to send.
    ClientSyncs,
    /// A Sync of ours: what failed was sent for a Query, whose client awaits ReadyForQuery.
    WeSync,
}

impl Pipeline {
    pub(super) fn begin(&mut self, may_retry: bool) {
        debug_assert!(self.drained().is_some());
        self.replay = may_retry.then_some(0);
    }

    pub(super) fn unsent(&mut self) -> &mut BytesMut {
        &mut self.unsent
    }

    pub(super) fn is_working(&self) -> bool {
        !self.pending.is_empty()
    }

    pub(super) fn drained(&self) -> Option<Drained> {
        (self.pending.is_empty() && self.unforwarded == 0).then_some(Drained(()))
    }

    pub(super) fn unforwarded(&self) -> usize {
        self.unforwarded
    }

    /// Whether nothing has been answered yet, and all that was sent could be sent again.
    pub(super) fn may_retry(&self) -> bool {
        self.replay.is_some()
    }

    /// The client has been told something, or a batch has ended.
    pub(super) fn forbid_retry(&mut self) {
        self.replay = None;
    }

    /// Call it before anything is sent for the sake of the client's next message.
    pub(super) fn start_message(&mut self) {
        self.for_latest_message = 0;
        if self.pending.is_empty() {
            self.unanswered_parse_bytes = 0;
        }
    }

    /// Counts a message of the client's, and tells whether the next must wait until all has been answered.
    pub(super) fn finish_message(&mut self, frame: &Frame<'_>) -> bool {
        if matches!(frame.request, Request::Parse { .. }) {
            self.unanswered_parse_bytes += frame.bytes.len();
        }
        let replay = self.replay.map(|bytes| bytes + frame.bytes.len());
        let keeps_too_much = replay.is_some_and(|bytes| bytes > MAX_REPLAY);
        // A streamed message cannot be sent twice.
        self.replay = replay.filter(|_| frame.missing == 0 && (!keeps_too_much || self.is_working()));
        let is_full = self.pending.len() > MAX_PENDING || self.unanswered_parse_bytes > MAX_UNANSWERED;
        frame.missing == 0 && self.is_working() && (is_full || keeps_too_much)
    }

    fn expect(&mut self, reply: Reply, disposition: Disposition) -> &mut PendingReply {
        self.for_latest_message += 1;
        self.pending.push_back(PendingReply {
            reply,
            disposition,
            undo: Undo::Nothing,
            on_reply: OnReply::Nothing,
        });
        let last = self.pending.len() - 1;
        &mut self.pending[last]
    }

    /// `types` is the count and the ids of the parameter types.
    pub(super) fn parse(
        &mut self,
        name: &[u8],
        text: &[u8],
        types: &[u8],
        disposition: Disposition,
    ) -> &mut PendingReply {
        to_server::parse(&mut self.unsent, name, text, types);
        self.expect(Reply::Ack, disposition)
    }

    /// Binds and executes a statement. Returns the reply to the Execute.
    pub(super) fn run(
        &mut self,
        portal: &[u8],
        name: &[u8],
        parameters: &[&[u8]],
        disposition: Disposition,
    ) -> &mut PendingReply {
        to_server::run(&mut self.unsent, portal, name, parameters);
        self.expect(Reply::Ack, disposition);
        self.expect(Reply::Result, disposition)
    }

    pub(super) fn describe(&mut self, target: Target<'_>, disposition: Disposition) -> &mut PendingReply {
        target.write(DESCRIBE, &mut self.unsent);
        self.expect(Reply::Description, disposition)
    }

    pub(super) fn close(&mut self, target: Target<'_>, disposition: Disposition) -> &mut PendingReply {
        target.write(CLOSE, &mut self.unsent);
        self.expect(Reply::Ack, disposition)
    }

    pub(super) fn query(&mut self, text: &[u8], disposition: Disposition) -> &mut PendingReply {
        to_server::query(&mut self.unsent, text);
        self.expect(Reply::SimpleQuery, disposition)
    }

    pub(super) fn sync(&mut self, disposition: Disposition) {
        self.unsent.extend_from_slice(to_server::SYNC);
        self.expect(Reply::Ready, disposition);
    }

    pub(super) fn flush(&mut self) {
        self.unsent.extend_from_slice(to_server::FLUSH);
    }

    /// Sends nothing, and gives the client a message with this tag in its turn.
    pub(super) fn synthesize(&mut self, tag: Option<u8>) -> &mut PendingReply {
        self.expect(
            Reply::Synthetic(tag),
            if tag.is_some() { Disposition::Forward } else { Disposition::Swallow },
        )
    }

    /// Sends a message of the client's that has no reply of its own: COPY data, or its end.
    pub(super) fn forward_data(&mut self, frame: &Frame<'_>) {
        self.unsent.extend_from_slice(frame.bytes);
        self.unforwarded = frame.missing;
    }

    pub(super) fn forward(&mut self, frame: &Frame<'_>) -> &mut PendingReply {
        self.forward_data(frame);
        let reply = match frame.request {
            Request::Query(_) | Request::FunctionCall => Reply::SimpleQuery,
            Request::Execute { .. } => Reply::Result,
            Request::Describe(_) => Reply::Description,
            _ => Reply::Ack,
        };
        self.expect(reply, Disposition::Forward)
    }

    /// Forwards a Bind with the server's name for its statement.
    pub(super) fn forward_renamed(
        &mut self,
        frame: &Frame<'_>,
        bind: Bind<'_>,
        name: &[u8],
    ) -> &mut PendingReply {
        // `bind.portal` may be cut inside a character, which the server would reject.
        let portal = Reader(&frame.bytes[Header::SIZE..]).cstr().unwrap_or_default();
        let body = portal.len() + name.len() + 2 + bind.rest.len() + frame.missing;
        self.unsent.put_u8(BIND);
        self.unsent.put_u32((body + Header::SIZE - 1) as u32);
        wire::put_cstr(&mut self.unsent, portal);
        wire::put_cstr(&mut self.unsent, name);
        self.unsent.put_slice(bind.rest);
        self.unforwarded = frame.missing;
        self.expect(Reply::Ack, Disposition::Forward)
    }

    /// Forwards what `input` has of a message that was too long to wait for, and returns how many bytes.
    pub(super) fn forward_rest(&mut self, input: &[u8]) -> usize {
        let count = self.unforwarded.min(input.len());
        self.unsent.extend_from_slice(&input[..count]);
        self.unforwarded -= count;
        count
    }

    pub(super) fn pending(&self) -> &VecDeque<PendingReply> {
        &self.pending
    }

    /// The oldest reply has come in full.
    pub(super) fn answered(&mut self) -> Option<PendingReply> {
        self.pending.pop_front()
    }

    /// The oldest request has failed. Tells until when the server now skips, and returns what it skips, the
    /// failed request included. `None` if that was a Query or a Sync, after which it skips nothing.
    pub(super) fn fail(&mut self) -> Option<(SkipUntil, Vec<PendingReply>)> {
        self.pending.front().filter(|failed| !matches!(failed.reply, Reply::SimpleQuery | Reply::Ready))?;
        let last = self.pending.back()?;
        let end = match (last.reply, last.disposition) {
            (Reply::Ready, Disposition::Forward | Disposition::Probe) => SkipUntil::SyncSent,
            (Reply::SimpleQuery, _) if self.pending.len() <= self.for_latest_message => SkipUntil::WeSync,
            _ => SkipUntil::ClientSyncs,
        };
        let skipped = self.pending.len() - usize::from(last.reply == Reply::Ready);
        Some((end, self.pending.drain(..skipped).collect()))
    }

    /// Gives up on the server, and returns all that it still owed.
    pub(super) fn abandon(&mut self) -> (Drained, Vec<PendingReply>) {
        debug_assert!(self.may_retry() && self.unforwarded == 0);
        (Drained(()), self.pending.drain(..).collect())
    }
}
