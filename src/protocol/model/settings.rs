//! What it means to read or change a setting, wherever that is found.

use std::collections::BTreeSet;

use super::effects::Effects;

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
    /// Whether it is a PREPARE, whose query runs later.
    pub is_deferred: bool,
}

impl Findings {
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
        let effects = match assignment.name.as_deref() {
            None if lasts => Effects::SETS_COMPUTED_NAME,
            None => Effects::SETS_COMPUTED_NAME_LOCALLY,
            Some(name) if name == tenant_setting && lasts => Effects::SETS_TENANT,
            Some(name) if name == tenant_setting => Effects::SETS_TENANT_LOCALLY,
            Some("role" | "session_authorization") => {
                Effects::CHANGES_VIEWER | Effects::SETS_ROLE.when(lasts)
            }
            Some("search_path") => Effects::CHANGES_VIEWER | Effects::SETS_BUILT_IN.when(lasts),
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
