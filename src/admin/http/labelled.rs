//! Which tenants have metrics under their own name.

use std::collections::{BTreeSet, HashMap};

use crate::config::tenancy::TenantName;

/// A bounded set that changes seldom, since each new label starts new series in Prometheus.
#[derive(Default)]
pub(super) struct LabelledTenants(BTreeSet<TenantName>);

impl LabelledTenants {
    /// Fills free places from `busiest`, and then from `known`. Once full, only a tenant that ranks in the
    /// top tenth of `size` gets in, in place of the quietest member.
    pub(super) fn update(
        &mut self,
        size: usize,
        busiest: &[TenantName],
        known: impl Iterator<Item = TenantName>,
    ) -> BTreeSet<TenantName> {
        let members = &mut self.0;
        members.extend(busiest.iter().take(size.div_ceil(10)).cloned());
        for tenant in busiest.iter().cloned().chain(known) {
            if members.len() >= size {
                break;
            }
            members.insert(tenant);
        }
        if members.len() > size {
            let rank: HashMap<_, _> = busiest.iter().zip(0..).collect();
            let mut ranked: Vec<_> = std::mem::take(members).into_iter().collect();
            ranked.sort_by_key(|tenant| rank.get(tenant).copied().unwrap_or(usize::MAX));
            members.extend(ranked.into_iter().take(size));
        }
        members.clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn update(labelled: &mut LabelledTenants, size: usize, busiest: &str) -> String {
        let busiest: Vec<TenantName> = busiest.split(' ').map(|name| name.parse().unwrap()).collect();
        labelled.update(size, &busiest, std::iter::empty()).iter().map(TenantName::as_str).collect()
    }

    #[test]
    fn only_the_busiest_newcomer_displaces_a_member() {
        let mut labelled = LabelledTenants::default();
        assert_eq!(update(&mut labelled, 3, "a b c d"), "abc");
        assert_eq!(update(&mut labelled, 3, "a d e b c"), "abc");
        assert_eq!(update(&mut labelled, 3, "e d c a"), "ace");
        assert_eq!(update(&mut labelled, 0, "e d c a"), "");
    }
}
