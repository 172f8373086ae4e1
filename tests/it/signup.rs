//! Tenants and logins that the pooler has yet to hear of, and a catalog that cannot say whether they exist.

use std::time::Instant;

use futures_util::future::join_all;

use crate::support::*;

/// With this and a long `poll_interval`, a pooler learns of a change within seconds only by asking.
pub async fn silence_notifications(estate: &Estate) {
    estate
        .sql(
            "do $$begin
                 execute replace(pg_get_functiondef('note_change'::regproc), 'NOTIFY landlord_catalog;', '');
             end$$",
        )
        .await;
}

async fn unnotified() -> (Estate, Pooler) {
    let estate = Estate::new().await;
    silence_notifications(&estate).await;
    let pooler = estate.pooler("poll_interval = '1h'").await;
    (estate, pooler)
}

async fn add_tenant(estate: &Estate, id: u32) {
    estate.sql(&format!("insert into tenants (name, id, tier) values ('t{id}', '{id}', 'small')")).await;
}

async fn refusal(pooler: &Pooler, user: &str) -> String {
    pooler.startup(user).password("wrong").connect().await.unwrap_err().code
}

#[tokio::test]
async fn a_service_login_can_choose_a_new_tenant_in_every_way() {
    let (estate, pooler) = unnotified().await;
    let mut web = pooler.wire("web").await;
    let ways: [&[&str]; 4] = [
        &["set app.tenant_id = 'ID'"],
        &["begin", "set local app.tenant_id = 'ID'"],
        &["begin; select set_config('app.tenant_id', 'ID', true)"],
        &["begin", "select now()", "set local app.tenant_id = 'ID'"],
    ];
    for (id, way) in (10..).zip(ways) {
        add_tenant(&estate, id).await;
        for sql in way {
            web.rows(&sql.replace("ID", &id.to_string())).await;
        }
        assert_eq!(web.value("show app.tenant_id").await, id.to_string());
        web.rows("commit").await;
        web.rows("reset app.tenant_id").await;
    }
    add_tenant(&estate, 20).await;
    let bound = [message::unnamed("select set_config('app.tenant_id', $1, true)", &["20"]), message::sync()];
    assert_eq!(web.exchange(&bound).await.rows(), [["20"]]);
    assert_eq!(web.error("set app.tenant_id = '99'").await.code, "42501");
}

#[tokio::test]
async fn a_new_tenant_login_or_membership_can_log_in_at_once() {
    let (estate, pooler) = unnotified().await;
    let tenant_of =
        async |startup: Startup| startup.connect().await.unwrap().value("show app.tenant_id").await;
    add_tenant(&estate, 3).await;
    assert_eq!(tenant_of(pooler.startup("web.t3")).await, "3");
    add_tenant(&estate, 4).await;
    assert_eq!(tenant_of(pooler.startup("web").parameter("app.tenant_id", "4")).await, "4");

    assert_eq!(refusal(&pooler, "carol").await, "28P01");
    estate
        .sql(&format!("insert into users values ('carol', '{PASSWORD}', 't5'), ('jobs', '{PASSWORD}', null)"))
        .await;
    add_tenant(&estate, 5).await;
    assert_eq!(tenant_of(pooler.startup("carol")).await, "5");
    let mut jobs = pooler.wire("jobs").await;
    estate.sql("insert into memberships values ('jobs', 't3')").await;
    assert_eq!(tenant_of(pooler.startup("jobs.t3")).await, "3");
    estate.sql("insert into memberships values ('jobs', 't4')").await;
    jobs.rows("set app.tenant_id = '4'").await;
}

