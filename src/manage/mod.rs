//! Work on tenants' data and set-up.

pub(crate) mod adopt;
pub(crate) mod audit;
pub(crate) mod import;
pub(crate) mod lifecycle;
pub(crate) mod migrate;
