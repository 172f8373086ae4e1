//! `auth_user`, `auth_query` and `auth_dbname`.

use super::databases::role;
use super::ini::Settings;
use super::{Import, ImportError};

const DEFAULT_AUTH_QUERY: &str = "SELECT rolname, rolpassword FROM pg_authid \
    WHERE rolname = $1 AND rolcanlogin AND (rolvaliduntil IS NULL OR rolvaliduntil > now())";

/// A database's name and its connection string.
type Entry<'n> = (&'n str, Settings);

impl Import<'_> {
    /// PgBouncer asks the database that the client named; we ask one for all, since roles are a server's.
    pub(super) fn auth_query(&mut self, databases: &[Entry<'_>]) -> Result<(), ImportError> {
        let globals = &self.ini.globals;
        let Some((name, own)) = databases.iter().find(|(_, own)| has_user(globals) || has_user(own)) else {
            for name in ["auth_query", "auth_dbname"] {
                globals.remark(name, "unused without auth_user");
            }
            return Ok(());
        };
        let either = |name| own.text(name).or(globals.text(name));
        let name = either("auth_dbname").unwrap_or(name);
        let server = databases.iter().find(|(known, _)| *known == name).map_or(own, |(_, server)| server);
        let user = either("auth_user").unwrap_or_default();
        let role = role(user, self.password_of(user));
        let url = self.url(server, Some(&role), server.text("dbname").unwrap_or(name))?;
        if role.password.is_none() {
            let fix = "add it to query_url if the server asks";
            self.remarks.push(format!("auth_user {user} has no plain password; {fix}"));
        }
        self.remark_on_reach(databases, name, server);
        self.has_auth_query = true;
        self.draft.section(&["auth"]);
        self.draft.key("query", either("auth_query").unwrap_or(DEFAULT_AUTH_QUERY), "");
        self.draft.key("query_url", url, "auth_user");
        self.draft.key("query_direct", true, "users that only the query knows are direct");
        Ok(())
    }

    /// Says where one query, run in the database `name` on `server`, does not stand for PgBouncer's several.
    fn remark_on_reach(&mut self, databases: &[Entry<'_>], name: &str, server: &Settings) {
        let is_elsewhere =
            |own: &Settings| ["host", "port"].iter().any(|key| own.text(key) != server.text(key));
        if databases.iter().any(|(_, own)| is_elsewhere(own)) {
            let remark =
                format!("auth_query now asks only the server of {name}, for the users of all databases");
            self.remarks.push(remark);
        }
        if !has_user(&self.ini.globals) && !databases.iter().all(|(_, own)| has_user(own)) {
            let remark =
                "USERS THAT auth_query FINDS CAN NOW ASK FOR EVERY DATABASE, not only those with auth_user";
            self.remarks.push(remark.into());
        }
    }
}

fn has_user(settings: &Settings) -> bool {
    settings.0.iter().any(|setting| setting.name == "auth_user" && !setting.value.is_empty())
}
