//! A SCRAM-SHA-256 verifier: what checks a password without holding it.

use std::fmt;
use std::num::NonZeroU32;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use pgwire::api::auth::sasl::scram::gen_salted_password;
use ring::{digest, hmac, pbkdf2};

pub(crate) const PREFIX: &str = "SCRAM-SHA-256$";
/// PostgreSQL's defaults.
const ITERATIONS: u32 = 4096;
const SALT_BYTES: usize = 16;
/// Far above real use; it bounds what one verifier can make us compute or send.
const MAX_ITERATIONS: u32 = 10_000_000;
const MAX_SALT_BYTES: usize = 256;

pub(crate) type Key = [u8; 32];

/// The public half of a verifier, which a client needs before it can prove anything.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Salt {
    pub(crate) iterations: u32,
    pub(crate) bytes: Vec<u8>,
}

impl Salt {
    pub(crate) fn random() -> Self {
        Self::from_seed(&rand::random())
    }

    pub(crate) fn from_seed(seed: &Key) -> Self {
        Self { iterations: ITERATIONS, bytes: seed[..SALT_BYTES].to_vec() }
    }
}

#[derive(Clone)]
pub(crate) struct Verifier {
    pub(crate) salt: Salt,
    pub(crate) stored_key: Key,
    pub(crate) server_key: Key,
}

impl Verifier {
    /// Takes about a millisecond at the default iteration count, so keep it off the runtime's workers.
    pub(crate) fn derive(password: &str, salt: Salt) -> Self {
        let mut salted = gen_salted_password(password, &salt.bytes, salt.iterations as usize);
        // SASLprep maps some characters to nothing. PostgreSQL takes a password of only those as it is,
        // or the empty password would match it.
        let vanishes = gen_salted_password(password, &[], 1) == gen_salted_password("", &[], 1);
        if let Some(rounds) = NonZeroU32::new(salt.iterations).filter(|_| vanishes) {
            pbkdf2::derive(pbkdf2::PBKDF2_HMAC_SHA256, rounds, &salt.bytes, password.as_bytes(), &mut salted);
        }
        Self {
            stored_key: sha256(&mac(&salted, b"Client Key")),
            server_key: mac(&salted, b"Server Key"),
            salt,
        }
    }

    /// Reads the form that `pg_authid.rolpassword` holds, and that `Display` writes.
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let (salt, keys) = text.strip_prefix(PREFIX)?.split_once('$')?;
        let (iterations, bytes) = salt.split_once(':')?;
        let (stored_key, server_key) = keys.split_once(':')?;
        let key = |text| STANDARD.decode(text).ok()?.try_into().ok();
        let salt = Salt {
            iterations: iterations.parse().ok().filter(|count| (1..=MAX_ITERATIONS).contains(count))?,
            bytes: STANDARD.decode(bytes).ok().filter(|bytes| (1..=MAX_SALT_BYTES).contains(&bytes.len()))?,
        };
        Some(Self { salt, stored_key: key(stored_key)?, server_key: key(server_key)? })
    }
}

impl fmt::Display for Verifier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [salt, stored, server] =
            [&self.salt.bytes[..], &self.stored_key, &self.server_key].map(|bytes| STANDARD.encode(bytes));
        write!(f, "{PREFIX}{}:{salt}${stored}:{server}", self.salt.iterations)
    }
}

pub(crate) fn mac(key: &[u8], message: &[u8]) -> Key {
    let mut out = Key::default();
    out.copy_from_slice(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), message).as_ref());
    out
}

pub(crate) fn sha256(message: &[u8]) -> Key {
    let mut out = Key::default();
    out.copy_from_slice(digest::digest(&digest::SHA256, message).as_ref());
    out
}