#[tokio::test]
async fn a_flood_of_unknown_names_neither_floods_the_catalog_nor_keeps_a_new_tenant_out() {
    let db = Database::new().await;
    db.run(&format!(
        "create table accounts (slug text, id bigint, secret text default '{PASSWORD}');
         create sequence reads; grant select on accounts to maintainer; grant usage on reads to maintainer;
         create function counted() returns setof accounts language sql
             as 'select nextval(''reads''); select pg_sleep(0.005); table accounts'"
    ))
    .await;
    let catalog = format!(
        "[users.any]\npassword = '{PASSWORD}'\ntenants = ['*']\n[catalog]\nurl = '{}'\npoll_interval = '1h'\n\
         tenants_query = \"select slug as name, id, 'standard' as tier from counted()\"\n\
         users_query = \"select slug || '_app' as name, secret as password, slug as tenant from accounts\"",
        db.url("maintainer")
    );
    let began = Instant::now();
    let pooler = Setup::new(&db).more(&catalog).start().await;
    let flood = join_all((0..20).map(async |client| {
        let mut any = pooler.wire("any").await;
        for attempt in 0..40 {
            let unknown = format!("set app.tenant_id = 'no-{client}-{attempt}'");
            assert_eq!(any.error(&unknown).await.code, "42501");
        }
    }));
    let sign_ups = async {
        let mut any = pooler.wire("any").await;
        for id in (10..16).step_by(2) {
            db.run(&format!("insert into accounts values ('t{id}', {id})")).await;
            any.rows(&format!("set app.tenant_id = '{id}'")).await;
            let next = id + 1;
            db.run(&format!("insert into accounts values ('t{next}', {next})")).await;
            let mut own = pooler.wire(&format!("t{next}_app")).await;
            assert_eq!(own.value("show app.tenant_id").await, next.to_string());
        }
        db.run("insert into accounts values ('twice', 30), ('twice', 31)").await;
        assert_eq!(any.error("set app.tenant_id = '30'").await.code, "42501");
    };
    tokio::join!(flood, sign_ups);
    let reads: u128 = db.value("select last_value from reads").await.parse().unwrap();
    assert!(reads <= 20 + began.elapsed().as_millis() / 20, "{reads} reads in {:?}", began.elapsed());
}

#[tokio::test]
async fn a_login_that_only_the_catalog_could_judge_is_told_to_try_again() {
    let estate = Estate::new().await;
    let (mut pooler, cable) = estate.pooler_on_a_cable("").await;
    cable.cut();
    pooler.logged("the catalog is unavailable").await;
    assert_eq!(refusal(&pooler, "alice").await, "28P01");
    assert_eq!(refusal(&pooler, "newcomer").await, "57P03");

    pooler.serve().await;
    for user in ["alice", "web.acme"] {
        assert_eq!(pooler.startup(user).connect().await.unwrap_err().code, "57P03");
    }
    assert_eq!(refusal(&pooler, "web").await, "28P01");
    assert!(pooler.wire("web").await.error("set app.tenant_id = '1'").await.detail.contains("catalog"));
    cable.mend();
    eventually("alice can log in", async || pooler.startup("alice").connect().await.is_ok()).await;
    assert_eq!(refusal(&pooler, "newcomer").await, "28P01");
}

#[tokio::test]
async fn no_connection_stays_behind_a_lock_on_the_catalog() {
    const WAITING: &str =
        "select pid from pg_stat_activity where datname = current_database() and wait_event_type = 'Lock'";
    let estate = Estate::new().await;
    let pooler = estate.pooler("usage_interval = '200ms'").await;
    let locker = estate.catalog.client("migrator").await;
    locker
        .run("begin; set local search_path = landlord_catalog; lock version, tenants, usage, usage_batches")
        .await;
    pooler.wire("alice").await.rows("select 2").await;
    pooler.logged("the catalog is unavailable").await;
    pooler.logged("cannot flush usage").await;
    assert_eq!(refusal(&pooler, "newcomer").await, "57P03");

    let mut first = Vec::new();
    eventually("both connect again", async || {
        first = estate.catalog.rows(WAITING).await;
        first.len() == 2
    })
    .await;
    eventually("both give up", async || {
        let waiting = estate.catalog.rows(WAITING).await;
        assert!(waiting.len() <= 2, "{waiting:?}");
        waiting.iter().all(|pid| !first.contains(pid))
    })
    .await;
    locker.run("commit").await;
    eventually("the catalog answers", async || refusal(&pooler, "newcomer").await == "28P01").await;
}
