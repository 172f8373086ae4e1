//! The team's own tool: Django, and psql for what Django would not show.

use super::*;

const PROGRAMS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/drivers");

impl Estate {
    pub(super) async fn shell_tool(&self, line: &str, script: &str) -> Outcome {
        let mut command = self.migration(&format!("--name {line} -- sh -c"));
        run(command.arg(script).env("PSQL", pg_tool("psql")).env("PGSERVICE", "elsewhere")).await
    }
}

#[tokio::test]
async fn djangos_migrations_reach_every_schema_and_a_later_tenant_waits_for_them() {
    let estate = estate(0).await;
    // Django must not take this for the record of a new schema.
    estate.home.run("create table django_migrations (app text)").await;
    estate.save("tables.sql", "create table orders (id int); insert into orders values (1), (2)");
    estate.add_schema(1, "").await;
    estate.ok("add t2 --id 102 --tier small --schema t2 --stamp east --sql tables.sql").await;
    let django = async |name: &str| {
        let mut command = estate.migration(&format!("--name {name} --only schemas --"));
        command.args([format!("{PROGRAMS}/.venv/bin/python"), format!("{PROGRAMS}/migrate_django.py")]);
        run(command.env("PYTHONDONTWRITEBYTECODE", "1")).await
    };
    assert_ends(&django("release-1").await, 0, &["2 applied"]);
    let pooler = estate.pooler("").await;
    let contents = "select (select sum(stars) from shop_review), count(*) from auth_user";
    for login in ["web.t1", "web.t2"] {
        assert_eq!(pooler.wire(login).await.rows(contents).await, [["10", "0"]]);
    }

    assert!(estate.add_schema(3, "").await.contains("suspended until `landlord migrate` has run release-1"));
    assert_eq!(pooler.startup("web.t3").connect().await.err().unwrap().code, "28000");
    assert_ends(&django("release-2 --tenant t3").await, 0, &["t3 is up to date"]);
    assert_eq!(pooler.wire("web.t3").await.rows(contents).await, [["10", "0"]]);
}

#[tokio::test]
async fn a_tool_finds_its_place_in_the_environment_and_its_failure_is_shown() {
    let estate = estate(2).await;
    estate.ok("add odd --id 7 --tier small --schema Odd\\\"one --sql tables.sql").await;
    estate.save("password", PASSWORD);
    let owner = estate.home.url("migrator");
    let from_file = format!("{}&password_file=password", owner.replace(&format!(":{PASSWORD}@"), "@"));
    estate.shell.write_config(&estate.config("").replace(&owner, &from_file));
    let both = "$PSQL -Xc \"insert into notes values (current_setting('app.tenant_id')::int)\" &&
        env -u PGHOST -u PGPORT -u PGOPTIONS -u PGPASSWORD $PSQL \"$DATABASE_URL\" -Xc 'insert into notes table notes'";
    estate.shell_tool("both --only schemas", both).await.success();
    assert_eq!(estate.home.rows("table t2.notes").await, [["102"], ["102"]]);
    assert_eq!(estate.home.rows("table \"Odd\\\"\"one\".notes").await, [["7"], ["7"]]);

    // Two at once in one database would fail here.
    estate
        .shell_tool("alone --only schemas --canary 3", "mkdir busy && sleep 0.1 && rmdir busy")
        .await
        .success();
    let failing = "echo $DATABASE_URL; test $LANDLORD_TENANT != t2";
    let failed = estate.shell_tool("failing --only schemas", failing).await;
    assert_ends(&failed, 1, &["t2 (app, schema t2): sh ended with exit status: 1", "migrator:********@"]);
    assert!(!failed.stderr.contains(PASSWORD));
    assert_ends(&estate.migrate("--name none --only shared -- ./no-such-tool").await, 2, &["cannot run"]);
}

#[tokio::test]
async fn a_tools_backfill_reaches_every_row_or_fails() {
    let estate = estate(0).await;
    let backfill = "$PSQL -Xc \"update orders set note = 'new'\"";
    assert_ends(&estate.shell_tool("note", backfill).await, 1, &["row-level security", "BYPASSRLS"]);
    for db in [&estate.home, &estate.east] {
        db.run("create policy jobs on orders to migrator using (true)").await;
    }
    estate.shell_tool("note", backfill).await.success();
    assert_eq!(estate.home.value("select count(*) from orders where note = 'new'").await, "20");
}
