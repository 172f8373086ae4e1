//! Noticing changes, and reading under hard conditions.

use std::sync::Arc;

use super::super::{Fingerprint, fingerprint, read};
use super::server::within;
use super::{ClientExt, Cluster, Database, connect, policy};
use crate::protocol::model::{Model, Viewer};
use crate::protocol::statement::Dialect;

const SCHEMA: &str = "
    create table t (tenant_id bigint default 1 + 1, n int check (n > 0));
    alter table t enable row level security;
    create policy own on t using (tenant_id = current_setting('app.tenant_id')::bigint);
    create view v as select * from t;
    create function f() returns bigint language sql return (select count(*) from t);
    grant select on t to app";

const CHANGES: [&str; 28] = [
    "alter table t disable row level security",
    "alter policy own on t using (true)",
    "comment on table t is 'landlord:ignore'",
    "comment on schema public is 'landlord:common'",
    "comment on table t is null",
    "grant select (n) on v to app",
    "grant insert on t to app",
    "alter table t rename tenant_id to other",
    "alter table t alter other set default random()",
    "alter table t drop constraint t_n_check",
    "create index on t (abs(n))",
    "create or replace view v as select other as tenant_id, n from t where n > 1",
    "alter function f immutable",
    "create domain d as int check (value > 0)",
    "alter domain d set default random()",
    "create table later (n int default 1 + 1 check (n < 9), m int)",
    "create domain last as int check (value > 1)",
    "alter domain d drop constraint d_check",
    "alter table t alter other drop default",
    "alter table t alter n set not null",
    "comment on column t.n is 'landlord:tenant'",
    "alter table later rename m to tenant_id",
    "alter table later drop tenant_id",
    "drop index t_abs_idx",
    "revoke usage on schema public from public",
    "alter role app bypassrls",
    "grant migrator to app",
    "alter role app set search_path = elsewhere",
];

/// Enough for the wide catalogs not to be scanned at every poll.
const MANY_COLUMNS: &str = "do $$ begin for n in 1..21 loop
    execute format('create table wide%s (%s)', n, (select string_agg('c' || c || ' int', ',') from generate_series(1, 1000) c));
    end loop; end $$";

#[tokio::test]
async fn the_fingerprint_changes_with_the_schema_alone() {
    follow_changes(SCHEMA).await;
}

#[tokio::test]
async fn a_change_to_a_column_or_a_domain_shows_at_once_in_a_large_database_too() {
    follow_changes(&format!("{SCHEMA}; {MANY_COLUMNS}")).await;
}

async fn follow_changes(schema: &str) {
    let cluster = Cluster::new().await;
    let mut db = Database::new(&cluster, "watched", schema).await;
    let mut catalog = read(&mut db.app, None).await.unwrap();
    let mut last = fingerprint(&db.app, Some(&Fingerprint::of(&catalog))).await.unwrap();
    let temporary =
        "create temp table scratch (id serial primary key, n int default random() check (n > 0), body text);
        create temp view seen as table scratch; create function pg_temp.g() returns int return 1";
    for work in ["insert into t values (1, 1)", temporary, "vacuum freeze", "analyze", "discard temp"] {
        db.root.run(work).await;
        assert_eq!(fingerprint(&db.app, Some(&last)).await.unwrap(), last, "after {work}");
    }
    for change in CHANGES {
        db.root.run(change).await;
        let next = fingerprint(&db.app, Some(&last)).await.unwrap();
        assert_ne!(next, last, "after {change}");
        catalog = read(&mut db.app, Some(&catalog)).await.unwrap();
        last = fingerprint(&db.app, Some(&Fingerprint::of(&catalog))).await.unwrap();
        assert_eq!(Fingerprint::of(&catalog), last, "after {change}");
    }
    assert_eq!(catalog.search_path, "elsewhere");
}

#[tokio::test]
async fn a_reading_keeps_what_did_not_change() {
    let cluster = Cluster::shared().await;
    let mut db = Database::new(&cluster, "kept", SCHEMA).await;
    let first = read(&mut db.app, None).await.unwrap();
    db.root.run("alter table t disable row level security").await;
    let second = read(&mut db.app, Some(&first)).await.unwrap();
    assert!(Arc::ptr_eq(&first.functions, &second.functions) && Arc::ptr_eq(&first.rules, &second.rules));
    let exposures = |catalog| Model::new(catalog, &policy()).exposures("app").len();
    assert_eq!((exposures(&first), exposures(&second)), (0, 1));
}

#[tokio::test]
async fn neither_a_migration_nor_the_roles_settings_stop_a_reading_on_a_primary_or_a_standby() {
    let primary = Cluster::new().await;
    let db = Database::new(&primary, "busy", &format!("{SCHEMA}; {MANY_COLUMNS}")).await;
    let hostile = "create table public.pg_class (); alter role app set search_path = public, pg_catalog;
        alter role app set default_transaction_isolation = serializable; alter role app set statement_timeout = 500";
    db.root.run(hostile).await;
    let standby = primary.replica().await;
    db.root.run("begin; lock table t, v; alter table t rename n to m").await;
    let mut watchers = Vec::new();
    for cluster in [&primary, &standby] {
        let mut app = connect(&cluster.url("app", "busy")).await;
        let model = Model::new(&read(&mut app, None).await.unwrap(), &policy());
        let reach = model.classify(
            b"select f()",
            Dialect::default(),
            &Viewer { role: "app", search_path: None },
            Default::default(),
        );
        assert_eq!(reach.needs_tenant(), Some("public.t"));
        let first = fingerprint(&app, None).await.unwrap();
        watchers.push((fingerprint(&app, Some(&first)).await.unwrap(), app));
    }
    db.root.run("commit").await;
    for (before, app) in watchers {
        within("the change", async { while fingerprint(&app, Some(&before)).await.unwrap() == before {} })
            .await;
    }
}
