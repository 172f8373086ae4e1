//! The event triggers that a superuser's `landlord install` adds.

use tokio::process::Command;

use super::*;

const EVENTS: &str = "create table events (tenant_id bigint, day int) partition by list (day);
    create table events_1 partition of events for values in (1);
    insert into events values (1, 1), (2, 1); select landlord.protect('events')";

async fn install_as(db: &Database, role: &str) -> String {
    let config = Pooler::prepare(&Setup::new(db).database(&key_line("seal_key", KEY)).text());
    config.command(&["install", "--url", &db.url(role)]).await.success()
}

/// `orders` and `events` under the guard, and a connection of their owner, who also owns the landlord schema.
async fn guard(db: &Database) -> Wire {
    Setup::new(db).sealed().await;
    assert!(install_as(db, "postgres").await.contains("\n  event triggers guard"));
    let mut owner = db.startup("migrator").connect().await.unwrap();
    owner.rows(EVENTS).await;
    owner
}

#[tokio::test]
async fn it_refuses_what_would_unprotect_a_table() {
    let db = Database::new().await;
    let mut owner = guard(&db).await;
    for (table, ddl) in [
        ("orders", "drop policy landlord_tenant on orders"),
        ("orders", "drop policy landlord_access on orders"),
        ("orders", "alter policy landlord_tenant on orders using (true)"),
        ("orders", "alter policy landlord_tenant on orders to maintainer"),
        ("orders", "alter policy landlord_tenant on orders rename to mine"),
        ("orders", "alter table orders disable row level security"),
        ("orders", "alter table orders add n int, no force row level security"),
        ("orders", "alter table orders drop tenant_id cascade"),
        ("orders", "select landlord.protect('orders'); alter table orders disable row level security"),
        ("orders", "do $$ begin execute 'alter table orders disable row level secu' || 'rity'; end $$"),
        ("orders", "create table above (tenant_id bigint); alter table orders inherit above"),
        (
            "orders",
            "create table above (like orders) partition by list (tenant_id);
                    alter table above attach partition orders default",
        ),
        ("events_1", "alter table events_1 disable row level security"),
        ("", "drop function landlord.tenant_id cascade"),
        ("", "drop function landlord.is_exempt cascade"),
        ("", "drop schema landlord cascade"),
        ("", "alter function landlord.tenant_id immutable"),
        ("", "create or replace function landlord.tenant_id() returns text return '2'"),
    ] {
        let error = owner.error(ddl).await;
        assert!(error.message.contains(&format!("landlord.unprotect('public.{table}")), "{ddl}: {error:?}");
        assert_eq!(error.code, "42501");
    }
    let as_replica = "set session_replication_role = replica; drop policy landlord_tenant on orders";
    assert_eq!(sqlstate(db.client("postgres").await.batch_execute(as_replica).await), "42501");
    assert_eq!(direct(&db, "1").await.value(VISIBLE).await, "1");

    owner.rows("select landlord.unprotect('orders'); alter table orders drop tenant_id cascade").await;
    assert_eq!(db.client("app").await.value("select count(*) > 0 from orders").await, "t");
}

#[tokio::test]
async fn it_lets_migrations_and_other_roles_work() {
    let db = Database::new().await;
    assert!(install_as(&db, "migrator").await.contains("no event triggers guard"));
    let mut owner = guard(&db).await;
    assert!(install_as(&db, "migrator").await.contains("\n  event triggers guard"));
    for ddl in [
        "alter table orders add security text, alter tenant_id drop default",
        "create index concurrently on orders (security)",
        "create policy own on orders using (true); alter policy own on orders using (false); drop policy own on orders",
        "comment on policy landlord_tenant on orders is 'ours'",
        "alter table orders rename tenant_id to org; alter table orders rename to sales",
        "select landlord.unprotect('sales'); alter table sales alter org type int; select landlord.protect('sales', 'org')",
        "alter table events detach partition events_1; drop table events_1",
        "create schema old; alter table events set schema old; drop schema old cascade",
        // A table that was not forced when the guard came.
        "set local landlord.past_guard = on; alter table sales no force row level security",
        "alter table sales add note text",
        "drop table sales cascade",
    ] {
        owner.rows(ddl).await;
    }
    db.run("revoke all on schema landlord from public; create schema own authorization app").await;
    let own = "create table own.t (n int); alter table own.t enable row level security;
        create policy p on own.t using (true); alter policy p on own.t using (false); drop table own.t";
    db.client("app").await.run(own).await;
}

