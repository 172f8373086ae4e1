//! In which databases a service login's tenants live.

use std::sync::Arc;

use foldhash::HashMap;

use super::Listeners;
use crate::config::tenancy::{Membership, Placement, Status, Tenant};
use crate::protocol::wire::{PgError, SqlState};

/// How many databases one listener may hear besides its session's own. Each takes a connection beyond the pool's cap.
const MAX_FURTHER: usize = 64;

/// One of `tenants` for each database but the shared one, up to one past the limit.
fn one_in_each_database<'a>(tenants: impl Iterator<Item = &'a Arc<Tenant>>) -> Arc<[Arc<Tenant>]> {
    let mut found = HashMap::default();
    for tenant in tenants {
        let Placement { stamp, url, database, .. } = &*tenant.placement;
        let place = (stamp, url.as_ref().map(|url| (&url.hosts, &url.database)), database);
        if place != (&None, None, &None) && tenant.status != Status::Suspended {
            found.entry(place).or_insert(tenant);
        }
        if found.len() > MAX_FURTHER {
            break;
        }
    }
    found.into_values().cloned().collect()
}

impl Listeners {
    /// One tenant of `membership` for each database that has any, other than the shared one.
    pub(crate) fn tenants_elsewhere(&self, membership: &Membership) -> Result<Arc<[Arc<Tenant>]>, PgError> {
        let snapshot = self.published.load();
        let directory = &snapshot.directory;
        let tenants = match membership {
            Membership::Only(names) => {
                one_in_each_database(names.iter().filter_map(|name| directory.tenant(name)))
            }
            Membership::All => {
                let mut known = self.all_elsewhere.lock();
                if known.0 != snapshot.version {
                    *known = (snapshot.version, one_in_each_database(directory.tenants()));
                }
                known.1.clone()
            }
        };
        if tenants.len() > MAX_FURTHER {
            let message = format!(
                "cannot listen for this login's tenants: they are in over {MAX_FURTHER} further databases"
            );
            return Err(PgError::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message)
                .with_hint("Choose a tenant for the session first, or use a login with fewer tenants."));
        }
        Ok(tenants)
    }
}
