//! What released versions have stored, frozen in the files beside this one. Every later release must open
//! them as they are: a new format adds files here, and changes none.

mod catalog;
mod upgrade;

use std::fs;

use crate::support::*;

/// Three tenants in a catalog, over one sealed table. Initech has moved to `east`, and left its old copy.
async fn version_1() -> Estate {
    let new = Database::empty;
    let estate =
        Estate { home: new().await, east: new().await, catalog: new().await, shell: Pooler::prepare("") };
    let (application, catalog) = (include_str!("landlord_1.sql"), include_str!("catalog_1.sql"));
    for (database, dump) in
        [(&estate.home, application), (&estate.east, application), (&estate.catalog, catalog)]
    {
        database.run(&format!("grant create on schema public to migrator; set role migrator; {dump}")).await;
    }
    estate.shell.write_config(&config(&estate));
    estate
}

fn config(estate: &Estate) -> String {
    let sealed = format!("[databases.app]\nseal_key = '{}'", "5e".repeat(32));
    estate.config("").replace("[databases.app]", &sealed)
}

#[tokio::test]
async fn a_version_1_seal_works_before_and_after_an_install() {
    let estate = version_1().await;
    let pooler = Pooler::start(&config(&estate)).await;
    let mut alice = pooler.wire("alice").await;
    let forgery = "select set_config('app.' || 'tenant_id', '2', true); table orders";
    for command in ["check", "install", "check"] {
        pooler.command(&[command]).await.success();
        assert_eq!(alice.rows("select item from orders order by id").await, [["anvil"], ["rocket\tskates"]]);
        assert_eq!(alice.error(forgery).await.code, "42501");
    }
    assert_eq!(estate.home.rows("select id from landlord.seal_keys").await, [["1"]]);
}

#[tokio::test]
async fn a_version_1_catalog_is_served_followed_and_billed() {
    let estate = version_1().await;
    let pooler = Pooler::start(&config(&estate)).await;
    let settings = "select current_setting('app.plan'), current_setting('app.beta')";
    assert_eq!(pooler.wire("alice").await.rows(settings).await, [["gold", "on"]]);
    assert!(estate.ok("show acme").await.contains("max_queue 7 (tier: "));
    assert_eq!(pooler.wire("web.initech").await.value("select current_database()").await, estate.east.name);

    assert_eq!(pooler.startup("jobs.globex").connect().await.err().unwrap().code, "28000");
    estate.ok("resume globex").await;
    assert_eq!(pooler.wire("jobs.globex").await.value("select item from orders").await, "hammock");

    let usage =
        estate.shell.command(&["usage", "--month", "2026-02", "--no-storage", "--format", "csv"]).await;
    assert!(usage.success().contains("2026-02,acme,gold,10,20,30,40,50,1,2,1.500,0.250,"));
}

#[tokio::test]
async fn a_move_that_version_1_began_is_finished_and_its_fence_lifted() {
    let estate = version_1().await;
    let (job, write) = (estate.home.client("postgres").await, "insert into orders values (3, 2)");
    assert!(estate.ok("move initech --stamp east").await.contains("old copy deleted"));
    assert_eq!(estate.home.value("select count(*) from orders where tenant_id = 3").await, "0");
    assert_eq!(sqlstate(job.batch_execute(write).await), "55000");
    estate.ok("move initech --home").await;
    job.run(write).await;
}

#[tokio::test]
async fn an_export_in_format_1_restores() {
    let estate = version_1().await;
    let rows = estate.home.rows("table orders order by 1, 2").await;
    estate.home.run("delete from orders where tenant_id = 1").await;
    fs::write(estate.shell.dir().join("acme.export"), include_str!("acme_1.export")).unwrap();
    estate.ok("restore acme acme.export").await;
    assert_eq!(estate.home.rows("table orders order by 1, 2").await, rows);
}
