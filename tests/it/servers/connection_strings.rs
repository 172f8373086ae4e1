//! What libpq's connection strings can say is honoured, or refused by name.

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;

use super::{url_at, with_url};
use crate::caps::{COUNT, holding};
use crate::support::certificates::Authority;
use crate::support::*;

async fn pooler_with(db: &Database, keywords: &str) -> Pooler {
    let url =
        format!("port={} user=app password={PASSWORD} dbname='{}' {keywords}", db.cluster.port, db.name);
    Pooler::start(&with_url(&Setup::new(db), db, &url)).await
}

#[tokio::test]
async fn the_parameters_reach_the_session_and_its_tls() {
    let (db, authority) = (Database::on(&Cluster::new().await).await, Authority::new("ca"));
    let (server, ca) = (authority.server(), tempfile::tempdir().unwrap());
    authority.identity().save(ca.path(), "ca");
    db.cluster.write_file("data/server.crt", server.cert);
    db.cluster.write_file("data/server.key", server.key);
    db.cluster.configure("ssl = on", "").await;

    let version = "select version from pg_stat_ssl where pid = pg_backend_pid()";
    let verified =
        format!("hostaddr=127.0.0.1 sslmode=verify-full sslrootcert={}/ca.crt", ca.path().display());
    for (keywords, sql, expected) in [
        ("hostaddr=127.0.0.1 ssl_max_protocol_version=TLSv1.2", version, "TLSv1.2"),
        (&format!("host=localhost {verified} ssl_min_protocol_version=TLSv1.3"), version, "TLSv1.3"),
        ("host=127.0.0.1 client_encoding=LATIN1 gssencmode=prefer", "show client_encoding", "LATIN1"),
        ("host=127.0.0.1 fallback_application_name='a \\'b'", "show application_name", "a 'b"),
        ("host=db.invalid hostaddr=127.0.0.1 require_auth=scram-sha-256 connect_timeout=0", COUNT, "10"),
    ] {
        let pooler = pooler_with(&db, keywords).await;
        assert_eq!(pooler.wire("alice").await.value(sql).await, expected, "{keywords}");
    }
    for (keywords, cause) in [
        (&*format!("host=db.invalid {verified}"), "not valid for name"),
        ("host=127.0.0.1 require_auth=md5,none", "require_auth"),
        ("host=127.0.0.1 require_auth=!scram-sha-256", "require_auth"),
    ] {
        let pooler = pooler_with(&db, keywords).await;
        pooler.logged(cause).await;
        let check = pooler.command(&["check"]).await;
        assert!(check.code == Some(2) && (check.stdout + &check.stderr).contains(cause), "{keywords}");
    }
}

#[tokio::test]
async fn sslsni_decides_whether_the_name_is_sent() {
    let db = Database::empty().await;
    for (sni, is_sent) in [("", true), ("sslsni=0", false)] {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let port = listener.local_addr().unwrap().port();
        let _pooler =
            pooler_with(&db, &format!("host=db.invalid hostaddr=127.0.0.1 port={port} {sni}")).await;
        let (mut socket, mut hello) = (within("a dial", listener.accept()).await.unwrap().0, [0; 4096]);
        socket.read_u64().await.unwrap();
        socket.write_all(b"S").await.unwrap();
        let count = socket.read(&mut hello).await.unwrap();
        assert!(count > 0 && memchr::memmem::find(&hello, b"db.invalid").is_some() == is_sent, "{sni}");
    }
}

/// The seconds until the next keepalive of the pooler's connection, from the kernel's table of sockets.
async fn keepalive_in(pooler: &Pooler, server_port: u16) -> Option<u64> {
    let port: u16 = pooler.wire("alice").await.value("select inet_client_port()").await.parse().unwrap();
    let (ends, mut timer) = (format!(":{port:04X} 0100007F:{server_port:04X}"), String::new());
    eventually("all is acknowledged", async || {
        let table = std::fs::read_to_string("/proc/net/tcp").unwrap();
        let line = table.lines().find(|line| line.contains(&ends));
        timer = line.map_or("", |line| line.split_whitespace().nth(5).unwrap()).to_owned();
        timer.starts_with("00:") || timer.starts_with("02:")
    })
    .await;
    timer.strip_prefix("02:").map(|ticks| u64::from_str_radix(ticks, 16).unwrap() / 100)
}

#[tokio::test]
async fn the_tcp_timers_are_those_of_the_url() {
    let db = Database::new().await;
    for (keywords, expected) in
        [("", Some(0..=2)), ("keepalives_idle=900", Some(800..=900)), ("keepalives=0", None)]
    {
        let found =
            keepalive_in(&pooler_with(&db, &format!("host=127.0.0.1 {keywords}")).await, db.cluster.port)
                .await;
        assert_eq!(
            found.map(|seconds| expected.as_ref().unwrap().contains(&seconds)),
            expected.map(|_| true)
        );
    }
    // A timeout that the URL names holds even while the receiver is merely full, as in libpq.
    let pooler = pooler_with(&db, "host=127.0.0.1 tcp_user_timeout=500").await;
    let (mut alice, long) = (holding(&pooler, "alice").await, "x".repeat(20_000_000));
    alice
        .send(&[message::unnamed("select pg_sleep(30)", &[]), message::unnamed("select $1", &[&long])])
        .await;
    pooler.logged("the connection to the server was lost").await;
}

#[tokio::test]
async fn what_cannot_be_honoured_is_named() {
    let db = Database::empty().await;
    for parameter in [
        "colour=red",
        "gssencmode=require",
        "replication=database",
        "sslcrl=list.pem",
        "service=main",
        "require_auth=gss",
        "keepalives_idle=soon",
        "hostaddr=localhost",
        "ssl_max_protocol_version=TLSv1.1",
    ] {
        let pooler = Pooler::prepare(&with_url(&Setup::new(&db), &db, &url_at(&db, "127.0.0.1", parameter)));
        let outcome = pooler.command(&["serve"]).await;
        let name = parameter.split('=').next().unwrap();
        assert!(outcome.code == Some(2) && outcome.stderr.contains(name), "{outcome:?}");
        assert!(!outcome.stderr.contains(PASSWORD));
    }
}
