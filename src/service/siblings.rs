//! Passes cancel requests between the processes that have had one listening address, as during a restart.
//!
//! Each listens on one of a few abstract Unix sockets that are named after the address. Like the port, those
//! belong to the network namespace, and vanish with their process. Only Linux has them.

use std::io;
use std::time::Duration;

use bytes::{Buf, Bytes};
use ring::digest::{SHA256, digest};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::time::{sleep, timeout};

use super::socket;
use crate::config::Config;
use crate::protocol::wire::CancelKey;

const MAX_PROCESSES: usize = 16;
/// A process id and the longest secret.
const MAX_KEY_BYTES: u64 = 4 + 32;
const TIMEOUT: Duration = Duration::from_secs(3);
/// The rest after a failed accept.
const BACK_OFF: Duration = Duration::from_millis(50);

/// The names on which the other processes may listen.
pub(super) struct Siblings(Vec<String>);

impl Siblings {
    /// Serves the others with `cancel`, which tells whether it knew the key.
    pub(super) fn join<F>(config: &Config, cancel: impl Fn(CancelKey) -> F + Clone + Send + 'static) -> Self
    where
        F: Future<Output = bool> + Send + 'static,
    {
        if !cfg!(target_os = "linux") {
            return Self(Vec::new());
        }
        let path = || socket::unix_path(config).unwrap_or_default().display().to_string();
        let address = config.listen.first().map_or_else(path, ToString::to_string);
        let address = hex::encode(&digest(&SHA256, address.as_bytes()).as_ref()[..16]);
        let mut names: Vec<_> = (0..MAX_PROCESSES).map(|n| format!("\0landlord-{address}-{n}")).collect();
        match names.iter().enumerate().find_map(|(n, name)| Some((n, UnixListener::bind(name).ok()?))) {
            Some((own, listener)) => {
                names.remove(own);
                tokio::spawn(serve(listener, cancel));
            }
            None => tracing::warn!("cannot take cancel requests from other processes on this address"),
        }
        Self(names)
    }

    /// Tells whether one of them knew the key, once it has acted on it.
    pub(super) async fn forward(&self, key: &CancelKey) -> bool {
        for name in &self.0 {
            if let Ok(Ok(true)) = timeout(TIMEOUT, ask(name, key)).await {
                return true;
            }
        }
        false
    }
}

async fn ask(name: &str, key: &CancelKey) -> io::Result<bool> {
    let mut stream = UnixStream::connect(name).await?;
    if !is_same_user(&stream) {
        return Ok(false);
    }
    stream.write_all(&[&key.pid.to_be_bytes(), &key.secret[..]].concat()).await?;
    stream.shutdown().await?;
    Ok(stream.read_u8().await? == 1)
}

async fn serve<F>(listener: UnixListener, cancel: impl Fn(CancelKey) -> F + Clone + Send + 'static)
where
    F: Future<Output = bool> + Send + 'static,
{
    loop {
        match listener.accept().await {
            Ok((stream, _)) if is_same_user(&stream) => {
                tokio::spawn(timeout(TIMEOUT, answer(stream, cancel.clone())));
            }
            Ok(_) => {}
            Err(_) => sleep(BACK_OFF).await,
        }
    }
}

async fn answer<F>(mut stream: UnixStream, cancel: impl FnOnce(CancelKey) -> F) -> io::Result<()>
where
    F: Future<Output = bool>,
{
    let mut request = Vec::new();
    (&mut stream).take(MAX_KEY_BYTES).read_to_end(&mut request).await?;
    let mut secret = Bytes::from(request);
    let pid = secret.try_get_i32()?;
    stream.write_u8(cancel(CancelKey { pid, secret }).await.into()).await
}

/// An abstract socket has no permissions, and a key must not go to another user who has taken its name.
fn is_same_user(stream: &UnixStream) -> bool {
    stream.peer_cred().is_ok_and(|peer| peer.uid() == rustix::process::geteuid().as_raw())
}
