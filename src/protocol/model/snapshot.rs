//! The model of a database as it is handed to the sessions of one role.

use std::sync::Arc;

use super::Model;
#[cfg(any(test, feature = "fuzzing"))]
use super::{Catalog, Policy};

pub struct Snapshot {
    pub model: Arc<Model>,
    /// The role that sessions of these servers start as.
    pub role: Box<str>,
    /// Unique in the process for each reading. 0 if the database has not been read.
    pub generation: u64,
    /// False while the database may have changed since. Every statement is then suspect.
    pub is_current: bool,
}

#[cfg(any(test, feature = "fuzzing"))]
impl Snapshot {
    /// That of a database with nothing in it.
    pub fn empty(tenant_setting: &str) -> Self {
        let policy = Policy { tenant_setting: tenant_setting.into(), ..Policy::default() };
        let model = Model::new(&Catalog { is_complete: true, ..Catalog::default() }, &policy);
        Self { model: model.into(), role: "app".into(), generation: 1, is_current: true }
    }
}
