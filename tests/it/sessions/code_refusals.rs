//! What is refused for the sake of other tenants' rows, by whichever way a statement reaches them.

use super::COUNT;
use super::code::serving;
use crate::support::message::*;

const DENIED: &str = "42501";

#[tokio::test]
async fn nothing_commits_that_code_wrote_as_another_tenant() {
    let ddl = "create procedure add_to(t text) language plpgsql as $$ begin
            perform set_config('app.tenant_id', t, true); insert into orders values (t::bigint, 99); end $$;
        create function as_two() returns setof orders language sql set app.tenant_id = '2' as 'table orders'";
    let (db, pooler) = serving(ddl, 2).await;
    for statement in [
        "call add_to('2')",
        "select * from as_two()",
        "with c as (select set_config('app.' || 'tenant_id', '2', true)) insert into orders select 2, 99 from c",
        "do $$ begin perform set_config('app.' || 'tenant_id', '2', true); insert into notes values (1); end $$",
        "select conceal(reverse('set local app.tenant_id = 2; insert into orders values (2, 99)'))",
    ] {
        let in_block = [query(&format!("begin; {statement}; commit"))];
        for messages in [&[query(statement)][..], &[unnamed(statement, &[]), sync()], &in_block] {
            for (user, choice) in [("alice", ""), ("web", ""), ("web", "set app.tenant_id = 1")] {
                let mut wire = pooler.wire(user).await;
                wire.rows(choice).await;
                let code = wire.exchange(messages).await.error().map(|error| error.code);
                assert_eq!(code.as_deref(), Some(DENIED), "{user}: {statement}");
            }
        }
    }
    assert_eq!(
        db.value("select (select count(*) from notes) + count(*) from orders where id = 99").await,
        "0"
    );
    let mut bob = pooler.wire("bob").await;
    assert_eq!(bob.query("call add_to('2')").await.tags(), "CZ");
    assert_eq!(bob.value("select count(*) from as_two()").await, "21");
}

#[tokio::test]
async fn execute_is_judged_by_the_statement_that_it_runs() {
    let (_db, pooler) = serving("create table t (tenant_id bigint); grant all on t to app", 2).await;
    for (user, text) in [("alice", "table t"), ("web", "table t"), ("web", "delete from orders")] {
        let mut wire = pooler.wire(user).await;
        wire.exchange(&[parse("parsed", text), sync()]).await;
        wire.rows(&format!("prepare made as {text}")).await;
        assert_eq!(wire.error("prepare made as select 1").await.code, "42P05");
        for statement in ["execute parsed", "execute made", &format!("prepare now as {text}; execute now")] {
            assert_eq!(wire.error(statement).await.code, DENIED, "{user}: {text}: {statement}");
        }
        let bound = wire.exchange(&[bind("", "made", &[]), execute("", 0), sync()]).await;
        assert_eq!(bound.error().unwrap().code, DENIED);
        assert_eq!(wire.value("deallocate made; prepare made as select 1; execute made").await, "1");
    }
}

#[tokio::test]
async fn an_exposure_is_found_however_the_role_or_the_path_was_set() {
    let ddl = "create schema other; create table other.u (tenant_id bigint); create table t (tenant_id bigint);
        create table reports (tenant_id bigint); alter table t owner to app; grant all on reports to reporter;
        grant usage on schema other to app; grant select on other.u to app;
        create function enter() returns void language plpgsql as $$ begin set local search_path = other; end $$";
    let (_db, pooler) = serving(ddl, 2).await;
    for (setup, statement) in [
        ("set role reporter", "reset role; table t"),
        ("set search_path = other", "reset search_path; table t"),
        ("begin; select enter()", "table u"),
        ("begin; select set_config('search_path', lower('OTHER'), true)", "table u"),
        (
            "begin; set local search_path = other; savepoint a; set local search_path = public",
            "rollback to a; table u",
        ),
        ("begin; alter table t add column n int", "table t"),
        ("create temp table t (); drop table t", "table t"),
    ] {
        let mut alice = pooler.wire("alice").await;
        alice.rows(setup).await;
        assert!(alice.error(statement).await.message.contains("has no row security"), "{setup}");
    }
}

#[tokio::test]
async fn what_a_session_has_hidden_or_mended_itself_is_served() {
    let (_db, pooler) = serving("create table t (tenant_id bigint); alter table t owner to app", 3).await;
    let mending = "begin; alter table t enable row level security, force row level security";
    for (user, setup, statement) in [
        ("alice", "create temp table t ()", "table t"),
        ("web", "create temp table orders ()", "truncate orders; table orders"),
        ("alice", mending, "table t"),
    ] {
        let mut wire = pooler.wire(user).await;
        wire.rows(setup).await;
        assert!(wire.rows(statement).await.is_empty(), "{setup}");
    }
}

#[tokio::test]
async fn no_tenant_is_served_while_the_catalogs_cannot_be_read() {
    let (db, pooler) = serving("", 1).await;
    let mut alice = pooler.wire("alice").await;
    alice.rows(COUNT).await;
    db.run("revoke select on pg_trigger from public; alter table orders disable row level security").await;
    pooler.logged("cannot read the schema").await;
    let messages = [query(COUNT)];
    let mend = async {
        tokio::time::sleep(std::time::Duration::from_millis(200)).await;
        db.run("grant select on pg_trigger to public").await;
    };
    let (reply, ()) = tokio::join!(alice.exchange(&messages), mend);
    assert_eq!(reply.error().unwrap().code, DENIED);
}
