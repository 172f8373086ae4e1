//! Which database a model is of, what a check of it can yield, and what a route needs of that.

use std::sync::Arc;

use super::occupancy::{Address, Occupancy};
use crate::config::{DatabaseName, Host};
use crate::pool::spec::Site;
use crate::protocol::model::Model;
use crate::protocol::wire::PgError;

#[derive(Clone, PartialEq, Eq, Hash)]
pub(in crate::pool) struct SchemaKey {
    pub name: DatabaseName,
    pub site: Site,
    /// Of the primary.
    pub hosts: Vec<Host>,
    pub database: String,
}

impl SchemaKey {
    pub(super) fn address(&self) -> Address {
        (self.name.clone(), self.hosts.clone(), self.database.clone())
    }
}

/// Why a check failed, in words that a client may see.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub(in crate::pool) enum Failure {
    #[error("its server cannot be reached")]
    Unreachable,
    #[error("PostgreSQL allows no connection to read it with")]
    NoRoom,
    #[error("the pooler has no password to read it with")]
    NoLogin,
    #[error("{0}")]
    Refused(PgError),
    #[error("a query of the system catalogs failed")]
    Query,
    #[error("it has too many objects")]
    TooLarge,
}

/// A model, and what it was made for.
#[derive(Clone)]
pub(in crate::pool) struct Reading {
    pub model: Arc<Model>,
    pub generation: u64,
    pub occupancy: Arc<Occupancy>,
    pub serves_tenants: bool,
}

/// What a route needs of the model before it may have a server.
#[derive(Clone, Copy)]
pub(in crate::pool) struct Requirement {
    pub serves_tenants: bool,
    /// The policy must be that of this version of the configuration, or of a later one.
    pub version: u64,
}
