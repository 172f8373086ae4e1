//! What to run, from the `name=value` arguments.

use std::collections::HashMap;

use crate::Result;

/// What one request sends.
#[derive(Clone, Copy, PartialEq)]
pub enum Request {
    /// One read.
    Single,
    /// Five reads, a round trip each, on one of the tenant's own connections. Tenants follow a Zipf law.
    Five,
    /// BEGIN, the context, a read, a write, a read and COMMIT, a round trip each.
    Transaction,
    /// A new connection, on which ten reads are prepared, run and closed, a round trip for each step.
    Php,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Protocol {
    Prepared,
    Unnamed,
    Simple,
}

pub struct Statement {
    pub name: String,
    /// `$1` stands for a record's id.
    pub sql: String,
    /// How many rows it returns. The first column of each is the tenant's id.
    pub rows: usize,
}

pub struct Plan {
    pub port: u16,
    /// `{}` stands for the connection's tenant.
    pub user: String,
    pub password: String,
    /// The size of the pooler's pool.
    pub servers: usize,
    /// Connections that take turns. [`Request::Five`] opens what its tenants need instead.
    pub clients: usize,
    /// Requests in flight.
    pub active: usize,
    pub tenants: usize,
    /// How many ids each tenant has: tenant T has T, T + `tenants`, and so on.
    pub records: usize,
    pub request: Request,
    pub protocol: Protocol,
    /// Whether the client names the tenant with `set_config`.
    pub context: bool,
    /// The reads, then the writes.
    pub statements: Vec<Statement>,
    pub reads: usize,
}

/// The file has a line for each statement: its number of rows, a space and its text.
fn read_statements(path: &str) -> Result<Vec<Statement>> {
    let parse = |(index, line): (usize, &str)| {
        let (rows, sql) = line.split_once(' ').ok_or("a statement has no number of rows")?;
        Ok(Statement { name: format!("s{index}"), sql: sql.into(), rows: rows.parse()? })
    };
    std::fs::read_to_string(path)?.lines().enumerate().map(parse).collect()
}

impl Plan {
    pub fn from_arguments() -> Result<Plan> {
        let arguments: Vec<String> = std::env::args().collect();
        let values: HashMap<&str, &str> = arguments.iter().filter_map(|pair| pair.split_once('=')).collect();
        let get = |name| values.get(name).copied().ok_or_else(|| format!("{name}= is missing"));
        let statements = read_statements(get("statements")?)?;
        Ok(Plan {
            port: get("port")?.parse()?,
            user: get("user")?.into(),
            password: get("password")?.into(),
            servers: get("servers")?.parse()?,
            clients: get("clients")?.parse()?,
            active: get("active")?.parse()?,
            tenants: get("tenants")?.parse()?,
            records: get("records")?.parse()?,
            request: match get("request")? {
                "single" => Request::Single,
                "five" => Request::Five,
                "transaction" => Request::Transaction,
                "php" => Request::Php,
                other => return Err(format!("{other} is not a kind of request").into()),
            },
            protocol: match get("protocol")? {
                "prepared" => Protocol::Prepared,
                "unnamed" => Protocol::Unnamed,
                "simple" => Protocol::Simple,
                other => return Err(format!("{other} is not a protocol").into()),
            },
            context: get("context")?.parse()?,
            reads: statements.iter().take_while(|statement| !statement.sql.starts_with("UPDATE")).count(),
            statements,
        })
    }
}
