//! Which rows are a tenant's, and what happens when that cannot be told.

use super::{TENANT, assert_stays, estate_with, secured};
use crate::support::*;

#[tokio::test]
async fn the_column_that_a_policy_compares_with_the_tenant_is_a_tenant_column() {
    let mut ddl =
        format!("create function me() returns bigint language sql stable as $$ select {TENANT} $$;");
    let policies = [
        format!("\"Org\" = {TENANT}"),
        "current_setting('app.tenant_id') = \"Org\"::text".to_owned(),
        "\"Org\" = (select me())".to_owned(),
    ];
    for (n, policy) in policies.iter().enumerate() {
        ddl += &format!(
            "create table notes{n} (\"Org\" bigint); insert into notes{n} values (1), (2);
             alter table notes{n} enable row level security, force row level security;
             create policy own on notes{n} using ({policy});"
        );
    }
    let estate = estate_with(&ddl, "").await;
    estate.east.run("truncate notes0, notes1, notes2").await;
    estate.ok("move acme --stamp east").await;
    for table in ["table notes0", "table notes1", "table notes2"] {
        assert_eq!([estate.east.value(table).await, estate.home.value(table).await], ["1", "2"]);
    }
}

#[tokio::test]
async fn a_policy_on_something_other_than_the_tenants_id_attributes_nothing() {
    let ddl = format!(
        "create table drafts (author bigint, shard bigint);
         alter table drafts enable row level security, force row level security;
         create policy author on drafts using (author = current_setting('app.user_id', true)::bigint);
         create policy shard on drafts using (shard = {TENANT} % 16)"
    );
    let estate = estate_with(&ddl, "insert into drafts values (1, 1)").await;
    assert_stays(&estate, "cannot tell whose rows are in public.drafts").await;
}

#[tokio::test]
async fn a_column_that_may_not_hold_the_owners_id_attributes_nothing() {
    let ddl = format!(
        "create function label() returns text language sql stable as $$ select 'org_' || {TENANT} $$;
         create table labelled (label text); create policy own on labelled using (label = label());
         create table transfers (payer bigint, payee bigint);
         create policy own on transfers using (payer = {TENANT} or payee = {TENANT});
         create table accounts (account bigint); create policy own on accounts using (account = {TENANT});
         create table ledger (account bigint)"
    );
    let fill = "insert into labelled values ('org_1'); insert into transfers values (1, 2); insert into ledger values (1)";
    let estate = estate_with(&ddl, fill).await;
    assert_stays(&estate, "whose rows are in public.labelled, public.ledger, public.transfers. ").await;
}

#[tokio::test]
async fn the_rows_of_an_ignored_table_still_go_with_their_tenant() {
    let ddl = "create schema jobs; comment on schema jobs is 'landlord:ignore';
        create table jobs.queue (tenant_id bigint); create table jobs.version (n int);
        create table jobs.log (order_id bigint references public.orders)";
    let fill = "insert into jobs.queue values (1), (2); insert into jobs.version values (7);
        insert into jobs.log values (1), (null)";
    let estate = estate_with(ddl, fill).await;
    estate.ok("move acme --stamp east").await;
    let contents = "select concat_ws(' ', (table jobs.queue), (table jobs.log), (table jobs.version))";
    assert_eq!([estate.east.value(contents).await, estate.home.value(contents).await], ["1 1", "2 7"]);
}

#[tokio::test]
async fn a_table_that_cannot_be_attributed_must_be_empty_or_declared_common() {
    let ddl = "create table attachments (record int); create table unused (n int);
        create schema jobs; create table jobs.queue (n int); comment on schema jobs is 'landlord:common'";
    let estate =
        estate_with(ddl, "insert into attachments values (1); insert into jobs.queue values (1)").await;
    assert_stays(&estate, "whose rows are in public.attachments. ").await;
    estate.refused("export acme out", "COMMENT ON TABLE \"public\".\"attachments\"").await;

    estate.home.run("comment on table attachments is 'Stock photos. landlord:common'").await;
    estate.ok("move acme --stamp east").await;
    assert_eq!(estate.home.value("table attachments").await, "1");
}

