//! Asks PostgreSQL for a user's password and tenant, through the operator's `auth.query`.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::OnceCell;
use tokio_postgres::types::Type;
use tokio_postgres::{Client, Row};

use crate::config::tenancy::{TenantName, is_md5_hash};
use crate::config::{AuthQuery, Problem, Secret};
use crate::postgres::dial::{self, DialError};
use crate::protocol::wire::{PgError, SqlState};
use crate::util::with_causes;

/// For connecting and running the query; logins that wait behind it have their own timeout.
const TIMEOUT: Duration = Duration::from_secs(5);
/// Names that anyone may try fill the cache too; past this it starts afresh.
const MAX_CACHED: usize = 20_000;

#[derive(Debug, thiserror::Error)]
enum LookupError {
    #[error(transparent)]
    Dial(#[from] DialError),
    #[error(transparent)]
    Query(#[from] tokio_postgres::Error),
    #[error("no answer within {TIMEOUT:?}")]
    Timeout,
    #[error("column {0} is missing or not text: return name, password[, tenant]")]
    Column(usize),
    /// This and the next concern one user's rows, not the query as a whole.
    #[error("{0}")]
    Rows(&'static str),
    #[error("the tenant: {0}")]
    Tenant(Problem),
}

#[derive(Clone, Default)]
pub(super) struct Found {
    pub(super) passwords: Vec<Secret>,
    pub(super) tenant: Option<TenantName>,
}

/// Logins of one name share a single run of the query. A run that failed holds `None`.
type Answer = Arc<OnceCell<Option<Found>>>;

pub(super) struct Lookup {
    settings: AuthQuery,
    answers: Mutex<HashMap<String, (Instant, Answer)>>,
    /// One connection and one query at a time, so that strangers cannot load the database.
    client: tokio::sync::Mutex<Option<Client>>,
    complained: Mutex<Option<Instant>>,
}

impl Lookup {
    pub(super) fn new(settings: AuthQuery) -> Self {
        Self { settings, answers: Mutex::default(), client: Default::default(), complained: Mutex::default() }
    }

    pub(super) async fn find(&self, name: &str) -> Result<Found, PgError> {
        let answer = self.answer_for(name);
        let run = async || {
            let found = self.run(name).await;
            if let Err(error) = &found {
                self.complain(name, error);
                self.answers.lock().remove(name);
            }
            found.ok()
        };
        answer.get_or_init(run).await.clone().ok_or_else(|| {
            PgError::new(SqlState::CANNOT_CONNECT_NOW, "credentials cannot be looked up at the moment")
                .with_hint("The pooler's log has the cause.")
        })
    }

    /// At most once a second, since any stranger can set it off.
    fn complain(&self, user: &str, error: &LookupError) {
        let mut complained = self.complained.lock();
        if complained.is_none_or(|at| at.elapsed().as_secs() >= 1) {
            *complained = Some(Instant::now());
            tracing::error!(user, cause = with_causes(error), "auth.query gave no usable answer");
        }
    }

    fn answer_for(&self, name: &str) -> Answer {
        let mut answers = self.answers.lock();
        match answers.get(name) {
            Some((asked, answer)) if asked.elapsed() < self.settings.cache => answer.clone(),
            _ => {
                if answers.len() >= MAX_CACHED {
                    answers.clear();
                }
                let answer = Answer::default();
                answers.insert(name.to_owned(), (Instant::now(), answer.clone()));
                answer
            }
        }
    }

    async fn run(&self, name: &str) -> Result<Found, LookupError> {
        let mut kept = self.client.lock().await;
        // Taken out, so that a timeout or an abandoned login closes a connection that may still be busy.
        let idle = kept.take().filter(|client| !client.is_closed());
        let ask = async {
            let client = match idle {
                Some(client) => client,
                None => self.connect().await?,
            };
            let rows = client.query_typed(&self.settings.sql, &[(&name, Type::TEXT)]).await;
            *kept = Some(client);
            let found = read(name, &rows?);
            // Failing the lookup for a fault in one user's rows would show that the user exists.
            let Err(fault @ (LookupError::Rows(_) | LookupError::Tenant(_))) = found else { return found };
            self.complain(name, &fault);
            Ok(Found::default())
        };
        tokio::time::timeout(TIMEOUT, ask).await.map_err(|_| LookupError::Timeout)?
    }

    async fn connect(&self) -> Result<Client, LookupError> {
        let client = dial::connect(&self.settings.url).await?;
        client.batch_execute(&format!("SET statement_timeout = {}", TIMEOUT.as_millis())).await?;
        Ok(client)
    }
}

/// The columns are the name, the password and, optionally, the tenant's name.
fn read(name: &str, rows: &[Row]) -> Result<Found, LookupError> {
    let mut found = Found::default();
    for (number, row) in rows.iter().enumerate() {
        let text = |at: usize| row.try_get::<_, Option<&str>>(at).map_err(|_| LookupError::Column(at + 1));
        let tenant = if row.len() > 2 { text(2)? } else { None };
        let fault = match (tenant.map(str::parse).transpose(), text(1)?) {
            // A query that ignores its parameter must not hand one user's password to another.
            _ if text(0)? != Some(name) => "the row is another user's; filter the query by $1",
            // One password, or two during a rotation.
            _ if number == 2 => "there are more than 2 rows",
            (Err(problem), _) => return Err(LookupError::Tenant(problem)),
            (Ok(tenant), _) if number > 0 && tenant != found.tenant => "two rows name different tenants",
            (_, Some(password)) if is_md5_hash(password) => "an MD5 hash cannot serve a SCRAM login",
            (Ok(tenant), password) => {
                found.tenant = tenant;
                found.passwords.extend(password.map(Secret::new));
                continue;
            }
        };
        return Err(LookupError::Rows(fault));
    }
    Ok(found)
}
