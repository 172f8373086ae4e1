//! The clients that are logged in. Nothing registers here until the relay does.

use std::time::{Instant, SystemTime};

use crate::config::DatabaseName;
use crate::net::Peer;
use crate::tenancy::{TenantName, UserName};
use crate::wire::CancelKey;

#[derive(Default)]
pub(crate) struct Clients {}

pub(crate) struct ClientView {
    pub(crate) id: u64,
    pub(crate) user: UserName,
    pub(crate) database: DatabaseName,
    pub(crate) tenant: Option<TenantName>,
    pub(crate) peer: Peer,
    pub(crate) tls: bool,
    pub(crate) connected: SystemTime,
    pub(crate) last_request: SystemTime,
    pub(crate) application_name: String,
    pub(crate) activity: Activity,
}

pub(crate) enum Activity {
    Idle,
    Waiting { since: Instant },
    Active { pid: i32 },
    Pinned { pid: i32, reason: &'static str },
}

impl Clients {
    pub(crate) fn list(&self) -> Vec<ClientView> {
        Vec::new()
    }

    pub(crate) fn len(&self) -> usize {
        0
    }

    pub(crate) fn kill(&self, _chosen: impl Fn(&ClientView) -> bool) -> usize {
        0
    }

    pub(crate) fn drain(&self) {}

    pub(crate) async fn cancel(&self, _key: &CancelKey) {}
}
