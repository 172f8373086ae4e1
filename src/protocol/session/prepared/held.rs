//! The texts that clients have prepared. The process keeps one copy of each, and charges it once.

use std::sync::{Arc, LazyLock, Weak};

use foldhash::HashMap;
use parking_lot::Mutex;

use crate::protocol::session::text::Text;
use crate::util::memory::{Charge, Share};

static HELD: LazyLock<Mutex<HashMap<u64, Weak<Held>>>> = LazyLock::new(Mutex::default);

/// A text that at least one client has a name for. It counts against the share of the first.
pub(super) struct Held {
    pub text: Arc<Text>,
    _charge: Charge,
}

impl Held {
    pub fn find(text: &Arc<Text>) -> Option<Arc<Self>> {
        let found = HELD.lock().get(&text.hash).and_then(Weak::upgrade);
        found.filter(|held| held.text.is_same(text) && held.text.analysis.dialect == text.analysis.dialect)
    }

    pub fn new(text: &Arc<Text>, share: &Arc<Share>) -> Arc<Self> {
        Self::find(text).unwrap_or_else(|| {
            let held = Arc::new(Self { text: text.clone(), _charge: share.charge(text.footprint()) });
            HELD.lock().insert(text.hash, Arc::downgrade(&held));
            held
        })
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        let mut all = HELD.lock();
        if all.get(&self.text.hash).is_some_and(|held| held.strong_count() == 0) {
            all.remove(&self.text.hash);
        }
    }
}
