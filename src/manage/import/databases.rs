//! `[databases]`, and the global settings that are each database's defaults.

use std::path::Path;

use super::ini::{Ini, Setting, Settings, Timeout, UNLIMITED};
use super::{Import, ImportError};
use crate::config::tenancy::{is_md5_hash, is_scram_verifier};
use crate::config::{DatabaseName, Parse, PoolMode, Role, Secret};

const DEFAULT_POOL_SIZE: u32 = 20;
const DEFAULT_WAIT: Timeout = Timeout::Millis(120_000);

/// A database's name and its connection string.
pub(super) type DatabaseEntry<'n> = (&'n str, Settings);

/// The database on the server that an entry leads to. For `*` that is the one that every server has.
pub(super) fn server_database<'n>(name: &'n str, own: &'n Settings) -> &'n str {
    own.text("dbname").unwrap_or(if name == DatabaseName::WILDCARD { "postgres" } else { name })
}

/// The `*` entry is repeated for each of `fallbacks`.
pub(super) fn entries<'n>(
    ini: &'n Ini,
    path: &Path,
    fallbacks: &'n [String],
) -> Result<Vec<DatabaseEntry<'n>>, ImportError> {
    let mut entries: Vec<(&str, &Setting)> = Vec::new();
    for setting in &ini.databases.0 {
        setting.carry();
        entries.retain(|(name, _)| *name != setting.name);
        entries.push((&setting.name, setting));
    }
    match entries.iter().find(|(name, _)| *name == DatabaseName::WILDCARD).map(|entry| entry.1) {
        Some(fallback) => {
            for name in fallbacks {
                if entries.iter().all(|(known, _)| known != name) {
                    entries.push((name, fallback));
                }
            }
        }
        None if fallbacks.is_empty() => {}
        None => {
            return Err(ImportError::Incomplete("--database fills in a * entry, and [databases] has none"));
        }
    }
    entries.retain(|(name, setting)| {
        *name == DatabaseName::WILDCARD
            || DatabaseName::parse(name)
                .map_err(|problem| setting.remark(format!("left out: {problem}")))
                .is_ok()
    });
    if entries.is_empty() {
        return Err(ImportError::NoDatabase(path.to_owned()));
    }
    entries.into_iter().map(|(name, setting)| Ok((name, setting.parameters()?))).collect()
}

