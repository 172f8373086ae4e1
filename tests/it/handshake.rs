//! Connections that end or go wrong before the login does: each gets the answer that PostgreSQL gives.

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::support::message::{frame, query};
use crate::support::*;

const TERMINATE: &[u8] = b"X\0\0\0\x04";
const TLS_REQUEST: u32 = 80_877_103;
const CANCEL_REQUEST: u32 = 80_877_102;

fn packet(code: u32, body: &[u8]) -> Vec<u8> {
    [&(body.len() as u32 + 8).to_be_bytes()[..], &code.to_be_bytes(), body].concat()
}

/// A startup packet of exactly `size` bytes.
fn padded(size: usize) -> Vec<u8> {
    let startup = |padding| Startup::new(0, "app").parameter("a.b", &"x".repeat(padding)).packet();
    startup(size - startup(0).len())
}

/// The kinds of message in `bytes`, with the SQLSTATE of an error.
fn outline(mut bytes: &[u8]) -> String {
    let mut outline = String::new();
    loop {
        bytes = match bytes {
            [] => return outline,
            [b'E', b'F', b'A', b'T', b'A', b'L', .., b'\n', 0] => return outline + "E(protocol 2)",
            [b'N', rest @ ..] => {
                outline.push('N');
                rest
            }
            [tag, rest @ ..] => {
                let (message, rest) =
                    rest.split_at(u32::from_be_bytes(*rest.first_chunk().unwrap()) as usize);
                let reply = Reply { tag: char::from(*tag), body: message[4..].to_vec() };
                outline.push(reply.tag);
                if reply.tag == 'E' {
                    outline += &format!("({})", reply.error().code);
                }
                rest
            }
        };
    }
}

/// Sends each step when the one before has been answered, then ends the stream, and outlines all replies.
async fn answers(port: u16, steps: &[&[u8]]) -> String {
    let (mut socket, mut received) = (TcpStream::connect(("127.0.0.1", port)).await.unwrap(), Vec::new());
    for (at, step) in steps.iter().enumerate() {
        if at > 0 {
            received.reserve(4096);
            within("an answer", socket.read_buf(&mut received)).await.unwrap();
        }
        socket.write_all(step).await.unwrap();
    }
    // A peer that closes with bytes unread resets the connection.
    let _ = socket.shutdown().await;
    let _ = within("the end", socket.read_to_end(&mut received)).await;
    outline(&received)
}

#[tokio::test]
async fn a_handshake_that_goes_wrong_is_answered_as_postgresql_answers_it() {
    let db = Database::new().await;
    let pooler = Setup::new(&db).start().await;
    let (tls, startup) = (&packet(TLS_REQUEST, b"")[..], &Startup::new(0, "app").packet()[..]);
    let scram = &frame(b'p', b"SCRAM-SHA-256\0\0\0\0\x10n,,n=,r=abcdefgh").bytes[..];
    let cases: &[(&str, &[&[u8]], &str)] = &[
        ("nothing", &[], ""),
        ("Terminate", &[TERMINATE], ""),
        ("half a length", &[b"\0\0"], ""),
        ("a length of 0", &[&[0; 4]], ""),
        ("a length of 7", &[b"\0\0\0\x07abc"], ""),
        ("a negative length", &[&[0xff; 4]], ""),
        ("HTTP", &[b"GET / HTTP/1.1\r\n\r\n"], ""),
        ("the longest packet", &[&padded(10_004)], "R"),
        ("a longer one", &[&padded(10_005)], ""),
        ("half a packet", &[&startup[..12]], ""),
        ("an empty packet", &[&packet(0x3_0000, b"")], "E(08P01)"),
        ("protocol 2", &[&packet(0x2_0000, b"user\0app\0\0")], "E(protocol 2)"),
        ("protocol 4", &[&packet(0x4_0000, b"user\0app\0\0")], "E(0A000)"),
        ("a cancel with no key", &[&packet(CANCEL_REQUEST, b"")], ""),
        ("a cancel with no secret", &[&packet(CANCEL_REQUEST, b"abcd")], ""),
        ("a cancel with a long secret", &[&packet(CANCEL_REQUEST, &[1; 300])], ""),
        ("SSLRequest", &[tls], "N"),
        ("SSLRequest with a body", &[&packet(TLS_REQUEST, b"abcd")], "N"),
        ("SSLRequest, then Terminate", &[tls, TERMINATE], "N"),
        ("SSLRequest with Terminate", &[&[tls, TERMINATE].concat()], "NE(08P01)"),
        ("SSLRequest twice", &[tls, tls], "NE(0A000)"),
        ("no password", &[startup], "R"),
        ("Terminate for a password", &[startup, TERMINATE], "RE(08P01)"),
        ("its first byte", &[startup, b"X"], "RE(08P01)"),
        ("a query for a password", &[startup, &query("select 1").bytes], "RE(08P01)"),
        ("no proof", &[startup, scram], "RR"),
        ("Terminate for a proof", &[startup, scram, TERMINATE], "RRE(08P01)"),
    ];
    for (name, steps, expected) in cases {
        assert_eq!(answers(db.cluster.port, steps).await, *expected, "PostgreSQL: {name}");
        assert_eq!(answers(pooler.port, steps).await, *expected, "{name}");
    }
    assert_eq!(pooler.wire("alice").await.value("select count(*) from orders").await, "10");
    pooler.logged("invalid length of startup packet").await;
}
