//! The admin console: the database `landlord`, also called `pgbouncer`.

mod change;
mod command;
mod operator;
mod protocol;
mod table;
mod views;
mod words;

use std::sync::Arc;

use tokio::sync::Notify;

use self::operator::Operator;
use self::protocol::Conversation;
use crate::proxy::handshake::Login;
use crate::service::VERSION;
use crate::state::State;
use crate::wire::{Severity, to_client};

/// What drivers need to hear before they send anything.
const PARAMETERS: [(&str, &str); 6] = [
    ("client_encoding", "UTF8"),
    ("server_encoding", "UTF8"),
    ("DateStyle", "ISO"),
    ("TimeZone", "UTC"),
    ("integer_datetimes", "on"),
    ("standard_conforming_strings", "on"),
];

/// Drivers pick their dialect by the number, and several refuse one as low as Landlord's own.
const DIALECT: &str = "15.0";

/// Greets a console client and answers it until it leaves.
pub(crate) async fn serve(state: Arc<State>, login: Login) {
    let Login { mut stream, peer, mut pending, early, user, .. } = login;
    let cancel = Arc::new(Notify::new());
    let key = match state.consoles.open(user.name.clone(), cancel.clone()) {
        Ok(key) => key,
        Err(refusal) => {
            refusal.write(Severity::Fatal, &mut pending);
            let _ = stream.send(&pending).await;
            return;
        }
    };
    to_client::parameter_status(&mut pending, "server_version", format!("{DIALECT} (Landlord {VERSION})"));
    for (name, value) in PARAMETERS {
        to_client::parameter_status(&mut pending, name, value);
    }
    to_client::backend_key(&mut pending, &key);
    let operator = Operator { state: state.clone(), user: user.name.clone(), peer, cancel };
    Conversation::new(stream, early, pending, operator).run().await;
    state.consoles.close(&key);
}
