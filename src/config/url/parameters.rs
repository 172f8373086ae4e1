//! Gives each parameter of a connection string its meaning, or refuses it by name.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::choices::{AuthMethod, ChannelBinding, SslMode, SslNegotiation, TargetSession, TlsVersion};
use super::syntax::{ESCAPE, Parameter, is_keyword};
use super::{Host, PasswordSource, ServerUrl, TcpTimers};
use crate::config::error::{Problem, suggest};
use crate::config::value::{Parse, Secret};

const DEFAULT_PORT: u16 = 5432;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// The longest duration of any key, which stands for `connect_timeout=0`.
const FOR_EVER: Duration = Duration::from_secs(24 * 24 * 3600);
/// A third of the life of an AWS token.
const PASSWORD_LIFETIME: Duration = Duration::from_secs(300);

const NO_GSS: &str = "Landlord has no GSSAPI; use TLS";
const NO_OAUTH: &str = "Landlord has no OAuth login; give a token as the password, by password_command";
const NO_REVOCATION: &str = "Landlord reads no revocation list for servers; remove it";
const NO_KEYS: &str = "give the password instead";

/// libpq's parameters that Landlord has no part for: the values that ask for nothing, and the advice for others.
const LIMITED: [(&str, &[&str], &str); 20] = [
    ("gssdelegation", &["0"], NO_GSS),
    ("gssencmode", &["disable", "prefer"], NO_GSS),
    ("gsslib", &["gssapi", "sspi"], NO_GSS),
    ("krbsrvname", &["postgres"], NO_GSS),
    ("max_protocol_version", &["3.0", "3.2", "latest"], "use 3.0, 3.2 or latest"),
    ("min_protocol_version", &["3.0"], "Landlord speaks protocol 3.0 to servers; remove it"),
    ("oauth_client_id", &[], NO_OAUTH),
    ("oauth_client_secret", &[], NO_OAUTH),
    ("oauth_issuer", &[], NO_OAUTH),
    ("oauth_scope", &[], NO_OAUTH),
    ("replication", &["0", "false", "off", "no"], "replication connections cannot be pooled"),
    ("requirepeer", &[], "protect the socket's folder by its permissions instead"),
    ("scram_client_key", &[], NO_KEYS),
    ("scram_server_key", &[], NO_KEYS),
    ("service", &[], "write out the service's parameters"),
    // No supported version of PostgreSQL agrees to compression.
    ("sslcompression", &["0", "1"], "use 0"),
    ("sslcrl", &[], NO_REVOCATION),
    ("sslcrldir", &[], NO_REVOCATION),
    ("sslkeylogfile", &[], "Landlord logs no TLS keys; remove it"),
    ("sslpassword", &[], "give sslkey a key with no passphrase"),
];

const HONOURED: [&str; 35] = [
    "application_name",
    "channel_binding",
    "client_encoding",
    "connect_timeout",
    "dbname",
    "fallback_application_name",
    "host",
    "hostaddr",
    "keepalives",
    "keepalives_count",
    "keepalives_idle",
    "keepalives_interval",
    "load_balance_hosts",
    "options",
    "passfile",
    "password",
    "password_command",
    "password_file",
    "password_lifetime",
    "port",
    "require_auth",
    "requiressl",
    "ssl",
    "ssl_max_protocol_version",
    "ssl_min_protocol_version",
    "sslcert",
    "sslcertmode",
    "sslkey",
    "sslmode",
    "sslnegotiation",
    "sslrootcert",
    "sslsni",
    "target_session_attrs",
    "tcp_user_timeout",
    "user",
];

/// The last value of each parameter. As in libpq, an empty one counts as absent.
struct Given(BTreeMap<String, String>);

fn bad(name: &str, fix: impl ToString) -> Problem {
    Problem::new(format!("bad {name} in the URL"), fix.to_string())
}

fn unsupported(name: &str, fix: &str) -> Problem {
    Problem::new(format!("the URL's {name} asks for what is not supported"), fix)
}

fn check_name(Parameter { name, value, may_be_secret }: &Parameter) -> Result<(), Problem> {
    match LIMITED.iter().find(|(known, ..)| known == name) {
        Some((_, harmless, _)) if value.is_empty() || harmless.contains(&value.as_str()) => Ok(()),
        Some((_, _, fix)) => Err(unsupported(name, fix)),
        None if HONOURED.contains(&name.as_str()) => Ok(()),
        None if *may_be_secret || !is_keyword(name) => {
            Err(Problem::new("the URL has an unknown parameter", format!("remove it, or {ESCAPE}")))
        }
        None => {
            let fix = suggest(name, HONOURED).unwrap_or_else(|| "remove it".into());
            Err(Problem::new(format!("the URL has the unknown parameter `{name}`"), fix))
        }
    }
}

