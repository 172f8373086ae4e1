//! Logs a direct user in to the server when all that we hold of its password is a verifier.
//!
//! A client's proof reveals its ClientKey, which is enough to answer a server that holds the same verifier.

use std::sync::LazyLock;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use dashmap::DashMap;
use pgwire::api::auth::sasl::scram::random_nonce;
use subtle::ConstantTimeEq;

use super::verifier::{Key, Verifier, mac};
use crate::protocol::wire::Malformed;

/// ClientKeys by their hash, the StoredKey. An entry is true wherever it is used, so the process shares them
/// and a server URL needs to carry only the verifier. Only a successful login adds one.
static CLIENT_KEYS: LazyLock<DashMap<Key, Key>> = LazyLock::new(DashMap::new);

pub(crate) fn remember(verifier: &Verifier, client_key: Key) {
    CLIENT_KEYS.insert(verifier.stored_key, client_key);
}

/// The client's side of a SCRAM exchange, by keys rather than by password.
pub(crate) struct PassThrough {
    verifier: Verifier,
    client_key: Key,
    nonce: String,
    /// The header of the first message, followed by the channel's binding.
    channel: Vec<u8>,
    transcript: String,
}

impl PassThrough {
    /// The exchange and its first message, or `None` until a client has logged in with this verifier.
    pub(crate) fn begin(verifier: Verifier, header: &str, binding: &[u8]) -> Option<(Self, String)> {
        let (client_key, nonce) = (*CLIENT_KEYS.get(&verifier.stored_key)?, random_nonce());
        let transcript = format!("n=,r={nonce}");
        let (first, channel) = (format!("{header}{transcript}"), [header.as_bytes(), binding].concat());
        Some((Self { verifier, client_key, nonce, channel, transcript }, first))
    }

    /// The final message, or `None` if the server holds another verifier than ours.
    pub(crate) fn answer(&mut self, challenge: &[u8]) -> Option<String> {
        let (challenge, salt) = (str::from_utf8(challenge).ok()?, &self.verifier.salt);
        let same_salt = format!(",s={},i={}", STANDARD.encode(&salt.bytes), salt.iterations);
        let nonces = challenge.strip_prefix("r=")?.strip_suffix(&same_salt)?;
        nonces.strip_prefix(&self.nonce)?;
        let unsigned = format!("c={},r={nonces}", STANDARD.encode(&self.channel));
        self.transcript = format!("{},{challenge},{unsigned}", self.transcript);
        let signature = mac(&self.verifier.stored_key, self.transcript.as_bytes());
        let proof: Key = std::array::from_fn(|at| self.client_key[at] ^ signature[at]);
        Some(format!("{unsigned},p={}", STANDARD.encode(proof)))
    }

    pub(crate) fn finish(&self, outcome: &[u8]) -> Result<(), Malformed> {
        let expected =
            format!("v={}", STANDARD.encode(mac(&self.verifier.server_key, self.transcript.as_bytes())));
        if expected.as_bytes().ct_eq(outcome).into() {
            Ok(())
        } else {
            Err(Malformed("wrong SCRAM signature"))
        }
    }
}
