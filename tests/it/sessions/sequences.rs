//! `lastval()` and `currval()` in a later transaction. The differential cases have more of their forms.

use crate::support::*;

const ITEMS: &str = "create table items (id serial, n int); grant all on items, items_id_seq to app";

async fn one_server(db: &Database) -> Pooler {
    db.run(ITEMS).await;
    Setup::new(db).size(1).start().await
}

#[tokio::test]
async fn each_client_gets_its_own_values_under_load() {
    let db = Database::new().await;
    let pooler = one_server(&db).await;
    let work = async |user| {
        let client = pooler.client(user).await;
        let (last, current) = ("select lastval()", "select currval($1::text)");
        let (last, current) = (client.prepare(last).await.unwrap(), client.prepare(current).await.unwrap());
        for _ in 0..30 {
            let own = client.query_one("insert into items default values returning id::int8", &[]).await;
            let own: i64 = own.unwrap().get(0);
            assert_eq!(client.query_one(&last, &[]).await.unwrap().get::<_, i64>("lastval"), own);
            let row = client.query_one(&current, &[&"items_id_seq"]).await.unwrap();
            assert_eq!(row.get::<_, i64>("currval"), own);
        }
    };
    tokio::join!(work("alice"), work("alice"), work("bob"), work("carol"));
    assert_eq!(pooler.wire("alice").await.error("select lastval()").await.code, "55000");
}

#[tokio::test]
async fn a_statement_that_nobody_asks_about_is_let_off_and_never_leaves_a_stale_value() {
    let db = Database::on(&Cluster::new().await).await;
    let pooler = one_server(&db).await;
    let (mut alice, mut bob) = (pooler.wire("alice").await, pooler.wire("bob").await);
    let insert = "insert into items (n) values (1) returning id";
    let latest =
        "select query from pg_stat_activity where usename = 'app' and application_name <> 'landlord schema'";
    alice.rows("insert into items (n) select 1 where false").await;
    alice.rows(insert).await;
    assert!(db.value(latest).await.starts_with("DO "));
    alice.rows(&format!("{insert};").repeat(1000)).await;
    alice.rows(insert).await;
    assert_eq!(db.value(latest).await, insert);
    assert!(!db.cluster.log().contains("ERROR"));

    bob.rows("select 2 from orders").await;
    assert_eq!(alice.error("select lastval()").await.code, "55000");
    let mut ann = pooler.wire("alice").await;
    let own = ann.value(insert).await;
    bob.rows(insert).await;
    assert_eq!(ann.value("select lastval()").await, own, "it was asked about");
}

#[tokio::test]
async fn values_outlast_a_choice_but_not_a_change_of_tenant() {
    let pooler = one_server(&Database::new().await).await;
    let (mut web, mut bob) = (pooler.wire("web").await, pooler.wire("bob").await);
    let as_tenant = |id, sql| format!("begin; set local app.tenant_id = {id}; {sql}; commit");
    web.rows(&as_tenant(1, "insert into items default values")).await;
    bob.rows("insert into items default values").await;
    assert_eq!(web.value("select lastval()").await, "1");
    assert_eq!(web.value(&as_tenant(1, "select currval('items_id_seq')")).await, "1");
    assert_eq!(web.error(&as_tenant(2, "select lastval()")).await.code, "55000");
    web.rows("rollback").await;
    assert_eq!(web.error("select lastval()").await.code, "55000");
}

#[tokio::test]
async fn a_tenant_with_its_own_schema_gets_its_own_sequence() {
    let db = Database::new().await;
    let schema = |n| {
        format!(
            "create schema s{n} authorization app create table own (id int generated always as identity);"
        )
    };
    db.run(&(0..40).map(schema).collect::<String>()).await;
    let pooler = one_server(&db).await;
    let (mut alice, mut bob) = (pooler.wire("alice").await, pooler.wire("bob").await);
    alice.rows("set search_path = s39").await;
    alice.rows("insert into own default values").await;
    bob.rows("insert into s39.own default values").await;
    assert_eq!(alice.value("select currval('own_id_seq')").await, "1");
    assert_eq!(bob.value("select currval('s39.own_id_seq')").await, "2");
}
