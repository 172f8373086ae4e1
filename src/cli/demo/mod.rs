//! `landlord demo`: a throwaway PostgreSQL with sample tenants, and the pooler in front of it.

mod cluster;
mod traffic;

use std::error::Error;
use std::net::{Ipv4Addr, TcpListener};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;
use std::{fs, io, thread};

use clap::Parser;
use tokio::net::TcpStream;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{mpsc, oneshot};
use tokio_postgres::Client;

use self::cluster::Cluster;
use super::{Cli, Outcome};
use crate::config::Config;
use crate::postgres::dial;
use crate::postgres::schema::{self, Wanted};

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

/// The name is computed and used within one statement, so only the seal keeps the rows from being read.
const FORGERY: &str = "SELECT CASE set_config('app.' || 'tenant_id', '2', true) WHEN '2' THEN (SELECT count(*) FROM orders) END";

#[derive(clap::Args)]
pub(super) struct Args {
    /// The pooler's port [default: 6432, or a free one if that is taken]
    #[arg(long)]
    port: Option<u16>,
    /// The status page's port [default: 9127, or a free one if that is taken]
    #[arg(long)]
    http_port: Option<u16>,
    /// Start with a surge, without waiting for Enter
    #[arg(long)]
    surge: bool,
    /// How long a surge lasts
    #[arg(long, value_name = "TIME", default_value = "15s", value_parser = surge_length)]
    surge_length: Duration,
}

/// Where the demo's pooler listens, and the password of all its users.
#[derive(Clone)]
struct Address {
    port: u16,
    http_port: u16,
    password: String,
}

impl Address {
    fn url(&self, user: &str, database: &str) -> String {
        format!("postgres://{user}:{}@127.0.0.1:{}/{database}", self.password, self.port)
    }

    async fn connect(&self, user: &str) -> Result<Client> {
        connect(&self.url(user, "app")).await
    }
}

pub(super) fn run(args: Args) -> Outcome {
    let (port, http_port) = (listener(args.port, 6432)?, listener(args.http_port, 9127)?);
    let address = Address {
        port: port.local_addr()?.port(),
        http_port: http_port.local_addr()?.port(),
        password: hex::encode(rand::random::<[u8; 6]>()),
    };
    drop((port, http_port));
    super::block_on(async {
        // Before the cluster exists, so that an early Ctrl-C is tidied up after as well.
        let stop = stop_signal()?;
        println!("Starting a throwaway PostgreSQL...");
        let cluster = Cluster::start()?;
        tokio::select! {
            biased;
            () = stop => {}
            result = show(&cluster, &address, &args) => result?,
        }
        drop(cluster);
        println!("\nStopped, and removed everything.");
        Ok(ExitCode::SUCCESS)
    })
}

