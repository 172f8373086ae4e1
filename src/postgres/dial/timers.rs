//! The TCP timers that end a connection whose peer has vanished.

use std::io;
use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};
use tokio::net::TcpStream;

use crate::config::TcpTimers;
use crate::postgres::net::set_user_timeout;

/// Together, 9 s.
const IDLE_SECONDS: u32 = 2;
const INTERVAL_SECONDS: u32 = 1;
const COUNT: u32 = 7;

/// For connections that hold no place in a pool, and whose long work should outlast a short outage: a minute.
///
/// They get no user timeout, which would also end a COPY that waits for a lock.
pub(super) fn patient(given: TcpTimers) -> TcpTimers {
    TcpTimers {
        keepalives: given.keepalives,
        idle_seconds: given.idle_seconds.or(Some(30)),
        interval_seconds: given.interval_seconds.or(Some(10)),
        count: given.count.or(Some(3)),
        user_timeout_millis: given.user_timeout_millis.or(Some(0)),
    }
}

/// The user timeout of a URL that names none. It takes the place of the count of keepalives, so it lasts as long.
pub(crate) fn default_user_timeout(timers: TcpTimers) -> Duration {
    let or = |given: Option<u32>, default| given.filter(|number| *number > 0).unwrap_or(default);
    let probing = or(timers.interval_seconds, INTERVAL_SECONDS) * or(timers.count, COUNT);
    Duration::from_secs((or(timers.idle_seconds, IDLE_SECONDS) + probing).min(24 * 3600).into())
}

pub(super) fn apply(socket: &TcpStream, timers: TcpTimers) -> io::Result<()> {
    let user_timeout = timers.user_timeout_millis.map(|millis| Duration::from_millis(millis.into()));
    set_user_timeout(socket, user_timeout.unwrap_or_else(|| default_user_timeout(timers)))?;
    if !timers.keepalives {
        return Ok(());
    }
    let mut keepalive = TcpKeepalive::new();
    if let seconds @ 1.. = timers.idle_seconds.unwrap_or(IDLE_SECONDS) {
        keepalive = keepalive.with_time(Duration::from_secs(seconds.into()));
    }
    if let seconds @ 1.. = timers.interval_seconds.unwrap_or(INTERVAL_SECONDS) {
        keepalive = keepalive.with_interval(Duration::from_secs(seconds.into()));
    }
    if let count @ 1.. = timers.count.unwrap_or(COUNT) {
        keepalive = keepalive.with_retries(count);
    }
    SockRef::from(socket).set_tcp_keepalive(&keepalive)
}
