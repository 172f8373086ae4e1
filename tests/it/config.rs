//! Configuration as an operator meets it: errors at start, variables, `init` and reloads.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use tempfile::TempDir;

use crate::support::*;

fn serve_in(folder: &TempDir) -> Command {
    let mut command = landlord();
    command.arg("serve").current_dir(folder);
    command
}

#[tokio::test]
async fn a_bad_file_stops_the_start_with_its_line_and_no_secret() {
    let pooler = Pooler::prepare("[databases.app]\nurl = \"postgres://app:hunter2@localhost:port/app\"\n");
    for command in ["serve", "check"] {
        let Outcome { code, stderr, .. } = pooler.command(&[command]).await;
        assert_eq!(code, Some(2));
        assert!(
            stderr.contains("pooler.toml:3: databases.app.url: the URL has a bad port; use 1 to"),
            "{stderr}"
        );
        assert!(!stderr.contains("hunter2"), "{stderr}");
    }
}

#[tokio::test]
async fn variables_alone_configure_a_sidecar() {
    let (db, folder, port) = (Database::new().await, TempDir::new().unwrap(), free_port());
    let variables = [
        ("LANDLORD_DATABASE_URL", db.url("app")),
        ("LANDLORD_TENANTS", "acme=1, globex=2".into()),
        ("LANDLORD_PASSWORD", PASSWORD.into()),
        ("LANDLORD_ADMIN_PASSWORD", PASSWORD.into()),
        ("LANDLORD_SEAL_KEY", String::new()),
        ("LANDLORD__LISTEN", format!("127.0.0.1:{port}")),
    ];
    let health =
        async || run(landlord().arg("health").current_dir(&folder).envs(variables.clone())).await.code;
    assert_eq!(health().await, Some(1));
    let _pooler = spawn_until_listening(serve_in(&folder).envs(variables.clone()), port).await;
    assert_eq!(health().await, Some(0));

    let mut globex = Startup::new(port, "web.globex").database(&db.name).connect().await.unwrap();
    assert_eq!(globex.value("select distinct tenant_id from orders").await, "2");
    let mut console = Startup::new(port, "admin").database("landlord").connect().await.unwrap();
    console.rows("RELOAD").await;
    assert_eq!(globex.value("select distinct tenant_id from orders").await, "2");
}

#[tokio::test]
async fn a_bad_variable_is_named() {
    let folder = TempDir::new().unwrap();
    let base = [("LANDLORD_DATABASE_URL", "postgres://app@127.0.0.1:1/app"), ("LANDLORD_PASSWORD", "x")];
    for (name, value, expected) in [
        (
            "LANDLORD__MAX_CLIENT",
            "5",
            "LANDLORD__MAX_CLIENT: max_client: unknown key; did you mean `max_clients`?",
        ),
        ("LANDLORD_TENANTS", "a=1,b=01", "LANDLORD_TENANTS: tenants.b.id: "),
        ("LANDLORD_TENANTS", "a=1,a=2", "LANDLORD_TENANTS: a: is listed twice"),
        ("LANDLORD_PASSWORD", "", "LANDLORD_PASSWORD: is not set"),
        ("LANDLORD_CONFIG", "polder.toml", "polder.toml: cannot be read"),
    ] {
        let Outcome { code, stderr, .. } = run(serve_in(&folder).envs(base).env(name, value)).await;
        assert!(code == Some(2) && stderr.contains(expected), "{name}: {stderr}");
    }
}

#[tokio::test]
async fn secrets_come_from_variables_and_files_and_a_reload_reads_the_files_again() {
    let db = Database::new().await;
    let users = "[users.dave]\npassword = { env = \"DAVE\" }\ntenant = \"acme\"\n\
                 [users.erin]\npassword = { file = \"erin.txt\" }\ntenant = \"globex\"";
    let pooler = Pooler::prepare(&Setup::new(&db).more(users).text());
    fs::write(pooler.dir().join("erin.txt"), "first\r\n").unwrap();
    let missing = pooler.command(&["serve"]).await.stderr;
    assert!(missing.contains("users.dave.password: the environment variable DAVE is not set"), "{missing}");

    let mut serve = landlord();
    let _process = spawn_until_listening(
        serve.args(["serve", "-c"]).arg(pooler.config_path()).env("DAVE", "d"),
        pooler.port,
    )
    .await;
    assert!(pooler.startup("dave").password("d").connect().await.is_ok());
    assert!(pooler.startup("erin").password("first").connect().await.is_ok());

    fs::write(pooler.dir().join("erin.txt"), "second").unwrap();
    pooler.console().await.rows("RELOAD").await;
    assert!(pooler.startup("erin").password("second").connect().await.is_ok());
    assert_eq!(pooler.startup("erin").password("first").connect().await.err().unwrap().code, "28P01");
}

