//! Tenants that are added, moved and restored before, during and after a migration.

use super::*;

const TAG: &str = "alter table notes add tag text";

#[tokio::test]
async fn a_later_tenant_starts_at_the_current_version_from_an_old_file_or_a_new_one() {
    let estate = estate(1).await;
    estate.apply("seed", COUNTED).await.success();
    estate.apply("tag", TAG).await.success();
    estate.apply("broken", "select 1/0").await;

    assert!(estate.add_schema(2, "").await.contains("migration tag is applied"));
    estate.save("tables.sql", &format!("{TABLES}; {COUNTED}; {TAG}"));
    assert!(!estate.add_schema(3, "").await.contains("is applied"));
    estate.save("tables.sql", &format!("{TABLES}; {COUNTED}; {TAG}; create table more ()"));
    estate.refused("add t4 --id 104 --tier small --schema t4 --sql tables.sql", "--includes tag").await;
    assert_eq!(estate.home.value("select to_regnamespace('t4')").await, "NULL");
    estate.add_schema(4, "--includes tag").await;

    assert_ends(&estate.apply("seed", COUNTED).await, 0, &["4 already done"]);
    assert_ends(&estate.apply("tag", TAG).await, 0, &["4 already done"]);
    assert_eq!(estate.notes(4).await, "1 1 1 1");
}

#[tokio::test]
async fn a_tenant_keeps_its_version_through_a_move_and_gets_the_current_one_with_a_restore() {
    let estate = estate(2).await;
    estate.home.run("insert into t1.notes values (7)").await;
    estate.ok("export t1 t1.export").await;
    estate.apply("tag", TAG).await.success();
    estate.apply("double --tenant t2", "update notes set n = 2 * n").await.success();

    estate.ok("move t1 --stamp east --sql tables.sql").await;
    assert_ends(&estate.apply("tag", TAG).await, 0, &["2 already done"]);
    assert_ends(&estate.apply("double", "update notes set n = 2 * n").await, 0, &["1 applied"]);
    estate.apply("more", "alter table notes add more int").await.success();
    estate.ok("move t1 --home").await;
    assert_ends(&estate.apply("double", "update notes set n = 2 * n").await, 0, &["0 applied"]);
    assert_eq!(estate.home.rows("table t1.notes").await, [["14", "NULL", "NULL"]]);

    estate.ok("delete t1 --yes").await;
    estate.add_schema(1, "").await;
    estate.ok("restore t1 t1.export").await;
    assert_eq!(estate.home.rows("table t1.notes").await, [["7", "NULL", "NULL"]]);
    assert_ends(&estate.migrate("--status --only schemas").await, 0, &["2 of 2 places"]);

    estate.save("note.sql", "update orders set note = 'new'");
    estate.migrate("--name note --sql note.sql --only shared --stamp east").await.success();
    for line in ["move globex --stamp east", "move globex --stamp east --dry-run"] {
        estate.refused(line, "(app, home) must get the migration note first").await;
    }
}

#[tokio::test]
async fn a_move_and_a_migration_of_one_place_exclude_each_other() {
    let estate = estate(3).await;
    let (home, east) = (estate.home.client("postgres").await, estate.east.client("postgres").await);
    let file = format!("{COUNTED}; {GATE}");
    let moving = |tenant: &str| {
        let mut command = landlord();
        command.args([
            "tenant",
            "move",
            tenant,
            "--stamp",
            "east",
            "--sql",
            "tables.sql",
            "--config",
            "pooler.toml",
        ]);
        command.current_dir(estate.shell.dir());
        start(command)
    };

    // While t1 is being migrated its move waits, t2 moves away from its planned place, and t4 is added.
    home.run("select pg_advisory_lock(1)").await;
    let mut migration = start(estate.application("one", &file));
    estate.await_lock_wait(&estate.home).await;
    estate.ok("move t2 --stamp east --sql tables.sql").await;
    estate.add_schema(4, "--stamp east").await;
    let mut first = moving("t1");
    estate.await_lock_wait(&estate.catalog).await;
    home.run("select pg_advisory_unlock(1)").await;
    for command in [&mut migration, &mut first] {
        assert!(within("the command", command.wait()).await.unwrap().success());
    }
    for tenant in ["t1", "t2", "t4"] {
        assert_eq!(east.value(&format!("select count(*) from {tenant}.notes")).await, "1", "{tenant}");
    }

    home.run("begin; lock t3.notes").await;
    let mut second = moving("t3");
    estate.await_lock_wait(&estate.home).await;
    assert_ends(&estate.apply("two --tenant t3 --retries 1", TAG).await, 1, &["t3", "is being moved"]);
    home.run("commit").await;
    assert!(within("the move", second.wait()).await.unwrap().success());
    assert_ends(&estate.apply("two", TAG).await, 0, &["4 applied"]);
}

#[tokio::test]
async fn shared_tables_that_nobody_used_catch_up_with_their_first_tenant() {
    let new = Database::empty;
    let estate =
        Estate { home: new().await, east: new().await, catalog: new().await, shell: Pooler::prepare("") };
    estate.shell.write_config(&estate.config(""));
    estate.save("tables.sql", TABLES);
    estate.save("tag.sql", TAG);
    estate.add_schema(1, "").await;
    estate.home.run(&format!("{TABLES}; alter table notes owner to migrator")).await;
    assert_ends(&estate.migrate("--name tag --sql tag.sql").await, 0, &["1 applied"]);

    assert!(
        estate
            .ok("add globex --id 2 --tier small --stamp east")
            .await
            .contains("never got the migration tag")
    );
    assert!(estate.ok("add acme --id 1 --tier small").await.contains("tag is applied"));
    estate.home.run("select tag from notes").await;
    assert_ends(&estate.migrate("--status").await, 0, &["app, stamp east", "2 of 3 places"]);
}
