//! One connection: it logs in, sends its script a round trip at a time, and checks every reply.

use std::io::{ErrorKind, Read, Write};

use bytes::{Buf, BytesMut};
use mio::net::TcpStream;
use postgres_protocol::authentication::sasl::{ChannelBinding, SCRAM_SHA_256, ScramSha256};
use postgres_protocol::message::frontend;

use crate::Result;
use crate::plan::Plan;
use crate::script::{Encoder, Script};

pub struct Client {
    pub socket: TcpStream,
    pub script: Script,
    scram: ScramSha256,
    /// The start of a message whose end has not come yet.
    partial: Vec<u8>,
    rows_owed: usize,
}

fn whole_message(bytes: &[u8]) -> Option<&[u8]> {
    bytes.get(..bytes.get(1..5)?.get_u32() as usize + 1)
}

impl Client {
    /// Starts the login. The script, which may be filled until then, begins when that is done.
    pub fn connect(plan: &Plan, tenant: usize) -> Result<Client> {
        let mut socket = std::net::TcpStream::connect(("127.0.0.1", plan.port))?;
        let (user, mut startup) = (plan.user.replace("{}", &tenant.to_string()), BytesMut::new());
        frontend::startup_message([("user", &user[..]), ("database", "app")], &mut startup)?;
        socket.set_nodelay(true)?;
        socket.write_all(&startup)?;
        socket.set_nonblocking(true)?;
        Ok(Client {
            socket: TcpStream::from_std(socket),
            script: Script { tenant, ..Script::default() },
            scram: ScramSha256::new(plan.password.as_bytes(), ChannelBinding::unsupported()),
            partial: Vec::new(),
            rows_owed: 0,
        })
    }

    pub fn terminate(mut self) -> Result<()> {
        Ok(self.socket.write_all(b"X\0\0\0\x04")?)
    }

    pub fn send(&mut self, plan: &Plan, encoder: &mut Encoder) -> Result<()> {
        self.rows_owed = encoder.round_trip(plan, &mut self.script)?;
        Ok(self.socket.write_all(&encoder.out)?)
    }

    /// Reads what has come, and says whether that completed the script.
    pub fn advance(&mut self, plan: &Plan, encoder: &mut Encoder, buffer: &mut [u8]) -> Result<bool> {
        // One read is enough: a round trip's replies are far smaller than the buffer.
        let kept = self.partial.len();
        let count = match self.socket.read(&mut buffer[kept..]) {
            Ok(0) => return Err("the connection was closed".into()),
            Ok(count) => count,
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(false),
            Err(error) => return Err(error.into()),
        };
        buffer[..kept].copy_from_slice(&self.partial);
        let (mut unread, mut complete) = (&buffer[..kept + count], false);
        while let Some(message) = whole_message(unread) {
            complete |= self.receive(plan, encoder, message[0], &message[5..])?;
            unread = &unread[message.len()..];
        }
        unread.clone_into(&mut self.partial);
        Ok(complete)
    }

    fn receive(&mut self, plan: &Plan, encoder: &mut Encoder, tag: u8, body: &[u8]) -> Result<bool> {
        let tenant = self.script.tenant;
        match (tag, body) {
            (b'D', [_, _, 0, 0, 0, length, cells @ ..])
                if str::from_utf8(&cells[..usize::from(*length)])?.parse() == Ok(tenant) =>
            {
                self.rows_owed = self.rows_owed.checked_sub(1).ok_or("a row too many")?;
            }
            (b'D', _) => return Err(format!("tenant {tenant} got a row that is not its own").into()),
            (b'Z', _) if self.rows_owed > 0 => return Err(format!("tenant {tenant} lacks a row").into()),
            (b'Z', _) if self.script.steps.is_empty() => return Ok(true),
            (b'Z', _) => self.send(plan, encoder)?,
            (b'E', _) => return Err(String::from_utf8_lossy(body).replace('\0', " ").into()),
            (b'R', _) => self.authenticate(body, &mut encoder.out)?,
            _ => {}
        }
        Ok(false)
    }

    fn authenticate(&mut self, request: &[u8], out: &mut BytesMut) -> Result<()> {
        out.clear();
        match request {
            [0, 0, 0, 10, ..] => frontend::sasl_initial_response(SCRAM_SHA_256, self.scram.message(), out)?,
            [0, 0, 0, 11, challenge @ ..] => {
                self.scram.update(challenge)?;
                frontend::sasl_response(self.scram.message(), out)?;
            }
            _ => {}
        }
        Ok(self.socket.write_all(out)?)
    }
}
