//! The processes under test, joined by cables: clients, the pooler and PostgreSQL.

use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::net::TcpStream;
use tokio::sync::Mutex;

use super::book::{Book, Breach};
use super::cable::Cable;
use super::topology::Topology;
use crate::support::{PATIENCE, Pooler, Setup, Wire, eventually};

pub const SERVERS: usize = 4;
pub const TENANT_SERVERS: usize = 2;
pub const DESCRIPTORS: usize = 100;
/// Connections that the pooler may hold for itself, outside the caps: the watcher's, three for the health probes, and
/// two to the catalog.
const OWN_CONNECTIONS: usize = 6;

pub struct Rig {
    pub servers: Topology,
    pub setup: Setup,
    pub pooler: Pooler,
    /// From clients to the pooler.
    pub front: Cable,
    /// Opened first, and outside the cables, so that no fault takes it away.
    pub console: Mutex<Wire>,
    pub book: Arc<Book>,
    descriptors_at_start: usize,
}

fn config(setup: Setup, topology: &Topology, servers: usize, each: usize) -> String {
    topology.config(&setup.size(servers).tier(&format!("max_connections = {each}")).text())
}

impl Rig {
    pub async fn start(servers: Topology, setup: Setup, binary: &Path, book: Arc<Book>) -> Rig {
        servers.db().run(include_str!("schema.sql")).await;
        let mut pooler = Pooler::prepare(&config(setup.clone(), &servers, SERVERS, TENANT_SERVERS));
        if let Some(full) = &servers.full {
            full.authority.identity().save(pooler.dir(), "ca");
            full.authority.server().save(pooler.dir(), "server");
        }
        let limited = format!(r#"ulimit -n {DESCRIPTORS} && exec "$0" "$@""#);
        pooler.spawn(Command::new("sh").args(["-c", &limited]).arg(binary));
        let address = ("127.0.0.1", pooler.port);
        eventually("the pooler listens", async || TcpStream::connect(address).await.is_ok()).await;
        let front = Cable::to(pooler.port, "client", &[], &book).await;
        let (console, descriptors_at_start) = (Mutex::new(pooler.console().await), pooler.descriptors());
        Rig { servers, setup, pooler, front, console, book, descriptors_at_start }
    }

    pub fn config(&self, setup: Setup, servers: usize, each: usize) -> String {
        config(setup, &self.servers, servers, each)
    }

    /// Ends all faults, and restores the full caps.
    pub async fn calm(&self) {
        self.front.mend();
        self.servers.cables().for_each(Cable::mend);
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
        for users in [["alice", "alice", "bob", "carol"], ["carol", "carol", "alice", "bob"]] {
            let mut holders = Vec::new();
            for user in users {
                let mut holder = self.pooler.wire(user).await;
                if let Some(error) = holder.query("begin; select 1").await.error() {
                    return self.book.breach(Breach::Leak, format!("{user} got no server: {error:?}"));
                }
                holders.push(holder);
            }
        }
    }

    async fn leak(&self) -> Option<String> {
        // What the pooler sends to close a silent connection is swallowed, so its backend would stay.
        self.servers.cables().for_each(Cable::mend);
        let (db, mut console) = (self.servers.db(), self.console.lock().await);
        let pools = console.query("SHOW POOLS").await;
        let clients = console.rows("SHOW CLIENTS").await;
        let (busy, backends) = (db.backends("state <> 'idle'").await, db.backends("true").await);
        let locks = "select from pg_locks join pg_database on oid = database \
                     where locktype = 'advisory' and datname = current_database()";
        let (locks, descriptors) = (db.rows(locks).await.len(), self.pooler.descriptors());
        let is_clean = ["cl_waiting", "sv_active", "sv_login"]
            .iter()
            .flat_map(|name| pools.column(name))
            .all(|n| n == "0")
            && (clients.len(), busy, locks) == (0, 0, 0)
            && backends <= SERVERS + 1
            && descriptors <= self.descriptors_at_start + 2 * SERVERS + OWN_CONNECTIONS;
        let counts = format!("{backends} backends, {busy} busy, {locks} locks, {descriptors} descriptors");
        (!is_clean).then(|| format!("{counts}, {pools:?}, {clients:?}"))
    }
}
