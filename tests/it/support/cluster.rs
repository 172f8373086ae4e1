//! Throwaway PostgreSQL clusters on loopback, which never outlive the test process.

use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, LazyLock};
use std::{env, fs};

use tokio::sync::OnceCell;
use tokio_postgres::Client;

use super::{ClientExt, PASSWORD, connect, free_port};

const SETTINGS: &str = "
listen_addresses = '127.0.0.1'
max_connections = 400
shared_buffers = 32MB
fsync = off
autovacuum = off
jit = off
wal_keep_size = 64MB
max_prepared_transactions = 10
timezone = 'UTC'
";

const HBA: &str = "
local all,replication postgres trust
host all,replication postgres 127.0.0.1/32 trust
local all all scram-sha-256
host all all 127.0.0.1/32 scram-sha-256
";

/// Waits for its input to close, which also happens when the tests are killed, and then cleans up.
const UNDERTAKER: &str = r#"read _; "$0" -D "$1/data" -w -m immediate stop; rm -rf "$1""#;

/// The path of a PostgreSQL program: in `PG_BIN`, else Debian's newest, else on `PATH`.
pub fn pg_tool(name: &str) -> PathBuf {
    static BIN: LazyLock<PathBuf> = LazyLock::new(|| {
        let debian = fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
        let debian = debian.map(|version| version.path().join("bin")).filter(|b| b.join("initdb").exists());
        env::var_os("PG_BIN").map(PathBuf::from).or(debian.max()).unwrap_or_default()
    });
    BIN.join(name)
}

/// PostgreSQL refuses to run as root, so root runs it as another account.
fn server_account() -> Option<(u32, u32)> {
    static ACCOUNT: LazyLock<Option<(u32, u32)>> = LazyLock::new(|| {
        let id = |flag, name| {
            let output = Command::new("id").args([flag, name]).output().ok()?;
            String::from_utf8(output.stdout).ok()?.trim().parse().ok()
        };
        let find = || ["postgres", "nobody"].into_iter().find_map(|name| id("-u", name).zip(id("-g", name)));
        rustix::process::geteuid().is_root().then(|| find().expect("no account to run PostgreSQL as"))
    });
    *ACCOUNT
}

fn as_server(program: impl AsRef<Path>) -> Command {
    let mut command = Command::new(program.as_ref());
    command.current_dir("/").process_group(0);
    if let Some((user, group)) = server_account() {
        command.uid(user).gid(group);
    }
    command
}

/// A running PostgreSQL. `postgres` logs in without a password. These roles use SCRAM with
/// [`PASSWORD`]: `app` (for pooling; a member of `reporter`), `migrator` (owns tables) and
/// `maintainer` (BYPASSRLS).
pub struct Cluster {
    pub port: u16,
    dir: PathBuf,
    undertaker: Child,
}

impl Cluster {
    /// The cluster that tests share. Leave its roles and its settings as they are.
    pub async fn shared() -> Arc<Cluster> {
        static SHARED: OnceCell<Arc<Cluster>> = OnceCell::const_new();
        SHARED.get_or_init(Cluster::new).await.clone()
    }

    /// A cluster for one test alone, to stop, crash or reconfigure.
    pub async fn new() -> Arc<Cluster> {
        let cluster = Cluster::reserve();
        let options = ["-N", "-A", "trust", "-U", "postgres", "-E", "UTF8", "--no-locale"];
        cluster.tool("initdb", &options).await;
        cluster.append_settings(SETTINGS);
        cluster.write_file("data/pg_hba.conf", HBA);
        cluster.first_start().await;
        let roles = format!(
            "create role reporter;
             create role app login password '{PASSWORD}' in role reporter;
             create role migrator login password '{PASSWORD}';
             create role maintainer login bypassrls password '{PASSWORD}'"
        );
        cluster.root().await.run(&roles).await;
        Arc::new(cluster)
    }

