//! The console's side of the simple and extended query protocols.

use std::collections::HashMap;

use bytes::{Buf, BytesMut};
use pgwire::messages::extendedquery::{self as extended, Bind, Close, Describe, Execute, Parse};
use pgwire::messages::response::{self, TransactionStatus};
use pgwire::messages::{Message, data, simplequery::Query};
use tokio::io::AsyncReadExt;

use super::command::{Command, DriverCommand};
use super::executor::{Executor, Prepared, Reply};
use super::table::RowFormat;
use super::words;
use crate::postgres::net::Stream;
use crate::protocol::wire::{Header, PgError, Severity, SqlState};

/// The longest message that the console reads.
const MAX_MESSAGE: usize = 64 * 1024;
/// The most prepared statements, and the most portals, that one connection may keep.
const MAX_NAMED: usize = 256;
/// Output is sent whenever this much has gathered.
const CHUNK: usize = 64 * 1024;

/// Why handling a message stopped short.
enum Failure {
    /// The statement failed, and the connection goes on.
    Refused(PgError),
    /// The connection ends with this error.
    Fatal(PgError),
    Closed,
}

impl From<PgError> for Failure {
    fn from(refusal: PgError) -> Self {
        Self::Refused(refusal)
    }
}

type Result<T = (), E = Failure> = std::result::Result<T, E>;

/// Prepared statements or portals by name. `None` is the unnamed one.
type Named<T> = HashMap<Option<String>, T>;

struct Portal {
    /// `None` for an empty query.
    command: Option<Command>,
    format: RowFormat,
    /// Present once the command has run, so that a second Execute only fetches more rows.
    reply: Option<Reply>,
}

pub(super) struct Connection {
    stream: Stream,
    input: BytesMut,
    output: BytesMut,
    executor: Executor,
    /// `None` for an empty query.
    statements: Named<Option<Prepared>>,
    portals: Named<Portal>,
    status: TransactionStatus,
}

impl Connection {
    pub(super) fn new(stream: Stream, input: BytesMut, output: BytesMut, executor: Executor) -> Self {
        let (statements, portals) = Default::default();
        Self { stream, input, output, executor, statements, portals, status: TransactionStatus::Idle }
    }

    pub(super) async fn run(mut self) {
        let (mut handled, mut failed_batch) = (self.ready(), false);
        loop {
            match handled {
                Ok(()) => {}
                Err(Failure::Refused(refusal)) => {
                    refusal.write(Severity::Error, &mut self.output);
                    failed_batch = true;
                }
                Err(Failure::Fatal(refusal)) => break refusal.write(Severity::Fatal, &mut self.output),
                Err(Failure::Closed) => break,
            }
            handled = match self.receive().await {
                Ok((b'X', _)) => break,
                Ok((b'S', _)) => {
                    failed_batch = false;
                    self.ready()
                }
                Ok(_) if failed_batch => Ok(()),
                Ok((tag, body)) => self.handle(tag, &body).await,
                Err(failure) => Err(failure),
            };
        }
        let _ = self.flush().await;
    }

