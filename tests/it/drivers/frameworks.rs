//! Frameworks and job queues with their own migration tools, set up as docs/frameworks.md says.

use super::application::Application;
use crate::support::*;

/// For the programs that bring no migration of this table.
const INVOICES: &str = "
    create table invoices (id serial primary key, tenant_id int not null, total int not null);
    select landlord.protect('invoices', 'tenant_id')";

async fn expect_protected_invoices(db: &Database) {
    let policies = "select polname from pg_policy join pg_class c on c.oid = polrelid
        where relname = 'invoices' and relrowsecurity and relforcerowsecurity
            and pg_get_expr(polqual, polrelid) like '%landlord.tenant_id()%' order by 1";
    assert_eq!(db.rows(policies).await, [["landlord_access"], ["landlord_tenant"]]);
}

/// An application on a server of its own, where the owner may create databases from a prepared template.
async fn in_development(folder: &str) -> Application {
    let db = Database::empty_on(&Cluster::new().await).await;
    db.run("alter role migrator createdb").await;
    let application = Application::on(db).await.with(folder).await;
    application.follow("Databases that tools create").await;
    application
}

#[tokio::test]
async fn prisma_works_with_its_migrations() {
    let application = Application::new().await.with("prisma").await;
    application.follow("Prisma").await;
    application.shell("node app.js").await.success();
    application.expect_invoices_for_each_tenant(110).await;
}

#[tokio::test]
async fn prisma_replays_protection_in_its_shadow_database_and_finds_no_drift() {
    let application = in_development("prisma").await;
    application.db.run(&format!("create database {} owner migrator", application.second.name)).await;
    let output = application.follow("The shadow database").await;
    assert!(output.contains("No difference detected"), "{output}");
}

#[tokio::test]
async fn drizzle_works_with_its_migrations_and_push_keeps_the_policies() {
    let application = Application::new().await.with("drizzle").await;
    application.follow("Drizzle").await;
    application.migrate("drop index invoices_tenant_id_index").await;
    application.follow("Pushing a schema").await;
    assert_eq!(application.db.value("select to_regclass('invoices_tenant_id_index') is not null").await, "t");
    expect_protected_invoices(&application.db).await;
    application.shell("node app.js").await.success();
    application.expect_invoices_for_each_tenant(110).await;
}

#[tokio::test]
async fn the_guard_stops_a_drizzle_push_that_would_drop_the_policies() {
    let application = Application::new().await.with("drizzle").await;
    application.migrate(INVOICES).await;
    let path = application.pooler.dir().join("schema.js");
    let schema = std::fs::read_to_string(&path).unwrap();
    std::fs::write(path, schema.replace(", ...landlordPolicies()", "")).unwrap();
    let push = application.shell("npx drizzle-kit push").await;
    assert!(push.stderr.contains("42501"), "{push:?}");
    expect_protected_invoices(&application.db).await;
}

#[tokio::test]
async fn active_record_works_with_its_migrations_and_a_loaded_schema_is_protected() {
    let application = in_development("rails").await;
    application.follow("Rails").await;
    application.shell("DATABASE_URL=$MIGRATION_URL rake db:rollback db:migrate").await.success();
    assert_eq!(application.db.value("select count(*) from schema_migrations").await, "2");
    application.shell("ruby app.rb").await.success();
    application.expect_invoices_for_each_tenant(110).await;

    application.follow("Loading schema.rb").await;
    expect_protected_invoices(&application.second).await;
}

#[tokio::test]
async fn pgx_works() {
    let application = Application::new().await.with("pgx").await;
    application.shell("go run main.go").await.success();
    application.expect_invoices_for_each_tenant(110).await;
}

#[tokio::test]
async fn pg_boss_runs_each_job_once_as_its_tenant() {
    let application = Application::new().await.with("queues").await;
    application.migrate(INVOICES).await;
    application.shell("node pg_boss_migrate.js").await.success();
    application.follow("pg-boss").await;
    application.shell("node pg_boss.js").await.success();
    application.expect_invoices_for_each_tenant(10).await;
}

#[tokio::test]
async fn graphile_worker_is_notified_of_each_job_and_runs_it_once_as_its_tenant() {
    let application = Application::new().await.with("queues").await;
    application.migrate(INVOICES).await;
    application.follow("graphile-worker").await;
    application.shell("node graphile_worker.js").await.success();
    application.expect_invoices_for_each_tenant(10).await;
}

#[tokio::test]
async fn a_user_is_looked_up_before_the_tenant_is_known() {
    let application = Application::new().await;
    application.follow("Finding a user's tenant").await;
    application.db.run("insert into users values (1, 'ann@example.com'), (2, 'ben@example.com')").await;
    let web = application.pooler.client("web").await;
    assert_eq!(web.value("select tenant_of('ben@example.com')").await, "2");
    assert_eq!(web.value("select tenant_of('nobody@example.com') is null").await, "t");
    assert_eq!(sqlstate(web.simple_query("table users").await), "42501");
    web.run("set app.tenant_id = '2'").await;
    assert_eq!(web.rows("select email from users").await, [["ben@example.com"]]);
    application.pooler.command(&["check"]).await.success();
}

#[tokio::test]
async fn a_tenant_loads_a_file_with_psql_and_its_dump_restores() {
    let application = Application::new().await;
    application.migrate(INVOICES).await;
    application.db.run("insert into invoices (tenant_id, total) values (2, 99)").await;
    std::fs::write(application.pooler.dir().join("invoices.csv"), "total\r\n10\r\n20\r\n").unwrap();
    assert_eq!(application.follow("Bulk loads").await, "COPY 2\n");

    let copy = &application.second;
    application.db.run(&format!("create database {} owner migrator template template0", copy.name)).await;
    application.follow("A tenant's dump").await;
    assert_eq!(copy.rows("table invoices order by id").await, [["2", "1", "10"], ["3", "1", "20"]]);
    assert_eq!(copy.value("select nextval('invoices_id_seq')").await, "4");
    expect_protected_invoices(copy).await;
}
