//! The latest model of each database in use, and the requests to check it that [`super::watcher`] serves.

mod database;
mod login_stamp;
mod occupancy;
mod reading;
mod registry;

pub(super) use database::{DatabaseSchema, SchemaView};
pub(super) use reading::{Failure, Reading, Requirement, SchemaKey};
pub(super) use registry::Schemas;
