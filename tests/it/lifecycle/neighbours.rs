//! No command takes or changes what is another tenant's.

use std::fs;

use super::{assert_stays, estate_with, secured};
use crate::support::*;

#[tokio::test]
async fn no_key_action_reaches_rows_that_row_security_hides() {
    let mut ddl = secured("posts", "id int primary key")
        + "create table threads (id int primary key, post int not null references posts on delete cascade);";
    let actions =
        [("cascades", "cascade"), ("nulls", "set null"), ("defaults", "set default"), ("plain", "no action")];
    for (table, action) in actions {
        ddl += &secured(table, &format!("thread int references threads on delete {action}"));
    }
    let estate =
        estate_with(&ddl, "insert into posts values (1, 1); insert into threads values (1, 1)").await;
    // The check needs no lock that a reader would hold up.
    let reader = estate.home.client("postgres").await;
    reader.run("begin; lock cascades, nulls, defaults, plain in access share mode").await;
    for (table, _) in actions {
        estate.home.run(&format!("insert into {table} values (1, 1), (2, 1)")).await;
        assert_stays(&estate, &format!("rows of {table} that are not the tenant's")).await;
        estate.home.run(&format!("delete from {table} where tenant_id = 2")).await;
    }
    estate.ok("move acme --stamp east").await;
    estate.east.run("insert into cascades values (2, 1)").await;
    estate.ok("export acme out").await;
    estate.east.run("delete from events").await;
    estate.refused("restore acme out --replace", "rows of cascades that are not the tenant's").await;
}

#[tokio::test]
async fn a_reference_that_commits_during_a_deletion_stops_it() {
    let ddl = secured("posts", "id int primary key")
        + &secured("replies", "post int references posts on delete cascade");
    let estate = estate_with(&ddl, "insert into posts values (1, 1)").await;
    let globex = estate.home.client("postgres").await;
    globex.run("begin; insert into replies values (2, 1)").await;
    let commit = async {
        let waiting = "select count(*) from pg_stat_activity where datname = current_database() and wait_event = 'transactionid'";
        eventually("the deletion waits", async || estate.home.value(waiting).await == "1").await;
        globex.run("commit").await;
    };
    tokio::join!(estate.refused("delete acme --yes", "rows of replies that are not the tenant's"), commit);
    assert_eq!(estate.home.value("select count(*) from replies").await, "1");
}

#[tokio::test]
async fn a_schema_is_not_dropped_while_anything_outside_depends_on_it() {
    let estate = Estate::new().await;
    let tables = "create type state as enum ('paid');
        create table bills (id serial primary key, state state, note text, country text references public.countries);
        create table log (n int) partition by list (n); create table log_1 partition of log for values in (1);
        create view due as table bills; create index on bills (state);
        create function one() returns int language sql as 'select 1';
        create function pass() returns trigger language plpgsql as 'begin return new; end';
        create trigger pass before update on bills for each row execute function pass();
        create policy open on bills using (one() = 1); insert into bills default values";
    fs::write(estate.shell.dir().join("tables.sql"), tables).unwrap();
    estate.ok("add hooli --id 7 --tier small --schema hooli --sql tables.sql").await;
    estate.ok("add piper --id 8 --tier small --schema piper").await;
    for (outside, reason) in [
        ("create table t (state hooli.state)", "table column piper.t.state"),
        ("create table t (states hooli.state[])", "table column piper.t.states"),
        ("create view v as table hooli.due", "on piper.v"),
        ("create table t (bill int references hooli.bills)", "t_bill_fkey on piper.t"),
        ("create table t (id int default nextval('hooli.bills_id_seq'))", "default value for piper.t.id"),
        ("create table t () inherits (hooli.bills)", "table piper.t"),
        ("create table t partition of hooli.log for values in (2)", "the partition piper.t"),
        ("create table t (n int); create policy p on t using (n = hooli.one())", "policy p on piper.t"),
        (
            "create table t (); create trigger g after insert on t execute function hooli.pass()",
            "trigger g on piper.t",
        ),
    ] {
        estate.home.run(&format!("set role migrator; set search_path = piper; {outside}")).await;
        estate.refused("delete hooli --yes", reason).await;
        estate.home.run("drop view if exists piper.v; drop table if exists piper.t").await;
    }
    assert_eq!(estate.home.value("select count(*) from hooli.bills").await, "1");
    assert_eq!(estate.standing("hooli").await, "active home");
    estate.ok("delete hooli --yes").await;
    assert_eq!(estate.home.value("select to_regnamespace('hooli')").await, "NULL");
}
