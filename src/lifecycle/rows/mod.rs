//! One tenant's rows in one database: finding, saving, loading, fencing and deleting them.

mod archive;
mod fence;
mod footprint;
mod load;
mod order;
mod purge;
mod sequences;
mod size;

pub(super) use archive::{Archive, Section, save};
pub(super) use fence::{is_fenced, lift_fence, raise_fence};
pub(super) use footprint::{Extent, Footprint, Scope};
pub(super) use load::{Existing, load};
pub(super) use purge::purge;
pub(crate) use size::Size;
pub(super) use size::{Census, own_size};
