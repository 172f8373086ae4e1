//! Holds a pooled connection against a private one.

use crate::support::*;

#[tokio::test]
async fn the_oracle_sees_only_its_tenant() {
    let db = Database::on(&Cluster::new().await).await;
    let replica = db.cluster.replica().await;
    assert_eq!(replica.root().await.value("select pg_is_in_recovery()").await, "t");
    let mut private = db.private("2").await;
    assert_eq!(private.query("select count(*) from orders").await.column("count"), ["20"]);
}
