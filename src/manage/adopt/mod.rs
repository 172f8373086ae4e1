//! Writes the audit's plan for every shared database as one psql script.

mod script;

use std::collections::HashSet;

use crate::config::ServerUrl;
use crate::manage::audit::{self, AuditError, AuditLogin, Plan, Step};
use crate::postgres::dial;

#[derive(Debug, thiserror::Error)]
pub(crate) enum AdoptError {
    #[error("cannot read {url}")]
    Unread { url: String, source: AuditError },
    #[error("the configuration has no database that tenants share")]
    NothingShared,
    #[error("{url}: {problem}. {advice}")]
    NoTenantTable { url: String, problem: String, advice: String },
}

/// One PostgreSQL database, which may have several server roles.
struct Place<'a> {
    url: &'a ServerUrl,
    plan: Plan,
    /// The system identifier of its cluster, which is read only if the databases differ.
    cluster: Option<i64>,
}

/// The steps of the databases that are alike.
struct Part<'a> {
    places: Vec<&'a Place<'a>>,
    steps: &'a [Step],
}

/// It changes nothing.
pub(crate) async fn script(targets: &[AuditLogin]) -> Result<String, AdoptError> {
    let mut places = plan_all(targets).await?;
    let first = places.first().ok_or(AdoptError::NothingShared)?;
    if places.iter().all(|place| place.plan.tenant_tables == 0) {
        let blind = places.iter().find_map(|place| Some((place.url, place.plan.no_tenant_table.as_ref()?)));
        if let Some((url, finding)) = blind {
            let advice = finding.fix.replace("-- ", "").replace('\n', " ");
            return Err(AdoptError::NoTenantTable {
                url: url.to_string(),
                problem: finding.problem.clone(),
                advice,
            });
        }
    }
    if places.iter().any(|place| place.plan.steps != first.plan.steps) {
        for place in &mut places {
            place.cluster = cluster(place.url).await;
        }
    }
    let mut parts: Vec<Part<'_>> = Vec::new();
    for place in &places {
        match parts.iter_mut().find(|part| part.steps == place.plan.steps) {
            Some(part) => part.places.push(place),
            None => parts.push(Part { places: vec![place], steps: &place.plan.steps }),
        }
    }
    Ok(script::write(&parts))
}

async fn plan_all(targets: &[AuditLogin]) -> Result<Vec<Place<'_>>, AdoptError> {
    let mut places: Vec<Place<'_>> = Vec::new();
    for target in targets.iter().filter(|target| !target.is_dedicated) {
        let url = &target.url;
        let plan = audit::plan(target)
            .await
            .map_err(|source| AdoptError::Unread { url: url.to_string(), source })?;
        match places.iter_mut().find(|it| (&it.url.hosts, &it.url.database) == (&url.hosts, &url.database)) {
            Some(Place { plan: Plan { steps, .. }, .. }) => {
                let known: HashSet<Step> = steps.iter().cloned().collect();
                steps.extend(plan.steps.into_iter().filter(|step| !known.contains(step)));
                steps.sort_by_key(|step| (step.phase, step.rank));
            }
            None => places.push(Place { url, plan, cluster: None }),
        }
    }
    Ok(places)
}

/// None where the server does not tell. The script then asks which part to run.
async fn cluster(url: &ServerUrl) -> Option<i64> {
    let query = "SELECT system_identifier FROM pg_catalog.pg_control_system()";
    dial::connect(url).await.ok()?.query_one(query, &[]).await.ok()?.try_get(0).ok()
}
