//! The console's side of the simple and extended query protocols.

use std::collections::HashMap;
use std::io;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use tokio::io::AsyncReadExt;

use super::command::{Command, Courtesy};
use super::operator::{Operator, Prepared, Reply};
use super::table::Layout;
use super::words;
use crate::net::Stream;
use crate::wire::read::Reader;
use crate::wire::{self, Header, Refusal, Severity, SqlState, Status, to_client};

/// The longest message that the console reads.
const MAX_MESSAGE: usize = 64 * 1024;
/// The most prepared statements, and the most portals, that one connection may keep.
const MAX_NAMED: usize = 256;
/// Output is sent whenever this much has gathered.
const CHUNK: usize = 64 * 1024;

/// Why handling a message stopped short.
enum Stop {
    /// The statement failed, and the connection goes on.
    Refused(Refusal),
    /// The connection ends with this error.
    Fatal(Refusal),
    Gone,
}

impl From<Refusal> for Stop {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

impl From<io::Error> for Stop {
    fn from(_: io::Error) -> Self {
        Self::Gone
    }
}

fn malformed() -> Stop {
    Stop::Fatal(Refusal::new(SqlState::PROTOCOL_VIOLATION, "invalid message format"))
}

struct Portal {
    /// `None` for an empty query.
    command: Option<Command>,
    layout: Layout,
    /// Present once the command has run, so that a second Execute only fetches more rows.
    reply: Option<Reply>,
}

pub(super) struct Conversation {
    stream: Stream,
    input: BytesMut,
    output: BytesMut,
    operator: Operator,
    /// `None` for an empty query.
    statements: HashMap<Vec<u8>, Option<Prepared>>,
    portals: HashMap<Vec<u8>, Portal>,
    status: Status,
}

impl Conversation {
    pub(super) fn new(stream: Stream, input: BytesMut, output: BytesMut, operator: Operator) -> Self {
        let (statements, portals) = Default::default();
        Self { stream, input, output, operator, statements, portals, status: Status::Idle }
    }

    pub(super) async fn run(mut self) {
        to_client::ready(&mut self.output, self.status);
        let mut failed_batch = false;
        loop {
            let handled = match self.receive().await {
                Ok((b'X', _)) => Err(Stop::Gone),
                Ok((b'S', _)) => {
                    failed_batch = false;
                    self.ready();
                    Ok(())
                }
                Ok(_) if failed_batch => Ok(()),
                Ok((tag, body)) => self.handle(tag, Reader(&body)).await,
                Err(stop) => Err(stop),
            };
            match handled {
                Ok(()) => {}
                Err(Stop::Refused(refusal)) => {
                    refusal.write(Severity::Error, &mut self.output);
                    failed_batch = true;
                }
                Err(Stop::Fatal(refusal)) => break refusal.write(Severity::Fatal, &mut self.output),
                Err(Stop::Gone) => break,
            }
        }
        let _ = self.flush().await;
    }

    /// The next message. What is owed goes out before any wait, so Flush needs no handling of its own.
    async fn receive(&mut self) -> Result<(u8, Bytes), Stop> {
        loop {
            if let Some(header) = Header::peek(&self.input).map_err(|_| malformed())? {
                if header.body > MAX_MESSAGE {
                    let message = format!("a console message may have at most {MAX_MESSAGE} bytes");
                    return Err(Stop::Fatal(Refusal::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message)));
                }
                if self.input.len() >= header.total() {
                    self.input.advance(Header::SIZE);
                    return Ok((header.tag, self.input.split_to(header.body).freeze()));
                }
            }
            self.flush().await?;
            self.input.reserve(1024);
            if self.stream.read_buf(&mut self.input).await? == 0 {
                return Err(Stop::Gone);
            }
        }
    }

    async fn flush(&mut self) -> io::Result<()> {
        self.stream.send(&self.output).await?;
        self.output.clear();
        Ok(())
    }

    fn ready(&mut self) {
        if self.status == Status::Idle {
            self.portals.clear();
        }
        to_client::ready(&mut self.output, self.status);
    }

