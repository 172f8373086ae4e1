//! Gets a server for a transaction, or the reason why there is none.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Instant;

use super::buffers::{Buffers, consume};
use super::identity::{Destination, ResolveError};
use super::io::{ClientIo, Event, ReadInterest};
use super::transaction::Outcome;
use super::{Relay, fatal, killed, shutting_down};
use crate::catalog;
use crate::config::PoolMode;
use crate::config::tenancy::Tenant;
use crate::pool::{Lease, Route, Want};
use crate::protocol::session::{Binding, Checkout, Context, End, Need, Session};
use crate::protocol::statement::PinReason;
use crate::protocol::wire::{PgError, SqlState};
use crate::proxy::clients::{Activity, Signal};

/// How many servers may turn out unfit before a transaction is refused. After a restart, all idle ones are.
const MAX_ATTEMPTS: usize = 16;

/// Why a transaction did not get its server.
pub(super) enum AdmitError {
    Refused(PgError),
    Closed(End),
}

impl From<PgError> for AdmitError {
    fn from(refusal: PgError) -> Self {
        Self::Refused(refusal)
    }
}

/// Who waits.
pub(super) enum Waiter<'a> {
    /// A transaction, which may still run after a shutdown has begun or its client has gone.
    Transaction {
        session: &'a Session,
        route: &'a Route,
        draining: &'a mut bool,
    },
    Login,
}

fn cancelled() -> PgError {
    PgError::new(SqlState::QUERY_CANCELED, "canceling statement due to user request")
}

/// Waits for `future` while the client can still cancel, leave or be closed.
pub(super) async fn wait<T>(
    io: &mut ClientIo,
    mut waiter: Waiter<'_>,
    since: Instant,
    future: impl Future<Output = T>,
) -> Result<T, AdmitError> {
    let (mut future, mut announced) = (pin!(future), false);
    poll_fn(|cx| {
        if let Poll::Ready(value) = future.as_mut().poll(cx) {
            return Poll::Ready(Ok(value));
        }
        if !std::mem::replace(&mut announced, true) {
            io.registration.update(|live| live.activity = Activity::Waiting { since });
        }
        loop {
            match std::task::ready!(io.poll(None, ReadInterest::ReadAhead, cx)) {
                Event::Signal(Signal::Cancel) => {
                    io.registration.cancel_done();
                    return Poll::Ready(Err(cancelled().into()));
                }
                Event::Signal(Signal::Kill) => return Poll::Ready(Err(AdmitError::Closed(killed()))),
                Event::Signal(Signal::Drain) => match &mut waiter {
                    Waiter::Transaction { draining, .. } => **draining = true,
                    Waiter::Login => return Poll::Ready(Err(AdmitError::Closed(shutting_down()))),
                },
                Event::ClientGone => match &waiter {
                    Waiter::Transaction { session, route, .. } => {
                        io.finish_writes(session, route, None, 0).map_err(AdmitError::Closed)?
                    }
                    Waiter::Login => return Poll::Ready(Err(AdmitError::Closed(End::Terminated))),
                },
                Event::Moved | Event::Deadline | Event::NeedsRoom | Event::ServerGone => {}
            }
        }
    })
    .await
}

impl Relay {
    /// Runs or refuses the transaction that the client's next message starts.
    pub(super) async fn serve(&mut self, need: Need) -> Result<(), End> {
        let asked = Instant::now();
        if let Some(refusal) = self.identity.expiry().filter(|_| !self.session.in_block()) {
            return Err(End::Fatal(refusal));
        }
        for _ in 0..MAX_ATTEMPTS {
            match self.admit(&need, asked).await {
                Ok(None) => return Ok(()),
                Ok(Some(checkout)) => match self.relay(checkout, asked).await? {
                    Outcome::Done => return Ok(()),
                    Outcome::Unfit => {}
                    Outcome::Cancelled => return self.refuse(cancelled()).await,
                },
                // Only a new login can bring a password that works.
                Err(AdmitError::Refused(refusal))
                    if refusal.code == SqlState::CONNECTION_FAILURE
                        && self.destination.route.is_locked_out() =>
                {
                    return Err(End::Fatal(refusal));
                }
                Err(AdmitError::Refused(refusal)) => return self.refuse(refusal).await,
                Err(AdmitError::Closed(end)) => return Err(end),
            }
        }
        self.refuse(PgError::new(SqlState::CONNECTION_FAILURE, "no server connection could be prepared"))
            .await
    }

