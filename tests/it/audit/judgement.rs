//! The findings that rest on the schema model's judgement of tables, policies and functions.

use super::{Audited, SEEN, SEEN_BY_NONE, UNRESTRICT, findings, kinds_of, report};
use crate::support::*;

#[tokio::test]
async fn learns_tenant_columns_from_policies_and_references() {
    let audited = Audited::new().await;
    let orgs = "create table orgs (id bigint primary key); select landlord.protect('orgs', 'id');
        create table \"Odd's\" (\"Org Id\" bigint primary key); select landlord.protect('\"Odd''s\"', 'Org Id');
        create table settings (id int primary key); grant select on orgs, settings to app";
    audited.accepts(orgs).await;
    audited.finds("create table \"Even's\" (\"Org Id\" bigint primary key)", &["no-row-security"]).await;
    audited.finds("create table plans (org bigint primary key references orgs)", &["no-row-security"]).await;
    audited.accepts("create table bills (tenant_id int); comment on table bills is 'landlord:ignore'").await;
}

#[tokio::test]
async fn finds_permissive_policies_that_open_a_table() {
    let audited = Audited::new().await;
    let tenant = "(select landlord.tenant_id()::bigint)";
    for (policy, seen) in [
        ("using (true)".to_owned(), &[SEEN, SEEN_BY_NONE][..]),
        ("for insert with check (true)".to_owned(), &[]),
        (format!("for update using (tenant_id = {tenant}) with check (id > 0)"), &[]),
        (format!("to reporter using (tenant_id = {tenant} or code = 'public')"), &[]),
        (format!("using (tenant_id = coalesce({tenant}, tenant_id))"), &[SEEN_BY_NONE]),
        (format!("using (tenant_id >= {tenant})"), &[SEEN]),
        (format!("using (id = {tenant} + 100 or {tenant} is null)"), &[SEEN_BY_NONE]),
    ] {
        audited
            .finds(
                &format!("{UNRESTRICT}; create policy hole on orders {policy}"),
                &[&["open-policy"], seen].concat(),
            )
            .await;
    }
}

#[tokio::test]
async fn accepts_policies_that_keep_to_the_tenant() {
    let sound = "
        create policy jobs on orders to maintainer using (true);
        create policy narrow on orders using (code <> ' OR ' and (select landlord.tenant_id()) = tenant_id::text);
        create function owns(bigint) returns boolean stable language sql return $1 = landlord.tenant_id()::bigint;
        create policy listed on orders using (tenant_id = any (array[landlord.tenant_id()::bigint]) or owns(id));
        create policy by_function on orders using (owns(tenant_id));
        create table fenced (tenant_id bigint primary key);
        create policy anyone on fenced using (true);
        select landlord.protect('fenced');
        create table lines (tenant_id bigint, id int, primary key (tenant_id, id));
        alter table lines enable row level security, force row level security;
        create policy by_parent on lines using (exists (select from orders o where o.tenant_id = lines.tenant_id));
        grant select on fenced, lines to app";
    Audited::new().await.accepts(sound).await;
}

#[tokio::test]
async fn finds_security_definer_functions_that_bypass_policies() {
    let audited = Audited::new().await;
    let define = |name: &str, body: &str| {
        format!(
            "create function {name}() returns void security definer language plpgsql as $$ begin {body}; end $$;"
        )
    };
    audited.accepts(&define("harmless", "perform from countries")).await;
    audited.accepts(&format!("set role migrator; {}", define("confined", "perform from orders"))).await;
    audited
        .accepts(&(define("private", "perform from orders") + "revoke all on function private from public"))
        .await;
    for (name, body) in
        [("direct", "perform from Orders"), ("nested", "perform direct()"), ("dynamic", "execute 'x'")]
    {
        audited.finds(&define(name, body), &["security-definer"]).await;
    }
}

#[tokio::test]
async fn finds_immutable_policy_helpers() {
    let audited = Audited::new().await;
    let sound = "create function doubled(int) returns int immutable language sql return $1 * 2;
        create function inner_id() returns bigint stable language sql return landlord.tenant_id()::bigint;
        create function me() returns bigint stable language plpgsql as 'begin return inner_id(); end';
        alter policy landlord_tenant on orders using (tenant_id = me() and doubled(id) > 0)";
    audited.accepts(sound).await;
    audited.finds("alter function me immutable", &["immutable-helper"]).await;
}

