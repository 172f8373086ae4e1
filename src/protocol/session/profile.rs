//! What a server connection must be set to before it runs a client's statement.

use std::sync::Arc;

use super::prepared::hash;
use crate::protocol::wire::Setting;

/// Whose transaction this is.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Context {
    /// The tenant's name, or nothing for work without one.
    pub(crate) tenant: Box<str>,
    pub(crate) login: Box<str>,
    /// The tenant's id, or nothing.
    pub(crate) id: Box<str>,
    /// Settings that the operator gave the tenant.
    pub(crate) settings: Vec<Setting>,
    /// Whether the tenant's prepared statements must stay its own.
    pub(crate) own_plans: bool,
    pub(crate) may_pin: bool,
    /// Whether the tenant has the server, role and settings that work with no tenant has.
    pub(crate) is_like_no_tenant: bool,
    /// Whether the pooler times each statement, and so must hear at once when one ends.
    pub(crate) times_statements: bool,
}

/// A context together with one client's own settings.
#[derive(Clone, Debug)]
pub(super) struct Profile {
    pub(super) context: Arc<Context>,
    pub(super) settings: Arc<[Setting]>,
    /// False where a service login sets the id itself, for one transaction.
    pub(super) names_tenant: bool,
}

impl PartialEq for Profile {
    fn eq(&self, other: &Self) -> bool {
        self.names_tenant == other.names_tenant
            && (Arc::ptr_eq(&self.context, &other.context) || self.context == other.context)
            && (Arc::ptr_eq(&self.settings, &other.settings) || self.settings == other.settings)
    }
}

pub(super) fn lookup<'a>(settings: &'a [Setting], name: &str) -> Option<&'a str> {
    settings.iter().rfind(|setting| setting.0 == name).map(|setting| setting.1.as_str())
}

/// The tenant's settings with the client's laid over them. The role comes last, for it may lack the right to
/// set the others.
pub(super) fn layered<'a>(tenant: &'a [Setting], client: &'a [Setting]) -> impl Iterator<Item = &'a Setting> {
    let all = move || tenant.iter().filter(move |setting| lookup(client, &setting.0).is_none()).chain(client);
    all().filter(|setting| setting.0 != "role").chain(all().filter(|setting| setting.0 == "role"))
}

impl Profile {
    /// The value of the tenant setting when no statement has chosen one.
    pub(super) fn id(&self) -> &str {
        if self.names_tenant { &self.context.id } else { "" }
    }

    pub(super) fn all_settings(&self) -> impl Iterator<Item = &Setting> {
        layered(&self.context.settings, &self.settings)
    }

    /// Settings such as DateStyle are baked into a statement when it is parsed, so statements are shared only
    /// between clients that agree on them.
    pub(super) fn plan_scope(&self, plans_leak: bool) -> PlanScope {
        let harmless = |name: &str| {
            name.contains('.')
                || name.ends_with("_timeout")
                || ["application_name", "extra_float_digits"].contains(&name)
        };
        let mut key = Vec::new();
        if plans_leak || self.context.own_plans {
            key.extend([self.context.tenant.as_bytes(), b"\x01"].concat());
        }
        let matters = |(name, value): &&Setting| !harmless(name) && (name != "role" || value != "none");
        for (name, value) in self.all_settings().filter(matters) {
            key.extend([name.as_bytes(), b"\0", value.as_bytes(), b"\0"].concat());
        }
        PlanScope((!key.is_empty()).then(|| (hash(&key), key.into())))
    }
}

/// The clients that may share a server's prepared statement. Most are in the default scope.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct PlanScope(Option<(u64, Arc<[u8]>)>);

impl PlanScope {
    pub(super) fn hash(&self) -> u64 {
        self.0.as_ref().map_or(0, |scope| scope.0)
    }
}
