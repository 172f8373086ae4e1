//! Holds back the opening of a transaction until it is known where it should run, and sends it once it is.

use std::sync::Arc;

use bytes::BytesMut;

use super::context::Portal;
use super::effects::Arguments;
use super::exchange::Stage;
use super::ledger::{Fate, Note};
use super::link::Link;
use super::planning::Local;
use super::prepared::{Home, Statement, text_of};
use super::request::{self, Bind, Frame, Request, Target};
use super::{Binding, Session};
use crate::protocol::statement::{self, Class, Effect, Ending, Opening, Operand, Scan};
use crate::protocol::wire::{self, PgError, Status, to_client};

/// How many statements are held back before the transaction takes a server anyway, and how long each may be.
const MAX_HELD: usize = 16;
const MAX_HELD_TEXT: usize = 4096;

impl Session {
    /// Whether this statement can be answered now and run later, or never.
    fn can_hold(&self, scan: &Scan, length: usize) -> bool {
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
                self.held.len() < MAX_HELD
                    && length <= MAX_HELD_TEXT
                    && scan.effects.iter().all(|located| is_harmless(&located.effect))
            }
            _ => false,
        }
    }

    fn can_hold_prepared(&self, statement: &Statement) -> bool {
        self.can_hold(&statement.scan, statement.definition.len()) && statement.parameter_types() == [0, 0]
    }

    /// Stands in for the server while a transaction only opens, sets itself up or ends.
    pub(super) fn hold(&mut self, frame: &Frame<'_>, following: &[u8], out: &mut BytesMut) -> Local {
        match frame.request {
            Request::Query(text) if text.len() <= MAX_HELD_TEXT => return self.hold_query(text, out),
            Request::Parse { name, definition } if definition.len() <= MAX_HELD_TEXT => {
                let statement = Statement::new(definition, Home::Cache, self.dialect());
                if !self.can_hold_prepared(&statement) {
                    return Local::NeedsServer;
                }
                match self.name(name, statement) {
                    Ok(()) => to_client::bare(out, b'1'),
                    Err(refusal) => self.fail(frame, &refusal, out),
                }
            }
            Request::Describe(Target::Statement(name))
                if self.statement(name).is_some_and(|held| self.can_hold_prepared(held)) =>
            {
                wire::message(out, b't', |out| out.extend_from_slice(&[0, 0]));
                to_client::bare(out, b'n');
            }
            Request::Bind(bind) if frame.missing == 0 => return self.hold_bound(bind, following, out),
            _ => return Local::NeedsServer,
        }
        Local::Answered(0)
    }

    fn name(&mut self, name: &[u8], statement: Arc<Statement>) -> Result<(), PgError> {
        if name.is_empty() {
            self.unnamed = Some(statement);
        } else {
            self.names.admit(name, &statement.definition, self.rules.client_statements)?;
            self.names.insert(name.into(), statement);
        }
        Ok(())
    }

    fn hold_query(&mut self, text: &[u8], out: &mut BytesMut) -> Local {
        let scan = statement::scan(text, self.dialect());
        if scan.opening == Opening::Nothing && self.status != Status::Idle {
            to_client::bare(out, b'I');
        } else if self.can_hold(&scan, text.len()) {
            self.run_held(Statement::new(&[text, &[0, 0, 0]].concat(), Home::Query, self.dialect()), out);
        } else {
            // A failed transaction in which nothing ran may as well be ended on a server.
            if self.status == Status::Failed && scan.opening == Opening::End {
                self.status = Status::InBlock;
            }
            return Local::NeedsServer;
        }
        self.unnamed = None;
        to_client::ready(out, self.status);
        Local::Answered(0)
    }

    /// There are no portals without a server, so a Bind is answered only together with its Execute.
    fn hold_bound(&mut self, bind: Bind<'_>, following: &[u8], out: &mut BytesMut) -> Local {
        let has_parameters = wire::read::parameter(bind.rest, 1).is_some();
        let Some(statement) =
            self.statement(bind.statement).filter(|held| self.can_hold_prepared(held) && !has_parameters)
        else {
            return Local::NeedsServer;
        };
        let (statement, mut used, mut described) = (statement.clone(), 0, false);
        loop {
            let next = match request::next(&following[used..], 0) {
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
        to_client::bare(out, b'2');
        if described {
            to_client::bare(out, b'n');
        }
        self.run_held(statement, out);
        Local::Answered(used)
    }

    fn run_held(&mut self, statement: Arc<Statement>, out: &mut BytesMut) {
        let tag = match (statement.scan.class, self.status) {
            (Class::Begin(tag), _) => tag,
            (Class::End(Ending::Commit), Status::InBlock) => "COMMIT",
            (Class::End(_), _) => "ROLLBACK",
            _ => "SET",
        };
        to_client::command_complete(out, tag);
        if matches!(statement.scan.class, Class::End(_)) {
            self.held.clear();
            self.status = Status::Idle;
        } else {
            self.held.push(statement);
            self.status = Status::InBlock;
        }
    }
}

impl Link<'_> {
    /// Whether this Parse or Describe must see the transaction that is being held back, with its settings. Only
    /// the statement that is about to choose a tenant is prepared outside it.
    pub(super) fn ends_holding(&self, request: Request<'_>) -> bool {
        let may_choose = |scan: &Scan| {
            self.session.binding == Binding::Service
                && scan.effects.iter().any(|located| matches!(located.effect, Effect::Set { .. }))
        };
        match request {
            _ if self.session.held.is_empty() || self.server.has_run() => false,
            Request::Parse { definition, .. } => {
                !may_choose(&statement::scan(text_of(definition), self.session.dialect()))
            }
            Request::Describe(Target::Statement(name)) => {
                self.session.statement(name).is_none_or(|statement| !may_choose(&statement.scan))
            }
            _ => false,
        }
    }

    /// Opens the transaction that was held back, if any, and then sends what the next statement needs.
    pub(super) fn start_running(&mut self, provide: impl FnOnce(&mut Self)) {
        if !self.server.has_run() && !self.session.held.is_empty() {
            self.prepare_for_block(self.session.held.iter().any(|held| held.scan.modes.is_some()));
            for index in 0..self.session.held.len() {
                let statement = self.session.held[index].clone();
                let name = self.cached_name(&statement);
                let _ = self.vet(&statement.scan, Arguments::default());
                // A Query leaves no portal behind.
                let portal = if statement.home == Home::Query { Portal::Own } else { Portal::Unnamed };
                self.run_named(name.as_bytes(), &[], portal, Fate::Swallow, Note::None);
                self.server.exchange.in_block = true;
            }
        }
        provide(self);
        (self.server.exchange.stage, self.server.has_leftovers) = (Stage::Running, true);
    }
}
