//! Usage by database and tenant.

pub(crate) mod histogram;
mod meter;
pub(crate) mod recent;
pub(crate) mod statements;

pub(crate) use meter::{Account, Meter, Tally, Totals};
pub(crate) use recent::{Ranked, Recent};
pub(crate) use statements::{StatementUse, Statements};
