//! What a SQL file may hold, and what becomes of the tables that it makes and fills.

use super::*;

#[tokio::test]
async fn a_changed_file_is_refused_unless_it_was_applied_nowhere() {
    let estate = estate(2).await;
    assert_ends(&estate.apply("one", "insert into nots values (1)").await, 1, &["\"nots\" does not exist"]);
    let file = format!("begin;\n{COUNTED};\nprepare p as select;\nset search_path = '';\ncommit;\n");
    estate.apply("one --jobs 1 --canary 2", &file).await.success();
    let from_windows = format!("\u{feff}{}\r\n", file.replace('\n', "\r\n"));
    assert_ends(&estate.apply("one", &from_windows).await, 0, &["2 already done"]);
    assert_ends(&estate.apply("one", &format!("{file}{COUNTED}")).await, 2, &["`one` has changed"]);
    assert_ends(&estate.migrate("--name one -- true").await, 2, &["`one` has changed"]);
    assert_ends(&estate.apply("two", "-- later").await, 2, &["has no statements"]);
    assert_eq!(estate.notes(2).await, "1 1");
}

#[tokio::test]
async fn a_file_that_cannot_be_a_transaction_says_so_and_resumes_where_it_stopped() {
    let estate = estate(2).await;
    let index = format!(
        "{COUNTED};\ncreate unique index concurrently if not exists by_n on notes (n);\nvacuum notes"
    );
    assert_ends(&estate.apply("index", &index).await, 2, &["line 2", "-- landlord:no-transaction"]);
    assert_ends(
        &estate.apply("loop", "do $$ begin commit; end $$").await,
        1,
        &["-- landlord:no-transaction"],
    );

    let file = format!("-- landlord:no-transaction\n{index}");
    let valid =
        "select string_agg(indisvalid::text, ' ') from pg_index where indexrelid::regclass::text ~ 'by_n'";
    // Killed while the index is being built, which waits for this writer.
    let writer = estate.home.client("postgres").await;
    writer.run("begin; insert into t1.notes values (0)").await;
    let mut migration = start(estate.application("index", &file));
    estate.await_lock_wait(&estate.home).await;
    migration.kill().await.unwrap();
    let building = "select count(*) from pg_stat_progress_create_index where datname = current_database()";
    eventually("the build is stopped", async || estate.home.value(building).await == "0").await;
    writer.run("rollback; insert into t2.notes values (1)").await;
    assert_eq!(estate.home.value(valid).await, "false");
    estate.refused("move t1 --stamp east --sql tables.sql", "index is not finished").await;

    assert_ends(&estate.apply("index", &file).await, 1, &["t2", "line 3", "1 applied"]);
    assert_eq!(estate.home.value(valid).await, "true");
    writer.run("delete from t2.notes where ctid = '(0,1)'").await;
    estate.apply("index", &file).await.success();
    assert_eq!((estate.home.value(valid).await, estate.notes(2).await), ("true true".into(), "1 1".into()));
}

#[tokio::test]
async fn a_backfill_reaches_every_row_under_forced_row_security() {
    let estate = estate(0).await;
    for db in [&estate.home, &estate.east] {
        estate.shell.command(&["install", "--url", &db.url("postgres")]).await.success();
        db.run("drop policy own_rows on orders; select landlord.protect('orders')").await;
    }
    let shared = async |name: &str, sql: &str| {
        estate.save("change.sql", sql);
        estate.migrate(&format!("--name {name} --sql change.sql --only shared")).await
    };
    let backfill =
        "alter table orders add flag int; savepoint own; update orders set flag = 0; rollback to own;
        do $$ begin update orders set flag = tenant_id; end $$";
    shared("flag", backfill).await.success();
    assert_eq!(estate.home.value("select count(*) from orders where flag = tenant_id").await, "20");
    assert_eq!(estate.home.client("migrator").await.value("select count(*) from orders").await, "0");

    // The rows that violate it are hidden from the owner.
    let key =
        "create table flags (id int primary key); alter table orders add foreign key (flag) references flags";
    assert_ends(&shared("key", key).await, 1, &["violates foreign key"]);

    estate.add_schema(1, "").await;
    let copy = estate.apply("copy", "insert into notes select customer from orders").await;
    assert_ends(&copy, 1, &["row security would hide rows"]);
}

