//! `[databases]`, and the global settings that are each database's defaults.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::ini::{Setting, Settings};
use super::{Import, ImportError};
use crate::config::{DatabaseName, Parse};
use crate::tenancy::{is_md5_hash, is_scram_verifier};

const DEFAULT_POOL_SIZE: u32 = 20;
const DEFAULT_AUTH_QUERY: &str = "SELECT rolname, rolpassword FROM pg_authid \
    WHERE rolname = $1 AND rolcanlogin AND (rolvaliduntil IS NULL OR rolvaliduntil > now())";

const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
const RESERVED_IN_QUERY: &AsciiSet = &RESERVED.remove(b'/');

impl<'a> Import<'a> {
    pub(super) fn databases(&mut self, fallbacks: &[String]) -> Result<(), ImportError> {
        let entries = self.entries(fallbacks)?;
        let mut all = Vec::new();
        for (name, setting) in &entries {
            let parameters = setting.parameters()?;
            self.database(name, &parameters)?;
            all.push((*name, parameters));
        }
        self.auth_query(&all)?;
        self.parameters.extend(all.into_iter().map(|(_, parameters)| parameters));
        Ok(())
    }

    /// Each database's name with its entry, the `*` entry standing in for `fallbacks`.
    fn entries<'n>(&self, fallbacks: &'n [String]) -> Result<Vec<(&'n str, &'a Setting)>, ImportError>
    where
        'a: 'n,
    {
        let mut entries: Vec<(&str, &Setting)> = Vec::new();
        for setting in &self.ini.databases.0 {
            setting.carry();
            entries.retain(|(name, _)| *name != setting.name);
            entries.push((&setting.name, setting));
        }
        match entries.iter().position(|(name, _)| *name == "*").map(|at| entries.remove(at).1) {
            Some(fallback) => {
                fallback.remark(
                    "there is no fallback database; each needs a section, which --database NAME writes",
                );
                for name in fallbacks {
                    if entries.iter().all(|(known, _)| known != name) {
                        entries.push((name, fallback));
                    }
                }
            }
            None if fallbacks.is_empty() => {}
            None => {
                return Err(ImportError("--database fills in a * entry, and [databases] has none".into()));
            }
        }
        entries.retain(|(name, setting)| {
            DatabaseName::parse(name)
                .map_err(|problem| setting.remark(format!("left out: {problem}")))
                .is_ok()
        });
        if entries.is_empty() {
            let fix = "if it has only a * entry, name each database with --database NAME";
            return Err(ImportError(format!("{} has no database to import; {fix}", self.path.display())));
        }
        Ok(entries)
    }

    fn database(&mut self, name: &str, own: &Settings) -> Result<(), ImportError> {
        let globals = &self.ini.globals;
        let forced_user = own.text("user");
        let password = own.text("password").or_else(|| self.password_of(forced_user?));
        if password.is_some_and(is_hashed) {
            own.remark(
                "user",
                "its password is hashed; put the plain one in the url if the server asks for it",
            );
        }
        let login = forced_user.map(|user| (user, password.filter(|password| !is_hashed(password))));
        let url = self.url(own, login, own.text("dbname").unwrap_or(name))?;

        self.draft.section(&["databases", name]);
        self.draft.key("url", url, "");
        match forced_user {
            Some(_) => self.draft.key("direct_role", "url", "user=: everyone shares the URL's role"),
            None => self.draft.key("direct_role", "own", "each user has the server role of its own name"),
        }
        let default_mode = pool_mode(globals)?;
        self.draft.key("pool_mode", pool_mode(own)?.or(default_mode).unwrap_or("session"), "");
        let pool_size = self.sizes(own, forced_user.is_some())?;
        let default_lifetime = globals.seconds("server_lifetime")?;
        match own.seconds("server_lifetime")?.or(default_lifetime) {
            Some(time) if time == "off" => {
                self.draft.key("server_lifetime", "1ms", "0: use each server once")
            }
            Some(time) => self.draft.key("server_lifetime", time, ""),
            None => {}
        }
        if let Some(time) = globals.seconds("server_idle_timeout")? {
            self.draft.key("server_idle_timeout", time, "");
        }
        self.limits(name, pool_size)
    }

    /// Returns the size of one user's pool.
    fn sizes(&mut self, own: &Settings, has_one_pool: bool) -> Result<u32, ImportError> {
        let globals = &self.ini.globals;
        let either = |name, global| Ok::<_, ImportError>(own.count(name)?.or(globals.count(global)?));
        let pool_size = either("pool_size", "default_pool_size")?.unwrap_or(DEFAULT_POOL_SIZE);
        let cap = either("max_db_connections", "max_db_connections")?;
        let total = if has_one_pool {
            let total = cap.map_or(pool_size, |cap| cap.min(pool_size));
            if let Some(warm) = either("min_pool_size", "min_pool_size")? {
                self.draft.key("min_connections", warm.min(total), "min_pool_size");
            }
            total
        } else {
            // A query may bring users that the auth_file does not list.
            let pools = self.passwords.len().max(5) as u32;
            cap.unwrap_or(pool_size.saturating_mul(pools))
        };
        let note = if cap.is_some() { "max_db_connections" } else { "for all users together" };
        self.draft.key("max_connections", total, note);
        Ok(pool_size)
    }

    fn limits(&mut self, database: &str, pool_size: u32) -> Result<(), ImportError> {
        let globals = &self.ini.globals;
        self.draft.section(&["databases", database, "direct"]);
        self.draft.key("max_connections", pool_size, "pool_size, for each user");
        let wait = globals.seconds("query_wait_timeout")?.unwrap_or_else(|| "120s".into());
        self.draft.key("queue_timeout", if wait == "off" { "24days" } else { &wait }, "query_wait_timeout");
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

    /// PgBouncer asks the database that the client named; we ask one for all, since roles are a server's.
    fn auth_query(&mut self, databases: &[(&str, Settings)]) -> Result<(), ImportError> {
        let globals = &self.ini.globals;
        let has_user =
            |settings: &Settings| settings.0.iter().any(|s| s.name == "auth_user" && !s.value.is_empty());
        let Some((name, own)) = databases.iter().find(|(_, own)| has_user(globals) || has_user(own)) else {
            ["auth_query", "auth_dbname"]
                .iter()
                .for_each(|name| globals.remark(name, "unused without auth_user"));
            return Ok(());
        };
        let either = |name| own.text(name).or(globals.text(name));
        let user = either("auth_user").unwrap_or_default();
        let (name, server) = match either("auth_dbname") {
            Some(asked) => {
                (asked, databases.iter().find(|(name, _)| *name == asked).map_or(own, |(_, own)| own))
            }
            None => (*name, own),
        };
        let password = self.password_of(user).filter(|password| !is_hashed(password));
        let has_password = password.is_some();
        let url = self.url(server, Some((user, password)), server.text("dbname").unwrap_or(name))?;
        if !has_password {
            self.remarks.push(format!(
                "auth_user {user} has no plain password; add it to query_url if the server asks"
            ));
        }
        if databases
            .iter()
            .any(|(_, other)| ["host", "port"].iter().any(|key| other.text(key) != server.text(key)))
        {
            self.remarks.push(format!(
                "auth_query now asks only the server of {name}, for the users of all databases"
            ));
        }
        if !has_user(globals) && !databases.iter().all(|(_, own)| has_user(own)) {
            self.remarks.push(
                "USERS THAT auth_query FINDS CAN NOW ASK FOR EVERY DATABASE, not only those with auth_user"
                    .into(),
            );
        }
        self.has_auth_query = true;
        self.draft.section(&["auth"]);
        self.draft.key("query", either("auth_query").unwrap_or(DEFAULT_AUTH_QUERY), "");
        self.draft.key("query_url", url, "auth_user");
        self.draft.key("query_direct", true, "users that only the query knows are direct");
        Ok(())
    }

    fn url(
        &self,
        own: &Settings,
        login: Option<(&str, Option<&str>)>,
        database: &str,
    ) -> Result<String, ImportError> {
        let escape = |text| utf8_percent_encode(text, RESERVED);
        let login = match login {
            Some((user, Some(password))) => format!("{}:{}@", escape(user), escape(password)),
            Some((user, None)) => format!("{}@", escape(user)),
            None => String::new(),
        };
        let port = own.count("port")?.unwrap_or(5432);
        let mut hosts = own.list("host");
        match hosts.len() {
            0 => hosts.push(self.ini.globals.text("unix_socket_dir").unwrap_or("/tmp")),
            1 => {}
            _ => own.remark("host", "connections go to whichever host is the primary, not to each in turn"),
        }
        let address = |host: &&str| {
            let host = host.trim_matches(['[', ']']);
            if host.contains(':') {
                format!("[{host}]:{port}")
            } else {
                format!("{}:{port}", utf8_percent_encode(host, RESERVED))
            }
        };
        let hosts: Vec<String> = hosts.iter().map(address).collect();
        Ok(format!(
            "postgres://{login}{}/{}?{}",
            hosts.join(","),
            escape(database),
            self.url_parameters(own)?
        ))
    }

    fn url_parameters(&self, own: &Settings) -> Result<String, ImportError> {
        let globals = &self.ini.globals;
        let options: Vec<String> = ["datestyle", "timezone"]
            .into_iter()
            .filter_map(|name| Some(format!("-c {name}={}", own.text(name)?.replace(' ', "\\ "))))
            .collect();
        let timeout = globals.seconds("server_connect_timeout")?;
        let parameters = [
            ("sslmode", globals.word("server_tls_sslmode").or_else(|| Some("prefer".into()))),
            ("sslrootcert", self.file("server_tls_ca_file")),
            ("sslcert", self.file("server_tls_cert_file")),
            ("sslkey", self.file("server_tls_key_file")),
            (
                "connect_timeout",
                timeout
                    .and_then(|time| humantime::parse_duration(&time).ok())
                    .map(|time| time.as_secs_f64().ceil().to_string()),
            ),
            ("application_name", own.text("application_name").map(str::to_owned)),
            ("options", Some(options.join(" ")).filter(|options| !options.is_empty())),
        ];
        let pair = |(name, value): (&str, Option<String>)| {
            Some(format!("{name}={}", utf8_percent_encode(&value?, RESERVED_IN_QUERY)))
        };
        Ok(parameters.into_iter().filter_map(pair).collect::<Vec<_>>().join("&"))
    }
}

fn is_hashed(password: &str) -> bool {
    is_md5_hash(password) || is_scram_verifier(password)
}

pub(super) fn pool_mode(settings: &Settings) -> Result<Option<&'static str>, ImportError> {
    let Some(setting) = settings.take("pool_mode") else { return Ok(None) };
    match setting.value.to_ascii_lowercase().as_str() {
        "session" => Ok(Some("session")),
        "transaction" => Ok(Some("transaction")),
        "statement" => {
            setting
                .remark("statement became transaction, which also allows transactions of several statements");
            Ok(Some("transaction"))
        }
        _ => {
            Err(setting
                .error("expected session, transaction or statement; a comment needs a line of its own"))
        }
    }
}
