//! Replacing the configuration of a running pooler, wholly or not at all.

use std::sync::Arc;

use crate::admin::logs;
use crate::catalog;
use crate::config::{Config, ConfigError, Reloaded};
use crate::proxy::auth::SetupError;
use crate::proxy::state::State;

#[derive(Debug, thiserror::Error)]
pub(crate) enum ChangeError {
    #[error(transparent)]
    Config(#[from] ConfigError),
    #[error(transparent)]
    Auth(#[from] SetupError),
    #[error("the change was interrupted")]
    Interrupted(#[from] tokio::task::JoinError),
}

/// Applies the file. Returns the keys that differ in it and cannot change without a restart.
pub(crate) async fn reload(state: &Arc<State>) -> Result<Vec<&'static str>, ChangeError> {
    let state = state.clone();
    // Reading a large file must not stall queries.
    let reloading = tokio::task::spawn_blocking(move || {
        let _turn = state.service.changing.lock();
        let outcome = reload_now(&state);
        state.service.note_reload(outcome.is_ok());
        match &outcome {
            Ok(keys) if keys.is_empty() => tracing::info!("reloaded the configuration"),
            Ok(keys) => tracing::warn!(needs_restart = %keys.join(", "), "reloaded all but some keys"),
            Err(error) => tracing::error!(%error, "the reload failed; the old configuration stays"),
        }
        outcome
    });
    reloading.await?
}

/// Changes one key until the next reload.
pub(crate) async fn set(state: &Arc<State>, key: String, value: String) -> Result<(), ChangeError> {
    let state = state.clone();
    let setting = tokio::task::spawn_blocking(move || {
        let _turn = state.service.changing.lock();
        apply(&state, state.published.config().with_setting(&key, &value)?)
    });
    setting.await?
}

fn reload_now(state: &State) -> Result<Vec<&'static str>, ChangeError> {
    let Reloaded { config, needs_restart } = state.published.config().reload()?;
    apply(state, config).map(|()| needs_restart)
}

fn apply(state: &State, config: Config) -> Result<(), ChangeError> {
    // The one step that can fail comes first.
    state.auth.reload(&config)?;
    logs::set_level(config.log_level);
    catalog::apply_config(&state.catalog, Arc::new(config));
    Ok(())
}
