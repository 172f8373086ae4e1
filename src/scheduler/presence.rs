//! Which tenants may ask for a server at any moment, so that a lone one need leave none free.

use std::collections::hash_map::Entry;

use foldhash::HashMap;

use super::{FlowId, LINGER, Nanos};

#[derive(Default)]
pub(crate) struct Presence {
    /// How many clients each flow has connected.
    connected: HashMap<FlowId, usize>,
    /// The last three flows that asked for a server, the latest first. A service login's tenants have no clients.
    asked: [Option<(FlowId, Nanos)>; 3],
}

impl Presence {
    pub(crate) fn connect(&mut self, id: FlowId) {
        *self.connected.entry(id).or_default() += 1;
    }

    pub(crate) fn disconnect(&mut self, id: FlowId) {
        if let Entry::Occupied(mut clients) = self.connected.entry(id) {
            *clients.get_mut() -= 1;
            if *clients.get() == 0 {
                clients.remove();
            }
        }
    }

    pub(crate) fn note_request(&mut self, now: Nanos, id: FlowId) {
        let place = self.asked.iter().position(|asked| asked.is_some_and(|(flow, _)| flow == id));
        self.asked[..=place.unwrap_or(2)].rotate_right(1);
        self.asked[0] = Some((id, now));
    }

    /// How many flows there are beside this one. It is exact up to two.
    pub(super) fn others(&self, now: Nanos, id: FlowId) -> usize {
        let only_asked = |&&(flow, at): &&(FlowId, Nanos)| {
            flow != id && now.saturating_sub(at) < LINGER && !self.connected.contains_key(&flow)
        };
        self.connected.len() - usize::from(self.connected.contains_key(&id))
            + self.asked.iter().flatten().filter(only_asked).count()
    }
}
