//! `landlord check`: each finding on a schema that has the fault, and not once the printed fix is applied.

mod judgement;

use serde_json::Value;

use crate::support::*;

const KEY: &str = "seal_key = \"5e5e5e5e5e5e5e5e5e5e5e5e5e5e5e5e5e5e5e5e5e5e5e5e5e5e5e5e5e5e5e5e\"";

const SOUND_SCHEMA: &str = "
    revoke create on schema public from public;
    grant create on schema public to migrator;
    set role migrator;
    create table orders (tenant_id bigint, id int, code text, primary key (tenant_id, id));
    insert into orders values (1, 1, 'a'), (2, 2, 'b');
    select landlord.protect('orders', 'tenant_id');
    create table countries (code text primary key);
    grant select, insert, update, delete on orders, countries to app";

/// A sealed database with nothing wrong in it.
struct Audited {
    db: Database,
    setup: Setup,
}

impl Audited {
    async fn new() -> Audited {
        let db = Database::empty().await;
        let setup = Setup::new(&db).database(KEY);
        Pooler::prepare(&setup.text()).command(&["install", "--url", &db.url("migrator")]).await.success();
        db.run(SOUND_SCHEMA).await;
        Audited { db, setup }
    }

    async fn findings(&self) -> Vec<Value> {
        findings(&self.setup.text()).await
    }

    /// `fault`, run by the superuser, gives exactly `kinds`, and their fixes leave nothing to find.
    async fn finds(&self, fault: &str, kinds: &[&str]) {
        self.db.run(fault).await;
        mends(&self.db, &self.setup.text(), kinds).await;
    }

    async fn accepts(&self, sql: &str) {
        self.db.run(sql).await;
        assert_eq!(self.findings().await, [] as [Value; 0], "{sql}");
    }
}

async fn report(config: &str) -> (Option<i32>, Vec<Value>) {
    let outcome = Pooler::prepare(config).command(&["check", "--json"]).await;
    let report: Value = serde_json::from_str(&outcome.stdout).unwrap_or_else(|_| panic!("{outcome:?}"));
    let audits = report["audits"].as_array().unwrap();
    assert!(audits.iter().all(|audit| audit["error"].is_null()), "{report:#}");
    (outcome.code, audits.iter().flat_map(|audit| audit["findings"].as_array().unwrap().clone()).collect())
}

/// All but the notes, which is what the exit code must follow.
async fn findings(config: &str) -> Vec<Value> {
    let (code, mut findings) = report(config).await;
    findings.retain(|finding| finding["severity"] != "note");
    assert_eq!(code, Some(i32::from(!findings.is_empty())));
    findings
}

fn kinds_of(findings: &[Value]) -> Vec<&str> {
    findings.iter().map(|finding| finding["kind"].as_str().unwrap()).collect()
}

async fn mends(db: &Database, config: &str, kinds: &[&str]) {
    let found = findings(config).await;
    assert_eq!(kinds_of(&found), kinds, "{found:#?}");
    for finding in &found {
        db.run(finding["fix"].as_str().unwrap()).await;
    }
    assert_eq!(findings(config).await, [] as [Value; 0], "after the fixes of {found:#?}");
}

const UNRESTRICT: &str = "drop policy landlord_tenant on orders";
const SEEN: &str = "foreign-rows-seen";
const SEEN_BY_NONE: &str = "rows-seen-without-tenant";

#[tokio::test]
async fn finds_privileged_and_owning_server_roles() {
    let audited = Audited::new().await;
    let role = format!("{}_app", audited.db.name);
    let config = audited.setup.text().replace("//app:", &format!("//{role}:"));
    let create = format!(
        "create role {role} login password '{PASSWORD}'; grant select on orders to {role}; create role {role}_owner"
    );
    audited.db.run(&create).await;
    for (fault, kinds) in [
        (format!("alter role {role} superuser"), &["privileged-role", SEEN, SEEN_BY_NONE][..]),
        (format!("alter role {role} bypassrls"), &["privileged-role", SEEN, SEEN_BY_NONE]),
        (format!("grant maintainer to {role}"), &["privileged-role"]),
        (format!("grant pg_read_server_files to {role}"), &["privileged-role"]),
        (format!("grant migrator to {role}"), &["owning-role", "seal-key-readable"]),
        (format!("alter table orders owner to {role}"), &["owning-role"]),
        (format!("alter table orders owner to {role}_owner; grant {role}_owner to {role}"), &["owning-role"]),
    ] {
        audited.db.run(&fault).await;
        mends(&audited.db, &config, kinds).await;
    }
}

#[tokio::test]
async fn finds_helpers_and_views_that_a_tenant_could_redefine() {
    let audited = Audited::new().await;
    let sound = "create function me() returns text stable language sql return landlord.tenant_id();
        create view atlas as table countries";
    audited.accepts(sound).await;
    audited.finds("alter function me owner to app", &["owning-role"]).await;
    audited.finds("alter view atlas owner to app", &["owning-role"]).await;
}

