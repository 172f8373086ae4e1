//! The seal: a MAC that proves to the database which tenant the pooler chose.
//!
//! `sql/seal.sql` holds the other half, and the two must agree:
//!
//! ```text
//! connection key = HMAC-SHA-256(seal key, binding)
//! seal           = hex(SHA-256(connection key || tenant id))
//! ```
//!
//! For a login with a token's claims, the seal carries them and covers them, so they cannot be changed or left out:
//!
//! ```text
//! claims = hex(a JSON object of settings and their values)
//! seal   = hex(SHA-256(connection key || 0 || tenant id || 0 || claims)) || claims
//! ```
//!
//! A tenant's SQL can read its own seal, so the seal must be good for nothing else: it names one tenant on
//! one backend. The second step is a single hash because the database computes it for every statement.
//! Extending a hashed message appends zero bytes, which PostgreSQL text cannot hold.

use std::fmt;
use std::str::FromStr;

use ring::{digest, hmac};
use subtle::ConstantTimeEq;

use super::wire::Setting;

/// The setting that carries the seal, beside the tenant id.
pub(crate) const SETTING: &str = "landlord.seal";

const KEY_BYTES: usize = 32;

/// A secret that the pooler shares with the `landlord` schema, written as 64 hex digits.
#[derive(Clone, Eq)]
pub(crate) struct SealKey([u8; KEY_BYTES]);

#[derive(Debug, thiserror::Error)]
#[error("a seal key is 64 hex digits; make one with `openssl rand -hex 32`")]
pub(crate) struct MalformedKey;

impl SealKey {
    /// HMAC's inner and outer key blocks, the form in which the database stores a key.
    pub(crate) fn hmac_blocks(&self) -> [[u8; 64]; 2] {
        [0x36, 0x5c].map(|pad| std::array::from_fn(|i| pad ^ self.0.get(i).unwrap_or(&0)))
    }
}

impl FromStr for SealKey {
    type Err = MalformedKey;

    fn from_str(text: &str) -> Result<Self, MalformedKey> {
        let mut key = [0; KEY_BYTES];
        hex::decode_to_slice(text.trim(), &mut key).map_err(|_| MalformedKey)?;
        Ok(Self(key))
    }
}

impl PartialEq for SealKey {
    fn eq(&self, other: &Self) -> bool {
        self.0.ct_eq(&other.0).into()
    }
}

impl fmt::Debug for SealKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("SealKey(..)")
    }
}

/// A database's keys.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct SealKeys {
    /// `seal_key`, with which the pooler seals.
    pub(crate) current: SealKey,
    /// `previous_seal_key`, which the database goes on accepting during a rotation.
    pub(crate) previous: Option<SealKey>,
}

/// The claims of a client's token that reach SQL, each under the name of its setting.
#[derive(Debug, PartialEq, Eq)]
pub struct Claims {
    settings: Vec<Setting>,
    /// As they stand in the seal.
    encoded: String,
}

impl Claims {
    /// As JSON. In hex they must fit into a notification, which has 8,000 bytes.
    pub(crate) const MAX_BYTES: usize = 3500;

    /// `None` if they are too long.
    pub(crate) fn new(settings: Vec<Setting>) -> Option<Self> {
        let json = settings.iter().cloned().collect::<serde_json::Value>().to_string();
        (json.len() <= Self::MAX_BYTES).then(|| Self { encoded: hex::encode(json), settings })
    }

    pub(crate) fn settings(&self) -> &[Setting] {
        &self.settings
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.settings.iter().any(|setting| setting.0 == name)
    }
}

