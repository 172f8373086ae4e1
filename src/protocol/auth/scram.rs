//! The server's side of SCRAM-SHA-256 (RFC 5802 and 7677), with no I/O.
//!
//! pgwire's exchange is tied to one secret from the first message on. This one takes its verifiers last, so
//! that a proof can be tried against both passwords of a rotation, and no key is derived before a proof arrives.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use pgwire::api::auth::sasl::scram::random_nonce;
use subtle::ConstantTimeEq;

use super::verifier::{Key, Salt, Verifier, mac, sha256};
use crate::protocol::wire::Malformed;

const PLAIN: &str = "SCRAM-SHA-256";
const BOUND: &str = "SCRAM-SHA-256-PLUS";
const MALFORMED: Malformed = Malformed("malformed SCRAM message");

/// The list to offer a client; `binding` is the hash of our certificate on a TLS connection.
pub(crate) fn mechanisms(binding: Option<&[u8]>) -> &'static [u8] {
    if binding.is_some() { b"SCRAM-SHA-256-PLUS\0SCRAM-SHA-256\0\0" } else { b"SCRAM-SHA-256\0\0" }
}

/// An exchange that has answered the client's first message.
pub(crate) struct Challenge {
    /// The signed transcript so far.
    transcript: String,
    /// Where our message starts in the transcript.
    ours: usize,
    /// How the client's last message must start: the channel binding, then both nonces.
    expected: String,
}

impl Challenge {
    pub(crate) fn new(
        mechanism: &[u8],
        client_first: &[u8],
        binding: Option<&[u8]>,
        salt: &Salt,
    ) -> Result<Self, Malformed> {
        Self::with_nonce(mechanism, client_first, binding, salt, &random_nonce())
    }

    fn with_nonce(
        mechanism: &[u8],
        client_first: &[u8],
        binding: Option<&[u8]>,
        salt: &Salt,
        our_nonce: &str,
    ) -> Result<Self, Malformed> {
        let client_first = str::from_utf8(client_first).map_err(|_| MALFORMED)?;
        let (flag, bare) = client_first.split_once(",,").ok_or(MALFORMED)?;
        let bound: &[u8] = match (str::from_utf8(mechanism), flag, binding) {
            (Ok(BOUND), "p=tls-server-end-point", Some(hash)) => hash,
            (Ok(PLAIN), "n", _) | (Ok(PLAIN), "y", None) => &[],
            // The client could have bound, yet saw no such offer: someone removed it on the way.
            (Ok(PLAIN), "y", Some(_)) => return Err(Malformed("SCRAM channel binding negotiation error")),
            _ => return Err(Malformed("unsupported SASL mechanism or channel binding type")),
        };
        // The name in here is ignored, as in PostgreSQL: the startup packet's counts.
        let mut attributes = bare.split(',');
        attributes.next().filter(|name| name.starts_with("n=")).ok_or(MALFORMED)?;
        let nonce = attributes.next().and_then(|nonce| nonce.strip_prefix("r="));
        let nonce =
            nonce.filter(|n| !n.is_empty() && n.bytes().all(|b| b.is_ascii_graphic())).ok_or(MALFORMED)?;

        let (iterations, salt) = (salt.iterations, STANDARD.encode(&salt.bytes));
        let channel = STANDARD.encode([flag.as_bytes(), b",,", bound].concat());
        Ok(Self {
            transcript: format!("{bare},r={nonce}{our_nonce},s={salt},i={iterations}"),
            ours: bare.len() + 1,
            expected: format!("c={channel},r={nonce}{our_nonce}"),
        })
    }

    /// The server-first message.
    pub(crate) fn message(&self) -> &str {
        &self.transcript[self.ours..]
    }

    pub(crate) fn answered(mut self, client_final: &[u8]) -> Result<Proof, Malformed> {
        let client_final = str::from_utf8(client_final).map_err(|_| MALFORMED)?;
        let (signed, proof) = client_final.rsplit_once(",p=").ok_or(MALFORMED)?;
        let proof = STANDARD.decode(proof).ok().and_then(|proof| proof.try_into().ok()).ok_or(MALFORMED)?;
        if !signed.strip_prefix(&self.expected).is_some_and(|rest| rest.is_empty() || rest.starts_with(',')) {
            return Err(Malformed("SCRAM channel binding or nonce does not match"));
        }
        self.transcript.push(',');
        self.transcript.push_str(signed);
        Ok(Proof { transcript: self.transcript, proof })
    }
}

