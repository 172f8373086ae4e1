//! The entries last read from the catalog, and how they join the file's in a directory.
//!
//! Each entry is judged alone, so a bad one costs no other its place.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Map, Value};

use super::source::{DUPLICATE, Kind, Rows, Update};
use crate::config::Config;
use crate::tenancy::Directory;

/// Who a tenant is, whether it may work, and where. `overrides` cannot set these.
const VITAL_KEYS: [&str; 8] = ["id", "status", "stamp", "url", "database", "schema", "role", "role_password"];

/// So that one missing tier does not log a line for each of its tenants.
const MOST_LOGGED: usize = 20;

type Key = (Kind, Box<str>);

#[derive(Default)]
pub(super) struct Entries {
    rows: [Rows; 3],
    rejected: BTreeMap<Key, Rejection>,
}

struct Rejection {
    reason: String,
    /// The entry's last good version.
    earlier: Option<Box<str>>,
}

/// Entries to judge, each with its last good version.
type Changed = BTreeMap<Key, Option<Box<str>>>;

impl Entries {
    /// Takes in what was read, and returns `current` with the changes, if there are any.
    pub(super) fn apply(
        &mut self,
        updates: Vec<Update>,
        config: &Config,
        current: &Directory,
    ) -> Option<Directory> {
        let mut changed = Changed::new();
        for update in updates {
            self.take(update, &mut changed);
        }
        if changed.is_empty() {
            return None;
        }
        let tiers = changed.keys().take_while(|(kind, _)| *kind == Kind::Tier);
        let tiers: BTreeSet<Box<str>> = tiers.map(|(_, name)| name.clone()).collect();
        // A directory cannot forget a tier.
        if tiers.iter().any(|name| !self.rows[Kind::Tier as usize].contains_key(name)) {
            return Some(self.rebuild_with(changed, config));
        }
        // Tenants hold their tier's limits, so they are made anew with it.
        if !tiers.is_empty() {
            for tenant in current.tenants().filter(|tenant| tiers.contains(tenant.tier.name.as_str())) {
                changed.entry((Kind::Tenant, tenant.name.as_str().into())).or_default();
            }
        }
        Some(self.judge(changed, config, current.clone()))
    }

    /// The directory of `config` with all entries added.
    pub(super) fn rebuild(&mut self, config: &Config) -> Directory {
        self.rebuild_with(Changed::new(), config)
    }

    /// Each rejected entry with the reason.
    pub(super) fn rejections(&self) -> impl ExactSizeIterator<Item = (Kind, &str, &str)> {
        self.rejected.iter().map(|((kind, name), rejection)| (*kind, &**name, rejection.reason.as_str()))
    }

    fn take(&mut self, Update { kind, names, mut rows }: Update, changed: &mut Changed) {
        let known = &mut self.rows[kind as usize];
        let gone: Vec<Box<str>> = match names {
            Some(names) => {
                names.into_iter().map(Into::into).filter(|name| !rows.contains_key(name)).collect()
            }
            None => known.keys().filter(|name| !rows.contains_key(*name)).cloned().collect(),
        };
        for name in gone {
            if known.remove(&name).is_some() {
                changed.insert((kind, name), None);
            }
        }
        while let Some((name, json)) = rows.pop_first() {
            if known.get(&name) != Some(&json) {
                let earlier = known.insert(name.clone(), json);
                changed.insert((kind, name), earlier);
            }
        }
    }

    fn rebuild_with(&mut self, mut changed: Changed, config: &Config) -> Directory {
        for kind in Kind::ALL {
            for name in self.rows[kind as usize].keys() {
                changed.entry((kind, name.clone())).or_default();
            }
        }
        self.judge(changed, config, Directory::clone(&config.directory))
    }

