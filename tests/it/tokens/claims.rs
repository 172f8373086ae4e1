//! A token's claims as settings, and verified under the seal.

use serde_json::json;

use super::{Issuer, Rig};
use crate::support::certificates::Authority;
use crate::support::*;

const RULES: &str = "audience = 'pooler'\nkeys_file = 'keys'\n\
                     claims = { 'app.user_id' = 'sub', 'App.Roles' = '/org/roles', app.level = 'level' }";
const SETTINGS: &str = "select concat_ws('|', current_setting('app.user_id'), current_setting('app.roles'), current_setting('app.level'))";
const USER: &str = "select coalesce(landlord.claim('app.user_id'), 'nobody')";
const DRAFTS: &str = "select coalesce(string_agg(title, ','), '') from drafts";

/// One server for all clients, and a table in which each user of a tenant sees only their own rows.
async fn sealed(issuer: &Issuer) -> Rig {
    let db = Database::new().await;
    let setup = Setup::new(&db).size(1).sealed().await;
    db.run(
        "create table drafts (tenant_id bigint, author text, title text);
         insert into drafts values (1, 'ann', 'a1'), (1, 'ben', 'b1'), (2, 'ann', 'a2');
         grant select on drafts to app;
         select landlord.protect('drafts', 'tenant_id');
         create policy own on drafts as restrictive using (author = (select landlord.claim('app.user_id')))",
    )
    .await;
    Rig::on(setup, Authority::new("ca"), RULES, &issuer.jwks()).await
}

/// Sets a setting in a way that the pooler cannot read, and then runs `sql`.
async fn after_forging(client: &mut Wire, name: &str, value: &str, sql: &str) -> Result<Rows, String> {
    client.rows("begin").await;
    let forge =
        format!("select set_config(reverse('{}'), '{value}', true)", name.chars().rev().collect::<String>());
    client.rows(&forge).await;
    let outcome = client.query(sql).await.result().map_err(|error| error.code);
    client.rows("rollback").await;
    outcome
}

#[tokio::test]
async fn claims_are_settings_that_stay_with_their_client() {
    let (issuer, db) = (Issuer::new("a"), Database::new().await);
    let setup = Setup::new(&db).size(1).tier("settings = { 'app.level' = 'of the tier' }");
    let rig = Rig::on(setup, Authority::new("ca"), RULES, &issuer.jwks()).await;
    let token = issuer.sign(json!({"sub": "it's Zoë", "org": {"roles": ["a", "b"]}, "level": 3}));
    let mut zoe = rig.log_in("api", &token).await.unwrap();
    let mut ben = rig.log_in("api", &issuer.sign(json!({"sub": "ben"}))).await.unwrap();
    for sql in ["select 1", "reset all", "reset app.user_id", "discard all", "begin; reset all; commit"] {
        zoe.rows(sql).await;
        assert_eq!(zoe.value(SETTINGS).await, r#"it's Zoë|["a","b"]|3"#, "{sql}");
        assert_eq!(ben.value(SETTINGS).await, "ben||");
    }
    for sql in
        ["set app.user_id = 'x'", "set local APP.LEVEL = 9", "select set_config('app.roles', 'x', true)"]
    {
        assert_eq!(ben.error(sql).await.code, "42501", "{sql}");
    }
    for (name, value) in [("App.User_Id", "x"), ("options", "-c app.level=9")] {
        let stream = rig.authority.connect(rig.pooler.port).await.unwrap();
        let startup = rig.pooler.startup("api").password(&token).parameter(name, value);
        assert_eq!(startup.connect_over(stream).await.unwrap_err().code, "28000");
    }
    assert_eq!(rig.log_in("api", &issuer.sign(json!({"sub": "a\0b"}))).await.unwrap_err().code, "28P01");

    let install = ["install", "--database", "app", "--url", &db.url("migrator")];
    rig.pooler.command(&install).await.success();
    assert_eq!(ben.value(USER).await, "ben");
}

#[tokio::test]
async fn under_the_seal_a_policy_sees_each_clients_own_claim() {
    let issuer = Issuer::new("a");
    let rig = sealed(&issuer).await;
    let mut clients = Vec::new();
    for (claims, rows) in [
        (json!({"sub": "ann"}), "a1"),
        (json!({"sub": "ben"}), "b1"),
        (json!({"sub": "ann", "tenant": "globex"}), "a2"),
        (json!({}), ""),
    ] {
        let mut client = rig.log_in("api", &issuer.sign(claims)).await.unwrap();
        client.exchange(&[message::parse("drafts", DRAFTS), message::sync()]).await;
        clients.push((client, rows));
    }
    let mut by_password = rig.pooler.wire("alice").await;
    by_password.rows("set app.user_id = 'ann'").await;
    for sql in ["select 1", "reset all", "select 1; reset all", "select 2", "select 3", "select 4"] {
        for (client, rows) in &mut clients {
            client.rows(sql).await;
            let prepared = [message::bind("", "drafts", &[]), message::execute("", 0), message::sync()];
            assert_eq!(client.exchange(&prepared).await.rows(), [[*rows]], "{sql}");
        }
        assert_eq!(by_password.value(USER).await, "nobody");
    }
}

#[tokio::test]
async fn under_the_seal_a_claim_cannot_be_changed_dropped_or_carried_to_another_tenant() {
    let issuer = Issuer::new("a");
    let rig = sealed(&issuer).await;
    let mut ann = rig.log_in("api", &issuer.sign(json!({"sub": "ann"}))).await.unwrap();
    assert_eq!(after_forging(&mut ann, "app.user_id", "ben", DRAFTS).await.unwrap(), [["a1"]]);

    let seal = ann.value("select current_setting('landlord.seal')").await;
    let as_ben = seal[..64].to_owned() + &seal[64..].replace(&hex::encode("ann"), &hex::encode("ben"));
    for forged in [&as_ben, &seal[..64], &format!("{seal}20"), ""] {
        assert_eq!(after_forging(&mut ann, "landlord.seal", forged, USER).await.unwrap_err(), "42501");
    }
    ann.rows("discard all").await;
    let mut bob = rig.pooler.wire("bob").await;
    assert_eq!(after_forging(&mut bob, "landlord.seal", &seal, USER).await.unwrap_err(), "42501");
}

#[tokio::test]
async fn a_claim_cannot_be_given_to_a_setting_that_means_something_else() {
    let setup = Setup::new(&Database::empty().await);
    for (rules, cause) in [
        ("audience = 'a'\nclaims = { role = 'sub' }", "needs a prefix"),
        ("audience = 'a'\nclaims = { 'landlord.seal' = 'sub' }", "needs a prefix"),
        ("audience = 'a'\nclaims = { 'app.tenant_id' = 'sub' }", "tenant_claim"),
        ("", "client_id or azp"),
        ("azp = []", "is empty"),
    ] {
        let jwt = format!(
            "[tls]\ncert = 'a'\nkey = 'b'\n[auth.jwt]\nkeys_file = 'k'\nissuer = 'i'\nalgorithms = ['ES256']\n{rules}"
        );
        let outcome = Pooler::prepare(&setup.clone().more(&jwt).text()).command(&["serve"]).await;
        assert!(outcome.stderr.contains(cause), "{rules}: {outcome:?}");
    }
}
