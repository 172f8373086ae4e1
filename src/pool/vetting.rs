//! Opens a server for a pool, and checks that it is fit to join.

use std::sync::Arc;

use tokio::time::timeout;

use super::Server;
use super::backend::Backend;
use super::instance::Instance;
use super::schema::SchemaView;
use super::server::Output;
use super::server_login::Greeting;
use crate::config::ServerUrl;
use crate::postgres::dial::{self, DialError, ask};
use crate::protocol::seal::{SealKeys, Sealer};
use crate::protocol::session::{ServerState, StatementListSource};
use crate::protocol::wire::{PgError, SqlState};

/// The backend's pid, the first role within reach that escapes row security, and
/// whether the database has been hardened.
const VETTING_SQL: &str = "\
    SELECT pg_catalog.pg_backend_pid(), r.rolname, r.rolsuper, \
    NOT pg_catalog.has_function_privilege('pg_catalog.pg_prepared_statement()', 'EXECUTE') \
    FROM (VALUES (1)) AS one LEFT JOIN pg_catalog.pg_roles AS r ON (r.rolsuper OR r.rolbypassrls) \
    AND pg_catalog.pg_has_role(SESSION_USER, r.oid, CASE WHEN \
    pg_catalog.current_setting('server_version_num')::pg_catalog.int4 OPERATOR(pg_catalog.<) 160000 \
    THEN 'MEMBER' ELSE 'SET' END) \
    ORDER BY r.rolname OPERATOR(pg_catalog.<>) SESSION_USER LIMIT 1";

#[derive(Debug, thiserror::Error)]
pub(super) enum OpenError {
    #[error(transparent)]
    Dial(#[from] DialError),
    /// Tenants would not be isolated on this server.
    #[error("{0}")]
    UnsafeRole(PgError),
}

impl OpenError {
    /// Whether the role is no longer to be used at all, unlike one whose password has merely changed.
    pub(super) fn bars_role(&self) -> bool {
        match self {
            Self::Dial(error) => error.is_unauthorized() && error.is_about_role(),
            Self::UnsafeRole(_) => true,
        }
    }
}

pub(super) struct Vetted {
    pub(super) server: Box<Server>,
    pub(super) greeting: Greeting,
    pub(super) backend: Backend,
}

/// What a server must be to join a pool.
pub(super) struct Requirements<'a> {
    /// It serves tenants: row security must bind its role, and its session must be its own.
    pub(super) row_security: bool,
    pub(super) seal: Option<&'a SealKeys>,
}

impl Server {
    pub(super) async fn open(
        url: &ServerUrl,
        required: Requirements<'_>,
        schema: Arc<SchemaView>,
    ) -> Result<Vetted, OpenError> {
        let mut dialed = dial::dial(url).await?;
        let _proof = match required.row_security {
            true => dialed.prove_private(url).await.map_err(explain_pooler)?,
            false => None,
        };
        let dial::Dialed { mut stream, parameters, canceller, key_pid } = dialed;
        let sql = match required.seal {
            Some(_) => format!("{VETTING_SQL}; {}", Sealer::BINDING_SQL),
            None => VETTING_SQL.to_owned(),
        };
        let asking = async { Ok((ask(&mut stream, &sql).await?, Instance::read(&mut stream).await?)) };
        let answer = timeout(url.connect_timeout, asking).await;
        let (columns, instance) = answer.unwrap_or(Err(DialError::Timeout(url.connect_timeout)))?;
        let strange = || DialError::Protocol("a strange reply to the role check".into());
        let [Some(pid), unsafe_role, superuser, Some(hardened), binding @ ..] = &columns[..] else {
            return Err(strange().into());
        };
        dial::check_target(url.target, instance.is_standby, instance.is_read_only)?;
        if let Some(role) = unsafe_role.as_ref().filter(|_| required.row_security) {
            return Err(OpenError::UnsafeRole(unsafe_role_error(
                &url.user,
                role,
                superuser.as_deref() == Some("t"),
            )));
        }
        let seal = match (required.seal, binding) {
            (None, _) => None,
            (Some(keys), [Some(binding)]) => Some(Sealer::new(keys, binding)),
            (Some(_), _) => return Err(strange().into()),
        };
        let (pid, greeting) = (pid.parse().map_err(|_| strange())?, Greeting::from(parameters.as_slice()));
        let session = ServerState::new(
            &parameters,
            if hardened == "t" { StatementListSource::Hardened } else { StatementListSource::Catalog },
        );
        let address = stream.tcp_socket().and_then(|socket| socket.peer_addr().ok()).map(|peer| peer.ip());
        let is_private = required.row_security || key_pid == pid;
        let backend = Backend { pid: is_private.then_some(pid), address, instance };
        let user_timeout = url.tcp.user_timeout_millis.is_none().then(|| dial::default_user_timeout(url.tcp));
        let (liveness, output) = (Arc::default(), Output::default());
        let server =
            Self { stream, pid, canceller, seal, session, schema, liveness, output, user_timeout, _proof };
        Ok(Vetted { server: Box::new(server), greeting, backend })
    }
}

fn explain_pooler(error: DialError) -> OpenError {
    let DialError::TransactionPooler = error else { return error.into() };
    let message = "refusing to pool tenants: the database's url leads to a transaction pooler, \
        where one tenant's session state would reach another";
    OpenError::UnsafeRole(PgError::new(SqlState::CONNECTION_FAILURE, message).with_hint(dial::POOLER_ADVICE))
}

fn unsafe_role_error(login: &str, role: &str, superuser: bool) -> PgError {
    let what = if superuser { "is a superuser" } else { "has BYPASSRLS" };
    let through = if login == role { String::new() } else { format!("can SET ROLE to \"{role}\", which ") };
    let message = format!(
        "refusing to pool tenants: server role \"{login}\" {through}{what} and so ignores row-level security"
    );
    PgError::new(SqlState::INVALID_AUTHORIZATION, message)
        .with_hint("Put a role with NOSUPERUSER NOBYPASSRLS in the database's url.")
}
