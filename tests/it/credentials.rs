//! Where passwords come from: the config, `hash-password`, a userlist and an auth query.

use std::fs;
use std::io::{Seek, Write};

use crate::support::*;

async fn hash(input: &str, arguments: &[&str]) -> Outcome {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(input.as_bytes()).and_then(|()| file.rewind()).unwrap();
    run(landlord().arg("hash-password").args(arguments).stdin(file)).await
}

async fn verifier(password: &str) -> String {
    hash(password, &[]).await.success().trim().into()
}

/// The tenant's id, or the code of the refusal.
async fn outcome(pooler: &Pooler, user: &str, password: &str) -> String {
    match pooler.startup(user).password(password).connect().await {
        Ok(mut wire) => wire.value("select current_setting('app.tenant_id')").await,
        Err(error) => error.code,
    }
}

#[tokio::test]
async fn a_hashed_password_logs_in_and_its_verifier_does_not() {
    // The ligature is rewritten by SASLprep, on both sides.
    let stored = verifier("\u{feff} ﬁne wörds\r\nnot this line").await;
    let user = format!("[users.dave]\npassword = \"{stored}\"\ntenant = \"acme\"");
    let pooler = Setup::new(&Database::new().await).more(&user).start().await;
    assert_eq!(outcome(&pooler, "dave", " fine wörds").await, "1");
    assert_eq!(outcome(&pooler, "dave", &stored).await, "28P01");

    for (input, arguments, cause) in [
        ("\n", &[][..], "empty"),
        (&"x".repeat(5000), &[], "at most"),
        ("x", &["--like", "SCRAM-SHA-256"], "quotes"),
    ] {
        let failed = hash(input, arguments).await;
        assert!(
            failed.code == Some(2) && failed.stdout.is_empty() && failed.stderr.contains(cause),
            "{failed:?}"
        );
    }
}

#[tokio::test]
async fn both_passwords_work_during_a_rotation() {
    let (setup, old) = (Setup::new(&Database::new().await), verifier("old").await);
    let new = hash("new", &["--like", &old]).await.success();
    let with = |keys: String| setup.clone().more(&format!("[users.dave]\ntenant = \"acme\"\n{keys}")).text();
    let pooler = setup.start().await;
    for (new, old) in [("new", "old"), ("new", &old), (new.trim(), "old"), (new.trim(), &old)] {
        pooler.reload(&with(format!("password = \"{new}\"\nprevious_password = \"{old}\""))).await;
        for (password, expected) in [("new", "1"), ("old", "1"), ("other", "28P01")] {
            assert_eq!(outcome(&pooler, "dave", password).await, expected);
        }
    }
    pooler.reload(&with("password = \"new\"".into())).await;
    assert_eq!(outcome(&pooler, "dave", "old").await, "28P01");
}

#[tokio::test]
async fn a_userlist_supplies_passwords_and_is_followed_as_it_changes() {
    let more = "[auth]\nuserlist = \"userlist.txt\"\n[users.dave]\ntenant = \"acme\"\n[users.erin]\ntenant = \"globex\"";
    let mut pooler = Pooler::prepare(&Setup::new(&Database::new().await).more(more).text());
    let (path, stored) = (pooler.dir().join("userlist.txt"), verifier("two").await);
    fs::write(
        &path,
        format!("\"dave\" \"one\"\r\n\"erin\" \"{stored}\"\r\n\"alice\" \"one\"\r\n\"zed\" \"one\""),
    )
    .unwrap();
    pooler.serve().await;
    for (user, password, expected) in
        [("dave", "one", "1"), ("erin", "two", "2"), ("alice", "one", "28P01"), ("zed", "one", "28P01")]
    {
        assert_eq!(outcome(&pooler, user, password).await, expected, "{user}");
    }

    fs::write(&path, "\"dave\" unquoted-secret").unwrap();
    pooler.logged("line 1").await;
    assert!(pooler.console().await.error("RELOAD").await.message.contains("userlist.txt"));
    assert_eq!(outcome(&pooler, "dave", "one").await, "1");
    assert!(!pooler.log().contains("unquoted-secret"));

    fs::write(&path, "\"dave\" \"three\"").unwrap();
    eventually("the new password works", async || outcome(&pooler, "dave", "three").await == "1").await;
    assert_eq!(outcome(&pooler, "erin", "two").await, "28P01");
    assert_eq!(outcome(&pooler, "erin", "").await, "28P01");
}

