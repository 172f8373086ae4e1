//! One tenant's long statements wait or are refused within its share of the pooler's memory.

use crate::support::message::*;
use crate::support::*;

const COUNT: &str = "select count(*) from orders";

fn padded(sql: &str, bytes: usize) -> String {
    format!("{sql} --{}", "x".repeat(bytes))
}

async fn pooler(tier: &str) -> Pooler {
    Setup::new(&Database::new().await).top("max_tenant_memory = '5MiB'").tier(tier).start().await
}

#[tokio::test]
async fn long_statements_wait_their_turn_unread_and_all_run() {
    let pooler = pooler("max_connections = 1\nqueue_timeout = '60s'").await;
    let mut holder = pooler.wire("alice").await;
    holder.rows("begin; select 1").await;
    let mut waiting = tokio::task::JoinSet::new();
    for _ in 0..8 {
        let mut client = pooler.wire("alice").await;
        waiting.spawn(async move { client.value(&padded(COUNT, 2 << 20)).await });
    }
    eventually("all wait", async || {
        let clients = pooler.console().await.rows("show clients").await;
        clients.iter().filter(|row| row.iter().any(|cell| cell == "waiting")).count() == 8
    })
    .await;
    assert_eq!(pooler.wire("bob").await.value(&padded(COUNT, 2 << 20)).await, "20");
    // It holds the server that the others wait for, so it cannot wait for their memory.
    assert_eq!(holder.error(&padded(COUNT, 2 << 20)).await.code, "53200");
    assert_eq!(holder.error(COUNT).await.code, "25P02");
    holder.rows("rollback").await;
    assert_eq!(waiting.join_all().await, ["10"; 8]);
}

#[tokio::test]
async fn a_message_that_can_never_fit_is_refused_and_the_connection_goes_on() {
    let pooler = pooler("").await;
    let (mut alice, long) = (pooler.wire("alice").await, padded(COUNT, 3 << 20));
    assert_eq!(alice.error(&long).await.code, "53200");
    let replies =
        alice.exchange(&[unnamed("insert into notes values (1)", &[]), unnamed(&long, &[]), sync()]).await;
    assert_eq!((replies.tags().as_str(), replies.error().unwrap().code.as_str()), ("12CEZ", "53200"));
    assert_eq!(alice.value("select count(*) from notes").await, "0");

    let mut web = pooler.wire("web").await;
    web.rows("set app.tenant_id = 1").await;
    assert_eq!(web.error(&padded("set app.tenant_id = 2", 3 << 20)).await.code, "53200");
    assert_eq!(web.error(COUNT).await.code, "42501");
}

#[tokio::test]
async fn a_text_that_many_have_prepared_counts_once_and_only_while_they_have_it() {
    let pooler = pooler("").await;
    let prepare = async |client: &mut Wire, n: usize| {
        let text = padded(&format!("select {n}"), 100_000);
        client.exchange(&[parse(&n.to_string(), &text), sync()]).await.error().map(|error| error.code)
    };
    let mut clients = Vec::new();
    for _ in 0..8 {
        let mut client = pooler.wire("alice").await;
        for n in 0..10 {
            assert_eq!(prepare(&mut client, n).await, None);
        }
        clients.push(client);
    }
    let (mut greedy, mut n) = (pooler.wire("alice").await, 10);
    greedy.rows("begin; select 1").await;
    while prepare(&mut greedy, n).await.inspect(|code| assert_eq!(code, "53200")).is_none() {
        n += 1;
        assert!(n < 60, "nothing was refused");
    }
    assert!(n > 40, "only {n} texts fit");
    assert_eq!(prepare(&mut pooler.wire("bob").await, 99).await, None);
    greedy.rows("rollback").await;
    greedy.rows("deallocate all").await;
    assert_eq!(prepare(&mut greedy, 100).await, None);
}

#[tokio::test]
async fn one_tenant_of_a_service_login_does_not_use_up_the_others_share() {
    let pooler = pooler("").await;
    let (mut greedy, mut stalled, mut other) =
        (pooler.wire("web").await, pooler.wire("web").await, pooler.wire("web").await);
    let as_tenant = |id| padded(&format!("begin; set local app.tenant_id = {id}; {COUNT}; commit"), 2 << 20);
    let announced = [&b"Q"[..], &(2_u32 << 20).to_be_bytes(), &as_tenant(1).as_bytes()[..10_000]].concat();
    stalled.send_bytes(&announced).await;
    greedy.rows("set app.tenant_id = 1").await;
    let prepare = |n: usize| [parse(&n.to_string(), &padded(&format!("select {n}"), 7000)), sync()];
    let mut n = 0;
    while greedy.exchange(&prepare(n)).await.error().is_none() {
        n += 1;
        assert!(n < 1000, "nothing was refused");
    }
    assert_eq!(other.value(&as_tenant(2)).await, "20");
    other.rows("set app.tenant_id = 2").await;
    assert_eq!(other.exchange(&prepare(n)).await.tags(), "1Z");
}
