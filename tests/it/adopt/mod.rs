//! `landlord adopt`: its script, run by psql as the tables' owner, and the same plan as `check` prints it.

mod detection;
mod stops;
mod under_writes;

use std::process::Command;

use serde_json::Value;

use crate::support::*;

const RAILS: &str = include_str!("rails.sql");
const UNUSUAL: &str = include_str!("unusual.sql");

const SHOP: &str = "
    create table accounts (id bigint generated always as identity primary key);
    create table users (id bigserial primary key, account_id bigint not null references accounts, email text unique);
    create table docs (id bigserial primary key, account_id bigint not null references accounts, author bigint references users);
    create table sessions (id bigserial primary key, user_id bigint not null references users);
    insert into accounts select from generate_series(1, 2);
    insert into users (account_id, email) values (1, 'a'), (2, 'b');
    insert into docs (account_id, author) values (1, 1), (2, 2);
    insert into sessions (user_id) values (1), (2);
    grant select, insert, update, delete on all tables in schema public to app;
    grant usage on all sequences in schema public to app";

/// A sealed database whose tables `migrator` has made, and in which nothing is protected.
struct Legacy {
    db: Database,
    setup: Setup,
    shell: Pooler,
}

impl Legacy {
    async fn new(schema: &str) -> Legacy {
        Legacy::on(Database::empty().await, schema).await
    }

    async fn on(db: Database, schema: &str) -> Legacy {
        let keys = format!("tenant_column = 'account_id'\nseal_key = '{}'", "5e".repeat(32));
        let setup = Setup::new(&db).size(4).database(&keys);
        let shell = Pooler::prepare(&setup.text());
        db.run("revoke create on schema public from public; grant create on schema public to migrator").await;
        shell.command(&["install", "--url", &db.url("migrator")]).await.success();
        db.client("migrator").await.run(schema).await;
        Legacy { db, setup, shell }
    }

    async fn script(&self) -> String {
        self.shell.command(&["adopt"]).await.success()
    }

    fn psql(&self, role: &str, script: &str) -> Command {
        let path = self.shell.dir().join("script.sql");
        std::fs::write(&path, script).unwrap();
        let mut command = Command::new(pg_tool("psql"));
        command.args(["-X", &self.db.url(role), "-f"]).arg(path);
        command
    }

    async fn apply(&self, script: &str) -> Outcome {
        run(&mut self.psql("migrator", script)).await
    }

    async fn adopt(&self) {
        self.apply(&self.script().await).await.success();
        self.is_clean().await;
    }

    async fn is_clean(&self) {
        self.shell.command(&["check"]).await.success();
    }

    /// All but the notes.
    async fn findings(&self) -> Vec<Value> {
        let report: Value =
            serde_json::from_str(&self.shell.command(&["check", "--json"]).await.stdout).unwrap();
        let findings = report["audits"][0]["findings"].as_array().unwrap();
        findings.iter().filter(|finding| finding["severity"] != "note").cloned().collect()
    }

    /// Without the comments and the random key that pg_dump adds.
    async fn schema(&self) -> String {
        let dump =
            run(Command::new(pg_tool("pg_dump")).args(["-s", &self.db.url("postgres")])).await.success();
        dump.lines().filter(|line| !line.starts_with(['-', '\\'])).map(|line| format!("{line}\n")).collect()
    }

    /// A restore validates every key anew.
    async fn dump_restores(&self) {
        let dump = run(Command::new(pg_tool("pg_dump")).arg(self.db.url("postgres"))).await.success();
        let copy = Database::empty().await;
        let path = self.shell.dir().join("dump.sql");
        std::fs::write(&path, dump).unwrap();
        let mut psql = Command::new(pg_tool("psql"));
        run(psql.args(["-X1q", "-vON_ERROR_STOP=1", &copy.url("postgres"), "-f"]).arg(path)).await.success();
    }

