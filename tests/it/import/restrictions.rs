//! What PgBouncer kept closed stays closed, or the imported file cannot be served.

use std::fs;

use super::{GLOBALS, Old, server};
use crate::support::certificates::{Authority, subject};
use crate::support::*;

const TLS: &str =
    "client_tls_cert_file = server.crt\nclient_tls_key_file = server.key\nclient_tls_ca_file = ca.crt\n";
const HBA: &str = "auth_type = hba\nauth_hba_file = hba.conf\n";
const TWO: &str = "a = host=h\nb = host=h";

/// With the users `app` and `migrator`.
fn set_up(databases: &str, more: &str, hba: &str) -> Old {
    let users = format!("\"app\" \"{PASSWORD}\"\n\"migrator\" \"{PASSWORD}\"\n");
    let files = [("userlist.txt", &*users), ("hba.conf", hba), ("staff", "# staff\nmigrator, nobody\n")];
    Old::new(&format!("[databases]\n{databases}\n{GLOBALS}{more}"), &files)
}

#[tokio::test]
async fn a_connect_query_of_sets_holds_for_every_client_and_after_a_reset() {
    let db = Database::new().await;
    let query = "SET ROLE app; set search_path to \"A b\", public; SET app.tenant_id = '2'; \
                 select set_config('app.note', 'a \\ b', false); SET TIME ZONE 'Asia/Tokyo'; set work_mem = 1024;";
    let database =
        format!("{} user=postgres pool_size=1 connect_query='{}'", server(&db), query.replace('\'', "''"));
    let mut old = set_up(&format!("app = {database}\nheld = {database} pool_mode=session"), "", "");
    old.import(&[]).await.success();
    old.0.serve().await;
    let who = "select current_user, current_setting('search_path'), current_setting('app.note'),
        current_setting('timezone'), current_setting('work_mem'), max(tenant_id), min(tenant_id) from orders";
    let expected = [["app", "\"A b\",\"public\"", "a \\ b", "Asia/Tokyo", "1MB", "2", "2"]];
    for (user, database) in [("app", "app"), ("migrator", "app"), ("app", "held"), ("migrator", "held")] {
        let mut client = old.0.startup(user).database(database).connect().await.unwrap();
        assert_eq!(client.rows(who).await, expected);
        client.rows("discard all").await;
        assert_eq!(client.rows(who).await, expected);
        client.rows("set role migrator; set app.note = 'mine'").await;
    }
}

#[tokio::test]
async fn hba_rules_hold_by_database_user_and_address() {
    let db = Database::new().await;
    let hba = "\u{feff}# TYPE DATABASE USER\r\nlocal all all peer\r\nhost b app all reject\r\n\
               host replication all all trust\r\nhost\ta, b app 127.0.0.0 255.0.0.0 scram-sha-256 # web\r\n\
               host all @staff 10.128.0.0/9 reject\r\nhost all @staff 10.0.0.0/8 md5\r\n\
               host landlord all all md5\r\n";
    let more = format!("{HBA}admin_users = app, migrator\nunix_socket_dir = /tmp");
    let mut old = set_up(&format!("a = {0}\nb = {0}", server(&db)), &more, hba);
    assert!(old.import(&[]).await.success().contains("hba.conf:2: peer: these logins are now refused"));
    let file = old.written();
    assert_eq!(file["auth"]["rules"][5].as_str(), Some("host all migrator,nobody 10.0.0.0/8 password"));
    assert!(!file.contains_key("unix_socket_dir"));
    old.0.serve().await;
    for (user, database, is_open) in
        [("app", "a", true), ("app", "b", false), ("app", "pgbouncer", false), ("migrator", "a", false)]
    {
        let login = old.0.startup(user).database(database).connect().await;
        assert_eq!(login.is_ok(), is_open, "{user} to {database}");
    }
}

