//! What changes after the bulk copy arrives as it is, or ends the move.

use std::fs;

use super::{REMAINS, assert_undone, between_holds, during_copy};
use crate::lifecycle::{estate_with, secured};
use crate::support::*;

#[tokio::test]
async fn rows_follow_a_parent_that_changes_its_tenant_and_others_at_the_destination_are_left_alone() {
    let ddl = secured("posts", "id int primary key")
        + "create table threads (id int primary key, post int not null references posts deferrable);
           create table replies (id int primary key, thread int not null references threads on delete cascade);";
    let fill = "insert into posts values (1, 1), (1, 2), (2, 3), (2, 4), (2, 5), (2, 6);
        insert into threads select id, id from posts; insert into replies select id, id from posts";
    let estate = estate_with(&ddl, fill).await;
    let theirs = "insert into posts values (3, 60); insert into threads values (6, 60); insert into replies values (6, 6)";
    estate.east.run(theirs).await;
    let changes = "update posts set tenant_id = 2 where id = 2; update posts set tenant_id = 1 where id = 3;
        update threads set post = 1 where id = 4;
        set constraints all deferred; delete from posts where id = 5; insert into posts values (1, 5);
        delete from threads where id = 6";
    let output = during_copy(&estate, estate.home.run(changes)).await.success();

    let owners = "select r.id, tenant_id from replies r join threads t on t.id = thread join posts p on p.id = post order by 1";
    assert_eq!(estate.east.rows(owners).await, [["1", "1"], ["3", "1"], ["4", "1"], ["5", "1"], ["6", "3"]]);
    assert_eq!(estate.home.rows(owners).await, [["2", "2"]]);
    assert!(
        output.lines().any(|line| line.contains("public.replies") && line.contains("4 rows")),
        "{output}"
    );
}

#[tokio::test]
async fn swapped_values_arrive_under_any_foreign_key_and_fire_no_trigger() {
    let ddl = secured("boards", "id int primary key, place int not null, code text unique, no int generated always as identity")
        + "create unique index on boards (abs(place));
           create table cards (id int primary key, board int not null references boards on delete restrict, big text);
           create table ticks (id int primary key, card int not null references cards on delete cascade);
           create table links (id int primary key, code text not null references boards (code) on delete cascade);
           create function object() returns trigger language plpgsql as $$ begin
               if current_setting('landlord.past_fence', true) = 'on' then raise 'fired on %', tg_table_name; end if;
               return null; end $$;
           create trigger object after insert or update or delete on boards execute function object();
           create trigger object after insert or update or delete on ticks execute function object();";
    let fill = "insert into boards select 1, n, n, 'c' || n from generate_series(1, 5) n;
        insert into cards select n, n, (select string_agg(md5(i::text), '') from generate_series(1, 5000) i) from generate_series(1, 3) n;
        insert into ticks select id, id from cards; insert into links values (1, 'c4')";
    let changes = "update boards set place = 9 where id = 1; update boards set place = 1 where id = 2;
        update boards set place = 2 where id = 1; update boards set no = default where id = 3;
        update cards set board = 1 where id = 2;
        update boards set code = null where id = 5;
        with freed as (update boards set code = 'gone' where id = 4 returning 1)
            update boards set code = 'c4' from freed where id = 5;
        delete from boards where id = 4";
    let all = "select b::text from boards b union all select md5(c::text) from cards c
        union all select t::text from ticks t union all select l::text from links l order by 1";
    // Only the superuser may set session_replication_role.
    for owner in ["migrator", "postgres"] {
        let estate = estate_with(&ddl, fill).await;
        estate.shell.write_config(&estate.config("").replacen("//migrator", &format!("//{owner}"), 2));
        let mut rows = Rows::new();
        let change = async {
            estate.home.run(changes).await;
            rows = estate.home.rows(all).await;
        };
        between_holds(&estate, "acme", change).await.success();
        assert_eq!(estate.east.rows(all).await, rows, "as {owner}");
    }
}

#[tokio::test]
async fn rows_that_refer_to_later_batches_and_writers_that_act_as_replicas_are_no_trouble() {
    let ddl = secured("nodes", "id int primary key, parent int references nodes")
        + "create index on nodes (parent)";
    let fill = "insert into nodes select 1, n, case n when 1 then 9000 when 12500 then 13000 end from generate_series(1, 13000) n";
    let estate = estate_with(&ddl, fill).await;
    let change = "set session_replication_role = replica; insert into nodes values (1, 0, 1)";
    during_copy(&estate, estate.home.run(change)).await.success();
    assert_eq!(estate.east.rows("select count(*), count(parent) from nodes").await, [["13001", "3"]]);
}