#[tokio::test]
async fn it_protects_later_partitions_without_code_that_a_lesser_role_can_replace() {
    let db = Database::new().await;
    db.run("create schema landlord_guard authorization migrator").await;
    let mut owner = guard(&db).await;
    let theirs = "select count(*) from pg_namespace n join pg_proc on pronamespace = n.oid
        where nspname = 'landlord_guard' and 'migrator'::regrole in (nspowner, proowner)";
    assert_eq!(db.value(theirs).await, "0");
    owner.rows("create policy jobs on events to migrator using (true)").await;
    owner.rows("drop function landlord.protect, landlord.protected_value, landlord.protected_column").await;
    for ddl in [
        "create table events_2 partition of events for values in (2)",
        "create table events_3 (like events) partition by list (tenant_id);
         create table events_3_all partition of events_3 default",
        "alter table events attach partition events_3 for values in (3)",
        "insert into events values (1, 2), (2, 2), (1, 3), (2, 3); grant select on events_2, events_3_all to app",
    ] {
        owner.rows(ddl).await;
    }
    let both = "select count(*) from (table events_2 union all table events_3_all) t";
    assert_eq!(direct(&db, "1").await.value(both).await, "2");
    assert_eq!(owner.value(both).await, "4", "the parent's exemption is theirs too");
}

/// Whether `sql` is announced to the listener that runs it.
async fn is_announced(listener: &mut Wire, sql: &str) -> bool {
    let replies = listener.query(sql).await;
    assert!(!replies.tags().contains('E'), "{sql}: {replies:?}");
    replies.tags().contains('A')
}

#[tokio::test]
async fn it_announces_ddl_except_on_temporary_objects() {
    let db = Database::new().await;
    let mut owner = guard(&db).await;
    owner.rows("listen landlord_ddl").await;
    for (kind, function, expected) in [("", "f", true), ("temp", "pg_temp.f", false)] {
        for ddl in [
            &format!("create {kind} table t (id serial primary key, n int check (n > 0))"),
            &format!("create function {function}() returns trigger language plpgsql as 'begin end'"),
            &format!("create trigger g before insert on t execute function {function}()"),
            "create index on t (n)",
            "create policy p on t using (true)",
            "comment on column t.n is 'n'",
            "comment on constraint t_pkey on t is 'key'",
            "alter table t drop n",
            "drop policy p on t",
            "drop trigger g on t",
            "drop table t",
            &format!("drop function {function}"),
        ] {
            assert_eq!(is_announced(&mut owner, ddl).await, expected, "{kind}: {ddl}");
        }
    }
    assert!(is_announced(&mut owner, "grant select on events to app").await);
}

#[tokio::test]
async fn ddl_in_a_transaction_is_announced_unless_it_could_be_prepared() {
    let cluster = Cluster::new().await;
    let db = Database::on(&cluster).await;
    let mut owner = guard(&db).await;
    for sql in
        ["begin; create table a ()", "create table b ()", "prepare transaction 't'", "commit prepared 't'"]
    {
        owner.rows(sql).await;
    }
    cluster.root().await.run("alter system set max_prepared_transactions = 0").await;
    cluster.stop().await;
    cluster.start().await;
    let mut owner = db.startup("migrator").connect().await.unwrap();
    owner.rows("listen landlord_ddl").await;
    assert!(!is_announced(&mut owner, "begin; drop table a, b").await);
    assert!(is_announced(&mut owner, "commit").await);
}

/// Dumps `from` and restores it in `to`, as `role`. Returns the errors of the restore.
async fn copy(from: &Database, to: &Database, role: &str, options: &[&str]) -> Vec<String> {
    let file = from.cluster.dir().join(format!("{}.dump", from.name));
    let mut dump = Command::new(pg_tool("pg_dump"));
    let dumped = dump.args(["-Fc", &from.url(role), "-f"]).arg(&file).output().await.unwrap();
    assert!(dumped.status.success(), "{dumped:?}");
    let mut restore = Command::new(pg_tool("pg_restore"));
    let restored = restore.args(options).args(["-d", &to.url(role)]).arg(&file).output().await.unwrap();
    let stderr = String::from_utf8(restored.stderr).unwrap();
    stderr.lines().filter(|line| line.contains("error:")).map(str::to_owned).collect()
}

#[tokio::test]
async fn dumps_restore() {
    let (db, other) = (Database::new().await, Database::empty().await);
    let mut owner = guard(&db).await;
    for options in [&["--clean", "--if-exists"][..], &["--clean", "--if-exists", "--schema", "public"]] {
        assert_eq!(copy(&db, &db, "postgres", options).await, [""; 0]);
        assert_eq!(direct(&db, "1").await.value(VISIBLE).await, "1");
        assert_eq!(owner.error("drop policy landlord_tenant on orders").await.code, "42501");
    }

    // Only a superuser can restore an event trigger. All else arrives, and an install brings the guard back.
    let role = format!("{}_backup", db.name);
    db.run(&format!(
        "create role {role} login bypassrls password '{PASSWORD}' in role migrator, pg_read_all_data"
    ))
    .await;
    other.run("grant create on schema public to migrator").await;
    let errors = copy(&db, &other, &role, &["--no-owner", "--no-privileges"]).await;
    assert!(errors.iter().all(|error| error.contains("event trigger")), "{errors:#?}");
    assert!(install_as(&other, "postgres").await.contains("\n  event triggers guard"));
    other.run("grant select on orders to app").await;
    assert_eq!(direct(&other, "1").await.value(VISIBLE).await, "1");
}
