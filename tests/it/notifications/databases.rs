//! Listeners whose tenants live in several databases.

use super::{heard, listener, payloads};
use crate::support::message::*;
use crate::support::*;

/// The configuration with this key added to the tenant globex.
fn with_globex_at(config: &str, place: &str) -> String {
    config.replace("id = \"2\"", &format!("id = \"2\"\n{place}"))
}

#[tokio::test]
async fn a_listener_follows_its_session_to_the_database_of_the_tenant_that_it_chooses() {
    let (home, east) = (Database::new().await, Database::new().await);
    let stamp = format!("[databases.app.stamps.east]\nurl = '{}'", east.url("app"));
    let config = with_globex_at(&Setup::new(&home).more(&stamp).text(), "stamp = 'east'");
    let pooler = Pooler::start(&config).await;
    let mut web = listener(&pooler, "web", "listen news").await;
    for (change, sender) in [("set app.tenant_id = 2", "bob"), ("reset app.tenant_id", "alice")] {
        web.rows(change).await;
        pooler.wire(sender).await.rows(&format!("notify news, '{sender}'")).await;
        assert_eq!(heard(&mut web).await, [sender]);
    }
}

#[tokio::test]
async fn a_service_login_with_no_tenant_hears_every_database_of_its_tenants() {
    let (home, east, own) = (Database::new().await, Database::new().await, Database::new().await);
    let more = format!(
        "[databases.app.stamps.east]\nurl = '{}'\n[users.local]\npassword = '{PASSWORD}'\ntenants = ['acme']",
        east.url("app")
    );
    let at_home = Setup::new(&home).more(&more).text();
    let pooler = Pooler::start(&at_home).await;
    let mut web = listener(&pooler, "web", "listen news").await;
    let mut local = listener(&pooler, "local", "listen news").await;
    for (place, db) in [("stamp = 'east'".to_owned(), &east), (format!("database = '{}'", own.name), &own)] {
        pooler.reload(&with_globex_at(&at_home, &place)).await;
        assert_eq!(web.read().await.error().code, "57P01");
        web = listener(&pooler, "web", "listen news").await;
        web.rows("listen later; listen dropped").await;
        web.rows("unlisten dropped").await;
        pooler.wire("bob").await.rows("notify news, 'bob'; notify dropped; notify later, 'too'").await;
        db.run("notify news, 'nobody'").await;
        assert_eq!(heard(&mut web).await, ["bob", "too", "nobody"]);
        pooler.wire("alice").await.rows("notify news, 'alice'").await;
        assert_eq!(heard(&mut web).await, ["alice"]);
        assert_eq!(heard(&mut local).await, ["alice"]);
    }
    web.rows("set app.tenant_id = 1").await;
    own.run("notify news, 'not for acme'").await;
    assert_eq!(heard(&mut web).await, [""; 0]);
    let listens = "application_name = 'landlord listener'";
    eventually("both are left", async || east.backends(listens).await + own.backends(listens).await == 0)
        .await;
}

#[tokio::test]
async fn a_database_that_is_down_keeps_no_listener_from_the_others() {
    let (home, server) = (Database::new().await, Cluster::new().await);
    let own = Database::on(&server).await;
    let place = format!("url = '{}'", own.url("app"));
    let pooler = Pooler::start(&with_globex_at(&Setup::new(&home).text(), &place)).await;
    let mut web = listener(&pooler, "web", "listen news").await;
    server.stop().await;
    assert_eq!(web.read().await.error().code, "08006");
    let mut web = pooler.wire("web").await;
    assert_eq!(web.query("listen news").await.tags(), "CNZ");
    pooler.wire("alice").await.rows("notify news, 'alice'").await;
    assert_eq!(heard(&mut web).await, ["alice"]);
    server.start().await;
    assert_eq!(web.read().await.error().code, "08006");
    let mut web = listener(&pooler, "web", "listen news").await;
    pooler.wire("bob").await.rows("notify news, 'bob'").await;
    assert_eq!(heard(&mut web).await, ["bob"]);
}

#[tokio::test]
async fn a_notification_from_a_further_database_is_converted_from_its_encoding() {
    let home = Database::new().await;
    let latin = format!("{}_latin", home.name);
    home.run(&format!("create database {latin} template template0 encoding latin1 locale 'C'")).await;
    let place = format!("database = '{latin}'");
    let pooler = Pooler::start(&with_globex_at(&Setup::new(&home).text(), &place)).await;
    let mut web = listener(&pooler, "web", "listen news").await;
    pooler.wire("bob").await.rows("select pg_notify('news', chr(233))").await;
    assert!(web.read().await.body.ends_with("news\0é\0".as_bytes()));
}

#[tokio::test]
async fn listening_in_too_many_databases_is_refused() {
    let tenant = |n| format!("[tenants.t{n}]\nid = '{n}'\ntier = 'standard'\ndatabase = 't{n}'\n");
    let tenants: String = (100..165).map(tenant).collect();
    let config = Setup::new(&Database::new().await).more(&tenants).text();
    let pooler = Pooler::start(&config.replace("[\"acme\", \"globex\"]", "['*']")).await;
    let mut web = pooler.wire("web").await;
    web.send(&[query("listen news")]).await;
    assert_eq!(web.read().await.tag, 'C');
    assert_eq!(web.read().await.error().code, "54000");
    listener(&pooler, "web", "set app.tenant_id = 1; listen news").await;
}

#[tokio::test]
async fn a_listener_in_a_transaction_loses_nothing_in_silence() {
    let (home, own) = (Database::new().await, Database::new().await);
    let at_home = Setup::new(&home).text();
    let apart = with_globex_at(&at_home, &format!("database = '{}'", own.name));
    let pooler = Pooler::start(&apart).await;
    let (mut web, mut witness) =
        (listener(&pooler, "web", "listen news").await, listener(&pooler, "web", "listen news").await);
    for (before, during, expected) in [
        ("set app.tenant_id = 2", "reset app.tenant_id", &["globex", "nobody"][..]),
        ("set app.tenant_id = 2", "set app.tenant_id = ''", &["globex", "nobody"]),
        ("reset app.tenant_id", "set app.tenant_id = 1", &[]),
    ] {
        web.rows(before).await;
        web.rows("begin; select 1").await;
        pooler.wire("bob").await.rows("notify news, 'globex'").await;
        own.run("notify news, 'nobody'").await;
        assert_eq!(heard(&mut witness).await.len(), 2);
        web.rows(during).await;
        assert_eq!(payloads(&web.query("commit").await), expected, "{during}");
    }

    web.rows("reset app.tenant_id").await;
    web.rows("begin; select 1").await;
    pooler.wire("bob").await.rows("notify news, 'before the move'").await;
    pooler.reload(&at_home).await;
    assert_eq!(heard(&mut witness).await, ["before the move"]);
    assert_eq!(payloads(&web.query("commit").await), ["before the move"]);

    web.rows("begin; listen more").await;
    pooler.reload(&apart).await;
    web.send(&[query("commit")]).await;
    assert_eq!(web.until_closed().await.error().unwrap().code, "57P01");
}
