//! A JSON Web Token as the password.

mod claims;

use std::fs;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use jsonwebtoken::{Algorithm, EncodingKey, Header, get_current_timestamp};
use rcgen::KeyPair;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpListener;

use crate::support::certificates::Authority;
use crate::support::*;

const COUNT: &str = "select count(*) from orders";

struct Issuer {
    id: &'static str,
    key: KeyPair,
}

/// Good claims for the tenant acme, with `changes` laid over them; a null removes one.
fn claims(changes: Value) -> Value {
    let mut claims =
        json!({"iss": "issuer", "aud": "pooler", "exp": get_current_timestamp() + 3600, "tenant": "acme"});
    let map = claims.as_object_mut().unwrap();
    map.extend(changes.as_object().unwrap().clone());
    map.retain(|_, value| !value.is_null());
    claims
}

impl Issuer {
    fn new(id: &'static str) -> Issuer {
        Issuer { id, key: KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap() }
    }

    fn sign(&self, changes: Value) -> String {
        let header = Header { kid: Some(self.id.into()), ..Header::new(Algorithm::ES256) };
        jsonwebtoken::encode(&header, &claims(changes), &EncodingKey::from_ec_der(self.key.serialized_der()))
            .unwrap()
    }

    fn jwks(&self) -> String {
        let [x, y] = [1, 33].map(|at| BASE64_URL_SAFE_NO_PAD.encode(&self.key.public_key_raw()[at..at + 32]));
        let ours = json!({"kty": "EC", "crv": "P-256", "alg": "ES256", "kid": self.id, "x": x, "y": y});
        json!({"keys": [{"kty": "of the future"}, {"kty": "oct", "k": "c2VjcmV0"}, ours]}).to_string()
    }
}

struct Rig {
    pooler: Pooler,
    authority: Authority,
}

impl Rig {
    async fn start(authority: Authority, rules: &str, keys_file: &str) -> Rig {
        let setup = Setup::new(&Database::new().await);
        Rig::on(setup, authority, &format!("audience = \"pooler\"\n{rules}"), keys_file).await
    }

    async fn on(setup: Setup, authority: Authority, rules: &str, keys_file: &str) -> Rig {
        let more = format!(
            "[tls]\ncert = \"server.crt\"\nkey = \"server.key\"\n\
             [users.api]\ntoken = true\ntenants = [\"acme\", \"globex\"]\n\
             [auth.jwt]\nissuer = \"issuer\"\nalgorithms = [\"ES256\", \"HS256\"]\n{rules}"
        );
        let pooler = Pooler::prepare(&setup.more(&more).text());
        fs::write(pooler.dir().join("keys"), keys_file).unwrap();
        Rig { pooler: authority.serve(pooler).await, authority }
    }

    async fn with_file(rules: &str, keys: &str) -> Rig {
        Rig::start(Authority::new("ca"), &format!("keys_file = \"keys\"\n{rules}"), keys).await
    }

    async fn log_in(&self, user: &str, token: &str) -> Result<Wire, ServerError> {
        let stream = self.authority.connect(self.pooler.port).await.unwrap();
        self.pooler.startup(user).password(token).connect_over(stream).await
    }
}

fn by_secret(algorithm: Algorithm, secret: &[u8]) -> String {
    jsonwebtoken::encode(&Header::new(algorithm), &claims(json!({})), &EncodingKey::from_secret(secret))
        .unwrap()
}

#[tokio::test]
async fn a_token_gives_its_own_tenant_and_no_other() {
    let issuer = Issuer::new("a");
    let rig =
        Rig::with_file("", &(Issuer::new("b").key.public_key_pem() + &issuer.key.public_key_pem())).await;
    let token = issuer.sign(json!({"tenant": "globex", "aud": ["other", "pooler"]}));
    let by_libpq = rig.pooler.psql_with(&format!("user=api password={token} sslmode=require"), COUNT).await;
    assert_eq!(by_libpq.success(), "20\n");

    let mut wire = rig.log_in("api", &token).await.unwrap();
    assert_eq!(wire.error("set app.tenant_id = '1'").await.code, "42501");
    assert_eq!(wire.value(COUNT).await, "20");
    assert_eq!(rig.log_in("api.acme", &token).await.unwrap_err().code, "28000");
    for tenant in ["initech", "nowhere", "", "1"] {
        assert_eq!(
            rig.log_in("api", &issuer.sign(json!({"tenant": tenant}))).await.unwrap_err().code,
            "28000"
        );
    }

    let mut plain = Wire::open(rig.pooler.port).await;
    plain.send_bytes(&rig.pooler.startup("api").packet()).await;
    assert_eq!(plain.until_closed().await.tags(), "E", "it must not be asked for in the clear");
}

