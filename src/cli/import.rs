//! `landlord import`: writes a pooler.toml from a pgbouncer.ini.

use std::path::PathBuf;
use std::process::ExitCode;

use super::{ConfigPath, Outcome};
use crate::config::{Config, draft};

#[derive(clap::Args)]
pub(super) struct Args {
    /// PgBouncer's configuration; its includes, auth_file and auth_hba_file are read too
    #[arg(value_name = "PGBOUNCER_INI")]
    ini: PathBuf,
    #[command(flatten)]
    config: ConfigPath,
    /// A database of the * entry that is to have a section of its own, as tenants need; repeat it for each
    #[arg(long = "database", value_name = "NAME")]
    databases: Vec<String>,
    /// Replace the file if it exists
    #[arg(long)]
    force: bool,
}

pub(super) fn run(args: Args) -> Outcome {
    let path = &args.config.path;
    if std::fs::canonicalize(path).is_ok_and(|path| args.ini.canonicalize().is_ok_and(|ini| ini == path)) {
        return Err("--config names the file to write, and that is the file being imported".into());
    }
    let imported = crate::manage::import::convert(&args.ini, &args.databases)?;
    draft::save(path, &imported.toml, args.force)?;
    println!("Wrote {}.", path.display());
    if !imported.remarks.is_empty() {
        println!("\nNot carried over, or not exactly (the file lists these too):");
        imported.remarks.iter().for_each(|remark| println!("  {remark}"));
    }
    if !imported.unresolved.is_empty() {
        println!("\nWhat needs an edit (the file lists these too):");
        imported.unresolved.iter().for_each(|item| println!("  {item}"));
    }
    match Config::parse(&imported.toml, path) {
        Ok(_) => Ok(ExitCode::SUCCESS),
        Err(error) => {
            println!("\nThe file needs an edit before it can be served:\n  {error}");
            Ok(ExitCode::FAILURE)
        }
    }
}
