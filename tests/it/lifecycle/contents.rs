//! What a tenant has beside rows: large objects, materialized views and the positions of sequences.

use std::fs;

use super::{assert_stays, estate_with, secured};
use crate::support::*;

const OBJECTS: &str =
    "select oid, lomowner::regrole, md5(lo_get(oid)) from pg_largeobject_metadata order by 1";

/// Acme has the large objects 1 to 3 and shares 4 with globex, which also has 5.
async fn estate_with_files() -> Estate {
    let estate = Estate::new().await;
    let ddl = secured("files", "body lo, pages oid[]")
        + "create trigger unlink before update or delete on files for each row execute function lo_manage(body)";
    for database in [&estate.home, &estate.east] {
        database.run(&format!("create extension lo; set role migrator; {ddl}")).await;
    }
    let fill = "set role app;
        select lo_from_bytea(n, repeat('x', size)::bytea)
        from unnest(array[600000, 0, 262144, 4, 5]) with ordinality objects (size, place), cast(place as oid) n;
        reset role; insert into files values (1, 1, '{2, 3}'), (1, 4, null), (2, 4, '{5}')";
    estate.home.run(fill).await;
    estate
}

#[tokio::test]
async fn large_objects_are_moved_and_deleted_with_their_rows() {
    let estate = estate_with_files().await;
    let objects = estate.home.rows(OBJECTS).await;
    estate.east.run("set role app; select lo_from_bytea(3, 'another')").await;
    estate.refused("move acme --stamp east", "large object 3 with other contents").await;
    assert_eq!(estate.east.value("select lo_unlink(oid) from pg_largeobject_metadata").await, "1");

    assert!(estate.ok("move acme --stamp east").await.contains("large objects 4"));
    assert_eq!(estate.east.rows(OBJECTS).await, objects[..4]);
    assert_eq!(estate.home.rows(OBJECTS).await, objects[3..]);
    estate.ok("delete acme --yes").await;
    assert!(estate.east.rows(OBJECTS).await.is_empty());
}

#[tokio::test]
async fn large_objects_are_restored_whole_or_not_at_all() {
    let estate = estate_with_files().await;
    let objects = estate.home.rows(OBJECTS).await;
    estate.ok("export acme out").await;
    let change = "set role app; select lo_put(1, 600000, 'more'), lo_unlink(3), lo_create(6);
        reset role; insert into files values (1, 6)";
    estate.home.run(change).await;
    let changed = estate.home.rows(OBJECTS).await;

    let text = fs::read_to_string(estate.shell.dir().join("out")).unwrap();
    fs::write(estate.shell.dir().join("edited"), text.replacen("\n787878", "\n797878", 1)).unwrap();
    estate.refused("restore acme edited --replace", "large object 1 differs").await;
    assert_eq!(estate.home.rows(OBJECTS).await, changed);
    fs::write(estate.shell.dir().join("windows"), text.replace('\n', "\r\n")).unwrap();
    estate.ok("restore acme windows --replace").await;
    estate.ok("restore acme out").await;
    assert_eq!(estate.home.rows(OBJECTS).await, objects);
}

#[tokio::test]
async fn a_large_object_that_cannot_be_carried_stops_the_command() {
    let fill = "insert into files values (1, lo_create(7), json_build_object('blob', lo_create(80008)))";
    let estate = estate_with(&secured("files", "body oid, clob jsonb"), fill).await;
    assert_stays(&estate, "ALTER LARGE OBJECT 7 OWNER TO \"app\"").await;
    estate.home.run("alter large object 7 owner to app").await;
    assert_stays(&estate, "public.files.\"clob\" seems to name large object 80008").await;
    estate.home.run("update files set clob = null").await;
    estate.ok("move acme --stamp east").await;
    assert_eq!(estate.home.value("select oid from pg_largeobject_metadata").await, "80008");
}

#[tokio::test]
async fn a_tenants_own_materialized_views_are_refreshed_at_the_destination() {
    let estate = Estate::new().await;
    let tables = "create table bills (total int);
        create materialized view sums as select sum(total) from bills with no data;
        create view between_them as table sums;
        create materialized view doubled as select 2 * sum from between_them with no data";
    fs::write(estate.shell.dir().join("tables.sql"), tables).unwrap();
    estate.ok("add hooli --id 7 --tier small --schema hooli --sql tables.sql").await;
    let fill = "set search_path = hooli; insert into bills values (1), (2);
        refresh materialized view sums; refresh materialized view doubled";
    estate.home.run(fill).await;
    estate.ok("move hooli --stamp east --sql tables.sql").await;
    assert_eq!(estate.east.value("table hooli.doubled").await, "6");
    assert_eq!(estate.home.value("select count(*) from pg_matviews where ispopulated").await, "0");
}

#[tokio::test]
async fn a_shared_materialized_view_of_the_tenants_rows_must_be_declared() {
    let ddl = "create materialized view totals as select tenant_id, count(*) from events group by 1;
        create materialized view codes as table countries";
    let estate = estate_with(ddl, "").await;
    assert_stays(&estate, "materialized view public.totals is shared").await;
    estate.home.run("comment on materialized view totals is 'landlord:common'").await;
    estate.ok("move acme --stamp east").await;
}

#[tokio::test]
async fn no_sequence_repeats_a_value_after_a_move_or_a_restore() {
    let ddl = "create sequence invoice_no; create sequence hibernate_sequence increment 50;
        create sequence countdown increment -1; create sequence by_trigger;"
        .to_owned()
        + &secured(
            "bills",
            "no text default 'INV-' || nextval('invoice_no'), down int default nextval('countdown')",
        );
    let next = "select nextval('invoice_no'), nextval('hibernate_sequence'), nextval('countdown'), nextval('by_trigger')";
    let fill = "insert into bills (tenant_id) values (1), (1);
        select nextval('hibernate_sequence') from generate_series(1, 3); alter sequence by_trigger restart 500000";
    let estate = estate_with(&ddl, fill).await;
    for database in [&estate.home, &estate.east] {
        database.run("alter sequence hibernate_sequence owner to postgres").await;
    }
    estate.ok("export acme out").await;
    estate.east.run("alter sequence invoice_no rename to other").await;
    estate.refused("move acme --stamp east", "no sequence public.invoice_no").await;
    estate.east.run("alter sequence other rename to invoice_no").await;

    // This stamp's range lies above all that the tenant has drawn, and stays so.
    estate.east.run("alter table orders alter id restart 5000000").await;
    estate.ok("move acme --stamp east").await;
    assert_eq!(estate.east.rows(next).await, [["3", "151", "-3", "500000"]]);
    assert_eq!(estate.east.value("select nextval('orders_id_seq')").await, "5000000");

    for sequence in ["invoice_no", "hibernate_sequence", "countdown", "by_trigger"] {
        estate.east.run(&format!("alter sequence {sequence} restart")).await;
    }
    estate.ok("restore acme out").await;
    assert_eq!(estate.east.rows(next).await, [["3", "151", "-3", "500000"]]);
    let text = fs::read_to_string(estate.shell.dir().join("out")).unwrap();
    assert!(text.contains("\"public.orders_id_seq\":10"), "the export tells of other tenants' orders");
}
