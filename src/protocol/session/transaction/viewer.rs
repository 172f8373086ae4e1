//! Follows the role and `search_path` through a transaction, since the model reads statements by them.

use foldhash::HashSet;

use crate::protocol::session::recent::hash;

/// Further words of a transaction's DDL are not kept.
const MAX_WORDS: usize = 10_000;

/// DDL with none of these cannot mend an exposure.
const MENDING: [&str; 9] =
    ["comment", "drop", "owner", "policy", "protect", "rename", "replace", "security", "security_invoker"];

#[derive(Default)]
pub struct Followed {
    /// None until the transaction sets it, and then None inside for the server's default.
    value: Option<Option<String>>,
    /// Code, a computed value or a rollback may have made it something else.
    pub is_unknown: bool,
}

impl Followed {
    pub fn set(&mut self, value: Option<String>) {
        *self = Self { value: Some(value), is_unknown: false };
    }

    /// `before` gives the value with which the transaction began.
    pub fn get<'a>(&'a self, before: impl FnOnce() -> Option<&'a str>) -> Option<&'a str> {
        self.value.as_ref().map_or_else(before, Option::as_deref)
    }
}

#[derive(Default)]
pub struct ViewerTracker {
    pub role: Followed,
    pub search_path: Followed,
    /// Digests of the words in DDL that may have mended an exposure, which the model learns of only after the commit.
    mended: Option<HashSet<u64>>,
}

fn words(text: &[u8]) -> impl Iterator<Item = Vec<u8>> {
    let is_separator = |byte: &u8| byte.is_ascii() && !byte.is_ascii_alphanumeric() && *byte != b'_';
    text.split(is_separator).filter(|word| !word.is_empty()).map(<[u8]>::to_ascii_lowercase)
}

impl ViewerTracker {
    /// A block has ended or was rolled back to a savepoint, which undoes some of what was set.
    pub fn rewind(&mut self) {
        for setting in [&mut self.role, &mut self.search_path] {
            setting.is_unknown |= setting.value.is_some();
        }
    }

    pub fn note_ddl(&mut self, statement: &[u8]) {
        if words(statement).any(|word| MENDING.iter().any(|known| known.as_bytes() == word)) {
            let mended = self.mended.get_or_insert_default();
            let room = MAX_WORDS.saturating_sub(mended.len());
            mended.extend(words(statement).take(room).map(|word| hash(&word)));
        }
    }

    /// Whether such DDL has named the relation.
    pub fn may_have_mended(&self, relation: &str) -> bool {
        let name = words(relation.as_bytes()).last();
        self.mended.as_ref().zip(name).is_some_and(|(mended, name)| mended.contains(&hash(&name)))
    }
}
