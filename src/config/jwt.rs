//! `[auth.jwt]`: which tokens are accepted, and what is taken from them.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use super::error::Problem;
use super::name::SettingName;
use super::section::{FreeKey, Result, Section};
use super::value::{Parse, words};

/// Each is set anew whenever a client gets a server.
const MAX_CLAIMS: usize = 32;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum JwtKeys {
    File(PathBuf),
    Url { url: String, ca: Option<PathBuf> },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Jwt {
    pub keys: JwtKeys,
    pub issuer: String,
    /// With none, a token must have no `aud`, and `client_ids` or `authorized_parties` is not empty.
    pub audience: Option<String>,
    /// The values allowed in `client_id` and in `azp`. Where empty, the claim is not looked at.
    pub client_ids: Vec<String>,
    pub authorized_parties: Vec<String>,
    pub algorithms: Vec<jsonwebtoken::Algorithm>,
    pub tenant_claim: String,
    pub tenant_key: TenantKey,
    /// For each PostgreSQL setting, the claim that it is given.
    pub claims: BTreeMap<String, String>,
    pub leeway: Duration,
    pub refresh: Duration,
}

words! {
    /// What a token's tenant claim holds.
    TenantKey { Name = "name", Id = "id" }
}

impl Jwt {
    pub(super) fn read(section: &mut Section<'_>) -> Result<Self> {
        let ca = section.optional("jwks_ca")?;
        let keys = match (section.optional("keys_file")?, section.optional("jwks_url")?) {
            (Some(path), None) => JwtKeys::File(path),
            (None, Some(url)) => JwtKeys::Url { url, ca },
            (None, None) => {
                return Err(section.missing("jwks_url", "\"https://login.example.com/jwks.json\""));
            }
            (Some(_), Some(_)) => {
                return Err(
                    section.error("jwks_url", Problem::new("keys_file is set too", "keep one of the two"))
                );
            }
        };
        let algorithms = section.list("algorithms")?.filter(|list| !list.is_empty());
        let jwt = Self {
            keys,
            algorithms: algorithms.ok_or_else(|| section.missing("algorithms", "[\"RS256\"]"))?,
            issuer: section.required("issuer", "\"https://login.example.com/\"")?,
            audience: section.optional("audience")?,
            client_ids: read_accepted(section, "client_id")?,
            authorized_parties: read_accepted(section, "azp")?,
            claims: read_claims(section)?,
            tenant_claim: section.or("tenant_claim", "tenant")?,
            tenant_key: section.or("tenant_key", "name")?,
            leeway: section.or::<Option<Duration>>("leeway", "30s")?.unwrap_or_default(),
            refresh: section.or("refresh", "5min")?,
        };
        section.refuse_unknown_keys()?;
        if jwt.audience.is_none() && jwt.client_ids.is_empty() && jwt.authorized_parties.is_empty() {
            let fix = "add audience = \"landlord\", or, for tokens that have no aud, client_id or azp";
            return Err(section.error("audience", Problem::new("missing", fix)));
        }
        Ok(jwt)
    }
}

/// An empty list would read as refusing every token, and would do the opposite.
fn read_accepted(section: &mut Section<'_>, key: &'static str) -> Result<Vec<String>> {
    match section.list(key)? {
        Some(list) if list.is_empty() => {
            Err(section.error(key, Problem::new("is empty", "list some, or remove the key")))
        }
        list => Ok(list.unwrap_or_default()),
    }
}

fn read_claims(section: &mut Section<'_>) -> Result<BTreeMap<String, String>> {
    let written = section.free_form("claims")?;
    if written.len() > MAX_CLAIMS {
        return Err(section.error("claims", Problem::new("too many", format!("keep at most {MAX_CLAIMS}"))));
    }
    let mut claims = BTreeMap::new();
    for FreeKey { name, value, origin } in written {
        let at_key = |problem: Problem| problem.at(origin, section.full(&format!("claims.{name}")));
        let SettingName(setting) = Parse::parse(&name).map_err(at_key)?;
        if !setting.contains('.') || setting.starts_with("landlord.") {
            let fix = "write the setting first and the claim second, as in \"app.user_id\" = \"sub\"";
            return Err(at_key(Problem::new("needs a prefix of its own", fix)));
        }
        if claims.insert(setting, value).is_some() {
            return Err(at_key(Problem::new("is given two claims", "keep one of the two")));
        }
    }
    Ok(claims)
}

impl Parse for jsonwebtoken::Algorithm {
    fn parse(text: &str) -> std::result::Result<Self, Problem> {
        let fix =
            "use one of: RS256, RS384, RS512, PS256, PS384, PS512, ES256, ES384, EdDSA, HS256, HS384, HS512";
        text.parse().map_err(|_| Problem::new("not a signature algorithm", fix))
    }
}
