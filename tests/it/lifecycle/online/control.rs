//! Estimating, watching and cancelling a move.

use super::{assert_nothing_remains, during_copy, stop_copy, until_blocked};
use crate::support::*;

#[tokio::test]
async fn a_dry_run_gives_the_size_and_the_hold_and_changes_nothing() {
    let estate = Estate::new().await;
    let output = estate.ok("move acme --stamp east --dry-run").await;
    let line = |table| output.lines().find(|line| line.starts_with(table)).unwrap();
    assert!(line("public.events 2500 rows").contains("copied during the hold"), "{output}");
    assert!(!line("public.orders 10 rows").contains("hold"), "{output}");
    assert!(output.contains("size 2535 rows") && output.contains("hold about"), "{output}");
    assert!(estate.ok("move acme --database acme --dry-run").await.contains("was not checked"));
    assert_eq!(estate.home.value("select to_regnamespace('landlord_fence')").await, "NULL");
    assert_nothing_remains(&estate).await;

    estate.east.run("drop table lines").await;
    estate.refused("move acme --stamp east --dry-run", "no tenant table public.lines").await;
}

#[tokio::test]
async fn the_console_shows_progress_and_tenants_see_nothing_of_the_log() {
    let estate = Estate::new().await;
    estate.home.run("alter default privileges for role migrator grant all on tables to app").await;
    estate.home.run("alter default privileges for role migrator grant all on sequences to app").await;
    estate.home.run("alter default privileges for role migrator grant usage on schemas to app").await;
    let pooler = estate.pooler("").await;
    let mut console = pooler.console().await;
    let look = async {
        eventually("the console shows the copy", async || {
            let moves = console.query("TENANT moves").await;
            moves.column("step") == ["copying"] && moves.column("total_rows") == ["15"]
        })
        .await;
        let (mut alice, mut bob) = (pooler.wire("alice").await, pooler.wire("bob").await);
        alice.rows("update orders set note = 'private'").await;
        bob.rows("update orders set note = 'busy'").await;
        eventually("nobody is pinned", async || console.rows("SHOW ACTIVITY").await.is_empty()).await;
        let objects = "select oid::regclass, relkind from pg_class where relname like 'landlord_move%'";
        let objects = estate.home.rows(objects).await;
        assert_eq!(objects.len(), 3);
        for object in objects {
            let name = &object[0];
            let sql =
                if object[1] == "S" { format!("select nextval('{name}')") } else { format!("table {name}") };
            assert_eq!(bob.error(&sql).await.code, "42501", "{sql}");
        }
    };
    during_copy(&estate, look).await.success();
    assert_eq!(console.rows("TENANT moves").await, Rows::new());
    assert_eq!(estate.east.value("select count(*) from orders where note = 'private'").await, "10");
}

#[tokio::test]
async fn cancel_clears_a_move_that_runs_and_one_that_was_killed() {
    let estate = Estate::new().await;
    let _obstacle = stop_copy(&estate.east).await;
    let cancel = async {
        until_blocked(&estate.east).await;
        estate.ok("move acme --cancel").await
    };
    let ((), output) = tokio::join!(estate.refused("move acme --stamp east", "was cancelled"), cancel);
    assert!(output.contains("acme stays at home"), "{output}");
    assert_nothing_remains(&estate).await;

    tokio::select! {
        outcome = estate.tenant("move acme --stamp east") => panic!("the move ended: {outcome:?}"),
        () = until_blocked(&estate.east) => {}
    }
    assert!(estate.ok("moves").await.contains("acme stamp east"));
    estate.ok("move acme --cancel").await;
    assert_nothing_remains(&estate).await;
}

#[tokio::test]
async fn a_rerun_drops_the_triggers_that_a_reader_kept_and_later_partitions_are_fenced() {
    let estate = Estate::new().await;
    let home = &estate.home;
    home.run("drop table events_1").await;
    let reader = super::open(home, "select from orders").await;
    assert!(estate.ok("move acme --stamp east").await.contains("orders was in use"));
    reader.run("commit").await;
    estate.ok("move acme --stamp east").await;
    assert_eq!(home.rows(super::REMAINS).await, Rows::new());

    home.run("create table events_1 partition of events for values with (modulus 2, remainder 1)").await;
    let n = home.value("select min(n) from generate_series(1, 99) n where satisfies_hash_partition('events'::regclass, 2, 1, n)").await;
    let refusal = reader.batch_execute(&format!("insert into events values (1, {n})")).await.unwrap_err();
    assert_eq!(refusal.code().unwrap().code(), "55000");
    reader.run(&format!("insert into events values (2, {n})")).await;
}
