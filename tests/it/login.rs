//! The handshake: who gets in, as which tenant, and what a stranger can learn or cost.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use postgres_protocol::authentication::sasl::{ChannelBinding, ScramSha256};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpSocket, TcpStream, UnixStream};

use crate::support::certificates::SSL_REQUEST;
use crate::support::message::{frame, query};
use crate::support::*;

const TENANT: &str = "select current_setting('app.tenant_id', true)";

async fn refusal(startup: Startup) -> ServerError {
    startup.connect().await.unwrap_err()
}

async fn socket_from(source: &str, pooler: &Pooler) -> TcpStream {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(format!("{source}:0").parse().unwrap()).unwrap();
    socket.connect(([127, 0, 0, 1], pooler.port).into()).await.unwrap()
}

/// A login that has been asked for its proof, and the salt and iteration count that it was shown.
async fn challenged(pooler: &Pooler, user: &str) -> (Wire, String) {
    let mut wire = Wire::open(pooler.port).await;
    wire.send_bytes(&pooler.startup(user).packet()).await;
    assert_eq!(wire.read().await.body, b"\0\0\0\x0aSCRAM-SHA-256\0\0");
    wire.send(&[frame(b'p', b"SCRAM-SHA-256\0\0\0\0\x09n,,n=,r=x")]).await;
    let challenge = String::from_utf8(wire.read().await.body).unwrap();
    (wire, challenge.split_once(",s=").unwrap().1.to_owned())
}

#[tokio::test]
async fn an_unknown_user_looks_like_a_wrong_password() {
    let setup = Setup::new(&Database::new().await).more("[auth]\nsalt_key = \"shared by the whole fleet\"");
    let verifier = postgres_protocol::password::scram_sha_256(b"secret");
    let setup = setup.more(&format!("[users.vera]\npassword = \"{verifier}\"\ntenant = \"acme\""));
    let (pooler, twin) = (setup.start().await, setup.start().await);
    let salt = async |pooler, user| challenged(pooler, user).await.1;
    let shown_to_alice = salt(&pooler, "alice").await;
    for user in ["alice", "nobody", "web.acme", "web.nowhere", "nobody.acme", "alice.acme"] {
        let error = refusal(pooler.startup(user).password("guess").database("missing")).await;
        let expected = format!("password authentication failed for user \"{user}\"");
        assert_eq!((&*error.code, &error.message, &*error.detail), ("28P01", &expected, ""));
        let shown = salt(&pooler, user).await;
        assert_eq!((shown.len(), shown.ends_with(",i=4096")), (shown_to_alice.len(), true));
        assert_eq!(shown, salt(&twin, user).await);
    }
    assert_ne!(salt(&pooler, "nobody").await, salt(&pooler, "noone").await);
    for user in ["nobody", "alice", "web", "vera"] {
        for suffix in [".acme", ".a.b"] {
            assert_eq!(challenged(&pooler, &format!("{user}{suffix}")).await.1, salt(&pooler, user).await);
        }
    }
    pooler.logged("no such user").await;
    assert!(!pooler.log().contains(PASSWORD));
}

#[tokio::test]
async fn scram_may_begin_without_an_initial_response() {
    let pooler = Setup::new(&Database::new().await).start().await;
    let mut wire = Wire::open(pooler.port).await;
    wire.send_bytes(&pooler.startup("alice").packet()).await;
    wire.read().await;
    wire.send(&[frame(b'p', b"SCRAM-SHA-256\0\xff\xff\xff\xff")]).await;
    assert_eq!(wire.read().await.body, [0, 0, 0, 11]);

    let mut scram = ScramSha256::new(PASSWORD.as_bytes(), ChannelBinding::unsupported());
    wire.send(&[frame(b'p', scram.message())]).await;
    scram.update(&wire.read().await.body[4..]).unwrap();
    wire.exchange(&[frame(b'p', scram.message())]).await;
    assert_eq!(wire.value(TENANT).await, "1");
}

