//! Making a tenant's own role, database and schema, and dropping them again.
//!
//! Each carries a comment that names the tenant. Only what carries it is ever altered or dropped.

use postgres_protocol::escape::{escape_identifier, escape_literal};
use tokio_postgres::Client;

use super::Operator;
use super::command::Furnish;
use super::error::{Context, Result};
use super::rows::Extent;
use super::site::{Site, connect};
use crate::config::{Config, Role, read_text};
use crate::schema;
use crate::tenancy::Placement;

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

#[derive(Clone, Copy)]
enum Object {
    Role,
    Database,
    Schema,
}

#[derive(PartialEq, Eq)]
enum Found {
    Nothing,
    Ours,
    Other,
}

fn comment(tenant: &str) -> String {
    format!("landlord tenant {tenant}")
}

impl Object {
    async fn find(self, client: &Client, name: &str, tenant: &str) -> Result<Found> {
        let sql = match self {
            Self::Role => "SELECT shobj_description(oid, 'pg_authid') FROM pg_roles WHERE rolname = $1::text",
            Self::Database => {
                "SELECT shobj_description(oid, 'pg_database') FROM pg_database WHERE datname = $1::text"
            }
            Self::Schema => {
                "SELECT obj_description(oid, 'pg_namespace') FROM pg_namespace WHERE nspname = $1::text"
            }
        };
        Ok(match client.query_opt(sql, &[&name]).await? {
            None => Found::Nothing,
            Some(row) if row.get::<_, Option<String>>(0) == Some(comment(tenant)) => Found::Ours,
            Some(_) => Found::Other,
        })
    }
}

/// A connection to the tenant's server that does not need the tenant's own database.
async fn lobby(site: &Site<'_>, placement: &Placement) -> Result<Client> {
    let outside = Placement { database: None, ..placement.clone() }.owner_url(site.database);
    connect(outside.as_ref().unwrap_or(&site.url)).await
}

/// Makes whatever is missing. Returns whether the tables are new, so that any rows in them are seeds.
pub(super) async fn provision(
    site: &Site<'_>,
    tenant: &str,
    placement: &Placement,
    furnishing: &Furnishing<'_>,
) -> Result<bool> {
    let lobby = lobby(site, placement).await?;
    if let Some(role) = &placement.role {
        make_role(&lobby, role, tenant).await.context(|| format!("cannot create role {}", role.name))?;
    }
    let server_role = placement.server_url(site.database).map(|url| url.user).unwrap_or_default();
    let mut is_new = false;
    if let Some(database) = &placement.database {
        let made = make_database(site, &lobby, tenant, &server_role, furnishing).await;
        is_new |= made.context(|| format!("cannot create database {database}"))?;
    }
    if let Some(schema) = &placement.schema {
        let made = make_schema(site, schema, tenant, &server_role, furnishing).await;
        is_new |= made.context(|| format!("cannot create schema {schema}"))?;
    }
    Ok(is_new)
}

async fn make_role(client: &Client, role: &Role, tenant: &str) -> Result<()> {
    let name = escape_identifier(&role.name);
    let verifier = role
        .password
        .as_ref()
        .map(|secret| postgres_protocol::password::scram_sha_256(secret.expose().as_bytes()));
    let password = verifier.map_or_else(|| "NULL".to_owned(), |verifier| escape_literal(&verifier));
    let sql = match Object::Role.find(client, &role.name, tenant).await? {
        Found::Nothing => format!(
            "CREATE ROLE {name} LOGIN PASSWORD {password}; COMMENT ON ROLE {name} IS {}",
            escape_literal(&comment(tenant))
        ),
        // An attempt that crashed may have drawn another password.
        Found::Ours => format!("ALTER ROLE {name} PASSWORD {password}"),
        Found::Other => return Ok(()),
    };
    Ok(client.batch_execute(&sql).await?)
}

async fn make_database(
    site: &Site<'_>,
    lobby: &Client,
    tenant: &str,
    server_role: &str,
    furnishing: &Furnishing<'_>,
) -> Result<bool> {
    let name = escape_identifier(&site.url.database);
    let found = Object::Database.find(lobby, &site.url.database, tenant).await?;
    if found == Found::Nothing {
        let template = furnishing.template.map(|name| format!(" TEMPLATE {}", escape_identifier(name)));
        lobby.batch_execute(&format!("CREATE DATABASE {name}{}", template.unwrap_or_default())).await?;
    }
    let mut client = site.connect().await?;
    // CREATE DATABASE allows no transaction, so a crash can leave one that is empty and has no comment.
    const IS_ORPHAN: &str = "
        SELECT pg_get_userbyid(datdba) = current_user AND shobj_description(oid, 'pg_database') IS NULL
               AND NOT EXISTS (SELECT FROM pg_tables
                               WHERE schemaname NOT IN ('pg_catalog', 'information_schema', 'landlord'))
        FROM pg_database WHERE datname = current_database()";
    if found != Found::Nothing && !client.query_one(IS_ORPHAN, &[]).await?.get::<_, bool>(0) {
        return Ok(false);
    }
    let (keys, tenant_setting) = (site.database.seal.as_ref(), &site.config.tenant_setting);
    let wanted = schema::Wanted { keys, tenant_setting, server_role, may_unseal: false };
    schema::install(&mut connect(&site.url).await?, &wanted)
        .await
        .context(|| "cannot install the landlord schema".to_owned())?;

    let work = client.transaction().await?;
    work.batch_execute(&format!("COMMENT ON DATABASE {name} IS {}", escape_literal(&comment(tenant))))
        .await?;
    if site.scope.schema.is_none() {
        work.batch_execute(&grants("public", server_role)).await?;
        work.batch_execute(&furnishing.sql).await.context(|| "the --sql file failed".to_owned())?;
    }
    work.commit().await?;
    Ok(true)
}