#[tokio::test]
async fn every_rule_is_enforced() {
    let (issuer, now) = (Issuer::new("a"), get_current_timestamp());
    let rig = Rig::with_file("", &issuer.key.public_key_pem()).await;
    let unsigned = [r#"{"alg":"none"}"#.into(), claims(json!({})).to_string(), String::new()];
    for (token, cause) in [
        (PASSWORD.into(), "not a JSON Web Token"),
        (unsigned.map(|part| BASE64_URL_SAFE_NO_PAD.encode(part)).join("."), "not a JSON Web Token"),
        (by_secret(Algorithm::HS512, b"secret"), "algorithm"),
        (by_secret(Algorithm::HS256, issuer.key.public_key_pem().as_bytes()), "known key"),
        (by_secret(Algorithm::HS256, issuer.key.public_key_raw()), "known key"),
        (Issuer::new("a").sign(json!({})), "known key"),
        (issuer.sign(json!({"exp": now - 60})), "expired"),
        (issuer.sign(json!({"exp": null})), "\"exp\""),
        (issuer.sign(json!({"exp": "never"})), "\"exp\""),
        (issuer.sign(json!({"exp": 1e300})), "\"exp\""),
        (issuer.sign(json!({"nbf": now + 3600})), "not valid yet"),
        (issuer.sign(json!({"nbf": "tomorrow"})), "\"nbf\""),
        (issuer.sign(json!({"iss": "another"})), "\"iss\""),
        (issuer.sign(json!({"iss": null})), "\"iss\""),
        (issuer.sign(json!({"aud": "another"})), "\"aud\""),
        (issuer.sign(json!({"aud": null})), "\"aud\""),
        (issuer.sign(json!({"aud": 1})), "\"aud\""),
        (issuer.sign(json!({"tenant": null})), "\"tenant\""),
        (issuer.sign(json!({"tenant": ["acme"]})), "\"tenant\""),
    ] {
        let error = rig.log_in("api", &token).await.unwrap_err();
        assert!(error.code == "28P01" && error.detail.contains(cause), "{cause}: {error:?}");
        assert!(!rig.pooler.log().contains(&token));
    }
    assert_eq!(rig.log_in("api", &"x".repeat(17_000)).await.unwrap_err().code, "08P01");
}

#[tokio::test]
async fn a_claim_may_be_nested_and_hold_the_id() {
    let issuer = Issuer::new("a");
    let rig = Rig::with_file("tenant_claim = \"/org/id\"\ntenant_key = \"id\"", &issuer.jwks()).await;
    let token = issuer.sign(json!({"org": {"id": 2}}));
    assert_eq!(rig.log_in("api", &token).await.unwrap().value(COUNT).await, "20");

    fs::write(rig.pooler.dir().join("keys"), Issuer::new("b").jwks()).unwrap();
    eventually("the old key is withdrawn", async || rig.log_in("api", &token).await.is_err()).await;
}

#[tokio::test]
async fn a_connection_ends_with_its_token_but_finishes_its_transaction() {
    let issuer = Issuer::new("a");
    let rig = Rig::with_file("leeway = \"off\"", &issuer.jwks()).await;
    let token = issuer.sign(json!({"exp": get_current_timestamp() + 5}));
    let mut wire = rig.log_in("api", &token).await.unwrap();
    wire.rows("begin; select 1").await;
    let mut pinned = rig.log_in("api", &token).await.unwrap();
    pinned.rows("create temp table scratch ()").await;
    eventually("the token expires", async || rig.log_in("api", &token).await.is_err()).await;
    assert_eq!(wire.value(COUNT).await, "10");
    wire.rows("commit").await;
    for mut wire in [wire, pinned] {
        wire.send(&[message::query(COUNT)]).await;
        let last = wire.until_closed().await;
        assert!(last.tags() == "E" && last.error().unwrap().message.contains("token"), "{last:?}");
    }
}

/// An HTTPS server on loopback that answers with `document`, or with status 500 while that is empty.
#[derive(Default)]
struct KeyServer {
    document: Mutex<String>,
    requests: AtomicUsize,
}

impl KeyServer {
    async fn start(self: Arc<Self>, authority: &Authority) -> String {
        let (listener, acceptor) =
            (TcpListener::bind("127.0.0.1:0").await.unwrap(), authority.server().acceptor());
        let url =
            format!("jwks_url = \"https://{}/jwks\"\njwks_ca = \"ca.crt\"", listener.local_addr().unwrap());
        tokio::spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                let Ok(stream) = acceptor.accept(socket).await else { continue };
                let mut lines = BufReader::new(stream).lines();
                while lines.next_line().await.is_ok_and(|line| line.is_some_and(|line| !line.is_empty())) {}
                let body = self.document.lock().unwrap().clone();
                let status = if body.is_empty() { 500 } else { 200 };
                let response = format!("HTTP/1.1 {status} -\r\ncontent-length: {}\r\n\r\n{body}", body.len());
                self.requests.fetch_add(1, Ordering::Relaxed);
                let _ = lines.get_mut().write_all(response.as_bytes()).await;
                let _ = lines.get_mut().shutdown().await;
            }
        });
        url
    }

    fn publish(&self, document: String) {
        *self.document.lock().unwrap() = document;
    }
}

