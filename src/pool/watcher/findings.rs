//! Lists what a model exposes to tenants' roles, for the log, the console and the metrics.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::check::THREADS;
use crate::config::{DatabaseName, Host};
use crate::pool::registry::Pools;
use crate::pool::schema::{DatabaseSchema, SchemaKey};
use crate::protocol::model::{Exposure, Model, UnprotectedTables};
use crate::util::run_blocking_limited;

/// A migration creates a table in one statement and protects it in the next.
const SETTLE: Duration = Duration::from_millis(250);
/// After each listing it rests this many times as long as that took.
const REST_FACTOR: u32 = 4;
/// The most lines of each kind that one listing logs.
const MAX_LINES: usize = 100;

type Findings = BTreeMap<Exposure, Arc<str>>;

/// What becomes of a tenant's statement that reaches a finding.
#[derive(Clone, Copy)]
pub(crate) enum Verdict {
    Refused,
    /// By `unprotected_tables`.
    Allowed,
    /// It is served, because the exposure is not certain.
    Warning,
}

impl Verdict {
    pub(crate) const ALL: [Self; 3] = [Self::Refused, Self::Allowed, Self::Warning];

    fn of(exposure: &Exposure, unprotected_tables: UnprotectedTables) -> Self {
        match unprotected_tables {
            _ if !exposure.cause.is_certain() => Self::Warning,
            UnprotectedTables::Refuse => Self::Refused,
            UnprotectedTables::Allow => Self::Allowed,
        }
    }

    pub(crate) fn as_str(self) -> &'static str {
        match self {
            Self::Refused => "refused",
            Self::Allowed => "allowed",
            Self::Warning => "warning",
        }
    }
}

/// The findings in one PostgreSQL database.
pub(crate) struct ExposureView {
    pub(crate) database: DatabaseName,
    pub(crate) hosts: Vec<Host>,
    pub(crate) server_database: String,
    unprotected_tables: UnprotectedTables,
    /// Exposures and warnings, each with the first role that has it.
    pub(crate) findings: Arc<Findings>,
}

impl ExposureView {
    pub(crate) fn verdict(&self, exposure: &Exposure) -> Verdict {
        Verdict::of(exposure, self.unprotected_tables)
    }
}

impl Pools {
    pub(crate) fn exposures(&self) -> Vec<ExposureView> {
        let config = self.published.config();
        let view = |schema: Arc<DatabaseSchema>| {
            let SchemaKey { name, hosts, database, .. } = schema.key.clone();
            let unprotected_tables = config.databases.get(&name)?.unprotected_tables;
            let findings = schema.findings.lock().clone();
            Some(ExposureView {
                database: name,
                hosts,
                server_database: database,
                unprotected_tables,
                findings,
            })
        };
        let mut views: Vec<_> = self.schemas.all().into_iter().filter_map(view).collect();
        views.sort_by(|a, b| (&a.database, &a.server_database).cmp(&(&b.database, &b.server_database)));
        views
    }
}

/// Keeps a database's findings up to date, apart from the checks so that no client waits for it.
pub(super) async fn report(schema: &Arc<DatabaseSchema>) {
    loop {
        schema.findings_outdated.notified().await;
        sleep(SETTLE).await;
        let (start, schema) = (Instant::now(), schema.clone());
        run_blocking_limited(&THREADS, move || update(&schema)).await;
        sleep(start.elapsed() * REST_FACTOR).await;
    }
}

fn update(schema: &DatabaseSchema) {
    let reading = schema.reading();
    if !reading.model.is_read() {
        return;
    }
    let new = Arc::new(list(&reading.model, &schema.tenant_roles()));
    let old = std::mem::replace(&mut *schema.findings.lock(), new.clone());
    let (database, server_database) = (&schema.key.name, &*schema.key.database);

    let mut found: Vec<_> = new.iter().filter(|(exposure, _)| !old.contains_key(exposure)).collect();
    found.sort_by_key(|(exposure, _)| !exposure.cause.is_certain());
    for (exposure, role) in found.iter().take(MAX_LINES) {
        let message = match Verdict::of(exposure, reading.occupancy.policy.unprotected_tables) {
            Verdict::Refused => "a relation is exposed, and tenants' statements on it are refused",
            Verdict::Allowed => "a relation is exposed, and unprotected_tables allows it",
            Verdict::Warning => "a relation may be exposed",
        };
        let (Exposure { relation, problem, fix, .. }, role): (_, &str) = (exposure, role);
        tracing::warn!(%database, server_database, role, relation, problem, fix, "{message}");
    }
    let mended: Vec<_> = old.keys().filter(|exposure| !new.contains_key(exposure)).collect();
    for Exposure { relation, problem, .. } in mended.iter().take(MAX_LINES) {
        tracing::info!(%database, server_database, relation, problem, "an exposure is mended");
    }
    if found.len().max(mended.len()) > MAX_LINES {
        let (found, mended) = (found.len(), mended.len());
        tracing::warn!(%database, server_database, found, mended, "too many exposures to log: see SHOW EXPOSURES");
    }
}

fn list(model: &Model, roles: &[Arc<str>]) -> Findings {
    let mut findings = Findings::new();
    for role in roles {
        for exposure in model.exposures(role).into_iter().chain(model.warnings(role)) {
            findings.entry(exposure).or_insert_with(|| role.clone());
        }
    }
    findings
}