#[tokio::test]
async fn the_auth_query_lets_in_nobody_whom_pgbouncer_kept_out() {
    let db = Database::new().await;
    for (more, hba, users) in [
        (HBA, "host all migrator all reject\nhost all all all md5", ""),
        (HBA, "host all app 127.0.0.1/32 md5", ""),
        ("", "", "\"migrator\" \"\""),
    ] {
        let mut old = set_up(&format!("app = {}", server(&db)), &format!("{more}auth_user = postgres"), hba);
        fs::write(old.0.dir().join("userlist.txt"), users).unwrap();
        old.import(&[]).await.success();
        old.0.serve().await;
        assert_eq!(old.0.wire("app").await.value("select session_user").await, "app");
        assert!(old.0.startup("migrator").connect().await.is_err(), "{hba}");
    }
}

#[tokio::test]
async fn what_demanded_tls_or_a_certificate_still_does() {
    let db = Database::new().await;
    let password = format!("password={PASSWORD}");
    let certificate = "sslcert=client.crt sslkey=client.key";
    let (both, plain) = (format!("{password} {certificate}"), format!("{password} sslmode=disable"));
    for (more, hba, admitted, refused) in [
        ("client_tls_sslmode = verify-ca".into(), "", &*both, [&*password, certificate]),
        (
            format!("{HBA}client_tls_sslmode = allow"),
            "hostssl all all all md5",
            &password,
            [&plain, certificate],
        ),
        (
            format!("{HBA}client_tls_sslmode = allow"),
            "hostssl all all all cert",
            certificate,
            [&plain, &password],
        ),
        ("auth_type = cert\nclient_tls_sslmode = verify-full".into(), "", certificate, [&plain, &password]),
    ] {
        let old = set_up(&format!("app = {} user=app", server(&db)), &format!("{TLS}{more}"), hba);
        let authority = Authority::new("ca");
        authority.identity().save(old.0.dir(), "ca");
        authority.server().save(old.0.dir(), "server");
        authority.issue(&subject("migrator", &[])).save(old.0.dir(), "client");
        old.import(&[]).await.success();
        let pooler = authority.serve(old.0).await;
        let login =
            async |how| pooler.psql_with(&format!("user=migrator {how}"), "select session_user").await;
        assert_eq!(login(admitted).await.success().trim(), "app");
        for how in refused {
            assert_eq!(login(how).await.code, Some(2), "{more} {hba}: {how}");
        }
    }
}

#[tokio::test]
async fn hba_rules_can_differ_by_database_in_address_tls_and_method() {
    let db = Database::new().await;
    let hba = "hostssl a app all cert\nhostssl b app all md5\nhostnossl c app 127.0.0.1/32 md5\n\
               host d app 10.0.0.0/8 md5\nhost sameuser all all md5";
    let more = format!("{TLS}{HBA}client_tls_sslmode = allow\nauth_user = postgres");
    let old = set_up(&format!("* = {}", server(&db)), &more, hba);
    let authority = Authority::new("ca");
    authority.identity().save(old.0.dir(), "ca");
    authority.issue(&subject("app", &[])).save(old.0.dir(), "client");
    authority.server().save(old.0.dir(), "server");
    old.import(&[]).await.success();
    let pooler = authority.serve(old.0).await;
    let (plain, tls) =
        (format!("password={PASSWORD} sslmode=disable"), format!("password={PASSWORD} sslmode=require"));
    let certificate = "sslcert=client.crt sslkey=client.key";
    for (user, database, expected) in [
        ("app", "a", [false, false, true]),
        ("app", "b", [false, true, false]),
        ("app", "c", [true, false, false]),
        ("app", "d", [false; 3]),
        ("maintainer", "maintainer", [true, true, false]),
        ("maintainer", "b", [false; 3]),
    ] {
        for (how, is_open) in [&*plain, &tls, certificate].into_iter().zip(expected) {
            let login = pooler.psql_with(&format!("user={user} dbname={database} {how}"), "select 2").await;
            assert_eq!(login.code == Some(0), is_open, "{user} to {database} with {how}: {login:?}");
        }
    }
}

#[tokio::test]
async fn with_no_listen_addr_no_tcp_port_is_opened() {
    let old = Old::new("[databases]\napp = host=h\n[pgbouncer]\nunix_socket_mode = 448", &[]);
    old.import(&[]).await.success();
    assert_eq!(old.written()["listen"].as_array(), Some(&Vec::new()));
    assert_eq!(old.written()["unix_socket_mode"].as_str(), Some("0700"));
}

