//! Keeps a client's subscription in step with its channels and its tenant, and gives it its notifications.

use std::task::{Context, Poll};

use bytes::BytesMut;

use super::buffers::HIGH_WATER;
use super::identity::ResolveError;
use super::{Relay, fatal};
use crate::pool::{Audience, Subscription};
use crate::protocol::sender::Sender;
use crate::protocol::session::{Binding, ChannelChange, End};
use crate::protocol::wire::{SqlState, Status, to_client};

pub(super) struct Listening {
    subscription: Subscription,
    audience: Audience,
    /// The id of the tenant whose database it listens on, if a service login chose one for that.
    place: Option<Box<str>>,
    /// The version of the configuration that it was last checked against.
    checked: u64,
}

impl Relay {
    fn audience(&self) -> Audience {
        let id = match self.identity.binding() {
            Binding::Free => None,
            Binding::Fixed => Some(&*self.destination.context.id),
            Binding::Service => self.session.chosen_tenant(),
        };
        let is_own_database =
            id == Some(&self.destination.context.id) && self.destination.route.schema().model.is_dedicated();
        match id {
            None => Audience::Everyone,
            Some(id) if is_own_database => Audience::SoleTenant(id.into()),
            Some(id) => Audience::Tenant(id.into()),
        }
    }

    /// Passes on what a transaction did to the client's channels, before the client has its ReadyForQuery.
    pub(super) async fn follow_channels(&mut self) -> Result<(), End> {
        let audience = self.audience();
        let Some(channels) = self.session.channels().filter(|channels| !channels.is_empty()) else {
            self.listening = None;
            self.session.forget_channels();
            return Ok(());
        };
        let (ChannelChange { mut added, removed, has_notified }, route) =
            (channels.take_change(), &self.destination.route);
        let stays = |listening: &Listening| {
            added.is_empty() || listening.subscription.suits(route, channels.encoding())
        };
        if !self.listening.as_deref().is_some_and(stays) {
            (added, self.listening) = (channels.all(), None);
        }
        let encoding = channels.encoding().to_vec();
        let listening = self.listening.get_or_insert_with(|| {
            let id = &self.destination.context.id;
            Box::new(Listening {
                subscription: self.state.listeners.subscribe(route, &encoding, self.session.share()),
                audience: audience.clone(),
                place: (!id.is_empty()).then(|| id.clone()),
                checked: self.destination.version,
            })
        });
        let is_changed = std::mem::replace(&mut listening.audience, audience.clone()) != audience;
        if is_changed || has_notified || !added.is_empty() || !removed.is_empty() {
            listening.subscription.update(audience, added, removed).await;
        }
        let mut ready = BytesMut::new();
        to_client::ready(&mut ready, Status::Idle);
        let unsent = &mut self.io.buffers.get().to_client;
        let ready = unsent.split_off(unsent.len() - if unsent.ends_with(&ready) { ready.len() } else { 0 });
        self.deliver()?;
        self.io.buffers.get().to_client.unsplit(ready);
        Ok(())
    }

    pub(super) fn poll_notifications(&self, cx: &Context<'_>) -> Poll<()> {
        self.listening
            .as_ref()
            .map_or(Poll::Pending, |listening| listening.subscription.inbox().poll_news(cx))
    }

    /// Gives an idle client what has come for it, as far as it reads.
    pub(super) fn deliver(&mut self) -> Result<(), End> {
        let Some(mut listening) = self.listening.take() else { return Ok(()) };
        self.check_listener(&mut listening)?;
        let (inbox, out) = (listening.subscription.inbox(), &mut self.io.buffers.get().to_client);
        while !self.session.in_block()
            && out.len() < HIGH_WATER
            && let Some(notification) = inbox.pop()
        {
            let may_hear = match (&notification.sender, self.identity.binding()) {
                (_, Binding::Fixed | Binding::Free) => true,
                _ if self.session.is_choice_refused() => false,
                (Sender::Nobody, _) => true,
                (Sender::Tenant(id), _) => {
                    self.session.chosen_tenant().is_none_or(|chosen| *chosen == **id)
                        && self.identity.tenant(&self.state, Some(id)).is_ok()
                }
            };
            if may_hear {
                out.extend_from_slice(&notification.message);
                self.traffic.bytes_out += notification.message.len() as u64;
            }
        }
        self.listening = Some(listening);
        Ok(())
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
        let encoding =
            self.session.channels().map(|channels| channels.encoding().to_vec()).unwrap_or_default();
        match self.identity.resolve(&self.state, listening.place.as_deref()) {
            Ok(destination) if !listening.subscription.suits(&destination.route, &encoding) => Err(fatal(
                SqlState::ADMIN_SHUTDOWN,
                "the tenant has moved, and its listeners must connect again",
            )),
            Ok(_) | Err(ResolveError::Held(_)) => Ok(()),
            Err(ResolveError::Refused(refusal) | ResolveError::Lapsed(refusal)) => Err(End::Fatal(refusal)),
        }
    }
}
