//! `landlord.protect`.

use super::*;

async fn as_owner(db: &Database, sql: &str) {
    db.client("migrator").await.run(&format!("{sql}; grant all on things to app")).await;
}

#[tokio::test]
async fn it_confines_reads_and_writes_for_each_type_of_key() {
    let (db, _) = sealed().await;
    let uuids = ["a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11", "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a12"];
    db.run("create domain org as uuid").await;
    for (key, [mine, theirs]) in [
        ("bigint", ["1", "2"]),
        ("int", ["1", "2"]),
        ("uuid", uuids),
        ("org", uuids),
        ("text", ["acme", "acme-eu"]),
    ] {
        let create = format!(
            "drop table if exists things; create table things (\"The Org\" {key} not null, n int);
             insert into things values ('{theirs}', 0);
             select landlord.protect('things', 'The Org'); select landlord.protect('things', 'The Org')"
        );
        as_owner(&db, &create).await;
        let client = direct(&db, mine).await;
        client.run("insert into things (n) values (1); update things set n = n + 1").await;
        assert_eq!(client.rows("table things").await, [[mine, "2"]], "{key}");
        for escape in [
            format!("insert into things values ('{theirs}')"),
            format!("update things set \"The Org\" = '{theirs}'"),
        ] {
            assert_eq!(sqlstate(client.simple_query(&escape).await), "42501", "{escape}");
        }
        client.run("delete from things").await;
        assert_eq!(db.rows("table things").await, [[theirs, "0"]]);
        assert_eq!(
            db.client("migrator").await.value("select count(*) from things").await,
            "0",
            "it is forced"
        );
    }
}

#[tokio::test]
async fn a_long_id_is_not_cut_down_to_another_tenants() {
    let (db, _) = sealed().await;
    let create = "create table things (tenant_id varchar(4)); insert into things values ('acme');
        select landlord.protect('things')";
    as_owner(&db, create).await;
    assert_eq!(direct(&db, "acme").await.value("select count(*) from things").await, "1");
    assert_eq!(direct(&db, "acme-eu").await.value("select count(*) from things").await, "0");
}

#[tokio::test]
async fn it_covers_partitions_at_every_level_and_keeps_pruning() {
    let (db, _) = sealed().await;
    let create = "create table things (tenant_id bigint, n int) partition by list (tenant_id);
        create table things_1 partition of things for values in (1);
        create table things_2 partition of things for values in (2) partition by range (n);
        create table things_2_all partition of things_2 default;
        insert into things values (2, 0);
        select landlord.protect('things'); grant all on things_1, things_2, things_2_all to app";
    as_owner(&db, create).await;
    let client = direct(&db, "1").await;
    client.run("insert into things (n) values (1); insert into things_1 (n) values (2)").await;
    for (table, rows) in [("things", "2"), ("things_2", "0"), ("things_2_all", "0")] {
        assert_eq!(client.value(&format!("select count(*) from {table}")).await, rows, "{table}");
    }
    assert!(client.rows("explain analyze table things").await.concat().concat().contains("never executed"));
}

#[tokio::test]
async fn it_narrows_existing_policies_and_never_widens_them() {
    let (db, _) = sealed().await;
    let create =
        "create table things (tenant_id bigint, n int); insert into things values (1, 1), (1, -1), (2, 2);
        create policy old on things using (tenant_id = current_setting('app.tenant_id')::bigint and n > 0);
        select landlord.protect('things')";
    as_owner(&db, create).await;
    let client = direct(&db, "1").await;
    assert_eq!(client.rows("select n from things").await, [["1"]]);
    client.run("set app.tenant_id = 2").await;
    assert_eq!(sqlstate(client.simple_query("select from things where tenant_id = 2").await), "42501");
}

#[tokio::test]
async fn it_leaves_a_roles_exemption_in_force() {
    let (db, _) = sealed().await;
    let owner = db.client("migrator").await;
    owner
        .run("create policy jobs on orders to migrator using (true); select landlord.protect('orders')")
        .await;
    assert_eq!(owner.value(VISIBLE).await, "1,2,3");
    assert_eq!(direct(&db, "1").await.value(VISIBLE).await, "1");
}

#[tokio::test]
async fn it_names_what_it_cannot_protect() {
    let (db, _) = sealed().await;
    as_owner(&db, "create table things (tenant_id float); create view a_view as table things").await;
    let mut owner = db.startup("migrator").connect().await.unwrap();
    for (arguments, cause) in [
        ("'things'", "has type double precision"),
        ("'things', 'org'", "has no column org"),
        ("'a_view'", "is not a table"),
        ("'notes', 'tenant'", "must be owner"),
        ("'things', 'x\"; drop table orders; --'", "has no column"),
    ] {
        let message = owner.error(&format!("select landlord.protect({arguments})")).await.message;
        assert!(message.contains(cause), "{message}");
    }
}