    /// The next message. Pending output is sent before every wait, so Flush needs no handling.
    async fn receive(&mut self) -> Result<(u8, BytesMut)> {
        loop {
            if let Some(header) = Header::peek(&self.input).map_err(|_| malformed())? {
                if header.body > MAX_MESSAGE {
                    let message = format!("a console message may have at most {MAX_MESSAGE} bytes");
                    return Err(Failure::Fatal(PgError::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message)));
                }
                if self.input.len() >= header.total() {
                    self.input.advance(Header::SIZE);
                    return Ok((header.tag, self.input.split_to(header.body)));
                }
            }
            self.flush().await?;
            self.input.reserve(1024);
            if !matches!(self.stream.read_buf(&mut self.input).await, Ok(1..)) {
                return Err(Failure::Closed);
            }
        }
    }

    async fn flush(&mut self) -> Result {
        self.stream.send(&self.output).await.map_err(|_| Failure::Closed)?;
        self.output.clear();
        Ok(())
    }

    fn put(&mut self, message: impl Message) -> Result {
        message.encode(&mut self.output).map_err(|_| Failure::Closed)
    }

    fn ready(&mut self) -> Result {
        if self.status == TransactionStatus::Idle {
            self.portals.clear();
        }
        self.put(response::ReadyForQuery::new(self.status))
    }

    async fn handle(&mut self, tag: u8, body: &[u8]) -> Result {
        match tag {
            b'Q' => {
                match self.query(body).await {
                    Err(Failure::Refused(refusal)) => refusal.write(Severity::Error, &mut self.output),
                    other => other?,
                }
                self.ready()
            }
            b'P' => self.parse(decode(body)?),
            b'B' => self.bind(decode(body)?),
            b'D' => self.describe(decode(body)?),
            b'E' => self.execute(decode(body)?).await,
            b'C' => self.close(decode(body)?),
            b'H' => Ok(()),
            _ => Err(protocol_violation("the console takes only queries")),
        }
    }

    /// Every statement is checked before the first runs, so that a typo cannot leave a script half done.
    fn prepare(&self, text: &str) -> Result<Vec<Prepared>, PgError> {
        words::split(text)?.iter().map(|words| self.executor.prepare(Command::parse(words)?)).collect()
    }

    async fn query(&mut self, body: &[u8]) -> Result {
        let statements = self.prepare(&decode::<Query>(body)?.query)?;
        if statements.is_empty() {
            self.put(response::EmptyQueryResponse::new())?;
        }
        for statement in statements {
            let mut reply = self.perform(&statement.command).await?;
            let format = RowFormat::new(&statement.fields, &[])?;
            format.description().map(|columns| self.put(columns)).transpose()?;
            self.send_rows(&mut reply, &format, usize::MAX).await?;
        }
        Ok(())
    }

    fn parse(&mut self, Parse { name, query, .. }: Parse) -> Result {
        let mut statements = self.prepare(&query)?;
        if statements.len() > 1 {
            return Err(PgError::new(SqlState::SYNTAX_ERROR, "a prepared statement takes one command").into());
        }
        insert_named(&mut self.statements, name, statements.pop(), "prepared statements")?;
        self.put(extended::ParseComplete::new())
    }

    fn bind(&mut self, bind: Bind) -> Result {
        if !bind.parameters.is_empty() {
            let message = "console commands take no parameters";
            return Err(PgError::new(SqlState::FEATURE_NOT_SUPPORTED, message).into());
        }
        let portal = self.new_portal(&bind.statement_name, &bind.result_column_format_codes)?;
        insert_named(&mut self.portals, bind.portal_name, portal, "portals")?;
        self.put(extended::BindComplete::new())
    }

    fn new_portal(&self, statement: &Option<String>, formats: &[i16]) -> Result<Portal, PgError> {
        let missing =
            || PgError::new(SqlState::INVALID_STATEMENT_NAME, "the prepared statement does not exist");
        let prepared = self.statements.get(statement).ok_or_else(missing)?.as_ref();
        let format = RowFormat::new(prepared.map_or(&[], |prepared| &prepared.fields), formats)?;
        Ok(Portal { command: prepared.map(|prepared| prepared.command.clone()), format, reply: None })
    }

    fn describe(&mut self, Describe { target_type, name, .. }: Describe) -> Result {
        let columns = match target_type {
            b'S' => {
                let portal = self.new_portal(&name, &[])?;
                self.put(data::ParameterDescription::new(Vec::new()))?;
                portal.format.description()
            }
            b'P' => self.portals.get(&name).ok_or_else(no_portal)?.format.description(),
            _ => return Err(malformed()),
        };
        if let Some(columns) = columns { self.put(columns) } else { self.put(data::NoData::new()) }
    }

    async fn execute(&mut self, Execute { name, max_rows, .. }: Execute) -> Result {
        let limit = usize::try_from(max_rows).ok().filter(|&limit| limit > 0).unwrap_or(usize::MAX);
        let mut portal = self.portals.remove(&name).ok_or_else(no_portal)?;
        if let Some(command) = &portal.command {
            let reply = match &mut portal.reply {
                Some(reply) => reply,
                not_run => not_run.insert(self.perform(command).await?),
            };
            self.send_rows(reply, &portal.format, limit).await?;
        } else {
            self.put(response::EmptyQueryResponse::new())?;
        }
        self.portals.insert(name, portal);
        Ok(())
    }

    fn close(&mut self, Close { target_type, name, .. }: Close) -> Result {
        match target_type {
            b'S' => drop(self.statements.remove(&name)),
            b'P' => drop(self.portals.remove(&name)),
            _ => return Err(malformed()),
        }
        self.put(extended::CloseComplete::new())
    }

    /// Runs a command, and gives up waiting for it if the client leaves.
    async fn perform(&mut self, command: &Command) -> Result<Reply> {
        let mut reply = tokio::select! {
            biased;
            reply = self.executor.run(command) => reply?,
            () = client_closed(&mut self.stream, &mut self.input) => return Err(Failure::Closed),
        };
        match command {
            Command::Driver(DriverCommand::Begin) => self.status = TransactionStatus::Transaction,
            Command::Driver(DriverCommand::End(_)) => self.status = TransactionStatus::Idle,
            Command::Driver(DriverCommand::Deallocate(None)) => self.statements.clear(),
            Command::Driver(DriverCommand::Deallocate(name)) => drop(self.statements.remove(name)),
            _ => {}
        }
        for warning in reply.warnings.drain(..) {
            let fields = [(b'S', "WARNING"), (b'V', "WARNING"), (b'C', "01000"), (b'M', &warning)];
            self.put(response::NoticeResponse::new(fields.map(|(kind, text)| (kind, text.into())).into()))?;
        }
        Ok(reply)
    }

    async fn send_rows(&mut self, reply: &mut Reply, format: &RowFormat, limit: usize) -> Result {
        for _ in 0..limit {
            if self.output.len() >= CHUNK {
                self.flush().await?;
                // A long result must not keep queries off this worker.
                tokio::task::yield_now().await;
            }
            let Some(row) = reply.rows.next() else {
                return self.put(response::CommandComplete::new(reply.tag.into()));
            };
            self.put(format.row(row).map_err(|_| Failure::Closed)?)?;
        }
        self.put(extended::PortalSuspended::new())
    }
}

