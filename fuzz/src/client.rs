//! The fuzzer's choices, and a client that is made of them.

use bytes::{BufMut, BytesMut};

use landlord::fuzzing::wire::{self, to_server};

const NAMES: [&[u8]; 4] = [b"", b"a", b"b", b"landlord_a"];
const STATEMENTS: &str = "table orders|begin|begin read only|commit|rollback|commit and chain|savepoint a|\
    rollback to a|set a.b = 1|set local a.b = 1|set app.tenant_id = 'the-tenant'|set local app.tenant_id = 2|\
    reset app.tenant_id|reset all|select set_config('app.tenant_id', $1, true)|select set_config($1, $2, false)|\
    discard all|deallocate a|deallocate all|execute a|prepare b as select|listen a|create temp table t ()|\
    do ''|vacuum|copy t from stdin|show landlord.limits|select current_setting('landlord.limits')|\
    select lastval()|select '1/2/3'|close all|set timezone to default|";

/// The fuzzer's input as a series of choices. Zero is always the well-behaved one, and follows the end.
pub struct Dice<'a> {
    input: &'a [u8],
    /// Whether a peer has sent something that breaks the protocol.
    pub has_garbled: bool,
}

impl<'a> Dice<'a> {
    pub fn new(input: &'a [u8]) -> Self {
        Self { input, has_garbled: false }
    }

    pub fn is_spent(&self) -> bool {
        self.input.is_empty()
    }

    pub fn below(&mut self, limit: usize) -> usize {
        self.input.split_off_first().map_or(0, |&byte| usize::from(byte) % limit)
    }

    pub fn flip(&mut self) -> bool {
        self.below(2) == 1
    }

    /// What one read gets of `stream`: usually all.
    pub fn piece(&mut self, stream: &mut BytesMut) -> BytesMut {
        let cut = if stream.is_empty() { None } else { self.below(256).checked_sub(200) };
        stream.split_to(cut.unwrap_or(usize::MAX).min(stream.len()))
    }

    /// Writes a message with any tag and body, or any bytes at all.
    pub fn garble(&mut self, out: &mut BytesMut) {
        let (tag, count) = (self.below(128) as u8, self.below(24));
        let bytes = self.input.split_off(..count).unwrap_or_default();
        if tag == 0 {
            out.put_slice(bytes)
        } else {
            wire::message(out, tag, |out| out.put_slice(bytes))
        }
        self.has_garbled = true;
    }

    fn name(&mut self) -> &'static [u8] {
        NAMES[self.below(NAMES.len())]
    }

    fn statement(&mut self) -> &'static str {
        STATEMENTS.split('|').nth(self.below(STATEMENTS.split('|').count())).unwrap()
    }
}

/// A Describe or a Close, of a portal or a statement.
fn about(tag: u8, dice: &mut Dice, out: &mut BytesMut) {
    wire::message(out, tag, |out| {
        out.put_u8(if dice.flip() { b'P' } else { b'S' });
        wire::put_cstr(out, dice.name());
    });
}

pub fn client_message(dice: &mut Dice, out: &mut BytesMut) {
    match dice.below(14) {
        0 => out.put_slice(to_server::SYNC),
        1 => out.put_slice(to_server::FLUSH),
        2 => to_server::query(out, dice.statement()),
        3 => to_server::query(out, [dice.statement(), dice.statement(), dice.statement()].join(";")),
        4 => to_server::parse(out, dice.name(), dice.statement().as_bytes(), &[0; 2]),
        5 => to_server::run(out, dice.name(), dice.name(), &[]),
        6 => to_server::run(out, dice.name(), dice.name(), &[b"app.tenant_id", b"\0\0\0\x01"]),
        7 => about(b'D', dice, out),
        8 => about(b'C', dice, out),
        9 => wire::message(out, b'E', |out| out.put_slice(&[dice.name(), &[0; 5]].concat())),
        10 => wire::message(out, b"dcfF"[dice.below(4)], |_| {}),
        11 => wire::message(out, b'B', |out| {
            out.put_slice(&[dice.name(), b"\0", dice.name(), &[0; 7]].concat())
        }),
        12 => {
            to_server::parse(out, b"", dice.statement().as_bytes(), &[0; 2]);
            to_server::run(out, b"", b"", &[]);
        }
        _ => dice.garble(out),
    }
}
