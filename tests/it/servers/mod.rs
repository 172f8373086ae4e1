//! Servers that fall silent, change their role or their rules, move, or are full; and hosted ones.

mod connection_strings;
mod failover;
mod link;
mod names;
mod passwords;
mod roles;
mod room;
mod silence;

use self::link::Link;
use crate::support::*;

const PORT: &str = "select inet_server_port()";

/// The standard config of `setup`, with another URL.
fn with_url(setup: &Setup, db: &Database, url: &str) -> String {
    setup.text().replace(&format!("\"{}\"", db.url("app")), &toml::Value::from(url).to_string())
}

/// `app`'s URL with these hosts and further parameters.
fn url_at(db: &Database, hosts: &str, parameters: &str) -> String {
    format!("postgres://app:{PASSWORD}@{hosts}/{}?sslmode=disable&{parameters}", db.name)
}

async fn through_link(db: &Database, setup: Setup) -> (Link, Pooler) {
    let link = Link::to(db.cluster.port).await;
    let pooler = Pooler::start(&with_url(&setup, db, &url_at(db, &link.host(), ""))).await;
    (link, pooler)
}

async fn is_lost(client: &mut Wire) {
    let error = client.until_closed().await.error().unwrap();
    assert_eq!((&*error.severity, &*error.code), ("FATAL", "08006"), "{error:?}");
}

async fn until_value(client: &mut Wire, sql: &str, expected: impl ToString) {
    let expected = expected.to_string();
    eventually(&format!("{sql} gives {expected}"), async || client.value(sql).await == expected).await;
}
