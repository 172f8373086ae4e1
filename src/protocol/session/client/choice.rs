//! The tenant that a service login has chosen for its session.

use crate::protocol::session::transaction::Intended;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(in crate::protocol::session) enum Choice {
    Nobody,
    Tenant(Box<str>),
    /// The latest choice was refused, so nothing runs until another succeeds.
    Refused,
}

impl Choice {
    pub fn id(&self) -> Option<&str> {
        if let Self::Tenant(id) = self { Some(id) } else { None }
    }

    /// What it means for a transaction on a server that is set up for the tenant with this id.
    pub fn intended(&self, servers_id: &str) -> Intended {
        match self {
            Self::Tenant(id) if **id == *servers_id => Intended::ServersTenant,
            Self::Tenant(_) => Intended::AnotherTenant,
            Self::Nobody => Intended::Nobody,
            Self::Refused => Intended::Refused,
        }
    }
}
