//! What to run, and the messages of one transaction.

use std::collections::HashMap;
use std::time::Duration;

use bytes::{BufMut, BytesMut};
use postgres_protocol::IsNull;
use postgres_protocol::message::frontend;

use crate::Result;

/// Who tells PostgreSQL the tenant.
#[derive(Clone, Copy, PartialEq)]
pub enum Context {
    /// Not the client: it sends the query alone.
    Login,
    /// BEGIN, set_config, the query and COMMIT, a round trip each.
    ByHand,
    /// set_config and the query in one write.
    Pipelined,
    /// The same, after a transaction that clears what a function may have left.
    AfterReset,
}

#[derive(Clone, Copy)]
pub enum Statement {
    Begin,
    SetTenant,
    Query,
    Commit,
    /// A statement of the reset, which is also its name.
    Clear(&'static str),
}

pub struct Plan {
    pub port: u16,
    /// `{}` stands for the connection's tenant.
    pub user: String,
    pub password: String,
    pub clients: usize,
    /// How many of the clients are in a transaction at a time.
    pub active: usize,
    pub tenants: usize,
    /// Tenant T has the ids from `100 * T` on, and at least this many.
    pub rows: usize,
    pub context: Context,
    pub time: Duration,
    prepared: bool,
    query: String,
}

impl Plan {
    pub fn from_arguments() -> Result<Plan> {
        let arguments: Vec<String> = std::env::args().collect();
        let values: HashMap<&str, &str> = arguments.iter().filter_map(|pair| pair.split_once('=')).collect();
        let get = |name| values.get(name).copied().ok_or_else(|| format!("{name}= is missing"));
        Ok(Plan {
            port: get("port")?.parse()?,
            user: get("user")?.into(),
            password: get("password")?.into(),
            clients: get("clients")?.parse()?,
            active: get("active")?.parse()?,
            tenants: get("tenants")?.parse()?,
            rows: get("rows")?.parse()?,
            context: match get("context")? {
                "login" => Context::Login,
                "by-hand" => Context::ByHand,
                "pipelined" => Context::Pipelined,
                "after-reset" => Context::AfterReset,
                other => return Err(format!("{other} is not a context").into()),
            },
            time: Duration::from_secs_f64(get("seconds")?.parse()?),
            prepared: get("prepared")?.parse()?,
            query: format!("select tenant_id, total from {} where id = $1", get("table")?),
        })
    }

    pub fn round_trips(&self) -> &'static [&'static [Statement]] {
        use Statement::*;
        match self.context {
            Context::Login => &[&[Query]],
            Context::ByHand => &[&[Begin], &[SetTenant], &[Query], &[Commit]],
            Context::Pipelined => &[&[SetTenant, Query]],
            Context::AfterReset => &[&[
                Begin,
                Clear("reset all"),
                Clear("reset role"),
                Clear("close all"),
                Clear("unlisten *"),
                Clear("discard temp"),
                Clear("discard sequences"),
                Clear("select where pg_advisory_unlock_all() is null"),
                Commit,
                SetTenant,
                Query,
            ]],
        }
    }

    /// Writes what libpq would, except that a statement is prepared along with its `first` use.
    pub fn write(
        &self,
        statement: Statement,
        tenant: &str,
        id: &str,
        first: bool,
        out: &mut BytesMut,
    ) -> Result<()> {
        let (name, sql, value) = match statement {
            Statement::Begin => ("begin", "begin", None),
            Statement::SetTenant => ("tenant", "select set_config('app.tenant_id', $1, true)", Some(tenant)),
            Statement::Query => ("query", &self.query[..], Some(id)),
            Statement::Commit => ("commit", "commit", None),
            Statement::Clear(sql) => (sql, sql, None),
        };
        let name = if self.prepared { name } else { "" };
        if first || !self.prepared {
            frontend::parse(name, sql, [], out)?;
        }
        let as_text = |value: &str, out: &mut BytesMut| {
            out.put_slice(value.as_bytes());
            Ok(IsNull::No)
        };
        frontend::bind("", name, [], value, as_text, [], out).map_err(|_| "cannot encode Bind")?;
        frontend::describe(b'P', "", out)?;
        Ok(frontend::execute("", 0, out)?)
    }
}
