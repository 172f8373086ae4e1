//! Making a tenant's own role, database and schema.

use postgres_protocol::escape::{escape_identifier, escape_literal};
use postgres_protocol::password::scram_sha_256;
use tokio_postgres::{Client, IsolationLevel};

use super::Operator;
use super::command::SchemaArgs;
use super::error::{Context, Error, Result};
use super::marks::{Found, Mark, Object};
use super::migrations;
use super::placement::{TenantDatabase, connect};
use super::sql_file::{self, SqlFile};
use crate::config::{Config, Role};
use crate::postgres::schema;
use crate::util::with_causes;

/// What a new schema or database is filled with.
pub(super) struct InitialSchema<'a> {
    sql: Option<SqlFile>,
    template: Option<&'a str>,
}

impl<'a> InitialSchema<'a> {
    pub(super) fn read(config: &Config, operator: &Operator, initial: &'a SchemaArgs) -> Result<Self> {
        let sql =
            initial.sql.as_ref().map(|path| SqlFile::read(&operator.file(config, path)?)).transpose()?;
        Ok(Self { sql, template: initial.template.as_deref() })
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Tables {
    /// This command made them, so any rows in them are seed data.
    New,
    Existing,
}

/// What this command has created, oldest first.
type Created<'s> = Vec<(&'s TenantDatabase<'s>, Object<'s>)>;

pub(super) struct Provisioned<'s> {
    /// For each database.
    pub(super) tables: Vec<Tables>,
    created: Created<'s>,
}

impl Provisioned<'_> {
    /// Drops what was created, because of a later failure.
    pub(super) async fn undo(self, cause: Error) -> Error {
        undo(self.created, cause).await
    }
}

/// [`provision_all`] for one database. Returns whether the tables are new.
pub(super) async fn provision(db: &TenantDatabase<'_>, initial_schema: &InitialSchema<'_>) -> Result<bool> {
    Ok(provision_all(std::slice::from_ref(db), initial_schema).await?.tables == [Tables::New])
}

/// Makes whatever is missing in each database. On a failure it drops what it has created in any of them.
pub(super) async fn provision_all<'s>(
    dbs: &'s [TenantDatabase<'s>],
    initial_schema: &InitialSchema<'_>,
) -> Result<Provisioned<'s>> {
    let (mut created, mut tables) = (Created::new(), Vec::new());
    for db in dbs {
        match make_missing(db, initial_schema, &mut created).await {
            Ok(found) => tables.push(found),
            Err(cause) => return Err(undo(created, cause).await),
        }
    }
    Ok(Provisioned { tables, created })
}

