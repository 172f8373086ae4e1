//! Moves between shared tables, a schema and a database of the tenant's own.

use std::cell::Cell;
use std::fs;
use std::pin::pin;

use futures_util::future::join_all;

use super::writer::{Writer, schema};
use super::{REMAINS, open, until_blocked};
use crate::lifecycle::secured;
use crate::support::*;

/// The estate's tables and `everything`, as a file for `--sql`.
fn estate_tables() -> String {
    let all = include_str!("../../support/estate.sql");
    let at = |text: &str| all.find(text).unwrap();
    [&all[at("create table countries")..at("reset role")], &all[at("create function everything")..]].concat()
}

fn write_tables(estate: &Estate, sql: &str) {
    fs::write(estate.shell.dir().join("tables.sql"), sql).unwrap();
}

#[tokio::test]
async fn a_statement_that_names_the_shared_table_which_its_tenant_has_left_is_refused() {
    let estate = Estate::on(&Cluster::new().await).await;
    write_tables(&estate, &estate_tables());
    let pooler = estate.pooler("").await;
    let (mut alice, mut bob) = (pooler.wire("alice").await, pooler.wire("bob").await);
    let count = r#"select count(*) from "public"."orders""#;
    assert_eq!(alice.value(count).await, "10");
    let neighbours = bob.value(count).await;

    estate.ok("move acme --schema acme --sql tables.sql").await;
    for statement in [count, "insert into public.orders default values", "delete from public.orders"] {
        let error = alice.error(statement).await;
        assert!(error.code == "42501" && error.message.contains("acme.orders"), "{statement}: {error:?}");
    }
    for table in ["orders", "acme.orders"] {
        assert_eq!(alice.value(&format!("select count(*) from {table}")).await, "10");
    }
    alice.rows("table public.countries").await;
    assert_eq!(bob.value(count).await, neighbours);

    estate.ok("move acme --no-schema").await;
    assert_eq!(alice.value(count).await, "10");
}

#[tokio::test]
async fn a_tenant_that_writes_goes_through_every_model() {
    let estate = Estate::on(&Cluster::new().await).await;
    let (home, east) = (&estate.home, &estate.east);
    home.run("alter role migrator createdb").await;
    for database in [home, east] {
        database.run(&format!("set role migrator; {}", schema())).await;
    }
    write_tables(&estate, &(estate_tables() + &schema()));
    let own = Database { cluster: home.cluster.clone(), name: "acme".into() };
    let (rows, neighbours) = (home.everything(1).await, home.everything(2).await);
    let pooler = estate.pooler("").await;
    let mut alice = pooler.wire("alice").await;
    let (written, done) = (Cell::new(0), Cell::new(false));
    let writers = (1..3).map(|number| Writer::new(pooler.url("alice"), number, 7).run(&written, &done));
    let mut writers = pin!(join_all(writers));

    let tour = async {
        let mut left = (home, "public");
        for (options, database, schema) in [
            ("--schema acme --sql tables.sql", home, "acme"),
            ("--database acme --no-schema --sql tables.sql", &own, "public"),
            ("--home --schema acme", home, "acme"),
            ("--stamp east --no-schema", east, "public"),
            ("--home --schema acme", home, "acme"),
            ("--no-schema", home, "public"),
        ] {
            let before = written.get();
            eventually("writes flow", async || written.get() > before + 10).await;
            estate.ok(&format!("move acme {options} --max-hold 30s")).await;
            let root = database.client("postgres").await;
            root.run(&format!("set search_path = {schema}")).await;
            assert_eq!(root.rows("select everything(1)").await, rows, "{options}");
            assert_eq!(alice.value("select count(*) from orders").await, "10");
            assert_eq!(alice.value("select current_schema").await, schema);
            let orders = format!("select count(*) from {}.orders where tenant_id = 1", left.1);
            assert_eq!(left.0.value(&orders).await, "0", "{options}");
            assert_eq!(left.0.rows(REMAINS).await, Rows::new());
            alice.rows("begin; insert into orders default values; rollback").await;
            left = (database, schema);
        }
    };
    tokio::select! {
        _ = &mut writers => unreachable!("the writers run until they are told to stop"),
        () = tour => done.set(true),
    }
    within("the writers' last comparison", writers).await;
    assert_eq!(home.everything(2).await, neighbours);
    assert_eq!(estate.sql("table operations").await, Rows::new());
}

