//! Dropping the schema, database and role that were made for a tenant, unless another tenant uses them.

use std::time::Duration;

use postgres_protocol::escape::escape_identifier;
use tokio::time::{Instant, sleep};
use tokio_postgres::Client;

use super::error::{Context, Result, refuse};
use super::marks::{Found, Object};
use super::placement::{TenantDatabase, connect};
use super::rows::Extent;
use crate::catalog::Survey;
use crate::config::ServerUrl;
use crate::util::with_causes;

/// Whether the tenant's own database has been dropped.
pub(super) async fn is_gone(db: &TenantDatabase<'_>) -> Result<bool> {
    let Some(database) = &db.placement.database else { return Ok(false) };
    Ok(Object::Database(database).find(&db.connect_outside().await?, &db.tenant).await? == Found::Nothing)
}

/// What a move has to create for a tenant, and drops again if it is refused.
pub(super) struct Missing {
    /// Where `drop` is to be run.
    url: ServerUrl,
    drop: String,
}

impl Missing {
    pub(super) async fn at(db: &TenantDatabase<'_>) -> Result<Option<Self>> {
        if is_gone(db).await? {
            let drop =
                format!("DROP DATABASE IF EXISTS {} WITH (FORCE)", escape_identifier(&db.url.database));
            return Ok(Some(Self { url: db.outside_url(), drop }));
        }
        let Some(schema) = db.placement.schema.as_deref() else { return Ok(None) };
        let found = Object::Schema(schema).find(&db.connect().await?, &db.tenant).await?;
        let drop = format!("DROP SCHEMA IF EXISTS {} CASCADE", escape_identifier(schema));
        Ok((found == Found::Nothing).then(|| Self { url: db.url.clone(), drop }))
    }

    pub(super) async fn drop_again(self) -> Result<()> {
        let client = connect(&self.url).await?;
        client.batch_execute("SET lock_timeout = '5s'").await?;
        client.batch_execute(&self.drop).await.context(|| format!("{} failed", self.drop))
    }
}

/// Refuses if dropping the tenant's schema would take anything outside it along.
async fn ensure_nothing_depends(client: &Client, db: &TenantDatabase<'_>) -> Result<()> {
    const SHOWN: usize = 10;
    let schema = db.placement.schema.as_deref().unwrap_or_default();
    let rows = client.query(include_str!("../../../sql/schema_dependents.sql"), &[&schema]).await?;
    if rows.is_empty() {
        return Ok(());
    }
    let shown: Vec<&str> = rows.iter().take(SHOWN).map(|row| row.get(0)).collect();
    let more = if rows.len() > SHOWN { format!(" and {} more", rows.len() - SHOWN) } else { String::new() };
    refuse!(
        "dropping schema {schema} would also drop or change {}{more}; make them independent of it first",
        shown.join(", ")
    )
}

/// Runs a DROP. An owner may not end other roles' sessions in a database, so it gives the poolers time to close theirs.
async fn run_when_unused(client: &Client, sql: &str) -> std::result::Result<(), tokio_postgres::Error> {
    const TIMEOUT: Duration = Duration::from_secs(10);
    let deadline = Instant::now() + TIMEOUT;
    let is_in_use = |error: &tokio_postgres::Error| {
        error.as_db_error().and_then(|error| error.routine()) == Some("TerminateOtherDBBackends")
    };
    loop {
        match client.batch_execute(sql).await {
            Err(error) if is_in_use(&error) && Instant::now() < deadline => {
                sleep(Duration::from_millis(200)).await
            }
            outcome => return outcome,
        }
    }
}

/// The DROP statements for one database.
#[derive(Default)]
pub(super) struct DeprovisionPlan {
    /// To be run in the tenant's database.
    inside: Option<String>,
    /// To be run from outside the tenant's database.
    outside: Vec<String>,
}

impl DeprovisionPlan {
    pub(super) async fn plan(db: &TenantDatabase<'_>, survey: &Survey) -> Result<Self> {
        let TenantDatabase { tenant, placement, scope, .. } = db;
        let (outside, mut plan) = (db.connect_outside().await?, Self::default());
        if let Some(schema) = placement.schema.as_deref().map(Object::Schema)
            && scope.extent == Extent::Schema
            && !is_gone(db).await?
            && schema.was_made_for(&db.connect().await?, tenant).await?
        {
            ensure_nothing_depends(&db.connect().await?, db).await?;
            plan.inside = Some(format!("DROP {schema} CASCADE"));
        }
        if let Some(database) = placement.database.as_deref().map(Object::Database)
            && scope.extent == Extent::Database
            && database.was_made_for(&outside, tenant).await?
        {
            plan.outside.push(format!("DROP {database} WITH (FORCE)"));
        }
        let others = survey.residents().filter(|other| other.name != &**tenant);
        let mut their_roles = others.filter_map(|other| other.placement.role.as_ref());
        if let Some(role) = &placement.role
            && their_roles.all(|other| other.name != role.name)
            && Object::Role(&role.name).was_made_for(&outside, tenant).await?
        {
            plan.outside.push(format!("DROP {}", Object::Role(&role.name)));
        }
        Ok(plan)
    }

    pub(super) fn statements(&self) -> impl Iterator<Item = &String> {
        self.inside.iter().chain(&self.outside)
    }

    /// Returns the statements that failed, with the reason: the rows are gone by now, and an empty
    /// schema or a role with grants elsewhere is no cause to keep the tenant.
    pub(super) async fn run(&self, db: &TenantDatabase<'_>) -> Result<Vec<String>> {
        let mut failures = Vec::new();
        let mut run = async |client: &Client, sql: &str| {
            if let Err(error) = run_when_unused(client, sql).await {
                failures.push(format!("{sql} failed: {}", with_causes(&error)));
            }
        };
        if let Some(sql) = &self.inside {
            // Deleting the rows may have taken long.
            let client = db.connect().await?;
            ensure_nothing_depends(&client, db).await?;
            run(&client, sql).await;
        }
        let outside = db.connect_outside().await?;
        for sql in &self.outside {
            run(&outside, sql).await;
        }
        Ok(failures)
    }
}
