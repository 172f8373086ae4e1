//! `landlord import`, and pooling with what it writes.

mod restrictions;

use std::fs;

use crate::support::*;

/// An old set-up in a folder, which the import's pooler.toml joins.
struct Old(Pooler);

impl Old {
    /// The first file is pgbouncer.ini.
    fn new(ini: &str, others: &[(&str, &str)]) -> Self {
        let pooler = Pooler::prepare("");
        fs::remove_file(pooler.config_path()).unwrap();
        let ini = ini.replace("PORT", &pooler.port.to_string());
        for (name, text) in [("pgbouncer.ini", ini.as_str())].iter().chain(others) {
            fs::write(pooler.dir().join(name), text).unwrap();
        }
        Self(pooler)
    }

    async fn import(&self, arguments: &[&str]) -> Outcome {
        self.0.command(&[&["import", "pgbouncer.ini"], arguments].concat()).await
    }

    fn written(&self) -> toml::Table {
        fs::read_to_string(self.0.config_path()).unwrap().parse().unwrap()
    }
}

const GLOBALS: &str = "[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = PORT\nunix_socket_dir =\n\
                       pool_mode = transaction\nauth_file = userlist.txt\n";

async fn verifier_of(db: &Database, role: &str) -> String {
    db.value(&format!("select rolpassword from pg_authid where rolname = '{role}'")).await
}

fn server(db: &Database) -> String {
    format!("host=127.0.0.1 port={} dbname={}", db.cluster.port, db.name)
}

#[tokio::test]
async fn each_imported_user_is_pooled_under_its_own_role() {
    let db = Database::new().await;
    let server = server(&db);
    let ini = format!(
        "[databases]\napp = {server}\nforced = {server} user=app\n{GLOBALS}admin_users = migrator\nstats_users = app"
    );
    let users = format!("\"app\" \"{PASSWORD}\"\n\"migrator\" \"{}\"\n", verifier_of(&db, "migrator").await);
    let mut old = Old::new(&ini, &[("userlist.txt", &users)]);
    old.import(&[]).await.success();
    old.0.serve().await;

    let login = async |user, database| old.0.startup(user).database(database).connect().await.unwrap();
    for (user, database, role) in
        [("app", "app", "app"), ("migrator", "app", "migrator"), ("migrator", "forced", "app")]
    {
        assert_eq!(login(user, database).await.value("select session_user").await, role);
    }
    login("migrator", "pgbouncer").await.rows("RELOAD").await;
    let mut monitor = login("app", "pgbouncer").await;
    assert!(!monitor.rows("SHOW POOLS").await.is_empty());
    assert_eq!(monitor.error("RELOAD").await.code, "42501");
}

#[tokio::test]
async fn tenancy_is_adopted_one_user_at_a_time() {
    let db = Database::new().await;
    let users = format!("\"app\" \"{PASSWORD}\"\n\"migrator\" \"{PASSWORD}\"\n");
    let mut old = Old::new(
        &format!("[databases]\napp = {}\n{GLOBALS}admin_users = migrator", server(&db)),
        &[("userlist.txt", &users)],
    );
    old.import(&[]).await.success();
    old.0.serve().await;
    // An application that sets its own context goes on doing so.
    let by_hand = "begin; set local app.tenant_id = '3'; select distinct tenant_id from orders; commit";
    assert_eq!(old.0.wire("app").await.rows(by_hand).await, [["3"]]);

    let text = fs::read_to_string(old.0.config_path()).unwrap();
    let text = text.replace("[users.app]\ndirect = true", "[users.app]\ntenant = \"acme\"");
    let tenancy = "[tiers.free]\n[tenants.acme]\nid = \"1\"\ntier = \"free\"\n";
    let with_role = text.replace("postgres://", &format!("postgres://app:{PASSWORD}@"));
    let mut console = old.0.startup("migrator").database("pgbouncer").connect().await.unwrap();
    fs::write(old.0.config_path(), text + tenancy).unwrap();
    assert!(console.error("RELOAD").await.message.contains("names no role"));
    fs::write(old.0.config_path(), with_role + tenancy).unwrap();
    console.rows("RELOAD").await;
    assert_eq!(old.0.wire("app").await.value("select distinct tenant_id from orders").await, "1");
    assert_eq!(old.0.wire("migrator").await.value("select session_user").await, "migrator");
}

