//! What it means to read or change a setting, wherever that is found.

use std::collections::BTreeSet;

use super::effects::Effects;
use super::identifier::Identifier;

/// The settings that decide what a constant means, or what an IMMUTABLE function may wrongly make of it.
pub(crate) const CONSTANT_SETTINGS: [&str; 14] = [
    "array_nulls",
    "bytea_output",
    "datestyle",
    "default_text_search_config",
    "extra_float_digits",
    "intervalstyle",
    "lc_monetary",
    "lc_numeric",
    "lc_time",
    "standard_conforming_strings",
    "timezone",
    "timezone_abbreviations",
    "transform_null_equals",
    "xmloption",
];

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Duration {
    Transaction,
    /// Known to outlast the transaction, or not known to end with it.
    Session,
}

/// A SET, RESET or `set_config`.
pub(super) struct Assignment {
    /// In lower case. None if it is computed.
    pub name: Option<String>,
    pub duration: Duration,
    pub value: NewValue,
}

#[derive(Clone, Default, PartialEq, Eq)]
pub(super) enum NewValue {
    Constant(Box<[u8]>),
    /// It is read from the tenant's setting.
    CurrentTenant,
    #[default]
    Computed,
}

/// What a piece of code does by itself, without the objects that it uses.
#[derive(Default)]
pub(super) struct Findings {
    pub effects: Effects,
    /// The custom settings that it changes for the session, other than the tenant's.
    pub sets: BTreeSet<String>,
    /// The custom settings that it reads or changes in any way, other than the tenant's.
    pub mentions: BTreeSet<String>,
    /// Whether it chooses between values, as a getter with a fallback does.
    pub has_branches: bool,
    /// Whether it is a PREPARE or a plain EXPLAIN, which does not run its query.
    pub is_only_planned: bool,
    /// Whether it makes a temporary view, whose query runs later under a name that the model lacks.
    pub is_temporary_view: bool,
    /// What it sets the tenant to, leaving out the value that it has.
    pub tenants: Vec<NewValue>,
    /// The types and tables that its variables are declared with, where no schema is given.
    pub declared: Vec<Identifier>,
    pub temporary_tables: Vec<Identifier>,
    pub dropped_tables: Vec<Identifier>,
}

impl Findings {
    /// What its own assignments say of a change of the tenant.
    pub(super) fn tenant_change(&self) -> Effects {
        let is_hidden = self.tenants.len() > 1 || self.effects.has(Effects::ENDS_TRANSACTION);
        let change = Effects::SURELY_SETS_TENANT.when(is_hidden || !self.has_branches);
        (change | Effects::HIDES_TENANT.when(is_hidden)).when(!self.tenants.is_empty())
    }

    pub(super) fn read(&mut self, name: &str, tenant_setting: &str) {
        self.effects |= Effects::READS_SETTING | Effects::VARIES;
        if name == tenant_setting {
            self.effects |= Effects::READS_TENANT | Effects::READS_TENANT_UNSEALED;
        } else {
            self.mention(name);
        }
    }

    pub(super) fn mention(&mut self, name: &str) {
        if name.contains('.') && !self.mentions.contains(name) {
            self.mentions.insert(name.to_owned());
        }
    }

    pub(super) fn assign(&mut self, assignment: &Assignment, tenant_setting: &str) {
        let lasts = assignment.duration == Duration::Session;
        let name = assignment.name.as_deref();
        if name == Some(tenant_setting) && assignment.value != NewValue::CurrentTenant {
            self.tenants.push(assignment.value.clone());
        }
        self.effects |=
            Effects::CHANGES_CONSTANTS.when(name.is_none_or(|it| CONSTANT_SETTINGS.contains(&it)));
        let effects = match name {
            None if lasts => Effects::SETS_COMPUTED_NAME,
            None => Effects::SETS_COMPUTED_NAME_LOCALLY,
            Some(name) if name == tenant_setting && lasts => Effects::SETS_TENANT,
            Some(name) if name == tenant_setting => Effects::SETS_TENANT_LOCALLY,
            Some("role" | "session_authorization") => Effects::CHANGES_ROLE | Effects::SETS_ROLE.when(lasts),
            Some("search_path") => Effects::CHANGES_PATH | Effects::SETS_BUILT_IN.when(lasts),
            Some("seed") => Effects::SEEDS,
            Some(name) if name.contains('.') => {
                self.mention(name);
                self.sets.extend(lasts.then(|| name.to_owned()));
                Effects::SETS_CUSTOM.when(lasts)
            }
            Some(_) => Effects::SETS_BUILT_IN.when(lasts),
        };
        self.effects |= effects | Effects::VARIES;
    }
}
