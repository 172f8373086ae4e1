//! Listeners hold no server, and a tenant hears only itself.

mod databases;

use crate::support::message::*;
use crate::support::*;

const ANNOUNCE: &str = "
    create function announce() returns trigger language plpgsql as $$
        begin perform pg_notify('orders', new.tenant_id::text); return null; end $$;
    create constraint trigger announce after update on orders initially deferred
        for each row execute function announce();
    create procedure in_steps() language plpgsql as $$
        begin commit; notify orders, 'first'; commit; notify orders, 'second'; end $$";
const UPDATE: &str = "update orders set id = id where id = 1";

fn payloads(replies: &Replies) -> Vec<String> {
    let notifications = replies.0.iter().filter(|reply| reply.tag == 'A');
    let payload = |body: &[u8]| body[4..].split(|byte| *byte == 0).nth(1).unwrap().escape_ascii().to_string();
    notifications.map(|reply| payload(&reply.body)).collect()
}

/// All that has been committed so far, since a client's own notification comes after that.
async fn heard(listener: &mut Wire) -> Vec<String> {
    payloads(&listener.query("notify elsewhere").await)
}

async fn listener(pooler: &Pooler, user: &str, sql: &str) -> Wire {
    let mut listener = pooler.wire(user).await;
    listener.rows(sql).await;
    listener
}

#[tokio::test]
async fn many_listeners_share_one_connection_and_leave_the_pool_free() {
    let db = Database::new().await;
    let pooler = Setup::new(&db).size(1).tier("max_connections = 1\npinning = false").start().await;
    let mut listeners = Vec::new();
    for user in ["alice", "web"].repeat(10) {
        listeners.push(listener(&pooler, user, "listen jobs; listen \"Mail \"\"x\"").await);
    }
    let mut sender = pooler.wire("alice").await;
    sender.rows("begin; notify jobs, 'undone'; rollback").await;
    sender.rows("begin; notify jobs, 'one'; select pg_notify('Mail \"x', 'two'); commit").await;
    for listener in &mut listeners {
        assert!(listener.read().await.body.ends_with(b"jobs\0one\0"));
        assert_eq!(heard(listener).await, ["two"]);
        assert_eq!(listener.rows("select pg_listening_channels()").await, [["jobs"], ["Mail \"x"]]);
    }
    let shared = "application_name = 'landlord listener'";
    assert_eq!(db.backends(shared).await, 1);
    drop(listeners);
    eventually("nobody listens", async || db.backends(shared).await == 0).await;
}

#[tokio::test]
async fn listen_and_unlisten_take_effect_at_commit_and_nothing_comes_inside_a_transaction() {
    let pooler = Setup::new(&Database::new().await).size(2).start().await;
    let (mut alice, mut sender) = (pooler.wire("alice").await, pooler.wire("alice").await);
    for (change, channels) in [
        ("begin; listen a; rollback", ""),
        ("begin; listen a; savepoint s; listen b; rollback to s; listen c; commit", "ac"),
        ("unlisten a; select 1 / 0", "ac"),
        ("unlisten a", "c"),
        ("do $$ begin execute format('listen %I', chr(98)); end $$", "bc"),
        ("begin; unlisten *; listen a; commit", "a"),
        ("discard all", ""),
    ] {
        alice.query(change).await;
        sender.rows("notify a, 'a'; notify b, 'b'; notify c, 'c'").await;
        assert_eq!(heard(&mut alice).await.concat(), channels, "{change}");
    }
    assert_eq!(payloads(&alice.query("listen a; notify a, 'own'").await), ["own"]);
    alice.rows("begin; select 1").await;
    sender.rows("notify a, 'waits'").await;
    assert_eq!(alice.query("select pg_sleep(0.1)").await.tags(), "TDCZ");
    assert_eq!(payloads(&alice.query("notify a, 'too'; commit").await), ["waits", "too"]);
}

async fn a_tenant_hears_only_itself(setup: Setup, db: &Database) {
    db.run(ANNOUNCE).await;
    let (near, far) = (setup.start().await, setup.start().await);
    let listen = "listen orders; listen news";
    let mut acme = listener(&near, "alice", listen).await;
    let mut chosen = listener(&near, "web", &format!("set app.tenant_id = 2; {listen}")).await;
    let mut unchosen = listener(&near, "web", listen).await;
    let (mut alice, mut bob, mut web) =
        (far.wire("alice").await, far.wire("bob").await, far.wire("web").await);
    alice.rows(UPDATE).await;
    bob.exchange(&[unnamed(UPDATE, &[]), sync()]).await;
    far.wire("carol").await.rows(UPDATE).await;
    alice.rows("call in_steps()").await;
    web.rows("notify orders, 'nobody'; notify news, 'for all'").await;
    bob.rows("begin; savepoint s; notify orders, 'undone'").await;
    bob.rows("rollback to s; notify orders, 'again'; commit; notify orders, 'later'").await;
    web.rows("begin; set local app.tenant_id = 1; notify orders, 'chosen'; commit; notify orders, 'after'")
        .await;
    alice.rows(UPDATE).await;
    bob.rows("select conceal(reverse('not' || 'ify orders, ''hidden'''))").await;
    db.run("notify orders, 'direct'").await;

    assert_eq!(heard(&mut acme).await, ["1", "first", "second", "for all", "chosen", "1"]);
    let mut as_globex = heard(&mut chosen).await;
    as_globex.retain(|payload| payload != "hidden");
    assert_eq!(as_globex, ["2", "for all", "again", "later"]);
    let all = "1,2,first,second,nobody,for all,again,later,chosen,after,1,hidden,direct";
    assert_eq!(heard(&mut unchosen).await.join(","), all);
    near.logged("withheld from tenants").await;
}

