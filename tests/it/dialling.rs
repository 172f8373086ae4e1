//! Logging in to PostgreSQL: each method, each sslmode, and servers that misbehave.

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;

use crate::support::certificates::{Authority, Identity, subject};
use crate::support::message::{frame, query};
use crate::support::*;

const SESSION: &str = "select session_user || ' ' || ssl || ' ' || (select count(*) from orders)
                       from pg_stat_ssl where pid = pg_backend_pid()";

async fn pooler_for(url: &str) -> Pooler {
    let tenancy =
        "[tiers.t]\nmax_connections = 1\nqueue_timeout = \"20s\"\n[tenants.acme]\nid = \"1\"\ntier = \"t\"";
    let user = format!("[users.alice]\npassword = \"{PASSWORD}\"\ntenant = \"acme\"");
    Pooler::start(&format!("[databases.app]\nurl = \"{url}\"\n{tenancy}\n{user}")).await
}

/// The role and whether TLS is in use, after a query and a cancel have both gone through.
async fn session(db: &Database, url: &str) -> String {
    let pooler = pooler_for(url).await;
    let mut wire = pooler.wire("alice").await;
    wire.send(&[query("select pg_sleep(600)")]).await;
    let sleeping = "select count(*) from pg_stat_activity where wait_event = 'PgSleep'";
    eventually("it runs", async || db.value(sleeping).await == "1").await;
    wire.cancel().await;
    assert_eq!(wire.ready().await.error().unwrap().code, "57014");
    wire.value(SESSION).await.strip_suffix(" 10").unwrap().into()
}

async fn is_refused(url: &str, cause: &str) {
    let pooler = pooler_for(url).await;
    let startup = pooler.startup("alice");
    let attempt = async {
        assert!(startup.connect().await.is_err(), "{url} was accepted");
        std::future::pending().await
    };
    tokio::select! { () = attempt => {}, () = pooler.logged(cause) => {} }
    assert!(!pooler.log().contains(PASSWORD));
}

fn url(db: &Database, role: &str, parameters: &str) -> String {
    db.url(role).replace("sslmode=disable", parameters)
}

#[tokio::test]
async fn every_login_method_and_a_unix_socket_work() {
    let cluster = Cluster::new().await;
    let db = Database::on(&cluster).await;
    let mut hba = String::new();
    for method in ["md5", "password", "trust"] {
        let role = format!("create role by_{method} login password '{PASSWORD}' in role reporter");
        db.run(&format!("set password_encryption = 'md5'; {role}")).await;
        hba += &format!("host all by_{method} 127.0.0.1/32 {method}\n");
    }
    cluster.configure("", &hba).await;
    for role in ["app", "by_md5", "by_password", "by_trust"] {
        assert_eq!(session(&db, &url(&db, role, "sslmode=prefer")).await, format!("{role} false"));
    }
    let unix = format!("sslmode=require&host={}", cluster.dir().display());
    assert_eq!(session(&db, &url(&db, "app", &unix)).await, "app false");

    is_refused(&url(&db, "app", "sslmode=require"), "does not offer TLS").await;
    is_refused(&url(&db, "by_trust", "channel_binding=require"), "channel_binding").await;
    is_refused(&url(&db, "app", "password=wrong"), "28P01").await;
    is_refused(&db.url("app").replace(&format!(":{PASSWORD}"), ""), "wants a password").await;
}

async fn serve_with(cluster: &Cluster, identity: &Identity) {
    cluster.write_file("data/server.crt", &identity.cert);
    cluster.write_file("data/server.key", &identity.key);
    let hba = "hostssl all by_cert 127.0.0.1/32 cert\nhostnossl all app 127.0.0.1/32 reject\n\
               hostssl all in_clear 127.0.0.1/32 reject\n";
    cluster.configure("ssl = on\nssl_ca_file = 'ca.crt'", hba).await;
}