#[tokio::test]
async fn large_objects_and_sequences_are_as_they_were_at_the_switch() {
    let ddl = secured("files", "id serial primary key, body oid") + "create sequence tickets";
    let fill =
        "set role app; select lo_from_bytea(1, 'one'), lo_from_bytea(2, 'two'), lo_from_bytea(3, 'three');
        reset role; insert into files (tenant_id, body) values (1, 1), (1, 2), (1, 3)";
    let estate = estate_with(&ddl, fill).await;
    estate.east.run("insert into files (tenant_id, id) values (3, 0)").await;
    let change = async {
        // A neighbour at the destination takes none of the keys that the source gives out.
        estate.east.run("insert into files (tenant_id) values (3)").await;
        let writes = "set role app; select lo_put(1, 3, ' more'), lo_unlink(2), lo_from_bytea(4, 'four'), nextval('tickets');
            reset role; delete from files where body = 2; insert into files (tenant_id, body) values (1, 4)";
        estate.home.run(writes).await;
    };
    between_holds(&estate, "acme", change).await.success();
    let objects = "select convert_from(lo_get(oid), 'UTF8') from pg_largeobject_metadata order by oid";
    assert_eq!(estate.east.rows(objects).await, [["one more"], ["three"], ["four"]]);
    assert_eq!(estate.east.value("select nextval('tickets')").await, "2");
}

#[tokio::test]
async fn a_schema_of_its_own_moves_with_its_late_writes_and_its_views() {
    let estate = Estate::new().await;
    let tables = "create table bills (id serial primary key, total int);
        create materialized view sums as select 1 as id, sum(total) from bills; create unique index on sums (id)";
    fs::write(estate.shell.dir().join("tables.sql"), tables).unwrap();
    estate.ok("add hooli --id 7 --tier small --schema hooli --sql tables.sql").await;
    estate
        .east
        .run(&format!(
            "create schema hooli authorization migrator; set role migrator; set search_path = hooli; {tables}"
        ))
        .await;
    estate.refused("move hooli --stamp east", "app cannot read bills").await;
    estate.east.run("grant usage on schema hooli to app; grant all on hooli.bills to app").await;
    between_holds(&estate, "hooli", estate.home.run("insert into hooli.bills (total) values (3), (4)"))
        .await
        .success();
    assert_eq!(estate.east.value("select sum from hooli.sums").await, "7");
    assert_eq!(estate.home.rows(REMAINS).await, Rows::new());
}

#[tokio::test]
async fn what_would_have_stopped_the_move_at_its_start_stops_it_at_its_end() {
    let ddl = secured("posts", "id int primary key")
        + "create table comments (id int primary key, post int references posts); create table loose (n int);";
    let estate = estate_with(&ddl, "").await;
    for (change, reason) in [
        ("insert into comments values (1, null)", "those whose foreign key is null"),
        ("insert into loose values (1)", "cannot tell whose rows are in public.loose"),
        (
            "insert into countries values ('au'); update customers set country = 'au' where tenant_id = 1",
            "rows of public.countries that are missing or different",
        ),
    ] {
        assert_undone(&estate, &between_holds(&estate, "acme", estate.home.run(change)).await, reason).await;
        estate.home.run("truncate comments, loose").await;
    }
}

#[tokio::test]
async fn ddl_and_truncate_end_the_move_and_do_not_wait_for_it() {
    let estate = estate_with(&secured("posts", "id int primary key"), "").await;
    let outcome = during_copy(&estate, estate.home.run("truncate events_1")).await;
    assert_undone(&estate, &outcome, "DDL or TRUNCATE").await;

    for (database, ddl) in [
        (&estate.home, "truncate events_0"),
        (&estate.east, "truncate customers cascade"),
        (
            &estate.home,
            "alter table posts rename id to no; insert into posts values (1, 1); alter table posts rename no to id",
        ),
        (
            &estate.home,
            "alter table posts disable trigger user; delete from posts; alter table posts enable trigger user",
        ),
    ] {
        assert_undone(&estate, &between_holds(&estate, "acme", database.run(ddl)).await, "DDL or TRUNCATE")
            .await;
    }
}
