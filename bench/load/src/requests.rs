//! Draws each request's tenant, statements and records. The seed is fixed, so all poolers get the same draws.

use fastrand::Rng;

use crate::plan::{Plan, Request};
use crate::script::{Script, Step};

pub struct Requests<'a> {
    plan: &'a Plan,
    random: Rng,
    /// For each tenant, the share of requests that a Zipf law of exponent 1 gives it and those before it.
    cumulative_shares: Vec<f64>,
}

fn zipf_shares(tenants: usize) -> impl Iterator<Item = f64> {
    let weights = (1..=tenants).map(|rank| 1.0 / rank as f64);
    let total: f64 = weights.clone().sum();
    weights.map(move |weight| weight / total)
}

/// The tenant of each connection to open. The first ones all differ, as far as there are tenants.
pub fn logins(plan: &Plan) -> Vec<usize> {
    if plan.request != Request::Five {
        return (0..plan.clients.max(plan.servers)).map(|index| index % plan.tenants + 1).collect();
    }
    // Beyond its first, a tenant gets its mean number of requests in flight and five standard deviations.
    let further = zipf_shares(plan.tenants).zip(1..).flat_map(|(share, tenant)| {
        let mean = share * plan.active as f64;
        std::iter::repeat_n(tenant, (mean + 5.0 * mean.sqrt()) as usize)
    });
    (1..=plan.tenants).chain(further).collect()
}

impl<'a> Requests<'a> {
    pub fn new(plan: &'a Plan) -> Self {
        let cumulative_shares = zipf_shares(plan.tenants).scan(0.0, |sum, share| {
            *sum += share;
            Some(*sum)
        });
        Requests { plan, random: Rng::with_seed(1), cumulative_shares: cumulative_shares.collect() }
    }

    pub fn tenant(&mut self) -> usize {
        if self.plan.request != Request::Five {
            return self.random.usize(1..=self.plan.tenants);
        }
        let point = self.random.f64();
        (self.cumulative_shares.partition_point(|&sum| sum < point) + 1).min(self.plan.tenants)
    }

    pub fn write(&mut self, tenant: usize, script: &mut Script) {
        use Step::{Close, Command, Context, Prepare, Sync};
        let (reads, steps) = (self.plan.reads, &mut script.steps);
        script.tenant = tenant;
        match self.plan.request {
            Request::Single => steps.extend([Context, self.read(tenant), Sync]),
            Request::Five => (0..5).for_each(|_| steps.extend([Context, self.read(tenant), Sync])),
            Request::Transaction => {
                let write = self.random.usize(reads..self.plan.statements.len());
                steps.extend([Command("BEGIN"), Context, Sync, self.read(tenant), Sync]);
                steps.extend([self.run(write, tenant), Sync, self.read(tenant), Sync, Command("COMMIT")]);
            }
            Request::Php => {
                for _ in 0..10 {
                    let read = self.random.usize(..reads);
                    steps.extend([Prepare(read), Sync, self.run(read, tenant), Sync, Close(read), Sync]);
                }
            }
        }
    }

    fn read(&mut self, tenant: usize) -> Step {
        let statement = self.random.usize(..self.plan.reads);
        self.run(statement, tenant)
    }

    fn run(&mut self, statement: usize, tenant: usize) -> Step {
        Step::Run { statement, id: tenant + self.plan.tenants * self.random.usize(..self.plan.records) }
    }
}
