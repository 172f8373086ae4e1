//! What a file means, and what is said about a bad one.

use serde_json::json;

use super::*;
use crate::config::tenancy::{Access, Membership, Placement, Status};

const BASE: &str = r#"[databases.app]
url = "postgres://app:hunter2@db/app"
[tiers.free]
max_connections = 2
rate = "60/min"
burst = 10
settings = { work_mem = "4MB", app.plan = "free" }
[tenants.acme]
id = "1"
tier = "free"
"#;

fn parse(text: &str) -> Result<Config> {
    Config::parse(text, Path::new("/etc/landlord/pooler.toml"))
}

fn with(top: &str, end: &str) -> Config {
    parse(&format!("{top}\n{BASE}{end}")).unwrap()
}

/// The error for `BASE` with `top` as line 1 and `end` from line 12 on.
#[track_caller]
fn error(top: &str, end: &str) -> String {
    let error = parse(&format!("{top}\n{BASE}{end}")).err().expect("an error").to_string();
    assert!(!error.contains("hunter2"), "{error}");
    error.replace("/etc/landlord/", "")
}

#[test]
fn the_shipped_file_has_the_documented_tiers() {
    let config = parse(include_str!("../../pooler.toml")).unwrap();
    let describe = |tier: &Arc<crate::config::tenancy::Tier>| {
        let limits = &tier.limits;
        format!("{} {} {} {}", tier.name, limits.max_connections, limits.rate.unwrap(), limits.burst())
    };
    assert_eq!(
        config.directory.tiers().map(describe).collect::<Vec<_>>(),
        [
            "business 20 3000/min 500",
            "enterprise 50 30000/min 5000",
            "free 2 60/min 10",
            "starter 5 600/min 100"
        ]
    );
    let home = &config.databases["app"].home;
    assert_eq!((home.min_connections, home.max_connections), (10, 200));
    assert!(
        config.tls.is_none() && config.http.is_none() && config.redis.is_none() && config.catalog.is_none()
    );
}

#[test]
fn an_error_gives_file_line_key_and_fix() {
    assert_eq!(
        error("", "max_conections = 3"),
        "pooler.toml:12: tenants.acme.max_conections: unknown key; did you mean `max_connections`?"
    );
    assert_eq!(
        error("", "[tenants.b]\nid = 2\ntier = \"fre\""),
        "pooler.toml:14: tenants.b.tier: there is no tier `fre`; did you mean `free`?"
    );
    assert_eq!(
        error("", "[tenants.b]\ntier = \"free\""),
        "pooler.toml:12: tenants.b.id: missing; add a line such as id = \"1\""
    );
}

#[test]
fn each_bad_top_level_line_is_refused_for_its_own_reason() {
    for (line, expected) in [
        ("listen = \"0.0.0.0:6432\"", "listen: reaches beyond loopback without TLS; add [tls]"),
        ("listen = [\"127.0.0.1:1\", \"[::]:1\"]", "allow_plaintext"),
        ("listen = 6432", "write host and port"),
        ("Listen = \"127.0.0.1:1\"", "did you mean `listen`?"),
        ("login_timeout = 15", "with a unit"),
        ("login_timeout = \"9999years\"", "24 days"),
        ("max_clients = -1", "from 1 to"),
        ("max_query_size = \"2GiB\"", "up to \"1GiB\""),
        ("tenant_setting = \"search_path\"", "needs a prefix"),
        ("tenant_setting = \"a.b'; drop\"", "not a setting's name"),
        ("log_format = \"hunter2\"", "use one of: text, json"),
        ("tls = true", "write [tls] on a line of its own"),
        ("auth.query = \"select 1\"", "auth.query_url: missing"),
        ("redis.url = \"redis://h\"\nredis.ca = \"ca.crt\"", "has no TLS"),
        ("redis.url = \"hunter2\"", "not a usable Redis URL"),
        ("; a comment", "landlord import"),
    ] {
        let error = error(line, "");
        assert!(error.starts_with("pooler.toml:1: ") && error.contains(expected), "{line}: {error}");
    }
}

