//! The places that hold tenants' tables.

use crate::config::Database;
use crate::config::tenancy::Placement;
use crate::manage::lifecycle::inspect::describe;

pub(super) fn name(database: &Database, placement: &Placement) -> String {
    format!("{}, {}", database.name, describe(&Placement { role: None, ..placement.clone() }))
}
