//! A logged-in client's task: it waits, gets a server, relays a transaction, and lets the server go.

mod admission;
mod buffers;
mod destinations;
mod greeting;
mod identity;
mod internal;
mod io;
mod listening;
mod long_texts;
mod memory;
mod opening;
mod stopwatch;
mod timeouts;
mod transaction;

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant, SystemTime};

use self::buffers::{HIGH_WATER, consume};
pub(crate) use self::destinations::Destinations;
pub(crate) use self::greeting::Greetings;
use self::identity::{Destination, Identity};
use self::io::{ClientIo, Event, ReadInterest};
use self::listening::Listening;
use super::clients::Signal;
use crate::pool::{ClientSlot, Lease};
use crate::protocol::session::{End, Link, Need, Session};
use crate::protocol::wire::{PgError, Severity, SqlState};
use crate::proxy::state::State;
use crate::util::Counted;

/// How long a client that is being closed has to take its last bytes.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

pub(crate) struct Relay {
    state: Arc<State>,
    io: ClientIo,
    session: Session,
    identity: Identity,
    destination: Arc<Destination>,
    /// The server of the transaction in progress, or one that is kept between transactions.
    lease: Option<Lease>,
    listening: Option<Box<Listening>>,
    traffic: Traffic,
    draining: bool,
    /// The client's places under the tenant's `max_clients` and the pooler's.
    _places: (ClientSlot, Option<Counted>),
}

/// Bytes from and to the client that have not been metered yet.
#[derive(Default)]
struct Traffic {
    bytes_in: u64,
    bytes_out: u64,
}

fn fatal(code: SqlState, message: &str) -> End {
    End::Fatal(PgError::new(code, message))
}

fn killed() -> End {
    fatal(SqlState::ADMIN_SHUTDOWN, "terminating connection due to administrator command")
}

fn shutting_down() -> End {
    fatal(SqlState::ADMIN_SHUTDOWN, "the pooler is shutting down")
}

fn server_lost() -> End {
    fatal(SqlState::CONNECTION_FAILURE, "the connection to the server was lost")
}

impl Relay {
    /// Serves a client to the end of its connection. Only what an idle client needs stays in this future.
    pub(crate) async fn run(mut self: Box<Self>) {
        let end = loop {
            let outcome = match self.await_work().await {
                Ok(need) => Box::pin(self.serve(need)).await,
                Err(end) => Err(end),
            };
            if let Err(end) = outcome {
                break end;
            }
        };
        Box::pin(self.close(end)).await;
    }

    /// Answers what needs no server, until something does.
    async fn await_work(&mut self) -> Result<Need, End> {
        let mut deadline = self.idle_deadline();
        loop {
            if self.listening.is_some() {
                Box::pin(self.deliver()).await?;
            }
            let need = self.plan().await?;
            self.charge_buffers();
            if self.session.end_turn() && need.is_none() {
                tokio::task::yield_now().await;
                continue;
            } else if let Some(need) = need {
                self.io.wake_at(None);
                return Ok(need);
            }
            if self.draining && !self.session.in_block() {
                return Err(shutting_down());
            }
            if let Some(refusal) = self.identity.expiry().filter(|_| !self.session.in_block()) {
                return Err(End::Fatal(refusal));
            }
            self.io.wake_at(deadline);
            let event =
                poll_fn(|cx| match self.io.poll(self.lease.as_deref_mut(), ReadInterest::Needed, cx) {
                    Poll::Pending => self.poll_notifications(cx).map(|()| None),
                    event => event.map(Some),
                });
            let Some(event) = event.await else { continue };
            match event {
                Event::Moved => deadline = self.idle_deadline(),
                Event::NeedsRoom => Box::pin(self.make_room(0)).await?,
                Event::Signal(Signal::Cancel) => self.io.registration.cancel_done(),
                Event::Signal(Signal::Drain) => self.draining = true,
                Event::Signal(Signal::Kill) => return Err(killed()),
                Event::Deadline => {
                    let idle = || {
                        PgError::new(
                            SqlState::IDLE_SESSION_TIMEOUT,
                            "terminating connection due to client_idle_timeout",
                        )
                    };
                    return Err(End::Fatal(self.identity.expiry().unwrap_or_else(idle)));
                }
                Event::ClientGone => {
                    self.io.finish_writes(&self.session, &self.destination.route, None, 0)?
                }
                Event::ServerGone => return Err(server_lost()),
            }
        }
    }

