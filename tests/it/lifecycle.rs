//! `landlord tenant`: adding, changing and deleting here, and the commands that copy rows in submodules.

mod models;
mod moving;
mod transfer;

use crate::support::*;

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
    estate.refused("show hooli", "there is no tenant `hooli`").await;

    let listed: serde_json::Value = serde_json::from_str(&estate.ok("list --format json").await).unwrap();
    let names: Vec<_> = listed.as_array().unwrap().iter().map(|tenant| &tenant["name"]).collect();
    assert_eq!(names, ["acme", "globex", "initech"]);
    assert!(estate.ok("show initech").await.contains("logins carol, web.initech\n"));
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

#[tokio::test]
async fn delete_suspends_first_and_purges_in_batches_once_confirmed() {
    let estate = Estate::new().await;
    let (acme, globex) = (estate.home.everything(1).await, estate.home.everything(2).await);
    estate
        .home
        .run(
            "create table deletions (xid xid8); grant all on deletions to migrator;
              create function note() returns trigger language plpgsql as
                  $$ begin insert into deletions values (pg_current_xact_id()); return old; end $$;
              create trigger note after delete on events for each row execute function note()",
        )
        .await;

    assert!(estate.ok("delete acme --dry-run").await.contains("2535 rows would be deleted"));
    assert_eq!(estate.standing("acme").await, "active home");
    estate.refused("delete acme", "pass --yes").await;
    assert_eq!(estate.standing("acme").await, "suspended home");
    assert_eq!(estate.home.everything(1).await, acme);

    assert!(estate.ok("delete acme --yes").await.contains("acme is deleted"));
    assert!(estate.home.everything(1).await.is_empty());
    assert_eq!(estate.home.everything(2).await, globex);
    let batches = estate.home.rows("select count(*) from deletions group by xid order by xid").await;
    assert_eq!(batches, [["1000"], ["1000"], ["500"]]);
    assert_eq!(
        estate.sql("select name from users union all select name from tenants").await,
        [["bob"], ["globex"]]
    );
    assert!(estate.ok("delete acme --yes").await.contains("nothing was deleted"));
}

#[tokio::test]
async fn an_interrupted_deletion_cannot_be_resumed_but_can_be_finished() {
    let estate = Estate::new().await;
    estate.home.run("revoke delete on orders from migrator").await;
    estate.refused("delete acme --yes", "permission denied").await;
    estate.refused("resume acme", "has begun").await;
    estate.home.run("grant delete on orders to migrator").await;
    estate.ok("delete acme --yes").await;
    assert!(estate.home.everything(1).await.is_empty());
}

#[tokio::test]
async fn delete_refuses_to_cascade_into_rows_that_are_not_the_tenants() {
    let estate = Estate::new().await;
    estate
        .home
        .run(
            "set role migrator; create table showcase (order_id bigint references orders on delete cascade);
              reset role; insert into showcase select min(id) from orders where tenant_id = 1",
        )
        .await;
    estate.refused("delete acme --yes", "rows of showcase that are not the tenant's").await;
    assert_eq!(estate.home.everything(1).await.len(), 2535);
}