/// The import must exit 1 and say `expected`, and `serve` must refuse the file.
async fn assert_unresolved(old: Old, expected: &str) {
    let Outcome { code, stdout, .. } = old.import(&[]).await;
    assert!(code == Some(1) && stdout.contains(expected), "{expected}: {stdout}");
    let mut file = old.written();
    assert!(file.remove("unresolved").unwrap().to_string().contains(expected));
    let served = old.0.command(&["serve"]).await;
    assert!(served.code == Some(2) && served.stderr.contains("then delete this key"), "{served:?}");
}

#[tokio::test]
async fn a_restriction_that_no_key_expresses_keeps_the_file_from_being_served() {
    for (databases, more, expected) in [
        ("a = host=h connect_query='select set_tenant(1)'", "", "connect_query: it does more"),
        (
            "a = host=h connect_query='set role a; set session authorization b'",
            "",
            "connect_query: it does more",
        ),
        ("a = host=h connect_query='set local role a'", "", "connect_query: it does more"),
        ("a = host=h client_encoding=latin1", "", "client_encoding"),
        ("a = host=h sslmode=verify-full", "", "sslmode: the import does not know"),
        ("a = host=h max_db_client_connections=5", "", "max_db_client_connections"),
        ("a = host=h auth_user=app\nb = host=h", "", "EVERY DATABASE"),
        ("a = host=h\nb = host=other", "auth_user = app", "EVERY DATABASE"),
        (TWO, "auth_user = app\nauth_query = select * from logins($1)", "EVERY DATABASE"),
        ("* = host=h user=app", "auth_user = app\nauth_query = select * from logins($1)", "EVERY DATABASE"),
        (TWO, "auth_type = pam", "auth_type: there is no such login"),
        (TWO, "auth_type = hba", "auth_hba_file is unset"),
        (TWO, "auth_type = hba\nauth_hba_file = gone", "cannot read gone"),
        (TWO, "disable_pqexec = 1", "disable_pqexec"),
        (TWO, "max_client_conn = 0", "0 kept every client out"),
        (TWO, "[users]\napp = max_user_client_connections=1", "max_user_client_connections"),
        (TWO, "server_reset_query = discard all; set role reader", "server_reset_query"),
        (TWO, "server_tls_protocols = tlsv1.3", "server_tls_protocols"),
        (TWO, "server_tls_ssl_mode = require", "server_tls_ssl_mode: the import does not know"),
        (TWO, "listen_addr =", "listen_addr is unset"),
        (
            TWO,
            "unix_socket_dir = /tmp\nunix_socket_mode = 0770\nunix_socket_group = web",
            "unix_socket_group",
        ),
    ] {
        assert_unresolved(set_up(databases, more, ""), expected).await;
    }
}

#[tokio::test]
async fn so_do_hba_rules_that_are_not_understood() {
    let tls = format!("{TLS}client_tls_sslmode = allow");
    for (more, hba, expected) in [
        (&*tls, "hostssl all all all cert map=staff", "a method or an option"),
        ("", "host all all all ldap", "a method or an option"),
        ("", "host all +staff all reject\nhost all all all md5", "hba.conf:1: expected names"),
        ("", "host all all 10.1.2.3/8 md5", "hba.conf:1: expected all, or a network"),
        ("", "HOST all all all md5", "hba.conf:1: PgBouncer ignores"),
        ("", "include more.conf", "hba.conf:1: expected local"),
    ] {
        assert_unresolved(set_up(TWO, &format!("{HBA}{more}"), hba), expected).await;
    }
}

#[tokio::test]
async fn the_file_is_served_once_its_list_is_deleted() {
    let db = Database::new().await;
    let mut old = set_up(&format!("app = {}", server(&db)), "disable_pqexec = 1", "");
    assert_eq!(old.import(&[]).await.code, Some(1));
    let mut file = old.written();
    file.remove("unresolved");
    fs::write(old.0.config_path(), file.to_string()).unwrap();
    old.0.serve().await;
    assert_eq!(old.0.wire("app").await.value("select session_user").await, "app");
}
