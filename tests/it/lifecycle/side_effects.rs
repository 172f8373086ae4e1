//! The application's triggers and rules, and the defaults of its database, have no say in a command.

use super::{estate_with, secured};
use crate::support::*;

const HOOKS: &str = "
    select tgname, tgenabled from pg_trigger where tgname like 'note%'
    union all select rulename, ev_enabled from pg_rewrite where rulename like 'note%' order by 1, 2";

#[tokio::test]
async fn no_trigger_or_rule_fires_for_rows_that_only_change_place() {
    let ddl = secured("files", "id int primary key")
        + "create table thumbs (file int not null references files on delete cascade);
           create table fired (what text);
           create function note() returns trigger language plpgsql as
               $$ begin insert into fired values (tg_name); return null; end $$;
           create trigger note_row after insert or delete on files for each row execute function note();
           create trigger note_always after insert or delete on files execute function note();
           create trigger note_replica after insert or delete on files execute function note();
           create trigger note_off after insert or delete on files execute function note();
           alter table files enable always trigger note_always, enable replica trigger note_replica,
                             disable trigger note_off;
           create constraint trigger note_later after insert or delete on thumbs initially deferred
               for each row execute function note();
           create trigger note_child after delete on thumbs execute function note();
           create trigger note_part before insert or delete on events_1 for each row execute function note();
           create rule note_insert as on insert to files do also insert into fired values ('rule');
           create rule note_delete as on delete to files do instead insert into fired values ('rule')";
    let estate = estate_with(&ddl, "insert into files values (1, 1); insert into thumbs values (1)").await;
    estate.home.run("truncate fired").await;
    let (rows, hooks) = (estate.home.everything(1).await, estate.home.rows(HOOKS).await);
    estate.ok("export acme out").await;

    // Only the superuser may set session_replication_role.
    for owner in ["migrator", "postgres"] {
        estate.shell.write_config(&estate.config("").replacen("//migrator", &format!("//{owner}"), 2));
        estate.ok("move acme --stamp east").await;
        estate.east.run("update events set n = n where false; update customers set name = 'changed'").await;
        estate.ok("restore acme out --replace").await;
        estate.ok("move acme --home").await;
        for database in [&estate.home, &estate.east] {
            assert_eq!(database.rows("table fired").await, Rows::new(), "as {owner}");
            assert_eq!(database.rows(HOOKS).await, hooks);
        }
        assert_eq!(estate.home.everything(1).await, rows);
        assert_eq!(estate.east.value("select count(*) from files").await, "0");
    }

    // A real deletion fires triggers, but neither they nor a rule can keep a row.
    estate.ok("delete acme --yes").await;
    assert_eq!(estate.home.value("select count(*) from fired where what = 'note_row'").await, "1");
    assert!(estate.home.everything(1).await.is_empty());
}

#[tokio::test]
async fn no_default_of_a_database_breaks_or_changes_a_command() {
    let columns = "day date, span interval, ratio float8, bytes bytea, page xml, tags text[], note text";
    let fill = r"insert into things values (1, '2026-02-03', '-1 day -2 hours', 0.1::float8 + 0.2, '\x00ff',
                                            'a<b/>', array[null, 'NULL'], 'a\b')";
    // Reading it outlasts the timeouts.
    let ddl = secured("things", columns)
        + "create policy slow on things as restrictive using ((select pg_sleep(0.06)) is not null);
           create schema trap;
           create function trap.sha256(bytea) returns bytea language sql as 'select null::bytea'";
    let estate = estate_with(&ddl, fill).await;
    let things = estate.home.rows("table things").await;
    let mut defaults = vec![
        "statement_timeout = 50",
        "lock_timeout = 1",
        "idle_in_transaction_session_timeout = 50",
        "idle_session_timeout = 200",
        "default_transaction_read_only = on",
        "default_transaction_isolation = serializable",
        "extra_float_digits = -3",
        "bytea_output = escape",
        "xmloption = document",
        "array_nulls = off",
        "row_security = off",
        "standard_conforming_strings = off",
        "quote_all_identifiers = on",
        "search_path = trap, pg_catalog",
    ];
    if estate.home.cluster.major_version().await >= 17 {
        defaults.push("transaction_timeout = 100");
    }
    for (database, styles) in
        [(&estate.home, ["'SQL, DMY'", "sql_standard"]), (&estate.east, ["'SQL, MDY'", "iso_8601"])]
    {
        let styles = [format!("datestyle = {}", styles[0]), format!("intervalstyle = {}", styles[1])];
        let all = defaults.iter().copied().chain(styles.iter().map(String::as_str));
        let set = |default| format!("alter role migrator in database {} set {default};", database.name);
        database.run(&all.map(set).collect::<String>()).await;
    }
    let read_only = "set default_transaction_read_only = on";
    estate.catalog.run(&format!("alter role migrator in database {} {read_only}", estate.catalog.name)).await;

    estate.ok("export acme out").await;
    estate.ok("move acme --stamp east").await;
    assert_eq!(estate.east.rows("table things").await, things);
    estate.east.run("delete from things").await;
    estate.ok("restore acme out --replace").await;
    assert_eq!(estate.east.rows("table things").await, things);
    estate.ok("delete acme --yes").await;
    assert!(estate.east.everything(1).await.is_empty());
}
