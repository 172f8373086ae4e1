//! The copies that `move --keep-old` leaves.

use std::fs;

use crate::support::*;

#[tokio::test]
async fn a_kept_copy_is_remembered_until_its_tenant_returns_or_is_deleted() {
    let estate = Estate::new().await;
    estate.ok("move acme --stamp east --keep-old").await;
    estate.ok("move acme --home --replace --keep-old").await;
    estate.ok("export acme out").await;
    estate.ok("restore acme out").await;
    let shown = estate.ok("show acme").await;
    assert!(shown.contains("kept copy stamp east") && !shown.contains("kept copy home"), "{shown}");

    assert!(estate.ok("delete acme --dry-run").await.contains("kept copy stamp east"));
    assert_eq!(estate.east.everything(1).await.len(), 2535);
    estate.ok("delete acme --yes").await;
    assert!(estate.east.everything(1).await.is_empty());
    estate.ok("add hooli --id 1 --tier small --stamp east").await;
}

#[tokio::test]
async fn a_later_tenant_is_not_placed_on_a_copy() {
    let estate = Estate::new().await;
    estate.ok("move acme --stamp east --keep-old").await;
    estate.ok("delete acme --yes --keep-old").await;
    estate.refused("add hooli --id 1 --tier small", "still has rows of an earlier tenant").await;
    estate.refused("show hooli", "there is no tenant").await;

    let tables = "create table diary (entry text); insert into diary values ('private')";
    fs::write(estate.shell.dir().join("tables.sql"), tables).unwrap();
    estate.ok("add piper --id 8 --tier small --schema piper --sql tables.sql").await;
    estate.ok("move piper --stamp east --sql tables.sql --keep-old").await;
    estate
        .refused("add raviga --id 9 --tier small --schema piper", "still has rows of an earlier tenant")
        .await;
}
