//! All connections, on one thread.

use std::time::Duration;

use mio::{Events, Interest, Poll, Token};

use crate::Result;
use crate::client::Client;
use crate::plan::Plan;
use crate::script::{Encoder, Script};

pub struct Connections<'a> {
    plan: &'a Plan,
    clients: Vec<Client>,
    /// How many are logging in or have a script under way.
    pub busy: usize,
    poll: Poll,
    events: Events,
    encoder: Encoder,
    buffer: Vec<u8>,
}

impl<'a> Connections<'a> {
    /// Logs in once for each item of `tenants`.
    pub fn open(plan: &'a Plan, tenants: &[usize]) -> Result<Self> {
        let mut connections = Connections {
            plan,
            clients: Vec::new(),
            busy: 0,
            poll: Poll::new()?,
            events: Events::with_capacity(256),
            encoder: Encoder::default(),
            buffer: vec![0; 256 * 1024],
        };
        for (index, &tenant) in tenants.iter().enumerate() {
            connections.wait_until_fewer_than(plan.servers)?;
            let client = connections.connect(index, tenant)?;
            connections.clients.push(client);
        }
        connections.wait_until_fewer_than(1)?;
        Ok(connections)
    }

    fn connect(&mut self, index: usize, tenant: usize) -> Result<Client> {
        let mut client = Client::connect(self.plan, tenant)?;
        self.poll.registry().register(&mut client.socket, Token(index), Interest::READABLE)?;
        self.busy += 1;
        Ok(client)
    }

    /// Runs the script that `write` gives it on an idle connection.
    pub fn start(&mut self, index: usize, write: impl FnOnce(&mut Script)) -> Result<()> {
        let client = &mut self.clients[index];
        write(&mut client.script);
        self.busy += 1;
        client.send(self.plan, &mut self.encoder)
    }

    /// The same on a new connection, which replaces the idle one.
    pub fn reconnect(&mut self, index: usize, tenant: usize, write: impl FnOnce(&mut Script)) -> Result<()> {
        let mut client = self.connect(index, tenant)?;
        write(&mut client.script);
        std::mem::replace(&mut self.clients[index], client).terminate()
    }

    /// Waits for replies, and calls `completed` with each connection whose script they complete.
    pub fn wait(&mut self, mut completed: impl FnMut(usize)) -> Result<()> {
        self.poll.poll(&mut self.events, Some(Duration::from_secs(30)))?;
        if self.events.is_empty() {
            return Err("no reply for 30 s".into());
        }
        for Token(index) in self.events.iter().map(|event| event.token()) {
            if self.clients[index].advance(self.plan, &mut self.encoder, &mut self.buffer)? {
                self.busy -= 1;
                completed(index);
            }
        }
        Ok(())
    }

    pub fn wait_until_fewer_than(&mut self, busy: usize) -> Result<()> {
        while self.busy >= busy {
            self.wait(|_| {})?;
        }
        Ok(())
    }

    /// Runs a script on each of the first `count` connections, as many at a time as there are servers.
    pub fn run_on_first(&mut self, count: usize, write: impl Fn(&mut Script)) -> Result<()> {
        for index in 0..count {
            self.wait_until_fewer_than(self.plan.servers)?;
            self.start(index, &write)?;
        }
        self.wait_until_fewer_than(1)
    }
}
