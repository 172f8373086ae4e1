//! The entries last read from the catalog, and how they join the file's in a directory.
//!
//! Each entry is validated on its own, so a bad one does not affect the others.

use std::collections::BTreeMap;

use serde_json::{Map, Value};

use super::source::{DUPLICATE, Kind, Rows, Update};
use crate::config::tenancy::Directory;
use crate::config::{Config, ConfigError, Problem};

/// Who a tenant is, whether it may work, and where. `overrides` cannot set these.
const IDENTITY_KEYS: [&str; 8] =
    ["id", "status", "stamp", "url", "database", "schema", "role", "role_password"];

/// So that one missing tier does not log a line for each of its tenants.
const MAX_LOGGED: usize = 20;

pub(super) struct Entries {
    /// In the order of [`Kind::ALL`].
    sets: [EntrySet; 3],
}

/// The entries of one kind.
struct EntrySet {
    kind: Kind,
    rows: Rows,
    rejected: BTreeMap<Box<str>, Rejection>,
}

struct Rejection {
    reason: String,
    last_good: Option<Box<str>>,
}

#[derive(Debug, thiserror::Error)]
enum EntryError {
    #[error("the configuration file has this name too, and wins; remove one of the two")]
    AlsoInFile,
    #[error("the query returns this name more than once")]
    Duplicate,
    #[error("overrides: `{0}` is not a limit; give it a column of its own")]
    NotALimit(&'static str),
    #[error("overrides: expected a JSON object")]
    OverridesNotObject,
    #[error(transparent)]
    Json(#[from] serde_json::Error),
    #[error(transparent)]
    Config(#[from] ConfigError),
    #[error(transparent)]
    Conflict(#[from] Problem),
}

/// An entry that is not valid.
pub(super) struct Invalid<'a> {
    pub(super) kind: Kind,
    pub(super) name: &'a str,
    pub(super) json: &'a str,
    pub(super) reason: &'a str,
}

/// Which entries of one kind must be validated again.
#[derive(Default)]
struct Changes {
    all: bool,
    /// Those that were added, edited or removed, each with the version that it had.
    earlier: BTreeMap<Box<str>, Option<Box<str>>>,
}

impl Default for Entries {
    fn default() -> Self {
        Self { sets: Kind::ALL.map(|kind| EntrySet { kind, rows: Rows::new(), rejected: BTreeMap::new() }) }
    }
}

impl Entries {
    /// Stores what was read, and returns `current` with the changes, if there are any.
    pub(super) fn apply(
        &mut self,
        updates: Vec<Update>,
        config: &Config,
        current: &Directory,
    ) -> Option<Directory> {
        let mut changes: [Changes; 3] = Default::default();
        for update in updates {
            let place = update.kind as usize;
            self.sets[place].take(update, &mut changes[place]);
        }
        if changes.iter().all(|changes| !changes.all && changes.earlier.is_empty()) {
            return None;
        }
        let [tiers, tenants, users] = &mut self.sets;
        let [changed_tiers, changed_tenants, changed_users] = &changes;
        // A directory has no way to remove a tier, so it is rebuilt without it.
        if changed_tiers.earlier.keys().any(|name| !tiers.rows.contains_key(name)) {
            return Some(self.rebuild_with(changes, config));
        }
        // Tenants hold a copy of their tier's limits, so they are rebuilt when it changes.
        let mut retiered = Vec::new();
        if !changed_tiers.earlier.is_empty() {
            let has_changed = |tier: &str| changed_tiers.earlier.contains_key(tier);
            let on_changed_tiers = current.tenants().filter(|tenant| has_changed(&tenant.tier.name));
            retiered.extend(on_changed_tiers.map(|tenant| tenant.name.as_str()));
        }
        let mut directory = current.clone();
        tiers.validate(changed_tiers, Vec::new(), config, &mut directory);
        tenants.validate(changed_tenants, retiered, config, &mut directory);
        users.validate(changed_users, Vec::new(), config, &mut directory);
        Some(directory)
    }

    /// The directory of `config` with all entries added.
    pub(super) fn rebuild(&mut self, config: &Config) -> Directory {
        self.rebuild_with(Default::default(), config)
    }

    pub(super) fn invalid(&self) -> impl Iterator<Item = Invalid<'_>> {
        self.sets.iter().flat_map(|EntrySet { kind, rows, rejected }| {
            rejected.iter().filter_map(|(name, Rejection { reason, .. })| {
                Some(Invalid { kind: *kind, name, json: rows.get(name)?, reason })
            })
        })
    }

    fn rebuild_with(&mut self, changes: [Changes; 3], config: &Config) -> Directory {
        let mut directory = Directory::clone(&config.directory);
        for (set, changes) in self.sets.iter_mut().zip(changes) {
            set.validate(&Changes { all: true, ..changes }, Vec::new(), config, &mut directory);
        }
        directory
    }
}

impl EntrySet {
    fn take(&mut self, Update { names, rows, .. }: Update, changes: &mut Changes) {
        // Listing every name of a first load would take as much memory again.
        if self.rows.is_empty() {
            changes.all |= !rows.is_empty();
            self.rows = rows;
            return;
        }
        let is_gone = |name: &str| !rows.contains_key(name);
        let gone: Vec<Box<str>> = match names {
            Some(names) => names.into_iter().filter(|name| is_gone(name)).map(Into::into).collect(),
            None => self.rows.keys().filter(|name| is_gone(name)).cloned().collect(),
        };
        for name in gone {
            if self.rows.remove(&name).is_some() {
                changes.earlier.insert(name, None);
            }
        }
        for (name, json) in rows {
            if self.rows.get(&name) != Some(&json) {
                changes.earlier.insert(name.clone(), self.rows.insert(name, json));
            }
        }
    }

    /// Puts the changed entries and those named in `more` in the directory, and tries the rejected ones again.
    fn validate(&mut self, changes: &Changes, more: Vec<&str>, config: &Config, directory: &mut Directory) {
        let (kind, before) = (self.kind, std::mem::take(&mut self.rejected));
        let mut names = more;
        names.extend(changes.earlier.keys().chain(before.keys()).map(AsRef::<str>::as_ref));
        if changes.all {
            names.extend(self.rows.keys().map(AsRef::<str>::as_ref));
        }
        names.sort_unstable();
        names.dedup();
        // If two tenants claim one id, the one that already had it is added first, and keeps it.
        names.sort_by_cached_key(|&name| (before.contains_key(name), !has(directory, kind, name)));
        // Remove them all before adding any back, so that two tenants can swap ids.
        for name in names.iter().filter(|name| !has(&config.directory, kind, name)) {
            match kind {
                Kind::Tier => {}
                Kind::Tenant => directory.remove_tenant(name),
                Kind::User => directory.remove_user(name),
            }
        }

        for name in names {
            let Some(json) = self.rows.get(name) else { continue };
            let Err(error) = put(directory, config, kind, name, json) else { continue };
            let last_good = before.get(name).map(|rejection| &rejection.last_good);
            let last_good = last_good.or(changes.earlier.get(name)).cloned().flatten();
            if let Some(good) = last_good.as_deref().filter(|good| may_keep_earlier(kind, good, json)) {
                // If this fails as well, the entry is left out.
                let _ = put(directory, config, kind, name, good);
            }
            self.rejected.insert(name.into(), Rejection { reason: error.to_string(), last_good });
        }
        self.log_rejections(&before);
    }

    fn log_rejections(&self, before: &BTreeMap<Box<str>, Rejection>) {
        let is_new = |name: &str, reason: &str| before.get(name).is_none_or(|old| old.reason != reason);
        let mut new = self.rejected.iter().filter(|(name, rejection)| is_new(name, &rejection.reason));
        for (name, Rejection { reason, .. }) in new.by_ref().take(MAX_LOGGED) {
            tracing::warn!(kind = self.kind.as_str(), ?name, ?reason, "catalog entry rejected");
        }
        if let more @ 1.. = new.count() {
            tracing::warn!(more, "more catalog entries rejected; `landlord tenant list` names them");
        }
    }
}

fn has(directory: &Directory, kind: Kind, name: &str) -> bool {
    match kind {
        Kind::Tier => directory.tier(name).is_some(),
        Kind::Tenant => directory.tenant(name).is_some(),
        Kind::User => directory.user(name).is_some(),
    }
}

fn put(into: &mut Directory, config: &Config, kind: Kind, name: &str, json: &str) -> Result<(), EntryError> {
    if has(&config.directory, kind, name) {
        return Err(EntryError::AlsoInFile);
    }
    let row = Value::Object(flatten(json)?);
    match kind {
        Kind::Tier => into.put_tier(config.tier_from_row(name, &row)?),
        Kind::Tenant => into.put_tenant(config.tenant_from_row(name, &row, into)?)?,
        Kind::User => into.put_user(config.user_from_row(name, &row)?)?,
    }
    Ok(())
}

/// The entry as a section of the file would have it, with `overrides` among its own keys.
fn flatten(json: &str) -> Result<Map<String, Value>, EntryError> {
    if json == DUPLICATE {
        return Err(EntryError::Duplicate);
    }
    let mut row: Map<String, Value> = serde_json::from_str(json)?;
    match row.remove("overrides") {
        None => {}
        Some(Value::Object(overrides)) => {
            let mut reserved = IDENTITY_KEYS.into_iter().chain(["tier", "settings"]);
            if let Some(key) = reserved.find(|key| overrides.contains_key(*key)) {
                return Err(EntryError::NotALimit(key));
            }
            row.extend(overrides);
        }
        Some(_) => return Err(EntryError::OverridesNotObject),
    }
    Ok(row)
}

/// A typo in a limit should not lock a tenant out. A bad entry that also suspends or moves a tenant, or
/// that is a login, must not leave the old one in force.
fn may_keep_earlier(kind: Kind, earlier: &str, now: &str) -> bool {
    let parse = |json| serde_json::from_str::<Map<String, Value>>(json).ok();
    match (kind, parse(earlier).zip(parse(now))) {
        (Kind::Tier, _) => true,
        (Kind::Tenant, Some((earlier, now))) => {
            IDENTITY_KEYS.iter().all(|key| earlier.get(*key) == now.get(*key))
        }
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Fixture {
        config: Config,
        entries: Entries,
        directory: Directory,
    }

    impl Fixture {
        fn new() -> Self {
            let text = "[databases.app]\nurl = 'postgres://app@localhost/app'\n[tiers.free]\nmax_connections = 2\n\
                        [tenants.filed]\nid = '99'\ntier = 'free'";
            let config = Config::parse(text, "pooler.toml".as_ref()).unwrap();
            Self { directory: Directory::clone(&config.directory), config, entries: Entries::default() }
        }

        /// Reads all entries of a kind anew.
        fn read(&mut self, kind: Kind, rows: &[(&str, &str)]) {
            let rows = rows.iter().map(|&(name, json)| (name.into(), json.into())).collect();
            let update = Update { kind, names: None, rows };
            self.directory = self.entries.apply(vec![update], &self.config, &self.directory).unwrap();
        }

        fn cap(&self, tenant: &str) -> Option<u32> {
            self.directory.tenant(tenant).map(|tenant| tenant.limits.max_connections)
        }
    }

    const ONE: &str = r#"{"id": 1, "tier": "free"}"#;
    const TWO: &str = r#"{"id": 2, "tier": "free"}"#;

    #[test]
    fn two_tenants_can_swap_ids() {
        let mut fixture = Fixture::new();
        fixture.read(Kind::Tenant, &[("a", ONE), ("b", TWO)]);
        fixture.read(Kind::Tenant, &[("a", TWO), ("b", ONE)]);
        assert_eq!(fixture.directory.tenant_by_id("1").unwrap().name.as_str(), "b");
        assert_eq!(fixture.entries.invalid().count(), 0);
    }

    #[test]
    fn an_id_stays_with_the_tenant_that_had_it() {
        let mut fixture = Fixture::new();
        fixture.read(Kind::Tenant, &[("z", ONE)]);
        fixture.read(Kind::Tenant, &[("a", ONE), ("z", r#"{"id": "1", "tier": "free"}"#)]);
        fixture.directory = fixture.entries.rebuild(&fixture.config);
        assert_eq!((fixture.cap("a"), fixture.cap("z")), (None, Some(2)));
        fixture.read(Kind::Tenant, &[("a", ONE)]);
        assert_eq!((fixture.cap("a"), fixture.cap("z")), (Some(2), None));
    }

    #[test]
    fn a_bad_limit_keeps_the_last_good_entry_unless_the_status_changes_too() {
        let mut fixture = Fixture::new();
        fixture.read(
            Kind::Tenant,
            &[("a", r#"{"id": 1, "tier": "free", "overrides": {"max_connections": 7}}"#)],
        );
        for typo in ["max_conections", "max_connection"] {
            let json = format!(r#"{{"id": 1, "tier": "free", "overrides": {{"{typo}": 8}}}}"#);
            fixture.read(Kind::Tenant, &[("a", &json)]);
            assert_eq!(fixture.cap("a"), Some(7));
        }
        fixture.read(Kind::Tenant, &[("a", r#"{"id": 1, "tier": "fre", "status": "suspended"}"#)]);
        assert_eq!(fixture.cap("a"), None);
    }

    #[test]
    fn tenants_follow_their_tier_through_a_bad_version() {
        let mut fixture = Fixture::new();
        fixture.read(Kind::Tenant, &[("a", r#"{"id": 1, "tier": "gold"}"#)]);
        assert_eq!(fixture.cap("a"), None);
        fixture.read(Kind::Tier, &[("gold", r#"{"max_connections": 9}"#)]);
        fixture.read(Kind::Tier, &[("gold", r#"{"max_connections": "many"}"#)]);
        assert_eq!(fixture.cap("a"), Some(9));
        fixture.read(Kind::Tier, &[("gold", r#"{"max_connections": 4}"#)]);
        assert_eq!(fixture.cap("a"), Some(4));
        fixture.read(Kind::Tier, &[]);
        assert_eq!(fixture.cap("a"), None);
    }

    #[test]
    fn the_file_wins_and_outlasts_an_entry_of_the_same_name() {
        let mut fixture = Fixture::new();
        fixture.read(Kind::Tenant, &[("filed", ONE)]);
        assert_eq!(fixture.directory.tenant("filed").unwrap().id.as_str(), "99");
        fixture.read(Kind::Tenant, &[]);
        assert_eq!(fixture.cap("filed"), Some(2));
    }

    #[test]
    fn overrides_cannot_change_who_or_where_a_tenant_is() {
        let mut fixture = Fixture::new();
        fixture.read(Kind::Tenant, &[("a", r#"{"id": 1, "tier": "free", "overrides": {"id": 2}}"#)]);
        assert_eq!(fixture.cap("a"), None);
    }
}
