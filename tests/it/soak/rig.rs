//! The processes under test, joined by cables: clients, the pooler and PostgreSQL.

use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::net::TcpStream;
use tokio::sync::Mutex;

use super::book::{Book, Breach};
use super::cable::{Cable, Rewrites};
use crate::support::{Database, PATIENCE, Pooler, Setup, Wire, eventually};

pub const SERVERS: usize = 4;
pub const TENANT_SERVERS: usize = 2;
pub const DESCRIPTORS: usize = 100;
/// Connections that the pooler may hold for itself, outside the caps.
const OWN_CONNECTIONS: usize = 1;

pub struct Rig {
    pub db: Database,
    pub setup: Setup,
    pub pooler: Pooler,
    /// From clients to the pooler.
    pub front: Cable,
    /// From the pooler to PostgreSQL.
    pub back: Cable,
    /// Opened first, and outside the cables, so that no fault takes it away.
    pub console: Mutex<Wire>,
    pub book: Arc<Book>,
    descriptors_at_start: usize,
}

fn config(setup: Setup, db: &Database, back: &Cable, servers: usize, each: usize) -> String {
    let text = setup.size(servers).tier(&format!("max_connections = {each}")).text();
    text.replace(&format!(":{}/", db.cluster.port), &format!(":{}/", back.port))
}

impl Rig {
    pub async fn start(db: Database, setup: Setup, binary: &Path, rewrites: Rewrites) -> Rig {
        db.run(include_str!("schema.sql")).await;
        let book = Arc::default();
        let back = Cable::to(db.cluster.port, "server", rewrites, &book).await;
        let mut pooler = Pooler::prepare(&config(setup.clone(), &db, &back, SERVERS, TENANT_SERVERS));
        let limited = format!(r#"ulimit -n {DESCRIPTORS} && exec "$0" "$@""#);
        pooler.spawn(Command::new("sh").args(["-c", &limited]).arg(binary));
        let address = ("127.0.0.1", pooler.port);
        eventually("the pooler listens", async || TcpStream::connect(address).await.is_ok()).await;
        let front = Cable::to(pooler.port, "client", &[], &book).await;
        let (console, descriptors_at_start) = (Mutex::new(pooler.console().await), pooler.descriptors());
        Rig { db, setup, pooler, front, back, console, book, descriptors_at_start }
    }

    pub fn config(&self, setup: Setup, servers: usize, each: usize) -> String {
        config(setup, &self.db, &self.back, servers, each)
    }

    /// Ends all faults, and restores the full caps.
    pub async fn calm(&self) {
        self.front.mend();
        self.back.mend();
        self.pooler.write_config(&self.config(self.setup.clone(), SERVERS, TENANT_SERVERS));
        self.console.lock().await.rows("RELOAD").await;
    }

    pub fn check_caps(&self) {
        let each = (1..=3).map(|tenant| (Some(tenant), TENANT_SERVERS));
        for (tenant, cap) in each.chain([(None, SERVERS)]) {
            let peak = self.book.peak(tenant);
            if peak > cap {
                self.book
                    .breach(Breach::CapExceeded, format!("tenant {tenant:?} held {peak} servers of {cap}"));
            }
        }
    }

    /// With every client gone, nothing is held, and each cap can be filled.
    pub async fn check_for_leaks(&self) {
        let deadline = Instant::now() + PATIENCE;
        while let Some(leak) = self.leak().await {
            if Instant::now() > deadline {
                return self.book.breach(Breach::Leak, leak);
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        for pair in [["alice", "bob"], ["carol", "alice"]] {
            let mut holders = Vec::new();
            for user in pair.repeat(TENANT_SERVERS) {
                let mut holder = self.pooler.wire(user).await;
                if let Some(error) = holder.query("begin; select 1").await.error() {
                    return self.book.breach(Breach::Leak, format!("{user} got no server: {error:?}"));
                }
                holders.push(holder);
            }
        }
    }

    async fn leak(&self) -> Option<String> {
        let mut console = self.console.lock().await;
        let pools = console.query("SHOW POOLS").await;
        let clients = console.rows("SHOW CLIENTS").await;
        let (busy, backends) = (self.db.backends("state <> 'idle'").await, self.db.backends("true").await);
        let locks = "select from pg_locks join pg_database on oid = database \
                     where locktype = 'advisory' and datname = current_database()";
        let (locks, descriptors) = (self.db.rows(locks).await.len(), self.pooler.descriptors());
        let is_clean = ["cl_waiting", "sv_active", "sv_login"].iter().all(|name| pools.column(name) == ["0"])
            && (clients.len(), busy, locks) == (0, 0, 0)
            && backends <= SERVERS + OWN_CONNECTIONS
            && descriptors <= self.descriptors_at_start + SERVERS + OWN_CONNECTIONS;
        let counts = format!("{backends} backends, {busy} busy, {locks} locks, {descriptors} descriptors");
        (!is_clean).then(|| format!("{counts}, {pools:?}, {clients:?}"))
    }
}
