//! Finds the password for one login: in the URL, in a file, or by running a command.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::io::AsyncReadExt;
use tokio::process::Command;
use tokio::time::timeout;

use super::DialError;
use crate::config::{Host, PasswordSource, Secret, ServerUrl};
use crate::postgres::net::tls::{FileError, read_text};
use crate::util::run_blocking;

const COMMAND_TIMEOUT: Duration = Duration::from_secs(10);
/// A command runs at most this often for one login, however many connections fail.
const MIN_INTERVAL: Duration = Duration::from_secs(1);
/// PostgreSQL's own limit.
const MAX_PASSWORD: u64 = 65_535;
const MAX_CACHED: usize = 20_000;

#[derive(Clone, Copy)]
pub(super) enum Freshness {
    WithinLifetime,
    /// The server has refused the last one.
    Renewed,
}

/// One login's command.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Request {
    line: Secret,
    dir: PathBuf,
    /// The host, port, database and user.
    login: [String; 4],
}

#[derive(Default)]
struct Cached {
    /// The last one that the command printed. It may outlive its `password_lifetime` while the command fails.
    password: Option<Secret>,
    /// When the command last ended, and why it failed if it did.
    last_run: Option<(Instant, Option<String>)>,
}

/// For a program that logs in by itself: the password at the URL's first host.
pub(crate) async fn current_password(url: &ServerUrl) -> Result<Option<Secret>, DialError> {
    let Some(host) = url.hosts.first() else { return Ok(None) };
    find(url, host, Freshness::WithinLifetime).await
}

pub(super) async fn find(
    url: &ServerUrl,
    host: &Host,
    freshness: Freshness,
) -> Result<Option<Secret>, DialError> {
    let (None, Some(source)) = (&url.password, url.password_source.as_deref()) else {
        return Ok(url.password.clone());
    };
    let (name, port) = match host {
        Host::Tcp { host, port, .. } => (host.clone(), port),
        Host::Unix { dir, port } => (dir.display().to_string(), port),
    };
    let login = [name, port.to_string(), url.database.clone(), url.user.clone()];
    match source {
        PasswordSource::File(path) => {
            Ok(Some(one_line(&read(path).await?).map_err(|cause| FileError::new(path, cause))?))
        }
        PasswordSource::Passfile(path) => {
            let is_local = matches!(host, Host::Unix { .. });
            Ok(read(path).await?.lines().find_map(|line| match_passfile_line(line, &login, is_local)))
        }
        PasswordSource::Command { line, dir, lifetime } => {
            let max_age = match freshness {
                Freshness::WithinLifetime => MIN_INTERVAL.max(*lifetime),
                Freshness::Renewed => MIN_INTERVAL,
            };
            // In a task, so that a slow command still fills the cache after its caller has given up.
            let fetch = tokio::spawn(Request { line: line.clone(), dir: dir.clone(), login }.cached(max_age));
            let outcome = fetch.await.map_err(std::io::Error::other)?;
            outcome
                .map(Some)
                .map_err(|cause| DialError::Unusable(format!("password_command failed: {cause}")))
        }
    }
}

async fn read(path: &Path) -> Result<String, DialError> {
    let path = path.to_owned();
    let text = run_blocking(move || read_text(&path)).await;
    Ok(text.ok_or_else(|| std::io::Error::from(std::io::ErrorKind::Interrupted))??)
}

fn one_line(text: &str) -> Result<Secret, String> {
    match text.trim_matches(['\r', '\n']) {
        "" => Err("the password is empty".into()),
        line if line.contains(['\n', '\0']) => Err("expected one line, with nothing but the password".into()),
        line if line.len() as u64 > MAX_PASSWORD => Err("the password is longer than 65,535 bytes".into()),
        line => Ok(Secret::new(line)),
    }
}

/// The password of a line `host:port:database:user:password`, if that is for this login.
fn match_passfile_line(line: &str, login: &[String; 4], is_local: bool) -> Option<Secret> {
    let (mut fields, mut letters) = (vec![String::new()], line.chars());
    while let Some(letter) = letters.next() {
        match letter {
            ':' => fields.push(String::new()),
            '\\' => fields.last_mut()?.push(letters.next().unwrap_or('\\')),
            _ => fields.last_mut()?.push(letter),
        }
    }
    let fits = |at: usize| {
        fields[at] == "*" || fields[at] == login[at] || at == 0 && is_local && fields[0] == "localhost"
    };
    fields.get(4).filter(|_| (0..4).all(fits)).map(|password| Secret::new(password))
}

impl Request {
    /// Connections that need a password at the same time share one run.
    async fn cached(self, max_age: Duration) -> Result<Secret, String> {
        type Cache = HashMap<Request, Arc<tokio::sync::Mutex<Cached>>>;
        static CACHE: LazyLock<Mutex<Cache>> = LazyLock::new(Mutex::default);
        let entry = {
            let mut cache = CACHE.lock();
            if cache.len() >= MAX_CACHED {
                cache.clear();
            }
            cache.entry(self.clone()).or_default().clone()
        };
        let mut cached = entry.lock().await;
        let is_due = |(at, failure): &(Instant, Option<String>)| {
            at.elapsed() >= if failure.is_some() { MIN_INTERVAL } else { max_age }
        };
        if cached.last_run.as_ref().is_none_or(is_due) {
            let outcome = self.run().await;
            if let (Err(cause), Some((_, None))) = (&outcome, &cached.last_run) {
                let user = self.login[3].as_str();
                tracing::warn!(user, "password_command failed, so the last password stays in use: {cause}");
            }
            cached.last_run = Some((Instant::now(), outcome.clone().err()));
            cached.password = outcome.ok().or(cached.password.take());
        }
        let failure = || cached.last_run.clone().and_then(|(_, failure)| failure).unwrap_or_default();
        cached.password.clone().ok_or_else(failure)
    }

    /// The login reaches the command as variables, never as part of its text. Its standard error may hold a
    /// secret, and is dropped.
    async fn run(&self) -> Result<Secret, String> {
        let mut command = Command::new("/bin/sh");
        command.args(["-c", self.line.expose()]).current_dir(&self.dir).process_group(0).kill_on_drop(true);
        command.envs(["PGHOST", "PGPORT", "PGDATABASE", "PGUSER"].into_iter().zip(&self.login));
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null());
        let mut child = command.spawn().map_err(|error| format!("cannot start /bin/sh: {error}"))?;
        let group = child.id().and_then(|id| Pid::from_raw(id.cast_signed()));
        let mut text = String::new();
        let finish = async {
            if let Some(output) = child.stdout.take() {
                output.take(2 * MAX_PASSWORD).read_to_string(&mut text).await?;
            }
            child.wait().await
        };
        match timeout(COMMAND_TIMEOUT, finish).await {
            Ok(Ok(status)) if status.success() => one_line(&text),
            Ok(Ok(status)) => Err(format!("it ended with {status}")),
            unfinished => {
                // The shell has not been waited for, so the group is still the command's own.
                let _ = group.map(|group| kill_process_group(group, Signal::KILL));
                Err(match unfinished {
                    Ok(Err(error)) => format!("cannot read its output: {error}"),
                    _ => format!("it did not end within {COMMAND_TIMEOUT:?}"),
                })
            }
        }
    }
}
