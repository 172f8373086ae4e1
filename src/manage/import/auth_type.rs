//! `auth_type`, and the HBA file that it may point to.

use super::access::{Access, LoginCandidates};
use super::databases::DatabaseEntry;
use super::hba::{self, Method};
use super::ini::locate;
use super::{Import, ImportError};

impl Import<'_> {
    pub(super) fn access(&mut self, databases: &[DatabaseEntry<'_>]) -> Result<Access, ImportError> {
        let globals = &self.ini.globals;
        let console_users = [globals.list("admin_users"), globals.list("stats_users")].concat();
        let names =
            self.passwords.keys().chain(self.ini.users.0.iter().map(|setting| &setting.name)).cloned();
        let candidates = LoginCandidates {
            names: names.chain(console_users.iter().map(|&name| name.to_owned())).collect(),
            console_users,
            has_auth_query: self.has_auth_query,
            databases: databases.iter().map(|(name, _)| *name).collect(),
        };
        let offered = self.offered_transports()?;
        let Some(setting) = globals.take("auth_type") else {
            return Ok(Access::uniform(candidates, offered, false));
        };
        let auth_type = setting.value.to_ascii_lowercase();
        match auth_type.as_str() {
            "scram-sha-256" | "cert" => {}
            "md5" | "plain" => setting.remark("every login is SCRAM, which drivers have spoken since 2018"),
            "trust" | "any" => setting.remark("every user now needs a password, a certificate or a token"),
            "pam" | "ldap" => setting.leave_unresolved(
                "there is no such login, and the passwords below, which it ignored, would now work; give each \
                 user a new `password` or a `certificate`",
            ),
            "hba" => match self.rules() {
                Ok(rules) => return Ok(Access::by_rules(candidates, offered, &rules)),
                Err(error) => setting.leave_unresolved(format!(
                    "NO RULE APPLIES ({error}); mend that and import again, or give each user its `networks`, \
                     `databases` or `certificate`"
                )),
            },
            _ => return Err(setting.malformed("not a known choice")),
        }
        Ok(Access::uniform(candidates, offered, auth_type == "cert"))
    }

    fn rules(&mut self) -> Result<Vec<hba::Rule>, ImportError> {
        let name = self.ini.globals.text("auth_hba_file");
        let rules =
            hba::read(&locate(name.ok_or(ImportError::Incomplete("auth_hba_file is unset"))?, self.path))?;
        for rule in &rules {
            match rule.method {
                Method::Trust => {
                    self.remarks.push(format!("{}: trust: these logins now need a password", rule.place))
                }
                Method::Peer => {
                    self.remarks.push(format!("{}: peer: these logins are now refused", rule.place))
                }
                _ => {}
            }
        }
        Ok(rules)
    }
}