#[tokio::test]
async fn a_tenants_settings_override_its_tiers() {
    let db = Database::new().await;
    let setup = Setup::new(&db)
        .size(1)
        .tier("settings = { work_mem = \"5MB\", app.plan = \"it's free\" }")
        .more("[tenants.globex.settings]\nwork_mem = \"6MB\"");
    let pooler = setup.start().await;
    let sql = "select current_setting('work_mem') || ' ' || current_setting('app.plan')";
    assert_eq!(pooler.wire("bob").await.value(sql).await, "6MB it's free");
    assert_eq!(pooler.wire("alice").await.value(sql).await, "5MB it's free");
}

#[tokio::test]
async fn init_writes_a_private_file_that_serves() {
    let (db, folder, port) = (Database::new().await, TempDir::new().unwrap(), free_port());
    let landlord_here = async |arguments: &[&str]| run(landlord().args(arguments).current_dir(&folder)).await;
    landlord_here(&["init", &db.url("app")]).await.success();
    let path = folder.path().join("pooler.toml");
    let text = fs::read_to_string(&path).unwrap();
    assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);
    assert!(!text.contains("change-me"), "{text}");

    let again = landlord_here(&["init", &db.url("app")]).await;
    assert!(again.code == Some(2) && again.stderr.contains("--force"), "{again:?}");
    assert_eq!(fs::read_to_string(&path).unwrap(), text);

    landlord_here(&["install", "--database", &db.name, "--url", &db.url("migrator")]).await.success();
    let _pooler =
        spawn_until_listening(serve_in(&folder).env("LANDLORD__LISTEN", format!("127.0.0.1:{port}")), port)
            .await;
    let file: toml::Table = text.parse().unwrap();
    let password = file["users"]["alice"]["password"].as_str().unwrap();
    let mut alice =
        Startup::new(port, "alice").database(&db.name).password(password).connect().await.unwrap();
    assert_eq!(alice.value("select landlord.tenant_id()").await, "1");

    let password = file["users"]["web"]["password"].as_str().unwrap();
    let on_free_tier = Startup::new(port, "web.globex").database(&db.name).password(password);
    let mut page = on_free_tier.connect().await.unwrap();
    for _ in 0..100 {
        assert_eq!(page.value("select landlord.tenant_id()").await, "2");
    }
}

#[tokio::test]
async fn bash_completes_a_subcommand() {
    let script = run(landlord().args(["completions", "bash"])).await.success();
    let file = tempfile::NamedTempFile::new().unwrap();
    let complete =
        "COMP_WORDS=(landlord imp) COMP_CWORD=1; _landlord landlord imp landlord; echo \"${COMPREPLY[@]}\"";
    fs::write(&file, format!("{script}\n{complete}")).unwrap();
    assert_eq!(run(Command::new("bash").arg(file.path())).await.success(), "import\n");
}

#[test]
fn the_reference_describes_every_key() {
    let reference = include_str!("../../docs/configuration.md");
    let sources = [
        include_str!("../../src/config/mod.rs"),
        include_str!("../../src/config/database.rs"),
        include_str!("../../src/config/features.rs"),
        include_str!("../../src/config/jwt.rs"),
        include_str!("../../src/config/tenants.rs"),
        include_str!("../../src/config/tiers.rs"),
        include_str!("../../src/config/users.rs"),
        include_str!("../../src/config/wildcard.rs"),
    ];
    let readers = ["or", "optional", "required", "list", "list_or"];
    let mut count = 0;
    for call in sources.iter().flat_map(|source| source.split("section.").skip(1)) {
        let Some((reader, rest)) = call.split_once("(\"") else { continue };
        if readers.contains(&reader.split("::").next().unwrap()) {
            let key = rest.split('"').next().unwrap();
            assert!(reference.contains(&format!("`{key}`")), "docs/configuration.md lacks `{key}`");
            count += 1;
        }
    }
    assert!(count > 80, "found only {count} keys");
}
