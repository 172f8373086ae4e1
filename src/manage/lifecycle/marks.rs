//! The comments by which Landlord knows the roles, databases and schemas that it made for a tenant.
//!
//! Only what carries one is ever altered or dropped. `sql/footprint_schemas.sql` reads them too.

use postgres_protocol::escape::{escape_identifier, escape_literal};
use tokio_postgres::Client;

use super::error::Result;

#[derive(Clone, Copy)]
pub(super) enum Object<'a> {
    Role(&'a str),
    Database(&'a str),
    Schema(&'a str),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Mark {
    Made,
    /// A database that has been created, and not yet filled.
    Unfinished,
    /// A schema that Landlord did not create and the tenant has left. Its tables are not shared ones.
    Vacated,
}

#[derive(PartialEq, Eq)]
pub(super) enum Found {
    Nothing,
    Marked(Mark),
    /// Without a mark of this tenant's.
    Unmarked,
}

impl Mark {
    fn comment(self, tenant: &str) -> String {
        match self {
            Self::Made => format!("landlord tenant {tenant}"),
            Self::Unfinished => format!("landlord tenant {tenant} is being set up"),
            Self::Vacated => format!("landlord tenant {tenant} has moved out"),
        }
    }
}

impl Object<'_> {
    pub(super) async fn find(self, client: &Client, tenant: &str) -> Result<Found> {
        const ROLE: &str =
            "SELECT shobj_description(oid, 'pg_authid') FROM pg_roles WHERE rolname = $1::text";
        const DATABASE: &str =
            "SELECT shobj_description(oid, 'pg_database') FROM pg_database WHERE datname = $1::text";
        const SCHEMA: &str =
            "SELECT obj_description(oid, 'pg_namespace') FROM pg_namespace WHERE nspname = $1::text";
        let (sql, name) = match self {
            Self::Role(name) => (ROLE, name),
            Self::Database(name) => (DATABASE, name),
            Self::Schema(name) => (SCHEMA, name),
        };
        let Some(row) = client.query_opt(sql, &[&name]).await? else { return Ok(Found::Nothing) };
        let comment: Option<&str> = row.get(0);
        let mut marks = [Mark::Made, Mark::Unfinished, Mark::Vacated].into_iter();
        Ok(marks.find(|mark| comment == Some(&mark.comment(tenant))).map_or(Found::Unmarked, Found::Marked))
    }

    pub(super) async fn was_made_for(self, client: &Client, tenant: &str) -> Result<bool> {
        Ok(self.find(client, tenant).await? == Found::Marked(Mark::Made))
    }

    /// The statement that marks it.
    pub(super) fn mark(self, mark: Mark, tenant: &str) -> String {
        format!("COMMENT ON {self} IS {}", escape_literal(&mark.comment(tenant)))
    }
}

/// As it follows CREATE or DROP.
impl std::fmt::Display for Object<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Role(name) => write!(f, "ROLE {}", escape_identifier(name)),
            Self::Database(name) => write!(f, "DATABASE {}", escape_identifier(name)),
            Self::Schema(name) => write!(f, "SCHEMA {}", escape_identifier(name)),
        }
    }
}