#[tokio::test]
async fn users_of_an_auth_query_and_the_timeouts_carry_over() {
    let db = Database::new().await;
    let ini =
        format!("[databases]\napp = {}\n{GLOBALS}auth_user = postgres\nquery_timeout = 0.2", server(&db));
    let mut old = Old::new(&format!("{ini}\nmax_user_connections = 9"), &[("userlist.txt", "")]);
    assert!(old.import(&[]).await.success().contains("max_user_connections: users that only auth_query"));
    old.0.serve().await;
    let mut migrator = old.0.wire("migrator").await;
    assert_eq!(migrator.error("select pg_sleep(30)").await.code, "57014");
    assert!(old.0.startup("migrator").password("wrong").connect().await.is_err());
}

#[tokio::test]
async fn whatever_is_not_carried_over_is_listed_with_its_place_and_without_its_value() {
    let ini = format!(
        "[databases]\napp = host=a,b user=u password=hunter2 connect_query='select ''hunter2'''\nlandlord = host=a\n\
         {GLOBALS}auth_ldap_options = hunter2\nauth_type = trust\nnew_in_2030 = 1\n%include more.ini"
    );
    let more = "logfile = x\n[users]\nann = pool_mode=statement query_timeout=5\n[peers]\n1 = host=/tmp";
    let users = format!("\"ann\" \"hunter2\"\n\"old\" \"md5{}\"", "0a".repeat(16));
    let old = Old::new(&ini, &[("more.ini", more), ("userlist.txt", &users)]);
    let said = old.import(&[]).await.stdout;
    let file = fs::read_to_string(old.0.config_path()).unwrap();
    for expected in [
        "pgbouncer.ini:2: app: connect_query: ",
        "pgbouncer.ini:2: app: host: connections go to whichever host is the primary",
        "pgbouncer.ini:3: landlord: left out",
        "pgbouncer.ini:10: auth_ldap_options: ",
        "pgbouncer.ini:11: auth_type: every user now needs a password",
        "pgbouncer.ini:12: new_in_2030: the import does not know this setting",
        "more.ini:1: logfile: ",
        "more.ini:3: ann: pool_mode: statement became transaction",
        "more.ini:3: ann: query_timeout: ",
        "more.ini:5: [peers] 1: ",
        "user old is left out: it has only an MD5 hash",
    ] {
        assert!(said.contains(expected) && file.contains(expected), "{expected} is not in {said}");
    }
    assert!(!said.contains("hunter2") && !said.contains("listen_port"), "{said}");
}

