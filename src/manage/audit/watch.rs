//! The audit inside `serve`: logs the grave findings that the schema model does not cover.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{sleep, timeout};

use super::finding::Kind;
use super::{AuditError, AuditLogin, Finding, Severity, inspect, open};
use crate::config::{Config, Database, Published};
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

/// Audits each database now, after every reload, and every few minutes.
pub(crate) fn start(published: Arc<Published>) {
    let mut config = published.config();
    tokio::spawn(async move {
        loop {
            let watches = config.databases.values().map(|database| watch(&published, &config, database));
            let next = tokio::select! {
                biased;
                next = published.reloaded(&config) => next,
                _ = join_all(watches) => return,
            };
            config = next;
        }
    });
}

async fn watch(published: &Published, config: &Arc<Config>, database: &Arc<Database>) {
    let (mut logged, mut retry) = (HashSet::new(), FIRST_RETRY);
    loop {
        let mut is_complete = true;
        let (config, of, directory) = (config.clone(), database.clone(), published.directory());
        let Some(targets) = run_blocking(move || AuditLogin::of(&config, &of, &directory)).await else {
            return;
        };
        // A tenant's own role or database is not dialled before that tenant uses it.
        for target in targets.into_iter().filter(|target| target.is_shared) {
            let url = target.url.to_string();
            let findings = grave_findings(target).await.unwrap_or_else(|error| {
                tracing::debug!(%url, error = with_causes(&error), "cannot audit yet");
                is_complete = false;
                Vec::new()
            });
            for Finding { kind, object, problem, fix, .. } in findings {
                if logged.insert((url.clone(), object.clone(), problem.clone())) {
                    tracing::warn!(database = %database.name, %url, %kind, object, problem, fix, "tenant isolation is at risk");
                }
            }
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
