//! Makes a client's prepared statements exist on whichever server it has.

use std::sync::Arc;

use bytes::BufMut;

use super::cache::{PREFIX, ServerName, Sharing};
use super::ledger::{Fate, Note, Reply};
use super::link::Link;
use super::prepared::{Home, Shape, Statement, hash};
use super::request::{self, Bind, Frame, Request};
use super::requests::Taken;
use super::server::Unnamed;
use crate::protocol::statement::{Class, Effect, Verb, has_fragile_constant, names_a_moment};
use crate::protocol::wire::{self, PgError, SqlState, Status, to_server};

/// The definition of an empty statement, which parses even in a failed transaction.
const EMPTY: &[u8] = &[0, 0, 0];
/// Longer unnamed statements are mostly data, and seldom repeat.
const MAX_REUSED: usize = 16 * 1024;

/// Where a statement that the client named is to be found.
pub(super) enum Whereabouts {
    /// Under the client's own name, if at all.
    AsNamed,
    Cached(ServerName),
    /// Not known until the server has answered.
    Pending,
}

/// The name of the prepared statement that this one executes, if any.
fn executed(statement: &Statement) -> Option<&[u8]> {
    statement.scan.effects.iter().find_map(|located| match &located.effect {
        Effect::Names(Verb::Execute, name) => Some(&name[..]),
        _ => None,
    })
}

