//! After a refused choice nothing runs, least of all as the tenant before.

use super::{CHOOSE, COUNT};
use crate::support::message::*;
use crate::support::*;

/// `web`, with acme chosen. Globex has used up its rate.
async fn as_acme() -> (Pooler, Wire) {
    let text = Setup::new(&Database::new().await).text();
    let pooler =
        Pooler::start(&text.replace("[tenants.globex]\n", "[tenants.globex]\nrate = '1/h'\nburst = 1\n"))
            .await;
    pooler.wire("bob").await.rows(COUNT).await;
    let mut web = pooler.wire("web").await;
    web.rows("set app.tenant_id = 1").await;
    (pooler, web)
}

#[tokio::test]
async fn nothing_runs_until_a_choice_or_a_reset_succeeds() {
    let (_pooler, mut web) = as_acme().await;
    let choose = "select set_config($1, $2, false)";
    for refused in [
        vec![query("set app.tenant_id = 2")],
        vec![query("set app.tenant_id = 3")],
        vec![query("set app.tenant_id = 404")],
        vec![query("select set_config('app.tenant_id', lower('2'), false)")],
        vec![query("begin; set local app.tenant_id = 2")],
        vec![query("select count(*) from orders; set app.tenant_id = 404")],
        vec![unnamed(choose, &["app.tenant_id", "2"]), sync()],
        vec![unnamed(COUNT, &[]), unnamed(choose, &["app.tenant_id", "2"]), sync()],
        vec![unnamed(COUNT, &[]), unnamed(CHOOSE, &["2"]), unnamed("set app.tenant_id = 2", &[]), sync()],
    ] {
        for remedy in
            ["select", "reset app.tenant_id", "select pg_advisory_unlock_all(); reset all", "discard all"]
        {
            assert!(web.exchange(&refused).await.error().is_some(), "{refused:?}");
            for work in
                [vec![query(COUNT)], vec![unnamed(COUNT, &[]), sync()], vec![function_call(177, &["1", "2"])]]
            {
                let code = web.exchange(&work).await.error().map(|error| error.code);
                assert_eq!((code.as_deref(), web.status), (Some("42501"), 'I'), "{work:?} after {refused:?}");
            }
            if remedy != "select" {
                web.rows(remedy).await;
                assert_eq!(web.value("show app.tenant_id").await, "", "{remedy}");
            }
            web.rows("set app.tenant_id = 1").await;
            assert_eq!(web.value(COUNT).await, "10");
        }
    }
}

#[tokio::test]
async fn a_savepoint_does_not_bring_the_last_tenant_back() {
    let (_pooler, mut web) = as_acme().await;
    for (choice, afterwards) in [("set local", Ok("10")), ("set", Err("42501"))] {
        web.rows("begin; savepoint a").await;
        web.error(&format!("{choice} app.tenant_id = 2")).await;
        web.rows("rollback to a").await;
        assert_eq!(web.error(COUNT).await.code, "42501");
        web.rows("rollback").await;
        let next = web.query(COUNT).await.result();
        assert_eq!(next.as_ref().map(|rows| &*rows[0][0]).map_err(|error| &*error.code), afterwards);
    }
}

#[tokio::test]
async fn a_choice_for_one_transaction_is_a_remedy_too_and_the_old_tenant_stays_gone() {
    let (_pooler, mut web) = as_acme().await;
    web.error("set app.tenant_id = 2").await;
    let replies = web.exchange(&[unnamed(CHOOSE, &["1"]), unnamed(COUNT, &[]), sync()]).await;
    assert_eq!(replies.rows().concat(), ["1", "10"]);
    assert_eq!(web.value("show app.tenant_id").await, "");
}

#[tokio::test]
async fn a_choice_that_could_not_even_be_prepared_counts_as_refused() {
    let setup = Setup::new(&Database::new().await).tier("max_connections = 1\nmax_queue = 0");
    let pooler = setup.start().await;
    let (mut alice, mut web) = (pooler.wire("alice").await, pooler.wire("web").await);
    web.rows("set app.tenant_id = 1").await;
    alice.rows("begin; select 1").await;
    let prepare = [
        parse("", "select set_config('app.tenant_id', $1::int::text, false)"),
        describe_statement(""),
        sync(),
    ];
    assert_eq!(web.exchange(&prepare).await.error().unwrap().code, "53300");
    alice.rows("commit").await;
    assert_eq!(web.error(COUNT).await.code, "42501");
}
