//! `landlord adopt`: prints the psql script that isolates the tenants of an existing schema.

use std::io::{self, Write};
use std::process::ExitCode;
use std::sync::Arc;

use super::{ConfigPath, Outcome};
use crate::catalog::{Survey, Wanted};
use crate::config::Config;
use crate::manage::adopt;
use crate::manage::audit::AuditLogin;

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    config: ConfigPath,
}

pub(super) fn run(args: Args) -> Outcome {
    let config = Arc::new(Config::load(&args.config.path)?);
    super::block_on(async {
        let Survey { directory, .. } = Survey::take(&config, Wanted::Everything).await?;
        let script = adopt::script(&AuditLogin::all(&config, &directory)).await?;
        match io::stdout().write_all(script.as_bytes()) {
            // A reader that has seen enough, such as `head`, is no error.
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
            _ => Ok(ExitCode::SUCCESS),
        }
    })
}
