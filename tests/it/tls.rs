//! TLS towards clients.

use std::fs;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::support::certificates::{Authority, SSL_REQUEST, subject};
use crate::support::message::query;
use crate::support::*;

const COUNT: &str = "select count(*) from orders";

fn prepare(db: &Database, more: &str) -> Pooler {
    Pooler::prepare(
        &Setup::new(db).more(&format!("[tls]\ncert = \"server.crt\"\nkey = \"server.key\"\n{more}")).text(),
    )
}

async fn socket(pooler: &Pooler) -> TcpStream {
    TcpStream::connect(("127.0.0.1", pooler.port)).await.unwrap()
}

#[tokio::test]
async fn libpq_verifies_the_host_and_binds_the_channel() {
    let pooler = Authority::new("ca").serve(prepare(&Database::new().await, "required = true")).await;
    // By name, since libpq 14 does not match the addresses in a certificate.
    let login =
        format!("host=localhost hostaddr=127.0.0.1 user=alice password={PASSWORD} sslrootcert=ca.crt");
    for more in ["channel_binding=require", "channel_binding=disable", "ssl_max_protocol_version=TLSv1.2"] {
        assert_eq!(
            pooler.psql_with(&format!("{login} sslmode=verify-full {more}"), COUNT).await.success(),
            "10\n"
        );
    }
    let plain = pooler.startup("alice").connect().await.unwrap_err();
    assert!(plain.code == "28000" && plain.message.contains("TLS"), "{plain:?}");
}

#[tokio::test]
async fn certificates_as_openssl_makes_them_serve_and_bind() {
    let mut pooler = prepare(&Database::new().await, "");
    let dir = pooler.dir().to_owned();
    let openssl = async |arguments: &str| {
        run(std::process::Command::new("openssl").args(arguments.split(' ')).current_dir(&dir))
            .await
            .success()
    };
    openssl("req -new -nodes -subj /CN=localhost -keyout server.key -out request").await;
    // With no extensions these are version 1 certificates, before OpenSSL 3.2.
    for signature in ["-sha256", "-sha512", "-sha384 -sigopt rsa_padding_mode:pss"] {
        openssl(&format!("x509 -req -in request -signkey server.key -out server.crt {signature}")).await;
        pooler.serve().await;
        let bound = format!("user=bob password={PASSWORD} sslmode=require channel_binding=require");
        assert_eq!(pooler.psql_with(&bound, COUNT).await.success(), "20\n");
    }
}

#[tokio::test]
async fn direct_tls_needs_the_protocol_named() {
    let authority = Authority::new("ca");
    let pooler = authority.serve(prepare(&Database::new().await, "")).await;
    let direct = authority.handshake(socket(&pooler).await, &["postgresql"]).await.unwrap();
    assert_eq!(direct.get_ref().1.handshake_kind(), Some(rustls::HandshakeKind::Full), "no second hello");
    assert_eq!(pooler.startup("bob").connect_over(direct).await.unwrap().value(COUNT).await, "20");

    let refused = authority.handshake(socket(&pooler).await, &["h2"]).await.unwrap_err();
    assert!(refused.to_string().contains("NoApplicationProtocol"), "{refused}");
    let mut unnamed = authority.handshake(socket(&pooler).await, &[]).await.unwrap();
    let _ = unnamed.write_all(&pooler.startup("bob").packet()).await;
    assert!(within("the close", unnamed.read_u8()).await.is_err());
}

#[tokio::test]
async fn plain_text_sent_with_the_request_is_not_kept() {
    let pooler = Authority::new("ca").serve(prepare(&Database::new().await, "")).await;
    let mut wire = Wire::open(pooler.port).await;
    wire.send_bytes(&[SSL_REQUEST, &pooler.startup("alice").packet()].concat()).await;
    assert_eq!(wire.until_closed().await.error().unwrap().code, "08P01");

    let mut late = socket(&pooler).await;
    late.write_all(SSL_REQUEST).await.unwrap();
    assert_eq!(late.read_u8().await.unwrap(), b'S');
    late.write_all(&pooler.startup("alice").packet()).await.unwrap();
    assert!(within("the close", late.read_u8()).await.is_err());
}

