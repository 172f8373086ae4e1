//! Where a PostgreSQL server is and how to log in to it, from a libpq connection URL.

use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use percent_encoding::percent_decode_str;

use super::error::{Problem, suggest};
use super::value::{Parse, Secret, words};

const DEFAULT_PORT: u16 = 5432;
const PARAMETERS: [&str; 15] = [
    "application_name",
    "channel_binding",
    "connect_timeout",
    "dbname",
    "host",
    "options",
    "password",
    "port",
    "sslcert",
    "sslkey",
    "sslmode",
    "sslnegotiation",
    "sslrootcert",
    "target_session_attrs",
    "user",
];

words! {
    /// libpq's `sslmode`.
    SslMode {
        Disable = "disable",
        Allow = "allow",
        Prefer = "prefer",
        Require = "require",
        VerifyCa = "verify-ca",
        VerifyFull = "verify-full",
    }
}

impl SslMode {
    pub(crate) fn allows_plaintext(self) -> bool {
        matches!(self, Self::Disable | Self::Allow | Self::Prefer)
    }
}

words! {
    /// libpq's `channel_binding`.
    ChannelBinding { Disable = "disable", Prefer = "prefer", Require = "require" }
}

words! {
    /// libpq's `sslnegotiation`.
    SslNegotiation { Postgres = "postgres", Direct = "direct" }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Host {
    Tcp {
        host: String,
        port: u16,
    },
    /// The socket is `dir/.s.PGSQL.port`.
    Unix {
        dir: PathBuf,
        port: u16,
    },
}

/// `Display` leaves out the password.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ServerUrl {
    /// Never empty. With several, the pool follows the one that is the primary.
    pub hosts: Vec<Host>,
    /// Empty if the URL names none, which only a database of direct users may do.
    pub user: String,
    pub password: Option<Secret>,
    pub database: String,
    pub ssl_mode: SslMode,
    pub ssl_negotiation: SslNegotiation,
    /// `None` means the system's roots.
    pub ssl_root_cert: Option<PathBuf>,
    pub ssl_cert: Option<PathBuf>,
    pub ssl_key: Option<PathBuf>,
    pub channel_binding: ChannelBinding,
    pub connect_timeout: Duration,
    pub application_name: Option<String>,
    pub options: Option<String>,
}

/// A server role to log in as, in place of the URL's.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Role {
    pub name: String,
    pub password: Option<Secret>,
}

impl ServerUrl {
    /// The same server and database under another role.
    pub(crate) fn with_role(&self, role: &Role) -> Self {
        Self { user: role.name.clone(), password: role.password.clone(), ..self.clone() }
    }

    fn set(&mut self, name: &str, value: String, address: &mut Address) -> Result<(), Problem> {
        let choice = |problem: Problem| Problem::new(format!("bad {name} in the URL"), problem.to_string());
        match name {
            "host" => address.hosts = value.split(',').map(str::to_owned).collect(),
            "port" => address.ports = value.split(',').map(str::to_owned).collect(),
            "user" => self.user = value,
            "password" => self.password = Some(Secret::new(&value)),
            "dbname" => self.database = value,
            "sslmode" => self.ssl_mode = Parse::parse(&value).map_err(choice)?,
            "sslnegotiation" => self.ssl_negotiation = Parse::parse(&value).map_err(choice)?,
            "channel_binding" => self.channel_binding = Parse::parse(&value).map_err(choice)?,
            "sslrootcert" => self.ssl_root_cert = Some(value.into()),
            "sslcert" => self.ssl_cert = Some(value.into()),
            "sslkey" => self.ssl_key = Some(value.into()),
            "application_name" => self.application_name = Some(value),
            "options" => self.options = Some(value),
            "connect_timeout" => {
                self.connect_timeout = Parse::parse(&format!("{value}s")).map_err(|_| {
                    Problem::new("bad connect_timeout in the URL", "write a number of seconds, at least 1")
                })?
            }
            "target_session_attrs" if ["any", "read-write", "primary"].contains(&value.as_str()) => {}
            "target_session_attrs" => {
                let fix = "remove it: the pool follows the primary, and standbys go in `replicas`";
                return Err(Problem::new("target_session_attrs asks for a standby", fix));
            }
            _ => {
                // Not named, because the tail of a password with a raw `?` in it ends up here.
                let fix = suggest(name, PARAMETERS).unwrap_or_default();
                return Err(Problem::new("the URL has an unknown parameter", fix));
            }
        }
        Ok(())
    }

