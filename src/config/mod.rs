//! pooler.toml, read into validated types.

mod change;
mod database;
mod directory;
pub(crate) mod draft;
mod environment;
mod error;
mod features;
mod fleet;
pub(crate) mod hba;
mod jwt;
mod name;
mod published;
mod section;
mod source;
pub(crate) mod tenancy;
mod tenants;
#[cfg(test)]
mod tests;
mod text;
mod tiers;
mod tree;
mod url;
mod users;
mod value;
mod wildcard;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use ipnet::IpNet;

pub(crate) use self::change::Reloaded;
pub(crate) use self::database::{Database, DirectRole, PoolMode, Stamp};
pub(crate) use self::error::{ConfigError, Problem, suggest};
pub(crate) use self::features::{Auth, AuthQuery, Catalog, Http, LogFormat, LogLevel, Tls};
pub(crate) use self::fleet::{Redis, RedisTls};
pub(crate) use self::jwt::{Jwt, JwtKeys, TenantKey};
pub(crate) use self::name::{DatabaseName, Identifier, MAX_NAME, name};
pub(crate) use self::published::{Published, Snapshot};
pub(crate) use self::section::KeyValue;
pub(crate) use self::text::{content_lines, read_text, unquote};
pub(crate) use self::url::{
    AuthMethod, ChannelBinding, Host, PasswordSource, Role, ServerUrl, SslMode, SslNegotiation,
    TargetSession, TcpTimers, TlsVersion,
};
pub(crate) use self::value::{Parse, Secret, words};

use self::name::SettingName;
use self::section::{Result, Section};
use self::source::Source;
use self::value::{Mode, Positive, Size, Workers};
use self::wildcard::{Heading, Wildcard};
use crate::config::tenancy::Directory;
use crate::util::memory::MemoryLimits;

pub(crate) const DEFAULT_PATH: &str = "pooler.toml";
/// The key in which `landlord import` lists the restrictions that it could not carry over.
pub(crate) const UNRESOLVED_KEY: &str = "unresolved";
const DEFAULT_LISTEN: &str = "127.0.0.1:6432";
/// The port in the Unix socket's name when there is no TCP listener to take it from.
const USUAL_PORT: u16 = 6432;

/// A whole, valid configuration. docs/configuration.md describes each key.
#[derive(Clone)]
pub(crate) struct Config {
    pub listen: Vec<SocketAddr>,
    pub unix_socket_dir: Option<PathBuf>,
    pub unix_socket_mode: u32,
    pub reuse_port: bool,
    /// Whether clients beyond loopback may go without TLS.
    pub allow_plaintext: bool,
    /// The balancers that begin each connection with a header of the PROXY protocol.
    pub proxy_protocol_from: Vec<IpNet>,
    pub workers: usize,
    pub max_clients: usize,
    pub max_pending_logins: usize,
    pub login_timeout: Duration,
    pub client_idle_timeout: Option<Duration>,
    pub shutdown_timeout: Duration,
    /// In lower case; only letters, digits, `_` and at least one dot.
    pub tenant_setting: String,
    pub max_query_size: usize,
    pub memory: MemoryLimits,
    pub max_prepared_statements: usize,
    pub max_prepared_bytes: usize,
    pub prepare_unnamed: bool,
    pub slow_query: Option<Duration>,
    pub log_format: LogFormat,
    pub log_level: LogLevel,
    pub tls: Option<Tls>,
    pub auth: Auth,
    pub catalog: Option<Catalog>,
    pub redis: Option<Redis>,
    pub http: Option<Http>,
    /// Those that have a section of their own, and so may have tenants.
    pub databases: BTreeMap<DatabaseName, Arc<Database>>,
    pub wildcard: Option<Wildcard>,
    /// The file's own tiers, tenants and users, to which the catalog adds.
    pub directory: Arc<Directory>,
    source: Source,
    entries: Arc<[KeyValue]>,
}

/// By default a tenant has room for the longest statement that it may send, and the process for four tenants'.
fn read_memory(section: &mut Section<'_>, max_query_size: usize) -> Result<MemoryLimits> {
    let four_times = |bytes: usize| format!("{}MiB", bytes.div_ceil(1 << 18).max(256));
    let share = section.or::<Size>("max_tenant_memory", &four_times(max_query_size))?.0;
    Ok(MemoryLimits { total: section.or::<Size>("max_memory", &four_times(share))?.0, share })
}

impl Config {
    pub(crate) fn load(path: &Path) -> Result<Self> {
        Self::read(Source::load(path)?)
    }

    /// Only `listen`, for a probe: the pooler is no less alive while some other key awaits mending.
    pub(crate) fn load_listen(path: &Path) -> Result<Vec<SocketAddr>> {
        let source = Source::load(path)?;
        source.context().open(&source.tree()?)?.list_or("listen", DEFAULT_LISTEN)
    }

    /// Reads `text` as if it were the file at `path`.
    pub(crate) fn parse(text: &str, path: &Path) -> Result<Self> {
        Self::read(Source::of_text(text, path))
    }

    pub(crate) fn path(&self) -> &Path {
        &self.source.path
    }