#[tokio::test]
async fn large_messages_and_cancels_pass_through_tls() {
    let (db, authority) = (Database::new().await, Authority::new("ca"));
    let pooler = authority.serve(prepare(&db, "required = true")).await;
    let stream = authority.connect(pooler.port).await.unwrap();
    let mut wire = pooler.startup("alice").connect_over(stream).await.unwrap();
    let text = "x".repeat(3_000_000);
    assert!(wire.value(&format!("select '{text}'")).await == text);

    for encrypted in [true, false] {
        wire.send(&[query("select pg_sleep(600)")]).await;
        eventually("it runs", async || db.backends("wait_event = 'PgSleep'").await == 1).await;
        if encrypted {
            let mut side = authority.connect(pooler.port).await.unwrap();
            side.write_all(&[&[0, 0, 0, 16, 4, 210, 22, 46][..], &wire.key].concat()).await.unwrap();
            // libpq takes anything but an orderly end of TLS for a failed cancel.
            assert_eq!(within("the close", side.read(&mut [0])).await.unwrap(), 0);
        } else {
            wire.cancel().await;
        }
        assert_eq!(wire.ready().await.error().unwrap().code, "57014");
    }
}

#[tokio::test]
async fn a_client_certificate_logs_in_its_own_user_only() {
    let more = "client_ca = \"ca.crt\"\nclient_crl = \"ca.crl\"\n[users.job]\ncertificate = \"nightly\"\ntenant = \"globex\"";
    let (pooler, authority) = (prepare(&Database::new().await, more), Authority::new("ca"));
    let (mut revoked, mut expired) = (subject("nightly", &[]), subject("nightly", &[]));
    revoked.serial_number = Some(7.into());
    expired.not_after = rcgen::date_time_ymd(2020, 1, 1);
    fs::write(pooler.dir().join("ca.crl"), authority.revoke(7)).unwrap();
    let pooler = authority.serve(pooler).await;

    let attempt = async |login: &str, identity: certificates::Identity| {
        identity.save(pooler.dir(), "client");
        pooler
            .psql_with(&format!("{login} sslmode=require sslcert=client.crt sslkey=client.key"), COUNT)
            .await
    };
    let good = || authority.issue(&subject("nightly", &[]));
    assert_eq!(attempt("user=job", good()).await.success(), "20\n");
    assert_eq!(attempt(&format!("user=alice password={PASSWORD}"), good()).await.success(), "10\n");
    for (login, identity, cause) in [
        ("user=alice password=x", good(), "authentication failed"),
        ("user=job password=x", authority.issue(&subject("other", &[])), "authentication failed"),
        ("user=job", Authority::new("another").issue(&subject("nightly", &[])), "unknown ca"),
        ("user=job", authority.issue(&revoked), "revoked"),
        ("user=job", authority.issue(&expired), "expired"),
    ] {
        let refused = attempt(login, identity).await;
        // libpq may lose the alert to a reset; the log always has the cause.
        assert_eq!(refused.code, Some(2), "{cause}: {refused:?}");
    }
    for cause in ["common name", "UnknownIssuer", "Revoked", "expired"] {
        pooler.logged(cause).await;
    }
    assert_eq!(pooler.startup("job").password("").connect().await.unwrap_err().code, "28P01");
}

#[tokio::test]
async fn a_renewed_certificate_serves_without_a_restart() {
    let (old, new) = (Authority::new("old"), Authority::new("new"));
    let pooler = old.serve(prepare(&Database::new().await, "")).await;
    let mut open =
        pooler.startup("alice").connect_over(old.connect(pooler.port).await.unwrap()).await.unwrap();

    let renewed = new.server();
    fs::write(pooler.dir().join("server.crt"), format!("\u{feff}{}", renewed.cert.replace('\n', "\r\n")))
        .unwrap();
    pooler.logged("do not belong together").await;
    assert!(pooler.console().await.error("RELOAD").await.message.contains("server.crt"));
    old.connect(pooler.port).await.unwrap();

    fs::write(pooler.dir().join("server.key"), &renewed.key).unwrap();
    eventually("the new certificate serves", async || new.connect(pooler.port).await.is_ok()).await;
    let bound = format!("user=bob password={PASSWORD} sslmode=require channel_binding=require");
    assert_eq!(pooler.psql_with(&bound, COUNT).await.success(), "20\n");
    assert_eq!(open.value(COUNT).await, "10");
}

#[tokio::test]
async fn an_unusable_certificate_stops_the_start_and_is_named() {
    let pooler = prepare(&Database::new().await, "");
    Authority::new("ca").server().save(pooler.dir(), "server");
    fs::write(pooler.dir().join("server.key"), "not a key").unwrap();
    let failed = pooler.command(&["serve"]).await;
    assert!(failed.code != Some(0) && failed.stderr.contains("server.key: expected a PEM"), "{failed:?}");
}
