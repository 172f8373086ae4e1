//! Host names with several addresses, and with new ones. nss_wrapper gives the pooler a hosts file of its own.

use super::{Link, PORT, until_value, url_at, with_url};
use crate::support::*;

fn publish(pooler: &Pooler, addresses: &[&str]) {
    let lines: String = addresses.iter().map(|address| format!("{address} db.test\n")).collect();
    std::fs::write(pooler.dir().join("hosts"), lines).unwrap();
}

#[tokio::test]
async fn dead_addresses_are_passed_over_and_a_new_one_is_followed() {
    let (db, port, other) = (Database::new().await, free_port(), Cluster::new().await);
    other.root().await.run(&format!("create database {}", db.name)).await;
    let silent = Link::at("127.0.0.2", port, db.cluster.port).await;
    silent.lose_all();
    let _links =
        (Link::at("127.0.0.4", port, db.cluster.port).await, Link::at("127.0.0.5", port, other.port).await);

    let url = url_at(&db, &format!("db.test:{port}"), "connect_timeout=0");
    let mut pooler = Pooler::prepare(&with_url(&Setup::new(&db), &db, &url));
    publish(&pooler, &["127.0.0.2", "127.0.0.3", "127.0.0.4"]);
    let hosts = pooler.dir().join("hosts");
    pooler.spawn(landlord().env("LD_PRELOAD", "libnss_wrapper.so").env("NSS_WRAPPER_HOSTS", hosts));
    pooler.logged("listening").await;
    assert!(!pooler.log().contains("LD_PRELOAD"), "nss_wrapper is missing: run `make test`");
    let mut alice = pooler.wire("alice").await;
    assert_eq!(alice.value(PORT).await, db.cluster.port.to_string());
    assert!(silent.accepted() > 0);

    // nss_wrapper sees a change by the file's time, in whole seconds.
    publish(&pooler, &["127.0.0.5"]);
    let file = std::fs::File::options().write(true).open(pooler.dir().join("hosts")).unwrap();
    file.set_modified(std::time::SystemTime::now() + PATIENCE).unwrap();
    until_value(&mut alice, PORT, other.port).await;
}
