//! `[databases."*"]`: pools that are made on demand.

use crate::support::*;

const WHERE: &str = "select current_database()";

/// The standard set-up with a wildcard on the same server, and the direct user `migrator`.
fn with_wildcard(db: &Database, keys: &str) -> Setup {
    Setup::new(db).more(&format!(
        "[users.migrator]\npassword = '{PASSWORD}'\ndirect = true\n[databases.'*']\nurl = '{}'\n{keys}",
        db.url("app")
    ))
}

async fn enter(pooler: &Pooler, user: &str, database: &str) -> Result<Wire, ServerError> {
    pooler.startup(user).database(database).connect().await
}

async fn listed(pooler: &Pooler, view: &str) -> Vec<String> {
    pooler.console().await.query(&format!("SHOW {view}")).await.column("database")
}

#[tokio::test]
async fn a_direct_user_reaches_any_database_and_a_tenant_none() {
    let (db, other) = (Database::new().await, Database::empty().await);
    let pooler = with_wildcard(&db, "").start().await;
    for (asked, reached) in [("app", &*db.name), (&other.name, &other.name), ("postgres", "postgres")] {
        assert_eq!(enter(&pooler, "migrator", asked).await.unwrap().value(WHERE).await, reached);
    }
    for missing in ["nowhere", "*", "a/b?host=c"] {
        assert_eq!(enter(&pooler, "migrator", missing).await.unwrap_err().code, "3D000", "{missing}");
    }
    for user in ["alice", "web", "web.acme"] {
        for database in [&other.name, &db.name] {
            assert_eq!(enter(&pooler, user, database).await.unwrap_err().code, "3D000");
        }
    }

    // Nor does a tenant fall through to the wildcard when its database loses its section.
    let mut alice = pooler.wire("alice").await;
    pooler.reload(&with_wildcard(&db, "").text().replace("[databases.app]", "[databases.renamed]")).await;
    assert_eq!(alice.error(WHERE).await.code, "3D000");
}

#[tokio::test]
async fn a_users_list_of_databases_holds_under_the_wildcard() {
    let (db, other) = (Database::new().await, Database::empty().await);
    let listed = format!("direct = true\ndatabases = ['{}']", other.name);
    let pooler = Pooler::start(&with_wildcard(&db, "").text().replace("direct = true", &listed)).await;
    assert_eq!(enter(&pooler, "migrator", &other.name).await.unwrap().value(WHERE).await, other.name);
    assert_eq!(enter(&pooler, "migrator", "postgres").await.unwrap_err().code, "3D000");
}

#[tokio::test]
async fn pools_are_bounded_and_one_with_no_client_gives_way() {
    let db = Database::new().await;
    let keys = format!("max_databases = 2\nserver_database = '{}'", db.name);
    let pooler = with_wildcard(&db, &keys).start().await;
    let first = enter(&pooler, "migrator", "first").await.unwrap();
    let mut second = enter(&pooler, "migrator", "second").await.unwrap();
    let refusal = enter(&pooler, "migrator", "third").await.unwrap_err();
    assert!(refusal.code == "53300" && refusal.detail.contains("max_databases"), "{refusal:?}");
    enter(&pooler, "migrator", "second").await.unwrap();
    enter(&pooler, "migrator", "app").await.unwrap();

    drop(first);
    eventually("there is room", async || enter(&pooler, "migrator", "third").await.is_ok()).await;
    assert!(!listed(&pooler, "POOLS").await.contains(&"first".to_owned()));
    assert_eq!(second.value(WHERE).await, db.name);
}

#[tokio::test]
async fn an_idle_pool_is_dropped_with_all_that_was_kept_for_it() {
    let (db, other) = (Database::new().await, Database::empty().await);
    let pooler = with_wildcard(&db, "server_idle_timeout = '200ms'").start().await;
    let mut client = enter(&pooler, "migrator", &other.name).await.unwrap();
    client.rows("create schema mine").await;
    enter(&pooler, "migrator", "nowhere").await.unwrap_err();
    for view in ["POOLS", "STATS"] {
        assert!(listed(&pooler, view).await.contains(&other.name), "{view}");
    }
    drop(client);
    eventually("only app is left", async || {
        listed(&pooler, "POOLS").await == ["app"] && listed(&pooler, "STATS").await == ["app"]
    })
    .await;
    let connected = format!("select count(*) from pg_stat_activity where datname = '{}'", other.name);
    eventually("its connections are closed", async || db.value(&connected).await == "0").await;
}

#[tokio::test]
async fn the_console_pauses_a_database_of_the_wildcard() {
    let (db, other) = (Database::new().await, Database::empty().await);
    let pooler = with_wildcard(&db, "").start().await;
    let mut console = pooler.console().await;
    let mut client = enter(&pooler, "migrator", &other.name).await.unwrap();
    console.rows(&format!("PAUSE {}", other.name)).await;
    client.send(&[message::query(WHERE)]).await;
    assert!(client.is_silent_for(std::time::Duration::from_millis(200)).await);
    console.rows("RESUME").await;
    assert_eq!(client.ready().await.rows(), [[other.name]]);

    console.rows("SET max_clients = 77").await;
    let config = console.rows("SHOW CONFIG").await;
    assert!(config.iter().any(|row| row[..2] == ["max_client_conn", "77"]), "{config:?}");
}

#[tokio::test]
async fn a_catalog_that_the_wildcards_role_could_reach_is_refused() {
    let (db, catalog) = (Database::empty().await, Database::empty().await);
    let setup =
        with_wildcard(&db, "direct_role = 'url'").more(&format!("[catalog]\nurl = '{}'", catalog.url("app")));
    let listing = Pooler::prepare(&setup.text()).command(&["tenant", "list"]).await;
    assert!(listing.stderr.contains("the server role app can reach the catalog"), "{listing:?}");
}

#[tokio::test]
async fn the_auth_query_makes_no_direct_user_of_a_login_that_the_catalog_has() {
    let estate = Estate::new().await;
    let more = format!(
        "[auth]\nquery = \"select $1::text, '{PASSWORD}'\"\nquery_url = '{0}'\nquery_direct = true\n\
         [databases.'*']\nurl = '{0}'\n",
        estate.home.url("app")
    );
    estate.sql("insert into users (name, tenant) values ('maintainer', 'acme')").await;
    let (mut pooler, cable) = estate.pooler_on_a_cable(&more).await;
    let refusal =
        async |pooler: &Pooler| enter(pooler, "maintainer", "postgres").await.err().map(|it| it.code);
    assert_eq!(refusal(&pooler).await.unwrap(), "3D000");
    enter(&pooler, "app", "postgres").await.unwrap();

    estate.sql(r#"update users set options = '{"no_such_key": 1}' where name = 'maintainer'"#).await;
    eventually("a bad entry is refused", async || refusal(&pooler).await.as_deref() == Some("28P01")).await;

    cable.cut();
    pooler.kill();
    pooler.serve().await;
    assert_eq!(refusal(&pooler).await.unwrap(), "57P03");
}
