//! Which places a run takes, in what order, and what stops it.

use super::*;

#[tokio::test]
async fn every_kind_of_place_gets_the_file_once() {
    let estate = Estate::on(&Cluster::new().await).await;
    estate.home.run("alter role migrator createdb").await;
    estate.save("tables.sql", TABLES);
    estate.add_schema(1, "").await;
    estate.ok("add twin --id 7 --tier large --schema t1").await;
    estate.ok("add piper --id 8 --tier large --database piper --sql tables.sql").await;
    for db in [&estate.home, &estate.east] {
        db.run(&format!("set role migrator; {TABLES}")).await;
    }
    estate.save("one.sql", COUNTED);
    let piper = Database { name: "piper".into(), ..estate.home.clone() };

    let plan = estate.migrate("--name one --sql one.sql --dry-run --format csv").await.success();
    let expected = "wave,place,tenants\ncanary,\"app, schema t1\",\"t1, twin\"\nrest,\"app, database piper\",piper\n\
        rest,\"app, home\",\"acme, globex\"\nrest,\"app, stamp east\",\n";
    assert_eq!((plan.as_str(), estate.notes(1).await.as_str()), (expected, "0"));
    assert_ends(&estate.migrate("--name one --sql one.sql --tier large").await, 0, &["1 applied"]);
    assert_ends(&estate.migrate("--name one --sql one.sql --stamp east").await, 0, &["1 applied"]);
    assert_ends(&estate.migrate("--name one --sql one.sql --tier gold").await, 2, &["no tier `gold`"]);
    assert_ends(
        &estate.migrate("--name one --sql one.sql --tenant acme").await,
        2,
        &["no place is selected"],
    );
    assert_ends(&estate.migrate("--name one --sql one.sql").await, 0, &["2 applied, 2 already done"]);
    assert_ends(&estate.migrate("--name one --sql one.sql").await, 0, &["0 applied, 4 already done"]);
    for db in [&estate.home, &estate.east, &piper] {
        assert_eq!(db.value("select count(*) from notes").await, "1");
    }
    assert_eq!(estate.notes(1).await, "1");

    // A copy of a database brings its record along, and a move leaves that record alone.
    estate.ok("add hooli --id 9 --tier large --database hooli --template piper").await;
    estate.ok("move piper --database piper2 --sql tables.sql").await;
    assert_ends(&estate.migrate("--name one --sql one.sql").await, 0, &["0 applied, 5 already done"]);
    for name in ["hooli", "piper2"] {
        let db = Database { name: name.into(), ..estate.home.clone() };
        assert_eq!(db.value("select count(*) from notes").await, "1");
    }
}

#[tokio::test]
async fn a_failure_stops_the_rollout_and_status_shows_who_is_behind() {
    let estate = estate(5).await;
    estate.home.run("insert into t3.notes values (1); alter table t5.notes add by_hand int").await;
    let unique = format!("{COUNTED};\ncreate unique index on notes (n)");
    assert_ends(&estate.apply("unique --until canary", &unique).await, 0, &["1 applied", "4 not run"]);
    let failed = estate.apply("unique --jobs 1", &unique).await;
    assert_ends(&failed, 1, &["t3 (app, schema t3): unique.sql: line 2", "(n)=(1)", "1 failed, 2 not run"]);
    assert_eq!(estate.notes(5).await, "1 1 1 0 0");
    assert_ends(&estate.apply("next", COUNTED).await, 2, &["t3", "lacks the earlier migration `unique`"]);

    assert_ends(&estate.apply("unique", &unique).await, 1, &["0 applied"]);
    assert_ends(&estate.apply("unique --keep-going", &unique).await, 1, &["2 applied"]);
    let status = estate.migrate("--status --only schemas --format csv").await;
    assert_ends(
        &status,
        0,
        &["t3,unique (failed),notes,\"unique.sql: line 2", "t5,,notes,\n", "3 of 5 places"],
    );

    estate.apply("mend --out-of-order --tenant t3", "delete from notes").await.success();
    estate.apply("mend --mark-done", "delete from notes").await.success();
    estate.apply("unique", &unique).await.success();
    assert_eq!(estate.notes(5).await, "1 1 1 1 1");
}

#[tokio::test]
async fn a_busy_table_is_retried_while_its_tenant_is_served() {
    let estate = estate(1).await;
    let pooler = estate.pooler("").await;
    let (mut reader, mut other) = (pooler.wire("web.t1").await, pooler.wire("web.t1").await);
    reader.rows("begin; table notes").await;
    let add = "alter table notes add tag text";
    let gave_up = estate.apply("tag --lock-timeout 20ms --retries 1", add).await;
    assert_ends(&gave_up, 1, &["still busy after 1 retries", "lock timeout"]);

    let mut migration = start(estate.application("tag --retries 1000", add));
    estate.await_lock_wait(&estate.home).await;
    other.rows(COUNTED).await;
    reader.rows("commit").await;
    assert!(within("the migration", migration.wait()).await.unwrap().success());
    assert_eq!(other.rows("select n, tag is null from notes").await, [["1", "t"]]);
}

#[tokio::test]
async fn a_file_is_applied_exactly_once_wherever_the_run_is_killed() {
    let estate = estate(3).await;
    let file = format!("{COUNTED}; {GATE}");
    let (home, catalog) = (estate.home.client("postgres").await, estate.catalog.client("postgres").await);
    let kill_when_waiting = async |db: &Database| {
        let mut migration = start(estate.application("once --jobs 1", &file));
        estate.await_lock_wait(db).await;
        migration.kill().await.unwrap();
    };
    let await_end = async |db: &Database| {
        let left = "select count(*) from pg_stat_activity where datname = current_database() and usename = 'migrator'";
        eventually("its backends have ended", async || db.value(left).await == "0").await;
    };

    // In the middle of the file.
    home.run("select pg_advisory_lock(1)").await;
    kill_when_waiting(&estate.home).await;
    await_end(&estate.home).await;
    home.run("select pg_advisory_unlock(1)").await;
    assert_eq!(estate.notes(3).await, "0 0 0");
    assert_ends(&estate.apply("once", COUNTED).await, 2, &["has changed"]);

    // Before the catalog hears that a place has begun, and after a commit that it never hears of.
    let stall = "create function stall() returns trigger language plpgsql as $$ begin
            if new.state = 'done' or new.place like '%t2' then
                perform pg_advisory_xact_lock_shared(1); raise 'the command is gone';
            end if; return new; end $$;
        create trigger stall before insert on landlord_catalog.migration_places for each row execute function stall()";
    catalog.run(stall).await;
    for place in ["t1", "t2"] {
        catalog.run("select pg_advisory_lock(1)").await;
        kill_when_waiting(&estate.catalog).await;
        catalog.run("select pg_advisory_unlock(1)").await;
        await_end(&estate.catalog).await;
        assert_eq!(estate.notes(3).await, "1 0 0", "{place}");
        if place == "t1" {
            assert_eq!(estate.sql("select state from migration_places").await, [["started"]]);
            catalog.run("alter table landlord_catalog.migration_places disable trigger stall").await;
            estate.apply("once --tenant t1", &file).await.success();
            catalog.run("alter table landlord_catalog.migration_places enable trigger stall").await;
        }
    }
    catalog.run("drop function stall cascade").await;
    estate.apply("once", &file).await.success();
    assert_eq!(estate.notes(3).await, "1 1 1");
}
