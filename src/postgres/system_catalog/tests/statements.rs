//! What the model says of statements, in a database with every kind of code.

use std::collections::BTreeSet;

use super::super::read;
use super::{ClientExt, Cluster, Database, connect, policy};
use crate::postgres::schema::{Wanted, install};
use crate::protocol::model::{Catalog, Cause, Evidence, Model, Policy, Reach, UnprotectedTables, Viewer};
use crate::protocol::seal::SealKeys;
use crate::protocol::statement::Dialect;

const APP: Viewer<'static> = Viewer { role: "app", search_path: None };

async fn catalog(name: &str, keys: Option<&SealKeys>) -> Catalog {
    let mut db = Database::new(&Cluster::shared().await, name, "").await;
    let wanted = Wanted { keys, tenant_setting: "app.tenant_id", server_role: "app", may_unseal: false };
    install(&mut connect(&db.url).await, &wanted).await.unwrap();
    db.root.run(include_str!("schema.sql")).await;
    read(&mut db.app, None).await.unwrap()
}

/// The answers in the words of statements.txt. Those that every opaque statement gives are left out.
pub(super) fn answers(reach: &Reach) -> BTreeSet<String> {
    let is_read = !reach.is_opaque();
    let flags = [
        ("state", !reach.is_inert()),
        ("sequences", is_read && reach.uses_sequences()),
        ("lastval", is_read && reach.reads_sequences()),
        ("writes", is_read && reach.may_write()),
        ("built-in", reach.sets_built_in()),
        ("role", reach.sets_role()),
        ("computed", reach.sets_computed_name()),
        ("computed-local", reach.sets_computed_name_locally()),
        ("parameter", reach.sets_parameter_name()),
        ("temp", reach.may_leave_temp_object()),
        ("lock", reach.may_lock()),
        (
            "cursor",
            reach.may_hold() && !(reach.may_lock() || reach.may_listen() || reach.may_leave_temp_object()),
        ),
        ("listen", reach.may_listen()),
        ("free", reach.may_free()),
        ("seed", reach.may_seed()),
        ("tenant", reach.may_set_tenant_for_session()),
        ("tenant-local", reach.may_set_tenant_locally()),
        ("opaque", reach.is_opaque()),
        ("memory", reach.keeps_process_memory()),
        ("connects", reach.foreign_connections() > 0),
        ("notifies", reach.notifies()),
        ("schema", reach.may_change_schema()),
        ("private", reach.has_private_plan()),
        ("caches", reach.caches_private_plans()),
    ];
    let words = flags.into_iter().filter(|(_, holds)| *holds).map(|(word, _)| word);
    let exposure = reach.exposure().map(|it| format!("{:?}:{}", it.cause, it.relation));
    let tables = exposure.into_iter().chain(reach.needs_tenant().map(|table| format!("needs:{table}")));
    words
        .chain(reach.custom_settings())
        .map(str::to_owned)
        .chain(tables.map(|it| it.replace("public.", "")))
        .collect()
}

fn classify(model: &Model, statement: &str, viewer: &Viewer<'_>) -> Reach {
    model.classify(statement.as_bytes(), Dialect::default(), viewer, Default::default())
}

#[tokio::test]
async fn each_statement_gets_its_answers_with_and_without_a_seal() {
    let keys = SealKeys { current: "ab".repeat(32).parse().unwrap(), previous: None };
    for (name, keys) in [("plain", None), ("sealed", Some(&keys))] {
        let model = Model::new(&catalog(name, keys).await, &policy());
        let cases = include_str!("statements.txt").lines().filter(|line| !line.starts_with('#'));
        let wrong = cases.filter_map(|line| line.split_once('|')).filter_map(|(expected, statement)| {
            let expected: BTreeSet<String> = expected.split_whitespace().map(str::to_owned).collect();
            let reach = classify(&model, statement, &APP);
            let mut found = answers(&reach);
            found
                .extend(model.other_schema(&reach, None).map(|it| format!("{:?}:{}", it.cause, it.relation)));
            assert_eq!(model.other_schema(&reach, Some("acme")), None);
            let constants = statement.split('\'').skip(1).step_by(2);
            found.extend(
                reach.tenant_change().filter(|it| !it.may_keep(b"1", constants)).map(|_| "refused".into()),
            );
            (found != expected).then(|| format!("{statement}\n    is {found:?}, not {expected:?}\n"))
        });
        let wrong: String = wrong.collect();
        assert!(wrong.is_empty(), "in the {name} database:\n{wrong}");
    }
}

