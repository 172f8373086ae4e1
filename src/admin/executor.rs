//! Runs console commands for one user. Every command passes the one permission check here.

use std::sync::Arc;

use tokio::sync::Notify;

use super::change;
use super::command::{Change, Command};
use super::table::{Field, Rows, SqlType, Value};
use super::views;
use crate::admin::logs::CHANGES;
use crate::config::tenancy::{ConsoleRights, UserName};
use crate::postgres::net::Peer;
use crate::protocol::wire::{PgError, SqlState};
use crate::proxy::state::State;
use crate::util::run_blocking;

pub(super) struct Executor {
    pub(super) state: Arc<State>,
    pub(super) user: UserName,
    pub(super) peer: Peer,
    pub(super) cancel: Arc<Notify>,
}

/// A command with the columns that it will return.
pub(super) struct Prepared {
    pub(super) command: Command,
    pub(super) fields: Vec<Field>,
}

pub(super) struct Reply {
    pub(super) tag: &'static str,
    pub(super) rows: Rows,
    pub(super) warnings: Vec<String>,
}

impl Reply {
    pub(super) fn done(tag: &'static str) -> Self {
        Self { tag, rows: Box::new(std::iter::empty()), warnings: Vec::new() }
    }
}

impl Executor {
    /// Checks the user's current rights, not those at login, so that a reload revokes them on open connections.
    fn authorize(&self, command: &Command) -> Result<(), PgError> {
        let directory = self.state.published.directory();
        let reason = match (directory.user(&self.user).and_then(|user| user.console_access()), command) {
            (Some(ConsoleRights::Full), _) => return Ok(()),
            (Some(ConsoleRights::ReadOnly), Command::Show { .. } | Command::Ping | Command::Driver(_)) => {
                return Ok(());
            }
            (Some(ConsoleRights::ReadOnly), _) => "only an admin may change anything",
            (None, _) => "this user may no longer use the console",
        };
        if let Command::Change(change) = command {
            let (user, peer, command) = (&self.user, self.peer, change::redacted(change));
            tracing::warn!(target: CHANGES, %user, %peer, %command, "denied a console command");
        }
        Err(PgError::new(SqlState::INSUFFICIENT_PRIVILEGE, format!("permission denied: {reason}")))
    }

    pub(super) fn prepare(&self, command: Command) -> Result<Prepared, PgError> {
        self.authorize(&command)?;
        let fields = match &command {
            Command::Show { view, tenant } => views::find(view, tenant.as_deref())?.fields(),
            Command::Ping => vec![Field { name: "?column?", kind: SqlType::Int4 }],
            Command::Driver(_) => Vec::new(),
            Command::Change(change) => change::fields(change)?,
        };
        Ok(Prepared { command, fields })
    }

    pub(super) async fn run(&self, command: &Command) -> Result<Reply, PgError> {
        self.authorize(command)?;
        match command {
            Command::Show { view, tenant } => {
                let view = views::find(view, tenant.as_deref())?;
                let (state, tenant) = (self.state.clone(), tenant.clone());
                let rows = run_blocking(move || view.rows(&state, tenant.as_deref())).await;
                let rows =
                    rows.ok_or_else(|| PgError::new(SqlState::ADMIN_SHUTDOWN, "the pooler is stopping"))?;
                Ok(Reply { rows, ..Reply::done("SHOW") })
            }
            Command::Ping => {
                Ok(Reply { rows: Box::new(std::iter::once(vec![Value::Int(1)])), ..Reply::done("SELECT 1") })
            }
            Command::Driver(driver_command) => Ok(Reply::done(driver_command.tag())),
            Command::Change(change) => self.change(change).await,
        }
    }

    /// Logged before it is tried, so that the record survives whatever the command does.
    async fn change(&self, change: &Change) -> Result<Reply, PgError> {
        let (user, peer, command) = (&self.user, self.peer, change::redacted(change));
        tracing::info!(target: CHANGES, %user, %peer, %command, "console command");
        let outcome = tokio::select! {
            outcome = change::apply(&self.state, change) => outcome,
            () = self.cancel.notified() => {
                let refusal = PgError::new(SqlState::QUERY_CANCELED, "canceling statement due to user request");
                Err(refusal.with_detail("Only the waiting was cancelled. The command itself stays in force."))
            }
        };
        outcome.inspect_err(|refusal| {
            tracing::warn!(target: CHANGES, %user, %peer, %command, code = %refusal.code.0, "console command failed");
        })
    }
}
