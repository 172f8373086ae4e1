//! Parses the packets that open a connection. Nothing here touches a socket.

use bytes::Bytes;

use crate::protocol::wire::read::Reader;
use crate::protocol::wire::{CancelKey, PgError, Setting, SqlState};

/// PostgreSQL's own limit on a startup packet: 10,000 bytes after the length.
const MAX_PACKET: usize = 10_004;
const MAX_NAME: usize = 255;
const MAX_CANCEL_SECRET: usize = 256;

const CANCEL_REQUEST: (u16, u16) = (1234, 5678);
pub const TLS_REQUEST: (u16, u16) = (1234, 5679);
pub const GSS_REQUEST: (u16, u16) = (1234, 5680);

/// The protocol version that a client and the pooler agreed on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    V3_0 = 0x3_0000,
    V3_2 = 0x3_0002,
}

pub enum Opening {
    Tls,
    Gss,
    Cancel(CancelKey),
    Startup(Startup),
}

/// Why a packet opens nothing, by how PostgreSQL answers it.
#[derive(Debug)]
pub enum BadPacket {
    /// Its sender reads no reply, or may not speak the protocol at all. The text is for the log.
    Unanswered(&'static str),
    /// Protocols before 3.0 have an error of their own form, which is this text alone.
    OldProtocol(String),
    Refused(PgError),
}

#[derive(Debug, PartialEq)]
pub struct Startup {
    pub user: String,
    pub database: String,
    /// Those in `options` first, as PostgreSQL applies them. A name may repeat, and the last wins.
    pub settings: Vec<Setting>,
    pub protocol: Protocol,
    /// Present if the client asked for more than we speak: the protocol extensions that it must do without.
    pub declined: Option<Vec<String>>,
}

/// The packet at the front of `bytes` and its size, or `None` until all of it has arrived.
pub fn parse(bytes: &[u8]) -> Result<Option<(Opening, usize)>, BadPacket> {
    let Some(length) = bytes.first_chunk().map(|length| u32::from_be_bytes(*length) as usize) else {
        return Ok(None);
    };
    if !(8..=MAX_PACKET).contains(&length) {
        // A Terminate comes here too, and some drivers crash on any reply to it.
        return Err(BadPacket::Unanswered("invalid length of startup packet"));
    }
    let Some([a, b, c, d, body @ ..]) = bytes.get(4..length) else { return Ok(None) };
    let opening = match (u16::from_be_bytes([*a, *b]), u16::from_be_bytes([*c, *d])) {
        TLS_REQUEST => Opening::Tls,
        GSS_REQUEST => Opening::Gss,
        CANCEL_REQUEST => {
            Opening::Cancel(cancel_key(body).ok_or(BadPacket::Unanswered("invalid cancel request"))?)
        }
        (3, minor) => Opening::Startup(startup(minor, body).map_err(BadPacket::Refused)?),
        version @ (..3, _) => return Err(BadPacket::OldProtocol(unsupported(version).message)),
        version => return Err(BadPacket::Refused(unsupported(version))),
    };
    Ok(Some((opening, length)))
}

pub fn unsupported((major, minor): (u16, u16)) -> PgError {
    let message = format!("unsupported frontend protocol {major}.{minor}: server supports 3.0 to 3.2");
    PgError::new(SqlState::FEATURE_NOT_SUPPORTED, message)
}

pub fn violation(message: impl Into<String>) -> PgError {
    PgError::new(SqlState::PROTOCOL_VIOLATION, message)
}

fn cancel_key(body: &[u8]) -> Option<CancelKey> {
    let mut reader = Reader(body);
    let pid = reader.i32()?;
    (1..=MAX_CANCEL_SECRET)
        .contains(&reader.0.len())
        .then(|| CancelKey { pid, secret: Bytes::copy_from_slice(reader.0) })
}

fn startup(minor: u16, body: &[u8]) -> Result<Startup, PgError> {
    let (mut user, mut database, mut options) = (String::new(), String::new(), String::new());
    let (mut given, mut extensions) = (Vec::new(), Vec::new());
    for (name, value) in pairs(body)? {
        match name {
            "user" => user = value,
            "database" => database = value,
            "options" => options = value,
            "replication" if is_off(&value) => {}
            "replication" => {
                let message = "replication connections cannot go through the pooler";
                let refusal = PgError::new(SqlState::FEATURE_NOT_SUPPORTED, message);
                return Err(refusal.with_hint("Connect to PostgreSQL directly."));
            }
            _ if name.starts_with("_pq_.") => extensions.push(name.to_owned()),
            _ => given.push((name.to_ascii_lowercase(), value)),
        }
    }
    if user.is_empty() {
        let message = "no PostgreSQL user name specified in startup packet";
        return Err(PgError::new(SqlState::INVALID_AUTHORIZATION, message));
    }
    if database.is_empty() {
        database.clone_from(&user);
    }
    if user.len().max(database.len()) > MAX_NAME {
        return Err(violation(format!("a user or database name may have at most {MAX_NAME} bytes")));
    }
    let mut settings = command_line(&options)?;
    settings.append(&mut given);
    let protocol = if minor >= 2 { Protocol::V3_2 } else { Protocol::V3_0 };
    let declined = (!matches!(minor, 0 | 2) || !extensions.is_empty()).then_some(extensions);
    Ok(Startup { user, database, settings, protocol, declined })
}

fn pairs(body: &[u8]) -> Result<Vec<(&str, String)>, PgError> {
    let layout = || violation("invalid startup packet layout: expected terminator as last byte");
    let mut reader = Reader(body);
    let mut pairs = Vec::new();
    while reader.0 != [0] {
        let name = reader.cstr().filter(|name| !name.is_empty()).ok_or_else(layout)?;
        let value = reader.cstr().ok_or_else(layout)?;
        let name = str::from_utf8(name).map_err(|_| violation("a startup parameter's name is not UTF-8"))?;
        let value = match str::from_utf8(value) {
            Ok(value) => value.to_owned(),
            // A mere label, which clients fill with a program's path in whatever encoding it has.
            Err(_) if name == "application_name" => value.escape_ascii().to_string(),
            Err(_) => return Err(violation(format!("startup parameter {name:?} is not UTF-8"))),
        };
        pairs.push((name, value));
    }
    Ok(pairs)
}

/// PostgreSQL takes any start of such a word that is no start of another.
fn is_off(value: &str) -> bool {
    let value = value.to_ascii_lowercase();
    !matches!(&*value, "" | "o") && ["false", "off", "no", "0"].iter().any(|word| word.starts_with(&value))
}

/// The settings in `options`, given as `-c name=value`, `-cname=value` or `--name=value`.
fn command_line(options: &str) -> Result<Vec<Setting>, PgError> {
    let mut settings = Vec::new();
    let mut words = words(options).into_iter();
    while let Some(word) = words.next() {
        let assignment = match word.strip_prefix("-c").or_else(|| word.strip_prefix("--")) {
            Some("") if word == "-c" => words.next(),
            rest => rest.map(str::to_owned),
        };
        match assignment.as_deref().and_then(|assignment| assignment.split_once('=')) {
            Some((name, value)) if !name.is_empty() => {
                settings.push((name.replace('-', "_").to_ascii_lowercase(), value.to_owned()));
            }
            _ => {
                let message = format!("invalid argument in options: {:?}", assignment.unwrap_or(word));
                let hint = "Write each as -c name=value, with a backslash before any space in the value.";
                return Err(PgError::new(SqlState::SYNTAX_ERROR, message).with_hint(hint));
            }
        }
    }
    Ok(settings)
}

/// Splits at white space; a backslash makes the next character an ordinary one.
fn words(text: &str) -> Vec<String> {
    let mut words = vec![String::new()];
    let mut characters = text.chars();
    while let Some(character) = characters.next() {
        let kept = match character {
            ' ' | '\t'..='\r' => {
                words.push(String::new());
                None
            }
            '\\' => characters.next(),
            other => Some(other),
        };
        if let Some(word) = words.last_mut() {
            word.extend(kept);
        }
    }
    words.retain(|word| !word.is_empty());
    words
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn packet(version: u32, body: &[u8]) -> Vec<u8> {
        [&(body.len() as u32 + 8).to_be_bytes()[..], &version.to_be_bytes(), body].concat()
    }

    fn read(version: u32, body: &[u8]) -> Result<Startup, PgError> {
        match parse(&packet(version, body)) {
            Ok(Some((Opening::Startup(startup), _))) => Ok(startup),
            Err(BadPacket::Refused(refusal)) => Err(refusal),
            _ => panic!("not a startup packet"),
        }
    }

    #[test]
    fn options_come_before_parameters_and_names_are_folded() {
        let body = b"TimeZone\0UTC\0user\0ann\0options\0 -c a.b=x\\ y\t--Work-Mem=1MB -cd=\\\\=\0\0";
        let startup = read(0x3_0000, body).unwrap();
        let settings: Vec<_> =
            startup.settings.iter().map(|(name, value)| format!("{name}={value}")).collect();
        assert_eq!(settings, ["a.b=x y", "work_mem=1MB", "d=\\=", "timezone=UTC"]);
        assert_eq!((startup.database.as_str(), startup.declined), ("ann", None));
    }

    #[test]
    fn a_newer_protocol_or_an_extension_is_negotiated_down() {
        let agreed = |version, body| read(version, body).map(|s| (s.protocol, s.declined)).unwrap();
        assert_eq!(agreed(0x3_0002, b"user\0a\0\0"), (Protocol::V3_2, None));
        assert_eq!(agreed(0x3_270f, b"user\0a\0\0"), (Protocol::V3_2, Some(vec![])));
        assert_eq!(agreed(0x3_0000, b"user\0a\0_pq_.x\0\0\0"), (Protocol::V3_0, Some(vec!["_pq_.x".into()])));
    }

    #[test]
    fn each_bad_packet_has_its_error() {
        for (version, body, code) in [
            (0x4_0000, &b"user\0a\0\0"[..], "0A000"),
            (0x3_0000, b"user\0a\0replication\0database\0\0", "0A000"),
            (0x3_0000, b"database\0a\0\0", "28000"),
            (0x3_0000, b"", "08P01"),
            (0x3_0000, b"user\0a\0", "08P01"),
            (0x3_0000, b"user\0a\0\0more\0\0", "08P01"),
            (0x3_0000, b"user\0\xff\0\0", "08P01"),
            (0x3_0000, b"user\0a\0options\0-c\0\0", "42601"),
            (0x3_0000, b"user\0a\0options\0-c a=b c\0\0", "42601"),
        ] {
            assert_eq!(read(version, body).unwrap_err().code.0, code, "{}", body.escape_ascii());
        }
    }

    #[test]
    fn an_oversized_packet_is_refused_from_its_length_alone() {
        assert!(matches!(parse(&10_005_u32.to_be_bytes()), Err(BadPacket::Unanswered(_))));
        assert!(parse(&10_004_u32.to_be_bytes()).is_ok_and(|packet| packet.is_none()));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..Default::default() })]

        #[test]
        fn any_body_is_judged_only_once_it_is_whole(
            pieces in prop::collection::vec(prop::sample::select(vec![
                &b"\0"[..], b"user\0a\0", b"options\0", b"-c", b"--", b" ", b"\\", b"=", b"x", b"\xc3", b"\xa9",
            ]), 0..16),
        ) {
            let whole = packet(0x3_0000, &[&pieces.concat()[..], b"\0\0"].concat());
            for cut in 0..whole.len() {
                prop_assert!(matches!(parse(&whole[..cut]), Ok(None)));
            }
            match parse(&[&whole[..], b"next"].concat()) {
                Ok(Some((Opening::Startup(startup), size))) => {
                    prop_assert_eq!(size, whole.len());
                    prop_assert!(startup.settings.iter().all(|s| !s.0.is_empty() && !s.1.contains('\0')));
                }
                other => prop_assert!(other.is_err()),
            }
        }
    }
}
