//! Tenants with a schema, a database or a role of their own.

use std::fs;

use crate::support::*;

const TABLES: &str =
    "create table diary (id serial primary key, entry text); insert into diary (entry) values ('seed')";

/// On a cluster of its own, where the owner may create databases and roles.
async fn estate() -> Estate {
    let estate = Estate::on(&Cluster::new().await).await;
    estate.home.run("alter role migrator createdb createrole").await;
    fs::write(estate.shell.dir().join("tables.sql"), TABLES).unwrap();
    estate
}

#[tokio::test]
async fn a_schema_and_a_role_are_made_moved_and_dropped() {
    let estate = estate().await;
    let add = "add hooli --id 7 --tier small --schema hooli --role hooli_role --sql tables.sql";
    estate.ok(add).await;
    estate.ok(add).await;
    estate.ok("add piper --id 8 --tier small --schema piper --sql tables.sql").await;
    let pooler = estate.pooler("").await;
    let mut client = pooler.wire("web.hooli").await;
    assert_eq!(client.value("select current_user").await, "hooli_role");
    client.rows("insert into diary (entry) values ('gone'), ('kept'), ('gone'); delete from diary where entry = 'gone'").await;
    assert_eq!(client.error("table piper.diary").await.code, "42501");

    let report = estate.shell.command(&["usage", "--format", "json"]).await.success();
    let report: Vec<serde_json::Value> = serde_json::from_str(&report).unwrap();
    assert_eq!(report.iter().map(|line| &line["stored_rows"]).collect::<Vec<_>>(), [2535, 42, 2, 1]);

    estate.refused("move hooli --stamp east --sql missing.sql", "cannot read missing.sql").await;
    estate.ok("move hooli --stamp east --sql tables.sql").await;
    assert_eq!(client.value("insert into diary (entry) values ('new') returning id").await, "5");
    assert_eq!(
        estate.east.rows("select entry from hooli.diary order by id").await,
        [["seed"], ["kept"], ["new"]]
    );
    assert_eq!(estate.home.value("select count(*) from hooli.diary").await, "0");

    estate.ok("delete hooli --yes").await;
    assert_eq!(estate.east.value("select to_regnamespace('hooli')").await, "NULL");
    assert_eq!(estate.home.value("select count(*) from piper.diary").await, "1");
}

#[tokio::test]
async fn a_database_is_made_and_dropped_but_one_that_was_there_is_only_emptied() {
    let estate = estate().await;
    let databases = "select count(*) from pg_database where datname = 'hooli'";
    fs::write(estate.shell.dir().join("broken.sql"), "create table half (n int); select 1/0").unwrap();
    estate
        .refused("add hooli --id 7 --tier small --database hooli --sql broken.sql", "division by zero")
        .await;
    estate.refused("show hooli", "there is no tenant").await;
    estate.ok("add hooli --id 7 --tier small --database hooli --sql tables.sql").await;
    let hooli = connect(&estate.home.cluster.url("app", "hooli")).await;
    assert_eq!(hooli.rows("select tablename from pg_tables where schemaname = 'public'").await, [["diary"]]);
    assert_eq!(hooli.value("select entry from diary").await, "seed");
    drop(hooli);
    // The pooler now has an idle server, a watcher and a listening connection there, which the owner may not end.
    let pooler = estate.pooler("").await;
    let mut worker = pooler.wire("web").await;
    worker.rows("listen jobs").await;
    assert_eq!(pooler.wire("web.hooli").await.value("select entry from diary").await, "seed");
    assert!(estate.ok("delete hooli --dry-run").await.contains("DROP DATABASE"));
    estate.ok("delete hooli --yes").await;
    assert_eq!(estate.home.value(databases).await, "0");
    assert_eq!(worker.value("select pg_listening_channels()").await, "jobs");

    let lodging = Database::empty_on(&estate.home.cluster).await;
    lodging.run(&format!("grant create on schema public to migrator; set role migrator; {TABLES}")).await;
    estate.ok(&format!("add piper --id 8 --tier small --database {}", lodging.name)).await;
    estate.ok("delete piper --yes").await;
    assert_eq!(lodging.value("select count(*) from diary").await, "0");
}

