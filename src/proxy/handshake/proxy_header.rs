//! The header of the PROXY protocol, versions 1 and 2, in which a balancer says whom it forwards.

use std::net::{IpAddr, SocketAddr};

use crate::protocol::wire::Malformed;

const V1_START: &[u8] = b"PROXY ";
/// With its line end.
const V1_MAX: usize = 107;
const V2_START: &[u8] = b"\r\n\r\n\0\r\nQUIT\n";
/// The signature, the command, the address family and the length of the rest.
const V2_FIXED: usize = 16;
/// The addresses and the extensions that balancers add come to a few hundred bytes.
const V2_MAX_REST: usize = 4096;

const MALFORMED: Malformed = Malformed("malformed PROXY protocol header");

pub(super) struct ProxyHeader {
    /// `None` if the balancer speaks for itself, as in a health check, or for a client with no IP address.
    pub(super) client: Option<SocketAddr>,
    pub(super) size: usize,
}

/// Neither a startup packet nor TLS can begin as a header does.
pub(super) fn starts_with(first: u8) -> bool {
    first == V1_START[0] || first == V2_START[0]
}

/// `None` until the whole header has arrived.
pub(super) fn parse(input: &[u8]) -> Result<Option<ProxyHeader>, Malformed> {
    let may_be = |start: &[u8]| input.iter().zip(start).all(|(byte, wanted)| byte == wanted);
    if may_be(V1_START) {
        text(input)
    } else if may_be(V2_START) {
        binary(input)
    } else {
        Err(MALFORMED)
    }
}

fn text(input: &[u8]) -> Result<Option<ProxyHeader>, Malformed> {
    let Some(end) = memchr::memmem::find(&input[..input.len().min(V1_MAX)], b"\r\n") else {
        return if input.len() < V1_MAX { Ok(None) } else { Err(MALFORMED) };
    };
    let words: Vec<&str> = str::from_utf8(&input[..end]).map_err(|_| MALFORMED)?.split(' ').collect();
    let endpoint = |family: &str, address: &str, port: &str| {
        let address = address.parse().ok().filter(|ip: &IpAddr| ip.is_ipv4() == (family == "TCP4"))?;
        Some(SocketAddr::new(address, port.parse().ok()?))
    };
    let client = match words[..] {
        [_, "UNKNOWN", ..] => None,
        [_, family @ ("TCP4" | "TCP6"), from, to, from_port, to_port] => {
            Some(endpoint(family, to, to_port).and(endpoint(family, from, from_port)).ok_or(MALFORMED)?)
        }
        _ => return Err(MALFORMED),
    };
    Ok(Some(ProxyHeader { client, size: end + 2 }))
}

fn binary(input: &[u8]) -> Result<Option<ProxyHeader>, Malformed> {
    const LOCAL: u8 = 0x20;
    const PROXY: u8 = 0x21;
    const UNSPECIFIED: u8 = 0x00;
    const TCP4: u8 = 0x11;
    const TCP6: u8 = 0x21;
    const UNIX: u8 = 0x31;
    let Some(&[command, family, high, low]) = input.get(V2_START.len()..V2_FIXED) else { return Ok(None) };
    let length = usize::from(u16::from_be_bytes([high, low]));
    if length > V2_MAX_REST {
        return Err(Malformed("a PROXY protocol header may have at most 4096 bytes after its length"));
    }
    let Some(rest) = input.get(V2_FIXED..V2_FIXED + length) else { return Ok(None) };
    let client = match (command, family) {
        (LOCAL, _) | (PROXY, UNSPECIFIED | UNIX) => None,
        (PROXY, TCP4) => Some(source::<4>(rest).ok_or(MALFORMED)?),
        (PROXY, TCP6) => Some(source::<16>(rest).ok_or(MALFORMED)?),
        _ => return Err(MALFORMED),
    };
    Ok(Some(ProxyHeader { client, size: V2_FIXED + length }))
}

/// From two addresses of `N` bytes and then two ports, the source's first.
fn source<const N: usize>(block: &[u8]) -> Option<SocketAddr>
where
    IpAddr: From<[u8; N]>,
{
    let &[high, low, _, _] = block.get(2 * N..)?.first_chunk::<4>()?;
    Some(SocketAddr::new(IpAddr::from(*block.first_chunk::<N>()?), u16::from_be_bytes([high, low])))
}