    fn check_tls(&mut self, mode_given: bool) -> Result<(), Problem> {
        if self.ssl_root_cert.take_if(|path| path == Path::new("system")).is_some() {
            if mode_given && self.ssl_mode != SslMode::VerifyFull {
                return Err(Problem::new(
                    "sslrootcert=system trusts every public CA",
                    "use sslmode=verify-full with it",
                ));
            }
            self.ssl_mode = SslMode::VerifyFull;
        }
        if self.ssl_cert.is_some() != self.ssl_key.is_some() {
            return Err(Problem::new("the URL has only one of sslcert and sslkey", "give both"));
        }
        if self.ssl_mode.allows_plaintext() && self.ssl_negotiation == SslNegotiation::Direct {
            return Err(Problem::new(
                "sslnegotiation=direct cannot fall back to plain text",
                "add sslmode=require",
            ));
        }
        Ok(())
    }

    fn blank() -> Self {
        Self {
            hosts: Vec::new(),
            user: String::new(),
            password: None,
            database: String::new(),
            ssl_mode: SslMode::Prefer,
            ssl_negotiation: SslNegotiation::Postgres,
            ssl_root_cert: None,
            ssl_cert: None,
            ssl_key: None,
            channel_binding: ChannelBinding::Prefer,
            connect_timeout: Duration::from_secs(10),
            application_name: None,
            options: None,
        }
    }
}

/// Hosts and ports as two lists, because `?host=` and `?port=` each replace one.
#[derive(Default)]
struct Address {
    hosts: Vec<String>,
    ports: Vec<String>,
}

impl Address {
    fn parse(authority: &str) -> Result<Self, Problem> {
        let mut address = Self::default();
        for part in authority.split(',') {
            let (host, port) = match part.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
                Some((host, rest)) => (host, rest.strip_prefix(':').unwrap_or(rest)),
                None => part.split_once(':').unwrap_or((part, "")),
            };
            address.hosts.push(decode(host)?);
            address.ports.push(port.to_owned());
        }
        Ok(address)
    }

    fn into_hosts(self) -> Result<Vec<Host>, Problem> {
        if self.ports.len() != 1 && self.ports.len() != self.hosts.len() {
            return Err(Problem::new(
                "the URL's hosts and ports do not pair up",
                "give one port, or one for each host",
            ));
        }
        let host = |(host, port): (String, &String)| {
            let port = if port.is_empty() {
                Some(DEFAULT_PORT)
            } else {
                port.parse().ok().filter(|port| *port != 0)
            };
            let port = port.ok_or_else(|| {
                Problem::new("the URL has a bad port", format!("use 1 to 65535, and {ESCAPE}"))
            })?;
            if host.starts_with('/') {
                Ok(Host::Unix { dir: host.into(), port })
            } else if host.is_empty() || host.contains(char::is_whitespace) {
                Err(Problem::new(
                    "the URL has no valid host",
                    "name one, or a socket as ?host=/var/run/postgresql",
                ))
            } else {
                Ok(Host::Tcp { host, port })
            }
        };
        self.hosts.into_iter().zip(self.ports.iter().cycle()).map(host).collect()
    }
}

const ESCAPE: &str = "in a password write / as %2F, ? as %3F and % as %25";

fn decode(text: &str) -> Result<String, Problem> {
    let escapes_are_whole =
        text.split('%').skip(1).all(|rest| rest.bytes().take(2).filter(u8::is_ascii_hexdigit).count() == 2);
    let decoded =
        percent_decode_str(text).decode_utf8().ok().filter(|text| escapes_are_whole && !text.contains('\0'));
    decoded.map(Into::into).ok_or_else(|| Problem::new("the URL has a bad % escape", ESCAPE))
}

impl Parse for ServerUrl {
    const HAS_COMMAS: bool = true;

