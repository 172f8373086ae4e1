//! Tenants, tiers and users that live in PostgreSQL.

use crate::support::*;

async fn admits(pooler: &Pooler, user: &str) -> bool {
    pooler.startup(user).connect().await.is_ok()
}

async fn until_admitted(pooler: &Pooler, user: &str) {
    eventually(&format!("{user} can log in"), async || admits(pooler, user).await).await;
}

async fn until_shown(client: &mut Wire, setting: &str, value: &str) {
    let sql = format!("select current_setting('{setting}', true)");
    eventually(&format!("{setting} is {value}"), async || client.value(&sql).await == value).await;
}

#[tokio::test]
async fn every_pooler_follows_plain_sql_on_the_tables() {
    let estate = Estate::new().await;
    let poolers = [estate.pooler("").await, estate.pooler("").await];
    estate
        .sql(&format!(
            "insert into tiers values ('gold', '{{\"max_connections\": 3}}');
             insert into tenants (name, id, tier) values ('initech', '3', 'gold');
             insert into users (name, password, tenant) values ('carol', '{PASSWORD}', 'initech'), ('jobs', '{PASSWORD}', null);
             insert into memberships values ('jobs', 'initech')"
        ))
        .await;
    for pooler in &poolers {
        until_admitted(pooler, "jobs.initech").await;
        assert_eq!(pooler.wire("carol").await.value("show app.tenant_id").await, "3");
        assert!(!admits(pooler, "jobs.acme").await);
    }
    estate.sql("update memberships set tenant = 'acme'; delete from users where name = 'carol'").await;
    for pooler in &poolers {
        until_admitted(pooler, "jobs.acme").await;
        assert!(!admits(pooler, "jobs.initech").await && !admits(pooler, "carol").await);
    }
    estate.sql("truncate tenants cascade").await;
    eventually("acme is gone", async || !admits(&poolers[0], "alice").await).await;
}

#[tokio::test]
async fn options_can_make_a_login_that_has_no_tenant() {
    let estate = Estate::new().await;
    estate
        .sql(&format!(
            r#"insert into users (name, password, options) values
                   ('watcher', '{PASSWORD}', '{{"monitor": true}}'), ('idle', '{PASSWORD}', '{{"admin": false}}'),
                   ('both', '{PASSWORD}', '{{"admin": true}}');
               insert into memberships values ('both', 'acme')"#
        ))
        .await;
    let pooler = estate.pooler("").await;
    let mut watcher = pooler.startup("watcher").database("landlord").connect().await.unwrap();
    assert_eq!(watcher.rows("SHOW VERSION").await.len(), 1);
    assert!(admits(&pooler, "idle").await && !admits(&pooler, "both").await);
}

#[tokio::test]
async fn a_change_that_commits_after_a_later_one_is_not_missed() {
    let estate = Estate::new().await;
    let pooler = estate.pooler("").await;
    let slow = estate.catalog.client("migrator").await;
    slow.run("begin; insert into landlord_catalog.tenants (name, id, tier) values ('slow', '3', 'small')")
        .await;
    estate.sql("insert into tenants (name, id, tier) values ('quick', '4', 'small')").await;
    until_admitted(&pooler, "web.quick").await;
    slow.run("commit").await;
    until_admitted(&pooler, "web.slow").await;
}

#[tokio::test]
async fn a_bulk_load_arrives_whole() {
    let estate = Estate::new().await;
    let pooler = estate.pooler("").await;
    estate.sql("insert into tenants (name, id, tier) select 't' || n, n, 'small' from generate_series(10, 6000) n").await;
    until_admitted(&pooler, "web.t6000").await;
    assert!(admits(&pooler, "web.t10").await);
}

#[tokio::test]
async fn overrides_reach_open_connections_and_fall_back_to_the_tier() {
    let estate = Estate::new().await;
    let pooler = estate.pooler("").await;
    let (mut alice, mut bob) = (pooler.wire("alice").await, pooler.wire("bob").await);
    estate
        .ok("set acme --setting app.plan=custom --setting work_mem=7MB --limit statement_timeout=500ms")
        .await;
    until_shown(&mut alice, "app.plan", "custom").await;
    assert_eq!(alice.value("show work_mem").await, "7MB");
    assert_eq!(alice.error("select pg_sleep(30)").await.code, "57014");
    assert_eq!(bob.value("show app.plan").await, "small");
    assert!(estate.ok("show acme").await.contains("statement_timeout 500ms (tier: off)\n"));

    estate.ok("set acme --unset app.plan --unset statement_timeout").await;
    until_shown(&mut alice, "app.plan", "small").await;
    estate.refused("set acme --limit max_conections=3", "did you mean `max_connections`").await;
}

