//! `landlord install`: repeats, upgrades, refusals and key rotation.

use std::sync::atomic::{AtomicBool, Ordering};

use super::*;

const NEW_KEY: u8 = 0x77;

#[tokio::test]
async fn it_is_repeatable_even_at_the_same_moment() {
    let (db, key) = (Database::empty().await, key_line("seal_key", KEY));
    let (first, second) = tokio::join!(install(&db, &key, &[]), install(&db, &key, &[]));
    let outputs = first.success() + &second.success();
    assert!(outputs.contains("installed at version") && outputs.contains("is at version"), "{outputs}");
    assert!(!outputs.contains(PASSWORD));
    assert_eq!(db.value("select count(*) from landlord.seal_keys").await, "1");
    assert_eq!(direct(&db, "7").await.value("select landlord.tenant_id()").await, "7");
}

#[tokio::test]
async fn it_applies_missing_steps_and_replaces_functions_under_live_policies() {
    let (db, _) = sealed().await;
    let older =
        "set role migrator; delete from landlord.schema_version; drop table landlord.seal_keys cascade;
        create or replace function landlord.tenant_id() returns text language sql return '3'";
    db.run(older).await;
    let client = direct(&db, "1").await;
    assert_eq!(client.value(VISIBLE).await, "3");
    install(&db, &key_line("seal_key", KEY), &[]).await.success();
    assert_eq!(client.value(VISIBLE).await, "1");
    assert_eq!(db.value("select count(*) = max(version) from landlord.schema_version").await, "t");
}

#[tokio::test]
async fn it_refuses_a_schema_from_the_future() {
    let (db, _) = sealed().await;
    db.run("insert into landlord.schema_version values (999)").await;
    let outcome = install(&db, &key_line("seal_key", NEW_KEY), &[]).await;
    assert!(outcome.code == Some(2) && outcome.stderr.contains("version 999"), "{outcome:?}");
    assert_eq!(direct(&db, "1").await.value(VISIBLE).await, "1");
}

#[tokio::test]
async fn it_refuses_to_put_the_key_where_the_server_role_could_read_it() {
    let db = Database::empty().await;
    db.run(&format!("grant create on database {} to app", db.name)).await;
    let config = Pooler::prepare(&Setup::new(&db).database(&key_line("seal_key", KEY)).text());
    let outcome = config.command(&["install", "--url", &db.url("app")]).await;
    assert!(outcome.stderr.contains("could read the seal key"), "{outcome:?}");
    assert_eq!(db.value("select to_regnamespace('landlord')").await, "NULL");

    db.run("create schema landlord authorization app").await;
    let outcome = config.command(&["install", "--url", &db.url("migrator")]).await;
    assert!(outcome.stderr.contains("belongs to app"), "{outcome:?}");
    let outcome = config.command(&["install", "--url", &db.url("postgres")]).await;
    assert!(outcome.stderr.contains("could read the seal key"), "{outcome:?}");
}

#[tokio::test]
async fn the_server_role_that_counts_is_that_of_the_stamp_which_the_url_names() {
    let (home, east) = (Database::empty().await, Database::empty().await);
    let stamp = format!("[databases.app.stamps.east]\nurl = '{}'", east.url("migrator"));
    let config = Pooler::prepare(&Setup::new(&home).database(&key_line("seal_key", KEY)).more(&stamp).text());
    let outcome = config.command(&["install", "--url", &east.url("migrator")]).await;
    assert!(outcome.stderr.contains("the server role migrator could read the seal key"), "{outcome:?}");
}

#[tokio::test]
async fn bad_arguments_are_named_without_the_password() {
    let config = Pooler::prepare(&Setup::new(&Database::empty().await).text());
    for (arguments, cause) in [
        (&["install"][..], "give --url"),
        (&["install", "--database", "shop"], "databases: app"),
        (&["install", "--url", "postgres://me:hunter2@127.0.0.1:port/app"], "bad port"),
    ] {
        let outcome = config.command(arguments).await;
        assert!(outcome.code == Some(2) && outcome.stderr.contains(cause), "{outcome:?}");
        assert!(!outcome.stderr.contains("hunter2"));
    }
}

#[tokio::test]
async fn a_plain_install_can_be_sealed_later_but_not_unsealed_by_accident() {
    let db = Database::new().await;
    install(&db, "", &[]).await.success();
    db.run("set role migrator; drop policy own_rows on orders; select landlord.protect('orders')").await;
    let client = db.client("app").await;
    assert_eq!(client.value(VISIBLE).await, "none");
    assert_eq!(client.value(&format!("set app.tenant_id = 2; {VISIBLE}")).await, "2");

    install(&db, &key_line("seal_key", KEY), &[]).await.success();
    assert!(install(&db, "", &[]).await.stderr.contains("--unseal"));
    assert_eq!(sqlstate(client.simple_query(VISIBLE).await), "42501");

    install(&db, "", &["--unseal"]).await.success();
    assert_eq!(client.value(VISIBLE).await, "2");
    assert_eq!(db.value("select count(*) from landlord.seal_keys").await, "0");
}

#[tokio::test]
async fn it_follows_the_configured_setting_name() {
    let db = Database::new().await;
    let pooler = Setup::new(&db).top("tenant_setting = \"shop.org\"").sealed().await.start().await;
    assert_eq!(pooler.wire("bob").await.value(VISIBLE).await, "2");
}

#[tokio::test]
async fn a_retired_key_stops_working_on_open_connections() {
    let (db, _) = sealed().await;
    let client = direct(&db, "1").await;
    assert_eq!(client.value(VISIBLE).await, "1");
    install(&db, &key_line("seal_key", NEW_KEY), &[]).await.success();
    assert_eq!(sqlstate(client.simple_query(VISIBLE).await), "42501");
    act_as(&client, NEW_KEY, "1").await;
    assert_eq!(client.value(VISIBLE).await, "1");
}

#[tokio::test]
async fn keys_rotate_under_load_without_a_failed_statement() {
    let (db, setup) = sealed().await;
    let pooler = setup.start().await;
    let done = AtomicBool::new(false);
    let load = async |user, tenant: &str| {
        let mut client = pooler.wire(user).await;
        while !done.load(Ordering::Relaxed) {
            assert_eq!(client.value(VISIBLE).await, tenant);
        }
        assert_eq!(client.value(VISIBLE).await, tenant);
    };
    let rotate = async {
        let new = key_line("seal_key", NEW_KEY);
        let both = new.clone() + &key_line("previous_seal_key", KEY);
        install(&db, &both, &[]).await.success();
        let before = db.value("select now()").await;
        pooler.reload(&Setup::new(&db).database(&both).text()).await;
        let old = format!("backend_start < '{before}'");
        eventually("the old connections are gone", async || db.backends(&old).await == 0).await;
        install(&db, &new, &[]).await.success();
        pooler.reload(&Setup::new(&db).database(&new).text()).await;
        done.store(true, Ordering::Relaxed);
    };
    tokio::join!(load("alice", "1"), load("bob", "2"), rotate);
    assert_eq!(sqlstate(direct(&db, "1").await.simple_query(VISIBLE).await), "42501");
}
