//! Tenants, tiers and users, and the directory that resolves a login.

mod directory;
mod limits;
mod names;
mod tenant;
#[cfg(test)]
mod tests;
mod user;

pub(crate) use self::directory::Directory;
pub(crate) use self::limits::{Limits, OnRate};
pub(crate) use self::names::{TenantId, TenantName, TierName, UserName};
pub(crate) use self::tenant::{Placement, Status, Tenant, Tier};
pub(crate) use self::user::{
    Access, ConsoleRights, Direct, Membership, User, is_md5_hash, is_scram_verifier,
};
