//! The grammar of tenant commands, which the command line and the console share.

use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgGroup, Args, Subcommand};
use serde::{Deserialize, Serialize};

use super::error::{Context, Result};
use crate::config::tenancy::{Placement, TenantId, TenantName, TierName, UserName};

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Add a tenant, with its schema or database if it has one, and a login
    Add(Box<Add>),
    /// List all tenants, and the catalog entries that are not valid
    List,
    /// Show a tenant's place, limits, settings and logins
    Show { name: TenantName },
    /// Change a tenant's tier, for open connections too
    Tier { name: TenantName, tier: TierName },
    /// Override a tier's limits and settings for one tenant
    Set(Set),
    /// Refuse a tenant's logins and transactions
    Suspend { name: TenantName },
    /// Serve a suspended tenant again
    Resume { name: TenantName },
    /// Write a tenant's rows to a file, from one snapshot
    Export(Export),
    /// Put back a tenant's rows from an export
    Restore(Restore),
    /// Suspend a tenant and, once confirmed, delete its rows, logins and entry
    Delete(Delete),
    /// Move a tenant to another schema, database or server while it works
    Move(Move),
    /// Show the progress of running moves, and what failed ones have left
    Moves,
}

#[derive(Args)]
pub(crate) struct Add {
    pub(super) name: TenantName,
    /// The value of the tenant column: a number, a UUID or a word
    #[arg(long, allow_negative_numbers = true)]
    pub(super) id: TenantId,
    /// Its tier, from the configuration file or the catalog
    #[arg(long)]
    pub(super) tier: TierName,
    #[command(flatten)]
    pub(super) location: Location,
    /// A schema of its own, created if missing
    #[arg(long)]
    pub(super) schema: Option<String>,
    /// A server role of its own, created if missing
    #[arg(long)]
    pub(super) role: Option<String>,
    /// That role's password [default: a random one]
    #[arg(long, requires = "role", value_name = "PASSWORD")]
    pub(super) role_password: Option<String>,
    #[command(flatten)]
    pub(super) initial: SchemaArgs,
    /// The last migration that its tables have already [default: told by comparing the tables]
    #[arg(long, value_name = "MIGRATION")]
    pub(super) includes: Option<String>,
    /// Create this login for the tenant
    #[arg(long)]
    pub(super) user: Option<UserName>,
    /// That login's password or SCRAM verifier [default: a random one, shown once]
    #[arg(long, requires = "user")]
    pub(super) password: Option<String>,
    /// Let this service login from the catalog choose the tenant
    #[arg(long, value_name = "USER")]
    pub(super) service: Vec<UserName>,
    #[command(flatten)]
    pub(super) overrides: Overrides,
}

/// A server and a database on it. With nothing set, the one that clients ask for.
#[derive(Args, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Location {
    /// One of the configuration's stamps
    #[arg(long)]
    pub(super) stamp: Option<String>,
    /// A server of its own, as a URL with the server role
    #[arg(long, conflicts_with = "stamp")]
    pub(super) url: Option<String>,
    /// A database of its own on that server, created if missing
    #[arg(long, value_name = "NAME")]
    pub(super) database: Option<String>,
    #[arg(skip)]
    #[serde(default)]
    pub(super) schema: LocationSchema,
}

#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum LocationSchema {
    /// The one that the tenant has, as in all that version 0.1 recorded.
    #[default]
    Unchanged,
    Named(String),
    None,
}

impl Location {
    /// The query for a tenant's, by its name.
    pub(super) const QUERY: &str =
        "SELECT stamp, url, database, schema FROM landlord_catalog.tenants WHERE name = $1";

    pub(super) fn from_row(row: &tokio_postgres::Row) -> Self {
        let schema = row.get::<_, Option<String>>(3).map_or(LocationSchema::None, LocationSchema::Named);
        Self { stamp: row.get(0), url: row.get(1), database: row.get(2), schema }
    }

    /// `placement`, with its role, at this location.
    pub(super) fn of(&self, placement: &Placement) -> Result<Placement> {
        let url = self.url.as_deref().map(str::parse).transpose().context(|| "bad --url".to_owned())?;
        let (stamp, database) = (self.stamp.clone(), self.database.clone());
        let schema = match &self.schema {
            LocationSchema::Unchanged => placement.schema.clone(),
            LocationSchema::Named(schema) => Some(schema.clone()),
            LocationSchema::None => None,
        };
        Ok(Placement { stamp, url: url.map(Box::new), database, schema, ..placement.clone() })
    }
}

/// How a new schema or database gets its tables.
#[derive(Args)]
pub(crate) struct SchemaArgs {
    /// SQL that makes the tables in a new schema or database
    #[arg(long, value_name = "FILE")]
    pub(super) sql: Option<PathBuf>,
    /// The database that a new one is copied from
    #[arg(long, value_name = "NAME", requires = "database")]
    pub(super) template: Option<String>,
}

#[derive(Args)]
pub(crate) struct Overrides {
    /// Override one of the tier's limits, as in max_connections=8
    #[arg(long, value_name = "KEY=VALUE", value_parser = pair)]
    pub(super) limit: Vec<(String, String)>,
    /// Give it a PostgreSQL or custom setting, as in app.beta=on
    #[arg(long, value_name = "NAME=VALUE", value_parser = pair)]
    pub(super) setting: Vec<(String, String)>,
}

