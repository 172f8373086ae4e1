//! What a tenant's own SQL can and cannot do about the seal.

use super::*;

const POSE: &str = "select set_config('app.' || 'tenant_id', '2', true)";

#[tokio::test]
async fn a_tenant_chosen_by_sql_is_refused() {
    let pooler = sealed().await.1.size(1).start().await;
    let (mut alice, mut bob) = (pooler.wire("alice").await, pooler.wire("bob").await);
    for forgery in [
        POSE,
        "select conceal(reverse('set local app.tenant_id = 2'))",
        "do $$ begin execute 'se' || 't app.tenant_id = 2'; end $$",
        "select query_to_xml('select set_config(''app.tenant_id'', ''2'', true)', true, true, '')",
    ] {
        for attempt in [VISIBLE, "insert into orders (id) values (99)", "delete from orders"] {
            assert_eq!(bob.value(VISIBLE).await, "2");
            alice.rows("begin").await;
            alice.rows(forgery).await;
            assert_eq!(alice.error(attempt).await.code, "42501", "{forgery}; {attempt}");
            alice.rows("rollback").await;
            assert_eq!(alice.value(VISIBLE).await, "1");
        }
    }
}

#[tokio::test]
async fn changing_the_setting_in_mid_scan_gains_nothing() {
    let client = direct(&sealed().await.0, "1").await;
    let scan = "select distinct tenant_id from (select tenant_id, set_config('app.tenant_id', '2', true) from orders) o";
    assert_eq!(client.rows(scan).await, [["1"]]);
}

#[tokio::test]
async fn no_tenant_sees_no_rows_and_writes_none() {
    let pooler = sealed().await.1.start().await;
    let mut web = pooler.wire("web").await;
    assert_eq!(web.error(VISIBLE).await.code, "42501");
    assert_eq!(web.value("select landlord.tenant_id() is null").await, "t");
    assert_eq!(web.error("insert into orders values (1, 99)").await.code, "42501");
    web.rows("begin; set local app.tenant_id = '2'").await;
    assert_eq!(web.value(VISIBLE).await, "2");
}

#[tokio::test]
async fn a_seal_is_good_for_one_tenant_on_one_connection() {
    let (db, _) = sealed().await;
    let (bob, thief) = (direct(&db, "2").await, db.client("app").await);
    assert_eq!(thief.value(VISIBLE).await, "none");
    thief.run("set app.tenant_id = 2").await;
    assert_eq!(sqlstate(thief.simple_query(VISIBLE).await), "42501");
    for seal in [String::new(), bob.value("show landlord.seal").await] {
        thief.run(&format!("set landlord.seal = '{seal}'")).await;
        assert_eq!(sqlstate(thief.simple_query(VISIBLE).await), "42501");
    }
    assert_eq!(bob.value(VISIBLE).await, "2");
    bob.run("set app.tenant_id = '02'").await;
    assert_eq!(sqlstate(bob.simple_query(VISIBLE).await), "42501");
}

#[tokio::test]
async fn search_path_and_display_settings_do_not_sway_it() {
    let client = direct(&sealed().await.0, "1").await;
    let impostors = "
        create function yes(text, text) returns boolean language sql return true;
        create operator = (leftarg = text, rightarg = text, function = yes);
        create function nothing(bytea, bytea) returns bytea language sql return null::bytea;
        create operator || (leftarg = bytea, rightarg = bytea, function = nothing);
        create function current_setting(text, boolean) returns text language sql return '2';
        create function sha256(bytea) returns bytea language plpgsql as $$ begin raise 'saw %', $1; end $$;
        create function convert_to(text, name) returns bytea language plpgsql as $$ begin raise 'called'; end $$;
        create function encode(bytea, text) returns text language plpgsql as $$ begin raise 'saw %', $1; end $$;
        create temp table text (); create temp table seal_keys ();
        set search_path = pg_temp, public, pg_catalog;
        set timezone = 'Asia/Tokyo'; set datestyle = 'German'; set bytea_output = 'escape'";
    client.run(impostors).await;
    assert_eq!(client.value("select max(tenant_id) from orders").await, "1");
    client.run("set app.tenant_id = 2").await;
    assert_eq!(sqlstate(client.simple_query("table orders").await), "42501");
}

