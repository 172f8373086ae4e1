//! Recognises a transaction that has arrived whole and has only plain statements, which can be set up for less.

use std::sync::Arc;

use bytes::BytesMut;

use super::lookahead::Parsed;
use super::session::Session;
use super::setters::{Execution, Following, Run};
use crate::protocol::session::frontend::{self, Frame, Request, Target};
use crate::protocol::session::parsed::{Home, Statement};
use crate::protocol::session::rules::Binding;
use crate::protocol::session::text::{MAX_SHARED, Text};
use crate::protocol::statement::Class;
use crate::protocol::wire::tag::backend::PARSE_COMPLETE;
use crate::protocol::wire::{Status, to_client};

/// How many messages are looked at.
pub(super) const MAX_MESSAGES: usize = 64;

/// What is known of a transaction before it starts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Outline {
    /// It is one batch of the extended protocol, and nothing in it can end it early.
    pub is_plain_batch: bool,
    pub choice: Option<AnsweredChoice>,
}

/// A service login's choice that covers the whole transaction. The handover makes it, so it is not sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AnsweredChoice {
    /// The first messages, of this many bytes.
    Messages(usize),
    /// The first statement of a Query.
    Statement,
}

impl Session {
    /// Looks at the transaction that `input` starts, on a server for the tenant with this id. The replies to a
    /// choice go to `held`.
    pub(in crate::protocol::session) fn outline(
        &mut self,
        input: &[u8],
        id: &str,
        held: &mut BytesMut,
    ) -> Outline {
        if self.status != Status::Idle {
            return Outline::default();
        }
        let may_choose = self.binding == Binding::Service && !id.is_empty();
        let choice = may_choose.then(|| self.answer_choice(input, id, held)).flatten();
        let is_plain_batch = match choice {
            Some(choice) => choice != AnsweredChoice::Statement,
            None => self.is_plain_batch(input, None),
        };
        Outline { is_plain_batch, choice }
    }

    fn answer_choice(&mut self, input: &[u8], id: &str, held: &mut BytesMut) -> Option<AnsweredChoice> {
        let first = whole(input)?;
        let (parsed, at) = match first.request {
            Request::Query(sql) => return self.answer_first_statement(sql, id, held),
            Request::Parse { name: [], sql, types } => (
                Some(Statement::new(Text::new(sql, types, self.dialect()), Home::Unnamed)),
                first.bytes.len(),
            ),
            _ => (None, 0),
        };
        let frame = if at == 0 { first } else { whole(&input[at..])? };
        let Request::Bind(bind) = frame.request else { return None };
        let statement = match &parsed {
            Some(statement) => bind.statement.is_empty().then_some(statement)?,
            None => self.statements.get(bind.statement)?,
        };
        let run =
            self.run_bound(statement, bind).filter(|run| self.chooses(run, id) && bind.portal.is_empty())?;
        let at = at + frame.bytes.len();
        let Following::Execution(execution @ Execution { is_limited: false, .. }) =
            Following::read(bind, &input[at..])
        else {
            return None;
        };
        self.is_plain_batch(&input[at + execution.length..], Some(parsed.as_ref())).then_some(())?;
        if parsed.is_some() {
            to_client::bare(held, PARSE_COMPLETE);
        }
        run.answer_bind(&execution, held);
        parsed.into_iter().for_each(|statement| self.statements.insert(b"", statement));
        Some(AnsweredChoice::Messages(at + execution.length))
    }

    fn answer_first_statement(&self, sql: &[u8], id: &str, held: &mut BytesMut) -> Option<AnsweredChoice> {
        let text = Text::of_query(sql, self.dialect());
        let scan = &text.analysis.scan;
        let run = self.run_in_query(scan.setter.as_ref()?).filter(|run| self.chooses(run, id))?;
        let mut parts = scan.parts();
        let has_work = sql[parts.next()?.span.clone()].is_ascii() && parts.next().is_some();
        (has_work && scan.class == Class::Plain && scan.effects.len() == 1).then(|| {
            run.answer_query(held);
            AnsweredChoice::Statement
        })
    }

    fn chooses(&self, run: &Run<'_>, id: &str) -> bool {
        matches!(&run.settings[..], [(name, value)] if value == id && self.is_tenant_setting(name.as_bytes()))
    }

    /// Whether `input` runs plain statements up to a Sync. After a choice, given with the unnamed statement that it
    /// has parsed, they must set nothing.
    fn is_plain_batch(&self, input: &[u8], choice: Option<Option<&Arc<Statement>>>) -> bool {
        let mut parsed = Parsed::default();
        choice.flatten().inspect(|&statement| parsed.insert(b"", statement.clone()));
        let (mut at, mut bound) = (0, None);
        for _ in 0..MAX_MESSAGES {
            let Some(frame) = whole(&input[at..]) else { return false };
            at += frame.bytes.len();
            let is_plain = self.inspect(frame.request, &mut parsed, |_, analysis, _| {
                analysis.scan.class == Class::Plain && (choice.is_none() || analysis.scan.effects.is_empty())
            });
            match frame.request {
                Request::Sync => return bound.is_some(),
                Request::Bind(bind) if is_plain == Some(true) => bound = Some(bind.portal),
                Request::Describe(Target::Portal(portal)) | Request::Execute { portal }
                    if bound == Some(portal) => {}
                Request::Parse { .. } | Request::Describe(Target::Statement(_)) | Request::Close(_) => {}
                _ => return false,
            }
        }
        false
    }
}

pub(super) fn whole(input: &[u8]) -> Option<Frame<'_>> {
    frontend::next(input, MAX_SHARED).ok()?.filter(|frame| frame.missing == 0)
}