#[tokio::test]
async fn a_schema_that_does_not_match_is_refused_and_dropped_again() {
    let estate = Estate::new().await;
    let (rows, tables) = (estate.home.everything(1).await, estate_tables());
    for (sql, reason) in [
        (tables.replace("events", "happenings"), "no tenant table events"),
        (tables.replace("payload", "contents"), "lines has no column payload"),
        (tables.replace("('nz')", "('au')"), "rows of countries that are missing or different"),
        (tables.clone() + "revoke all on lines from app", "app cannot read lines"),
    ] {
        write_tables(&estate, &sql);
        estate.refused("move acme --schema acme --sql tables.sql", reason).await;
        assert_eq!(estate.home.value("select to_regnamespace('acme')").await, "NULL");
    }
    write_tables(&estate, &tables);
    estate.refused("move acme --schema acme", "no tenant table").await;
    estate.refused("move acme --schema acme --sql tables.sql --keep-old", "two sets of rows").await;
    estate.refused("move acme --schema public", "are the same database").await;

    write_tables(&estate, &secured("diary", "entry text"));
    estate.ok("add hooli --id 7 --tier small --schema hooli --sql tables.sql").await;
    estate.refused("move acme --schema hooli", "another tenant uses the schema hooli").await;
    estate.refused("move hooli --no-schema", "no tenant table diary").await;
    estate.home.run(&format!("set role migrator; {}", secured("diary", "entry text"))).await;
    estate.refused("move hooli --no-schema", "the use of the shared table").await;
    assert_eq!(estate.home.everything(1).await, rows);
    assert_eq!(estate.home.value("select to_regnamespace('landlord_fence')").await, "NULL");
}

#[tokio::test]
async fn within_one_database_each_end_is_cleared_without_the_other() {
    let estate = Estate::new().await;
    let (home, files) = (&estate.home, secured("files", "id int primary key, body oid"));
    home.run(&format!(
        "set role migrator; {files} create schema audit; {}
         set role app; set app.tenant_id = 1; insert into files values (1, 1, lo_from_bytea(0, 'kept'));
         reset role; insert into audit.trail values (1, 'stays')",
        secured("audit.trail", "entry text")
    ))
    .await;
    write_tables(&estate, &(estate_tables() + &files));
    let rows = home.everything(1).await;
    estate.ok("move acme --schema acme --sql tables.sql").await;
    let replica = "set session_replication_role = replica; insert into events values (1, 1)";
    let refusal = home.client("postgres").await.batch_execute(replica).await.unwrap_err();
    assert_eq!(refusal.code().unwrap().code(), "55000");

    let obstacle = open(home, "select from countries for update").await;
    tokio::select! {
        outcome = estate.tenant("move acme --no-schema") => panic!("the move did not wait: {outcome:?}"),
        () = until_blocked(home) => drop(obstacle),
    }
    estate.ok("move acme --cancel").await;
    assert_eq!(home.everything(1).await, Rows::new());

    estate.ok("move acme --no-schema").await;
    assert_eq!(home.everything(1).await, rows);
    assert_eq!(home.value("select encode(lo_get(body), 'escape') from files").await, "kept");
    assert_eq!(home.value("select entry from audit.trail").await, "stays");
    assert_eq!(home.rows(REMAINS).await, Rows::new());
}

