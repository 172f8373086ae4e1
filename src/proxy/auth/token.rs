//! Checks a JSON Web Token that a client sent as its password.

use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::{Algorithm, Validation};
use serde_json::Value;

use super::SetupError;
use super::jwks::{KeyRing, PublicKey};
use crate::config::tenancy::{Directory, Tenant};
use crate::config::{Jwt, TenantKey};
use crate::protocol::seal::Claims;

/// What a good token entitles its bearer to.
pub(crate) struct Grant {
    /// The tenant's name or id.
    pub(crate) claim: String,
    key: TenantKey,
    /// `None` if no claim is configured to reach SQL.
    pub(crate) claims: Option<Arc<Claims>>,
    /// When the token stops being valid, leeway included.
    pub(crate) expires: SystemTime,
}

impl Grant {
    pub(crate) fn tenant<'d>(&self, directory: &'d Directory) -> Option<&'d Arc<Tenant>> {
        match self.key {
            TenantKey::Name => directory.tenant(&self.claim),
            TenantKey::Id => directory.tenant_by_id(&self.claim),
        }
    }
}

/// Why a token is no good. The bearer may be told: all but the first three need a valid signature.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Rejection {
    #[error("The password is not a JSON Web Token.")]
    Malformed,
    #[error("The token's algorithm is not allowed.")]
    Algorithm,
    #[error("The token is not signed by a known key.")]
    Signature,
    #[error("The token has expired.")]
    Expired,
    #[error("The token is not valid yet.")]
    Early,
    #[error("The token's \"{0}\" claim is missing or wrong.")]
    Claim(String),
    #[error("The token's claims for SQL are longer than {} bytes together.", Claims::MAX_BYTES)]
    LongClaims,
}

pub(crate) struct Tokens {
    rules: Jwt,
    keys: KeyRing,
}

impl Tokens {
    pub(super) fn load(rules: &Jwt, previous: Option<&Self>) -> Result<Self, SetupError> {
        Ok(Self { keys: KeyRing::load(&rules.keys, previous.map(|old| &old.keys))?, rules: rules.clone() })
    }

    pub(super) async fn keep_fresh(&self) {
        self.keys.keep_fresh(self.rules.refresh).await;
    }

    pub(crate) async fn verify(&self, token: &[u8]) -> Result<Grant, Rejection> {
        let token = str::from_utf8(token).map_err(|_| Rejection::Malformed)?.trim();
        let header = jsonwebtoken::decode_header(token).map_err(|_| Rejection::Malformed)?;
        if !self.rules.algorithms.contains(&header.alg) {
            return Err(Rejection::Algorithm);
        }
        let id = header.kid.as_deref();
        let claims = self.claims(token, header.alg, id, &self.keys.holding(id).await)?;
        self.check_recipient(&claims)?;
        self.grant(&claims)
    }

    /// Refuses a token that was issued for another application.
    fn check_recipient(&self, claims: &Value) -> Result<(), Rejection> {
        let Jwt { audience, client_ids, authorized_parties, .. } = &self.rules;
        let is_for_us = match (audience, &claims["aud"]) {
            (None, named) => named.is_null(),
            (Some(ours), Value::Array(named)) => named.iter().any(|named| named.as_str() == Some(ours)),
            (Some(ours), named) => named.as_str() == Some(ours),
        };
        if !is_for_us {
            return Err(Rejection::Claim("aud".into()));
        }
        for (name, accepted) in [("client_id", client_ids), ("azp", authorized_parties)] {
            if !accepted.is_empty() && !accepted.iter().any(|value| claims[name].as_str() == Some(value)) {
                return Err(Rejection::Claim(name.into()));
            }
        }
        Ok(())
    }

    /// The claims, once the signature and the issuer have been checked.
    fn claims(
        &self,
        token: &str,
        algorithm: Algorithm,
        id: Option<&str>,
        keys: &[PublicKey],
    ) -> Result<Value, Rejection> {
        let mut validation = Validation::new(algorithm);
        validation.set_issuer(&[&self.rules.issuer]);
        validation.set_required_spec_claims(&["iss"]);
        // We check these ourselves: the library lets one of the wrong type pass.
        (validation.validate_exp, validation.validate_aud) = (false, false);
        for key in keys.iter().filter(|key| key.may_have_signed(algorithm, id)) {
            let claim = match jsonwebtoken::decode(token, &key.key, &validation).map_err(|e| e.into_kind()) {
                Ok(decoded) => return Ok(decoded.claims),
                Err(ErrorKind::InvalidIssuer) => "iss".into(),
                Err(ErrorKind::MissingRequiredClaim(claim)) => claim,
                Err(_) => continue,
            };
            return Err(Rejection::Claim(claim));
        }
        Err(Rejection::Signature)
    }

    fn grant(&self, claims: &Value) -> Result<Grant, Rejection> {
        let Jwt { leeway, tenant_claim, tenant_key, .. } = &self.rules;
        let time = |name: &str, shift: Duration| {
            let seconds = claims.get(name).and_then(Value::as_f64);
            let since_epoch = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
            let time = since_epoch.and_then(|since| UNIX_EPOCH.checked_add(since.checked_add(shift)?));
            time.ok_or_else(|| Rejection::Claim(name.into()))
        };
        let (now, expires) = (SystemTime::now(), time("exp", *leeway)?);
        if expires <= now {
            return Err(Rejection::Expired);
        }
        if claims.get("nbf").is_some() && time("nbf", Duration::ZERO)? > now + *leeway {
            return Err(Rejection::Early);
        }
        let claim = match find(claims, tenant_claim) {
            Some(Value::String(text)) => text.clone(),
            Some(Value::Number(number)) if !number.is_f64() => number.to_string(),
            _ => return Err(Rejection::Claim(tenant_claim.clone())),
        };
        Ok(Grant { claim, key: *tenant_key, claims: self.for_sql(claims)?, expires })
    }

    /// A claim that the token lacks is the empty text, so that nothing else can take its setting.
    fn for_sql(&self, claims: &Value) -> Result<Option<Arc<Claims>>, Rejection> {
        let mut settings = Vec::new();
        for (setting, name) in &self.rules.claims {
            let value = match find(claims, name) {
                None | Some(Value::Null) => String::new(),
                Some(Value::String(text)) if text.contains('\0') => {
                    return Err(Rejection::Claim(name.clone()));
                }
                Some(Value::String(text)) => text.clone(),
                Some(json) => json.to_string(),
            };
            settings.push((setting.clone(), value));
        }
        let claims = (!settings.is_empty()).then(|| Claims::new(settings).ok_or(Rejection::LongClaims));
        Ok(claims.transpose()?.map(Arc::new))
    }
}

/// By its name, or by a JSON Pointer.
fn find<'a>(claims: &'a Value, name: &str) -> Option<&'a Value> {
    claims.get(name).or_else(|| claims.pointer(name))
}
