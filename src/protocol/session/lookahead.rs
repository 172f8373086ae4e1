//! Reads ahead in a client's input, without taking any of it, to see what its next transaction is.

use super::effects::Arguments;
use super::prepared::text_of;
use super::request::{self, Bind, Frame, Request, STREAM_HEAD, Target};
use super::{Binding, ServerState, Session};
use crate::protocol::statement::{self, Access, Effect, Scan};

/// What kind of server the next message needs.
pub(crate) struct Need {
    /// The tenant's id, as a service login gave it. It has not been checked.
    pub(crate) tenant: Option<Box<str>>,
    pub(crate) read_only: bool,
}

/// The names and definitions of the Parse messages passed so far.
type Parsed<'a> = Vec<(&'a [u8], &'a [u8])>;

impl Session {
    /// Calls `look` with the statement that a Query or Bind would run.
    fn inspect<T>(
        &self,
        request: Request<'_>,
        parsed: &Parsed<'_>,
        look: impl FnOnce(&Scan, Arguments<'_>) -> T,
    ) -> Option<T> {
        let Bind { statement: name, rest: bound, .. } = match request {
            Request::Query(text) => {
                return Some(look(&statement::scan(text, self.dialect()), Arguments::default()));
            }
            Request::Bind(bind) => bind,
            _ => return None,
        };
        if let Some((_, definition)) = parsed.iter().rfind(|parse| parse.0 == name) {
            let text = text_of(definition);
            return Some(look(
                &statement::scan(text, self.dialect()),
                Arguments { bound, types: &definition[text.len() + 1..] },
            ));
        }
        self.statement(name)
            .map(|statement| look(&statement.scan, Arguments { bound, types: statement.parameter_types() }))
    }

    /// Whether the first unit leaves a transaction block open, and another is behind it already.
    pub(super) fn opens_block_for_more(&self, input: &[u8]) -> bool {
        let (mut at, mut parsed, mut open) = (0, Parsed::new(), false);
        while let Ok(Some(frame)) = request::next(&input[at..], self.rules.max_query_size) {
            at += frame.bytes.len();
            open =
                self.inspect(frame.request, &parsed, |scan, _| scan.leaves_block).flatten().unwrap_or(open);
            match frame.request {
                // Only the latest is kept, which is what drivers bind.
                Request::Parse { name, definition } => parsed = vec![(name, definition)],
                Request::Query(_) | Request::Sync => {
                    return open && input[at..].first().is_some_and(|tag| b"QPBF".contains(tag));
                }
                _ => {}
            }
        }
        false
    }

    /// For a client that has gone: how much of the input that it left must still run, so that every whole unit
    /// which may write is finished. `None` if nothing must, not even what `server` is working on.
    pub(crate) fn unfinished_writes(&self, server: Option<&ServerState>, input: &[u8]) -> Option<usize> {
        let exchange = server
            .filter(|server| *server.progress() != super::Progress::Done)
            .map(|server| &server.exchange);
        let mut at = self.dropping + exchange.map_or(0, |exchange| exchange.upstream);
        let mut in_block = self.in_block() || exchange.is_some_and(|exchange| exchange.in_block);
        let mut writes = exchange.is_some_and(|exchange| exchange.may_commit_write);
        let (mut needed, mut parsed) = (writes.then_some(at), Parsed::new());
        input.get(at..)?;
        while let Ok(Some(frame @ Frame { missing: 0, .. })) =
            request::next(&input[at..], self.rules.max_query_size)
        {
            at += frame.bytes.len();
            let look = |scan: &Scan, _: Arguments<'_>| (scan.may_commit_write(in_block), scan.leaves_block);
            // A statement that was not parsed just before, and is not known, counts as a write.
            let (commits, leaves_block) = self.inspect(frame.request, &parsed, look).unwrap_or_else(|| {
                (!in_block && matches!(frame.request, Request::Bind(_) | Request::FunctionCall), None)
            });
            (writes, in_block) = (writes || commits, leaves_block.unwrap_or(in_block));
            match frame.request {
                Request::Parse { name, definition } => parsed = vec![(name, definition)],
                Request::Terminate => break,
                // The data of a COPY, and then a Sync, may follow the message that started it.
                Request::CopyEnd if needed.is_some() => (needed, writes) = (Some(at), true),
                Request::Query(_) | Request::FunctionCall | Request::Sync if writes => {
                    (needed, writes) = (Some(at), false);
                }
                _ => {}
            }
        }
        needed
    }

    /// Goes by the first statement that would run, or gives `None` if that has yet to arrive.
    pub(super) fn need(&self, input: &[u8]) -> Option<Need> {
        if !self.rules.hold_begin {
            return Some(Need { tenant: None, read_only: false });
        }
        let (mut at, mut parsed) = (0, Parsed::new());
        let found = loop {
            let frame = match request::next(&input[at..], self.rules.max_query_size) {
                Ok(Some(frame)) => frame,
                Ok(None) if at < STREAM_HEAD => return None,
                _ => break None,
            };
            at += frame.bytes.len();
            match frame.request {
                Request::Parse { name, definition } => parsed.push((name, definition)),
                Request::Describe(Target::Statement(_)) | Request::Close(_) => {}
                request => {
                    break self
                        .inspect(request, &parsed, |scan, arguments| self.need_of(Some(scan), arguments));
                }
            }
        };
        Some(found.unwrap_or_else(|| self.need_of(None, Arguments::default())))
    }

    fn need_of(&self, scan: Option<&Scan>, arguments: Arguments<'_>) -> Need {
        let choice =
            scan.filter(|_| self.binding == Binding::Service).and_then(|scan| self.choice(scan, arguments));
        let tenant = match choice {
            Some(id) => Some(String::from_utf8_lossy(&id).into()),
            None => self.choice.id().map(Box::from),
        };
        let asked = scan
            .and_then(|scan| scan.modes?.access)
            .or_else(|| self.held.iter().rev().find_map(|held| held.scan.modes?.access));
        let by_default =
            || self.settings.get("default_transaction_read_only").is_some_and(|value| value == "on");
        // What a replica would pin, such as a held cursor, would keep the client's writes there too.
        let pins = scan.is_some_and(|scan| {
            scan.effects.iter().any(|located| matches!(located.effect, Effect::Holds(_)))
        });
        Need {
            tenant,
            read_only: !pins && asked.map_or_else(by_default, |access| access == Access::ReadOnly),
        }
    }
}