/// A client's claim to know a password.
pub(crate) struct Proof {
    transcript: String,
    proof: Key,
}

impl Proof {
    /// The ClientKey and the server-final message, if the client knew this verifier's password.
    pub(crate) fn check(&self, verifier: &Verifier) -> Option<(Key, String)> {
        let signature = mac(&verifier.stored_key, self.transcript.as_bytes());
        let client_key: Key = std::array::from_fn(|at| self.proof[at] ^ signature[at]);
        let ours = || STANDARD.encode(mac(&verifier.server_key, self.transcript.as_bytes()));
        bool::from(sha256(&client_key).ct_eq(&verifier.stored_key))
            .then(|| (client_key, format!("v={}", ours())))
    }
}

#[cfg(test)]
mod tests {
    use postgres_protocol::authentication::sasl::{ChannelBinding, ScramSha256};

    use super::*;

    #[test]
    fn the_example_of_rfc_7677_verifies() {
        let salt = Salt { iterations: 4096, bytes: STANDARD.decode("W22ZaJ0SNY7soEsUEjb6gQ==").unwrap() };
        let (first, nonce) = (b"n,,n=user,r=rOprNGfwEbeRWgbNEkqO", "%hvYDpWUa2RaTCAfuxFIlj)hNlF$k0");
        let challenge = Challenge::with_nonce(PLAIN.as_bytes(), first, None, &salt, nonce).unwrap();
        let last =
            format!("c=biws,r=rOprNGfwEbeRWgbNEkqO{nonce},p=dHzbZapWIk4jUhN+Ute9ytag9zjfMHgsqmmiz7AndVQ=");
        let proof = challenge.answered(last.as_bytes()).unwrap();
        let verifier = Verifier::parse(&Verifier::derive("pencil", salt.clone()).to_string()).unwrap();
        assert_eq!(proof.check(&verifier).unwrap().1, "v=6rriTRBi23WpRR/wtup+mMhUZUn/dB5nLTJRsjl95G4=");
        assert_eq!(proof.check(&Verifier::derive("pen", salt)), None);
    }

    fn exchange(mechanism: &str, theirs: ChannelBinding, ours: Option<&[u8]>) -> Result<Proof, Malformed> {
        let mut client = ScramSha256::new(b"pencil", theirs);
        let salt = Salt { iterations: 1, bytes: vec![1] };
        let challenge = Challenge::new(mechanism.as_bytes(), client.message(), ours, &salt)?;
        client.update(challenge.message().as_bytes()).unwrap();
        challenge.answered(client.message())
    }

    #[test]
    fn a_man_in_the_middle_can_neither_relay_nor_remove_the_binding() {
        let bound = |hash: &[u8]| ChannelBinding::tls_server_end_point(hash.to_vec());
        assert!(exchange(BOUND, bound(b"ours"), Some(b"ours")).is_ok());
        assert!(exchange(BOUND, bound(b"another"), Some(b"ours")).is_err());
        assert!(exchange(PLAIN, ChannelBinding::unrequested(), Some(b"ours")).is_err());
        assert!(exchange(BOUND, ChannelBinding::unsupported(), Some(b"ours")).is_err());
        assert!(exchange(PLAIN, ChannelBinding::unrequested(), None).is_ok());
    }

    #[test]
    fn a_proof_from_another_exchange_is_refused() {
        let (mut client, salt) = (ScramSha256::new(b"pencil", ChannelBinding::unsupported()), Salt::random());
        let [first, second] =
            [(); 2].map(|()| Challenge::new(PLAIN.as_bytes(), client.message(), None, &salt).unwrap());
        client.update(first.message().as_bytes()).unwrap();
        assert!(second.answered(client.message()).is_err());
    }
}
