//! The two facts that we read from an X.509 certificate.

use ring::digest;
use x509_cert::Certificate;
use x509_cert::der::asn1::ObjectIdentifier;
use x509_cert::der::{Decode, Encode, Tag, Tagged};

const COMMON_NAME: ObjectIdentifier = ObjectIdentifier::new_unwrap("2.5.4.3");
const RSA_PSS: &str = "1.2.840.113549.1.1.10";

/// The subject's common name. A subject with several has none, since either might be meant.
pub(crate) fn common_name(der: &[u8]) -> Option<String> {
    let certificate = Certificate::from_der(der).ok()?;
    let mut names = certificate.tbs_certificate().subject().iter().filter(|part| part.oid == COMMON_NAME);
    let (name, None) = (names.next()?, names.next()) else { return None };
    matches!(name.value.tag(), Tag::Utf8String | Tag::PrintableString | Tag::Ia5String | Tag::TeletexString)
        .then(|| String::from_utf8(name.value.value().to_vec()).ok())?
}

/// The `tls-server-end-point` channel binding of RFC 5929: the certificate under the hash that signed it.
///
/// A signature that names no hash, such as Ed25519, has no binding.
pub(crate) fn end_point_hash(der: &[u8]) -> Option<Vec<u8>> {
    let certificate = Certificate::from_der(der).ok()?;
    let signature = certificate.signature_algorithm();
    let hash = match signature.oid.to_string().as_str() {
        // RSA and ECDSA with MD5, SHA-1 or SHA-256; the RFC raises the first two to the third.
        "1.2.840.113549.1.1.4" | "1.2.840.113549.1.1.5" | "1.2.840.113549.1.1.11" => &digest::SHA256,
        "1.2.840.10045.4.1" | "1.2.840.10045.4.3.2" => &digest::SHA256,
        "1.2.840.113549.1.1.12" | "1.2.840.10045.4.3.3" => &digest::SHA384,
        "1.2.840.113549.1.1.13" | "1.2.840.10045.4.3.4" => &digest::SHA512,
        RSA_PSS => pss_hash(&signature.parameters.as_ref()?.to_der().ok()?),
        _ => return None,
    };
    Some(digest::digest(hash, der).as_ref().to_vec())
}

/// RSA-PSS names its hash first among its parameters, and leaves it out for SHA-1.
fn pss_hash(parameters: &[u8]) -> &'static digest::Algorithm {
    const SHA2_FAMILY: &[u8] = &[0x06, 0x09, 0x60, 0x86, 0x48, 0x01, 0x65, 0x03, 0x04, 0x02];
    match memchr::memmem::find(parameters, SHA2_FAMILY).and_then(|at| parameters.get(at + SHA2_FAMILY.len())) {
        Some(2) => &digest::SHA384,
        Some(3) => &digest::SHA512,
        _ => &digest::SHA256,
    }
}
