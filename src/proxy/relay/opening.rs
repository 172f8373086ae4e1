//! Gives a client that has logged in its route and its greeting, or the reason why it gets neither.

use std::sync::Arc;
use std::time::Instant;

use super::admission::{AdmitError, Waiter, wait};
use super::identity::{Destination, Identity};
use super::io::ClientIo;
use super::{CLOSE_TIMEOUT, Relay, Traffic};
use crate::pool::ClientSlot;
use crate::protocol::session::{End, Session};
use crate::protocol::wire::{PgError, Setting, Severity, Status, to_client};
use crate::proxy::handshake::{Admission, Login};
use crate::proxy::state::State;

/// What a client needs before it can be greeted.
struct Admitted {
    destination: Arc<Destination>,
    slot: ClientSlot,
    session: Session,
}

impl Admitted {
    async fn find(
        state: &Arc<State>,
        identity: &mut Identity,
        settings: Vec<Setting>,
    ) -> Result<Self, PgError> {
        // A held tenant's client is let in, with no version, so that its first transaction looks again.
        let resolved = identity.resolve(state, None);
        let destination = resolved.or_else(|_| identity.destination(state, identity.tenant.clone(), 0))?;
        destination.account.logged_in();
        let slot = destination.route.enter()?;
        let rules = identity.rules(&state.published.config(), &destination.route);
        let opening = state.greetings.open(&destination, &rules, settings).await?;
        let share = state.memory.share(identity.owner());
        let session = Session::new(rules, identity.binding(), opening.settings, opening.reported, &share);
        Ok(Self { destination, slot, session })
    }
}

impl Relay {
    /// `None` if the client left or was refused, in which case it has been told why.
    pub(crate) async fn open(state: Arc<State>, login: Login) -> Option<Box<Self>> {
        let registration = state.clients.register(&login);
        let Login { stream, mut pending, early, admission, .. } = login;
        let Admission { user, listed, database, tenant, settings, expires, claims, permit, .. } = admission;
        let mut identity = Identity { user, listed, database, tenant, expires, claims };
        let mut io = ClientIo::new(stream, registration);
        io.buffers.get().from_client.extend_from_slice(&early);
        let admitted = Admitted::find(&state, &mut identity, settings);
        let Admitted { destination, slot, session } =
            match wait(&mut io, Waiter::Login, Instant::now(), admitted).await {
                Ok(Ok(admitted)) => admitted,
                Ok(Err(refusal))
                | Err(AdmitError::Refused(refusal) | AdmitError::Closed(End::Fatal(refusal))) => {
                    let user = identity.user.name.as_str();
                    let tenant = identity.tenant.as_ref().map(|tenant| tenant.name.as_str());
                    tracing::warn!(user, tenant, cause = refusal.message, "login refused");
                    refusal.write(Severity::Fatal, &mut pending);
                    let _ = tokio::time::timeout(CLOSE_TIMEOUT, io.stream.send(&pending)).await;
                    return None;
                }
                Err(AdmitError::Closed(_)) => return None,
            };
        let out = &mut io.buffers.get().to_client;
        out.extend_from_slice(&pending);
        session.reported().announce_all(out);
        to_client::backend_key(out, io.registration.key());
        to_client::ready(out, Status::Idle);
        let mut relay = Box::new(Self {
            state,
            io,
            session,
            identity,
            destination,
            lease: None,
            listening: None,
            traffic: Traffic::default(),
            draining: false,
            _places: (slot, permit),
        });
        relay.publish_idle();
        Some(relay)
    }
}
