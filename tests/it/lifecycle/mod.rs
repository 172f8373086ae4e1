//! `landlord tenant`: adding and changing here, and the commands that touch rows in submodules.

mod attribution;
mod contents;
mod deleting;
mod kept;
mod models;
mod moving;
mod neighbours;
mod online;
mod provisioning;
mod side_effects;
mod transfer;

use crate::support::*;

const TENANT: &str = "nullif(current_setting('app.tenant_id', true), '')::bigint";

/// A table with a tenant column, whose row security binds its owner too.
fn secured(name: &str, columns: &str) -> String {
    format!(
        "create table {name} (tenant_id bigint not null default {TENANT}, {columns});
         alter table {name} enable row level security, force row level security;
         create policy own on {name} using (tenant_id = {TENANT});"
    )
}

/// An estate whose owner has run `ddl` at both stamps, and with the rows of `fill` at home.
async fn estate_with(ddl: &str, fill: &str) -> Estate {
    let estate = Estate::new().await;
    for database in [&estate.home, &estate.east] {
        database.run(&format!("set role migrator; {ddl}")).await;
    }
    estate.home.run(fill).await;
    estate
}

/// Neither a move nor a deletion of acme starts.
async fn assert_stays(estate: &Estate, reason: &str) {
    let rows = estate.home.everything(1).await;
    estate.refused("move acme --stamp east", reason).await;
    estate.refused("delete acme --yes", reason).await;
    assert_eq!(estate.standing("acme").await, "active home");
    assert_eq!(estate.home.everything(1).await, rows);
    assert_eq!(estate.home.value("select to_regnamespace('landlord_fence')").await, "NULL");
}

#[tokio::test]
async fn add_can_be_repeated_and_never_changes_a_tenant() {
    let estate = Estate::new().await;
    let add = "add initech --id 3 --tier small --user carol";
    assert!(estate.ok(add).await.contains("initech is added"));
    assert!(estate.ok(add).await.contains("password unchanged"));
    estate.refused("add initech --id 4 --tier small", "with other values").await;
    estate.refused("add hooli --id 3 --tier small", "another tenant has the id").await;
    estate.refused("add hooli --id 03 --tier small", "write \"3\"").await;
    estate.refused("add hooli --id 4 --tier smal", "did you mean `small`").await;
    estate.refused("add hooli --id 4 --tier small --stamp west", "there is no stamp `west`").await;
    estate.refused("add hooli --id 4 --tier small --user carol", "there is a login `carol`").await;
    estate.refused("add hooli --id 4 --tier small --user web.acme", "service login `web`").await;
    std::fs::write(estate.shell.dir().join("tables.sql"), "create table diary ()").unwrap();
    estate
        .refused("add hooli --id 4 --tier small --role app --sql tables.sql", "this tenant has neither")
        .await;
    estate.sql("insert into users (name, password, all_tenants) values ('jobs', 'secret', true)").await;
    estate.refused("add hooli --id 4 --tier small --user jobs.acme", "service login `jobs`").await;
    estate.refused("show hooli", "there is no tenant `hooli`").await;

    let listed: serde_json::Value = serde_json::from_str(&estate.ok("list --format json").await).unwrap();
    let names: Vec<_> = listed.as_array().unwrap().iter().map(|tenant| &tenant["name"]).collect();
    assert_eq!(names, ["acme", "globex", "initech"]);
    assert!(estate.ok("show initech").await.contains("logins carol, jobs.initech, web.initech\n"));
}

#[tokio::test]
async fn a_new_tenant_can_log_in_with_the_password_shown_which_is_not_stored() {
    let estate = Estate::new().await;
    let pooler = estate.pooler("").await;
    let output = estate.ok("add initech --id 3 --tier small --user carol").await;
    let password = output.lines().find_map(|line| line.strip_prefix("password ")).unwrap();
    let mut carol = pooler.startup("carol").password(password).connect().await.unwrap();
    assert_eq!(carol.value("show app.tenant_id").await, "3");
    assert!(
        estate.sql("select password from users where name = 'carol'").await[0][0]
            .starts_with("SCRAM-SHA-256$")
    );
}

#[tokio::test]
async fn tier_suspend_and_resume_apply_to_open_connections() {
    let estate = Estate::new().await;
    let pooler = estate.pooler("").await;
    let (mut alice, mut bob) = (pooler.wire("alice").await, pooler.wire("bob").await);
    estate.ok("tier acme large").await;
    assert_eq!(alice.value("show app.plan").await, "large");
    estate.refused("tier acme huge", "there is no tier `huge`").await;

    estate.ok("suspend acme").await;
    assert_eq!(alice.error("select 1").await.code, "42501");
    assert_eq!(pooler.startup("alice").connect().await.err().unwrap().code, "28000");
    assert_eq!(bob.value("select count(*) from orders").await, "10");
    estate.ok("resume acme").await;
    assert_eq!(alice.value("select count(*) from orders").await, "10");
}

#[tokio::test]
async fn the_console_has_the_same_commands_and_only_its_own_folder() {
    let estate = Estate::new().await;
    let pooler = estate.pooler("files_dir = 'files'").await;
    std::fs::create_dir(pooler.dir().join("files")).unwrap();
    let mut console = pooler.console().await;
    console.rows("TENANT ADD initech --id 3 --tier small --setting 'app.motto=work hard'").await;
    assert_eq!(pooler.wire("web.initech").await.value("show app.motto").await, "work hard");
    assert_eq!(console.query("tenant list").await.column("name"), ["acme", "globex", "initech"]);

    console.rows("TENANT export acme acme.export").await;
    assert!(pooler.dir().join("files/acme.export").exists());
    for path in ["../pooler.toml", pooler.config_path().to_str().unwrap()] {
        assert!(console.error(&format!("TENANT export acme '{path}'")).await.message.contains("bare name"));
    }
    console.rows("TENANT move acme --stamp east").await;
    assert_eq!(estate.standing("acme").await, "active east");
    assert!(console.error("TENANT delete initech").await.message.contains("--yes"));
    assert_eq!(console.error("TENANT evict acme").await.code, "42601");
}

#[tokio::test]
async fn a_tenant_in_the_file_is_listed_and_exported_but_changed_only_there() {
    let db = Database::new().await;
    let shell =
        Pooler::prepare(&Setup::new(&db).database(&format!("owner_url = '{}'", db.url("migrator"))).text());
    assert!(shell.command(&["tenant", "list"]).await.success().contains("initech"));
    assert!(shell.command(&["tenant", "export", "globex", "out"]).await.success().contains("20 rows"));
    assert!(
        shell.command(&["tenant", "suspend", "acme"]).await.stderr.contains("change it there and reload")
    );
    let added = shell.command(&["tenant", "add", "hooli", "--id", "9", "--tier", "standard"]).await;
    assert!(added.stderr.contains("add a [catalog] section"));
}
