//! Refuses a Query or Parse for which there is no memory, and drops it as it arrives.

use super::session::{Choice, Session};
use crate::protocol::session::frontend::{Frame, Request};
use crate::protocol::session::parsed::Arguments;
use crate::protocol::session::text::{MAX_SHARED, NO_TYPES};
use crate::protocol::statement;
use crate::protocol::wire::tag::frontend::{PARSE, QUERY};
use crate::protocol::wire::{Header, PgError};

/// A Query or Parse of which only a part has arrived.
#[derive(Clone, Copy)]
pub struct Awaited {
    /// Where it will end in the input.
    pub end: usize,
    pub length: usize,
}

/// The length of such a message, and what it is to be answered with.
pub(super) type Unread = Box<(usize, PgError)>;

impl Session {
    pub fn awaited(&self, input: &[u8]) -> Option<Awaited> {
        let mut end = self.dropping;
        loop {
            let header = Header::peek(input.get(end..)?).ok()??;
            end += header.total();
            if end > input.len() {
                let is_held = matches!(header.tag, QUERY | PARSE) && header.body <= self.rules.max_query_size;
                return is_held.then_some(Awaited { end, length: header.total() });
            }
        }
    }

    /// The id that a service login chooses in what has arrived of such a Query.
    pub fn awaited_choice(&self, input: &[u8], awaited: Awaited) -> Option<String> {
        let head = input.get(awaited.end - awaited.length..)?.strip_prefix(&[QUERY])?.get(4..)?;
        let scan = statement::scan(&head[..head.len().min(MAX_SHARED)], self.dialect());
        String::from_utf8(self.first_choice(&scan, Arguments::default())?.into_owned()).ok()
    }

    /// Has the message fail when its turn comes.
    pub fn refuse_unread(&mut self, awaited: Awaited, refusal: PgError) {
        self.unread = Some(Box::new((awaited.length, refusal)));
    }

    /// That message, with no text, if `input` starts with it.
    pub(in crate::protocol::session) fn unread_frame<'a>(
        &self,
        input: &'a [u8],
    ) -> Option<(Frame<'a>, PgError)> {
        let (length, refusal) = self.unread.as_deref()?;
        let header = Header::peek(input).ok()?.filter(|header| header.total() == *length)?;
        let request = match header.tag {
            QUERY => Request::Query(b""),
            PARSE => Request::Parse { name: b"", sql: b"", types: NO_TYPES },
            _ => return None,
        };
        let bytes = &input[..input.len().min(*length)];
        Some((Frame { request, bytes, missing: length - bytes.len() }, refusal.clone()))
    }

    /// It has been refused. Returns whether that costs the session its tenant, which the text may have changed.
    pub(in crate::protocol::session) fn drop_unread(&mut self, frame: &Frame<'_>) -> bool {
        (self.unread, self.dropping) = (None, frame.missing);
        let had_tenant = matches!(self.choice, Choice::Tenant(_));
        if had_tenant {
            self.refuse_choice();
        }
        had_tenant
    }
}
