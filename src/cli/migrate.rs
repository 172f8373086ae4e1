//! `landlord migrate`: a rollout, its plan, or the state of every place.

use std::process::ExitCode;
use std::sync::Arc;

use indicatif::{ProgressBar, ProgressStyle};

use super::output::{Cell, Format};
use super::{ConfigPath, Outcome, block_on};
use crate::config::Config;
use crate::manage::lifecycle::Report;
use crate::manage::migrate::{self, Options, Summary, printable};

#[derive(clap::Args)]
pub(super) struct Args {
    /// How to print --status and --dry-run
    #[arg(long, value_enum, ignore_case = true, default_value = "table")]
    format: Format,
    #[command(flatten)]
    config: ConfigPath,
    #[command(flatten)]
    options: Options,
}

pub(super) fn run(Args { format, config, options }: Args) -> Outcome {
    let config = Arc::new(Config::load(&config.path)?);
    let print = |report: Report| {
        let rows: Vec<_> =
            report.rows.into_iter().map(|row| row.into_iter().map(Cell::Text).collect()).collect();
        format.print(&report.columns, &rows)
    };
    block_on(async {
        if options.status {
            let (report, total) = migrate::status(&config, &options).await?;
            let current = total - report.rows.len();
            print(report)?;
            eprintln!("{current} of {total} places are up to date and like the rest.");
        } else if options.dry_run {
            print(migrate::dry_run(&config, &options).await?)?;
        } else {
            // Drawn only on a terminal.
            let style = ProgressStyle::with_template(
                "{prefix:6} [{bar:30}] {human_pos}/{human_len} places {wide_msg}",
            )?;
            let progress = ProgressBar::new(0).with_style(style.progress_chars("=> "));
            let summary = migrate::run(&config, &options, &progress).await;
            progress.finish_and_clear();
            return Ok(report(summary?));
        }
        Ok(ExitCode::SUCCESS)
    })
}

fn report(
    Summary { name, applied, already_done, not_run, failures, warnings, resumed }: Summary,
) -> ExitCode {
    for warning in warnings {
        eprintln!("warning: {}", printable(&warning));
    }
    for (place, error) in &failures {
        eprintln!("error: {}", printable(&format!("{place}: {error}")).replace('\n', "\n    "));
    }
    for tenant in resumed {
        println!("{tenant} is up to date, and is served from now on");
    }
    println!(
        "{name}: {applied} applied, {already_done} already done, {} failed, {not_run} not run",
        failures.len()
    );
    if failures.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
