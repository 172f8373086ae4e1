//! A tenant's life from sign-up to deletion. Each command can be repeated after a crash.

mod add;
mod command;
mod database_move;
mod delete;
mod deprovision;
mod dry_run;
mod edit;
mod error;
mod inspect;
mod leftover;
mod marks;
pub(super) mod migrations;
mod placement;
mod progress;
mod provision;
mod recover;
mod relocate;
mod rows;
mod session;
mod sql_file;
mod storage;
mod supervisor;
mod switch;
mod tenant_lock;
mod transfer;

use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

pub(crate) use command::Command;
use indicatif::ProgressBar;
pub(crate) use recover::watch_operations;
pub(crate) use rows::Size;
pub(crate) use storage::storage;

pub(crate) use self::error::Error;
pub(super) use self::error::{Context, Result, refuse};
use self::rows::Manifest;
use crate::catalog::Laggards;
use crate::config::Config;

/// What a command has to show.
pub(crate) struct Report {
    pub(crate) columns: Vec<&'static str>,
    pub(crate) rows: Vec<Vec<String>>,
}

/// The report of every command but `list` and `moves`.
#[derive(Default)]
struct Items(Vec<Vec<String>>);

impl Items {
    fn add(&mut self, item: impl Into<String>, value: impl ToString) {
        self.0.push(vec![item.into(), value.to_string()]);
    }

    fn count(&mut self, table: &str, rows: u64) {
        self.add(table, format!("{rows} {}", if rows == 1 { "row" } else { "rows" }));
    }

    fn contents(&mut self, manifest: &Manifest) {
        manifest.tables.iter().for_each(|section| self.count(&section.table, section.rows));
        self.large_objects(manifest.large_objects.len());
    }

    fn large_objects(&mut self, count: usize) {
        if count > 0 {
            self.add("large objects", count);
        }
    }

    /// The tables on which a move's triggers could only be disabled.
    fn busy_tables(&mut self, tables: Vec<String>) {
        for table in tables {
            let warning =
                "was in use, so the move's triggers on it are disabled, and go when this is run again";
            self.add("warning", format!("{table} {warning}"));
        }
    }

    fn laggards(&mut self, laggards: &Laggards) {
        for pooler in laggards.all() {
            self.add("warning", format!("the pooler at {pooler} has not confirmed the change"));
        }
    }
}

/// Who gave the command.
pub(crate) enum Operator {
    /// Someone with a shell, who has the files that the process has.
    Shell {
        progress: ProgressBar,
        /// Puts a question to them and returns the answer, if they are there to ask.
        ask: fn(&str) -> Option<String>,
    },
    /// A console administrator, who is not trusted with the pooler's host.
    Console,
}

impl Operator {
    /// The progress bar, at its start.
    fn progress(&self, doing: &'static str) -> ProgressBar {
        let Self::Shell { progress, .. } = self else { return ProgressBar::hidden() };
        progress.set_prefix(doing);
        progress.reset();
        progress.set_length(0);
        progress.clone()
    }

    /// Returns when Ctrl-C is pressed. From the first call on, that no longer ends the process.
    async fn interrupt(&self) -> Error {
        if !matches!(self, Self::Shell { .. }) || tokio::signal::ctrl_c().await.is_err() {
            std::future::pending::<()>().await;
        }
        Error::Refused("interrupted".to_owned())
    }

    fn file(&self, config: &Config, path: &Path) -> Result<PathBuf> {
        if matches!(self, Self::Shell { .. }) {
            return Ok(path.to_owned());
        }
        let Some(folder) = config.catalog.as_ref().and_then(|catalog| catalog.files_dir.as_ref()) else {
            refuse!("the console reads and writes files only in [catalog] files_dir, which is not set");
        };
        match path.components().collect::<Vec<_>>()[..] {
            [Component::Normal(name)] => Ok(folder.join(name)),
            _ => refuse!("give the bare name of a file in [catalog] files_dir"),
        }
    }
}

impl Command {
    pub(crate) fn columns(&self) -> Vec<&'static str> {
        match self {
            Self::List => vec!["name", "id", "tier", "status", "place", "source", "problem"],
            Self::Moves => progress::COLUMNS.to_vec(),
            _ => vec!["item", "value"],
        }
    }

    pub(crate) async fn run(&self, config: &Arc<Config>, operator: &Operator) -> Result<Report> {
        let rows = match self {
            Self::List => inspect::list(config).await?,
            Self::Show { name } => inspect::show(config, name).await?.0,
            Self::Add(add) => add::add(config, operator, add).await?.0,
            Self::Tier { name, tier } => edit::tier(config, name, tier).await?.0,
            Self::Set(set) => edit::set(config, set).await?.0,
            Self::Suspend { name } => edit::suspend(config, name).await?.0,
            Self::Resume { name } => edit::resume(config, name).await?.0,
            Self::Export(export) => transfer::export(config, operator, export).await?.0,
            Self::Restore(restore) => transfer::restore(config, operator, restore).await?.0,
            Self::Delete(delete) => delete::delete(config, operator, delete).await?.0,
            Self::Move(args) => Box::pin(relocate::relocate(config, operator, args)).await?.0,
            Self::Moves => progress::moves(config).await?,
        };
        Ok(Report { columns: self.columns(), rows })
    }
}
