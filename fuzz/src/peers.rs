//! A client and a server whose every choice is the fuzzer's.

use std::collections::HashMap;

use bytes::{BufMut, BytesMut};

use crate::wire::read::Reader;
use crate::wire::{self, Header, Refusal, Severity, SqlState, Status, to_client, to_server};

const READ: &str = "table orders";
const NAMES: [&[u8]; 4] = [b"", b"a", b"b", b"landlord_a"];
const STATEMENTS: &str = "table orders|begin|begin read only|commit|rollback|commit and chain|savepoint a|\
    rollback to a|set a.b = 1|set local a.b = 1|set app.tenant_id = 'the-tenant'|set local app.tenant_id = 2|\
    reset app.tenant_id|reset all|select set_config('app.tenant_id', $1, true)|select set_config($1, $2, false)|\
    discard all|deallocate a|deallocate all|execute a|prepare b as select|listen a|create temp table t ()|\
    do ''|vacuum|copy t from stdin|show landlord.limits|select current_setting('landlord.limits')|";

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
    fn garble(&mut self, out: &mut BytesMut) {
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

pub fn client_message(dice: &mut Dice, out: &mut BytesMut) {
    let kind = |dice: &mut Dice| if dice.flip() { b'P' } else { b'S' };
    match dice.below(12) {
        0 => out.put_slice(to_server::SYNC),
        1 => out.put_slice(to_server::FLUSH),
        2 => to_server::query(out, dice.statement()),
        3 => to_server::query(out, [dice.statement(), dice.statement(), dice.statement()].join(";")),
        4 => to_server::parse_text(out, dice.name(), dice.statement()),
        5 => to_server::run(out, dice.name(), dice.name(), &[]),
        6 => to_server::run(out, dice.name(), dice.name(), &[b"app.tenant_id", b"\0\0\0\x01"]),
        7 => to_server::about(out, b'D', kind(dice), dice.name()),
        8 => to_server::about(out, b'C', kind(dice), dice.name()),
        9 => wire::message(out, b'E', |out| out.put_slice(&[dice.name(), &[0; 5]].concat())),
        10 => wire::message(out, b"dcF"[dice.below(3)], |_| {}),
        _ => dice.garble(out),
    }
}

/// Answers each message with the kind of reply that it is owed, or with an error, or with nonsense.
#[derive(Default)]
pub struct Server {
    pub replies: BytesMut,
    pub has_context: bool,
    /// Whether it has run a statement that reads a tenant's rows.
    pub has_read: bool,
    input: BytesMut,
    statements: HashMap<Vec<u8>, String>,
    portals: HashMap<Vec<u8>, String>,
    block: Option<Status>,
    skipping: bool,
}

impl Server {
    pub fn receive(&mut self, bytes: &[u8], dice: &mut Dice) {
        self.input.put_slice(bytes);
        while let Some(header) = Header::peek(&self.input).expect("the pooler sent a bad length")
            && header.total() <= self.input.len()
        {
            let message = self.input.split_to(header.total());
            let is_unit = matches!(header.tag, b'Q' | b'F');
            if b"Hdcf".contains(&header.tag) || self.skipping && header.tag != b'S' {
                continue;
            }
            self.skipping = false;
            if self.answer(header.tag, Reader(&message[Header::SIZE..]), dice).is_none() {
                let code = ["57014", "0A000", "26000", "22012"][dice.below(4)];
                Refusal::new(SqlState(code), "failed").write(Severity::Error, &mut self.replies);
                (self.block, self.skipping) =
                    (self.block.and(Some(Status::Failed)), !is_unit && header.tag != b'S');
            }
            if is_unit || header.tag == b'S' {
                to_client::ready(&mut self.replies, self.block.unwrap_or(Status::Idle));
            }
        }
    }

    fn answer(&mut self, tag: u8, mut body: Reader<'_>, dice: &mut Dice) -> Option<()> {
        let (out, text) = (&mut self.replies, |bytes| String::from_utf8_lossy(bytes).into_owned());
        match dice.below(256) {
            240..248 => return None,
            248..250 => wire::message(out, b'S', |out| out.put_slice(b"standard_conforming_strings\0off\0")),
            250..253 => wire::message(out, b'N', |out| out.put_slice(b"SNOTICE\0P9\0\0")),
            253.. => dice.garble(out),
            _ => {}
        }
        match tag {
            b'Q' => text(body.cstr()?).split(';').try_for_each(|sql| self.execute(sql, dice))?,
            b'E' => self.execute(&self.portals.get(body.cstr()?)?.clone(), dice)?,
            b'P' => {
                self.statements.insert(body.cstr()?.into(), text(body.cstr()?));
                to_client::bare(out, b'1');
            }
            b'B' => {
                self.portals.insert(body.cstr()?.into(), self.statements.get(body.cstr()?)?.clone());
                to_client::bare(out, b'2');
            }
            b'D' if body.u8()? == b'S' => out.put_slice(b"t\0\0\0\x06\0\0n\0\0\0\x04"),
            b'D' => to_client::bare(out, b'n'),
            b'C' => to_client::bare(out, b'3'),
            b'F' => wire::message(out, b'V', |out| out.put_i32(-1)),
            _ => {}
        }
        Some(())
    }

    fn execute(&mut self, sql: &str, dice: &mut Dice) -> Option<()> {
        match &*sql.to_ascii_lowercase() {
            "commit" | "rollback" => self.block = None,
            "rollback to a" | "commit and chain" => self.block = self.block.and(Some(Status::InBlock)),
            _ if self.block == Some(Status::Failed) => return None,
            sql if sql.starts_with("begin") => self.block = Some(Status::InBlock),
            READ => self.has_read = true,
            sql if sql.contains("pg_catalog.set_config($") => self.has_context = true,
            _ => {}
        }
        if sql.starts_with("SELECT") || sql == READ {
            let cells = [&b"\0"[..], b"\x01", b"a.b", b""];
            wire::message(&mut self.replies, b'D', |out| {
                out.put_u16(5);
                for cell in [(); 5].map(|()| cells[dice.below(4)]) {
                    out.put_u32(cell.len() as u32);
                    out.put_slice(cell);
                }
            });
        }
        let words = sql.to_ascii_uppercase();
        to_client::command_complete(&mut self.replies, if words.ends_with(" ALL") { &words } else { "DONE" });
        Some(())
    }
}
