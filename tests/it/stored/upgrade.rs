//! `landlord install` on the tables that version 1 protected.

use super::*;

/// Made with the `protect` of version 1.
const TABLES: &str = "
    set role migrator; set search_path = public;
    create policy jobs on orders to migrator using (true);
    create table notes (org text, is_shown bool);
    insert into notes values ('1', true), ('1', false), ('2', true);
    create policy shown on notes using (is_shown);
    select landlord.protect('notes', 'org');
    create table events (tenant_id int, day int) partition by list (day);
    create table events_1 partition of events for values in (1);
    select landlord.protect('events');
    create policy jobs on events to migrator using (true);
    create table events_2 partition of events for values in (2);
    insert into events values (1, 1), (2, 1), (1, 2), (2, 2);
    create policy hole on events for select using (true);
    grant select, insert on notes, events, events_1, events_2 to app";

const COUNTS: &str = "select concat_ws(' ', (select count(*) from orders), (select count(*) from notes),
    (select count(*) from events), (select count(*) from events_2))";

#[tokio::test]
async fn tables_keep_their_rows_policies_and_exemptions_and_are_closed() {
    let estate = version_1().await;
    estate.home.run(TABLES).await;
    let pooler = Pooler::start(&config(&estate)).await;
    assert!(pooler.command(&["check"]).await.stdout.contains("note[outdated-schema]"));
    let (owner, all) = (estate.home.client("migrator").await, estate.home.value(COUNTS).await);
    assert_eq!(owner.value(COUNTS).await, "4 0 4 2");

    let report = pooler.command(&["install"]).await.success();
    for line in ["upgraded to version 2", "upgraded: 5 of 5", "public.events: its policies (hole) now"] {
        assert!(report.contains(line), "{report}");
    }
    assert!(!pooler.command(&["install"]).await.success().contains("upgraded"));
    assert!(!pooler.command(&["check"]).await.stdout.contains("outdated-schema"));

    assert_eq!((estate.home.value(COUNTS).await, owner.value(COUNTS).await), (all, "4 0 4 2".into()));
    owner.run("create policy hole on orders using (true)").await;
    let mut alice = pooler.wire("alice").await;
    eventually("the pooler sees the hole closed", async || alice.query(COUNTS).await.error().is_none()).await;
    assert_eq!(alice.value(COUNTS).await, "2 1 2 1");
    assert_eq!(alice.value("insert into events (day) values (2) returning tenant_id").await, "1");
}

#[tokio::test]
async fn a_table_that_is_busy_or_anothers_is_named_and_works_until_its_turn() {
    let estate = version_1().await;
    estate.home.run(&format!("{TABLES}; reset role; alter table notes owner to maintainer")).await;
    let pooler = Pooler::start(&config(&estate)).await;
    let mut alice = pooler.wire("alice").await;
    alice.rows("begin; table orders").await;

    let outcome = pooler.command(&["install"]).await;
    assert_eq!(outcome.code, Some(1), "{outcome:?}");
    for line in ["upgraded: 3 of 5", "public.orders: not upgraded", "its owner maintainer must call"] {
        assert!(outcome.stdout.contains(line), "{outcome:?}");
    }
    let mut other = pooler.wire("alice").await;
    eventually("the pooler sees the hole closed", async || {
        other.query("table events").await.error().is_none()
    })
    .await;
    assert_eq!(alice.value(&format!("{COUNTS}; commit")).await, "2 1 2 1");
    assert!(pooler.command(&["check"]).await.stdout.contains("note[outdated-schema]"));

    assert!(pooler.command(&["install"]).await.success().contains("upgraded: 1 of 2"));
    let twice = "select landlord.upgrade_table('notes'), landlord.upgrade_table('notes')";
    estate.home.client("maintainer").await.run(twice).await;
    assert!(!pooler.command(&["install"]).await.success().contains("upgraded"));
    assert_eq!(alice.value(COUNTS).await, "2 1 2 1");
}

#[tokio::test]
async fn check_and_the_tenant_commands_work_under_the_guard() {
    let estate = version_1().await;
    for database in [&estate.home, &estate.east] {
        let report = estate.shell.command(&["install", "--url", &database.url("postgres")]).await.success();
        assert!(report.contains("upgraded: 1 of 1\n  event triggers guard"), "{report}");
    }
    estate.shell.command(&["check"]).await.success();
    let rows = estate.home.rows("table orders order by 1, 2").await;
    estate.ok("move initech --stamp east").await;
    estate.ok("move initech --home").await;
    estate.home.run("delete from orders where tenant_id = 1").await;
    fs::write(estate.shell.dir().join("acme.export"), include_str!("acme_1.export")).unwrap();
    estate.ok("restore acme acme.export").await;
    assert_eq!(estate.home.rows("table orders order by 1, 2").await, rows);
}
