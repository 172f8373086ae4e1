//! `landlord demo`, used as a newcomer would use it.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use base64::prelude::{BASE64_STANDARD, Engine};
use rustix::process::{Pid, Signal, geteuid, kill_process_group};
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::support::*;

struct Demo {
    process: Child,
    scratch: TempDir,
    http_port: u16,
}

impl Demo {
    async fn start(mut command: Command) -> Demo {
        let (scratch, http_port) = (TempDir::new().unwrap(), free_port());
        let output = File::create(scratch.path().join("output")).unwrap();
        let ports = ["--port", &free_port().to_string(), "--http-port", &http_port.to_string()];
        command.args(["demo", "--surge-length", "1s"]).args(ports).current_dir("/").process_group(0);
        command.stdin(Stdio::piped()).stdout(output.try_clone().unwrap()).stderr(output);
        let mut demo = Demo { process: command.spawn().unwrap(), scratch, http_port };
        demo.printed("Press Enter").await;
        demo
    }

    fn output(&self) -> String {
        fs::read_to_string(self.scratch.path().join("output")).unwrap()
    }

    async fn printed(&mut self, text: &str) {
        eventually(text, async || {
            assert!(self.process.try_wait().unwrap().is_none(), "{}", self.output());
            self.output().contains(text)
        })
        .await;
    }

    fn line(&self, part: &str) -> String {
        self.output().lines().find(|line| line.contains(part)).unwrap().to_owned()
    }

    /// Pastes the printed line that contains `part` into a shell.
    async fn paste(&self, part: &str) -> Outcome {
        let path = format!("{}:{}", std::env::var("PATH").unwrap(), pg_tool("").display());
        run(Command::new("sh").args(["-c", &self.line(part)]).env("PATH", path)).await
    }

    fn folder(&self) -> PathBuf {
        let line = self.line("check --config");
        PathBuf::from(line.rsplit(' ').next().unwrap()).parent().unwrap().to_owned()
    }

    /// To its whole process group, as a terminal does.
    fn signal(&self, signal: Signal) {
        kill_process_group(Pid::from_child(&self.process), signal).unwrap();
    }
}

impl Drop for Demo {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

#[tokio::test]
async fn every_printed_line_works_and_ctrl_c_removes_everything() {
    let mut demo = Demo::start(landlord()).await;
    let (acme, globex) = (demo.paste("//alice:").await.success(), demo.paste("//bob:").await.success());
    assert!(acme.contains("anvil") && !acme.contains("hammock"), "{acme}");
    assert!(globex.contains("hammock") && !globex.contains("anvil"), "{globex}");
    assert!(demo.paste("//carol:").await.success().contains("red stapler"));
    assert!(demo.paste("//web:").await.success().contains("server rack"));
    let forgery = demo.paste("set_config").await;
    assert!(
        forgery.stderr.contains("does not match the seal") && !forgery.stdout.contains("hammock"),
        "{forgery:?}"
    );
    assert!(demo.paste("SHOW TENANTS").await.success().contains("enterprise"));
    assert!(demo.paste("check --config").await.success().contains("tenant tables: 2"));

    let password = demo.line("http://").rsplit(' ').next().unwrap().replace(')', "");
    let login = BASE64_STANDARD.encode(format!("admin:{password}"));
    let mut http = TcpStream::connect(("127.0.0.1", demo.http_port)).await.unwrap();
    let request = format!(
        "GET / HTTP/1.1\r\nHost: 127.0.0.1\r\nAuthorization: Basic {login}\r\nConnection: close\r\n\r\n"
    );
    http.write_all(request.as_bytes()).await.unwrap();
    let mut page = String::new();
    within("the status page", http.read_to_string(&mut page)).await.unwrap();
    assert!(page.starts_with("HTTP/1.1 200"), "{page}");

    demo.process.stdin.as_ref().unwrap().write_all(b"\n").unwrap();
    demo.printed("hooli: ").await;
    assert!(demo.line("hooli: ").contains("median"));

    let folder = demo.folder();
    demo.signal(Signal::INT);
    eventually("the demo ends", async || demo.process.try_wait().unwrap().is_some()).await;
    assert!(demo.process.wait().unwrap().success(), "{}", demo.output());
    assert!(!folder.exists());
    assert!(!demo.output().contains("WARN"), "{}", demo.output());
}

#[tokio::test]
async fn it_runs_as_an_ordinary_user_and_leaves_nothing_when_killed() {
    // A copy, because another account may not reach the build folder.
    let public = tempfile::Builder::new()
        .permissions(std::os::unix::fs::PermissionsExt::from_mode(0o755))
        .tempdir_in("/tmp")
        .unwrap();
    let binary = public.path().join("landlord");
    run(Command::new("cp").arg(landlord().get_program()).arg(&binary)).await.success();
    let mut command = Command::new(binary);
    if geteuid().is_root() {
        const NOBODY: u32 = 65534;
        command.uid(NOBODY).gid(NOBODY);
    }
    let demo = Demo::start(command).await;
    assert!(demo.paste("//alice:").await.success().contains("anvil"));
    let folder = demo.folder();
    demo.signal(Signal::KILL);
    eventually("the cluster is removed", async || !folder.exists()).await;
}

#[tokio::test]
async fn it_says_what_is_missing() {
    let outcome =
        run(landlord().args(["demo", "--port", "0", "--http-port", "0"]).env("PG_BIN", "/nowhere")).await;
    assert!(outcome.code == Some(2) && outcome.stderr.contains("PG_BIN is /nowhere"), "{outcome:?}");

    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port().to_string();
    let outcome = run(landlord().args(["demo", "--port", &port])).await;
    assert!(outcome.stderr.contains(&format!("cannot listen on port {port}")), "{outcome:?}");
}
