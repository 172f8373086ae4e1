//! Tenants that move between shared tables and a schema, whose rows must get each migration once.

use super::*;

const PRICES: &str =
    "create table prices (tenant_id bigint not null, id int, n int, primary key (tenant_id, id))";
const CENTS: &str = "update prices set n = 100 * n";

/// With no tenants, and `prices` and `more` in the shared tables.
async fn shop(more: &str) -> Estate {
    let new = Database::empty;
    let estate =
        Estate { home: new().await, east: new().await, catalog: new().await, shell: Pooler::prepare("") };
    estate.shell.write_config(&estate.config(""));
    for db in [&estate.home, &estate.east] {
        db.run(&format!(
            "grant create on schema public to migrator; set role migrator; {PRICES}; grant all on prices to app; {more}"
        ))
        .await;
    }
    estate.save("tables.sql", PRICES);
    estate
}

#[tokio::test]
async fn shared_tables_that_were_passed_over_take_no_migrated_rows() {
    let estate = shop("").await;
    estate.add_schema(1, "").await;
    estate.home.run("insert into t1.prices values (101, 1, 7)").await;
    estate.save("cents.sql", CENTS);
    let cents = "--name cents --sql cents.sql";
    estate.migrate(cents).await.success();
    estate.refused("move t1 --no-schema", "run it again with --only shared").await;
    estate.migrate(&format!("{cents} --only shared")).await.success();
    estate.ok("move t1 --no-schema").await;
    assert_ends(&estate.migrate(cents).await, 0, &["0 applied"]);
    assert_eq!(estate.home.value("select n from prices").await, "700");
}

#[tokio::test]
async fn a_backfill_for_one_kind_of_place_is_not_widened_after_a_move() {
    for (first, second, stored) in [("schemas", "shared", "700"), ("shared", "schemas", "7")] {
        let estate = shop("").await;
        estate.add_schema(1, "").await;
        estate.home.run("insert into t1.prices values (101, 1, 7)").await;
        estate.save("cents.sql", CENTS);
        let cents = "--name cents --sql cents.sql --only";
        estate.migrate(&format!("{cents} {first}")).await.success();
        estate.ok("move t1 --no-schema").await;
        assert_ends(&estate.migrate(&format!("{cents} {second}")).await, 2, &["twice or never"]);
        estate.migrate(&format!("{cents} {first}")).await.success();
        assert_eq!(estate.home.value("select n from prices").await, stored);
    }
}

#[tokio::test]
async fn shared_tables_that_are_half_migrated_take_and_give_no_rows() {
    let estate = shop("insert into prices values (1, 1, 7), (1, 2, 7)").await;
    estate.ok("add acme --id 1 --tier small").await;
    estate.add_schema(1, "").await;
    estate.home.run("insert into t1.prices values (101, 1, 3)").await;
    let unique = "create unique index concurrently on prices (n)";
    estate.save("cents.sql", &format!("-- landlord:no-transaction\n{CENTS}; {unique}"));
    assert_ends(&estate.migrate("--name cents --sql cents.sql --tenant acme").await, 1, &["is duplicated"]);
    estate.refused("move t1 --no-schema", "cents is not finished at the shared tables").await;
    for db in [&estate.home, &estate.east] {
        db.run("delete from prices where id = 2").await;
    }
    estate.migrate("--name cents --sql cents.sql").await.success();

    assert_ends(&estate.shell_tool("tool --tenant acme", "false").await, 1, &["1 failed"]);
    estate.refused("move t1 --no-schema", "tool is not finished").await;
    estate.refused("move acme --schema acme --sql tables.sql", "tool is not finished").await;
    estate.shell_tool("later", "true").await.success();
    estate.ok("move t1 --no-schema").await;
    assert_eq!(estate.home.rows("select n from prices order by 1").await, [["300"], ["700"]]);
}

#[tokio::test]
async fn a_schema_may_be_made_from_todays_tables_without_the_common_ones() {
    let estate = shop("create table plans (id serial); insert into prices values (1, 1, 7)").await;
    estate.ok("add acme --id 1 --tier small").await;
    let tag = format!("alter table prices add tag text; alter table plans add tag text; {CENTS}");
    estate.save("tag.sql", &tag);
    estate.migrate("--name tag --sql tag.sql").await.success();
    estate.save("tables.sql", &format!("{PRICES}; alter table prices add tag text"));
    estate.ok("move acme --schema acme --sql tables.sql").await;
    assert_ends(&estate.migrate("--name tag --sql tag.sql").await, 0, &["0 applied, 1 already done"]);
    assert_eq!(estate.home.value("select n from acme.prices").await, "700");
}

#[tokio::test]
async fn a_new_schema_needs_the_tools_table_of_versions() {
    let versions = "create table schema_migrations (version text primary key, at timestamptz default now());
        comment on table schema_migrations is 'landlord:common'";
    let estate = shop(&format!("{versions}; insert into prices values (1, 1, 7)")).await;
    estate.ok("add acme --id 1 --tier small").await;
    let tool = format!(
        "$PSQL -Xc \"with new as (insert into schema_migrations values ('1') on conflict do nothing returning 1)
         {CENTS} where exists (table new)\""
    );
    estate.shell_tool("release-1", &tool).await.success();
    let moving = "move acme --schema acme --sql tables.sql";
    for rest in ["", versions, &format!("{versions}; insert into schema_migrations values ('2')")] {
        estate.save("tables.sql", &format!("{PRICES}; {rest}"));
        estate.refused(moving, "schema_migrations stays behind").await;
    }
    estate.save("tables.sql", &format!("{PRICES}; {versions}; insert into schema_migrations values ('1')"));
    estate.ok(moving).await;
    estate.shell_tool("release-2", &tool).await.success();
    estate.ok("move acme --stamp east --sql tables.sql").await;
    estate.shell_tool("release-3", &tool).await.success();
    assert_eq!(estate.east.value("select n from acme.prices").await, "700");
}
