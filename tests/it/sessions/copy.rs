//! COPY FROM into a table with row security. The differential cases compare it with PostgreSQL's own COPY.

use std::pin::pin;

use tokio_postgres::binary_copy::BinaryCopyInWriter;
use tokio_postgres::types::Type;

use super::COUNT;
use crate::support::message::*;
use crate::support::*;

const LOAD: &str = "copy orders (tenant_id, id) from stdin";
const TEMPORARY: &str = "select count(*) from pg_class where relpersistence = 't'";

/// The command tag, or the error.
async fn copy(wire: &mut Wire, sql: &str, data: &str) -> Result<String, ServerError> {
    let replies = wire.exchange(&[query(sql), copy_data(data), copy_done()]).await;
    let tag = || replies.0.iter().rfind(|reply| reply.tag == 'C').unwrap().strings().remove(0);
    replies.error().map_or_else(|| Ok(tag()), Err)
}

#[tokio::test]
async fn own_rows_are_loaded_and_a_foreign_row_fails_them_all() {
    for is_sealed in [false, true] {
        let db = Database::new().await;
        let setup = Setup::new(&db).size(1);
        let pooler = if is_sealed { setup.sealed().await } else { setup }.start().await;
        let (mut alice, mut web) = (pooler.wire("alice").await, pooler.wire("web").await);
        assert_eq!(copy(&mut alice, LOAD, "1\t101\n1\t102\n").await.unwrap(), "COPY 2");
        let error = copy(&mut alice, LOAD, "1\t103\n2\t104\n").await.unwrap_err();
        assert!(error.code == "42501" && error.message.contains("\"orders\""), "{error:?}");
        assert_eq!(copy(&mut web, LOAD, "2\t105\n").await.unwrap_err().code, "42501");
        let chosen = format!("set local app.tenant_id = 2; {LOAD}");
        assert_eq!(copy(&mut web, &chosen, "2\t106\n").await.unwrap(), "COPY 1");
        let loaded = db.rows("select * from orders where id > 100 order by id").await;
        assert_eq!(loaded, [["1", "101", "widget"], ["1", "102", "widget"], ["2", "106", "widget"]]);
        assert_eq!(db.value(TEMPORARY).await, "0");
    }
}

#[tokio::test]
async fn many_binary_rows_of_uneven_size_keep_their_order() {
    let db = Database::new().await;
    db.run("alter table orders add serial_number int generated always as identity").await;
    let pooler = Setup::new(&db).start().await;
    let client = pooler.client("alice").await;
    let sink = client.copy_in("copy binary orders (tenant_id, id, item) from stdin").await.unwrap();
    let mut writer = pin!(BinaryCopyInWriter::new(sink, &[Type::INT8, Type::INT4, Type::TEXT]));
    for id in 101..5101_i32 {
        let item = "x".repeat(if id % 3 == 0 { 1500 } else { 1 });
        writer.as_mut().write(&[&1_i64, &id, &item]).await.unwrap();
    }
    assert_eq!(writer.finish().await.unwrap(), 5000);
    assert_eq!(db.value("select count(distinct id - serial_number) from orders where id > 100").await, "1");
}

#[tokio::test]
async fn errors_tell_of_the_clients_table_alone() {
    let pooler = Setup::new(&Database::new().await).start().await;
    let mut alice = pooler.wire("alice").await;
    for (sql, data, expected) in [
        (LOAD, "1\tone\n", "COPY orders, line 1, column id"),
        (LOAD, "1\t1\n", "orders_pkey"),
        ("copy orders (nothing) from stdin", "", "of relation \"orders\""),
        ("copy nowhere from stdin", "", "\"nowhere\" does not exist"),
        ("copy orders from stdin (freeze)", "", "COPY FREEZE is not possible"),
    ] {
        let replies = alice.exchange(&[query(sql), copy_data(data), copy_done()]).await;
        let error = replies.0.iter().find(|reply| reply.tag == 'E').unwrap().strings().join("\n");
        assert!(error.contains(expected), "{error}");
        assert!(!error.contains("landlord") && !error.contains("inline_code_block"), "{error}");
    }
}

