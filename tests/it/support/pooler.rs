//! The `landlord` binary: serving from a config text, or running one command.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;
use tokio::net::TcpStream;
use tokio_postgres::Client;

use super::{Database, PASSWORD, Startup, Wire, connect, eventually, free_port, within};

/// The binary under test, ready for arguments.
pub fn landlord() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_landlord"));
    command.env("NO_COLOR", "1").stdin(Stdio::null());
    command
}

/// What a finished command left behind.
#[derive(Debug)]
pub struct Outcome {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    /// The standard output of a command that must have succeeded.
    #[track_caller]
    pub fn success(self) -> String {
        assert_eq!(self.code, Some(0), "{}{}", self.stdout, self.stderr);
        self.stdout
    }
}

/// Runs any command to its end without blocking the test's runtime.
pub async fn run(command: &mut Command) -> Outcome {
    let what = format!("{command:?}");
    let mut command = tokio::process::Command::from(std::mem::replace(command, Command::new("")));
    let output = within(&what, command.kill_on_drop(true).output()).await;
    let output = output.unwrap_or_else(|error| panic!("cannot run {what}: {error}"));
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    Outcome { code: output.status.code(), stdout: text(&output.stdout), stderr: text(&output.stderr) }
}

/// Starts a pooler that [`Pooler`] cannot, such as one with no file. Dropping the result kills it.
pub async fn spawn_until_listening(command: &mut Command, port: u16) -> tokio::process::Child {
    let command = std::mem::replace(command, Command::new(""));
    let mut child =
        tokio::process::Command::from(command).kill_on_drop(true).stderr(Stdio::null()).spawn().unwrap();
    eventually("the pooler listens", async || {
        assert!(child.try_wait().unwrap().is_none(), "the pooler exited");
        TcpStream::connect(("127.0.0.1", port)).await.is_ok()
    })
    .await;
    child
}

/// The standard config: the database `app`, the tier `standard`, and these users, all with [`PASSWORD`].
///
/// | User | Is |
/// |---|---|
/// | alice, bob, carol | The tenants acme, globex and initech, whose ids are 1, 2 and 3 |
/// | web | A service login for acme and globex |
/// | admin | The console's administrator |
#[derive(Clone)]
pub struct Setup {
    db: Database,
    size: usize,
    top: String,
    database: String,
    tier: String,
    more: String,
}

impl Setup {
    pub fn new(db: &Database) -> Setup {
        let (top, database, more) = Default::default();
        Setup { db: db.clone(), size: 2, top, database, tier: "max_connections = 50".into(), more }
    }

    /// The database's `max_connections`; 2 unless told.
    pub fn size(self, size: usize) -> Setup {
        Setup { size, ..self }
    }

    /// Adds top-level keys.
    pub fn top(self, toml: &str) -> Setup {
        Setup { top: format!("{}{toml}\n", self.top), ..self }
    }

    /// Adds keys to `[databases.app]`.
    pub fn database(self, toml: &str) -> Setup {
        Setup { database: format!("{}{toml}\n", self.database), ..self }
    }

    /// Replaces the body of `[tiers.standard]`.
    pub fn tier(self, toml: &str) -> Setup {
        Setup { tier: toml.into(), ..self }
    }

    /// Adds whole tables at the end.
    pub fn more(self, toml: &str) -> Setup {
        Setup { more: format!("{}{toml}\n", self.more), ..self }
    }

    /// The config, without `listen`.
    pub fn text(&self) -> String {
        let Setup { db, size, top, database, tier, more } = self;
        let url = db.url("app");
        let mut text = format!("{top}[databases.app]\nurl = \"{url}\"\nmax_connections = {size}\n{database}");
        text += &format!("[tiers.standard]\n{tier}\n");
        for (id, tenant, user) in [(1, "acme", "alice"), (2, "globex", "bob"), (3, "initech", "carol")] {
            text += &format!("[tenants.{tenant}]\nid = \"{id}\"\ntier = \"standard\"\n");
            text += &format!("[users.{user}]\npassword = \"{PASSWORD}\"\ntenant = \"{tenant}\"\n");
        }
        text += &format!("[users.web]\npassword = \"{PASSWORD}\"\ntenants = [\"acme\", \"globex\"]\n");
        text + &format!("[users.admin]\npassword = \"{PASSWORD}\"\nadmin = true\n{more}")
    }

    /// Installs the seal as `migrator`, and puts `orders` under it in place of its plain policy.
    pub async fn sealed(self) -> Setup {
        let setup = self.database(&format!("seal_key = \"{}\"", "5e".repeat(32)));
        let owner = setup.db.url("migrator");
        let install = ["install", "--database", "app", "--url", &owner];
        Pooler::prepare(&setup.text()).command(&install).await.success();
        let protect = "drop policy own_rows on orders; select landlord.protect('orders', 'tenant_id')";
        setup.db.run(&format!("set role migrator; {protect}")).await;
        setup
    }