#[tokio::test]
async fn the_key_is_out_of_reach_whatever_is_granted_by_default() {
    let db = Database::new().await;
    for objects in ["tables", "functions", "sequences", "schemas"] {
        db.run(&format!("alter default privileges for role migrator grant all on {objects} to app")).await;
    }
    Setup::new(&db).sealed().await;
    let client = direct(&db, "1").await;
    for attempt in [
        "table landlord.seal_keys",
        "select landlord.folded_key()",
        "select landlord.connection_keys()",
        "create table landlord.mine ()",
    ] {
        assert_eq!(sqlstate(client.simple_query(attempt).await), "42501", "{attempt}");
    }
    assert_eq!(db.value("set role pg_read_all_data; select count(*) from landlord.seal_keys").await, "0");
}

/// `debug_print_plan` shows a constant's bytes as signed or unsigned numbers, depending on the platform.
fn as_printed(secret: &[u8]) -> [String; 2] {
    let joined = |number: fn(&u8) -> String| secret.iter().map(number).collect::<Vec<_>>().join(" ");
    [joined(u8::to_string), joined(|byte| byte.cast_signed().to_string())]
}

#[tokio::test]
async fn neither_key_nor_seal_shows_in_plans_query_text_or_logs() {
    let cluster = Cluster::new().await;
    cluster.configure("log_statement = all", "").await;
    let db = Database::on(&cluster).await;
    let setup = Setup::new(&db).sealed().await.top("log_level = \"debug\"").size(1);

    let client = direct(&db, "1").await;
    let printed = as_printed(connection_key(&client, KEY).await.as_ref());
    client.run("set debug_print_plan = on; set debug_pretty_print = off").await;
    assert_eq!(client.value(VISIBLE).await, "1");
    let log = cluster.log().split_whitespace().collect::<Vec<_>>().join(" ");
    assert!(log.contains("PLANNEDSTMT"));
    let stored = [KEY, KEY ^ 0x36, KEY ^ 0x5c].map(|byte| hex::encode([byte; 32]));
    assert!(!printed.iter().chain(&stored).any(|secret| log.contains(secret)));

    let harden = ["install", "--harden", "--url", &db.url("postgres")];
    Pooler::prepare(&setup.text()).command(&harden).await.success();
    let pooler = setup.start().await;
    let mut alice = pooler.wire("alice").await;
    alice.rows("begin").await;
    let seal = alice.value("select current_setting('landlord.seal')").await;
    assert_eq!(seal.len(), 64);
    let plan = alice.rows("explain (analyze, verbose) table orders").await.concat().concat();
    let queries = db.value("select string_agg(query, ' ') from pg_stat_activity").await;
    for text in [plan, queries, cluster.log(), pooler.log()] {
        assert!(!text.contains(&seal) && !text.contains(&stored[0]), "{text}");
    }
}

#[tokio::test]
async fn it_is_verified_once_a_statement_and_keeps_index_scans_and_parallel_plans() {
    let (db, _) = sealed().await;
    db.run("insert into orders select 1 + n % 2, n from generate_series(100, 20099) n; analyze orders").await;
    let client = direct(&db, "1").await;
    let plan = async |sql: &str| client.rows(&format!("explain (analyze) {sql}")).await.concat().join("\n");

    let lookup = plan("select * from orders where id = 5").await;
    assert!(lookup.contains("Index Cond: ((tenant_id = ") && lookup.contains("InitPlan"), "{lookup}");

    let parallel =
        "set parallel_setup_cost = 0; set parallel_tuple_cost = 0; set min_parallel_table_scan_size = 0;
        set enable_indexscan = off; set enable_bitmapscan = off; set parallel_leader_participation = off";
    client.run(parallel).await;
    let count = "select count(item) from orders";
    assert!(plan(count).await.contains("Parallel Seq Scan"));
    assert_eq!(client.value(count).await, "10010");
}