    async fn refuse(&mut self, refusal: PgError) -> Result<(), End> {
        let (user, tenant) = (self.identity.user.name.as_str(), &*self.destination.context.tenant);
        tracing::debug!(user, tenant, cause = refusal.message, "transaction refused");
        self.destination.account.refused();
        self.publish_idle();
        let refuse = move |session: &mut Session, buffers: &mut Buffers| {
            let used = session.refuse(&buffers.from_client, &refusal, &mut buffers.to_client)?;
            consume(&mut buffers.from_client, used);
            Ok(())
        };
        if self.has_long_text() {
            return Box::pin(self.off_worker(move |session, _, buffers| refuse(session, buffers))).await?;
        }
        refuse(&mut self.session, self.io.buffers.get())
    }

    /// Leaves a server in `self.lease`, charged to the transaction's tenant, unless none is needed after all.
    async fn admit(&mut self, need: &Need, asked: Instant) -> Result<Option<Checkout>, AdmitError> {
        let (id, binding) = (need.tenant.as_deref(), self.identity.binding());
        loop {
            let maintained = (binding == Binding::Free).then(|| self.identity.maintained(&self.state, id));
            let id = maintained.as_ref().map_or(id, |id| id.as_deref());
            if !self.destination.is_current(&self.state, binding, id) {
                self.reroute(id, asked).await?;
            }
            let buffers = self.io.buffers.get();
            if let Some(used) =
                self.session.show_limits(&buffers.from_client, &*self.destination, &mut buffers.to_client)
            {
                consume(&mut buffers.from_client, used);
                return Ok(None);
            }
            if let Some(tenant) = self.destination.tenant.as_ref().filter(|_| binding != Binding::Free) {
                catalog::check_quota(&self.state.catalog, tenant)?;
            }
            self.check_share()?;
            if self.lease.is_some() {
                return self.readmit(asked).await.map(|()| Some(Checkout::Kept));
            }
            let want = self.want(need);
            let checkout = self.destination.route.checkout(want);
            let lease = wait(
                &mut self.io,
                Waiter::Transaction {
                    session: &self.session,
                    route: &self.destination.route,
                    draining: &mut self.draining,
                },
                asked,
                checkout,
            )
            .await??;
            // The tenant may have been held or moved during the wait.
            let still_fits = self.destination.is_current(&self.state, binding, id)
                || self
                    .identity
                    .resolve(&self.state, id)
                    .is_ok_and(|destination| lease.suits(&destination.route));
            if !still_fits {
                lease.release();
            } else if lease.session.may_serve(&self.destination.context) {
                self.lease = Some(lease);
                return Ok(Some(Checkout::Fresh));
            }
            // A server that may not serve this tenant has been closed by now.
            self.destination.route.refund();
        }
    }

    fn want(&mut self, need: &Need) -> Want {
        let (route, input) = (&self.destination.route, &self.io.buffers.get().from_client);
        Want {
            read_only: need.read_only
                && route.has_replicas()
                && !self.session.needs_primary(input, &route.schema()),
            is_brief: need.is_brief && self.destination.pool_mode == PoolMode::Transaction,
        }
    }

    async fn reroute(&mut self, id: Option<&str>, asked: Instant) -> Result<(), AdmitError> {
        let mut may_be_new = id.is_some();
        loop {
            let seen = self.state.published.version();
            match self.identity.resolve(&self.state, id) {
                Ok(destination) => {
                    if destination.version != self.destination.version {
                        self.session.rules =
                            self.identity.rules(&self.state.published.config(), &destination.route);
                    }
                    self.leave_foreign_connection(&destination.context);
                    self.check_kept_rows(&destination.context)?;
                    self.set_destination(destination);
                    return Ok(());
                }
                Err(ResolveError::Held(tenant)) => Box::pin(self.await_release(&tenant, seen, asked)).await?,
                Err(ResolveError::Refused(refusal)) if std::mem::take(&mut may_be_new) => {
                    let outcome = Box::pin(self.await_catalog(id, asked)).await?;
                    outcome.map_err(|cause| refusal.with_detail(format!("It may be new, but {cause}.")))?;
                }
                Err(ResolveError::Refused(refusal)) => return Err(refusal.into()),
                Err(ResolveError::Lapsed(refusal)) => return Err(AdmitError::Closed(End::Fatal(refusal))),
            }
        }
    }

