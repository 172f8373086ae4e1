//! The sections that turn a feature on: `[tls]`, `[auth]`, `[catalog]` and `[http]`.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use super::error::Problem;
use super::hba::Rule;
use super::jwt::Jwt;
use super::name::Identifier;
use super::section::{Result, Section};
use super::url::ServerUrl;
use super::value::{Secret, words};

/// TLS towards clients.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Tls {
    pub cert: PathBuf,
    pub key: PathBuf,
    /// Signs the certificates that clients log in with.
    pub client_ca: Option<PathBuf>,
    /// Lists the client certificates that are revoked.
    pub client_crl: Option<PathBuf>,
    /// Refuses plain TCP from loopback too. From elsewhere that depends on `allow_plaintext`.
    pub required: bool,
    /// Ends the handshake of a client that shows no certificate, whatever its user logs in with.
    pub client_cert_required: bool,
}

impl Tls {
    pub(super) fn read(section: &mut Section<'_>) -> Result<Self> {
        let tls = Self {
            cert: section.required("cert", "\"server.crt\"")?,
            key: section.required("key", "\"server.key\"")?,
            client_ca: section.optional("client_ca")?,
            client_crl: section.optional("client_crl")?,
            required: section.or("required", "false")?,
            client_cert_required: section.or("client_cert_required", "false")?,
        };
        if tls.client_cert_required && !(tls.required && tls.client_ca.is_some()) {
            let problem =
                Problem::new("needs a CA, and TLS of every client", "set client_ca and required = true");
            return Err(section.error("client_cert_required", problem));
        }
        Ok(tls)
    }
}

/// Where credentials come from, besides `[users]`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Auth {
    pub userlist: Option<PathBuf>,
    pub query: Option<AuthQuery>,
    pub salt_key: Option<Secret>,
    pub jwt: Option<Jwt>,
    /// `None` puts no condition on a login, and an empty list refuses all.
    pub rules: Option<Vec<Rule>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct AuthQuery {
    pub sql: String,
    pub url: ServerUrl,
    pub cache: Duration,
    /// Whether users that only the query knows, and gives no tenant, log in as direct users.
    pub direct: bool,
}

impl Auth {
    pub(super) fn read(section: &mut Section<'_>) -> Result<Self> {
        let (sql, url) = (section.optional("query")?, section.optional("query_url")?);
        let cache = section.or("query_cache", "1s")?;
        let direct = section.or("query_direct", "false")?;
        let query = match (sql, url) {
            (Some(sql), Some(url)) => Some(AuthQuery { sql, url, cache, direct }),
            (None, None) => None,
            (Some(_), None) => {
                return Err(section.missing("query_url", "\"postgres://auth:password@host/app\""));
            }
            (None, Some(_)) => {
                return Err(section.missing("query", "\"SELECT name, password FROM logins WHERE name = $1\""));
            }
        };
        Ok(Self {
            query,
            userlist: section.optional("userlist")?,
            salt_key: section.optional("salt_key")?,
            rules: section.list("rules")?,
            jwt: section.section("jwt", Jwt::read)?,
        })
    }

    /// Whether a user with no password of its own may still find one.
    pub(crate) fn has_password_source(&self) -> bool {
        self.userlist.is_some() || self.query.is_some()
    }
}

/// Tenants, users and tiers in PostgreSQL tables.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Catalog {
    pub url: ServerUrl,
    pub poll_interval: Duration,
    pub channel: String,
    pub tenants_query: Option<String>,
    pub users_query: Option<String>,
    pub tiers_query: Option<String>,
    pub usage_interval: Duration,
    /// Where the console's export and restore may read and write.
    pub files_dir: Option<PathBuf>,
}

impl Catalog {
    pub(super) fn read(section: &mut Section<'_>) -> Result<Self> {
        Ok(Self {
            url: section.required("url", "\"postgres://catalog:password@127.0.0.1:5432/catalog\"")?,
            poll_interval: section.or("poll_interval", "500ms")?,
            channel: section.or::<Identifier>("channel", "landlord_catalog")?.0,
            tenants_query: section.optional("tenants_query")?,
            users_query: section.optional("users_query")?,
            tiers_query: section.optional("tiers_query")?,
            usage_interval: section.or("usage_interval", "10s")?,
            files_dir: section.optional("files_dir")?,
        })
    }
}

/// Probes, metrics and the status page.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Http {
    pub listen: SocketAddr,
    pub max_tenant_labels: usize,
}

impl Http {
    pub(super) fn read(section: &mut Section<'_>) -> Result<Self> {
        Ok(Self {
            listen: section.required("listen", "\"127.0.0.1:9127\"")?,
            max_tenant_labels: section.or("max_tenant_labels", "100")?,
        })
    }
}

words! {
    LogFormat { Text = "text", Json = "json" }
}

words! {
    LogLevel { Error = "error", Warn = "warn", Info = "info", Debug = "debug" }
}