#[tokio::test]
async fn a_bad_row_takes_nothing_else_down() {
    let estate = Estate::new().await;
    let pooler = estate.pooler("").await;
    estate
        .sql(
            r#"insert into tenants (name, id, tier) values ('Bad Name', '5', 'small'), ('alias', '01', 'small'),
                   ('lost', '6', 'no-such-tier'), ('good', '7', 'small');
               insert into users (name, tenant) values ('no-password', 'acme');
               update tenants set overrides = '{"max_connections": "plenty"}' where name = 'acme'"#,
        )
        .await;
    until_admitted(&pooler, "web.good").await;
    assert!(admits(&pooler, "alice").await && admits(&pooler, "bob").await);
    assert!(!admits(&pooler, "web.alias").await && !admits(&pooler, "web.lost").await);
    pooler.logged("there is no tier `no-such-tier`").await;
    assert_eq!(estate.ok("list").await.matches(" rejected ").count(), 5);

    estate.sql("insert into tiers (name) values ('no-such-tier')").await;
    until_admitted(&pooler, "web.lost").await;
}

#[tokio::test]
async fn a_pooler_carries_on_while_the_catalog_is_down_and_catches_up_after() {
    let estate = Estate::new().await;
    let (mut pooler, cable) = estate.pooler_on_a_cable("").await;
    cable.cut();
    pooler.logged("the catalog is unavailable").await;
    estate.sql("update tenants set status = 'suspended' where name = 'globex'").await;
    pooler.console().await.rows("RELOAD").await;
    assert_eq!(pooler.wire("bob").await.value("select count(*) from orders").await, "10");
    cable.mend();
    eventually("globex is suspended", async || !admits(&pooler, "bob").await).await;

    cable.cut();
    pooler.serve().await;
    assert!(!admits(&pooler, "alice").await);
    cable.mend();
    until_admitted(&pooler, "alice").await;
}

#[tokio::test]
async fn tenants_and_users_can_come_from_a_query_by_a_role_that_may_only_read() {
    let db = Database::new().await;
    db.run(&format!(
        "create table accounts (slug text, id bigint, plan text, closed bool, secret text default '{PASSWORD}');
         insert into accounts values ('hooli', 7, 'standard', false); grant select on accounts to maintainer"
    ))
    .await;
    let catalog = format!(
        "[catalog]\nurl = '{}'\n\
         tenants_query = \"select slug as name, id, plan as tier, case when closed then 'suspended' end as status from accounts;\"\n\
         users_query = \"select slug || '_app' as name, secret as password, slug as tenant from accounts -- logins\"",
        db.url("maintainer")
    );
    let pooler = Setup::new(&db).more(&catalog).start().await;
    let mut client = pooler.wire("hooli_app").await;
    assert_eq!(client.value("show app.tenant_id").await, "7");

    // Nothing notifies here, so this is found by polling.
    db.run("insert into accounts values ('twice', 8, 'standard'), ('twice', 9, 'standard'), ('new', 10, 'standard')").await;
    until_admitted(&pooler, "new_app").await;
    assert!(!admits(&pooler, "twice_app").await);

    db.run("alter table accounts rename plan to package").await;
    pooler.logged("tenants_query failed").await;
    assert_eq!(client.value("select 1").await, "1");
    db.run("alter table accounts rename package to plan; update accounts set closed = true where id = 7")
        .await;
    eventually("hooli is suspended", async || client.query("select 1").await.error().is_some()).await;

    assert!(pooler.command(&["tenant", "list"]).await.success().contains("suspended"));
    assert!(pooler.command(&["tenant", "resume", "hooli"]).await.stderr.contains("tenants_query"));
}

#[tokio::test]
async fn the_server_role_cannot_reach_a_catalog_in_its_own_database() {
    let db = Database::new().await;
    db.run(
        "alter default privileges for role migrator grant all on schemas to app;
            alter default privileges for role migrator grant all on tables to app",
    )
    .await;
    let list = async |role: &str| {
        let config = Setup::new(&db).more(&format!("[catalog]\nurl = '{}'", db.url(role))).text();
        Pooler::prepare(&config).command(&["tenant", "list"]).await
    };
    assert!(list("app").await.stderr.contains("the server role app can reach the catalog"));
    list("migrator").await.success();
    assert_eq!(sqlstate(db.client("app").await.batch_execute("table landlord_catalog.users").await), "42501");

    db.run("grant usage on schema landlord_catalog to reporter").await;
    assert!(list("migrator").await.stderr.contains("the server role app can reach the catalog"));
}

#[tokio::test]
async fn a_catalog_from_a_newer_landlord_is_left_alone() {
    let estate = Estate::new().await;
    estate.sql("update version set version = 99").await;
    estate.refused("suspend acme", "upgrade Landlord").await;
}
