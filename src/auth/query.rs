//! Asks PostgreSQL for a user's password and tenant, through the operator's `auth.query`.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::OnceCell;
use tokio_postgres::types::Type;
use tokio_postgres::{Client, Row};

use crate::backend::dial;
use crate::config::{AuthQuery, Secret};
use crate::telemetry::with_causes;
use crate::tenancy::{TenantName, is_md5_hash};
use crate::wire::{Refusal, SqlState};

/// For connecting and running the query; logins that wait behind it have their own timeout.
const TIMEOUT: Duration = Duration::from_secs(5);
/// Names that anyone may try fill the cache too; past this it starts afresh.
const MAX_CACHED: usize = 20_000;
/// One password, or two during a rotation.
const MAX_ROWS: usize = 2;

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

    pub(super) async fn find(&self, name: &str) -> Result<Found, Refusal> {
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
            Refusal::new(SqlState::CANNOT_CONNECT_NOW, "credentials cannot be looked up at the moment")
                .with_hint("The pooler's log has the cause.")
        })
    }

    /// At most once a second, since any stranger can set it off.
    fn complain(&self, user: &str, cause: &str) {
        let mut complained = self.complained.lock();
        if complained.is_none_or(|at| at.elapsed().as_secs() >= 1) {
            *complained = Some(Instant::now());
            tracing::error!(user, cause, "auth.query gave no usable answer");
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

    async fn run(&self, name: &str) -> Result<Found, String> {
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
            let found = read(name, &rows.map_err(|error| with_causes(&error))?)?;
            Ok(found.inspect_err(|fault| self.complain(name, fault)).unwrap_or_default())
        };
        tokio::time::timeout(TIMEOUT, ask).await.map_err(|_| format!("no answer within {TIMEOUT:?}"))?
    }

    async fn connect(&self) -> Result<Client, String> {
        let client = dial::connect(&self.settings.url).await.map_err(|error| error.to_string())?;
        let limit = format!("SET statement_timeout = {}", TIMEOUT.as_millis());
        client.batch_execute(&limit).await.map_err(|error| with_causes(&error))?;
        Ok(client)
    }
}

/// The columns are the name, the password and, optionally, the tenant's name.
///
/// A fault of the query is an error. A fault in one user's rows is not, or it would show that the user exists.
fn read(name: &str, rows: &[Row]) -> Result<Result<Found, String>, String> {
    let mut found = Found::default();
    for (number, row) in rows.iter().enumerate() {
        let text = |at: usize| {
            let column: Result<Option<&str>, _> = row.try_get(at);
            column.map_err(|_| {
                format!("column {} is missing or not text: return name, password[, tenant]", at + 1)
            })
        };
        let tenant = if row.len() > 2 { text(2)? } else { None };
        let fault = match (tenant.map(str::parse).transpose(), text(1)?) {
            // A query that ignores its parameter must not hand one user's password to another.
            _ if text(0)? != Some(name) => "the row is another user's; filter the query by $1".into(),
            _ if number == MAX_ROWS => format!("there are more than {MAX_ROWS} rows"),
            (Err(problem), _) => format!("the tenant: {problem}"),
            (Ok(tenant), _) if number > 0 && tenant != found.tenant => {
                "two rows name different tenants".into()
            }
            (_, Some(password)) if is_md5_hash(password) => "an MD5 hash cannot serve a SCRAM login".into(),
            (Ok(tenant), password) => {
                found.tenant = tenant;
                found.passwords.extend(password.map(Secret::new));
                continue;
            }
        };
        return Ok(Err(fault));
    }
    Ok(Ok(found))
}