#[tokio::test]
async fn a_copy_that_is_cut_short_leaves_nothing() {
    let db = Database::new().await;
    let pooler = Setup::new(&db).size(1).start().await;
    let mut bob = pooler.wire("bob").await;
    for ending in ["fail", "cancel", "vanish"] {
        for start in [vec![query(LOAD)], vec![unnamed(LOAD, &[]), sync()]] {
            let mut alice = pooler.wire("alice").await;
            alice.send(&start).await;
            alice.until('G').await;
            alice.send(&[copy_data("1\t101\n")]).await;
            if ending == "vanish" {
                drop(alice);
            } else {
                let end = if ending == "fail" { copy_fail() } else { copy_data("1\t102\n") };
                if ending == "cancel" {
                    alice.cancel().await;
                }
                alice.send(&[end]).await;
                assert_eq!(alice.until('E').await.error().unwrap().code, "57014");
                alice.exchange(&[sync()]).await;
                assert_eq!(bob.value(COUNT).await, "20", "the server is free");
            }
            assert_eq!(bob.value(TEMPORARY).await, "0");
            assert_eq!(db.value(COUNT).await, "60");
        }
    }
}

#[tokio::test]
async fn a_table_can_be_loaded_in_the_transaction_that_protects_it() {
    let pooler = Setup::new(&Database::new().await).start().await;
    let mut alice = pooler.wire("alice").await;
    alice.rows("begin; create table fresh (n int)").await;
    assert_eq!(copy(&mut alice, "copy fresh from stdin (freeze)", "1\n").await.unwrap(), "COPY 1");
    assert_eq!(copy(&mut alice, "copy public.fresh from stdin", "2\n").await.unwrap(), "COPY 1");
    assert_eq!(alice.value("select pg_my_temp_schema()").await, "0", "that was PostgreSQL's own COPY");
    let protect = "alter table fresh enable row level security, force row level security;
        create policy small on fresh using (n < 10)";
    alice.rows(protect).await;
    assert_eq!(copy(&mut alice, "copy public.fresh from stdin", "3\n").await.unwrap(), "COPY 1");
    assert_eq!(alice.value("select sum(n) from fresh").await, "6");
    assert_eq!(copy(&mut alice, "copy fresh from stdin", "10\n").await.unwrap_err().code, "42501");
}

#[tokio::test]
async fn what_an_insert_cannot_do_is_refused_with_its_cause() {
    let db = Database::new().await;
    let pooler = Setup::new(&db).start().await;
    let mut alice = pooler.wire("alice").await;
    let no_temporary =
        "do $$ begin execute format('revoke temp on database %I from public', current_database()); end $$";
    for (change, code, cause) in [
        (no_temporary, "42501", "needs a temporary table"),
        ("create rule quiet as on insert to orders do instead nothing", "0A000", "rules"),
        ("revoke insert on orders from app, reporter", "42501", "permission denied for table orders"),
    ] {
        db.run(change).await;
        let error = alice.error(LOAD).await;
        assert!(error.code == code && error.message.contains(cause), "{error:?}");
        assert_eq!(copy(&mut alice, "copy notes (n) from stdin", "1\n").await.unwrap(), "COPY 1");
    }
}

#[tokio::test]
async fn a_role_that_may_only_insert_can_copy_and_one_that_bypasses_needs_no_stage() {
    let db = Database::new().await;
    db.run("revoke all on orders from app, reporter; grant insert (tenant_id, id) on orders to app").await;
    let role = format!("maintenance.role = 'maintainer'\nmaintenance.role_password = '{PASSWORD}'");
    let user = format!("[users.ops]\npassword = '{PASSWORD}'\nmaintenance = true");
    let pooler = Setup::new(&db).database(&role).more(&user).start().await;
    assert_eq!(copy(&mut pooler.wire("alice").await, LOAD, "1\t101\n").await.unwrap(), "COPY 1");
    let mut ops = pooler.wire("ops").await;
    assert_eq!(copy(&mut ops, LOAD, "1\t102\n2\t103\n").await.unwrap(), "COPY 2");
    assert_eq!(ops.value("select pg_my_temp_schema()").await, "0");
}

#[tokio::test]
async fn many_loads_in_one_transaction_take_no_more_locks_than_a_few() {
    let db = Database::new().await;
    let pooler = Setup::new(&db).start().await;
    let (mut alice, mut locks) = (pooler.wire("alice").await, Vec::new());
    alice.rows("begin").await;
    for id in 101..=130 {
        let load = if id % 2 == 0 { LOAD } else { "copy public.orders (id, tenant_id) from stdin" };
        let row = if id % 2 == 0 { format!("1\t{id}\n") } else { format!("{id}\t1\n") };
        assert_eq!(copy(&mut alice, load, &row).await.unwrap(), "COPY 1");
        locks.push(alice.value("select count(*) from pg_locks where pid = pg_backend_pid()").await);
    }
    assert_eq!(locks[10], locks[29]);
    assert_eq!(alice.value(&format!("commit; {COUNT}")).await, "40");
    assert_eq!(db.value(TEMPORARY).await, "0");
}
