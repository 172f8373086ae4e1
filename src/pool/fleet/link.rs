//! The connection to Redis: one server, or the node of a cluster that has the fleet's keys.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use redis::aio::MultiplexedConnection;
use redis::{
    AsyncConnectionConfig, ConnectionAddr, ErrorKind, FromRedisValue, RedisConnectionInfo, RedisError,
    ScriptInvocation, ServerErrorKind, Value,
};
use rustls::pki_types::ServerName;
use rustls::sign::SingleCertAndKey;
use rustls::{ClientConfig, RootCertStore};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, UnixStream};
use tokio::task::JoinSet;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use crate::config::{Redis, RedisTls};
use crate::postgres::net::tls;

const MAX_REDIRECTS: usize = 5;
/// How many of a cluster's nodes are remembered, to ask when the one in use fails.
const MAX_NODES: usize = 16;

#[derive(Debug, thiserror::Error)]
pub(super) enum LinkError {
    #[error(transparent)]
    Redis(#[from] RedisError),
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    File(#[from] tls::FileError),
    #[error(transparent)]
    Tls(#[from] rustls::Error),
    #[error("the cluster redirected {MAX_REDIRECTS} times in a row")]
    Redirects,
}

#[derive(Clone, PartialEq)]
struct Node {
    host: String,
    port: u16,
}

pub(super) struct Link {
    redis: Redis,
    connection: Option<Connection>,
    /// Whether Redis has turned out to be a cluster.
    clustered: bool,
    /// Where to connect, the next try first. `None` is the configured address.
    nodes: VecDeque<Option<Node>>,
}

struct Connection {
    requests: MultiplexedConnection,
    /// Ends on drop, even if Redis owes an answer.
    _driver: JoinSet<()>,
    has_listed_nodes: bool,
}

impl Link {
    pub(super) fn new(redis: Redis) -> Self {
        Self { redis, connection: None, clustered: false, nodes: [None].into() }
    }

    /// Runs the script that `call` makes for a prefix of its keys.
    pub(super) async fn run<T: FromRedisValue>(
        &mut self,
        call: impl Fn(&str) -> ScriptInvocation<'static>,
    ) -> Result<T, LinkError> {
        for _ in 0..MAX_REDIRECTS {
            // A script's keys must share a slot, and a cluster hashes only what stands in braces.
            let prefix = &self.redis.prefix;
            let call = if self.clustered { call(&format!("{{{prefix}:}}")) } else { call(prefix) };
            let connection = match self.connection.take() {
                Some(connection) => connection,
                None => self.connect().await?,
            };
            let error = match call.invoke_async(&mut self.connection.insert(connection).requests).await {
                Ok(answer) => {
                    self.list_nodes().await;
                    return Ok(answer);
                }
                Err(error) => error,
            };
            match (error.kind(), error.redirect_node().and_then(|(address, _)| node_at(address))) {
                (ErrorKind::Server(ServerErrorKind::CrossSlot), _) if !self.clustered => {}
                (ErrorKind::Server(ServerErrorKind::Moved), Some(node)) => {
                    self.nodes.retain(|other| other.as_ref() != Some(&node));
                    self.nodes.push_front(Some(node));
                    self.connection = None;
                }
                _ => return Err(error.into()),
            }
            self.clustered = true;
        }
        Err(LinkError::Redirects)
    }

    /// Drops a connection that has failed. In a cluster, the next goes to another node.
    pub(super) fn give_up(&mut self) {
        self.connection = None;
        self.nodes.rotate_left(1);
    }

    /// Learns the other nodes of a cluster, once for each connection. A user who may not ask does without.
    async fn list_nodes(&mut self) {
        let Some(connection) = self.connection.as_mut().filter(|_| self.clustered) else { return };
        if std::mem::replace(&mut connection.has_listed_nodes, true) {
            return;
        }
        let ranges = redis::cmd("CLUSTER").arg("SLOTS").query_async(&mut connection.requests).await;
        let ranges: Vec<Vec<Value>> = ranges.unwrap_or_default();
        self.nodes.truncate(1);
        // Each range has its first and last slot, and then its nodes.
        let listed = ranges.iter().flat_map(|range| range.iter().skip(2)).filter_map(listed_node);
        for node in std::iter::once(None).chain(listed.map(Some)) {
            if self.nodes.len() < MAX_NODES && !self.nodes.contains(&node) {
                self.nodes.push_back(node);
            }
        }
    }

    async fn connect(&self) -> Result<Connection, LinkError> {
        let info = self.redis.connection_info()?;
        let login = info.redis_settings();
        let (configured, port) = match info.addr() {
            ConnectionAddr::Tcp(host, port) => (host.as_str(), *port),
            ConnectionAddr::Unix(path) => return log_in(login, UnixStream::connect(path).await?).await,
            _ => return Err(io::Error::from(io::ErrorKind::Unsupported).into()),
        };
        let (host, port) = match self.nodes.front().and_then(Option::as_ref) {
            // A cluster behind a balancer leaves the host out.
            Some(node) if node.host.is_empty() => (configured, node.port),
            Some(node) => (node.host.as_str(), node.port),
            None => (configured, port),
        };
        let Some(files) = &self.redis.tls else { return log_in(login, dial(host, port).await?).await };
        let connector = connector(files)?;
        let stream = match dial_tls(&connector, host, port, host).await {
            // Hosted clusters name their nodes by address, and give them the certificate of the cluster's name.
            Err(error) if error.kind() == io::ErrorKind::InvalidData && host != configured => {
                dial_tls(&connector, host, port, configured).await?
            }
            stream => stream?,
        };
        log_in(login, stream).await
    }
}

fn node_at(address: &str) -> Option<Node> {
    let (host, port) = address.rsplit_once(':')?;
    Some(Node { host: host.trim_matches(['[', ']']).to_owned(), port: port.parse().ok()? })
}

fn listed_node(node: &Value) -> Option<Node> {
    let [host, Value::Int(port), ..] = node.as_sequence()? else { return None };
    let host = String::from_redis_value_ref(host).unwrap_or_default();
    Some(Node { host, port: u16::try_from(*port).ok()? })
}

async fn dial(host: &str, port: u16) -> io::Result<TcpStream> {
    let stream = TcpStream::connect((host, port)).await?;
    stream.set_nodelay(true)?;
    Ok(stream)
}

async fn dial_tls(
    connector: &TlsConnector,
    host: &str,
    port: u16,
    name: &str,
) -> io::Result<TlsStream<TcpStream>> {
    let name = ServerName::try_from(name.to_owned()).map_err(io::Error::other)?;
    connector.connect(name, dial(host, port).await?).await
}

/// Reads the files anew, so that a renewed certificate serves from the next connection on.
fn connector(files: &RedisTls) -> Result<TlsConnector, LinkError> {
    let mut roots = RootCertStore::empty();
    match &files.ca {
        Some(path) => roots = tls::trust(path, &tls::read_certificates(path)?)?,
        None => _ = roots.add_parsable_certificates(tls::system_certificates().iter().cloned()),
    }
    let builder = ClientConfig::builder_with_provider(tls::provider())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots);
    let config = match &files.identity {
        Some((cert, key)) => builder
            .with_client_cert_resolver(Arc::new(SingleCertAndKey::from(tls::read_identity(cert, key)?))),
        None => builder.with_no_client_auth(),
    };
    Ok(Arc::new(config).into())
}

async fn log_in(
    login: &RedisConnectionInfo,
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
) -> Result<Connection, LinkError> {
    // The round has a timeout of its own, which follows the lease.
    let config = AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
    let (requests, driver) = MultiplexedConnection::new_with_config(login, stream, config).await?;
    let mut task = JoinSet::new();
    task.spawn(driver);
    Ok(Connection { requests, _driver: task, has_listed_nodes: false })
}
