//! A throwaway PostgreSQL, reachable only through a socket in a private folder.

use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::{env, fs, io};

/// Stops the server and removes the folder when its input closes, so even if the demo is killed.
const JANITOR: &str = r#"read _; "$0" -D "$1/data" -w -m immediate stop; rm -rf "$1""#;

const NOT_FOUND: &str = "found no PostgreSQL server (initdb). Install it with `apt install postgresql`, \
    `dnf install postgresql-server` or `brew install postgresql`, or set PG_BIN to its bin folder";

pub(super) struct Cluster {
    bin: PathBuf,
    dir: PathBuf,
    account: Option<Account>,
    janitor: Child,
}

#[derive(Clone, Copy)]
struct Account {
    user: u32,
    group: u32,
}

impl Cluster {
    pub(super) fn start() -> io::Result<Self> {
        let bin = find_programs()?;
        let account = server_account()?;
        // Not TMPDIR: the server's account must be able to reach it, and a socket's path must be short.
        let private = fs::Permissions::from_mode(0o700);
        let dir =
            tempfile::Builder::new().prefix("landlord-demo-").permissions(private).tempdir_in("/tmp")?;
        if let Some(Account { user, group }) = account {
            chown(&dir, Some(user), Some(group))?;
        }
        let janitor = command("sh".as_ref(), account)
            .args(["-c", JANITOR])
            .args([&bin.join("pg_ctl"), dir.path()])
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()?;
        let cluster = Self { bin, dir: dir.keep(), account, janitor };

        cluster
            .run("initdb", &["--no-sync", "-A", "trust", "-U", "postgres", "-E", "UTF8", "--no-locale"])?;
        let options = format!("-h '' -k {} -p 5432 -F", cluster.dir.display());
        cluster.run("pg_ctl", &["-w", "-l", &cluster.log().to_string_lossy(), "-o", &options, "start"])?;
        Ok(cluster)
    }

    pub(super) fn dir(&self) -> &Path {
        &self.dir
    }

    pub(super) fn url(&self, role: &str, database: &str) -> String {
        format!("postgres://{role}@/{database}?host={}", self.dir.display())
    }

    /// How to call psql from a shell.
    pub(super) fn psql(&self) -> String {
        let beside = self.bin.join("psql");
        if on_path("psql").is_none() && beside.exists() {
            beside.display().to_string()
        } else {
            "psql".into()
        }
    }

    fn log(&self) -> PathBuf {
        self.dir.join("postgres.log")
    }

    fn run(&self, program: &str, options: &[&str]) -> io::Result<()> {
        let program = self.bin.join(program);
        let failed = |why: String| io::Error::other(format!("{} failed: {}", program.display(), why.trim()));
        let output =
            command(&program, self.account).arg("-D").arg(self.dir.join("data")).args(options).output();
        let output = output.map_err(|error| failed(error.to_string()))?;
        if output.status.success() {
            return Ok(());
        }
        let log = fs::read_to_string(self.log()).unwrap_or_default();
        Err(failed(format!("{}{log}", String::from_utf8_lossy(&output.stderr))))
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        // Waiting closes its input first.
        let _ = self.janitor.wait();
    }
}

/// In a process group of its own, so that Ctrl-C reaches only the demo, which then tidies up in order.
fn command(program: &Path, account: Option<Account>) -> Command {
    let mut command = Command::new(program);
    command.current_dir("/").process_group(0);
    if let Some(Account { user, group }) = account {
        command.uid(user).gid(group);
    }
    command
}

/// PostgreSQL refuses to run as root, so root borrows an account.
fn server_account() -> io::Result<Option<Account>> {
    if !rustix::process::geteuid().is_root() {
        return Ok(None);
    }
    let id = |flag, name| {
        str::from_utf8(&Command::new("id").args([flag, name]).output().ok()?.stdout).ok()?.trim().parse().ok()
    };
    let account = ["postgres", "nobody"]
        .into_iter()
        .find_map(|name| Some(Account { user: id("-u", name)?, group: id("-g", name)? }));
    let missing = "PostgreSQL does not run as root, and there is no account `postgres` or `nobody` for it";
    account.map(Some).ok_or_else(|| io::Error::other(missing))
}

/// `PG_BIN`, else the folder of `initdb` on `PATH`, else the newest where packages put it.
fn find_programs() -> io::Result<PathBuf> {
    if let Some(bin) = env::var_os("PG_BIN").filter(|bin| !bin.is_empty()) {
        let bin = std::path::absolute(bin)?;
        let problem = format!("PG_BIN is {}, which has no initdb", bin.display());
        return bin.join("initdb").exists().then_some(bin).ok_or_else(|| io::Error::other(problem));
    }
    let layouts = [
        ("/usr/lib/postgresql", ""),
        ("/usr", "pgsql-"),
        ("/opt/homebrew/opt", "postgresql@"),
        ("/usr/local/opt", "postgresql@"),
    ];
    let packaged = layouts.into_iter().flat_map(|(parent, prefix)| {
        fs::read_dir(parent).into_iter().flatten().flatten().filter_map(move |entry| {
            let version: u32 = entry.file_name().to_str()?.strip_prefix(prefix)?.parse().ok()?;
            Some((version, entry.path().join("bin"))).filter(|(_, bin)| bin.join("initdb").exists())
        })
    });
    on_path("initdb")
        .or_else(|| packaged.max().map(|(_, bin)| bin))
        .ok_or_else(|| io::Error::other(NOT_FOUND))
}

fn on_path(program: &str) -> Option<PathBuf> {
    env::split_paths(&env::var_os("PATH")?).find(|folder| folder.join(program).is_file())
}
