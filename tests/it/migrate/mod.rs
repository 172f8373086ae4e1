//! `landlord migrate`, on tenants with schemas of their own beside two in shared tables.

mod files;
mod maintenance;
mod moves;
mod rollout;
mod tenants;
mod tools;

use std::fs;
use std::process::{Command, Stdio};

use tokio::process::Child;

use crate::support::*;

const TABLES: &str = "create table notes (n int)";
/// Adds a row each time that it is applied.
const COUNTED: &str = "insert into notes values (1)";
/// Waits for whoever holds advisory lock 1, however long.
const GATE: &str = "set lock_timeout = 0; select pg_advisory_xact_lock_shared(1)";

/// With t1, t2 and so on, in schemas of those names, at home.
async fn estate(count: usize) -> Estate {
    let estate = Estate::new().await;
    estate.save("tables.sql", TABLES);
    for n in 1..=count {
        estate.add_schema(n, "").await;
    }
    estate
}

impl Estate {
    fn save(&self, name: &str, text: &str) {
        fs::write(self.shell.dir().join(name), text).unwrap();
    }

    async fn add_schema(&self, n: usize, more: &str) -> String {
        self.ok(format!("add t{n} --id 10{n} --tier small --schema t{n} --sql tables.sql {more}").trim_end())
            .await
    }

    fn migration(&self, line: &str) -> Command {
        let mut command = landlord();
        command.args(["migrate", "--config", "pooler.toml"]).args(line.split_whitespace());
        command.current_dir(self.shell.dir());
        command
    }

    pub async fn migrate(&self, line: &str) -> Outcome {
        run(&mut self.migration(line)).await
    }

    /// Saves `sql` as NAME.sql, and applies it to the schemas. `line` is the name and any options.
    async fn apply(&self, line: &str, sql: &str) -> Outcome {
        run(&mut self.application(line, sql)).await
    }

    fn application(&self, line: &str, sql: &str) -> Command {
        let name = line.split(' ').next().unwrap();
        self.save(&format!("{name}.sql"), sql);
        self.migration(&format!("--sql {name}.sql --only schemas --name {line}"))
    }

    /// The number of notes in the first `count` schemas at home.
    async fn notes(&self, count: usize) -> String {
        let counts: Vec<_> = (1..=count).map(|n| format!("(select count(*) from t{n}.notes)")).collect();
        self.home.value(&format!("select concat_ws(' ', {})", counts.join(","))).await
    }

    async fn await_lock_wait(&self, db: &Database) {
        let waits = "select count(*) from pg_stat_activity where datname = current_database() and wait_event_type = 'Lock'";
        eventually("a lock is waited for", async || db.value(waits).await != "0").await;
    }
}

fn start(mut command: Command) -> Child {
    command.stdout(Stdio::null());
    tokio::process::Command::from(command).kill_on_drop(true).spawn().unwrap()
}

#[track_caller]
fn assert_ends(outcome: &Outcome, code: i32, parts: &[&str]) {
    let text = format!("{}{}", outcome.stdout, outcome.stderr);
    assert!(
        outcome.code == Some(code) && parts.iter().all(|part| text.contains(part)),
        "{parts:?}: {outcome:?}"
    );
}
