//! The ways of choosing a tenant, and how long each lasts.

use super::{CHOOSE, COUNT};
use crate::support::message::*;
use crate::support::*;

async fn sealed() -> Pooler {
    Setup::new(&Database::new().await).size(1).sealed().await.start().await
}

fn last_value(replies: Replies) -> String {
    replies.rows().pop().unwrap().remove(0)
}

#[tokio::test]
async fn every_way_of_choosing_gets_that_tenants_rows_for_one_transaction() {
    let pooler = sealed().await;
    let mut web = pooler.wire("web").await;
    web.exchange(&[parse("choose", CHOOSE), parse("count", COUNT), sync()]).await;
    for (id, count) in [("1", "10"), ("2", "20"), ("1", "10")] {
        for opening in [
            vec!["begin".to_owned(), format!("set local app.tenant_id = '{id}'")],
            vec![format!("begin; select set_config('app.tenant_id', '{id}', true)")],
            vec![
                "begin read only".into(),
                "set local work_mem = '7MB'".into(),
                format!("SET LOCAL app.tenant_id TO {id}"),
            ],
            vec!["begin".into(), "select 'too early'".into(), format!("set local app.tenant_id = {id}")],
        ] {
            for statement in &opening {
                web.rows(statement).await;
            }
            assert_eq!(web.value(COUNT).await, count, "{opening:?}");
            web.rows("commit").await;
        }
        let named =
            [bind("", "choose", &[id]), execute("", 0), bind("", "count", &[]), execute("", 0), sync()];
        assert_eq!(last_value(web.exchange(&named).await), count);
        let batch = [
            unnamed("begin", &[]),
            unnamed(CHOOSE, &[id]),
            unnamed(COUNT, &[]),
            unnamed("commit", &[]),
            sync(),
        ];
        assert_eq!(last_value(web.exchange(&batch).await), count);
        assert_eq!(web.value("select current_setting('app.tenant_id')").await, "");
    }
}

#[tokio::test]
async fn an_id_is_read_in_the_binary_type_that_the_server_described() {
    let pooler = sealed().await;
    let mut web = pooler.wire("web").await;
    let choose = parse("", "select set_config('app.tenant_id', $1::bigint::text, true)");
    web.exchange(&[choose, describe_statement(""), sync()]).await;
    let binary =
        frame(b'B', &[&b"\0\0\0\x01\0\x01\0\x01\0\0\0\x08"[..], &2_i64.to_be_bytes(), b"\0\0"].concat());
    assert_eq!(last_value(web.exchange(&[binary, execute("", 0), unnamed(COUNT, &[]), sync()]).await), "20");
}

#[tokio::test]
async fn text_in_a_string_chooses_no_tenant_in_any_encoding() {
    let pooler = sealed().await;
    let mut web = pooler.startup("web").parameter("client_encoding", "SJIS").connect().await.unwrap();
    web.rows("set app.tenant_id = 1").await;
    // One character, whose second byte is that of a backslash, and then a quote as drivers escape it.
    let text = b"select count(*) from orders where item <> E'\x95\\''; set app.tenant_id = 2; --'\0";
    assert_eq!(web.exchange(&[frame(b'Q', text)]).await.rows(), [["10"]]);
}

#[tokio::test]
async fn without_a_tenant_a_table_of_tenants_is_refused_and_other_work_runs() {
    let pooler = Setup::new(&Database::new().await).size(1).start().await;
    let mut web = pooler.wire("web").await;
    let after_commit = format!("begin; set local app.tenant_id = 2; {COUNT}; commit; {COUNT}");
    assert_eq!(web.query(&after_commit).await.tags(), "CCTDCCEZ");
    for statement in [COUNT, "delete from orders", "insert into orders values (1, 99)"] {
        assert_eq!(web.error(statement).await.code, "42501");
    }
    assert_eq!(
        web.exchange(&[parse("count", COUNT), describe_statement("count"), sync()]).await.tags(),
        "1tTZ"
    );
    assert_eq!(web.value("select count(*) from notes").await, "0");
}

