//! One tenant's rows in one database: finding, saving, loading, mirroring, fencing and deleting them.
//!
//! [`attribution`] alone decides which rows are a tenant's. The rest works from the [`Footprint`] that results.

mod archive;
mod attribution;
mod change_log;
mod checks;
mod common;
mod fence;
mod footprint;
mod large_objects;
mod load;
mod manifest;
mod mirror;
mod model;
mod order;
mod purge;
mod reader;
mod rehearsal;
mod scope;
mod sequences;
mod size;
mod table;
mod table_lock;
mod throttle;
mod triggers;
mod twins;
mod unfiltered;
mod views;

pub(super) use archive::{Archive, save};
pub(super) use change_log::{
    end_move_sessions, move_session_name, open_gate, remove_change_log, remove_disabled_triggers,
};
pub(super) use checks::{ensure_deletable, ensure_movable};
pub(super) use fence::{fenced_copy, has_fence, lift_fence, raise_fence};
pub(super) use footprint::Footprint;
pub(super) use load::{CommonRows, Existing, load};
pub(super) use manifest::Manifest;
pub(super) use mirror::{Estimate, Mirror, Round};
pub(super) use model::ModelCache;
pub(super) use purge::{Removal, purge};
pub(super) use rehearsal::rehearse_deletion;
pub(super) use scope::{Extent, SchemaChange, Scope};
pub(crate) use size::Size;
pub(super) use size::{SharedRowCounts, own_size};
pub(super) use twins::ensure_twins;
