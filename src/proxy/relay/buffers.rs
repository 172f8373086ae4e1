//! The buffers of a busy client, which it gives back when it falls idle.

use std::cell::RefCell;

use bytes::{Buf, BytesMut};

/// Past this many unsent bytes, nothing more is read from the other side.
pub(super) const HIGH_WATER: usize = 128 * 1024;
/// How much input a client that has no server may have in the pooler before that counts against its tenant.
pub(super) const FREE: usize = 8 * 1024;
/// A message is held once as it came, and once as it goes on.
pub(super) const COPIES: usize = 2;
/// A buffer that grew past this is freed instead of being used again.
pub(super) const MAX_KEPT_CAPACITY: usize = 4 * HIGH_WATER;
/// How many sets of buffers a thread keeps. Sets drift between threads, so in time each thread has this many.
const MAX_SPARES: usize = 64;
/// Only this many of them may have a buffer that grew past `SMALL_CAPACITY`.
const MAX_LARGE_SPARES: usize = 4;
const SMALL_CAPACITY: usize = 16 * 1024;

#[derive(Default)]
pub(super) struct Buffers {
    pub(super) from_client: BytesMut,
    pub(super) from_server: BytesMut,
    pub(super) to_client: BytesMut,
}

thread_local! {
    #[expect(clippy::vec_box, reason = "a client holds the box, so that it is one word when idle")]
    static SPARES: RefCell<Vec<Box<Buffers>>> = const { RefCell::new(Vec::new()) };
}

/// Buffers, if the client has any at the moment.
#[derive(Default)]
pub(super) struct PooledBuffers(Option<Box<Buffers>>);

impl PooledBuffers {
    pub(super) fn get(&mut self) -> &mut Buffers {
        self.0.get_or_insert_with(|| SPARES.with_borrow_mut(Vec::pop).unwrap_or_default())
    }

    /// The bytes from the client and for it that they hold.
    pub(super) fn held(&self) -> (usize, usize) {
        self.0.as_ref().map_or((0, 0), |buffers| (buffers.from_client.len(), buffers.to_client.len()))
    }

    pub(super) fn is_lent(&self) -> bool {
        self.0.is_some()
    }

    /// Gives the buffers back, whatever is in them.
    pub(super) fn discard(&mut self) {
        self.0.iter_mut().flat_map(|buffers| buffers.each()).for_each(BytesMut::clear);
        self.give_back_if_empty();
    }

    pub(super) fn give_back_if_empty(&mut self) {
        let is_empty = |buffers: &mut Box<Buffers>| buffers.each().iter().all(|buffer| buffer.is_empty());
        let Some(mut buffers) = self.0.take_if(is_empty) else { return };
        SPARES.with_borrow_mut(|spares| {
            let limit = if spares.len() < MAX_LARGE_SPARES { MAX_KEPT_CAPACITY } else { SMALL_CAPACITY };
            for buffer in buffers.each() {
                free_if_over(buffer, limit);
            }
            if spares.len() < MAX_SPARES {
                spares.push(buffers);
            }
        });
    }
}

impl Buffers {
    fn each(&mut self) -> [&mut BytesMut; 3] {
        [&mut self.from_client, &mut self.from_server, &mut self.to_client]
    }
}

/// Frees an empty buffer that has grown to `limit`.
pub(super) fn free_if_over(buffer: &mut BytesMut, limit: usize) {
    if buffer.try_reclaim(limit) {
        *buffer = BytesMut::new();
    }
}

/// Drops the first `count` bytes. A buffer that is used up starts again where it is warm in the cache.
pub(super) fn consume(buffer: &mut BytesMut, count: usize) {
    if count == buffer.len() { buffer.clear() } else { buffer.advance(count) }
}
