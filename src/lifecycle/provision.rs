//! Making a tenant's own role, database and schema.

use postgres_protocol::escape::{escape_identifier, escape_literal};
use postgres_protocol::password::scram_sha_256;
use tokio_postgres::{Client, Transaction};

use super::Operator;
use super::command::Furnish;
use super::error::{Context, Result};
use super::marks::{Found, Mark, Object};
use super::site::{Site, connect};
use crate::config::{Config, Role, read_text};
use crate::schema;

/// What a new schema or database is filled with.
pub(super) struct Furnishing<'a> {
    sql: String,
    template: Option<&'a str>,
}

impl<'a> Furnishing<'a> {
    pub(super) fn read(config: &Config, operator: &Operator, furnish: &'a Furnish) -> Result<Self> {
        let path = furnish.sql.as_ref().map(|path| operator.file(config, path)).transpose()?;
        let sql = path.map(|path| read_text(&path).context(|| format!("cannot read {}", path.display())));
        Ok(Self { sql: sql.transpose()?.unwrap_or_default(), template: furnish.template.as_deref() })
    }
}

/// Makes whatever is missing. Returns whether the tables are new, so that any rows in them are seeds.
pub(super) async fn provision(site: &Site<'_>, furnishing: &Furnishing<'_>) -> Result<bool> {
    let outside = site.connect_outside().await?;
    if let Some(role) = &site.placement.role {
        make_role(&outside, role, &site.tenant)
            .await
            .context(|| format!("cannot create role {}", role.name))?;
    }
    let mut is_new = false;
    if let Some(database) = &site.placement.database {
        let made = make_database(site, &outside, furnishing).await;
        is_new |= made.context(|| format!("cannot create database {database}"))?;
    }
    if let Some(schema) = &site.placement.schema {
        let made = make_schema(site, schema, furnishing).await;
        is_new |= made.context(|| format!("cannot create schema {schema}"))?;
    }
    Ok(is_new)
}

async fn make_role(client: &Client, Role { name, password }: &Role, tenant: &str) -> Result<()> {
    let role = Object::Role(name);
    let verifier = password.as_ref().map(|secret| scram_sha_256(secret.expose().as_bytes()));
    let password = verifier.map_or_else(|| "NULL".to_owned(), |verifier| escape_literal(&verifier));
    let sql = match role.find(client, tenant).await? {
        Found::Nothing => {
            format!("CREATE {role} LOGIN PASSWORD {password}; {}", role.mark(Mark::Made, tenant))
        }
        // An attempt that crashed may have drawn another password.
        Found::Marked(_) => format!("ALTER {role} PASSWORD {password}"),
        Found::Unmarked => return Ok(()),
    };
    Ok(client.batch_execute(&sql).await?)
}

/// Returns whether it had anything to do, as does [`make_schema`].
async fn make_database(site: &Site<'_>, outside: &Client, furnishing: &Furnishing<'_>) -> Result<bool> {
    let database = Object::Database(&site.url.database);
    match database.find(outside, &site.tenant).await? {
        Found::Nothing => {
            let template = furnishing.template.map(|name| format!(" TEMPLATE {}", escape_identifier(name)));
            outside.batch_execute(&format!("CREATE {database}{}", template.unwrap_or_default())).await?;
            outside.batch_execute(&database.mark(Mark::Unfinished, &site.tenant)).await?;
        }
        Found::Marked(Mark::Unfinished) => {}
        Found::Unmarked if is_orphan(site).await? => {}
        _ => return Ok(false),
    }
    let wanted = schema::Wanted {
        keys: site.database.seal.as_ref(),
        tenant_setting: &site.config.tenant_setting,
        server_role: &server_role(site),
        may_unseal: false,
    };
    let installed = schema::install(&mut connect(&site.url).await?, &wanted).await;
    installed.context(|| "cannot install the landlord schema".to_owned())?;

    let mut client = site.connect().await?;
    let work = client.transaction().await?;
    work.batch_execute(&database.mark(Mark::Made, &site.tenant)).await?;
    if site.placement.schema.is_none() {
        furnish(&work, site, "public", furnishing).await?;
    }
    work.commit().await?;
    Ok(true)
}

/// CREATE DATABASE allows no transaction, so a crash can leave one that is empty and has no mark.
async fn is_orphan(site: &Site<'_>) -> Result<bool> {
    const IS_ORPHAN: &str = "
        SELECT pg_get_userbyid(datdba) = current_user AND shobj_description(oid, 'pg_database') IS NULL
               AND NOT EXISTS (SELECT FROM pg_tables
                               WHERE schemaname NOT IN ('pg_catalog', 'information_schema', 'landlord'))
        FROM pg_database WHERE datname = current_database()";
    Ok(site.connect().await?.query_one(IS_ORPHAN, &[]).await?.get(0))
}

async fn make_schema(site: &Site<'_>, name: &str, furnishing: &Furnishing<'_>) -> Result<bool> {
    let (mut client, schema) = (site.connect().await?, Object::Schema(name));
    if schema.find(&client, &site.tenant).await? != Found::Nothing {
        return Ok(false);
    }
    let work = client.transaction().await?;
    work.batch_execute(&format!("CREATE {schema}; {}", schema.mark(Mark::Made, &site.tenant))).await?;
    furnish(&work, site, name, furnishing).await?;
    work.commit().await?;
    Ok(true)
}

fn server_role(site: &Site<'_>) -> String {
    site.placement.server_url(site.database).map(|url| url.user).unwrap_or_default()
}

async fn furnish(
    work: &Transaction<'_>,
    site: &Site<'_>,
    schema: &str,
    furnishing: &Furnishing<'_>,
) -> Result<()> {
    work.batch_execute(&grants(schema, &server_role(site))).await?;
    work.batch_execute(&furnishing.sql).await.context(|| "the --sql file failed".to_owned())
}

/// Lets the server role use the tables that the owner has made in `schema`, or will.
fn grants(schema: &str, role: &str) -> String {
    let (schema, role) = (escape_identifier(schema), escape_identifier(role));
    let mut sql = format!("GRANT USAGE ON SCHEMA {schema} TO {role};");
    for (rights, objects) in [("SELECT, INSERT, UPDATE, DELETE", "TABLES"), ("USAGE, SELECT", "SEQUENCES")] {
        sql += &format!(
            "GRANT {rights} ON ALL {objects} IN SCHEMA {schema} TO {role};
             ALTER DEFAULT PRIVILEGES IN SCHEMA {schema} GRANT {rights} ON {objects} TO {role};"
        );
    }
    sql
}
