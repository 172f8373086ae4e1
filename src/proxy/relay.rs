//! The relay between a client and the servers that it borrows.

use std::sync::Arc;

use super::handshake::Login;
use crate::state::State;
use crate::wire::{Refusal, Severity, SqlState};

pub(crate) async fn run(_state: Arc<State>, mut login: Login) {
    Refusal::new(SqlState::FEATURE_NOT_SUPPORTED, "there is no relay yet").write(Severity::Fatal, &mut login.pending);
    let _ = login.stream.send(&login.pending).await;
}
