//! `landlord serve`: runs the pooler in the foreground.

use std::process::ExitCode;

use super::{ConfigPath, Outcome};
use crate::config::Config;
use crate::service;

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    config: ConfigPath,
}

pub(super) fn run(args: Args) -> Outcome {
    service::run(Config::load(&args.config.path)?)?;
    Ok(ExitCode::SUCCESS)
}
