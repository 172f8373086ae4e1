//! What may stand between Landlord and PostgreSQL: PgBouncer, a TCP proxy, and a pooler that hides well.

use std::collections::VecDeque;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Stdio;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::process::{Child, Command};

use crate::support::message::frame;
use crate::support::*;

/// The URL of `db` as `role`, on another port.
pub fn through(port: u16, db: &Database, role: &str) -> String {
    db.url(role).replace(&format!(":{}/", db.cluster.port), &format!(":{port}/"))
}

pub struct PgBouncer {
    pub port: u16,
    process: Child,
    _dir: TempDir,
}

impl PgBouncer {
    pub async fn start(db: &Database, settings: &str) -> PgBouncer {
        PgBouncer::start_on(free_port(), db, settings).await
    }

    pub async fn start_on(port: u16, db: &Database, settings: &str) -> PgBouncer {
        let dir = TempDir::new_in("/tmp").unwrap();
        fs::set_permissions(dir.path(), fs::Permissions::from_mode(0o755)).unwrap();
        let (ini, users) = (dir.path().join("pgbouncer.ini"), dir.path().join("users"));
        fs::write(&users, ["app", "migrator"].map(|role| format!("\"{role}\" \"{PASSWORD}\"\n")).concat())
            .unwrap();
        let text = format!(
            "[databases]\n* = host=127.0.0.1 port={}\n[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\n\
             unix_socket_dir =\nauth_type = plain\nauth_file = {}\n{settings}\n",
            db.cluster.port,
            users.display()
        );
        fs::write(&ini, text).unwrap();
        let mut command = Command::new("pgbouncer");
        command.env("PATH", format!("{}:/usr/sbin", std::env::var("PATH").unwrap()));
        if rustix::process::geteuid().is_root() {
            command.args(["--user", "nobody"]);
        }
        let process = command.arg(ini).stderr(Stdio::null()).kill_on_drop(true).spawn();
        let mut process = process.expect("cannot run pgbouncer: run `make test`");
        eventually("PgBouncer listens", async || {
            assert!(process.try_wait().unwrap().is_none(), "PgBouncer exited");
            TcpStream::connect(("127.0.0.1", port)).await.is_ok()
        })
        .await;
        PgBouncer { port, process, _dir: dir }
    }

    pub async fn stop(mut self) {
        self.process.kill().await.unwrap();
    }
}

/// Returns its port, and a count of the connections that it has passed on.
pub async fn tcp_proxy(to: u16) -> (u16, Arc<AtomicUsize>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (port, count) = (listener.local_addr().unwrap().port(), Arc::new(AtomicUsize::new(0)));
    let counter = count.clone();
    tokio::spawn(async move {
        while let Ok((mut client, _)) = listener.accept().await {
            counter.fetch_add(1, Ordering::Relaxed);
            tokio::spawn(async move {
                let mut server = TcpStream::connect(("127.0.0.1", to)).await?;
                client.set_nodelay(true)?;
                server.set_nodelay(true)?;
                tokio::io::copy_bidirectional(&mut client, &mut server).await
            });
        }
    });
    (port, count)
}

/// Which idle server a mock pooler lends next.
#[derive(Clone, Copy, Debug)]
pub enum Choice {
    LastUsed,
    LongestIdle,
}

/// A transaction pooler for simple queries. It greets a client with the real key of the server it will get next.
pub async fn mock_pooler(db: &Database, size: usize, choice: Choice) -> u16 {
    let mut servers = VecDeque::new();
    for _ in 0..size {
        servers.push_back(db.startup("app").connect().await.unwrap());
    }
    let (idle, listener) = (Arc::new(Mutex::new(servers)), TcpListener::bind("127.0.0.1:0").await.unwrap());
    let port = listener.local_addr().unwrap().port();
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            let idle = idle.clone();
            tokio::spawn(async move {
                let mut held = None;
                let _ = serve(client, &idle, choice, &mut held).await;
                if let Some(mut server) = held {
                    server.query("rollback").await;
                    idle.lock().unwrap().push_back(server);
                }
            });
        }
    });
    port
}

async fn borrow(idle: &Mutex<VecDeque<Wire>>) -> Wire {
    loop {
        if let Some(server) = idle.lock().unwrap().pop_front() {
            return server;
        }
        tokio::time::sleep(std::time::Duration::from_millis(1)).await;
    }
}

async fn serve(
    mut client: TcpStream,
    idle: &Mutex<VecDeque<Wire>>,
    choice: Choice,
    held: &mut Option<Wire>,
) -> std::io::Result<()> {
    let bytes = |replies: &Replies| -> Vec<u8> {
        replies.0.iter().flat_map(|reply| frame(reply.tag as u8, &reply.body).bytes).collect()
    };
    body(&mut client).await?;
    let server = borrow(idle).await;
    let parameters = server.greeting.0.iter().filter(|reply| "SK".contains(reply.tag)).cloned().collect();
    let greeting = [frame(b'R', &[0; 4]).bytes, bytes(&Replies(parameters)), frame(b'Z', b"I").bytes];
    idle.lock().unwrap().push_front(server);
    client.write_all(&greeting.concat()).await?;
    while client.read_u8().await? == b'Q' {
        let query = frame(b'Q', &body(&mut client).await?);
        let mut server = match held.take() {
            Some(server) => server,
            None => borrow(idle).await,
        };
        let replies = server.exchange(&[query]).await;
        match (server.status, choice) {
            ('I', Choice::LastUsed) => idle.lock().unwrap().push_front(server),
            ('I', Choice::LongestIdle) => idle.lock().unwrap().push_back(server),
            _ => *held = Some(server),
        }
        client.write_all(&bytes(&replies)).await?;
    }
    Ok(())
}

async fn body(client: &mut TcpStream) -> std::io::Result<Vec<u8>> {
    let mut body = vec![0; client.read_u32().await? as usize - 4];
    client.read_exact(&mut body).await?;
    Ok(body)
}
