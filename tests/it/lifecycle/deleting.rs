//! Deleting a tenant from shared tables.

use crate::support::*;

#[tokio::test]
async fn delete_suspends_first_and_purges_in_batches_once_confirmed() {
    let estate = Estate::new().await;
    let (acme, globex) = (estate.home.everything(1).await, estate.home.everything(2).await);
    estate
        .home
        .run(
            "create table deletions (xid xid8); grant all on deletions to migrator;
              create function note() returns trigger language plpgsql as
                  $$ begin insert into deletions values (pg_current_xact_id()); return old; end $$;
              create trigger note after delete on events for each row execute function note()",
        )
        .await;

    assert!(estate.ok("delete acme --dry-run").await.contains("2535 rows would be deleted"));
    assert_eq!(estate.standing("acme").await, "active home");
    estate.refused("delete acme", "pass --yes").await;
    assert_eq!(estate.standing("acme").await, "suspended home");
    assert_eq!(estate.home.everything(1).await, acme);

    assert!(estate.ok("delete acme --yes").await.contains("acme is deleted"));
    assert!(estate.home.everything(1).await.is_empty());
    assert_eq!(estate.home.everything(2).await, globex);
    let batches = estate.home.rows("select count(*) from deletions group by xid order by xid").await;
    assert_eq!(batches, [["1000"], ["1000"], ["500"]]);
    assert_eq!(
        estate.sql("select name from users union all select name from tenants").await,
        [["bob"], ["globex"]]
    );
    assert!(estate.ok("delete acme --yes").await.contains("nothing was deleted"));
}

#[tokio::test]
async fn an_interrupted_deletion_cannot_be_resumed_but_can_be_finished() {
    let estate = Estate::new().await;
    let fails_later = "create sequence calls; grant all on calls to migrator;
        create function fail() returns trigger language plpgsql as
            $$ begin if nextval('public.calls') > 1 then raise 'out of luck'; end if; return null; end $$;
        create trigger fail before delete on orders execute function fail()";
    estate.home.run(fails_later).await;
    estate.refused("delete acme --yes", "out of luck").await;
    estate.refused("resume acme", "has begun").await;
    estate.home.run("drop trigger fail on orders").await;
    estate.ok("delete acme --yes").await;
    assert!(estate.home.everything(1).await.is_empty());
}

#[tokio::test]
async fn delete_refuses_to_cascade_into_rows_that_are_not_the_tenants() {
    let estate = Estate::new().await;
    estate
        .home
        .run(
            "set role migrator; create table showcase (order_id bigint references orders on delete cascade);
              comment on table showcase is 'landlord:common';
              reset role; insert into showcase select min(id) from orders where tenant_id = 1",
        )
        .await;
    estate.refused("delete acme --yes", "rows of showcase that are not the tenant's").await;
    assert_eq!(estate.home.everything(1).await.len(), 2535);
}

#[tokio::test]
async fn what_would_stop_a_deletion_halfway_stops_it_before_it_begins() {
    let estate = Estate::new().await;
    let acme = estate.home.everything(1).await;
    let append_only = "grant delete on orders to migrator;
        create function keep() returns trigger language plpgsql as $$ begin raise 'append only'; end $$;
        create trigger keep before delete on orders for each row execute function keep()";
    for (obstacle, cause) in
        [("revoke delete on orders from migrator", "grant DELETE"), (append_only, "append only")]
    {
        estate.home.run(obstacle).await;
        estate.refused("delete acme --dry-run", cause).await;
        estate.refused("delete acme --yes", cause).await;
        assert_eq!(estate.standing("acme").await, "active home");
        assert_eq!(estate.home.everything(1).await, acme);
    }
}

#[tokio::test]
async fn the_tables_that_a_command_leaves_out_or_empties_are_named() {
    let (estate, folder) = (Estate::new().await, tempfile::tempdir().unwrap());
    let file = folder.path().join("acme.export");
    let foreign = "create foreign data wrapper absent; create server archive foreign data wrapper absent;
        create foreign table archived (tenant_id bigint) server archive";
    estate.home.run(foreign).await;
    for command in [format!("export acme {}", file.display()).as_str(), "delete acme --dry-run"] {
        assert!(estate.ok(command).await.contains("public.archived is a foreign table"), "{command}");
    }
    estate
        .home
        .run("create table newer as select 1::bigint as tenant_id; alter table newer owner to migrator")
        .await;
    let report = estate.ok(&format!("restore acme {} --replace", file.display())).await;
    assert!(report.contains("the export lacks public.newer"), "{report}");
}