    async fn handle(&mut self, tag: u8, mut body: Reader<'_>) -> Result<(), Stop> {
        match tag {
            b'Q' => {
                match self.query(body.cstr().ok_or_else(malformed)?).await {
                    Err(Stop::Refused(refusal)) => refusal.write(Severity::Error, &mut self.output),
                    other => other?,
                }
                self.ready();
                Ok(())
            }
            b'P' => self.parse(body),
            b'B' => self.bind(body),
            b'D' => self.describe(body),
            b'E' => self.execute(body).await,
            b'C' => self.close(body),
            b'H' => Ok(()),
            _ => {
                Err(Stop::Fatal(Refusal::new(SqlState::PROTOCOL_VIOLATION, "the console takes only queries")))
            }
        }
    }

    /// Every statement is checked before the first runs, so that a typo cannot leave a script half done.
    fn prepare(&self, text: &[u8]) -> Result<Vec<Prepared>, Refusal> {
        let text =
            str::from_utf8(text).map_err(|_| Refusal::new(SqlState("22021"), "the console reads UTF-8"))?;
        words::split(text)?.iter().map(|words| self.operator.prepare(Command::parse(words)?)).collect()
    }

    async fn query(&mut self, text: &[u8]) -> Result<(), Stop> {
        let statements = self.prepare(text)?;
        if statements.is_empty() {
            to_client::bare(&mut self.output, b'I');
        }
        for statement in statements {
            let mut reply = self.perform(&statement.command).await?;
            let layout = Layout::new(&statement.fields, &[])?;
            if !layout.is_empty() {
                layout.describe(&mut self.output)?;
            }
            self.send_rows(&mut reply, &layout, usize::MAX).await?;
        }
        Ok(())
    }

    fn parse(&mut self, mut body: Reader) -> Result<(), Stop> {
        let (name, text) = body.cstr().zip(body.cstr()).ok_or_else(malformed)?;
        let mut statements = self.prepare(text)?;
        if statements.len() > 1 {
            return Err(Refusal::new(SqlState::SYNTAX_ERROR, "a prepared statement takes one command").into());
        }
        keep(&mut self.statements, name, statements.pop(), "prepared statements")?;
        to_client::bare(&mut self.output, b'1');
        Ok(())
    }

    fn bind(&mut self, mut body: Reader) -> Result<(), Stop> {
        let (portal, statement) = body.cstr().zip(body.cstr()).ok_or_else(malformed)?;
        format_codes(&mut body).ok_or_else(malformed)?;
        if body.u16().ok_or_else(malformed)? > 0 {
            return Err(
                Refusal::new(SqlState::FEATURE_NOT_SUPPORTED, "console commands take no parameters").into()
            );
        }
        let codes = format_codes(&mut body).ok_or_else(malformed)?;
        let prepared = self.statements.get(statement).ok_or_else(no_statement)?.as_ref();
        let layout = Layout::new(prepared.map_or(&[], |prepared| &prepared.fields), &codes)?;
        let command = prepared.map(|prepared| prepared.command.clone());
        keep(&mut self.portals, portal, Portal { command, layout, reply: None }, "portals")?;
        to_client::bare(&mut self.output, b'2');
        Ok(())
    }

    fn describe(&mut self, mut body: Reader) -> Result<(), Stop> {
        match body.u8().zip(body.cstr()).ok_or_else(malformed)? {
            (b'S', name) => {
                let prepared = self.statements.get(name).ok_or_else(no_statement)?.as_ref();
                wire::message(&mut self.output, b't', |out| out.put_u16(0));
                Ok(Layout::new(prepared.map_or(&[], |prepared| &prepared.fields), &[])?
                    .describe(&mut self.output)?)
            }
            (b'P', name) => {
                Ok(self.portals.get(name).ok_or_else(no_portal)?.layout.describe(&mut self.output)?)
            }
            _ => Err(malformed()),
        }
    }

