//! The command line: one file a subcommand, each offering `Args` and `run`.

mod adopt;
mod check;
mod completions;
mod demo;
mod hash_password;
mod health;
mod import;
mod init;
mod install;
mod migrate;
mod output;
mod serve;
mod tenant;
mod usage;

use std::error::Error;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// How a command ended: its exit code, or why it could not run.
type Outcome = Result<ExitCode, Box<dyn Error + Send + Sync>>;

/// The exit code of a command that could not run, as of a command line that could not be read.
const COULD_NOT_RUN: u8 = 2;

/// A PostgreSQL connection pooler for multi-tenant applications.
#[derive(Parser)]
#[command(name = "landlord", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the pooler in the foreground
    Serve(serve::Args),
    /// Try it out: a throwaway PostgreSQL, sample tenants and the pooler
    Demo(demo::Args),
    /// Install or upgrade the landlord schema in a database, and store the seal key
    Install(install::Args),
    /// Validate the configuration and audit each database for holes in tenant isolation
    Check(check::Args),
    /// Print a psql script that isolates the tenants of an existing schema
    Adopt(adopt::Args),

    /// Add, change, export, move and delete tenants
    Tenant(tenant::Args),
    /// Change every tenant's tables, by a SQL file or your own tool
    Migrate(Box<migrate::Args>),
    /// Report a month's usage by tenant
    Usage(usage::Args),

    /// Write a starting configuration for a database
    Init(init::Args),
    /// Write a configuration from PgBouncer's
    Import(import::Args),
    /// Exit with 0 if the configured pooler answers, and with 1 if not
    Health(health::Args),
    /// Print a shell's completion script
    Completions(completions::Args),

    /// Print the SCRAM verifier of a password, to keep in place of it
    HashPassword(hash_password::Args),
}

impl Command {
    fn run(self) -> Outcome {
        match self {
            Self::Serve(args) => serve::run(args),
            Self::Demo(args) => demo::run(args),
            Self::Install(args) => install::run(args),
            Self::Check(args) => check::run(args),
            Self::Adopt(args) => adopt::run(args),

            Self::Tenant(args) => tenant::run(args),
            Self::Migrate(args) => migrate::run(*args),
            Self::Usage(args) => usage::run(args),

            Self::Init(args) => init::run(args),
            Self::Import(args) => import::run(args),
            Self::Health(args) => health::run(args),
            Self::Completions(args) => completions::run(args),

            Self::HashPassword(args) => hash_password::run(args),
        }
    }
}

/// The `--config` option, for `#[command(flatten)]`.
#[derive(clap::Args)]
struct ConfigPath {
    /// The configuration file
    #[arg(id = "config", short, long, value_name = "FILE", env = "LANDLORD_CONFIG")]
    #[arg(default_value = crate::config::DEFAULT_PATH, global = true)]
    path: PathBuf,
}

/// Runs the command that the process arguments name.
pub fn run() -> ExitCode {
    Cli::parse().command.run().unwrap_or_else(|error| {
        eprintln!("error: {}", crate::util::with_causes(&*error));
        ExitCode::from(COULD_NOT_RUN)
    })
}

/// Runs an asynchronous command to its end on this thread.
fn block_on(command: impl Future<Output = Outcome>) -> Outcome {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(command)
}
