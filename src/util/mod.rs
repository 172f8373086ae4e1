//! Small helpers that any layer may use.

mod blocking;
mod control;
pub(crate) mod memory;

use std::error::Error;

pub(crate) use blocking::{run_blocking, run_blocking_limited};
pub(crate) use control::{Control, Counted, Counter, Shutdown};

pub(crate) const VERSION: &str = env!("CARGO_PKG_VERSION");

/// An error's message followed by those of its causes, where they add something.
pub(crate) fn with_causes(error: &(dyn Error + 'static)) -> String {
    let mut text = error.to_string();
    for cause in std::iter::successors(error.source(), |&cause| cause.source()) {
        let cause = cause.to_string();
        if !text.contains(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    text
}
