//! The packet that opens a connection: judged only once it is whole, and never by what follows it.
#![no_main]

use landlord::fuzzing::{BadPacket, Opening, parse, wire};

const WORDS: &str =
    "\0|user\0a\0|database\0|options\0|replication\0|application_name\0|_pq_.|-c|--|\\|=|off|é";

fn check(bytes: &[u8]) {
    match parse(bytes) {
        Ok(None) => assert!(bytes.len() < 10_004, "more is awaited than any packet has"),
        Ok(Some((opening, size))) => {
            assert!(matches!(parse(&bytes[..size - 1]), Ok(None)));
            let Ok(Some((alone, _))) = parse(&bytes[..size]) else {
                panic!("what follows made a difference")
            };
            if let (Opening::Startup(startup), Opening::Startup(alone)) = (opening, alone) {
                assert_eq!(startup, alone);
                assert!(!startup.user.is_empty() && !startup.database.is_empty());
                for (name, value) in &startup.settings {
                    assert!(!name.is_empty() && *name == name.to_ascii_lowercase(), "{name:?}");
                    assert!(!name.contains('\0') && !value.contains('\0'));
                }
            }
        }
        Err(BadPacket::Unanswered(_) | BadPacket::OldProtocol(_)) => {}
        Err(BadPacket::Refused(refusal)) => {
            let mut out = bytes::BytesMut::new();
            refusal.write(wire::Severity::Fatal, &mut out);
            let fields: usize = wire::read::fields(&out[5..]).map(|(_, text)| text.len() + 2).sum();
            assert_eq!(5 + fields + 1, out.len(), "the client's text broke the error's layout");
        }
    }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    check(input);
    check(&[&(input.len() as u32 + 4).to_be_bytes()[..], input].concat());
    let version = [0, 3, 0, input.len() as u8 % 4];
    for body in [input, landlord_fuzz::spell(input, WORDS).as_bytes()] {
        check(&[&(body.len() as u32 + 10).to_be_bytes()[..], &version, body, b"\0\0next"].concat());
    }
});