    /// That of the first address, which also names the Unix socket.
    pub(crate) fn port(&self) -> u16 {
        self.listen.first().map_or(USUAL_PORT, SocketAddr::port)
    }

    pub(crate) fn database(&self, name: &str) -> Option<&Arc<Database>> {
        self.databases.get(name)
    }

    /// Every key with its value and default, and no secret. Tiers, tenants and users are left out.
    pub(crate) fn entries(&self) -> &[KeyValue] {
        &self.entries
    }

    fn read(source: Source) -> Result<Self> {
        let context = source.context();
        let mut config = context.read(&source.tree()?, |section| {
            if section.has(UNRESOLVED_KEY) {
                let what = "lists what the import could not carry over from PgBouncer";
                let problem = Problem::new(what, "make the edit that each item names, then delete this key");
                return Err(section.error(UNRESOLVED_KEY, problem));
            }
            let mut config = Self::read_keys(section, source.clone())?;
            section.each("databases", |heading, section| {
                match heading {
                    Heading::Named(name) => {
                        config.databases.insert(name.clone(), Database::read(name, section)?.into());
                    }
                    Heading::Wildcard => config.wildcard = Some(Wildcard::read(section)?),
                }
                Ok(())
            })?;
            section.expect(&["tiers", "tenants", "users"])?;
            config.check(section)?;
            config.directory = directory::read_directory(section, &config)?.into();
            Ok(config)
        })?;
        config.entries = context.entries.take().into();
        Ok(config)
    }

    fn read_keys(section: &mut Section<'_>, source: Source) -> Result<Self> {
        let max_query_size = section.or::<Size>("max_query_size", "64MiB")?.0;
        Ok(Self {
            listen: section.list_or("listen", DEFAULT_LISTEN)?,
            unix_socket_dir: section.optional("unix_socket_dir")?,
            unix_socket_mode: section.or::<Mode>("unix_socket_mode", "0777")?.0,
            reuse_port: section.or("reuse_port", "false")?,
            allow_plaintext: section.or("allow_plaintext", "false")?,
            proxy_protocol_from: section.list("proxy_protocol_from")?.unwrap_or_default(),
            workers: section.or::<Workers>("workers", "1")?.0,
            max_clients: section.or::<Positive>("max_clients", "20000")?.get() as usize,
            max_pending_logins: section.or::<Positive>("max_pending_logins", "8192")?.get() as usize,
            login_timeout: section.or("login_timeout", "15s")?,
            client_idle_timeout: section.or("client_idle_timeout", "off")?,
            shutdown_timeout: section.or("shutdown_timeout", "30s")?,
            tenant_setting: section.or::<SettingName>("tenant_setting", "app.tenant_id")?.0,
            max_query_size,
            memory: read_memory(section, max_query_size)?,
            max_prepared_statements: section.or::<Positive>("max_prepared_statements", "1000")?.get()
                as usize,
            max_prepared_bytes: section.or::<Size>("max_prepared_bytes", "16MiB")?.0,
            prepare_unnamed: section.or("prepare_unnamed", "false")?,
            slow_query: section.or("slow_query", "off")?,
            log_format: section.or("log_format", "text")?,
            log_level: section.or("log_level", "info")?,
            tls: section.section("tls", Tls::read)?,
            auth: section.defaulted("auth", Auth::read)?,
            catalog: section.section("catalog", Catalog::read)?,
            redis: section.section("redis", Redis::read)?,
            http: section.section("http", Http::read)?,
            databases: BTreeMap::new(),
            wildcard: None,
            directory: Arc::default(),
            source,
            entries: Arc::default(),
        })
    }

    fn is_exposed_in_plaintext(&self) -> bool {
        let exposed = self.listen.iter().any(|address| !address.ip().to_canonical().is_loopback());
        exposed && self.tls.is_none() && !self.allow_plaintext
    }

    /// Rules that span keys.
    fn check(&self, section: &Section<'_>) -> Result<()> {
        let refuse = |key, what, fix| Err(section.error(key, Problem::new(what, fix)));
        if self.databases.is_empty() && self.wildcard.is_none() {
            return refuse(
                "databases",
                "there is none",
                "add [databases.app] with url = \"postgres://…\" below it",
            );
        }
        if self.listen.is_empty() && self.unix_socket_dir.is_none() {
            return refuse("listen", "is empty", "give an address, or set unix_socket_dir");
        }
        if self.is_exposed_in_plaintext() {
            let fix =
                "add [tls] with cert and key, or set allow_plaintext = true on a network that you trust";
            return refuse("listen", "reaches beyond loopback without TLS", fix);
        }
        if self.auth.jwt.is_some() && self.tls.is_none() {
            return refuse("auth", "tokens are accepted only over TLS", "add [tls] with cert and key");
        }
        if self.auth.jwt.as_ref().is_some_and(|jwt| jwt.claims.contains_key(&self.tenant_setting)) {
            return refuse("auth", "jwt.claims names the tenant's setting", "use tenant_claim for that");
        }
        if !self.tenant_setting.contains('.') || self.tenant_setting.starts_with("landlord.") {
            return refuse(
                "tenant_setting",
                "needs a prefix of its own",
                "write a name such as \"app.tenant_id\"",
            );
        }
        Ok(())
    }
}
