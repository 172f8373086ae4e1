//! What statements that differ only in their constants have in common.

use std::cell::RefCell;
use std::sync::Arc;

use parking_lot::Mutex;

use super::recent::{Recent, hash};
use crate::protocol::model::Reach;
use crate::protocol::statement::{Dialect, Summary, display, normalise};

/// How much of a statement a template covers.
pub(super) const MAX_TEMPLATE: usize = 16 * 1024;
/// How much of it is kept for people to read, in bytes.
const MAX_SHOWN: usize = 1024;

#[derive(Debug)]
pub struct Template {
    /// The start of the normalised text, with `?` for every constant.
    pub text: Arc<str>,
    pub fingerprint: u64,
    pub summary: Summary,
    normalised: Box<[u8]>,
    pub(super) reach: KnownReach,
}

/// A reach, and a digest of the snapshot and the viewer that it holds for.
#[derive(Debug, Default)]
pub(super) struct KnownReach(Mutex<Option<(u64, Reach)>>);

impl KnownReach {
    pub(super) fn get(&self, digest: u64) -> Option<Reach> {
        self.0.lock().as_ref().filter(|known| known.0 == digest).map(|known| known.1.clone())
    }

    pub(super) fn set(&self, digest: u64, reach: &Reach) {
        *self.0.lock() = Some((digest, reach.clone()));
    }
}

thread_local! {
    static TEMPLATES: RefCell<(Recent<Template>, Vec<u8>)> = RefCell::default();
}

impl Template {
    pub(super) fn of(statement: &[u8], dialect: Dialect) -> Arc<Self> {
        TEMPLATES.with_borrow_mut(|(templates, normalised)| {
            normalised.clear();
            normalise(&statement[..statement.len().min(MAX_TEMPLATE)], dialect, normalised);
            let fingerprint = hash(&normalised[..]);
            let make = || {
                let text = display(&normalised[..normalised.len().min(MAX_SHOWN)]);
                Arc::new(Self {
                    summary: Summary::of(&text),
                    text: text.into(),
                    fingerprint,
                    normalised: normalised[..].into(),
                    reach: KnownReach::default(),
                })
            };
            templates.get((fingerprint, normalised.len()), |known| *known.normalised == **normalised, make)
        })
    }
}
