//! The server's password from a file or a command.

use std::fs;

use super::with_url;
use crate::caps::COUNT;
use crate::support::*;

#[tokio::test]
async fn a_password_that_expires_is_fetched_again_for_every_kind_of_connection() {
    let cluster = Cluster::new().await;
    let (db, catalog) = (Database::on(&cluster).await, Database::empty_on(&cluster).await);
    let (port, secrets) = (cluster.port, tempfile::tempdir().unwrap());
    let rotate = async |password: &str| {
        db.run(&format!("alter role app password '{password}'; alter role migrator password '{password}'"))
            .await;
        fs::write(secrets.path().join("app"), format!("\u{feff}{password}\r\n")).unwrap();
        fs::write(secrets.path().join("app.token"), format!("{password}\n")).unwrap();
        fs::write(secrets.path().join("migrator.token"), password).unwrap();
        let escaped = password.replace(':', "\\:");
        let lines = format!("# a note\r\n*:*:*:other:wrong\r\n127.0.0.1:{port}:*:*:{escaped}\r\n");
        fs::write(secrets.path().join("pgpass"), lines).unwrap();
    };
    rotate("first:secret").await;
    let dir = secrets.path().display();
    let command = format!("password_command='echo $PGUSER >> runs; cat {dir}/$PGUSER.token'");
    let url = |user: &str, db: &Database, source: &str| {
        format!("host=127.0.0.1,127.0.0.1 port={port} user={user} dbname={} {source}", db.name)
    };
    let mut poolers = Vec::new();
    for source in [&command, &format!("password_file={dir}/app"), &format!("passfile={dir}/pgpass")] {
        let setup =
            Setup::new(&db).more(&format!("[catalog]\nurl = \"{}\"", url("migrator", &catalog, &command)));
        let pooler = Pooler::start(&with_url(&setup, &db, &url("app", &db, source))).await;
        assert_eq!(pooler.wire("alice").await.value(COUNT).await, "10");
        poolers.push(pooler);
    }
    let runs = fs::read_to_string(poolers[0].dir().join("runs")).unwrap();
    assert_eq!(runs.lines().filter(|user| *user == "app").count(), 1, "one run serves all connections");

    rotate("second:secret").await;
    db.run("select pg_terminate_backend(pid, 5000) from pg_stat_activity where usename <> 'postgres'").await;
    let dave = format!(
        "insert into landlord_catalog.users (name, password, tenant) values ('dave', '{PASSWORD}', 'acme')"
    );
    eventually("the catalog exists", async || {
        catalog.client("postgres").await.batch_execute(&dave).await.is_ok()
    })
    .await;
    for pooler in &poolers {
        eventually("the catalog is read", async || pooler.startup("dave").connect().await.is_ok()).await;
        assert_eq!(pooler.wire("dave").await.value(COUNT).await, "10");
        assert_ne!(pooler.command(&["check"]).await.code, Some(2));
        assert!(!pooler.log().contains(":secret"));
    }
}

#[tokio::test]
async fn a_command_runs_again_after_its_lifetime_and_only_from_the_file() {
    let db = Database::new().await;
    let setup = Setup::new(&db);
    let url = |source: &str| {
        format!("host=127.0.0.1 port={} user=app dbname={} {source}", db.cluster.port, db.name)
    };
    let once = format!("password_command='mkdir ran && echo {PASSWORD}' password_lifetime=1");
    let pooler = Pooler::start(&with_url(&setup, &db, &url(&once))).await;
    let (mut alice, mut console) = (pooler.wire("alice").await, pooler.console().await);
    eventually("the command fails", async || {
        console.rows("RECONNECT").await;
        assert_eq!(alice.value(COUNT).await, "10");
        pooler.log().contains("the last password stays in use")
    })
    .await;

    let error = console.error(&format!("SET databases.app.url = '{}'", url("password_command=true"))).await;
    assert!(error.message.contains("not taken from the catalog or the console"), "{error:?}");
    assert!(!console.rows("SHOW CONFIG").await.concat().concat().contains(PASSWORD));

    for (source, cause) in [
        ("password_command='exit 3'", "exit status: 3"),
        ("password_command=true", "the password is empty"),
        ("password_command=yes", "password_command failed"),
        ("password_file=absent", "absent: No such file"),
    ] {
        let pooler = Pooler::start(&with_url(&setup, &db, &url(source))).await;
        assert_eq!(pooler.startup("alice").connect().await.unwrap_err().code, "08006");
        pooler.logged(cause).await;
    }
}