#[tokio::test]
async fn names_and_passwords_keep_their_punctuation() {
    let ini = format!(
        "[databases]\n\"my \"\"db\"\"]\" = host=::1 dbname='a b' user=u password='p@/?%'' #'\n{GLOBALS}"
    );
    let old = Old::new(&ini, &[("userlist.txt", r#""john.doe" "a""b\c'""#)]);
    old.import(&[]).await.success();
    let file = old.written();
    let url = file["databases"]["my \"db\"]"]["url"].as_str();
    assert_eq!(url, Some("postgres://u:p%40%2F%3F%25%27%20%23@[::1]:5432/a%20b?sslmode=prefer"));
    assert_eq!(file["users"]["john.doe"]["password"].as_str(), Some(r#"a"b\c'"#));
}

#[tokio::test]
async fn a_file_saved_on_windows_gives_the_same_result() {
    let ini = "[databases]\napp = host=h pool_size=7\n[pgbouncer]\nauth_file = userlist.txt\nserver_lifetime = 1.5\n";
    let windows = "\u{feff}; note\r\n\r\n[Databases]\r\n  app=host = h  Pool_Size=7 \r\n[PgBouncer]\r\n\
                   Auth_File\t=\t/on/another/machine/userlist.txt\r\nserver_lifetime = 9\r\nserver_lifetime = 1.5";
    let clean = Old::new(ini, &[("userlist.txt", "\"ann\" \"x\"\n")]);
    let saved = Old::new(windows, &[("userlist.txt", "\u{feff}\"ann\" \"x\"\r\n\r\n")]);
    clean.import(&[]).await.success();
    saved.import(&[]).await.success();
    assert_eq!(saved.written(), clean.written());
    let app = &clean.written()["databases"]["app"];
    assert_eq!(app["direct"]["max_connections"].as_integer(), Some(7));
    assert_eq!(
        (app["pool_mode"].as_str(), app["server_lifetime"].as_str()),
        (Some("session"), Some("1500ms"))
    );
}

#[tokio::test]
async fn a_users_cap_can_lower_its_pool_but_not_raise_it() {
    let ini = "[databases]\napp = host=h pool_size=7\n[pgbouncer]\nauth_file = userlist.txt\nmax_user_connections = 50\n\
               [users]\nbob = max_user_connections=3\ncy = pool_size=9";
    let old = Old::new(ini, &[("userlist.txt", "\"ann\" \"x\"\n\"bob\" \"x\"\n\"cy\" \"x\"")]);
    old.import(&[]).await.success();
    let users = &old.written()["users"];
    let cap = |name: &str| users[name].get("max_connections")?.as_integer();
    assert_eq!(["ann", "bob", "cy"].map(cap), [None, Some(3), Some(9)]);
}

#[tokio::test]
async fn the_fallback_entry_becomes_the_wildcard_and_a_section_for_each_name_given() {
    let db = Database::new().await;
    let ini =
        format!("[databases]\n* = host=127.0.0.1 port={}\n{GLOBALS}auth_user = postgres", db.cluster.port);
    let mut old = Old::new(&ini, &[("userlist.txt", "")]);
    old.import(&[]).await.success();
    old.0.serve().await;
    for database in [&db.name, "postgres"] {
        let mut client = old.0.startup("migrator").database(database).connect().await.unwrap();
        assert_eq!(client.rows("select current_database(), session_user").await, [[database, "migrator"]]);
    }

    let old = Old::new("[databases]\n* = host=h dbname=one\n", &[]);
    old.import(&["--database", "a", "--database", "b"]).await.success();
    let databases = &old.written()["databases"];
    assert_eq!(databases["b"]["url"].as_str(), Some("postgres://h:5432/one?sslmode=prefer"));
    assert_eq!(databases["*"]["server_database"].as_str(), Some("one"));
}

#[tokio::test]
async fn a_list_of_hosts_is_served_by_one_that_is_up() {
    let db = Database::new().await;
    let hosts = server(&db).replace("host=", "host=/no/such/folder,");
    let users = format!("\"app\" \"{PASSWORD}\"");
    let mut old = Old::new(&format!("[databases]\napp = {hosts}\n{GLOBALS}"), &[("userlist.txt", &users)]);
    old.import(&[]).await.success();
    old.0.serve().await;
    assert_eq!(old.0.wire("app").await.value("select session_user").await, "app");
}

#[tokio::test]
async fn a_user_with_only_an_md5_hash_is_named_and_the_import_is_not_ready() {
    let users = format!("\"ann\" \"x\"\n\"old\" \"md5{}\"", "0a".repeat(16));
    for more in ["", "auth_user = ann"] {
        let old =
            Old::new(&format!("[databases]\napp = host=h\n{GLOBALS}{more}"), &[("userlist.txt", &users)]);
        let Outcome { code, stdout, .. } = old.import(&[]).await;
        assert!(code == Some(1) && stdout.contains("user old has only an MD5 hash"), "{stdout}");
    }
}

#[tokio::test]
async fn a_file_that_is_not_utf8_is_refused_with_its_line() {
    for (name, bytes, line) in [
        ("pgbouncer.ini", &b"[databases]\r\napp = host=h\r\n; caf\xe9\r\n"[..], 3),
        ("pgbouncer.ini", b"\xff\xfe[\0d\0", 1),
        ("userlist.txt", b"\"ann\" \"x\"\n\n\xe9", 3),
    ] {
        let old = Old::new(&format!("[databases]\napp = host=h\n{GLOBALS}"), &[]);
        fs::write(old.0.dir().join(name), bytes).unwrap();
        let Outcome { code, stderr, .. } = old.import(&[]).await;
        assert!(code == Some(2) && stderr.contains(&format!("{name}: line {line} is not UTF-8")), "{stderr}");
    }
}

#[tokio::test]
async fn the_systemd_unit_allows_the_socket_folder_or_the_import_says_so() {
    let unit = include_str!("../../../docker/landlord.service");
    assert!(!unit.contains("\nPrivateTmp"));
    let writable = unit.lines().find_map(|line| line.strip_prefix("ReadWritePaths=")).unwrap();
    for folder in ["/tmp", "/run/postgresql", "/var/run/pgbouncer", "/srv/sockets"] {
        let old =
            Old::new(&format!("[databases]\napp = host=h\n[pgbouncer]\nunix_socket_dir = {folder}"), &[]);
        let is_remarked = old.import(&[]).await.success().contains("ReadWritePaths");
        assert_ne!(is_remarked, writable.contains(folder.trim_start_matches("/var")), "{folder}");
    }
}

#[tokio::test]
async fn a_bad_file_is_explained_and_nothing_is_written() {
    for (rest, expected) in [
        ("%include pgbouncer.ini", "does a file include itself?"),
        ("%include gone.ini", "cannot read gone.ini"),
        ("b = host=h password='hunter2", "pgbouncer.ini:3: b: expected name=value pairs"),
        ("hunter2", "pgbouncer.ini:3: expected name = value"),
        (
            "[pgbouncer]\nmax_client_conn = 100 ; plenty",
            "pgbouncer.ini:4: max_client_conn: expected a number",
        ),
        ("[pgbouncer]\nclient_tls_sslmode = verify_full", "client_tls_sslmode: not a known choice"),
        ("[pgbouncer]\nauth_file = gone.txt", "gone.txt"),
    ] {
        let old = Old::new(&format!("[databases]\napp = host=h\n{rest}"), &[]);
        let Outcome { code, stderr, .. } = old.import(&[]).await;
        assert!(code == Some(2) && stderr.contains(expected) && !stderr.contains("hunter2"), "{stderr}");
        assert!(!old.0.config_path().exists());
    }
}

#[tokio::test]
async fn an_existing_file_is_replaced_only_by_force() {
    let old = Old::new("[databases]\napp = host=h\n", &[]);
    fs::write(old.0.config_path(), "mine = true").unwrap();
    assert_eq!(old.import(&[]).await.code, Some(2));
    assert!(old.written().contains_key("mine"));
    old.import(&["--force"]).await.success();
    assert!(old.written().contains_key("databases"));
}

#[tokio::test]
async fn a_pool_size_of_zero_is_no_limit_and_other_zeros_mean_what_they_did() {
    let db = Database::new().await;
    let server = server(&db);
    let ini = format!(
        "[databases]\napp = {server} server_lifetime=0\nfew = {server} pool_size=3 query_wait_timeout=0\n\
         one = {server} user=app pool_size=0 min_pool_size=0\n{GLOBALS}default_pool_size = 0\nmin_pool_size = 2\n\
         server_lifetime = 60\n[users]\nmigrator = pool_size=0"
    );
    let users = format!("\"app\" \"{PASSWORD}\"\n\"migrator\" \"{PASSWORD}\"\n");
    let mut old = Old::new(&ini, &[("userlist.txt", &users)]);
    old.import(&[]).await.success();
    let file = old.written();
    let [app, few, one] = ["app", "few", "one"].map(|name| &file["databases"][name]);
    for unlimited in [app, &app["direct"], few, one, &one["direct"], &file["users"]["migrator"]] {
        assert_eq!(unlimited["max_connections"].as_integer(), Some(262_143));
    }
    assert_eq!(few["direct"]["max_connections"].as_integer(), Some(3));
    assert_eq!(few["direct"]["queue_timeout"].as_str(), Some("24days"));
    assert_eq!((app["server_lifetime"].as_str(), one.get("min_connections")), (Some("60s"), None));

    old.0.serve().await;
    let mut clients = Vec::new();
    for _ in 0..21 {
        let mut client = old.0.wire("app").await;
        client.rows("begin; select 1").await;
        clients.push(client);
    }
    assert!(db.backends("state = 'idle in transaction'").await >= 21);
}

#[tokio::test]
async fn the_servers_certificate_is_checked_only_where_pgbouncer_checked_it() {
    for (mode, is_checked) in
        [("prefer", false), ("require", false), ("verify-ca", true), ("verify-full", true)]
    {
        let ini = format!(
            "[databases]\napp = host=h\n[pgbouncer]\nserver_tls_sslmode = {mode}\nserver_tls_ca_file = /ca"
        );
        let old = Old::new(&ini, &[]);
        old.import(&[]).await.success();
        let root = if is_checked { "&sslrootcert=/ca" } else { "" };
        let url = format!("postgres://h:5432/app?sslmode={mode}{root}");
        assert_eq!(old.written()["databases"]["app"]["url"].as_str(), Some(&*url));
    }
}
