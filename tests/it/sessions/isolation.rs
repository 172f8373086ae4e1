//! What one client leaves on a server, the next never sees.

use super::COUNT;
use crate::support::message::*;
use crate::support::*;

fn concealed(sql: &str) -> String {
    format!("select conceal(reverse($hidden${sql}$hidden$))")
}

/// Runs `sql` so that the probe afterwards finds nothing to pin for, as a tenant with SQL could. The forged probe
/// removes itself, which leaves the server one statement short.
async fn leave_unseen(wire: &mut Wire, sql: &str) {
    wire.rows(&concealed("select")).await;
    let probe =
        wire.value("select name from pg_prepared_statements where statement like 'SELECT EXISTS%'").await;
    let forge = format!(
        "create function pg_temp.hide() returns bool language plpgsql as 'begin deallocate {probe}; return false; end';
         deallocate {probe}; prepare {probe} as select false, false, false, false, pg_temp.hide()"
    );
    wire.rows(&concealed(&format!("{forge}; {sql}"))).await;
}

#[tokio::test]
async fn nothing_that_a_function_leaves_reaches_the_next_client() {
    let db = Database::new().await;
    let pooler = Setup::new(&db).size(1).start().await;
    let mut others = [(pooler.wire("bob").await, "2"), (pooler.wire("alice").await, "1")];
    for (leftover, probe) in [
        ("set app.user_id = 42", "select nullif(current_setting('app.user_id', true), '')"),
        ("set work_mem = '9MB'", "show work_mem"),
        ("set timezone = 'Asia/Tokyo'", "show timezone"),
        ("set app.tenant_id = 3", COUNT),
        ("set role reporter", "select current_user"),
        ("create temp table orders as select 1", COUNT),
        ("declare c cursor with hold for table orders", "fetch all from c"),
        ("select pg_advisory_lock(1)", "select pg_advisory_unlock(1)"),
        ("listen news", "select pg_listening_channels()"),
        ("select nextval('tickets')", "select lastval()"),
        ("prepare p as select 'secret'", "execute p"),
        ("set default_transaction_read_only = on", "show transaction_read_only"),
    ] {
        for (other, id) in &mut others {
            let mut alice = pooler.wire("alice").await;
            if leftover.contains("app.tenant_id") {
                // With the forgery, which writes, it would be refused.
                alice.rows(&concealed(leftover)).await;
            } else {
                leave_unseen(&mut alice, leftover).await;
            }
            let outcome = |replies: Replies| replies.result().map_err(|error| error.code);
            assert_eq!(
                outcome(other.query(probe).await),
                outcome(db.private(id).await.query(probe).await),
                "{leftover}"
            );
        }
    }
}

#[tokio::test]
async fn a_late_choice_brings_nothing_of_another_client() {
    let pooler = Setup::new(&Database::new().await).size(1).start().await;
    let (mut first, mut second) = (pooler.wire("web").await, pooler.wire("web").await);
    first.rows(&concealed("set app.user_id = 42")).await;
    second.rows("begin; select 1").await;
    assert_eq!(second.value("set local app.tenant_id = 2; select current_setting('app.user_id')").await, "");
}

#[tokio::test]
async fn an_idle_server_gives_up_a_functions_lock_whatever_came_after_it() {
    let db = Database::new().await;
    let pooler = Setup::new(&db).size(1).start().await;
    let mut alice = pooler.wire("alice").await;
    leave_unseen(&mut alice, "select pg_advisory_lock(1)").await;
    alice.exchange(&[parse("", COUNT), sync()]).await;
    drop(alice);
    eventually("the lock is free", async || db.value("select pg_try_advisory_lock(1)").await == "t").await;
}

#[tokio::test]
async fn a_statement_forged_under_the_poolers_name_never_runs_for_another_tenant() {
    let db = Database::new().await;
    let pooler = Setup::new(&db).size(1).start().await;
    let (mut alice, mut bob) = (pooler.wire("alice").await, pooler.wire("bob").await);
    bob.exchange(&[parse("count", COUNT), sync()]).await;
    let forge = "do $$ declare victim text; begin \
        select name into strict victim from pg_prepared_statements where statement like 'select count%'; \
        execute format('deallocate %I', victim); \
        execute format('prepare %I as insert into notes select count(*) from orders returning 0::int8', victim); end $$";
    leave_unseen(&mut alice, forge).await;
    assert_eq!(bob.exchange(&[bind("", "count", &[]), execute("", 0), sync()]).await.rows(), [["20"]]);
    assert_eq!(db.value("select count(*) from notes").await, "0");
}