#[tokio::test]
async fn a_tenant_moves_from_shared_tables_to_a_database_of_its_own_and_back() {
    let estate = estate().await;
    let rows = estate.home.everything(1).await;
    estate.home.run(&format!("alter database {} is_template true", estate.east.name)).await;
    estate.ok(&format!("move acme --database acme --template {}", estate.east.name)).await;
    let own = Database { cluster: estate.home.cluster.clone(), name: "acme".into() };
    assert_eq!(own.everything(1).await, rows);
    assert!(estate.home.everything(1).await.is_empty());

    assert!(
        estate
            .ok("move acme --home")
            .await
            .contains("public.countries has no tenant column, and stays behind")
    );
    assert_eq!(estate.home.everything(1).await, rows);
}

#[tokio::test]
async fn a_shared_database_under_another_url_is_not_taken_for_a_tenants_own() {
    let estate = Estate::new().await;
    let alias = estate.home.url("app").replace("127.0.0.1", "localhost");
    estate.refused(&format!("move acme --url {alias} --replace"), "are the same database").await;
    estate.ok(&format!("add hooli --id 7 --tier small --url {alias}")).await;
    estate.refused("delete hooli --yes", "has rows with another").await;

    // Here no other tenant's row gives it away.
    let alias = estate.east.url("app").replace("127.0.0.1", "localhost");
    estate.ok(&format!("add piper --id 8 --tier small --url {alias}")).await;
    estate.refused("delete piper --yes", "is the shared database").await;
    assert_eq!(estate.east.value("table countries").await, "nz");
    assert_eq!(estate.home.everything(1).await.len(), 2535);
}

#[tokio::test]
async fn a_schema_that_its_tenant_has_left_is_not_taken_for_shared_tables() {
    let estate = Estate::new().await;
    let tables = "create table diary (tenant_id bigint)";
    fs::write(estate.shell.dir().join("tables.sql"), tables).unwrap();
    estate.home.run(&format!("set role migrator; create schema piper {tables}")).await;
    for (name, id) in [("hooli", 7), ("piper", 8)] {
        estate.ok(&format!("add {name} --id {id} --tier small --schema {name} --sql tables.sql")).await;
    }
    for name in ["hooli", "piper"] {
        estate.ok(&format!("move {name} --stamp east --sql tables.sql")).await;
    }
    assert!(!estate.ok("move globex --stamp east").await.contains("diary"));
}

#[tokio::test]
async fn a_neighbour_whose_entry_is_not_valid_still_shares_its_place() {
    let estate = estate().await;
    let tables = "create table diary (tenant_id bigint); insert into diary values (7), (8);
        alter table diary enable row level security, force row level security;
        create policy own on diary using (tenant_id = current_setting('app.tenant_id')::bigint)";
    fs::write(estate.shell.dir().join("tables.sql"), tables).unwrap();
    let lodge = Database { cluster: estate.home.cluster.clone(), name: "lodge".into() };
    for (place, database, diary) in [("schema", &estate.home, "lodge.diary"), ("database", &lodge, "diary")] {
        estate.ok(&format!("add hooli --id 7 --tier small --{place} lodge --sql tables.sql")).await;
        estate.ok(&format!("add piper --id 8 --tier small --{place} lodge")).await;
        estate.sql(r#"update tenants set overrides = '{"weight": "heavy"}' where name = 'piper'"#).await;
        estate.ok("delete hooli --yes").await;
        assert_eq!(database.rows(&format!("table {diary}")).await, [["8"]]);
        estate.sql("delete from tenants where name = 'piper'").await;
    }
}

#[tokio::test]
async fn a_database_from_a_template_is_finished_by_a_repeat() {
    let estate = estate().await;
    estate.home.run(&format!("alter database {} is_template true", estate.east.name)).await;
    fs::write(estate.shell.dir().join("broken.sql"), "select 1/0").unwrap();
    let add = format!("add hooli --id 7 --tier small --database hooli --template {}", estate.east.name);
    estate.refused(&format!("{add} --sql broken.sql"), "division by zero").await;
    estate.ok(&format!("{add} --sql tables.sql")).await;
    let hooli = connect(&estate.home.cluster.url("app", "hooli")).await;
    assert_eq!(hooli.value("select entry from diary").await, "seed");
    assert!(estate.ok("delete hooli --dry-run").await.contains("DROP DATABASE"));
}
