//! Charges a client's buffers to its tenant's share of memory, and has it wait or refuses it when that is used up.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Relay;
use super::admission::{AdmitError, Waiter, wait};
use super::buffers::{COPIES, FREE, HIGH_WATER};
use super::identity::Identity;
use crate::protocol::session::{Awaited, Binding, End, out_of_memory};
use crate::protocol::wire::PgError;
use crate::util::memory::{Owner, Share};

const FIRST_RETRY: Duration = Duration::from_millis(5);
const LONGEST_RETRY: Duration = Duration::from_millis(250);

impl Identity {
    /// Who pays for what the client keeps between transactions.
    pub(super) fn owner(&self) -> Owner {
        match self.tenant.as_ref().filter(|_| self.binding() == Binding::Fixed) {
            Some(tenant) => Owner::Tenant(tenant.id.as_str().into()),
            None => Owner::User(self.user.name.as_str().into()),
        }
    }
}

impl Relay {
    /// A service login's input counts against the tenant that it is for, where that is known.
    fn share(&mut self, taken: usize, awaited: Option<Awaited>) -> Arc<Share> {
        let input = &self.io.buffers.get().from_client[taken..];
        let in_text = awaited.filter(|_| self.identity.binding() == Binding::Service);
        let in_text = in_text.and_then(|awaited| self.session.awaited_choice(input, awaited));
        let in_text = in_text.filter(|id| self.identity.tenant(&self.state, Some(id)).is_ok());
        let running = Some(&*self.destination.context.id).filter(|id| !id.is_empty() && self.lease.is_some());
        self.session
            .share()
            .or_tenants(running.or(in_text.as_deref()).or(self.session.next_tenant()).unwrap_or(""))
    }

    /// Makes room for the rest of a message, or has the session refuse it. The first `taken` bytes of the input are
    /// with the server already. A client that holds a server cannot wait, since those ahead of it may wait for that.
    pub(super) async fn make_room(&mut self, taken: usize) -> Result<(), End> {
        let input = &self.io.buffers.get().from_client;
        let (arrived, awaited) = (input.len(), self.session.awaited(&input[taken..]));
        let size = awaited.map_or(0, |awaited| taken + awaited.end).max(arrived) + FREE;
        let (share, since, mut delay) = (self.share(taken, awaited), Instant::now(), FIRST_RETRY);
        let can_refuse = awaited.filter(|awaited| self.lease.is_none() || awaited.length > HIGH_WATER);
        while let Some(awaited) =
            can_refuse.filter(|_| !share.has_room((COPIES * size).saturating_sub(self.io.charged())))
        {
            let can_wait = self.lease.is_none() && COPIES * size <= share.limit();
            let refusal = if can_wait && since.elapsed() < self.destination.route.terms().queue_timeout {
                let (session, route, draining) = (&self.session, &self.destination.route, &mut self.draining);
                match wait(
                    &mut self.io,
                    Waiter::Transaction { session, route, draining },
                    since,
                    tokio::time::sleep(delay),
                )
                .await
                {
                    Ok(()) => None,
                    Err(AdmitError::Refused(cancelled)) => Some(cancelled),
                    Err(AdmitError::Closed(end)) => return Err(end),
                }
            } else {
                let what = format!("a message of {} bytes", awaited.length);
                Some(
                    out_of_memory(&share, &what)
                        .with_hint("Send fewer long statements at once, or use COPY."),
                )
            };
            if let Some(refusal) = refusal {
                self.destination.account.refused();
                self.session.refuse_unread(awaited, refusal);
                return Ok(());
            }
            delay = (2 * delay).min(LONGEST_RETRY);
        }
        self.io.allow_input(size, &share);
        Ok(())
    }

    /// Counts what a client that has no server has left unread, or has sent ahead.
    pub(super) fn charge_buffers(&mut self) {
        if self.io.has_uncharged() {
            let share = self.destination_share();
            self.io.charge_held(&share);
        }
    }

    fn destination_share(&self) -> Arc<Share> {
        self.session.share().or_tenants(&self.destination.context.id)
    }

    /// Refuses the transactions of a tenant whose clients have more replies unread than its share.
    pub(super) fn check_share(&self) -> Result<(), PgError> {
        let share = self.state.memory.may_be_overdrawn().then(|| self.destination_share());
        match share.filter(|share| share.is_overdrawn()) {
            Some(share) => {
                Err(out_of_memory(&share, "more replies").with_hint("Read the replies that are waiting."))
            }
            None => Ok(()),
        }
    }
}
