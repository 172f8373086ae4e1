//! Who listens on which channel, and so who gets a notification.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use super::Key;
use super::inbox::{Inbox, Notification};
use crate::protocol::sender::Sender;
use crate::protocol::session::Channel;

/// Whose notifications a listener gets.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Audience {
    Everyone,
    /// Those of the tenant with this id, and nobody's on a shared channel.
    Tenant(Box<str>),
    /// Those of the tenant with this id and all of nobody's, for the database is its own.
    SoleTenant(Box<str>),
}

pub(super) struct Update {
    pub inbox: Arc<Inbox>,
    /// `None` when the listener has left.
    pub audience: Option<Audience>,
    pub added: Vec<Channel>,
    pub removed: Vec<Channel>,
}

/// The address of a listener's inbox.
type ListenerId = usize;
type Inboxes = HashMap<ListenerId, Arc<Inbox>>;

struct Listener {
    inbox: Arc<Inbox>,
    audience: Audience,
    channels: HashSet<Channel>,
}

#[derive(Default)]
struct Subscribers {
    by_audience: HashMap<Audience, Inboxes>,
    has_withheld: bool,
}

#[derive(Default)]
pub(super) struct Table {
    listeners: HashMap<ListenerId, Listener>,
    /// Every channel that the connection listens on. One that nobody wants stays until [`Self::take_unwanted`].
    channels: HashMap<Channel, Subscribers>,
}

/// A notification that no tenant sent was kept from a tenant.
pub(super) struct Withheld {
    pub is_first: bool,
}

impl Table {
    pub fn is_empty(&self) -> bool {
        self.listeners.is_empty()
    }

    pub fn has_channel(&self, channel: &Channel) -> bool {
        self.channels.contains_key(channel)
    }

    pub fn inboxes(&self) -> impl Iterator<Item = &Inbox> {
        self.listeners.values().map(|listener| &*listener.inbox)
    }

    pub fn apply(&mut self, Update { inbox, audience, mut added, removed }: Update) {
        let id = Arc::as_ptr(&inbox).addr();
        let mut kept = HashSet::default();
        if let Some(mut old) = self.listeners.remove(&id) {
            let is_removed: HashSet<_> =
                removed.iter().filter_map(|channel| old.channels.take(channel)).collect();
            is_removed.iter().for_each(|channel| self.leave(id, channel, &old.audience));
            if !is_removed.is_empty() {
                inbox.discard(|channel| is_removed.contains(channel));
            }
            if audience.as_ref() == Some(&old.audience) {
                kept = old.channels;
            } else {
                old.channels.iter().for_each(|channel| self.leave(id, channel, &old.audience));
                added.extend(old.channels);
            }
        }
        let Some(audience) = audience else { return };
        for channel in added {
            let subscribers = self.channels.entry(channel.clone()).or_default();
            subscribers.by_audience.entry(audience.clone()).or_default().insert(id, inbox.clone());
            kept.insert(channel);
        }
        self.listeners.insert(id, Listener { inbox, audience, channels: kept });
    }

    fn leave(&mut self, id: ListenerId, channel: &Channel, audience: &Audience) {
        let Some(Subscribers { by_audience, .. }) = self.channels.get_mut(channel) else { return };
        by_audience.get_mut(audience).map(|inboxes| inboxes.remove(&id));
        if by_audience.get(audience).is_some_and(Inboxes::is_empty) {
            by_audience.remove(audience);
        }
    }

    pub fn take_unwanted(&mut self) -> Vec<Channel> {
        self.channels
            .extract_if(|_, subscribers| subscribers.by_audience.is_empty())
            .map(|entry| entry.0)
            .collect()
    }

    pub fn deliver(
        &mut self,
        origin: &Arc<Key>,
        channel: &[u8],
        message: &[u8],
        sender: Sender,
        is_shared: bool,
    ) -> Option<Withheld> {
        let (channel, Subscribers { by_audience, .. }) = self.channels.get_key_value(channel)?;
        let recipients: Vec<&Inboxes> = match &sender {
            Sender::Tenant(id) => {
                [Audience::Everyone, Audience::Tenant(id.clone()), Audience::SoleTenant(id.clone())]
                    .iter()
                    .filter_map(|audience| by_audience.get(audience))
                    .collect()
            }
            Sender::Nobody => {
                let hears = |audience: &Audience| is_shared || !matches!(audience, Audience::Tenant(_));
                by_audience.iter().filter(|entry| hears(entry.0)).map(|entry| entry.1).collect()
            }
        };
        let is_withheld = sender == Sender::Nobody && recipients.len() < by_audience.len();
        let (channel, count) = (channel.clone(), recipients.iter().map(|inboxes| inboxes.len()).sum());
        let notification = Arc::new(Notification {
            sender,
            origin: origin.clone(),
            channel,
            message: message.into(),
            recipients: count,
        });
        recipients.into_iter().flat_map(Inboxes::values).for_each(|inbox| inbox.push(&notification));
        let subscribers = self.channels.get_mut(&notification.channel).filter(|_| is_withheld)?;
        Some(Withheld { is_first: !std::mem::replace(&mut subscribers.has_withheld, true) })
    }
}
