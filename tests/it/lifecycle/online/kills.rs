//! Moves back and forth under random writes through two poolers, while something is killed at each step.
//!
//! Any four seeds in a row kill each thing at each step. `MOVE_SEEDS=0..8` plays others.

use std::cell::Cell;
use std::pin::pin;

use futures_util::future::join_all;

use super::writer::{Writer, schema};
use super::{REMAINS, open, stop_copy, stop_last_round, until_blocked, until_retrying};
use crate::support::*;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Step {
    CreatingTriggers,
    Copying,
    CatchingUp,
    Holding,
    Fencing,
    Clearing,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Victim {
    Command,
    Pooler,
    Source,
    Destination,
}

const STEPS: [Step; 6] =
    [Step::CreatingTriggers, Step::Copying, Step::CatchingUp, Step::Holding, Step::Fencing, Step::Clearing];
const VICTIMS: [Victim; 4] = [Victim::Command, Victim::Pooler, Victim::Source, Victim::Destination];

struct Move<'a> {
    estate: &'a Estate,
    from: &'a Database,
    to: &'a Database,
    /// With `--force`, since a pooler that was killed counts as silent.
    line: &'static str,
}

impl Move<'_> {
    /// Runs the move up to `step`, kills `victim`, and lets the command end.
    async fn kill(&self, step: Step, victim: Victim, pooler: &mut Pooler) {
        let Self { estate, from, to, line } = self;
        let mut reader = pooler.wire("alice").await;
        let mut obstacle = match step {
            Step::CreatingTriggers => Some(open(from, "lock seats in row exclusive mode").await),
            Step::Copying => Some(stop_copy(to).await),
            Step::CatchingUp => {
                reader.rows("begin; select pg_backend_pid()").await;
                None
            }
            Step::Holding | Step::Fencing | Step::Clearing => Some(stop_last_round(to).await),
        };
        let line = format!("{line} --max-hold {}", if step == Step::CatchingUp { "1s" } else { "30s" });
        let mut command = Box::pin(estate.tenant(&line));
        let reach = async {
            match step {
                Step::CreatingTriggers => return until_blocked(from).await,
                Step::CatchingUp => return until_retrying(estate).await,
                _ => until_blocked(to).await,
            }
            let next = match step {
                Step::Fencing => "lock seats in row exclusive mode",
                Step::Clearing => "select from events where tenant_id = 1 for update",
                _ => return,
            };
            obstacle = Some(open(from, next).await);
            let event = if step == Step::Fencing { "relation" } else { "transactionid" };
            let waits =
                format!("select from pg_stat_activity where usename = 'migrator' and wait_event = '{event}'");
            eventually("the move has switched, and waits", async || !from.rows(&waits).await.is_empty())
                .await;
        };
        tokio::select! {
            outcome = &mut command => panic!("the move ended before {step:?}: {outcome:?}"),
            () = reach => {}
        }
        match victim {
            Victim::Command => return,
            Victim::Pooler => pooler.serve().await,
            Victim::Source | Victim::Destination => {
                let cluster = if victim == Victim::Source { &from.cluster } else { &to.cluster };
                cluster.crash().await;
                cluster.start().await;
            }
        }
        drop((obstacle, reader));
        command.await;
    }

    async fn finish(&self) {
        self.estate.ok(&format!("{} --max-hold 30s", self.line)).await;
        assert_eq!(self.from.everything(1).await, Rows::new());
        for database in [self.from, self.to] {
            assert_eq!(database.rows(REMAINS).await, Rows::new());
        }
    }
}

async fn play(seed: u64) {
    let (home, east) = tokio::join!(Cluster::new(), Cluster::new());
    let estate = Estate::across([&home, &east, &Cluster::shared().await]).await;
    for database in [&estate.home, &estate.east] {
        database.run(&format!("set role migrator; {}", schema())).await;
    }
    let (rows, neighbours) = (estate.home.everything(1).await, estate.home.everything(2).await);
    let mut poolers = [estate.pooler("").await, estate.pooler("").await];
    let (written, done) = (Cell::new(0), Cell::new(false));
    let writers = (0..4).map(|number| Writer::new(poolers[number % 2].url("alice"), number as i64 + 1, seed));
    let writers: Vec<_> = writers.map(|writer| writer.run(&written, &done)).collect();
    let mut writers = pin!(join_all(writers));

    let (estate, home, east) = (&estate, &estate.home, &estate.east);
    let moves = [
        Move { estate, from: home, to: east, line: "move acme --stamp east --force" },
        Move { estate, from: east, to: home, line: "move acme --home --force" },
    ];
    let kills = async {
        for (turn, step) in STEPS.into_iter().enumerate() {
            let victim = VICTIMS[(turn + seed as usize) % VICTIMS.len()];
            println!("seed {seed}: {victim:?} is killed at {step:?}");
            let before = written.get();
            eventually("writes flow", async || written.get() > before + 20).await;
            moves[turn % 2].kill(step, victim, &mut poolers[0]).await;
            moves[turn % 2].finish().await;
        }
    };
    tokio::select! {
        _ = &mut writers => unreachable!("the writers run until they are told to stop"),
        () = kills => done.set(true),
    }
    within("the writers' last comparison", writers).await;
    assert_eq!((home.everything(1).await, home.everything(2).await), (rows, neighbours));
}

#[tokio::test]
async fn no_acknowledged_write_is_lost_whatever_is_killed() {
    let seeds = std::env::var("MOVE_SEEDS").unwrap_or("0..1".to_owned());
    let (first, end) = seeds.split_once("..").expect("MOVE_SEEDS is a range, such as 0..8");
    for seed in first.parse::<u64>().unwrap()..end.parse().unwrap() {
        play(seed).await;
    }
}
