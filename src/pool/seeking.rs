//! Gets a server for a client that has a ticket but found none idle: a new one, or the next that falls idle.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep_until};

use super::connections::ServerId;
use super::dialling::{self, ConnectError, Dial, Opened, Urgency};
use super::now;
use super::principal::{Principal, PrincipalId};
use super::server::Server;
use super::server_login::ServerLogin;
use super::server_pool::{Pool, WaitReason};

const FIRST_RETRY: Duration = Duration::from_millis(25);
const LONGEST_RETRY: Duration = Duration::from_millis(500);
/// However short its `queue_timeout`, a client waits this long for a dial: just over the default `connect_timeout`.
const LONGEST_DIAL: Duration = Duration::from_secs(11);
/// How often it looks for a pause, or a replica that has gone down.
const TICK: Duration = Duration::from_millis(100);

/// Waits for PostgreSQL until `deadline`. `None` if a pause intervenes.
pub(super) async fn seek(
    pool: &Arc<Pool>,
    login: &Arc<ServerLogin>,
    principal: &Arc<Principal>,
    deadline: Instant,
) -> Result<Option<(ServerId, Box<Server>)>, ConnectError> {
    let _parked = pool.park(principal, WaitReason::Connecting);
    let mut login = login.clone();
    loop {
        // An open client goes on with the password that a newer one has brought. A new one must prove its own.
        let may_follow = principal.who != PrincipalId::Pooler;
        let successor = |login: &ServerLogin| may_follow.then(|| pool.lock().successor(login)).flatten();
        login = successor(&login).unwrap_or(login);
        match seek_as(pool, &login, principal, deadline).await {
            Err(ConnectError::Refused(_)) if successor(&login).is_some() => {}
            outcome => return outcome,
        }
    }
}

async fn seek_as(
    pool: &Arc<Pool>,
    login: &Arc<ServerLogin>,
    principal: &Arc<Principal>,
    deadline: Instant,
) -> Result<Option<(ServerId, Box<Server>)>, ConnectError> {
    let (_seeker, give_up_at) = (login.seekers.enter(), deadline.max(Instant::now() + LONGEST_DIAL));
    let (mut dial, mut retry_at, mut delay) = (None, Instant::now(), FIRST_RETRY);
    while !pool.controls.gate.is_closed() && !principal.gate.is_closed() {
        let changed = pool.changed.notified();
        let (idle, is_down) = {
            let mut inner = pool.lock();
            (inner.connections.take(now(), login, principal), inner.health.is_down())
        };
        if idle.is_some() {
            return Ok(idle);
        } else if is_down && pool.key.is_replica() || Instant::now() >= give_up_at {
            return Err(ConnectError::Transient);
        }
        let attempt = async {
            if dial.is_none() {
                if retry_at > Instant::now() {
                    sleep_until(retry_at).await;
                }
                dial = dialling::start(pool, login, principal, Urgency::ClientWaits)?;
            }
            finish(&mut dial).await
        };
        let outcome = tokio::select! {
            biased;
            () = changed => continue,
            outcome = attempt => outcome,
            () = tokio::time::sleep(TICK) => continue,
        };
        dial = None;
        match outcome {
            Ok(opened) => return Ok(opened.take()),
            Err(ConnectError::Transient) if !pool.key.is_replica() && Instant::now() < deadline => {}
            Err(error) => return Err(error),
        }
        (retry_at, delay) = (Instant::now() + delay, LONGEST_RETRY.min(delay * 2));
    }
    Ok(None)
}

async fn finish(dial: &mut Option<Dial>) -> Result<Opened, ConnectError> {
    match dial {
        Some(dial) => dial.await.unwrap_or(Err(ConnectError::Transient)),
        None => std::future::pending().await,
    }
}