#[tokio::test]
async fn what_was_held_back_takes_effect_and_held_no_server() {
    let pooler = sealed().await;
    let mut web = pooler.wire("web").await;
    for statement in ["begin", "set transaction isolation level serializable", "set local work_mem = '7MB'"] {
        web.rows(statement).await;
    }
    web.send(&[parse("", CHOOSE), describe_statement(""), flush()]).await;
    web.until('T').await;
    assert_eq!(pooler.wire("carol").await.value(COUNT).await, "30");
    web.exchange(&[bind("", "", &["2"]), execute("", 0), sync()]).await;
    let state =
        "select current_setting('transaction_isolation'), current_setting('work_mem'), count(*) from orders";
    assert_eq!(web.rows(state).await, [["serializable", "7MB", "20"]]);
    assert_eq!(web.status, 'T');
}

#[tokio::test]
async fn a_statement_is_parsed_under_the_settings_that_were_held_back() {
    let pooler = sealed().await;
    let mut web = pooler.wire("web").await;
    for statement in ["begin isolation level repeatable read", "set local search_path = information_schema"] {
        web.rows(statement).await;
    }
    let level = "select current_setting('transaction_isolation') from schemata limit 1";
    assert_eq!(web.exchange(&[unnamed(level, &[]), sync()]).await.rows(), [["repeatable read"]]);
}

#[tokio::test]
async fn a_choice_for_the_session_lasts_until_it_is_reset_and_honours_rollback() {
    let pooler = sealed().await;
    let (mut web, mut carol) = (pooler.wire("web").await, pooler.wire("carol").await);
    for (statement, id) in [
        ("set app.tenant_id = '1'", "1"),
        ("begin; set app.tenant_id = '2'; rollback", "1"),
        ("begin; set local app.tenant_id = '2'; commit", "1"),
        ("select set_config('app.tenant_id', '2', false)", "2"),
        ("reset app.tenant_id", ""),
        ("set app.tenant_id = '1'", "1"),
        ("reset all", ""),
        ("set app.tenant_id = '2'", "2"),
        ("discard all", ""),
    ] {
        web.rows(statement).await;
        assert_eq!(carol.value(COUNT).await, "30");
        assert_eq!(web.value("select current_setting('app.tenant_id')").await, id, "{statement}");
        if !id.is_empty() {
            assert_eq!(web.value(COUNT).await, format!("{id}0"), "{statement}");
        }
    }
}

#[tokio::test]
async fn a_tenant_that_is_not_the_logins_fails_the_transaction() {
    let pooler = sealed().await;
    let mut web = pooler.wire("web").await;
    for choice in ["'3'", "'404'", "'01'", "'1' || ''"] {
        web.rows("begin").await;
        assert_eq!(
            web.error(&format!("select set_config('app.tenant_id', {choice}, true)")).await.code,
            "42501"
        );
        assert_eq!((web.error(COUNT).await.code.as_str(), web.status), ("25P02", 'E'));
        assert!(web.query("commit").await.0[0].body.starts_with(b"ROLLBACK"));
    }
    let refused = web.exchange(&[unnamed(CHOOSE, &["3"]), unnamed(COUNT, &[]), sync()]).await;
    assert_eq!((refused.tags().as_str(), web.status), ("EZ", 'I'));
}

#[tokio::test]
async fn a_transaction_has_one_tenant_but_a_batch_may_have_several() {
    let pooler = sealed().await;
    let mut web = pooler.wire("web").await;
    web.rows("begin; set local app.tenant_id = 1").await;
    assert_eq!(web.error("set local app.tenant_id = 2").await.code, "42501");
    web.rows("rollback").await;
    let transaction =
        |id| [unnamed("begin", &[]), unnamed(CHOOSE, &[id]), unnamed(COUNT, &[]), unnamed("commit", &[])];
    let batch = [&transaction("1")[..], &transaction("2"), &[sync()]].concat();
    assert_eq!(web.exchange(&batch).await.rows().concat(), ["1", "10", "2", "20"]);
    assert_eq!(pooler.wire("web.acme").await.error("set app.tenant_id = 2").await.code, "42501");
}