impl Link<'_> {
    pub(super) fn close_strays(&mut self, fate: Fate) {
        while let Some(name) = self.server.cache.strays.pop() {
            to_server::about(&mut self.out.to_server, b'C', b'S', &name);
            self.expect(Reply::Ack, fate, Note::Stray(name));
        }
    }

    /// Keeps the client from the statements that another tenant had to itself, and from their texts.
    pub(super) fn drop_others_statements(&mut self) {
        if let Some(profile) = &self.server.profile {
            self.server.cache.serve(&profile.context);
        }
    }

    /// Always parses, so that the client gets today's errors and today's shape.
    pub(super) fn parse_named(&mut self, name: &[u8], definition: &[u8]) {
        let admitted = self.session.names.admit(name, definition, self.session.rules.client_statements);
        if let Err(refusal) = admitted {
            // PostgreSQL finds fault with the text before it looks at the name.
            let temporary = self.server.cache.next_name();
            to_server::parse(&mut self.out.to_server, temporary.as_bytes(), definition);
            self.expect(Reply::Ack, Fate::Swallow, Note::None);
            self.server.cache.strays.push(temporary.as_bytes().into());
            return self.refuse(refusal);
        }
        let statement = Statement::new(definition, Home::Cache, self.session.dialect());
        self.session.names.insert(name.into(), statement.clone());
        self.cache(&statement);
        self.expect(Reply::MadeUp(Some(b'1')), Fate::Forward, Note::Named(name.into()));
    }

    /// `following` is the input after this message.
    pub(super) fn parse_unnamed(&mut self, frame: &Frame<'_>, definition: &[u8], following: &[u8]) {
        let previous = self.session.unnamed.take();
        let repeats = self.session.rules.prepare_unnamed
            && definition.len() <= MAX_REUSED
            && self.session.status != Status::Failed;
        if repeats && let Some(statement) = self.reusable(definition, following) {
            self.session.unnamed = Some(statement);
            self.server.exchange.owes_parse = true;
            return self.expect(Reply::MadeUp(None), Fate::Swallow, Note::Unnamed(previous));
        }
        let mut statement = Statement::new(definition, Home::Unnamed, self.session.dialect());
        let simple = repeats
            && statement.scan.class == Class::Plain
            && !names_a_moment(statement.text(), self.session.dialect());
        if simple && self.server.cache.has_seen(statement.hash) {
            statement = Statement::new(definition, Home::Cache, self.session.dialect());
            self.expect(Reply::MadeUp(None), Fate::Swallow, Note::Unnamed(previous));
            self.cache(&statement);
            self.expect(Reply::MadeUp(Some(b'1')), Fate::Forward, Note::Unnamed(None));
        } else {
            self.lend_executed(&statement);
            self.out.to_server.extend_from_slice(frame.bytes);
            self.note_parsed(&statement);
            self.server.unnamed = Unnamed::Client(Arc::downgrade(&statement));
            self.expect(Reply::Ack, Fate::Forward, Note::Unnamed(previous));
        }
        self.session.unnamed = Some(statement);
    }

    /// The server's copy of an unnamed statement that is bound at once.
    fn reusable(&mut self, definition: &[u8], following: &[u8]) -> Option<Arc<Statement>> {
        let next = request::next(following, 0).ok()??;
        let bound_next =
            matches!(next.request, Request::Bind(Bind { statement: [], .. })) && next.missing == 0;
        if !bound_next || self.session.distrusts_cache || self.server.exchange.probe.settings_in_flux() {
            return None;
        }
        let statement = self.server.cache.shared(hash(definition), definition, &self.server.scope)?;
        (statement.scan.class == Class::Plain
            && statement.scan.effects.is_empty()
            && !names_a_moment(statement.text(), self.session.dialect()))
        .then(|| statement.clone())
    }

    /// Parses a statement into the server's cache, with the parameter types that it had at first.
    fn cache(&mut self, statement: &Arc<Statement>) -> ServerName {
        let is_private = self.server.exchange.probe.settings_in_flux() || executed(statement).is_some();
        let sharing = if is_private { Sharing::Private } else { Sharing::Scope };
        let budget = self.session.rules.server_statements;
        let name = self.server.cache.insert(statement, &self.server.scope, sharing, budget);
        if let Some(profile) = &self.server.profile
            && has_fragile_constant(statement.text(), self.session.dialect())
        {
            self.server.cache.reserve(statement, &self.server.scope, &profile.context);
        }
        self.close_strays(Fate::Swallow);
        self.lend_executed(statement);
        self.parse_again(name.as_bytes(), statement, Note::Cached(statement.clone()));
        if statement.scan.class == Class::Plain {
            to_server::about(&mut self.out.to_server, b'D', b'S', name.as_bytes());
            self.expect(Reply::Description, Fate::Swallow, Note::Shape(statement.clone()));
        }
        name
    }

    fn parse_again(&mut self, name: &[u8], statement: &Statement, note: Note) {
        wire::message(&mut self.out.to_server, b'P', |out| {
            wire::put_cstr(out, name);
            wire::put_cstr(out, statement.text());
            out.put_slice(statement.parameter_types());
        });
        self.note_parsed(statement);
        self.expect(Reply::Ack, Fate::Swallow, note);
    }

    fn note_parsed(&mut self, statement: &Statement) {
        self.server.exchange.has_snapshot |=
            matches!(statement.scan.class, Class::Plain | Class::Utility | Class::Mixed);
    }

    pub(super) fn cached_name(&mut self, statement: &Arc<Statement>) -> ServerName {
        self.server.cache.find(statement, &self.server.scope).unwrap_or_else(|| self.cache(statement))
    }

    /// Sees to it that the server has the statement that the client knows by `name`, or lacks it likewise.
    pub(super) fn locate(&mut self, name: &[u8], statement: Option<&Arc<Statement>>) -> Whereabouts {
        match statement {
            Some(statement) if statement.home == Home::Cache => {
                if let Some(name) = self.server.cache.find(statement, &self.server.scope) {
                    return Whereabouts::Cached(name);
                }
                let name = self.cache(statement);
                if statement.scan.class != Class::Plain {
                    return Whereabouts::Cached(name);
                }
                // The client decodes rows by the shape that it was told, so that is compared first.
                self.barrier();
                return Whereabouts::Pending;
            }
            Some(statement) if self.server.unnamed.is(statement) => {}
            Some(statement) => {
                self.lend_executed(statement);
                self.parse_again(b"", statement, Note::ServerUnnamed);
                self.server.unnamed = Unnamed::Client(Arc::downgrade(statement));
            }
            None if name.is_empty() => {
                to_server::about(&mut self.out.to_server, b'C', b'S', b"");
                self.expect(Reply::Ack, Fate::Swallow, Note::None);
                self.server.unnamed = Unnamed::Unknown;
            }
            None if name.starts_with(PREFIX) => {
                let message =
                    format!("prepared statement \"{}\" does not exist", String::from_utf8_lossy(name));
                self.refuse_next(PgError::new(SqlState::INVALID_STATEMENT_NAME, message));
                return Whereabouts::Pending;
            }
            None => {}
        }
        Whereabouts::AsNamed
    }

    /// Learns a statement's shape, or refuses as PostgreSQL does if it has changed.
    pub(super) fn compare_shape(&mut self, statement: &Arc<Statement>, row: &[u8]) {
        let shape = Shape::new(std::mem::take(&mut self.server.exchange.parameter_types), row);
        if let Err(shape) = statement.shape.set(shape)
            && statement.shape.get() != Some(&shape)
        {
            self.server.cache.evict(statement, &self.server.scope);
            let refusal =
                PgError::new(SqlState::FEATURE_NOT_SUPPORTED, "cached plan must not change result type");
            self.refuse_next(PgError { routine: Some("RevalidateCachedQuery"), ..refusal });
        }
    }

    pub(super) fn close_statement(&mut self, name: &[u8], frame: &Frame<'_>) {
        let note = if name.is_empty() {
            Note::Unnamed(self.session.unnamed.take())
        } else if let Some((name, statement)) = self.session.names.remove(name) {
            self.server.cache.strays.extend(self.server.exchange.lent.take(&name));
            Note::Closed(name, statement)
        } else if name.starts_with(PREFIX) {
            Note::None
        } else {
            // It may have been made by SQL's PREPARE.
            self.server.exchange.probe.holds |= self.session.pin.is_some();
            self.out.to_server.extend_from_slice(frame.bytes);
            return self.expect(Reply::Ack, Fate::Forward, Note::None);
        };
        self.expect(Reply::MadeUp(Some(b'3')), Fate::Forward, note);
    }

    /// Gives the server a statement under the client's own name, for SQL that is about to mention it.
    pub(super) fn lend(&mut self, verb: Verb, name: &[u8]) {
        if verb == Verb::Deallocate {
            self.server.exchange.deallocating.push_back(name.into());
        }
        let Some(statement) = self.session.names.get(name).cloned() else { return };
        if name.starts_with(PREFIX) || self.server.exchange.lent.contains(name) {
            return;
        }
        to_server::about(&mut self.out.to_server, b'C', b'S', name);
        self.expect(Reply::Ack, Fate::Swallow, Note::None);
        if verb == Verb::Execute && self.session.status != Status::Failed {
            self.parse_again(name, &statement, Note::None);
        } else {
            to_server::parse(&mut self.out.to_server, name, EMPTY);
            self.expect(Reply::Ack, Fate::Swallow, Note::None);
        }
        self.server.exchange.lent.insert(name.into());
    }

    /// PostgreSQL learns the result of `EXECUTE name` when it parses that.
    fn lend_executed(&mut self, statement: &Statement) {
        if let Some(name) = executed(statement) {
            self.lend(Verb::Execute, name);
        }
    }

    /// A DEALLOCATE of one statement has succeeded.
    pub(super) fn deallocated(&mut self) {
        let Some(name) = self.server.exchange.deallocating.pop_front() else { return };
        self.server.condemned |= name.starts_with(PREFIX);
        self.session.names.remove(&name);
        self.server.exchange.lent.remove(&name);
    }

    pub(super) fn describe(&mut self, frame: &Frame<'_>, name: &[u8]) -> Taken {
        let statement = self.session.statement(name).cloned();
        // A statement whose table has changed is parsed again to be described.
        self.server.exchange.has_snapshot = true;
        let note = match self.locate(name, statement.as_ref()) {
            Whereabouts::Pending => return Taken::NotYet,
            Whereabouts::Cached(name) => {
                to_server::about(&mut self.out.to_server, b'D', b'S', name.as_bytes());
                Note::Uses
            }
            _ => {
                self.forward(frame);
                statement
                    .filter(|statement| !statement.scan.effects.is_empty())
                    .map_or(Note::None, Note::Types)
            }
        };
        self.expect(Reply::Description, Fate::Forward, note);
        Taken::Yes
    }
}