    async fn execute(&mut self, mut body: Reader<'_>) -> Result<(), Stop> {
        let (name, limit) = body.cstr().zip(body.i32()).ok_or_else(malformed)?;
        let limit = usize::try_from(limit).ok().filter(|&limit| limit > 0).unwrap_or(usize::MAX);
        let (name, mut portal) = self.portals.remove_entry(name).ok_or_else(no_portal)?;
        if let Some(command) = &portal.command {
            let mut reply = match portal.reply.take() {
                Some(reply) => reply,
                None => self.perform(command).await?,
            };
            self.send_rows(&mut reply, &portal.layout, limit).await?;
            portal.reply = Some(reply);
        } else {
            to_client::bare(&mut self.output, b'I');
        }
        self.portals.insert(name, portal);
        Ok(())
    }

    fn close(&mut self, mut body: Reader) -> Result<(), Stop> {
        match body.u8().zip(body.cstr()).ok_or_else(malformed)? {
            (b'S', name) => drop(self.statements.remove(name)),
            (b'P', name) => drop(self.portals.remove(name)),
            _ => return Err(malformed()),
        }
        to_client::bare(&mut self.output, b'3');
        Ok(())
    }

    /// Runs a command, and gives up waiting for it if the client leaves.
    async fn perform(&mut self, command: &Command) -> Result<Reply, Stop> {
        let mut reply = tokio::select! {
            biased;
            reply = self.operator.run(command) => reply?,
            () = departure(&mut self.stream, &mut self.input) => return Err(Stop::Gone),
        };
        match command {
            Command::Courtesy(Courtesy::Begin) => self.status = Status::InBlock,
            Command::Courtesy(Courtesy::End(_)) => self.status = Status::Idle,
            Command::Courtesy(Courtesy::Deallocate(Some(name))) => {
                drop(self.statements.remove(name.as_bytes()))
            }
            Command::Courtesy(Courtesy::Deallocate(None)) => self.statements.clear(),
            _ => {}
        }
        reply.warnings.drain(..).for_each(|warning| warn(&mut self.output, &warning));
        Ok(reply)
    }

    async fn send_rows(&mut self, reply: &mut Reply, layout: &Layout, limit: usize) -> io::Result<()> {
        for _ in 0..limit {
            if self.output.len() >= CHUNK {
                self.flush().await?;
                // A long result must not keep queries off this worker.
                tokio::task::yield_now().await;
            }
            let Some(row) = reply.rows.next() else {
                to_client::command_complete(&mut self.output, reply.tag);
                return Ok(());
            };
            layout.row(&row, &mut self.output);
        }
        to_client::bare(&mut self.output, b's');
        Ok(())
    }
}

/// Resolves when the client closes its socket, keeping what it sends meanwhile.
async fn departure(stream: &mut Stream, input: &mut BytesMut) {
    while input.len() < MAX_MESSAGE {
        if !matches!(stream.read_buf(input).await, Ok(1..)) {
            return;
        }
    }
    std::future::pending().await
}

fn format_codes(body: &mut Reader) -> Option<Vec<u16>> {
    (0..body.u16()?).map(|_| body.u16()).collect()
}

fn keep<T>(named: &mut HashMap<Vec<u8>, T>, name: &[u8], item: T, plural: &str) -> Result<(), Refusal> {
    if named.len() >= MAX_NAMED && !named.contains_key(name) {
        let message = format!("a console connection may keep at most {MAX_NAMED} {plural}");
        return Err(Refusal::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message));
    }
    named.insert(name.to_vec(), item);
    Ok(())
}

fn no_statement() -> Refusal {
    Refusal::new(SqlState::INVALID_STATEMENT_NAME, "the prepared statement does not exist")
}

fn no_portal() -> Refusal {
    Refusal::new(SqlState("34000"), "the portal does not exist")
}

fn warn(out: &mut BytesMut, text: &str) {
    wire::message(out, b'N', |out| {
        for (kind, field) in [(b'S', "WARNING"), (b'V', "WARNING"), (b'C', "01000"), (b'M', text)] {
            out.put_u8(kind);
            wire::put_cstr(out, field);
        }
        out.put_u8(0);
    });
}
