//! The facts in an X.509 certificate that rustls does not give out.

use ring::digest;
use rustls::pki_types::{SubjectPublicKeyInfoDer, UnixTime};
use x509_cert::der::asn1::ObjectIdentifier;
use x509_cert::der::{Decode, Encode, Tag, Tagged};

const COMMON_NAME: ObjectIdentifier = ObjectIdentifier::new_unwrap("2.5.4.3");
const ALTERNATIVE_NAMES: ObjectIdentifier = ObjectIdentifier::new_unwrap("2.5.29.17");
const RSA_PSS: &str = "1.2.840.113549.1.1.10";

pub(crate) struct Certificate {
    der: Vec<u8>,
    parsed: x509_cert::Certificate,
}

impl Certificate {
    pub(crate) fn decode(der: &[u8]) -> Option<Self> {
        Some(Self { parsed: Decode::from_der(der).ok()?, der: der.to_vec() })
    }

    /// The subject's common name. A subject with several has none, since either might be meant.
    pub(crate) fn common_name(&self) -> Option<&str> {
        let mut names = self.parsed.tbs_certificate().subject().iter().filter(|part| part.oid == COMMON_NAME);
        let (name, None) = (&names.next()?.value, names.next()) else { return None };
        let is_text = matches!(
            name.tag(),
            Tag::Utf8String | Tag::PrintableString | Tag::Ia5String | Tag::TeletexString
        );
        str::from_utf8(name.value()).ok().filter(|_| is_text)
    }

    /// Whether it lists no alternative names, and its common name is `host`.
    pub(crate) fn has_only_the_common_name(&self, host: &str) -> bool {
        let mut extensions = self.parsed.tbs_certificate().extensions().into_iter().flatten();
        !extensions.any(|extension| extension.extn_id == ALTERNATIVE_NAMES)
            && self.common_name().is_some_and(|name| name.eq_ignore_ascii_case(host))
    }

    pub(crate) fn is_valid_at(&self, now: UnixTime) -> bool {
        let validity = self.parsed.tbs_certificate().validity();
        let [from, until] = [validity.not_before, validity.not_after].map(|time| time.to_unix_duration());
        (from.as_secs()..=until.as_secs()).contains(&now.as_secs())
    }

    pub(crate) fn public_key(&self) -> Option<SubjectPublicKeyInfoDer<'static>> {
        Some(self.parsed.tbs_certificate().subject_public_key_info().to_der().ok()?.into())
    }

    /// The `tls-server-end-point` channel binding of RFC 5929: the certificate under the hash that signed it.
    ///
    /// A signature that names no hash, such as Ed25519, has no binding.
    pub(crate) fn end_point_hash(&self) -> Option<Vec<u8>> {
        let signature = self.parsed.signature_algorithm();
        let hash = match signature.oid.to_string().as_str() {
            // RSA and ECDSA with MD5, SHA-1 or SHA-256; the RFC raises the first two to the third.
            "1.2.840.113549.1.1.4" | "1.2.840.113549.1.1.5" | "1.2.840.113549.1.1.11" => &digest::SHA256,
            "1.2.840.10045.4.1" | "1.2.840.10045.4.3.2" => &digest::SHA256,
            "1.2.840.113549.1.1.12" | "1.2.840.10045.4.3.3" => &digest::SHA384,
            "1.2.840.113549.1.1.13" | "1.2.840.10045.4.3.4" => &digest::SHA512,
            RSA_PSS => pss_hash(&signature.parameters.as_ref()?.to_der().ok()?),
            _ => return None,
        };
        Some(digest::digest(hash, &self.der).as_ref().to_vec())
    }
}

/// RSA-PSS names its hash first among its parameters, and leaves it out for SHA-1.
fn pss_hash(parameters: &[u8]) -> &'static digest::Algorithm {
    const SHA2_FAMILY: &[u8] = &[0x06, 0x09, 0x60, 0x86, 0x48, 0x01, 0x65, 0x03, 0x04, 0x02];
    match memchr::memmem::find(parameters, SHA2_FAMILY).and_then(|at| parameters.get(at + SHA2_FAMILY.len()))
    {
        Some(2) => &digest::SHA384,
        Some(3) => &digest::SHA512,
        _ => &digest::SHA256,
    }
}
