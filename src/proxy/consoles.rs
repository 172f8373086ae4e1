//! The open console connections, by their cancel keys.

use std::collections::HashMap;
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::config::tenancy::UserName;
use crate::protocol::wire::{CancelKey, PgError, SqlState};

/// For each user, so that a monitor that leaks connections cannot lock an admin out.
const MAX_CONSOLES: usize = 256;

#[derive(Default)]
pub(crate) struct Consoles(Mutex<HashMap<CancelKey, Console>>);

struct Console {
    user: UserName,
    cancel: Arc<Notify>,
}

impl Consoles {
    /// Ends the wait of a command, such as PAUSE, if `key` is a console's, and tells whether it is.
    pub(crate) fn cancel(&self, key: &CancelKey) -> bool {
        self.0.lock().get(key).inspect(|console| console.cancel.notify_waiters()).is_some()
    }

    pub(crate) fn open(&self, user: UserName, cancel: Arc<Notify>) -> Result<CancelKey, PgError> {
        let mut open = self.0.lock();
        if open.values().filter(|other| other.user == user).count() >= MAX_CONSOLES {
            let message = format!("a user may have at most {MAX_CONSOLES} console connections");
            return Err(PgError::new(SqlState::TOO_MANY_CONNECTIONS, message));
        }
        let secret = Bytes::copy_from_slice(&rand::random::<[u8; 4]>());
        let key = CancelKey { pid: rand::random_range(1..=i32::MAX), secret };
        open.insert(key.clone(), Console { user, cancel });
        Ok(key)
    }

    pub(crate) fn close(&self, key: &CancelKey) {
        self.0.lock().remove(key);
    }
}
