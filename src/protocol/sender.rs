//! The marker that tells every pooler whose notifications follow.
//!
//! A transaction's notifications arrive together, in order and with the sender's process id. So a notification on
//! [`CHANNEL`] ahead of them can name their tenant. It holds for that backend until its next marker, and a handover
//! to anyone else sends one that names nobody. Under the seal it carries the seal as its proof.

use super::seal::{SealKeys, Sealer};

pub(crate) const CHANNEL: &str = "landlord_sender";

/// What is sealed for a marker that names nobody. No tenant has this id.
pub(crate) const NOBODY: &str = "\0";

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Sender {
    Nobody,
    Tenant(Box<str>),
}

/// A call that sends a marker. The arguments are SQL for the tenant's id in hex, and for the seal.
pub(crate) fn call(id: &str, seal: &str) -> String {
    let binding = Sealer::BINDING_SQL;
    format!("pg_catalog.pg_notify('{CHANNEL}', pg_catalog.format('%s,%s,%s', {id}, {seal}, ({binding})))")
}

impl Sender {
    /// `None` if the payload is no marker, or is forged.
    pub(crate) fn read(payload: &[u8], pid: i32, keys: Option<&SealKeys>) -> Option<Self> {
        let mut fields = str::from_utf8(payload).ok()?.splitn(3, ',');
        let (id, seal, binding) = (fields.next()?, fields.next()?, fields.next()?);
        let id = String::from_utf8(hex::decode(id).ok()?).ok().filter(|id| !id.contains(NOBODY))?;
        let is_its_own = binding.split(' ').next()?.parse() == Ok(pid);
        let sealed = if id.is_empty() { NOBODY } else { &id };
        (is_its_own && keys.is_none_or(|keys| keys.verify(binding, sealed, seal)))
            .then(|| if id.is_empty() { Self::Nobody } else { Self::Tenant(id.into()) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sealed_marker_is_good_for_one_tenant_on_one_backend() {
        let key = |digits: &str| digits.repeat(32).parse().unwrap();
        let old = SealKeys { current: key("ab"), previous: None };
        let seal = Sealer::new(&old, "7 x").seal("1").as_str().to_owned();
        let read = |id: &str, pid, keys: &SealKeys| {
            Sender::read(format!("{},{seal},7 x", hex::encode(id)).as_bytes(), pid, Some(keys))
        };
        let rotated = SealKeys { current: key("cd"), previous: Some(key("ab")) };
        assert_eq!(read("1", 7, &old), Some(Sender::Tenant("1".into())));
        assert_eq!(read("1", 7, &rotated), Some(Sender::Tenant("1".into())));
        assert_eq!([read("2", 7, &old), read("", 7, &old), read("1", 8, &old)], [None, None, None]);
    }
}
