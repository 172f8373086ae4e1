//! Reads ahead in a client's input, without taking any of it, to see what its statements would do.

use std::borrow::Cow;
use std::cell::Cell;
use std::sync::Arc;

use foldhash::HashMap;

use super::deferred::Deferred;
use super::session::{Session, SkipCause};
use crate::protocol::model::{Snapshot, Viewer};
use crate::protocol::session::analysis::{Analysis, Classifier};
use crate::protocol::session::frontend::{self, Frame, Request, STREAM_HEAD, Target};
use crate::protocol::session::parsed::{Arguments, Home, Statement};
use crate::protocol::session::rules::Binding;
use crate::protocol::session::server::ServerState;
use crate::protocol::session::text::{LONG_TEXT, Text};
use crate::protocol::session::transaction::Progress;
use crate::protocol::statement::{Access, Effect, Scan, Scope};
use crate::protocol::wire::Status;
use crate::protocol::wire::tag::frontend::{BIND, FUNCTION_CALL, PARSE, QUERY};

/// What kind of server the next message needs.
pub struct Need {
    /// The tenant's id, as a service login gave it. It has not been checked.
    pub tenant: Option<Box<str>>,
    pub read_only: bool,
    /// It has no tenant and takes no time, so it need not queue behind other such work.
    pub is_brief: bool,
}

/// The statements of Parse messages that are further ahead in the input, and so not yet in effect, by name.
#[derive(Default)]
pub(super) struct Parsed<'a> {
    unnamed: Option<Arc<Statement>>,
    named: HashMap<&'a [u8], Arc<Statement>>,
}

impl<'a> Parsed<'a> {
    pub(super) fn insert(&mut self, name: &'a [u8], statement: Arc<Statement>) {
        if name.is_empty() {
            self.unnamed = Some(statement);
        } else {
            self.named.insert(name, statement);
        }
    }

    pub(super) fn get(&self, name: &[u8]) -> Option<&Arc<Statement>> {
        if name.is_empty() { self.unnamed.as_ref() } else { self.named.get(name) }
    }
}

impl Session {
    /// Calls `look` with the statement that a Query or Bind would run. A Parse is noted in `parsed`.
    pub(super) fn inspect<'a, T>(
        &self,
        request: Request<'a>,
        parsed: &mut Parsed<'a>,
        look: impl FnOnce(&[u8], &Analysis, Arguments<'_>) -> T,
    ) -> Option<T> {
        match request {
            Request::Query(text) => Some(Text::analyse(text, self.dialect(), |analysis| {
                look(text, analysis, Arguments::default())
            })),
            Request::Bind(bind) => {
                let statement = parsed.get(bind.statement).or_else(|| self.statements.get(bind.statement))?;
                Some(look(&statement.text.sql, &statement.text.analysis, statement.arguments(bind.rest)))
            }
            Request::Parse { name, sql, types } => {
                parsed.insert(name, Statement::new(Text::new(sql, types, self.dialect()), Home::Unnamed));
                None
            }
            _ => None,
        }
    }

    /// Whether the first batch leaves a transaction block open, and another is behind it already.
    pub(super) fn opens_block_for_more(&self, input: &[u8]) -> bool {
        let (mut at, mut parsed, mut open) = (0, Parsed::default(), false);
        while let Ok(Some(frame)) = frontend::next(&input[at..], self.rules.max_query_size) {
            at += frame.bytes.len();
            open = self
                .inspect(frame.request, &mut parsed, |_, analysis, _| analysis.scan.leaves_block)
                .flatten()
                .unwrap_or(open);
            if matches!(frame.request, Request::Query(_) | Request::Sync) {
                return open && matches!(input.get(at), Some(&(QUERY | PARSE | BIND | FUNCTION_CALL)));
            }
        }
        false
    }

