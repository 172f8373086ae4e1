//! The servers behind the pooler: a primary alone, or with TLS, a catalog and a standby that can take its place.

use std::sync::{Arc, Mutex};

use super::book::Book;
use super::cable::{Cable, Rewrites};
use crate::support::certificates::Authority;
use crate::support::{ClientExt, Cluster, Database, PASSWORD, eventually};

/// The tenant that only the catalog knows, and that asks for little.
pub const QUIET: (&str, u32) = ("quiet", 4);

pub struct Topology {
    name: String,
    /// The port that a `Setup` names.
    first_port: u16,
    /// The URL's hosts.
    hosts: Vec<Cable>,
    roles: Mutex<Roles>,
    pub full: Option<Full>,
}

struct Roles {
    primary: Arc<Cluster>,
    standby: Option<Arc<Cluster>>,
    /// Which of the hosts leads to the primary.
    leader: usize,
}

pub struct Full {
    pub authority: Arc<Authority>,
    pub to_replica: Cable,
    catalog: String,
}

impl Topology {
    pub async fn plain(db: &Database, rewrites: Rewrites, book: &Arc<Book>) -> Topology {
        let hosts = vec![Cable::to(db.cluster.port, "server", rewrites, book).await];
        let roles = Mutex::new(Roles { primary: db.cluster.clone(), standby: None, leader: 0 });
        Topology { name: db.name.clone(), first_port: db.cluster.port, hosts, roles, full: None }
    }

    pub async fn full(db: &Database, book: &Arc<Book>) -> Topology {
        let (authority, cluster) = (Arc::new(Authority::new("ca")), &db.cluster);
        let identity = authority.server();
        cluster.write_file("data/server.crt", identity.cert);
        cluster.write_file("data/server.key", identity.key);
        cluster.configure("ssl = on", "").await;
        let (catalog, standby) = (Database::empty_on(cluster).await.name, cluster.replica().await);
        let mut topology = Topology::plain(db, &[], book).await;
        topology.hosts.push(Cable::to(standby.port, "server", &[], book).await);
        let to_replica = Cable::to(standby.port, "replica", &[], book).await;
        topology.roles.get_mut().unwrap().standby = Some(standby);
        Topology { full: Some(Full { authority, to_replica, catalog }), ..topology }
    }

    /// The application's database, on the primary of the moment.
    pub fn db(&self) -> Database {
        Database { cluster: self.roles.lock().unwrap().primary.clone(), name: self.name.clone() }
    }

    pub fn to_primary(&self) -> &Cable {
        &self.hosts[self.roles.lock().unwrap().leader]
    }

    pub fn cables(&self) -> impl Iterator<Item = &Cable> {
        self.hosts.iter().chain(self.full.as_ref().map(|full| &full.to_replica))
    }

    /// Points a standard config at the cables, and adds what the full set-up has.
    pub fn config(&self, standard: &str) -> String {
        let Some(Full { to_replica, catalog, .. }) = &self.full else {
            return standard.replace(&format!(":{}/", self.first_port), &format!(":{}/", self.hosts[0].port));
        };
        let url = |role: &str, cables: &[Cable], database: &str| {
            let hosts: Vec<_> = cables.iter().map(|cable| format!("127.0.0.1:{}", cable.port)).collect();
            let tls = "sslmode=verify-full&sslrootcert=ca.crt";
            format!("\"postgres://{role}:{PASSWORD}@{}/{database}?{tls}\"", hosts.join(","))
        };
        let (own, replica) =
            (url("app", &self.hosts, &self.name), url("app", std::slice::from_ref(to_replica), &self.name));
        let line = |line: &str| match line {
            "[tiers.standard]" => format!("{line}\nreplicas = true\n"),
            _ if line.starts_with("url = ") => format!("url = {own}\nreplicas = [{replica}]\n"),
            _ => format!("{line}\n"),
        };
        let (text, catalog): (String, _) =
            (standard.lines().map(line).collect(), url("migrator", &self.hosts, catalog));
        format!("{text}[tls]\ncert = \"server.crt\"\nkey = \"server.key\"\n[catalog]\nurl = {catalog}\n")
    }

    /// Runs `sql` on the catalog's tables, once the pooler has made them.
    pub async fn edit_catalog(&self, sql: &str) {
        let Some(full) = &self.full else { return };
        let catalog = Database { name: full.catalog.clone(), ..self.db() }.client("postgres").await;
        let exists = "select to_regclass('landlord_catalog.users') is not null";
        eventually("the catalog exists", async || catalog.value(exists).await == "t").await;
        catalog.run(&format!("set search_path = landlord_catalog; {sql}")).await;
    }

    /// The primary falls silent, and its standby is promoted once it has all that any client was told of.
    /// A new standby then takes the old primary's address.
    pub async fn promote(&self) {
        let (old, standby) = (self.db().cluster, self.roles.lock().unwrap().standby.take());
        let (Some(full), Some(new), lost) = (&self.full, standby, self.to_primary()) else { return };
        lost.lose_all();
        let sent = old.root().await.value("select pg_current_wal_flush_lsn()").await;
        let (replay, has_all) = (new.root().await, format!("select pg_last_wal_replay_lsn() >= '{sent}'"));
        eventually("the standby has caught up", async || replay.value(&has_all).await == "t").await;
        new.promote().await;
        let standby = new.replica().await;
        for cable in [lost, &full.to_replica] {
            cable.lead_to(standby.port);
        }
        let leader = 1 - self.roles.lock().unwrap().leader;
        *self.roles.lock().unwrap() = Roles { primary: new, standby: Some(standby), leader };
        tokio::task::spawn_blocking(|| drop(old)).await.unwrap();
    }
}
