//! `tenant add --sql`: the file takes effect whole and in the tenant's own place, or nothing changes.

use std::fs;

use crate::support::*;

const IN_SCHEMA: &str = "add hooli --id 7 --tier small --schema hooli --sql tables.sql";
const IN_DATABASE: &str = "add piper --id 8 --tier small --database piper --role piper --sql tables.sql";

/// On a cluster of its own, where the owner may create databases and roles.
async fn estate_with_rights() -> Estate {
    let estate = Estate::on(&Cluster::new().await).await;
    estate.home.run("alter role migrator createdb createrole; grant app to migrator").await;
    estate
}

fn save(estate: &Estate, sql: &str) {
    fs::write(estate.shell.dir().join("tables.sql"), sql).unwrap();
}

async fn dump(db: &Database, arguments: &[&str]) -> String {
    run(std::process::Command::new(pg_tool("pg_dump")).args(arguments).arg(db.url("migrator")))
        .await
        .success()
}

#[tokio::test]
async fn a_file_that_fails_leaves_nothing_and_runs_whole_once_mended() {
    let estate = estate_with_rights().await;
    let file = "BEGIN;\ncreate table a (x int);\nCOMMIT;\ncreate table b (\n  x nosuchtype\n);\nend;";
    let left = "select nspname from pg_namespace where nspname = 'hooli' union all
        select datname from pg_database where datname = 'piper' union all
        select rolname from pg_roles where rolname = 'piper'";
    for (sql, reason) in [
        (file, "tables.sql: line 5: ERROR: type \"nosuchtype\""),
        ("create table a ();\nrollback;\ncreate table b ()", "line 2: the file runs as one transaction"),
        ("create table a ();\nprepare transaction 'x'", "line 2: the file runs as one transaction"),
        ("create table a (x int);\ncreate index concurrently on a (x)", "line 2: the file runs as one"),
        ("create table a ();\ndo $$ begin commit; end $$", "line 2: ERROR: invalid transaction termination"),
        ("create table a ();\nbegin;\ncreate table b ();", "line 2: this transaction has no COMMIT"),
        ("begin\ncreate table a ();\ncommit", "line 2: ERROR: syntax error"),
        ("create table a ();\nset role app;\nreset role", "line 2: this changes the role"),
        ("create table a ();\n\\i more.sql", "line 2: \\i is a psql command"),
        ("create table a (x int);\ncopy a from stdin;\n1\n", "line 2: no line with \\."),
        ("\u{feff}-- later\r\n", "has no statements"),
    ] {
        save(&estate, sql);
        estate.refused(IN_SCHEMA, reason).await;
        estate.refused(IN_DATABASE, reason).await;
        assert!(estate.home.rows(left).await.is_empty(), "{sql}");
    }
    save(&estate, &file.replace("nosuchtype", "int"));
    estate.ok(IN_SCHEMA).await;
    estate.ok(IN_DATABASE).await;
    let pooler = estate.pooler("").await;
    for login in ["web.hooli", "web.piper"] {
        assert_eq!(pooler.wire(login).await.value("select count(*) from a, b").await, "0");
    }
}

#[tokio::test]
async fn a_file_may_use_what_is_outside_the_schema_but_not_change_it() {
    let estate = Estate::new().await;
    estate
        .home
        .run("set role migrator; create table plans (id int primary key); create type mood as enum ()")
        .await;
    for change in [
        "create table public.b ()",
        "set search_path = public; create table b ()",
        "reset all; create view b as select 1",
        "do $$ begin execute 'create table public.b ()'; end $$",
        "create function public.f() returns int return 1",
        "create schema other",
        "alter table plans add price int",
        "alter table plans enable row level security",
        "alter table a set schema public",
        "alter type mood add value 'sad'",
        "create index on plans (id)",
        "create policy everyone on plans using (true)",
        "grant all on plans to public",
        "drop table if exists plans",
        "insert into plans values (1)",
        "truncate plans",
        "alter default privileges grant select on tables to public",
    ] {
        save(&estate, &format!("create table a ();\n\n{change};\nselect 1;\nselect 2"));
        estate.refused(IN_SCHEMA, "tables.sql: line 3: this changes").await;
    }
    save(&estate, "create table if not exists public.plans ()");
    estate.refused(IN_SCHEMA, "makes nothing in schema hooli").await;
    assert_eq!(estate.home.value("select concat(to_regclass('b'), to_regnamespace('hooli'))").await, "");

    save(
        &estate,
        "create extension if not exists citext schema public; create temp table scratch as table plans;
         create table hooli.a (plan int references plans, mood mood, mail citext); create table b (like plans)",
    );
    estate.ok(IN_SCHEMA).await;
    assert_eq!(estate.home.value("select count(*) from hooli.a, hooli.b").await, "0");
}