pub(super) fn build(parameters: Vec<Parameter>) -> Result<ServerUrl, Problem> {
    parameters.iter().try_for_each(check_name)?;
    let given = Given(parameters.into_iter().map(|parameter| (parameter.name, parameter.value)).collect());
    let (user, owned) = (given.text("user").unwrap_or_default(), |name| given.text(name).map(str::to_owned));
    let mut url = ServerUrl {
        password: given.parsed("password")?,
        password_source: given.password_source()?.map(Box::new),
        forbidden_auth: given.forbidden_auth()?,
        hosts: given.hosts()?,
        user: user.to_owned(),
        database: given.text("dbname").unwrap_or(user).to_owned(),
        ssl_mode: given.ssl_mode()?,
        ssl_negotiation: given.parsed("sslnegotiation")?.unwrap_or(SslNegotiation::Postgres),
        ssl_root_cert: given.parsed::<PathBuf>("sslrootcert")?.filter(|path| path != Path::new("system")),
        ssl_cert: given.parsed("sslcert")?,
        ssl_key: given.parsed("sslkey")?,
        ssl_sni: given.parsed("sslsni")?.unwrap_or(true),
        tls_versions: given.parsed("ssl_min_protocol_version")?.unwrap_or(TlsVersion::V1_2)
            ..=given.parsed("ssl_max_protocol_version")?.unwrap_or(TlsVersion::V1_3),
        channel_binding: given.parsed("channel_binding")?.unwrap_or(ChannelBinding::Prefer),
        connect_timeout: given.connect_timeout()?,
        tcp: given.tcp_timers()?,
        target: given.parsed("target_session_attrs")?.unwrap_or(TargetSession::Any),
        shuffles_addresses: given.word("load_balance_hosts", &["disable", "random"])? == Some("random"),
        application_name: owned("application_name").or_else(|| owned("fallback_application_name")),
        // The pooler's own text is UTF-8, whatever its locale.
        client_encoding: owned("client_encoding")
            .map(|name| if name == "auto" { "UTF8".into() } else { name }),
        options: owned("options"),
    };
    match given.word("sslcertmode", &["disable", "allow", "require"])? {
        Some("disable") => (url.ssl_cert, url.ssl_key) = (None, None),
        Some("require") => return Err(unsupported("sslcertmode", "use allow or disable")),
        _ => {}
    }
    check(&url).map(|()| url)
}

/// Rules that span parameters.
fn check(url: &ServerUrl) -> Result<(), Problem> {
    let (what, fix) = if url.database.is_empty() {
        ("the URL names no database", "add it after the host, as in host:5432/app")
    } else if url.ssl_cert.is_some() != url.ssl_key.is_some() {
        ("the URL has only one of sslcert and sslkey", "give both")
    } else if url.ssl_mode.allows_plaintext() && url.ssl_negotiation == SslNegotiation::Direct {
        ("sslnegotiation=direct cannot fall back to plain text", "add sslmode=require")
    } else if ![TlsVersion::V1_2, TlsVersion::V1_3].iter().any(|it| url.tls_versions.contains(it)) {
        ("ssl_max_protocol_version is too low", "allow TLSv1.2 or TLSv1.3")
    } else if url.shuffles_addresses && url.hosts.len() > 1 && !url.target.prefers_primary() {
        ("load_balance_hosts cannot spread one pool over several standbys", "list them in `replicas`")
    } else {
        return Ok(());
    };
    Err(Problem::new(what, fix))
}

