//! Moving a tenant between stamps.

use std::cell::{Cell, RefCell};

use super::online::until_blocked;
use crate::support::*;

#[tokio::test]
async fn no_write_through_two_poolers_is_lost_or_refused() {
    let estate = Estate::new().await;
    let poolers = [estate.pooler("").await, estate.pooler("").await];
    let (acknowledged, done) = (RefCell::new(Vec::new()), Cell::new(false));
    let write = async |pooler: &Pooler, user: &str, writer: usize| {
        let mut client = pooler.wire(user).await;
        for turn in (0..).take_while(|_| !done.get()) {
            let note = format!("{writer}-{turn}");
            let insert = format!("insert into orders (note) values ('{note}')");
            let transaction =
                ["begin", "set local app.tenant_id = '1'", &insert, "select pg_sleep(0.01)", "commit"];
            for sql in if user == "web" { &transaction[..] } else { &transaction[2..3] } {
                client.rows(sql).await;
            }
            acknowledged.borrow_mut().push(note);
        }
    };
    let neighbour = async {
        let mut bob = poolers[0].wire("bob").await;
        while !done.get() {
            bob.rows("update orders set total = 1").await;
        }
    };
    let moves = async {
        for order in ["move acme --stamp east", "move acme --home", "move acme --stamp east", "show acme"] {
            let before = acknowledged.borrow().len();
            eventually("writes flow", async || acknowledged.borrow().len() > before + 50).await;
            estate.ok(order).await;
        }
        done.set(true);
    };
    let [one, two] = &poolers;
    tokio::join!(
        write(one, "alice", 0),
        write(two, "alice", 1),
        write(one, "web", 2),
        write(two, "web", 3),
        neighbour,
        moves
    );

    let mut acknowledged = acknowledged.into_inner();
    acknowledged.sort();
    let stored =
        estate.east.rows("select note from orders where note is not null order by note collate \"C\"").await;
    assert_eq!(stored.concat(), acknowledged);
    assert!(estate.home.everything(1).await.is_empty());
    assert_eq!(estate.home.everything(2).await.len(), 42);
}

#[tokio::test]
async fn rows_arrive_unchanged_and_sequences_run_on_from_them() {
    let estate = Estate::new().await;
    let rows = estate.home.everything(1).await;
    estate
        .east
        .run("alter table orders alter id set increment by 4 restart with 3; select nextval('orders_id_seq')")
        .await;
    assert!(estate.ok("move acme --stamp east").await.contains("old copy deleted"));
    assert!(estate.ok("move acme --stamp east").await.contains("acme is at stamp east"));
    assert_eq!(estate.east.everything(1).await, rows);
    assert_eq!(estate.east.value("insert into orders (tenant_id) values (1) returning id").await, "23");
}

#[tokio::test]
async fn the_old_place_refuses_writes_from_anyone() {
    let estate = Estate::new().await;
    estate.ok("move acme --stamp east --keep-old").await;
    let job = estate.home.client("postgres").await;
    for write in [
        "insert into events values (1, 0)",
        "insert into events_0 select * from events_0 where tenant_id = 1",
        "update events set tenant_id = 1 where tenant_id = 2",
        "delete from events",
        "set local app.tenant_id = '1'; update lines set payload = null where false",
    ] {
        assert_eq!(sqlstate(job.batch_execute(write).await), "55000", "{write}");
    }
    job.run("insert into events values (2, 0); delete from events where tenant_id = 2").await;
    estate.refused("move acme --home", "pass --replace").await;
    estate.ok("move acme --home --replace").await;
    job.run("insert into events values (1, 0)").await;
}

#[tokio::test]
async fn the_fence_follows_foreign_keys_to_tables_with_no_tenant_column() {
    let estate = Estate::new().await;
    let deeper = "set role migrator; alter table lines add id serial primary key;
        create table remarks (line int not null references lines, note text)";
    estate.home.run(deeper).await;
    estate.east.run(deeper).await;
    estate.home.run("insert into remarks select id from lines").await;
    estate.ok("move acme --stamp east --keep-old").await;

    let job = estate.home.client("postgres").await;
    let writes = |tenant: u32| {
        let order = format!("(select min(id) from orders where tenant_id = {tenant})");
        let line = format!("(select min(id) from lines where order_id = {order})");
        [
            format!("insert into lines values ({order})"),
            format!("update lines set payload = null where id = {line}"),
            format!("update lines set order_id = {order} where id = (select max(id) from lines)"),
            format!("insert into remarks values ({line})"),
            format!("delete from remarks where line = {line}"),
        ]
    };
    for (moved, stayed) in writes(1).iter().zip(writes(2)) {
        assert_eq!(sqlstate(job.batch_execute(moved).await), "55000", "{moved}");
        assert!(job.execute(&stayed, &[]).await.unwrap() > 0, "{stayed}");
    }

    // The fence outlasts migrations, and must not stand in the way of the tenants that stayed.
    job.run("alter table orders rename to purchases; insert into lines select max(id) from purchases").await;
    job.run("alter table purchases rename to orders").await;
    estate.ok("move acme --home --replace").await;
    job.run(&writes(1).join(";")).await;
}