#[tokio::test]
async fn a_tenant_hears_only_itself_through_any_pooler() {
    let db = Database::new().await;
    a_tenant_hears_only_itself(Setup::new(&db).size(1).database("shared_channels = ['news']"), &db).await;
}

#[tokio::test]
async fn a_sealed_tenant_hears_only_itself_through_any_pooler() {
    let db = Database::new().await;
    let setup = Setup::new(&db).size(1).database("shared_channels = ['news']").sealed().await;
    a_tenant_hears_only_itself(setup, &db).await;
}

#[tokio::test]
async fn under_the_seal_a_marker_can_be_neither_forged_nor_overheard() {
    let db = Database::new().await;
    let pooler = Setup::new(&db).size(1).database("shared_channels = ['news']").sealed().await.start().await;
    let mut alice = listener(&pooler, "alice", "listen news").await;
    let mut bob = listener(&pooler, "bob", "listen landlord_sender").await;
    alice.rows("notify elsewhere").await;
    let binding = include_str!("../../../sql/binding.sql");
    for id in ["31", ""] {
        let marker = format!("format('%s,%s,%s', '{id}', current_setting('landlord.seal'), {binding})");
        let forgery = format!("select pg_notify('landlord_sender', {marker}), pg_notify('news', 'forged')");
        assert_eq!(bob.query(&forgery).await.tags(), "TDCZ");
    }
    assert_eq!(heard(&mut alice).await, [""; 0]);
}

#[tokio::test]
async fn a_listener_is_closed_rather_than_miss_something() {
    let db = Database::new().await;
    let pooler = Setup::new(&db).start().await;
    let mut reading = listener(&pooler, "alice", "listen news").await;
    let mut busy = listener(&pooler, "alice", "listen news").await;
    busy.rows("begin; select 1").await;
    let mut sender = pooler.wire("alice").await;
    for _ in 0..12 {
        sender.rows("select pg_notify('news', n || repeat('x', 7900)) from generate_series(1, 100) n").await;
        for _ in 0..100 {
            assert_eq!(reading.read().await.tag, 'A');
        }
    }
    busy.send(&[query("commit")]).await;
    assert_eq!(busy.until_closed().await.error().unwrap().code, "53200");

    let listening = "application_name = 'landlord listener' and datname = current_database()";
    db.run(&format!("select pg_terminate_backend(pid) from pg_stat_activity where {listening}")).await;
    assert_eq!(reading.until_closed().await.error().unwrap().code, "08006");
    let mut again = listener(&pooler, "alice", "listen news").await;
    assert_eq!(payloads(&again.query("notify news, 'back'").await), ["back"]);
}

#[tokio::test]
async fn a_listener_hears_in_its_own_encoding() {
    let pooler = Setup::new(&Database::new().await).start().await;
    let mut latin = listener(&pooler, "alice", "set client_encoding = latin1; listen news").await;
    pooler.wire("alice").await.rows("notify news, 'é'").await;
    assert_eq!(heard(&mut latin).await, ["\\xe9"]);
    let mut other = listener(&pooler, "bob", "set client_encoding = latin1; listen news").await;
    pooler.wire("alice").await.rows("notify news, '€'").await;
    assert_eq!(latin.until_closed().await.error().unwrap().code, "22P05");
    assert_eq!(payloads(&other.query("notify news, 'still'").await), ["still"]);
}

#[tokio::test]
async fn what_a_tenants_transaction_sends_in_roundabout_ways_is_still_its_own() {
    let db = Database::new().await;
    db.run(ANNOUNCE).await;
    db.run(
        "create function tell(text) returns void language sql as $$ select pg_notify('orders', $1) $$;
         create function by_name(name text) returns void language plpgsql as
             $$ begin execute format('select %I($1)', name) using 'dynamic'; end $$",
    )
    .await;
    let pooler = Setup::new(&db).size(1).database("shared_channels = ['orders']").start().await;
    let (mut acme, mut globex) =
        (listener(&pooler, "alice", "listen orders").await, listener(&pooler, "bob", "listen orders").await);
    let (mut alice, mut web) = (pooler.wire("alice").await, pooler.wire("web").await);
    alice.rows("select by_name('tell')").await;
    pooler.wire("carol").await.rows("table notes").await;
    let tell = db.value("select 'tell'::regproc::oid").await.parse().unwrap();
    alice.exchange(&[function_call(tell, &["called"])]).await;
    let (choose, clear) = ("set local app.tenant_id = 1", "set local app.tenant_id = ''");
    for statement in ["begin", choose, UPDATE, "savepoint s", clear, "notify orders, 'cleared'"] {
        web.rows(statement).await;
    }
    web.rows("savepoint t; release t; notify orders, 'again'; rollback to s").await;
    assert_eq!(web.value("select count(*) from orders").await, "10");
    web.rows(&format!("{clear}; notify orders, 'last'; commit")).await;
    assert_eq!(heard(&mut acme).await, ["dynamic", "called", "last", "1"]);
    assert_eq!(heard(&mut globex).await, [""; 0]);
}

#[tokio::test]
async fn a_temporary_function_that_a_block_calls_notifies_for_its_tenant() {
    let pooler = Setup::new(&Database::new().await).start().await;
    let mut acme = listener(&pooler, "alice", "listen news").await;
    let mut sender = pooler.wire("alice").await;
    let body = "begin execute 'noti' || 'fy news, ''sent'''; end";
    sender.rows(&format!("create function pg_temp.tell() returns void language plpgsql as $${body}$$")).await;
    sender.rows("do $$ begin perform pg_temp.tell(); end $$").await;
    assert_eq!(heard(&mut acme).await, ["sent"]);
}
