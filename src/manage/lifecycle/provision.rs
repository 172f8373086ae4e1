//! Making a tenant's own role, database and schema.

use postgres_protocol::escape::{escape_identifier, escape_literal};
use postgres_protocol::password::scram_sha_256;
use tokio_postgres::{Client, IsolationLevel};

use super::Operator;
use super::command::Furnish;
use super::error::{Context, Error, Result};
use super::marks::{Found, Mark, Object};
use super::site::{Site, connect};
use super::sql_file::{self, SqlFile};
use crate::config::{Config, Role};
use crate::postgres::schema;
use crate::util::with_causes;

/// What a new schema or database is filled with.
pub(super) struct Furnishing<'a> {
    sql: Option<SqlFile>,
    template: Option<&'a str>,
}

impl<'a> Furnishing<'a> {
    pub(super) fn read(config: &Config, operator: &Operator, furnish: &'a Furnish) -> Result<Self> {
        let sql =
            furnish.sql.as_ref().map(|path| SqlFile::read(&operator.file(config, path)?)).transpose()?;
        Ok(Self { sql, template: furnish.template.as_deref() })
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Tables {
    /// Any rows in them are seeds.
    New,
    Existing,
}

/// What this command has created, oldest first.
type Created<'s> = Vec<(&'s Site<'s>, Object<'s>)>;

/// [`provision_all`] for one site. Returns whether the tables are new.
pub(super) async fn provision(site: &Site<'_>, furnishing: &Furnishing<'_>) -> Result<bool> {
    Ok(provision_all(std::slice::from_ref(site), furnishing).await? == [Tables::New])
}

/// Makes whatever is missing at each site. On a failure it drops what it has created at any of them.
pub(super) async fn provision_all(sites: &[Site<'_>], furnishing: &Furnishing<'_>) -> Result<Vec<Tables>> {
    let (mut created, mut tables) = (Created::new(), Vec::new());
    for site in sites {
        match make_missing(site, furnishing, &mut created).await {
            Ok(found) => tables.push(found),
            Err(cause) => return Err(undo(created, cause).await),
        }
    }
    Ok(tables)
}

async fn undo(created: Created<'_>, mut cause: Error) -> Error {
    for (site, object) in created.into_iter().rev() {
        let dropped = async {
            let (client, cascade) = match object {
                Object::Schema(_) => (site.connect().await?, " CASCADE"),
                _ => (site.connect_outside().await?, ""),
            };
            Ok::<_, Error>(client.batch_execute(&format!("DROP {object}{cascade}")).await?)
        };
        if let Err(error) = dropped.await {
            let (first, second) = (with_causes(&cause), with_causes(&error));
            cause = Error::Refused(format!("{first}\n{object} remains, for a repeat to use: {second}"));
        }
    }
    cause
}

async fn make_missing<'s>(
    site: &'s Site<'s>,
    furnishing: &Furnishing<'_>,
    created: &mut Created<'s>,
) -> Result<Tables> {
    let outside = site.connect_outside().await?;
    if let Some(role) = &site.placement.role {
        let made = make_role(&outside, role, &site.tenant).await;
        if made.context(|| format!("cannot create role {}", role.name))? {
            created.push((site, Object::Role(&role.name)));
        }
    }
    let mut tables = Tables::Existing;
    if let Some(database) = &site.placement.database {
        let made = make_database(site, &outside, furnishing, created).await;
        tables = made.context(|| format!("cannot create database {database}"))?;
    }
    if let Some(schema) = &site.placement.schema {
        let made = make_schema(site, schema, furnishing, created).await;
        if made.context(|| format!("cannot create schema {schema}"))? == Tables::New {
            tables = Tables::New;
        }
    }
    Ok(tables)
}

/// Returns whether it is new.
async fn make_role(client: &Client, Role { name, password }: &Role, tenant: &str) -> Result<bool> {
    let role = Object::Role(name);
    let verifier = password.as_ref().map(|secret| scram_sha_256(secret.expose().as_bytes()));
    let password = verifier.map_or_else(|| "NULL".to_owned(), |verifier| escape_literal(&verifier));
    let found = role.find(client, tenant).await?;
    let sql = match found {
        Found::Nothing => {
            format!("CREATE {role} LOGIN PASSWORD {password}; {}", role.mark(Mark::Made, tenant))
        }
        // An attempt that crashed may have drawn another password.
        Found::Marked(_) => format!("ALTER {role} PASSWORD {password}"),
        Found::Unmarked => return Ok(false),
    };
    client.batch_execute(&sql).await?;
    Ok(found == Found::Nothing)
}

async fn make_database<'s>(
    site: &'s Site<'s>,
    outside: &Client,
    furnishing: &Furnishing<'_>,
    created: &mut Created<'s>,
) -> Result<Tables> {
    let database = Object::Database(&site.url.database);
    let has_schema = site.placement.schema.is_some();
    match database.find(outside, &site.tenant).await? {
        Found::Nothing => {
            let template = furnishing.template.map(|name| format!(" TEMPLATE {}", escape_identifier(name)));
            outside.batch_execute(&format!("CREATE {database}{}", template.unwrap_or_default())).await?;
            created.push((site, database));
            outside.batch_execute(&database.mark(Mark::Unfinished, &site.tenant)).await?;
        }
        Found::Marked(Mark::Unfinished) => {}
        Found::Unmarked if is_orphan(site).await? => {}
        _ if has_schema => return Ok(Tables::Existing),
        _ => return fill_if_empty(site, furnishing).await,
    }
    let wanted = schema::Wanted {
        keys: site.database.seal.as_ref(),
        tenant_setting: &site.config.tenant_setting,
        server_role: &server_role(site),
        may_unseal: false,
    };
    let installed = schema::install(&mut connect(&site.url).await?, &wanted).await;
    installed.context(|| "cannot install the landlord schema".to_owned())?;
    if has_schema {
        outside.batch_execute(&database.mark(Mark::Made, &site.tenant)).await?;
    } else {
        fill(site, Some(database), furnishing).await?;
    }
    Ok(Tables::New)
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

async fn make_schema<'s>(
    site: &'s Site<'s>,
    name: &'s str,
    furnishing: &Furnishing<'_>,
    created: &mut Created<'s>,
) -> Result<Tables> {
    let schema = Object::Schema(name);
    if schema.find(&site.connect().await?, &site.tenant).await? != Found::Nothing {
        return fill_if_empty(site, furnishing).await;
    }
    fill(site, Some(schema), furnishing).await?;
    created.push((site, schema));
    Ok(Tables::New)
}