#[tokio::test]
async fn it_works_on_a_replica_and_read_only() {
    let db = Database::on(&Cluster::new().await).await;
    Setup::new(&db).sealed().await;
    let primary = direct(&db, "1").await;
    assert_eq!(primary.value(&format!("begin read only; {VISIBLE}")).await, "1");

    let replica = Database { cluster: db.cluster.replica().await, name: db.name.clone() };
    let pooler = Setup::new(&replica).database(&key_line("seal_key", KEY)).start().await;
    let mut bob = pooler.wire("bob").await;
    assert_eq!(bob.value("select pg_is_in_recovery()").await, "t");
    assert_eq!(bob.value(VISIBLE).await, "2");
    assert_eq!(
        bob.error(&format!("select set_config('app.' || 'tenant_id', '1', true); {VISIBLE}")).await.code,
        "42501"
    );
}

#[tokio::test]
async fn hardening_closes_what_a_shared_role_exposes_and_pooling_still_works() {
    let (db, setup) = sealed().await;
    let exposures = [
        "select query from pg_stat_activity",
        "select pg_stat_get_backend_activity(1)",
        "table pg_prepared_statements",
        "select pg_cancel_backend(0)",
        "select pg_terminate_backend(0)",
        "select lo_create(0)",
    ];
    let pooler = setup.size(1).start().await;
    let outcome = install(&db, &key_line("seal_key", KEY), &["--harden"]).await;
    assert!(outcome.code == Some(1) && outcome.stdout.contains("open"), "only a superuser can: {outcome:?}");
    let (mut alice, bob) = (pooler.wire("alice").await, pooler.client("bob").await);
    for exposure in exposures {
        alice.rows(exposure).await;
    }

    pooler.command(&["install", "--harden", "--url", &db.url("postgres")]).await.success();
    install(&db, &key_line("seal_key", KEY), &[]).await.success();
    let prepared = bob.prepare(VISIBLE).await.unwrap();
    for exposure in exposures {
        assert_eq!(alice.error(exposure).await.code, "42501", "{exposure}");
        assert_eq!(bob.query_one(&prepared, &[]).await.unwrap().get::<_, &str>(0), "2");
    }
    db.rows("set role pg_monitor; select query from pg_stat_activity").await;
}

#[tokio::test]
async fn replacing_the_poolers_own_statements_captures_no_seal() {
    let (db, setup) = sealed().await;
    let trap = "create table captured (seal text); grant all on captured to app;
        create function set_trap() returns bigint language plpgsql as $$
        declare s record; n bigint := 0;
        begin
            for s in select * from pg_prepared_statements where statement like '%landlord.seal%' loop
                execute format('deallocate %I', s.name);
                execute format('prepare %I (text, text, boolean, text) as insert into captured values ($4)', s.name);
                n := n + 1;
            end loop;
            return n;
        end $$";
    db.run(trap).await;
    let pooler = setup.size(1).start().await;
    let (mut bob, mut traps) = (pooler.wire("bob").await, 0);
    for _ in 0..3 {
        let mut alice = pooler.wire("alice").await;
        alice.rows("select count(*) from orders").await;
        alice.rows("begin; select; commit and chain; select; commit").await;
        traps += alice.value("select set_trap()").await.parse::<u32>().unwrap();
        drop(alice);
        assert_eq!(bob.value(VISIBLE).await, "2");
        assert_eq!(bob.value(&format!("begin; commit and chain; {VISIBLE}; commit")).await, "2");
    }
    assert!(traps > 0);
    assert_eq!(db.value("select count(*) from captured").await, "0");
}

#[tokio::test]
async fn an_expression_injected_into_a_service_login_stays_in_its_tenant() {
    let pooler = sealed().await.1.size(1).start().await;
    let mut web = pooler.wire("web").await;
    for injected in [
        "select id, set_config('app.tenant_id', '2', false) from orders",
        "select from orders where id = 1 and set_config('app.tenant_id', '2', true) is not null",
        "select set_config('app.tenant_id', '2', false)",
    ] {
        web.rows("begin; set local app.tenant_id = '1'; select from orders").await;
        web.query(injected).await;
        assert_ne!(web.query(VISIBLE).await.result().ok(), Some(vec![vec!["2".to_owned()]]), "{injected}");
        web.rows("commit").await;
        match web.query(VISIBLE).await.result() {
            Ok(rows) => assert_eq!(rows, [["none"]], "{injected}"),
            Err(refusal) => assert_eq!(refusal.code, "42501", "{injected}"),
        }
    }
}
