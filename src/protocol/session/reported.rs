//! The parameters that a server reports with ParameterStatus, as one side of a connection last heard them.

use std::sync::Arc;

use bytes::BytesMut;

use crate::protocol::statement::Dialect;
use crate::protocol::wire::read::Reader;
use crate::protocol::wire::{Header, to_client};

/// Parameters that describe the server or the role, and that no session sets.
const READ_ONLY: [&[u8]; 6] = [
    b"in_hot_standby",
    b"integer_datetimes",
    b"is_superuser",
    b"server_encoding",
    b"server_version",
    b"session_authorization",
];

/// The messages themselves, so that a greeting is one copy and the usual comparison one `memcmp`. Cheap to
/// clone, and shared until it changes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Reported(Arc<[u8]>);

/// A parameter's name and value.
type Pair<'a> = (&'a [u8], &'a [u8]);

impl Reported {
    pub fn new(parameters: &[(String, String)]) -> Self {
        Self::of(parameters.iter().map(|(name, value)| (name.as_bytes(), value.as_bytes())))
    }

    fn of<'a>(pairs: impl Iterator<Item = Pair<'a>>) -> Self {
        let mut messages = BytesMut::with_capacity(512);
        pairs.for_each(|(name, value)| to_client::parameter_status(&mut messages, name, value));
        Self(messages[..].into())
    }

    /// Each message's body, which holds the name and the value.
    fn bodies(&self) -> impl Iterator<Item = &[u8]> {
        let mut rest = &self.0[..];
        std::iter::from_fn(move || {
            let message = rest.split_off(..Header::peek(rest).ok()??.total())?;
            Some(&message[Header::SIZE..])
        })
    }

    fn pairs(&self) -> impl Iterator<Item = Pair<'_>> {
        self.bodies().filter_map(split)
    }

    /// Names are compared without case, as PostgreSQL compares them.
    fn find(&self, name: &[u8]) -> Option<Pair<'_>> {
        let is_named =
            |body: &&[u8]| body.get(name.len()) == Some(&0) && body[..name.len()].eq_ignore_ascii_case(name);
        split(self.bodies().find(is_named)?)
    }

    pub fn get(&self, name: impl AsRef<[u8]>) -> Option<&[u8]> {
        self.find(name.as_ref()).map(|(_, value)| value)
    }

    /// The client's encoding, if PostgreSQL would convert text to it.
    pub fn foreign_encoding(&self) -> Option<&[u8]> {
        let (client, server) = self.get("client_encoding").zip(self.get("server_encoding"))?;
        (client != server && ![client, server].contains(&&b"SQL_ASCII"[..])).then_some(client)
    }

    pub(super) fn dialect(&self) -> Dialect {
        let value = |name| self.get(name).unwrap_or_default();
        Dialect::new(value("standard_conforming_strings"), value("client_encoding"))
    }

    /// Takes a setting's value as given, if it is one that is reported.
    pub fn assume(&mut self, name: &str, value: &str) {
        if let Some((name, _)) = self.find(name.as_bytes()) {
            *self = self.with((name, value.as_bytes()));
        }
    }

    /// Takes the body of a ParameterStatus. `None` if it is malformed.
    pub(super) fn hear(&mut self, body: &[u8]) -> Option<()> {
        *self = self.with(split(body)?);
        Some(())
    }

    /// Keeps the order, so that servers which agree have the same bytes.
    fn with(&self, new: Pair<'_>) -> Self {
        let added = self.pairs().all(|old| old.0 != new.0).then_some(new);
        Self::of(self.pairs().map(|old| if old.0 == new.0 { new } else { old }).chain(added))
    }

    /// Appends a ParameterStatus for each parameter.
    pub fn announce_all(&self, out: &mut BytesMut) {
        out.extend_from_slice(&self.0);
    }

    /// Appends a ParameterStatus for each parameter that `known` lacks or has otherwise.
    pub(super) fn announce(&self, known: &Self, out: &mut BytesMut) {
        self.news(known).for_each(|(name, value)| to_client::parameter_status(out, name, value));
    }

    /// Whether a parameter that a session can set differs from `known`.
    pub(super) fn was_set_since(&self, known: &Self) -> bool {
        self != known && self.news(known).any(|(name, _)| !READ_ONLY.contains(&name))
    }

    fn news<'a>(&'a self, known: &'a Self) -> impl Iterator<Item = Pair<'a>> {
        self.pairs().filter(|&(name, value)| known.get(name) != Some(value))
    }
}

fn split(body: &[u8]) -> Option<Pair<'_>> {
    let mut body = Reader(body);
    body.cstr().zip(body.cstr())
}