    pub async fn start(&self) -> Pooler {
        Pooler::start(&self.text()).await
    }
}

/// A `landlord serve` with a folder and a port of its own. Dropping it kills it, and shows its log if
/// the test failed.
pub struct Pooler {
    pub port: u16,
    dir: TempDir,
    process: Option<Child>,
}

impl Pooler {
    /// Serves `config`, to which a `listen` line is added, and waits until it accepts connections.
    pub async fn start(config: &str) -> Pooler {
        let mut pooler = Pooler::prepare(config);
        pooler.serve().await;
        pooler
    }

    /// Writes the config but starts nothing: for commands, or to put files beside it before `serve`.
    pub fn prepare(config: &str) -> Pooler {
        let pooler = Pooler { port: free_port(), dir: TempDir::new().unwrap(), process: None };
        pooler.write_config(config);
        pooler
    }

    pub fn write_config(&self, config: &str) {
        fs::write(self.config_path(), format!("listen = \"127.0.0.1:{}\"\n{config}", self.port)).unwrap();
    }

    /// The folder of pooler.toml, which is also the working directory.
    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    pub fn config_path(&self) -> PathBuf {
        self.dir().join("pooler.toml")
    }

    /// Starts it, or starts it again on the same port.
    pub async fn serve(&mut self) {
        self.spawn(&mut landlord());
        let port = self.port;
        eventually("the pooler listens", async || {
            assert!(self.is_running(), "the pooler exited");
            TcpStream::connect(("127.0.0.1", port)).await.is_ok()
        })
        .await;
    }

    /// Starts `command`, such as `landlord().env(..)`, with `serve --config` added, and does not wait.
    pub fn spawn(&mut self, command: &mut Command) {
        self.kill();
        let log = File::options().create(true).append(true).open(self.dir().join("log")).unwrap();
        command.args(["serve", "--config"]).arg(self.config_path()).current_dir(self.dir());
        self.process = Some(command.stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap());
    }

    /// Runs `landlord ARGUMENTS --config FILE`.
    pub async fn command(&self, arguments: &[&str]) -> Outcome {
        run(landlord().args(arguments).arg("--config").arg(self.config_path()).current_dir(self.dir())).await
    }

    pub fn pid(&self) -> u32 {
        self.process.as_ref().expect("the pooler was not started").id()
    }

    /// Its resident memory, without the program's own pages.
    pub fn memory_kib(&self) -> usize {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid())).unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).expect("the pooler exited");
        line.trim_end_matches("kB").trim().parse().unwrap()
    }

    pub fn descriptors(&self) -> usize {
        fs::read_dir(format!("/proc/{}/fd", self.pid())).unwrap().count()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_raw(self.pid() as i32).unwrap(), signal).unwrap();
    }

    pub fn is_running(&mut self) -> bool {
        self.process.as_mut().is_some_and(|process| process.try_wait().unwrap().is_none())
    }

    /// Waits until it ends by itself.
    pub async fn exited(&mut self) -> ExitStatus {
        eventually("the pooler exits", async || !self.is_running()).await;
        self.process.take().expect("the pooler was not started").wait().unwrap()
    }

    pub fn kill(&mut self) {
        if let Some(mut process) = self.process.take() {
            let _ = process.kill();
            let _ = process.wait();
        }
    }

    /// Standard output and standard error so far.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.dir().join("log")).unwrap_or_default()).into_owned()
    }

    pub async fn logged(&self, text: &str) {
        eventually(&format!("the log has {text:?}"), async || self.log().contains(text)).await;
    }

    pub fn url(&self, user: &str) -> String {
        format!("postgres://{user}:{PASSWORD}@127.0.0.1:{}/app?sslmode=disable", self.port)
    }

    pub async fn client(&self, user: &str) -> Client {
        connect(&self.url(user)).await
    }

    pub fn startup(&self, user: &str) -> Startup {
        Startup::new(self.port, user)
    }

    pub async fn wire(&self, user: &str) -> Wire {
        self.startup(user).connect().await.unwrap()
    }

    /// The console, as `admin`.
    pub async fn console(&self) -> Wire {
        self.startup("admin").database("landlord").connect().await.unwrap()
    }

    /// Replaces the config and has it reloaded.
    pub async fn reload(&self, config: &str) {
        self.write_config(config);
        self.console().await.rows("RELOAD").await;
    }
}

impl Drop for Pooler {
    fn drop(&mut self) {
        self.kill();
        let log = self.log();
        if std::thread::panicking() {
            let lines: Vec<&str> = log.lines().collect();
            eprintln!("--- the pooler's log ends:\n{}", lines[lines.len().saturating_sub(40)..].join("\n"));
        } else {
            assert!(!log.contains("panicked at"), "the pooler panicked:\n{log}");
        }
    }
}
