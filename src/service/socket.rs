//! Listening sockets, bound so that one process can take over from another.

use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use socket2::{Domain, SockAddr, SockRef, TcpKeepalive, Type};
use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream};

use crate::config::Config;
use crate::postgres::net::{Peer, Stream};

/// How long to wait for a predecessor, told to stop a moment ago, to let go of a port.
const HANDOVER: Duration = Duration::from_secs(3);
/// The kernel lowers this to `net.core.somaxconn`.
const BACKLOG: i32 = 65_535;
/// A client whose machine vanished is noticed within two minutes.
const KEEPALIVE: TcpKeepalive = TcpKeepalive::new()
    .with_time(Duration::from_secs(60))
    .with_interval(Duration::from_secs(10))
    .with_retries(6);

#[derive(Debug, thiserror::Error)]
#[error("cannot listen on {place}: {source}")]
pub(crate) struct BindError {
    place: String,
    source: io::Error,
}

pub(crate) enum Socket {
    Tcp(TcpListener),
    Unix(UnixListener, SocketFile),
}

impl Socket {
    /// Every socket on which the configuration takes clients.
    pub(crate) async fn bind_all(config: &Config) -> Result<Vec<Self>, BindError> {
        let mut sockets = Vec::new();
        for &address in &config.listen {
            // `[::]` takes IPv4 too, unless an IPv4 address of its own would then collide with it.
            let only_v6 = config.listen.iter().any(|other| other.is_ipv4() && other.port() == address.port());
            sockets.push(Self::Tcp(bind_tcp(address, config.reuse_port, only_v6).await?));
        }
        if let Some(path) = unix_path(config) {
            let failed = |source| BindError { place: path.display().to_string(), source };
            sockets.push(retry_bind(|| bind_unix(&path, config)).await.map_err(failed)?);
        }
        Ok(sockets)
    }

    pub(super) async fn accept(&self) -> io::Result<(Stream, Peer)> {
        Ok(match self {
            Self::Tcp(listener) => {
                listener.accept().await.map(|(tcp, from)| (Stream::Tcp(tcp), Peer::Tcp(from)))?
            }
            Self::Unix(listener, _) => (Stream::Unix(listener.accept().await?.0), Peer::Unix),
        })
    }

    /// A connection that the kernel has already queued, which closing this socket would reset.
    pub(super) fn accept_queued(&self) -> Option<(Stream, Peer)> {
        let listener = match self {
            Self::Tcp(listener) => SockRef::from(listener),
            Self::Unix(listener, _) => SockRef::from(listener),
        };
        let (socket, from) = listener.accept().ok()?;
        socket.set_nonblocking(true).ok()?;
        Some(match from.as_socket() {
            Some(from) => (Stream::Tcp(TcpStream::from_std(socket.into()).ok()?), Peer::Tcp(from)),
            None => (Stream::Unix(UnixStream::from_std(socket.into()).ok()?), Peer::Unix),
        })
    }

    /// The address or path, for the log.
    pub(crate) fn place(&self) -> String {
        match self {
            Self::Tcp(listener) => {
                listener.local_addr().map(|address| address.to_string()).unwrap_or_default()
            }
            Self::Unix(_, file) => file.path.display().to_string(),
        }
    }
}

/// Where the Unix socket is, under the name that libpq looks for.
pub(crate) fn unix_path(config: &Config) -> Option<PathBuf> {
    let port = config.port();
    Some(config.unix_socket_dir.as_ref()?.join(format!(".s.PGSQL.{port}")))
}

pub(crate) async fn bind_tcp(
    address: SocketAddr,
    shared: bool,
    only_v6: bool,
) -> Result<TcpListener, BindError> {
    let bind = || {
        let socket = socket2::Socket::new(Domain::for_address(address), Type::STREAM, None)?;
        socket.set_reuse_address(true)?;
        socket.set_reuse_port(shared)?;
        if address.is_ipv6() {
            socket.set_only_v6(only_v6)?;
        }
        // Accepted sockets inherit these two.
        socket.set_tcp_nodelay(true)?;
        socket.set_tcp_keepalive(&KEEPALIVE)?;
        socket.set_nonblocking(true)?;
        socket.bind(&address.into())?;
        socket.listen(BACKLOG)?;
        TcpListener::from_std(socket.into())
    };
    retry_bind(bind).await.map_err(|source| BindError { place: address.to_string(), source })
}

async fn retry_bind<T>(bind: impl Fn() -> io::Result<T>) -> io::Result<T> {
    let deadline = Instant::now() + HANDOVER;
    loop {
        match bind() {
            Err(error) if error.kind() == ErrorKind::AddrInUse && Instant::now() < deadline => {
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
            outcome => return outcome,
        }
    }
}

/// Binds under another name and renames, so that clients never find the path missing or with the wrong mode.
fn bind_unix(path: &Path, config: &Config) -> io::Result<Socket> {
    if fs::symlink_metadata(path).is_ok_and(|existing| !existing.file_type().is_socket()) {
        return Err(io::Error::new(ErrorKind::AlreadyExists, "a file that is not a socket is in the way"));
    }
    // Checked here because the draft's name is shorter, and would pass where the real one is too long.
    SockAddr::unix(path)?;
    if !config.reuse_port && std::os::unix::net::UnixStream::connect(path).is_ok() {
        return Err(ErrorKind::AddrInUse.into());
    }
    let draft = path.with_file_name(format!(".{:08x}", rand::random::<u32>()));
    let listener = UnixListener::bind(&draft)?;
    let mut file = SocketFile { inode: fs::metadata(&draft)?.ino(), path: draft };
    fs::set_permissions(&file.path, Permissions::from_mode(config.unix_socket_mode))?;
    fs::rename(&file.path, path)?;
    file.path = path.to_owned();
    Ok(Socket::Unix(listener, file))
}

/// Removes a Unix socket's file on drop, unless a successor has replaced it.
pub(crate) struct SocketFile {
    path: PathBuf,
    inode: u64,
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        if fs::metadata(&self.path).is_ok_and(|file| file.ino() == self.inode) {
            let _ = fs::remove_file(&self.path);
        }
    }
}
