//! The settings that a client has made, which follow it from server to server.
//!
//! A service login's choice of tenant acts as a SET of each of that tenant's settings. So the tenant's values win
//! over what the client set before, and what the client then overrides holds for that tenant only.

use std::sync::Arc;

use super::Binding;
use super::profile::{Context, lookup};
use crate::protocol::wire::Setting;

pub(super) struct Settings {
    binding: Binding,
    /// What the client asked for at login, which RESET returns to.
    startup: Arc<[Setting]>,
    /// The startup settings with the client's changes since.
    general: Arc<[Setting]>,
    /// The client's values for settings that this tenant gave.
    overrides: Option<Box<(Arc<Context>, Vec<Setting>)>>,
}

/// Whether a setting decides whose data a statement reaches.
pub(super) fn selects_data(name: &str) -> bool {
    name == "search_path" || name == "role"
}

impl Settings {
    pub(super) fn new(binding: Binding, startup: Arc<[Setting]>) -> Self {
        Self { binding, general: startup.clone(), startup, overrides: None }
    }

    pub(super) fn get(&self, name: &str) -> Option<&str> {
        lookup(&self.general, name)
    }

    fn is_given(&self, context: &Context, setting: &Setting) -> bool {
        self.binding == Binding::Service && lookup(&context.settings, &setting.0).is_some()
    }

    /// Drivers depend on the formats that they ask for at login, so a tenant's settings do not replace those.
    fn outranks_tenant(&self, setting: &Setting) -> bool {
        !selects_data(&setting.0) && !setting.0.contains('.') && self.startup.contains(setting)
    }

    /// The startup settings that are laid over this tenant's.
    pub(super) fn startup_under(&self, context: &Context) -> Vec<Setting> {
        let applies = |setting: &&Setting| !self.is_given(context, setting) || self.outranks_tenant(setting);
        self.startup.iter().filter(applies).cloned().collect()
    }

    /// The settings that are laid over this tenant's.
    pub(super) fn under(&self, context: &Context) -> Arc<[Setting]> {
        let overrides =
            self.overrides.as_ref().filter(|own| own.0.tenant == context.tenant).map(|own| &own.1);
        let applies = |setting: &&Setting| {
            !self.is_given(context, setting) || overrides.is_none() && self.outranks_tenant(setting)
        };
        if overrides.is_none() && self.general.iter().all(|setting| applies(&setting)) {
            return self.general.clone();
        }
        self.general.iter().filter(applies).chain(overrides.into_iter().flatten()).cloned().collect()
    }

    /// Takes what a server showed to be laid over this tenant's settings.
    pub(super) fn adopt(&mut self, context: &Arc<Context>, found: Vec<Setting>) {
        let (given, mut general): (Vec<_>, Vec<_>) =
            found.into_iter().partition(|setting| self.is_given(context, setting));
        general.extend(self.general.iter().filter(|setting| self.is_given(context, setting)).cloned());
        general.sort();
        if *general != *self.general {
            self.general = general.into();
        }
        if self.binding == Binding::Service && !context.settings.is_empty() {
            self.overrides = Some(Box::new((context.clone(), given)));
        }
    }

    /// A RESET also takes the values that this tenant's were hiding.
    pub(super) fn reset_hidden(&mut self, context: &Context) {
        let visible = self.general.iter().filter(|setting| !self.is_given(context, setting));
        let hidden = self.startup.iter().filter(|setting| self.is_given(context, setting));
        self.general = visible.chain(hidden).cloned().collect();
    }

    /// The session has changed to another tenant, or to none.
    pub(super) fn drop_overrides(&mut self) {
        self.overrides = None;
    }

    pub(super) fn discard(&mut self) {
        (self.general, self.overrides) = (self.startup.clone(), None);
    }
}