#[tokio::test]
async fn a_login_gets_only_a_tenant_of_its_own() {
    let more = format!(
        "[tenants.gone]\nid = \"4\"\ntier = \"standard\"\nstatus = \"suspended\"\n\
         [users.dave]\npassword = \"{PASSWORD}\"\ntenant = \"gone\""
    );
    let pooler = Setup::new(&Database::new().await).more(&more).start().await;
    let naming = |user, id| pooler.startup(user).parameter("app.tenant_id", id);
    let options = |user, text| pooler.startup(user).parameter("options", text);
    for (startup, id) in [
        (pooler.startup("web.globex"), "2"),
        (naming("alice", "1"), "1"),
        (naming("alice", ""), "1"),
        (naming("web.acme", "1"), "1"),
        (options("web", "-c app.tenant_id=2"), "2"),
    ] {
        assert_eq!(startup.connect().await.unwrap().value(TENANT).await, id);
    }
    for startup in [
        pooler.startup("dave"),
        pooler.startup("web.initech"),
        pooler.startup("web.nowhere"),
        pooler.startup("web."),
        naming("alice", "2"),
        naming("alice", "01"),
        naming("web", "3"),
        naming("web.acme", "2"),
        pooler.startup("alice").parameter("App.Tenant_ID", "2"),
        pooler.startup("alice").parameter("landlord.seal", "mine"),
        options("alice", "--app.tenant-id=2"),
        options("alice", "-capp.tenant\\_id=2").parameter("app.tenant_id", "1"),
    ] {
        assert_eq!(refusal(startup.clone()).await.code, "28000", "{}", startup.packet().escape_ascii());
    }
    let (foreign, missing) = (pooler.startup("web.initech"), pooler.startup("web.nowhere"));
    assert_eq!(refusal(foreign).await, refusal(missing).await);
}

#[tokio::test]
async fn databases_and_the_console_are_for_their_own_users() {
    let db = Database::new().await;
    let more = format!(
        "[databases.other]\nurl = \"{}\"\n\
         [users.dave]\npassword = \"{PASSWORD}\"\ntenant = \"acme\"\ndatabases = [\"other\"]",
        db.url("app")
    );
    let pooler = Setup::new(&db).more(&more).start().await;
    for (user, database, code) in [
        ("alice", "missing", "3D000"),
        ("dave", "app", "3D000"),
        ("alice", "landlord", "28000"),
        ("web", "pgbouncer", "28000"),
        ("admin", "app", "28000"),
    ] {
        assert_eq!(refusal(pooler.startup(user).database(database)).await.code, code, "{user} in {database}");
    }
    assert_eq!(pooler.startup("dave").database("other").connect().await.unwrap().value(TENANT).await, "1");
}

#[tokio::test]
async fn startup_settings_apply_and_a_parameter_beats_an_option() {
    let pooler = Setup::new(&Database::new().await).start().await;
    let startup = pooler.startup("alice").parameter("options", r"-c app.note=a\ b --work-mem=1MB");
    let mut wire = startup.parameter("work_mem", "2MB").connect().await.unwrap();
    assert_eq!(
        wire.rows("select current_setting('app.note'), current_setting('work_mem')").await,
        [["a b", "2MB"]]
    );
}

#[tokio::test]
async fn newer_protocols_are_spoken_or_negotiated_down() {
    let pooler = Setup::new(&Database::new().await).start().await;
    let current = pooler.startup("alice").minor_version(2).connect().await.unwrap();
    assert!(!current.greeting.tags().contains('v') && current.key.len() > 8);
    let future = pooler.startup("alice").minor_version(9999).parameter("_pq_.x", "on");
    let mut future = future.connect().await.unwrap();
    assert_eq!(future.greeting.0[0].body, b"\0\x03\0\x02\0\0\0\x01_pq_.x\0");
    assert_eq!(future.value(TENANT).await, "1");
    assert_eq!(pooler.wire("alice").await.key.len(), 8);
}

