//! Tries isolation for real: reads each tenant table as one tenant, and as none, looking for others' rows.

use std::error::Error as _;

use tokio_postgres::error::SqlState;
use tokio_postgres::types::ToSql;
use tokio_postgres::{Client, Error};

use super::finding::{Finding, Kind, Severity};
use super::inventory::Inventory;
use super::snapshot::{Column, Relation};
use super::target::AuditLogin;
use crate::postgres::act_as;

const SETUP: &str =
    "SET default_transaction_read_only = on; SET statement_timeout = '10s'; SET lock_timeout = '2s'";

/// Whether the database takes the seals that the pooler would send.
pub(super) async fn key_mismatch(client: &Client, target: &AuditLogin) -> Result<Option<Finding>, Error> {
    act_as(client, target.keys.as_ref(), &target.tenant_setting, "probe").await?;
    let problem = match client.query_one("SELECT landlord.tenant_id()", &[]).await {
        Ok(row) if row.try_get::<_, Option<&str>>(0)?.is_some() => return Ok(None),
        Ok(_) => "the landlord schema was installed for another tenant_setting, so no tenant sees any row",
        Err(error) if error.code() != Some(&SqlState::INSUFFICIENT_PRIVILEGE) => return Err(error),
        Err(_) if target.keys.is_some() => "the database does not have the configuration's seal_key",
        Err(_) => "the database is sealed, but the configuration has no seal_key",
    };
    Ok(Some(Kind::SealKeyMismatch.found(Severity::Grave, "landlord", problem, target.install_step())))
}

pub(super) async fn run(
    client: &Client,
    inventory: &Inventory<'_>,
    target: &AuditLogin,
) -> Result<Vec<Finding>, Error> {
    client.batch_execute(SETUP).await?;
    let mut findings: Vec<Finding> = Vec::new();
    let mut probed = inventory.probed(&target.tenant_column);
    probed.retain(|(relation, _)| relation.readable);
    for tenant in target.sample_ids.iter().map(|id| Some(&**id)).chain([None]) {
        act_as(client, target.keys.as_ref(), &target.tenant_setting, tenant.unwrap_or("")).await?;
        for (relation, column) in &probed {
            let is_new =
                |new: &Finding| findings.iter().all(|old| (old.kind, &old.object) != (new.kind, &new.object));
            let finding = look(client, relation, column, tenant).await?.filter(is_new);
            findings.extend(finding);
        }
    }
    Ok(findings)
}

async fn look(
    client: &Client,
    relation: &Relation,
    column: &Column,
    tenant: Option<&str>,
) -> Result<Option<Finding>, Error> {
    let (name, Column { name: column, type_name, .. }) = (&relation.name, column);
    let (kind, condition, problem) = match tenant {
        Some(id) => (
            Kind::ForeignRowsSeen,
            format!("<> $1::pg_catalog.text::{type_name}"),
            format!("the tenant with id {id} was shown another tenant's rows"),
        ),
        None => (
            Kind::RowsSeenWithoutTenant,
            "IS NOT NULL".into(),
            "a query with no tenant was shown rows".into(),
        ),
    };
    let parameters: Vec<&(dyn ToSql + Sync)> = tenant.iter().map(|id| id as _).collect();
    match client
        .query_opt(&format!("SELECT FROM {name} WHERE {column} {condition} LIMIT 1"), &parameters)
        .await
    {
        Ok(row) => {
            let fix =
                "-- Mend the other findings on it. With none, one of its policies or functions is wrong.";
            Ok(row.map(|_| kind.found(Severity::Grave, name, problem, fix)))
        }
        Err(error) if error.code().is_none() => Err(error),
        // A policy that fails on an empty setting shows no row.
        Err(error) if tenant.is_none() && !is_timeout(&error) => Ok(None),
        Err(error) => {
            let problem = format!("it could not be tried: {}", error.source().unwrap_or(&error));
            let problem = problem.lines().next().unwrap_or_default();
            Ok(Some(Kind::ProbeInconclusive.found(Severity::Note, name, problem, "-- Try it by hand.")))
        }
    }
}

fn is_timeout(error: &Error) -> bool {
    [SqlState::QUERY_CANCELED, SqlState::LOCK_NOT_AVAILABLE].iter().any(|code| error.code() == Some(code))
}