#[tokio::test]
async fn each_sslmode_checks_what_libpq_checks() {
    let (cluster, authority, files) =
        (Cluster::new().await, Authority::new("ca"), tempfile::tempdir().unwrap());
    let db = Database::on(&cluster).await;
    db.run(&format!("create role by_cert login in role reporter; create role in_clear login password '{PASSWORD}' in role reporter")).await;
    cluster.write_file("data/ca.crt", authority.identity().cert);
    serve_with(&cluster, &authority.issue(&subject("127.0.0.1", &["localhost"]))).await;
    authority.identity().save(files.path(), "ca");
    Authority::new("localhost").identity().save(files.path(), "other");
    authority.issue(&subject("by_cert", &[])).save(files.path(), "client");
    let url =
        |role, parameters: &str| url(&db, role, &parameters.replace('~', files.path().to_str().unwrap()));

    for (role, parameters, encrypted) in [
        ("app", "sslmode=allow", true),
        ("app", "sslmode=prefer", true),
        ("in_clear", "sslmode=prefer", false),
        ("app", "sslmode=require&channel_binding=require", true),
        ("app", "sslmode=verify-ca&sslrootcert=~/ca.crt", true),
        ("app", "sslmode=verify-full&sslrootcert=~/ca.crt&host=localhost", true),
        ("by_cert", "sslmode=require&sslcert=~/client.crt&sslkey=~/client.key", true),
    ] {
        assert_eq!(session(&db, &url(role, parameters)).await, format!("{role} {encrypted}"), "{parameters}");
    }
    let direct = url("app", "sslmode=require&sslnegotiation=direct");
    match cluster.major_version().await {
        17.. => assert_eq!(session(&db, &direct).await, "app true"),
        _ => is_refused(&direct, "PostgreSQL 17").await,
    }
    for (parameters, cause) in [
        ("sslmode=verify-full&sslrootcert=~/ca.crt", "not valid for name"),
        ("sslmode=verify-full&host=localhost", "UnknownIssuer"),
        ("sslmode=verify-ca&sslrootcert=~/other.crt", "UnknownIssuer"),
        ("sslmode=require&sslrootcert=~/other.crt", "UnknownIssuer"),
        ("sslmode=verify-ca", "needs sslrootcert"),
        ("sslmode=verify-ca&sslrootcert=~/missing.crt", "missing.crt"),
    ] {
        is_refused(&url("app", parameters), cause).await;
    }

    // The pooler's own SQL takes the same way.
    let (owner, seal) = (
        url("migrator", "sslmode=require&channel_binding=require"),
        format!("seal_key = \"{}\"", "5e".repeat(32)),
    );
    let installer = Pooler::prepare(&Setup::new(&db).database(&seal).text());
    installer.command(&["install", "--database", "app", "--url", &owner]).await.success();

    let self_signed = Authority::new("localhost").identity();
    self_signed.save(files.path(), "self");
    serve_with(&cluster, &self_signed).await;
    assert_eq!(
        session(&db, &url("app", "sslmode=verify-full&sslrootcert=~/self.crt&host=localhost")).await,
        "app true"
    );
    is_refused(&url("app", "sslmode=verify-full&sslrootcert=~/self.crt"), "TLS failed").await;
}

/// A server on loopback that answers each read with the next of `replies`, and then stays silent.
async fn impostor(replies: Vec<Vec<u8>>, parameters: &str) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("postgres://app:{PASSWORD}@{}/app?{parameters}", listener.local_addr().unwrap());
    tokio::spawn(async move {
        while let Ok((mut socket, _)) = listener.accept().await {
            let mut replies = replies.clone().into_iter();
            tokio::spawn(async move {
                while let Ok(1..) = socket.read(&mut [0; 4096]).await {
                    let _ = socket.write_all(&replies.next().unwrap_or_default()).await;
                }
            });
        }
    });
    url
}

#[tokio::test]
async fn a_server_is_not_trusted_before_it_has_logged_us_in() {
    let (ok, sasl) = (frame(b'R', &[0; 4]).bytes, frame(b'R', b"\0\0\0\x0aSCRAM-SHA-256\0\0").bytes);
    for (replies, parameters, cause) in [
        (vec![b"R\x7f\xff\xff\xff".to_vec()], "sslmode=disable", "over 256 KiB"),
        (vec![frame(b'N', &[b'x'; 1000]).bytes.repeat(300)], "sslmode=disable", "over 256 KiB"),
        (vec![sasl, ok.clone()], "sslmode=disable", "out of order"),
        (vec![frame(b'R', &[0, 0, 0, 7]).bytes], "sslmode=disable", "login method"),
        (vec![[b"S", &ok[..]].concat()], "sslmode=require", "TLS failed"),
        (vec![], "sslmode=disable&connect_timeout=1", "no answer within"),
    ] {
        is_refused(&impostor(replies, parameters).await, cause).await;
    }
}