#[tokio::test]
async fn a_view_or_function_that_would_read_the_old_tables_is_refused() {
    let estate = Estate::new().await;
    let count = "select count(*) from orders";
    let readers = [
        ("view public.a", format!("create view a as {count};")),
        ("view public.b", "create view b as table a;".to_owned()),
        ("routine public.c()", format!("create function c() returns int8 begin atomic {count}; end;")),
        (
            "routine public.d()",
            format!(
                "create function d() returns int8 language sql set search_path from current as '{count}';"
            ),
        ),
    ];
    let all: String = readers.iter().map(|(_, sql)| sql.as_str()).collect();
    let named = "create function e() returns int8 language sql as 'select count(*) from public.orders'";
    estate.home.run(&format!("set role migrator; {all} {named}")).await;
    let (line, mut tables) = ("move acme --schema acme --sql tables.sql", estate_tables());
    for (name, sql) in &readers {
        write_tables(&estate, &tables);
        estate.refused(line, &format!("the {name} reads tables of the schema public")).await;
        tables += sql;
    }
    write_tables(&estate, &tables);
    estate.refused(line, "COMMENT ON ROUTINE public.e() IS").await;
    estate.home.run("comment on routine public.e() is 'landlord:common'").await;
    estate.ok(line).await;
    let root = estate.home.client("postgres").await;
    root.run("set search_path = acme, public; set app.tenant_id = 1").await;
    assert_eq!(root.rows("select a.*, b.*, c(), d() from a, b").await, [["10"; 4]]);
}

#[tokio::test]
async fn a_column_that_is_generated_at_the_source_alone_is_refused() {
    let estate = Estate::new().await;
    estate.east.run("alter table customers alter initial drop expression").await;
    estate.refused("move acme --stamp east", "customers has no generated column initial").await;
}

#[tokio::test]
async fn rows_without_the_id_keep_a_tenant_out_of_shared_tables() {
    let estate = Estate::new().await;
    let home = &estate.home;
    let diary = "create table diary (tenant_id int8, id int primary key);";
    home.run(&format!("set role migrator; {diary}")).await;
    write_tables(&estate, &(estate_tables() + diary));
    estate.ok("move acme --schema acme --sql tables.sql").await;
    let reason = "diary has rows whose tenant_id is not '1'";
    for id in ["null", "9"] {
        home.run(&format!("insert into acme.diary values ({id}, 1)")).await;
        estate.refused("move acme --no-schema", reason).await;
        home.run("delete from acme.diary").await;
    }

    let line = "move acme --stamp east --no-schema --max-hold 20s";
    estate.east.run(&format!("set role migrator; {diary}")).await;
    let pooler = estate.pooler("").await;
    let mut alice = pooler.wire("alice").await;
    alice.rows("begin; select pg_backend_pid()").await;
    let write_late = async {
        let holding = "select from operations where plan -> 'progress' ->> 'step' = 'holding'";
        eventually("the hold begins", async || !estate.sql(holding).await.is_empty()).await;
        alice.rows("insert into diary values (null, 1); commit").await;
    };
    let outcome = tokio::join!(estate.tenant(line), write_late).0;
    assert!(outcome.stderr.contains(reason) && outcome.stderr.contains("stays where it was"), "{outcome:?}");
    assert_eq!(alice.value("select count(*) from diary").await, "1");
}

#[tokio::test]
async fn common_tables_keep_their_rows_between_a_schema_and_a_database() {
    let estate = Estate::on(&Cluster::new().await).await;
    let home = &estate.home;
    let plans = "create table plans (id serial primary key); insert into plans default values;";
    let declared = format!("{plans} comment on table plans is 'landlord:common';");
    home.run(&format!("alter role migrator createdb; set role migrator; {declared}")).await;
    write_tables(&estate, &estate_tables());
    estate.ok("move acme --schema acme --sql tables.sql").await;

    let line = "move acme --database acme --no-schema --sql tables.sql";
    write_tables(&estate, &(estate_tables() + plans));
    estate.refused(line, "plans has rows at the destination").await;
    write_tables(&estate, &(estate_tables() + &declared));
    estate.ok(line).await;
    let own = Database { cluster: home.cluster.clone(), name: "acme".into() };
    assert_eq!(own.value("select count(*) from plans").await, "1");

    assert!(estate.ok("move acme --home --schema acme").await.contains("plans has no tenant column"));
    assert_eq!(home.value("select count(*) from acme.orders").await, "10");
    assert_eq!(home.value("select count(*) from plans").await, "1");
}
