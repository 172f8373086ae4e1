//! One connection: a blocking login, then transactions driven by readiness.

use std::io::{ErrorKind, Read, Write};
use std::time::{Duration, Instant};

use bytes::{Buf, BytesMut};
use mio::net::TcpStream;
use postgres_protocol::authentication::sasl::{ChannelBinding, SCRAM_SHA_256, ScramSha256};
use postgres_protocol::message::frontend;

use crate::Result;
use crate::plan::{Context, Plan};

pub struct Client {
    pub socket: TcpStream,
    received: BytesMut,
    unsent: BytesMut,
    tenant: usize,
    id: usize,
    round_trip: usize,
    first_transaction: bool,
    saw_row: bool,
    begun: Instant,
}

/// Takes one whole message off `received`. An ErrorResponse ends the benchmark.
fn next_message(received: &mut BytesMut) -> Result<Option<BytesMut>> {
    let size = received.get(1..5).map(|mut length| length.get_u32() as usize + 1);
    match size.filter(|size| *size <= received.len()).map(|size| received.split_to(size)) {
        Some(message) if message[0] == b'E' => {
            Err(String::from_utf8_lossy(&message[5..]).replace('\0', " ").into())
        }
        message => Ok(message),
    }
}

fn log_in(plan: &Plan, user: &str) -> Result<std::net::TcpStream> {
    let mut socket = std::net::TcpStream::connect(("127.0.0.1", plan.port))?;
    socket.set_nodelay(true)?;
    socket.set_read_timeout(Some(Duration::from_secs(30)))?;
    let mut scram = ScramSha256::new(plan.password.as_bytes(), ChannelBinding::unsupported());
    let (mut received, mut out, mut buffer) = (BytesMut::new(), BytesMut::new(), [0; 1024]);
    frontend::startup_message([("user", user), ("database", "app")], &mut out)?;
    loop {
        socket.write_all(&out.split())?;
        match next_message(&mut received)?.as_deref() {
            Some([b'Z', ..]) => return Ok(socket),
            Some([b'R', _, _, _, _, 0, 0, 0, 10, ..]) => {
                frontend::sasl_initial_response(SCRAM_SHA_256, scram.message(), &mut out)?;
            }
            Some([b'R', _, _, _, _, 0, 0, 0, 11, challenge @ ..]) => {
                scram.update(challenge)?;
                frontend::sasl_response(scram.message(), &mut out)?;
            }
            Some(_) => {}
            None => match socket.read(&mut buffer)? {
                0 => return Err("closed during login".into()),
                count => received.extend_from_slice(&buffer[..count]),
            },
        }
    }
}

impl Client {
    pub fn connect(plan: &Plan, index: usize) -> Result<Client> {
        let tenant = index % plan.tenants + 1;
        let socket = log_in(plan, &plan.user.replace("{}", &tenant.to_string()))?;
        socket.set_nonblocking(true)?;
        Ok(Client {
            socket: TcpStream::from_std(socket),
            received: BytesMut::new(),
            unsent: BytesMut::new(),
            tenant,
            id: 0,
            round_trip: 0,
            first_transaction: true,
            saw_row: false,
            begun: Instant::now(),
        })
    }

    /// Starts the run's transaction with this `number`.
    pub fn begin(&mut self, plan: &Plan, number: usize) -> Result<()> {
        if plan.context != Context::Login {
            self.tenant = number % plan.tenants + 1;
        }
        self.id = 100 * self.tenant + number / plan.tenants % plan.rows;
        (self.round_trip, self.saw_row, self.begun) = (0, false, Instant::now());
        self.send(plan)
    }

    fn send(&mut self, plan: &Plan) -> Result<()> {
        let (tenant, id) = (self.tenant.to_string(), self.id.to_string());
        self.unsent.clear();
        for &statement in plan.round_trips()[self.round_trip] {
            plan.write(statement, &tenant, &id, self.first_transaction, &mut self.unsent)?;
        }
        frontend::sync(&mut self.unsent);
        Ok(self.socket.write_all(&self.unsent)?)
    }

    /// Reads what has come, and returns the transaction's latency if that completed it.
    pub fn advance(&mut self, plan: &Plan, buffer: &mut [u8]) -> Result<Option<Duration>> {
        // One read is enough: a round trip's replies are far smaller than the buffer.
        match self.socket.read(buffer) {
            Ok(0) => return Err("the connection was closed".into()),
            Ok(count) => self.received.extend_from_slice(&buffer[..count]),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(error) => return Err(error.into()),
        }
        while let Some(message) = next_message(&mut self.received)? {
            match &message[..] {
                [b'D', _, _, _, _, 0, 2, 0, 0, 0, length, cells @ ..] => {
                    self.saw_row = str::from_utf8(&cells[..usize::from(*length)])?.parse() == Ok(self.tenant);
                }
                [b'Z', ..] if self.round_trip + 1 < plan.round_trips().len() => {
                    self.round_trip += 1;
                    self.send(plan)?;
                }
                [b'Z', ..] if self.saw_row => {
                    self.first_transaction = false;
                    return Ok(Some(self.begun.elapsed()));
                }
                [b'Z', ..] => return Err(format!("tenant {} did not get its row", self.tenant).into()),
                _ => {}
            }
        }
        Ok(None)
    }
}
