//! Where a PostgreSQL server is and how to log in to it, from a libpq connection string.

mod choices;
mod parameters;
mod syntax;

use std::fmt;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

pub(crate) use self::choices::{
    AuthMethod, ChannelBinding, SslMode, SslNegotiation, TargetSession, TlsVersion,
};
use super::error::Problem;
use super::value::{Parse, Secret};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Host {
    Tcp {
        host: String,
        port: u16,
        /// libpq's `hostaddr`. With one, the name is not looked up, and serves only for TLS.
        address: Option<IpAddr>,
    },
    /// The socket is `dir/.s.PGSQL.port`.
    Unix { dir: PathBuf, port: u16 },
}

/// `Display` leaves out the password.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ServerUrl {
    /// Never empty. With several, the pool follows the one that is the primary.
    pub hosts: Vec<Host>,
    /// Empty if the URL names none, which only a database of direct users may do.
    pub user: String,
    pub password: Option<Secret>,
    /// Consulted if there is no `password`.
    pub password_source: Option<Box<PasswordSource>>,
    pub database: String,
    pub ssl_mode: SslMode,
    pub ssl_negotiation: SslNegotiation,
    /// `None` means the system's roots.
    pub ssl_root_cert: Option<PathBuf>,
    pub ssl_cert: Option<PathBuf>,
    pub ssl_key: Option<PathBuf>,
    pub ssl_sni: bool,
    pub tls_versions: std::ops::RangeInclusive<TlsVersion>,
    pub channel_binding: ChannelBinding,
    /// libpq's `require_auth`, as the methods that it rules out.
    pub forbidden_auth: Box<[AuthMethod]>,
    pub connect_timeout: Duration,
    pub tcp: TcpTimers,
    pub target: TargetSession,
    /// libpq's `load_balance_hosts=random`.
    pub shuffles_addresses: bool,
    pub application_name: Option<String>,
    pub client_encoding: Option<String>,
    pub options: Option<String>,
}

/// Where a password comes from that changes while the pooler runs.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum PasswordSource {
    /// A file with nothing but the password of the URL's own user.
    File(PathBuf),
    /// A file in the format of `.pgpass`.
    Passfile(PathBuf),
    /// A shell command, which is run in `dir` and prints a password that is used for `lifetime`.
    Command { line: Secret, dir: PathBuf, lifetime: Duration },
}

/// libpq's `keepalives*` and `tcp_user_timeout`. `None` takes the pooler's default, and zero the system's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct TcpTimers {
    pub keepalives: bool,
    pub idle_seconds: Option<u32>,
    pub interval_seconds: Option<u32>,
    pub count: Option<u32>,
    pub user_timeout_millis: Option<u32>,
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
        let mut url = Self { user: role.name.clone(), password: role.password.clone(), ..self.clone() };
        url.password_source
            .take_if(|source| matches!(**source, PasswordSource::File(_)) && role.name != self.user);
        url
    }

    /// The same login at one host, whether that is a primary or a standby.
    pub(crate) fn at(&self, host: &Host) -> Self {
        Self { hosts: vec![host.clone()], target: TargetSession::Any, ..self.clone() }
    }

    /// What its sessions must be. Several hosts mean the primary, unless the URL says otherwise.
    pub(crate) fn wanted(&self) -> TargetSession {
        match self.target {
            TargetSession::Any if self.hosts.len() > 1 => TargetSession::Primary,
            target => target,
        }
    }
}

impl Host {
    /// The same host with no lookup of its name, so that it leads to this address.
    pub(crate) fn pinned(&self, address: Option<IpAddr>) -> Self {
        match self {
            Self::Tcp { host, port, .. } => Self::Tcp { host: host.clone(), port: *port, address },
            Self::Unix { .. } => self.clone(),
        }
    }

    /// Whether its addresses come from a lookup, and so can change.
    pub(crate) fn is_looked_up(&self) -> bool {
        matches!(self, Self::Tcp { host, address: None, .. } if host.parse::<IpAddr>().is_err())
    }
}

impl Parse for ServerUrl {
    const HAS_COMMAS: bool = true;

    fn parse(text: &str) -> Result<Self, Problem> {
        parameters::build(syntax::split(text.trim())?)
    }

    fn masked(&self) -> Option<String> {
        Some(self.to_string())
    }

    fn anchor(&mut self, base: &Path) {
        let source = self.password_source.as_deref_mut().map(|source| match source {
            PasswordSource::File(path) | PasswordSource::Passfile(path) => path,
            PasswordSource::Command { dir, .. } => dir,
        });
        let files = [self.ssl_root_cert.as_mut(), self.ssl_cert.as_mut(), self.ssl_key.as_mut(), source];
        for path in files.into_iter().flatten() {
            path.anchor(base);
        }
    }

    fn fetches_secrets(&self) -> bool {
        self.password_source.is_some()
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
            Self::Tcp { host, port, .. } if host.contains(':') => write!(f, "[{host}]:{port}"),
            Self::Tcp { host, port, .. } => write!(f, "{host}:{port}"),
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
            ("host = h1,::1 port=7\r\n\tuser='a b' dbname=d\\ e", "a b@h1:7,[::1]:7/d e?sslmode=prefer"),
            ("hostaddr=127.0.0.1 user=a requiressl=1", "a@127.0.0.1:5432/a?sslmode=require"),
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
            ("hunter2", "not a PostgreSQL URL"),
            ("mysql://a:hunter2@h/d?x=1", "not a PostgreSQL URL"),
            ("host=h password=my hunter2", "has no ="),
            ("host=h password='hunter2", "closing quote"),
            ("host=h password=hunter2 colour=red", "unknown parameter `colour`"),
            ("host=h password=hunter2 gssencmode=require", "gssencmode"),
            ("host=h password=hunter2 password_file=f", "only one"),
            ("host=h,i hostaddr=127.0.0.1 user=a", "pair up"),
            ("host=h require_auth=md5,!none", "require_auth"),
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
