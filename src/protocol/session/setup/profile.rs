//! What a server connection must be set to before it runs a client's statement.

use std::sync::Arc;

use crate::protocol::model::CONSTANT_SETTINGS;
use crate::protocol::session::recent::hash;
use crate::protocol::session::rules::{Context, lookup};
use crate::protocol::wire::Setting;

/// A context together with one client's own settings.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Profile {
    pub context: Arc<Context>,
    pub settings: Arc<[Setting]>,
    /// False where a service login sets the id itself, for one transaction.
    pub names_tenant: bool,
}

/// The tenant's settings with the client's laid over them. The role comes last, for it may lack the right to
/// set the others.
pub fn layered<'a>(tenant: &'a [Setting], client: &'a [Setting]) -> impl Iterator<Item = &'a Setting> {
    let all = move || tenant.iter().filter(move |setting| lookup(client, &setting.0).is_none()).chain(client);
    all().filter(|setting| setting.0 != "role").chain(all().filter(|setting| setting.0 == "role"))
}

impl Profile {
    /// The value of the tenant setting when no statement has chosen one.
    pub fn id(&self) -> &str {
        if self.names_tenant { &self.context.id } else { "" }
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        lookup(&self.settings, name).or_else(|| lookup(&self.context.settings, name))
    }

    pub fn all_settings(&self) -> impl Iterator<Item = &Setting> {
        layered(&self.context.settings, &self.settings)
    }

    /// A digest of the settings by which constants are read.
    pub(super) fn constants(&self) -> u64 {
        let settings = self.all_settings().filter(|setting| CONSTANT_SETTINGS.contains(&&*setting.0));
        settings.fold(0, |digest, setting| digest ^ hash(setting))
    }

    /// Settings such as DateStyle are baked into a statement when it is parsed, so statements are shared only
    /// between clients that agree on them.
    pub(super) fn plan_scope(&self) -> PlanScope {
        let is_harmless = |(name, value): &Setting| {
            name.contains('.')
                || name.ends_with("_timeout")
                || ["application_name", "extra_float_digits"].contains(&&**name)
                || name == "role" && value == "none"
        };
        let mut key = Vec::new();
        if self.context.schema.is_some() {
            key.extend([self.context.tenant.as_bytes(), b"\x01"].concat());
        }
        for (name, value) in self.all_settings().filter(|setting| !is_harmless(setting)) {
            key.extend([name.as_bytes(), b"\0", value.as_bytes(), b"\0"].concat());
        }
        PlanScope((!key.is_empty()).then(|| (hash(&key), key.into())))
    }
}

/// The clients that may share a server's prepared statement. Most are in the default scope.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PlanScope(Option<(u64, Arc<[u8]>)>);

impl PlanScope {
    pub fn hash(&self) -> u64 {
        self.0.as_ref().map_or(0, |scope| scope.0)
    }
}
