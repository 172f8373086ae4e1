//! Export and restore.

use std::fs;

use crate::support::*;

#[tokio::test]
async fn restore_puts_back_one_tenant_and_leaves_the_others() {
    let estate = Estate::new().await;
    let exported = estate.home.everything(1).await;
    assert!(estate.ok("export acme acme.export").await.contains("public.lines 20 rows\n"));
    estate.home.run("delete from events where n > 3; update customers set name = 'changed'").await;
    let globex = estate.home.everything(2).await;

    estate.refused("restore acme acme.export", "pass --replace").await;
    estate.refused("restore globex acme.export --replace", "the tenant with id \"1\"").await;
    estate.ok("restore acme acme.export --replace").await;
    estate.ok("restore acme acme.export").await;
    assert_eq!(estate.home.everything(1).await, exported);
    assert_eq!(estate.home.everything(2).await, globex);
    assert_eq!(estate.standing("acme").await, "active home");
}

#[tokio::test]
async fn an_export_is_one_snapshot() {
    let estate = Estate::new().await;
    let before = estate.home.everything(1).await;
    let writer = estate.home.client("postgres").await;
    writer
        .run("create function pause() returns bool language sql as 'select pg_advisory_xact_lock_shared(1); select true';
              create policy pause on orders as restrictive using (pause()); select pg_advisory_lock(1)")
        .await;
    let meanwhile = async {
        let waiting = "select count(*) from pg_stat_activity where datname = current_database() and wait_event = 'advisory'";
        eventually("the export has begun", async || estate.home.value(waiting).await == "1").await;
        writer.run("delete from lines; delete from events").await;
        estate.ok("suspend acme").await;
        writer.run("select pg_advisory_unlock(1)").await;
    };
    tokio::join!(estate.ok("export acme acme.export"), meanwhile);
    estate.ok("restore acme acme.export --replace").await;
    assert_eq!(estate.home.everything(1).await, before);
}

#[tokio::test]
async fn a_damaged_export_changes_nothing_and_one_saved_on_windows_restores() {
    let estate = Estate::new().await;
    let exported = estate.home.everything(1).await;
    estate.ok("export acme acme.export").await;
    let text = fs::read_to_string(estate.shell.dir().join("acme.export")).unwrap();
    estate.home.run("delete from events where n > 3").await;
    let before = (estate.home.everything(1).await, estate.home.everything(2).await);

    for (damaged, reason) in [
        (text[..text.len() / 2].to_owned(), "cut short"),
        (text.replace("\n1\t77\n", "\n1\t78\n"), "differ from those exported"),
        (text.replace("\n1\t77\n", "\n1\t77\n2\t77\n"), "has 2501 rows of public.events"),
        (text.replace("\n1\t77\n", "\n2\t77\n"), "differ from those exported"),
        (text.replacen("public.events", "pg_catalog.pg_authid", 1), "no tenant table"),
        ("id,name\n1,acme\n".to_owned(), "does not begin as"),
    ] {
        fs::write(estate.shell.dir().join("other"), damaged).unwrap();
        estate.refused("restore acme other --replace", reason).await;
    }
    assert_eq!((estate.home.everything(1).await, estate.home.everything(2).await), before);
    assert_eq!(estate.standing("acme").await, "active home");

    fs::write(estate.shell.dir().join("other"), format!("\u{feff}{}\r\n", text.replace('\n', "\r\n")))
        .unwrap();
    estate.ok("restore acme other --replace").await;
    assert_eq!(estate.home.everything(1).await, exported);
}

#[tokio::test]
async fn a_policy_that_hides_rows_from_the_owner_stops_an_export() {
    let estate = Estate::new().await;
    estate.home.run("create policy soft_delete on orders as restrictive using (note is null)").await;
    estate.refused("export acme acme.export", "may hide some of the tenant's rows").await;
    assert!(!estate.shell.dir().join("acme.export").exists());
}

#[tokio::test]
async fn triggers_are_muted_by_any_owner_and_foreign_keys_still_hold() {
    let estate = Estate::new().await;
    let exported = estate.home.everything(1).await;
    estate.ok("export acme acme.export").await;
    estate
        .home
        .run("create function stamp() returns trigger language plpgsql as $$ begin new.placed = now(); return new; end $$;
              create trigger stamp before insert on orders for each row execute function stamp();
              delete from events; update customers set country = null; delete from countries")
        .await;
    estate
        .shell
        .write_config(&estate.config("").replace(&estate.home.url("migrator"), &estate.home.url("postgres")));
    estate.refused("restore acme acme.export --replace --accept-common", "rows that countries lacks").await;
    estate.home.run("insert into countries values ('nz')").await;
    estate.ok("restore acme acme.export --replace").await;
    assert_eq!(estate.home.everything(1).await, exported);

    estate.home.run("delete from events").await;
    estate.shell.write_config(&estate.config(""));
    estate.ok("restore acme acme.export --replace").await;
    assert_eq!(estate.home.everything(1).await, exported);
}

#[tokio::test]
async fn sealed_tables_are_read_and_written_by_their_owner() {
    let db = Database::new().await;
    db.run("alter table orders rename tenant_id to account").await;
    let owner = db.url("migrator");
    let keys = format!("owner_url = '{owner}'\nseal_key = '{}'", "5e".repeat(32));
    let shell = Pooler::prepare(&Setup::new(&db).database(&keys).text());
    shell.command(&["install", "--database", "app", "--url", &owner]).await.success();
    db.run("set role migrator; drop policy own_rows on orders; select landlord.protect('orders', 'account')")
        .await;

    assert!(shell.command(&["tenant", "export", "globex", "out"]).await.success().contains("20 rows"));
    db.run("delete from orders where account = 2").await;
    shell.command(&["tenant", "restore", "globex", "out"]).await.success();
    assert_eq!(db.value("select count(*) from orders").await, "60");
}