#[test]
fn each_bad_section_is_refused_for_its_own_reason() {
    let user = |keys| format!("[users.u]\npassword = \"hunter2\"\n{keys}");
    let unusable_verifier = format!("SCRAM-SHA-256$4000000000:c2FsdA==${0}=:{0}=", "A".repeat(43));
    let database = |keys| format!("[databases.b]\nurl = \"postgres://a@h/b\"\n{keys}");
    for (text, expected) in [
        ("[tenant.b]\nid = 2".into(), "did you mean `tenants`?"),
        ("[tenants.acme]".into(), "keep only one of the two"),
        ("[tenants.b]\nid = 1\ntier = \"free\"".into(), "tenant `acme` has the id \"1\""),
        ("[users.u]\npassword = hunter2".into(), ":13: password: not valid TOML"),
        ("[users.u]\npassword = \"hunter2".into(), ":13: password: not valid TOML"),
        ("[users.u]\npasword = \"hunter2\"\nadmin = true".into(), "did you mean `password`?"),
        ("[users.u]\nadmin = true".into(), "users.u.password: missing"),
        ("[users.u]\npassword = \"\"\nadmin = true".into(), "is empty"),
        ("[users.u]\npassword = \"SCRAM-SHA-256$hunter2\"\nadmin = true".into(), "damaged SCRAM verifier"),
        (user("admin = true").replace("hunter2", &unusable_verifier), "damaged SCRAM verifier"),
        (format!("[users.u]\npassword = \"md5{}\"\nadmin = true", "0a".repeat(16)), "MD5"),
        ("[users.john.doe]\nadmin = true".into(), "[users.\"john.doe\"]"),
        (user(""), "has access to nothing"),
        (user("tenant = \"acme\"\nadmin = true"), "two kinds of access"),
        (user("tenants = [\"acme\", \"acne\"]"), "no tenant `acne`; did you mean `acme`?"),
        (user("tenant = \"acme\"\nnetworks = []"), "remove the key to allow all"),
        (user("tenant = \"acme\"\ndatabases = \"ap\""), "did you mean `app`?"),
        (user("tenant = \"acme\"\nlisten = \"127.0.0.1:1\""), "top-level keys go above the first [section]"),
        (user("maintenance = true"), "no database has a maintenance role"),
        (user("tenants = \"*\"\ntoken = true"), "[auth.jwt]"),
        (user("tenants = \"*\"\n[users.\"u.acme\"]\npassword = \"x\"\nadmin = true"), "rename one"),
        (database("min_connections = 21"), "is above max_connections"),
        (database("max_connections = 0"), "from 1 to"),
        (database("seal_key = \"hunter2\""), "not 64 hex digits"),
        ("[databases.pgbouncer]".into(), "belongs to the admin console"),
        ("[databases.b]\nuri = \"postgres://a:hunter2@h/b\"".into(), "did you mean `url`?"),
        ("stamp = \"eu\"".into(), "there is no stamp `eu`"),
        ("settings.\"App.Tenant_Id\" = \"2\"".into(), "the pooler sets this itself"),
        ("rate = \"60\"".into(), "\"60/min\""),
    ] {
        let error = error("", &text);
        assert!(error.contains(expected), "{text}: {error}");
    }
}

#[test]
fn a_tenant_overrides_some_of_its_tier_and_inherits_the_rest() {
    let config =
        with("", "rate = \"off\"\nstatement_timeout = \"5s\"\nsettings = { \"App.Plan\" = \"trial\" }");
    let acme = config.directory.tenant("acme").unwrap();
    assert_eq!((acme.limits.max_connections, acme.limits.rate), (2, None));
    assert_eq!(acme.limits.statement_timeout, Some(Duration::from_secs(5)));
    assert_eq!(*acme.settings, [("work_mem".into(), "4MB".into()), ("app.plan".into(), "trial".into())]);
    assert_eq!(acme.tier.limits.statement_timeout, None);
}

#[test]
fn tenants_without_overrides_share_their_tiers_memory() {
    let config = with("", "");
    let acme = config.directory.tenant("acme").unwrap();
    assert!(Arc::ptr_eq(&acme.limits, &acme.tier.limits) && Arc::ptr_eq(&acme.settings, &acme.tier.settings));
    assert!(Arc::ptr_eq(&acme.placement, &Placement::default().shared()));
}

#[test]
fn a_burst_that_nobody_wrote_follows_the_tenants_own_rate() {
    let burst = |tier: &str, own: &str| {
        let config = with("", &format!("[tiers.t]\n{tier}\n[tenants.b]\nid = 2\ntier = 't'\n{own}"));
        config.directory.tenant("b").unwrap().limits.burst()
    };
    assert_eq!(burst("rate = '1000/s'", ""), 1000);
    assert_eq!(burst("rate = '1000/s'", "rate = '5/s'"), 5);
    assert_eq!(burst("rate = '60/min'", "rate = '200/s'"), 200);
    assert_eq!(burst("rate = '60/min'\nburst = 7", "rate = '200/s'"), 7);
}

#[test]
fn a_monthly_quota_may_be_longer_than_any_timeout() {
    let config = with("", "monthly_server_time = \"5000h\"");
    let quota = config.directory.tenant("acme").unwrap().limits.monthly_server_time;
    assert_eq!(quota, Some(Duration::from_secs(5000 * 3600)));
}

#[test]
fn a_placement_picks_server_database_and_role() {
    let stamp = "[databases.app.stamps.eu]\nurl = \"postgres://app:x@eu/app\"\nowner_url = \"postgres://owner@eu/app\"";
    let config = with("", &format!("stamp = \"eu\"\ndatabase = \"acme\"\nrole = \"r\"\n{stamp}"));
    let (placement, app) = (&config.directory.tenant("acme").unwrap().placement, &config.databases["app"]);
    let url = placement.server_url(app).unwrap();
    assert_eq!((url.to_string().as_str(), url.password), ("postgres://r@eu:5432/acme?sslmode=prefer", None));
    assert_eq!(placement.owner_url(app).unwrap().to_string(), "postgres://owner@eu:5432/acme?sslmode=prefer");
}