/// Resolves when the client closes its socket, keeping what it sends meanwhile.
async fn client_closed(stream: &mut Stream, input: &mut BytesMut) {
    while input.len() < MAX_MESSAGE {
        if !matches!(stream.read_buf(input).await, Ok(1..)) {
            return;
        }
    }
    std::future::pending().await
}

/// pgwire reads an unterminated string as empty, and replaces bytes that are not UTF-8. Encoding the message
/// again shows whether it did either.
fn decode<M: Message>(body: &[u8]) -> Result<M> {
    let message =
        M::decode_body(&mut body.into(), body.len() + 4, &Default::default()).map_err(|_| malformed())?;
    let mut encoded = BytesMut::new();
    message.encode_body(&mut encoded).map_err(|_| malformed())?;
    if encoded != body && memchr::memmem::find(&encoded, "\u{fffd}".as_bytes()).is_some() {
        return Err(PgError::new(SqlState("22021"), "the console reads UTF-8").into());
    }
    if encoded == body { Ok(message) } else { Err(malformed()) }
}

fn insert_named<T>(named: &mut Named<T>, name: Option<String>, item: T, plural: &str) -> Result<(), PgError> {
    if named.len() >= MAX_NAMED && !named.contains_key(&name) {
        let message = format!("a console connection may keep at most {MAX_NAMED} {plural}");
        return Err(PgError::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message));
    }
    named.insert(name, item);
    Ok(())
}

fn no_portal() -> PgError {
    PgError::new(SqlState("34000"), "the portal does not exist")
}

fn malformed() -> Failure {
    protocol_violation("invalid message format")
}

fn protocol_violation(message: &str) -> Failure {
    Failure::Fatal(PgError::new(SqlState::PROTOCOL_VIOLATION, message))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn text_is_read_exactly_or_refused() {
        let text = "show \u{fffd}";
        assert!(decode::<Query>(format!("{text}\0").as_bytes()).is_ok_and(|it| it.query == text));
        assert!(matches!(decode::<Query>(b"show \xe9\0"), Err(Failure::Refused(it)) if it.code.0 == "22021"));
        assert!(matches!(decode::<Query>(b"show pools"), Err(Failure::Fatal(_))));
        assert!(matches!(decode::<Close>(b"Sname"), Err(Failure::Fatal(_))));
    }

    /// Whether `body` is refused, or else read to its last byte.
    fn is_read_whole<M: Message>(body: &[u8]) -> bool {
        decode::<M>(body).ok().is_none_or(|message| message.message_length() == body.len() + 4)
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 4000, ..Default::default() })]

        #[test]
        fn no_body_panics_a_decoder(
            body in prop::collection::vec(prop::sample::select(&[0, 0, 0, 0, 1, 2, b'S', 0x80, 0xff][..]), 0..24)
        ) {
            prop_assert!(is_read_whole::<Query>(&body) && is_read_whole::<Parse>(&body));
            prop_assert!(is_read_whole::<Bind>(&body) && is_read_whole::<Execute>(&body));
            prop_assert!(is_read_whole::<Describe>(&body) && is_read_whole::<Close>(&body));
        }
    }
}