async fn with_query(db: &Database, query: &str) -> Setup {
    let rows = format!(
        "('dave', 'one', null), ('erin', '{}', 'globex'), ('o''hara', 'old', 'acme'), ('o''hara', 'new', 'acme'),
         ('misfiled', 'one', 'No Such!'), ('hyphen', chr(173), 'acme'),
         ('loose', 'one', null), ('lost', 'one', 'nowhere'), ('blank', '', 'acme'), ('alice', 'one', 'globex')",
        verifier("two").await
    );
    let table = "create table logins (name name, password text, tenant varchar)";
    db.run(&format!("set role migrator; {table}; insert into logins values {rows}")).await;
    let url = db.url("migrator");
    Setup::new(db)
        .more(&format!("[auth]\nquery = \"{query}\"\nquery_url = \"{url}\"\n[users.dave]\ntenant = \"acme\""))
}

#[tokio::test]
async fn an_auth_query_supplies_passwords_and_users() {
    let db = Database::new().await;
    let setup = with_query(&db, "select * from logins where name = $1").await;
    let pooler = setup.start().await;
    for (user, password, expected) in [
        ("dave", "one", "1"),
        ("erin", "two", "2"),
        ("o'hara", "old", "1"),
        ("o'hara", "new", "1"),
        ("erin", "one", "28P01"),
        ("loose", "one", "28P01"),
        ("misfiled", "one", "28P01"),
        ("hyphen", "", "28P01"),
        ("blank", "", "28P01"),
        ("alice", "one", "28P01"),
        ("' or true --", "one", "28P01"),
        ("lost", "one", "28000"),
    ] {
        assert_eq!(outcome(&pooler, user, password).await, expected, "{user}");
    }
    let mut erin = pooler.startup("erin").password("two").connect().await.unwrap();
    pooler.reload(&setup.size(3).text()).await;
    assert_eq!(erin.value("select count(*) from orders").await, "20");

    let others = "select pg_terminate_backend(pid) from pg_stat_activity where usename = 'migrator'";
    db.run(&format!("update logins set password = 'three'; {others} and datname = current_database()")).await;
    eventually("the new password works", async || outcome(&pooler, "dave", "three").await == "1").await;

    db.run("drop table logins").await;
    eventually("logins fail closed", async || outcome(&pooler, "dave", "three").await == "57P03").await;
    assert_eq!(outcome(&pooler, "alice", PASSWORD).await, "1");
    pooler.logged("does not exist").await;
}

#[tokio::test]
async fn a_query_that_ignores_the_name_lets_nobody_in_as_another() {
    let db = Database::new().await;
    let pooler = with_query(&db, "select * from logins where name = 'erin' and $1 <> ''").await.start().await;
    assert_eq!(outcome(&pooler, "dave", "two").await, "28P01");
    assert_eq!(outcome(&pooler, "erin", "two").await, "2");
}

#[tokio::test]
async fn a_direct_user_reaches_the_server_with_only_a_verifier_on_record() {
    let db = Database::new().await;
    let config = format!(
        "[databases.app]\nurl = \"{}\"\ndirect_role = \"own\"\n\
         [auth]\nquery = \"select usename, passwd from pg_shadow where usename = $1\"\nquery_url = \"{}\"\n\
         query_direct = true\n[users.admin]\npassword = \"{PASSWORD}\"\nadmin = true\n[users.app]\ndirect = true",
        db.url("app"),
        db.url("postgres")
    );
    let pooler = Pooler::start(&config).await;
    for role in ["migrator", "app"] {
        let mut wire = pooler.wire(role).await;
        assert_eq!(wire.value("select session_user").await, role);
        pooler.reload(&config).await;
        pooler.console().await.rows("RECONNECT").await;
        assert_eq!(wire.value("select session_user").await, role);
    }
    assert_eq!(outcome(&pooler, "postgres", "").await, "28P01");

    let mut wire = pooler.wire("app").await;
    pooler.reload(&format!("{config}\npool_mode = \"session\"")).await;
    assert_eq!(wire.value("select session_user").await, "app");
    let clients = pooler.console().await.rows("SHOW CLIENTS").await;
    assert!(clients.concat().iter().any(|cell| cell == "session pooling"), "{clients:?}");
}
