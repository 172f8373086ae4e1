//! Relays one transaction between a client and the server that it was given.

use std::future::poll_fn;
use std::task::Poll;
use std::time::Instant;

use futures_util::future::BoxFuture;

use super::buffers::{Buffers, HIGH_WATER, consume, free_if_over};
use super::identity::ResolveError;
use super::io::{Event, ReadInterest};
use super::stopwatch::Stopwatch;
use super::timeouts::{Clocks, Expiry};
use super::{Relay, Traffic, killed, server_lost};
use crate::config::PoolMode;
use crate::pool::metering::Totals;
use crate::pool::{Lease, Server};
use crate::protocol::model::Snapshot;
use crate::protocol::seal::Sealer;
use crate::protocol::session::{Checkout, Context, End, LimitsSource, Link, Progress, ServerState, Session};
use crate::protocol::statement::{self, PinReason};
use crate::protocol::wire::{PgError, SqlState};
use crate::proxy::clients::{Activity, Signal};

pub(super) enum Outcome {
    Done,
    /// The server was closed before anything of the client's ran.
    Unfit,
    /// The same, because the client cancelled.
    Cancelled,
}

/// What the relay keeps for the length of one transaction.
struct InFlight {
    /// How much of the client's buffer the session has taken, and may want again.
    taken: usize,
    clocks: Clocks,
    stopwatch: Stopwatch,
    /// A cancel on its way to the server, which tells whether it arrived.
    cancel: Option<BoxFuture<'static, bool>>,
    cancelled: bool,
    /// The version of the configuration that the tenant was last checked against.
    checked: u64,
}

fn sealing<'a>(sealer: &'a Option<Sealer>, context: &'a Context) -> impl FnOnce(&mut String) + 'a {
    move |seal| sealer.iter().for_each(|sealer| sealer.write(&context.id, context.claims.as_deref(), seal))
}

/// Gives the session the server's bytes, and the client's from `from` on. Returns how many of those it took.
fn exchange(
    session: &mut Session,
    server: &mut ServerState,
    buffers: &mut Buffers,
    (schema, limits): (&Snapshot, &dyn LimitsSource),
    from: Option<usize>,
) -> Result<usize, End> {
    if !buffers.from_server.is_empty() {
        let used = Link::new(session, server, &mut buffers.to_client, schema, limits)
            .server_data(&buffers.from_server)?;
        consume(&mut buffers.from_server, used);
    }
    let has_room = server.unsent().len() < HIGH_WATER && buffers.to_client.len() < HIGH_WATER;
    let Some(from) = from.filter(|_| has_room) else { return Ok(0) };
    Link::new(session, server, &mut buffers.to_client, schema, limits)
        .client_data(&buffers.from_client[from..])
}

