//! A client that has no server yet, while a dial hangs or PostgreSQL is full.

use super::{Link, url_at, with_url};
use crate::caps::{COUNT, answer, holding, queued};
use crate::placement::placing;
use crate::support::*;

#[tokio::test]
async fn a_client_whose_dial_hangs_takes_a_server_that_falls_idle() {
    let db = Database::new().await;
    let (link, hole) = (Link::to(db.cluster.port).await, Link::to(db.cluster.port).await);
    hole.lose_all();
    let url = url_at(&db, &link.host(), "connect_timeout=0");
    let pooler = Pooler::start(&with_url(&Setup::new(&db), &db, &url)).await;
    let mut alice = holding(&pooler, "alice").await;
    link.lead_to(hole.port);
    let mut bob = queued(&pooler, "bob", COUNT).await;
    alice.rows("commit").await;
    assert_eq!(answer(&mut bob).await, "20");
    pooler.console().await.rows("PAUSE").await;
}

#[tokio::test]
async fn idle_servers_make_room_for_another_role_and_another_pool() {
    let db = Database::new().await;
    db.run(&format!("create role crowded login password '{PASSWORD}' in role reporter")).await;
    let setup = Setup::new(&db).size(5).more(&format!("[databases.twin]\nurl = \"{}\"", db.url("app")));
    let role = format!("role = \"crowded\"\nrole_password = \"{PASSWORD}\"");
    let pooler = Pooler::start(&placing(&setup.text(), "globex", &role)).await;
    let mut twin = pooler.startup("alice").database("twin").connect().await.unwrap();
    twin.rows("begin; select 1").await;
    let mut alices = Vec::new();
    for _ in 0..4 {
        alices.push(holding(&pooler, "alice").await);
    }
    db.run(&format!("alter database {} connection limit 4", db.name)).await;
    for alice in &mut alices {
        alice.rows("commit").await;
    }
    let mut bobs = [holding(&pooler, "bob").await, holding(&pooler, "bob").await];
    assert_eq!(bobs[0].value("select session_user").await, "crowded");
    bobs[0].rows("commit").await;
    let mut second_twin = pooler.startup("alice").database("twin").connect().await.unwrap();
    second_twin.rows("begin; select 1").await;
    let mut third_twin = pooler.startup("alice").database("twin").connect().await.unwrap();
    assert_eq!(third_twin.value(COUNT).await, "10");
}
