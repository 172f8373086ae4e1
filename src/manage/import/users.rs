//! userlist.txt, `[users]` and the console's users.

use std::collections::BTreeMap;
use std::path::Path;

use super::access::{Access, Login};
use super::databases::{DatabaseEntry, pool_mode};
use super::ini::{Ini, Setting, Settings, locate};
use super::{Import, ImportError};
use crate::config::Parse;
use crate::config::tenancy::{UserName, is_md5_hash};
use crate::proxy::auth::userlist;

pub(super) fn read_auth_file(ini: &Ini, path: &Path) -> Result<BTreeMap<String, String>, ImportError> {
    let Some(name) = ini.globals.text("auth_file") else { return Ok(BTreeMap::new()) };
    let entries = userlist::entries(&locate(name, path))?;
    Ok(entries.into_iter().collect())
}

impl Import<'_> {
    pub(super) fn users(
        &mut self,
        access: &Access,
        databases: &[DatabaseEntry<'_>],
    ) -> Result<(), ImportError> {
        let Ini { globals, users, .. } = self.ini;
        if access.users.is_empty() && !self.has_auth_query {
            self.remarks.push("there are no users, so nobody can log in; add some, as [users.NAME]".into());
        }
        check_client_cap(globals)?;
        if globals.count("max_user_connections")?.is_some() && self.has_auth_query {
            let reason = "users that only auth_query knows are capped by [databases.NAME.direct] alone";
            globals.remark("max_user_connections", reason);
        }
        for (name, login) in &access.users {
            let own = users.take(name).map(Setting::parameters).transpose()?.unwrap_or_default();
            if login.by_password && self.password_of(name).is_some_and(is_md5_hash) {
                self.unresolved.push(format!(
                    "user {name} has only an MD5 hash, which cannot serve a SCRAM login; put its password, or a \
                     verifier from `landlord hash-password`, in the auth_file and import again"
                ));
            }
            match (UserName::parse(name), self.unusable(name, *login)) {
                (Err(problem), _) => self.remarks.push(format!("user {name:?} is left out: {problem}")),
                (_, Some(cause)) => self.shut_out(name, cause, self.has_auth_query && access.admits_others),
                (_, None) => {
                    self.user(name, *login, &own, databases)?;
                    self.parameters.push(own);
                }
            }
        }
        Ok(())
    }

    /// Why the user cannot log in, if so.
    fn unusable(&self, name: &str, login: Login) -> Option<Unusable> {
        match self.password_of(name) {
            _ if login.by_certificate => None,
            _ if !login.by_password => Some(Unusable::NoRule),
            // PgBouncer does not ask the auth query about a user of the auth_file.
            Some("") => Some(Unusable::NoPassword),
            _ if self.has_auth_query => None,
            None => Some(Unusable::NoPassword),
            Some(secret) => is_md5_hash(secret).then_some(Unusable::Md5Hash),
        }
    }

    /// A user with no section would be let in by `query_direct`, so it then gets a password that nobody has.
    fn shut_out(&mut self, name: &str, cause: Unusable, is_query_direct: bool) {
        self.remarks.push(format!("user {name} is left out: {cause}"));
        if is_query_direct {
            self.draft.section(&["users", name]);
            self.draft.key("direct", true, "");
            let random = hex::encode(rand::random::<[u8; 16]>());
            self.draft.key("password", random, "random, so that the auth query does not let this user in");
        }
    }

    fn user(
        &mut self,
        name: &str,
        login: Login,
        own: &Settings,
        databases: &[DatabaseEntry<'_>],
    ) -> Result<(), ImportError> {
        let globals = &self.ini.globals;
        self.draft.section(&["users", name]);
        self.draft.key("direct", true, "");
        let password = self.password_of(name).filter(|secret| !secret.is_empty() && !is_md5_hash(secret));
        match password.map(str::to_owned) {
            Some(password) if login.by_password => self.draft.key("password", password, ""),
            Some(password) => self.server_password(name, password, databases),
            None => {}
        }
        if login.by_certificate {
            self.draft.key("certificate", name, "");
        }
        if globals.list("admin_users").contains(&name) {
            self.draft.key("admin", true, "admin_users");
        } else if globals.list("stats_users").contains(&name) {
            self.draft.key("monitor", true, "stats_users");
        }
        if let Some(mode) = pool_mode(own)? {
            self.draft.key("pool_mode", mode.as_str(), "");
        }
        let cap = own.count("max_user_connections")?.or(globals.count("max_user_connections")?);
        // Our key replaces the databases' pool sizes, so a cap above them must not be written.
        let size = own.pool_size("pool_size")?;
        let cap = cap.filter(|&cap| cap < size.unwrap_or(self.largest_pool)).or(size);
        if let Some(cap) = cap {
            self.draft.key("max_connections", cap, "pool_size or max_user_connections, in each database");
        }
        check_client_cap(own)
    }

    /// For a certificate's user, whose password only the server sees. Its `role` overrides a database's `user=`.
    fn server_password(&mut self, name: &str, password: String, databases: &[DatabaseEntry<'_>]) {
        let forced: Vec<_> = databases.iter().map(|(_, own)| own.text("user").is_some()).collect();
        if !forced.contains(&true) {
            self.draft.key("role", name, "");
            self.draft.key("role_password", password, "");
        } else if forced.contains(&false) {
            self.unresolved.push(format!(
                "user {name} has a certificate, and databases both with and without user=; if the server asks for \
                 its password, set `role` and `role_password`, and limit its `databases` to those without"
            ));
        }
    }
}

#[derive(Debug, thiserror::Error)]
enum Unusable {
    #[error("no HBA rule lets it in with a password or a certificate")]
    NoRule,
    #[error("it has no password; give it one, or a verifier from `landlord hash-password`")]
    NoPassword,
    #[error("it has only an MD5 hash")]
    Md5Hash,
}

fn check_client_cap(settings: &Settings) -> Result<(), ImportError> {
    if settings.count("max_user_client_connections")?.is_some() {
        let fix = "no key caps one user's clients; max_clients under [databases.NAME.direct] caps each user's there";
        settings.leave_unresolved("max_user_client_connections", fix);
    }
    Ok(())
}
