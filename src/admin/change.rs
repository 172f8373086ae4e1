//! The console commands that change something, from PAUSE to TENANT.

use std::sync::Arc;
use std::time::Duration;

use super::command::{Change, ScopeName};
use super::executor::Reply;
use super::reload::{self, ChangeError};
use super::table::{Field, SqlType, Value};
use crate::config::DatabaseName;
use crate::pool::Scope;
use crate::protocol::wire::{PgError, SqlState};
use crate::proxy::state::State;

const POLL: Duration = Duration::from_millis(10);

pub(super) fn fields(change: &Change) -> Result<Vec<Field>, PgError> {
    let Change::Tenant(words) = change else { return Ok(Vec::new()) };
    Ok(super::tenant::columns(words)?.into_iter().map(|name| Field { name, kind: SqlType::Text }).collect())
}

pub(super) async fn apply(state: &Arc<State>, change: &Change) -> Result<Reply, PgError> {
    let pools = &state.pools;
    let mut reply = Reply::done(change.tag());
    match change {
        Change::Pause(target) => pause(state, &scope(state, target)?).await?,
        Change::Resume(target) => pools.resume(&scope(state, target)?),
        Change::Kill(target) => kill(state, &scope(state, target)?),
        Change::KillClient(id) => {
            if state.clients.kill(|client| client.id == *id) == 0 {
                return Err(PgError::new(SqlState::UNDEFINED_OBJECT, format!("no client has the id {id}")));
            }
        }
        Change::Disable(name) => pools.disable(&database(state, name)?, true),
        Change::Enable(name) => pools.disable(&database(state, name)?, false),
        Change::Reconnect(target) => pools.reconnect(&scope(state, target)?),
        Change::WaitClose(target) => {
            let scope = scope(state, target)?;
            while pools.closing(&scope) > 0 {
                tokio::time::sleep(POLL).await;
            }
        }
        Change::Reload => {
            let kept =
                reload::reload(state).await.map_err(|error| unchanged(SqlState::CONFIG_FILE_ERROR, error))?;
            reply.warnings.extend(kept.iter().map(|key| format!("{key} changes only at a restart")));
        }
        Change::Set { key, value } => {
            let outcome = reload::set(state, key.clone(), value.clone()).await;
            outcome.map_err(|error| unchanged(SqlState::INVALID_PARAMETER_VALUE, error))?;
        }
        Change::Shutdown(how) => state.service.shut_down(*how),
        Change::Tenant(words) => {
            let rows = tenant(state.clone(), words.clone()).await?.into_iter();
            reply.rows = Box::new(rows.map(|row| row.into_iter().map(Value::Text).collect()));
        }
    }
    Ok(reply)
}

/// Success tells a script that it may stop PostgreSQL, so a pause that was lifted meanwhile is a failure.
async fn pause(state: &State, scope: &Scope) -> Result<(), PgError> {
    let pools = &state.pools;
    pools.pause(scope);
    let wanted = match scope {
        Scope::All => state.published.config().databases.keys().cloned().map(Scope::Database).collect(),
        one => vec![one.clone()],
    };
    loop {
        let (settled, paused) = (pools.busy(scope) == 0, pools.paused());
        if !wanted.iter().all(|scope| paused.contains(scope)) {
            return Err(PgError::new(
                SqlState::NOT_IN_PREREQUISITE_STATE,
                "RESUME came before the pause took hold",
            ));
        }
        if settled {
            return Ok(());
        }
        tokio::time::sleep(POLL).await;
    }
}

fn kill(state: &State, scope: &Scope) {
    state.pools.pause(scope);
    state.pools.reconnect(scope);
    state.clients.kill(|client| scope.includes(&client.database, client.tenant.as_ref()));
}

/// In a task of its own, so that a lost console connection does not leave a tenant half moved.
async fn tenant(state: Arc<State>, words: Vec<String>) -> Result<Vec<Vec<String>>, PgError> {
    let running = tokio::spawn(async move { super::tenant::console(&state, &words).await });
    let report =
        running.await.map_err(|_| PgError::new(SqlState::INTERNAL_ERROR, "the command was interrupted"))?;
    Ok(report?.rows)
}

fn scope(state: &State, target: &ScopeName) -> Result<Scope, PgError> {
    match target {
        ScopeName::All => Ok(Scope::All),
        ScopeName::Database(name) => database(state, name).map(Scope::Database),
        ScopeName::Tenant(name) => match state.published.directory().tenant(name) {
            Some(tenant) => Ok(Scope::Tenant(tenant.name.clone())),
            None => Err(PgError::new(SqlState::UNDEFINED_OBJECT, format!("there is no tenant {name:?}"))),
        },
    }
}

fn database(state: &State, name: &str) -> Result<DatabaseName, PgError> {
    let found = state.published.config().section_for(name).and(name.parse().ok());
    found
        .ok_or_else(|| PgError::new(SqlState::INVALID_CATALOG_NAME, format!("there is no database {name:?}")))
}

fn unchanged(code: SqlState, error: ChangeError) -> PgError {
    PgError::new(code, error.to_string()).with_detail("The running configuration is unchanged.")
}

/// The command for the log, without any part that could be a password or a key.
pub(super) fn redacted(change: &Change) -> String {
    let is_plain =
        |word: &str| word.len() <= 24 && word.chars().all(|c| c.is_ascii_alphanumeric() || "./_".contains(c));
    let object = match change {
        Change::Pause(target)
        | Change::Resume(target)
        | Change::Kill(target)
        | Change::Reconnect(target)
        | Change::WaitClose(target) => match target {
            ScopeName::All => String::new(),
            ScopeName::Database(name) => name.clone(),
            ScopeName::Tenant(name) => format!("TENANT {name}"),
        },
        Change::KillClient(id) => id.to_string(),
        Change::Disable(name) | Change::Enable(name) => name.clone(),
        Change::Reload => String::new(),
        Change::Set { key, value } => {
            let lower = key.to_ascii_lowercase();
            let is_secret = ["password", "key", "url", "secret"].iter().any(|part| lower.contains(part));
            format!("{key} = {}", if is_plain(value) && !is_secret { value } else { "…" })
        }
        Change::Shutdown(how) => format!("{how:?}"),
        Change::Tenant(words) => words
            .iter()
            .take_while(|word| !word.starts_with('-'))
            .take(3)
            .cloned()
            .collect::<Vec<_>>()
            .join(" "),
    };
    format!("{} {object:.200}", change.tag()).trim_end().to_owned()
}
