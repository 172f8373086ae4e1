//! Groups of flows, each with a cap and a reserve, and the ranking of the flows that wait in them.

use std::collections::BTreeSet;
use std::ops::{Index, IndexMut};

use super::FlowId;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct GroupId(usize);

impl GroupId {
    /// The group of flows that belong to no other. It has no cap and no reserve.
    pub(crate) const NONE: Self = Self(0);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct GroupTerms {
    /// The most servers that its flows hold together.
    pub(crate) cap: usize,
    /// Servers that no other group may take.
    pub(crate) reserve: usize,
}

impl Default for GroupTerms {
    fn default() -> Self {
        Self { cap: usize::MAX, reserve: 0 }
    }
}

#[derive(Default)]
pub(super) struct Group {
    pub(super) terms: GroupTerms,
    pub(super) held: usize,
    /// Flows that wait and are under their own cap, by rank.
    pub(super) ready: BTreeSet<(i64, FlowId)>,
}

/// What is free in the pool.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Spare {
    Nothing,
    OnlyReserved,
    Unreserved,
}

impl Group {
    pub(super) fn admits(&self, spare: Spare) -> bool {
        self.held < self.terms.cap
            && match spare {
                Spare::Nothing => false,
                Spare::OnlyReserved => self.held < self.terms.reserve,
                Spare::Unreserved => true,
            }
    }
}

/// Groups are tiers, of which there are a handful, so they are scanned and only flows are kept in order.
pub(super) struct Groups(Vec<Group>);

impl Default for Groups {
    fn default() -> Self {
        Self(vec![Group::default()])
    }
}

impl Groups {
    pub(super) fn add(&mut self) -> GroupId {
        self.0.push(Group::default());
        GroupId(self.0.len() - 1)
    }

    /// The free servers that no group has reserved.
    pub(super) fn unreserved(&self, capacity: usize, held: usize) -> usize {
        let unused = |group: &Group| group.terms.reserve.min(group.terms.cap).saturating_sub(group.held);
        // One server is never reserved, so that reserves larger than the pool shut nobody out.
        let reserved = self.0.iter().map(unused).sum::<usize>().min(capacity.saturating_sub(1));
        capacity.saturating_sub(held + reserved)
    }

    pub(super) fn spare(&self, capacity: usize, held: usize) -> Spare {
        match self.unreserved(capacity, held) {
            0 if held >= capacity => Spare::Nothing,
            0 => Spare::OnlyReserved,
            _ => Spare::Unreserved,
        }
    }

    /// The best ranked flow that may take a server. Only flows that hold one may be passed over, so the
    /// search is no longer than the pool is large.
    pub(super) fn first(&self, spare: Spare, may_take: impl Fn(FlowId) -> bool) -> Option<(i64, FlowId)> {
        self.0
            .iter()
            .filter(|group| group.admits(spare))
            .filter_map(|group| group.ready.iter().copied().find(|&(_, id)| may_take(id)))
            .min()
    }

    pub(super) fn anyone_ready(&self) -> bool {
        self.0.iter().any(|group| !group.ready.is_empty())
    }
}

impl Index<GroupId> for Groups {
    type Output = Group;

    fn index(&self, id: GroupId) -> &Group {
        &self.0[id.0]
    }
}

impl IndexMut<GroupId> for Groups {
    fn index_mut(&mut self, id: GroupId) -> &mut Group {
        &mut self.0[id.0]
    }
}