#[tokio::test]
async fn new_tables_get_their_grants_and_are_reported_if_unprotected() {
    let estate = estate(0).await;
    for db in [&estate.home, &estate.east] {
        db.run("alter default privileges for role migrator in schema public revoke all on tables from app")
            .await;
        db.run(
            "alter default privileges for role migrator in schema public revoke all on sequences from app",
        )
        .await;
    }
    let tables = "create table plans (id serial); create schema billing; create table billing.invoices (tenant_id int);
        create table secrets (); revoke all on secrets from app";
    estate.save("new.sql", tables);
    let outcome = estate.migrate("--name new --sql new.sql").await;
    assert_ends(
        &outcome,
        0,
        &["warning: the shared tables (app, home): billing.invoices", "landlord.protect"],
    );
    assert!(!outcome.stderr.contains("plans"), "{outcome:?}");
    let app = estate.home.client("app").await;
    app.run("insert into plans default values; table billing.invoices").await;
    for closed in ["table secrets", "table landlord_migrations.applied"] {
        assert_eq!(sqlstate(app.batch_execute(closed).await), "42501");
    }
}

#[tokio::test]
async fn a_schemas_migration_cannot_change_shared_tables() {
    let estate = estate(1).await;
    for sql in [
        "update lines set payload = null",
        "alter table lines add x int",
        "drop table lines",
        "create table public.stray ()",
        "alter table notes add c text references countries; alter table countries add x int",
    ] {
        assert_ends(&estate.apply("stray", sql).await, 1, &["the tenant's schema is t1"]);
    }
    estate.apply("key", "alter table notes add c text references countries").await.success();
    estate.apply("unkey", "drop table notes").await.success();
    estate.home.run("drop schema t1 cascade").await;
    assert_ends(&estate.apply("gone", "create table a ()").await, 1, &["there is no schema t1"]);
}

#[tokio::test]
async fn a_file_that_stopped_halfway_may_be_mended_after_that_point() {
    let estate = estate(2).await;
    let file = |first: &str, column: &str| {
        format!("-- landlord:no-transaction\n{first};\ncreate index concurrently on notes ({column})")
    };
    assert_ends(&estate.apply("index", &file(COUNTED, "typo")).await, 1, &["\"typo\" does not exist"]);
    assert_ends(&estate.apply("index", &file("delete from notes", "n")).await, 2, &["has changed"]);
    assert_ends(&estate.apply("index --tenant t2", &file(COUNTED, "n")).await, 2, &["has changed"]);
    assert_ends(&estate.apply("index", &file(COUNTED, "n")).await, 0, &["2 applied"]);
    assert_ends(&estate.apply("index", &file(COUNTED, "n desc")).await, 2, &["has changed"]);
    estate.add_schema(3, "").await;
    assert_eq!(estate.notes(3).await, "1 1 1");
    assert_eq!(estate.home.value("select count(*) from pg_indexes where tablename = 'notes'").await, "3");
}

#[tokio::test]
async fn an_extension_does_not_end_up_in_one_tenants_schema() {
    let estate = estate(0).await;
    assert_ends(&estate.apply("early", "select").await, 0, &["no place to run it on"]);
    for n in [1, 2] {
        estate.add_schema(n, "").await;
    }
    let create = "create extension if not exists citext";
    assert_ends(&estate.apply("citext", create).await, 1, &["extension citext in the tenant's schema t1"]);
    estate
        .apply("citext", &format!("{create} schema public; alter table notes add c citext"))
        .await
        .success();
}
