//! The hold: its deadline, and writers that no pooler holds.

use std::process::Stdio;

use rustix::process::{Pid, Signal, kill_process};

use super::{assert_nothing_remains, assert_undone, open, stop_last_round, until_blocked, until_retrying};
use crate::lifecycle::{estate_with, secured};
use crate::support::*;

#[tokio::test]
async fn a_locked_destination_holds_nobody_past_the_deadline() {
    let estate = Estate::new().await;
    let pooler = estate.pooler("").await;
    let mut alice = pooler.wire("alice").await;
    let obstacle = stop_last_round(&estate.east).await;
    let outcome = estate.tenant("move acme --stamp east --max-hold 1s --timeout 0s").await;
    assert_undone(&estate, &outcome, "no hold of 1000 ms was enough").await;

    let write = async {
        until_blocked(&estate.east).await;
        alice.rows("insert into orders default values").await;
        estate.home.run("insert into events values (1, 0)").await;
        drop(obstacle);
    };
    let (output, ()) = tokio::join!(estate.ok("move acme --stamp east --max-hold 1s --timeout 50s"), write);
    assert!(output.contains("\nholds "), "{output}");
    assert_eq!(estate.east.everything(1).await.len(), 2537);
}

#[tokio::test]
async fn a_direct_writer_is_waited_for_or_refused_and_a_neighbour_is_neither() {
    let estate = Estate::new().await;
    let pooler = estate.pooler("").await;
    let mut alice = pooler.wire("alice").await;
    alice.rows("begin; select pg_backend_pid()").await;
    let write = async {
        until_retrying(&estate).await;
        let job = open(&estate.home, "insert into orders (tenant_id, note) values (1, 'slow')").await;
        let neighbour = open(&estate.home, "insert into orders (tenant_id) values (2)").await;
        alice.rows("commit").await;
        until_blocked(&estate.home).await;
        job.run("commit").await;
        eventually("the move switches", async || estate.standing("acme").await == "active east").await;

        // The neighbour keeps the fence from going up.
        for write in
            ["update orders set note = 'late'", "delete from lines", "insert into events_0 table events_0"]
        {
            assert_eq!(sqlstate(job.batch_execute(write).await), "55000", "{write}");
        }
        neighbour.run("insert into lines select max(id) from orders; commit").await;
    };
    tokio::join!(estate.ok("move acme --stamp east --max-hold 1s --timeout 50s"), write);
    assert_eq!(estate.east.rows("select note from orders where note is not null").await, [["slow"]]);
}

#[tokio::test]
async fn a_command_that_freezes_loses_the_tenant_and_one_that_is_interrupted_cleans_up() {
    let estate = Estate::new().await;
    let pooler = estate.pooler("").await;
    let mut alice = pooler.wire("alice").await;
    let _obstacle = stop_last_round(&estate.east).await;
    for signal in [Signal::STOP, Signal::INT] {
        let mut command = tokio::process::Command::from(landlord());
        command
            .args("tenant move acme --stamp east --max-hold 2s --config".split(' '))
            .arg(estate.shell.config_path());
        let mut child = command.stderr(Stdio::null()).kill_on_drop(true).spawn().unwrap();
        let pid = Pid::from_raw(child.id().unwrap() as i32).unwrap();
        until_blocked(&estate.east).await;
        kill_process(pid, signal).unwrap();
        alice.rows("insert into orders default values").await;
        kill_process(pid, Signal::CONT).unwrap();
        assert_eq!(within("the command ends", child.wait()).await.unwrap().code(), Some(2));
        assert_nothing_remains(&estate).await;
    }
}

#[tokio::test]
async fn a_last_round_that_commits_too_late_is_taken_back() {
    let fill = "set role app; select lo_create(1); reset role; insert into files values (1, 1)";
    let estate = estate_with(&secured("files", "body oid"), fill).await;
    let first = stop_last_round(&estate.east).await;
    let obstruct = async {
        until_blocked(&estate.east).await;
        // Large objects are compared after the rows have committed.
        let second = open(&estate.home, "lock pg_largeobject").await;
        drop(first);
        eventually("the rows commit", async || estate.east.value("select count(*) from lines").await != "0")
            .await;
        let delete = "delete from lines where order_id = 1; update customers set last_order = null where tenant_id = 1;
                      delete from orders where id = 1";
        estate.home.run(delete).await;
        let rows = estate.home.everything(1).await;
        drop(second);
        rows
    };
    let (_, rows) = tokio::join!(estate.ok("move acme --stamp east --max-hold 2s --timeout 50s"), obstruct);
    assert_eq!(estate.east.everything(1).await, rows);
}

#[tokio::test]
async fn a_move_that_cannot_catch_up_says_so_and_holds_nobody() {
    let estate = Estate::new().await;
    estate.east.run("alter table orders add check (pg_sleep(0.03) is not null)").await;
    let job = estate.home.client("postgres").await;
    let write = async {
        loop {
            job.run("update orders set total = total + 1 where tenant_id = 1; select pg_sleep(0.02)").await;
        }
    };
    tokio::select! {
        outcome = estate.tenant("move acme --stamp east --max-hold 300ms --timeout 1s") => {
            assert_undone(&estate, &outcome, "cannot catch up").await;
        }
        () = write => {}
    }
}

#[tokio::test]
async fn a_listener_is_closed_at_the_switch_and_not_before() {
    let estate = Estate::new().await;
    let pooler = estate.pooler("").await;
    let (mut alice, mut bob) = (pooler.wire("alice").await, pooler.wire("bob").await);
    alice.rows("listen news").await;
    bob.rows("listen news").await;
    let obstacle = stop_last_round(&estate.east).await;
    estate.refused("move acme --stamp east --max-hold 500ms --timeout 0s", "no hold of").await;
    alice.rows("select 1").await;
    drop(obstacle);
    estate.ok("move acme --stamp east").await;
    assert_eq!(alice.until_closed().await.error().unwrap().code, "57P01");
    assert_eq!(bob.value("select count(*) from orders").await, "10");
}
