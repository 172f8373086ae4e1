//! What the pooler tells about itself: usage by tenant, logs, metrics and the status page.

mod histogram;
pub(crate) mod logs;
mod meter;

pub(crate) use logs::with_causes;
#[allow(unused_imports)]
pub(crate) use meter::{Account, Meter, Tally, Totals, Usage};