#[tokio::test]
async fn bad_bytes_close_only_their_own_connection() {
    let pooler = Setup::new(&Database::new().await).start().await;
    let (mut bystander, startup) = (pooler.wire("bob").await, pooler.startup("alice").packet());
    let after_startup = |bytes: &[u8]| [&startup, bytes].concat();
    for bytes in [
        after_startup(b"p\x7f\xff\xff\xff"),
        after_startup(b"p\0\0\0\0"),
        after_startup(&query("select 1").bytes),
        after_startup(&frame(b'p', b"SCRAM-SHA-256\0\x7f\xff\xff\xffn,,").bytes),
        after_startup(&frame(b'p', b"PLAIN\0\0\0\0\x09n,,n=,r=x").bytes),
    ] {
        let mut wire = Wire::open(pooler.port).await;
        wire.send_bytes(&bytes).await;
        assert_eq!(wire.until_closed().await.error().unwrap().code, "08P01", "{}", bytes.escape_ascii());
    }
    refusal(pooler.startup("eve\nWARN forged")).await;
    assert_eq!(bystander.value(TENANT).await, "2");
    assert!(!pooler.log().contains("\nWARN forged"));
}

#[tokio::test]
async fn encryption_that_is_off_is_declined_once() {
    let pooler = Setup::new(&Database::new().await).start().await;
    let declined = async || {
        let mut socket = socket_from("127.0.0.1", &pooler).await;
        for request in [&[0, 0, 0, 8, 4, 210, 22, 48], SSL_REQUEST] {
            socket.write_all(request).await.unwrap();
            assert_eq!(socket.read_u8().await.unwrap(), b'N');
        }
        socket
    };
    assert_eq!(pooler.startup("bob").connect_over(declined().await).await.unwrap().value(TENANT).await, "2");
    let mut insistent = declined().await;
    insistent.write_all(SSL_REQUEST).await.unwrap();
    assert_eq!(insistent.read_u8().await.unwrap(), b'E');
}

#[tokio::test]
async fn a_login_that_stalls_times_out() {
    let pooler = Setup::new(&Database::new().await).top("login_timeout = \"300ms\"").start().await;
    for bytes in [&[][..], &[0, 0], &pooler.startup("alice").packet()] {
        let mut wire = Wire::open(pooler.port).await;
        wire.send_bytes(bytes).await;
        assert_eq!(wire.until_closed().await.error().unwrap().code, "57014");
    }
}

#[tokio::test]
async fn half_finished_logins_give_way_to_a_real_one() {
    let limits = "max_pending_logins = 40\nlogin_timeout = \"1h\"";
    let pooler = Setup::new(&Database::new().await).top(limits).start().await;
    let mut stalled = Vec::new();
    for _ in 0..100 {
        stalled.push(challenged(&pooler, "alice").await.0);
    }
    assert_eq!(pooler.wire("alice").await.value(TENANT).await, "1");
    assert_eq!(stalled[60].until_closed().await.error().unwrap().code, "53300");
    assert!(stalled[61].is_silent_for(Duration::from_millis(50)).await);
}

#[tokio::test]
async fn stalled_logins_give_up_their_descriptors_when_none_is_left() {
    let mut pooler =
        Pooler::prepare(&Setup::new(&Database::new().await).top("login_timeout = \"1h\"").text());
    let limited = ["-c", "ulimit -n 64 && exec \"$0\" \"$@\"", env!("CARGO_BIN_EXE_landlord")];
    pooler.spawn(std::process::Command::new("sh").args(limited));
    eventually("it listens", async || TcpStream::connect(("127.0.0.1", pooler.port)).await.is_ok()).await;
    let _stalled = join_all((0..80).map(|_| Wire::open(pooler.port))).await;
    assert_eq!(pooler.console().await.rows("SHOW VERSION").await.len(), 1);
}