#[tokio::test]
async fn an_exposure_depends_on_the_role_the_path_and_the_configuration() {
    let catalog = catalog("viewers", None).await;
    let cause = |policy: &Policy, statement, role, search_path| {
        let reach = classify(&Model::new(&catalog, policy), statement, &Viewer { role, search_path });
        reach.exposure().map(|exposure| exposure.cause)
    };
    assert_eq!(cause(&policy(), "table bare", "app", Some("\"acme\", public")), None);
    assert_eq!(cause(&policy(), "select count_bare()", "app", Some("ACME,public")), None);
    assert_eq!(cause(&policy(), "table bare", "app", Some("")), None);
    // This role may not use the first schema, so PostgreSQL passes over it.
    assert_eq!(cause(&policy(), "table bare", "migrator", Some("acme, public")), Some(Cause::NoRowSecurity));
    assert_eq!(cause(&policy(), "table owned", "migrator", None), None);
    assert_eq!(cause(&policy(), "table orders", "maintainer", None), Some(Cause::RoleBypasses));
    assert_eq!(cause(&Policy { is_dedicated: true, ..policy() }, "truncate bare", "app", None), None);
    let allowing = Policy { unprotected_tables: UnprotectedTables::Allow, ..policy() };
    assert_eq!(cause(&allowing, "table bare", "app", None), None);

    let model = Model::new(&catalog, &allowing);
    let exposed: Vec<String> = model.exposures("app").into_iter().map(|it| it.relation).collect();
    let expected = "acme.copied all_orders asking bare base copied localised logs_1 notes opened orphaned owned \
        public_read stamped stripped tasks totals";
    assert_eq!(exposed.join(" ").replace("public.", ""), expected);
    let warnings: Vec<Cause> = model.warnings("app").into_iter().map(|it| it.cause).collect();
    use Cause::{FilteringView, SecurityDefiner, UnreadablePolicy};
    assert_eq!(warnings, [UnreadablePolicy, SecurityDefiner, FilteringView, UnreadablePolicy]);

    assert_eq!(
        Vec::from_iter(model.custom_settings()),
        ["app.parsed", "app.user_id", "app.viewer", "pg_trgm.similarity_threshold"]
    );
    let oid = |name: &str| catalog.relations.iter().find(|it| &*it.name == name).unwrap().oid;
    let column =
        |name| model.tenant_tables().find(|it| it.oid == oid(name)).map(|it| (it.column, it.evidence));
    assert_eq!(["orders", "common"].map(column), [Some(("tenant_id", Evidence::Owner)); 2]);
    let inferred = ["org", "owner_org"].map(|name| Some((name, Evidence::Certain)));
    assert_eq!(["tasks", "notes"].map(column), inferred);
    assert_eq!(["plain", "all_orders", "org_codes"].map(column), [None; 3]);
}

#[tokio::test]
async fn a_protected_table_is_confined_in_each_version_of_the_schema() {
    let dump = include_str!("../../../../tests/it/stored/landlord_1.sql");
    let mut db = Database::new(&Cluster::shared().await, "versions", dump).await;
    let keys = SealKeys { current: "5e".repeat(32).parse().unwrap(), previous: None };
    let wanted =
        Wanted { keys: Some(&keys), tenant_setting: "app.tenant_id", server_role: "app", may_unseal: false };
    for version in [1, 2] {
        let model = Model::new(&read(&mut db.app, None).await.unwrap(), &policy());
        let answers = |statement| Vec::from_iter(answers(&classify(&model, statement, &APP))).join(" ");
        assert_eq!(answers("table orders"), "needs:orders", "version {version}");
        assert_eq!(answers("delete from orders"), "needs:orders writes", "version {version}");
        assert_eq!(answers("create table t ()"), "schema writes", "version {version}");
        assert_eq!([model.exposures("app"), model.warnings("app")], [[], []], "version {version}");
        assert_eq!(Vec::from_iter(model.tenant_tables().map(|it| it.column)), ["tenant_id"]);
        assert!(install(&mut connect(&db.url).await, &wanted).await.unwrap().is_guarded);
    }
}

#[tokio::test]
async fn an_event_trigger_runs_for_ddl_alone() {
    let ddl = "create function announce() returns event_trigger language plpgsql as 'begin notify ddl; end';
        create event trigger announce on ddl_command_end execute function announce()";
    let mut db = Database::new(&Cluster::shared().await, "event_triggers", ddl).await;
    let model = Model::new(&read(&mut db.app, None).await.unwrap(), &policy());
    assert!(classify(&model, "create temp table t ()", &APP).notifies());
    assert!(!classify(&model, "select 1", &APP).notifies());
}

#[tokio::test]
async fn a_table_that_loses_its_policies_is_still_the_tenants() {
    let ddl =
        "create table heads (org text, id int primary key); create table lines (head int references heads);
        alter table heads enable row level security; alter table lines enable row level security;
        create policy own on heads using (org = current_setting('app.tenant_id'));
        create policy own on lines using (head in (select id from heads));
        grant all on heads, lines to app";
    let mut db = Database::new(&Cluster::shared().await, "stripped", ddl).await;
    let mut model = Model::new(&read(&mut db.app, None).await.unwrap(), &policy());
    for (change, expected) in [
        ("drop policy own on lines; alter table lines disable row level security", "lines"),
        ("drop policy own on heads; alter table heads disable row level security", "heads lines"),
        ("comment on table lines is 'landlord:common'", "heads"),
    ] {
        db.root.run(change).await;
        model = model.followed_by(&read(&mut db.app, None).await.unwrap(), &policy());
        let exposed = Vec::from_iter(model.exposures("app").into_iter().map(|it| it.relation));
        assert_eq!(exposed.join(" ").replace("public.", ""), expected);
    }
}

#[tokio::test]
async fn a_role_that_is_exempt_on_a_protected_table_is_refused_it() {
    let catalog = catalog("exempt", None).await;
    let model = Model::new(&catalog, &policy());
    let cause = |role, statement| {
        classify(&model, statement, &Viewer { role, search_path: None }).exposure().map(|it| it.cause)
    };
    assert_eq!(cause("migrator", "table exempted"), Some(Cause::OpenPolicy));
    assert_eq!(cause("migrator", "delete from exempted"), None);
    assert_eq!(cause("migrator", "table widened"), None);
}
