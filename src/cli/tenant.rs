//! `landlord tenant`: the lifecycle commands at a shell.

use std::io::{self, IsTerminal};
use std::process::ExitCode;
use std::sync::Arc;

use indicatif::{ProgressBar, ProgressStyle};

use super::output::{Cell, Format};
use super::{ConfigPath, Outcome, block_on};
use crate::config::Config;
use crate::manage::lifecycle::{Command, Operator};

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(subcommand)]
    command: Command,
    /// How to print the result
    #[arg(long, global = true, value_enum, ignore_case = true, default_value = "table")]
    format: Format,
    #[command(flatten)]
    config: ConfigPath,
}

pub(super) fn run(args: Args) -> Outcome {
    let config = Arc::new(Config::load(&args.config.path)?);
    // Drawn only on a terminal, and only once a command has work to count.
    let style = ProgressStyle::with_template("{prefix} [{bar:30}] {human_pos}/{human_len} rows {msg}")?;
    let progress = ProgressBar::new(0).with_style(style.progress_chars("=> "));
    let operator = Operator::Shell { progress: progress.clone(), ask };
    block_on(async {
        let report = args.command.run(&config, &operator).await;
        progress.finish_and_clear();
        let report = report?;
        let rows: Vec<_> =
            report.rows.into_iter().map(|row| row.into_iter().map(Cell::Text).collect()).collect();
        args.format.print(&report.columns, &rows)?;
        Ok(ExitCode::SUCCESS)
    })
}

fn ask(question: &str) -> Option<String> {
    io::stdin().is_terminal().then(|| eprint!("{question}"))?;
    io::stdin().lines().next()?.ok()
}
