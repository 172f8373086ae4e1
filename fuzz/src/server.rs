//! A server that answers each message with the kind of reply that it is owed, or with an error, or with nonsense.

use std::collections::HashMap;

use bytes::{BufMut, BytesMut};

use crate::client::Dice;
use landlord::fuzzing::wire::read::{self, Reader};
use landlord::fuzzing::wire::{self, Header, PgError, Severity, SqlState, Status, to_client};

const READ: &str = "table orders";
const COPY: &str = "copy t from stdin";

#[derive(Default)]
pub struct Server {
    pub replies: BytesMut,
    /// The tenant that was in place each time that rows were read; `None` before the pooler has set any.
    pub read_as: Vec<Option<Vec<u8>>>,
    tenant: Option<Vec<u8>>,
    input: BytesMut,
    /// Replies wait here until something makes PostgreSQL send them.
    unflushed: BytesMut,
    statements: HashMap<Vec<u8>, String>,
    /// The text of each, and its parameters.
    portals: HashMap<Vec<u8>, (String, Vec<u8>)>,
    block: Option<Status>,
    skipping: bool,
    pub copying: bool,
    /// The tag of the message that is being answered, which during a COPY is the one that began it.
    request: u8,
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

impl Server {
    pub fn receive(&mut self, bytes: &[u8], dice: &mut Dice) {
        self.input.put_slice(bytes);
        while let Some(header) = Header::peek(&self.input).expect("the pooler sent a bad length")
            && header.total() <= self.input.len()
        {
            let message = self.input.split_to(header.total());
            let outcome = match header.tag {
                tag if self.copying => self.copy(tag, dice),
                b'd' | b'c' | b'f' => continue,
                tag if self.skipping && tag != b'S' => continue,
                tag => {
                    (self.request, self.skipping) = (tag, false);
                    self.answer(Reader(&message[Header::SIZE..]), dice)
                }
            };
            let ends_unit = b"QFS".contains(&self.request);
            if outcome.is_none() {
                self.fail(dice);
                self.skipping = !ends_unit;
            }
            if ends_unit && !self.copying {
                self.portals.retain(|_, _| self.block.is_some());
                to_client::ready(&mut self.unflushed, self.block.unwrap_or(Status::Idle));
            }
            if ends_unit || self.copying || outcome.is_none() || self.request == b'H' {
                self.replies.put(self.unflushed.split());
            }
        }
    }

    fn fail(&mut self, dice: &mut Dice) {
        let code = SqlState(["57014", "0A000", "26000", "22012"][dice.below(4)]);
        let error = PgError { routine: Some("RevalidateCachedQuery"), ..PgError::new(code, "failed") };
        error.write(Severity::Error, &mut self.unflushed);
        (self.block, self.copying) = (self.block.and(Some(Status::Failed)), false);
    }

    fn copy(&mut self, tag: u8, dice: &mut Dice) -> Option<()> {
        match tag {
            b'd' if dice.below(8) != 1 => {}
            b'c' => {
                self.copying = false;
                to_client::command_complete(&mut self.unflushed, "COPY 1");
            }
            b'H' | b'S' => {}
            _ => return None,
        }
        Some(())
    }

    fn answer(&mut self, mut body: Reader<'_>, dice: &mut Dice) -> Option<()> {
        let out = &mut self.unflushed;
        match dice.below(256) {
            _ if self.request == b'H' => {}
            238..246 => return None,
            246..248 => wire::message(out, b'A', |out| out.put_slice(b"\0\0\0\x01a\0\0")),
            248..250 => wire::message(out, b'S', |out| out.put_slice(b"standard_conforming_strings\0off\0")),
            250..253 => wire::message(out, b'N', |out| out.put_slice(b"SNOTICE\0P9\0\0")),
            253.. => dice.garble(out),
            _ => {}
        }
        match self.request {
            b'Q' => text(body.cstr()?).split(';').try_for_each(|sql| self.execute(sql, &[], dice))?,
            b'E' => {
                let (sql, bound) = self.portals.get(body.cstr()?)?.clone();
                self.execute(&sql, &bound, dice)?;
            }
            b'P' => {
                self.statements.insert(body.cstr()?.into(), text(body.cstr()?));
                to_client::bare(out, b'1');
            }
            b'B' => {
                let (portal, sql) = (body.cstr()?, self.statements.get(body.cstr()?)?);
                self.portals.insert(portal.into(), (sql.clone(), body.0.into()));
                to_client::bare(out, b'2');
            }
            b'D' => self.describe(body.u8()?, dice),
            b'C' => {
                let (kind, name) = (body.u8()?, body.cstr()?);
                self.statements.retain(|known, _| kind != b'S' || known != name);
                self.portals.retain(|known, _| kind != b'P' || known != name);
                to_client::bare(out, b'3');
            }
            b'F' => wire::message(out, b'V', |out| out.put_i32(-1)),
            _ => {}
        }
        Some(())
    }

    fn describe(&mut self, kind: u8, dice: &mut Dice) {
        if kind == b'S' {
            wire::message(&mut self.unflushed, b't', |out| out.put_u16(0));
        }
        if dice.flip() {
            wire::message(&mut self.unflushed, b'T', |out| {
                out.put_slice(&[&b"\0\x01a"[..], &[0; 19]].concat())
            });
        } else {
            to_client::bare(&mut self.unflushed, b'n');
        }
    }

    fn execute(&mut self, sql: &str, bound: &[u8], dice: &mut Dice) -> Option<()> {
        match &*sql.to_ascii_lowercase() {
            // What follows a COPY in its Query is left out.
            _ if self.copying => return Some(()),
            "commit" | "rollback" => self.block = None,
            "rollback to a" | "commit and chain" => self.block = self.block.and(Some(Status::InBlock)),
            _ if self.block == Some(Status::Failed) => return None,
            sql if sql.starts_with("begin") => self.block = Some(Status::InBlock),
            "deallocate all" | "discard all" => self.statements.retain(|name, _| name.is_empty()),
            READ => self.read_as.push(self.tenant.clone()),
            COPY => {
                self.copying = true;
                wire::message(&mut self.unflushed, b'G', |out| out.put_bytes(0, 3));
                return Some(());
            }
            sql if sql.contains("pg_catalog.set_config(") => {
                let parameters = (1..).map_while(|number| read::parameter(bound, number)).flatten();
                let id = parameters.skip_while(|name| *name != b"app.tenant_id").nth(1);
                // Where the name was another setting's value, a flag follows it.
                let id = id.filter(|id| !matches!(id, [0 | 1]));
                self.tenant = id.map(Vec::from).or(self.tenant.take());
            }
            _ => {}
        }
        if sql.starts_with("SELECT") || sql == READ {
            self.row(dice);
        }
        let words = sql.to_ascii_uppercase();
        let tag = words.strip_suffix(" A").unwrap_or(&words);
        to_client::command_complete(&mut self.unflushed, tag);
        Some(())
    }

    fn row(&mut self, dice: &mut Dice) {
        let cells = [&b"\0"[..], b"\x01", b"a.b", b"", b"app.tenant_id", b"the-tenant"];
        wire::message(&mut self.unflushed, b'D', |out| {
            out.put_u16(5);
            for cell in [(); 5].map(|()| cells[dice.below(cells.len())]) {
                out.put_u32(cell.len() as u32);
                out.put_slice(cell);
            }
        });
    }
}
