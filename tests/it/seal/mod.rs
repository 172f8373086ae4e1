//! The seal, and the SQL that comes with it.

mod forgery;
mod guard;
mod install;
mod protect;

use ring::{digest, hmac};
use tokio_postgres::Client;

use crate::support::*;

/// The byte that `Setup::sealed` repeats to make its key.
const KEY: u8 = 0x5e;

const VISIBLE: &str = "select coalesce(string_agg(distinct tenant_id::text, ','), 'none') from orders";

fn key_line(name: &str, byte: u8) -> String {
    format!("{name} = \"{}\"\n", hex::encode([byte; 32]))
}

async fn install(db: &Database, keys: &str, options: &[&str]) -> Outcome {
    let config = Pooler::prepare(&Setup::new(db).database(keys).text());
    config.command(&[&["install", "--database", "app", "--url", &db.url("migrator")], options].concat()).await
}

/// The standard schema, with `orders` under the seal.
async fn sealed() -> (Database, Setup) {
    let db = Database::new().await;
    let setup = Setup::new(&db).sealed().await;
    (db, setup)
}

/// The key of `client`'s backend, computed as docs/isolation.md describes it.
async fn connection_key(client: &Client, key: u8) -> hmac::Tag {
    let binding = client.value(concat!("select ", include_str!("../../../sql/binding.sql"))).await;
    hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &[key; 32]), binding.as_bytes())
}

/// Plays the pooler on a direct connection.
async fn act_as(client: &Client, key: u8, tenant: &str) {
    let message = [connection_key(client, key).await.as_ref(), tenant.as_bytes()].concat();
    let seal = hex::encode(digest::digest(&digest::SHA256, &message));
    client.run(&format!("set app.tenant_id = '{tenant}'; set landlord.seal = '{seal}'")).await;
}

async fn direct(db: &Database, tenant: &str) -> Client {
    let client = db.client("app").await;
    act_as(&client, KEY, tenant).await;
    client
}
