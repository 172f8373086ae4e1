//! Answers the opening of a transaction, and keeps it until it is known where the transaction should run.

use std::sync::Arc;

use bytes::BytesMut;

use super::session::Session;
use super::setters::{Following, Run, learn_shape};
use crate::protocol::session::frontend::{Bind, Frame, Request, Target};
use crate::protocol::session::parsed::{Home, Statement};
use crate::protocol::session::rules::Binding;
use crate::protocol::session::text::{NO_TYPES, Text};
use crate::protocol::statement::{Class, Effect, Ending, Modes, Operand, Purpose, Scan};
use crate::protocol::wire::tag::backend::*;
use crate::protocol::wire::tag::frontend::BIND;
use crate::protocol::wire::{self, Status, to_client};

/// How many statements are deferred before the transaction takes a server anyway, and how long each may be.
const MAX_DEFERRED: usize = 16;
const MAX_DEFERRED_TEXT: usize = 4096;

/// The result of trying to answer a message without a server.
pub(super) enum Local {
    /// It was answered, together with this many bytes after it.
    Answered(usize),
    Incomplete,
    NeedsServer,
}

/// One step of a transaction's opening.
pub enum Deferred {
    /// BEGIN, SET TRANSACTION or SET LOCAL.
    Statement(Arc<Statement>),
    /// A custom setting and its value, from `set_config` for the transaction.
    Setting(String, String),
    /// The same for the tenant's id.
    Choice(Box<str>),
}

impl Deferred {
    pub fn modes(&self) -> Option<Modes> {
        if let Self::Statement(statement) = self { statement.scan().modes } else { None }
    }
}

/// Tells whether the login may act for the tenant with this id.
pub(super) type MayChoose<'a> = &'a mut dyn FnMut(&str) -> bool;

impl Session {
    /// The id of the tenant that the deferred opening has chosen.
    pub(in crate::protocol::session) fn deferred_choice(&self) -> Option<&str> {
        self.deferred.iter().find_map(|step| if let Deferred::Choice(id) = step { Some(&**id) } else { None })
    }

    fn is_claim(&self, name: &[u8]) -> bool {
        self.rules
            .claims
            .as_ref()
            .zip(str::from_utf8(name).ok())
            .is_some_and(|(claims, name)| claims.has(name))
    }

    /// Whether this statement can be answered now and run later, or never.
    fn can_defer(&self, scan: &Scan, length: usize) -> bool {
        let is_harmless = |effect: &Effect| match effect {
            Effect::Set { name: Operand::Constant(name), .. } => {
                !self.is_tenant_setting(name)
                    && !self.is_claim(name)
                    && !name.starts_with(b"landlord.")
                    && !name.starts_with(b"transaction_")
            }
            _ => false,
        };
        match (scan.class, self.status) {
            (Class::Begin(_), Status::Idle) | (Class::End(_), Status::InBlock | Status::Failed) => true,
            (Class::SetLocal, Status::InBlock) => {
                self.deferred.len() < MAX_DEFERRED
                    && length <= MAX_DEFERRED_TEXT
                    && (scan.modes.is_none()
                        || self.deferred.iter().all(|step| matches!(step, Deferred::Statement(_))))
                    && scan.effects.iter().all(|located| is_harmless(&located.effect))
            }
            _ => false,
        }
    }

    fn can_defer_prepared(&self, statement: &Statement) -> bool {
        self.can_defer(statement.scan(), statement.text.size()) && statement.parameter_types() == NO_TYPES
    }

    /// Stands in for the server while a transaction only opens, sets itself up or ends.
    pub(super) fn defer(
        &mut self,
        frame: &Frame<'_>,
        following: &[u8],
        may_choose: MayChoose<'_>,
        out: &mut BytesMut,
    ) -> Local {
        match frame.request {
            Request::Query(text) if text.len() <= MAX_DEFERRED_TEXT => {
                return self.defer_query(text, may_choose, out);
            }
            Request::Parse { name, sql, types } if sql.len() <= MAX_DEFERRED_TEXT => {
                let statement = Statement::new(Text::new(sql, types, self.dialect()), Home::Cache);
                if !self.can_defer_prepared(&statement) && !self.prepares_setter(name, &statement, following)
                {
                    return Local::NeedsServer;
                }
                if let Err(refusal) =
                    self.statements.admit(name, statement.text.size(), self.rules.client_statements)
                {
                    self.fail(frame, &refusal, out);
                } else {
                    self.statements.insert(name, statement);
                    to_client::bare(out, PARSE_COMPLETE);
                }
            }
            Request::Describe(Target::Statement(name))
                if self.statements.get(name).is_some_and(|statement| self.can_defer_prepared(statement)) =>
            {
                wire::message(out, PARAMETER_DESCRIPTION, |out| out.extend_from_slice(NO_TYPES));
                to_client::bare(out, NO_DATA);
            }
            Request::Describe(Target::Statement(name)) if self.status != Status::Failed => {
                let described = self.statements.get(name).and_then(|known| Self::describe_setter(known, out));
                return described.map_or(Local::NeedsServer, |()| Local::Answered(0));
            }
            Request::Bind(bind) if frame.missing == 0 => {
                return self.defer_bound(bind, following, may_choose, out);
            }
            _ => return Local::NeedsServer,
        }
        Local::Answered(0)
    }