#[tokio::test]
async fn the_chosen_tenants_limits_apply() {
    let pooler =
        Setup::new(&Database::new().await).size(4).tier("max_connections = 1\nmax_queue = 0").start().await;
    let (mut alice, mut web) = (pooler.wire("alice").await, pooler.wire("web").await);
    alice.rows("begin; select 1").await;
    for opening in ["begin", "begin; select 'too early'"] {
        web.rows(opening).await;
        assert_eq!(web.error("set local app.tenant_id = 1").await.code, "53300");
        web.rows("rollback").await;
    }
    assert_eq!(last_value(web.query(&format!("set local app.tenant_id = 2; {COUNT}")).await), "20");
}

#[tokio::test]
async fn a_pinned_session_changes_tenant_unless_it_could_carry_rows_across() {
    let pooler = sealed().await;
    let mut web = pooler.wire("web").await;
    let as_tenant = |id, sql| format!("begin; set local app.tenant_id = {id}; {sql}; commit");
    web.rows("select pg_advisory_lock(1)").await;
    assert_eq!(web.value(&as_tenant(1, COUNT)).await, "10");
    assert_eq!(web.value(&as_tenant(2, COUNT)).await, "20");
    web.rows(&as_tenant(2, "create temp table copy as table orders")).await;
    assert_eq!(web.error(&as_tenant(1, "table copy")).await.code, "42501");
    web.rows("drop table copy").await;
    assert_eq!(web.value(&as_tenant(1, "select pg_advisory_unlock(1)")).await, "t");
}

#[tokio::test]
async fn rows_that_a_function_left_on_a_pinned_server_do_not_reach_the_next_tenant() {
    let pooler = sealed().await;
    let mut web = pooler.wire("web").await;
    web.rows("select pg_advisory_lock(1)").await;
    let shadow = "select conceal(reverse('create temp table orders as table public.orders'))";
    web.rows(&format!("begin; set local app.tenant_id = 1; {shadow}; commit")).await;
    let as_globex = format!("begin; set local app.tenant_id = 2; {COUNT}; commit");
    assert_eq!(web.error(&as_globex).await.code, "42501");
    web.rows("discard temp").await;
    assert_eq!(web.value(&as_globex).await, "20");
}

#[tokio::test]
async fn a_cleared_tenant_stays_cleared_and_a_late_choice_can_be_made_again() {
    let pooler = sealed().await;
    let mut web = pooler.wire("web").await;
    for statement in ["set app.tenant_id = 1", COUNT, "begin", "reset app.tenant_id"] {
        web.rows(statement).await;
    }
    assert_eq!(web.value("select current_setting('app.tenant_id'); commit").await, "");
    let choose = "set local app.tenant_id = 2";
    for statement in ["begin", "savepoint a", choose, "rollback to a", choose] {
        web.rows(statement).await;
    }
    assert_eq!(web.value(COUNT).await, "20");
}

#[tokio::test]
async fn a_pools_reset_query_ends_a_transaction_that_was_refused() {
    let pooler = sealed().await;
    let mut web = pooler.wire("web").await;
    web.rows("begin").await;
    assert_eq!(web.error("set local app.tenant_id = 3").await.code, "42501");
    assert_eq!(web.query("").await.tags(), "IZ");
    assert_eq!(
        (web.query("ROLLBACK; CLOSE ALL; RESET ALL").await.tags().as_str(), web.status),
        ("CCCZ", 'I')
    );
}

#[tokio::test]
async fn an_open_transaction_of_a_tenant_that_is_taken_away_can_only_roll_back() {
    let setup = Setup::new(&Database::new().await);
    let pooler = setup.start().await;
    let mut web = pooler.wire("web").await;
    web.rows("begin; set local app.tenant_id = 2; savepoint a").await;
    pooler.reload(&setup.text().replace(r#"["acme", "globex"]"#, r#"["acme"]"#)).await;
    assert_eq!(web.error(COUNT).await.code, "42501");
    assert_eq!(web.error("rollback to a").await.code, "25P02");
    web.rows("rollback").await;
    assert_eq!(web.value(&format!("set local app.tenant_id = 1; {COUNT}")).await, "10");
}