#[test]
fn files_are_found_beside_the_configuration_and_may_be_saved_on_windows() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("secret"), "\u{feff} two words \r\n").unwrap();
    let text = format!(
        "\u{feff}auth.userlist = \"u.txt\"\n{BASE}[users.web]\npassword.file = \"secret\"\ntenants = [\"*\"]"
    );
    std::fs::write(folder.path().join("pooler.toml"), text.replace('\n', "\r\n")).unwrap();

    let config = Config::load(&folder.path().join("pooler.toml")).unwrap();
    let web = config.directory.user("web").unwrap();
    assert_eq!((web.passwords[0].expose(), &web.access), (" two words ", &Access::Service(Membership::All)));
    assert_eq!(config.auth.userlist, Some(folder.path().join("u.txt")));
}

#[test]
fn a_catalog_row_reads_as_a_section_but_cannot_reach_files_or_variables() {
    let config = with("", "");
    let row = json!({ "id": 7, "tier": "free", "status": "held", "schema": null, "max_connections": 9 });
    let tenant = config.tenant_from_row("b", &row, &config.directory).unwrap();
    assert_eq!((tenant.id.as_str(), tenant.status, tenant.limits.max_connections), ("7", Status::Held, 9));
    for password in [json!({ "env": "PATH" }), json!({ "file": "Cargo.toml" })] {
        let error = config.user_from_row("u", &json!({ "password": password, "tenant": "b" })).unwrap_err();
        assert!(error.to_string().starts_with("password: expected one value"), "{error}");
    }
}

#[test]
fn entries_show_values_and_defaults_but_no_secret() {
    let key = "ab".repeat(32);
    let top = "max_clients = 7\nredis.url = \"redis://:hunter2@h\"\nauth.salt_key = \"hunter2\"";
    let database = format!(
        "url = \"postgres://h/b?password=hunter2\"\nreplicas = [\"postgres://a:hunter2@r/b\"]\nseal_key = \"{key}\""
    );
    let config = with(
        top,
        &format!("[databases.b]\n{database}\nmaintenance = {{ role = \"m\", role_password = \"hunter2\" }}"),
    );
    let all = format!("{:?}{:?}", config.entries(), config.databases);
    assert!(!all.contains("hunter2") && !all.contains(&key), "{all}");
    let entry = config.entries().iter().find(|entry| entry.key == "max_clients").unwrap();
    assert_eq!((entry.value.as_str(), entry.default.as_str()), ("7", "20000"));
}

#[test]
fn set_changes_one_key_through_the_same_checks_as_the_file() {
    let config = with("", "").with_setting("slow_query", "2s").unwrap();
    let config = config.with_setting("tiers.free.max_connections", "5").unwrap();
    assert_eq!(config.slow_query, Some(Duration::from_secs(2)));
    assert_eq!(config.directory.tenant("acme").unwrap().limits.max_connections, 5);
    for (key, value, expected) in [
        ("workers", "2", "edit the file and restart"),
        ("slow_querry", "1s", "did you mean `slow_query`?"),
        ("databases.app.min_connections", "99", "is above max_connections"),
        ("tiers.gold.weight", "2", "the file has no tier `gold`"),
        ("users.mallory.admin", "true", "unknown key"),
    ] {
        let error = config.with_setting(key, value).err().unwrap().to_string();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn set_reaches_a_database_whose_name_has_capitals_or_dots() {
    let config = with("", "[databases.'app.EU']\nurl = 'postgres://a@h/b'");
    let config = config.with_setting("databases.app.EU.max_connections", "7").unwrap();
    let config = config.with_setting("Databases.App.Max_Connections", "8").unwrap();
    assert_eq!(["app.EU", "app"].map(|name| config.databases[name].home.max_connections), [7, 8]);
}

#[test]
fn a_reload_keeps_and_names_what_cannot_change() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let save = |top: &str| std::fs::write(&file, format!("{top}\n{BASE}")).unwrap();
    save("listen = \"0.0.0.0:1\"\nallow_plaintext = true");
    let running = Config::load(file.path()).unwrap();

    save("listen = \"0.0.0.0:2\"\nallow_plaintext = true\nworkers = 3\nmax_clients = 9");
    let Reloaded { config, needs_restart } = running.reload().unwrap();
    assert_eq!(needs_restart, ["listen", "workers"]);
    assert_eq!((config.listen[0].port(), config.workers, config.max_clients), (1, 1, 9));
    assert!(config.entries().iter().any(|entry| entry.key == "listen" && entry.value == "0.0.0.0:1"));

    save("listen = \"127.0.0.1:1\"");
    assert!(running.reload().err().unwrap().to_string().contains("still reaches beyond loopback"));
}
