//! What operators use: logs, HTTP, reload, and the console, which is the database `landlord` or `pgbouncer`.

mod change;
pub(crate) mod command;
mod executor;
pub(crate) mod http;
pub(crate) mod logs;
mod protocol;
pub(crate) mod reload;
pub(crate) mod sampling;
mod table;
mod tenant;
mod top;
mod views;
pub(crate) mod words;

use std::sync::Arc;

use tokio::sync::Notify;

use self::executor::Executor;
use self::protocol::Connection;
use crate::protocol::wire::{Severity, to_client};
use crate::proxy::handshake::{Admission, Login};
use crate::proxy::state::State;
use crate::util::VERSION;

/// The ParameterStatus values that drivers require at login.
const PARAMETERS: [(&str, &str); 6] = [
    ("client_encoding", "UTF8"),
    ("server_encoding", "UTF8"),
    ("DateStyle", "ISO"),
    ("TimeZone", "UTC"),
    ("integer_datetimes", "on"),
    ("standard_conforming_strings", "on"),
];

/// Drivers choose their SQL by this number, and several refuse one as low as Landlord's own version.
const PG_VERSION: &str = "15.0";

/// Greets a console client and answers it until it leaves.
pub(crate) async fn serve(state: Arc<State>, login: Login) {
    let Login { mut stream, peer, mut pending, early, admission: Admission { user, .. } } = login;
    let cancel = Arc::new(Notify::new());
    let key = match state.consoles.open(user.name.clone(), cancel.clone()) {
        Ok(key) => key,
        Err(refusal) => {
            refusal.write(Severity::Fatal, &mut pending);
            let _ = stream.send(&pending).await;
            return;
        }
    };
    to_client::parameter_status(&mut pending, "server_version", format!("{PG_VERSION} (Landlord {VERSION})"));
    for (name, value) in PARAMETERS {
        to_client::parameter_status(&mut pending, name, value);
    }
    to_client::backend_key(&mut pending, &key);
    let executor = Executor { state: state.clone(), user: user.name.clone(), peer, cancel };
    Connection::new(stream, early, pending, executor).run().await;
    state.consoles.close(&key);
}
