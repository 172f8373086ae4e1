//! A snapshot of every tier, tenant and user. To change it, clone it, edit the clone and swap it in.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::mem::take;
use std::sync::{Arc, LazyLock};

use foldhash::HashMap;

use super::names::fold;
use super::{Access, Tenant, TenantName, Tier, TierName, User, UserName};
use crate::config::Problem;

/// Up to this many tenants and users are freed in well under a millisecond.
const QUICK_TO_FREE: usize = 2_000;

#[derive(Clone, Default)]
pub(crate) struct Directory {
    tiers: BTreeMap<TierName, Arc<Tier>>,
    tenants: HashMap<TenantName, Arc<Tenant>>,
    /// By folded id, so that ids which a column could hold equal collide here.
    ids: HashMap<Arc<str>, Arc<Tenant>>,
    users: HashMap<UserName, Arc<User>>,
    /// For users such as `john.doe`, how many have each stem such as `john`.
    stems: HashMap<Arc<str>, usize>,
    /// The XOR of every tenant's `placement_hash`.
    placement_digest: u64,
}

/// The last to let go of an old snapshot may be any client's task, whose thread has queries to relay.
impl Drop for Directory {
    fn drop(&mut self) {
        if self.tenants.len() + self.users.len() > QUICK_TO_FREE {
            let tables = (take(&mut self.tenants), take(&mut self.ids), take(&mut self.users));
            // If no thread can be had, they are freed here.
            let _ = std::thread::Builder::new().spawn(move || drop(tables));
        }
    }
}

fn stem(name: &str) -> Option<&str> {
    name.rsplit_once('.').map(|(stem, _)| stem)
}

fn placement_hash(tenant: &Tenant) -> u64 {
    static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    if tenant.placement.is_separate() { HASHER.hash_one((&tenant.name, &tenant.placement)) } else { 0 }
}

impl Directory {
    /// Changes when a tenant with a schema, database or URL of its own is added, moved or removed, and only then.
    pub(crate) fn placement_digest(&self) -> u64 {
        self.placement_digest
    }

    pub(crate) fn tier(&self, name: &str) -> Option<&Arc<Tier>> {
        self.tiers.get(name)
    }

    pub(crate) fn tenant(&self, name: &str) -> Option<&Arc<Tenant>> {
        self.tenants.get(name)
    }

    /// Only the id's exact spelling finds it.
    pub(crate) fn tenant_by_id(&self, id: &str) -> Option<&Arc<Tenant>> {
        self.ids.get(&*fold(id)).filter(|tenant| tenant.id.as_str() == id)
    }

    pub(crate) fn user(&self, name: &str) -> Option<&Arc<User>> {
        self.users.get(name)
    }

    /// The user that a login name means, and the tenant that it chose if it is of the form `web.acme`.
    pub(crate) fn resolve_login<'n>(&self, login: &'n str) -> Option<(&Arc<User>, Option<&'n str>)> {
        self.user(login).map(|user| (user, None)).or_else(|| {
            let (name, tenant) = login.rsplit_once('.')?;
            let may_choose =
                |user: &&Arc<User>| matches!(user.access, Access::Service(_) | Access::Maintenance);
            Some((self.user(name).filter(may_choose)?, Some(tenant)))
        })
    }

    fn service_user(&self, name: &str) -> Option<&Arc<User>> {
        self.user(name).filter(|user| matches!(user.access, Access::Service(_)))
    }

    /// In order of name.
    pub(crate) fn tiers(&self) -> impl ExactSizeIterator<Item = &Arc<Tier>> {
        self.tiers.values()
    }

    /// In no order.
    pub(crate) fn tenants(&self) -> impl ExactSizeIterator<Item = &Arc<Tenant>> {
        self.tenants.values()
    }

    /// In no order.
    pub(crate) fn users(&self) -> impl ExactSizeIterator<Item = &Arc<User>> {
        self.users.values()
    }

    /// Adds or replaces a tier. Tenants that are already here keep the old one.
    pub(crate) fn put_tier(&mut self, tier: Tier) {
        self.tiers.insert(tier.name.clone(), tier.into());
    }

    /// Adds or replaces a tenant, unless another has its id.
    pub(crate) fn put_tenant(&mut self, tenant: Tenant) -> Result<(), Problem> {
        let id = tenant.id.folded();
        if let Some(other) = self.ids.get(&id).filter(|other| other.name != tenant.name) {
            let what =
                format!("tenant `{}` has the id \"{}\", so the two could share rows", other.name, other.id);
            return Err(Problem::new(what, "give each tenant an id of its own"));
        }
        self.remove_tenant(&tenant.name);
        self.placement_digest ^= placement_hash(&tenant);
        let tenant = Arc::new(tenant);
        self.ids.insert(id, tenant.clone());
        self.tenants.insert(tenant.name.clone(), tenant);
        Ok(())
    }

    pub(crate) fn remove_tenant(&mut self, name: &str) {
        if let Some(tenant) = self.tenants.remove(name) {
            self.ids.remove(&*fold(&tenant.id));
            self.placement_digest ^= placement_hash(&tenant);
        }
    }

    /// Adds or replaces a user, unless that would give a login such as `web.acme` two meanings.
    pub(crate) fn put_user(&mut self, user: User) -> Result<(), Problem> {
        let service = match user.access {
            Access::Service(_) if self.stems.contains_key(user.name.as_str()) => Some(user.name.as_str()),
            _ => stem(&user.name).filter(|stem| self.service_user(stem).is_some()),
        };
        if let Some(service) = service {
            let what = format!(
                "`{service}.NAME` would be both a user and a tenant of the service login `{service}`"
            );
            return Err(Problem::new(what, "rename one of the two users"));
        }
        self.remove_user(&user.name);
        if let Some(stem) = stem(&user.name) {
            *self.stems.entry(stem.into()).or_default() += 1;
        }
        self.users.insert(user.name.clone(), user.into());
        Ok(())
    }

    pub(crate) fn remove_user(&mut self, name: &str) {
        let Some(stem) = self.users.remove(name).and(stem(name)) else { return };
        match self.stems.get_mut(stem) {
            Some(count @ 2..) => *count -= 1,
            _ => drop(self.stems.remove(stem)),
        }
    }
}
