//! A tenant's schema and settings apply to its own work only.

use crate::support::*;

const READ: &str = "table memos";

async fn with_schemas() -> Pooler {
    let db = Database::new().await;
    for schema in ["acme", "globex", "public"] {
        db.run(&format!(
            "create schema if not exists {schema}; create table {schema}.memos as select 'of {schema}' as body;
             grant usage on schema {schema} to app; grant all on {schema}.memos to app"
        ))
        .await;
    }
    let mut text = Setup::new(&db).text().replace(r#"["acme", "globex"]"#, r#"["*"]"#);
    for name in ["acme", "globex"] {
        let section = format!("[tenants.{name}]\n");
        text = text.replace(
            &section,
            &format!("{section}schema = '{name}'\nsettings = {{ app.plan = '{name}' }}\n"),
        );
    }
    Pooler::start(&text).await
}

#[tokio::test]
async fn an_override_holds_for_the_tenant_that_it_was_made_under() {
    let pooler = with_schemas().await;
    let mut web = pooler.wire("web").await;
    let look = "select body, current_setting('app.plan', true), current_setting('work_mem') from memos";
    web.rows("set app.tenant_id = 1").await;
    web.rows("set search_path = acme, pg_catalog; set app.plan = 'trial'; set work_mem = '9MB'").await;
    assert_eq!(web.rows(look).await, [["of acme", "trial", "9MB"]]);
    let for_one_transaction = format!("set local app.tenant_id = 2; {look}");
    assert_eq!(web.rows(&for_one_transaction).await, [["of globex", "globex", "9MB"]]);
    assert_eq!(web.rows(look).await, [["of acme", "trial", "9MB"]]);
    for (id, expected) in [(3, ["of public", ""]), (2, ["of globex", "globex"]), (1, ["of acme", "acme"])] {
        web.rows(&format!("set app.tenant_id = {id}")).await;
        assert_eq!(web.rows(look).await[0][..2], expected);
    }
}

#[tokio::test]
async fn a_search_path_from_before_the_choice_gives_way_to_the_tenants() {
    let pooler = with_schemas().await;
    let at_login = pooler.startup("web").parameter("search_path", "acme").connect().await.unwrap();
    let mut by_set = pooler.wire("web").await;
    by_set.rows("set search_path = acme").await;
    for mut web in [at_login, by_set] {
        assert_eq!(web.value(&format!("set local app.tenant_id = 2; {READ}")).await, "of globex");
        for late in ["begin", "select 1", "set local app.tenant_id = 2"] {
            web.rows(late).await;
        }
        assert_eq!(web.value(&format!("{READ}; commit")).await, "of globex");
        for deferred in ["begin", "set local search_path = acme", "set local app.tenant_id = 2"] {
            web.rows(deferred).await;
        }
        assert_eq!(web.value(&format!("{READ}; commit")).await, "of globex");
        assert_eq!(web.value("show search_path").await, "acme");
        web.rows("set app.tenant_id = 2").await;
        assert_eq!(web.value(&format!("reset search_path; {READ}")).await, "of globex");
    }
}

#[tokio::test]
async fn work_outside_a_choice_is_refused_and_does_not_run_in_that_tenants_schema() {
    let pooler = with_schemas().await;
    for before in ["reset app.tenant_id", "set app.tenant_id = 1"] {
        for text in [
            "delete from memos; set app.tenant_id = 2",
            "begin; set local app.tenant_id = 2; commit; delete from memos",
            "begin; set app.tenant_id = 2; rollback; delete from memos",
            "begin; set local app.tenant_id = 2; commit and chain; delete from memos",
            "set app.tenant_id = 2; reset app.tenant_id; delete from memos",
            "set search_path = acme; set app.tenant_id = 2; delete from memos",
            "begin; set local search_path = acme; set local app.tenant_id = 2; delete from memos",
            "set app.plan = 'free'; set app.tenant_id = 2",
            "begin; savepoint a; set local app.tenant_id = 2",
            "begin; select set_config('app.tenant_id', '2', true) where false",
        ] {
            let mut web = pooler.wire("web").await;
            web.rows(before).await;
            assert_eq!(web.error(text).await.code, "42501", "{text}");
        }
    }
    let mut web = pooler.wire("web").await;
    web.rows("set app.tenant_id = 1").await;
    assert_eq!(web.error("set search_path = acme; set app.tenant_id = 3").await.code, "42501");
    web.rows("reset app.tenant_id").await;
    web.rows("begin; select 1").await;
    assert_eq!(web.error("delete from memos; set local app.tenant_id = 2").await.code, "42501");
    web.rows("rollback").await;
    let harmless = "reset all; select set_config('app.user_id', '7', true); set local app.tenant_id = 2";
    assert_eq!(web.rows(&format!("{harmless}; {READ}")).await.concat(), ["7", "of globex"]);
}
