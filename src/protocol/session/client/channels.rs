//! The channels that a client listens on. No server listens for it between its transactions.
//!
//! A server runs LISTEN and UNLISTEN, so that commits and savepoints work as ever, and the probe then takes over
//! what it listens on. For a transaction that could notice them, the server is first lent the client's channels.

use foldhash::HashMap;

use crate::protocol::session::rules::Channel;

pub const MAX_CHANNELS: usize = 10_000;

#[derive(Default)]
pub struct Channels {
    /// Each with its place in the order in which they were added.
    names: HashMap<Channel, u64>,
    serial: u64,
    change: ChannelChange,
}

/// What the relay has yet to pass on to the listening connection.
#[derive(Default)]
pub struct ChannelChange {
    pub added: Vec<Channel>,
    pub removed: Vec<Channel>,
    /// The client may have notified, and then hears that before its ReadyForQuery.
    pub has_notified: bool,
}

impl Channels {
    pub fn is_empty(&self) -> bool {
        self.names.is_empty()
    }

    pub fn all(&self) -> Vec<Channel> {
        let mut names: Vec<_> = self.names.iter().collect();
        names.sort_by_key(|name| name.1);
        names.into_iter().map(|name| name.0.clone()).collect()
    }

    pub fn take_change(&mut self) -> ChannelChange {
        self.change.added.retain(|name| self.names.contains_key(name));
        self.change.removed.retain(|name| !self.names.contains_key(name));
        std::mem::take(&mut self.change)
    }

    pub(in crate::protocol::session) fn get(&self, name: &[u8]) -> Option<&Channel> {
        self.names.get_key_value(name).map(|entry| entry.0)
    }

    pub(in crate::protocol::session) fn len(&self) -> usize {
        self.names.len()
    }

    pub(in crate::protocol::session) fn note_notify(&mut self) {
        self.change.has_notified = true;
    }

    /// A server that was `lent` some of them listens on those `found`.
    pub(in crate::protocol::session) fn update(&mut self, lent: &[Channel], found: &[Channel]) {
        let kept: foldhash::HashSet<&Channel> = found.iter().collect();
        let lost = lent.iter().filter(|name| !kept.contains(name) && self.names.remove(*name).is_some());
        self.change.removed.extend(lost.cloned());
        for name in found {
            self.serial += 1;
            self.names.entry(name.clone()).or_insert_with(|| {
                self.change.added.push(name.clone());
                self.serial
            });
        }
    }

    pub(in crate::protocol::session) fn clear(&mut self) {
        self.change.removed.extend(self.names.drain().map(|entry| entry.0));
    }
}