    fn parse(text: &str) -> Result<Self, Problem> {
        let known =
            |(scheme, _): &(&str, &str)| ["postgres", "postgresql"].contains(&&*scheme.to_ascii_lowercase());
        let (_, rest) = text.trim().split_once("://").filter(known).ok_or_else(|| {
            Problem::new("not a PostgreSQL URL", "write it as postgres://user:password@host:5432/database")
        })?;
        let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (authority, database) = rest.split_once('/').unwrap_or((rest, ""));
        if database.contains('@') {
            return Err(Problem::new("the URL has an @ after its first /", ESCAPE));
        }
        let (login, hosts) = authority.rsplit_once('@').unwrap_or(("", authority));
        let (user, password) = login.split_once(':').unwrap_or((login, ""));

        let mut address = Address::parse(hosts)?;
        let password = Some(decode(password)?).filter(|text| !text.is_empty()).map(|text| Secret::new(&text));
        let mut url = Self { user: decode(user)?, password, database: decode(database)?, ..Self::blank() };
        for pair in query.split('&').filter(|pair| !pair.is_empty()) {
            let (name, value) = pair
                .split_once('=')
                .ok_or_else(|| Problem::new("the URL has a parameter with no value", ESCAPE))?;
            url.set(name, decode(value)?, &mut address)?;
        }
        url.hosts = address.into_hosts()?;
        url.check_tls(query.contains("sslmode="))?;
        if url.database.is_empty() {
            url.database = url.user.clone();
        }
        if url.database.is_empty() {
            return Err(Problem::new(
                "the URL names no database",
                "add it after the host, as in host:5432/app",
            ));
        }
        Ok(url)
    }

    fn masked(&self) -> Option<String> {
        Some(self.to_string())
    }

    fn anchor(&mut self, base: &Path) {
        for path in [&mut self.ssl_root_cert, &mut self.ssl_cert, &mut self.ssl_key].into_iter().flatten() {
            path.anchor(base);
        }
    }
}

impl FromStr for ServerUrl {
    type Err = Problem;

    fn from_str(text: &str) -> Result<Self, Problem> {
        Self::parse(text)
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp { host, port } if host.contains(':') => write!(f, "[{host}]:{port}"),
            Self::Tcp { host, port } => write!(f, "{host}:{port}"),
            Self::Unix { dir, port } => write!(f, "{}:{port}", dir.display()),
        }
    }
}

impl fmt::Display for ServerUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let hosts: Vec<String> = self.hosts.iter().map(|host| host.to_string().replace('/', "%2F")).collect();
        let at = if self.user.is_empty() { "" } else { "@" };
        write!(
            f,
            "postgres://{}{at}{}/{}?sslmode={}",
            self.user,
            hosts.join(","),
            self.database,
            self.ssl_mode
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_of_address_that_libpq_takes_is_read() {
        for (text, expected) in [
            ("postgresql://app@db", "app@db:5432/app?sslmode=prefer"),
            (
                "postgres://a@h1:1,[::1]:2,h3/d?sslmode=verify-ca",
                "a@h1:1,[::1]:2,h3:5432/d?sslmode=verify-ca",
            ),
            ("postgres:///d?host=/run/pg&port=7&user=a", "a@%2Frun%2Fpg:7/d?sslmode=prefer"),
            ("postgres://a@%2Frun%2Fpg/d", "a@%2Frun%2Fpg:5432/d?sslmode=prefer"),
            ("postgres://a@h/d?sslrootcert=system", "a@h:5432/d?sslmode=verify-full"),
        ] {
            assert_eq!(ServerUrl::parse(text).unwrap().to_string(), format!("postgres://{expected}"));
        }
    }

    #[test]
    fn a_password_keeps_its_punctuation() {
        let url = ServerUrl::parse("postgres://a:p@s:s#%2F%25+@h/d").unwrap();
        assert_eq!(url.password.unwrap().expose(), "p@s:s#/%+");
    }

    #[test]
    fn a_bad_url_is_explained_and_never_quoted() {
        for (text, expected) in [
            ("host=h password=hunter2", "not a PostgreSQL URL"),
            ("postgres://a:hunter2/x@h/d", "%2F"),
            ("postgres://a:12?hunter2@h/d", "%3F"),
            ("postgres://a:12?hunter2=@h/d", "unknown parameter"),
            ("postgres://a:hunter2%@h/d", "%25"),
            ("postgres://a:hunter2@h:0/d", "bad port"),
            ("postgres://a:hunter2@/d", "no valid host"),
            ("postgres://a:hunter2@h/d?sslmode=on", "verify-full"),
            ("postgres://a:hunter2@h/d?ssl_mode=require", "did you mean `sslmode`?"),
            ("postgres://a:hunter2@h/d?sslcert=c", "give both"),
        ] {
            let error = ServerUrl::parse(text).unwrap_err().to_string();
            assert!(error.contains(expected) && !error.contains("hunter2"), "{text}: {error}");
        }
    }
}
