//! What the pooler tells about itself: usage by tenant, logs, metrics and the status page.

mod histogram;
pub(crate) mod logs;

pub(crate) use logs::with_causes;