    /// Puts the changed entries in the directory, and gives the rejected ones another try.
    fn judge(&mut self, mut changed: Changed, config: &Config, mut directory: Directory) -> Directory {
        let before = std::mem::take(&mut self.rejected);
        changed.extend(before.iter().map(|(key, rejection)| (key.clone(), rejection.earlier.clone())));
        // Of two that want one id, the one that had it goes first.
        let mut queue: Vec<_> = changed.into_iter().collect();
        queue.sort_by_cached_key(|(key, _)| {
            (key.0, before.contains_key(key), directory.tenant(&key.1).is_none())
        });
        // All go before any comes back, so that two tenants can swap ids.
        for ((kind, name), _) in queue.iter().filter(|((kind, name), _)| !in_file(config, *kind, name)) {
            match kind {
                Kind::Tier => {}
                Kind::Tenant => directory.remove_tenant(name),
                Kind::User => directory.remove_user(name),
            }
        }

        for ((kind, name), earlier) in queue {
            let Some(json) = self.rows[kind as usize].get(&name) else { continue };
            let Err(reason) = put(&mut directory, config, kind, &name, json) else { continue };
            if let Some(earlier) = earlier.as_deref().filter(|earlier| may_stand_in(kind, earlier, json)) {
                // If this fails as well, the entry is left out.
                let _ = put(&mut directory, config, kind, &name, earlier);
            }
            self.rejected.insert((kind, name), Rejection { reason, earlier });
        }
        self.log_rejections(&before);
        directory
    }

    fn log_rejections(&self, before: &BTreeMap<Key, Rejection>) {
        let is_new =
            |(key, now): &(&Key, &Rejection)| before.get(key).is_none_or(|old| old.reason != now.reason);
        let mut new = self.rejected.iter().filter(is_new);
        for ((kind, name), rejection) in new.by_ref().take(MOST_LOGGED) {
            tracing::warn!(kind = kind.word(), ?name, reason = ?rejection.reason, "catalog entry rejected");
        }
        if let more @ 1.. = new.count() {
            tracing::warn!(more, "more catalog entries rejected; `landlord tenant list` names them");
        }
    }
}

fn in_file(config: &Config, kind: Kind, name: &str) -> bool {
    match kind {
        Kind::Tier => config.directory.tier(name).is_some(),
        Kind::Tenant => config.directory.tenant(name).is_some(),
        Kind::User => config.directory.user(name).is_some(),
    }
}

fn put(directory: &mut Directory, config: &Config, kind: Kind, name: &str, json: &str) -> Result<(), String> {
    if in_file(config, kind, name) {
        return Err("the configuration file has this name too, and wins; remove one of the two".into());
    }
    let row = Value::Object(flatten(json)?);
    let put = match kind {
        Kind::Tier => config.tier_from_row(name, &row).map(|tier| {
            directory.put_tier(tier);
            Ok(())
        }),
        Kind::Tenant => {
            config.tenant_from_row(name, &row, directory).map(|tenant| directory.put_tenant(tenant))
        }
        Kind::User => config.user_from_row(name, &row).map(|user| directory.put_user(user)),
    };
    put.map_err(|error| error.to_string())?.map_err(|problem| problem.to_string())
}

/// The entry as a section of the file would have it, with `overrides` among its own keys.
fn flatten(json: &str) -> Result<Map<String, Value>, String> {
    if json == DUPLICATE {
        return Err("the query returns this name more than once".into());
    }
    let mut row: Map<String, Value> = serde_json::from_str(json).map_err(|error| error.to_string())?;
    match row.remove("overrides") {
        None => {}
        Some(Value::Object(overrides)) => {
            let reserved: BTreeSet<&str> = VITAL_KEYS.into_iter().chain(["tier", "settings"]).collect();
            if let Some(key) = overrides.keys().find(|key| reserved.contains(key.as_str())) {
                return Err(format!("overrides: `{key}` is not a limit; give it a column of its own"));
            }
            row.extend(overrides);
        }
        Some(_) => return Err("overrides: expected a JSON object".into()),
    }
    Ok(row)
}

/// A typo in a limit should not lock a tenant out. A bad entry that also suspends or moves a tenant, or
/// that is a login, must not leave the old one in force.
fn may_stand_in(kind: Kind, earlier: &str, now: &str) -> bool {
    let parse = |json| serde_json::from_str::<Map<String, Value>>(json).ok();
    match (kind, parse(earlier).zip(parse(now))) {
        (Kind::Tier, _) => true,
        (Kind::Tenant, Some((earlier, now))) => {
            VITAL_KEYS.iter().all(|key| earlier.get(*key) == now.get(*key))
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
        assert_eq!(fixture.entries.rejections().len(), 0);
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
