//! Brings connections and servers to the state that they have in an application that has run for a while.

use crate::Result;
use crate::connections::Connections;
use crate::plan::Plan;
use crate::script::Step;

/// PostgreSQL plans a prepared statement afresh five times, and makes the plan that it keeps at the sixth.
const RUNS: usize = 6;
const PARSES_IN_A_WRITE: usize = 15;

/// Prepares every statement on each of the first `count` connections.
pub fn prepare(plan: &Plan, connections: &mut Connections, count: usize) -> Result<()> {
    let parses: Vec<Step> = (0..plan.statements.len()).map(Step::Prepare).collect();
    connections.run_on_first(count, |script| {
        script.steps.extend(plan.context.then_some(Step::PrepareContext));
        for batch in parses.chunks(PARSES_IN_A_WRITE) {
            script.steps.push_back(Step::Context);
            script.steps.extend(batch);
            script.steps.push_back(Step::Sync);
        }
    })
}

/// Runs every statement on every server. To reach them all, it first holds a transaction open on each.
pub fn visit_servers(plan: &Plan, connections: &mut Connections) -> Result<()> {
    connections.run_on_first(plan.servers, |script| {
        let read = Step::Run { statement: 0, id: script.tenant };
        script.steps.extend([Step::Command("BEGIN"), Step::Context, read, Step::Sync]);
    })?;
    connections.run_on_first(plan.servers, |script| {
        for statement in 0..plan.statements.len() {
            script.steps.push_back(Step::Context);
            script.steps.extend([Step::Run { statement, id: script.tenant }; RUNS]);
            script.steps.push_back(Step::Sync);
        }
        script.steps.push_back(Step::Command("COMMIT"));
    })
}
