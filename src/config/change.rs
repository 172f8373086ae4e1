//! Changes to a running configuration: SET and RELOAD.

use super::Config;
use super::error::{Origin, Problem, suggest};
use super::section::{KeyValue, Result};

/// The keys and sections that take effect only at start.
const FIXED: [&str; 8] = [
    "listen",
    "unix_socket_dir",
    "unix_socket_mode",
    "reuse_port",
    "workers",
    "log_format",
    "http.listen",
    "redis",
];

/// The outcome of reading the file again.
pub(crate) struct Reloaded {
    /// The new file, but with the running values of the keys in `needs_restart`.
    pub config: Config,
    pub needs_restart: Vec<&'static str>,
}

fn is_under(key: &str, prefix: &str) -> bool {
    key.strip_prefix(prefix).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
}

impl KeyValue {
    /// Whether SET and RELOAD can change this key.
    pub(crate) fn is_changeable(&self) -> bool {
        !FIXED.iter().any(|fixed| is_under(&self.key, fixed))
    }
}

impl Config {
    /// Reads the file again. What SET changed is forgotten.
    pub(crate) fn reload(&self) -> Result<Reloaded> {
        self.keep_fixed_keys(Self::load(self.path())?)
    }

    /// This configuration with one key changed: any changeable one of `entries`, or a limit of a tier.
    pub(crate) fn with_setting(&self, key: &str, value: &str) -> Result<Self> {
        let key = self.settable_key(key).map_err(|problem| problem.at(&Origin::Elsewhere, key))?;
        let next = Self::read(self.source.with_assignment(&key, value))?;
        Ok(self.keep_fixed_keys(next)?.config)
    }

    /// The key as the file spells it. Case counts only between names that differ in nothing else.
    fn settable_key(&self, key: &str) -> std::result::Result<String, Problem> {
        let alike = self.entries.iter().filter(|entry| entry.key.eq_ignore_ascii_case(key));
        let lower = key.to_ascii_lowercase();
        match (alike.max_by_key(|entry| entry.key == key), &lower.split('.').collect::<Vec<_>>()[..]) {
            (Some(entry), _) if entry.is_changeable() => Ok(entry.key.clone()),
            (Some(_), _) => {
                Err(Problem::new("cannot change while the pooler runs", "edit the file and restart"))
            }
            (None, ["tiers", tier, _]) if self.directory.tier(tier).is_some() => Ok(lower),
            (None, ["tiers", tier, _]) => Err(Problem::new(
                format!("the file has no tier `{tier}`"),
                "see SHOW TIERS; a tier of the catalog is changed in the catalog",
            )),
            (None, _) => {
                let near = suggest(key, self.entries.iter().map(|entry| entry.key.as_str()));
                Err(Problem::new("unknown key", near.unwrap_or_else(|| "see SHOW CONFIG".into())))
            }
        }
    }

    /// Carries what cannot change over into `next`.
    fn keep_fixed_keys(&self, mut next: Self) -> Result<Reloaded> {
        fn keep<T: Clone + PartialEq>(running: &T, next: &mut T) -> bool {
            std::mem::replace(next, running.clone()) != *running
        }
        let http_moved = match (&self.http, &mut next.http) {
            (Some(running), Some(next)) => keep(&running.listen, &mut next.listen),
            (running, next) => keep(running, next),
        };
        let differs = [
            keep(&self.listen, &mut next.listen),
            keep(&self.unix_socket_dir, &mut next.unix_socket_dir),
            keep(&self.unix_socket_mode, &mut next.unix_socket_mode),
            keep(&self.reuse_port, &mut next.reuse_port),
            keep(&self.workers, &mut next.workers),
            keep(&self.log_format, &mut next.log_format),
            http_moved,
            keep(&self.redis, &mut next.redis),
        ];
        if next.is_exposed_in_plaintext() {
            let problem =
                Problem::new("still reaches beyond loopback until a restart", "keep [tls] until then");
            return Err(problem.at(&Origin::File(self.source.path.clone()), "listen"));
        }
        let fixed = self.entries.iter().filter(|entry| !entry.is_changeable());
        next.entries =
            fixed.chain(next.entries.iter().filter(|entry| entry.is_changeable())).cloned().collect();
        let needs_restart =
            FIXED.into_iter().zip(differs).filter_map(|(key, differs)| differs.then_some(key));
        Ok(Reloaded { config: next, needs_restart: needs_restart.collect() })
    }
}