#[tokio::test]
async fn audits_the_catalogs_tenants_and_reports_its_invalid_entries() {
    let (Audited { db, setup }, catalog) = (Audited::new().await, Database::empty().await);
    let config = setup.more(&format!("[catalog]\nurl = \"{}\"", catalog.url("migrator"))).text();
    let pooler = Pooler::prepare(&config);
    pooler.command(&["tenant", "add", "hooli", "--id", "4", "--tier", "standard"]).await.success();
    assert_eq!(findings(&config).await, [] as [Value; 0]);

    db.run("create schema hooli; grant usage on schema hooli to app").await;
    catalog.run("update landlord_catalog.tenants set schema = 'hooli'").await;
    assert_eq!(kinds_of(&findings(&config).await), ["shared-schema"]);

    catalog.run("update landlord_catalog.tenants set tier = 'gone'").await;
    let outcome = pooler.command(&["check"]).await;
    assert!(outcome.code == Some(1) && outcome.stdout.contains("invalid tenant hooli"), "{outcome:?}");
}

#[tokio::test]
async fn finds_tables_without_row_security_force_or_a_policy() {
    let audited = Audited::new().await;
    audited
        .finds("alter table orders disable row level security", &["no-row-security", SEEN, SEEN_BY_NONE])
        .await;
    audited.finds("alter table orders no force row level security", &["not-forced"]).await;
    audited.finds("drop policy landlord_access on orders", &["no-policy"]).await;
    audited.finds("alter policy landlord_access on orders to maintainer", &["no-policy"]).await;
}

#[tokio::test]
async fn finds_unprotected_partitions() {
    let audited = Audited::new().await;
    let events = "create table events (tenant_id bigint, day int, primary key (tenant_id, day)) partition by list (day);
        create table events_1 partition of events for values in (1);
        select landlord.protect('events'); grant select on events, events_1 to app";
    audited.accepts(events).await;
    let later = "create table events_2 partition of events for values in (2);
        insert into events values (2, 2); grant select on events_2 to app";
    audited.finds(later, &["unprotected-partition", SEEN, SEEN_BY_NONE]).await;
}

#[tokio::test]
async fn finds_views_that_bypass_policies() {
    let audited = Audited::new().await;
    audited
        .accepts("set role migrator; create view sound as table orders; grant select on sound to app")
        .await;
    audited.accepts("create view hidden as select code from orders").await;
    let outer = "grant select on hidden to migrator; set role migrator;
        create view around as table hidden; grant select on around to app";
    audited.finds(outer, &["bypassing-view"]).await;
    let direct = "create view everything as table orders; grant select on everything to app";
    audited.finds(direct, &["bypassing-view", SEEN, SEEN_BY_NONE]).await;
}

#[tokio::test]
async fn finds_materialized_views_of_tenant_rows() {
    let audited = Audited::new().await;
    let sound = "create materialized view atlas as table countries; grant select on atlas to app;
        create view codes as select code from orders; create materialized view copied as table codes";
    audited.accepts(sound).await;
    audited.finds("grant select on copied to reporter", &["materialized-view"]).await;
    audited
        .finds(
            "create view window_on as table copied; grant select on window_on to app",
            &["materialized-view"],
        )
        .await;
}

#[tokio::test]
async fn finds_truncate_and_trigger_grants() {
    let audited = Audited::new().await;
    audited.accepts("grant truncate on orders to maintainer; grant all on countries to app").await;
    audited.finds("grant truncate on orders to public, reporter", &["truncate-grant"]).await;
    audited.finds("grant all on orders to app", &["truncate-grant", "trigger-grant"]).await;
}

#[tokio::test]
async fn finds_unique_constraints_without_the_tenant_column() {
    let audited = Audited::new().await;
    audited.accepts("alter table orders add unique (code, tenant_id)").await;
    for fault in [
        "alter table orders add constraint one_code unique (code) deferrable",
        "create unique index \"by (code)\" on orders (lower(code)) include (tenant_id) where id > 0",
        "alter table orders add exclude (id with =)",
    ] {
        audited.finds(fault, &["unique-without-tenant"]).await;
    }
    audited
        .accepts("create unique index global on orders (id); comment on index global is 'landlord:ignore'")
        .await;
}

#[tokio::test]
async fn finds_foreign_keys_without_the_tenant_column() {
    let audited = Audited::new().await;
    let sound =
        "create table lines (tenant_id bigint, id int, order_id int, country text references countries,
            primary key (tenant_id, id), foreign key (tenant_id, order_id) references orders);
        select landlord.protect('lines'); grant select on lines to app";
    audited.accepts(sound).await;
    let by_code = "alter table orders add unique (code);
        alter table lines add code text references orders (code) on delete set null deferrable";
    audited.finds(by_code, &["foreign-key-without-tenant", "unique-without-tenant"]).await;
    let kept = "select pg_get_constraintdef(oid) from pg_constraint where conname = 'lines_code_fkey'";
    let has_lists = audited.db.cluster.major_version().await >= 15;
    let actions = if has_lists { "ON DELETE SET NULL (code) DEFERRABLE" } else { "code) DEFERRABLE" };
    assert!(audited.db.value(kept).await.ends_with(actions));

    let orphan = "create unique index global on orders (id); comment on index global is 'landlord:ignore';
        create table remarks (order_id int references orders (id))";
    let keys = ["foreign-key-without-tenant"; 2];
    audited.finds(orphan, &[&keys[..], &["no-tenant-index", "no-row-security"]].concat()).await;
}