#[tokio::test]
async fn a_pooler_that_is_cut_off_cannot_write_to_the_old_copy() {
    let estate = Estate::new().await;
    let (pooler, cable) = estate.pooler_on_a_cable("").await;
    let (mut open, mut later) = (pooler.wire("alice").await, pooler.wire("alice").await);
    open.rows("begin; insert into orders (note) values ('in flight')").await;
    cable.cut();
    let commit = async {
        until_blocked(&estate.home).await;
        open.rows("commit").await;
    };
    let (output, ()) = tokio::join!(estate.ok("move acme --stamp east --timeout 60s"), commit);
    assert!(output.contains("has not confirmed") && output.contains("kept for now"), "{output}");
    assert_eq!(estate.east.value("select count(*) from orders where note = 'in flight'").await, "1");
    assert_eq!(later.error("insert into orders (note) values ('late')").await.code, "55000");
    estate.refused("move acme --home", "has left its old copy").await;

    cable.mend();
    eventually("the pooler catches up", async || {
        later.query("insert into orders default values").await.error().is_none()
    })
    .await;
    eventually("the old copy goes", async || {
        estate.ok("move acme --stamp east").await.contains("old copy deleted")
    })
    .await;
    assert!(estate.home.everything(1).await.is_empty());
}

#[tokio::test]
async fn a_failed_move_leaves_the_tenant_where_it_was() {
    let estate = Estate::new().await;
    let rows = estate.home.everything(1).await;
    estate.refused("move acme", "--stamp <STAMP>|").await;
    estate.east.run("call populate(9, 1)").await;
    estate.refused("move acme --stamp east", "duplicate key").await;
    assert!(estate.east.everything(1).await.is_empty());
    estate.east.run("drop table lines").await;
    estate.refused("move acme --stamp east", "no tenant table public.lines").await;

    assert_eq!(
        (estate.standing("acme").await.as_str(), estate.home.everything(1).await),
        ("active home", rows)
    );
    estate.home.run("insert into events values (1, 0)").await;
}

#[tokio::test]
async fn a_transaction_that_outlasts_the_timeout_stops_the_move_and_is_not_harmed() {
    let estate = Estate::new().await;
    let pooler = estate.pooler("").await;
    let mut alice = pooler.wire("alice").await;
    alice.rows("begin; select from orders").await;
    estate.refused("move acme --stamp east --timeout 300ms", "still has a transaction").await;
    alice.rows("insert into orders default values; commit").await;
    assert_eq!(alice.value("select count(*) from orders").await, "11");
    assert_eq!(estate.standing("acme").await, "active home");
}

#[tokio::test]
async fn when_the_command_is_killed_a_pooler_releases_the_tenant_and_a_repeat_succeeds() {
    let estate = Estate::new().await;
    let pooler = estate.pooler("").await;
    let mut alice = pooler.wire("alice").await;
    let obstacle = estate.east.client("postgres").await;
    obstacle.run("begin; lock lines in share mode").await;
    tokio::select! {
        outcome = estate.tenant("move acme --stamp east --max-hold 60s") => panic!("the move ended: {outcome:?}"),
        () = async {
            until_blocked(&estate.east).await;
            assert_eq!(estate.standing("acme").await, "held home");
            assert_eq!(pooler.wire("bob").await.value("select count(*) from orders").await, "10");
        } => {}
    }
    alice.rows("insert into orders default values").await;
    assert_eq!(estate.standing("acme").await, "active home");

    obstacle.run("rollback").await;
    estate.ok("move acme --stamp east").await;
    assert_eq!(estate.east.value("select count(*) from orders").await, "11");
}

#[tokio::test]
async fn a_move_to_a_stamp_that_a_pooler_lacks_is_refused() {
    let estate = Estate::new().await;
    let _pooler = Pooler::start(&estate.config("").replace("stamps.east", "stamps.west")).await;
    eventually("the pooler reports", async || !estate.sql("table poolers").await.is_empty()).await;
    estate.refused("move acme --stamp east", "does not know the stamp `east`").await;
}

#[tokio::test]
async fn settings_and_prepared_statements_follow_but_a_pinned_session_is_closed() {
    let estate = Estate::new().await;
    let pooler = estate.pooler("").await;
    let (plain, mut pinned) = (pooler.client("alice").await, pooler.wire("alice").await);
    plain.run("set work_mem = '9MB'").await;
    let prepared =
        plain.prepare("select current_database()::text, current_setting('work_mem')").await.unwrap();
    pinned.rows("select pg_advisory_lock(1)").await;
    estate.ok("move acme --stamp east --timeout 60s").await;
    let row = plain.query_one(&prepared, &[]).await.unwrap();
    assert_eq!((row.get(0), row.get(1)), (estate.east.name.as_str(), "9MB"));
    assert_eq!(pinned.until_closed().await.error().unwrap().code, "57P01");
}

#[tokio::test]
async fn a_tenant_that_moved_and_was_deleted_can_come_back_from_an_export() {
    let estate = Estate::new().await;
    let rows = estate.home.everything(1).await;
    for order in [
        "move acme --stamp east",
        "export acme backup",
        "delete acme --yes",
        "add acme --id 1 --tier small",
        "restore acme backup",
    ] {
        estate.ok(order).await;
    }
    assert_eq!(estate.home.everything(1).await, rows);
    estate.home.run("insert into events values (1, 0)").await;
}
