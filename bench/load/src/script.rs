//! The steps that a connection has yet to send, and their messages.

use std::collections::VecDeque;
use std::fmt::Write;

use bytes::{BufMut, BytesMut};
use postgres_protocol::IsNull;
use postgres_protocol::message::frontend;

use crate::Result;
use crate::plan::{Plan, Protocol};

const CONTEXT_NAME: &str = "context";
const CONTEXT_SQL: &str = "select set_config('app.tenant_id', $1, true)";

/// A `usize` is an index into the plan's statements.
#[derive(Clone, Copy)]
pub enum Step {
    /// A Query, which is a round trip of its own.
    Command(&'static str),
    /// `set_config`, if the plan has the client send it.
    Context,
    PrepareContext,
    Prepare(usize),
    Run {
        statement: usize,
        id: usize,
    },
    Close(usize),
    /// Ends a round trip.
    Sync,
}

#[derive(Default)]
pub struct Script {
    pub tenant: usize,
    pub steps: VecDeque<Step>,
}

/// Encodes round trips. All connections share one, so that its buffers stay in the processor's cache.
#[derive(Default)]
pub struct Encoder {
    pub out: BytesMut,
    query: String,
    value: String,
}

impl Encoder {
    /// Puts the script's next round trip in `out`, and returns how many rows must come back.
    pub fn round_trip(&mut self, plan: &Plan, script: &mut Script) -> Result<usize> {
        let mut rows = 0;
        self.out.clear();
        self.query.clear();
        loop {
            match script.steps.pop_front().ok_or("a script ends in the middle of a round trip")? {
                Step::Context if plan.context => {
                    self.run(plan.protocol, CONTEXT_NAME, CONTEXT_SQL, script.tenant)?;
                    rows += 1;
                }
                Step::Context => {}
                Step::Run { statement, id } => {
                    let statement = &plan.statements[statement];
                    self.run(plan.protocol, &statement.name, &statement.sql, id)?;
                    rows += statement.rows;
                }
                Step::PrepareContext => frontend::parse(CONTEXT_NAME, CONTEXT_SQL, [], &mut self.out)?,
                Step::Prepare(index) => {
                    let statement = &plan.statements[index];
                    frontend::parse(&statement.name, &statement.sql, [], &mut self.out)?;
                }
                Step::Close(index) => frontend::close(b'S', &plan.statements[index].name, &mut self.out)?,
                Step::Command(sql) => break frontend::query(sql, &mut self.out)?,
                Step::Sync if self.query.is_empty() => break frontend::sync(&mut self.out),
                Step::Sync => break frontend::query(&self.query, &mut self.out)?,
            }
        }
        Ok(rows)
    }

    /// Writes what libpq would.
    fn run(&mut self, protocol: Protocol, name: &str, sql: &str, value: usize) -> Result<()> {
        let name = match protocol {
            Protocol::Prepared => name,
            Protocol::Unnamed => {
                frontend::parse("", sql, [], &mut self.out)?;
                ""
            }
            Protocol::Simple => {
                let (before, after) = sql.rsplit_once('$').ok_or("a statement has no parameter")?;
                return Ok(write!(self.query, "{before}'{value}'{};", &after[1..])?);
            }
        };
        self.value.clear();
        write!(self.value, "{value}")?;
        let as_text = |value: &str, out: &mut BytesMut| {
            out.put_slice(value.as_bytes());
            Ok(IsNull::No)
        };
        frontend::bind("", name, [], [&self.value[..]], as_text, [], &mut self.out)
            .map_err(|_| "cannot encode Bind")?;
        frontend::describe(b'P', "", &mut self.out)?;
        Ok(frontend::execute("", 0, &mut self.out)?)
    }
}
