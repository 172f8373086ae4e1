//! Keeps a client's subscription in step with its channels and its tenant, and gives it its notifications.

use std::task::{Context, Poll};

use bytes::BytesMut;

use super::buffers::HIGH_WATER;
use super::identity::{Destination, Identity, ResolveError};
use super::{Relay, fatal};
use crate::config::tenancy::Access;
use crate::pool::{Audience, Route, Subscription};
use crate::protocol::sender::Sender;
use crate::protocol::session::{Binding, ChannelChange, End};
use crate::protocol::wire::{PgError, Severity, SqlState, Status, to_client};

pub(super) struct Listening {
    subscription: Subscription,
    audience: Audience,
    /// The id of the tenant that a service login had chosen for its session when it last subscribed.
    chosen: Option<Box<str>>,
    /// The version of the configuration that it was last checked against.
    checked: u64,
}

impl Relay {
    fn audience(&self, destination: &Destination) -> Audience {
        let id = match self.identity.binding() {
            Binding::Free => None,
            Binding::Fixed => Some(&*destination.context.id),
            Binding::Service => self.session.chosen_tenant(),
        };
        match id {
            None => Audience::Everyone,
            Some(id) if destination.route.schema().model.is_dedicated() => Audience::SoleTenant(id.into()),
            Some(id) => Audience::Tenant(id.into()),
        }
    }

    /// Passes on what a transaction did to the client's channels, before the client has its ReadyForQuery.
    pub(super) async fn follow_channels(&mut self) -> Result<(), End> {
        let Some(channels) = self.session.channels().filter(|channels| !channels.is_empty()) else {
            self.listening = None;
            self.session.forget_channels();
            return Ok(());
        };
        let (change, chosen) = (channels.take_change(), self.session.chosen_tenant());
        let mut ready = BytesMut::new();
        to_client::ready(&mut ready, Status::Idle);
        let unsent = &mut self.io.buffers.get().to_client;
        let ready = unsent.split_off(unsent.len() - if unsent.ends_with(&ready) { ready.len() } else { 0 });
        let warnings = match &self.listening {
            Some(listening) if change.added.is_empty() && listening.chosen.as_deref() == chosen => {
                if change.has_notified || !change.removed.is_empty() {
                    listening.subscription.update(&listening.audience, &[], &change.removed).await;
                }
                Vec::new()
            }
            _ => self.subscribe(change).await?,
        };
        let unsent = &mut self.io.buffers.get().to_client;
        warnings.iter().for_each(|warning| warning.write(Severity::Warning, unsent));
        self.deliver().await?;
        self.io.buffers.get().to_client.unsplit(ready);
        Ok(())
    }

    /// Listens where the session's tenant lives or, if a service login has chosen none, where any of its tenants do.
    /// Returns warnings for the client.
    async fn subscribe(
        &mut self,
        ChannelChange { mut added, removed, .. }: ChannelChange,
    ) -> Result<Vec<PgError>, End> {
        // One that should have been elsewhere during its transaction has missed something.
        let mut old = self.listening.take();
        old.iter_mut().try_for_each(|listening| self.check_listener(listening))?;
        let chosen: Option<Box<str>> = self.session.chosen_tenant().map(Box::from);
        let elsewhere = match self.identity.resolve(&self.state, chosen.as_deref()) {
            Ok(destination) => Some(destination),
            Err(ResolveError::Held(_)) => None,
            Err(ResolveError::Refused(refusal) | ResolveError::Lapsed(refusal)) => {
                return Err(End::Fatal(refusal));
            }
        };
        let further = self.further_routes(chosen.as_deref())?;
        let (listeners, share) = (&self.state.listeners, self.session.share().clone());
        let mut all_channels = || self.session.channels().map(|channels| channels.all()).unwrap_or_default();
        let destination = elsewhere.as_deref().unwrap_or(&self.destination);
        let route = &destination.route;
        if old.as_ref().is_none_or(|old| !old.subscription.suits(route)) {
            added = all_channels();
            old.iter_mut().for_each(|old| old.subscription.move_to(listeners, route));
        }
        let mut subscription =
            old.map_or_else(|| Subscription::new(listeners, route, &share), |old| old.subscription);
        let lacking = subscription.restrict_to(further);
        let channels = if lacking.is_empty() { Vec::new() } else { all_channels() };
        let audience = self.audience(destination);
        subscription.update(&audience, &added, &removed).await;
        let warnings = subscription.join(listeners, lacking, &channels).await;
        self.listening =
            Some(Box::new(Listening { subscription, audience, chosen, checked: destination.version }));
        Ok(warnings)
    }

