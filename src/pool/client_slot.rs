//! A connected client's place among its tenant's, and in its pools.

use std::sync::{Arc, Weak};

use super::principal::Principal;
use super::server_pool::Pool;
use crate::scheduler::FlowId;
use crate::util::Counted;

/// Counts a client against its tenant's `max_clients`, and has its pools keep a server free, until it is dropped.
pub(crate) struct ClientSlot {
    _place: Counted,
    flow: FlowId,
    /// Weak, so that a pool which the tenant has left can be dropped.
    pools: Box<[Weak<Pool>]>,
}

impl ClientSlot {
    /// `None` if the principal has `max_clients` already.
    pub(super) fn new<'a>(
        principal: &Principal,
        max_clients: usize,
        pools: impl Iterator<Item = &'a Arc<Pool>>,
    ) -> Option<Self> {
        let _place = principal.clients.enter_below(max_clients)?;
        let connect = |pool: &Arc<Pool>| {
            pool.lock().admission.scheduler.presence.connect(principal.flow);
            Arc::downgrade(pool)
        };
        let pools = pools.filter(|_| principal.who.is_party()).map(connect).collect();
        Some(Self { _place, flow: principal.flow, pools })
    }
}

impl Drop for ClientSlot {
    fn drop(&mut self) {
        for pool in self.pools.iter().filter_map(Weak::upgrade) {
            pool.lock().admission.scheduler.presence.disconnect(self.flow);
        }
    }
}
