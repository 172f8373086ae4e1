//! Migrations of one place: applying them, the record of them, and their part in adding and moving a tenant.
//!
//! There are two records. The place's own database has the one that makes a file run exactly once. The catalog has
//! a copy, so that a plan needs no connection to any place.

mod apply;
mod catch_up;
mod file;
mod moving;
mod place;
mod record;
mod retry;
mod session;

pub(in crate::manage) use self::apply::apply;
pub(super) use self::catch_up::prepare_add;
pub(in crate::manage) use self::catch_up::resume_migrated;
pub(in crate::manage) use self::file::{MigrationFile, checksum};
pub(super) use self::moving::{check_move, prepare_move};
pub(in crate::manage) use self::place::{Kind, Place};
pub(in crate::manage) use self::record::{Missing, Record, State};
pub(in crate::manage) use self::retry::{Failure, LockPolicy};
pub(super) use self::session::forget_schema;
pub(in crate::manage) use self::session::{Session, Tables};
