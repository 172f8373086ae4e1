//! Keeps a fixed number of an application's requests in flight.
//!
//! Arguments are `name=value` pairs; see [`Plan`]. It warms up and prints `ready`. For each line of input,
//! a number of seconds, it then runs that long and prints the requests done and the seconds taken.
//! An error, a missing row or a row of another tenant ends it.

mod client;
mod connections;
mod plan;
mod requests;
mod script;
mod warm_up;

use std::collections::VecDeque;
use std::error::Error;
use std::time::{Duration, Instant};

use connections::Connections;
use plan::{Plan, Protocol, Request};
use requests::Requests;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

struct Load<'a> {
    plan: &'a Plan,
    connections: Connections<'a>,
    requests: Requests<'a>,
    /// The tenant that each connection was opened for.
    logins: Vec<usize>,
    /// Idle connections, in one queue or in one for each tenant: see [`queue_of`].
    idle: Vec<VecDeque<usize>>,
}

fn queue_of(plan: &Plan, tenant: usize) -> usize {
    if plan.request == Request::Five { tenant } else { 0 }
}

impl<'a> Load<'a> {
    fn warmed_up(plan: &'a Plan) -> Result<Self> {
        let logins = requests::logins(plan);
        let mut connections = Connections::open(plan, &logins)?;
        if plan.protocol == Protocol::Prepared {
            warm_up::prepare(plan, &mut connections, logins.len())?;
        }
        warm_up::visit_servers(plan, &mut connections)?;

        let mut idle = vec![VecDeque::new(); queue_of(plan, plan.tenants) + 1];
        for (index, &tenant) in logins.iter().enumerate() {
            idle[queue_of(plan, tenant)].push_back(index);
        }
        let mut load = Load { plan, connections, requests: Requests::new(plan), logins, idle };
        if plan.request == Request::Single {
            // So that the pooler has met every tenant and client, and PostgreSQL has the records in memory.
            let count = plan.clients.max(plan.tenants * plan.records);
            let mut tenants = (1..=plan.tenants).cycle().take(count);
            load.run(|_| tenants.next())?;
        }
        Ok(load)
    }

    /// Makes a request for each tenant that `next` gives, and returns how many were done.
    fn run(&mut self, mut next: impl FnMut(&mut Requests) -> Option<usize>) -> Result<usize> {
        let mut done = 0;
        loop {
            while self.connections.busy < self.plan.active {
                let Some(tenant) = next(&mut self.requests) else { break };
                // In the rare case that all of a tenant's own connections are busy, another is drawn.
                let Some(index) = self.idle[queue_of(self.plan, tenant)].pop_front() else { continue };
                let write = |script: &mut _| self.requests.write(tenant, script);
                match self.plan.request {
                    Request::Php => self.connections.reconnect(index, tenant, write)?,
                    _ => self.connections.start(index, write)?,
                }
            }
            if self.connections.busy == 0 {
                return Ok(done);
            }
            self.connections.wait(|index| {
                self.idle[queue_of(self.plan, self.logins[index])].push_back(index);
                done += 1;
            })?;
        }
    }
}

fn main() -> Result<()> {
    let plan = Plan::from_arguments()?;
    let mut load = Load::warmed_up(&plan)?;
    println!("ready");
    for line in std::io::stdin().lines() {
        let (time, start) = (Duration::try_from_secs_f64(line?.parse()?)?, Instant::now());
        let done = load.run(|requests| (start.elapsed() < time).then(|| requests.tenant()))?;
        println!("{done} {}", start.elapsed().as_secs_f64());
    }
    Ok(())
}
