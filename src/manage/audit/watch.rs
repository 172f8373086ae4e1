//! The audit inside `serve`: logs grave findings, and tells the pools whether tenants may share plans.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{sleep, timeout};

use super::finding::Kind;
use super::{AuditError, AuditLogin, Finding, Severity, inspect, open};
use crate::config::{Config, Database, Published};
use crate::pool::Pools;
use crate::util::{run_blocking, with_causes};

/// A migration can add a fault at any time.
const AUDIT_INTERVAL: Duration = Duration::from_secs(300);
const FIRST_RETRY: Duration = Duration::from_secs(1);
const AUDIT_TIMEOUT: Duration = Duration::from_secs(60);

/// The schema model reports these, as soon as they arise.
const MODELLED: [Kind; 6] = [
    Kind::NoRowSecurity,
    Kind::UnprotectedPartition,
    Kind::OpenPolicy,
    Kind::BypassingView,
    Kind::MaterializedView,
    Kind::SecurityDefiner,
];

/// Audits each database now, after every reload, and every few minutes. No plan is shared before that.
pub(crate) fn start(published: Arc<Published>, pools: Arc<Pools>) {
    let mut config = published.config();
    tokio::spawn(async move {
        loop {
            let watches =
                config.databases.values().map(|database| watch(&published, &pools, &config, database));
            let next = tokio::select! {
                biased;
                next = published.reloaded(&config) => next,
                _ = join_all(watches) => return,
            };
            config = next;
        }
    });
}

async fn watch(published: &Published, pools: &Pools, config: &Arc<Config>, database: &Arc<Database>) {
    let (mut logged, mut retry) = (HashSet::new(), FIRST_RETRY);
    loop {
        let (mut plans_leak, mut is_complete) = (false, true);
        let (config, of, directory) = (config.clone(), database.clone(), published.directory());
        let Some(targets) = run_blocking(move || AuditLogin::of(&config, &of, &directory)).await else {
            return;
        };
        // A tenant's own role or database is not dialled before that tenant uses it, and shares no plan.
        for target in targets.into_iter().filter(|target| target.is_shared) {
            let url = target.url.to_string();
            let findings = grave_findings(target).await.unwrap_or_else(|error| {
                tracing::debug!(%url, error = with_causes(&error), "cannot audit yet");
                is_complete = false;
                Vec::new()
            });
            plans_leak |= findings.iter().any(|finding| finding.kind == Kind::ImmutableHelper);
            for Finding { kind, object, problem, fix, .. } in findings {
                if logged.insert((url.clone(), object.clone(), problem.clone())) {
                    tracing::warn!(database = %database.name, %url, %kind, object, problem, fix, "tenant isolation is at risk");
                }
            }
        }
        if plans_leak || is_complete {
            pools.set_plans_leak(&database.name, plans_leak);
        }
        retry = if is_complete { FIRST_RETRY } else { AUDIT_INTERVAL.min(retry * 2) };
        sleep(if is_complete { AUDIT_INTERVAL } else { retry }).await;
    }
}

async fn grave_findings(target: AuditLogin) -> Result<Vec<Finding>, AuditError> {
    let (_, snapshot, mismatch) = timeout(AUDIT_TIMEOUT, open(&target)).await??;
    // Thousands of tables take long enough to be felt by clients on this thread.
    let mut findings =
        tokio::task::spawn_blocking(move || inspect(&target.survey(&snapshot), &target)).await?;
    findings.retain(|finding| finding.severity == Severity::Grave && !MODELLED.contains(&finding.kind));
    findings.extend(mismatch);
    Ok(findings)
}
