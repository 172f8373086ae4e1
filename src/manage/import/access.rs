//! Who may log in, and how: `auth_type`, and the HBA file that it may point to.

use std::collections::{BTreeMap, BTreeSet};

use super::hba::{self, Change, Line};
use super::ini::locate;
use super::{Import, ImportError};
use crate::config::hba::{Connection, Method};

/// The transports that clients may use.
#[derive(Clone, Copy)]
pub(super) struct Transports {
    pub socket: bool,
    pub tls: bool,
    pub plain: bool,
}

/// The ways in which one user may prove itself.
#[derive(Clone, Copy)]
pub(super) struct Login {
    pub by_password: bool,
    pub by_certificate: bool,
}

pub(super) struct Access {
    pub transports: Transports,
    pub users: BTreeMap<String, Login>,
    /// Whether users that only the auth query knows may log in.
    pub admits_others: bool,
    /// For `auth.rules`.
    pub rules: Option<Vec<String>>,
}

impl Import<'_> {
    pub(super) fn access(&mut self) -> Result<Access, ImportError> {
        let globals = &self.ini.globals;
        let console_users = [globals.list("admin_users"), globals.list("stats_users")].concat();
        let listed = self.passwords.keys().chain(self.ini.users.0.iter().map(|setting| &setting.name));
        let names: BTreeSet<_> =
            listed.cloned().chain(console_users.into_iter().map(str::to_owned)).collect();
        let transports = self.offered_transports()?;
        let auth_type = globals.word("auth_type").unwrap_or_default();
        match (globals.take("auth_type"), auth_type.as_str()) {
            (None, _) | (_, "scram-sha-256" | "cert") => {}
            (Some(setting), "md5" | "plain") => {
                setting.remark("every login is SCRAM, which drivers have spoken since 2018")
            }
            (Some(setting), "trust" | "any") => {
                setting.remark("every user now needs a password, a certificate or a token")
            }
            (Some(setting), "pam" | "ldap") => setting.leave_unresolved(
                "there is no such login, and the passwords below, which it ignored, would now work; give each \
                 user a new `password` or a `certificate`",
            ),
            (Some(setting), "hba") => match self.hba_lines() {
                Ok(lines) => return Ok(self.access_by_rules(names, transports, lines)),
                Err(error) => setting.leave_unresolved(format!(
                    "NO RULE APPLIES ({error}); mend that and import again, or write `rules` under [auth]"
                )),
            },
            (Some(setting), _) => return Err(setting.malformed("not a known choice")),
        }
        let login = Login { by_password: auth_type != "cert", by_certificate: auth_type == "cert" };
        let users = names.into_iter().map(|name| (name, login)).collect();
        Ok(Access { transports, users, admits_others: login.by_password, rules: None })
    }

    fn hba_lines(&self) -> Result<Vec<Line>, ImportError> {
        let name = self.ini.globals.text("auth_hba_file");
        hba::read(&locate(name.ok_or(ImportError::Incomplete("auth_hba_file is unset"))?, self.path))
    }

    fn access_by_rules(
        &mut self,
        mut names: BTreeSet<String>,
        offered: Transports,
        lines: Vec<Line>,
    ) -> Access {
        for Line { place, change, rule, .. } in &lines {
            match change {
                Some(Change::Trust) => self.remarks.push(format!("{place}: trust: these logins now need a password")),
                Some(Change::Peer) => self.remarks.push(format!("{place}: peer: these logins are now refused")),
                Some(Change::Unsupported) => self.unresolved.push(format!(
                    "{place}: has a method or an option that Landlord lacks, so its line in auth.rules rejects; \
                     end that in `password` or `cert`, and give its users one"
                )),
                None if rule.method == Method::Certificate && self.has_auth_query => self.remarks.push(format!(
                    "{place}: cert: only for users that have `certificate`, whose passwords the auth query is not \
                     asked for"
                )),
                None => {}
            }
        }
        let having = |method| lines.iter().map(|line| &line.rule).filter(move |rule| rule.method == method);
        if self.has_auth_query {
            names.extend(having(Method::Certificate).flat_map(|rule| rule.named_users()).map(str::to_owned));
        }
        let login = |name: &str| Login {
            by_password: having(Method::Password).any(|rule| rule.covers_user(name)),
            by_certificate: offered.tls && having(Method::Certificate).any(|rule| rule.covers_user(name)),
        };
        let socket =
            offered.socket && having(Method::Password).any(|rule| rule.connection == Connection::Local);
        Access {
            transports: Transports { socket, ..offered },
            users: names.iter().map(|name| (name.clone(), login(name))).collect(),
            admits_others: true,
            rules: Some(lines.iter().map(|line| line.text.clone()).collect()),
        }
    }
}
