//! Answers the opening of a transaction, and keeps it until it is known where the transaction should run.

use std::sync::Arc;

use bytes::BytesMut;

use super::session::Session;
use crate::protocol::session::frontend::{self, Bind, Frame, Request, Target};
use crate::protocol::session::parsed::{Home, Statement};
use crate::protocol::session::text::{NO_TYPES, Text};
use crate::protocol::statement::{Class, Effect, Ending, Operand, Purpose, Scan};
use crate::protocol::wire::tag::backend::*;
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

impl Session {
    /// Whether this statement can be answered now and run later, or never.
    fn can_defer(&self, scan: &Scan, length: usize) -> bool {
        let is_harmless = |effect: &Effect| match effect {
            Effect::Set { name: Operand::Constant(name), .. } => {
                !self.is_tenant_setting(name)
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
                    && scan.effects.iter().all(|located| is_harmless(&located.effect))
            }
            _ => false,
        }
    }

    fn can_defer_prepared(&self, statement: &Statement) -> bool {
        self.can_defer(statement.scan(), statement.text.size()) && statement.parameter_types() == NO_TYPES
    }

    /// Stands in for the server while a transaction only opens, sets itself up or ends.
    pub(super) fn defer(&mut self, frame: &Frame<'_>, following: &[u8], out: &mut BytesMut) -> Local {
        match frame.request {
            Request::Query(text) if text.len() <= MAX_DEFERRED_TEXT => return self.defer_query(text, out),
            Request::Parse { name, sql, types } if sql.len() <= MAX_DEFERRED_TEXT => {
                let statement = Statement::new(Text::new(sql, types, self.dialect()), Home::Cache);
                if !self.can_defer_prepared(&statement) {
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
            Request::Bind(bind) if frame.missing == 0 => return self.defer_bound(bind, following, out),
            _ => return Local::NeedsServer,
        }
        Local::Answered(0)
    }

    fn defer_query(&mut self, sql: &[u8], out: &mut BytesMut) -> Local {
        let text = Text::new(sql, NO_TYPES, self.dialect());
        let scan = &text.analysis.scan;
        let first = scan.parts().next().map(|part| part.purpose);
        if first.is_none() && self.status != Status::Idle {
            to_client::bare(out, EMPTY_QUERY_RESPONSE);
        } else if self.can_defer(scan, sql.len()) {
            self.complete(Statement::new(text, Home::Query), out);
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
    fn defer_bound(&mut self, bind: Bind<'_>, following: &[u8], out: &mut BytesMut) -> Local {
        let has_parameters = wire::read::parameter(bind.rest, 1).is_some();
        let fits = |statement: &&Arc<Statement>| self.can_defer_prepared(statement) && !has_parameters;
        let Some(statement) = self.statements.get(bind.statement).filter(fits).cloned() else {
            return Local::NeedsServer;
        };
        let (mut used, mut described) = (0, false);
        loop {
            let next = match frontend::next(&following[used..], 0) {
                Ok(Some(next)) => next,
                Ok(None) => return Local::Incomplete,
                Err(_) => return Local::NeedsServer,
            };
            used += next.bytes.len();
            match next.request {
                Request::Describe(Target::Portal(portal)) if portal == bind.portal && !described => {
                    described = true
                }
                Request::Execute { portal } if portal == bind.portal => break,
                _ => return Local::NeedsServer,
            }
        }
        to_client::bare(out, BIND_COMPLETE);
        if described {
            to_client::bare(out, NO_DATA);
        }
        self.complete(statement, out);
        Local::Answered(used)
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
            self.deferred.push(statement);
            self.status = Status::InBlock;
        }
    }
}