impl Relay {
    /// Calls `act` with the session joined to its server, the server's sealer, and the client's input.
    fn link<T>(&mut self, act: impl FnOnce(&mut Link<'_>, &Option<Sealer>, &[u8]) -> T) -> Result<T, End> {
        let lease = self.lease.as_mut().ok_or_else(server_lost)?;
        let schema = lease.schema();
        let Server { session: server, seal, .. } = &mut **lease;
        let buffers = self.io.buffers.get();
        Ok(act(
            &mut Link::new(&mut self.session, server, &mut buffers.to_client, &schema, &*self.destination),
            seal,
            &buffers.from_client,
        ))
    }

    fn server(&mut self) -> Result<&mut Server, End> {
        self.lease.as_deref_mut().ok_or_else(server_lost)
    }

    pub(super) async fn relay(&mut self, checkout: Checkout, asked: Instant) -> Result<Outcome, End> {
        let (began, context) = (Instant::now(), self.destination.context.clone());
        let pid = self.server()?.pid;
        self.io.registration.update(|live| {
            (live.activity, live.last_request) = (Activity::Active { pid, since: began }, asked)
        });
        let taken = self
            .link(|link, sealer, input| link.attach(&context, checkout, input, sealing(sealer, &context)))?;
        let mut flight = InFlight {
            taken,
            clocks: Clocks::new(began),
            stopwatch: Stopwatch::default(),
            cancel: None,
            cancelled: false,
            checked: self.destination.version,
        };
        let ended = self.pump(&mut flight).await;
        self.io.wake_at(None);
        self.stop_watch(&mut flight.stopwatch);
        self.meter(asked, began);
        // A cancel that is still on its way must not meet the server's next client.
        if flight.cancel.is_some() && ended.is_err() {
            self.server()?.session.close_after_use();
        }
        ended?;
        let server = &self.lease.as_ref().ok_or_else(server_lost)?.session;
        let (unfit, must_close) = (server.progress() == Progress::Retry, server.must_close());
        if server.is_replica() && self.session.pin().is_some() {
            let message =
                "code has taken a lock or left session state on a replica, which cannot hold for the primary";
            return Err(End::Fatal(PgError::new(SqlState::FEATURE_NOT_SUPPORTED, message)));
        }
        let server = &mut self.server()?.session;
        let has_unsent = !server.unsent().is_empty();
        if !has_unsent {
            free_if_over(server.unsent(), HIGH_WATER);
        }
        let rereading = self.lease.as_ref().and_then(Lease::schema_refresh);
        let buffers = self.io.buffers.get();
        let keeps = self.session.pin().is_some() || self.destination.pool_mode == PoolMode::Session;
        let has_unread = !buffers.from_server.is_empty() || has_unsent;
        if must_close && self.session.pin().is_some() {
            return Err(server_lost());
        } else if must_close || !keeps && has_unread {
            buffers.from_server.clear();
            tracing::debug!(pid, tenant = &*context.tenant, "server discarded");
            self.lease = None;
        } else if !keeps && let Some(lease) = self.lease.take() {
            lease.release();
        }
        self.publish_idle();
        // The client's ReadyForQuery is still in its buffer.
        if let Some(rereading) = rereading {
            rereading.await;
        }
        if self.session.channels().is_some() && !unfit {
            Box::pin(self.follow_channels()).await?;
        }
        Ok(match (unfit, flight.cancelled) {
            (false, _) => Outcome::Done,
            (true, false) => Outcome::Unfit,
            (true, true) => Outcome::Cancelled,
        })
    }

    /// Shows the console what the client does between transactions.
    pub(super) fn publish_idle(&mut self) {
        let reason = self.session.pin().map_or("session pooling", PinReason::describe);
        let activity =
            self.lease.as_ref().map_or(Activity::Idle, |lease| Activity::Pinned { pid: lease.pid, reason });
        self.io.registration.update(|live| {
            live.activity = activity;
            live.reported.clone_from(self.session.reported());
        });
    }

    async fn pump(&mut self, flight: &mut InFlight) -> Result<(), End> {
        loop {
            self.recheck_tenant(flight)?;
            self.exchange(flight).await?;
            self.time_statements(&mut flight.stopwatch);
            if self.session.end_turn() {
                tokio::task::yield_now().await;
                continue;
            }
            let Some(lease) = &mut self.lease else { return Err(server_lost()) };
            let server = &lease.session;
            match server.progress() {
                Progress::Wants(id) => {
                    let id = id.to_owned();
                    // If the catalog is down, the tenant is refused as unknown.
                    let _ = Box::pin(self.identity.look_up(&self.state, Some(&id))).await;
                    self.switch_tenant(&id)?;
                    continue;
                }
                Progress::Done | Progress::Retry if flight.cancel.is_none() => return Ok(()),
                _ => {}
            }
            let ended = self.session.tally.statements + self.session.tally.errors;
            self.io.wake_at(flight.clocks.deadline(server, ended, self.destination.route.terms()));
            let interest = if server.takes_input() && flight.cancel.is_none() {
                ReadInterest::Needed
            } else {
                ReadInterest::ReadAhead
            };
            let event = poll_fn(|cx| {
                if let Some(Poll::Ready(arrived)) =
                    flight.cancel.as_mut().map(|cancel| cancel.as_mut().poll(cx))
                {
                    flight.cancel = None;
                    self.io.registration.cancel_done();
                    if !arrived {
                        lease.session.close_after_use();
                    }
                    return Poll::Ready(Event::Moved);
                }
                self.io.poll(Some(lease), interest, cx)
            });
            match event.await {
                Event::Moved => {}
                Event::NeedsRoom => Box::pin(self.make_room(flight.taken)).await?,
                Event::Signal(Signal::Cancel) => self.cancel(flight)?,
                Event::Signal(Signal::Drain) => self.draining = true,
                Event::Signal(Signal::Kill) => return Err(killed()),
                Event::Deadline => self.time_out(flight)?,
                Event::ClientGone => {
                    let server = self.lease.as_ref().map(|lease| &lease.session);
                    self.io.finish_writes(&self.session, &self.destination.route, server, flight.taken)?
                }
                Event::ServerGone => return Err(server_lost()),
            }
        }
    }

    /// Gives the session what has arrived from either side.
    async fn exchange(&mut self, flight: &mut InFlight) -> Result<(), End> {
        // A cancel is meant for the statement before, so no new one is sent beside it.
        let from = flight.cancel.is_none().then_some(flight.taken);
        let schema = self.lease.as_ref().ok_or_else(server_lost)?.schema();
        let unsent = self.io.buffers.get().to_client.len();
        flight.taken += if self.has_long_text() {
            let limits = self.destination.limits();
            let work = self.off_worker(move |session, server, buffers| {
                exchange(session, server, buffers, (&schema, &limits), from)
            });
            Box::pin(work).await??
        } else {
            let server = &mut self.lease.as_mut().ok_or_else(server_lost)?.session;
            exchange(&mut self.session, server, self.io.buffers.get(), (&schema, &*self.destination), from)?
        };
        let may_retry = self.server()?.session.may_retry();
        let buffers = self.io.buffers.get();
        self.traffic.bytes_out += (buffers.to_client.len() - unsent) as u64;
        if !may_retry {
            self.traffic.bytes_in += flight.taken as u64;
            consume(&mut buffers.from_client, std::mem::take(&mut flight.taken));
        }
        Ok(())
    }

    fn cancel(&mut self, flight: &mut InFlight) -> Result<(), End> {
        let server = self.server()?;
        if flight.cancel.is_none() && server.session.can_cancel() {
            let canceller = server.canceller.clone();
            flight.cancel = Some(Box::pin(async move { canceller.cancel().await.is_ok() }));
            flight.cancelled = true;
        } else if flight.cancel.is_none() {
            self.io.registration.cancel_done();
        }
        Ok(())
    }

    fn time_out(&mut self, flight: &mut InFlight) -> Result<(), End> {
        match flight.clocks.expire() {
            Some(Expiry::SyncUnseen) if self.server()?.session.is_prepare_only() => {
                self.link(|link, _, _| link.sync_unseen())
            }
            Some(Expiry::Cancel(reason)) => {
                self.server()?.session.explain_cancel(reason);
                self.cancel(flight)
            }
            Some(Expiry::Close(refusal)) => Err(End::Fatal(refusal)),
            _ => Ok(()),
        }
    }

    /// Fails an open transaction whose tenant has been suspended or taken from the user.
    fn recheck_tenant(&mut self, flight: &mut InFlight) -> Result<(), End> {
        let version = self.state.published.version();
        if flight.checked >= version || !self.session.in_block() {
            return Ok(());
        }
        flight.checked = version;
        let id = Some(&*self.destination.context.id).filter(|id| !id.is_empty());
        match self.identity.tenant(&self.state, id) {
            Err(ResolveError::Refused(refusal)) => self.link(|link, _, _| link.revoke(refusal)),
            Err(ResolveError::Lapsed(refusal)) => Err(End::Fatal(refusal)),
            _ => Ok(()),
        }
    }

    /// Charges a running transaction to the tenant that it has just chosen, or refuses the choice.
    fn switch_tenant(&mut self, id: &str) -> Result<(), End> {
        let switched = match self.identity.resolve(&self.state, Some(id)) {
            Ok(destination) => self.check_kept_rows(&destination.context).and_then(|()| {
                let transferred = self.lease.as_mut().map(|lease| lease.transfer(&destination.route));
                transferred.transpose().map(|_| destination)
            }),
            Err(ResolveError::Held(tenant)) => {
                let message = format!("tenant \"{}\" is being moved", tenant.name);
                let hint = "Choose the tenant in the first statement of the transaction, which then waits.";
                Err(PgError::new(SqlState::TOO_MANY_CONNECTIONS, message).with_hint(hint))
            }
            Err(ResolveError::Refused(refusal)) => Err(refusal),
            Err(ResolveError::Lapsed(refusal)) => return Err(End::Fatal(refusal)),
        };
        match switched {
            Ok(destination) => {
                let context = destination.context.clone();
                self.set_destination(destination);
                self.link(|link, sealer, _| link.retarget(&context, sealing(sealer, &context)))
            }
            Err(refusal) => self.link(|link, _, _| link.refuse_next(refusal)),
        }
    }

    fn meter(&mut self, asked: Instant, began: Instant) {
        let (now, tally) = (Instant::now(), std::mem::take(&mut self.session.tally));
        let Some(server) = self.lease.as_ref().map(|lease| &lease.session) else { return };
        let Traffic { bytes_in, bytes_out } = std::mem::take(&mut self.traffic);
        let (server_time, ran) = (now - began, server.has_run() && server.progress() != Progress::Retry);
        if !ran && tally.errors == 0 {
            self.destination.route.refund();
        }
        self.destination.route.charge(&self.destination.account, server.further_transactions());
        self.destination.account.record(Totals {
            transactions: u64::from(ran),
            statements: tally.statements,
            rows: tally.rows,
            bytes_in,
            bytes_out,
            errors: tally.errors,
            server_time,
            wait_time: began - asked,
            refusals: 0,
        });
        if self.session.rules.keep_text
            && ran
            && self.state.published.load().config.slow_query.is_some_and(|limit| server_time >= limit)
        {
            tracing::warn!(
                user = self.identity.user.name.as_str(),
                tenant = &*self.destination.context.tenant,
                duration_ms = server_time.as_millis() as u64,
                statement = statement::redact(server.latest_text(), self.session.dialect()),
                "slow query"
            );
        }
    }
}
