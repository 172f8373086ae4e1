//! The parameters that a server reports with ParameterStatus, as one side of a connection last heard them.

use std::sync::Arc;

use bytes::{Bytes, BytesMut};

use crate::wire::to_client;

/// Parameters that describe the server or the role, and that no session sets.
const READ_ONLY: [&[u8]; 6] = [
    b"in_hot_standby",
    b"integer_datetimes",
    b"is_superuser",
    b"server_encoding",
    b"server_version",
    b"session_authorization",
];

/// Cheap to clone, and shared until it changes.
#[derive(Clone, Debug, Default)]
pub(crate) struct Reported(Arc<Vec<(Bytes, Bytes)>>);

impl Reported {
    pub(crate) fn new(parameters: &[(String, String)]) -> Self {
        let pairs = parameters.iter().map(|(name, value)| (name.clone().into(), value.clone().into()));
        Self(Arc::new(pairs.collect()))
    }

    /// Names are compared without case, as PostgreSQL compares them.
    pub(crate) fn get(&self, name: impl AsRef<[u8]>) -> Option<&[u8]> {
        self.0.iter().find(|pair| pair.0.eq_ignore_ascii_case(name.as_ref())).map(|pair| &pair.1[..])
    }

    /// Takes a setting's value as given, if it is one that is reported.
    pub(crate) fn assume(&mut self, name: &str, value: &str) {
        if let Some(name) =
            self.0.iter().map(|pair| &pair.0).find(|known| known.eq_ignore_ascii_case(name.as_bytes()))
        {
            self.set(&name.clone(), value.as_bytes());
        }
    }

    pub(super) fn set(&mut self, name: &[u8], value: &[u8]) {
        let (pairs, value) = (Arc::make_mut(&mut self.0), Bytes::copy_from_slice(value));
        match pairs.iter_mut().find(|pair| pair.0 == name) {
            Some(pair) => pair.1 = value,
            None => pairs.push((Bytes::copy_from_slice(name), value)),
        }
    }

    /// Appends a ParameterStatus for each parameter that `known` lacks or has otherwise.
    pub(crate) fn announce(&self, known: &Self, out: &mut BytesMut) {
        for (name, value) in self.news(known) {
            to_client::parameter_status(out, name, value);
        }
    }

    /// Whether a parameter that a session can set differs from `known`.
    pub(super) fn was_set_since(&self, known: &Self) -> bool {
        self.news(known).any(|pair| !READ_ONLY.contains(&&pair.0[..]))
    }

    fn news<'a>(&'a self, known: &'a Self) -> impl Iterator<Item = &'a (Bytes, Bytes)> {
        // Servers of one version report in one order, which spares the search.
        let pairs = if Arc::ptr_eq(&self.0, &known.0) { &[] } else { &self.0[..] };
        let differs = |&(at, pair): &(usize, &(Bytes, Bytes))| {
            known.0.get(at) != Some(pair) && known.get(&pair.0) != Some(&pair.1[..])
        };
        pairs.iter().enumerate().filter(differs).map(|(_, pair)| pair)
    }
}
