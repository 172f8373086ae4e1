//! What a session keeps, what pins it, and what the next tenant never sees.

use crate::support::message::*;
use crate::support::*;

const COUNT: &str = "select count(*) from orders";

fn concealed(sql: &str) -> String {
    format!("select conceal(reverse($hidden${sql}$hidden$))")
}

/// Every cell of the client's line in SHOW CLIENTS.
async fn shown(pooler: &Pooler, user: &str) -> Vec<String> {
    let clients = pooler.console().await.rows("show clients").await;
    clients.into_iter().find(|row| row.iter().any(|cell| cell == user)).unwrap()
}

#[tokio::test]
async fn nothing_that_a_function_leaves_reaches_the_next_tenant() {
    let db = Database::new().await;
    let pooler = Setup::new(&db).size(1).start().await;
    let (mut alice, mut bob) = (pooler.wire("alice").await, pooler.wire("bob").await);
    for (leftover, probe) in [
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
        ("deallocate all", COUNT),
        ("set default_transaction_read_only = on", "show transaction_read_only"),
    ] {
        alice.rows(&concealed(leftover)).await;
        let outcome = |replies: Replies| replies.result().map_err(|error| error.code);
        assert_eq!(
            outcome(bob.query(probe).await),
            outcome(db.private("2").await.query(probe).await),
            "{leftover}"
        );
    }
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
    alice.rows(&concealed(forge)).await;
    assert_eq!(bob.exchange(&[bind("", "count", &[]), execute("", 0), sync()]).await.rows(), [["20"]]);
    assert_eq!(db.value("select count(*) from notes").await, "0");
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
async fn lastval_is_the_clients_own_or_an_error() {
    let pooler = Setup::new(&Database::new().await).size(1).start().await;
    let (mut first, mut second) = (pooler.wire("alice").await, pooler.wire("alice").await);
    for _ in 0..2 {
        first.rows("select nextval('tickets')").await;
        let own = second.value("select nextval('tickets')").await;
        assert_eq!(second.value("select lastval()").await, own);
        assert_eq!(first.error("select lastval()").await.code, "55000");
    }
}

#[tokio::test]
async fn a_seed_does_not_fix_the_next_tenants_random_numbers() {
    let pooler = Setup::new(&Database::new().await).size(1).start().await;
    let (mut alice, mut bob) = (pooler.wire("alice").await, pooler.wire("bob").await);
    let predicted = alice.rows("select setseed(0.5); select random(); select setseed(0.5)").await.remove(1);
    assert_ne!(bob.rows("select random()").await[0], predicted);
}

#[tokio::test]
async fn what_is_pipelined_behind_a_refused_begin_does_not_commit() {
    let db = Database::new().await;
    let pooler = Setup::new(&db).tier("max_connections = 1").start().await;
    let (mut holder, mut alice) = (pooler.wire("alice").await, pooler.wire("alice").await);
    holder.rows("begin").await;
    alice.send(&[query("begin"), unnamed("insert into notes values (1)", &[]), sync()]).await;
    eventually("the BEGIN waits", async || {
        pooler.console().await.query("show pools").await.column("cl_waiting").contains(&"1".into())
    })
    .await;
    alice.cancel().await;
    holder.rows("commit").await;
    assert_eq!(alice.ready().await.error().unwrap().code, "57014");
    assert_eq!(alice.ready().await.error().unwrap().code, "25P02");
    alice.rows("rollback").await;
    assert_eq!(alice.value("select count(*) from notes").await, "0");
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
async fn a_sync_behind_bad_copy_data_is_answered() {
    let pooler = Setup::new(&Database::new().await).start().await;
    let copy = [unnamed("copy notes (n) from stdin", &[]), sync(), copy_data("x\n"), sync()];
    assert_eq!(pooler.wire("alice").await.exchange(&copy).await.tags(), "12GEZ");
}

#[tokio::test]
async fn a_sync_is_answered_if_its_copy_fails_before_reading_and_not_if_it_is_cancelled() {
    let db = Database::new().await;
    db.run(
        "create function refuse() returns trigger language plpgsql as $$ begin perform pg_sleep(0.1); raise 'no'; end $$;
         create table closed (n int); grant all on closed to app;
         create trigger refuse before insert on closed execute function refuse()",
    )
    .await;
    let pooler = Setup::new(&db).start().await;
    for mut wire in [db.private("1").await, pooler.wire("alice").await] {
        assert_eq!(wire.exchange(&[unnamed("copy closed from stdin", &[]), sync()]).await.tags(), "12GEZ");
        wire.send(&[unnamed("copy notes (n) from stdin", &[]), sync(), copy_data("1\n"), sync()]).await;
        wire.until('G').await;
        let waits = "query like 'copy notes%' and state = 'active' and wait_event = 'ClientRead'";
        eventually("the COPY waits", async || db.backends(waits).await == 1).await;
        wire.cancel().await;
        assert_eq!(wire.exchange(&[copy_done(), sync()]).await.tags(), "EZ");
        assert_eq!(wire.value(COUNT).await, "10");
    }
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

#[tokio::test]
async fn state_that_cannot_move_pins_until_it_is_gone() {
    let pooler = Setup::new(&Database::new().await).size(1).start().await;
    let (mut alice, mut bob) = (pooler.wire("alice").await, pooler.wire("bob").await);
    for (take, reason, free) in [
        ("create temp table t (n int)", "temporary table", "drop table t"),
        ("create table pg_temp.t (n int)", "temporary table", "discard temp"),
        ("declare c cursor with hold for select 1", "held cursor", "close c"),
        ("select pg_advisory_lock(7)", "advisory lock", "select pg_advisory_unlock(7)"),
        ("prepare p as select 1", "SQL PREPARE", "deallocate p"),
        ("listen news", "LISTEN", "unlisten news"),
        ("do $$ begin perform pg_advisory_lock(7); end $$", "advisory lock", "discard all"),
    ] {
        alice.rows(take).await;
        assert!(shown(&pooler, "alice").await.iter().any(|cell| cell.contains(reason)), "{take}");
        alice.rows(free).await;
        assert_eq!(bob.value(COUNT).await, "20", "{free}");
    }
}

#[tokio::test]
async fn too_many_settings_pin_until_they_are_reset() {
    let pooler = Setup::new(&Database::new().await).size(1).start().await;
    let (mut alice, mut bob) = (pooler.wire("alice").await, pooler.wire("bob").await);
    let many = |count| (0..count).map(|n| format!("set my.s{n} = 'x';")).collect::<String>();
    let long = |bytes| format!("select set_config('my.s7', repeat('x', {bytes}), false) is null");
    for (take, length, free) in [
        (many(300), "1", "reset all"),
        (many(5000), "1", "reset all"),
        (long(70_000), "70000", "reset my.s7"),
        (long(2_000_000), "2000000", "set my.s7 = ''"),
    ] {
        for statement in [&take, "begin; reset all; rollback", "set work_mem = '7MB'", "select 1"] {
            alice.rows(statement).await;
        }
        assert!(shown(&pooler, "alice").await.iter().any(|cell| cell.contains("too many settings")));
        assert_eq!(alice.value("select length(current_setting('my.s7'))").await, length);
        alice.rows(&format!("{free}; set my.kept = 'yes'")).await;
        assert_eq!(bob.value("select current_setting('my.s7') || current_setting('my.kept')").await, "");
        assert_eq!(alice.value("select current_setting('my.s7') || current_setting('my.kept')").await, "yes");
    }
}

#[tokio::test]
async fn an_idle_listener_is_notified_and_its_lock_goes_with_it() {
    let db = Database::new().await;
    let pooler = Setup::new(&db).start().await;
    let mut alice = pooler.wire("alice").await;
    alice.rows("listen news; select pg_advisory_lock(7)").await;
    db.run("notify news, 'hello'").await;
    assert!(alice.read().await.body.ends_with(b"news\0hello\0"));
    drop(alice);
    eventually("the lock is free", async || db.value("select pg_try_advisory_xact_lock(7)").await == "t")
        .await;
}

#[tokio::test]
async fn a_tier_can_forbid_pinning() {
    let pooler =
        Setup::new(&Database::new().await).size(1).tier("max_connections = 1\npinning = false").start().await;
    let (mut alice, mut bob) = (pooler.wire("alice").await, pooler.wire("bob").await);
    assert_eq!(alice.error("listen news").await.code, "0A000");
    alice.rows("create temp table t (n int) on commit drop").await;
    assert_eq!(alice.query("do $$ begin perform pg_advisory_lock(7); end $$").await.tags(), "CNZ");
    assert_eq!(bob.value("select pg_try_advisory_xact_lock(7)").await, "t");
}

#[tokio::test]
async fn a_client_that_prepares_and_goes_quiet_frees_its_server() {
    let pooler = Setup::new(&Database::new().await).size(1).start().await;
    let (mut alice, mut bob) = (pooler.wire("alice").await, pooler.wire("bob").await);
    alice.send(&[parse("", COUNT), describe_statement(""), flush()]).await;
    alice.until('T').await;
    assert_eq!(bob.value(COUNT).await, "20");
    let replies = alice.exchange(&[bind("", "", &[]), execute("", 0), sync()]).await;
    assert_eq!((replies.tags().as_str(), replies.rows()[0][0].as_str()), ("2DCZ", "10"));
}

#[tokio::test]
async fn session_pooling_keeps_the_server_and_resets_it_afterwards() {
    let pooler = Setup::new(&Database::new().await).size(1).database("pool_mode = \"session\"").start().await;
    let (mut alice, mut bob) = (pooler.wire("alice").await, pooler.wire("bob").await);
    alice.rows("select nextval('tickets')").await;
    bob.send(&[query("select lastval()")]).await;
    assert_eq!(alice.rows("select lastval(), count(*) from orders").await, [["1", "10"]]);
    drop(alice);
    assert_eq!(bob.ready().await.error().unwrap().code, "55000");
}

#[tokio::test]
async fn startup_settings_are_spelt_by_the_server_and_bad_ones_fail_the_login() {
    let pooler = Setup::new(&Database::new().await).start().await;
    let german = pooler.startup("alice").parameter("DateStyle", "german").connect().await.unwrap();
    assert_eq!(german.parameters["DateStyle"], "German, DMY");
    let refusal = pooler.startup("alice").parameter("work_mem", "lots").connect().await.err().unwrap();
    assert_eq!((refusal.code.as_str(), refusal.message.contains("work_mem")), ("22023", true));
}

#[tokio::test]
async fn a_server_keeps_a_bounded_number_of_statements() {
    let pooler = Setup::new(&Database::new().await).size(1).top("max_prepared_statements = 3").start().await;
    let mut alice = pooler.wire("alice").await;
    let names: Vec<String> = (0..10).map(|n| n.to_string()).collect();
    let mut batch: Vec<_> = names.iter().map(|n| parse(n, &format!("select {n} as mine"))).collect();
    batch.extend(names.iter().flat_map(|n| [bind("", n, &[]), execute("", 0)]).chain([sync()]));
    assert_eq!(alice.exchange(&batch).await.rows().concat(), names);
    assert_eq!(
        alice.value("select count(*) from pg_prepared_statements where statement like '% as mine'").await,
        "3"
    );
}

#[tokio::test]
async fn a_half_sent_batch_is_never_committed_but_a_whole_one_is() {
    let db = Database::new().await;
    let pooler = Setup::new(&db).size(1).start().await;
    let mut half = pooler.wire("alice").await;
    half.send(&[unnamed("insert into notes values (1)", &[]), flush()]).await;
    half.until('C').await;
    drop(half);
    assert_eq!(pooler.wire("bob").await.value("select count(*) from notes").await, "0");
    let mut whole = pooler.wire("alice").await;
    whole.send(&[query("insert into notes values (2)"), terminate()]).await;
    whole.until_closed().await;
    assert_eq!(db.rows("select n from notes").await, [["2"]]);
}

#[tokio::test]
async fn a_malformed_or_oversized_message_closes_only_its_connection() {
    let pooler = Setup::new(&Database::new().await).size(1).top("max_query_size = \"1MiB\"").start().await;
    let mut bob = pooler.wire("bob").await;
    for bytes in [
        &b"Q\0\0\0\x03"[..],
        b"Q\0\x20\0\0",
        b"?\0\0\0\x04",
        b"P\0\0\0\x06a\0",
        b"S\x7f\0\0\0",
        b"D\0\0\0\x06X\0",
    ] {
        let mut alice = pooler.wire("alice").await;
        alice.rows("begin").await;
        alice.send_bytes(bytes).await;
        assert_eq!(alice.until_closed().await.error().unwrap().code, "08P01", "{bytes:?}");
        assert_eq!(bob.value(COUNT).await, "20");
    }
}

#[tokio::test]
async fn a_client_cannot_lift_its_tiers_timeouts() {
    let db = Database::new().await;
    let pooler = Setup::new(&db).tier("max_connections = 2\nstatement_timeout = \"2s\"").start().await;
    let mut alice = pooler.wire("alice").await;
    let error = alice.error("set statement_timeout = 0; select pg_sleep(50)").await;
    assert_eq!((error.code.as_str(), error.message.contains("statement_timeout of 2s")), ("57014", true));
    assert_eq!(alice.value(COUNT).await, "10");
    let stubborn = "do $$ begin loop begin perform pg_sleep(50); exception when query_canceled then end; end loop; end $$";
    alice.send(&[query(stubborn)]).await;
    assert_eq!(alice.until_closed().await.error().unwrap().severity, "FATAL");
    eventually("the backend is gone", async || db.backends("state = 'active'").await == 0).await;
}

#[tokio::test]
async fn a_transaction_that_idles_or_runs_too_long_is_rolled_back() {
    let db = Database::new().await;
    for (key, code) in [("idle_in_transaction_timeout", "25P03"), ("transaction_timeout", "25P04")] {
        let pooler =
            Setup::new(&db).size(1).tier(&format!("max_connections = 1\n{key} = \"2s\"")).start().await;
        let mut alice = pooler.wire("alice").await;
        alice.rows("begin; insert into notes values (1)").await;
        assert_eq!(alice.until_closed().await.error().unwrap().code, code);
        assert_eq!(pooler.wire("bob").await.value("select count(*) from notes").await, "0");
    }
}

#[tokio::test]
async fn a_tenant_reads_its_own_limits_and_preparing_costs_it_nothing() {
    let tier = "max_connections = 2\nrate = \"1/min\"\nburst = 10";
    let pooler = Setup::new(&Database::new().await).tier(tier).start().await;
    let mut alice = pooler.wire("alice").await;
    alice
        .exchange(&[parse("left", "select current_setting('landlord.limits')::json ->> 'remaining'"), sync()])
        .await;
    let limits: serde_json::Value = serde_json::from_str(&alice.value("show landlord.limits").await).unwrap();
    assert_eq!((limits["max_connections"].as_u64(), limits["remaining"].as_u64()), (Some(2), Some(10)));
    assert_eq!(alice.exchange(&[bind("", "left", &[]), execute("", 0), sync()]).await.rows(), [["9"]]);
}

#[tokio::test]
async fn the_slow_query_log_names_the_tenant_and_no_value() {
    let pooler = Setup::new(&Database::new().await).top("slow_query = \"50ms\"").start().await;
    let slow = unnamed("select pg_sleep(0.1), 'inline-secret', $1::text", &["bound-secret"]);
    pooler.wire("alice").await.exchange(&[slow, sync()]).await;
    pooler.logged("select pg_sleep(?), ?, $1::text").await;
    assert!(pooler.log().contains("acme") && !pooler.log().contains("-secret"));
}