    /// An unnamed setter that is bound at once, outside a block, is left to the transaction that it starts.
    fn prepares_setter(&self, name: &[u8], statement: &Statement, following: &[u8]) -> bool {
        let starts_batch = self.status == Status::Idle && name.is_empty() && following.first() == Some(&BIND);
        !starts_batch && self.status != Status::Failed && learn_shape(statement)
    }

    /// Notes the settings of a setter, if they can wait.
    fn defer_run(&mut self, run: &Run<'_>, may_choose: MayChoose<'_>) -> bool {
        let is_choice = |name: &String| self.is_tenant_setting(name.as_bytes());
        let mut choices = run.settings.iter().filter(|setting| is_choice(&setting.0));
        let is_first_choice =
            self.binding == Binding::Service && self.pin.is_none() && self.deferred_choice().is_none();
        let can_wait = self.status == Status::InBlock
            && self.deferred.len() + run.settings.len() <= MAX_DEFERRED
            && run.settings.iter().all(|(name, value)| {
                name.len() + value.len() <= MAX_DEFERRED_TEXT && !self.is_claim(name.as_bytes())
            })
            && choices
                .next()
                .is_none_or(|(_, id)| is_first_choice && choices.next().is_none() && may_choose(id));
        if can_wait {
            for (name, value) in &run.settings {
                self.deferred.push(match self.is_tenant_setting(name.as_bytes()) {
                    true => Deferred::Choice(value.as_str().into()),
                    false => Deferred::Setting(name.clone(), value.clone()),
                });
            }
            if self.deferred_choice().is_some() {
                self.choice_succeeded();
            }
            self.tally.statements += 1;
            self.tally.rows += 1;
        }
        can_wait
    }

    fn defer_query(&mut self, sql: &[u8], may_choose: MayChoose<'_>, out: &mut BytesMut) -> Local {
        let text = Text::of_query(sql, self.dialect());
        let scan = &text.analysis.scan;
        let first = scan.parts().next().map(|part| part.purpose);
        if first.is_none() && self.status != Status::Idle {
            to_client::bare(out, EMPTY_QUERY_RESPONSE);
        } else if self.can_defer(scan, sql.len()) {
            self.complete(Statement::new(Text::new(sql, NO_TYPES, self.dialect()), Home::Query), out);
        } else if let Some(run) = scan.lone_setter().and_then(|setter| self.run_in_query(setter))
            && self.defer_run(&run, may_choose)
        {
            run.answer_query(out);
        } else {
            // A failed transaction in which nothing ran may as well be ended on a server.
            if self.status == Status::Failed && matches!(first, Some(Purpose::End(_))) {
                self.status = Status::InBlock;
            }
            return Local::NeedsServer;
        }
        self.statements.remove(b"");
        to_client::ready(out, self.status);
        Local::Answered(0)
    }

    /// There are no portals without a server, so a Bind is answered only together with its Execute.
    fn defer_bound(
        &mut self,
        bind: Bind<'_>,
        following: &[u8],
        may_choose: MayChoose<'_>,
        out: &mut BytesMut,
    ) -> Local {
        let Some(statement) = self.statements.get(bind.statement).cloned() else { return Local::NeedsServer };
        let run = (self.status == Status::InBlock).then(|| self.run_bound(&statement, bind)).flatten();
        let has_parameters = wire::read::parameter(bind.rest, 1).is_some();
        if run.is_none() && (has_parameters || !self.can_defer_prepared(&statement)) {
            return Local::NeedsServer;
        }
        let execution = match Following::read(bind, following) {
            Following::Execution(execution) => execution,
            Following::Incomplete => return Local::Incomplete,
            Following::Other => return Local::NeedsServer,
        };
        match run {
            Some(run) if execution.is_limited || !self.defer_run(&run, may_choose) => {
                return Local::NeedsServer;
            }
            Some(run) => run.answer_bind(&execution, out),
            None => {
                to_client::bare(out, BIND_COMPLETE);
                if execution.is_described {
                    to_client::bare(out, NO_DATA);
                }
                self.complete(statement.clone(), out);
            }
        }
        Local::Answered(execution.length)
    }

    fn complete(&mut self, statement: Arc<Statement>, out: &mut BytesMut) {
        let tag = match (statement.scan().class, self.status) {
            (Class::Begin(tag), _) => tag,
            (Class::End(Ending::Commit), Status::InBlock) => "COMMIT",
            (Class::End(_), _) => "ROLLBACK",
            _ => "SET",
        };
        to_client::command_complete(out, tag);
        if matches!(statement.scan().class, Class::End(_)) {
            self.deferred.clear();
            self.status = Status::Idle;
        } else {
            self.deferred.push(Deferred::Statement(statement));
            self.status = Status::InBlock;
        }
    }
}