#[tokio::test]
async fn finds_tables_with_no_index_that_leads_with_the_tenant() {
    let fault = "alter table orders drop constraint orders_pkey, add primary key (id, tenant_id);
        create index on orders (tenant_id) where id > 5";
    Audited::new().await.finds(fault, &["no-tenant-index"]).await;
}

#[tokio::test]
async fn finds_a_configuration_that_does_not_match_the_installed_seal() {
    let Audited { db, setup } = Audited::new().await;
    for config in [
        setup.text().replace("5e5e", "6f6f"),
        Setup::new(&db).text(),
        setup.top("tenant_setting = \"my.org\"").text(),
    ] {
        assert_eq!(kinds_of(&findings(&config).await), ["seal-key-mismatch"]);
    }
}

#[tokio::test]
async fn notes_do_not_fail_the_check_and_go_once_hardened() {
    let Audited { db, setup } = Audited::new().await;
    db.run("grant create on schema public to public; create sequence tickets; grant all on tickets to app")
        .await;
    db.run("create view writer as select nextval('tickets') as tenant_id; grant select on writer to app")
        .await;
    let (code, notes) = report(&setup.text()).await;
    assert_eq!((code, kinds_of(&notes)), (Some(0), vec!["probe-inconclusive", "may-create", "not-hardened"]));
    assert_eq!(db.value("select is_called from tickets").await, "f", "the probe is read-only");

    db.run("drop view writer").await;
    Pooler::prepare(&setup.text())
        .command(&["install", "--harden", "--url", &db.url("postgres")])
        .await
        .success();
    assert_eq!(report(&setup.text()).await, (Some(0), vec![]));
}

#[tokio::test]
async fn finds_schemas_that_other_tenants_can_use() {
    let Audited { db, setup } = Audited::new().await;
    let role = format!("{}_hooli", db.name);
    let schema = format!(
        "create role {role} login password '{PASSWORD}'; create schema hooli;
         create table hooli.orders (tenant_id int); grant usage on schema hooli to app, {role}"
    );
    db.run(&schema).await;
    let shared = setup.more("[tenants.hooli]\nid = \"4\"\ntier = \"standard\"\nschema = \"hooli\"");
    let found = findings(&shared.text()).await;
    assert_eq!((kinds_of(&found), &found[0]["severity"]), (vec!["shared-schema"], &"warning".into()));

    let own = shared.more(&format!("role = \"{role}\"\nrole_password = \"{PASSWORD}\"")).text();
    assert_eq!(findings(&own).await[0]["severity"], "grave");
    mends(&db, &own, &["shared-schema"]).await;
}

#[tokio::test]
async fn tables_are_left_out_only_in_a_schema_that_one_tenant_has_to_itself() {
    let Audited { db, setup } = Audited::new().await;
    db.run("create schema eu; create table eu.orders (tenant_id int primary key)").await;
    db.run("alter table orders no force row level security").await;
    let placed =
        |id, schema| format!("[tenants.t{id}]\nid = '{id}'\ntier = 'standard'\nschema = '{schema}'\n");
    let config = setup.more(&(placed(4, "public") + &placed(5, "eu") + &placed(6, "eu"))).text();
    assert_eq!(kinds_of(&findings(&config).await), ["shared-schema", "no-row-security", "not-forced"]);
}

#[tokio::test]
async fn prints_each_finding_with_its_fix() {
    let Audited { db, setup } = Audited::new().await;
    db.run("grant truncate on orders to app").await;
    let outcome = Pooler::prepare(&setup.text()).command(&["check"]).await;
    assert_eq!(outcome.code, Some(1));
    assert!(outcome.stdout.contains("grave[truncate-grant] public.orders"), "{outcome:?}");
    assert!(outcome.stdout.contains("REVOKE TRUNCATE ON public.orders FROM app;"));
    assert!(!outcome.stdout.contains(PASSWORD));
}

#[tokio::test]
async fn exits_with_2_when_it_cannot_run() {
    let unreachable =
        Pooler::prepare(&format!("[databases.app]\nurl = \"postgres://app@127.0.0.1:{}/app\"", free_port()));
    let outcome = unreachable.command(&["check"]).await;
    assert_eq!(outcome.code, Some(2));
    assert!(outcome.stdout.contains("could not be audited"), "{outcome:?}");
    unreachable.command(&["check", "--offline"]).await.success();

    let outcome = Pooler::prepare("no_such_key = 1").command(&["check"]).await;
    assert_eq!(outcome.code, Some(2));
}
