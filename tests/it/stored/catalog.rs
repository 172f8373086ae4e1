//! The upgrade of a version 1 catalog, which the first migration makes.

use super::*;

#[tokio::test]
async fn a_version_1_catalog_keeps_its_data_and_its_version_1_readers_through_the_upgrade() {
    let estate = version_1().await;
    estate.catalog.run("grant select on landlord_catalog.tenants to reporter").await;
    let mut contents = String::from("select (select version from version)");
    for table in ["tiers", "tenants", "users", "memberships", "operations"] {
        contents += &format!(", (select array_agg(t order by t::text) from {table} t)");
    }
    contents += ", (select array_agg(u) from usage u where day < '2026-03-01')";
    let before = estate.sql(&contents).await;
    let pooler = Pooler::start(&config(&estate)).await;
    let mut alice = pooler.wire("alice").await;

    fs::write(
        estate.shell.dir().join("tag.sql"),
        "alter table orders add tag text; update orders set tag = 'x'",
    )
    .unwrap();
    estate.migrate("--status").await.success();
    estate.migrate("--name tag --sql tag.sql --dry-run").await.success();
    assert_eq!(estate.sql("table version").await, [["1"]]);
    assert!(estate.migrate("--name tag --sql tag.sql").await.success().contains("2 applied"));

    // Version 1 refuses a catalog whose first column here is above 1.
    assert_eq!(estate.sql("select version, installed from version").await, [["1", "2"]]);
    assert_eq!(estate.sql(&contents).await, before);
    assert_eq!(estate.sql("select has_table_privilege('reporter', 'tenants', 'select')").await, [["t"]]);
    assert_eq!(alice.rows("select tag from orders").await, [["x"], ["x"]]);
    estate.ok("resume globex").await;
    assert_eq!(pooler.wire("jobs.globex").await.value("select tag from orders").await, "x");
    estate.shell.command(&["check"]).await.success();
}