#[derive(Debug, thiserror::Error)]
enum BadValue {
    #[error("write it as key=value")]
    Pair,
    #[error("write a time such as 30s or 5min, of at most a day")]
    Timeout,
}

fn pair(text: &str) -> std::result::Result<(String, String), BadValue> {
    let (key, value) = text.split_once('=').ok_or(BadValue::Pair)?;
    Ok((key.trim().to_ascii_lowercase(), value.to_owned()))
}

/// Pairs as a JSON object.
pub(super) fn object(pairs: &[(String, String)]) -> serde_json::Value {
    pairs.iter().cloned().collect()
}

#[derive(Args)]
pub(crate) struct Set {
    pub(super) name: TenantName,
    #[command(flatten)]
    pub(super) overrides: Overrides,
    /// Go back to the tier's value for this limit or setting
    #[arg(long, value_name = "KEY", required_unless_present_any = ["limit", "setting"])]
    pub(super) unset: Vec<String>,
}

#[derive(Args)]
pub(crate) struct Export {
    pub(super) name: TenantName,
    pub(super) file: PathBuf,
    /// Which of the configuration's databases, if it has several
    #[arg(long = "in", value_name = "DATABASE")]
    pub(super) database: Option<String>,
}

#[derive(Args)]
pub(crate) struct Restore {
    #[command(flatten)]
    pub(super) export: Export,
    /// Delete the rows that the tenant has now
    #[arg(long)]
    pub(super) replace: bool,
    /// Go ahead although common rows that the tenant refers to have changed since the export
    #[arg(long)]
    pub(super) accept_common: bool,
    #[command(flatten)]
    pub(super) drain: DrainArgs,
}

#[derive(Args)]
pub(crate) struct Delete {
    pub(super) name: TenantName,
    /// Show what would go, and change nothing
    #[arg(long)]
    pub(super) dry_run: bool,
    /// Confirm without being asked
    #[arg(long, conflicts_with = "dry_run")]
    pub(super) yes: bool,
    /// Leave and forget the copies that `move --keep-old` has kept
    #[arg(long)]
    pub(super) keep_old: bool,
    #[command(flatten)]
    pub(super) drain: DrainArgs,
}

const DESTINATIONS: [&str; 7] = ["stamp", "url", "database", "home", "schema", "no_schema", "cancel"];

#[derive(Args)]
#[command(group = ArgGroup::new("destination").args(DESTINATIONS).required(true).multiple(true))]
pub(crate) struct Move {
    pub(super) name: TenantName,
    #[command(flatten)]
    to: Location,
    /// Back to the server that the database's own url names
    #[arg(long, conflicts_with_all = ["stamp", "url"])]
    home: bool,
    /// Into a schema of its own, created if missing
    #[arg(long, conflicts_with = "cancel")]
    schema: Option<String>,
    /// Out of its schema, into shared tables or a database of its own
    #[arg(long, conflicts_with_all = ["schema", "cancel"])]
    no_schema: bool,
    #[command(flatten)]
    pub(super) initial: SchemaArgs,
    /// Delete rows that the tenant already has at the destination
    #[arg(long)]
    pub(super) replace: bool,
    /// Leave the old copy where it is, fenced against writes
    #[arg(long)]
    pub(super) keep_old: bool,
    /// Delete the old copy even though a silent pooler may still read it
    #[arg(long, conflicts_with = "keep_old")]
    pub(super) force: bool,
    /// Check the move, estimate its size and its hold, and change nothing
    #[arg(long)]
    pub(super) dry_run: bool,
    /// End a move that runs or was killed, and remove its change log and its copy
    #[arg(long, conflicts_with_all = ["stamp", "url", "database", "home", "dry_run", "keep_old", "replace"])]
    pub(super) cancel: bool,
    /// The longest that clients wait [default: 750ms, and what tables with no key and large objects need]
    #[arg(long, value_name = "TIME", value_parser = timeout)]
    pub(super) max_hold: Option<Duration>,
    /// How long to wait for a lock, and to keep trying to switch [default: 30s, or as long as the copy took]
    #[arg(long, value_parser = timeout)]
    pub(super) timeout: Option<Duration>,
}

impl Move {
    /// The tenant keeps its server and database unless one is named, and its schema likewise.
    pub(super) fn destination(&self, from: &Location) -> Location {
        let schema = match &self.schema {
            Some(schema) => LocationSchema::Named(schema.clone()),
            None if self.no_schema => LocationSchema::None,
            None => from.schema.clone(),
        };
        let server = if self.home || self.to != Location::default() { &self.to } else { from };
        Location { schema, ..server.clone() }
    }

    pub(super) fn timeout(&self) -> Duration {
        self.timeout.unwrap_or(Duration::from_secs(30))
    }
}

#[derive(Args)]
pub(crate) struct DrainArgs {
    /// How long to wait for running transactions
    #[arg(long, default_value = "10s", value_parser = timeout)]
    pub(super) timeout: Duration,
}

fn timeout(text: &str) -> std::result::Result<Duration, BadValue> {
    let time = humantime::parse_duration(text).ok().filter(|time| time.as_secs() <= 24 * 60 * 60);
    time.ok_or(BadValue::Timeout)
}
