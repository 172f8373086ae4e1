//! A table of the values that keep coming, by hash.

use std::sync::Arc;

use foldhash::HashMap;

/// How many values, and how many bytes of them, each half holds.
const MAX_COUNT: usize = 4096;
const MAX_BYTES: usize = 4 * 1024 * 1024;

/// When the newer half is full the older is dropped.
pub(super) struct Recent<T> {
    newer: HashMap<u64, Arc<T>>,
    older: HashMap<u64, Arc<T>>,
    bytes: usize,
}

impl<T> Default for Recent<T> {
    fn default() -> Self {
        Self { newer: HashMap::default(), older: HashMap::default(), bytes: 0 }
    }
}

impl<T> Recent<T> {
    /// The hash only finds a value, and `fits` decides whether it is the one.
    pub(super) fn get(
        &mut self,
        (hash, size): (u64, usize),
        fits: impl Fn(&T) -> bool,
        make: impl FnOnce() -> Arc<T>,
    ) -> Arc<T> {
        if let Some(value) = self.newer.get(&hash).filter(|value| fits(value)) {
            return value.clone();
        }
        let value = self.older.remove(&hash).filter(|value| fits(value)).unwrap_or_else(make);
        if self.newer.len() >= MAX_COUNT || self.bytes >= MAX_BYTES {
            std::mem::swap(&mut self.newer, &mut self.older);
            self.newer.clear();
            self.bytes = 0;
        }
        self.bytes += size;
        self.newer.insert(hash, value.clone());
        value
    }
}

pub(super) fn hash(value: &(impl std::hash::Hash + ?Sized)) -> u64 {
    use std::hash::BuildHasher;
    static HASHER: std::sync::LazyLock<foldhash::quality::RandomState> =
        std::sync::LazyLock::new(Default::default);
    HASHER.hash_one(value)
}