    async fn plan(&mut self) -> Result<Option<Need>, End> {
        let buffers = self.io.buffers.get();
        // A server that is kept may send a FATAL error.
        if let Some(lease) = self.lease.as_mut().filter(|_| !buffers.from_server.is_empty()) {
            let (schema, server) = (lease.schema(), &mut lease.session);
            let mut link =
                Link::new(&mut self.session, server, &mut buffers.to_client, &schema, &*self.destination);
            let used = link.server_data(&buffers.from_server)?;
            consume(&mut buffers.from_server, used);
        }
        if buffers.from_client.is_empty() || buffers.to_client.len() >= HIGH_WATER {
            return Ok(None);
        }
        let before = buffers.to_client.len();
        let (used, need) = if self.has_long_text() {
            let planning = self.off_worker(|session, _, buffers| {
                session.plan(&buffers.from_client, &mut |_| false, &mut buffers.to_client)
            });
            Box::pin(planning).await??
        } else {
            let mut may_choose = |id: &str| self.identity.tenant(&self.state, Some(id)).is_ok();
            let buffers = self.io.buffers.get();
            self.session.plan(&buffers.from_client, &mut may_choose, &mut buffers.to_client)?
        };
        let buffers = self.io.buffers.get();
        consume(&mut buffers.from_client, used);
        self.traffic.bytes_in += used as u64;
        self.traffic.bytes_out += (buffers.to_client.len() - before) as u64;
        // A client that never pauses is closed between two of its transactions too.
        Ok(need.filter(|_| !self.draining || self.session.in_block()))
    }

    fn idle_deadline(&self) -> Option<Instant> {
        // A second late, so that the wall clock agrees that the token has expired.
        let left = |expires: SystemTime| {
            expires.duration_since(SystemTime::now()).unwrap_or_default() + Duration::from_secs(1)
        };
        let limits =
            [self.state.published.load().config.client_idle_timeout, self.identity.expires.map(left)];
        Instant::checked_add(
            &limits.iter().any(Option::is_some).then(Instant::now)?,
            limits.into_iter().flatten().min()?,
        )
    }

    async fn close(self: Box<Self>, end: End) {
        let Self { mut io, mut session, identity, destination, lease, listening, _places: places, .. } =
            *self;
        drop(listening);
        let buffers = io.buffers.get();
        let (user, tenant, peer) =
            (identity.user.name.as_str(), &*destination.context.tenant, io.registration.peer());
        match &end {
            End::Fatal(refusal) | End::BadSetting(refusal) => {
                if refusal.code == SqlState::ADMIN_SHUTDOWN {
                    tracing::debug!(user, tenant, %peer, cause = refusal.message, "client closed");
                } else {
                    tracing::warn!(user, tenant, %peer, cause = refusal.message, "client closed");
                }
                if lease.as_ref().is_none_or(|lease| !lease.session.is_mid_reply()) {
                    refusal.write(Severity::Fatal, &mut buffers.to_client);
                }
            }
            End::ServerFatal => tracing::warn!(user, tenant, %peer, "client closed by its server"),
            End::Terminated => tracing::debug!(user, tenant, %peer, "client left"),
        }
        let is_quiet = buffers.from_server.is_empty() && end != End::ServerFatal;
        let unsent = buffers.to_client.split();
        let close_client = async move {
            drop(places);
            if !unsent.is_empty() {
                let _ = tokio::time::timeout(CLOSE_TIMEOUT, io.stream.send(&unsent)).await;
            }
            io.buffers.discard();
            drop(io);
        };
        let clean_up = async {
            let Some(mut lease) = lease else { return };
            let is_quiet = is_quiet && lease.session.unsent().is_empty() && !lease.is_given_up();
            match internal::run(&mut session, &mut lease, &*destination, |link| is_quiet && link.clean_up())
                .await
            {
                Ok(()) => lease.release(),
                Err(_) => lease.abandon().await,
            }
        };
        tokio::join!(close_client, clean_up);
    }
}
