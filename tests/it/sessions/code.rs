//! What functions, triggers, views and migrations do, which no statement's text shows.

use super::COUNT;
use crate::support::message::*;
use crate::support::*;

const TENANT: &str = "nullif(current_setting('app.tenant_id', true), '')::bigint";

pub(super) async fn serving(ddl: &str, size: usize) -> (Database, Pooler) {
    let db = Database::new().await;
    db.run(ddl).await;
    let pooler = Setup::new(&db).size(size).start().await;
    (db, pooler)
}

async fn run_prepared(wire: &mut Wire, sql: &str) -> Rows {
    wire.exchange(&[close_statement("s"), parse("s", sql), bind("", "s", &[]), execute("", 0), sync()])
        .await
        .rows()
}

#[tokio::test]
async fn settings_that_code_makes_follow_their_client_and_no_other() {
    let ddl = "create function login(int) returns text language sql as $$ select set_config('app.user_id', $1::text, false) $$;
        create procedure tune() language plpgsql as $$ begin set work_mem = '9MB'; set role reporter; end $$;
        create view greeted as select login(43);
        create function on_note() returns trigger language plpgsql as $$ begin perform login(44); return new; end $$;
        create trigger on_note before insert on notes for each row execute function on_note();
        create function run(text) returns void language plpgsql as $$ begin execute $1; end $$;
        grant select on greeted to app";
    let (db, pooler) = serving(ddl, 1).await;
    let look = "select coalesce(current_setting('app.user_id', true), ''), coalesce(current_setting('app.other', true), ''), \
        current_setting('work_mem'), current_user";
    let mut neighbour = pooler.wire("alice").await;
    let untouched = neighbour.rows(look).await;
    for statement in [
        "select login(42)",
        "call tune()",
        "table greeted",
        "insert into notes values (1)",
        "do $$ begin perform set_config('app.other', '45', false); end $$",
        "select conceal(reverse('set app.user_id = 46'))",
        "select run('set app.other = 47')",
        "begin; select login(48); rollback",
    ] {
        let (mut private, mut alice) = (db.private("1").await, pooler.wire("alice").await);
        assert_eq!(alice.rows(statement).await, private.rows(statement).await);
        assert_eq!(neighbour.rows(look).await, untouched, "{statement}");
        assert_eq!(alice.rows(look).await, private.rows(look).await, "{statement}");
    }
}

#[tokio::test]
async fn what_code_leaves_that_cannot_follow_pins() {
    let ddl = "create function claim() returns bool language sql as 'select pg_try_advisory_lock(7)';
        create function stage() returns bool language plpgsql as $$ begin create temp table t (); return true; end $$;
        create function elevate() returns bool security definer language sql
            as $$ select set_config('session_replication_role', 'replica', false) <> '' $$";
    let (_db, pooler) = serving(ddl, 2).await;
    let computed = r#"select set_config(key, value, false) <> '' from json_each_text('{"app.x": "1"}')"#;
    for (take, has_it, free) in [
        (
            "select claim()",
            "select count(*) = 1 from pg_locks where pid = pg_backend_pid() and objid = 7",
            "select pg_advisory_unlock(7)",
        ),
        ("select stage()", "select to_regclass('t') is not null", "drop table t"),
        ("select elevate()", "select current_setting('session_replication_role') = 'replica'", "discard all"),
        (computed, "select coalesce(current_setting('app.x', true), '') = '1'", "reset all"),
    ] {
        let (mut web, mut first, mut second) =
            (pooler.wire("web").await, pooler.wire("bob").await, pooler.wire("bob").await);
        web.rows("set app.tenant_id = 2").await;
        assert_eq!(web.value(take).await, "t");
        assert_eq!(first.value(&format!("begin; {has_it}")).await, "f", "{take}");
        assert_eq!(web.value(has_it).await, "t", "{take}");
        web.rows(free).await;
        assert_eq!(second.value(has_it).await, "f", "{take}");
    }
    let mut web = pooler.wire("web").await;
    web.rows(computed).await;
    assert_eq!(web.value("set local app.tenant_id = 1; show app.x").await, "1");
}

