//! A model of a PostgreSQL backend that knows only what the properties need: who the tenant is, COPY, and that
//! an error skips everything up to the next Sync.

use std::collections::HashMap;

use bytes::{BufMut, BytesMut};

use crate::protocol::wire::read::{self, Reader};
use crate::protocol::wire::{self, Header, PgError, Severity, SqlState, Status, to_client};

#[derive(Default)]
pub(super) struct Backend {
    statements: HashMap<Vec<u8>, String>,
    portals: HashMap<Vec<u8>, (String, Vec<u8>)>,
    /// The tenant setting: as committed, for the session so far, and for this transaction.
    committed: String,
    session: String,
    local: Option<String>,
    block: Option<Status>,
    skipping: bool,
    /// The tag of the message that began the COPY in progress.
    copying: Option<u8>,
    input: BytesMut,
    /// Which of the pooler's own statements fails, counted from now.
    pub(super) fails_in: Option<usize>,
    /// Each client statement that ran, with the tenant that it saw.
    pub(super) ran: Vec<(String, String)>,
}

fn text(bytes: Option<&[u8]>) -> String {
    String::from_utf8_lossy(bytes.unwrap()).into_owned()
}

impl Backend {
    pub(super) fn receive(&mut self, bytes: &[u8], out: &mut BytesMut) {
        self.input.extend_from_slice(bytes);
        while let Some(header) =
            Header::peek(&self.input).unwrap().filter(|header| header.total() <= self.input.len())
        {
            let message = self.input.split_to(header.total());
            let (body, request) = (Reader(&message[Header::SIZE..]), self.copying.unwrap_or(header.tag));
            let outcome = match header.tag {
                tag if self.copying.is_some() => self.copy(tag, body.0, out),
                tag if self.skipping && tag != b'S' => Some(()),
                tag => self.answer(tag, body, out),
            };
            if outcome.is_none() {
                PgError::new(SqlState::INTERNAL_ERROR, "failed").write(Severity::Error, out);
                (self.session, self.local, self.copying) = (self.committed.clone(), None, None);
                self.block = self.block.and(Some(Status::Failed));
                self.skipping = request != b'Q';
            }
            if self.copying.is_none() && (request == b'S' || request == b'Q' && !self.skipping) {
                if self.block.is_none() {
                    self.commit();
                }
                self.skipping = false;
                to_client::ready(out, self.block.unwrap_or(Status::Idle));
            }
        }
    }

    fn copy(&mut self, tag: u8, body: &[u8], out: &mut BytesMut) -> Option<()> {
        if tag == b'c' {
            self.copying = None;
            to_client::command_complete(out, "COPY 1");
        }
        (b"cdHS".contains(&tag) && body != b"bad").then_some(())
    }

    fn commit(&mut self) {
        (self.committed, self.local, self.block) = (self.session.clone(), None, None);
    }

    fn answer(&mut self, tag: u8, mut body: Reader<'_>, out: &mut BytesMut) -> Option<()> {
        match tag {
            b'Q' => {
                self.statements.remove(&b""[..]);
                text(body.cstr()).split(';').try_for_each(|sql| self.execute(tag, sql, &[], out))?;
            }
            b'P' => {
                self.statements.insert(body.cstr()?.into(), text(body.cstr()));
                to_client::bare(out, b'1');
            }
            b'B' => {
                let (portal, sql) = (body.cstr()?, self.statements.get(body.cstr()?)?);
                self.portals.insert(portal.into(), (sql.clone(), body.0.into()));
                to_client::bare(out, b'2');
            }
            b'D' => {
                (body.u8()? == b'S').then_some(())?;
                wire::message(out, b't', |out| out.extend_from_slice(&[0, 0]));
                to_client::bare(out, b'n');
            }
            b'E' => {
                let (sql, bound) = self.portals.get(body.cstr()?)?.clone();
                self.execute(tag, &sql, &bound, out)?;
            }
            b'C' => {
                if body.u8()? == b'S' {
                    self.statements.remove(body.cstr()?);
                }
                to_client::bare(out, b'3');
            }
            _ => {}
        }
        Some(())
    }

    fn execute(&mut self, tag: u8, sql: &str, bound: &[u8], out: &mut BytesMut) -> Option<()> {
        // The pooler writes in capitals, and the tests' clients do not.
        if sql.starts_with(|letter: char| letter.is_ascii_uppercase()) {
            let fails = self.fails_in == Some(0);
            self.fails_in = self.fails_in.and_then(|count| count.checked_sub(1));
            (!fails).then_some(())?;
        }
        let parameter = |number| text(read::parameter(bound, number).flatten());
        match sql.to_ascii_lowercase().as_str() {
            "commit" => self.commit(),
            _ if self.block == Some(Status::Failed) => return None,
            "select error" | "show refused_by_landlord" => return None,
            "copy pg_temp.t from stdin" => {
                self.copying = Some(tag);
                wire::message(out, b'G', |out| out.extend_from_slice(&[0; 3]));
                return Some(());
            }
            sql if sql.starts_with("set local app.tenant_id") => {
                self.local = Some(sql[sql.len() - 1..].into())
            }
            sql if sql.starts_with("set app.tenant_id") => {
                (self.session, self.local) = (sql[sql.len() - 1..].into(), None)
            }
            sql if sql.starts_with("select $1::pg_catalog.bytea") => wire::message(out, b'D', |out| {
                out.put_u16(2);
                for cell in [parameter(1), self.session.clone()] {
                    out.put_u32(cell.len() as u32);
                    out.put_slice(cell.as_bytes());
                }
            }),
            "reset all" => (self.session, self.local) = (String::new(), None),
            sql if sql.starts_with("begin") => self.block = Some(Status::InBlock),
            sql if sql.contains(", $3, false)") => self.session = parameter(3),
            sql if sql.contains("set_config($1, $2, $3)") && parameter(3) == "\x01" => {
                self.local = Some(parameter(2))
            }
            sql if sql.contains("set_config($1, $2, $3)") => self.session = parameter(2),
            sql if sql.starts_with("select as ") => {
                let tenant = self.local.as_ref().unwrap_or(&self.session);
                wire::message(out, b'D', |out| out.extend_from_slice(tenant.repeat(40).as_bytes()));
                self.ran.push((sql.to_owned(), tenant.clone()));
            }
            _ => {}
        }
        to_client::command_complete(out, "DONE");
        Some(())
    }
}
