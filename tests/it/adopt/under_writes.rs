//! The script beside a running application, and after being interrupted.

use std::cell::Cell;
use std::process::Stdio;

use super::*;

/// One transaction of an application that knows nothing of the new columns. `own` is an id of its account's rows.
fn writes(own: usize, n: usize) -> String {
    let task = "(select max(id) from tasks where title = 'new' and project_id = OWN)";
    format!(
        "insert into users (account_id, email) values (OWN, 'OWN-{n}@example.org');
         insert into sessions (user_id, token) values (OWN, 'OWN-{n}');
         insert into tasks (project_id, assignee_id, title) values (OWN, OWN, 'new');
         insert into comments (task_id, author_id) values ({task}, OWN);
         insert into tags_tasks (tag_id, task_id) values (OWN, {task}) on conflict (tag_id, task_id) do nothing;
         insert into reactions (comment_id) values (OWN); insert into events (user_id) values (OWN);
         insert into refunds (payment_id) values (OWN);
         update tasks set title = 'edited' where id = OWN; update projects set lead_id = OWN where id = OWN;
         delete from tasks where id = 20 + OWN + 2 * {n} and id <= 1000"
    )
    .replace("OWN", &own.to_string())
}

#[tokio::test]
async fn adopts_thirty_tables_under_writes() {
    let legacy = Legacy::new(RAILS).await;
    let pooler = legacy.setup.clone().database("unprotected_tables = 'allow'").start().await;
    let (script, is_done) = (legacy.script().await, Cell::new(false));
    let application = async |user, own| {
        let (mut client, mut count) = (pooler.wire(user).await, 0);
        loop {
            let is_last = is_done.get();
            client.rows(&writes(own, count)).await;
            count += 1;
            if is_last {
                return count;
            }
            tokio::time::sleep(std::time::Duration::from_millis(10)).await;
        }
    };
    let adoption = async {
        let outcome = legacy.apply(&script).await;
        is_done.set(true);
        outcome.success()
    };
    let (first, second, _) = tokio::join!(application("alice", 1), application("bob", 2), adoption);
    legacy.is_clean().await;
    legacy.has_no_leftovers().await;
    assert!(script.contains("when a dump is restored.\n--\n-- * public.task_counts"));
    let new_owner =
        "grant select on tasks to maintainer; alter materialized view task_counts owner to maintainer";
    legacy.db.run(new_owner).await;
    legacy.dump_restores().await;

    let strict = legacy.setup.start().await;
    for (user, count) in [("alice", first), ("bob", second)] {
        assert!(count > 2, "{user} wrote while the script ran");
        let seen =
            "select (select count(*) from refunds), (select count(*) from events), count(*) from accounts";
        let rows = (10 + count).to_string();
        assert_eq!(strict.wire(user).await.rows(seen).await, [[&*rows, &*rows, "1"]]);
    }
    let touched = "select count(*) from tasks where updated_at > '2020-01-01'";
    assert_eq!(legacy.db.value(touched).await, "2", "the application's trigger saw only its own updates");

    let mut bob = strict.wire("bob").await;
    bob.rows("insert into users (email) values ('1@example.com')").await;
    assert_eq!(bob.error("insert into sessions (user_id) values (1)").await.code, "23503");
    bob.rows("delete from milestones where id = 2").await;
    assert_eq!(bob.rows("select milestone_id, account_id from tasks where id = 2").await, [["NULL", "2"]]);
    let job = "insert into reactions (comment_id) values (4) returning account_id";
    assert_eq!(legacy.db.value(job).await, "2", "a job with no tenant need not know the column either");

    let versions = "select (select sum(oid::bigint) from pg_policy),
        (select sum(oid::bigint) from pg_constraint), (select sum(xmin::text::bigint) from tasks)";
    let (schema, before) = (legacy.schema().await, legacy.db.rows(versions).await);
    legacy.apply(&script).await.success();
    legacy.adopt().await;
    assert_eq!(legacy.db.rows(versions).await, before);
    assert_eq!(legacy.schema().await, schema);
}

/// Lets a session change the schema in only one transaction, so that each run gets one commit further than the last.
const INTERRUPTER: &str = "
    create schema test;
    create function test.interrupt() returns event_trigger language plpgsql as $$
    begin
        if tg_tag = 'DROP INDEX' or exists (select from pg_event_trigger_ddl_commands() where schema_name = 'pg_temp')
        then return; end if;
        if current_setting('test.first', true) is null then
            perform set_config('test.first', txid_current()::text, false);
        elsif current_setting('test.first') <> txid_current()::text then
            raise 'interrupted';
        end if;
    end $$;
    create event trigger interrupt on ddl_command_end execute function test.interrupt()";

#[tokio::test]
async fn a_run_that_is_interrupted_at_any_point_is_finished_by_the_next() {
    let whole = Legacy::new(SHOP).await;
    whole.adopt().await;
    for prints_anew in [false, true] {
        let legacy = Legacy::new(SHOP).await;
        let mut script = legacy.script().await;
        legacy.db.run(INTERRUPTER).await;
        let mut runs = 0;
        loop {
            let outcome = legacy.apply(&script).await;
            if outcome.code == Some(0) {
                break;
            }
            runs += 1;
            assert!(outcome.stderr.contains("interrupted") && runs < 60, "{outcome:?}");
            if prints_anew {
                script = legacy.script().await;
            }
        }
        assert!(runs > 12, "{runs}");
        legacy.db.run("drop schema test cascade").await;
        assert_eq!(legacy.schema().await, whole.schema().await);
    }
}

#[tokio::test]
async fn it_gives_way_to_a_long_transaction_and_rebuilds_a_cancelled_index() {
    let legacy = Legacy::new(SHOP).await;
    let (db, script) = (&legacy.db, legacy.script().await);
    let (reader, writer) = (db.client("postgres").await, db.client("postgres").await);
    reader.run("begin; table sessions").await;
    writer.run("begin; update users set email = email").await;
    let mut command = tokio::process::Command::from(legacy.psql("migrator", &script));
    let mut psql = command.kill_on_drop(true).stderr(Stdio::null()).spawn().unwrap();
    let waiting = |query: &str| {
        format!(
            "from pg_stat_activity where datname = current_database() and wait_event_type = 'Lock' and query like '{query}%'"
        )
    };
    let waits = async |query| db.value(&format!("select count(*) {}", waiting(query))).await == "1";
    eventually("it waits to add a column", async || waits("CALL pg_temp.add_column").await).await;
    db.run("update sessions set user_id = user_id").await;
    reader.run("commit").await;

    eventually("it waits to build an index", async || waits("CREATE UNIQUE INDEX CONC").await).await;
    db.run(&format!("select pg_terminate_backend(pid) {}", waiting("CREATE"))).await;
    assert!(!psql.wait().await.unwrap().success());
    writer.run("commit").await;
    assert_eq!(db.value("select count(*) from pg_index where not indisvalid").await, "1");
    legacy.adopt().await;
    legacy.has_no_leftovers().await;
}