    /// For a client that has gone: how much of the input that it left must still run, so that every whole batch
    /// which may write is finished. `None` if nothing must, not even what `server` is working on.
    pub fn unfinished_writes(
        &self,
        schema: &Snapshot,
        server: Option<&ServerState>,
        input: &[u8],
    ) -> Option<usize> {
        let server = server.filter(|server| server.progress() != Progress::Done);
        let viewer = Viewer { role: &schema.role, search_path: None };
        let classifier = Classifier { schema, viewer, doubts: Default::default(), has_changed: false };
        let mut at = self.dropping + server.map_or(0, |server| server.pipeline.unforwarded());
        let batch = server.map(|server| &server.transaction.batch);
        let mut in_block = self.in_block() || batch.is_some_and(|batch| batch.in_block());
        let mut writes = batch.is_some_and(|batch| batch.may_commit_write());
        let (mut needed, mut parsed) = (writes.then_some(at), Parsed::default());
        while let Ok(Some(frame @ Frame { missing: 0, .. })) =
            frontend::next(input.get(at..)?, self.rules.max_query_size)
        {
            at += frame.bytes.len();
            let look = |sql: &[u8], analysis: &Analysis, _: Arguments<'_>| {
                (classifier.may_commit_write(sql, analysis, in_block), analysis.scan.leaves_block)
            };
            // A statement that is not known, or too long to read here, counts as a write.
            let unknown =
                (!in_block && matches!(frame.request, Request::Bind(_) | Request::FunctionCall), None);
            let (commits, leaves_block) = match frame.request {
                _ if frame.bytes.len() > LONG_TEXT => (true, None),
                request => self.inspect(request, &mut parsed, look).unwrap_or(unknown),
            };
            (writes, in_block) = (writes || commits, leaves_block.unwrap_or(in_block));
            match frame.request {
                Request::Terminate => break,
                // A COMMIT needs no Sync.
                Request::Execute { .. } if writes => needed = Some(at),
                // The data of a COPY, and then a Sync, may follow the message that started it.
                Request::CopyEnd if needed.is_some() => (needed, writes) = (Some(at), true),
                Request::Query(_) | Request::FunctionCall | Request::Sync if writes => {
                    (needed, writes) = (Some(at), false)
                }
                _ => {}
            }
        }
        needed
    }

    /// Goes by the first statement that would run, or gives `None` if that has yet to arrive.
    pub(super) fn need(&self, input: &[u8]) -> Option<Need> {
        if !self.rules.defers_begin {
            return Some(Need { tenant: None, read_only: false, is_brief: false });
        }
        let (mut at, mut parsed) = (0, Parsed::default());
        let found = loop {
            let frame = match frontend::next(&input[at..], self.rules.max_query_size) {
                Ok(Some(frame)) => frame,
                Ok(None) if at < STREAM_HEAD && self.unread.is_none() => return None,
                _ => break None,
            };
            at += frame.bytes.len();
            match frame.request {
                Request::Parse { .. } => {
                    self.inspect(frame.request, &mut parsed, |_, _, _| ()).unwrap_or_default()
                }
                Request::Describe(Target::Statement(_)) | Request::Close(_) => {}
                request => {
                    break self.inspect(request, &mut parsed, |_, analysis, arguments| {
                        self.need_of(Some(&analysis.scan), arguments)
                    });
                }
            }
        };
        let need = found.unwrap_or_else(|| self.need_of(None, Arguments::default()));
        let has_no_tenant = self.binding == Binding::Service && need.tenant.is_none();
        Some(Need { is_brief: has_no_tenant && self.is_brief(input), ..need })
    }

    fn need_of(&self, scan: Option<&Scan>, arguments: Arguments<'_>) -> Need {
        let chosen = scan
            .filter(|_| self.binding != Binding::Fixed)
            .and_then(|scan| self.first_choice(scan, arguments));
        let chosen = chosen.map(|id| String::from_utf8_lossy(&id).into());
        let tenant =
            self.deferred_choice().map(Box::from).or(chosen).or_else(|| self.choice.id().map(Box::from));
        let as_setting = || self.settings.get(&self.rules.tenant_setting).map(Box::from);
        let tenant = if self.binding == Binding::Free { tenant.or_else(as_setting) } else { tenant };
        let asked = scan
            .and_then(|scan| scan.modes?.access)
            .or_else(|| self.deferred.iter().rev().find_map(|deferred| deferred.modes()?.access));
        let by_default = || self.settings.get("default_transaction_read_only") == Some("on");
        // What a replica would pin, such as a held cursor, would keep the client's writes there too.
        let pins = scan
            .is_some_and(|scan| scan.effects.iter().any(|located| matches!(located.effect, Effect::Pins(_))));
        let mut modes = scan
            .and_then(|scan| scan.modes)
            .into_iter()
            .chain(self.deferred.iter().filter_map(Deferred::modes));
        let is_serializable = modes.any(|modes| modes.is_serializable)
            || self.settings.get("default_transaction_isolation") == Some("serializable");
        Need {
            tenant,
            is_brief: false,
            read_only: !pins
                && !is_serializable
                && asked.map_or_else(by_default, |access| access == Access::ReadOnly),
        }
    }

    pub(super) fn first_choice<'a>(&self, scan: &'a Scan, arguments: Arguments<'a>) -> Option<Cow<'a, [u8]>> {
        scan.effects.iter().find_map(|located| match &located.effect {
            Effect::Set { name, value, .. } if self.is_tenant_setting(&arguments.resolve(name)?) => {
                arguments.resolve(value).filter(|id| !id.is_empty())
            }
            _ => None,
        })
    }

    /// For how long the statements from byte `from` on would change the tenant, if they may.
    fn change_of_tenant(&self, scan: &Scan, arguments: Arguments<'_>, from: usize) -> Option<Scope> {
        let is_tenant = |name: &[u8]| self.is_tenant_setting(name);
        let change = |effect: &Effect| match effect {
            Effect::Set { name, scope, .. } => {
                arguments.resolve(name).is_none_or(|name| is_tenant(&name)).then_some(*scope)
            }
            Effect::Reset { name, scope, .. } => {
                name.as_ref().is_none_or(|name| is_tenant(name.as_bytes())).then_some(*scope)
            }
            Effect::DiscardsAll => Some(Scope::Session),
            _ => None,
        };
        let effects = scan.effects.iter().filter(|located| located.span.start >= from);
        let scope = effects.filter_map(|located| change(&located.effect)).max()?;
        // The client may go on as if its block were open, and we cannot tell where it means that to end.
        let opens_block = self.status == Status::Idle && scan.leaves_block == Some(true);
        Some(if opens_block { Scope::Session } else { scope })
    }

    /// Drops a message that follows a failed one. If that loses a change of tenant through a refusal of ours, says
    /// for how long it would have held.
    pub(in crate::protocol::session) fn skip(&mut self, frame: &Frame<'_>) -> Option<Scope> {
        self.dropping = frame.missing;
        (self.skipping == Some(SkipCause::Refusal)).then(|| self.note_refused(frame.request, 0))?
    }

    /// Takes note that the pooler refused this message, or a Query from byte `from` on. If that would have
    /// changed the tenant, says for how long.
    pub(in crate::protocol::session) fn note_refused(
        &mut self,
        request: Request<'_>,
        from: usize,
    ) -> Option<Scope> {
        let work = Cell::new(0);
        let look = |_: &[u8], analysis: &Analysis, arguments: Arguments<'_>| {
            work.set(analysis.scan.effects.len());
            self.change_of_tenant(&analysis.scan, arguments, from)
        };
        let scope = match request {
            _ if self.binding != Binding::Service => None,
            Request::Parse { sql, .. } => self.inspect(Request::Query(sql), &mut Parsed::default(), look)?,
            Request::Describe(Target::Statement(name)) => {
                look(b"", &self.statements.get(name)?.text.analysis, Arguments::default())
            }
            request => self.inspect(request, &mut Parsed::default(), look)?,
        };
        self.work += work.get();
        if scope == Some(Scope::Session) {
            self.refuse_choice();
        }
        scope
    }
}
