//! Keeps a fixed number of one-row transactions in flight, on connections that take turns.
//!
//! Arguments are `name=value` pairs; see [`Plan`]. It prints `start` when the warm-up is over, and one
//! line of JSON when the time is up. Every row is checked to be the expected tenant's.

mod client;
mod plan;

use std::collections::VecDeque;
use std::error::Error;
use std::time::{Duration, Instant};

use client::Client;
use mio::{Events, Interest, Poll, Token};
use plan::Plan;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

struct Load {
    plan: Plan,
    poll: Poll,
    clients: Vec<Client>,
    resting: VecDeque<usize>,
    begun: usize,
}

impl Load {
    fn connect(plan: Plan) -> Result<Load> {
        let poll = Poll::new()?;
        let mut clients = Vec::new();
        for index in 0..plan.clients {
            let mut client = Client::connect(&plan, index)?;
            poll.registry().register(&mut client.socket, Token(index), Interest::READABLE)?;
            clients.push(client);
        }
        Ok(Load { resting: (0..plan.clients).collect(), plan, poll, clients, begun: 0 })
    }

    fn running(&self) -> usize {
        self.clients.len() - self.resting.len()
    }

    /// Begins transactions for as long as `go_on` says so, and returns the latency of each.
    fn run(&mut self, go_on: impl Fn(usize) -> bool) -> Result<Vec<Duration>> {
        let (mut events, mut buffer, mut latencies) = (Events::with_capacity(256), [0; 4096], Vec::new());
        loop {
            let going = go_on(self.begun);
            while going && self.running() < self.plan.active {
                let index = self.resting.pop_front().ok_or("more active clients than clients")?;
                self.clients[index].begin(&self.plan, self.begun)?;
                self.begun += 1;
            }
            if self.running() == 0 {
                return Ok(latencies);
            }
            self.poll.poll(&mut events, Some(Duration::from_secs(30)))?;
            if events.is_empty() {
                return Err("no reply for 30 s".into());
            }
            for Token(index) in events.iter().map(|event| event.token()) {
                if let Some(latency) = self.clients[index].advance(&self.plan, &mut buffer)? {
                    latencies.push(latency);
                    self.resting.push_back(index);
                }
            }
        }
    }
}

fn main() -> Result<()> {
    let plan = Plan::from_arguments()?;
    let (time, everyone) = (plan.time, plan.clients.max(plan.tenants));
    let mut load = Load::connect(plan)?;

    let warming = Instant::now();
    load.run(|begun| begun < everyone || warming.elapsed() < time / 5)?;
    println!("start");
    let start = Instant::now();
    let mut latencies = load.run(|_| start.elapsed() < time)?;
    let (count, seconds) = (latencies.len(), start.elapsed().as_secs_f64());
    latencies.sort_unstable();
    let p99 = latencies.get(count * 99 / 100).map_or(0.0, Duration::as_secs_f64);
    println!(r#"{{"count": {count}, "seconds": {seconds}, "p99": {p99}}}"#);

    // The connections stay open until the pooler has been measured.
    std::io::stdin().read_line(&mut String::new())?;
    Ok(())
}