impl SealKeys {
    /// Whether `seal` is that of this tenant on the backend with this binding.
    pub(crate) fn verify(&self, binding: &str, tenant_id: &str, seal: &str) -> bool {
        let encoded = seal.get(2 * digest::SHA256_OUTPUT_LEN..).filter(|claims| !claims.is_empty());
        let claims = encoded.map(|encoded| Claims { settings: Vec::new(), encoded: encoded.to_owned() });
        std::iter::once(&self.current).chain(&self.previous).any(|key| {
            let mut expected = String::new();
            let keys = Self { current: key.clone(), previous: None };
            Sealer::new(&keys, binding).write(tenant_id, claims.as_ref(), &mut expected);
            expected.as_bytes().ct_eq(seal.as_bytes()).into()
        })
    }
}

/// Makes the seals of one server connection.
#[derive(Clone)]
pub(crate) struct Sealer {
    connection_key: hmac::Tag,
}

impl Sealer {
    /// Names the backend that runs it, in one row of one text column. It needs no `landlord` schema.
    ///
    /// A pid alone comes round again, and recurs on replicas; the postmaster's start time and the client's
    /// address tell those backends apart. No setting changes how any part prints.
    pub(crate) const BINDING_SQL: &'static str = concat!("SELECT ", include_str!("../../../sql/binding.sql"));

    pub(crate) fn new(keys: &SealKeys, binding: &str) -> Self {
        let key = hmac::Key::new(hmac::HMAC_SHA256, &keys.current.0);
        Self { connection_key: hmac::sign(&key, binding.as_bytes()) }
    }

    /// The empty id stands for no tenant. Its seal is one that never verifies, so the database reads NULL.
    pub(crate) fn seal(&self, tenant_id: &str) -> Seal {
        let mut hash = digest::Context::new(&digest::SHA256);
        if !tenant_id.is_empty() {
            hash.update(self.connection_key.as_ref());
        }
        hash.update(tenant_id.as_bytes());
        let mut text = [0; 2 * digest::SHA256_OUTPUT_LEN];
        hex::encode_to_slice(hash.finish(), &mut text).expect("two digits for each byte");
        Seal(text)
    }

    /// Appends the seal of a tenant, together with the claims of its client if that has any.
    pub(crate) fn write(&self, tenant_id: &str, claims: Option<&Claims>, out: &mut String) {
        let Some(Claims { encoded, .. }) = claims else { return out.push_str(self.seal(tenant_id).as_str()) };
        let message = [self.connection_key.as_ref(), tenant_id.as_bytes(), encoded.as_bytes()].join(&0);
        out.push_str(&hex::encode(digest::digest(&digest::SHA256, &message)));
        out.push_str(encoded);
    }
}

/// The value of [`SETTING`]. It has no `Debug` or `Display`, to keep it out of logs; send it only as a
/// bound parameter.
pub(crate) struct Seal([u8; 2 * digest::SHA256_OUTPUT_LEN]);

impl Seal {
    pub(crate) fn as_str(&self) -> &str {
        str::from_utf8(&self.0).expect("hex digits are ASCII")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn seal(key: &str, binding: &str, tenant: &str) -> String {
        let keys = SealKeys { current: key.repeat(32).parse().unwrap(), previous: None };
        Sealer::new(&keys, binding).seal(tenant).as_str().to_owned()
    }

    #[test]
    fn a_seal_depends_on_key_connection_and_tenant() {
        let original = seal("ab", "71", "1");
        assert_eq!(original, seal("AB", "71", "1"));
        for other in
            [seal("ac", "71", "1"), seal("ab", "72", "1"), seal("ab", "71", "2"), seal("ab", "7", "11")]
        {
            assert_ne!(original, other);
        }
    }

    #[test]
    fn a_key_is_exactly_64_hex_digits() {
        for bad in [String::new(), "ab".repeat(31), "ab".repeat(33), "zz".repeat(32)] {
            assert!(bad.parse::<SealKey>().is_err(), "{bad}");
        }
    }

    #[test]
    fn debug_output_hides_the_key() {
        let key: SealKey = "ab".repeat(32).parse().unwrap();
        assert_eq!(format!("{key:?}"), "SealKey(..)");
    }
}
