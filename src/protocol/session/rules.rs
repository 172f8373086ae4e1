//! What the core is told by the relay that drives it, and how it tells the relay that a connection must end.

use std::sync::Arc;

use crate::protocol::seal::Claims;
use crate::protocol::wire::{Malformed, PgError, Setting, SqlState};
use crate::util::memory::Share;

/// The configuration that the core obeys.
#[derive(Clone, Debug)]
pub struct Rules {
    /// The PostgreSQL setting that carries the tenant's id.
    pub tenant_setting: Box<str>,
    pub max_query_size: usize,
    pub client_statements: Budget,
    pub server_statements: Budget,
    pub prepare_unnamed: bool,
    /// Whether to remember each transaction's latest statement, for the slow-query log.
    pub keep_text: bool,
    /// Whether BEGIN is answered by the pooler, and sent only when it is known where the transaction should run.
    pub defers_begin: bool,
    /// Those of the client's token, which it may not set.
    pub claims: Option<Arc<Claims>>,
    /// Whether code that cannot be read is taken to notify, lest it pass for no tenant's on a shared channel.
    pub marks_opaque: bool,
}

/// The name of a channel of LISTEN, in the database's encoding.
pub type Channel = Arc<[u8]>;

/// A bound on a collection of prepared statements.
#[derive(Clone, Copy, Debug)]
pub struct Budget {
    pub count: usize,
    pub bytes: usize,
}

/// How a login comes by its tenant.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Binding {
    /// It has one, for good.
    Fixed,
    /// It chooses one by setting the tenant's id.
    Service,
    /// It has none and is not held to one, as a maintenance login.
    Free,
}

/// Whose transaction this is.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Context {
    /// The tenant's name, or nothing for work without one.
    pub tenant: Box<str>,
    pub login: Box<str>,
    /// The tenant's id, or nothing.
    pub id: Box<str>,
    /// Settings that the operator gave the tenant.
    pub settings: Vec<Setting>,
    /// Those of the client's token, which are among `settings` too. The client may not set them.
    pub claims: Option<Arc<Claims>>,
    /// The tenant's own schema, if it has one. Its prepared statements then stay its own.
    pub schema: Option<Box<str>>,
    pub may_pin: bool,
    /// Whether the tenant has the server, role and settings that work with no tenant has.
    pub is_like_no_tenant: bool,
    /// Whether the pooler times each statement, and so must hear at once when one ends.
    pub times_statements: bool,
}

/// How a client came by the server for its transaction.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Checkout {
    /// From the pool.
    #[default]
    Fresh,
    /// It has had it since its previous transaction, because it is pinned or in session mode.
    Kept,
}

/// Supplies the value of `landlord.limits` when a statement reads it.
pub trait LimitsSource {
    /// The tenant's limits and what remains of them, as JSON.
    fn limits(&self) -> String;
}

/// Why a client's connection must end.
#[derive(Debug, PartialEq, Eq)]
pub enum End {
    /// The client sent Terminate, or has gone.
    Terminated,
    /// The client is to be told this.
    Fatal(PgError),
    /// The server rejects a setting of the client's or the tenant's.
    BadSetting(PgError),
    /// The server's own FATAL error is on its way to the client already.
    ServerFatal,
}

impl From<Malformed> for End {
    fn from(malformed: Malformed) -> Self {
        Self::Fatal(PgError::new(SqlState::PROTOCOL_VIOLATION, malformed.0))
    }
}

impl LimitsSource for String {
    fn limits(&self) -> String {
        self.clone()
    }
}

pub fn out_of_memory(share: &Share, what: &str) -> PgError {
    let message = format!("the pooler has no memory left for {what}");
    let detail =
        format!("One tenant may use {} bytes (max_tenant_memory), within max_memory.", share.limit());
    PgError::new(SqlState::OUT_OF_MEMORY, message).with_detail(detail)
}

/// The value of a setting in a list, where a later entry overrides an earlier one.
pub(super) fn lookup<'a>(settings: &'a [Setting], name: &str) -> Option<&'a str> {
    settings.iter().rfind(|setting| setting.0 == name).map(|setting| setting.1.as_str())
}
