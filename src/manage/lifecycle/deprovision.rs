//! Dropping the schema, database and role that were made for a tenant, unless another tenant uses them.

use tokio_postgres::Client;

use super::error::{Result, refuse};
use super::marks::{Found, Object};
use super::placement::TenantDatabase;
use super::rows::Extent;
use crate::catalog::Survey;
use crate::util::with_causes;

/// Whether the tenant's own database has been dropped.
pub(super) async fn is_gone(db: &TenantDatabase<'_>) -> Result<bool> {
    let Some(database) = &db.placement.database else { return Ok(false) };
    Ok(Object::Database(database).find(&db.connect_outside().await?, &db.tenant).await? == Found::Nothing)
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
            if let Err(error) = client.batch_execute(sql).await {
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