#[tokio::test]
async fn finds_immutable_functions_whose_result_varies() {
    let audited = Audited::new().await;
    for (name, query, severity) in [
        ("first_code", "select min(code) from orders", "grave"),
        ("viewer", "select current_setting('app.user_id')", "warning"),
        ("first_country", "select min(code) from countries", "note"),
        ("today", "select now()::text", "note"),
    ] {
        audited
            .db
            .run(&format!("create function {name}() returns text immutable language sql as $${query}$$"))
            .await;
        let (_, mut found) = report(&audited.setup.text()).await;
        found.retain(|finding| finding["kind"] == "immutable-helper");
        assert_eq!(Vec::from_iter(found.iter().map(|finding| &finding["severity"])), [severity], "{name}");
        audited.db.run(found[0]["fix"].as_str().unwrap()).await;
    }
    audited.accepts("create extension citext; create extension pg_trgm; create extension pgcrypto").await;
    audited.accepts("alter function viewer immutable; comment on function viewer is 'landlord:ignore'").await;
    let reads_tenant =
        "alter function first_code immutable; comment on function first_code is 'landlord:ignore'";
    audited.finds(reads_tenant, &["immutable-helper"]).await;
}

#[tokio::test]
async fn what_the_pooler_would_refuse_is_grave() {
    let Audited { db, setup } = Audited::new().await;
    let views =
        "create table bills (tenant_id int primary key); create view owed as select count(*) from bills;
        create schema hooli; create view hooli.codes as select code from orders;
        grant usage on schema hooli to app; grant select on owed, hooli.codes to app";
    db.run(views).await;
    let config = setup.more("[tenants.hooli]\nid = '4'\ntier = 'standard'\nschema = 'hooli'").text();
    let found = findings(&config).await;
    let grave =
        found.iter().filter(|finding| finding["severity"] == "grave").map(|finding| &finding["object"]);
    assert_eq!(Vec::from_iter(grave), ["public.bills", "hooli.codes", "public.owed"], "{found:#?}");
}

#[tokio::test]
async fn a_mark_holds_for_a_whole_schema_and_common_overrules_only_an_inference() {
    let audited = Audited::new().await;
    let marked = "create table orgs (org bigint primary key); select landlord.protect('orgs', 'org');
        create table featured (org bigint references orgs); comment on table featured is 'landlord:common';
        create schema jobs; create table jobs.queue (tenant_id bigint); comment on schema jobs is 'landlord:ignore'";
    audited.accepts(marked).await;
    let owned = "create table bills (tenant_id int primary key); comment on table bills is 'landlord:common'";
    audited.finds(owned, &["no-row-security"]).await;
}

#[tokio::test]
async fn finds_forgeable_policies() {
    let audited = Audited::new().await;
    let plain = "tenant_id = current_setting('App.tenant_id')::bigint";
    audited
        .finds(
            &format!("{UNRESTRICT}; alter policy landlord_access on orders using ({plain})"),
            &["forgeable-policy"],
        )
        .await;
    audited
        .finds(&format!("{UNRESTRICT}; create policy old on orders using ({plain})"), &["forgeable-policy"])
        .await;

    let unsealed = Setup::new(&audited.db).text();
    let unseal = ["install", "--unseal", "--url", &audited.db.url("migrator")];
    Pooler::prepare(&unsealed).command(&unseal).await.success();
    let found = findings(&unsealed).await;
    assert_eq!(kinds_of(&found), ["forgeable-policy"]);
    assert_eq!(found[0]["severity"], "warning");
    assert_eq!(kinds_of(&audited.findings().await), ["seal-not-installed", "forgeable-policy"]);
}

#[tokio::test]
async fn the_probe_catches_a_policy_that_only_looks_right() {
    let audited = Audited::new().await;
    let wrong =
        "create function me() returns bigint stable language sql return 3 - landlord.tenant_id()::bigint;
        drop policy landlord_tenant on orders; alter policy landlord_access on orders using (tenant_id = me())";
    audited.db.run(wrong).await;
    assert_eq!(kinds_of(&audited.findings().await), [SEEN]);
}
