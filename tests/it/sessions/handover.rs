//! The cheaper forms of a handover keep tenants apart as the full one does.

use super::COUNT;
use crate::support::message::*;
use crate::support::*;

const CHOOSE: &str = "select set_config('app.tenant_id', $1, true)";

async fn count(client: &mut Wire) -> String {
    client.exchange(&[unnamed(COUNT, &[]), sync()]).await.rows().remove(0).remove(0)
}

#[tokio::test]
async fn a_transaction_that_fails_does_not_bring_back_the_tenant_before() {
    let db = Database::new().await;
    db.run(
        "create table pairs (n int unique deferrable initially deferred); grant all on pairs to app;
         create function claim() returns int language plpgsql as 'begin perform pg_advisory_lock(7); return 1 / 0; end'",
    )
    .await;
    let pooler = Setup::new(&db).size(1).sealed().await.start().await;
    let (mut alice, mut carol) = (pooler.wire("alice").await, pooler.wire("carol").await);
    for failure in ["select 1 / 0", "select nothing", "insert into pairs values (1), (1)", "select claim()"] {
        assert_eq!(count(&mut carol).await, "30");
        assert!(alice.exchange(&[unnamed(failure, &[]), sync()]).await.error().is_some(), "{failure}");
        // Nothing can be put ahead of a statement that follows a rollback in one Query.
        alice.error("begin; select 1 / 0").await;
        assert_eq!(alice.value(&format!("rollback; {COUNT}")).await, "10", "{failure}");
    }
    assert_eq!(alice.value("select pg_advisory_unlock(7)").await, "t");
}

#[tokio::test]
async fn a_choice_that_is_answered_for_the_server_ends_with_its_transaction() {
    let pooler = Setup::new(&Database::new().await).size(1).start().await;
    let mut web = pooler.wire("web").await;
    let current = "select current_setting('app.tenant_id')";
    for session in ["", "2"] {
        web.rows(&format!("set app.tenant_id = '{session}'")).await;
        let replies = web.exchange(&[unnamed(CHOOSE, &["1"]), unnamed(COUNT, &[]), sync()]).await;
        assert_eq!(replies.rows(), [["1"], ["10"]]);
        assert_eq!(web.value(current).await, session);
        let rows = web.rows(&format!("select set_config('app.tenant_id', '1', true); {COUNT}")).await;
        assert_eq!(rows, [["1"], ["10"]]);
        assert_eq!(web.value(current).await, session);
    }
    let foreign = web.exchange(&[unnamed(CHOOSE, &["3"]), unnamed(COUNT, &[]), sync()]).await;
    assert_eq!(foreign.tags(), "EZ");
}

#[tokio::test]
async fn a_block_takes_no_server_for_its_user_and_its_tenant() {
    let pooler = Setup::new(&Database::new().await).size(1).start().await;
    let (mut holder, mut web) = (pooler.wire("carol").await, pooler.wire("web").await);
    holder.rows("begin; select 1").await;
    web.exchange(&[parse("choose", CHOOSE), describe_statement("choose"), sync()]).await;
    web.rows("begin").await;
    assert_eq!(web.value("select set_config('app.user_id', '7', true)").await, "7");
    assert_eq!(web.exchange(&[bind("", "choose", &["2"]), execute("", 0), sync()]).await.rows(), [["2"]]);
    holder.rows("commit").await;
    assert_eq!(web.rows("select current_setting('app.user_id'), count(*) from orders").await, [["7", "20"]]);
    assert_eq!(web.error("select set_config('app.tenant_id', '1', true)").await.code, "42501");
    web.rows("rollback").await;
    web.rows("begin").await;
    assert_eq!(web.error("select set_config('app.tenant_id', '3', true)").await.code, "42501");
}

#[tokio::test]
async fn statements_that_differ_only_in_a_constant_are_each_judged_by_it() {
    let db = Database::new().await;
    db.run("create table bare (tenant_id int); grant all on bare to app").await;
    let pooler = Setup::new(&db).start().await;
    let mut alice = pooler.wire("alice").await;
    let as_xml = |table| format!("select table_to_xml('{table}', true, true, '')");
    alice.rows(&as_xml("orders")).await;
    assert_eq!(alice.error(&as_xml("bare")).await.code, "42501");
}

#[tokio::test]
async fn a_health_check_and_preparing_a_choice_do_not_queue_behind_work_with_no_tenant() {
    let pooler =
        Setup::new(&Database::new().await).size(4).database("no_tenant_connections = 1").start().await;
    let (mut holder, mut web) = (pooler.wire("web").await, pooler.wire("web").await);
    holder.rows("begin; select now()").await;
    assert_eq!(web.value("select 1 + 1 as result").await, "2");
    assert_eq!(web.exchange(&[unnamed("select 1", &[]), sync()]).await.rows(), [["1"]]);
    web.rows("begin").await;
    let choose = parse("choose", "select set_config('app.tenant_id', $1::bigint::text, true)");
    assert_eq!(web.exchange(&[choose, describe_statement("choose"), sync()]).await.tags(), "1tTZ");
}

#[tokio::test]
async fn clearing_the_tenant_is_as_reset() {
    let pooler = Setup::new(&Database::new().await).size(1).sealed().await.start().await;
    let (mut alice, mut web) = (pooler.wire("alice").await, pooler.wire("web").await);
    for clear in [
        "set app.tenant_id = ''",
        "select set_config('app.tenant_id', '', false)",
        "select set_config('app.tenant_id', null, false)",
    ] {
        assert_eq!(alice.rows(&format!("{clear}; {COUNT}")).await.pop().unwrap(), ["10"]);
        assert_eq!(count(&mut alice).await, "10");
        alice.rows("begin").await;
        alice.exchange(&[unnamed(clear, &[]), sync()]).await.rows();
        assert_eq!(count(&mut alice).await, "10");
        assert_eq!(alice.value(&format!("commit; {COUNT}")).await, "10");
        web.rows("set app.tenant_id = 1").await;
        web.rows(clear).await;
        assert_eq!(web.error(COUNT).await.code, "42501");
    }
}
