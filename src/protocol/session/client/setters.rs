//! Stands in for the server when a client only calls `set_config`, to choose its tenant or to name its user.

use std::sync::Arc;

use bytes::{BufMut, BytesMut};

use super::session::Session;
use crate::protocol::session::frontend::{self, Bind, Request, Target};
use crate::protocol::session::parsed::{Arguments, Shape, Statement};
use crate::protocol::statement::{Scope, Setter, TEXT, VARCHAR};
use crate::protocol::wire::read::Reader;
use crate::protocol::wire::tag::backend::*;
use crate::protocol::wire::{self, Header, Setting, to_client};

const UNKNOWN: u32 = 705;

/// The Execute that follows a Bind at once, perhaps after a Describe of its portal.
pub(super) struct Execution {
    /// Of those messages, in bytes.
    pub length: usize,
    pub is_described: bool,
    /// It asks for one row only, which PostgreSQL follows with PortalSuspended.
    pub is_limited: bool,
}

pub(super) enum Following {
    Execution(Execution),
    Incomplete,
    Other,
}

impl Following {
    pub(super) fn read(bind: Bind<'_>, input: &[u8]) -> Self {
        let mut found = Execution { length: 0, is_described: false, is_limited: false };
        loop {
            let next = match frontend::next(&input[found.length..], 0) {
                Ok(Some(next)) => next,
                Ok(None) => return Self::Incomplete,
                Err(_) => return Self::Other,
            };
            found.length += next.bytes.len();
            match next.request {
                Request::Describe(Target::Portal(portal)) if portal == bind.portal && !found.is_described => {
                    found.is_described = true
                }
                Request::Execute { portal } if portal == bind.portal => {
                    return Self::Execution(Execution {
                        is_limited: next.bytes.ends_with(&[0, 0, 0, 1]),
                        ..found
                    });
                }
                _ => return Self::Other,
            }
        }
    }
}

/// The types of a setter's parameters. One is `None` if the client has declared it as other than text.
fn types_of<'a>(setter: &'a Setter, declared: &'a [u8]) -> Option<impl Iterator<Item = Option<u32>> + 'a> {
    let declared = declared.get(2..).filter(|types| types.len() <= 4 * setter.parameters.len())?;
    let mut declared = Reader(declared.len().is_multiple_of(4).then_some(declared)?);
    Some(setter.parameters.iter().map(move |&inferred| match declared.i32().map_or(0, i32::cast_unsigned) {
        0 | UNKNOWN => Some(inferred),
        given @ (TEXT | VARCHAR) => Some(given),
        _ => None,
    }))
}

/// The body of a setter's ParameterDescription. `None` if the client has declared a type other than text.
pub(super) fn parameter_types(setter: &Setter, declared: &[u8]) -> Option<Box<[u8]>> {
    let mut body = (setter.parameters.len() as u16).to_be_bytes().to_vec();
    for oid in types_of(setter, declared)? {
        body.put_u32(oid?);
    }
    Some(body.into())
}

/// Writes a setter's RowDescription.
pub(super) fn describe(setter: &Setter, format: u16, out: &mut BytesMut) {
    to_client::text_columns(out, setter.calls.iter().map(|call| &call.column[..]), format);
}

/// Gives a statement the shape that the server would. False if it is no setter that the pooler can describe.
pub(super) fn learn_shape(statement: &Statement) -> bool {
    let Some(setter) = statement.scan().lone_setter() else { return false };
    let Some(parameters) = parameter_types(setter, &statement.text.types) else { return false };
    statement.shape.get_or_init(|| {
        let mut row = BytesMut::new();
        describe(setter, 0, &mut row);
        Shape::new(parameters, &row[Header::SIZE..])
    });
    true
}

/// The format of the results that a well-formed Bind of this many parameters asks for, if it is one for all.
fn result_format(bound: &[u8], parameters: usize) -> Option<u16> {
    let mut body = Reader(bound);
    let formats = usize::from(body.u16()?);
    (0..formats).try_for_each(|_| (body.u16()? <= 1).then_some(()))?;
    ((formats <= 1 || formats == parameters) && usize::from(body.u16()?) == parameters).then_some(())?;
    (0..parameters).try_for_each(|_| body.value().map(drop))?;
    match body.0 {
        [0, 0] => Some(0),
        [0, 1, 0, format @ (0 | 1)] => Some(u16::from(*format)),
        _ => None,
    }
}

/// PostgreSQL keeps the value of such a setting as it is given. An extension's it may check, or spell otherwise.
fn is_custom(name: &str) -> bool {
    let is_word = |word: &str| {
        word.starts_with(|first: char| first.is_ascii_alphabetic() || first == '_')
            && word.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
    };
    let is_reserved = ["landlord.", "pg_", "plpgsql."].iter().any(|prefix| name.starts_with(prefix));
    name.contains('.') && name.split('.').all(is_word) && !is_reserved
}

/// One run of a setter that changes custom settings for the transaction.
pub(super) struct Run<'a> {
    setter: &'a Setter,
    pub settings: Vec<Setting>,
    format: u16,
}

impl Run<'_> {
    pub(super) fn answer_query(&self, out: &mut BytesMut) {
        self.answer(true, out);
    }

    pub(super) fn answer_bind(&self, execution: &Execution, out: &mut BytesMut) {
        to_client::bare(out, BIND_COMPLETE);
        self.answer(execution.is_described, out);
    }

    fn answer(&self, is_described: bool, out: &mut BytesMut) {
        if is_described {
            describe(self.setter, self.format, out);
        }
        to_client::text_row(out, self.settings.iter().map(|setting| &*setting.1));
        to_client::command_complete(out, "SELECT 1");
    }
}

impl Session {
    pub(super) fn run_in_query<'a>(&self, setter: &'a Setter) -> Option<Run<'a>> {
        self.run(setter, Arguments::default(), 0)
    }

    pub(super) fn run_bound<'a>(&self, statement: &'a Arc<Statement>, bind: Bind<'_>) -> Option<Run<'a>> {
        let setter = statement.scan().lone_setter()?;
        let has_text_parameters = types_of(setter, statement.parameter_types())?.all(|oid| oid.is_some());
        let format = result_format(bind.rest, setter.parameters.len()).filter(|_| has_text_parameters)?;
        self.run(setter, Arguments { bound: bind.rest, types: &[] }, format)
    }

    fn run<'a>(&self, setter: &'a Setter, arguments: Arguments<'_>, format: u16) -> Option<Run<'a>> {
        let speaks_utf8 = || {
            ["client_encoding", "server_encoding"]
                .iter()
                .all(|name| self.reported().get(name) == Some(b"UTF8"))
        };
        let text = |operand| {
            let text = String::from_utf8(arguments.resolve(operand)?.into_owned()).ok()?;
            (!text.contains('\0') && (text.is_ascii() || speaks_utf8())).then_some(text)
        };
        let mut settings = Vec::with_capacity(setter.calls.len());
        for call in &setter.calls {
            let mut name = text(&call.name).filter(|_| call.scope == Scope::Transaction)?;
            name.make_ascii_lowercase();
            settings.push((is_custom(&name).then_some(name)?, text(&call.value)?));
        }
        Some(Run { setter, settings, format })
    }

    /// Answers a Describe of a statement that is a setter.
    pub(super) fn describe_setter(statement: &Statement, out: &mut BytesMut) -> Option<()> {
        let setter = statement.scan().lone_setter().filter(|_| learn_shape(statement))?;
        wire::message(out, PARAMETER_DESCRIPTION, |out| out.extend_from_slice(statement.parameter_types()));
        describe(setter, 0, out);
        Some(())
    }
}