#[tokio::test]
async fn a_foreign_connection_stays_with_its_client_and_reaches_no_other() {
    let (db, pooler) = serving("create extension dblink", 2).await;
    let (mut alice, mut web) = (pooler.wire("alice").await, pooler.wire("web").await);
    let (connect, list) =
        (format!("select dblink_connect('aside', '{}')", db.url("app")), "select dblink_get_connections()");
    alice.rows(&connect).await;
    assert_eq!(alice.value(list).await, "{aside}");
    assert_eq!(pooler.wire("alice").await.value(list).await, "NULL");
    assert_eq!(pooler.wire("bob").await.value(list).await, "NULL");
    assert_eq!(alice.value(list).await, "{aside}");
    alice.rows("select dblink_disconnect('aside')").await;
    web.rows(&format!("set app.tenant_id = 1; {connect}")).await;
    assert_eq!(web.value(&format!("set app.tenant_id = 2; {list}")).await, "NULL");
    web.rows(&format!("set app.tenant_id = 1; {connect}; select pg_advisory_lock(1)")).await;
    assert_eq!(web.error("set app.tenant_id = 2").await.code, "42501");
}

#[tokio::test]
async fn no_plan_with_a_value_baked_in_crosses_tenants_or_clients() {
    let ddl = "create function size() returns bigint immutable language sql as 'select count(*) from orders';
        create function me() returns text immutable language plpgsql as $$ begin return current_setting('app.user_id'); end $$;
        create function wrapped() returns bigint language plpgsql as $$ begin return (select size()); end $$";
    let (_db, pooler) = serving(ddl, 1).await;
    let ask = "select size(), wrapped(), me()";
    for (user, id, expected) in [("alice", "7", "10"), ("alice", "8", "10"), ("bob", "8", "20")] {
        let mut wire = pooler.startup(user).parameter("app.user_id", id).connect().await.unwrap();
        assert_eq!(run_prepared(&mut wire, ask).await, [[expected, expected, id]]);
    }
    let mut web = pooler.startup("web").parameter("app.user_id", "9").connect().await.unwrap();
    web.exchange(&[parse("named", ask), parse("", ask), sync()]).await;
    for (name, id) in [("", "1"), ("", "2"), ("named", "1"), ("named", "2")] {
        web.exchange(&[
            close_statement("c"),
            parse("c", "select set_config('app.tenant_id', $1, true)"),
            sync(),
        ])
        .await;
        let both = [bind("", "c", &[id]), execute("", 0), bind("", name, &[]), execute("", 0), sync()];
        assert_eq!(web.exchange(&both).await.rows()[1], [format!("{id}0"), format!("{id}0"), "9".into()]);
    }
}

#[tokio::test]
async fn a_migration_through_the_pooler_is_known_when_it_is_answered() {
    let (_db, pooler) = serving("", 2).await;
    let (mut alice, mut bob) = (pooler.wire("alice").await, pooler.wire("bob").await);
    alice.rows(&format!("create function mine() returns bigint stable language plpgsql as $$ begin return {TENANT}; end $$")).await;
    alice.rows("alter function mine immutable").await;
    assert_eq!(run_prepared(&mut alice, "select mine()").await, [["1"]]);
    assert_eq!(run_prepared(&mut bob, "select mine()").await, [["2"]]);
    for (migration, is_served) in [
        ("create table t as select 1::bigint as tenant_id".to_owned(), false),
        (
            format!(
                "alter table t enable row level security, force row level security; create policy own on t using (tenant_id = {TENANT})"
            ),
            true,
        ),
        ("select conceal(reverse('alter table t no force row level security'))".to_owned(), false),
    ] {
        alice.rows(&migration).await;
        let outcome = bob
            .query("table t")
            .await
            .result()
            .map_err(|error| (error.code, error.message.contains("public.t ")));
        assert_eq!(outcome, if is_served { Ok(vec![]) } else { Err(("42501".into(), true)) }, "{migration}");
    }
}

#[tokio::test]
async fn an_exposed_table_is_refused_where_it_stands_and_the_rest_serves() {
    let ddl = "create schema other; create table other.t as select 2::bigint as tenant_id; create table t ();
        grant usage on schema other to app; grant select on t, other.t to app";
    let (db, pooler) = serving(ddl, 1).await;
    let mut alice = pooler.wire("alice").await;
    assert_eq!(alice.query(&format!("{COUNT}; table t; table other.t")).await.tags(), "TDCTCEZ");
    assert_eq!(alice.exchange(&[unnamed("table other.t", &[]), sync()]).await.error().unwrap().code, "42501");
    assert_eq!(alice.error("set local search_path = other, public; table t").await.code, "42501");
    let allowing = Setup::new(&db).database("unprotected_tables = 'allow'").start().await;
    assert_eq!(allowing.wire("alice").await.value("table other.t").await, "2");
}