/// Returns when the pooler has stopped.
async fn show(cluster: &Cluster, address: &Address, args: &Args) -> Result<()> {
    let config = prepare(cluster, address).await?;
    let pooler = serve(config.clone());
    let tour = async {
        while TcpStream::connect((Ipv4Addr::LOCALHOST, address.port)).await.is_err() {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        introduce(cluster, address, &config).await?;
        tokio::spawn(traffic::trickle(address.clone()));
        let mut presses = enter_presses();
        if args.surge {
            traffic::surge(address, args.surge_length).await;
        }
        while presses.recv().await.is_some() {
            traffic::surge(address, args.surge_length).await;
        }
        std::future::pending().await
    };
    tokio::select! {
        outcome = pooler => outcome?.map(drop),
        result = tour => result,
    }
}

/// Does what an operator would: creates the roles, writes the configuration, installs, creates the tables.
async fn prepare(cluster: &Cluster, address: &Address) -> Result<PathBuf> {
    let root = connect(&cluster.url("postgres", "postgres")).await?;
    root.batch_execute("CREATE ROLE owner LOGIN; CREATE ROLE app LOGIN").await?;
    root.batch_execute("CREATE DATABASE app OWNER owner").await?;

    let text = include_str!("pooler.toml")
        .replace("{port}", &address.port.to_string())
        .replace("{http_port}", &address.http_port.to_string())
        .replace("{url}", &cluster.url("app", "app"))
        .replace("{seal_key}", &hex::encode(rand::random::<[u8; 32]>()))
        .replace("{password}", &address.password);
    let path = cluster.dir().join("pooler.toml");
    fs::write(&path, &text)?;

    let config = Config::parse(&text, &path)?;
    let keys = config.database("app").and_then(|database| database.seal.as_ref());
    let wanted =
        Wanted { keys, tenant_setting: &config.tenant_setting, server_role: "app", may_unseal: false };
    let owner = cluster.url("owner", "app");
    schema::install(&mut connect(&owner).await?, &wanted).await?;
    connect(&owner).await?.batch_execute(include_str!("../../../sql/demo.sql")).await?;
    Ok(path)
}

/// Runs `landlord serve` on a thread, where it cannot outlive the demo.
fn serve(config: PathBuf) -> oneshot::Receiver<Outcome> {
    let (sender, receiver) = oneshot::channel();
    let arguments = ["landlord".into(), "serve".into(), "--config".into(), config];
    thread::spawn(move || sender.send(Cli::parse_from(arguments).command.run()));
    receiver
}

async fn introduce(cluster: &Cluster, address: &Address, config: &Path) -> Result<()> {
    let psql =
        |user, database, sql| format!("{} {} -c \"{sql}\"", cluster.psql(), address.url(user, database));
    println!("\nFour tenants share the table `orders`. Each login sees its own tenant's rows:\n");
    for (user, tenant) in
        [("alice", "acme, business"), ("bob", "globex, starter"), ("carol", "initech, free")]
    {
        let rows: i64 =
            address.connect(user).await?.query_one("SELECT count(*) FROM orders", &[]).await?.get(0);
        println!("  {}\n      {tenant} tier: {rows} of the rows", psql(user, "app", "TABLE orders"));
    }
    println!("\nAn application's login chooses a tenant for each transaction:\n");
    println!("  {}", psql("web", "app", "BEGIN; SET LOCAL app.tenant_id = '4'; TABLE orders; COMMIT"));

    let answer = address.connect("alice").await?.batch_execute(FORGERY).await.err();
    let refusal =
        answer.as_ref().and_then(|error| error.as_db_error()).ok_or("the forgery was not refused")?;
    println!("\nSQL injected into acme's session poses as globex, and the seal stops it:\n");
    println!("  {}\n      ERROR:  {}", psql("alice", "app", FORGERY), refusal.message());

    let program = std::env::current_exe()?;
    println!("\nThe console, the audit and the status page:\n");
    println!("  {}", psql("admin", "landlord", "SHOW TENANTS"));
    println!("  {} check --config {}", program.display(), config.display());
    println!("  http://127.0.0.1:{}/  (user admin, password {})", address.http_port, address.password);
    println!("\nPress Enter for a surge from a noisy neighbour, or Ctrl-C to stop and remove everything.");
    Ok(())
}

async fn connect(url: &str) -> Result<Client> {
    Ok(dial::connect(&url.parse().map_err(|problem| format!("{problem}"))?).await?)
}

fn listener(chosen: Option<u16>, usual: u16) -> Result<TcpListener> {
    let bind = |port| TcpListener::bind((Ipv4Addr::LOCALHOST, port));
    Ok(match chosen {
        Some(port) => bind(port).map_err(|error| format!("cannot listen on port {port}: {error}"))?,
        None => bind(usual).or_else(|_| bind(0))?,
    })
}

fn surge_length(text: &str) -> Result<Duration> {
    let length = humantime::parse_duration(text)?;
    if length > Duration::from_secs(3600) { Err("a surge lasts an hour at most".into()) } else { Ok(length) }
}

fn stop_signal() -> io::Result<impl Future<Output = ()>> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut hangup = signal(SignalKind::hangup())?;
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
            _ = hangup.recv() => {}
        }
    })
}

/// On a plain thread, because a runtime does not shut down while one of its own reads the terminal.
fn enter_presses() -> mpsc::Receiver<()> {
    let (sender, receiver) = mpsc::channel(1);
    thread::spawn(move || {
        for _ in io::stdin().lines().map_while(io::Result::ok) {
            let _ = sender.try_send(());
        }
    });
    receiver
}
