//! Slows the guessing of passwords without ever refusing the right one.
//!
//! Failures count per source address and user together, so a guesser elsewhere costs the real user nothing.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::postgres::net::Peer;

/// Failures that cost nothing: typing slips, and the empty password that some clients try first.
const FREE_FAILURES: u32 = 5;
const FIRST_DELAY: Duration = Duration::from_millis(100);
const LONGEST_DELAY: Duration = Duration::from_secs(1);
/// A count is forgotten between one and two of these after its last failure.
const GENERATION: Duration = Duration::from_secs(300);
const MAX_PER_GENERATION: usize = 50_000;
const UNKNOWN_NAME_MEMORY: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(crate) struct Throttle {
    hasher: RandomState,
    /// When an address last tried a name that the directory lacked, by a hash of the address that is short
    /// enough to bound the memory.
    unknown_names: Mutex<HashMap<u16, Instant>>,
    counts: Mutex<Counts>,
}

/// Two generations, so that old counts go in one step and memory is bounded.
#[derive(Default)]
struct Counts {
    current: HashMap<u64, u32>,
    previous: HashMap<u64, u32>,
    since: Option<Instant>,
}

impl Throttle {
    pub(crate) fn note_unknown_name(&self, peer: Peer) {
        self.unknown_names.lock().insert(self.short_hash(peer), Instant::now());
    }

    pub(crate) fn has_tried_unknown_name(&self, peer: Peer) -> bool {
        let tried = self.unknown_names.lock().get(&self.short_hash(peer)).copied();
        tried.is_some_and(|at| at.elapsed() < UNKNOWN_NAME_MEMORY)
    }

    fn short_hash(&self, peer: Peer) -> u16 {
        self.hasher.hash_one(peer.ip().map(subscriber)) as u16
    }

    /// Counts a verdict, and says how long to withhold it.
    ///
    /// A success waits as a failure does, or a guesser would take silence for a no and hang up.
    pub(super) fn record(&self, peer: Peer, user: &str, succeeded: bool, now: Instant) -> Duration {
        let key = self.hasher.hash_one((peer.ip().map(subscriber), user));
        let mut counts = self.counts.lock();
        let age = now.saturating_duration_since(*counts.since.get_or_insert(now));
        if age >= GENERATION || counts.current.len() >= MAX_PER_GENERATION {
            let current = std::mem::take(&mut counts.current);
            counts.previous = if age < 2 * GENERATION { current } else { HashMap::new() };
            counts.since = Some(now);
        }
        let failures = counts.current.remove(&key).or_else(|| counts.previous.remove(&key)).unwrap_or(0);
        if !succeeded {
            counts.current.insert(key, failures.saturating_add(1));
        }
        match failures.checked_sub(FREE_FAILURES) {
            Some(excess) => LONGEST_DELAY.min(FIRST_DELAY * (1 << excess.min(10))),
            None => Duration::ZERO,
        }
    }
}

/// One subscriber commonly holds a whole IPv6 /64.
fn subscriber(address: IpAddr) -> IpAddr {
    match address {
        IpAddr::V4(_) => address,
        IpAddr::V6(v6) => IpAddr::V6((v6.to_bits() >> 64 << 64).into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn from(address: &str) -> Peer {
        Peer::Tcp(address.parse().unwrap())
    }

    #[test]
    fn delays_grow_to_a_ceiling_for_one_address_and_user_only() {
        let (throttle, now, guesser) = (Throttle::default(), Instant::now(), from("[2001:db8::1]:1"));
        let delays: Vec<_> =
            (0..11).map(|_| throttle.record(guesser, "ann", false, now).as_millis()).collect();
        assert_eq!(delays, [0, 0, 0, 0, 0, 100, 200, 400, 800, 1000, 1000]);
        assert_eq!(throttle.record(from("[2001:db8::2]:2"), "ann", false, now), LONGEST_DELAY);
        assert_eq!(throttle.record(from("192.0.2.1:1"), "ann", true, now), Duration::ZERO);
        assert_eq!(throttle.record(guesser, "bob", true, now), Duration::ZERO);
    }

    #[test]
    fn a_success_or_a_quiet_spell_clears_the_count() {
        for (succeeded, later) in [(true, Duration::ZERO), (false, 2 * GENERATION)] {
            let (throttle, now) = (Throttle::default(), Instant::now());
            for _ in 0..20 {
                throttle.record(Peer::Unix, "ann", false, now);
            }
            assert_eq!(throttle.record(Peer::Unix, "ann", succeeded, now), LONGEST_DELAY);
            assert_eq!(throttle.record(Peer::Unix, "ann", true, now + later), Duration::ZERO);
        }
    }

    #[test]
    fn endless_names_take_bounded_memory() {
        let (throttle, now) = (Throttle::default(), Instant::now());
        for name in 0..2 * MAX_PER_GENERATION + 10 {
            throttle.record(Peer::Unix, &name.to_string(), false, now);
        }
        let counts = throttle.counts.lock();
        assert!(counts.current.len() + counts.previous.len() <= 2 * MAX_PER_GENERATION);
    }
}