#[tokio::test]
async fn a_dump_fills_a_database_or_the_schema_that_it_names_and_no_other() {
    let (estate, tables) = (
        estate_with_rights().await,
        "create table diary (id serial primary key, entry text);
        insert into diary (entry) values ('it''s;');
        create function entries() returns bigint begin atomic select count(*) from diary; end",
    );
    let model = Database::empty_on(&estate.home.cluster).await;
    model.run(&format!("alter database {} owner to migrator; set role migrator; {tables}", model.name)).await;
    save(&estate, &dump(&model, &["-s"]).await);
    estate.refused(IN_SCHEMA, "this changes schema public").await;
    assert_eq!(estate.home.value("select to_regclass('diary')").await, "NULL");

    save(&estate, &format!("\u{feff}{}", dump(&model, &[]).await.replace('\n', "\r\n")));
    estate.ok(IN_DATABASE).await;
    let schema = "create schema hooli; comment on schema hooli is 'mine'; set search_path = hooli";
    model.run(&format!("set role migrator; {schema}; {tables}")).await;
    save(&estate, &dump(&model, &["-n", "hooli"]).await);
    estate.ok(IN_SCHEMA).await;
    assert!(estate.ok("delete hooli --dry-run").await.contains("DROP SCHEMA"));
    let pooler = estate.pooler("").await;
    for login in ["web.hooli", "web.piper"] {
        assert_eq!(
            pooler.wire(login).await.rows("select entry, entries() from diary").await,
            [["it's;", "1"]]
        );
    }
}

#[tokio::test]
async fn a_schema_that_exists_is_filled_if_empty_and_otherwise_must_have_the_tables() {
    let estate = Estate::new().await;
    estate.home.run("create schema hooli authorization migrator").await;
    save(&estate, "create table a (); insert into a default values");
    assert!(!estate.ok(IN_SCHEMA).await.contains("warning"));
    assert!(estate.ok(IN_SCHEMA).await.contains("the --sql file was not run"));
    assert_eq!(estate.home.value("select count(*) from hooli.a").await, "1");
    save(&estate, "create table a ();\ncreate table b ()");
    estate.refused(IN_SCHEMA, "lacks the table b of line 2").await;
}

#[tokio::test]
async fn a_failure_in_one_database_undoes_the_others() {
    let estate = Estate::new().await;
    let (url, owner_url) = (estate.east.url("app"), estate.east.url("migrator"));
    estate
        .shell
        .write_config(&estate.config(&format!("[databases.more]\nurl = '{url}'\nowner_url = '{owner_url}'")));
    estate.home.run("set role migrator; create type mood as enum ()").await;
    save(&estate, "create table a (x mood)");
    estate.refused(IN_SCHEMA, "type \"mood\" does not exist").await;
    assert_eq!(estate.home.value("select to_regnamespace('hooli')").await, "NULL");
}

#[tokio::test]
async fn a_command_that_was_killed_is_finished_by_a_repeat() {
    let estate = estate_with_rights().await;
    let sleeping = "from pg_stat_activity where wait_event = 'PgSleep'";
    for (add, login) in [(IN_SCHEMA, "web.hooli"), (IN_DATABASE, "web.piper")] {
        save(&estate, "begin; create table a (); commit; select pg_sleep(60); create table b ()");
        let mut command = landlord();
        let mut killed =
            command.current_dir(estate.shell.dir()).arg("tenant").args(add.split(' ')).spawn().unwrap();
        eventually("the file runs", async || {
            !estate.home.rows(&format!("select {sleeping}")).await.is_empty()
        })
        .await;
        killed.kill().unwrap();
        killed.wait().unwrap();
        estate.home.run(&format!("select pg_terminate_backend(pid, 10000) {sleeping}")).await;
        save(&estate, "begin; create table a (); commit; create table b ()");
        estate.ok(add).await;
        assert_eq!(estate.pooler("").await.wire(login).await.value("select count(*) from a, b").await, "0");
    }
}

#[tokio::test]
async fn a_databases_further_schemas_are_granted_unless_the_file_revokes_them() {
    let estate = estate_with_rights().await;
    save(
        &estate,
        "create schema billing; set search_path = billing; create table bills (id serial);
         create schema audit create table log (); revoke usage on schema audit from piper",
    );
    estate.ok(IN_DATABASE).await;
    let pooler = estate.pooler("").await;
    let mut client = pooler.wire("web.piper").await;
    assert_eq!(client.value("insert into billing.bills default values returning id").await, "1");
    assert_eq!(client.error("table audit.log").await.code, "42501");
}
