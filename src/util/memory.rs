//! Accounts for memory that clients make the process hold: a budget for all, and a share of it for each.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use foldhash::HashMap;
use parking_lot::Mutex;

/// In bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MemoryLimits {
    pub total: usize,
    pub share: usize,
}

/// Whose share it is.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Owner {
    /// By its id.
    Tenant(Box<str>),
    /// A login, for as long as it has no tenant.
    User(Box<str>),
}

#[derive(Debug)]
pub struct Memory {
    used: AtomicUsize,
    total: AtomicUsize,
    share: AtomicUsize,
    shares: Mutex<HashMap<Owner, Weak<Share>>>,
}

#[derive(Debug)]
pub struct Share {
    used: AtomicUsize,
    owner: Owner,
    memory: Arc<Memory>,
}

/// Bytes that count against a share until this is dropped.
#[derive(Debug)]
pub struct Charge {
    bytes: usize,
    share: Arc<Share>,
}

impl Memory {
    pub fn new(limits: MemoryLimits) -> Arc<Self> {
        let (total, share) = (limits.total.into(), limits.share.into());
        Arc::new(Self { used: 0.into(), total, share, shares: Mutex::default() })
    }

    pub fn set_limits(&self, limits: MemoryLimits) {
        self.total.store(limits.total, Relaxed);
        self.share.store(limits.share, Relaxed);
    }

    pub fn used(&self) -> usize {
        self.used.load(Relaxed)
    }

    /// False if no share can be overdrawn, which is cheaper to tell than whether one is.
    pub fn may_be_overdrawn(&self) -> bool {
        self.used() > self.share.load(Relaxed)
    }

    pub fn share(self: &Arc<Self>, owner: Owner) -> Arc<Share> {
        let mut shares = self.shares.lock();
        shares.get(&owner).and_then(Weak::upgrade).unwrap_or_else(|| {
            let share = Arc::new(Share { used: 0.into(), owner: owner.clone(), memory: self.clone() });
            shares.insert(owner, Arc::downgrade(&share));
            share
        })
    }
}

impl Share {
    /// That of the tenant with this id, or itself for the empty id.
    pub fn or_tenants(self: &Arc<Self>, id: &str) -> Arc<Self> {
        if id.is_empty() { self.clone() } else { self.memory.share(Owner::Tenant(id.into())) }
    }

    pub fn limit(&self) -> usize {
        self.memory.share.load(Relaxed)
    }

    pub fn has_room(&self, bytes: usize) -> bool {
        self.used.load(Relaxed) + bytes <= self.limit()
            && self.memory.used() + bytes <= self.memory.total.load(Relaxed)
    }

    pub fn is_overdrawn(&self) -> bool {
        self.used.load(Relaxed) > self.limit()
    }

    /// Counts bytes that are held already, whether there is room or not.
    pub fn charge(self: &Arc<Self>, bytes: usize) -> Charge {
        let mut charge = Charge { bytes: 0, share: self.clone() };
        charge.resize(bytes);
        charge
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        let mut shares = self.memory.shares.lock();
        if shares.get(&self.owner).is_some_and(|share| share.strong_count() == 0) {
            shares.remove(&self.owner);
        }
    }
}

impl Charge {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn share(&self) -> &Arc<Share> {
        &self.share
    }

    pub fn resize(&mut self, bytes: usize) {
        // Wrapping makes one addition do for both directions.
        let change = bytes.wrapping_sub(std::mem::replace(&mut self.bytes, bytes));
        self.share.used.fetch_add(change, Relaxed);
        self.share.memory.used.fetch_add(change, Relaxed);
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.resize(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_share_and_the_total_each_bound_what_is_held() {
        let memory = Memory::new(MemoryLimits { total: 150, share: 100 });
        let share = |id: &str| memory.share(Owner::Tenant(id.into()));
        let mut first = share("1").charge(90);
        assert_eq!([10, 11].map(|bytes| share("1").has_room(bytes)), [true, false]);
        assert_eq!([60, 61].map(|bytes| share("2").has_room(bytes)), [true, false]);
        first.resize(101);
        assert!(share("1").is_overdrawn() && !share("2").is_overdrawn());
        drop(first);
        assert_eq!((memory.used(), memory.shares.lock().len()), (0, 0));
    }
}