    async fn await_catalog(
        &mut self,
        id: Option<&str>,
        asked: Instant,
    ) -> Result<Result<(), catalog::Unavailable>, AdmitError> {
        let (session, route, draining) = (&self.session, &self.destination.route, &mut self.draining);
        let waiter = Waiter::Transaction { session, route, draining };
        wait(&mut self.io, waiter, asked, self.identity.look_up(&self.state, id)).await
    }

    /// Changes the destination, and shows the console its tenant.
    pub(super) fn set_destination(&mut self, destination: Arc<Destination>) {
        let tenant = destination.tenant.as_ref().map(|tenant| tenant.name.clone());
        self.io.registration.update(|live| live.tenant = tenant);
        self.destination = destination;
    }

    /// Waits while a tenant is being moved, however long that takes; the client can cancel.
    async fn await_release(&mut self, tenant: &Tenant, seen: u64, asked: Instant) -> Result<(), AdmitError> {
        // A move waits for every server of its tenant.
        if self.lease.is_some() && *self.destination.context.tenant == *tenant.name {
            let message = "the tenant is being moved, and this session cannot follow it";
            return Err(AdmitError::Closed(fatal(SqlState::ADMIN_SHUTDOWN, message)));
        }
        wait(
            &mut self.io,
            Waiter::Transaction {
                session: &self.session,
                route: &self.destination.route,
                draining: &mut self.draining,
            },
            asked,
            self.state.published.changed(seen),
        )
        .await
    }

    /// Closes a server that is kept for nothing but another tenant's dblink connection.
    fn leave_foreign_connection(&mut self, next: &Context) {
        let is_anothers = |lease: &mut Lease| !next.id.is_empty() && !lease.session.may_serve(next);
        if self.session.pin() == Some(PinReason::ForeignConnection)
            && self.lease.take_if(is_anothers).is_some()
        {
            self.session.unpin();
        }
    }

    /// A service login must not carry one tenant's rows into another's transaction.
    pub(super) fn check_kept_rows(&self, next: &Context) -> Result<(), PgError> {
        let has_rows = |pin: &PinReason| pin.may_hold_rows() && self.session.ran_as_other_than(&next.id);
        let what = match (self.session.pin().filter(has_rows), &self.lease) {
            (Some(pin), _) => pin.describe(),
            (_, Some(lease)) if !next.id.is_empty() && !lease.session.may_serve(next) => {
                "foreign connection or interpreter"
            }
            _ => return Ok(()),
        };
        let message = format!("cannot change tenant while the session has a {what} of another");
        Err(PgError::new(SqlState::INSUFFICIENT_PRIVILEGE, message))
    }

    /// Admits another transaction on the server that the client has kept.
    async fn readmit(&mut self, asked: Instant) -> Result<(), AdmitError> {
        let (route, Some(lease)) = (&self.destination.route, &mut self.lease) else { return Ok(()) };
        if !lease.suits(route) && self.identity.binding() != Binding::Service {
            return Err(AdmitError::Closed(fatal(
                SqlState::ADMIN_SHUTDOWN,
                "the server has changed, and this session cannot follow",
            )));
        }
        if lease.session.tenant() != Some(&self.destination.context.tenant) {
            return Ok(lease.transfer(route)?);
        }
        Ok(wait(
            &mut self.io,
            Waiter::Transaction {
                session: &self.session,
                route: &self.destination.route,
                draining: &mut self.draining,
            },
            asked,
            route.readmit(),
        )
        .await??)
    }
}
