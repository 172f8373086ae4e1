//! `landlord completions`: prints a shell's completion script.

use std::io::Write;
use std::process::ExitCode;

use clap::CommandFactory;

use super::{Cli, Outcome};

#[derive(clap::Args)]
pub(super) struct Args {
    /// For bash, add this to ~/.bashrc: source <(landlord completions bash)
    shell: clap_complete::Shell,
}

pub(super) fn run(args: Args) -> Outcome {
    // The generator panics on a closed pipe, so it writes to memory.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut Cli::command(), "landlord", &mut script);
    std::io::stdout().write_all(&script)?;
    Ok(ExitCode::SUCCESS)
}
