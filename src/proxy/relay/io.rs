//! Drives both sockets in both directions, and waits for whatever comes first.

use std::io;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use bytes::{BufMut, BytesMut};
use tokio::io::{AsyncReadExt, AsyncWrite};
use tokio::time::Sleep;

use super::buffers::{COPIES, FREE, HIGH_WATER, MAX_KEPT_CAPACITY, PooledBuffers, consume, free_if_over};
use crate::pool::{Route, Server};
use crate::postgres::net::Stream;
use crate::protocol::session::{End, LONG_TEXT, ServerState, Session};
use crate::protocol::wire::to_server::TERMINATE;
use crate::proxy::clients::{Registration, Signal};
use crate::util::memory::{Charge, Share};

/// The room that a read is given at least. It grows for a peer that fills it.
const MIN_READ: usize = 4096;
/// The size of PostgreSQL's own send buffer.
const MAX_WITHHELD: usize = 8192;

/// After reading or writing this many bytes without a pause, a task lets others run. One system call could otherwise
/// move megabytes.
const MAX_TURN: usize = 256 * 1024;

/// How long a read may take that was sent with a Terminate. Drivers also send one when they give up on a query.
const GRACE: Duration = Duration::from_millis(250);

pub(super) enum Event {
    /// Bytes were read, or a full buffer has drained.
    Moved,
    Signal(Signal),
    Deadline,
    /// The session waits for more input than the client has been allowed.
    NeedsRoom,
    ClientGone,
    ServerGone,
}

/// Everything about a client that can wake its task.
pub(super) struct ClientIo {
    pub(super) stream: Stream,
    pub(super) buffers: PooledBuffers,
    pub(super) registration: Registration,
    timer: Option<Pin<Box<Sleep>>>,
    /// Runs for a client that sent its last statements and a Terminate, and did not wait for the replies.
    grace: Option<Pin<Box<Sleep>>>,
    /// The client has gone, and the writes that it sent are being finished.
    has_left: bool,
    /// For buffers that are larger than a client gets for free, until they are empty.
    charge: Option<Charge>,
    /// Bytes read since the task last let others run.
    turn: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ReadInterest {
    /// The session waits for the rest of a message, however long the buffer is already.
    Needed,
    /// Only up to `HIGH_WATER`.
    ReadAhead,
}

/// Reads at most `limit` bytes, and returns how many.
fn poll_fill(
    stream: &mut Stream,
    buffer: &mut BytesMut,
    limit: usize,
    cx: &mut Context<'_>,
) -> Poll<io::Result<usize>> {
    buffer.reserve(MIN_READ.min(limit));
    let room = buffer.capacity() - buffer.len();
    let count = ready!(pin!(stream.read_buf(&mut buffer.limit(limit))).poll(cx))?;
    if count == room && count < HIGH_WATER {
        buffer.reserve(HIGH_WATER.min(4 * count).min(limit - count));
    }
    Poll::Ready(if count == 0 { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(count) })
}

/// Has the task woken once the others have had their turn.
fn end_turn<T>(cx: &mut Context<'_>) -> Poll<T> {
    let _ = pin!(tokio::task::yield_now()).poll(cx);
    Poll::Pending
}

/// Writes what it can. Ready once all is out, or with an error.
pub(super) fn poll_drain(
    stream: &mut Stream,
    buffer: &mut BytesMut,
    cx: &mut Context<'_>,
) -> Poll<io::Result<()>> {
    let left_for_later = buffer.len().saturating_sub(MAX_TURN);
    while !buffer.is_empty() {
        if buffer.len() == left_for_later {
            return end_turn(cx);
        }
        match ready!(Pin::new(&mut *stream).poll_write(cx, &buffer[..buffer.len() - left_for_later]))? {
            0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
            count => consume(buffer, count),
        }
    }
    // TLS keeps what the socket would not take.
    if stream.is_tls() { Pin::new(stream).poll_flush(cx) } else { Poll::Ready(Ok(())) }
}

impl ClientIo {
    pub(super) fn new(stream: Stream, registration: Registration) -> Self {
        Self {
            stream,
            buffers: PooledBuffers::default(),
            registration,
            timer: None,
            grace: None,
            has_left: false,
            charge: None,
            turn: 0,
        }
    }

    /// For a client that has gone: keeps the input that may still write, and ends it with a Terminate. The first
    /// `taken` bytes are with `server` already. Fails if there is nothing to finish.
    pub(super) fn finish_writes(
        &mut self,
        session: &Session,
        route: &Route,
        server: Option<&ServerState>,
        taken: usize,
    ) -> Result<(), End> {
        let input = &mut self.buffers.get().from_client;
        let needed =
            session.unfinished_writes(&route.schema(), server, &input[taken..]).ok_or(End::Terminated)?;
        input.truncate(taken + needed);
        input.extend_from_slice(TERMINATE);
        self.has_left = true;
        Ok(())
    }

    pub(super) fn charged(&self) -> usize {
        self.charge.as_ref().map_or(0, Charge::bytes)
    }

    /// Lets the input grow to this size.
    pub(super) fn allow_input(&mut self, size: usize, share: &Arc<Share>) {
        let input = &mut self.buffers.get().from_client;
        input.reserve(size - input.len());
        self.charge = Some(share.charge(COPIES * size));
    }