impl Import<'_> {
    pub(super) fn database(&mut self, name: &str, own: &Settings) -> Result<(), ImportError> {
        let globals = &self.ini.globals;
        let forced_user = own.text("user");
        let password = own.text("password").or_else(|| self.password_of(forced_user?));
        if password.is_some_and(is_hashed) {
            own.remark(
                "user",
                "its password is hashed; put the plain one in the url if the server asks for it",
            );
        }
        let role = forced_user.map(|user| role(user, password));
        let url = self.url(own, role.as_ref(), server_database(name, own))?;

        self.draft.section(&["databases", name]);
        let is_wildcard = name == DatabaseName::WILDCARD;
        self.draft.key("url", url, if is_wildcard { "its database is replaced for each name" } else { "" });
        if let Some(database) = own.text("dbname").filter(|_| is_wildcard) {
            self.draft.key("server_database", database, "dbname");
        }
        match forced_user {
            Some(_) => self.draft.key("direct_role", "url", "user=: everyone shares the URL's role"),
            None => self.draft.key("direct_role", "own", "each user has the server role of its own name"),
        }
        let default_mode = pool_mode(globals)?;
        self.draft.key(
            "pool_mode",
            pool_mode(own)?.or(default_mode).unwrap_or(PoolMode::Session).as_str(),
            "",
        );
        let pool_size = self.sizes(own, forced_user.is_some(), !is_wildcard)?;
        self.largest_pool = self.largest_pool.max(pool_size);
        let default_lifetime = globals.seconds("server_lifetime")?;
        match own
            .seconds("server_lifetime")?
            .filter(|time| !matches!(time, Timeout::Off))
            .or(default_lifetime)
        {
            Some(Timeout::Off) => self.draft.key("server_lifetime", "1ms", "0: use each server once"),
            Some(time) => self.draft.key("server_lifetime", time, ""),
            None => {}
        }
        if let Some(time) = globals.seconds("server_idle_timeout")? {
            self.draft.key("server_idle_timeout", time, "");
        }
        self.limits(name, own, pool_size)
    }

    /// Returns the size of one user's pool.
    fn sizes(&mut self, own: &Settings, has_one_pool: bool, may_stay_warm: bool) -> Result<u32, ImportError> {
        let globals = &self.ini.globals;
        let pool_size = own.pool_size("pool_size")?.or(globals.pool_size("default_pool_size")?);
        let pool_size = pool_size.unwrap_or(DEFAULT_POOL_SIZE);
        let cap = own.count("max_db_connections")?.or(globals.count("max_db_connections")?);
        let total = if has_one_pool {
            let total = cap.map_or(pool_size, |cap| cap.min(pool_size));
            let warm = own.number("min_pool_size")?.or(globals.number("min_pool_size")?);
            match warm {
                Some(warm @ 1..) if may_stay_warm => {
                    self.draft.key("min_connections", warm.min(total), "min_pool_size")
                }
                Some(1..) => {
                    self.remarks.push("min_pool_size: the wildcard's pools are not kept warm".into())
                }
                _ => {}
            }
            total
        } else {
            // A query may bring users that the auth_file does not list.
            let pools = self.passwords.len().max(5) as u32;
            let mut all = pool_size.saturating_mul(pools);
            for user in &self.ini.users.0 {
                all = all.max(user.parameters()?.pool_size("pool_size")?.unwrap_or_default());
            }
            cap.unwrap_or(all.min(UNLIMITED))
        };
        let note = if cap.is_some() { "max_db_connections" } else { "for all users together" };
        self.draft.key("max_connections", total, note);
        Ok(pool_size)
    }

    fn limits(&mut self, database: &str, own: &Settings, pool_size: u32) -> Result<(), ImportError> {
        let globals = &self.ini.globals;
        self.draft.section(&["databases", database, "direct"]);
        self.draft.key("max_connections", pool_size, "pool_size, for each user");
        let name = "max_db_client_connections";
        for settings in [own, globals] {
            if settings.count(name)?.is_some() {
                let fix = "no key caps one database's clients; set max_clients, which at the top is for all \
                           databases and under [databases.NAME.direct] for each user";
                settings.leave_unresolved(name, fix);
            }
        }
        match own
            .seconds("query_wait_timeout")?
            .or(globals.seconds("query_wait_timeout")?)
            .unwrap_or(DEFAULT_WAIT)
        {
            Timeout::Off => self.draft.key("queue_timeout", "24days", "query_wait_timeout"),
            wait => self.draft.key("queue_timeout", wait, "query_wait_timeout"),
        }
        for (theirs, ours) in [
            ("query_timeout", "statement_timeout"),
            ("transaction_timeout", "transaction_timeout"),
            ("idle_transaction_timeout", "idle_in_transaction_timeout"),
        ] {
            if let Some(time) = globals.seconds(theirs)? {
                self.draft.key(ours, time, if theirs == ours { "" } else { theirs });
            }
        }
        Ok(())
    }
}

fn is_hashed(password: &str) -> bool {
    is_md5_hash(password) || is_scram_verifier(password)
}

/// A role for a URL, in which a hashed password is of no use.
pub(super) fn role(name: &str, password: Option<&str>) -> Role {
    Role { name: name.to_owned(), password: password.filter(|text| !is_hashed(text)).map(Secret::new) }
}

pub(super) fn pool_mode(settings: &Settings) -> Result<Option<PoolMode>, ImportError> {
    if settings.word("pool_mode").is_none_or(|mode| mode != "statement") {
        return settings.choice("pool_mode");
    }
    let reason = "statement became transaction, which also allows transactions of several statements";
    settings.remark("pool_mode", reason);
    Ok(Some(PoolMode::Transaction))
}