#[tokio::test]
async fn keys_from_a_url_follow_a_rotation_without_hammering_the_issuer() {
    let (authority, server, old, new) =
        (Authority::new("ca"), Arc::<KeyServer>::default(), Issuer::new("old"), Issuer::new("new"));
    server.publish(old.jwks());
    let (rules, began) = (server.clone().start(&authority).await, std::time::Instant::now());
    let rig = Rig::start(authority, &rules, "").await;
    assert_eq!(rig.log_in("api", &old.sign(json!({}))).await.unwrap().value(COUNT).await, "10");
    assert!(rig.log_in("api", &by_secret(Algorithm::HS256, b"secret")).await.is_err());

    server.publish(new.jwks());
    eventually("the new key works", async || rig.log_in("api", &new.sign(json!({}))).await.is_ok()).await;
    assert!(rig.log_in("api", &old.sign(json!({}))).await.is_err());
    assert!(server.requests.load(Ordering::Relaxed) as u64 <= 1 + began.elapsed().as_secs() / 5);
}

#[tokio::test]
async fn the_last_keys_stay_while_the_issuer_is_down() {
    let (authority, server, issuer) = (Authority::new("ca"), Arc::<KeyServer>::default(), Issuer::new("a"));
    server.publish(issuer.jwks());
    let rules = server.clone().start(&authority).await + "\nrefresh = \"1s\"";
    let rig = Rig::start(authority, &rules, "").await;
    rig.log_in("api", &issuer.sign(json!({}))).await.unwrap();
    server.publish(String::new());
    rig.pooler.logged("could not fetch").await;
    rig.pooler.console().await.rows("RELOAD").await;
    assert_eq!(rig.log_in("api", &issuer.sign(json!({}))).await.unwrap().value(COUNT).await, "10");
}

#[tokio::test]
async fn keys_from_an_untrusted_server_are_not_used() {
    let (server, issuer) = (Arc::<KeyServer>::default(), Issuer::new("a"));
    server.publish(issuer.jwks());
    let rig = Rig::start(Authority::new("ca"), &server.start(&Authority::new("another")).await, "").await;
    assert_eq!(rig.log_in("api", &issuer.sign(json!({}))).await.unwrap_err().code, "28P01");
    rig.pooler.logged("UnknownIssuer").await;
}

#[tokio::test]
async fn a_listener_that_keeps_hearing_ends_with_its_token() {
    let issuer = Issuer::new("a");
    let rig = Rig::with_file("leeway = \"off\"", &issuer.jwks()).await;
    let token = issuer.sign(json!({"exp": get_current_timestamp() + 4}));
    let mut listener = rig.log_in("api", &token).await.unwrap();
    listener.rows("listen news").await;
    let stream = rig.authority.connect(rig.pooler.port).await.unwrap();
    let mut sender = rig.pooler.startup("alice").connect_over(stream).await.unwrap();
    eventually("the listener is closed", async || {
        sender.rows("notify news").await;
        let reply = listener.read().await;
        reply.tag == 'E' && reply.error().message.contains("token")
    })
    .await;
}

#[tokio::test]
async fn a_token_with_no_audience_names_its_application_in_another_claim() {
    let (issuer, setup) = (Issuer::new("a"), Setup::new(&Database::new().await));
    for (key, other) in [("client_id", "azp"), ("azp", "client_id")] {
        let rules = format!("keys_file = 'keys'\n{key} = ['shop', 'phone']");
        let rig = Rig::on(setup.clone(), Authority::new("ca"), &rules, &issuer.jwks()).await;
        let good = issuer.sign(json!({"aud": null, key: "phone"}));
        assert_eq!(rig.log_in("api", &good).await.unwrap().value(COUNT).await, "10");
        for (changes, cause) in [
            (json!({"aud": null, other: "shop"}), key),
            (json!({"aud": null, key: "blog"}), key),
            (json!({"aud": null, key: ["shop"]}), key),
            (json!({"aud": "another", key: "shop"}), "aud"),
        ] {
            let error = rig.log_in("api", &issuer.sign(changes)).await.unwrap_err();
            assert!(error.code == "28P01" && error.detail.contains(cause), "{cause}: {error:?}");
        }
    }
}

#[tokio::test]
async fn a_token_for_a_tenant_that_was_just_added_works() {
    let (issuer, estate, authority) = (Issuer::new("a"), Estate::new().await, Authority::new("ca"));
    let pooler = Pooler::prepare(&estate.config(
        "poll_interval = '1h'\n[tls]\ncert = 'server.crt'\nkey = 'server.key'\n[users.api]\ntoken = true\ntenants = ['*']\n\
         [auth.jwt]\nissuer = 'issuer'\naudience = 'pooler'\nalgorithms = ['ES256']\nkeys_file = 'keys'",
    ));
    fs::write(pooler.dir().join("keys"), issuer.jwks()).unwrap();
    crate::signup::silence_notifications(&estate).await;
    let rig = Rig { pooler: authority.serve(pooler).await, authority };
    estate.sql("insert into tenants (name, id, tier) values ('new', '3', 'small')").await;
    let mut client = rig.log_in("api", &issuer.sign(json!({"tenant": "new"}))).await.unwrap();
    assert_eq!(client.value("show app.tenant_id").await, "3");
}