    pub(super) fn has_uncharged(&self) -> bool {
        let (input, output) = self.buffers.held();
        input + output > self.charged().max(2 * FREE)
    }

    pub(super) fn charge_held(&mut self, share: &Arc<Share>) {
        let (input, output) = self.buffers.held();
        self.charge = Some(share.charge(input + output));
    }

    pub(super) fn has_long_message(&self) -> bool {
        self.charge.is_some() && self.buffers.held().0 > LONG_TEXT
    }

    /// Sets or clears the one timer.
    pub(super) fn wake_at(&mut self, deadline: Option<Instant>) {
        match (deadline.map(tokio::time::Instant::from_std), &mut self.timer) {
            (None, _) => self.timer = None,
            (Some(deadline), Some(timer)) if timer.deadline() == deadline => {}
            (Some(deadline), Some(timer)) => timer.as_mut().reset(deadline),
            (Some(deadline), None) => self.timer = Some(Box::pin(tokio::time::sleep_until(deadline))),
        }
    }

    pub(super) fn poll(
        &mut self,
        mut server: Option<&mut Server>,
        interest: ReadInterest,
        cx: &mut Context<'_>,
    ) -> Poll<Event> {
        if self.turn > MAX_TURN {
            self.turn = 0;
            return end_turn(cx);
        }
        // There are few servers, so a client that has one gets more for free.
        let allowed = (self.charged() / COPIES).max(if server.is_some() { 2 * HIGH_WATER } else { FREE });
        let (buffers, mut has_unsent) = (self.buffers.get(), false);
        let mut was_full = (buffers.to_client.len() >= HIGH_WATER, false);
        let mut is_full = (false, false);
        if let Some(server) = &mut server {
            server.note_output();
            let Server { stream, session, .. } = &mut **server;
            let unsent = session.unsent();
            was_full.1 = unsent.len() >= HIGH_WATER;
            // A server that stops reading has usually said why, so a failed write waits for the read to fail too.
            if let Poll::Ready(Err(_)) = poll_drain(stream, unsent, cx) {
                unsent.clear();
            }
            (is_full.1, has_unsent) = (unsent.len() >= HIGH_WATER, !unsent.is_empty());
            if self.charge.is_some() && !has_unsent {
                free_if_over(unsent, MAX_KEPT_CAPACITY);
            }
        }
        let withholds = server.as_ref().is_some_and(|server| server.session.withholds_replies());
        let mut gone = (!withholds || buffers.to_client.len() >= MAX_WITHHELD)
            && matches!(poll_drain(&mut self.stream, &mut buffers.to_client, cx), Poll::Ready(Err(_)));
        if gone {
            buffers.to_client.clear();
        }
        is_full.0 = buffers.to_client.len() >= HIGH_WATER;
        let mut moved = was_full != is_full;
        if let Some(server) = server {
            let read =
                (!is_full.0).then(|| poll_fill(&mut server.stream, &mut buffers.from_server, usize::MAX, cx));
            let given_up = server.poll_given_up(matches!(read, Some(Poll::Pending)), self.has_left, cx);
            match read {
                Some(Poll::Ready(Ok(count))) if given_up.is_pending() => {
                    (moved, self.turn) = (true, self.turn + count)
                }
                Some(Poll::Pending) | None if given_up.is_pending() => {}
                _ => return Poll::Ready(Event::ServerGone),
            }
        }
        // Reading ahead is also how a client that has vanished is noticed.
        let is_needed = interest == ReadInterest::Needed && is_full == (false, false) && !moved;
        let (mut heard, room) = (false, allowed.saturating_sub(buffers.from_client.len()));
        if !self.has_left && !gone && is_needed && room == 0 {
            return Poll::Ready(Event::NeedsRoom);
        }
        if !self.has_left && room > 0 && (is_needed || buffers.from_client.len() < HIGH_WATER) {
            match poll_fill(&mut self.stream, &mut buffers.from_client, room.min(MAX_TURN), cx) {
                Poll::Ready(Ok(count)) => (heard, self.turn) = (true, self.turn + count),
                Poll::Ready(Err(_)) => gone |= !moved,
                Poll::Pending => {}
            }
        }
        if gone && !self.has_left {
            let sent_terminate = buffers.from_client.ends_with(TERMINATE);
            let grace = self.grace.get_or_insert_with(|| Box::pin(tokio::time::sleep(GRACE)));
            if !sent_terminate || grace.as_mut().poll(cx).is_ready() {
                return Poll::Ready(Event::ClientGone);
            }
        }
        // A statement goes ahead of the cancel that was sent after it, but a stream of data does not.
        if (!heard || buffers.from_client.len() >= MIN_READ)
            && let Poll::Ready(signal) = self.registration.poll_signal(cx)
        {
            return Poll::Ready(Event::Signal(signal));
        }
        if self.timer.as_mut().is_some_and(|timer| timer.as_mut().poll(cx).is_ready()) {
            self.timer = None;
            return Poll::Ready(Event::Deadline);
        }
        if moved || heard {
            return Poll::Ready(Event::Moved);
        }
        self.buffers.give_back_if_empty();
        self.charge.take_if(|_| !self.buffers.is_lent() && !has_unsent);
        self.turn = 0;
        Poll::Pending
    }
}
