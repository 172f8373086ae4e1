//! Where a client comes from: the PROXY protocol, and `auth.rules`.

use std::net::Ipv6Addr;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::support::certificates::{Authority, SSL_REQUEST};
use crate::support::*;

const TLS: &str = "[tls]\ncert = 'server.crt'\nkey = 'server.key'\n";

fn v1(client: &str) -> Vec<u8> {
    format!("PROXY TCP4 {client} 192.0.2.1 4711 6432\r\n").into()
}

fn v2(command: u8, family: u8, rest: &[u8]) -> Vec<u8> {
    [b"\r\n\r\n\0\r\nQUIT\n", &[command, family][..], &(rest.len() as u16).to_be_bytes(), rest].concat()
}

/// A connection on which `header` has been sent in two parts.
async fn behind(pooler: &Pooler, header: &[u8]) -> TcpStream {
    let mut socket = TcpStream::connect(("127.0.0.1", pooler.port)).await.unwrap();
    socket.set_nodelay(true).unwrap();
    let (first, second) = header.split_at(header.len() / 2);
    socket.write_all(first).await.unwrap();
    tokio::time::sleep(Duration::from_millis(5)).await;
    let _ = socket.write_all(second).await;
    socket
}

async fn log_in(pooler: &Pooler, header: &[u8], user: &str) -> Result<Wire, ServerError> {
    pooler.startup(user).connect_over(behind(pooler, header).await).await
}

/// With the user `office`, who may come from two networks only.
async fn behind_a_balancer(top: &str) -> Setup {
    Setup::new(&Database::new().await).top(top).more(&format!(
        "[users.office]\npassword = '{PASSWORD}'\ntenant = 'acme'\nnetworks = ['198.51.100.0/24', '2001:db8::/32']"
    ))
}

#[tokio::test]
async fn a_listed_balancer_says_whom_it_forwards() {
    let setup = behind_a_balancer("proxy_protocol_from = ['127.0.0.1']\nallow_plaintext = true").await;
    let pooler = setup.start().await;
    let ports_and_extension = [0x12, 0x67, 0x19, 0x20, 0x04, 0, 1, 0];
    let v6 = "2001:db8::7".parse::<Ipv6Addr>().unwrap().octets();
    for header in [
        v1("198.51.100.7"),
        b"PROXY TCP6 2001:db8::7 ::1 4711 6432\r\n".into(),
        v2(0x21, 0x11, &[[198, 51, 100, 7, 192, 0, 2, 1], ports_and_extension].concat()),
        v2(0x21, 0x21, &[&v6[..], &[0; 16], &ports_and_extension].concat()),
    ] {
        let mut office = log_in(&pooler, &header, "office").await.unwrap();
        assert_eq!(office.value("select count(*) from orders").await, "10");
    }
    // The last two are the balancer's own connections.
    for header in [v1("203.0.113.9"), b"PROXY UNKNOWN\r\n".into(), v2(0x20, 0, &[])] {
        assert_eq!(log_in(&pooler, &header, "office").await.unwrap_err().code, "28P01");
        log_in(&pooler, &header, "alice").await.unwrap();
    }
    pooler.logged("203.0.113.9:4711").await;

    assert!(pooler.startup("alice").connect().await.unwrap_err().message.contains("PROXY"));
    pooler.command(&["health"]).await.success();
    for header in [
        v1("198.51.100"),
        v1("2001:db8::7"),
        format!("PROXY {}", "x".repeat(101)).into(),
        v2(0x21, 0x11, &[198, 51, 100, 7]),
        v2(0x22, 0x11, &[0; 12]),
        v2(0x21, 0x11, &[0; 5000])[..16].into(),
    ] {
        let mut reply = Vec::new();
        within("the refusal", behind(&pooler, &header).await.read_to_end(&mut reply)).await.unwrap();
        assert!(String::from_utf8_lossy(&reply).contains("PROXY protocol header"), "{header:?}");
    }
}

#[tokio::test]
async fn a_header_from_any_other_address_is_not_believed() {
    let pooler = behind_a_balancer("proxy_protocol_from = ['192.0.2.1']").await.start().await;
    pooler.wire("alice").await;
    let mut stranger = Wire::open(pooler.port).await;
    stranger.send_bytes(&[v1("198.51.100.7"), pooler.startup("office").packet()].concat()).await;
    assert_eq!(stranger.until_closed().await.tags(), "");
}

#[tokio::test]
async fn tls_follows_the_header_and_is_demanded_by_the_clients_address() {
    let (setup, authority) =
        (behind_a_balancer("proxy_protocol_from = ['127.0.0.1']").await, Authority::new("ca"));
    let pooler = authority.serve(Pooler::prepare(&setup.more(TLS).text())).await;
    assert_eq!(log_in(&pooler, &v1("198.51.100.7"), "office").await.unwrap_err().code, "28000");
    let mut socket = behind(&pooler, &[&v1("198.51.100.7"), SSL_REQUEST].concat()).await;
    assert_eq!(socket.read_u8().await.unwrap(), b'S');
    pooler.startup("office").connect_over(authority.handshake(socket, &[]).await.unwrap()).await.unwrap();
}

#[tokio::test]
async fn the_first_rule_that_matches_decides() {
    let rules = "[auth]\nrules = ['host all web,carol 10.1.0.0/16 reject', 'hostssl all bob all password',\n\
                 'host pgbouncer admin 10.2.0.0/16 password', 'host app alice,web 10.0.0.0 255.0.0.0 password']";
    let setup = behind_a_balancer("proxy_protocol_from = ['127.0.0.1']\nallow_plaintext = true").await;
    let pooler = setup.more(rules).start().await;
    for (user, database, address, is_open) in [
        ("alice", "app", "10.1.0.1", true),
        ("alice", "app", "11.1.0.1", false),
        ("web.acme", "app", "10.2.0.1", true),
        ("web.acme", "app", "10.1.0.1", false),
        ("bob", "app", "10.2.0.1", false),
        ("admin", "landlord", "10.2.0.1", true),
        ("admin", "landlord", "10.1.0.1", false),
    ] {
        let login =
            pooler.startup(user).database(database).connect_over(behind(&pooler, &v1(address)).await).await;
        let expected = (!is_open).then(|| "28000".to_owned());
        assert_eq!(login.err().map(|error| error.code), expected, "{user} from {address}");
    }
}
