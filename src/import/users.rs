//! userlist.txt, `[users]` and the console's users.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use super::databases::pool_mode;
use super::ini::{Ini, Setting, locate};
use super::{Import, ImportError};
use crate::auth::userlist;
use crate::config::Parse;
use crate::tenancy::{UserName, is_md5_hash};

pub(super) fn read_auth_file(ini: &Ini, path: &Path) -> Result<BTreeMap<String, String>, ImportError> {
    let Some(name) = ini.globals.text("auth_file") else { return Ok(BTreeMap::new()) };
    let entries = userlist::entries(&locate(name, path)).map_err(|error| ImportError(error.to_string()))?;
    Ok(entries.into_iter().collect())
}

impl Import<'_> {
    pub(super) fn users(&mut self) -> Result<(), ImportError> {
        let Ini { globals, users, .. } = self.ini;
        let auth_type = globals.word("auth_type").unwrap_or_default();
        match auth_type.as_str() {
            "" | "scram-sha-256" | "cert" => {}
            "md5" | "plain" => {
                globals.remark("auth_type", "every login is SCRAM, which drivers have spoken since 2018")
            }
            _ => globals.remark("auth_type", "every user now needs a password, a certificate or a token"),
        }
        let mut names: BTreeSet<String> = self.passwords.keys().cloned().collect();
        names.extend(users.0.iter().map(|setting| setting.name.clone()));
        names.extend(
            ["admin_users", "stats_users"].iter().flat_map(|list| globals.list(list)).map(str::to_owned),
        );
        if names.is_empty() && !self.has_auth_query {
            self.remarks.push("there are no users, so nobody can log in; add some, as [users.NAME]".into());
        }
        names.iter().try_for_each(|name| self.user(name, auth_type == "cert"))
    }

    fn user(&mut self, name: &str, by_certificate: bool) -> Result<(), ImportError> {
        let Ini { globals, users, .. } = self.ini;
        let own = users.take(name).map(Setting::parameters).transpose()?.unwrap_or_default();
        let password = self.password_of(name).filter(|secret| !secret.is_empty() && !is_md5_hash(secret));
        let password = password.map(str::to_owned);
        if let Err(problem) = UserName::parse(name) {
            self.remarks.push(format!("user {name:?} is left out: {problem}"));
            return Ok(());
        }
        if password.is_none() && !by_certificate && !self.has_auth_query {
            let cause = if self.password_of(name).is_some_and(is_md5_hash) {
                "only an MD5 hash"
            } else {
                "no password"
            };
            let fix = "add its section, with the password or a verifier from `landlord hash-password`";
            self.remarks.push(format!("user {name} is left out: it has {cause}; {fix}"));
            return Ok(());
        }
        self.draft.section(&["users", name]);
        self.draft.key("direct", true, "");
        match password {
            // Only the server sees this password: the client's login is its certificate.
            Some(password) if by_certificate => {
                self.draft.key("role", name, "");
                self.draft.key("role_password", password, "");
            }
            Some(password) => self.draft.key("password", password, ""),
            None => {}
        }
        if by_certificate {
            self.draft.key("certificate", name, "auth_type = cert");
        }
        if globals.list("admin_users").contains(&name) {
            self.draft.key("admin", true, "admin_users");
        } else if globals.list("stats_users").contains(&name) {
            self.draft.key("monitor", true, "stats_users");
        }
        if let Some(mode) = pool_mode(&own)? {
            self.draft.key("pool_mode", mode.as_str(), "");
        }
        let cap = own.count("max_user_connections")?.or(globals.count("max_user_connections")?);
        // Our key replaces the databases' pool sizes, so a cap above them must not be written.
        let size = own.count("pool_size")?;
        if let Some(cap) = cap.filter(|&cap| cap < size.unwrap_or(self.largest_pool)).or(size) {
            self.draft.key("max_connections", cap, "pool_size or max_user_connections, in each database");
        }
        self.parameters.push(own);
        Ok(())
    }
}
