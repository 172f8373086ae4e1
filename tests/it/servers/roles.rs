//! Changes to roles and settings, which PostgreSQL applies only to new sessions.

use super::{is_lost, until_value};
use crate::caps::COUNT;
use crate::support::*;

const USER: &str = "select session_user";

async fn settings_reach_warm_servers(db: &Database) {
    let pooler = Setup::new(db).start().await;
    let (mut alice, mut console) = (pooler.wire("alice").await, pooler.console().await);
    let zone = async || pooler.wire("bob").await.parameters["TimeZone"].clone();
    assert_eq!((&*zone().await, &*alice.value(COUNT).await), ("UTC", "10"));

    db.run(&format!("alter database {} set timezone = 'Asia/Tokyo'", db.name)).await;
    console.rows("RECONNECT").await;
    eventually("logins are told", async || zone().await == "Asia/Tokyo").await;
    assert_eq!(alice.value("show timezone").await, "Asia/Tokyo");

    db.run("alter role app set work_mem = '77MB'").await;
    until_value(&mut alice, "show work_mem", "77MB").await;

    db.run("alter role app nologin").await;
    eventually("the role is out of use", async || alice.query(COUNT).await.error().is_some()).await;
    assert_eq!(pooler.startup("bob").connect().await.unwrap_err().code, "08006");
    db.run("alter role app login").await;
    eventually("the role is back", async || alice.query(COUNT).await.error().is_none()).await;
    eventually("logins are back", async || pooler.startup("bob").connect().await.is_ok()).await;

    db.run("alter role app password 'not yet in the file'").await;
    // A database that is idle is checked only once a minute.
    eventually("the new password is noticed", async || {
        assert_eq!(alice.value(COUNT).await, "10");
        pooler.log().contains("no further server can be opened")
    })
    .await;
    assert_eq!(pooler.wire("bob").await.value(COUNT).await, "20");
}

async fn direct_clients_follow_their_role(db: &Database) {
    db.run(&format!("create role dora login password '{PASSWORD}'")).await;
    let pooler = Pooler::start(&format!(
        "[databases.app]\nurl = \"postgres://127.0.0.1:{}/{}\"\n\
         [auth]\nquery = \"select usename, passwd from pg_shadow where usename = $1\"\nquery_url = \"{}\"\n\
         query_direct = true\n[users.admin]\npassword = \"{PASSWORD}\"\nadmin = true",
        db.cluster.port,
        db.name,
        db.url("postgres")
    ))
    .await;
    let (mut old, mut console) = (pooler.wire("dora").await, pooler.console().await);
    let log_in = async |password: &str| pooler.startup("dora").password(password).connect().await;
    assert_eq!(old.value(USER).await, "dora");

    db.run("alter role dora password 'second'").await;
    eventually("the old password is refused", async || log_in(PASSWORD).await.is_err()).await;
    assert_eq!(old.value(USER).await, "dora");
    eventually("the new one works", async || log_in("second").await.is_ok()).await;
    let mut new = log_in("second").await.unwrap();
    console.rows("RECONNECT").await;
    assert_eq!(old.value(USER).await, "dora");

    db.run("alter role dora nologin").await;
    eventually("its servers are closed", async || console.rows("SHOW SERVERS").await.is_empty()).await;
    assert!(log_in("second").await.is_err());
    for client in [&mut old, &mut new] {
        client.send(&[message::query(USER)]).await;
        is_lost(client).await;
    }
}

async fn a_userlist_reaches_open_clients(db: &Database) {
    db.run("create role ulla login password 'first'").await;
    let config =
        Setup::new(db).more("[auth]\nuserlist = \"userlist.txt\"\n[users.ulla]\ndirect = true").text();
    let mut pooler = Pooler::prepare(&config);
    let list = pooler.dir().join("userlist.txt");
    std::fs::write(&list, "\"ulla\" \"first\"").unwrap();
    pooler.serve().await;
    let mut client = pooler.startup("ulla").password("first").connect().await.unwrap();
    db.run("alter role ulla password 'second'").await;
    std::fs::write(&list, "\"ulla\" \"second\"").unwrap();
    pooler.console().await.rows("RELOAD; RECONNECT").await;
    assert_eq!(client.value(USER).await, "ulla");
}

#[tokio::test]
async fn altering_a_role_reaches_warm_servers_and_open_clients() {
    let cluster = Cluster::new().await;
    let (shared, direct) = (Database::on(&cluster).await, Database::on(&cluster).await);
    a_userlist_reaches_open_clients(&direct).await;
    tokio::join!(settings_reach_warm_servers(&shared), direct_clients_follow_their_role(&direct));
}
