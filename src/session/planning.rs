//! Reads a client that has no server: answers what needs none, and says what the rest needs.

use std::sync::Arc;

use bytes::BytesMut;

use super::lookahead::Need;
use super::prepared::{Home, Statement};
use super::request::{self, Bind, Frame, Request, Target};
use super::{End, Host, Session};
use crate::statement::{self, Class, Effect, Ending, LIMITS_SETTING, Opening, Operand, Scan};
use crate::wire::{self, Refusal, Severity, SqlState, Status, to_client};

/// How many statements are held back before the transaction takes a server anyway, and how long each may be.
const MAX_HELD: usize = 16;
const MAX_HELD_TEXT: usize = 4096;

pub(crate) enum Plan {
    /// Nothing can be done until more bytes arrive.
    Wait,
    Server(Need),
}

/// The result of trying to answer a message without a server.
enum Local {
    /// It was answered, together with this many bytes after it.
    Answered(usize),
    Incomplete,
    NeedsServer,
}

impl Session {
    /// Answers what it can, and returns how many bytes that took and what the rest needs.
    pub(crate) fn plan(&mut self, input: &[u8], out: &mut BytesMut) -> Result<(usize, Plan), End> {
        let mut used = 0;
        loop {
            used += self.drop_remainder(&input[used..]);
            let Some(frame) = request::next(&input[used..], self.rules.max_query_size)? else {
                return Ok((used, Plan::Wait));
            };
            let end = used + frame.bytes.len();
            match self.answer(&frame, &input[end..], out)? {
                Local::Answered(more) => used = end + more,
                Local::Incomplete => return Ok((used, Plan::Wait)),
                Local::NeedsServer => {
                    return Ok((used, self.need(&input[used..]).map_or(Plan::Wait, Plan::Server)));
                }
            }
        }
    }

    /// Fails the message that `input` starts with, which [`Session::plan`] wanted a server for. Returns how
    /// many bytes that took.
    pub(crate) fn refuse(
        &mut self,
        input: &[u8],
        refusal: &Refusal,
        out: &mut BytesMut,
    ) -> Result<usize, End> {
        let Some(frame) = request::next(input, self.rules.max_query_size)? else { return Ok(0) };
        // What was sent behind a BEGIN without waiting must not run, and commit, outside its transaction.
        if self.status == Status::Idle && self.opens_block_for_more(input) {
            self.status = Status::InBlock;
        }
        self.fail(&frame, refusal, out);
        Ok(frame.bytes.len())
    }

    /// Answers the message that `input` starts with if it is a lone `SHOW landlord.limits`, so that a tenant
    /// that is over its limits can read them. Returns how many bytes that took.
    pub(crate) fn show_limits(&mut self, input: &[u8], host: &dyn Host, out: &mut BytesMut) -> Option<usize> {
        const MAX_LENGTH: usize = 64;
        let frame =
            request::next(input, MAX_LENGTH).ok().flatten().filter(|_| self.status == Status::Idle)?;
        let Request::Query(text) = frame.request else { return None };
        statement::is_show_limits(text).then(|| {
            to_client::text_result(out, LIMITS_SETTING, &host.limits());
            to_client::command_complete(out, "SHOW");
            to_client::ready(out, self.status);
            self.unnamed = None;
            frame.bytes.len()
        })
    }

    pub(super) fn drop_remainder(&mut self, input: &[u8]) -> usize {
        let count = self.dropping.min(input.len());
        self.dropping -= count;
        count
    }

    pub(super) fn statement(&self, name: &[u8]) -> Option<&Arc<Statement>> {
        if name.is_empty() { self.unnamed.as_ref() } else { self.names.get(name) }
    }

    fn fail(&mut self, frame: &Frame<'_>, refusal: &Refusal, out: &mut BytesMut) {
        refusal.write(Severity::Error, out);
        self.dropping = frame.missing;
        if self.status == Status::InBlock {
            self.status = Status::Failed;
        }
        if matches!(frame.request, Request::Query(_) | Request::Parse { name: [], .. }) {
            self.unnamed = None;
        }
        match frame.request {
            Request::Query(_) | Request::FunctionCall => to_client::ready(out, self.status),
            _ => self.skipping = true,
        }
    }

    fn answer(&mut self, frame: &Frame<'_>, following: &[u8], out: &mut BytesMut) -> Result<Local, End> {
        match frame.request {
            Request::Terminate => return Err(End::Terminated),
            Request::Sync => {
                self.skipping = false;
                to_client::ready(out, self.status);
            }
            Request::Flush | Request::CopyData | Request::CopyEnd => self.dropping = frame.missing,
            _ if self.skipping => self.dropping = frame.missing,
            // A pinned server may have a statement or a cursor of that name.
            Request::Close(target) if self.pin.is_none() || self.status == Status::Failed => {
                match target {
                    Target::Statement([]) => self.unnamed = None,
                    Target::Statement(name) => drop(self.names.remove(name)),
                    Target::Portal(_) => {}
                }
                to_client::bare(out, b'3');
            }
            _ if !self.rules.hold_begin && self.status == Status::Idle => return Ok(Local::NeedsServer),
            _ => match self.hold(frame, following, out) {
                Local::NeedsServer if self.status == Status::Failed => {
                    let message =
                        "current transaction is aborted, commands ignored until end of transaction block";
                    self.fail(frame, &Refusal::new(SqlState::IN_FAILED_TRANSACTION, message), out);
                }
                local => return Ok(local),
            },
        }
        Ok(Local::Answered(0))
    }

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
    fn hold(&mut self, frame: &Frame<'_>, following: &[u8], out: &mut BytesMut) -> Local {
        match frame.request {
            Request::Query(text) if text.len() <= MAX_HELD_TEXT => {
                let scan = statement::scan(text, self.backslash());
                if scan.opening == Opening::Nothing && self.status != Status::Idle {
                    to_client::bare(out, b'I');
                } else if self.can_hold(&scan, text.len()) {
                    self.run_held(
                        Statement::new(&[text, &[0, 0, 0]].concat(), Home::Cache, self.backslash()),
                        out,
                    );
                } else {
                    // A failed transaction in which nothing ran may as well be ended on a server.
                    if self.status == Status::Failed && scan.opening == Opening::End {
                        self.status = Status::InBlock;
                    }
                    return Local::NeedsServer;
                }
                self.unnamed = None;
                to_client::ready(out, self.status);
            }
            Request::Parse { name, definition } if definition.len() <= MAX_HELD_TEXT => {
                let statement = Statement::new(definition, Home::Cache, self.backslash());
                if !self.can_hold_prepared(&statement) {
                    return Local::NeedsServer;
                }
                if name.is_empty() {
                    self.unnamed = Some(statement);
                } else if let Err(refusal) = self.names.admit(name, definition, self.rules.client_statements)
                {
                    self.fail(frame, &refusal, out);
                    return Local::Answered(0);
                } else {
                    self.names.insert(name.into(), statement);
                }
                to_client::bare(out, b'1');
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
