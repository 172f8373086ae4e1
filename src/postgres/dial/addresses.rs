//! Finds a host's addresses, and tries them so that a dead one holds nobody up.

use std::collections::HashSet;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::sync::LazyLock;
use std::time::Duration;

use futures_util::stream::{FuturesUnordered, StreamExt};
use parking_lot::Mutex;
use tokio::time::timeout;

use super::DialError;
use crate::config::Host;

/// How long one address is tried alone, before the next is tried beside it.
const HEAD_START: Duration = Duration::from_millis(500);
const MAX_REMEMBERED: usize = 1024;

/// Addresses that another of the same name has beaten. They are tried last.
static PASSED_OVER: LazyLock<Mutex<HashSet<Address>>> = LazyLock::new(Mutex::default);

#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) enum Address {
    Unix(PathBuf),
    Tcp(SocketAddr),
}

impl Address {
    pub(crate) fn ip(&self) -> Option<IpAddr> {
        match self {
            Self::Unix(_) => None,
            Self::Tcp(address) => Some(address.ip()),
        }
    }
}

pub(crate) async fn resolve(host: &Host) -> io::Result<Vec<Address>> {
    Ok(match host {
        Host::Unix { dir, port } => vec![Address::Unix(dir.join(format!(".s.PGSQL.{port}")))],
        Host::Tcp { port, address: Some(ip), .. } => vec![Address::Tcp(SocketAddr::new(*ip, *port))],
        Host::Tcp { host, port, address: None } => {
            tokio::net::lookup_host((host.as_str(), *port)).await?.map(Address::Tcp).collect()
        }
    })
}

/// The outcome of the first attempt to succeed. Each starts when the one before has failed or had its head start.
pub(super) async fn race<T, F: Future<Output = Result<T, DialError>>>(
    mut addresses: Vec<Address>,
    attempt: impl Fn(Address) -> F,
) -> Result<T, DialError> {
    addresses.sort_by_cached_key(|address| PASSED_OVER.lock().contains(address));
    let (mut started, mut running, mut failure) = (0, FuturesUnordered::new(), None);
    loop {
        if let Some(address) = addresses.get(started) {
            let (index, attempt) = (started, attempt(address.clone()));
            running.push(async move { (index, attempt.await) });
            started += 1;
        }
        let patience = if started < addresses.len() { HEAD_START } else { Duration::MAX };
        match timeout(patience, running.next()).await {
            Ok(Some((index, Ok(value)))) => {
                note_winner(&addresses[..index], &addresses[index]);
                return Ok(value);
            }
            Ok(Some((_, Err(error)))) => failure = Some(error.or_clearer(failure)),
            Ok(None) => {
                return Err(failure.unwrap_or_else(|| io::Error::other("the host has no address").into()));
            }
            Err(_) => {}
        }
    }
}

fn note_winner(beaten: &[Address], winner: &Address) {
    let mut passed_over = PASSED_OVER.lock();
    if passed_over.len() >= MAX_REMEMBERED {
        passed_over.clear();
    }
    passed_over.extend(beaten.iter().cloned());
    passed_over.remove(winner);
}
