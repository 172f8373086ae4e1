//! A set-up whose tenants live in a catalog, with a second stamp to move them to.

use std::sync::Arc;

use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::{JoinHandle, JoinSet};

use super::{Cluster, Database, Outcome, PASSWORD, Pooler, Rows};

/// The database `app` with estate.sql at home and on the stamp `east`, the tiers `small` and `large`, and
/// the users `web`, for all tenants, and `admin`. The catalog has acme and globex, whose ids are 1 and 2
/// and whose logins are alice and bob.
pub struct Estate {
    pub home: Database,
    pub east: Database,
    pub catalog: Database,
    /// Not serving: it holds the config for commands.
    pub shell: Pooler,
}

impl Estate {
    pub async fn new() -> Estate {
        Estate::on(&Cluster::shared().await).await
    }

    pub async fn on(cluster: &Arc<Cluster>) -> Estate {
        Estate::across([cluster; 3]).await
    }

    /// With a cluster each for home, east and the catalog.
    pub async fn across([home, east, catalog]: [&Arc<Cluster>; 3]) -> Estate {
        let new = Database::empty_on;
        let estate = Estate {
            home: new(home).await,
            east: new(east).await,
            catalog: new(catalog).await,
            shell: Pooler::prepare(""),
        };
        for database in [&estate.home, &estate.east] {
            database.run(include_str!("estate.sql")).await;
        }
        estate.home.run("call populate(1, 2500); call populate(2, 7)").await;
        estate.shell.write_config(&estate.config(""));
        for (name, id, user) in [("acme", 1, "alice"), ("globex", 2, "bob")] {
            estate
                .ok(&format!("add {name} --id {id} --tier small --user {user} --password {PASSWORD}"))
                .await;
        }
        estate
    }

    /// The config, which ends in `[catalog]` and then `more`.
    pub fn config(&self, more: &str) -> String {
        let server =
            |db: &Database| format!("url = '{}'\nowner_url = '{}'", db.url("app"), db.url("migrator"));
        format!(
            "[databases.app]\n{}\n[databases.app.stamps.east]\n{}\n\
             [tiers.small]\nmax_connections = 2\nqueue_timeout = '60s'\nsettings = {{ 'app.plan' = 'small' }}\n\
             [tiers.large]\nmax_connections = 8\nsettings = {{ 'app.plan' = 'large' }}\n\
             [users.web]\npassword = '{PASSWORD}'\ntenants = ['*']\n\
             [users.admin]\npassword = '{PASSWORD}'\nadmin = true\n\
             [catalog]\nurl = '{}'\n{more}\n",
            server(&self.home),
            server(&self.east),
            self.catalog.url("migrator"),
        )
    }

    pub async fn pooler(&self, more: &str) -> Pooler {
        Pooler::start(&self.config(more)).await
    }

    /// A pooler that reaches the catalog through a cable of its own.
    pub async fn pooler_on_a_cable(&self, more: &str) -> (Pooler, Cable) {
        let (url, port) = (self.catalog.url("migrator"), self.catalog.cluster.port);
        let cable = Cable::to(port).await;
        let detour = url.replace(&format!(":{port}/"), &format!(":{}/", cable.port));
        (Pooler::start(&self.config(more).replace(&url, &detour)).await, cable)
    }

    /// Runs `landlord tenant LINE`.
    pub async fn tenant(&self, line: &str) -> Outcome {
        self.shell.command(&["tenant"].into_iter().chain(line.split(' ')).collect::<Vec<_>>()).await
    }

    /// The output of a tenant command that must succeed, with runs of spaces made one.
    pub async fn ok(&self, line: &str) -> String {
        let squeeze = |line: &str| line.split_whitespace().collect::<Vec<_>>().join(" ") + "\n";
        self.tenant(line).await.success().lines().map(squeeze).collect()
    }

    /// Runs a tenant command that must fail, and say `reason`.
    pub async fn refused(&self, line: &str, reason: &str) {
        let outcome = self.tenant(line).await;
        assert!(outcome.code == Some(2) && outcome.stderr.contains(reason), "{line}: {outcome:?}");
    }

    /// Runs `sql` on the catalog's tables, unqualified.
    pub async fn sql(&self, sql: &str) -> Rows {
        self.catalog.rows(&format!("set search_path = landlord_catalog; {sql}")).await
    }

    /// A tenant's status and stamp, such as `active home`.
    pub async fn standing(&self, name: &str) -> String {
        self.sql(&format!("select status, coalesce(stamp, 'home') from tenants where name = '{name}'")).await
            [0]
        .join(" ")
    }
}

impl Database {
    /// All of a tenant's rows in the tables of estate.sql.
    pub async fn everything(&self, tenant_id: u32) -> Rows {
        self.rows(&format!("select everything({tenant_id})")).await
    }
}

/// Forwards connections to a loopback port, except while it is cut.
pub struct Cable {
    port: u16,
    whole: watch::Sender<bool>,
    task: JoinHandle<()>,
}

impl Cable {
    async fn to(target: u16) -> Cable {
        let listener = TcpListener::bind(("127.0.0.1", 0)).await.unwrap();
        let (port, (whole, state)) = (listener.local_addr().unwrap().port(), watch::channel(true));
        let task = tokio::spawn(async move {
            let mut links = JoinSet::new();
            while let Ok((mut near, _)) = listener.accept().await {
                let mut state = state.clone();
                links.spawn(async move {
                    let Ok(mut far) = TcpStream::connect(("127.0.0.1", target)).await else { return };
                    tokio::select! {
                        biased;
                        _ = state.wait_for(|whole| !whole) => {}
                        _ = tokio::io::copy_bidirectional(&mut near, &mut far) => {}
                    }
                });
            }
        });
        Cable { port, whole, task }
    }

    pub fn cut(&self) {
        self.whole.send_replace(false);
    }

    pub fn mend(&self) {
        self.whole.send_replace(true);
    }
}

impl Drop for Cable {
    fn drop(&mut self) {
        self.task.abort();
    }
}