    /// A route to each database of a service login's tenants but the shared one, while it has chosen none.
    fn further_routes(&self, chosen: Option<&str>) -> Result<Vec<Route>, End> {
        let Identity { user, database, tenant, .. } = &self.identity;
        let (Access::Service(membership), None, None) = (&user.access, tenant, chosen) else {
            return Ok(Vec::new());
        };
        let tenants = self.state.listeners.tenants_elsewhere(membership).map_err(End::Fatal)?;
        let config = self.state.published.config();
        // A tenant with no route is on a stamp that this database lacks, and so cannot send anything in it.
        let route = |tenant| self.state.pools.route(&config, database, user, Some(tenant)).ok();
        Ok(tenants.iter().filter_map(route).collect())
    }

    pub(super) fn poll_notifications(&self, cx: &Context<'_>) -> Poll<()> {
        self.listening
            .as_ref()
            .map_or(Poll::Pending, |listening| listening.subscription.inbox().poll_news(cx))
    }

    /// Gives an idle client what has come for it, as far as it reads.
    pub(super) async fn deliver(&mut self) -> Result<(), End> {
        let Some(mut listening) = self.listening.take() else { return Ok(()) };
        self.check_listener(&mut listening)?;
        while !self.session.in_block()
            && self.io.buffers.held().1 < HIGH_WATER
            && let Some(notification) = listening.subscription.inbox().pop()
        {
            let subscription = &listening.subscription;
            let is_local = subscription.is_from_own_database(&notification);
            if !self.may_hear(&notification.sender, is_local) {
                continue;
            }
            let reported = self.session.reported();
            let encoding =
                if is_local { reported.foreign_encoding() } else { reported.get("client_encoding") };
            let converted = match encoding.filter(|_| !notification.is_ascii()) {
                Some(encoding) => {
                    Some(subscription.convert(&notification, encoding).await.map_err(End::Fatal)?)
                }
                None => None,
            };
            let message = converted.as_deref().unwrap_or(&notification.message);
            self.io.buffers.get().to_client.extend_from_slice(message);
            self.traffic.bytes_out += message.len() as u64;
        }
        self.listening = Some(listening);
        Ok(())
    }

    /// `is_local` tells that it comes from the database of the session's tenant, or from the shared one if it has none.
    fn may_hear(&mut self, sender: &Sender, is_local: bool) -> bool {
        match (sender, self.identity.binding()) {
            (_, Binding::Fixed | Binding::Free) => true,
            _ if self.session.is_choice_refused() => false,
            (Sender::Nobody, _) => is_local || self.session.chosen_tenant().is_none(),
            (Sender::Tenant(id), _) => {
                self.session.chosen_tenant().is_none_or(|chosen| *chosen == **id)
                    && self.identity.tenant(&self.state, Some(id)).is_ok()
            }
        }
    }

    /// A listener sends no statement, so its right to hear is checked here.
    fn check_listener(&mut self, listening: &mut Listening) -> Result<(), End> {
        if let Some(failure) = listening.subscription.inbox().failure() {
            return Err(End::Fatal(failure));
        }
        if let Some(refusal) = self.identity.expiry().filter(|_| !self.session.in_block()) {
            return Err(End::Fatal(refusal));
        }
        let version = self.state.published.version();
        if std::mem::replace(&mut listening.checked, version) == version {
            return Ok(());
        }
        let (chosen, subscription) = (listening.chosen.as_deref(), &mut listening.subscription);
        let has_moved = match self.identity.resolve(&self.state, chosen) {
            Ok(destination) => !subscription.suits(&destination.route),
            Err(ResolveError::Held(_)) => false,
            Err(ResolveError::Refused(refusal) | ResolveError::Lapsed(refusal)) => {
                return Err(End::Fatal(refusal));
            }
        };
        if has_moved || !subscription.restrict_to(self.further_routes(chosen)?).is_empty() {
            let message = "a tenant is in another database now, and its listeners must connect again";
            return Err(fatal(SqlState::ADMIN_SHUTDOWN, message));
        }
        Ok(())
    }
}