async fn undo(created: Created<'_>, mut cause: Error) -> Error {
    for (db, object) in created.into_iter().rev() {
        let dropped = async {
            let (client, cascade) = match object {
                Object::Schema(_) => (db.connect().await?, " CASCADE"),
                _ => (db.connect_outside().await?, ""),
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
    db: &'s TenantDatabase<'s>,
    initial_schema: &InitialSchema<'_>,
    created: &mut Created<'s>,
) -> Result<Tables> {
    let outside = db.connect_outside().await?;
    if let Some(role) = &db.placement.role {
        let made = make_role(&outside, role, &db.tenant).await;
        if made.context(|| format!("cannot create role {}", role.name))? {
            created.push((db, Object::Role(&role.name)));
        }
    }
    let mut tables = Tables::Existing;
    if let Some(database) = &db.placement.database {
        let made = make_database(db, &outside, initial_schema, created).await;
        tables = made.context(|| format!("cannot create database {database}"))?;
    }
    if let Some(schema) = &db.placement.schema {
        let made = make_schema(db, schema, initial_schema, created).await;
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
        // An attempt that crashed may have generated another password.
        Found::Marked(_) => format!("ALTER {role} PASSWORD {password}"),
        Found::Unmarked => return Ok(false),
    };
    client.batch_execute(&sql).await?;
    Ok(found == Found::Nothing)
}

async fn make_database<'s>(
    db: &'s TenantDatabase<'s>,
    outside: &Client,
    initial_schema: &InitialSchema<'_>,
    created: &mut Created<'s>,
) -> Result<Tables> {
    let database = Object::Database(&db.url.database);
    let has_schema = db.placement.schema.is_some();
    match database.find(outside, &db.tenant).await? {
        Found::Nothing => {
            let template =
                initial_schema.template.map(|name| format!(" TEMPLATE {}", escape_identifier(name)));
            outside.batch_execute(&format!("CREATE {database}{}", template.unwrap_or_default())).await?;
            created.push((db, database));
            outside.batch_execute(&database.mark(Mark::Unfinished, &db.tenant)).await?;
        }
        Found::Marked(Mark::Unfinished) => {}
        Found::Unmarked if is_orphan(db).await? => {}
        _ if has_schema => return Ok(Tables::Existing),
        _ => return fill_if_empty(db, initial_schema).await,
    }
    let wanted = schema::Wanted {
        keys: db.database.seal.as_ref(),
        tenant_setting: &db.config.tenant_setting,
        server_role: &server_role(db),
        may_unseal: false,
    };
    let installed = schema::install(&mut connect(&db.url).await?, &wanted).await;
    installed.context(|| "cannot install the landlord schema".to_owned())?;
    if has_schema {
        outside.batch_execute(&database.mark(Mark::Made, &db.tenant)).await?;
    } else {
        fill(db, Some(database), initial_schema).await?;
    }
    Ok(Tables::New)
}

/// CREATE DATABASE allows no transaction, so a crash can leave one that is empty and has no mark.
async fn is_orphan(db: &TenantDatabase<'_>) -> Result<bool> {
    const IS_ORPHAN: &str = "
        SELECT pg_get_userbyid(datdba) = current_user AND shobj_description(oid, 'pg_database') IS NULL
               AND NOT EXISTS (SELECT FROM pg_tables
                               WHERE schemaname NOT IN ('pg_catalog', 'information_schema', 'landlord',
                                                        'landlord_migrations'))
        FROM pg_database WHERE datname = current_database()";
    Ok(db.connect().await?.query_one(IS_ORPHAN, &[]).await?.get(0))
}

async fn make_schema<'s>(
    db: &'s TenantDatabase<'s>,
    name: &'s str,
    initial_schema: &InitialSchema<'_>,
    created: &mut Created<'s>,
) -> Result<Tables> {
    let schema = Object::Schema(name);
    if schema.find(&db.connect().await?, &db.tenant).await? != Found::Nothing {
        return fill_if_empty(db, initial_schema).await;
    }
    fill(db, Some(schema), initial_schema).await?;
    created.push((db, schema));
    Ok(Tables::New)
}

/// For a schema or database that was there. The file either runs, or must have nothing left to make.
async fn fill_if_empty(db: &TenantDatabase<'_>, initial_schema: &InitialSchema<'_>) -> Result<Tables> {
    let Some(file) = &initial_schema.sql else { return Ok(Tables::Existing) };
    let (client, schema) = (db.connect().await?, db.placement.schema.as_deref());
    if sql_file::is_empty(&client, schema).await? {
        fill(db, None, initial_schema).await?;
        return Ok(Tables::New);
    }
    file.ensure_tables_exist(&client, schema).await?;
    Ok(Tables::Existing)
}

/// Grants and runs the file in one transaction, which also marks what is `new` and, if a schema, creates it.
async fn fill(
    db: &TenantDatabase<'_>,
    new: Option<Object<'_>>,
    initial_schema: &InitialSchema<'_>,
) -> Result<()> {
    let (mut client, schema) = (db.connect().await?, db.placement.schema.as_deref());
    // With one snapshot, others' changes to the system catalogs are not taken for the file's.
    let work = client.build_transaction().isolation_level(IsolationLevel::RepeatableRead).start().await?;
    if let Some(schema @ Object::Schema(_)) = new {
        work.batch_execute(&format!("CREATE {schema}")).await?;
    }
    if let Some(schema) = schema {
        migrations::forget_schema(work.client(), schema).await?;
    }
    // A dump may bring the record of migrations along, which tenants must not reach.
    let grants = |schema: &str| match schema {
        "landlord_migrations" => String::new(),
        _ => grants(schema, &server_role(db)),
    };
    work.batch_execute(&grants(schema.unwrap_or("public"))).await?;
    match (&initial_schema.sql, schema) {
        (Some(file), Some(schema)) => file.run_in_schema(work.client(), schema).await?,
        (Some(file), None) => file.run_in_database(work.client(), grants).await?,
        (None, _) => {}
    }
    // Last, since the file may have a comment of its own for it.
    if let Some(object) = new {
        work.batch_execute(&object.mark(Mark::Made, &db.tenant)).await?;
    }
    Ok(work.commit().await?)
}

fn server_role(db: &TenantDatabase<'_>) -> String {
    db.placement.server_url(db.database).map(|url| url.user).unwrap_or_default()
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