/// For a schema or database that was there. The file either runs, or must have nothing left to make.
async fn fill_if_empty(site: &Site<'_>, furnishing: &Furnishing<'_>) -> Result<Tables> {
    let Some(file) = &furnishing.sql else { return Ok(Tables::Existing) };
    let (client, schema) = (site.connect().await?, site.placement.schema.as_deref());
    if sql_file::is_empty(&client, schema).await? {
        fill(site, None, furnishing).await?;
        return Ok(Tables::New);
    }
    file.ensure_tables_exist(&client, schema).await?;
    Ok(Tables::Existing)
}

/// Grants and runs the file in one transaction, which also marks what is `new` and, if a schema, creates it.
async fn fill(site: &Site<'_>, new: Option<Object<'_>>, furnishing: &Furnishing<'_>) -> Result<()> {
    let (mut client, schema) = (site.connect().await?, site.placement.schema.as_deref());
    // With one snapshot, others' changes to the system catalogs are not taken for the file's.
    let work = client.build_transaction().isolation_level(IsolationLevel::RepeatableRead).start().await?;
    if let Some(schema @ Object::Schema(_)) = new {
        work.batch_execute(&format!("CREATE {schema}")).await?;
    }
    let grants = |schema: &str| grants(schema, &server_role(site));
    work.batch_execute(&grants(schema.unwrap_or("public"))).await?;
    match (&furnishing.sql, schema) {
        (Some(file), Some(schema)) => file.run_in_schema(work.client(), schema).await?,
        (Some(file), None) => file.run_in_database(work.client(), grants).await?,
        (None, _) => {}
    }
    // Last, since the file may have a comment of its own for it.
    if let Some(object) = new {
        work.batch_execute(&object.mark(Mark::Made, &site.tenant)).await?;
    }
    Ok(work.commit().await?)
}

fn server_role(site: &Site<'_>) -> String {
    site.placement.server_url(site.database).map(|url| url.user).unwrap_or_default()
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
