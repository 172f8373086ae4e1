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
    estate.home.run("revoke delete on orders from migrator").await;
    estate.refused("delete acme --yes", "permission denied").await;
    estate.refused("resume acme", "has begun").await;
    estate.home.run("grant delete on orders to migrator").await;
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
