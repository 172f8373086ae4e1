//! `auth_user`, `auth_query` and `auth_dbname`.

use super::databases::{DatabaseEntry, role, server_database};
use super::ini::Settings;
use super::{Import, ImportError};
use crate::config::DatabaseName;

const DEFAULT_AUTH_QUERY: &str = "SELECT rolname, rolpassword FROM pg_authid \
    WHERE rolname = $1 AND rolcanlogin AND (rolvaliduntil IS NULL OR rolvaliduntil > now())";

impl Import<'_> {
    /// PgBouncer asks the database that the client named; we ask one for all, since roles are a server's.
    pub(super) fn auth_query(
        &mut self,
        databases: &[DatabaseEntry<'_>],
        admits_others: bool,
    ) -> Result<(), ImportError> {
        let globals = &self.ini.globals;
        let Some((name, own)) = databases.iter().find(|(_, own)| has_user(globals, own)) else {
            for name in ["auth_query", "auth_dbname"] {
                globals.remark(name, "unused without auth_user");
            }
            return Ok(());
        };
        let either = |name| own.text(name).or(globals.text(name));
        let name = either("auth_dbname").unwrap_or(name);
        let server = entry_for(name, databases).unwrap_or(own);
        let user = either("auth_user").unwrap_or_default();
        let role = role(user, self.password_of(user));
        let url = self.url(server, Some(&role), server_database(name, server))?;
        if role.password.is_none() {
            let fix = "add it to query_url if the server asks";
            self.remarks.push(format!("auth_user {user} has no plain password; {fix}"));
        }
        self.check_same_users(databases, server_database(name, server));
        self.draft.key("query", either("auth_query").unwrap_or(DEFAULT_AUTH_QUERY), "");
        self.draft.key("query_url", url, "auth_user");
        if admits_others {
            self.draft.key("query_direct", true, "users that only the query knows are direct");
        } else {
            self.remarks
                .push("users that only auth_query knows cannot log in; give each a [users.NAME]".into());
        }
        Ok(())
    }

    /// Reports the databases whose own auth query would find other users than ours, which runs in `asked`.
    fn check_same_users(&mut self, databases: &[DatabaseEntry<'_>], asked: &str) {
        let globals = &self.ini.globals;
        let mut lookups = databases.iter().map(|entry| Lookup::of(entry, globals, databases));
        let first = lookups.next().flatten();
        let asks_each = first.as_ref().is_some_and(|first| first.database == Some(DatabaseName::WILDCARD));
        // Under a user's own role the server checks the password again, but not under `user=`.
        let has_forced_user = databases.iter().any(|(_, own)| own.has("user"));
        if lookups.any(|lookup| lookup != first) || asks_each && has_forced_user {
            self.unresolved.push(format!(
                "auth_query: the databases look their users up differently, or not at all, yet a user found in \
                 {asked} COULD NOW ASK FOR EVERY DATABASE; set query_direct = false and give each user a \
                 [users.NAME] with direct = true and its `databases`"
            ));
        } else if asks_each {
            self.remarks.push(format!(
                "auth_query now runs in {asked}, and not in the database that a client asks for"
            ));
        }
    }
}

/// The entry that serves a name: its own, or `*`.
fn entry_for<'s>(name: &str, databases: &'s [DatabaseEntry<'_>]) -> Option<&'s Settings> {
    let named = |name: &str| databases.iter().find(|(known, _)| *known == name).map(|(_, own)| own);
    named(name).or_else(|| named(DatabaseName::WILDCARD))
}

/// What decides which users a database's auth query finds.
#[derive(PartialEq)]
struct Lookup<'s> {
    user: Option<&'s str>,
    query: &'s str,
    server: (Option<&'s str>, &'s str),
    /// `None` if the query reads the server's roles, which are the same in all its databases.
    database: Option<&'s str>,
}

impl<'s> Lookup<'s> {
    fn of(
        (name, own): &'s DatabaseEntry<'s>,
        globals: &'s Settings,
        databases: &'s [DatabaseEntry<'s>],
    ) -> Option<Self> {
        has_user(globals, own).then_some(())?;
        let either = |name| own.text(name).or(globals.text(name));
        let name = either("auth_dbname").unwrap_or(name);
        let server = entry_for(name, databases).unwrap_or(own);
        let query = either("auth_query").unwrap_or(DEFAULT_AUTH_QUERY);
        let lower = query.to_ascii_lowercase();
        let count = |words: &[&str]| words.iter().map(|word| lower.matches(word).count()).sum::<usize>();
        let reads_roles =
            count(&["pg_authid", "pg_shadow"]) > 0 && count(&["select", "join", "database"]) == 1;
        Some(Self {
            user: either("auth_user"),
            query,
            server: (server.text("host"), server.text("port").unwrap_or("5432")),
            database: (!reads_roles).then(|| server.text("dbname").unwrap_or(name)),
        })
    }
}

pub(super) fn has_user(globals: &Settings, own: &Settings) -> bool {
    own.text("auth_user").or(globals.text("auth_user")).is_some()
}