    /// A streaming replica of this cluster.
    pub async fn replica(&self) -> Arc<Cluster> {
        let replica = Cluster::reserve();
        let port = self.port.to_string();
        let options = ["-h", "127.0.0.1", "-p", &port, "-U", "postgres", "-R", "-N", "-c", "fast"];
        replica.tool("pg_basebackup", &options).await;
        replica.first_start().await;
        Arc::new(replica)
    }

    fn reserve() -> Cluster {
        // Not TMPDIR: the server's account must reach it, and a socket's path must be short.
        let dir = tempfile::Builder::new().prefix("landlord-test-").tempdir_in("/tmp").unwrap().keep();
        fs::set_permissions(&dir, fs::Permissions::from_mode(0o755)).unwrap();
        if let Some((user, group)) = server_account() {
            chown(&dir, Some(user), Some(group)).unwrap();
        }
        let undertaker = as_server("sh")
            .args(["-c", UNDERTAKER])
            .args([&pg_tool("pg_ctl"), &dir])
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        Cluster { port: free_port(), dir, undertaker }
    }

    async fn first_start(&self) {
        let (port, dir) = (self.port, self.dir.display());
        self.append_settings(&format!("port = {port}\nunix_socket_directories = '{dir}'"));
        self.start().await;
    }

    async fn tool(&self, name: &str, options: &[&str]) {
        let mut command = tokio::process::Command::from(as_server(pg_tool(name)));
        let output = command.arg("-D").arg(self.dir.join("data")).args(options).output().await;
        let output = output.unwrap_or_else(|error| {
            panic!("cannot run {name} ({error}): run `make test`, or set PG_BIN to PostgreSQL's bin folder")
        });
        assert!(output.status.success(), "{name}: {}{}", String::from_utf8_lossy(&output.stderr), self.log());
    }

    fn append_settings(&self, lines: &str) {
        let settings = fs::read_to_string(self.dir.join("data/postgresql.conf")).unwrap();
        self.write_file("data/postgresql.conf", format!("{settings}\n{lines}\n"));
    }

    /// Writes a file under [`Cluster::dir`] that only the server can read, and returns its path.
    pub fn write_file(&self, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        let (path, owner) = (self.dir.join(name), fs::metadata(&self.dir).unwrap());
        fs::write(&path, contents).unwrap();
        fs::set_permissions(&path, fs::Permissions::from_mode(0o600)).unwrap();
        chown(&path, Some(owner.uid()), Some(owner.gid())).unwrap();
        path
    }

    /// Adds `settings` to postgresql.conf, puts `hba` before the standard rules, and restarts.
    pub async fn configure(&self, settings: &str, hba: &str) {
        self.append_settings(settings);
        self.write_file("data/pg_hba.conf", format!("{hba}\n{HBA}"));
        self.stop().await;
        self.start().await;
    }

    pub async fn start(&self) {
        let log = self.dir.join("postgres.log");
        self.tool("pg_ctl", &["-w", "-t", "120", "-l", log.to_str().unwrap(), "start"]).await;
    }

    pub async fn stop(&self) {
        self.tool("pg_ctl", &["-w", "-m", "fast", "stop"]).await;
    }

    /// Stops without a checkpoint, so that the next start runs recovery.
    pub async fn crash(&self) {
        self.tool("pg_ctl", &["-w", "-m", "immediate", "stop"]).await;
    }

    pub async fn promote(&self) {
        self.tool("pg_ctl", &["-w", "promote"]).await;
    }

    /// The folder of the Unix socket, the log and `data`.
    pub fn dir(&self) -> &Path {
        &self.dir
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.dir.join("postgres.log")).unwrap_or_default()).into_owned()
    }

    pub fn url(&self, role: &str, database: &str) -> String {
        format!("postgres://{role}:{PASSWORD}@127.0.0.1:{}/{database}?sslmode=disable", self.port)
    }

    /// The superuser, in the `postgres` database.
    pub async fn root(&self) -> Client {
        connect(&self.url("postgres", "postgres")).await
    }

    pub async fn major_version(&self) -> u32 {
        self.root().await.value("show server_version_num").await.parse::<u32>().unwrap() / 10_000
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        // Waiting closes its input first.
        let _ = self.undertaker.wait();
    }
}