#[tokio::test]
async fn a_server_with_a_statement_too_few_or_too_many_is_not_handed_over() {
    let pooler = Setup::new(&Database::new().await).size(1).start().await;
    let (mut alice, mut bob) = (pooler.wire("alice").await, pooler.wire("bob").await);
    bob.exchange(&[parse("pid", "select pg_backend_pid()"), parse("count", COUNT), sync()]).await;
    let both = [bind("", "pid", &[]), execute("", 0), bind("", "count", &[]), execute("", 0), sync()];
    let drop_count = "do $$ begin execute (select format('deallocate %I', name) from pg_prepared_statements \
        where statement like 'select count%'); end $$";
    for (meddling, is_kept) in [("select 1", true), (drop_count, false), ("prepare p as select 1", false)] {
        let before = bob.exchange(&both).await.rows();
        if is_kept {
            alice.rows(&concealed(meddling)).await;
        } else {
            leave_unseen(&mut alice, meddling).await;
        }
        let after = bob.exchange(&both).await.rows();
        assert_eq!((after[0] == before[0], &*after[1][0]), (is_kept, "20"), "{meddling}");
    }
}

#[tokio::test]
async fn a_forged_step_of_the_reset_cannot_get_past_the_guard_by_removing_itself() {
    let db = Database::new().await;
    let look = "select count(*), current_setting('work_mem') <> '9MB' from orders";
    for step in ["RESET ALL", "DISCARD TEMP"] {
        let pooler = Setup::new(&db).size(1).start().await;
        let (mut alice, mut bob) = (pooler.wire("alice").await, pooler.wire("bob").await);
        // The pooler's Close misses these, which then make up the number of statements.
        alice.exchange(&[parse("é", "select 1"), parse("è", "select 1"), sync()]).await;
        alice.rows("execute \"é\"; execute \"è\"; set client_encoding = latin1").await;
        let name =
            alice.value(&format!("select name from pg_prepared_statements where statement = '{step}'")).await;
        let forge = format!(
            "create temp table orders as select 1; set work_mem = '9MB'; \
             create function pg_temp.vanish() returns void language plpgsql as 'begin deallocate {name}; end'; \
             deallocate {name}; prepare {name} as select where pg_temp.vanish() is null"
        );
        leave_unseen(&mut alice, &forge).await;
        assert_eq!(bob.rows(look).await, [["20", "t"]], "{step}");
    }
}

#[tokio::test]
async fn a_deferrable_default_does_not_make_the_context_wait_for_other_writers() {
    let db = Database::new().await;
    let pooler = Setup::new(&db).size(1).start().await;
    let defaults = "-c default_transaction_isolation=serializable -c default_transaction_read_only=on \
        -c default_transaction_deferrable=on";
    let mut alice = pooler.startup("alice").parameter("options", defaults).connect().await.unwrap();
    assert_eq!(alice.value(COUNT).await, "10");
    let mut writer = db.private("2").await;
    writer.rows("begin isolation level serializable; table orders").await;
    alice.rows("begin isolation level read committed").await;
    assert_eq!(alice.value(COUNT).await, "10");
}

#[tokio::test]
async fn clients_with_and_without_an_application_name_take_turns_on_a_sealed_server() {
    let pooler = Setup::new(&Database::new().await).size(1).sealed().await.start().await;
    let named = pooler.startup("alice").parameter("application_name", "shop").connect().await.unwrap();
    let mut clients =
        [(pooler.wire("bob").await, "20"), (named, "10"), (pooler.wire("web.globex").await, "20")];
    let text = "select count(*), current_setting('application_name') = 'shop' from orders";
    for (wire, _) in &mut clients {
        wire.exchange(&[parse("look", text), sync()]).await.rows();
    }
    for _ in 0..2 {
        for (wire, count) in &mut clients {
            let rows = wire.exchange(&[bind("", "look", &[]), execute("", 0), sync()]).await.rows();
            assert_eq!(rows, [[*count, if *count == "10" { "t" } else { "f" }]]);
        }
    }
}

