//! Audits a database for faults that break isolation: first by its catalog, then by trying.

mod bypasses;
mod detection;
mod exposures;
mod finding;
mod inventory;
mod ownership;
mod plan;
mod pooling;
mod probe;
mod roles;
mod snapshot;
mod step;
mod tables;
mod target;
mod watch;

use tokio_postgres::Client;

pub(crate) use self::detection::Suggestion;
pub(crate) use self::finding::{Finding, Severity};
pub(crate) use self::pooling::{PooledUrl, pooled_urls};
pub(crate) use self::step::{Phase, Step, Topic};
pub(crate) use self::target::AuditLogin;
pub(crate) use self::watch::start;

use self::finding::Kind;
use self::inventory::Inventory;
use self::pooling::Usage;
use self::snapshot::Snapshot;
use self::tables::Table;
use crate::config::ServerUrl;
use crate::postgres::dial::{self, DialError};
use crate::protocol::model::{Model, Policy};

#[derive(Debug, thiserror::Error)]
pub(crate) enum AuditError {
    #[error(transparent)]
    Dial(#[from] DialError),
    #[error(transparent)]
    Postgres(#[from] tokio_postgres::Error),
    #[error("the server did not answer in time")]
    Timeout(#[from] tokio::time::error::Elapsed),
    #[error(transparent)]
    Task(#[from] tokio::task::JoinError),
    #[error("its system catalogs are too large to read")]
    TooLarge,
}

pub(crate) struct Report {
    pub findings: Vec<Finding>,
    pub tenant_tables: usize,
}

/// What `landlord adopt` is to do in one database.
pub(crate) struct Plan {
    pub steps: Vec<Step>,
    pub tenant_tables: usize,
    pub no_tenant_table: Option<Finding>,
}

/// Reads the catalog, and then probes the tables. It changes nothing.
pub(crate) async fn check(target: &AuditLogin) -> Result<Report, AuditError> {
    match dial::ensure_private_sessions(&target.url).await {
        // The rest of the audit needs a session of its own too.
        Err(DialError::TransactionPooler) => {
            return Ok(Report { findings: vec![Usage::Tenants.finding(&target.url)], tenant_tables: 0 });
        }
        other => other?,
    }
    let (client, snapshot, mismatch) = open(target).await?;
    let inventory = target.survey(&snapshot);
    let mut findings = inspect(&inventory, target);
    match mismatch {
        Some(finding) => findings.push(finding),
        None if target.is_dedicated => {}
        None => findings.extend(probe::run(&client, &inventory, target).await?),
    }
    findings.sort();
    findings.dedup();
    Ok(Report { findings, tenant_tables: inventory.tenant_tables().count() })
}

/// The steps that mend what the catalog shows. It changes nothing.
pub(crate) async fn plan(target: &AuditLogin) -> Result<Plan, AuditError> {
    dial::ensure_private_sessions(&target.url).await?;
    let (_, snapshot, mismatch) = open(target).await?;
    let inventory = target.survey(&snapshot);
    let mut findings = inspect(&inventory, target);
    findings.extend(mismatch);
    let no_tenant_table = findings.iter().find(|finding| finding.kind == Kind::NoTenantTable).cloned();
    let steps = roles::no_seal_key(target).into_iter().chain(plan::steps(&inventory, findings)).collect();
    Ok(Plan { steps, tenant_tables: inventory.tenant_tables().count(), no_tenant_table })
}

/// The likely tenant column of a database that is yet to be configured. `policy` has the defaults.
pub(crate) async fn detect_column(
    url: &ServerUrl,
    policy: &Policy,
) -> Result<Option<Suggestion>, AuditError> {
    let snapshot = Snapshot::read(&mut dial::connect(url).await?, &[]).await?;
    Ok(detection::tenant_column(&snapshot, &Model::new(&snapshot.catalog, policy)))
}

/// Logs in as the server role, and takes from the database all that [`inspect`] needs.
async fn open(target: &AuditLogin) -> Result<(Client, Snapshot, Option<Finding>), AuditError> {
    let mut client = dial::connect(&target.url).await?;
    let snapshot = Snapshot::read(&mut client, &target.schemas.private()).await?;
    if !snapshot.catalog.is_complete {
        return Err(AuditError::TooLarge);
    }
    let mismatch = match snapshot.landlord {
        Some(_) => probe::key_mismatch(&client, target).await?,
        None => None,
    };
    Ok((client, snapshot, mismatch))
}

/// The findings that the catalog alone shows.
fn inspect(inventory: &Inventory<'_>, target: &AuditLogin) -> Vec<Finding> {
    let snapshot = inventory.snapshot;
    let Some(login) = snapshot.roles.iter().find(|role| role.is_login) else { return Vec::new() };
    let mut findings = roles::privileged(snapshot, login);
    if target.is_dedicated {
        return findings;
    }
    findings.extend(roles::seal(snapshot, target, login));
    findings.extend(roles::outdated(snapshot, target));
    findings.extend(roles::schemas(snapshot, target, login));
    findings.extend(roles::hardening(snapshot, target, login));
    for (table, column) in inventory.tenant_tables() {
        findings.extend(Table { inventory, target, login, table, column }.findings());
    }
    if target.is_shared {
        findings.extend(bypasses::replaceable(inventory, login));
    }
    findings.extend(bypasses::immutable_helpers(inventory));
    findings.extend(bypasses::views(inventory, login));
    findings.extend(bypasses::unrefreshable_views(inventory));
    findings.extend(bypasses::definers(inventory, login));
    findings.extend(plan::findings(inventory));
    findings.extend(detection::no_tenant_table(inventory, target));
    exposures::complete(inventory, &mut findings);
    findings
}