    async fn has_no_leftovers(&self) {
        let leftovers = "
            select indexrelid::regclass::text from pg_index where not indisvalid
            union all select min(indexrelid::regclass::text) from pg_index where indrelid > 16384
                group by indrelid, substring(pg_get_indexdef(indexrelid) from ' USING .*') having count(*) > 1
            union all select conname from pg_constraint where conname = 'landlord_has_tenant'
            union all select polname from pg_policy where polname = 'landlord_adopt'
            union all select tgname from pg_trigger where tgenabled = 'D'";
        assert_eq!(self.db.rows(leftovers).await, Rows::new());
    }
}

async fn has_adopted_the_unusual(legacy: &Legacy) {
    let Legacy { db, setup, .. } = legacy;
    legacy.has_no_leftovers().await;
    legacy.dump_restores().await;
    let pooler = setup.start().await;
    let mut bob = pooler.wire("bob").await;
    let tables =
        "select oid::regclass from pg_class where relkind in ('r', 'p') and relname !~ '^(changes|logs_old)'
        and relnamespace::regnamespace::text in ('public', '\"Odd Schema\"')";
    for table in db.rows(tables).await {
        assert_eq!(bob.value(&format!("select count(*) from {}", table[0])).await, "1", "{table:?}");
    }
    let same_as_the_neighbours = r#"
        insert into "user" ("E-mail $$ :x \", nick, place) values ('a', 'a', 1);
        insert into skus (code, size) values ('a', 1); insert into stock values ('a', 1);
        insert into bookings (during) values ('[1,2)'); insert into rates (day) values (1);
        insert into logs values (3, 1, 2, 'a') on conflict on constraint logs_code_day_key do nothing"#;
    bob.rows(same_as_the_neighbours).await;
    for crossing in ["log_notes values (1, 1)", "uses (part, serial) values (1, 1)", "logs values (4, 1, 1)"]
    {
        assert_eq!(bob.error(&format!("insert into {crossing}")).await.code, "23503", "{crossing}");
    }
    let kept = "select (select obj_description(oid) from pg_constraint where conname = 'its (mail)'),
        (select indexrelid::regclass from pg_index where indisreplident),
        (select tgenabled from pg_trigger where tgname = 'each_statement'),
        (select count(*) from changes where what <> 'rule')";
    assert_eq!(db.rows(kept).await, [["It's kept", "skus_identity", "A", "0"]]);
}

#[tokio::test]
async fn adopts_unusual_keys_names_and_tables() {
    let legacy = Legacy::new(UNUSUAL).await;
    let failing = "create unique index concurrently failed on posts ((1))";
    assert_eq!(sqlstate(legacy.db.client("migrator").await.simple_query(failing).await), "23505");
    let script = legacy.script().await;
    legacy.apply(&script).await.success();
    legacy.is_clean().await;
    let adopted = legacy.schema().await;
    legacy.apply(&script).await.success();
    assert_eq!(legacy.schema().await, adopted);
    assert_eq!(legacy.db.value("select count(*) from changes").await, "0");
    has_adopted_the_unusual(&legacy).await;
}

#[tokio::test]
async fn the_fixes_of_check_apply_in_their_order() {
    for schema in [RAILS, UNUSUAL] {
        let legacy = Legacy::new(schema).await;
        let findings = legacy.findings().await;
        let fixes: String = findings.iter().map(|it| format!("{}\n", it["fix"].as_str().unwrap())).collect();
        legacy.apply(&format!("\\set ON_ERROR_STOP on\n{fixes}")).await.success();
        legacy.is_clean().await;
        match schema {
            UNUSUAL => has_adopted_the_unusual(&legacy).await,
            _ => legacy.has_no_leftovers().await,
        }
    }
}

#[tokio::test]
async fn the_table_of_tenants_is_protected_and_goes_on_making_ids() {
    let schema = "create table accounts (id uuid primary key default gen_random_uuid(), name text unique);
        create table users (id uuid primary key, account_id uuid not null);
        create table sessions (user_id uuid not null references users);
        insert into accounts (name) values ('a'), ('b'); insert into users select id, id from accounts;
        insert into sessions select id from users; grant select on accounts, users, sessions to app";
    let legacy = Legacy::new(schema).await;
    let id = legacy.db.value("select id from accounts where name = 'a'").await;
    legacy.adopt().await;
    let pooler = Pooler::start(&legacy.setup.text().replace("id = \"1\"", &format!("id = \"{id}\""))).await;
    let own = "select name, (select count(*) from sessions) from accounts";
    assert_eq!(pooler.wire("alice").await.rows(own).await, [["a", "1"]]);

    let root = legacy.db.client("postgres").await;
    root.run("insert into accounts (name) values ('c')").await;
    assert_eq!(sqlstate(root.simple_query("insert into accounts (name) values ('a')").await), "23505");
}

#[tokio::test]
async fn a_single_tenants_table_needs_only_the_column() {
    let schema =
        "create table invoices (id int generated always as identity primary key, number text unique);
        insert into invoices (number) values ('A-1'); grant select, insert on invoices to app;
        alter table invoices add column account_id bigint not null default 1";
    let legacy = Legacy::new(schema).await;
    legacy.adopt().await;
    let pooler = legacy.setup.start().await;
    let sql = "insert into invoices (number) values ('A-1'); select account_id from invoices";
    assert_eq!(pooler.wire("bob").await.rows(sql).await, [["2"]]);
}

#[tokio::test]
async fn stamps_that_differ_each_get_their_own_part() {
    let home = Legacy::new(SHOP).await;
    let more = "create table notes (doc bigint not null references docs); insert into notes values (2)";
    let east = Legacy::new(&format!("{SHOP}; drop table sessions; {more}")).await;
    let stamp = format!("[databases.app.stamps.east]\nurl = '{}'", east.db.url("app"));
    home.shell.write_config(&home.setup.clone().more(&stamp).text());
    let script = home.script().await;
    for stamp in [&home, &east, &home] {
        stamp.apply(&script).await.success();
    }
    home.is_clean().await;
    assert_eq!(east.db.value("select account_id from notes").await, "2");

    let copy = Legacy::new(SHOP).await;
    let refused = copy.apply(&script).await;
    assert!(refused.code == Some(3) && refused.stderr.contains("-v part=N"), "{refused:?}");
    let is_first = script.contains(&format!("'{}' THEN 1", home.db.name));
    let part = if is_first { "-vpart=1" } else { "-vpart=2" };
    run(copy.psql("migrator", &script).arg(part)).await.success();
    copy.is_clean().await;
}

#[tokio::test]
async fn decisions_stand_at_the_top_and_printing_changes_nothing() {
    let more = "create table likes (thing_type text, thing_id bigint); create table zones (name text);
        create table transfers (payer bigint references accounts, payee bigint references accounts);
        grant select on likes, zones to app";
    let legacy = Legacy::new(&format!("{SHOP}; {more}")).await;
    legacy.db.run("alter table users owner to app; alter table docs owner to app").await;
    let before = legacy.schema().await;
    let script = legacy.script().await;
    assert_eq!(legacy.schema().await, before);

    let (top, steps) = script.split_once("\\set ON_ERROR_STOP").unwrap();
    assert!(top.lines().all(|line| line.is_empty() || line.starts_with("--")), "{top}");
    for text in
        ["REASSIGN OWNED BY app", "likes, by thing_id", "* public.zones", "public.transfers", "users (email)"]
    {
        assert_eq!(
            top.matches(text).count().min(2),
            1 + usize::from(text == "public.transfers"),
            "{text}: {top}"
        );
    }
    assert!(!steps.contains("transfers") && !script.contains(PASSWORD));
}

#[tokio::test]
async fn a_materialized_view_of_a_protected_table_is_refused() {
    let copy = "create materialized view emails as select email from users; grant select on emails to app";
    let legacy = Legacy::new(&format!("{SHOP}; {copy}")).await;
    legacy.adopt().await;
    let views =
        "grant select on emails to app; create view around as table emails; grant select on around to app";
    legacy.db.client("migrator").await.run(views).await;
    let pooler = legacy.setup.start().await;
    let mut alice = pooler.wire("alice").await;
    for sql in ["table emails", "table around"] {
        let error = alice.error(sql).await;
        assert!(error.code == "42501" && error.message.contains("public.emails"), "{error:?}");
    }
}
