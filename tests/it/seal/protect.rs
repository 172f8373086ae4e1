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
async fn a_later_policy_opens_nothing_and_a_later_exemption_works_at_once() {
    let (db, setup) = sealed().await;
    let (owner, tenant) = (db.client("migrator").await, direct(&db, "1").await);
    owner.run(&format!("grant select on orders to reporter; prepare visible as {VISIBLE}")).await;
    assert_eq!(owner.value("execute visible").await, "none");
    for (n, policy) in ["using (true)", "to app using (true)", "to reporter using (true)"].iter().enumerate()
    {
        owner.run(&format!("create policy hole_{n} on orders {policy}")).await;
        assert_eq!(tenant.value(VISIBLE).await, "1", "{policy}");
        assert_eq!(tenant.value(&format!("set local role reporter; {VISIBLE}")).await, "1", "{policy}");
        assert_eq!(sqlstate(tenant.simple_query("update orders set tenant_id = 2").await), "42501");
        assert_eq!(owner.value("execute visible").await, "none", "{policy}");
    }
    owner.run("create policy jobs on orders to migrator using (true)").await;
    assert_eq!(owner.value("execute visible").await, "1,2,3");
    owner.run("update orders set tenant_id = tenant_id").await;
    let report = Pooler::prepare(&setup.text()).command(&["check"]).await.stdout;
    assert!(report.contains("tenant tables") && !report.contains("open-policy"), "{report}");

    let job = db.client("postgres").await;
    let roles = format!("set role migrator; prepare visible as {VISIBLE}; execute visible; set role app");
    job.run(&roles).await;
    assert_eq!(job.value("execute visible").await, "none", "an exempt role's plan is not another's");

    let definer = format!("create function everyone() returns text security definer return ({VISIBLE})");
    owner.run(&definer).await;
    let report = Pooler::prepare(&setup.text()).command(&["check"]).await.stdout;
    assert!(report.contains("[security-definer] public.everyone()"), "{report}");
    owner.run("drop policy jobs on orders").await;
    assert_eq!(owner.value("execute visible").await, "none");
}

#[tokio::test]
async fn an_exemption_covers_only_its_commands_and_ends_when_dropped() {
    let (db, _) = sealed().await;
    let owner = db.client("migrator").await;
    let deleted = "with gone as (delete from orders returning 1) select count(*) from gone";
    owner.run("create policy reads on orders for select to migrator using (true)").await;
    assert_eq!(owner.value(deleted).await, "0");
    owner.run("select landlord.protect('orders')").await;
    assert_eq!([owner.value(VISIBLE).await, owner.value(deleted).await], ["1,2,3", "0"]);

    owner.run("drop policy reads on orders; select landlord.protect('orders')").await;
    db.run("create policy jobs on orders to migrator using (true)").await;
    owner.run("begin isolation level repeatable read; select 1").await;
    db.run("drop policy jobs on orders").await;
    assert_eq!(owner.value(VISIBLE).await, "none");
}

#[tokio::test]
async fn the_tenant_is_an_index_condition_and_no_filter() {
    let (db, _) = sealed().await;
    let create = "create table things (tenant_id bigint, n int, primary key (tenant_id, n));
        insert into things select n % 100, n from generate_series(1, 10000) n; analyze things;
        select landlord.protect('things'); create policy jobs on things to migrator using (true)";
    for change in [create, "create policy anyone on things using (true); select landlord.protect('things')"] {
        as_owner(&db, change).await;
        let plan = direct(&db, "1").await.rows("explain table things").await.concat().join("\n");
        assert!(plan.contains("Index Cond: (tenant_id = ") && !plan.contains("Filter:"), "{plan}");
    }
}

#[tokio::test]
async fn unprotect_undoes_it_and_keeps_the_tables_own_policies_in_force() {
    let (db, _) = sealed().await;
    let create = "create table things (tenant_id bigint, n int) partition by list (n);
        create table things_all partition of things default; grant all on things_all to app;
        insert into things values (1, 1), (2, 2), (2, -2);
        select landlord.protect('things'); select landlord.unprotect('things')";
    as_owner(&db, create).await;
    let client = db.client("app").await;
    assert_eq!(client.value("select count(*) from things, things_all").await, "9");
    assert_eq!(
        db.value("select count(*) from pg_attrdef where adrelid::regclass::text ~ 'things'").await,
        "0"
    );
    let own = "create policy own on things using (n > 0);
        select landlord.protect('things'); select landlord.unprotect('things')";
    as_owner(&db, own).await;
    assert_eq!(client.value("select count(*) from things").await, "2");
    assert_eq!(sqlstate(client.simple_query("select landlord.unprotect('orders')").await), "42501");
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