async fn make_schema(
    site: &Site<'_>,
    schema: &str,
    tenant: &str,
    server_role: &str,
    furnishing: &Furnishing<'_>,
) -> Result<bool> {
    let mut client = site.connect().await?;
    if Object::Schema.find(&client, schema, tenant).await? != Found::Nothing {
        return Ok(false);
    }
    let (name, comment) = (escape_identifier(schema), escape_literal(&comment(tenant)));
    let work = client.transaction().await?;
    work.batch_execute(&format!("CREATE SCHEMA {name}; COMMENT ON SCHEMA {name} IS {comment}")).await?;
    work.batch_execute(&grants(schema, server_role)).await?;
    work.batch_execute(&furnishing.sql).await.context(|| "the --sql file failed".to_owned())?;
    work.commit().await?;
    Ok(true)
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

/// Marks a schema that somebody else made for the tenant, so that its tables do not pass for shared ones.
pub(super) async fn mark_vacated(client: &Client, schema: &str, tenant: &str) -> Result<()> {
    if Object::Schema.find(client, schema, tenant).await? == Found::Other {
        let comment = escape_literal(&format!("{} has moved out", comment(tenant)));
        client
            .batch_execute(&format!("COMMENT ON SCHEMA {} IS {comment}", escape_identifier(schema)))
            .await?;
    }
    Ok(())
}

/// Whether the tenant's own database has been dropped.
pub(super) async fn is_gone(site: &Site<'_>, tenant: &str, placement: &Placement) -> Result<bool> {
    let Some(database) = &placement.database else { return Ok(false) };
    Ok(Object::Database.find(&lobby(site, placement).await?, database, tenant).await? == Found::Nothing)
}

/// The statements that drop what was made for the tenant at a site, if nobody else has moved in.
pub(super) struct Demolition {
    schema: Option<String>,
    /// To be run from outside the tenant's database.
    outside: Vec<String>,
}

impl Demolition {
    pub(super) async fn plan(
        site: &Site<'_>,
        tenant: &str,
        placement: &Placement,
        role_is_shared: bool,
    ) -> Result<Self> {
        let lobby = lobby(site, placement).await?;
        let mut plan = Self { schema: None, outside: Vec::new() };
        if let Some(schema) = placement.schema.as_ref().filter(|_| site.scope.extent == Extent::Schema)
            && !is_gone(site, tenant, placement).await?
            && Object::Schema.find(&site.connect().await?, schema, tenant).await? == Found::Ours
        {
            plan.schema = Some(format!("DROP SCHEMA {} CASCADE", escape_identifier(schema)));
        }
        if let Some(database) = placement.database.as_ref().filter(|_| site.scope.extent == Extent::Database)
            && Object::Database.find(&lobby, database, tenant).await? == Found::Ours
        {
            plan.outside.push(format!("DROP DATABASE {} WITH (FORCE)", escape_identifier(database)));
        }
        if let Some(role) = placement.role.as_ref().filter(|_| !role_is_shared)
            && Object::Role.find(&lobby, &role.name, tenant).await? == Found::Ours
        {
            plan.outside.push(format!("DROP ROLE {}", escape_identifier(&role.name)));
        }
        Ok(plan)
    }

    pub(super) fn statements(&self) -> impl Iterator<Item = &String> {
        self.schema.iter().chain(&self.outside)
    }

    /// Returns the statements that failed, with the reason: the rows are gone by now, and an empty
    /// schema or a role with grants elsewhere is no cause to keep the tenant.
    pub(super) async fn run(&self, site: &Site<'_>, placement: &Placement) -> Result<Vec<String>> {
        let mut failures = Vec::new();
        let mut run = async |client: &Client, sql: &str| {
            if let Err(error) = client.batch_execute(sql).await {
                failures.push(format!("{sql} failed: {}", crate::telemetry::with_causes(&error)));
            }
        };
        if let Some(sql) = &self.schema {
            run(&site.connect().await?, sql).await;
        }
        let lobby = lobby(site, placement).await?;
        for sql in &self.outside {
            run(&lobby, sql).await;
        }
        Ok(failures)
    }
}