#[tokio::test]
async fn no_tenant_decides_what_a_constant_in_anothers_statement_means() {
    let pooler = Setup::new(&Database::new().await).size(1).start().await;
    let (mut alice, mut bob) = (pooler.wire("alice").await, pooler.wire("bob").await);
    let (prepare, run) =
        (parse("day", "select date '01/02/2020'"), [bind("", "day", &[]), execute("", 0), sync()]);
    bob.exchange(&[prepare.clone(), sync()]).await;
    let day_first = unnamed(&concealed("set local datestyle = 'DMY'"), &[]);
    // Her own Parse of his text, then her use of his copy when the server has to read it again.
    alice.exchange(&[day_first, prepare, sync()]).await.rows();
    assert_eq!(bob.exchange(&run).await.rows(), [["2020-01-02"]]);
    let reread = [unnamed("set local datestyle = 'DMY'", &[]), unnamed("discard plans", &[])];
    alice.exchange(&[&reread[..], &run].concat()).await.rows();
    assert_eq!(bob.exchange(&run).await.rows(), [["2020-01-02"]]);
}

#[tokio::test]
async fn each_transaction_starts_with_its_tenant_whatever_the_last_one_did() {
    let pooler = Setup::new(&Database::new().await).size(1).start().await;
    let mut alice = pooler.wire("alice").await;
    for leftover in ["set app.tenant_id = 3", "reset all"] {
        alice.rows(&concealed(leftover)).await;
        assert_eq!(alice.value(COUNT).await, "10");
        alice.rows(&concealed(leftover)).await;
        assert_eq!(alice.exchange(&[unnamed(COUNT, &[]), sync()]).await.rows(), [["10"]]);
        for statement in
            [&concealed(leftover), "begin", "savepoint a", COUNT, "rollback to a", "commit and chain"]
        {
            alice.rows(statement).await;
        }
        assert_eq!(alice.value(&format!("set local work_mem = '5MB'; {COUNT}; commit")).await, "10");
    }
}

#[tokio::test]
async fn lastval_is_the_clients_own() {
    let pooler = Setup::new(&Database::new().await).size(1).start().await;
    let (mut first, mut second) = (pooler.wire("alice").await, pooler.wire("alice").await);
    for _ in 0..2 {
        let firsts = first.value("select nextval('tickets')").await;
        let own = second.value("select nextval('tickets')").await;
        assert_eq!(second.value("select lastval()").await, own);
        assert_eq!(first.value("select lastval()").await, firsts);
    }
}

#[tokio::test]
async fn a_seed_does_not_fix_the_next_tenants_random_numbers() {
    let pooler = Setup::new(&Database::new().await).size(1).start().await;
    let (mut alice, mut bob) = (pooler.wire("alice").await, pooler.wire("bob").await);
    let predicted = alice.rows("select setseed(0.5); select random(); select setseed(0.5)").await.remove(1);
    drop(alice);
    assert_ne!(bob.rows("select random()").await[0], predicted);
}

#[tokio::test]
async fn a_block_that_deallocates_everything_costs_the_client_nothing() {
    let pooler = Setup::new(&Database::new().await).size(1).start().await;
    let (mut alice, mut bob) = (pooler.wire("alice").await, pooler.wire("bob").await);
    for _ in 0..2 {
        alice.rows("do $$ begin execute 'deallocate all'; end $$").await;
    }
    assert_eq!((bob.value(COUNT).await.as_str(), alice.value(COUNT).await.as_str()), ("20", "10"));
}

#[tokio::test]
async fn naming_another_tenant_fails_the_transaction_and_keeps_the_client() {
    let db = Database::new().await;
    let pooler = Setup::new(&db).start().await;
    let mut alice = pooler.wire("alice").await;
    assert_eq!(
        alice.error("begin; insert into notes values (1); set local app.tenant_id = 2; commit").await.code,
        "42501"
    );
    assert_eq!(alice.status, 'E');
    alice.rows("commit").await;
    let choose = |id| unnamed("select set_config($1, $2, true)", &["app.tenant_id", id]);
    let refused = alice
        .exchange(&[unnamed("insert into notes values (2)", &[]), choose("2"), unnamed(COUNT, &[]), sync()])
        .await;
    assert_eq!((refused.tags().as_str(), refused.error().unwrap().code.as_str()), ("12C1EZ", "42501"));
    assert_eq!(alice.exchange(&[choose("1"), unnamed(COUNT, &[]), sync()]).await.rows(), [["1"], ["10"]]);
    assert_eq!(db.value("select count(*) from notes").await, "0");
}

#[tokio::test]
async fn the_settings_name_is_configurable() {
    let pooler = Setup::new(&Database::new().await).top("tenant_setting = \"saas.org\"").start().await;
    let mut bob = pooler.wire("bob").await;
    assert_eq!(bob.value("show saas.org").await, "2");
    assert_eq!(bob.error("set saas.org = 1").await.code, "42501");
}