#[tokio::test]
async fn rows_behind_nullable_keys_go_with_their_parents() {
    let ddl = secured("posts", "id int primary key")
        + "create table photos (id int primary key, post int references posts);
           create table comments (post int references posts, photo int references photos, body text)";
    let fill = "insert into posts values (1, 1), (2, 2); insert into photos values (1, 1), (2, 2);
        insert into comments values (1, null, 'a'), (null, 1, 'b'), (null, 2, 'c'), (null, null, 'lost'), (1, 2, 'both')";
    let estate = estate_with(&ddl, fill).await;
    estate.refused("export acme out", "whose foreign key is null").await;
    estate.home.run("delete from comments where body = 'lost'").await;
    assert_stays(&estate, "both to this tenant's rows and to another's").await;
    estate.home.run("delete from comments where body = 'both'").await;

    assert!(estate.ok("export acme out").await.contains("public.comments 2 rows"));
    estate.ok("move acme --stamp east").await;
    assert_eq!(estate.east.rows("select body from comments order by 1").await, [["a"], ["b"]]);
    assert_eq!(estate.home.value("select body from comments").await, "c");
}

#[tokio::test]
async fn a_row_that_would_outlive_its_parent_is_not_the_parents() {
    let ddl = "create table people (last_order bigint references orders on delete set null)";
    let estate = estate_with(ddl, "insert into people values (1)").await;
    assert_stays(&estate, "rows of people that are not the tenant's").await;
    estate.refused("export acme out", "cannot tell whose rows are in public.people").await;
}

/// Before PostgreSQL 18, which added PERIOD, a range can only be part of a key by equality.
#[tokio::test]
async fn a_key_with_a_range_leads_to_the_parent() {
    let estate = Estate::new().await;
    let (primary, period, stay) = match estate.home.cluster.major_version().await {
        18.. => ("during without overlaps", "period during", "[5,15)"),
        _ => ("during", "during", "[1,10)"),
    };
    let ddl = secured("rooms", &format!("id int4range, during int4range, primary key (id, {primary})"))
        + &format!(
            "create table stays (room int4range not null, during int4range not null,
                                 foreign key (room, {period}) references rooms (id, {period}))"
        );
    for database in [&estate.home, &estate.east] {
        database.run(&format!("set role migrator; {ddl}")).await;
    }
    let fill = format!(
        "insert into rooms values (1, '[1,2)', '[1,10)'), (1, '[1,2)', '[10,20)'), (2, '[1,2)', '[20,30)');
         insert into stays values ('[1,2)', '{stay}'), ('[1,2)', '[20,30)')"
    );
    estate.home.run(&fill).await;
    estate.ok("move acme --stamp east").await;
    assert_eq!(estate.east.value("select during from stays").await, stay);
    assert_eq!(estate.home.value("select during from stays").await, "[20,30)");
}

#[tokio::test]
async fn a_policy_that_hides_rows_by_a_function_is_caught() {
    let ddl = secured("secrets", "n int")
        + "create policy staff on secrets as restrictive using (current_setting('app.role', true) = 'staff')";
    let estate = estate_with(&ddl, "insert into secrets values (1, 1)").await;
    assert_stays(&estate, "the policies on public.secrets may hide").await;
}

#[tokio::test]
async fn the_common_rows_that_a_tenant_refers_to_must_be_equal_at_the_destination() {
    let ddl = "create table zones (id int primary key, name text);
        create table currencies (id int primary key, code text, zone int references zones,
                                 seeded timestamptz default clock_timestamp());
        comment on table zones is 'landlord:common'; comment on table currencies is 'landlord:ignore';
        insert into zones values (1, 'Europe'); insert into currencies values (1, 'EUR', 1), (2, 'JPY', 1);"
        .to_owned()
        + &secured("prices", "currency int references currencies");
    let estate = estate_with(&ddl, "insert into prices values (1, 1), (2, 2)").await;
    estate.refused("move acme --stamp east", "rows of public.currencies that are missing or different").await;
    estate.home.run("comment on column currencies.seeded is 'landlord:ignore'").await;
    estate.east.run("update zones set name = 'Asia'; delete from currencies where id = 2").await;
    estate.refused("move acme --stamp east", "rows of public.zones").await;
    estate.east.run("update zones set name = 'Europe'").await;
    estate.ok("export acme out").await;
    estate.ok("move acme --stamp east").await;

    estate.east.run("update currencies set code = 'JPY'; delete from prices").await;
    estate.refused("restore acme out --replace", "--accept-common").await;
    estate.ok("restore acme out --replace --accept-common").await;
    assert_eq!(estate.east.value("select currency from prices").await, "1");
}

#[tokio::test]
async fn a_key_to_another_tenants_row_does_not_come_to_mean_a_third_ones() {
    let ddl = secured("posts", "id int primary key") + &secured("replies", "post int references posts");
    let estate =
        estate_with(&ddl, "insert into posts values (2, 1); insert into replies values (1, 1)").await;
    estate.east.run("insert into posts values (3, 1)").await;
    estate.refused("move acme --stamp east", "rows of public.posts that are missing or different").await;
}
