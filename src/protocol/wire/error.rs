//! Errors that the pooler itself sends to a client.

use std::fmt;

use bytes::{BufMut, BytesMut};

use super::{message, put_cstr};

/// A five-character PostgreSQL error code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct SqlState(pub(crate) &'static str);

impl SqlState {
    pub(crate) const CONNECTION_FAILURE: Self = Self("08006");
    pub(crate) const PROTOCOL_VIOLATION: Self = Self("08P01");
    pub(crate) const FEATURE_NOT_SUPPORTED: Self = Self("0A000");
    pub(crate) const INVALID_PARAMETER_VALUE: Self = Self("22023");
    pub(crate) const UNTRANSLATABLE_CHARACTER: Self = Self("22P05");
    pub(crate) const IN_FAILED_TRANSACTION: Self = Self("25P02");
    pub(crate) const IDLE_IN_TRANSACTION_TIMEOUT: Self = Self("25P03");
    pub(crate) const TRANSACTION_TIMEOUT: Self = Self("25P04");
    pub(crate) const INVALID_STATEMENT_NAME: Self = Self("26000");
    pub(crate) const INVALID_AUTHORIZATION: Self = Self("28000");
    pub(crate) const INVALID_PASSWORD: Self = Self("28P01");
    pub(crate) const INVALID_CATALOG_NAME: Self = Self("3D000");
    pub(crate) const INSUFFICIENT_PRIVILEGE: Self = Self("42501");
    pub(crate) const SYNTAX_ERROR: Self = Self("42601");
    pub(crate) const UNDEFINED_OBJECT: Self = Self("42704");
    pub(crate) const DUPLICATE_STATEMENT: Self = Self("42P05");
    pub(crate) const OUT_OF_MEMORY: Self = Self("53200");
    pub(crate) const TOO_MANY_CONNECTIONS: Self = Self("53300");
    pub(crate) const CONFIGURATION_LIMIT_EXCEEDED: Self = Self("53400");
    pub(crate) const PROGRAM_LIMIT_EXCEEDED: Self = Self("54000");
    pub(crate) const NOT_IN_PREREQUISITE_STATE: Self = Self("55000");
    pub(crate) const QUERY_CANCELED: Self = Self("57014");
    pub(crate) const ADMIN_SHUTDOWN: Self = Self("57P01");
    pub(crate) const CANNOT_CONNECT_NOW: Self = Self("57P03");
    pub(crate) const IDLE_SESSION_TIMEOUT: Self = Self("57P05");
    pub(crate) const CONFIG_FILE_ERROR: Self = Self("F0000");
    pub(crate) const INTERNAL_ERROR: Self = Self("XX000");
}

/// What an error ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Severity {
    /// Nothing fails.
    Warning,
    /// The statement fails and the connection stays usable.
    Error,
    /// The connection closes.
    Fatal,
}

/// An error whose text is safe to show to the client that caused it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct PgError {
    pub(crate) code: SqlState,
    pub(crate) message: String,
    pub(crate) detail: Option<String>,
    pub(crate) hint: Option<String>,
    /// The PostgreSQL function that would have raised it, where drivers go by that.
    pub(crate) routine: Option<&'static str>,
}

impl PgError {
    pub(crate) fn new(code: SqlState, message: impl Into<String>) -> Self {
        Self { code, message: message.into(), detail: None, hint: None, routine: None }
    }

    pub(crate) fn with_detail(self, detail: impl Into<String>) -> Self {
        Self { detail: Some(detail.into()), ..self }
    }

    pub(crate) fn with_hint(self, hint: impl Into<String>) -> Self {
        Self { hint: Some(hint.into()), ..self }
    }

    /// Appends this as an ErrorResponse or NoticeResponse.
    pub(crate) fn write(&self, severity: Severity, out: &mut BytesMut) {
        let (tag, severity) = match severity {
            Severity::Warning => (b'N', "WARNING"),
            Severity::Error => (b'E', "ERROR"),
            Severity::Fatal => (b'E', "FATAL"),
        };
        let fields = [
            (b'S', Some(severity)),
            (b'V', Some(severity)),
            (b'C', Some(self.code.0)),
            (b'M', Some(self.message.as_str())),
            (b'D', self.detail.as_deref()),
            (b'H', self.hint.as_deref()),
            (b'R', self.routine),
        ];
        message(out, tag, |out| {
            for (kind, text) in fields.into_iter().filter_map(|(kind, text)| Some((kind, text?))) {
                out.put_u8(kind);
                put_cstr(out, text);
            }
            out.put_u8(0);
        });
    }
}

impl fmt::Display for PgError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for PgError {}