#[tokio::test]
async fn a_literal_that_one_tenant_has_sent_is_not_left_for_another() {
    let (_db, pooler) = serving("", 1).await;
    let (mut alice, mut bob, mut carol) =
        (pooler.wire("alice").await, pooler.wire("bob").await, pooler.wire("carol").await);
    let (text, look) = (
        "select 'ann@acme'",
        "select count(*) from pg_prepared_statements where statement like '%ann@acme%'",
    );
    run_prepared(&mut alice, text).await;
    assert_eq!(carol.value(look).await, "0");
    run_prepared(&mut bob, text).await;
    assert_eq!(carol.value(look).await, "1");
}

#[tokio::test]
async fn no_statement_runs_after_a_change_of_tenant_that_was_not_seen() {
    let ddl = "create function set_tenant(text, bool) returns text language sql as $$ select set_config('app.tenant_id', $1, $2) $$";
    let (db, pooler) = serving(ddl, 2).await;
    let write = "insert into notes values (1)";
    for change in [
        "select set_tenant('2', false)",
        "begin; select set_tenant('2', true)",
        "begin; select set_config('app.' || 'tenant_id', '2', true)",
        "select conceal(reverse('set app.tenant_id = 2'))",
        "prepare p as select set_config('app.tenant_id', '2', false); execute p",
        "do $$ begin reset all; end $$",
    ] {
        for work in [vec![query(write)], vec![unnamed(write, &[]), sync()]] {
            let mut web = pooler.wire("web").await;
            web.rows("set app.tenant_id = 1").await;
            web.rows(change).await;
            assert_eq!(
                web.exchange(&work).await.error().map(|error| error.code),
                Some("42501".into()),
                "{change}"
            );
            web.rows("rollback").await;
            assert_eq!(web.error(COUNT).await.code, "42501", "{change}");
            assert_eq!(web.value(&format!("set app.tenant_id = 2; {COUNT}")).await, "20");
        }
    }
    let mut alice = pooler.wire("alice").await;
    assert_eq!(alice.error(&format!("select set_tenant('2', true); {write}")).await.code, "42501");
    assert_eq!(alice.rows(&format!("select set_tenant('1', true); {COUNT}")).await, [["1"], ["10"]]);
    assert_eq!(db.value("select count(*) from notes").await, "0");
}

#[tokio::test]
async fn a_departed_clients_read_is_finished_if_it_reaches_code_that_writes() {
    let ddl = "create function add_note() returns void language sql as 'insert into notes select 1 from pg_sleep(0.4)';
        create view innocent as select add_note()::text; grant select on innocent to app";
    let (db, pooler) = serving(ddl, 1).await;
    pooler.wire("alice").await.send(&[query("table innocent")]).await;
    eventually("the write is stored", async || db.value("select count(*) from notes").await == "1").await;
}

#[tokio::test]
async fn a_setting_under_a_name_that_code_puts_together_pins() {
    let ddl = "create function put(k text) returns void language plpgsql
            as $$ declare q text := 'SET app.' || k || ' = 7'; begin execute q; end $$;
        create procedure put_and_fail(k text) language plpgsql
            as $$ begin perform set_config('app.' || k, '7', false); commit; raise 'failed'; end $$";
    let (_db, pooler) = serving(ddl, 3).await;
    for statement in ["select put('u')", "call put_and_fail('u')"] {
        let (mut alice, mut bob) = (pooler.wire("alice").await, pooler.wire("bob").await);
        alice.query(statement).await;
        bob.rows("select 1").await;
        assert_eq!(alice.value("select current_setting('app.u', true)").await, "7", "{statement}");
    }
}

#[tokio::test]
async fn what_a_backend_caches_for_code_does_not_cross_tenants() {
    let ddl = "create function size() returns bigint immutable language sql as 'select count(*) from orders';
        create domain own_size as int check (value = size());
        create function day() returns text language plpgsql as $$ begin return '01/02/2020'::date::text; end $$";
    let (_db, pooler) = serving(ddl, 1).await;
    let (mut alice, mut bob) = (pooler.wire("alice").await, pooler.wire("bob").await);
    for setup in ["begin; set local datestyle = 'ISO, DMY'", "set datestyle = 'ISO, DMY'"] {
        alice.rows(setup).await;
        assert_eq!(alice.value("select day()").await, "2020-02-01");
        alice.rows("commit").await;
        assert_eq!(bob.value("select day()").await, "2020-01-02", "{setup}");
    }
    assert_eq!(alice.value("select 10::own_size").await, "10");
    assert_eq!(bob.value("select 20::own_size").await, "20");
}
