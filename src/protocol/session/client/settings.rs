//! The settings that a client has made, which follow it from server to server.
//!
//! A service login's choice of tenant acts as a SET of each of that tenant's settings. So the tenant's values win
//! over what the client set before, and what the client then overrides holds for that tenant only.

use std::sync::Arc;

use crate::protocol::seal;
use crate::protocol::session::rules::{Binding, Context, lookup};
use crate::protocol::session::setup::Profile;
use crate::protocol::session::transaction::Findings;
use crate::protocol::statement::LIMITS_SETTING;
use crate::protocol::wire::Setting;

/// How many settings, and how many bytes of them, follow a client. More pin it.
const MAX_SETTINGS: usize = 256;
const MAX_SETTINGS_BYTES: usize = 64 * 1024;
/// How many are remembered of a client that is pinned for them, so that it is seen when they are gone.
const MAX_REMEMBERED: usize = 4096;

/// Settings that end with the transaction, or that the pooler manages.
const NOT_CARRIED: [&str; 6] = [
    "transaction_isolation",
    "transaction_read_only",
    "transaction_deferrable",
    "session_authorization",
    seal::SETTING,
    LIMITS_SETTING,
];

fn can_follow(settings: &[Setting]) -> bool {
    let bytes: usize = settings.iter().map(|(name, value)| name.len() + value.len()).sum();
    settings.len() <= MAX_SETTINGS && bytes <= MAX_SETTINGS_BYTES
}

pub struct Settings {
    binding: Binding,
    /// What the client asked for at login, which RESET returns to.
    startup: Arc<[Setting]>,
    /// The startup settings with the client's changes since.
    general: Arc<[Setting]>,
    /// The client's values for settings that this tenant gave.
    overrides: Option<Box<(Arc<Context>, Vec<Setting>)>>,
}

/// Whether a setting may decide whose data a statement reaches. Policies read custom ones.
pub fn selects_data(name: &str) -> bool {
    name == "search_path" || name == "role" || name.contains('.')
}

impl Settings {
    pub fn new(binding: Binding, startup: Arc<[Setting]>) -> Self {
        Self { binding, general: startup.clone(), startup, overrides: None }
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        lookup(&self.general, name)
    }

    fn is_given(&self, context: &Context, setting: &Setting) -> bool {
        self.binding == Binding::Service && lookup(&context.settings, &setting.0).is_some()
    }

    /// Drivers depend on the formats that they ask for at login, so a tenant's settings do not replace those.
    fn outranks_tenant(&self, setting: &Setting) -> bool {
        !selects_data(&setting.0) && self.startup.contains(setting)
    }

    /// The startup settings that are laid over this tenant's.
    pub fn startup_under(&self, context: &Context) -> Vec<Setting> {
        let applies = |setting: &&Setting| !self.is_given(context, setting) || self.outranks_tenant(setting);
        self.startup.iter().filter(applies).cloned().collect()
    }

    /// The settings that are laid over this tenant's.
    pub fn under(&self, context: &Context) -> Arc<[Setting]> {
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

    /// The client's settings on a server that had this profile, after a probe, and whether they can follow it.
    pub fn merged(
        &self,
        findings: &Findings,
        profile: &Profile,
        tenant_setting: &str,
    ) -> (Vec<Setting>, bool) {
        let (tenant, carried) = (&profile.context.settings, &profile.settings);
        let is_clients = |(name, value): &Setting| {
            let is_managed = self.binding != Binding::Free && name.eq_ignore_ascii_case(tenant_setting);
            let was_set = findings.covers_code() && selects_data(name) && lookup(tenant, name).is_some()
                || findings.named.contains(name)
                || lookup(carried, name).is_some();
            // The tenant's settings are in the session too, spelt as the server likes.
            let is_tenants = lookup(tenant, name).is_some_and(|given| given == value || !was_set);
            // `none` is a choice too where the server role has a default role.
            let is_default = name == "role" && value == "none" && !was_set && !findings.covers_code();
            // A custom setting reads as empty once any client of the server has used its name.
            let is_guess = value.is_empty() && name.contains('.') && !was_set;
            !(is_managed || is_guess || is_tenants || is_default || NOT_CARRIED.contains(&name.as_str()))
        };
        let unasked =
            carried.iter().filter(|setting| !findings.covers_all() && !findings.named.contains(&setting.0));
        let found = findings.values.clone().into_iter().filter(is_clients);
        let mut settings: Vec<Setting> = unasked.cloned().chain(found).collect();
        // Code that resets a setting returns it to the server's default, and should to the startup value.
        let startup = self.startup_under(&profile.context).into_iter();
        let lost: Vec<_> = startup
            .filter(|own| !findings.values.contains_key(&own.0) && lookup(&settings, &own.0).is_none())
            .collect();
        settings.extend(lost);
        // A custom setting that was reset lives on as empty, which is not worth a pin.
        if !findings.is_oversized && !can_follow(&settings) {
            settings.retain(|(name, value)| {
                !value.is_empty() || !name.contains('.') || lookup(tenant, name).is_some()
            });
        }
        settings.sort();
        settings.truncate(MAX_REMEMBERED);
        // Code that runs as its owner can set what the client itself may not, and so what no handover could.
        let is_privileged = |name: &String| {
            !findings.named.contains(name)
                && lookup(carried, name).is_none()
                && lookup(tenant, name).is_none()
        };
        let is_too_privileged = findings.covers_code() && findings.privileged.iter().any(is_privileged);
        settings.retain(|(name, _)| {
            !(is_too_privileged && findings.privileged.contains(name) && is_privileged(name))
        });
        let can_follow = !is_too_privileged && !findings.is_oversized && can_follow(&settings);
        (settings, can_follow)
    }

    /// Takes what a server showed to be laid over this tenant's settings.
    pub fn adopt(&mut self, context: &Arc<Context>, found: Vec<Setting>) {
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
    pub fn reset_hidden(&mut self, context: &Context) {
        let visible = self.general.iter().filter(|setting| !self.is_given(context, setting));
        let hidden = self.startup.iter().filter(|setting| self.is_given(context, setting));
        self.general = visible.chain(hidden).cloned().collect();
    }

    /// The session has changed to another tenant, or to none.
    pub fn drop_overrides(&mut self) {
        self.overrides = None;
    }

    pub fn discard(&mut self) {
        (self.general, self.overrides) = (self.startup.clone(), None);
    }
}
