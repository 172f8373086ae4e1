//! The three tenancy models behind one database name: shared tables, a schema each, a database each.

use std::time::Duration;

use crate::support::*;

const OWNER: &str = "select owner from things";

fn tenant(name: &str, id: u32, placement: &str) -> String {
    format!(
        "[tenants.{name}]\nid = \"{id}\"\ntier = \"standard\"\n{placement}\n\
         [users.{name}]\npassword = \"{PASSWORD}\"\ntenant = \"{name}\"\n"
    )
}

/// A table `things` whose one row names its owner, readable by `role`.
async fn furnish(db: &Database, schema: &str, owner: &str, role: &str) {
    let sql = format!(
        "create schema if not exists {schema}; create table {schema}.things as select '{owner}'::text as owner;
         grant usage on schema {schema} to {role}; grant select on {schema}.things to {role}"
    );
    db.run(&sql).await;
}

async fn own_database(owner: &str) -> Database {
    let db = Database::empty().await;
    furnish(&db, "public", owner, "app").await;
    db
}

#[tokio::test]
async fn one_prepared_statement_follows_each_tenant_to_its_own_model() {
    let db = Database::new().await;
    db.run("set role migrator; create view things as select distinct 'shared ' || tenant_id as owner from orders;
            grant select on things to app").await;
    furnish(&db, "\"North, Inc\"", "north", "app").await;
    furnish(&db, "south", "south", "app").await;
    let far = own_database("far").await;
    let tenants = tenant("north", 4, "schema = \"North, Inc\"")
        + &tenant("south", 5, "schema = \"south\"")
        + &tenant("far", 6, &format!("database = \"{}\"", far.name))
        + &format!("[users.all]\npassword = \"{PASSWORD}\"\ntenants = [\"*\"]");
    let pooler = Setup::new(&db).size(1).more(&tenants).sealed().await.start().await;
    let expected = [
        ("alice", 1, "shared 1"),
        ("north", 4, "north"),
        ("south", 5, "south"),
        ("far", 6, "far"),
        ("bob", 2, "shared 2"),
    ];

    let mut clients = Vec::new();
    for (user, _, owner) in expected {
        let client = pooler.client(user).await;
        clients.push((client.prepare(OWNER).await.unwrap(), client, owner));
    }
    // PostgreSQL keeps a plan from the sixth run on.
    for (statement, client, owner) in clients.iter().cycle().take(40) {
        assert_eq!(client.query_one(statement, &[]).await.unwrap().get::<_, &str>(0), *owner);
    }

    let service = pooler.client("all").await;
    let statement = service.prepare(OWNER).await.unwrap();
    for (_, id, owner) in expected.iter().cycle().take(10) {
        service.run(&format!("begin; set local app.tenant_id = '{id}'")).await;
        assert_eq!(service.query_one(&statement, &[]).await.unwrap().get::<_, &str>(0), *owner);
        service.run("commit").await;
    }
}

#[tokio::test]
async fn prepared_statements_never_cross_schemas_whose_tables_differ() {
    let db = Database::new().await;
    furnish(&db, "north", "north", "app").await;
    furnish(&db, "south", "south", "app").await;
    db.run("alter table south.things add column n int default 7").await;
    let tenants = tenant("north", 4, "schema = \"north\"") + &tenant("south", 5, "schema = \"south\"");
    let pooler = Setup::new(&db).size(1).more(&tenants).start().await;
    let (north, south) = (pooler.client("north").await, pooler.client("south").await);
    let statements =
        [north.prepare("table things").await.unwrap(), south.prepare("table things").await.unwrap()];
    for _ in 0..3 {
        assert_eq!(north.query_one(&statements[0], &[]).await.unwrap().len(), 1);
        assert_eq!(south.query_one(&statements[1], &[]).await.unwrap().get::<_, i32>(1), 7);
    }
}

#[tokio::test]
async fn a_schema_outlasts_resets_and_commits_and_is_left_to_nobody() {
    let db = Database::new().await;
    furnish(&db, "north", "north", "app").await;
    let pooler = Setup::new(&db).size(1).more(&tenant("north", 4, "schema = \"north\"")).start().await;
    let (mut north, mut alice) = (pooler.wire("north").await, pooler.wire("alice").await);
    for disturbance in [
        "reset all",
        "discard all",
        "set search_path = pg_catalog; reset search_path",
        "begin; commit and chain",
    ] {
        north.rows(disturbance).await;
        assert_eq!(north.value(OWNER).await, "north", "after {disturbance}");
        north.rows("rollback").await;
        assert_eq!(alice.error(OWNER).await.code, "42P01", "after {disturbance}");
    }
}

#[tokio::test]
async fn another_tenants_schema_is_refused_and_a_role_of_ones_own_is_a_boundary() {
    let db = Database::new().await;
    let role = format!("{}_south", db.name);
    db.run(&format!("create role {role} login password '{PASSWORD}'")).await;
    furnish(&db, "north", "north", "app").await;
    furnish(&db, "south", "south", &role).await;
    let own = format!("schema = \"south\"\nrole = \"{role}\"\nrole_password = \"{PASSWORD}\"");
    let tenants = tenant("north", 4, "schema = \"north\"") + &tenant("south", 5, &own);
    let pooler = Setup::new(&db).size(1).more(&tenants).start().await;
    let (mut alice, mut south) = (pooler.wire("alice").await, pooler.wire("south").await);

    assert!(alice.error("table north.things").await.message.contains("is in the schema of a tenant"));
    assert_eq!(pooler.wire("north").await.value("table north.things").await, "north");
    assert_eq!(south.rows("select session_user, owner from things").await, [[&*role, "south"]]);
    assert_eq!(alice.error("table south.things").await.code, "42501");
    assert_eq!(alice.error(&format!("set role {role}")).await.code, "42501");
    for escape in ["table north.things", "set role app", "reset role; table north.things"] {
        assert_eq!(south.error(escape).await.code, "42501", "{escape}");
    }
}

#[tokio::test]
async fn a_tenants_own_pool_opens_on_first_use_and_closes_when_idle() {
    let (db, far) = (Database::new().await, own_database("far").await);
    let own = tenant("far", 4, &format!("url = \"{}\"", far.url("app")));
    let pooler = Setup::new(&db).database("server_idle_timeout = \"200ms\"").more(&own).start().await;
    pooler.wire("alice").await.rows("select").await;
    assert_eq!(far.backends("true").await, 0);

    let mut client = pooler.wire("far").await;
    assert_eq!(client.value(&format!("begin; {OWNER}")).await, "far");
    assert_eq!(far.backends("true").await, 1);
    client.rows("commit").await;
    eventually("the idle pool closes", async || far.backends("true").await == 0).await;
    assert_eq!(client.value(OWNER).await, "far");
}

#[tokio::test]
async fn databases_on_one_server_share_its_cap() {
    let (db, east, west) = (Database::new().await, own_database("east").await, own_database("west").await);
    let placed = |name, id, db: &Database| tenant(name, id, &format!("database = \"{}\"", db.name));
    let pooler =
        Setup::new(&db).size(2).more(&(placed("east", 4, &east) + &placed("west", 5, &west))).start().await;
    let (mut first, mut second, mut third) =
        (pooler.wire("alice").await, pooler.wire("east").await, pooler.wire("west").await);
    first.rows("begin; select").await;
    second.rows("begin; select").await;

    third.send(&[message::query(OWNER)]).await;
    assert!(third.is_silent_for(Duration::from_millis(300)).await);
    second.rows("commit").await;
    assert_eq!(third.ready().await.rows(), [["west"]]);
    eventually("the idle connection makes room", async || east.backends("true").await == 0).await;
}

#[tokio::test]
async fn an_immutable_helper_is_logged_and_its_plans_are_not_shared() {
    let db = Database::new().await;
    let helper = "
        create function me() returns bigint immutable language plpgsql
            as $$ begin return current_setting('app.tenant_id')::bigint; end $$;
        alter policy own_rows on orders using (tenant_id = me());
        create function mine() returns bigint language plpgsql as $$ begin return (select max(tenant_id) from orders); end $$";
    db.run(helper).await;
    let pooler = Setup::new(&db).size(1).start().await;
    let (alice, bob) = (pooler.client("alice").await, pooler.client("bob").await);
    for sql in ["select max(tenant_id) from orders", "select mine()"] {
        let statements = [alice.prepare(sql).await.unwrap(), bob.prepare(sql).await.unwrap()];
        for _ in 0..3 {
            assert_eq!(alice.query_one(&statements[0], &[]).await.unwrap().get::<_, i64>(0), 1, "{sql}");
            assert_eq!(bob.query_one(&statements[1], &[]).await.unwrap().get::<_, i64>(0), 2, "{sql}");
        }
        pooler.logged("immutable-helper").await;
    }
    assert!(pooler.log().contains("ALTER FUNCTION public.me() STABLE"));
    assert!(!pooler.log().contains("forgeable-policy"), "only grave findings are logged");
}
