//! What every topic shares: throwaway servers, a running pooler, and clients to talk to both.
//!
//! ```ignore
//! let db = Database::new().await;
//! let pooler = Setup::new(&db).size(2).tier("max_connections = 1").start().await;
//! let mut alice = pooler.wire("alice").await;
//! assert_eq!(alice.value("select count(*) from orders").await, "10");
//! ```

pub mod certificates;
mod client;
mod cluster;
mod database;
mod estate;
pub mod message;
mod pooler;
mod reply;
mod wire;

use std::net::{TcpListener, UdpSocket};
use std::sync::Mutex;
use std::time::{Duration, Instant};

pub use client::{ClientExt, connect, sqlstate};
pub use cluster::{Cluster, pg_tool};
pub use database::Database;
pub use estate::Estate;
pub use message::Message;
pub use pooler::{Outcome, Pooler, Setup, landlord, run, spawn_until_listening};
pub use reply::{Replies, Reply, Rows, ServerError};
pub use wire::{Startup, Wire};

/// The password of every role and every user in the standard set-up.
pub const PASSWORD: &str = "test-password";

/// How long anything may take before a test gives up. Generous, because machines are busy.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Polls until `condition` holds: `eventually("the pool is warm", async || count().await == 2).await`.
pub async fn eventually(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !condition().await {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

/// Awaits `future`, and fails the test rather than hang.
pub async fn within<T>(what: &str, future: impl Future<Output = T>) -> T {
    tokio::time::timeout(PATIENCE, future).await.unwrap_or_else(|_| panic!("gave up waiting for {what}"))
}

/// A loopback port that stays this test's own even while its server is stopped.
///
/// It lies below the range that outgoing connections draw from, and a UDP socket of the same number
/// marks it as taken for other test processes.
pub fn free_port() -> u16 {
    static RESERVED: Mutex<Vec<UdpSocket>> = Mutex::new(Vec::new());
    raise_file_limit();
    loop {
        let port = rand::random_range(12_000..30_000);
        let Ok(marker) = UdpSocket::bind(("127.0.0.1", port)) else { continue };
        if TcpListener::bind(("127.0.0.1", port)).is_ok() {
            RESERVED.lock().unwrap().push(marker);
            return port;
        }
    }
}

/// The usual soft limit of 1,024 is too few for all tests in one process.
fn raise_file_limit() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let maximum = getrlimit(Resource::Nofile).maximum;
    // Some systems refuse their own hard limit; the tests then make do with the soft one.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}