impl Given {
    fn text(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str).filter(|value| !value.is_empty())
    }

    fn parsed<T: Parse>(&self, name: &str) -> Result<Option<T>, Problem> {
        self.text(name).map(|value| T::parse(value).map_err(|problem| bad(name, problem))).transpose()
    }

    fn word(&self, name: &str, words: &[&str]) -> Result<Option<&str>, Problem> {
        match self.text(name) {
            Some(word) if !words.contains(&word) => {
                Err(bad(name, format!("use one of: {}", words.join(", "))))
            }
            word => Ok(word),
        }
    }

    /// As in libpq, a negative number counts as zero.
    fn number(&self, name: &str, most: u32) -> Result<Option<u32>, Problem> {
        let parse = |text: &str| {
            let number = text.trim().parse::<i32>().ok().map(|number| number.max(0).unsigned_abs());
            number.filter(|number| *number <= most).ok_or_else(|| bad(name, format!("use 0 to {most}")))
        };
        self.text(name).map(parse).transpose()
    }

    fn list(&self, name: &str) -> Vec<&str> {
        self.text(name).map_or_else(Vec::new, |text| text.split(',').collect())
    }

    fn hosts(&self) -> Result<Vec<Host>, Problem> {
        let (names, addresses, ports) = (self.list("host"), self.list("hostaddr"), self.list("port"));
        let count = names.len().max(addresses.len()).max(1);
        if ![names.len(), addresses.len()].iter().all(|length| [0, count].contains(length)) {
            return Err(Problem::new("the URL's host and hostaddr do not pair up", "give as many of each"));
        }
        if ports.len() > 1 && ports.len() != count {
            let fix = "give one port, or one for each host";
            return Err(Problem::new("the URL's hosts and ports do not pair up", fix));
        }
        let item = |list: &[&str], at: usize| list.get(at).or(list.first()).map_or("", |it| *it).to_owned();
        (0..count).map(|at| host(item(&names, at), &item(&addresses, at), &item(&ports, at))).collect()
    }

    fn ssl_mode(&self) -> Result<SslMode, Problem> {
        let is_required = self.parsed("requiressl")? == Some(true) || self.word("ssl", &["true"])?.is_some();
        // An empty variable in a template must not turn the checks off.
        let mode = self.0.get("sslmode").map(|word| SslMode::parse(word).map_err(|it| bad("sslmode", it)));
        match (mode.transpose()?, self.text("sslrootcert")) {
            (None | Some(SslMode::VerifyFull), Some("system")) => Ok(SslMode::VerifyFull),
            (_, Some("system")) => Err(Problem::new(
                "sslrootcert=system trusts every public CA",
                "use sslmode=verify-full with it",
            )),
            (mode, _) if is_required => {
                Ok(mode.filter(|it| !it.allows_plaintext()).unwrap_or(SslMode::Require))
            }
            (mode, _) => Ok(mode.unwrap_or(SslMode::Prefer)),
        }
    }

    fn connect_timeout(&self) -> Result<Duration, Problem> {
        match self.text("connect_timeout") {
            None => Ok(CONNECT_TIMEOUT),
            Some(text) if text.trim().parse::<i32>().is_ok_and(|seconds| seconds <= 0) => Ok(FOR_EVER),
            Some(text) => Duration::parse(&format!("{text}s"))
                .map_err(|_| bad("connect_timeout", "write a number of seconds, or 0 for no limit")),
        }
    }

    /// The limits are those of Linux.
    fn tcp_timers(&self) -> Result<TcpTimers, Problem> {
        let any = i32::MAX.unsigned_abs();
        Ok(TcpTimers {
            keepalives: self.number("keepalives", any)? != Some(0),
            idle_seconds: self.number("keepalives_idle", 32_767)?,
            interval_seconds: self.number("keepalives_interval", 32_767)?,
            count: self.number("keepalives_count", 127)?,
            user_timeout_millis: self.number("tcp_user_timeout", any)?,
        })
    }

    fn forbidden_auth(&self) -> Result<Box<[AuthMethod]>, Problem> {
        use AuthMethod::{Md5, Password, Scram};
        let items = self.list("require_auth");
        let negated = items.iter().filter(|item| item.starts_with('!')).count();
        if negated != 0 && negated != items.len() {
            return Err(bad("require_auth", "put ! before every method or before none"));
        }
        let methods = items.iter().map(|item| AuthMethod::parse(item.strip_prefix('!').unwrap_or(item)));
        let listed: Vec<_> = methods.collect::<Result<_, _>>().map_err(|it| bad("require_auth", it))?;
        if negated == items.len() {
            return Ok(listed.into());
        }
        let supported = [Password, Md5, Scram, AuthMethod::None];
        if !supported.iter().any(|method| listed.contains(method)) {
            return Err(unsupported("require_auth", "allow scram-sha-256, md5, password or none"));
        }
        Ok(supported.into_iter().filter(|method| !listed.contains(method)).collect())
    }

    fn password_source(&self) -> Result<Option<PasswordSource>, Problem> {
        let rivals = ["password", "password_file", "password_command"];
        if rivals.iter().filter_map(|name| self.text(name)).count() > 1 {
            let fix = "give only one of a password, password_file and password_command";
            return Err(Problem::new("the URL has two passwords", fix));
        }
        let lifetime = self.number("password_lifetime", 24 * 3600)?;
        let Some(line) = self.parsed::<Secret>("password_command")? else {
            if lifetime.is_some() {
                return Err(bad("password_lifetime", "remove it, or add password_command"));
            }
            let passfile = self.parsed("passfile")?.map(PasswordSource::Passfile);
            return Ok(self.parsed("password_file")?.map(PasswordSource::File).or(passfile));
        };
        let lifetime = lifetime.map_or(PASSWORD_LIFETIME, |seconds| Duration::from_secs(seconds.into()));
        Ok(Some(PasswordSource::Command { line, dir: ".".into(), lifetime }))
    }
}

fn host(name: String, address: &str, port: &str) -> Result<Host, Problem> {
    let port = if port.is_empty() { Some(DEFAULT_PORT) } else { port.parse().ok().filter(|port| *port != 0) };
    let port =
        port.ok_or_else(|| Problem::new("the URL has a bad port", format!("use 1 to 65535, and {ESCAPE}")))?;
    if !address.is_empty() {
        let ip: IpAddr = address.parse().map_err(|_| bad("hostaddr", "write an IPv4 or IPv6 address"))?;
        let host = if name.is_empty() { address.to_owned() } else { name };
        Ok(Host::Tcp { host, port, address: Some(ip) })
    } else if name.starts_with('/') {
        Ok(Host::Unix { dir: name.into(), port })
    } else if name.is_empty() || name.contains(char::is_whitespace) {
        Err(Problem::new("the URL has no valid host", "name one, or a socket as ?host=/var/run/postgresql"))
    } else {
        Ok(Host::Tcp { host: name, port, address: None })
    }
}
