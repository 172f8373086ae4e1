//! A throwaway PostgreSQL for unit tests, made with the black-box tests' own cluster.

#[allow(dead_code)]
#[path = "../../../../tests/it/support/client.rs"]
mod client;
#[allow(dead_code)]
#[path = "../../../../tests/it/support/cluster.rs"]
mod cluster;

use std::net::TcpListener;
use std::time::Duration;

pub(crate) use self::client::{ClientExt, connect};
pub(crate) use self::cluster::Cluster;

const PASSWORD: &str = "test-password";

type Rows = Vec<Vec<String>>;

pub(crate) async fn within<T>(what: &str, future: impl Future<Output = T>) -> T {
    let result = tokio::time::timeout(Duration::from_secs(60), future).await;
    result.unwrap_or_else(|_| panic!("gave up waiting for {what}"))
}

/// Outgoing connections draw from higher ports, and the black-box tests from lower ones.
fn free_port() -> u16 {
    let mut ports = std::iter::repeat_with(|| rand::random_range(30_000..32_700));
    ports.find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok()).unwrap()
}