#[tokio::test]
async fn max_clients_holds_and_leaves_the_console_open() {
    let pooler = Setup::new(&Database::new().await).top("max_clients = 3").start().await;
    let startup = pooler.startup("web");
    let (inside, outside): (Vec<_>, Vec<_>) =
        join_all((0..40).map(|_| startup.connect())).await.into_iter().partition(Result::is_ok);
    assert_eq!(inside.len(), 3);
    assert!(outside.into_iter().all(|refused| refused.unwrap_err().code == "53300"));
    assert_eq!(pooler.console().await.rows("SHOW VERSION").await.len(), 1);
    drop(inside);
    eventually("a place is free", async || startup.connect().await.is_ok()).await;
}

#[tokio::test]
async fn guessing_is_slowed_and_the_real_user_still_gets_in() {
    let pooler = Setup::new(&Database::new().await).start().await;
    let guess = || refusal(pooler.startup("alice").password("guess"));
    assert!(join_all((0..20).map(|_| guess())).await.iter().all(|error| error.code == "28P01"));
    let began = Instant::now();
    guess().await;
    assert!(began.elapsed() >= Duration::from_secs(1));
    assert_eq!(pooler.wire("alice").await.value(TENANT).await, "1");
}

#[tokio::test]
async fn a_user_logs_in_only_from_its_networks() {
    let user = |name, networks| {
        format!("[users.{name}]\npassword = \"{PASSWORD}\"\ntenant = \"acme\"\nnetworks = [\"{networks}\"]")
    };
    let setup = Setup::new(&Database::new().await).top("unix_socket_dir = \".\"");
    let pooler = setup.more(&user("far", "127.0.0.2/32")).more(&user("near", "127.0.0.1/32")).start().await;
    let far = pooler.startup("far");
    assert_eq!(
        far.connect_over(socket_from("127.0.0.2", &pooler).await).await.unwrap().value(TENANT).await,
        "1"
    );
    assert_eq!(refusal(far.clone()).await, refusal(far.clone().password("guess")).await);
    pooler.logged("not in the user's networks").await;

    let unix = || UnixStream::connect(pooler.dir().join(format!(".s.PGSQL.{}", pooler.port)));
    assert_eq!(far.connect_over(unix().await.unwrap()).await.unwrap_err().code, "28P01");
    let mut near = pooler.startup("near").connect_over(unix().await.unwrap()).await.unwrap();
    assert_eq!(near.value(TENANT).await, "1");
}

#[tokio::test]
async fn a_password_withdrawn_during_the_login_no_longer_counts() {
    let setup = Setup::new(&Database::new().await);
    let with =
        |password| setup.clone().more(&format!("[users.dave]\npassword = \"{password}\"\ntenant = \"acme\""));
    let pooler = with("leaked").start().await;
    let (mut wire, mut scram) =
        (Wire::open(pooler.port).await, ScramSha256::new(b"leaked", ChannelBinding::unsupported()));
    wire.send_bytes(&pooler.startup("dave").packet()).await;
    wire.read().await;
    let length = (scram.message().len() as u32).to_be_bytes();
    wire.send(&[frame(b'p', &[b"SCRAM-SHA-256\0", &length[..], scram.message()].concat())]).await;
    scram.update(&wire.read().await.body[4..]).unwrap();

    pooler.reload(&with("replaced").text()).await;
    wire.send(&[frame(b'p', scram.message())]).await;
    assert_eq!(wire.until_closed().await.error().unwrap().code, "28000");
}

#[tokio::test]
async fn every_maintenance_login_is_logged() {
    let role = format!("maintenance.role = \"maintainer\"\nmaintenance.role_password = \"{PASSWORD}\"");
    let user = format!("[users.migrate]\npassword = \"{PASSWORD}\"\nmaintenance = true");
    let pooler = Setup::new(&Database::new().await).database(&role).more(&user).start().await;
    for _ in 0..2 {
        assert_eq!(pooler.wire("migrate").await.value("select count(*) from orders").await, "60");
    }
    let is_entry =
        |line: &&str| ["maintenance login", "migrate", "127.0.0.1:"].iter().all(|part| line.contains(part));
    eventually("both are logged", async || pooler.log().lines().filter(is_entry).count() == 2).await;
}
