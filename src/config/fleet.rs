//! `[redis]`, which makes poolers a fleet.

use std::path::PathBuf;
use std::time::Duration;

use redis::{ConnectionInfo, IntoConnectionInfo, RedisResult};

use super::error::Problem;
use super::section::{Result, Section};
use super::value::{Positive, Secret};

const TLS_SCHEMES: [&str; 2] = ["rediss", "valkeys"];

/// Limits shared by a fleet of poolers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Redis {
    pub url: Secret,
    pub tls: Option<RedisTls>,
    /// Starts every key, so that fleets can share a server.
    pub prefix: String,
    /// How long a dead pooler's share stays taken.
    pub lease: Duration,
    /// While Redis is down, each pooler allows this fraction of a limit. `None`: the last count seen.
    pub poolers: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct RedisTls {
    /// `None`: the authorities that the system trusts.
    pub ca: Option<PathBuf>,
    /// The pooler's certificate and key.
    pub identity: Option<(PathBuf, PathBuf)>,
}

impl Redis {
    pub(super) fn read(section: &mut Section<'_>) -> Result<Self> {
        let url: Secret = section.required("url", "\"redis://127.0.0.1:6379\"")?;
        let ca = section.optional("ca")?;
        let identity = match (section.optional("cert")?, section.optional("key")?) {
            (Some(_), None) => return Err(section.missing("key", "\"pooler.key\"")),
            (None, Some(_)) => return Err(section.missing("cert", "\"pooler.crt\"")),
            (cert, key) => cert.zip(key),
        };
        let has_files = ca.is_some() || identity.is_some();
        let redis = Self {
            tls: after_tls_scheme(&url).map(|_| RedisTls { ca, identity }),
            url,
            prefix: section.or("prefix", "landlord")?,
            lease: section.or("lease", "3s")?,
            poolers: section.optional("poolers")?.map(Positive::get),
        };
        let problem = if redis.connection_info().is_err() {
            let fix = "write it as redis://user:password@host:6379/0, rediss://… or unix:///path/to/socket";
            Problem::new("not a usable Redis URL", fix)
        } else if has_files && redis.tls.is_none() {
            Problem::new("has no TLS, but certificates are given", "begin it with rediss://")
        } else {
            return Ok(redis);
        };
        Err(section.error("url", problem))
    }

    /// The address and the login, as if there were no TLS.
    pub(crate) fn connection_info(&self) -> RedisResult<ConnectionInfo> {
        match after_tls_scheme(&self.url) {
            Some(rest) => format!("redis://{rest}").into_connection_info(),
            None => self.url.expose().into_connection_info(),
        }
    }
}

fn after_tls_scheme(url: &Secret) -> Option<&str> {
    let (scheme, rest) = url.expose().split_once("://")?;
    TLS_SCHEMES.iter().any(|tls| scheme.eq_ignore_ascii_case(tls)).then_some(rest)
}
