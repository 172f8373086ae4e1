//! The admin console: the database `landlord`, also called `pgbouncer`.

mod change;
mod command;
mod operator;
mod protocol;
mod table;
mod views;
mod words;

use std::collections::HashMap;
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::Notify;

use self::operator::Operator;
use self::protocol::Conversation;
use crate::proxy::handshake::Login;
use crate::service::VERSION;
use crate::state::State;
use crate::wire::{CancelKey, Refusal, Severity, SqlState, to_client};

/// For each user, so that a monitor that leaks connections cannot lock an admin out.
const MAX_CONSOLES: usize = 256;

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

/// The open console connections, by their cancel keys.
#[derive(Default)]
pub(crate) struct Consoles(Mutex<HashMap<CancelKey, Console>>);

struct Console {
    user: crate::tenancy::UserName,
    cancel: Arc<Notify>,
}

impl Consoles {
    /// Ends the wait of a command, such as PAUSE, if `key` is a console's.
    pub(crate) fn cancel(&self, key: &CancelKey) {
        if let Some(console) = self.0.lock().get(key) {
            console.cancel.notify_waiters();
        }
    }

    fn open(&self, console: Console) -> Result<CancelKey, Refusal> {
        let mut open = self.0.lock();
        if open.values().filter(|other| other.user == console.user).count() >= MAX_CONSOLES {
            let message = format!("a user may have at most {MAX_CONSOLES} console connections");
            return Err(Refusal::new(SqlState::TOO_MANY_CONNECTIONS, message));
        }
        let secret = Bytes::copy_from_slice(&rand::random::<[u8; 4]>());
        let key = CancelKey { pid: rand::random_range(1..=i32::MAX), secret };
        open.insert(key.clone(), console);
        Ok(key)
    }
}

/// Greets a console client and answers it until it leaves.
pub(crate) async fn serve(state: Arc<State>, login: Login) {
    let Login { mut stream, peer, mut pending, early, user, .. } = login;
    let cancel = Arc::new(Notify::new());
    let key = match state.consoles.open(Console { user: user.name.clone(), cancel: cancel.clone() }) {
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
    state.consoles.0.lock().remove(&key);
}
